"""Float64 values of the built-in kernels, for one row, a tile of rows or sparse rows.

A kernel is a function of a sum over the columns. A tile holds `TILE` rows in SIMD lanes: its row j
contains column j of each input row, or each input row's kernel value with vector j.
"""

from typing import NamedTuple

import numpy as np

from somscape._compute.jit import (
    DoubleRows,
    Doubles,
    Longs,
    OutDoubleRows,
    OutDoubles,
    OutLongs,
    inline,
    kernel,
)
from somscape._compute.simd.elementary import exp_double
from somscape._compute.simd.operations import (
    HALF,
    REGISTERS,
    Lanes,
    absolute,
    fma,
    load,
    load_first,
    load_scalar,
    maximum,
    minimum,
    reduce_sum,
    reinterpret,
    splat,
    splat_like,
    store,
    store_first,
    transpose,
    where,
)

#: With TABLE, a vector is a row index into a precomputed table of kernel values.
RBF, POLYNOMIAL, SIGMOID, LINEAR, HISTOGRAM, TABLE = range(6)
#: The accumulators of four vectors against one tile occupy half of the SIMD registers.
TILE = HALF * REGISTERS // 8
#: The coefficients of (2**r - 1) / r for |r| <= 0.5; 2**r is then accurate to 2e-15.
_EXP2 = tuple(
    np.polynomial.Chebyshev.interpolate(lambda r: np.expm1(r * np.log(2)) / r, 9, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef.tolist()
)


class KernelParams(NamedTuple):
    kernel_type: int
    gamma: float = 0.0
    coef: float = 0.0
    degree: float = 0.0
    offset: float = 0.0


@inline
def _add_term(kernel_type: int, sums: Lanes, a: Lanes, b: Lanes) -> Lanes:
    if kernel_type == RBF:
        difference = a - b
        return fma(difference, difference, sums)
    if kernel_type == HISTOGRAM:
        return sums + minimum(a, b)
    return fma(a, b, sums)


@inline
def _tanh(x: Lanes) -> Lanes:
    square = x * x
    series = x * fma(fma(fma(square, -17 / 315, 2 / 15), square, -1 / 3), square, 1)
    return where(absolute(x) < 0.01, series, 1 - 2 / (exp_double(2 * x) + 1))


@inline
def _raise_to_integer(base: Lanes, exponent: int) -> Lanes:
    power = splat_like(base, 1)
    while exponent:
        if exponent & 1:
            power = power * base
        base = base * base
        exponent >>= 1
    return power


@inline
def _finalize_values(params: KernelParams, values: OutDoubles, start: int, stop: int) -> None:
    """Turn sums over the columns into kernel values, in place."""
    kernel_type, gamma, coef, degree, offset = params
    if kernel_type == POLYNOMIAL and degree != int(degree):
        for i in range(start, stop):
            values[i] = (gamma * values[i] + coef) ** degree + offset
        return
    for i in range(start, stop, TILE):
        value = load_first(values, i, stop - i, TILE)
        if kernel_type == RBF:
            exponent = value * -gamma
            value = where(exponent < -708, 0, exp_double(exponent))
        elif kernel_type == POLYNOMIAL:
            value = _raise_to_integer(fma(value, gamma, coef), int(degree))
        elif kernel_type == SIGMOID:
            value = _tanh(fma(value, gamma, coef))
        store_first(values, i, stop - i, value + offset)


@inline
def _sum_pair_terms(kernel_type: int, A: DoubleRows, i: int, B: DoubleRows, j: int) -> float:
    width, sums = A.shape[1], splat(0.0)
    for column in range(0, width, HALF):
        a = load_first(A, i * width + column, width - column)
        sums = _add_term(kernel_type, sums, a, load_first(B, j * width + column, width - column))
    return reduce_sum(sums)


@inline
def evaluate_row(
    params: KernelParams,
    table: DoubleRows,
    vectors: DoubleRows,
    size: int,
    rows: DoubleRows,
    row: int,
    values: OutDoubles,
) -> None:
    """Evaluate one row against the first `size` vectors."""
    if params.kernel_type == TABLE:
        for j in range(size):
            values[j] = table[int(vectors[j, 0]), row]
        return
    for j in range(size):
        values[j] = _sum_pair_terms(params.kernel_type, vectors, j, rows, row)
    _finalize_values(params, values, 0, size)


@inline
def pack_tile(rows: DoubleRows, first_row: int, columns: OutDoubles) -> None:
    """Transpose `TILE` rows from `first_row` into `columns`, padding with the last row."""
    width = rows.shape[1]
    transposed_width = width & -HALF if first_row + TILE <= len(rows) else 0
    for lane in range(0, TILE, HALF):
        for column in range(0, transposed_width, HALF):
            position = (first_row + lane) * width + column
            transpose(rows, position, width, columns, column * TILE + lane, TILE)
    for lane in range(TILE):
        start = min(first_row + lane, len(rows) - 1) * width
        for column in range(transposed_width, width):
            store(columns, column * TILE + lane, load(rows, start + column, 1))


@inline
def _sum_tile_terms(
    kernel_type: int,
    vectors: DoubleRows,
    start: int,
    size: int,
    columns: Doubles,
    values: OutDoubles,
) -> None:
    width, last = vectors.shape[1], size - 1
    for j in range(start, size, 4):
        offset0, offset1 = j * width, min(j + 1, last) * width
        offset2, offset3 = min(j + 2, last) * width, min(j + 3, last) * width
        sum0 = sum1 = sum2 = sum3 = splat(0.0, TILE)
        for column in range(width):
            x = load(columns, column * TILE, TILE)
            sum0 = _add_term(kernel_type, sum0, x, load_scalar(vectors, offset0 + column))
            sum1 = _add_term(kernel_type, sum1, x, load_scalar(vectors, offset1 + column))
            sum2 = _add_term(kernel_type, sum2, x, load_scalar(vectors, offset2 + column))
            sum3 = _add_term(kernel_type, sum3, x, load_scalar(vectors, offset3 + column))
        store(values, j * TILE, sum0)
        store(values, (j + 1) * TILE, sum1)
        store(values, (j + 2) * TILE, sum2)
        store(values, (j + 3) * TILE, sum3)


@inline
def evaluate_tile(
    params: KernelParams,
    vectors: DoubleRows,
    start: int,
    size: int,
    columns: Doubles,
    values: Doubles,
) -> None:
    """Evaluate a tile against `vectors[start:size]`. `values` needs 3 rows of padding."""
    # A constant `kernel_type` specializes each loop, which removes its inner branch.
    if params.kernel_type == RBF:
        _sum_tile_terms(RBF, vectors, start, size, columns, values)
    elif params.kernel_type == HISTOGRAM:
        _sum_tile_terms(HISTOGRAM, vectors, start, size, columns, values)
    else:
        _sum_tile_terms(LINEAR, vectors, start, size, columns, values)
    _finalize_values(params, values, start * TILE, size * TILE)


@inline
def _compute_diagonal(params: KernelParams, rows: DoubleRows, out: OutDoubles) -> None:
    for i in range(len(rows)):
        out[i] = _sum_pair_terms(RBF, rows, i, rows, i)  # Zero, unless a value is NaN or infinite.
        if params.kernel_type != RBF:
            out[i] += _sum_pair_terms(params.kernel_type, rows, i, rows, i)
    _finalize_values(params, out, 0, len(rows))


@kernel
def compute_diagonal(params: KernelParams, rows: DoubleRows, out: OutDoubles) -> None:
    """Compute k(x, x) for each row; NaN for a row that is not finite."""
    _compute_diagonal(params, rows, out)


@kernel
def evaluate_single_row(
    params: KernelParams,
    vectors: DoubleRows,
    weights: Doubles,
    row: DoubleRows,
    values: OutDoubles,
) -> tuple[float, float]:
    """Return `compute_diagonal` and `compute_weighted_sums` of one row in a single call."""
    _compute_diagonal(params, row, values)
    diagonal, product = values[0], 0.0
    evaluate_row(params, vectors, vectors, len(vectors), row, 0, values)
    for j in range(len(vectors)):
        product += weights[j] * values[j]
    return diagonal, product


@kernel
def compute_weighted_sums(
    params: KernelParams,
    vectors: DoubleRows,
    weights: Doubles,
    rows: DoubleRows,
    columns: OutDoubles,
    values: OutDoubles,
    out: OutDoubles,
) -> None:
    """Compute the weighted sum of each row's kernel values with `vectors`."""
    for first_row in range(0, len(rows), TILE):
        pack_tile(rows, first_row, columns)
        sums = splat(0.0, TILE)
        for start in range(0, len(vectors), 64):  # 64 tile rows fit in the L1 cache.
            block = vectors[start : start + 64]
            evaluate_tile(params, block, 0, len(block), columns, values)
            for j in range(len(block)):
                sums = fma(load(values, j * TILE, TILE), weights[start + j], sums)
        store_first(out, first_row, len(rows) - first_row, sums)


@inline
def exp2_double(x: Lanes) -> Lanes:
    """Return 2**max(x, -1000) for x below 1000, in 10 multiplications."""
    x = maximum(-1000, x)
    shifted = x + 6755399441055744.0  # Adding 1.5 * 2**52 leaves round(x) in the low bits.
    r = x - (shifted - 6755399441055744.0)
    series = fma(r, _EXP2[9], _EXP2[8])
    for i in range(7, -1, -1):
        series = fma(series, r, _EXP2[i])
    bits = reinterpret(fma(series, r, 1), np.int64) + (reinterpret(shifted, np.int64) << 52)
    return reinterpret(bits, np.float64)


@kernel
def compute_rbf_sums(
    vectors: DoubleRows,
    center: Doubles,
    scale: float,
    rows: DoubleRows,
    columns: OutDoubles,
    exponents: OutDoubles,
    out: OutDoubles,
) -> None:
    """Compute weighted sums of `2**(-scale ‖x - v‖²)` from dot products, in half the instructions.

    A row of `vectors` is `2 scale (v - center)`, then `-scale ‖v - center‖²` and the weight. Their
    number is a multiple of 4, and `exponents` has `64 * TILE` values.
    """
    width = rows.shape[1]
    stride = width + 2
    for first_row in range(0, len(rows), TILE):
        pack_tile(rows, first_row, columns)
        sums = norms = splat(0.0, TILE)
        for column in range(width):
            x = load(columns, column * TILE, TILE) - load_scalar(center, column)
            store(columns, column * TILE, x)
            norms = fma(x, x, norms)
        norms *= -scale
        for start in range(0, len(vectors), 64):
            count = min(64, len(vectors) - start)
            for j in range(0, count, 4):
                offset = (start + j) * stride
                sum0 = norms + load_scalar(vectors, offset + width)
                sum1 = norms + load_scalar(vectors, offset + stride + width)
                sum2 = norms + load_scalar(vectors, offset + 2 * stride + width)
                sum3 = norms + load_scalar(vectors, offset + 3 * stride + width)
                for column in range(width):
                    x = load(columns, column * TILE, TILE)
                    sum0 = fma(x, load_scalar(vectors, offset + column), sum0)
                    sum1 = fma(x, load_scalar(vectors, offset + stride + column), sum1)
                    sum2 = fma(x, load_scalar(vectors, offset + 2 * stride + column), sum2)
                    sum3 = fma(x, load_scalar(vectors, offset + 3 * stride + column), sum3)
                store(exponents, j * TILE, sum0)
                store(exponents, (j + 1) * TILE, sum1)
                store(exponents, (j + 2) * TILE, sum2)
                store(exponents, (j + 3) * TILE, sum3)
            for j in range(count):
                values = exp2_double(load(exponents, j * TILE, TILE))
                sums = fma(values, load_scalar(vectors, (start + j + 1) * stride - 1), sums)
        store_first(out, first_row, len(rows) - first_row, sums)


@inline
def _compute_term(kernel_type: int, a: float, b: float) -> float:
    return reduce_sum(_add_term(kernel_type, splat(0.0, 1), splat(a, 1), splat(b, 1)))


@inline
def _compute_sparse_squared_distance(
    a_columns: Longs, a: Doubles, b_columns: Longs, b: Doubles
) -> float:
    """Return the squared distance of two sparse rows, without cancellation."""
    squared_distance, i, j = 0.0, 0, 0
    while i < len(a) or j < len(b):
        in_a = j == len(b) or (i < len(a) and a_columns[i] <= b_columns[j])
        in_b = i == len(a) or (j < len(b) and b_columns[j] <= a_columns[i])
        squared_distance += ((a[i] if in_a else 0.0) - (b[j] if in_b else 0.0)) ** 2
        i, j = i + in_a, j + in_b
    return squared_distance


@inline
def _sum_against_zeros(kernel_type: int, values: Doubles) -> float:
    sums = 0.0
    for value in values:
        sums += _compute_term(kernel_type, value, 0.0)
    return sums


@inline
def _hash_column(column: int, n_buckets: int) -> int:
    """Hash a column, for a number of buckets that is a power of two."""
    return (column * 0x1E3779B97F4A7C15 >> 32) & (n_buckets - 1)


@kernel
def compute_sparse_diagonal(
    params: KernelParams, starts: Longs, values: Doubles, out: OutDoubles
) -> None:
    """Evaluate each row of a CSR matrix against itself."""
    for i in range(len(out)):
        out[i] = 0
        for value in values[starts[i] : starts[i + 1]]:
            out[i] += _compute_term(params.kernel_type, value, value)
    _finalize_values(params, out, 0, len(out))


@kernel
def evaluate_sparse(
    params: KernelParams,
    a_starts: Longs,
    a_columns: Longs,
    a_values: Doubles,
    b_starts: Longs,
    b_columns: Longs,
    b_values: Doubles,
    buckets: OutLongs,
    chains: OutLongs,
    b_baselines: OutDoubles,
    out: OutDoubleRows,
) -> None:
    """Evaluate all row pairs of two CSR matrices, in time proportional to their shared columns.

    A pair's sum is each row's baseline against a zero vector, corrected where both are nonzero. A
    hash table finds those columns: `buckets` is initially -1, and `chains` has two entries for each
    value of b.
    """
    kernel_type = params.kernel_type
    for j in range(len(b_baselines)):
        b_baselines[j] = _sum_against_zeros(kernel_type, b_values[b_starts[j] : b_starts[j + 1]])
        for position in range(b_starts[j], b_starts[j + 1]):
            bucket = _hash_column(b_columns[position], len(buckets))
            chains[2 * position], chains[2 * position + 1], buckets[bucket] = (
                buckets[bucket],
                j,
                position,
            )
    for i in range(len(out)):
        a, sums = slice(a_starts[i], a_starts[i + 1]), out[i]
        a_baseline = _sum_against_zeros(kernel_type, a_values[a])
        for j in range(len(sums)):
            sums[j] = a_baseline + b_baselines[j]
        for a_position in range(a_starts[i], a_starts[i + 1]):
            column, x = a_columns[a_position], a_values[a_position]
            position = load_scalar(buckets, _hash_column(column, len(buckets)))
            while position >= 0:
                if load_scalar(b_columns, position) == column:
                    y = load_scalar(b_values, position)
                    correction = (
                        _compute_term(kernel_type, x, y)
                        - _compute_term(kernel_type, x, 0.0)
                        - _compute_term(kernel_type, y, 0.0)
                    )
                    sums[load_scalar(chains, 2 * position + 1)] += correction
                position = load_scalar(chains, 2 * position)
        for j in range(len(sums) if kernel_type == RBF else 0):
            if not sums[j] > 0.01 * (a_baseline + b_baselines[j]):  # Cancellation.
                b = slice(b_starts[j], b_starts[j + 1])
                sums[j] = _compute_sparse_squared_distance(
                    a_columns[a], a_values[a], b_columns[b], b_values[b]
                )
        _finalize_values(params, sums, 0, len(sums))
