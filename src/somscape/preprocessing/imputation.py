"""Filling missing values from the nearest of some complete rows."""

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu import features
from somscape._data.matrices import is_finite


def impute_rows(matrix: np.ndarray, donors: np.ndarray) -> np.ndarray:
    """Fill each row's non-finite values from the nearest of `donors`, by its finite values.

    Unlike a mean, this preserves the column's variance and its correlations. A row without any
    finite value is unchanged.
    """
    if is_finite(matrix):
        return matrix
    n_columns = matrix.shape[1]
    if len(donors) == 1:
        finite = np.isfinite(matrix)
        return np.where(finite | ~finite.any(1, keepdims=True), matrix, donors[:, :n_columns])
    indices = np.arange(round_up(len(donors), features.BLOCK)) % len(donors)
    transposed = allocate_aligned((n_columns, len(indices)), np.float32, None)
    transposed[:] = donors[indices, :n_columns].T
    buffers = np.empty(len(indices), np.float32), np.empty(n_columns, np.int32)
    features.impute_rows(matrix := matrix.copy(), transposed, *buffers)
    return matrix


def impute_scattered(matrix: np.ndarray, donors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `matrix` with its NaNs imputed, and their int32 count in each row.

    A row with an infinite value, or in which half of the values are missing, is unchanged.
    """
    if is_finite(matrix):
        return matrix, np.zeros(len(matrix), np.int32)
    missing_counts = np.einsum("ij->i", np.isnan(matrix), dtype=np.int32)
    is_excluded = 2 * missing_counts >= matrix.shape[1]
    if (is_infinite := np.isinf(matrix)).any():
        is_excluded |= is_infinite.any(axis=1)
    imputed = impute_rows(matrix, donors)
    imputed[is_excluded] = matrix[is_excluded]
    return imputed, missing_counts
