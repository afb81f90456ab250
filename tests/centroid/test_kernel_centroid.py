"""Training, queries and arithmetic, against plain NumPy."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from somscape import KernelCentroid
from somscape.kernels import RBF, HistogramIntersection, Linear, Offset, Polynomial, Sigmoid
from tests.centroid.cases import (
    ALL_KERNELS,
    DEFINITE_KERNELS,
    MODES,
    compute_gram,
    make_rows,
    serialize_model,
    train_centroid,
    train_reference,
)


def count_shared_bigrams(a, b):
    return len(
        {a[i : i + 2] for i in range(len(a) - 1)} & {b[i : i + 2] for i in range(len(b) - 1)}
    )


@pytest.mark.parametrize("oldest", [False, True])
@pytest.mark.parametrize(("n_columns", "limit"), [(2, 2), (3, 8), (4, 17), (9, 41), (19, 70)])
def test_training_matches_reference(n_columns, limit, oldest):
    rng = np.random.default_rng(limit)
    X, scales = rng.normal(size=(700, n_columns)), rng.uniform([0.9, -1], [1.05, 1], (700, 2))
    K = np.exp(-cdist(X, X, "sqeuclidean") / (4 * n_columns))
    centroid = KernelCentroid(RBF(1 / (4 * n_columns)), 0.01, limit, oldest)

    centroid.train(X, *scales.T)

    retained, weights = train_reference(K, scales, 0.01, limit, oldest)
    if limit > 2 or oldest:  # Two vectors are equally dependent, so rounding picks one.
        assert_array_equal(centroid.dictionary, X[retained])
        assert_allclose(centroid.weights, weights, atol=1e-7)
    assert centroid.dictionary_size == limit


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n_columns", [1, 8, 19])
@pytest.mark.parametrize(
    "kernel", [*ALL_KERNELS, Polynomial(1, 1, 2.5), Sigmoid(1e-6, 0)], ids=repr
)
def test_queries_match_the_kernel_called_in_python(kernel, n_columns, convert):
    centroid = train_centroid(convert(make_rows(70, n_columns)), kernel, 1e-2)
    queries, vectors, weights = make_rows(37, n_columns, 1), centroid.dictionary, centroid.weights
    vectors = vectors.toarray() if sparse.issparse(vectors) else vectors

    products = weights @ compute_gram(kernel, vectors, queries)
    norm = weights @ compute_gram(kernel, vectors, vectors) @ weights
    squared = np.maximum([kernel(x, x) for x in queries] + norm - 2 * products, 0)

    assert centroid.squared_norm == pytest.approx(norm, rel=1e-8)
    for argument in (queries, sparse.coo_matrix(queries)):
        assert_allclose(centroid.inner_product(argument), products, rtol=1e-9, atol=1e-14)
        assert_allclose(centroid.distance(argument) ** 2, squared, rtol=1e-7, atol=1e-8)
    assert centroid.distance(queries[3]) == pytest.approx(centroid.distance(queries)[3])


@pytest.mark.parametrize("kernel", DEFINITE_KERNELS, ids=repr)
@pytest.mark.parametrize("seed", range(3))
def test_centroid_is_exact_mean_without_eviction(kernel, seed):
    X, queries = make_rows(60, seed=seed), make_rows(9, seed=99)
    centroid = train_centroid(X, kernel, 1e-9)
    assert_allclose(
        centroid.inner_product(queries), compute_gram(kernel, X, queries).mean(0), rtol=1e-7
    )
    assert centroid.squared_norm == pytest.approx(compute_gram(kernel, X, X).mean(), rel=1e-7)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernel", [RBF(0.4), Offset(Linear(), 2)], ids=repr)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_distances_are_taken_before_or_after_each_row(convert, kernel, mode):
    X, sequential = make_rows(150), KernelCentroid(kernel, **MODES[mode])
    before, after = [], []
    for x in X:
        before.append(sequential.distance(x))
        sequential.train(x, 0.9, 0.1)
        after.append(sequential.distance(x))

    for method, expected in [("test_then_train", before), ("test_and_train", after)]:
        centroid = KernelCentroid(kernel, **MODES[mode])
        actual = getattr(centroid, method)(convert(X[:-1]), 0.9, 0.1)
        last = getattr(centroid, method)(X[-1], 0.9, 0.1)
        assert type(last) is float
        assert_allclose([*actual, last], expected, atol=1e-7)
        assert centroid.distance(sequential) < 1e-6


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernel", [RBF(0.2), Sigmoid(), Linear()], ids=repr)
def test_result_is_independent_of_batch_boundaries(kernel, mode):
    X = make_rows(3000)
    whole, batched = train_centroid(X, kernel, **MODES[mode]), KernelCentroid(kernel, **MODES[mode])
    for batch in np.split(X, [1, 1, 3, 10, 43, 44, 1000, 1033]):
        batched.train(batch)
    assert_allclose(batched.dictionary, whole.dictionary)
    assert_allclose(batched.inner_product(X[:20]), whole.inner_product(X[:20]), atol=1e-8)
    assert batched.samples_trained == 3000


def test_any_array_layout_and_dtype_is_accepted():
    X = np.round(make_rows(80) * 3)
    X.flags.writeable = False
    expected = train_centroid(X).weights
    for argument in (X.astype(np.float32), np.asfortranarray(X), X.astype(int), X.tolist()):
        assert_array_equal(train_centroid(argument).weights, expected)


def test_wide_sparse_rows_are_not_densified():
    X = make_rows(90)
    narrow = sparse.csr_array(X)
    wide = sparse.csr_array((narrow.data, narrow.indices * 10**8, narrow.indptr), (90, 10**9))
    centroid = train_centroid(wide, max_dictionary_size=20)
    assert_allclose(centroid.distance(wide), train_centroid(X, max_dictionary_size=20).distance(X))


def test_duplicate_sparse_entries_are_summed():
    repeated = sparse.csr_matrix(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3]), (1, 3))
    assert train_centroid(repeated).distance([2, 0, 5]) == 0
    assert repeated.nnz == 3


def test_a_callable_works_on_strings():
    words = ["banana", "bandana", "cabana", "", "banana", "canal"]
    centroid = KernelCentroid(count_shared_bigrams)
    for word in words:
        centroid.train(word)

    assert centroid.dictionary == ["banana", "bandana", "cabana", "canal"]
    mean = np.mean([count_shared_bigrams(word, "panama") for word in words])
    assert centroid.inner_product("panama") == pytest.approx(mean)
    assert centroid.distance("bananas") < centroid.distance("xylophone")
    assert (centroid + centroid).inner_product("panama") == pytest.approx(2 * mean)


def test_reused_buffer_does_not_modify_dictionary():
    buffer, centroid = np.array([1.0, 0.0]), KernelCentroid(np.dot)
    centroid.train(buffer)
    buffer[:] = 7
    assert_array_equal(centroid.dictionary, [[1, 0]])


def test_an_empty_centroid_is_the_origin():
    empty = KernelCentroid(Polynomial(1, 0, 2))
    assert (empty.dictionary_size, empty.squared_norm, empty.samples_trained) == (0, 0, 0)
    assert (empty.distance([3, 4]), empty.inner_product([3, 4]), empty.distance(empty)) == (
        25,
        0,
        0,
    )
    assert_allclose(empty.distance(sparse.eye_array(3)), 1)
    empty.train(np.zeros(2))
    assert (empty.dictionary_size, empty.samples_trained) == (0, 1)


def test_scale_by_clear_and_swap():
    a, b = train_centroid(make_rows(50)), train_centroid(make_rows(9, 2), Linear(), 0.5)
    frozen, norm = a.distance_function(), a.squared_norm

    a.scale_by(-3)
    assert (a.squared_norm, a.samples_trained) == (pytest.approx(9 * norm), 50)
    a.swap(b)
    assert (a.kernel, a.tolerance, a.samples_trained, b.kernel) == (Linear(), 0.5, 9, RBF())
    b.clear_dictionary()
    b.train(make_rows(30, 3))

    assert serialize_model(b) == serialize_model(train_centroid(make_rows(30, 3)))
    assert_array_equal(frozen(make_rows(5)), train_centroid(make_rows(50)).distance(make_rows(5)))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernel", ALL_KERNELS, ids=repr)
def test_vector_space_laws(kernel, mode, frozen):
    centroids = [
        train_centroid(make_rows(80, seed=seed), kernel, **MODES[mode]) for seed in range(3)
    ]
    original_bytes = list(map(serialize_model, centroids))
    a, b, c = (x.distance_function() if frozen else x for x in centroids)
    s, t = np.random.default_rng(4).normal(size=2)

    def evaluate(point):
        return point.inner_product(make_rows(12, seed=5))

    for left, right in [
        (a + b, evaluate(a) + evaluate(b)),
        (b + a, evaluate(a) + evaluate(b)),
        (sum([a, b, c]), evaluate(a + (b + c))),
        (s * (a - b), s * evaluate(a) - s * evaluate(b)),
        (a * s + t * a, (s + t) * evaluate(a)),
        (-a / 4, evaluate(a) / -4),
    ]:
        assert type(left).__name__ != "KernelCentroid" or not frozen
        assert_allclose(evaluate(left), right, rtol=1e-6, atol=1e-7)
    assert (a + b).inner_product(c) == pytest.approx(a.inner_product(c) + c.inner_product(b))
    assert a.distance(b) ** 2 == pytest.approx(max((a - b).squared_norm, 0), abs=1e-7)
    assert a.distance(a) == (a - a).squared_norm == 0
    assert list(map(serialize_model, centroids)) == original_bytes


def test_sum_of_dense_and_sparse_continues_training():
    X = make_rows(200)
    a, b = (
        train_centroid(X[:50], max_dictionary_size=9),
        train_centroid(sparse.csr_array(X[50:]), RBF(), 1e-6),
    )
    total = a + b.distance_function()
    assert_allclose(total.inner_product(X), a.inner_product(X) + b.inner_product(X), atol=1e-7)
    assert b.distance(a) == pytest.approx(a.distance(b))
    total.train(X + 1)
    assert total.dictionary_size == total.max_dictionary_size > 9


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_fixed_dictionary_projects_mean_and_is_additive(convert):
    X, vectors = make_rows(60_000), make_rows(40, seed=1)
    empty = KernelCentroid(RBF(0.5), fixed_dictionary=convert(vectors))
    whole, parts = copy.copy(empty), [copy.copy(empty) for _ in range(3)]

    whole.train(X)
    for part, chunk in zip(parts, np.split(X, [100, 25_000]), strict=True):
        part.train(chunk, 1, 1)

    K, means = (np.exp(-0.5 * cdist(vectors, B, "sqeuclidean")) for B in (vectors, X))
    assert_allclose(whole.weights, np.linalg.solve(K, means.mean(axis=1)), atol=1e-7)
    merged = sum(parts, KernelCentroid(RBF(0.5))) / len(X)
    assert_allclose(merged.weights, whole.weights, atol=1e-9)
    assert (merged.samples_trained, merged.fixed_dictionary.shape) == (len(X), vectors.shape)
    assert empty.squared_norm == 0
    assert serialize_model(
        train_centroid(X, RBF(0.5), fixed_dictionary=convert(vectors), n_jobs=1)
    ) == serialize_model(whole)
    whole.clear_dictionary()
    assert (whole.squared_norm, whole.samples_trained, whole.dictionary_size) == (0, 0, 40)


def test_singular_fixed_dictionary_is_accurate():
    rng = np.random.default_rng(0)
    X, vectors = rng.normal(size=(2000, 1)), np.sort(rng.normal(size=(300, 1)) * 2, axis=0)
    centroid = train_centroid(X, RBF(0.5), fixed_dictionary=np.repeat(vectors, 2, axis=0))
    exact = np.exp(-0.5 * (X - X[:50].T) ** 2).mean(axis=0)
    assert centroid.dictionary_size == 600
    assert_allclose(centroid.inner_product(X[:50]), exact, atol=1e-8)


def test_a_fixed_dictionary_of_objects():
    centroid = KernelCentroid(count_shared_bigrams, fixed_dictionary=["ab", "cd", ""])
    centroid.train("abxy")
    assert_allclose(centroid.weights, [1, 0, 0])


def test_kernels_compare_by_their_parameters():
    assert {RBF(1), RBF(1.0), RBF(2), Offset(RBF(1), 1), Offset(RBF(1), 1)} == {
        RBF(1),
        RBF(2),
        Offset(RBF(1), 1),
    }
    assert Linear() != HistogramIntersection()


@pytest.mark.parametrize("gamma", [0.05, 30])  # With and without expansion into dot products.
@pytest.mark.parametrize(("n_columns", "n_vectors"), [(1, 3), (8, 64), (19, 133)])
def test_rbf_products_of_many_rows_match_numpy(gamma, n_columns, n_vectors):
    X = make_rows(301, n_columns) + 1e6
    X[-1] += 1e4
    centroid = train_centroid(X[:n_vectors], Offset(RBF(gamma), 0.5))
    values = np.exp(-gamma * cdist(X, centroid.dictionary, "sqeuclidean")) + 0.5
    assert_allclose(centroid.inner_product(X), values @ centroid.weights, rtol=1e-13)
