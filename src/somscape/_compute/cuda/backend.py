"""The CUDA back end: it keeps the landmarks on the GPU, and launches the kernels."""

import math
from functools import cached_property

import numpy as np

from somscape._compute.backend import LandmarkTotals, ProjectionParams, ProjectionResult
from somscape._compute.buffers import round_up
from somscape._compute.cpu.packed_landmarks import AffineScaling, Precision
from somscape._compute.cuda import projection, search, sums
from somscape._compute.cuda.arrays import DeviceArray
from somscape._compute.cuda.runtime import THREADS
from somscape._compute.cuda.search import COLUMNS, PANEL, STRIDE, get_capacity
from somscape._compute.cuda.transfers import (
    Stream,
    allocate,
    borrow_stream,
    select_first_gpu,
    upload,
)
from somscape._compute.linalg import compute_squared_norms
from somscape._compute.simd.elementary import LOG2E

_BLOCK_VALUES = 2**23  # A block takes far longer to copy than Python takes to launch it.
_SCRATCH_VALUES = 2**22
_SEGMENT_ROWS = 256
_EMPTY_SLOT_NORM = 3e38


def _count_blocks(n_threads: int) -> int:
    return -(-n_threads // THREADS)


class CudaBackend:
    """See `Backend`. Blocks and outputs may also be on the GPU, and then stay there."""

    def __init__(self, landmarks: np.ndarray) -> None:
        select_first_gpu()  # This thread frees the arrays that worker threads allocate.
        self._landmarks = landmarks
        self._tile_bytes = min(landmarks.shape[1], COLUMNS) * STRIDE * 4

    @cached_property
    def _device_landmarks(self) -> search.DeviceLandmarks:
        n_landmarks, n_columns = self._landmarks.shape
        scaling = AffineScaling.from_points(self._landmarks)
        points = scaling.transform(self._landmarks)
        shrink = Precision.for_float32(scaling, n_columns).shrink
        slots = np.zeros((round_up(n_landmarks, PANEL), 1 + n_columns), np.float32)
        slots[:n_landmarks] = np.c_[compute_squared_norms(points) * shrink, -2 * points]
        slots[n_landmarks:, 0] = _EMPTY_SLOT_NORM
        panels = slots.reshape(-1, PANEL, 1 + n_columns).swapaxes(1, 2)
        arrays = self._landmarks.T, panels.reshape(len(panels), -1), scaling.center
        id_mask = (1 << (len(slots) - 1).bit_length()) - 1
        exact, values, center = map(upload, arrays)
        return search.DeviceLandmarks(exact, values, center, scaling.scale, shrink, id_mask)

    @cached_property
    def _pair_table(self) -> DeviceArray:
        n_landmarks, landmarks = len(self._landmarks), self._device_landmarks
        table = allocate((n_landmarks, n_landmarks), np.float32)
        grid = _count_blocks(n_landmarks), -(-n_landmarks // 16)
        with borrow_stream() as stream:
            stream.launch(projection.fill_pair_table, grid, landmarks.exact, landmarks.scale, table)
        return table

    def get_block_size(self, n_rows: int, k: int = 1) -> int:
        per_row = max(self._landmarks.shape[1], k, 16)
        needs_full_scan = get_capacity(k) is None
        work = self._landmarks.size * (16 if needs_full_scan else 1) + 64 * k * k
        return round_up(max(min(_BLOCK_VALUES // per_row, 2**36 // work), 1), THREADS)

    def _search(
        self, stream: Stream, rows: DeviceArray, indices: DeviceArray, distances: DeviceArray
    ) -> None:
        capacity = get_capacity(indices.shape[1])
        kernel = search.get_search_kernel(capacity) if capacity else search.search_full_scan
        arguments = rows, self._device_landmarks, indices, distances
        stream.launch(kernel, _count_blocks(len(rows)), *arguments, shared_bytes=self._tile_bytes)

    def find_nearest(
        self, block: DeviceArray, indices: DeviceArray, distances: DeviceArray
    ) -> None:
        with borrow_stream() as stream:
            rows = stream.add_input(block)
            self._search(stream, rows, stream.add_output(indices), stream.add_output(distances))

    def project_rows(
        self, block: DeviceArray, params: ProjectionParams, out: ProjectionResult
    ) -> None:
        n_landmarks, table = len(self._landmarks), self._pair_table
        n_found = min(params.n_neighbors + 1, n_landmarks) if n_landmarks > 2 else 1
        counts = n_found, min(params.n_neighbors, n_found)
        weights = params.boost, params.adjust, params.margin, params.focus
        with borrow_stream() as stream:
            arguments = (
                stream.add_input(block),
                self._device_landmarks,
                projection.DeviceParams(
                    stream.add_input(params.positions), table, *counts, *weights
                ),
                projection.DeviceResult(*map(stream.add_output, out)),
            )
            if capacity := get_capacity(n_found):
                kernel, grid = projection.get_projection_kernel(capacity), _count_blocks(len(block))
                stream.launch(kernel, grid, *arguments, shared_bytes=self._tile_bytes)
                return
            n_threads = min(len(block), _SCRATCH_VALUES // 2 // n_found)
            buffers = (
                stream.allocate_scratch((n_threads, n_found), np.int32),
                stream.allocate_scratch((n_threads, n_found), np.float64),
                stream.allocate_scratch((n_threads, n_found * projection.RECORD), np.float32),
            )
            stream.launch(
                projection.project_full_scan, _count_blocks(n_threads), *arguments, *buffers
            )

    def find_neighbors(self, block: np.ndarray, n_neighbors: int) -> DeviceArray:
        """Keep the rows themselves on the GPU, where `project_rows` searches as it goes."""
        return upload(block)

    def project_neighbors(
        self, neighbors: DeviceArray, params: ProjectionParams, out: ProjectionResult
    ) -> None:
        self.project_rows(neighbors, params, out)

    def compute_totals(self, block: DeviceArray, weights: np.ndarray | None) -> LandmarkTotals:
        n_landmarks, n_columns = self._landmarks.shape
        result = np.empty((n_landmarks, n_columns + 2))
        with borrow_stream() as stream:
            rows = stream.add_input(block)
            nearest = [
                stream.allocate_scratch((len(rows), 1), dtype) for dtype in (np.int32, np.float64)
            ]
            self._search(stream, rows, *nearest)
            partial = _allocate_partial_sums(stream, len(rows), result.size)
            row_weights = stream.add_input(np.ones(1) if weights is None else weights)
            grid = _count_blocks(len(partial) * result.shape[1])
            stream.launch(sums.add_to_landmarks, grid, rows, row_weights, *nearest, partial)
            _reduce_segments(stream, partial, result.reshape(-1))
        return LandmarkTotals(result[:, -2], result[:, :-2], result[:, -1])

    def compute_kernel_sums(self, block: DeviceArray, gamma: float) -> np.ndarray:
        result = np.empty(len(self._landmarks))
        scaled_landmarks = self._device_landmarks._replace(scale=math.sqrt(gamma * LOG2E))
        with borrow_stream() as stream:
            rows = stream.add_input(block)
            partial = _allocate_partial_sums(stream, len(rows), len(result))
            grid = _count_blocks(len(result)), len(partial)
            stream.launch(sums.add_rbf, grid, rows, scaled_landmarks, partial)
            _reduce_segments(stream, partial, result)
        return result


def _allocate_partial_sums(stream: Stream, n_rows: int, n_sums: int) -> DeviceArray:
    """Return a buffer for each segment's sums. Segments affect rounding, so shapes fix them."""
    n_segments = min(-(-n_rows // _SEGMENT_ROWS), max(_SCRATCH_VALUES // n_sums, 1), 4096)
    return stream.allocate_scratch((n_segments, n_sums), np.float64)


def _reduce_segments(stream: Stream, partial: DeviceArray, result: np.ndarray) -> None:
    stream.launch(sums.add_segments, _count_blocks(len(result)), partial, stream.add_output(result))
