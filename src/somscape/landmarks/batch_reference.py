"""The distribution that batches are corrected toward, and the function that corrects one batch.

Rows belong softly to a few dozen landmarks. A stratum is one landmark within one protected group.
A batch is compared with the reference only in the composition of strata that both share, so that
a difference in abundance is not mistaken for a difference in a column's response.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from somscape._compute.cpu.batch_correction import (
    add_interpolated_shifts,
    compute_memberships,
    subtract_offsets,
    sum_blocks,
)
from somscape._parallel.threads import map_chunks

#: The floor of a column that has none.
NO_FLOOR = np.float32(-1e37)
_N_KNOTS, _N_BINS = 128, 128
_MAX_QUANTILES, _ROWS_PER_QUANTILE = 64, 16
#: A batch that shares less than this fraction of its rows is corrected proportionally less.
MIN_SHARED_FRACTION = 0.1
#: An offset that is estimated from this many rows is halved.
_RIDGE_ROWS = 10


class QuantileMap(NamedTuple):
    """A monotone function of each column; see `add_interpolated_shifts`."""

    grid: np.ndarray
    shifts: np.ndarray

    @classmethod
    def from_points(
        cls, inputs: np.ndarray, outputs: np.ndarray, floors: np.ndarray
    ) -> QuantileMap:
        """Interpolate ascending points, a row for each column. A floor is a fixed point."""
        starts = np.where(floors > NO_FLOOR, floors, inputs[:, 0])
        spans = np.where(inputs[:, -1] > starts, inputs[:, -1] - starts, 1)
        knots = starts[:, None] + spans[:, None] * np.linspace(0, 1, _N_KNOTS)
        shifts = np.empty(knots.shape, np.float32)
        for j, (x, y, floor) in enumerate(zip(inputs, outputs, floors, strict=True)):
            if floor > NO_FLOOR:
                x, y = np.append(floor, x[x > floor]), np.append(floor, y[x > floor].clip(floor))
            shifts[j] = np.interp(knots[j], x, y - x)
        return cls(np.array([starts, (_N_KNOTS - 1) / spans], np.float32), shifts)

    def apply(self, X: np.ndarray) -> np.ndarray:
        width = X.shape[1]
        return add_interpolated_shifts(X, self.grid[:, :width].copy(), self.shifts[:width])


class BatchMap(NamedTuple):
    """Corrects one batch: a quantile map, an offset for each landmark, and a second map."""

    first: QuantileMap
    offsets: np.ndarray
    second: QuantileMap

    def apply(self, X: np.ndarray, reference: BatchReference) -> np.ndarray:
        """Correct rows that have all the columns, or only the leading ones."""
        return self.second.apply(reference.subtract_offsets(self.first.apply(X), self.offsets))

    def is_valid(self, reference: BatchReference, width: int) -> bool:
        """Tell whether the arrays have the shapes and the type that the kernels rely on."""
        arrays = [*self.first, *self.second, self.offsets, reference.tapers]
        shapes = [
            *[(2, width), (width, _N_KNOTS)] * 2,
            (len(reference.landmarks), width),
            (2, width),
        ]
        return [a.shape for a in arrays] == shapes and all(a.dtype == np.float32 for a in arrays)


@dataclass(frozen=True, eq=False)
class BatchRows:
    """Finite rows sampled from one batch, with the index of each row's protected group."""

    values: np.ndarray
    groups: np.ndarray

    @cached_property
    def sorted_columns(self) -> tuple[np.ndarray, np.ndarray]:
        return sort_columns(self.values)


