"""The CPU back end: it owns the buffers, and runs the search, projection and sum kernels."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from somscape._compute.backend import LandmarkTotals, ProjectionParams, ProjectionResult
from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu import projection, search, sums
from somscape._compute.cpu.candidate_search import CandidateSearch
from somscape._compute.cpu.packed_landmarks import PackedLandmarks, Precision, pack_landmarks
from somscape._compute.cpu.search import SearchResult
from somscape._compute.cpu.tiles import (
    TILE,
    allocate_tile_buffers,
    make_tile_order,
    pad_points,
    split_by_dtype,
)
from somscape._data.matrices import make_row_slices

_PRUNED_BLOCK_SIZE = 8192  # Smaller blocks are searched without pruning, three times as slowly.
_MAX_BLOCK_SIZE = 16384
_FULL_SCAN_THRESHOLD = 4  # Up to this row count, a full scan is faster than a tile.
_UNWEIGHTED = np.empty(0)


class Ties(NamedTuple):
    """Rows whose neighbors are all equidistant, and all the landmarks tied for nearest."""

    rows: np.ndarray
    counts: np.ndarray
    landmarks: np.ndarray


class Neighbors(NamedTuple):
    """The position-independent input of a block's projection."""

    result: SearchResult
    ties: list[Ties]


class CpuBackend:
    """See `Backend`. Each packing of the landmarks is built on first use."""

    def __init__(self, landmarks: np.ndarray) -> None:
        self._landmarks = landmarks
        self._exact = pad_points(landmarks)
        self._candidate_search = CandidateSearch(landmarks, self._exact)

    @cached_property
    def _rbf_landmarks(self) -> tuple[Precision, PackedLandmarks]:
        precision = Precision(*self._candidate_search.scaling)
        return precision, pack_landmarks(self._landmarks, precision)

    @cached_property
    def _pair_table(self) -> np.ndarray:
        n_landmarks = len(self._landmarks)
        table = np.empty((n_landmarks, n_landmarks), np.float32)
        numerator = 0.5 / self._candidate_search.scaling.scale**2
        with np.errstate(divide="ignore", over="ignore"):
            for rows in make_row_slices(n_landmarks, 64):
                table[rows] = numerator / self.compute_squared_distances(self._landmarks[rows])
        return table

    def compute_squared_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the exact squared distance from each of `points` to every landmark."""
        squared_distances = np.empty((len(points), len(self._landmarks)))
        search.compute_all_distances(pad_points(points), self._exact, squared_distances)
        return squared_distances

    def get_block_size(self, n_rows: int, k: int = 1) -> int:
        pruned = _PRUNED_BLOCK_SIZE if n_rows >= 2 * _PRUNED_BLOCK_SIZE else 1024
        preferred = max(n_rows // 8, 2**25 // self._landmarks.size, pruned)
        maximum = min(_MAX_BLOCK_SIZE, 2**32 // self._landmarks.size, 2**19 // k)
        return round_up(max(min(preferred, maximum, 2**21 // self._landmarks.shape[1]), 1), 64)

    def _search(self, block: np.ndarray, k: int) -> SearchResult:
        n_unverified = len(block)
        if len(block) <= _FULL_SCAN_THRESHOLD:
            ids = np.full(round_up(len(block), TILE) * k, search.NEEDS_FULL_SCAN, np.int32)
            result = SearchResult(np.arange(len(block), dtype=np.int32), ids, np.zeros(len(ids)), k)
        else:
            result, n_unverified = self._candidate_search.run(block, k)
        if n_unverified:
            row, n_landmarks = np.empty(self._exact.shape[1]), len(self._landmarks)
            search.scan_unverified_rows(
                *split_by_dtype(block), self._exact, n_landmarks, row, result
            )
        return result

    def find_nearest(self, block: np.ndarray, indices: np.ndarray, distances: np.ndarray) -> None:
        search.unpack_result(
            self._search(block, indices.shape[1]), indices.ravel(), distances.ravel()
        )

    def find_neighbors(self, block: np.ndarray, n_neighbors: int) -> Neighbors:
        n_landmarks = len(self._landmarks)
        result = self._search(block, min(n_neighbors + 1, n_landmarks) if n_landmarks > 2 else 1)
        squared_distances = result.squared_distances.reshape(-1, result.k, TILE)
        all_tied = (squared_distances[:, 0] == squared_distances[:, -1]).reshape(-1)[
            : len(result.order)
        ]
        if not np.count_nonzero(all_tied):  # Faster than `any` on a few rows.
            return Neighbors(result, [])
        rows = np.unique(result.order[all_tied])
        parts = (rows[part] for part in make_row_slices(len(rows), 256))
        return Neighbors(result, [self._find_ties(block, part) for part in parts])

    def _find_ties(self, block: np.ndarray, rows: np.ndarray) -> Ties:
        squared_distances = self.compute_squared_distances(block[rows])
        tied = squared_distances == squared_distances.min(axis=1, keepdims=True)
        return Ties(rows, tied.sum(axis=1), tied.nonzero()[1])

    def project_neighbors(
        self, neighbors: Neighbors, params: ProjectionParams, out: ProjectionResult
    ) -> None:
        result, ties = neighbors
        kernel_params = projection.KernelParams(
            min(params.n_neighbors, result.k),
            self._candidate_search.scaling.scale**2,
            self._pair_table,
            *(params.axes, params.origin, params.boost, params.adjust, params.margin, params.focus),
        )
        projection.project_rows(
            result, kernel_params, projection.allocate_workspace(result.k), *out
        )
        for rows, counts, landmarks in ties:
            total = np.add.reduceat(params.positions[landmarks], np.cumsum(counts) - counts)
            out.positions[rows] = total / counts[:, None]

    def project_rows(
        self, block: np.ndarray, params: ProjectionParams, out: ProjectionResult
    ) -> None:
        self.project_neighbors(self.find_neighbors(block, params.n_neighbors), params, out)

    def compute_totals(self, block: np.ndarray, weights: np.ndarray | None) -> LandmarkTotals:
        ids, distances = np.empty((len(block), 1), np.int32), np.empty((len(block), 1))
        self.find_nearest(block, ids, distances)
        n_landmarks, n_columns = self._landmarks.shape
        counts, errors = np.zeros((2, n_landmarks))
        padded_sums = allocate_aligned((n_landmarks, self._exact.shape[1]), np.float64)
        weights = _UNWEIGHTED if weights is None else weights
        sums.add_to_landmarks(
            *split_by_dtype(block),
            weights,
            ids.ravel(),
            distances.ravel(),
            counts,
            padded_sums,
            errors,
        )
        return LandmarkTotals(counts, padded_sums[:, :n_columns], errors)

    def compute_kernel_sums(self, block: np.ndarray, gamma: float) -> np.ndarray:
        precision, packed = self._rbf_landmarks
        result, order = np.zeros(len(packed.norms)), make_tile_order(len(block))
        buffers = allocate_tile_buffers(self._exact.shape[1])
        sums.add_rbf(*split_by_dtype(block), precision, packed, order, gamma, *buffers, result)
        return result[: len(self._landmarks)]
