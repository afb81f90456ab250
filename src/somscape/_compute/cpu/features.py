"""Imputing missing values, and projecting rows on principal axes."""

import math

import numpy as np

from somscape._compute.jit import FloatRows, OutFloatRows, OutFloats, OutInts, kernel
from somscape._compute.simd.operations import fma, load, splat, store

BLOCK = 64


@kernel
def impute_rows(
    rows: OutFloatRows, donors: FloatRows, scratch: OutFloats, finite_columns: OutInts
) -> None:
    """Replace non-finite values with those of the donor that is nearest in the other columns.

    `donors` is transposed and padded to `BLOCK`. A row without any finite value is unchanged.
    """
    for row in rows:
        n_finite = 0
        for j in range(len(row)):
            finite_columns[n_finite] = j
            n_finite += math.isfinite(row[j])
        if n_finite == 0 or n_finite == len(row):
            continue
        for start in range(0, len(scratch), BLOCK):
            squared = splat(np.float32(0), BLOCK)
            for index in range(n_finite):
                column = np.uint32(finite_columns[index])
                delta = load(donors, np.int64(column) * len(scratch) + start, BLOCK) - row[column]
                squared = fma(delta, delta, squared)
            store(scratch, start, squared)
        nearest, lowest = 0, scratch[0]
        for donor in range(len(scratch)):
            if scratch[donor] < lowest:
                nearest, lowest = donor, scratch[donor]
        for j in range(len(row)):
            if not math.isfinite(row[j]):
                row[j] = donors[j, nearest]


@kernel
def project_rows(rows: FloatRows, axes: FloatRows, out: OutFloatRows) -> None:
    """Set `out` to `rows @ axes`, skipping zeros. The width of `axes` is a multiple of `BLOCK`.

    Unlike with BLAS, the rounding of a row's result does not depend on the other rows.
    """
    width = axes.shape[1]
    for i in range(len(rows)):
        for start in range(0, width, BLOCK):
            total = splat(np.float32(0), BLOCK)
            for j in range(rows.shape[1]):
                if rows[i, j] != 0:
                    value = splat(rows[i, j], BLOCK)
                    total = fma(load(axes, j * width + start, BLOCK), value, total)
            store(out, i * width + start, total)
