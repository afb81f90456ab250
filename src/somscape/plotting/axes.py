"""The parts that figures share: axes, color bars and legends."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from somscape.plotting.palettes import get_color_ramp
from somscape.plotting.scene import MUTED_COLOR, Scene
from somscape.plotting.text import elide_text, measure_text

type Limits = tuple[float, float]

TICK_SIZE = 7.0  #: The font size of tick and axis labels.
MAX_LABEL_WIDTH = 340  #: Points, or about 80 characters, past which a row's name is elided.


def compute_ticks(limits: Limits, length: float) -> dict[float, str]:
    """Return round values within `limits` and their labels, to fit an axis of `length` points."""
    low, high = limits
    exponent = math.floor(math.log10((high - low) / max(length / 22, 3)))
    ticks: dict[float, str] = {}
    for factor in (1, 2, 5, 10, 20, 50):
        step, largest = factor * 10.0**exponent, max(abs(low), abs(high))
        power = exponent + (factor >= 10)
        spec = f",.{max(-power, 0)}f"
        if power < -4 or largest >= 1e7:
            spec = f".{max(math.floor(math.log10(largest)) - power, 0) + 1}g"
        values = np.arange(math.ceil(low / step - 1e-9), high / step + 1e-9) * step
        if ticks and len(values) < 2:
            break
        ticks = {v: format(v + 0, spec).replace("-", "−") for v in values.tolist()}
        # A label at the end of an axis is shifted inward, by up to half of its width.
        width = max(measure_text(label, TICK_SIZE) for label in ticks.values())
        if length * step / (high - low) >= max(20, 1.5 * width + 4):
            break
    return ticks


def pad_limits(values: np.ndarray, fraction: float = 0.08) -> Limits:
    """Return the range of the finite values, extended by `fraction` at each end."""
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    padding = fraction * (high - low) or 0.1 * abs(high) or 1
    return low - padding, high + padding


class Axes(NamedTuple):
    """A rectangle of a scene, in points, and the data limits that it spans."""

    left: float
    top: float
    width: float
    height: float
    x_limits: Limits
    y_limits: Limits = (0, 1)

    @property
    def bottom(self) -> float:
        return self.top + self.height

    def transform(self, x: ArrayLike, y: ArrayLike) -> np.ndarray:
        """Return the scene coordinates of data, with x and y along a new last axis."""
        (x_low, x_high), (y_low, y_high) = self.x_limits, self.y_limits
        x = self.left + (np.asarray(x, float) - x_low) * (self.width / (x_high - x_low))
        y = self.bottom - (np.asarray(y, float) - y_low) * (self.height / (y_high - y_low))
        return np.stack(np.broadcast_arrays(x, y), axis=-1)

    def draw_x_axis(self, scene: Scene, label: str = "", *, has_ticks: bool = True) -> None:
        """Draw the axis in the 26 points below the rectangle."""
        y, lines, text_end = self.bottom, [], -math.inf
        for value, text in (compute_ticks(self.x_limits, self.width) if has_ticks else {}).items():
            x, half = self.transform(value, 0)[0], measure_text(text, TICK_SIZE) / 2
            lines.append([(x, y), (x, y + 2.5)])
            x = min(max(x, half), scene.width - half)
            if x - half >= text_end + 4:
                scene.add_text(x, y + 8.5, text, size=TICK_SIZE, color=MUTED_COLOR, align="center")
                text_end = x + half
        scene.add_paths([[(self.left, y), (self.left + self.width, y)], *lines], MUTED_COLOR)
        center, label = self.left + self.width / 2, elide_text(label, scene.width, TICK_SIZE)
        scene.add_text(center, y + (20 if has_ticks else 9), label, size=TICK_SIZE, align="center")

    def draw_y_axis(self, scene: Scene, label: str = "", *, has_ticks: bool = True) -> None:
        """Draw the axis to the left of the rectangle, with `label` at the scene's edge."""
        x, lines = self.left, []
        for value, text in (compute_ticks(self.y_limits, self.height) if has_ticks else {}).items():
            y = self.transform(0, value)[1]
            lines.append([(x - 2.5, y), (x, y)])
            scene.add_text(x - 4.5, y, text, size=TICK_SIZE, color=MUTED_COLOR, align="right")
        scene.add_paths([[(x, self.top), (x, self.bottom)], *lines], MUTED_COLOR)
        center, label = self.top + self.height / 2, elide_text(label, self.height + 8, TICK_SIZE)
        scene.add_text(5, center, label, size=TICK_SIZE, align="center", vertical=True)


def draw_color_bar(limits: Limits, ramp: str, label: str = "", width: float = 130) -> Scene:
    """Draw a horizontal bar of `width` points, with ticks and `label` below it."""
    scene = Scene(max(width, measure_text(label, TICK_SIZE)), 30 if label else 19)
    left = (scene.width - width) / 2
    scene.add_raster((left, 0, width, 5), get_color_ramp(ramp)[None, ::3].copy())
    Axes(left, 0, width, 5, limits).draw_x_axis(scene, label)
    return scene


def draw_legend(names: Sequence[str], colors: Sequence[str], width: float = 270) -> Scene:
    """Draw colored dots with their names, flowing in lines of at most `width` points."""
    scene, x = Scene(0, 13 * bool(names)), 0.0
    for name, color in zip(names, colors, strict=False):
        name = elide_text(name, max(width, MAX_LABEL_WIDTH))
        entry_width = 11 + measure_text(name)
        if x and x + entry_width > width:
            x, scene.height = 0, scene.height + 13
        scene.add_circles([(x + 4, scene.height - 6.5)], color, 3.2)
        scene.add_text(x + 11, scene.height - 6.5, name)
        scene.width, x = max(scene.width, x + entry_width), x + entry_width + 10
    return scene