def sort_columns(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending order and values of each float32 column, as rows."""
    # Sorting integer keys that end in the index is several times faster than `argsort`.
    bits = np.ascontiguousarray(X.T).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(len(X))
    keys.sort()
    bits = (keys >> 32).astype(np.int32)
    return keys & 0xFFFFFFFF, (bits ^ (bits >> 31 & 0x7FFFFFFF)).view(np.float32)


def compute_strata(memberships: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """Return each row's weight in every stratum. A row of group -1 has none."""
    if n_groups == 1 and not groups.any():
        return memberships
    is_member = groups[:, None] == np.arange(n_groups)
    return (is_member[:, :, None] * memberships[:, None]).reshape(len(groups), -1)


class Overlap(NamedTuple):
    """How the rows of one batch meet the reference."""

    strata: np.ndarray  #: As `compute_strata` returns them.
    counts: np.ndarray  #: The batch's weight in each stratum.
    shared: np.ndarray  #: The smaller of its own and the other batches' fraction in each stratum.
    balance: np.ndarray  #: The smaller of those fractions over the larger.


@dataclass(frozen=True, eq=False)
class BatchReference:
    """Summaries of the corrected rows of all fitted batches. It holds none of the rows.

    Attributes
    ----------
    landmarks : in the leading columns, which decide the memberships.
    tapers : each column's floor, and the distance from it at which offsets reach their full size.
    counts, means : the weight and the mean row of each stratum.
    edges, histograms : each column's bin edges, and the weight of each bin in each stratum.
    """

    landmarks: np.ndarray
    bandwidth: float
    tapers: np.ndarray
    counts: np.ndarray
    means: np.ndarray
    edges: np.ndarray
    histograms: np.ndarray

    @classmethod
    def from_rows(
        cls,
        rows: np.ndarray,
        strata: np.ndarray,
        landmarks: np.ndarray,
        bandwidth: float,
        tapers: np.ndarray,
        n_jobs: int | None,
    ) -> BatchReference:
        counts = strata.sum(axis=0, dtype=np.float64) + 1e-9
        # Bins are narrower in the tails, where equal counts would span a wide range.
        ranks = (1 - np.cos(np.linspace(0, np.pi, _N_BINS + 1))) / 2
        bounds = (ranks * len(rows)).round().astype(np.int64)

        def bin_columns(start: int) -> tuple[np.ndarray, np.ndarray]:
            orders, columns = sort_columns(rows[:, start : start + 4])
            sums = np.array([sum_blocks(strata, order, bounds) for order in orders])
            return columns[:, bounds.clip(max=len(rows) - 1)], sums

        parts = map_chunks(bin_columns, range(0, rows.shape[1], 4), n_jobs)
        edges, histograms = map(np.concatenate, zip(*parts, strict=True))
        means = strata.T @ rows / counts[:, None]
        return cls(landmarks, bandwidth, tapers, counts, means, edges, histograms)

    def subtract_offsets(self, X: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        anchors = self.landmarks + offsets[:, : self.landmarks.shape[1]]
        offsets, tapers = offsets[:, : X.shape[1]], self.tapers[:, : X.shape[1]].copy()
        return subtract_offsets(X, anchors, self.bandwidth, offsets, tapers)

    def assign_strata(self, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
        memberships = compute_memberships(rows, self.landmarks, self.bandwidth)
        return compute_strata(memberships, groups, len(self.counts) // len(self.landmarks))

    def measure_overlap(self, strata: np.ndarray, *, is_included: bool) -> Overlap:
        """Compare a batch with the others. `is_included` if the reference counts its rows too."""
        counts = strata.sum(axis=0, dtype=np.float64) + 1e-9
        others = np.maximum(self.counts - counts, 1e-9) if is_included else self.counts
        fractions = np.array([counts / len(strata), others / others.sum()])
        shared = fractions.min(axis=0)
        return Overlap(strata, counts, shared, shared / fractions.max(axis=0))

    def match_quantiles(self, batch: BatchRows, overlap: Overlap) -> tuple[np.ndarray, np.ndarray]:
        """Return the quantiles of the batch and of the reference, in their shared composition."""
        shared_fraction = overlap.shared.sum()
        effective_rows = len(batch.values) * shared_fraction
        count = int(np.clip(effective_rows // _ROWS_PER_QUANTILE, 2, _MAX_QUANTILES))
        levels = (np.arange(count) + 0.5) / count
        # Within a stratum of very unequal abundance, the batches may hold different populations.
        composition = overlap.shared * overlap.balance
        row_weights = overlap.strata @ (composition / overlap.counts).astype(np.float32)
        orders, columns = batch.sorted_columns
        weights = row_weights[orders] + np.float32(1e-20)
        ranks = np.cumsum(weights, axis=1) - weights / 2
        bin_weights = self.histograms @ (composition / self.counts).astype(np.float32)
        bin_ranks = np.cumsum(np.pad(bin_weights, [(0, 0), (1, 0)]), axis=1)
        inputs, outputs = np.empty((2, len(columns), count))
        for j, (column, rank) in enumerate(zip(columns, ranks, strict=True)):
            inputs[j] = column[np.searchsorted(rank, (levels * rank[-1]).astype(np.float32))]
            outputs[j] = np.interp(levels * bin_ranks[j, -1], bin_ranks[j], self.edges[j])
        confidence = min(shared_fraction / MIN_SHARED_FRACTION, 1)
        # An isolated large shift is a quantile that fell on the other side of a gap in density.
        shifts = np.pad(outputs - inputs, [(0, 0), (2, 2)], "reflect")
        shifts = np.median(sliding_window_view(shifts, 5, axis=1), axis=2)
        return inputs, np.maximum.accumulate(inputs + confidence * shifts, axis=1)

    def estimate_offsets(self, rows: np.ndarray, overlap: Overlap) -> np.ndarray:
        """Return how far `rows` lie from the reference at each landmark.

        An offset shrinks to 0 where the batch has few rows, or a very different abundance: there,
        the two may be different populations.
        """
        shape = -1, len(self.landmarks)
        differences = overlap.strata.T @ rows - overlap.counts[:, None] * self.means
        trust = overlap.balance**2
        sums = (differences * trust[:, None]).reshape(*shape, rows.shape[1]).sum(axis=0)
        counts = overlap.counts.reshape(shape).sum(axis=0)
        return (sums / (counts + _RIDGE_ROWS)[:, None]).astype(np.float32)
