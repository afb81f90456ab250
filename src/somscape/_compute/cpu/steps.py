"""The sequential k-means and SOM rules, in float64, with the landmarks in lanes.

One pass over the landmarks applies the updates of the previous four rows and computes the distances
to the next four. In between, m += r (x - m) updates the distance to any point y by

    ‖y - m‖² ← (1 - r) ‖y - m‖² + r ‖y - x‖² - r (1 - r) ‖x - m‖².

Gravity moves every landmark by one affine map, so the kernel leaves it out of the landmarks and
applies its inverse to the rows. That map starts as the shift to the landmarks' median.
"""

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu.packed_landmarks import estimate_median
from somscape._compute.cpu.tiles import PAD, load_row_values, split_by_dtype
from somscape._compute.jit import (
    DoubleRows,
    Doubles,
    FloatRows,
    OutBytes,
    OutDoubleRows,
    OutDoubles,
    inline,
    kernel,
)
from somscape._compute.simd.elementary import LOG2E, exp2
from somscape._compute.simd.operations import (
    WIDTH,
    Lanes,
    bitmask,
    convert,
    fma,
    hide_from_optimizer,
    iota,
    load,
    load_scalar,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
    reinterpret,
    splat,
    store,
    where,
)

_MIN_LOG2_WEIGHT = -24  # Neighborhood weights with a smaller binary logarithm are skipped.
_ID_MASK = 2**13 - 1  # The low bits of a distance hold its landmark's index.
_ORIGIN = 4  # The row of the distance buffer that holds the norms, after the four data rows.
_EMPTY, _NO_AXES = np.empty(0), np.empty((0, 0), np.float32)


@inline
def _update_block(
    blocks: np.ndarray, block: int, rows: np.ndarray, offset: int, rates: np.ndarray
) -> None:
    """Move one block of landmarks toward the four rows at `offset`, and clear their rates."""
    width, stride, first = rows.shape[1], rates.shape[1], block * WIDTH
    s = load(rates, first + 3 * stride, WIDTH)
    r = load(rates, first + 2 * stride, WIDTH) * (1 - s)
    q = load(rates, first + stride, WIDTH) * (1 - s - r)
    p = load(rates, first, WIDTH) * (1 - s - r - q)
    retained, x = 1 - s - r - q - p, offset
    while x < offset + blocks.shape[1] // WIDTH:
        index = block * blocks.shape[1] + (x - offset) * WIDTH
        m = fma(load_scalar(rows, x), p, load(blocks, index, WIDTH) * retained)
        m = fma(load_scalar(rows, x + 2 * width), r, fma(load_scalar(rows, x + width), q, m))
        store(blocks, index, fma(load_scalar(rows, x + 3 * width), s, m))
        x = hide_from_optimizer(x + 1)
    for i in range(4):
        store(rates, first + i * stride, splat(0.0, WIDTH))


