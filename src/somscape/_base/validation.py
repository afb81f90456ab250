"""Checks of the arrays and settings that users pass, and the limits on their size."""

import math
import sys
from numbers import Integral, Real
from typing import Any

import numpy as np

from somscape._base.errors import InputError, InputTypeError

MAX_LANDMARKS = 8192
MAX_COLUMNS = 65536

Seed = int | np.random.Generator | np.random.RandomState | None
#: A 2-D NumPy array of any real type and order, or a SciPy matrix in CSR form.
Matrix = Any


def is_sparse(X: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(X)


def as_matrix(X: Any, name: str = "X") -> Matrix:
    """Return `X` as a `Matrix`. An array of real numbers is neither copied nor scanned."""
    if not is_sparse(X):
        try:
            if isinstance(X, np.ma.MaskedArray):
                X = np.ma.filled(X.astype(np.float64), np.nan)
            X = np.asarray(X)
            if X.dtype.kind in "OUS":
                X = X.astype(np.float64)
        except (TypeError, ValueError) as error:
            error_class = InputTypeError if isinstance(error, TypeError) else InputError
            raise error_class(f"{name} must be a table of numbers: {error}.") from error
    # Some wordings below are the ones that scikit-learn's checks look for.
    if X.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {name} must hold real numbers.")
    if X.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers; got {X.dtype}.")
    if X.ndim != 2:
        raise InputError(
            f"{name} must have two dimensions, rows and columns; got shape {X.shape}. "
            "Reshape your data with reshape(1, -1) for one row, or reshape(-1, 1) for one column."
        )
    if not X.shape[1]:
        raise InputError(
            f"{name} has 0 feature(s) (shape={X.shape}) while a minimum of 1 is required."
        )
    if X.shape[1] > MAX_COLUMNS:
        raise InputError(f"{name} may have at most {MAX_COLUMNS:,} columns; got shape {X.shape}.")
    return X if isinstance(X, np.ndarray) else X.tocsr()


def get_dense_rows(X: Matrix, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
    """Return rows in C order, as float32 where that loses nothing, else as float64."""
    if not isinstance(X, np.ndarray):
        block = X[rows].toarray()
    elif isinstance(rows, np.ndarray) and X.flags.c_contiguous and X.flags.aligned:
        block = X.take(rows, axis=0)  # Several times faster, but it would copy any other `X`.
    else:
        block = X[rows]
    is_narrow = block.dtype.itemsize <= (4 if block.dtype.kind == "f" else 2)
    return np.ascontiguousarray(block, np.float32 if is_narrow else np.float64)


def require_finite(X: Matrix, name: str = "X", rows: np.ndarray | None = None) -> None:
    """Raise an error that gives the first NaN or infinity, among `rows` if those are given."""
    n_rows, step = X.shape[0] if rows is None else len(rows), max(2**18 // X.shape[1], 1)
    for start in range(0, n_rows, step):
        block = get_dense_rows(
            X, slice(start, start + step) if rows is None else rows[start:][:step]
        )
        finite = np.isfinite(block)
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            value = "NaN" if np.isnan(block[row, column]) else "an infinity (inf)"
            number = start + row if rows is None else rows[start + row]
            raise InputError(
                f"{name} contains {value} at row {number}, column {column} (counted from 0). "
                "Fill or remove such rows."
            )


def check_count(value: Any, name: str, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` if it is an integer within the bounds, both included."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < minimum or (maximum is not None and value > maximum):
        rule = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
        raise InputError(f"{name} must be an integer {rule}; got {value!r}.")
    return int(value)


def check_number(
    value: Any,
    name: str,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    *,
    above: bool = False,
) -> float:
    """Return `value` if it is a finite number within the bounds; `above` excludes the lower."""
    if (
        not isinstance(value, Real)
        or not (math.isfinite(value) and minimum <= float(value) <= maximum)
        or (above and value == minimum)
    ):
        rules = [f" {'above' if above else 'of at least'} {minimum:g}"] * (minimum > -math.inf)
        rules += [f" no more than {maximum:g}"] * (maximum < math.inf)
        raise InputError(f"{name} must be a finite number{' and'.join(rules)}; got {value!r}.")
    return float(value)


def check_choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def as_generator(random_state: Seed) -> np.random.Generator:
    """Return a generator for a seed, the one passed, or fresh randomness for None."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"random_state must be an integer of at least 0, a Generator or None; "
            f"got {random_state!r}."
        ) from error
