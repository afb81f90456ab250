"""The fitted transforms and scales, from input values to the float32 matrix of a model."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import get_dense_rows
from somscape.preprocessing.transforms import Transform

if TYPE_CHECKING:
    from somscape._compute.cpu.transforms import TransformKernel


class ColumnTransformer:
    """Computes `(transform(x) - center) / scale` for named columns. Small and picklable.

    Ensures: a row's result depends on that row alone, bit for bit; missing and infinite values
    stay so; a value is centered before it is narrowed to float32.
    """

    def __init__(
        self,
        names: Sequence[str],
        transforms: Sequence[Transform],
        centres: np.ndarray | None = None,
        scales: np.ndarray | None = None,
    ) -> None:
        self.names, self.transforms = tuple(names), tuple(transforms)
        self.centres = np.zeros(len(names)) if centres is None else centres
        self.scales = np.ones(len(names)) if scales is None else scales
        self.is_identity = bool(
            all(transform.kind == "none" for transform in transforms)
            and not self.centres.any()
            and (self.scales == 1).all()
        )

    def __reduce__(self) -> tuple[object, ...]:
        # The kernel depends on this processor's vector width, so it is not pickled.
        return ColumnTransformer, (self.names, self.transforms, self.centres, self.scales)

    def __call__(self, values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Convert a matrix of the columns `names`. The result is C-ordered.

        It is `out` if that is given, and otherwise may be `values` itself.
        """
        if values.ndim != 2 or values.shape[1] != len(self.names):
            raise InputError(f"Expected rows of {len(self.names)} columns; got {values.shape}.")
        values = get_dense_rows(values)
        if out is None:
            if self.is_identity and values.dtype == np.float32:
                return values
            out = np.empty(values.shape, np.float32)
        elif (out.shape, out.dtype) != (values.shape, np.float32) or not out.flags.c_contiguous:
            raise ValueError("out must be a C-ordered float32 matrix of the shape of values")
        self._kernel.run(values, out)
        return out

    def invert(self, matrix: np.ndarray) -> np.ndarray:
        """Return converted rows, such as landmarks, in the units of the input."""
        values = np.asarray(matrix, np.float64) * self.scales + self.centres
        for j, transform in enumerate(self.transforms):
            values[:, j] = transform.inverse(values[:, j])
        return values

    @functools.cached_property
    def _kernel(self) -> TransformKernel:
        from somscape._compute.cpu import transforms as kernels

        functions: list[tuple[int, float]] = []
        tables = []
        for transform in self.transforms:
            if transform.kind == "asinh":
                functions.append((kernels.ASINH, 1 / transform.parameters[0]))
            elif transform.kind == "log":
                functions.append((kernels.LOG, transform.parameters[0]))
            elif transform.kind == "logicle":
                cofactor, table = _tabulate_logicle(transform)
                functions.append((kernels.TABLE, 1 / cofactor))
                tables.append(table)
            else:
                functions.append((kernels.IDENTITY, 0))
        return kernels.TransformKernel(functions, tables, self.centres, 1 / self.scales)


@functools.lru_cache(256)
def _tabulate_logicle(logicle: Transform) -> tuple[float, np.ndarray]:
    """Return an asinh axis against which a logicle is nearly linear, and its values there."""
    from somscape._compute.cpu.transforms import TABLE_AXIS

    t, w, m, _ = logicle.parameters
    cofactor = t * 10 ** (w - m)
    return cofactor, logicle(np.sinh(TABLE_AXIS) * cofactor)
