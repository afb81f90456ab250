"""Panels with a point or a curve for each sample, colored by its group."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from somscape._data.sampling import compute_sampling_keys
from somscape.plotting.axes import (
    TICK_SIZE,
    Axes,
    Limits,
    compute_ticks,
    draw_color_bar,
    draw_legend,
    pad_limits,
)
from somscape.plotting.names import format_number
from somscape.plotting.palettes import (
    MISSING_COLOR,
    format_hex_color,
    get_group_colors,
    map_value_colors,
)
from somscape.plotting.scene import MUTED_COLOR, TEXT_COLOR, Scene, draw_heading, stack_scenes
from somscape.plotting.text import elide_text, measure_text, wrap_text

PANEL_WIDTH = 132  #: Points; four small panels fill the width of a page.
LARGE_PANEL_WIDTH = 290

_MAX_NAMED_ROWS = 40
_MAX_NAMED_POINTS = 24
_MAX_GROUP_LABEL_WIDTH = 90
_DENSITY_BINS = 64


class Samples(NamedTuple):
    """Names, with each sample's index in `group_names` and its pair; -1 for none.

    With a `trend`, which is a number for each sample, strip plots become scatter plots.
    `variable_name` is the name of the groups or of the trend.
    """

    names: Sequence[str]
    groups: np.ndarray
    group_names: Sequence[str]
    pairs: np.ndarray
    trend: np.ndarray | None = None
    variable_name: str = ""

    @property
    def colors(self) -> list[str]:
        default = MISSING_COLOR if self.group_names else get_group_colors(1)
        colors = np.vstack([get_group_colors(len(self.group_names)), default])
        return list(map(format_hex_color, colors[self.groups]))

    def select(self, indices: np.ndarray) -> Samples:
        return self._replace(
            names=[self.names[index] for index in indices],
            groups=self.groups[indices],
            pairs=self.pairs[indices],
            trend=None if self.trend is None else self.trend[indices],
        )

    def get_group_name(self, index: int) -> str:
        return [*self.group_names, ""][self.groups[index]] if self.trend is None else ""

    def describe_marks(self) -> str:
        """Return a caption for strip plots."""
        bars = ", and a bar a group's mean" * (self.trend is None)
        return f"A dot is a sample{bars}" + "; lines join pairs" * bool((self.pairs >= 0).any())

    def draw_legend(self) -> Scene | None:
        colors = list(map(format_hex_color, get_group_colors(len(self.group_names))))
        return draw_legend(self.group_names, colors) if len(colors) > 1 else None


def draw_distances(distances: np.ndarray, order: np.ndarray, samples: Samples) -> Scene:
    """Draw the heat map of distances, with rows and columns in `order`."""
    count, samples = len(order), samples.select(order)
    size = min(TICK_SIZE, 170 / count)
    names = [elide_text(name, 200, size) for name in samples.names] * (count <= _MAX_NAMED_ROWS)
    left = max((measure_text(name, size) for name in names), default=0) + 12
    side = max(min(LARGE_PANEL_WIDTH - left, 230), 170)
    scene, limits = Scene(left + side, side + 46), (0, float(distances.max()) or 1)
    pixels = map_value_colors(distances[np.ix_(order, order)], limits, "magma_r")
    scene.add_raster((left, 0, side, side), pixels)
    step = side / count
    if len(samples.group_names) > 1:
        rows = [(left - 8, index * step, 5, step) for index in range(count)]
        columns = [(left + index * step, side + 3, step, 5) for index in range(count)]
        scene.add_rectangles(rows + columns, samples.colors * 2, [*samples.names] * 2)
    for index, name in enumerate(names):
        scene.add_text(left - 11, (index + 0.5) * step, name, size=size, align="right")
    color_bar = draw_color_bar(limits, "magma_r", "maximum mean discrepancy")
    scene.add_scene(left + (side - color_bar.width) / 2, side + 16, color_bar)
    heading = draw_heading("Distances between samples", "Similar samples are adjacent", scene.width)
    return stack_scenes([heading, scene], gap=5)


def draw_sample_map(xy: np.ndarray, fractions: np.ndarray, samples: Samples) -> Scene:
    """Draw samples as points, on axes that explain `fractions` of the squared distances."""
    scene = Scene(LARGE_PANEL_WIDTH, 246)
    sides = np.array([scene.width - 14, scene.height - 16])
    half = sides * (float((np.ptp(xy, axis=0) / sides).max()) or 1) * 0.62
    center = (xy.min(axis=0) + xy.max(axis=0)) / 2
    axes = Axes(13, 0, *sides, *zip(center - half, center + half, strict=True))
    axes.draw_x_axis(scene, f"axis 1, {fractions[0]:.0%} of the variation", has_ticks=False)
    axes.draw_y_axis(scene, f"axis 2, {fractions[1]:.0%}", has_ticks=False)
    points = axes.transform(*xy.T)
    _add_points(scene, points, samples, samples.names, 3.6)
    if len(xy) <= _MAX_NAMED_POINTS:
        _add_point_labels(scene, points, samples.names)
    subtitle = "Near points are similar" + "; lines join pairs" * bool((samples.pairs >= 0).any())
    heading = draw_heading("Samples in two dimensions", subtitle, scene.width)
    return stack_scenes([heading, scene], gap=5)


def _add_point_labels(scene: Scene, points: np.ndarray, names: Sequence[str]) -> None:
    """Write each name beside its point, unless it would overlap a point, a name or an axis."""
    occupied = [(point, np.array([3.5, 3.5])) for point in points]
    names = [elide_text(name, 110, 6) for name in names]
    for point, name in zip(points, names, strict=True):
        if names.count(name) > 1:  # The part that identifies it was elided.
            continue
        half = np.array([measure_text(name, 6) / 2, 3.5])
        for offset in ((0, -8), (0, 8), (half[0] + 6, 0), (-half[0] - 6, 0)):
            center = point + offset
            center[0] = np.clip(center[0], half[0] + 15, scene.width - half[0])
            if not any((abs(center - other) < half + size).all() for other, size in occupied):
                occupied.append((center, half))
                scene.add_text(
                    center[0], center[1], name, size=6, color=MUTED_COLOR, align="center"
                )
                break


def _add_points(
    scene: Scene, points: np.ndarray, samples: Samples, tooltips: Sequence[str], radius: float
) -> None:
    """Add a circle for each sample, and lines that join the samples of a pair."""
    order = np.lexsort([samples.groups if samples.trend is None else samples.trend, samples.pairs])
    pairs = samples.pairs[order]
    starts = np.flatnonzero((pairs[:-1] == pairs[1:]) & (pairs[1:] >= 0))
    scene.add_paths(np.stack([points[order[starts]], points[order[starts + 1]]], axis=1))
    radius *= float(np.clip(np.sqrt(40 / max(len(points), 1)), 0.45, 1))
    scene.add_circles(points, samples.colors, radius, tooltips)


def draw_strip_plot(
    values: np.ndarray, samples: Samples, title: str, subtitle: str, label: str
) -> Scene:
    """Draw one value for each sample, by group, with a bar at each group's mean."""
    indices = np.flatnonzero((samples.groups >= 0) & np.isfinite(values))
    samples, values, count = samples.select(indices), values[indices], len(samples.group_names)
    low, high = pad_limits(values)
    limits = max(low, -0.04 * high) if (values >= 0).all() else low, high
    left = 17 + max(measure_text(tick, TICK_SIZE) for tick in compute_ticks(limits, 92).values())
    scene = Scene(max(PANEL_WIDTH, 34 + 14 * count), 120)
    if samples.trend is None:
        ranks = np.where(samples.pairs >= 0, samples.pairs, np.arange(len(values)))
        x, x_limits = samples.groups + 0.4 * compute_sampling_keys(ranks) - 0.2, (-0.5, count - 0.5)
    else:
        x, x_limits = samples.trend, pad_limits(samples.trend)
    axes = Axes(left, 4, scene.width - left - 1, 92, x_limits, limits)
    axes.draw_y_axis(scene, label)
    has_trend = samples.trend is not None
    axes.draw_x_axis(scene, samples.variable_name * has_trend, has_ticks=has_trend)
    tooltips = [f"{n}: {format_number(v)}" for n, v in zip(samples.names, values, strict=True)]
    _add_points(scene, axes.transform(x, values), samples, tooltips, 2.3)
    if samples.trend is None:
        for group in np.flatnonzero(np.bincount(samples.groups) > 1):
            bar = axes.transform([group - 0.3, group + 0.3], values[samples.groups == group].mean())
            scene.add_paths([bar], TEXT_COLOR, 1.1)
        _add_group_labels(scene, axes, samples.group_names)
    return stack_scenes([draw_heading(title, subtitle, scene.width), scene], gap=2)


