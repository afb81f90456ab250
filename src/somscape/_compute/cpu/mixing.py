"""Matrix products and normalization in which a row's rounding is independent of other rows."""

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.jit import DoubleRows, FloatRows, OutDoubleRows, OutFloatRows, inline, kernel
from somscape._compute.simd.operations import (
    WIDTH,
    Lanes,
    convert,
    fma,
    load,
    load_first,
    load_scalar,
    reduce_sum,
    splat,
    store_first,
)


@inline
def _multiply_row(values: np.ndarray, row: int, matrix: DoubleRows, column: int) -> Lanes:
    n, stride = matrix.shape
    sums = splat(0.0, WIDTH)
    for i in range(n):
        sums = fma(load(matrix, i * stride + column, WIDTH), load_scalar(values, row * n + i), sums)
    return sums


@kernel
def _mix_floats(values: FloatRows, matrix: DoubleRows, out: OutFloatRows) -> None:
    n = len(matrix)
    for row in range(len(values)):
        for column in range(0, n, WIDTH):
            sums = convert(_multiply_row(values, row, matrix, column), np.float32)
            store_first(out, row * n + column, n - column, sums)


@kernel
def _mix_doubles(values: DoubleRows, matrix: DoubleRows, out: OutDoubleRows) -> None:
    n = len(matrix)
    for row in range(len(values)):
        for column in range(0, n, WIDTH):
            store_first(
                out, row * n + column, n - column, _multiply_row(values, row, matrix, column)
            )


def mix_columns(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `values @ matrix` for a square matrix, summed in float64, in the type of `values`."""
    padded = allocate_aligned((len(matrix), round_up(len(matrix), WIDTH)), np.float64)
    padded[:, : len(matrix)] = matrix
    out = np.empty(values.shape, values.dtype)
    mix = _mix_floats if values.dtype == np.float32 else _mix_doubles
    mix(np.ascontiguousarray(values), padded, out)
    return out


@kernel
def _normalize_rows(values: FloatRows, out: OutFloatRows) -> None:
    n = values.shape[1]
    for row in range(len(values)):
        sum_of_squares = splat(0.0, WIDTH)
        for column in range(0, n, WIDTH):
            x = convert(load_first(values, row * n + column, n - column), np.float64)
            sum_of_squares = fma(x, x, sum_of_squares)
        norm = np.sqrt(reduce_sum(sum_of_squares))
        factor = 1.0 if norm == 0 or norm == np.inf else 1 / norm
        for column in range(0, n, WIDTH):
            x = convert(load_first(values, row * n + column, n - column), np.float64)
            store_first(out, row * n + column, n - column, convert(x * factor, np.float32))


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Return float32 rows of norm 1. A row of zeros, or with an infinity, is unchanged."""
    out = np.empty(values.shape, np.float32)
    _normalize_rows(np.ascontiguousarray(values, np.float32), out)
    return out
