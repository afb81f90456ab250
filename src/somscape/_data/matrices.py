"""Putting a chunk's columns together as a matrix in C order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from somscape._base.validation import get_dense_rows, is_sparse

_MIN_ARROW_ROWS = 2048


def take_columns(matrix: np.ndarray, indices: Sequence[int]) -> np.ndarray:
    """Return those columns; the matrix itself where they are all of them, in order."""
    if list(indices) == list(range(matrix.shape[1])):
        return matrix
    return matrix.take(np.asarray(indices, np.intp), axis=1)


def read_block_matrix(block: Any, indices: Sequence[int], rows: np.ndarray | None) -> np.ndarray:
    """Return what `Chunk.read_matrix` does, from a chunk held as a dense or sparse matrix."""
    if isinstance(block, np.ma.MaskedArray):
        block = np.ma.filled(block.astype(np.float64), np.nan)
    block = block.tocsr() if is_sparse(block) else np.asarray(block)
    return take_columns(get_dense_rows(block, slice(None) if rows is None else rows), indices)


def stack_columns(
    columns: Sequence[np.ndarray], n_rows: int, rows: np.ndarray | None = None
) -> np.ndarray:
    """Return what `Chunk.read_matrix` does, from a chunk of `n_rows` held as columns."""
    dtype = np.result_type(np.float32, *{column.dtype for column in columns})
    if rows is not None:
        columns, n_rows = [column[rows] for column in columns], len(rows)
    if n_rows < _MIN_ARROW_ROWS or not columns:
        return np.array(columns, dtype).reshape(len(columns), n_rows).T.copy()

    import pyarrow as pa  # It transposes four times as fast as NumPy.

    arrays = [pa.array(column.astype(dtype, copy=False)) for column in columns]
    return pa.record_batch(arrays, [""] * len(arrays)).to_tensor().to_numpy()


def make_row_slices(n_rows: int, size: int) -> list[slice]:
    """Split rows into ranges. Offsets decide rounding, so `size` must not depend on `n_jobs`."""
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def is_finite(matrix: np.ndarray) -> bool:
    return np.count_nonzero(np.isfinite(matrix)) == matrix.size  # Faster than `all` on one row.


def select_finite_rows(matrix: np.ndarray) -> np.ndarray:
    """Return the rows without NaN or infinity; `matrix` itself if that is all of them."""
    finite = np.isfinite(matrix)
    return matrix if finite.all() else matrix[finite.all(axis=1)]
