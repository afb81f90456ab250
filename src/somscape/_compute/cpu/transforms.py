"""Transforming, centering and scaling every column of a matrix in one pass.

The matrix is read as a flat array. Each per-column parameter array is extended cyclically, so one
load at the current column gives the parameters of a whole vector, for any number of columns.
"""

import numpy as np

from somscape._compute.jit import DoubleRows, FloatRows, Floats, OutFloatRows, inline, kernel
from somscape._compute.simd.elementary import LN2, log2
from somscape._compute.simd.operations import (
    WIDTH,
    Lanes,
    absolute,
    convert,
    floor,
    fma,
    gather,
    load,
    load_first,
    maximum,
    minimum,
    sqrt,
    store,
    store_first,
    where,
)

#: The transform codes. TABLE interpolates in a table whose points are uniform in ASINH.
IDENTITY, ASINH, LOG, TABLE = 0, 1, 2, 3
TABLE_AXIS = np.linspace(-32, 32, 16385)
_N_POINTS = len(TABLE_AXIS)
_POINTS_PER_UNIT = 256
_STEP = 2 * WIDTH  # Two registers hide the latency of the square root and the division.
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


@inline
def _interpolate_table(t: Lanes, starts: Lanes, tables: Floats) -> Lanes:
    position = t * _POINTS_PER_UNIT
    lower_index = minimum(maximum(floor(position), -(_N_POINTS // 2)), _N_POINTS // 2 - 1)
    offset = convert(starts, np.int32) * _N_POINTS + convert(lower_index, np.int32) + _N_POINTS // 2
    low = gather(tables, offset)
    return fma(position - lower_index, gather(tables, offset + 1) - low, low)


@inline
def _apply_transform(x: Lanes, transforms: FloatRows, column: int, tables: Floats) -> Lanes:
    stride = transforms.shape[1]
    transform, parameter = load(transforms, column, _STEP), load(transforms, stride + column, _STEP)
    u = absolute(x) * parameter
    asinh_argument = where(u < 1e9, u + sqrt(fma(u, u, 1)), u + u)
    y = log2(minimum(where(transform == LOG, maximum(x, parameter), asinh_argument), _MAX_FLOAT32))
    # Near zero, 1 + u would lose most of the digits of u.
    magnitude = where(u < 0.1, u * fma(u * u, fma(u * u, 3 / 40, -1 / 6), 1), y * LN2)
    t = where(x < 0, -magnitude, magnitude)
    if tables.size:
        t = where(
            transform == TABLE,
            _interpolate_table(t, load(transforms, 2 * stride + column, _STEP), tables),
            t,
        )
    return where(
        absolute(x) <= _MAX_FLOAT32, where(transform == LOG, y * 0.30102999566398120, t), x
    )


@inline
def _convert(
    values: np.ndarray, transforms: FloatRows, tables: Floats, affine: DoubleRows, out: OutFloatRows
) -> None:
    n_columns, size = values.shape[1], values.size
    column, step = 0, _STEP % n_columns
    for offset in range(0, size, _STEP):
        count = min(size - offset, _STEP)
        x = convert(load_first(values, offset, count, _STEP), np.float64)
        if transforms.size:
            transformed = convert(
                _apply_transform(convert(x, np.float32), transforms, column, tables), np.float64
            )
            x = where(load(transforms, column, _STEP) == IDENTITY, x, transformed)
        x = (x - load(affine, column, _STEP)) * load(affine, affine.shape[1] + column, _STEP)
        if count == _STEP:  # A masked store is many times slower on AMD processors.
            store(out, offset, convert(x, np.float32))
        else:
            store_first(out, offset, count, convert(x, np.float32))
        column += step
        if column >= n_columns:
            column -= n_columns


@kernel
def _convert_floats(
    values: FloatRows, transforms: FloatRows, tables: Floats, affine: DoubleRows, out: OutFloatRows
) -> None:
    _convert(values, transforms, tables, affine, out)


@kernel
def _convert_doubles(
    values: DoubleRows, transforms: FloatRows, tables: Floats, affine: DoubleRows, out: OutFloatRows
) -> None:
    _convert(values, transforms, tables, affine, out)


class TransformKernel:
    """Computes `(transform(x) - center) * factor` for each column, as float32.

    A transform is (IDENTITY, 0), (ASINH, 1 / cofactor), (LOG, floor) or (TABLE, 1 / cofactor), and
    `tables` has the values on `TABLE_AXIS` for each TABLE column in order.

    Ensures: a value's result depends neither on its row nor on its dtype; centering is done in
    float64; NaN and infinities are preserved.
    """

    def __init__(
        self,
        transforms: list[tuple[int, float]],
        tables: list[np.ndarray],
        centers: np.ndarray,
        factors: np.ndarray,
    ) -> None:
        repeated = np.arange(len(transforms) + _STEP) % len(transforms)
        codes, parameters = np.array(transforms).T
        table_indices = np.maximum(np.cumsum(codes == TABLE) - 1, 0)
        settings = np.array([codes, parameters, table_indices], np.float32)
        self._curves = settings.take(repeated if codes.any() else repeated[:0], axis=1)
        self._tables = np.array(tables, np.float32).ravel()
        self._affine = np.array([centers, factors], np.float64).take(repeated, axis=1)

    def run(self, values: np.ndarray, out: np.ndarray) -> None:
        """Requires: C-ordered matrices of one shape; `values` float32 or float64."""
        run = _convert_floats if values.dtype == np.float32 else _convert_doubles
        run(values, self._curves, self._tables, self._affine, out)
