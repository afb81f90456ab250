"""The kernel that computes each row's map position from its nearest landmarks.

The projection of a row on the line between two landmarks follows from three squared distances, by
the law of cosines, so no column is read here.
"""

from typing import NamedTuple

import numpy as np

from somscape._compute.buffers import allocate_aligned
from somscape._compute.cpu.search import SearchResult
from somscape._compute.cpu.tiles import TILE
from somscape._compute.jit import (
    Doubles,
    FloatRows,
    OutDoubleRows,
    OutDoubles,
    OutFloats,
    OutInts,
    inline,
    kernel,
)
from somscape._compute.simd.elementary import LOG2E, exp, exp2, log2
from somscape._compute.simd.operations import (
    WIDTH,
    Lanes,
    convert,
    fma,
    hide_from_optimizer,
    iota,
    load,
    load_scalar,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    where,
)

# The fields of a neighbor's record: its position relative to the nearest neighbor, its log score,
# and its squared distance minus that of the nearest neighbor, as a sum of two floats.
_X, _Y, _Z, _SCORE, _HIGH, _LOW = range(0, 6 * WIDTH, WIDTH)
# The fields of its pair with an earlier neighbor: the difference of their positions, their table
# entry, and the pair's weight and target. Short loops over these fields pipeline better.
_HX, _HY, _HZ, _ENTRY, _WEIGHT, _TARGET = range(6 * WIDTH, 12 * WIDTH, WIDTH)
_RECORD = 12 * WIDTH
RIDGE = 1e-5  # Regularizes toward the neighbors' positions where the pairs are underdetermined.
MIN_LOG2_WEIGHT = -80  # Weights with a smaller binary logarithm are skipped.


class KernelParams(NamedTuple):
    """`ProjectionParams` for the kernel, which uses the first `k` landmarks of a search."""

    k: int
    unit: float
    table: FloatRows  #: 1 / (2 unit ‖m_i - m_j‖²).
    axes: FloatRows
    origin: Doubles
    boost: float
    adjust: float
    margin: float
    focus: float


class Workspace(NamedTuple):
    records: OutFloats
    indices: OutInts
    sums: OutDoubles


@inline
def _to_float64(value: Lanes) -> Lanes:
    return convert(value, np.float64)


@inline
def _to_float32(value: Lanes) -> Lanes:
    return convert(value, np.float32)


@inline
def _compute_scores(
    squared_distances: np.ndarray,
    offset: int,
    k: int,
    n_found: int,
    unit: float,
    boost: float,
    records: np.ndarray,
) -> Lanes:
    """Store the neighbors' distances and log scores relative to the top score; return that."""
    first = load(squared_distances, offset, WIDTH)
    last = load(squared_distances, offset + (n_found - 1) * TILE, WIDTH)
    inverse_last = 1 / last
    root_first = sqrt(_to_float32(first * inverse_last))
    inverse_range = 1 / (last - first)
    mean = mean_square = splat(np.float32(0))
    harmonic = 0.0
    for rank in range(n_found):
        squared_distance = load(squared_distances, offset + rank * TILE, WIDTH)
        record = rank * _RECORD
        high = _to_float32((squared_distance - first) * unit)
        store(records, record + _HIGH, high)
        store(
            records,
            record + _LOW,
            _to_float32((squared_distance - first) * unit - _to_float64(high)),
        )
        # Derive differences of distances from those of squares, to avoid cancellation.
        root = sqrt(_to_float32(squared_distance * inverse_last))
        excess = _to_float32((squared_distance - first) * inverse_range) / maximum(
            root + root_first, 1e-30
        )
        store(records, record + _SCORE, excess)
        store(
            records,
            record + _X,
            _to_float32((last - squared_distance) * inverse_last) * 10 / (1 + root),
        )
        weight = 1 / (rank + 1)
        mean, mean_square = fma(excess, weight, mean), fma(excess * excess, weight, mean_square)
        harmonic += weight
    mean = mean * (1 / harmonic)
    slope = (boost * LOG2E) / sqrt(mean_square * (1 / harmonic) - mean * mean)
    top_score = mean
    for rank in range(k):
        score = (mean - load(records, rank * _RECORD + _SCORE)) * slope
        if n_found > k:
            y = load(records, rank * _RECORD + _X)
            taper = where(y < 0.03, y * fma(y, fma(y, 1 / 6, -0.5), 1), 1 - exp(-y))
            score = where(taper > 1e-30, score + log2(taper), -1000)
        if rank == 0:
            top_score = score
        store(records, rank * _RECORD + _SCORE, score - top_score)
    return top_score


@inline
def solve_3x3(a: tuple[Lanes, ...], b: tuple[Lanes, ...]) -> tuple[Lanes, Lanes, Lanes]:
    """Solve a positive definite system, given as (xx, xy, xz, yy, yz, zz), by elimination."""
    xx, xy, xz, yy, yz, zz = a
    inverse_xx = 1 / xx
    yx, zx = xy * inverse_xx, xz * inverse_xx
    yz, by = yz - yx * xz, b[1] - yx * b[0]
    inverse_yy = 1 / (yy - yx * xy)
    zy = yz * inverse_yy
    z = (b[2] - zx * b[0] - zy * by) / (zz - zx * xz - zy * yz)
    y = (by - yz * z) * inverse_yy
    return (b[0] - xy * y - xz * z) * inverse_xx, y, z


