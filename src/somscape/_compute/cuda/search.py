"""Kernels for the exact search of each row's nearest landmarks, with one thread per row.

As on the CPU, float32 lower bounds tagged with the landmark's index select candidates, which are
ranked in float64. A row that is not verified gets a full scan.

Arrays stay in registers only if every loop over them unrolls, so a kernel is compiled for each of
`CAPACITIES`, and such loops run over the whole array. Numba widens mixed arithmetic to 64 bits and
checks signed indices for wraparound, hence the casts. Its `range` is too slow for the inner loops.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy import uint32

from somscape._compute.cuda.runtime import THREADS, Kernel, Rows, cuda, device_function
from somscape._compute.jit import DoubleRows, Doubles, FloatRows, OutDoubleRows, OutIntRows

#: The candidate counts that fit in registers.
CAPACITIES = (4, 14, 20, 36)
#: The landmarks in a panel, each with a sum in a register.
PANEL = 32
#: The columns that are in shared memory at a time.
COLUMNS = 64
#: The floats from one column of packed rows to the next; odd, against bank conflicts.
STRIDE = THREADS + 1

_PANEL_SIZE = (1 + COLUMNS) * PANEL
_FLOAT32 = np.dtype(np.float32)
_WARP = 32
_N_EXTRA = 3  # Candidates in addition to the `k` requested.
_EMPTY = 0x7F000000  # The bits of 1.7e38, for an empty candidate entry.
_MAX_NORM = 1e30  # Beyond it, float32 sums could overflow.
_UNDERFLOW = 1e-30  # Subtracted from every bound, to cover underflow in the products.


class DeviceLandmarks(NamedTuple):
    """The landmarks on the GPU. The float32 values are centered and scaled."""

    exact: DoubleRows  #: One row for each column, so that a warp's reads are coalesced.
    panels: FloatRows  #: Each row: the norms of `PANEL` landmarks, then -2 times each column.
    center: Doubles
    scale: float
    shrink: float  #: The factor on both norms that makes a lower bound.
    id_mask: int  #: The bits of a bound that hold a landmark's index.


def get_capacity(k: int) -> int | None:
    """Return the smallest of `CAPACITIES` that suffices for `k` landmarks, or None."""
    return next((capacity for capacity in CAPACITIES if k + _N_EXTRA <= capacity), None)


@device_function
def pack_tile(
    rows: np.ndarray,
    first: int,
    n_rows: int,
    start: int,
    landmarks: DeviceLandmarks,
    tile: np.ndarray,
    stride: int,
) -> None:
    """Center, scale and transpose the columns from `start` of `n_rows` rows, one warp per row."""
    n_columns, thread = min(COLUMNS, rows.shape[1] - start), uint32(cuda.threadIdx.x)
    for column in range(thread % _WARP, n_columns, _WARP):
        center = landmarks.center[uint32(start + column)]
        for i in range(thread // _WARP, n_rows, THREADS // _WARP):
            value = (rows[uint32(first + i), uint32(start + column)] - center) * landmarks.scale
            tile[uint32(column * stride + i)] = np.float32(value)


@device_function
def _load_panel(values: np.ndarray, start: int, n_columns: int, panel: np.ndarray) -> None:
    """Copy a panel's norms, and its columns from `start` on, to shared memory."""
    i, skipped = uint32(cuda.threadIdx.x), uint32(start * PANEL)
    while i < uint32((1 + n_columns) * PANEL):
        panel[i] = values[i if i < PANEL else uint32(skipped + i)]
        i = uint32(i + THREADS)


@device_function
def _add_products(
    tile: np.ndarray, panel: np.ndarray, n_columns: int, sums: np.ndarray, norm: np.float32
) -> np.float32:
    """Add this thread's row times each landmark to `sums`, and return `norm` with its squares."""
    tile_offset, offset = uint32(cuda.threadIdx.x), uint32(PANEL)
    while offset <= uint32(n_columns * PANEL):
        x = tile[tile_offset]
        norm = cuda.fma(x, x, norm)
        for j in range(PANEL):
            sums[j] = cuda.fma(x, panel[offset + j], sums[j])
        tile_offset, offset = uint32(tile_offset + STRIDE), uint32(offset + PANEL)
    return norm