@inline
def _compute_block_distances(
    blocks: np.ndarray,
    block: int,
    rows: np.ndarray,
    offset: int,
    row_distances: np.ndarray,
    squared_distances: np.ndarray,
) -> None:
    width, stride, first = rows.shape[1], squared_distances.shape[1], block * WIDTH
    a = b = c = d = splat(0.0, WIDTH)
    for column in range(blocks.shape[1] // WIDTH):
        m, x = load(blocks, block * blocks.shape[1] + column * WIDTH, WIDTH), offset + column
        a, b = fma(m, load_scalar(rows, x), a), fma(m, load_scalar(rows, x + width), b)
        c = fma(m, load_scalar(rows, x + 2 * width), c)
        d = fma(m, load_scalar(rows, x + 3 * width), d)
    norms = load(squared_distances, _ORIGIN * stride + first, WIDTH)
    store(squared_distances, first, fma(a, -2, norms + load_scalar(row_distances, _ORIGIN)))
    store(
        squared_distances,
        first + stride,
        fma(b, -2, norms + load_scalar(row_distances, 5 + _ORIGIN)),
    )
    store(
        squared_distances,
        first + 2 * stride,
        fma(c, -2, norms + load_scalar(row_distances, 10 + _ORIGIN)),
    )
    store(
        squared_distances,
        first + 3 * stride,
        fma(d, -2, norms + load_scalar(row_distances, 15 + _ORIGIN)),
    )


@inline
def _compute_row_distances(rows: np.ndarray, offset: int, row_distances: np.ndarray) -> None:
    """Store the squared distance from each of four rows to each later one, and to the origin."""
    width, column = rows.shape[1], offset
    pq = pr = ps = qr = qs = rs = pp = qq = rr = ss = splat(0.0, 8)
    while column < offset + width:
        p, q = load(rows, column, 8), load(rows, column + width, 8)
        r, s = load(rows, column + 2 * width, 8), load(rows, column + 3 * width, 8)
        pq, pr, ps = fma(p - q, p - q, pq), fma(p - r, p - r, pr), fma(p - s, p - s, ps)
        qr, qs, rs = fma(q - r, q - r, qr), fma(q - s, q - s, qs), fma(r - s, r - s, rs)
        pp, qq, rr, ss = fma(p, p, pp), fma(q, q, qq), fma(r, r, rr), fma(s, s, ss)
        column = hide_from_optimizer(column + 8)
    row_distances[0, 1], row_distances[0, 2] = reduce_sum(pq), reduce_sum(pr)
    row_distances[0, 3], row_distances[0, 4] = reduce_sum(ps), reduce_sum(pp)
    row_distances[1, 2], row_distances[1, 3], row_distances[1, 4] = (
        reduce_sum(qr),
        reduce_sum(qs),
        reduce_sum(qq),
    )
    row_distances[2, 3], row_distances[2, 4], row_distances[3, 4] = (
        reduce_sum(rs),
        reduce_sum(rr),
        reduce_sum(ss),
    )


@inline
def _find_winner(squared_distances: np.ndarray, i: int) -> int:
    ids, first = convert(iota(), np.int64), 0
    best = ids | (2**63 - 1)
    while first < squared_distances.shape[1]:
        squared_distance = maximum(
            load(squared_distances, i * squared_distances.shape[1] + first, WIDTH), 0
        )
        best = minimum(reinterpret(squared_distance, np.int64) & ~_ID_MASK | ids, best)
        ids, first = ids + WIDTH, hide_from_optimizer(first + WIDTH)
    return reduce_min(best) & _ID_MASK


@inline
def _compute_log2_neighborhood(axes: np.ndarray, first: int, winner: int) -> Lanes:
    """Return the binary logarithm of the neighborhood weights of a block's landmarks."""
    squared_distance, offset = splat(np.float32(0)), 0
    while offset < axes.size:
        difference = load(axes, offset + first) - load_scalar(axes, offset + winner)
        squared_distance = fma(difference, difference, squared_distance)
        offset = hide_from_optimizer(offset + axes.shape[1])
    return squared_distance * -LOG2E


@kernel
def _apply_steps(
    floats: FloatRows,
    doubles: DoubleRows,
    weights: Doubles,
    axes: FloatRows,
    alpha: float,
    gravity: float,
    blocks: OutDoubleRows,
    counts: OutDoubles,
    shift: OutDoubles,
    rows: OutDoubleRows,
    row_distances: OutDoubleRows,
    squared_distances: OutDoubleRows,
    rates: OutDoubleRows,
    is_pending: OutBytes,
) -> float:
    """Apply each row's step. The landmarks are then `blocks` times the result, plus `shift`."""
    n_rows, width, stride = len(floats) + len(doubles), rows.shape[1], squared_distances.shape[1]
    scale, current, previous = 1.0, 0, 4 * width
    for start in range(0, n_rows + 4, 4):
        count, current, previous = min(4, n_rows - start), previous, current
        for i in range(count):
            column = 0
            while column < width:
                x = load_row_values(floats, doubles, start + i, column) - load(shift, column, PAD)
                store(rows, current + i * width + column, x * (1 / scale))
                store(shift, column, fma(x, gravity, load(shift, column, PAD)))
                column = hide_from_optimizer(column + PAD)
            scale -= scale * gravity
        _compute_row_distances(rows, current, row_distances)
        for block in range(len(blocks)):
            if load_scalar(is_pending, block):
                _update_block(blocks, block, rows, previous, rates)
                is_pending[np.uint64(block)] = 0
            _compute_block_distances(blocks, block, rows, current, row_distances, squared_distances)

        for i in range(count):
            winner = _find_winner(squared_distances, i)
            winner_block = winner // WIDTH * WIDTH
            for first in range(
                0 if len(axes) else winner_block, stride if len(axes) else winner_block + 1, WIDTH
            ):
                if len(axes):
                    log2_weight = _compute_log2_neighborhood(axes, first, winner)
                    if not bitmask(log2_weight > _MIN_LOG2_WEIGHT):
                        continue
                    influence = convert(
                        where(log2_weight > _MIN_LOG2_WEIGHT, exp2(log2_weight), 0), np.float64
                    )
                else:
                    influence = where(iota() == winner - first, splat(1.0, WIDTH), 0)
                rate = influence * alpha
                if len(counts):
                    weight = load_scalar(weights, start + i)
                    new_counts = fma(influence, weight, load(counts, first, WIDTH))
                    store(counts, first, new_counts)
                    rate = minimum(maximum(influence / new_counts, rate) * weight, 1)
                store(rates, i * stride + first, rate)
                is_pending[np.uint64(first // WIDTH)] = 1
                correction = (1 - rate) * load(squared_distances, i * stride + first, WIDTH)
                later = i + 1
                while later <= _ORIGIN:
                    squared_distance = load(squared_distances, later * stride + first, WIDTH)
                    change = (
                        load_scalar(row_distances, 5 * i + later) - correction - squared_distance
                    )
                    store(
                        squared_distances,
                        later * stride + first,
                        fma(rate, change, squared_distance),
                    )
                    later = hide_from_optimizer(later + 1)
    return scale


def get_steps_per_call(landmarks: np.ndarray, gravity: float = 0) -> int:
    """Return the row limit of `run_steps`, which bounds its time and the shrinkage by `gravity`."""
    maximum_steps = min(2**28 // landmarks.size, 2**18 // landmarks.shape[1], 4 / (gravity or 1e-9))
    return max(int(maximum_steps), 1)


def run_steps(
    rows: np.ndarray,
    landmarks: np.ndarray,
    alpha: float,
    *,
    gravity: float = 0,
    positions: np.ndarray | None = None,
    sigma: float = 1,
    counts: np.ndarray | None = None,
    weights: np.ndarray = _EMPTY,
) -> np.ndarray:
    """Return the landmarks after a step toward each of the finite, C-ordered `rows`.

    With `positions`, each landmark moves at exp(-distance² / sigma²) times the winner's rate.
    Without, the others move at the rate `gravity`, which must be below 1. With `counts`, which
    increase by those factors times the rows' `weights`, the rate is at least 1 / count.
    """
    n_landmarks, n_columns = landmarks.shape
    n_slots, width = round_up(n_landmarks, WIDTH), round_up(n_columns, PAD)
    row_buffer = allocate_aligned((9, width), np.float64)
    workspace = allocate_aligned((9, n_slots), np.float64)
    shift, squared_distances, rates = row_buffer[8], workspace[:5], workspace[5:]
    shift[:n_columns] = center = estimate_median(landmarks)
    slots = np.zeros((n_slots // WIDTH, WIDTH, n_columns))
    centered = np.subtract(landmarks, center, out=slots.reshape(n_slots, -1)[:n_landmarks])
    blocks = allocate_aligned((len(slots), n_columns, WIDTH), np.float64, None)
    blocks[:] = slots.transpose(0, 2, 1)
    squared_distances[_ORIGIN] = 1e307
    np.einsum("ij,ij->i", centered, centered, out=squared_distances[_ORIGIN, :n_landmarks])
    axes, slot_counts = _NO_AXES, _EMPTY
    if positions is not None:
        axes = np.full((positions.shape[1], n_slots), np.inf, np.float32)
        axes[:, :n_landmarks] = ((positions - positions[0]) / sigma).clip(-1e18, 1e18).T
    if counts is not None:
        slot_counts = np.concatenate([counts, np.zeros(n_slots - n_landmarks)])

    rule = (axes, (alpha - gravity) / (1 - gravity), gravity)
    state = (blocks.reshape(len(slots), -1), slot_counts, shift)
    buffers = (
        row_buffer,
        np.empty((4, 5)),
        squared_distances,
        rates,
        np.zeros(len(slots), np.uint8),
    )
    floats, doubles = split_by_dtype(rows)
    scale = _apply_steps(floats, doubles, weights, *rule, *state, *buffers)

    if counts is not None:
        counts[:] = slot_counts[:n_landmarks]
    # Adding the displacement keeps a landmark that did not move bit-identical.
    np.subtract(blocks.transpose(0, 2, 1) * scale, slots, out=slots)
    return landmarks + (centered + (shift[:n_columns] - center))
