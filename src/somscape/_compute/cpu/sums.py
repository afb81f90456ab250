"""Kernels that sum rows by landmark."""

import numpy as np

from somscape._compute.cpu.packed_landmarks import PackedLandmarks, Precision
from somscape._compute.cpu.tiles import (
    PAD,
    PANEL,
    TILE,
    compute_panel_distances,
    load_row_values,
    pack_tile,
)
from somscape._compute.jit import (
    DoubleRows,
    Doubles,
    FloatRows,
    Ints,
    OutDoubleRows,
    OutDoubles,
    OutFloats,
    kernel,
)
from somscape._compute.simd.elementary import LOG2E, exp2
from somscape._compute.simd.operations import (
    absolute,
    fma,
    iota,
    load,
    load_scalar,
    reduce_sum,
    store,
    where,
)


@kernel
def add_to_landmarks(
    floats: FloatRows,
    doubles: DoubleRows,
    weights: Doubles,
    ids: Ints,
    distances: Doubles,
    counts: OutDoubles,
    sums: OutDoubleRows,
    errors: OutDoubles,
) -> None:
    """Add each assigned row to its landmark's totals. Empty `weights` mean weights of 1."""
    width = sums.shape[1]
    for row in range(len(ids)):
        landmark = ids[row]
        if landmark < 0:
            continue
        weight = weights[row] if len(weights) else 1.0
        counts[landmark] += weight
        errors[landmark] += weight * distances[row] * distances[row]
        for column in range(0, width, PAD):
            offset = landmark * width + column
            values = load_row_values(floats, doubles, row, column)
            store(sums, offset, fma(values, weight, load(sums, offset, PAD)))


@kernel
def add_rbf(
    floats: FloatRows,
    doubles: DoubleRows,
    precision: Precision,
    packed: PackedLandmarks,
    order: Ints,
    gamma: float,
    rows: OutDoubles,
    tile: OutFloats,
    sums: OutDoubles,
) -> None:
    """Add exp(-gamma ‖x - m‖²), over the finite rows, to each slot's sum."""
    center, scale, panels, norms = precision.center, precision.scale, packed.values, packed.norms
    n_rows, rate = len(floats) + len(doubles), -gamma * LOG2E / (scale * scale)
    for first in range(0, n_rows, TILE):
        row_norms = pack_tile(floats, doubles, order, first, center, scale, rows, tile)
        row_norms = where(iota(TILE) < n_rows - first, row_norms, np.inf)
        for slot in range(0, len(norms), PANEL):
            offset = slot
            for squared_distance in compute_panel_distances(tile, row_norms, panels, norms, slot):
                exponent = squared_distance * rate
                in_range = absolute(exponent) < 100  # False for NaN.
                sums[np.uint64(offset)] = load_scalar(sums, offset) + reduce_sum(
                    where(in_range, exp2(exponent), 0)
                )
                offset += 1
