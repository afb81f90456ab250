import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from somscape import InputError, nearest
from somscape.landmarks.index import LandmarkIndex
from tests import reference


def assert_matches(X, landmarks, k):
    indices, distances = nearest(X, landmarks, k)
    expected = reference.find_nearest(X, landmarks, k)
    assert_array_equal(indices, expected[0])
    assert_allclose(distances, expected[1], rtol=1e-13)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_match_numpy(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_columns, n_landmarks = (int(np.exp(rng.uniform(0, top))) for top in (6.5, 5.5, 6))
    X, landmarks = reference.make_edge_case("float32", n_rows, n_landmarks, n_columns, seed)
    assert_matches(X, landmarks, int(n_landmarks ** rng.random()))


@pytest.mark.parametrize("case_name", reference.EDGE_CASES)
@pytest.mark.parametrize("k", [1, 11])
@pytest.mark.parametrize("n_rows", [3, 100, 700])  # By a full scan, in float32 and in int16.
def test_edge_cases_match_numpy(case_name, k, n_rows):
    assert_matches(*reference.make_edge_case(case_name, n_rows, 203), k)


@pytest.mark.parametrize("case_name", reference.EDGE_CASES)
def test_group_pruning_matches_numpy(case_name):
    X, landmarks = reference.make_edge_case(
        case_name, 66_001, 203
    )  # Enough rows to be worth grouping.
    for k in (1, 11):
        indices, distances = nearest(X, landmarks, k)
        expected = reference.find_nearest(X[::100], landmarks, k)
        assert_array_equal(indices[::100], expected[0])
        assert_allclose(distances[::100], expected[1], rtol=1e-13)


@pytest.mark.parametrize("tail", [1, 2, 5])
def test_int16_overflow_matches_numpy(tail):
    points = np.random.default_rng(tail).standard_t(tail, (3000, 7)).astype(np.float32)
    assert_matches(points[100:], points[:100], 3)


def test_near_ties_are_decided_in_float64():
    rng = np.random.default_rng(0)
    landmarks = np.repeat(rng.normal(size=(40, 7)), 6, axis=0) + rng.normal(0, 1e-9, (240, 7))
    assert_matches(rng.normal(size=(3000, 7)), landmarks, 2)


def test_all_landmarks_can_be_ranked():
    assert_matches(*reference.make_edge_case("ordinary", 100, 37), 37)


def test_rows_beyond_float32_range_match_numpy():
    X, landmarks = reference.make_edge_case("ordinary", 100, 30)
    X[::7] *= 1e30
    assert_allclose(nearest(X, landmarks)[1], reference.find_nearest(X, landmarks, 1)[1])


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        pd.DataFrame,
        scipy.sparse.csc_array,
        np.ndarray.tolist,
        np.int16,
        lambda X: X.astype(">f4"),
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    ],
)
def test_input_types_give_equal_results(convert):
    X, landmarks = reference.make_edge_case("ties", 200, 20)
    assert_array_equal(nearest(convert(X), convert(landmarks), 3), nearest(X, landmarks, 3))


def test_results_depend_on_neither_threads_nor_batch():
    X, landmarks = reference.make_edge_case("float32", 70_000, 256, 21)
    index = LandmarkIndex(landmarks)
    expected = np.array(index.find_nearest(X, 5, n_jobs=3))
    assert_array_equal(expected, pickle.loads(pickle.dumps(index)).find_nearest(X, 5, n_jobs=1))
    for rows in (slice(17, 18), slice(100, 200)):
        assert_array_equal(expected[:, rows], index.find_nearest(X[rows], 5))
    for one, three in zip(
        index.compute_totals(X, n_jobs=1), index.compute_totals(X, n_jobs=3), strict=True
    ):
        assert_array_equal(one, three)


def test_totals_and_kernel_sums_match_numpy_and_skip_invalid_rows():
    X, landmarks = reference.make_edge_case("timestamp", 3001, 131, 19)
    weights = np.random.default_rng(0).random(len(X))
    X[5, 2], X[-1, 0] = np.nan, -np.inf
    finite, index = np.isfinite(X).all(axis=1), LandmarkIndex(landmarks)
    squared_distances = reference.compute_squared_distances(X[finite], landmarks)
    membership = np.eye(len(landmarks))[squared_distances.argmin(axis=1)].T * weights[finite]

    counts, sums, errors = index.compute_totals(X, weights)

    assert_allclose(counts, membership.sum(axis=1))
    assert_allclose(sums, membership @ X[finite])
    assert_allclose(errors, membership @ squared_distances.min(axis=1))
    assert_allclose(
        index.compute_kernel_sums(X, 0.01), np.exp(-0.01 * squared_distances).sum(axis=0), rtol=2e-6
    )
    assert_array_equal(index.find_nearest(X, 2)[0][~finite], -1)


def test_no_rows_give_empty_results():
    assert nearest(np.empty((0, 3)), np.eye(3), 2)[0].shape == (0, 2)


def test_a_float32_input_is_not_copied():
    X = np.random.default_rng(0).random((400_000, 64), np.float32)
    nearest(X[:5000], X[:64])
    tracemalloc.start()
    nearest(X, X[:64], n_jobs=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 8


@pytest.mark.parametrize(
    ("X", "landmarks", "options", "message"),
    [
        (np.ones((5, 2)), np.eye(3), {}, r"\(5, 2\).*\(3, 3\)"),
        (np.ones(3), np.eye(3), {}, "two dimensions"),
        ([[0, 0], [1, np.nan]], np.eye(2), {}, "NaN at row 1, column 1"),
        (np.eye(2), [[0, np.inf]], {}, "landmarks contains an infinity"),
        ([[1e200, 0]], np.eye(2), {}, "too large"),
        ([["a", "b"]], np.eye(2), {}, "numbers"),
        (np.eye(2), np.empty((0, 2)), {}, "1 to 8,192 landmarks"),
        (np.eye(2), np.zeros((8193, 2)), {}, "1 to 8,192 landmarks"),
        (np.eye(2), np.eye(2), {"k": 3}, "k must be an integer from 1 to 2"),
        (np.eye(2), np.eye(2), {"n_jobs": 0}, "n_jobs"),
        (np.eye(2), np.eye(2), {"device": "gpu"}, "device must be one of"),
    ],
)
def test_invalid_input_raises(X, landmarks, options, message):
    with pytest.raises(InputError, match=message):
        nearest(X, landmarks, **options)
