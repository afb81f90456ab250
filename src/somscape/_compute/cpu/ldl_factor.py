"""The factorization K = Uᵀ D U of a dictionary's kernel matrix, with insertion and removal.

The factor orthogonalizes the dictionary in feature space. A point whose kernel values against the
dictionary are κ has the *coordinates* U⁻ᵀκ, and two points have the inner product Σ a b / D.
"""

from typing import NamedTuple

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu.kernel_values import TILE
from somscape._compute.jit import Doubles, OutDoubles, inline, kernel
from somscape._compute.simd.operations import (
    HALF,
    Lanes,
    bitmask,
    fma,
    load,
    load_first,
    load_scalar,
    reduce_sum,
    splat,
    store,
)

#: Elements before the first row of U, for a store that is shifted left by one.
_PADDING = 8


class LdlFactor(NamedTuple):
    """U is flat, with ones on its diagonal and zeros below it and beyond the dictionary."""

    upper: OutDoubles
    pivots: OutDoubles
    reciprocals: OutDoubles

    @classmethod
    def zeros(cls, capacity: int) -> LdlFactor:
        # Each row is padded by one register. An odd number of cache lines per row avoids cache set
        # conflicts.
        stride = round_up(capacity + 4, 16) + 8
        sizes = _PADDING + (capacity + 2) * stride, stride, stride
        return cls(*(allocate_aligned(size, np.float64) for size in sizes))

    @property
    def matrix(self) -> np.ndarray:
        return self.upper[_PADDING:].reshape(-1, len(self.pivots))


@inline
def _get_row_offset(factor: LdlFactor, j: int) -> int:
    return _PADDING + j * len(factor.pivots)


@inline
def compute_inner_product(factor: LdlFactor, size: int, a: Doubles, b: Doubles) -> float:
    """Return the inner product of two points, from their coordinates."""
    sums = splat(0.0)
    for j in range(0, size, HALF):
        scaled = load_first(a, j, size - j) * load_first(factor.reciprocals, j, size - j)
        sums = fma(scaled, load_first(b, j, size - j), sums)
    return reduce_sum(sums)


@inline
def solve_coordinates(
    factor: LdlFactor, size: int, values: OutDoubles, out: OutDoubles, n_solved: int
) -> None:
    """Convert kernel `values` to coordinates by forward substitution, overwriting `values`.

    The first `n_solved` values, a multiple of 8, are already coordinates.
    """
    for j in range(size):
        out[j] = coordinate = load_scalar(values, j)
        if coordinate != 0:
            offset = _get_row_offset(factor, j)
            for i in range(max(j & -HALF, n_solved), size, HALF):
                store(values, i, fma(load(factor.upper, offset + i), -coordinate, load(values, i)))


@inline
def solve_tile(
    factor: LdlFactor, start: int, size: int, tile: OutDoubles, residuals: Lanes, threshold: Lanes
) -> int:
    """Convert a tile's kernel values to coordinates, from row `start`, a multiple of 4.

    Returns the number of rows solved, which is below `size` if all `residuals` reach `threshold`
    earlier.
    """
    upper, stride = factor.upper, len(factor.pivots)
    for i in range(start, size, 4):
        if i % 8 == 0 and not bitmask(~(residuals <= threshold)):
            return i
        y0, y1 = load(tile, i * TILE, TILE), load(tile, (i + 1) * TILE, TILE)
        y2, y3 = load(tile, (i + 2) * TILE, TILE), load(tile, (i + 3) * TILE, TILE)
        offset = _PADDING + i
        for j in range(i):
            y = -load(tile, j * TILE, TILE)
            y0, y1 = (
                fma(y, load_scalar(upper, offset), y0),
                fma(y, load_scalar(upper, offset + 1), y1),
            )
            y2, y3 = (
                fma(y, load_scalar(upper, offset + 2), y2),
                fma(y, load_scalar(upper, offset + 3), y3),
            )
            offset += stride
        y1 = fma(y0, -load_scalar(upper, offset + 1), y1)
        y2 = fma(
            y1,
            -load_scalar(upper, offset + stride + 2),
            fma(y0, -load_scalar(upper, offset + 2), y2),
        )
        y3 = fma(
            y1,
            -load_scalar(upper, offset + stride + 3),
            fma(y0, -load_scalar(upper, offset + 3), y3),
        )
        y3 = fma(y2, -load_scalar(upper, offset + 2 * stride + 3), y3)
        store(tile, i * TILE, y0)
        store(tile, (i + 1) * TILE, y1)
        store(tile, (i + 2) * TILE, y2)
        store(tile, (i + 3) * TILE, y3)
        residuals = compute_tile_residuals(factor, i, min(i + 4, size), tile, residuals)
    return size


