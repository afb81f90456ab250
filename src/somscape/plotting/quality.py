"""The figure of one sample's event rate and signals over time."""

from collections.abc import Sequence

import numpy as np

from somscape.plotting.axes import TICK_SIZE, Axes, draw_color_bar, draw_legend
from somscape.plotting.palettes import map_value_colors
from somscape.plotting.scene import Scene, arrange_grid, draw_heading, stack_scenes
from somscape.plotting.text import elide_text

_RATE_COLOR, _FLAG_COLOR, _SPAN_COLOR = "#14609e", "#b3261e", "#fbdcd7"
_RAMP, _SHIFT_LIMITS = "coolwarm", (-0.3, 0.3)
_WIDTH, _LEFT, _RATE_HEIGHT, _SIGNAL_HEIGHT = 410, 72, 62, 8.5
_PIXEL_COLUMNS = 400


def draw_time_profile(
    title: str,
    subtitle: str,
    positions: np.ndarray,
    x_label: str,
    rates: tuple[np.ndarray, str] | None,
    signals: tuple[np.ndarray, Sequence[str]],
    spans: Sequence[tuple[float, float, str]],
) -> Scene:
    """Draw the rate as a line above a heat map of the signals.

    Parameters
    ----------
    positions : the increasing edges of the windows on the x axis.
    rates : one for each window, and their axis label.
    signals : window x signal, each a shift in rank; and the signals' names.
    spans : the start, the stop and the tooltip of each flagged interval.
    """
    (shifts, names), limits = signals, (float(positions[0]), float(positions[-1]))
    top = _RATE_HEIGHT + 16 if rates else 4
    grid = Axes(_LEFT, top, _WIDTH - _LEFT - 4, _SIGNAL_HEIGHT * len(names), limits)
    scene = Scene(_WIDTH, grid.bottom + 26)
    if rates:
        values, label = rates
        axes = Axes(_LEFT, 6, grid.width, _RATE_HEIGHT, limits, (0, 1.08 * values.max()))
        for start, stop, tooltip in spans:
            left, right = axes.transform([start, stop], 0)[:, 0]
            width = max(right - left, 0.8)
            scene.add_rectangles([(left, axes.top, width, axes.height)], _SPAN_COLOR, [tooltip])
            scene.add_rectangles([(left, axes.bottom + 3, width, 4)], _FLAG_COLOR, [tooltip])
        scene.add_paths([axes.transform(limits, 0)])
        scene.add_paths([axes.transform(positions.repeat(2)[1:-1], values.repeat(2))], _RATE_COLOR)
        axes.draw_y_axis(scene, label)
    if len(names):
        centers = np.linspace(*limits, 2 * _PIXEL_COLUMNS + 1)[1::2]
        windows = np.searchsorted(positions[1:-1], centers)
        pixels = map_value_colors(shifts[windows].T, _SHIFT_LIMITS, _RAMP).astype(np.uint8)
        scene.add_raster(grid[:4], pixels)
    for index, name in enumerate(names):
        y, text = top + (index + 0.5) * _SIGNAL_HEIGHT, elide_text(name, _LEFT - 5, TICK_SIZE)
        scene.add_text(_LEFT - 4, y, text, size=TICK_SIZE, align="right")
    grid.draw_x_axis(scene, x_label)
    return stack_scenes([draw_heading(title, subtitle, _WIDTH), scene])


def draw_profile_legend() -> Scene:
    """Draw the key to `draw_time_profile`, with shifts in percentiles."""
    limits = 100 * _SHIFT_LIMITS[0], 100 * _SHIFT_LIMITS[1]
    color_bar = draw_color_bar(limits, _RAMP, "Signal against its typical level (percentiles)")
    return arrange_grid([color_bar, draw_legend(["Time anomaly"], [_FLAG_COLOR])], 2)