@inline
def _gather_to_memory(
    table: np.ndarray,
    row_offsets: np.ndarray,
    ids: np.ndarray,
    offset: int,
    records: np.ndarray,
    target_offset: int,
) -> None:
    """Gather through memory, which leaves the vector units free."""
    for i in range(WIDTH):
        records[np.uint64(target_offset + i)] = load_scalar(
            table, load_scalar(row_offsets, i) + load_scalar(ids, offset + i)
        )


@inline
def _apply_focus(records: np.ndarray, k: int, focus: float) -> None:
    """Divide each score by 1 + focus ‖p - p₁‖², to avoid positions between separated clusters."""
    for offset in range(_RECORD, k * _RECORD, _RECORD):
        x, y, z = load(records, offset + _X), load(records, offset + _Y), load(records, offset + _Z)
        divisor = fma(fma(x, x, fma(y, y, z * z)), focus, 1)
        store(records, offset + _SCORE, load(records, offset + _SCORE) - log2(divisor))


@inline
def _compute_pair_weights(
    records: np.ndarray, first_record: int, end: int, adjust: float, is_3d: bool
) -> None:
    """Store the difference, weight and target of one neighbor's pair with each later neighbor."""
    x = load(records, first_record + _X)
    y = load(records, first_record + _Y)
    z = load(records, first_record + _Z)
    score = load(records, first_record + _SCORE)
    high = load(records, first_record + _HIGH)
    low = load(records, first_record + _LOW)
    record = first_record + _RECORD
    while record < end:
        hx, hy = load(records, record + _X) - x, load(records, record + _Y) - y
        length, dot = fma(hx, hx, hy * hy), fma(hx, x, hy * y)
        if is_3d:
            hz = load(records, record + _Z) - z
            length, dot = fma(hz, hz, length), fma(hz, z, dot)
            store(records, record + _HZ, hz)
        difference = (high - load(records, record + _HIGH)) + (low - load(records, record + _LOW))
        t_offset = difference * load(
            records, record + _ENTRY
        )  # t - 1/2; not finite if the landmarks coincide.
        exponent = fma(t_offset * -LOG2E, t_offset, score + load(records, record + _SCORE))
        store(records, record + _HX, hx)
        store(records, record + _HY, hy)
        store(records, record + _ENTRY, length)
        store(records, record + _WEIGHT, fma(log2(1 + length), -adjust, exponent))
        store(records, record + _TARGET, fma(t_offset + 0.5, length, dot))
        record = hide_from_optimizer(record + _RECORD)
    record = first_record + _RECORD
    while record < end:
        exponent, length = load(records, record + _WEIGHT), load(records, record + _ENTRY)
        is_included = (exponent > MIN_LOG2_WEIGHT) & (length > 1e-30)
        store(records, record + _WEIGHT, where(is_included, exp2(exponent) / length, 0))
        store(records, record + _TARGET, where(is_included, load(records, record + _TARGET), 0))
        record = hide_from_optimizer(record + _RECORD)


@inline
def _add_pairs(
    records: np.ndarray, first_record: int, end: int, sums: np.ndarray, offset: int, u: int, v: int
) -> None:
    """Add the pairs' terms in two axes to five sums: uu, uv, vv, and the target along u and v.

    The sums are float64: one pair may exceed the ridge term by 1e6, yet only the ridge term
    determines the direction orthogonal to that pair.
    """
    uu, uv = load(sums, offset, WIDTH), load(sums, offset + WIDTH, WIDTH)
    vv, bu = load(sums, offset + 2 * WIDTH, WIDTH), load(sums, offset + 3 * WIDTH, WIDTH)
    bv, record = load(sums, offset + 4 * WIDTH, WIDTH), first_record + _RECORD
    while record < end:
        hu, hv = _to_float64(load(records, record + u)), _to_float64(load(records, record + v))
        weight = _to_float64(load(records, record + _WEIGHT))
        target = _to_float64(load(records, record + _TARGET))
        wu, wv = weight * hu, weight * hv
        uu, uv, vv = fma(wu, hu, uu), fma(wu, hv, uv), fma(wv, hv, vv)
        bu = fma(wu, target, bu)
        bv = fma(wv, target, bv)
        record = hide_from_optimizer(record + _RECORD)
    store(sums, offset, uu)
    store(sums, offset + WIDTH, uv)
    store(sums, offset + 2 * WIDTH, vv)
    store(sums, offset + 3 * WIDTH, bu)
    store(sums, offset + 4 * WIDTH, bv)


