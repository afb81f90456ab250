"""Kernels of the batch correction. A row's result does not depend on the other rows."""

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.jit import FloatRows, Floats, Longs, OutFloatRows, OutFloats, inline, kernel
from somscape._compute.simd.elementary import exp2
from somscape._compute.simd.operations import (
    WIDTH,
    convert,
    fma,
    gather,
    iota,
    load,
    load_first,
    load_scalar,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
    splat,
    store,
    store_first,
    where,
)

#: Landmarks are padded to a multiple of this, so that four sums are in flight.
_BLOCK = 4 * WIDTH
_MAX_VALUE, _MIN_LOGIT = 1e12, -40


@kernel
def _interpolate(X: FloatRows, grid: FloatRows, shifts: FloatRows, out: OutFloatRows) -> None:
    n, n_knots = shifts.shape
    for row in range(len(X)):
        for j in range(0, n, WIDTH):
            x = load_first(X, row * n + j, n - j)
            position = (x - load_first(grid, j, n - j)) * load_first(grid, n + j, n - j)
            position = minimum(where(position > 0, position, 0), n_knots - 1)  # NaN becomes 0.
            knot = minimum(convert(position, np.int32), n_knots - 2)
            offset = minimum(iota() + j, n - 1) * n_knots + knot
            left, right = gather(shifts, offset), gather(shifts, offset + 1)
            shift = fma(position - convert(knot, np.float32), right - left, left)
            store_first(out, row * n + j, n - j, x + shift)