@device_function
def _insert_candidate(candidates: np.ndarray, entry: np.int32) -> None:
    for rank in range(len(candidates) - 1, 0, -1):
        candidates[rank] = min(candidates[rank], max(candidates[rank - 1], entry))
    candidates[0] = min(candidates[0], entry)


@device_function
def _select_candidates(
    rows: np.ndarray, landmarks: DeviceLandmarks, candidates: np.ndarray
) -> np.float32:
    """Store the lowest tagged bounds of this thread's row in `candidates`; return its norm.

    Requires: every thread of the block calls it, with or without a row.
    """
    tile = cuda.shared.array(0, _FLOAT32)  # Dynamic shared memory.
    panel = cuda.shared.array(_PANEL_SIZE, np.float32)
    sums = cuda.local.array(PANEL, np.float32)
    thread, first, width = cuda.threadIdx.x, cuda.blockIdx.x * THREADS, rows.shape[1]
    n_rows = min(THREADS, len(rows) - first)
    for rank in range(len(candidates)):
        candidates[rank] = _EMPTY
    norm = np.float32(0)
    for panel_index in range(len(landmarks.panels)):
        norm = np.float32(0)
        for j in range(PANEL):
            sums[j] = 0
        for start in range(0, width, COLUMNS):
            n_columns = min(COLUMNS, width - start)
            cuda.syncthreads()
            if panel_index == 0 or width > COLUMNS:
                pack_tile(rows, first, n_rows, start, landmarks, tile, STRIDE)
            _load_panel(landmarks.panels[uint32(panel_index)], start, n_columns, panel)
            cuda.syncthreads()
            if thread < n_rows:
                norm = _add_products(tile, panel, n_columns, sums, norm)
        if thread < n_rows:
            row_term = norm * np.float32(landmarks.shrink) - np.float32(_UNDERFLOW)
            for j in range(PANEL):
                bits = np.float32(sums[j] + panel[j] + row_term).view(np.int32)
                entry = np.int32(bits & ~landmarks.id_mask | panel_index * PANEL + j)
                if entry < candidates[len(candidates) - 1]:
                    _insert_candidate(candidates, entry)
    return norm


@device_function
def compute_exact_distance(row: np.ndarray, exact: np.ndarray, landmark: int) -> float:
    """Return a squared distance in float64, bit-identical to that of `search_row`."""
    squared_distance = 0.0
    for column in range(len(row)):
        difference = row[uint32(column)] - exact[uint32(column), uint32(landmark)]
        squared_distance = cuda.fma(difference, difference, squared_distance)
    return squared_distance


@device_function
def _insert_result(
    ids: np.ndarray,
    squared_distances: np.ndarray,
    rank: int,
    landmark: int,
    squared_distance: float,
) -> None:
    """Insert a landmark into a row's sorted results, at `rank` or before it."""
    while rank > 0 and _precedes(
        squared_distance, landmark, squared_distances[rank - 1], ids[rank - 1]
    ):
        squared_distances[rank], ids[rank] = squared_distances[rank - 1], ids[rank - 1]
        rank -= 1
    squared_distances[rank], ids[rank] = squared_distance, landmark


@device_function
def _precedes(squared_distance: float, landmark: int, other_distance: float, other: int) -> bool:
    return squared_distance < other_distance or (
        squared_distance == other_distance and landmark < other
    )


@device_function
def scan_landmarks(
    row: np.ndarray, exact: np.ndarray, k: int, ids: np.ndarray, squared_distances: np.ndarray
) -> None:
    """Compare a row with every landmark. A row that is not finite gets -1 and NaN."""
    n_found, worst = 0, math.inf
    for landmark in range(exact.shape[1]):
        squared_distance = compute_exact_distance(row, exact, landmark)
        if math.isnan(squared_distance):
            break
        if squared_distance < worst:
            _insert_result(ids, squared_distances, min(n_found, k - 1), landmark, squared_distance)
            n_found += 1
            if n_found >= k:
                worst = squared_distances[k - 1]
    if n_found < k:
        for rank in range(k):
            ids[rank], squared_distances[rank] = -1, math.nan