@inline
def _solve_position(
    records: np.ndarray, k: int, top_score: Lanes, sums: np.ndarray
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the regularized least-squares position."""
    total_weight = x = y = z = splat(np.float32(0))
    for offset in range(0, k * _RECORD, _RECORD):
        weight = exp2(maximum(load(records, offset + _SCORE), MIN_LOG2_WEIGHT))
        total_weight, x = total_weight + weight, fma(weight, load(records, offset + _X), x)
        y = fma(weight, load(records, offset + _Y), y)
        z = fma(weight, load(records, offset + _Z), z)
    xx, xy, yy = load(sums, 0, WIDTH), load(sums, WIDTH, WIDTH), load(sums, 2 * WIDTH, WIDTH)
    xz, zz = load(sums, 6 * WIDTH, WIDTH), load(sums, 7 * WIDTH, WIDTH)
    strength = maximum(_to_float64(exp2(-top_score)) * RIDGE, (xx + yy + zz) * 1e-13)
    ridge = strength * _to_float64(total_weight)
    return solve_3x3(
        (xx + ridge, xy, xz, yy + ridge, load(sums, 11 * WIDTH, WIDTH), zz + ridge),
        (
            fma(strength, _to_float64(x), load(sums, 3 * WIDTH, WIDTH)),
            fma(strength, _to_float64(y), load(sums, 4 * WIDTH, WIDTH)),
            fma(strength, _to_float64(z), load(sums, 9 * WIDTH, WIDTH)),
        ),
    )


@kernel
def project_rows(
    result: SearchResult,
    params: KernelParams,
    workspace: Workspace,
    positions: OutDoubleRows,
    landmark: OutInts,
    distance: OutDoubles,
) -> None:
    """Compute the position, nearest landmark and distance of the rows in `result`.

    A row's distance from its neighbors' bounding box is smoothly limited to `params.margin`. The
    position of a row whose neighbors all tie is undefined.
    """
    order, ids, squared_distances, n_found = result
    k, unit, table, axes, origin, boost, adjust, margin, focus = params
    records, indices, sums = workspace
    n_axes, n_landmarks = axes.shape
    for first in range(0, len(order), WIDTH):
        offset = first // TILE * TILE * n_found + first % TILE
        count = min(WIDTH, len(order) - first)
        top_score = _compute_scores(squared_distances, offset, k, n_found, unit, boost, records)
        for rank in range(k):
            store(indices, (rank + 1) * WIDTH, maximum(load(ids, offset + rank * TILE), 0))
        for axis in range(n_axes):
            store(indices, 0, iota() * 0 + axis * n_landmarks)
            for rank in range(k):
                _gather_to_memory(
                    axes,
                    indices,
                    indices,
                    (rank + 1) * WIDTH,
                    records,
                    rank * _RECORD + axis * WIDTH,
                )
        for axis in range(n_axes):
            base = load(records, axis * WIDTH)
            store(records, _HX + axis * WIDTH, base)  # Unused pair fields of the first record.
            for target_offset in range(axis * WIDTH, k * _RECORD, _RECORD):
                store(records, target_offset, load(records, target_offset) - base)
        if focus:
            _apply_focus(records, k, focus)

        for target_offset in range(0, len(sums), WIDTH):
            store(sums, target_offset, splat(0.0, WIDTH))
        for i in range(k - 1):
            store(indices, 0, load(indices, (i + 1) * WIDTH) * n_landmarks)
            for j in range(i + 1, k):
                _gather_to_memory(
                    table, indices, indices, (j + 1) * WIDTH, records, j * _RECORD + _ENTRY
                )
            _compute_pair_weights(records, i * _RECORD, k * _RECORD, adjust, n_axes == 3)
            for plane in range(3 if n_axes == 3 else 1):  # xy, xz and yz.
                u, v = _HY if plane == 2 else _HX, _HZ if plane else _HY
                _add_pairs(records, i * _RECORD, k * _RECORD, sums, plane * 5 * WIDTH, u, v)
        solution = _solve_position(records, k, top_score, sums)

        roots = sqrt(load(squared_distances, offset, WIDTH))
        store(sums, 0, roots)
        for axis in range(n_axes):
            lower = upper = splat(np.float32(0))
            for target_offset in range(axis * WIDTH, k * _RECORD, _RECORD):
                lower = minimum(lower, load(records, target_offset))
                upper = maximum(upper, load(records, target_offset))
            clamped = minimum(_to_float64(upper), maximum(_to_float64(lower), solution[axis]))
            excess = solution[axis] - clamped
            value = clamped + excess / fma(maximum(excess, -excess), 1 / margin, 1)
            value += _to_float64(load(records, _HX + axis * WIDTH)) + origin[axis]
            store(sums, (axis + 1) * WIDTH, where(roots < np.inf, value, np.nan))
        for i in range(count):
            row, axis = np.uint64(load_scalar(order, first + i)), 0
            landmark[row], distance[row] = load_scalar(ids, offset + i), load_scalar(sums, i)
            while axis < n_axes:
                positions[row, np.uint64(axis)] = load_scalar(sums, (axis + 1) * WIDTH + i)
                axis = hide_from_optimizer(axis + 1)


def allocate_workspace(n_found: int) -> Workspace:
    return Workspace(
        allocate_aligned(n_found * _RECORD, np.float32),
        allocate_aligned((n_found + 1) * WIDTH, np.int32, None),
        allocate_aligned(15 * WIDTH, np.float64, None),
    )