@inline
def compute_tile_residuals(
    factor: LdlFactor, start: int, stop: int, tile: Doubles, residuals: Lanes
) -> Lanes:
    """Subtract the squared coordinates `start` to `stop` from the rows' `residuals`."""
    for j in range(start, stop):
        y = load(tile, j * TILE, TILE)
        residuals = fma(y * -load_scalar(factor.reciprocals, j), y, residuals)
    return residuals


@inline
def solve_weights(factor: LdlFactor, size: int, coordinates: Doubles, out: OutDoubles) -> None:
    """Express a point as weights of the dictionary's vectors."""
    for i in range(0, size, HALF):
        store(out, i, splat(0.0))
    for j in range(size - 1, -1, -1):
        offset, sums = _get_row_offset(factor, j), splat(0.0)
        for i in range((size - 1) & -HALF, (j & -HALF) - 1, -HALF):
            sums = fma(load(factor.upper, offset + i), load(out, i), sums)
        out[j] = coordinates[j] / factor.pivots[j] - reduce_sum(sums)


@inline
def _set_pivot(factor: LdlFactor, j: int, pivot: float, scale: float) -> None:
    """Store a pivot, raised to at least the rounding error of numbers of magnitude `scale`."""
    if abs(pivot) <= 1e-15 * scale:
        pivot = 1e-15 * scale if scale else 1.0
    factor.pivots[j], factor.reciprocals[j] = pivot, 1 / pivot


@inline
def append_vector(
    factor: LdlFactor, size: int, point: OutDoubles, pivot: float, scale: float
) -> None:
    """Append the vector with coordinates `point` and squared residual `pivot`."""
    for j in range(size):
        store(
            factor.upper,
            _get_row_offset(factor, j) + size,
            load(point, j, 1) * load_scalar(factor.reciprocals, j),
        )
    factor.upper[_get_row_offset(factor, size) + size] = 1
    _set_pivot(factor, size, pivot, scale)
    point[size] = factor.pivots[size]


@inline
def remove_vector(
    factor: LdlFactor, size: int, index: int, a: OutDoubles, b: OutDoubles, work: OutDoubles
) -> None:
    """Remove vector `index`, and project the points `a` and `b` on the remaining span.

    The later rows of U receive a rank-one update and shift up and left by one.
    """
    upper, pivots = factor.upper, factor.pivots
    for j in range(index):
        offset = _get_row_offset(factor, j)
        for i in range(offset + index, offset + size, HALF):
            store(upper, i, load(upper, i + 1))
    for i in range(index & -HALF, size, HALF):
        store(work, i, load(upper, _get_row_offset(factor, index) + i))
    work[index] = 0
    removed_pivot, a_removed, b_removed = pivots[index], a[index], b[index]
    for j in range(index + 1, size):
        overlap, pivot = load_scalar(work, j), load_scalar(pivots, j)
        _set_pivot(factor, j - 1, pivot + removed_pivot * overlap * overlap, abs(pivot))
        ratio = removed_pivot * load_scalar(factor.reciprocals, j - 1)
        gain, removed_pivot = ratio * overlap, ratio * pivot
        a_new, b_new = (
            load_scalar(a, j) + overlap * a_removed,
            load_scalar(b, j) + overlap * b_removed,
        )
        a[j - 1], b[j - 1] = a_new, b_new
        a_removed, b_removed = a_removed - gain * a_new, b_removed - gain * b_new
        offset, target = _get_row_offset(factor, j), _get_row_offset(factor, j - 1) - 1
        for i in range(j & -HALF, size, HALF):
            row = load(upper, offset + i)
            remainder = fma(row, -overlap, load(work, i))
            store(work, i, remainder)
            store(upper, target + i, fma(remainder, gain, row))


@kernel
def compute_coordinates(factor: LdlFactor, size: int, values: OutDoubles, out: OutDoubles) -> None:
    solve_coordinates(factor, size, values, out, 0)


@kernel
def compute_weights(factor: LdlFactor, size: int, coordinates: Doubles, out: OutDoubles) -> float:
    """Write a point's weights, and return its squared norm."""
    solve_weights(factor, size, coordinates, out)
    return compute_inner_product(factor, size, coordinates, coordinates)