@device_function
def _rerank_exact(
    row: np.ndarray,
    landmarks: DeviceLandmarks,
    k: int,
    ids: np.ndarray,
    squared_distances: np.ndarray,
) -> bool:
    """Sort the first `k` candidates, then rank the others; return whether the row is verified."""
    for rank in range(k):
        _insert_result(
            ids, squared_distances, rank, ids[rank] & landmarks.id_mask, squared_distances[rank]
        )
    for rank in range(k, len(ids)):
        bound = np.int32(ids[rank] & ~landmarks.id_mask).view(np.float32)
        if squared_distances[k - 1] * (landmarks.scale * landmarks.scale) < bound:
            return True
        landmark = ids[rank] & landmarks.id_mask
        squared_distance = compute_exact_distance(row, landmarks.exact, landmark)
        if _precedes(squared_distance, landmark, squared_distances[k - 1], ids[k - 1]):
            _insert_result(ids, squared_distances, k - 1, landmark, squared_distance)
    return False


@device_function
def search_row(
    rows: np.ndarray,
    landmarks: DeviceLandmarks,
    k: int,
    candidates: np.ndarray,
    sums: np.ndarray,
    ids: np.ndarray,
    squared_distances: np.ndarray,
) -> bool:
    """Find this thread's `k` nearest landmarks; return whether the thread has a row.

    Requires: four arrays of one capacity; `candidates` (int32) and `sums` (float64) are scratch.
    """
    norm = _select_candidates(rows, landmarks, candidates)
    if cuda.grid(1) >= len(rows):
        return False
    row, is_verified = rows[cuda.grid(1)], False
    if norm < _MAX_NORM:
        for rank in range(len(candidates)):
            sums[rank] = 0
        for column in range(len(row)):
            x, values = np.float64(row[uint32(column)]), landmarks.exact[uint32(column)]
            for rank in range(len(candidates) - _N_EXTRA):
                if rank < k:
                    difference = x - values[uint32(candidates[rank] & landmarks.id_mask)]
                    sums[rank] = cuda.fma(difference, difference, sums[rank])
        for rank in range(len(candidates)):
            ids[rank], squared_distances[rank] = candidates[rank], sums[rank]
        is_verified = _rerank_exact(row, landmarks, k, ids, squared_distances)
    if not is_verified:
        scan_landmarks(row, landmarks.exact, k, ids, squared_distances)
    return True


@functools.cache
def get_search_kernel(capacity: int) -> Kernel:
    """Return the search kernel that keeps `capacity` candidates."""

    def find_nearest(
        rows: Rows, landmarks: DeviceLandmarks, indices: OutIntRows, distances: OutDoubleRows
    ) -> None:
        candidates, ids = cuda.local.array(capacity, np.int32), cuda.local.array(capacity, np.int32)
        sums = cuda.local.array(capacity, np.float64)
        squared_distances = cuda.local.array(capacity, np.float64)
        if search_row(rows, landmarks, indices.shape[1], candidates, sums, ids, squared_distances):
            for rank in range(indices.shape[1]):
                indices[cuda.grid(1), rank] = ids[rank]
                distances[cuda.grid(1), rank] = math.sqrt(squared_distances[rank])

    return Kernel(find_nearest, capacity)


@Kernel
def search_full_scan(
    rows: Rows, landmarks: DeviceLandmarks, indices: OutIntRows, distances: OutDoubleRows
) -> None:
    """Search for more landmarks than the largest of `CAPACITIES` allows."""
    row = cuda.grid(1)
    if row < len(rows):
        scan_landmarks(rows[row], landmarks.exact, indices.shape[1], indices[row], distances[row])
        for rank in range(indices.shape[1]):
            distances[row, rank] = math.sqrt(distances[row, rank])
