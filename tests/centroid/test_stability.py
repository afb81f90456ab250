"""Numerical stability on long streams and degenerate rows."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from somscape import KernelCentroid
from somscape.kernels import RBF, Linear, Sigmoid
from tests.centroid.cases import (
    ALL_KERNELS,
    MODES,
    compute_gram,
    make_rows,
    train_centroid,
    train_reference,
)


@pytest.mark.parametrize(("n_columns", "ordered"), [(1, False), (1, True), (2, False)])
def test_million_rows_at_small_tolerance_stay_accurate(n_columns, ordered):
    X = np.random.default_rng(0).normal(0, 2, (1_000_000, n_columns))
    X = np.sort(X, axis=0) if ordered else X
    centroid = train_centroid(X, RBF(0.1), 1e-8)

    queries = X[::200_000]
    exact = np.exp(-0.1 * cdist(queries, X, "sqeuclidean")).mean(axis=1)
    assert_allclose(centroid.inner_product(queries), exact, atol=1e-5 if ordered else 1e-7)
    assert centroid.dictionary_size < 500


@pytest.mark.parametrize("oldest", [False, True])
def test_factor_stays_accurate_after_many_swaps(oldest):
    X = np.random.default_rng(0).normal(size=(100_000, 3)) * np.linspace(0.1, 2, 100_000)[:, None]
    centroid = train_centroid(X, RBF(0.1), 1e-8, 40, oldest)
    centroid.train(x := centroid.dictionary.mean(axis=0), 0, 1)

    vectors = centroid.dictionary
    K = np.exp(-0.1 * cdist(vectors, np.vstack([vectors, x]), "sqeuclidean"))
    assert_allclose(centroid.weights, np.linalg.solve(K[:, :-1], K[:, -1]), atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernel", ALL_KERNELS, ids=repr)
def test_duplicates_and_zero_vectors(kernel, mode):
    X = np.vstack([np.zeros((3, 5)), make_rows(30)])[
        np.random.default_rng(0).integers(33, size=5000)
    ]
    X[0] = 0
    centroid = KernelCentroid(kernel, **MODES[mode])
    assert np.isfinite(centroid.test_then_train(X)).all()
    weights, vectors = centroid.weights, centroid.dictionary
    assert len(weights) <= 31
    assert centroid.squared_norm == pytest.approx(
        weights @ compute_gram(kernel, vectors, vectors) @ weights
    )


def test_the_default_sigmoid_matches_a_direct_solve():
    X = np.random.default_rng(1).normal(size=(2000, 3))
    scales = [(1 - 1 / n, 1 / n) for n in range(1, 2001)]
    retained, weights = train_reference(np.tanh(0.1 * X @ X.T - 1), scales, 1e-3, math.inf, False)
    centroid = train_centroid(X, Sigmoid())
    assert_array_equal(centroid.dictionary, X[retained])
    assert_allclose(centroid.weights, weights, atol=1e-6)


@pytest.mark.parametrize("kernel", [RBF(), Linear()], ids=repr)
def test_large_offset_causes_no_cancellation(kernel):
    X = make_rows(100)
    assert_allclose(
        train_centroid(X + 1e8, kernel).distance(X + 1e8),
        train_centroid(X, kernel).distance(X),
        1e-5,
    )


def test_large_sparse_offset_causes_no_cancellation():
    X = make_rows(100)
    far = sparse.csr_array(X + np.eye(5)[0] * 1e8)
    assert_allclose(train_centroid(far).distance(far), train_centroid(X).distance(X), 1e-5)


def test_memory_does_not_grow_with_the_rows():
    X, centroid = (
        np.tile(make_rows(100).astype(np.float32), (10_000, 1)),
        train_centroid(make_rows(100)),
    )
    tracemalloc.start()
    centroid.train(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 5
