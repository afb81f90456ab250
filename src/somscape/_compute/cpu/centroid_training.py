"""Training a kernel centroid: the tolerance test, the size limit, and dropping a vector."""

import math
from typing import NamedTuple

import numpy as np

from somscape._compute.cpu.kernel_values import (
    TABLE,
    TILE,
    KernelParams,
    evaluate_row,
    evaluate_tile,
    pack_tile,
)
from somscape._compute.cpu.ldl_factor import (
    LdlFactor,
    append_vector,
    compute_inner_product,
    compute_tile_residuals,
    remove_vector,
    solve_coordinates,
    solve_tile,
    solve_weights,
)
from somscape._compute.jit import DoubleRows, Doubles, OutDoubleRows, OutDoubles, inline, kernel
from somscape._compute.simd.operations import (
    HALF,
    absolute,
    bitmask,
    count_trailing_zeros,
    fma,
    load,
    load_first,
    load_scalar,
    maximum,
    reduce_sum,
    splat,
    splat_like,
    store,
    store_first,
)

#: Admission policies: residual above the tolerance, linearly independent, all rows, no row.
ADMIT_BY_TOLERANCE, ADMIT_INDEPENDENT, ADMIT_ALL, ADMIT_NONE = range(4)
#: Test modes: when each row's distance is computed, relative to training on it.
NO_TEST, TEST_BEFORE, TEST_AFTER = range(3)
#: Status codes of a row. The last two leave the state unchanged.
ABSORBED, APPENDED, SWAPPED, CAPACITY_EXCEEDED, NOT_FINITE = range(5)
#: The rows of `state`: the centroid's coordinates, the diagonal of K⁻¹, the scalars below, and
#: three work buffers.
CENTROID, INVERSE_DIAGONAL, SCALARS, _ROW, _WORK, _WEIGHTS = range(6)
STATE_ROW_COUNT = 6
#: ROUNDING_ERROR accumulates the magnitudes at which updates of K⁻¹'s diagonal were rounded. It is
#: 0 until that diagonal is first computed.
SIZE, FLOOR, ROUNDING_ERROR = range(3)

#: Relative regularization of K's diagonal. Vectors that each pass the tolerance test can still make
#: K numerically singular.
_RIDGE = 1e-13
_EPSILON = float(np.finfo(np.float64).eps)
#: The minimum row count for a tile, and the number of rows processed singly after a swap.
_MIN_TILE_ROWS = 6


class TrainingRule(NamedTuple):
    admission: int
    tolerance: float
    max_size: int
    remove_oldest: bool


@inline
def _get_size(state: DoubleRows) -> int:
    return int(state[SCALARS, SIZE])


@inline
def _is_admitted(rule: TrainingRule, state: DoubleRows, diagonal: float, residual: float) -> bool:
    if rule.admission == ADMIT_ALL or rule.admission == ADMIT_NONE:
        return rule.admission == ADMIT_ALL
    if _get_size(state) == 0:
        return abs(diagonal) > _EPSILON
    rounding = 4 * _RIDGE * abs(diagonal)
    if rule.admission == ADMIT_INDEPENDENT:
        return abs(residual) > rounding
    return residual > max(rule.tolerance, state[SCALARS, FLOOR], rounding)


@inline
def _combine_linearly(
    size: int, a: Doubles, a_scale: float, b: Doubles, b_scale: float, out: Doubles
) -> None:
    for j in range(0, size, HALF):
        store_first(out, j, size - j, fma(load(a, j), a_scale, load(b, j) * b_scale))


@inline
def _compute_distance(factor: LdlFactor, state: OutDoubleRows, residual: float) -> float:
    _combine_linearly(_get_size(state), state[CENTROID], 1.0, state[_ROW], -1.0, state[_WORK])
    return math.sqrt(
        max(
            residual + compute_inner_product(factor, _get_size(state), state[_WORK], state[_WORK]),
            0,
        )
    )