def add_interpolated_shifts(X: np.ndarray, grid: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Add a piecewise linear function to each column, constant beyond its first and last knot.

    `grid` holds each column's first knot and its knots per unit; `shifts` has a row per column.
    """
    out = np.empty(X.shape, np.float32)
    _interpolate(np.ascontiguousarray(X, np.float32), grid, shifts, out)
    return out


@inline
def _compute_weights(
    X: FloatRows, row: int, center: Floats, logits: FloatRows, centered: OutFloats, out: OutFloats
) -> np.float32:
    """Write a row's unnormalized memberships, and return the reciprocal of their sum."""
    n, stride = len(center), logits.shape[1]
    for j in range(0, n, WIDTH):
        x = load_first(X, row * X.shape[1] + j, n - j) - load_first(center, j, n - j)
        store(centered, j, minimum(_MAX_VALUE, maximum(-_MAX_VALUE, where(x == x, x, 0))))
    largest = splat(np.float32(-np.inf))
    for k in range(0, stride, _BLOCK):
        last = n * stride + k
        a, b = load(logits, last), load(logits, last + WIDTH)
        c, d = load(logits, last + 2 * WIDTH), load(logits, last + 3 * WIDTH)
        for j in range(n):
            value, offset = load_scalar(centered, j), j * stride + k
            a = fma(load(logits, offset), value, a)
            b = fma(load(logits, offset + WIDTH), value, b)
            c = fma(load(logits, offset + 2 * WIDTH), value, c)
            d = fma(load(logits, offset + 3 * WIDTH), value, d)
        store(out, k, a)
        store(out, k + WIDTH, b)
        store(out, k + 2 * WIDTH, c)
        store(out, k + 3 * WIDTH, d)
        largest = maximum(largest, maximum(maximum(a, b), maximum(c, d)))
    peak, total = -reduce_min(-largest), splat(np.float32(0))
    for k in range(0, stride, WIDTH):
        weight = exp2(maximum(_MIN_LOGIT, load(out, k) - peak))
        store(out, k, weight)
        total = total + weight
    return np.float32(1) / reduce_sum(total)


@kernel
def _compute_memberships(
    X: FloatRows,
    center: Floats,
    logits: FloatRows,
    centered: OutFloats,
    weights: OutFloats,
    out: OutFloatRows,
) -> None:
    count = out.shape[1]
    for row in range(len(X)):
        factor = _compute_weights(X, row, center, logits, centered, weights)
        for k in range(0, count, WIDTH):
            store_first(out, row * count + k, count - k, load(weights, k) * factor)


@kernel
def _subtract_offsets(
    X: FloatRows,
    center: Floats,
    logits: FloatRows,
    centered: OutFloats,
    weights: OutFloats,
    offsets: FloatRows,
    tapers: FloatRows,
    out: OutFloatRows,
) -> None:
    n, stride = X.shape[1], offsets.shape[1]
    for row in range(len(X)):
        factor = _compute_weights(X, row, center, logits, centered, weights)
        for j in range(0, n, WIDTH):
            a = b = c = d = splat(np.float32(0))
            for k in range(0, len(offsets), 4):
                start = k * stride + j
                a = fma(load(offsets, start), load_scalar(weights, k), a)
                b = fma(load(offsets, start + stride), load_scalar(weights, k + 1), b)
                c = fma(load(offsets, start + 2 * stride), load_scalar(weights, k + 2), c)
                d = fma(load(offsets, start + 3 * stride), load_scalar(weights, k + 3), d)
            offset, x = (a + b + (c + d)) * factor, load_first(X, row * n + j, n - j)
            width = maximum(load_first(tapers, n + j, n - j), offset)
            taper = minimum(1, maximum(0, (x - load_first(tapers, j, n - j)) / width))
            store_first(out, row * n + j, n - j, x - taper * offset)


def _pack_landmarks(
    landmarks: np.ndarray, bandwidth: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the center, the linear function that gives base-2 logits, and two buffers."""
    count, n_columns = landmarks.shape
    center = landmarks.mean(axis=0).astype(np.float32)
    centered, scale = landmarks.astype(np.float64) - center, np.log2(np.e) / bandwidth
    logits = allocate_aligned((n_columns + 1, round_up(count, _BLOCK)), np.float32)
    logits[:-1, :count], logits[:-1, count:] = 2 * scale * centered.T, 0
    logits[-1, :count], logits[-1, count:] = -scale * (centered**2).sum(axis=1), -np.inf
    row_buffer = np.empty(round_up(n_columns, WIDTH), np.float32)
    return center, logits, row_buffer, np.empty(logits.shape[1], np.float32)


def compute_memberships(X: np.ndarray, landmarks: np.ndarray, bandwidth: float) -> np.ndarray:
    """Return the softmax of `-squared distance / bandwidth` over the leading columns of `X`."""
    out = np.empty((len(X), len(landmarks)), np.float32)
    X = np.ascontiguousarray(X, np.float32)
    _compute_memberships(X, *_pack_landmarks(landmarks, bandwidth), out)
    return out


def subtract_offsets(
    X: np.ndarray, landmarks: np.ndarray, bandwidth: float, offsets: np.ndarray, tapers: np.ndarray
) -> np.ndarray:
    """Subtract from each row the mean of the landmarks' `offsets`, weighted by its memberships.

    `tapers` holds each column's floor, where the offset is 0, and the width over which it grows.
    """
    padded = allocate_aligned((round_up(len(offsets), 4), round_up(X.shape[1], WIDTH)), np.float32)
    padded[:] = 0
    padded[: len(offsets), : X.shape[1]] = offsets
    X, out = np.ascontiguousarray(X, np.float32), np.empty(X.shape, np.float32)
    _subtract_offsets(X, *_pack_landmarks(landmarks, bandwidth), padded, tapers, out)
    return out


@kernel
def _sum_blocks(weights: FloatRows, order: Longs, bounds: Longs, out: OutFloatRows) -> None:
    n = weights.shape[1]
    for block in range(len(out)):
        for k in range(0, n, WIDTH):
            total = splat(np.float32(0))
            for index in range(bounds[block], bounds[block + 1]):
                total = total + load_first(weights, load_scalar(order, index) * n + k, n - k)
            store_first(out, block * n + k, n - k, total)


def sum_blocks(weights: np.ndarray, order: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the sums of `weights[order]` between consecutive `bounds`."""
    out = np.empty((len(bounds) - 1, weights.shape[1]), np.float32)
    _sum_blocks(weights, order, bounds, out)
    return out
