"""The figure of a stream's drift level."""

from collections.abc import Sequence

import numpy as np

from somscape.plotting.axes import TICK_SIZE, Axes
from somscape.plotting.scene import Chart, Scene
from somscape.plotting.text import elide_text, measure_text

_LEVEL_COLOR, _ALARM_COLOR, _EPISODE_COLOR = "#14609e", "#b3261e", "#fbdcd7"


def draw_drift(
    rows: np.ndarray,
    levels: np.ndarray,
    episodes: Sequence[tuple[int, int | None, float, Sequence[str]]],
) -> Scene:
    """Draw `levels` at `rows`, and shade each episode (start, end, peak, column names)."""
    scene, row_count = Scene(520, 200), max(int(rows.max(initial=0)) + 1, 10)
    axes = Axes(34, 14, 480, 158, (0, row_count), (0, 1.08 * np.nanmax(levels, initial=1.2)))
    label_start = 0.0
    for start, end, peak, columns in episodes:
        left, right = axes.transform([start, end or row_count], 0)[:, 0]
        names = ", ".join(columns)
        box = left, axes.top, max(right - left, 0.8), axes.height
        scene.add_rectangles([box], _EPISODE_COLOR, [f"Row {start:,}: {names}; peak {peak:.1f}"])
        label = elide_text(names, 110, TICK_SIZE)
        width = measure_text(label, TICK_SIZE)
        if (left := min(left, scene.width - width)) >= label_start:
            scene.add_text(left, 7, label, size=TICK_SIZE, color=_ALARM_COLOR)
            label_start = left + width + 8
    scene.add_paths([axes.transform([0, row_count], 1)], _ALARM_COLOR)
    points = axes.transform(rows, levels)
    for segment in np.split(points, np.flatnonzero(np.isnan(levels))):
        if len(segment := segment[np.isfinite(segment[:, 1])]) > 1:
            scene.add_paths([segment], _LEVEL_COLOR, 0.8)
    axes.draw_x_axis(scene, "Row")
    axes.draw_y_axis(scene, "Level")
    subtitle = "An episode (shaded) starts when the level reaches 1. Labels name its columns."
    return Chart([scene], "Drift from the reference", subtitle).compose()