@inline
def _solve_unit(factor: LdlFactor, state: OutDoubleRows, index: int) -> None:
    """Write to `state[_WEIGHTS]` the coordinates for the kernel values of unit vector `index`."""
    state[_WORK] = 0
    state[_WORK, index] = 1
    solve_coordinates(factor, _get_size(state), state[_WORK], state[_WEIGHTS], 0)


@inline
def _find_most_redundant(factor: LdlFactor, state: OutDoubleRows) -> int:
    """Return the vector closest to the others' span. Recompute K⁻¹'s diagonal if inaccurate."""
    size, inverse, largest = _get_size(state), state[INVERSE_DIAGONAL], 0.0
    for j in range(size):
        largest = max(largest, abs(inverse[j]))
    if not 0 < state[SCALARS, ROUNDING_ERROR] < 16 * size * largest:
        for j in range(size):
            _solve_unit(factor, state, j)
            inverse[j] = compute_inner_product(factor, size, state[_WEIGHTS], state[_WEIGHTS])
        state[SCALARS, ROUNDING_ERROR] = 0
    most_redundant = 0
    for j in range(size):
        if 1 / inverse[j] < 1 / inverse[most_redundant]:
            most_redundant = j
    state[SCALARS, ROUNDING_ERROR] += max(
        largest if state[SCALARS, ROUNDING_ERROR] else 0, abs(inverse[most_redundant])
    )
    return most_redundant


@inline
def _evict_vector(
    factor: LdlFactor, rule: TrainingRule, state: OutDoubleRows, vectors: OutDoubleRows
) -> None:
    size, index, width = _get_size(state), 0, vectors.shape[1]
    if not rule.remove_oldest:
        index, inverse, column = (
            _find_most_redundant(factor, state),
            state[INVERSE_DIAGONAL],
            state[_WORK],
        )
        _solve_unit(factor, state, index)
        solve_weights(factor, size, state[_WEIGHTS], column)
        for j in range(size - 1):
            old = j + (j >= index)
            inverse[j] = inverse[old] - column[old] ** 2 / column[index]
    remove_vector(factor, size, index, state[CENTROID], state[_ROW], state[_WORK])
    stop = (size - 1) * width
    for i in range(index * width, stop, HALF):
        store_first(vectors, i, stop - i, load_first(vectors, i + width, stop - i))
    state[SCALARS, SIZE] = size - 1


@inline
def _update_floor(factor: LdlFactor, state: OutDoubleRows) -> None:
    """Add the newest vector to K⁻¹'s diagonal, and set the floor to the smallest residual."""
    newest, inverse, weights = _get_size(state) - 1, state[INVERSE_DIAGONAL], state[_WEIGHTS]
    solve_weights(factor, newest, state[_ROW], weights)
    for j in range(newest):
        inverse[j] += weights[j] ** 2 / factor.pivots[newest]
    inverse[newest] = factor.reciprocals[newest]
    state[SCALARS, FLOOR] = 1 / inverse[_find_most_redundant(factor, state)]