def _add_group_labels(scene: Scene, axes: Axes, names: Sequence[str]) -> None:
    """Name the groups below the axes. Long names are left to the legend."""
    centers = axes.transform(np.arange(len(names)), 0)[:, 0]
    # The choice must not depend on the tick labels' width, which differs between panels.
    labels = [wrap_text(name, (scene.width - 34) / len(names), TICK_SIZE) for name in names]
    has_whole_words = " ".join(chain(*labels)).split() == " ".join(names).split()
    if has_whole_words and max(map(len, labels)) <= 2:
        for x, lines in zip(centers, labels, strict=True):
            for row, line in enumerate(lines):
                scene.add_text(x, axes.bottom + 8 + 9 * row, line, size=TICK_SIZE, align="center")
    elif (width := max(measure_text(name, TICK_SIZE) for name in names)) <= _MAX_GROUP_LABEL_WIDTH:
        scene.height = axes.bottom + width + 8
        for x, name in zip(centers, names, strict=True):
            scene.add_text(x, axes.bottom + 4, name, size=TICK_SIZE, align="right", vertical=True)


def compute_densities(
    values: np.ndarray, sample: np.ndarray, sample_count: int, limits: Limits
) -> np.ndarray:
    """Return sample x bin: the smoothed fraction of each sample's values in equal bins."""
    bins = np.floor((values - limits[0]) * (_DENSITY_BINS / (limits[1] - limits[0])))
    is_inside = (bins >= 0) & (bins < _DENSITY_BINS)
    cells = sample[is_inside] * _DENSITY_BINS + bins[is_inside].astype(np.intp)
    counts = np.bincount(cells, minlength=sample_count * _DENSITY_BINS).reshape(sample_count, -1)
    totals = np.maximum(np.bincount(sample[np.isfinite(values)], minlength=sample_count), 1)
    # Silverman's rule for a range of six standard deviations, narrowed for multimodal values.
    bandwidth = max(_DENSITY_BINS / 10 * np.median(totals) ** -0.2, 1)
    offsets = np.subtract.outer(range(_DENSITY_BINS), range(_DENSITY_BINS)) / bandwidth
    kernel = np.exp(-(offsets**2) / 2)
    return (counts / totals[:, None]) @ (kernel / kernel.sum(axis=1, keepdims=True))


def draw_densities(densities: np.ndarray, limits: Limits, samples: Samples, title: str) -> Scene:
    """Draw the result of `compute_densities` as a curve for each sample."""
    scene = Scene(PANEL_WIDTH, 82)
    axes = Axes(1, 2, PANEL_WIDTH - 2, 66, limits, (0, float(densities.max()) or 1))
    edges = np.linspace(*limits, densities.shape[1] + 1)
    curves = axes.transform((edges[:-1] + edges[1:]) / 2, densities)
    # Interleave the groups, so that none covers the others.
    order = np.argsort(compute_sampling_keys(np.arange(len(curves))))
    samples, line_width = samples.select(order), float(np.clip(3 / len(order) ** 0.5, 0.3, 1.2))
    scene.add_paths(curves[order], samples.colors, line_width, samples.names)
    axes.draw_x_axis(scene)
    return stack_scenes([draw_heading(title, "", PANEL_WIDTH), scene], gap=2)
