import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somscape import InputError, kmeans_step, som_step
from tests import reference


@pytest.mark.parametrize("name", ["defaults", "strong", "free_layout", "all_tied"])
def test_match_blossom(golden_dir, name):
    case = reference.load_golden_case(golden_dir, "landmark_steps.npz", name)
    X, landmarks, common = (
        case["X"],
        case["landmarks"],
        {"alpha": case["alpha"], "row_indices": case["rows"]},
    )
    moved = kmeans_step(X, landmarks, gravity=case["gravity"], **common)
    assert_allclose(moved, case["after_kmeans"], atol=2e-4)
    moved = som_step(X, landmarks, case["positions"], sigma=case["sigma"], **common)
    assert_allclose(moved, case["after_som"], atol=2e-4)


def assert_both_match(X, landmarks, rng, n_steps, alpha, gravity, sigma):
    rows = rng.integers(len(X), size=n_steps)
    positions = rng.uniform(0, 6, (len(landmarks), rng.integers(1, 4)))
    for moved, expected in [
        (
            kmeans_step(X, landmarks, alpha=alpha, gravity=gravity, row_indices=rows),
            reference.run_kmeans_steps(X, landmarks, rows, alpha, gravity),
        ),
        (
            som_step(X, landmarks, positions, alpha=alpha, sigma=sigma, row_indices=rows),
            reference.run_som_steps(X, landmarks, positions, rows, alpha, sigma),
        ),
    ]:
        largest_move = np.abs(expected - landmarks).max()
        assert_allclose(moved, expected, rtol=1e-14, atol=1e-5 * largest_move)


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_and_rates_match_numpy(seed):
    rng = np.random.default_rng(seed)
    n_steps, n_columns, n_landmarks = (int(np.exp(rng.uniform(0, top))) for top in (6, 4, 5))
    X, landmarks = reference.make_edge_case("float32", 100, n_landmarks, n_columns, seed)
    assert_both_match(X, landmarks, rng, n_steps, *rng.uniform(0.05, 1, 3))


@pytest.mark.parametrize("case_name", ["timestamp", "tiny", "minute", "far point", "far groups"])
def test_edge_cases_match_numpy(case_name):
    X, landmarks = reference.make_edge_case(case_name, 200, 37)
    assert_both_match(X, landmarks, np.random.default_rng(0), 301, 0.001, 0.01, 1.1)


def test_small_updates_accumulate_over_calls():
    X, start = np.float32([[1e6 + 1]]), np.float32([[1e6], [1e6 - 3]])
    moved = start
    for _ in range(50):
        moved = kmeans_step(X, moved, n_iter=2)
    assert_allclose(moved - start, [[1 - 0.999**100], [4 * (1 - (1 - 5e-6) ** 100)]], rtol=1e-4)


def test_strong_gravity_over_many_steps_stays_finite():
    X, landmarks = reference.make_edge_case("ordinary", 50, 2)
    assert_both_match(X, landmarks, np.random.default_rng(0), 3000, 0.9, 1.0, 1.0)


def test_only_seeded_calls_are_deterministic():
    X, landmarks = reference.make_edge_case("ordinary", 500, 9)
    before = landmarks.copy()
    assert_array_equal(*(kmeans_step(X, landmarks, random_state=3) for _ in range(2)))
    assert not np.array_equal(kmeans_step(X, landmarks), kmeans_step(X, landmarks))
    assert_array_equal(landmarks, before)


def test_empty_input_leaves_landmarks_unchanged():
    assert_array_equal(kmeans_step(np.empty((0, 3)), np.eye(3)), np.eye(3))
    assert_array_equal(kmeans_step(np.ones((4, 3)), np.eye(3), row_indices=[]), np.eye(3))
    assert som_step(np.eye(3), np.empty((0, 3)), np.empty((0, 2))).shape == (0, 3)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.ones((4, 2)), {}, r"\(4, 2\).*\(3, 3\)"),
        ([[0, 0, 0], [0, np.nan, 0]], {"row_indices": [0]}, "NaN at row 1, column 1"),
        (np.r_[np.ones((9999, 3)), [[0, 0, np.inf]]], {"row_indices": [9999]}, "row 9999"),
        (np.eye(3), {"row_indices": [3]}, "X has 3 rows"),
        (np.eye(3), {"row_indices": [-1]}, "X has 3 rows"),
        (np.eye(3), {"row_indices": [0.5]}, "integers"),
        (np.eye(3), {"alpha": 2}, "alpha"),
        (np.eye(3), {"n_iter": -1}, "n_iter"),
    ],
)
def test_invalid_input_raises(X, options, message):
    with pytest.raises(InputError, match=message):
        kmeans_step(X, np.eye(3), **options)
