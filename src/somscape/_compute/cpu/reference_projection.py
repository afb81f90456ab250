"""The kernel that turns each row's nearest references into a position on the map."""

import numpy as np

from somscape._compute.buffers import allocate_aligned
from somscape._compute.cpu.neighbors import get_tag_mask
from somscape._compute.jit import FloatRows, Ints, OutFloatRows, OutFloats, OutInts, inline, kernel
from somscape._compute.simd.operations import (
    WIDTH,
    Lanes,
    fma,
    gather,
    hide_from_optimizer,
    iota,
    load,
    load_scalar,
    maximum,
    minimum,
    reinterpret,
    splat,
    store,
    where,
)

NEIGHBOR_COUNT = 8
SHIFT_STEPS = 2
# The work buffer has these vectors for each neighbor: its weight, its weight around the current
# point, and its t-SNE coordinates. Unused axes stay zero.
_WEIGHT, _LOCAL_WEIGHT, _X, _Y, _Z = range(0, 5 * WIDTH, WIDTH)
_RECORD = 5 * WIDTH
_END = NEIGHBOR_COUNT * _RECORD
_NO_WEIGHTS = np.empty((0, NEIGHBOR_COUNT), np.float32)


def interpolate_positions(
    candidates: np.ndarray, table: np.ndarray, out: np.ndarray, weights: np.ndarray = _NO_WEIGHTS
) -> None:
    """Write to `out` the position of each row of `candidates`; NaN for one without any.

    A row of `table` is a reference's t-SNE coordinates, in units of the kernel's bandwidth, and
    then its position. References are weighted by distance⁻⁴. Mean shift with a Cauchy kernel, from
    the reference with the most weight around it, finds a mode in the t-SNE coordinates. The weights
    of its last step average the positions; they are also written to `weights`, if it is given.
    """
    work = allocate_aligned(_END + WIDTH, np.float32)
    offsets = allocate_aligned(NEIGHBOR_COUNT * WIDTH, np.int32, None)
    mask = get_tag_mask(NEIGHBOR_COUNT)
    _interpolate(
        candidates.reshape(-1), candidates.shape[1], mask, table, work, offsets, out, weights
    )


@inline
def _weigh_neighbors(work: OutFloats, x: Lanes, y: Lanes, z: Lanes, is_squared: bool) -> Lanes:
    """Write the neighbors' weights around a point, and return their sum."""
    total, record = splat(np.float32(0)), 0
    while record < _END:
        dx, dy = load(work, record + _X) - x, load(work, record + _Y) - y
        dz = load(work, record + _Z) - z
        denominator = fma(dx, dx, fma(dy, dy, fma(dz, dz, 1)))
        if is_squared:
            denominator *= denominator
        weight = load(work, record + _WEIGHT) / denominator
        store(work, record + _LOCAL_WEIGHT, weight)
        total, record = total + weight, hide_from_optimizer(record + _RECORD)
    return total


@kernel
def _interpolate(
    candidates: Ints,
    stride: int,
    tag_mask: int,
    table: FloatRows,
    work: OutFloats,
    offsets: OutInts,
    out: OutFloatRows,
    weights: OutFloatRows,
) -> None:
    row_count, axis_count = out.shape
    zero = splat(np.float32(0))
    for first in range(0, row_count, WIDTH):
        rows, nearest = minimum(iota() + first, row_count - 1) * stride, zero
        for rank in range(NEIGHBOR_COUNT):
            indices = gather(candidates, rows + (stride // 2 + rank))
            distance = reinterpret(gather(candidates, rows + rank) & ~tag_mask, np.float32)
            distance = minimum(maximum(distance, 1e-37), 1e37)
            if rank == 0:
                nearest = distance
            # The threshold keeps denormal numbers, which are slow, out of the sums.
            ratio = where(nearest * 1e6 > distance, nearest / distance, 0)
            store(work, rank * _RECORD + _WEIGHT, where(indices >= 0, ratio * ratio, 0))
            starts = maximum(indices, 0) * (2 * axis_count)
            store(offsets, rank * WIDTH, starts)
            for axis in range(axis_count):
                store(work, rank * _RECORD + _X + axis * WIDTH, gather(table, starts + axis))

        x = y = z = best = zero
        for record in range(0, _END, _RECORD):
            u, v, w = load(work, record + _X), load(work, record + _Y), load(work, record + _Z)
            density = _weigh_neighbors(work, u, v, w, False)
            is_best, best = density > best, maximum(density, best)
            x, y, z = where(is_best, u, x), where(is_best, v, y), where(is_best, w, z)
        total = _weigh_neighbors(work, x, y, z, True)
        for _ in range(SHIFT_STEPS - 1):
            x = y = z = zero
            for record in range(0, _END, _RECORD):
                weight = load(work, record + _LOCAL_WEIGHT)
                x, y = (
                    fma(weight, load(work, record + _X), x),
                    fma(weight, load(work, record + _Y), y),
                )
                z = fma(weight, load(work, record + _Z), z)
            total = _weigh_neighbors(work, x / total, y / total, z / total, True)

        for record in range(_LOCAL_WEIGHT, _END, _RECORD):
            store(work, record, load(work, record) / total)
        for row in range(first, min(first + WIDTH, len(weights))):
            ranks = iota(NEIGHBOR_COUNT) * _RECORD + (_LOCAL_WEIGHT + row - first)
            store(weights, row * NEIGHBOR_COUNT, gather(work, ranks))
        for axis in range(axis_count):
            position = zero
            for rank in range(NEIGHBOR_COUNT):
                values = gather(table, load(offsets, rank * WIDTH) + (axis_count + axis))
                position = fma(load(work, rank * _RECORD + _LOCAL_WEIGHT), values, position)
            store(work, _END, position)
            for lane in range(min(WIDTH, row_count - first)):
                out[np.uint64(first + lane), np.uint64(axis)] = load_scalar(work, _END + lane)
