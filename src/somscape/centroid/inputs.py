"""Validation of the samples and scales that are passed to a centroid."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from somscape._base.errors import InputError
from somscape._base.validation import as_matrix, check_number, is_sparse, require_finite
from somscape.centroid.evaluators import Rows

type Scale = ArrayLike | None

OVERFLOW_ADVICE = "Scale the columns down, or check the kernel's parameters and the scales."


def as_samples(x: Any, is_numeric: bool, width: int | None) -> tuple[Rows, bool]:
    """Return the samples in `x` as rows, unconverted, and whether `x` is a single one."""
    if not is_numeric:
        return [x], True
    if type(x) is np.ndarray and x.ndim == 1 and x.dtype == np.float64 and len(x) == width:
        return x[None], True
    if is_sparse(x):
        is_single = x.ndim == 1
        rows = _check_sparse((x.reshape(1, -1) if is_single else x).tocsr())
    else:
        try:
            x = np.asanyarray(x)
        except ValueError as error:
            raise InputError(f"x must be a vector or a table of numbers: {error}") from error
        is_single = x.ndim < 2
        rows = as_matrix(x.reshape(1, -1) if is_single else x, "x")
    if width is not None and rows.shape[1] != width:
        hint = " A 1-D input is one sample; use reshape(-1, 1) for many." * (
            is_single and width == 1
        )
        raise InputError(f"x has {rows.shape[1]} columns, but the centroid has {width}.{hint}")
    return rows, is_single


def _check_sparse(rows: Rows) -> Rows:
    if rows.dtype.kind not in "biuf" or not rows.shape[1]:
        raise InputError(f"x must have columns of real numbers; got {rows!r}.")
    if rows.nnz and not np.isfinite([rows.data.min(), rows.data.max()]).all():
        first = np.argmin(np.isfinite(rows.data))
        raise InputError(
            f"x contains {rows.data[first]} at row {rows.indptr.searchsorted(first, 'right') - 1}, "
            f"column {rows.indices[first]} (counted from 0). Fill or remove such rows."
        )
    return rows


def raise_not_finite(rows: Rows) -> NoReturn:
    """Raise an error that gives the cause of a non-finite result for `rows`."""
    if isinstance(rows, np.ndarray):
        require_finite(rows, "x")
    raise InputError(f"the result overflows, or the kernel is undefined here. {OVERFLOW_ADVICE}")


class Scales:
    """The `cscale` and `xscale` of each row, generated per row range."""

    def __init__(self, cscale: Scale, xscale: Scale, n_rows: int, n_trained: int = 0) -> None:
        if (cscale is None) != (xscale is None):
            raise InputError(
                "give both cscale and xscale, or neither; to forget at the rate r, "
                "pass cscale=1 - r and xscale=r."
            )
        self._n_trained = n_trained
        self._scales = None
        if cscale is not None:
            self._scales = (
                _check_scale(cscale, "cscale", n_rows),
                _check_scale(xscale, "xscale", n_rows),
            )

    def get_pairs(self, start: int, stop: int) -> np.ndarray:
        """Return a (cscale, xscale) pair for each row from `start` to `stop`."""
        pairs = np.empty((stop - start, 2))
        if self._scales is None:
            first = self._n_trained + start + 1
            row_weights = 1 / (first if len(pairs) == 1 else np.arange(first, first + len(pairs)))
            pairs[:, 0], pairs[:, 1] = 1 - row_weights, row_weights
        else:
            for column, scale in enumerate(self._scales):
                pairs[:, column] = scale if isinstance(scale, float) else scale[start:stop]
        return pairs


def _check_scale(value: Scale, name: str, n_rows: int) -> float | np.ndarray:
    if isinstance(value, float) or np.isscalar(value):
        return check_number(value, name)
    values = np.asarray(value)
    if values.dtype.kind not in "biuf" or values.shape not in ((), (n_rows,)):
        raise InputError(
            f"{name} must be a number, or one for each of the {n_rows:,} rows; "
            f"got {values.dtype} of shape {values.shape}."
        )
    require_finite(values.reshape(-1, 1), name)
    return np.broadcast_to(values, n_rows)


def compute_final_weights(pairs: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the total decay of the prior centroid, and the final weight of each row."""
    with np.errstate(over="ignore", invalid="ignore"):
        decay = np.cumprod(pairs[::-1, 0])[::-1]
        return decay[0], pairs[:, 1] * np.append(decay[1:], 1)
