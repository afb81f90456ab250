"""Kernels that sum rows by landmark.

Atomic additions would round differently in every run. So the rows are split into segments, each sum
of a segment belongs to one thread, and `add_segments` adds the segments in order.
"""

import math

import numpy as np
from numpy import uint32

from somscape._compute.cuda.runtime import Kernel, Rows, cuda, device_function
from somscape._compute.cuda.search import COLUMNS, PANEL, DeviceLandmarks, pack_tile
from somscape._compute.jit import DoubleRows, Doubles, OutDoubleRows, OutDoubles, OutIntRows

_STRIDE = PANEL + 4  # Columns start on 16 bytes, for wide reads, and spread over the banks.
_TILE_SIZE = COLUMNS * _STRIDE


@device_function
def _get_segment_range(segment: int, n_segments: int, n_rows: int) -> tuple[int, int]:
    return segment * n_rows // n_segments, (segment + 1) * n_rows // n_segments


@Kernel
def add_to_landmarks(
    rows: Rows, weights: Doubles, ids: OutIntRows, distances: DoubleRows, partial: OutDoubleRows
) -> None:
    """Fill each row of `partial` with a segment's totals. A single weight is broadcast.

    A landmark's totals are its sum of each column, then its count and its squared error.
    """
    width = rows.shape[1]
    segment, column = cuda.grid(1) // (width + 2), cuda.grid(1) % (width + 2)
    if segment >= len(partial):
        return
    for offset in range(column, partial.shape[1], width + 2):
        partial[segment, offset] = 0
    first, stop = _get_segment_range(segment, len(partial), len(rows))
    for row in range(first, stop):
        if ids[row, 0] < 0:
            continue
        value = 1.0
        if column < width:
            value = rows[row, column]
        elif column > width:
            value = distances[row, 0] * distances[row, 0]
        weight = weights[min(row, len(weights) - 1)]
        partial[segment, ids[row, 0] * (width + 2) + column] += weight * value


@Kernel
def add_rbf(rows: Rows, landmarks: DeviceLandmarks, partial: OutDoubleRows) -> None:
    """Fill each row of `partial` with a segment's sums of 2 ^ -‖scale (x - m)‖² over finite rows.

    A thread has one landmark, and the rows pass through shared memory, a panel at a time.
    """
    tile = cuda.shared.array(_TILE_SIZE, np.float32)
    squared_distances = cuda.local.array(PANEL, np.float32)
    landmark, width = cuda.grid(1), rows.shape[1]
    exists, total = landmark < partial.shape[1], 0.0
    begin, stop = _get_segment_range(cuda.blockIdx.y, len(partial), len(rows))
    for first in range(begin, stop, PANEL):
        n_rows = min(PANEL, stop - first)
        for i in range(PANEL):
            squared_distances[i] = 0
        for start in range(0, width, COLUMNS):
            cuda.syncthreads()
            pack_tile(rows, first, n_rows, start, landmarks, tile, _STRIDE)
            cuda.syncthreads()
            for column in range(min(COLUMNS, width - start) if exists else 0):
                value = landmarks.exact[uint32(start + column), uint32(landmark)]
                coordinate = np.float32(
                    (value - landmarks.center[start + column]) * landmarks.scale
                )
                offset = uint32(column * _STRIDE)
                for i in range(PANEL):
                    difference = tile[offset + i] - coordinate
                    squared_distances[i] = cuda.fma(difference, difference, squared_distances[i])
        for i in range(PANEL):
            if i < n_rows and squared_distances[i] < np.float32(math.inf):
                total += np.float64(math.exp2(-squared_distances[i]))
    if exists:
        partial[cuda.blockIdx.y, landmark] = total


@Kernel
def add_segments(partial: DoubleRows, sums: OutDoubles) -> None:
    """Sum the rows of `partial`."""
    offset = cuda.grid(1)
    if offset < len(sums):
        total = 0.0
        for segment in range(len(partial)):
            total += partial[segment, offset]
        sums[offset] = total
