"""Approximate nearest neighbors among rows, with the landmarks as an inverted file index."""

import math
from typing import NamedTuple

import numpy as np

from somscape._compute.cpu.neighbors import (
    allocate_candidates,
    get_point_indices,
    get_squared_distances,
    rerank,
    scan_lists,
)
from somscape._data.matrices import make_row_slices
from somscape._parallel.threads import map_chunks, run_chunks
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import fit_kmeans

_BLOCK_ROWS = 4096
_BLOCK_PROBES = 2**19
_EXACT_ROWS = 4096  # Up to this many rows, a full scan is faster than fitting landmarks.
_CALIBRATION_ROWS = 1024
_MAX_LISTS = 4096
_MAX_SAFE_EXPONENT = 24  # Values within 2 to the ± this have float32 squares with room to spare.


class ProbeRule(NamedTuple):
    """A query scans its `probe_count` nearest lists, but none beyond `ratio` times the nearest."""

    probe_count: int
    ratio: float = math.inf


class InvertedLists:
    """Finite float32 rows, sorted by their nearest landmark. `sizes` counts those of each."""

    def __init__(self, index: LandmarkIndex, rows: np.ndarray, sizes: np.ndarray) -> None:
        self.index, self.rows, self.sizes = index, rows, sizes
        self._offsets = np.append(0, np.cumsum(sizes)).astype(np.int32)
        extents = np.abs(rows[:: len(rows) // 64 + 1] - rows[len(rows) // 2].astype(np.float64))
        exponent = math.frexp(np.median(extents.max(axis=1)))[1]
        self._exponent = exponent if abs(exponent) > _MAX_SAFE_EXPONENT else 0
        self._points = self._rescale(rows)

    @classmethod
    def from_rows(
        cls, index: LandmarkIndex, rows: np.ndarray, n_jobs: int | None = -1
    ) -> tuple[InvertedLists, np.ndarray]:
        """Sort `rows` into lists. Also return the permutation that sorted them."""
        landmarks = index.find_nearest(rows, 1, n_jobs)[0][:, 0]
        return cls.from_landmarks(index, rows, landmarks, np.arange(len(rows)))

    @classmethod
    def from_landmarks(
        cls, index: LandmarkIndex, rows: np.ndarray, landmarks: np.ndarray, selected: np.ndarray
    ) -> tuple[InvertedLists, np.ndarray]:
        """Do `from_rows` for `rows[selected]`, whose nearest `landmarks` are known."""
        order = selected[np.argsort(landmarks.astype(np.uint16), kind="stable")]
        sizes = np.bincount(landmarks, minlength=len(index.landmarks))
        return cls(index, rows.take(order, axis=0), sizes), order

    def _rescale(self, rows: np.ndarray) -> np.ndarray:
        if not self._exponent:
            return rows
        with np.errstate(over="ignore"):
            return np.ldexp(rows, -self._exponent).clip(-1e38, 1e38)

    def scan(self, queries: np.ndarray, k: int, *passes: np.ndarray) -> np.ndarray:
        """Return the candidates of float32 `queries`; each pass is a matrix of their probes."""
        candidates, queries = allocate_candidates(len(queries), k), self._rescale(queries)
        for probes in passes:
            scan_lists(queries, self._points, self._offsets, probes, k, candidates)
        return candidates

    def scan_until_match(self, queries: np.ndarray, k: int, probes: np.ndarray) -> np.ndarray:
        """Do `scan`, but stop for a query that equals a row of its first list."""
        candidates = self.scan(queries, k, probes[:, :1])
        others = np.where(get_squared_distances(candidates, k)[:, :1] == 0, -1, probes[:, 1:])
        scan_lists(self._rescale(queries), self._points, self._offsets, others, k, candidates)
        return candidates

    def search(
        self, queries: np.ndarray, k: int, rule: ProbeRule, n_jobs: int | None = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices into `rows` of each query's `k` nearest, and their distances.

        Requires: finite float32 queries; `k` at most the number of rows.
        """
        indices = np.empty((len(queries), k), np.int32)
        distances = np.empty((len(queries), k), np.float32)

        def search_block(block: slice) -> None:
            indices[block], distances[block] = self._search_block(queries[block], k, rule)

        block_rows = min(
            _BLOCK_ROWS, _BLOCK_PROBES // rule.probe_count, max(len(queries) // 4, 256)
        )
        run_chunks(search_block, make_row_slices(len(queries), block_rows), n_jobs)
        return indices, distances

    def _search_block(
        self, queries: np.ndarray, k: int, rule: ProbeRule
    ) -> tuple[np.ndarray, np.ndarray]:
        probes, to_landmarks = self.index.find_nearest(
            queries, min(rule.probe_count, len(self.sizes)), 1
        )
        if rule.ratio < math.inf:
            probes[to_landmarks > rule.ratio * to_landmarks[:, :1]] = -1
        # The nearest lists go first, so that few points of the others pass the threshold.
        indices = get_point_indices(self.scan(queries, k, probes[:, :2], probes[:, 2:]), k).copy()
        squared_distances = rerank(self._rescale(queries), self._points, indices)
        distances = np.ldexp(np.sqrt(squared_distances), self._exponent)
        if len(incomplete := np.flatnonzero(indices.min(axis=1) < 0)):
            wider = ProbeRule(4 * rule.probe_count)
            indices[incomplete], distances[incomplete] = self._search_block(
                queries[incomplete], k, wider
            )
        return indices, distances

    def search_self(
        self, k: int, rule: ProbeRule, n_jobs: int | None = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what `search` does for `rows`, with no row among its own neighbors."""
        indices, distances = self.search(self.rows, k + 1, rule, n_jobs)
        own = np.arange(len(indices))
        # Only among duplicates is a row not first, and there the first is at distance 0 as well.
        duplicates = np.flatnonzero(indices[:, 0] != own)
        block = indices[duplicates]
        indices[duplicates] = np.where(block == duplicates[:, None], block[:, :1], block)
        return indices[:, 1:], distances[:, 1:]

    def calibrate(
        self, k: int, recall: float, rng: np.random.Generator, n_jobs: int | None = -1
    ) -> ProbeRule:
        """Return a rule that finds the fraction `recall` of a row's `k` nearest other rows.

        The rule comes from an exact search for a sample of rows, plus three standard errors.
        """
        list_count = len(self.sizes)
        if list_count == 1 or recall >= 1:
            return ProbeRule(list_count)
        sample = self.rows[np.sort(rng.choice(len(self.rows), _CALIBRATION_ROWS))]
        k = min(k + 1, len(self.rows))

        def find_lists(block: slice) -> np.ndarray:
            probes = np.tile(np.arange(list_count, dtype=np.int32), (len(sample[block]), 1))
            exact = get_point_indices(self.scan(sample[block], k, probes), k)[:, 1:]
            return np.searchsorted(self._offsets, exact, "right") - 1

        lists = np.vstack(list(map_chunks(find_lists, make_row_slices(len(sample), 128), n_jobs)))
        distances = self.index.compute_distances(sample, n_jobs)
        ranks = np.take_along_axis(distances.argsort(kind="stable").argsort(), lists, axis=1)
        ratios = np.take_along_axis(distances, lists, axis=1)
        ratios /= np.maximum(distances.min(axis=1, keepdims=True), ratios * 1e-9 + 1e-300)
        error = (ranks <= np.quantile(ranks, recall)).mean(axis=1).std() / math.sqrt(len(sample))
        misses = max(1 - recall - 3 * error, 0)
        count = int(np.quantile(ranks, 1 - misses / 2, method="higher")) + 1
        ratios[ranks >= count] = 1e9
        return ProbeRule(count, float(np.quantile(ratios, 1 - misses, method="higher")) + 1e-9)


def fit_inverted_lists(
    rows: np.ndarray, rng: np.random.Generator, n_jobs: int | None = -1
) -> tuple[InvertedLists, np.ndarray]:
    """Fit landmarks to finite float32 rows, and return what `InvertedLists.from_rows` does."""
    landmarks = rows[:1]
    if len(rows) > _EXACT_ROWS:
        list_count = min(2 * math.isqrt(len(rows)), _MAX_LISTS)
        sample = rows[rng.choice(len(rows), min(64 * list_count, len(rows)), replace=False)]
        landmarks = fit_kmeans(sample, list_count, rng, max_epochs=4, n_jobs=n_jobs)
    return InvertedLists.from_rows(LandmarkIndex(landmarks), rows, n_jobs)
