"""Panels that show the map: by category, with labels at the categories, or by a quantity."""

from collections.abc import Sequence

import numpy as np

from somscape._data.results import UNASSIGNED
from somscape.plotting.axes import MAX_LABEL_WIDTH, Axes, Limits, draw_color_bar
from somscape.plotting.names import format_percent
from somscape.plotting.palettes import format_hex_color
from somscape.plotting.raster import ColorTable, Viewport, render_points
from somscape.plotting.scene import MUTED_COLOR, Scene, draw_heading, stack_scenes
from somscape.plotting.text import elide_text, measure_text, wrap_text

MAP_SIZE = 480  #: Points along the longer side of a full-size map.

_MAX_LABELS = 60
_MAX_LEGEND_ROWS = 40
_ANGLES = np.arange(8) * np.pi / 4 - np.pi / 2
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])


def draw_map(
    xy: np.ndarray,
    colors: ColorTable,
    viewport: Viewport,
    size: float,
    dpi: int,
    point_count: int | None = None,
) -> Scene:
    """Draw points in a scene whose longer side has `size` points; see `render_points`."""
    viewport = viewport.resize(round(size * dpi / 72))
    scene = Scene(viewport.width * 72 / dpi, viewport.height * 72 / dpi)
    pixels = render_points(xy, colors, viewport, point_count)
    scene.add_raster((0, 0, scene.width, scene.height), pixels, viewport.extent)
    return scene


def draw_value_map(
    xy: np.ndarray,
    values: np.ndarray,
    limits: Limits,
    title: str,
    viewport: Viewport,
    size: float,
    dpi: int,
) -> Scene:
    """Draw points colored by `values`, between a title and a color bar."""
    scene = draw_map(xy, ColorTable.from_values(values, limits), viewport, size, dpi)
    color_bar = draw_color_bar(limits, "viridis", width=min(0.75 * size, 160))
    return stack_scenes([draw_heading(title, "", size), scene, color_bar], gap=1)


def add_labels(
    scene: Scene,
    viewport: Viewport,
    xy: np.ndarray,
    codes: np.ndarray,
    labels: Sequence[str],
    colors: np.ndarray,
    size: float = 8.5,
) -> None:
    """Label each category at its medoid, or beside it if the label would hide it."""
    axes = Axes(0, 0, scene.width, scene.height, viewport.extent[:2], viewport.extent[2:])
    foreground, codes = Scene(0, 0), np.minimum(codes, _MAX_LABELS).astype(np.int8)
    occupied: list[tuple[np.ndarray, np.ndarray]] = []
    for code, label in enumerate(labels[:_MAX_LABELS]):
        rows = np.flatnonzero(codes == code)
        lines = wrap_text(label, 15 * size, size, bold=True, max_lines=3)
        if not len(rows) or not lines or label == UNASSIGNED:  # Those rows have no center.
            continue
        points = axes.transform(*xy[rows[:: len(rows) // 100 + 1]].T)
        distances = np.sqrt(sum(np.subtract.outer(axis, axis) ** 2 for axis in points.T))
        medoid = np.argmin(np.sort(distances)[:, : 2 * len(points) // 3 + 1].sum(axis=1))
        radius, anchor = np.quantile(distances[medoid], 0.7), points[medoid]
        width = max(measure_text(line, size, True) for line in lines)
        half = np.array([width / 2 + 2.5, 0.6 * size * len(lines) + 1.5])
        offsets = [_DIRECTIONS * (half + 7) * step for step in (1, 2, 3)]
        centered = [] if radius < 2 * half.mean() else [np.zeros(2)]
        candidates = anchor + np.vstack([*centered, *offsets])
        candidates = np.clip(candidates, half + 1, [scene.width, scene.height] - half - 1)
        overlaps = np.zeros(len(candidates))
        for other, other_half in occupied:
            overlaps += np.maximum(half + other_half + 1 - abs(candidates - other), 0).prod(axis=1)
        center, color = candidates[np.argmin(overlaps)], format_hex_color(colors[code])
        occupied.append((center, half))
        if (center != anchor).any():
            scene.add_paths([[center, anchor]], color, 0.7)
        if radius < 2:  # The points coincide, and are easily overlooked.
            scene.add_circles([anchor], color, 2.5)
        boxes = [[center - half, 2 * half], [center - half + 0.8, 2 * half - 1.6]]
        foreground.add_rectangles(boxes, [color, "#ffffff"])
        for index, line in enumerate(lines):
            y = center[1] + 1.2 * size * (index - (len(lines) - 1) / 2)
            foreground.add_text(center[0], y, line, size=size, align="center", bold=True)
    scene.add_scene(0, 0, foreground)


def draw_size_legend(labels: Sequence[str], sizes: np.ndarray, colors: np.ndarray) -> Scene:
    """Draw a row for each category: its color, its fraction of `sizes` and its label."""
    listed = [elide_text(label, MAX_LABEL_WIDTH) for label in labels[:_MAX_LEGEND_ROWS]]
    row_height = min(15, MAP_SIZE / (len(listed) + 1))
    width = max(55 + max(map(measure_text, listed), default=0), 90)
    scene = Scene(width, row_height * (len(listed) + 1))
    for row, label in enumerate(listed):
        y, percent = (row + 0.5) * row_height, format_percent(sizes[row] / (sizes.sum() or 1))
        scene.add_circles([(4, y)], format_hex_color(colors[row]), 3.2)
        scene.add_text(46, y, percent, color=MUTED_COLOR, align="right")
        scene.add_text(53, y, label)
    if remainder := len(labels) - len(listed):
        scene.add_text(0, scene.height - 6, f"and {remainder:,} more", color=MUTED_COLOR)
    return scene
