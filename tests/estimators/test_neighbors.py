"""`find_neighbors` and `NeighborsTransformer`, against an exhaustive search."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import cosine_distances
from sklearn.neighbors import KNeighborsTransformer
from sklearn.utils.estimator_checks import check_estimator

from somscape import InputError, NeighborsTransformer, find_neighbors


def make_mixture(row_count, column_count, seed=0):
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, 3, (6, column_count))
    return centers[rng.integers(6, size=row_count)] + rng.normal(size=(row_count, column_count))


def assert_exact(found, expected_distances):
    indices, distances = found
    np.fill_diagonal(expected_distances, np.inf)
    tolerance = {"rtol": 2e-4, "atol": 1e-6 * np.median(distances)}
    assert_allclose(distances, np.take_along_axis(expected_distances, indices, 1), **tolerance)
    assert_allclose(distances, np.sort(expected_distances)[:, : indices.shape[1]], **tolerance)
    assert (np.diff(np.sort(indices)) > 0).all()


@pytest.mark.parametrize(
    ("row_count", "column_count", "k"),
    [(2, 1, 1), (9, 3, 8), (100, 8, 7), (1100, 19, 15), (400, 40, 300)],
)
def test_small_inputs_are_searched_exactly(row_count, column_count, k):
    X = make_mixture(row_count, column_count)
    assert_exact(find_neighbors(X, k), cdist(X, X))


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e-60), (0, 1e60)])
def test_offset_and_scale_do_not_matter(offset, scale):
    X = make_mixture(200, 5) * scale + offset
    assert_exact(find_neighbors(X, 5), cdist(X, X))


def test_cosine_distances_of_sparse_rows_with_a_row_of_zeros():
    X = make_mixture(200, 12)
    X[7] = 0
    assert_exact(find_neighbors(sparse.csr_array(X), 5, metric="cosine"), cosine_distances(X))


@pytest.mark.parametrize("recall", [0.8, 0.95, 1])
def test_requested_recall_is_reached_on_any_thread_count(recall):
    X = make_mixture(6000, 16)
    indices, distances = find_neighbors(X, recall=recall, n_jobs=1)
    expected = np.argsort(cdist(X[:1000], X))[:, 1:16]
    assert (indices[:1000, :, None] == expected[:, None]).any(axis=2).mean() >= recall - 0.005
    threaded = find_neighbors(X, recall=recall, n_jobs=3)
    assert_array_equal(threaded[0], indices)
    assert_array_equal(threaded[1], distances)


def test_duplicates_are_neighbors_of_each_other_and_outliers_get_all_neighbors():
    X = np.repeat(make_mixture(150, 4), 40, axis=0)
    X[0] = 1e6
    indices, distances = find_neighbors(X, 10)
    assert (indices != np.arange(len(X))[:, None]).all()
    assert (np.diff(np.sort(indices)) > 0).all()
    assert indices.min() >= 0
    assert not distances[1:].any()


@pytest.mark.parametrize(
    ("value", "params", "message"),
    [
        (np.nan, {}, "NaN at row 3"),
        (1e30, {}, "Row 3 of X lies over"),
        (0, {"n_neighbors": 20}, "at least 21 rows"),
        (0, {"metric": "manhattan"}, "metric must be"),
        (0, {"recall": 0}, "recall must be"),
    ],
)
def test_invalid_input_is_refused(value, params, message):
    X = make_mixture(20, 3)
    X[3, 1] = value
    with pytest.raises(InputError, match=message):
        find_neighbors(X, **params)


def test_transformer_matches_scikit_learn():
    X, queries = np.split(make_mixture(300, 6), [250])
    actual, expected = NeighborsTransformer(5), KNeighborsTransformer(n_neighbors=5)
    assert_allclose(
        actual.fit_transform(X).toarray(), expected.fit_transform(X).toarray(), rtol=1e-5
    )
    assert_allclose(
        actual.transform(queries).toarray(), expected.transform(queries).toarray(), rtol=1e-5
    )


def test_transformer_passes_scikit_learn_checks():
    check_estimator(NeighborsTransformer(3), on_skip=None)


def test_scanpy_builds_the_same_graph_with_the_transformer():
    scanpy = pytest.importorskip("scanpy")
    actual, expected = (scanpy.AnnData(make_mixture(300, 6).astype("f4")) for _ in range(2))
    scanpy.pp.neighbors(actual, transformer=NeighborsTransformer(10), method="gauss")
    scanpy.pp.neighbors(expected, transformer=KNeighborsTransformer(n_neighbors=10), method="gauss")
    for key in ("distances", "connectivities"):
        assert_allclose(actual.obsp[key].toarray(), expected.obsp[key].toarray(), atol=1e-4)
