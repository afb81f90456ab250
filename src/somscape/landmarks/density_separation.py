"""Density dip tests between the two clusters of each merge in a dendrogram."""

from typing import NamedTuple

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu.agglomeration import BINS, MARGIN_BINS, compute_profiles
from somscape._compute.simd.operations import WIDTH
from somscape._data.matrices import make_row_slices
from somscape._parallel.threads import run_chunks

# Thresholds on the minimum density relative to the lower of the two modes. Between the halves of
# one Gaussian, that ratio is about 1.3.
_GAP, _VALLEY, _DEEP_DIP, _DIP = 0.1, 0.6, 0.85, 0.95
_STANDARD_ERRORS = 2.5
_BORDER_WIDTH = 0.4  # The central fraction of the distance between two landmarks.
_MAX_LEAKAGE = 0.25
_MAX_STRAY_FRACTION = 0.005
_MIN_PROFILE_ROWS, _MIN_SEPARATED_ROWS = 5, 10
_N_TOP_MERGES = 12


class DensitySeparation(NamedTuple):
    """For each merge, whether it crosses a significant valley, and whether a nearly empty one."""

    has_valley: np.ndarray
    has_gap: np.ndarray
    is_unimodal_between_gaps: bool  #: Whether each part that the gaps separate is unimodal.
    is_multimodal: bool  #: Whether any merge crosses a dip that noise would not produce.
    is_enclosed: np.ndarray  #: For both sides of each valley, whether few rows border on others.


class _LeafOrder(NamedTuple):
    """An order of the landmarks in which each cluster is contiguous."""

    ranks: np.ndarray  #: Each landmark's index in that order.
    bounds: np.ndarray  #: For each merge, the starts of its two clusters, and the end.

    @classmethod
    def from_merges(cls, merges: np.ndarray) -> _LeafOrder:
        sizes, ranks, bounds = [1] * (len(merges) + 1), [0] * (len(merges) + 1), []
        for a, b in merges.tolist():
            sizes[a] += sizes[b]
        for a, b in merges[::-1].tolist():
            sizes[a] -= sizes[b]
            ranks[b] = ranks[a] + sizes[a]
            bounds.append((ranks[a], ranks[b], ranks[b] + sizes[b]))
        return cls(np.array(ranks), np.array(bounds[::-1]))


def find_border_pairs(
    neighbors: np.ndarray, distances: np.ndarray, squared_distances: np.ndarray
) -> np.ndarray:
    """Return the two nearest landmarks of the rows that lie near the border between those.

    `squared_distances` holds the landmarks' squared distances, in the unit of `distances`.
    """
    first, second = neighbors[:, 0], neighbors[:, 1]
    counts = np.bincount(first)
    leave_one_out = distances[:, 0] * (counts / np.maximum(counts - 1, 1))[first]
    margin = distances[:, 1] ** 2 - leave_one_out**2
    return neighbors[
        (margin < _BORDER_WIDTH * squared_distances[first, second]) | (counts == 1)[first], :2
    ]


