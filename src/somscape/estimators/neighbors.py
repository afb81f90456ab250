"""Each row's nearest neighbors, as arrays or as a sparse graph."""

import math
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from somscape._base.errors import InputError
from somscape._base.validation import (
    Seed,
    as_generator,
    as_matrix,
    check_choice,
    check_count,
    check_number,
    get_dense_rows,
)
from somscape._data.matrices import make_row_slices
from somscape.landmarks.index import require_measurable
from somscape.landmarks.neighbors import fit_inverted_lists

_MAX_NEIGHBORS = 1024
_MAX_SCALED_VALUE = 1e16  # Squared distances must fit in float32.


class _NeighborSearch:
    """An index of the rows of `X`, which takes and returns values in the caller's units."""

    def __init__(
        self, X: ArrayLike, k: int, metric: str, recall: float, seed: Seed, n_jobs: int | None
    ) -> None:
        matrix, rng = as_matrix(X), as_generator(seed)
        self.k = check_count(k, "n_neighbors", 1, _MAX_NEIGHBORS)
        self._is_cosine = check_choice(metric, "metric", ("euclidean", "cosine")) == "cosine"
        recall = check_number(recall, "recall", 0, 1, above=True)
        if matrix.shape[0] <= k:
            raise InputError(
                f"n_neighbors={k} needs at least {k + 1} rows; got n_samples={matrix.shape[0]}."
            )
        require_measurable(matrix)
        # Centering and scaling keep float64 rows apart in float32.
        sample = get_dense_rows(matrix, slice(None, None, matrix.shape[0] // 256 + 1))
        self._center = np.sort(sample, axis=0)[len(sample) // 2]
        extents = np.abs(sample.astype(np.float64) - self._center).max(axis=1)
        self._exponent = math.frexp(np.median(extents) or extents.max())[1]
        self.lists, self.order = fit_inverted_lists(self._convert(matrix), rng, n_jobs)
        self._rule = self.lists.calibrate(self.k, recall, rng, n_jobs)

    def _convert(self, matrix: np.ndarray) -> np.ndarray:
        rows = np.empty((matrix.shape[0], matrix.shape[1] + self._is_cosine), np.float32)
        for block in make_row_slices(len(rows), 2**16 // rows.shape[1] + 1):
            values = get_dense_rows(matrix, block).astype(np.float64)
            if self._is_cosine:  # An extra axis puts rows of zeros at a right angle to all others.
                peaks = np.abs(values).max(axis=1, keepdims=True)
                values = np.hstack([values / np.where(peaks, peaks, 1), peaks == 0])
                rows[block] = values / np.linalg.norm(values, axis=1, keepdims=True)
                continue
            rows[block] = values = np.ldexp(values - self._center, -self._exponent).clip(
                -2 * _MAX_SCALED_VALUE, 2 * _MAX_SCALED_VALUE
            )
            if np.abs(values).max() > _MAX_SCALED_VALUE:
                row = block.start + np.abs(values).max(axis=1).argmax()
                raise InputError(
                    f"Row {row} of X lies over {_MAX_SCALED_VALUE:g} times as far from the median "
                    "as a typical row. Remove it, or transform the data."
                )
        return rows

    def _convert_distances(self, distances: np.ndarray) -> np.ndarray:
        distances = distances.astype(np.float64)
        return distances**2 / 2 if self._is_cosine else np.ldexp(distances, self._exponent)

    def search_self(self, n_jobs: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the `k` nearest other rows of each indexed row."""
        indices, distances = self.lists.search_self(self.k, self._rule, n_jobs)
        inverse = np.empty_like(self.order)
        inverse[self.order] = np.arange(len(inverse))
        indices = self.order.astype(np.int32)[indices].take(inverse, axis=0)
        return indices, self._convert_distances(distances[inverse])

    def search(self, X: ArrayLike, n_jobs: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the `k + 1` nearest indexed rows of each row of `X`."""
        require_measurable(matrix := as_matrix(X))
        indices, distances = self.lists.search(
            self._convert(matrix), self.k + 1, self._rule, n_jobs
        )
        return self.order[indices], self._convert_distances(distances)


def find_neighbors(
    X: ArrayLike,
    n_neighbors: int = 15,
    *,
    metric: str = "euclidean",
    recall: float = 0.95,
    random_state: Seed = 0,
    n_jobs: int | None = -1,
) -> tuple[np.ndarray, np.ndarray]:
    """Find each row's nearest other rows, by a search through landmarks.

    Requires: finite values; more rows than `n_neighbors`.
    Ensures: a row is never its own neighbor, and the result does not depend on `n_jobs`. Up to
    4,096 rows, or with `recall=1`, every pair is compared.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_rows, n_columns), used without preprocessing
    n_neighbors : at most 1,024.
    metric : "euclidean", or "cosine" for 1 minus the cosine similarity.
    recall : the fraction of the true neighbors to find, as estimated from a sample of rows.

    Returns
    -------
    indices : int32 ndarray of shape (n_rows, n_neighbors), nearest first
    distances : float64 ndarray of the same shape, with the precision of float32
    """
    return _NeighborSearch(X, n_neighbors, metric, recall, random_state, n_jobs).search_self(n_jobs)


class NeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turns rows into a sparse matrix of distances to their nearest fitted rows.

    Like scikit-learn's `KNeighborsTransformer`, it stores `n_neighbors + 1` entries a row, since a
    fitted row is its own nearest. `scanpy.pp.neighbors(transformer=...)` accepts it. The parameters
    are those of `find_neighbors`.
    """

    def __init__(
        self,
        n_neighbors: int = 15,
        *,
        metric: str = "euclidean",
        recall: float = 0.95,
        random_state: Seed = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.recall = recall
        self.random_state = random_state
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Index the rows of `X`."""
        params = self.n_neighbors, self.metric, self.recall, self.random_state, self.n_jobs
        self._search = _NeighborSearch(X, *params)
        validate_data(self, X, skip_check_array=True)
        self.n_samples_fit_ = self._n_features_out = len(self._search.order)
        return self

    def transform(self, X: ArrayLike) -> csr_matrix:
        """Return a CSR matrix of shape (n_rows, n_samples_fit_), each row sorted by distance."""
        check_is_fitted(self)
        matrix = as_matrix(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        return self._make_graph(*self._search.search(matrix, self.n_jobs))

    def fit_transform(self, X: ArrayLike, y: object = None) -> csr_matrix:
        """Return the graph of `X` itself, in which each row comes first even among duplicates."""
        indices, distances = self.fit(X)._search.search_self(self.n_jobs)
        own = np.arange(len(indices), dtype=np.int32)[:, None]
        return self._make_graph(np.hstack([own, indices]), np.pad(distances, [(0, 0), (1, 0)]))

    def _make_graph(self, indices: np.ndarray, distances: np.ndarray) -> csr_matrix:
        offsets = np.arange(len(indices) + 1) * indices.shape[1]
        shape = len(indices), self.n_samples_fit_
        return csr_matrix((distances.ravel(), indices.ravel(), offsets), shape)