@inline
def _train_row(
    factor: LdlFactor,
    rule: TrainingRule,
    state: OutDoubleRows,
    vectors: OutDoubleRows,
    sample: Doubles,
    diagonal: float,
    scales: Doubles,
    test_mode: int,
) -> tuple[int, float]:
    """Train on the sample whose coordinates are `state[_ROW]`; return its status and distance."""
    size, centroid, row, work = _get_size(state), state[CENTROID], state[_ROW], state[_WORK]
    residual = diagonal - compute_inner_product(factor, size, row, row)
    _combine_linearly(size, centroid, scales[0], row, scales[1], work)
    if not math.isfinite(
        compute_inner_product(factor, size, work, work) + scales[1] * residual * scales[1]
    ):
        return NOT_FINITE, 0.0
    distance = _compute_distance(factor, state, residual) if test_mode == TEST_BEFORE else 0.0
    status = ABSORBED
    if _is_admitted(rule, state, diagonal, residual):
        status = APPENDED
        if size >= rule.max_size:
            _evict_vector(factor, rule, state, vectors)
            status, size = SWAPPED, size - 1
            residual = diagonal - compute_inner_product(factor, size, row, row)
        elif size == len(vectors):
            return CAPACITY_EXCEEDED, 0.0
        # A single vector needs no ridge; a fixed dictionary may be singular and needs more.
        ridge = _RIDGE * abs(diagonal) * (size > 0) * (100 if rule.admission == ADMIT_ALL else 1)
        append_vector(factor, size, row, residual + ridge, abs(diagonal))
        for column in range(len(sample)):
            vectors[size, column] = sample[column]
        centroid[size], residual = 0, 0.0
        state[SCALARS, SIZE] = size + 1
        if status == SWAPPED and not rule.remove_oldest:
            _update_floor(factor, state)
    _combine_linearly(_get_size(state), centroid, scales[0], row, scales[1], centroid)
    return status, _compute_distance(
        factor, state, residual
    ) if test_mode == TEST_AFTER else distance


@inline
def _absorb_lanes(
    factor: LdlFactor,
    state: OutDoubleRows,
    tile: Doubles,
    n_solved: int,
    scales: DoubleRows,
    first_lane: int,
    row_weights: OutDoubles,
) -> None:
    """Train on `len(scales)` consecutive rows of a tile, none of which is admitted."""
    size, decay = _get_size(state), 1.0
    store(row_weights, 0, splat(0.0, TILE))
    for i in range(len(scales) - 1, -1, -1):
        row_weights[first_lane + i] = decay * scales[i, 1]
        decay *= scales[i, 0]
    sums, weights = state[_WORK if n_solved < size else _ROW], load(row_weights, 0, TILE)
    for j in range(size):
        sums[j] = reduce_sum(load(tile, j * TILE, TILE) * weights)
    if n_solved < size:
        solve_coordinates(factor, size, sums, state[_ROW], n_solved)
    _combine_linearly(size, state[CENTROID], decay, state[_ROW], 1.0, state[CENTROID])


@inline
def _load_tile_values(
    params: KernelParams,
    table: DoubleRows,
    vectors: DoubleRows,
    start: int,
    size: int,
    first_row: int,
    columns: Doubles,
    tile: OutDoubles,
) -> None:
    if params.kernel_type == TABLE:
        for j in range(start, size):
            offset = int(vectors[j, 0]) * table.shape[1] + first_row
            store(tile, j * TILE, load_first(table, offset, table.shape[1] - first_row, TILE))
    else:
        evaluate_tile(params, vectors, start, size, columns, tile)


@inline
def _screen_tile(
    factor: LdlFactor,
    rule: TrainingRule,
    state: DoubleRows,
    start: int,
    tile: OutDoubles,
    diagonal: Doubles,
    test_mode: int,
) -> tuple[int, int]:
    """Solve a tile; return the number of solved rows and a bitmask of admission candidates."""
    size, diagonals = _get_size(state), load_first(diagonal, 0, len(diagonal), TILE)
    threshold = maximum(
        absolute(diagonals) * (4 * _RIDGE), max(rule.tolerance, state[SCALARS, FLOOR])
    )
    selects_all = test_mode != NO_TEST or rule.admission != ADMIT_BY_TOLERANCE or size == 0
    # With positive pivots, residuals decrease monotonically, so the solve may stop early.
    may_stop = not selects_all and start == 0
    for j in range(size):
        may_stop &= load_scalar(factor.pivots, j) > 0
    n_solved = solve_tile(
        factor,
        start,
        size,
        tile,
        diagonals,
        threshold if may_stop else splat_like(threshold, np.nan),
    )
    if selects_all or n_solved < size:
        return n_solved, -1 if selects_all else 0
    return n_solved, bitmask(
        ~(compute_tile_residuals(factor, 0, size, tile, diagonals) <= threshold)
    )


