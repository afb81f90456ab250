"""Axes on a column's transformed scale, with ticks in the input's units."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from somscape.explorer.feature_cache import FeatureCache
from somscape.explorer.settings import Json
from somscape.plotting.palettes import compute_value_range
from somscape.preprocessing.transforms import NONE, Transform

_OUTLIER_MARGIN = 0.25  #: How far a plot extends past the robust range, as a fraction of it.
_MIN_TICK_SPACING = 0.01


@dataclass(frozen=True)
class Axis:
    """Maps values to positions, which are 0 and 1 at the transformed values `low` and `high`."""

    transform: Transform
    low: float
    high: float
    name: str = ""

    @classmethod
    def from_column(cls, features: FeatureCache, name: str, *, with_tails: bool = False) -> Axis:
        """Span a column's robust range, and `with_tails` all values that are not far outliers."""
        transform = features.get_transform(name)
        values = transform(features.data.get_preview([name])[:, 0])
        low, high = compute_value_range(values)
        if with_tails:
            margin, finite = _OUTLIER_MARGIN * (high - low), values[np.isfinite(values)]
            low = max(finite.min(initial=low), low - margin)
            high = min(finite.max(initial=high), high + margin)
        return cls(transform, float(low), float(high), name)

    @property
    def scale_name(self) -> str:
        return "" if self.transform == NONE else self.transform.kind

    def to_positions(self, values: np.ndarray) -> np.ndarray:
        return (self.transform(values) - self.low) / (self.high - self.low)

    def to_values(self, positions: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.transform.inverse(self.low + positions * (self.high - self.low))

    def compute_ticks(self, spacing: float, start: float = 0, stop: float = 1) -> list[Json]:
        """Return ticks between two positions. Labeled ones are `spacing` of that range apart."""
        low, high = np.clip(self.to_values(np.array([start, stop])), -1e30, 1e30).tolist()
        if not high > low:
            return []
        is_linear = self.transform == NONE or (low * high > 0 and 0.2 < high / low < 5)
        candidates = _list_linear_ticks(low, high, spacing) if is_linear else _list_log_ticks()
        values, may_label = (
            np.array([c for c in candidates if low <= c[0] <= high]).reshape(-1, 2).T
        )
        ticks: list[Json] = []
        for value, position, is_major in zip(
            values, self.to_positions(values), may_label, strict=True
        ):
            distances = [abs(position - tick["position"]) / (stop - start) for tick in ticks]
            has_label = is_major and all(
                distance >= spacing or not tick["label"]
                for distance, tick in zip(distances, ticks, strict=True)
            )
            if has_label or min(distances, default=1) >= _MIN_TICK_SPACING:
                label = format_tick(value) if has_label else ""
                ticks.append({"position": float(position), "label": label})
        return sorted(ticks, key=lambda tick: tick["position"])

    def compute_labels(self, spacing: float = 0.17) -> list[Json]:
        return [tick for tick in self.compute_ticks(spacing) if tick["label"]]


def _list_linear_ticks(low: float, high: float, spacing: float) -> list[tuple[float, bool]]:
    min_step = (high - low) * spacing
    decade = 10.0 ** math.floor(math.log10(min_step))
    step = next(m * decade for m in (1, 2, 2.5, 5, 10, 20) if m * decade > min_step)
    return [(i * step, True) for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _list_log_ticks() -> Iterator[tuple[float, bool]]:
    """Yield (value, whether it may have a label), in order of priority."""
    yield 0, True
    for mantissa in (1, 3, 2, 5, 4, 6, 7, 8, 9):
        for exponent in range(15, -9, -1):
            for sign in (1, -1):
                yield sign * mantissa * 10.0**exponent, mantissa in (1, 3)


def format_tick(value: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < 1e12 and abs(value) % (unit / 10) == 0:
            return f"{value / unit:.10g}{suffix}".replace("-", "−")
    return f"{value + 0.0:.10g}".replace("-", "−")


def compute_histogram(positions: np.ndarray, n_bins: int) -> list[int]:
    """Count the finite positions in bins from 0 to 1. The end bins also take those outside."""
    bins = np.clip(positions[np.isfinite(positions)] * n_bins, 0, n_bins - 1).astype(np.intp)
    return np.bincount(bins, minlength=n_bins).tolist()
