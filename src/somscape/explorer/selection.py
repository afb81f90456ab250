"""The selected rows, and the columns that separate them from the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from somscape._data.batch import Exclusion
from somscape.estimators.atlas.regions import Region, RegionStep
from somscape.explorer.axes import Axis, compute_histogram
from somscape.explorer.dataset_cache import DatasetCache
from somscape.explorer.feature_cache import FeatureCache
from somscape.explorer.settings import Json
from somscape.plotting.palettes import compute_value_range

type SelectionMode = Literal["new", "add", "remove"]

_MAX_COMPARED_ROWS = 5000
_MAX_COMPARED_VALUES = 2**21
_MAX_RANKED_COLUMNS = 40
_N_BINS = 32


@dataclass(frozen=True, eq=False)
class Selection:
    """One or more rows, stored as a bit for every row so that the history stays small.

    `region` finds the same rows in any data, if they were selected by lassos and clusters alone.
    """

    bits: np.ndarray
    total_count: int
    region: Region | None = None

    @classmethod
    def combine(
        cls,
        previous: Selection | None,
        mask: np.ndarray,
        mode: SelectionMode,
        region: Region | None,
    ) -> Selection | None:
        """Return the rows of `mask`: alone, added to `previous` or removed from it."""
        if previous is not None and mode != "new":
            mask = previous.mask & ~mask if mode == "remove" else previous.mask | mask
            first = previous.region
            step = RegionStep(mode, region=region)
            region = Region(first.map, (*first.steps, step)) if first and region else None
        elif mode == "remove":
            return None
        return cls(np.packbits(mask), len(mask), region) if mask.any() else None

    @property
    def mask(self) -> np.ndarray:
        return _unpack_mask(self)


@lru_cache(3)
def _unpack_mask(selection: Selection) -> np.ndarray:
    return np.unpackbits(selection.bits, count=selection.total_count).view(bool)


def find_nearest_row(xy: np.ndarray, point: Sequence[float], radii: Sequence[float]) -> int | None:
    """Return the row nearest to `point`, if any is within the ellipse of `radii`."""
    candidates = np.flatnonzero(np.abs(xy[:, 0] - point[0]) <= radii[0])
    distances = np.hypot(*((xy[candidates] - point) / radii).T)
    is_near = distances <= 1
    return int(candidates[is_near][distances[is_near].argmin()]) if is_near.any() else None


def compute_cliffs_delta(inside: np.ndarray, sorted_outside: np.ndarray) -> float:
    """Return P(inside > outside) - P(inside < outside), over all pairs of values."""
    ranks = sum(np.searchsorted(sorted_outside, inside, side).mean() for side in ("left", "right"))
    return float(ranks / len(sorted_outside) - 1)


def rank_columns(features: FeatureCache, mask: np.ndarray) -> list[Json]:
    """Compare the rows of `mask` with the others in each column, by descending |Cliff's delta|.

    If all pass the row filters, so do the others.
    Medians are in the input's units, and histograms on the transformed scale.
    """
    others, codes = ~mask, features.filter_codes
    if codes is not None and not codes[mask].any():
        others &= codes == Exclusion.INCLUDED
    if not others.any():
        return []
    data = features.data
    size = min(_MAX_COMPARED_ROWS, max(_MAX_COMPARED_VALUES // len(data.numeric_columns), 100))
    samples = [np.sort(_sample_values(data, side, size).T) for side in (mask, others)]
    comparisons = []
    for name, *pair in zip(data.numeric_columns, *samples, strict=True):
        inside, outside = (values[np.isfinite(values)] for values in pair)
        if inside.size and outside.size:
            comparisons.append((compute_cliffs_delta(inside, outside), name, inside, outside))
    comparisons.sort(key=lambda comparison: -abs(comparison[0]))

    def describe_comparison(delta: float, name: str, *pair: np.ndarray) -> Json:
        transform = features.get_transform(name)
        balanced = np.concatenate([v[np.linspace(0, len(v) - 1, 500).astype(int)] for v in pair])
        axis = Axis(transform, *compute_value_range(transform(balanced)))
        inside, outside = (compute_histogram(axis.to_positions(v), _N_BINS) for v in pair)
        return {
            "name": name,
            "label": features.get_title(name),
            "delta": delta,
            "medians": [float(np.median(values)) for values in pair],
            "inside": inside,
            "outside": outside,
        }

    return [describe_comparison(*comparison) for comparison in comparisons[:_MAX_RANKED_COLUMNS]]


def _sample_values(data: DatasetCache, mask: np.ndarray, size: int) -> np.ndarray:
    """Return up to `size` random rows of `mask`, from the preview if it has enough."""
    previewed = np.flatnonzero(mask[data.preview_rows])
    if len(previewed) >= size // 2:
        return data.preview_values[previewed[:size]]
    rows = np.flatnonzero(mask)
    rows = np.random.default_rng(0).choice(rows, min(size, len(rows)), replace=False)
    return data.read_rows(rows, list(data.numeric_columns))