@kernel
def train_rows(
    factor: LdlFactor,
    rule: TrainingRule,
    state: OutDoubleRows,
    vectors: OutDoubleRows,
    params: KernelParams,
    table: DoubleRows,
    rows: DoubleRows,
    diagonal: Doubles,
    scales: DoubleRows,
    test_mode: int,
    distances: OutDoubles,
    scratch: OutDoubles,
) -> tuple[int, int]:
    """Train on `rows` in order; return the number trained and the status of the last one tried.

    Rows are processed in tiles; an append extends the tile and a swap ends it. `scratch` needs
    `TILE * (width + capacity + 5)` values.
    """
    n_rows, width = rows.shape
    row_weights, columns, tile = scratch[:TILE], scratch[TILE:], scratch[TILE * (width + 1) :]
    i, status = 0, ABSORBED
    first_row = stop = next_tile_row = n_valid = n_solved = candidate_mask = 0
    while i < n_rows:
        size = _get_size(state)
        if i >= stop and i >= next_tile_row and n_rows - i >= _MIN_TILE_ROWS:
            first_row, stop, n_valid = i, min(i + TILE, n_rows), -1
            pack_tile(rows, first_row, columns)
        if i >= stop:
            evaluate_row(params, table, vectors, size, rows, i, state[_WORK])
            solve_coordinates(factor, size, state[_WORK], state[_ROW], 0)
        else:
            if n_valid < size:
                start = max(n_valid, 0) & -4
                _load_tile_values(params, table, vectors, start, size, first_row, columns, tile)
                tile_diagonal = diagonal[first_row:stop]
                n_solved, candidate_mask = _screen_tile(
                    factor, rule, state, start, tile, tile_diagonal, test_mode
                )
                n_valid = size
            n_absorbed = min(count_trailing_zeros(candidate_mask >> (i - first_row)), stop - i)
            if n_absorbed:
                _absorb_lanes(
                    factor,
                    state,
                    tile,
                    n_solved,
                    scales[i:][:n_absorbed],
                    i - first_row,
                    row_weights,
                )
                i += n_absorbed
                continue
            for j in range(size):
                store(state, _ROW * state.shape[1] + j, load(tile, j * TILE + i - first_row, 1))
        status, distances[i] = _train_row(
            factor, rule, state, vectors, rows[i], diagonal[i], scales[i], test_mode
        )
        if status >= CAPACITY_EXCEEDED:
            return i, status
        i += 1
        if status == SWAPPED:
            stop, next_tile_row = i, i + _MIN_TILE_ROWS
    finite = math.isfinite(
        compute_inner_product(factor, _get_size(state), state[CENTROID], state[CENTROID])
    )
    return i, status if finite else NOT_FINITE


@inline
def _compute_linear_distance(
    point: Doubles, mass: float, offset: float, rows: DoubleRows, i: int
) -> float:
    width, sums = len(point), splat(0.0)
    for j in range(0, width, HALF):
        difference = load_first(point, j, width - j) - load_first(rows, i * width + j, width - j)
        sums = fma(difference, difference, sums)
    return math.sqrt(max(reduce_sum(sums) + offset * (mass - 1) ** 2, 0))


@kernel
def train_linear(
    point: OutDoubles,
    mass: float,
    offset: float,
    rows: DoubleRows,
    scales: DoubleRows,
    test_mode: int,
    distances: OutDoubles,
) -> float:
    """Train the centroid of the kernel `a·b + offset`; return its new `mass`, the weights' sum."""
    for i in range(len(rows)):
        if test_mode == TEST_BEFORE:
            distances[i] = _compute_linear_distance(point, mass, offset, rows, i)
        decay, weight, row = scales[i, 0], scales[i, 1], rows[i]
        for j in range(len(point)):
            point[j] = decay * point[j] + weight * row[j]
        mass = decay * mass + weight
        if test_mode == TEST_AFTER:
            distances[i] = _compute_linear_distance(point, mass, offset, rows, i)
    return mass
