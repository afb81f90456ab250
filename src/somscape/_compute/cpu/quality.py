"""The kernels of quality control: counts over blocks of rows, and change points."""

import numpy as np

from somscape._compute.buffers import round_up
from somscape._compute.jit import (
    DoubleRows,
    FloatRows,
    Longs,
    OutBytes,
    OutDoubles,
    OutFloatRows,
    OutLongs,
    kernel,
)
from somscape._compute.simd.operations import WIDTH, bitmask, load, load_first, splat, store, where

THRESHOLD_COUNT = 4


@kernel
def _scan_blocks(
    values: FloatRows, levels: FloatRows, offsets: Longs, counts: OutFloatRows, outside: OutBytes
) -> None:
    n, stride = values.shape[1], levels.shape[1]
    for block in range(len(offsets) - 1):
        for column in range(0, n, WIDTH):
            t0, t1 = load(levels, column), load(levels, stride + column)
            t2, t3 = load(levels, 2 * stride + column), load(levels, 3 * stride + column)
            lower, upper = load(levels, 4 * stride + column), load(levels, 5 * stride + column)
            c0 = c1 = c2 = c3 = splat(np.float32(0))
            for row in range(offsets[block], offsets[block + 1]):
                x = load_first(values, row * n + column, n - column)
                c0, c1 = where(x > t0, c0 + 1, c0), where(x > t1, c1 + 1, c1)
                c2, c3 = where(x > t2, c2 + 1, c2), where(x > t3, c3 + 1, c3)
                if bitmask((x <= lower) | (x >= upper)):
                    outside[row] = 1
            offset = block * THRESHOLD_COUNT * stride + column
            store(counts, offset, c0)
            store(counts, offset + stride, c1)
            store(counts, offset + 2 * stride, c2)
            store(counts, offset + 3 * stride, c3)


def scan_blocks(
    values: np.ndarray, thresholds: np.ndarray, limits: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the values above `thresholds` in each block, and mark the rows that reach `limits`.

    Parameters
    ----------
    thresholds : `THRESHOLD_COUNT` x column.
    limits : the lower and the upper limit of each column; NaN for none.
    offsets : the row offsets of the blocks, each of at most 2**24 rows, from 0 to `len(values)`.

    Returns
    -------
    counts : block x threshold x column.
    is_outside : for each row.
    """
    column_count = values.shape[1]
    levels = np.full((THRESHOLD_COUNT + 2, round_up(column_count, WIDTH)), np.nan, np.float32)
    levels[:, :column_count] = np.concatenate([thresholds, limits])
    counts = np.empty((len(offsets) - 1, THRESHOLD_COUNT, levels.shape[1]), np.float32)
    outside = np.zeros(len(values), np.uint8)
    matrix, flat_counts = np.ascontiguousarray(values, np.float32), counts.reshape(len(counts), -1)
    _scan_blocks(matrix, levels, offsets.astype(np.int64), flat_counts, outside)
    return counts[:, :, :column_count], outside.view(bool)


@kernel
def _partition(
    gram: DoubleRows, penalty: float, norms: OutDoubles, gains: OutDoubles, starts: OutLongs
) -> None:
    for stop in range(len(gram)):
        norms[stop] = gram[stop, stop]
        best = -np.inf if stop else 0.0
        for start in range(stop):
            squared_sum = norms[stop] - 2 * gram[stop, start] + norms[start]
            gain = gains[start] + squared_sum / (stop - start)
            if gain > best:
                best, starts[stop] = gain, start
        gains[stop] = best - penalty


def find_segments(series: np.ndarray, penalty: float) -> np.ndarray:
    """Return the row offsets that minimize the squared error plus `penalty` for each segment.

    This is optimal partitioning (Jackson et al. 2005), which is quadratic in `len(series)`.
    """
    sums = np.zeros((len(series) + 1, series.shape[1]))
    np.cumsum(series - series.mean(axis=0), axis=0, out=sums[1:])
    starts = np.zeros(len(sums), np.int64)
    _partition(sums @ sums.T, penalty, np.empty(len(sums)), np.empty(len(sums)), starts)
    offsets = [len(series)]
    while offsets[-1]:
        offsets.append(int(starts[offsets[-1]]))
    return np.array(offsets[::-1])