def measure_separation(
    rows: np.ndarray,
    row_indices: np.ndarray,
    nearest: np.ndarray,
    borders: np.ndarray,
    merges: np.ndarray,
    n_jobs: int | None = -1,
) -> DensitySeparation:
    """Test `merges` on the rows at `row_indices`, given each row's `nearest` landmark."""
    leaves = _LeafOrder.from_merges(merges)
    ranks = leaves.ranks.astype(np.int16)[nearest[row_indices]]
    row_bounds = np.r_[0, np.bincount(ranks, minlength=len(merges) + 1).cumsum()][leaves.bounds]
    sizes = np.diff(row_bounds)
    density, variance = _estimate_densities(
        rows, row_indices[np.argsort(ranks, kind="stable")], row_bounds, n_jobs
    )
    merge_indices = np.arange(len(merges))
    low = 2 + density[:, 2 : BINS - 1].argmin(axis=1)
    peak = np.where(density[:, 0] < density[:, BINS], 0, BINS)

    def is_below(ratio: float) -> np.ndarray:
        error = np.sqrt(ratio**2 * variance[merge_indices, peak] + variance[merge_indices, low] + 1)
        return (
            ratio * density[merge_indices, peak] - density[merge_indices, low]
            > _STANDARD_ERRORS * error
        )

    # The rows between two small clusters may be few only because other clusters contain them.
    n_leaving, n_crossing = _count_border_rows(leaves, borders)
    smaller = sizes.min(axis=1)
    n_leaked = n_leaving[merge_indices, sizes.argmin(axis=1)]
    is_enclosed = n_leaving + 2 * np.sqrt(n_leaving) < _MAX_LEAKAGE * smaller[:, None]
    has_valley = is_below(_VALLEY) & is_enclosed.any(axis=1)
    is_enclosed &= has_valley[:, None]
    has_gap = has_valley & (density[merge_indices, low] <= _GAP * density[merge_indices, peak])
    # The center of several separated clusters has no rows, so its profile shows no mode.
    is_isolated = np.maximum(n_leaked, n_crossing) <= _MAX_STRAY_FRACTION * smaller
    is_isolated &= smaller >= _MIN_SEPARATED_ROWS
    contains_gap = [False] * (len(merges) + 1)
    for step, (a, b) in enumerate(merges.tolist()):
        has_gap[step] |= is_isolated[step] and (contains_gap[a] or contains_gap[b])
        contains_gap[a] = has_gap[step]

    has_dip = is_below(_DIP)[~has_gap][-_N_TOP_MERGES:].any() or (has_valley & ~has_gap).any()
    has_valley |= has_gap
    is_multimodal = has_valley.any() or is_below(_DEEP_DIP)[-_N_TOP_MERGES:].any()
    return DensitySeparation(has_valley, has_gap, not has_dip, bool(is_multimodal), is_enclosed)


def _count_border_rows(leaves: _LeafOrder, borders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count each cluster's rows that border on any other, and the rows between each merged pair."""
    side = len(leaves.ranks) + 1
    first, second = leaves.ranks[borders.T] + 1
    table = np.bincount(first * side + second, minlength=side**2).reshape(side, side)
    table = table.cumsum(axis=1, out=table).cumsum(axis=0, out=table)

    def count_between(group: tuple, other: tuple) -> np.ndarray:
        (a, b), (c, d) = group, other
        return table[b, d] - table[a, d] - table[b, c] + table[a, c]

    start, middle, stop = leaves.bounds.T
    left, right = (start, middle), (middle, stop)
    n_leaving = [
        count_between(group, (0, side - 1)) - count_between(group, group) for group in (left, right)
    ]
    return np.transpose(n_leaving), count_between(left, right) + count_between(right, left)


def _estimate_densities(
    rows: np.ndarray, order: np.ndarray, bounds: np.ndarray, n_jobs: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row counts in windows between the centers of each merge, and their variances."""
    sizes = np.diff(bounds)
    steps = np.ceil(sizes / np.clip(sizes // 8, 256, 4096))
    large = np.flatnonzero(sizes.min(axis=1) >= _MIN_PROFILE_ROWS)
    spans = np.stack([bounds[:, :2], bounds[:, 1:], steps], axis=2)[large].astype(np.int32)
    profiles = np.zeros((len(large), 2, BINS + 2 * MARGIN_BINS))
    rows = np.ascontiguousarray(rows, np.float32)
    unit = 1 / (np.median(np.abs(rows[:256] - rows[0].astype(np.float64)).max(axis=1)) or 1)

    def compute_block(part: slice) -> None:
        centers = allocate_aligned(2 * round_up(rows.shape[1], WIDTH), np.float32)
        out = profiles[part].reshape(-1, profiles.shape[2])
        compute_profiles(rows, order, spans[part].reshape(-1), unit, centers, out)

    run_chunks(compute_block, make_row_slices(len(large), 32)[::-1], n_jobs)
    windows = np.zeros((len(sizes), 2, BINS + 1))
    windows[large] = profiles[..., :-1] + profiles[..., 1:]
    weighted = windows * steps[..., None]
    return weighted.sum(axis=1), (weighted * steps[..., None]).sum(axis=1)
