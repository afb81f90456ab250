"""Estimating transforms, centers and scales from a sample of rows."""

import math
from collections.abc import Sequence

import numpy as np

from somscape._data.schema import Column
from somscape.preprocessing.transforms import MAX_PARAMETER, MIN_PARAMETER, NONE, Transform

MASS_COFACTOR = 5.0
_DEFAULT_KINDS = {"mass": "asinh", "linear": "asinh", "log": "log"}
_MIN_NEGATIVE_COUNT = 20
_LOGICLE_DECADES = 4.5
#: Columns whose ranges differ by more than this factor are assumed to be in different units.
_UNIT_RATIO = 10


def resolve_transform(request: Transform, column: Column) -> Transform:
    """Resolve as much of `request` as the column's measurement type determines."""
    if request.kind == "auto":
        request = Transform(_DEFAULT_KINDS.get(column.measurement_type, "none"))
    if request == Transform("asinh") and column.measurement_type == "mass":
        return Transform("asinh", (MASS_COFACTOR,))
    return request


def estimate_transform(kind: str, values: np.ndarray) -> Transform:
    """Return an asinh, log or logicle transform with parameters estimated from `values`."""
    values = values[np.isfinite(values)]
    if kind == "log":
        return Transform("log", (_round_parameter(_estimate_log_floor(values)),))
    cofactor = _round_parameter(_estimate_noise_width(values))
    if kind == "asinh":
        return Transform("asinh", (cofactor,))
    # The rule of Parks, Roederer and Moore: the linear region just covers the negative values.
    top = _round_parameter(max(float(values.max(initial=0)), 100 * cofactor))
    width = (_LOGICLE_DECADES - math.log10(top / cofactor)) / 2
    return Transform("logicle", (top, round(max(width, 0.25), 2), _LOGICLE_DECADES, 0.0))


def _round_parameter(value: float) -> float:
    """Keep three digits, so that the printed value is the one in use."""
    return float(f"{min(max(value, MIN_PARAMETER), MAX_PARAMETER):.3g}")


def _estimate_noise_width(values: np.ndarray) -> float:
    """Return the magnitude below which a fluorescence value is noise around zero."""
    negative, positive = -values[values < 0], values[values > 0]
    width = 0.0
    if len(negative) >= _MIN_NEGATIVE_COUNT:
        # For normal noise the 95th percentile is 2.9 medians; a longer tail is outliers.
        width = float(np.min(np.quantile(negative, [0.5, 0.95]) * [6, 1]))
    if not len(positive):
        return width or 1.0
    # Noise is symmetric, so it produces as many positive values as negative or clipped ones.
    mirror_fraction = min(len(values) / len(positive) - 1, 0.5)
    lowest, median, mirrored = np.quantile(positive, [0.01, 0.5, mirror_fraction]).tolist()
    if width and len(negative) >= len(values) / 100:
        return min(width, 4 * mirrored) if mirror_fraction < 0.5 else width
    # All but the lowest percentile is then signal, which belongs in the logarithmic region.
    width = max(min(width, 4 * mirrored), min(lowest, median / 10))
    return max(width, mirrored) if mirror_fraction >= 0.01 else width


def _estimate_log_floor(values: np.ndarray) -> float:
    positive = values[values > 0]
    if not len(positive):
        return 1.0
    if len(positive) == len(values):
        return float(positive.min()) / 1000  # Below the rows that were not sampled, too.
    return float(np.quantile(positive, 0.01)) / 2


class ColumnStatistics:
    """Robust statistics of each of `columns`, ignoring missing values."""

    def __init__(self, columns: Sequence[np.ndarray]) -> None:
        self._sorted = np.array(columns, np.result_type(np.float32, *{c.dtype for c in columns}))
        is_finite = np.isfinite(self._sorted)
        self._sorted[~is_finite] = np.nan
        self._sorted.sort(axis=1)
        self._counts = is_finite.sum(axis=1)
        self.medians = self._get_quantiles(0.5)
        inner = self._get_quantiles(0.999) - self._get_quantiles(0.001)
        #: The range of each column without its outliers.
        self.ranges = np.where(inner > 0, inner, self._get_quantiles(1) - self._get_quantiles(0))

    def _get_quantiles(self, fraction: float) -> np.ndarray:
        """Return the nearest value of each column, or 0 for a column without values."""
        if not self._sorted.size:
            return np.zeros(len(self._sorted))
        ranks = np.rint(fraction * (self._counts - 1)).astype(np.intp)
        return np.nan_to_num(self._sorted[np.arange(len(ranks)), ranks]).astype(np.float64)

    def compute_scales(self) -> np.ndarray:
        """Return robust standard deviations; 1 for a column that is constant up to rounding."""
        spreads = np.array([self._compute_spread(j) for j in range(len(self.medians))])
        return np.where(spreads > max(1e-24 * float(np.median(spreads)), 1e-300), spreads, 1.0)

    def _compute_spread(self, index: int) -> float:
        """Return a winsorized standard deviation, which 10% of outliers barely change."""
        median = self.medians[index]
        if self.ranges[index] <= 1e-15 * abs(median):
            return 0.0
        deviations = self._sorted[index, : self._counts[index]].astype(np.float64) - median
        limit = 2.5 * float(np.quantile(np.abs(deviations), 0.9))
        if limit == 0:  # Nearly all rows tie. A rare flag then weighs as much as a common one.
            return float(np.median(np.abs(deviations[deviations != 0]))) / 2
        return float(np.clip(deviations / limit, -1, 1).std()) * limit

    def find_skewed_columns(self) -> np.ndarray:
        """Return a mask of the non-negative columns that are skewed in both bulk and tail."""
        minimum, low, upper_quartile, high, tail = map(
            self._get_quantiles, (0, 0.05, 0.75, 0.95, 0.999)
        )
        bulk = upper_quartile - low
        is_skewed = (high - self.medians > 3 * bulk) & (tail - self.medians > 25 * bulk)
        return is_skewed & (bulk > 0) & (minimum >= 0)


def have_different_units(ranges: np.ndarray) -> bool:
    """Return whether the columns' `ranges` show that they are in different units."""
    ranges = ranges[ranges > 0]
    if len(ranges) < 2:
        return False
    # Principal components share a unit, and are in order of decreasing variance.
    ranks = np.argsort(np.argsort(ranges))
    if len(ranges) >= 8 and np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] < -0.9:
        return False
    # Among many columns in one unit, such as pixels, a few barely vary.
    narrow = np.quantile(ranges, 0.1 if len(ranges) > 16 else 0, method="lower")
    return bool(ranges.max() > _UNIT_RATIO * narrow)


def compute_decade_scales(transforms: Sequence[Transform]) -> np.ndarray:
    """Return scales that make a tenfold change count the same under different transforms."""
    widths = np.array([transform.decade_width for transform in transforms])
    is_nonlinear = np.array([transform != NONE for transform in transforms])
    return np.where(is_nonlinear, widths / (widths[is_nonlinear].max(initial=0) or 1), 1.0)
