"""Panels with a row for each population or sample: heat maps, intervals and stacked bars."""

from collections.abc import Sequence

import numpy as np

from somscape.plotting.axes import MAX_LABEL_WIDTH, TICK_SIZE, Axes, Limits
from somscape.plotting.names import format_percent
from somscape.plotting.palettes import format_hex_color, parse_hex_colors
from somscape.plotting.scene import LINE_COLOR, MUTED_COLOR, TEXT_COLOR, Scene
from somscape.plotting.text import elide_text, measure_text, wrap_text

ROW_HEIGHT = 15

_WRAP_WIDTH = MAX_LABEL_WIDTH / 2


def draw_row_labels(labels: Sequence[str], colors: Sequence[str], top: float = 0) -> Scene:
    """Draw a dot and a label for each row; a long label takes two lines of smaller text."""
    scene = Scene(0, top + ROW_HEIGHT * len(labels))
    centers = top + ROW_HEIGHT * (np.arange(len(labels)) + 0.5)
    scene.add_circles([(4, y) for y in centers], colors, 3.2)
    for y, label in zip(centers, labels, strict=True):
        lines, size = [label], 8.0
        if measure_text(label) > _WRAP_WIDTH:
            lines, size = wrap_text(label, _WRAP_WIDTH, 6.5, max_lines=2), 6.5
            lines[1:] = [elide_text(" ".join(lines[1:]), _WRAP_WIDTH, size)] * (len(lines) > 1)
        for index, line in enumerate(lines):
            scene.add_text(11, y + 7 * (index - (len(lines) - 1) / 2), line, size=size)
            scene.width = max(scene.width, 17 + measure_text(line, size))
    return scene


def append_text_column(scene: Scene, top: float, header: str, texts: Sequence[str]) -> None:
    """Widen `scene` by a right-aligned column with a text for each row."""
    scene.width += max(measure_text(text, TICK_SIZE) for text in (header, *texts)) + 8
    for row, text in enumerate((header, *texts)):
        y = top + ROW_HEIGHT * (row - 0.5)
        scene.add_text(scene.width - 6, y, text, size=TICK_SIZE, color=MUTED_COLOR, align="right")


def measure_header(titles: Sequence[str]) -> float:
    """Return the height that `append_cells` needs above its first row."""
    widths = (measure_text(elide_text(title, _WRAP_WIDTH)) + 6 for title in titles)
    return max([ROW_HEIGHT, *widths])


def append_cells(
    scene: Scene,
    top: float,
    titles: Sequence[str],
    colors: np.ndarray,
    tooltips: Sequence[str],
    *,
    is_marked: np.ndarray | None = None,
    is_muted: np.ndarray | None = None,
) -> None:
    """Widen `scene` by a heat map of `colors`, which is row x column x RGB.

    Cells that `is_marked` selects get a dot; titles that `is_muted` selects are gray.
    """
    width = 15 if len(titles) <= 32 else 11
    rows, columns = np.indices(colors.shape[:2]).reshape(2, -1)
    corners = np.column_stack([scene.width + width * columns, top + ROW_HEIGHT * rows])
    sizes, colors = np.array([width, ROW_HEIGHT]) - 0.7, colors.reshape(-1, 3)
    boxes = np.hstack([corners, np.broadcast_to(sizes, corners.shape)])
    scene.add_rectangles(boxes, list(map(format_hex_color, colors)), tooltips)
    if is_marked is not None:
        marked = np.flatnonzero(is_marked)
        dot_colors = list(map(_choose_text_color, colors[marked]))
        scene.add_circles(corners[marked] + sizes / 2, dot_colors, 1.6)
    for column, title in enumerate(titles):
        color = "#7b8794" if is_muted is not None and is_muted[column] else TEXT_COLOR
        x, title = scene.width + width * (column + 0.5), elide_text(title, _WRAP_WIDTH)
        scene.add_text(x, top - 4, title, color=color, vertical=True)
    scene.width += width * len(titles)


def _choose_text_color(background: np.ndarray) -> str:
    return TEXT_COLOR if background @ [0.3, 0.59, 0.11] > 150 else "#ffffff"


def append_intervals(
    scene: Scene,
    top: float,
    estimates: np.ndarray,
    limits: Limits,
    is_significant: np.ndarray,
    label: str,
) -> None:
    """Widen `scene` by a forest plot. A row of `estimates` is an effect and its two bounds."""
    count = len(estimates)
    axes = Axes(scene.width + 4, top, 130, ROW_HEIGHT * count, limits, (count - 0.5, -0.5))
    scene.width, scene.height = scene.width + 142, max(scene.height, axes.bottom + 26)
    scene.add_paths([axes.transform(0, axes.y_limits)], LINE_COLOR)
    colors = np.where(is_significant, TEXT_COLOR, "#9aa5b1")
    points = axes.transform(estimates, np.arange(count)[:, None])
    has_effect, has_interval = np.isfinite(estimates[:, 0]), np.isfinite(estimates).all(axis=1)
    scene.add_paths(points[has_interval, 1:], colors[has_interval].tolist(), 1)
    scene.add_circles(points[has_effect, 0], colors[has_effect].tolist(), 2.5)
    axes.draw_x_axis(scene, label)


def append_stacked_bars(
    scene: Scene, fractions: np.ndarray, labels: Sequence[str], colors: Sequence[str], width: float
) -> None:
    """Widen `scene` by a bar for each row of `fractions`. Segments get labels that fit."""
    lengths = np.nan_to_num(fractions) * width
    lefts = scene.width + lengths.cumsum(axis=1) - lengths
    rows, indices = np.nonzero(lengths >= 0.2)
    lefts, lengths, columns = lefts[rows, indices], lengths[rows, indices], indices.tolist()
    scene.add_rectangles(
        np.column_stack([lefts, ROW_HEIGHT * rows, lengths, np.full(len(rows), ROW_HEIGHT - 1.5)]),
        [colors[column] for column in columns],
        [
            f"{labels[j]}: {format_percent(fractions[i, j])}"
            for i, j in zip(rows, columns, strict=True)
        ],
    )
    for row, column, left, length in zip(rows, columns, lefts, lengths, strict=True):
        if measure_text(labels[column], 6.5) + 4 <= length:
            color = _choose_text_color(parse_hex_colors(colors[column][1:])[0])
            x, y = left + length / 2, ROW_HEIGHT * row + 6.8
            scene.add_text(x, y, labels[column], size=6.5, color=color, align="center")
    scene.width += width
