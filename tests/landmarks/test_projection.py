import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somscape import InputError, project
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.projection import FOCUS, MARGIN, Projector
from tests import reference


def make_positions(n_landmarks, n_axes=2):
    return np.random.default_rng(1).uniform(0, 10, (n_landmarks, n_axes))


@pytest.mark.parametrize("name", ["defaults", "wide", "all_landmarks", "three_d"])
def test_matches_the_original_programs(golden_dir, name):
    case = reference.load_golden_case(golden_dir, "projection.npz", name)
    expected = case.pop("expected")
    assert_allclose(project(**case), expected, atol=2e-3)


@pytest.mark.parametrize("case_name", reference.EDGE_CASES)
def test_edge_cases_match_numpy(case_name):
    X, landmarks = reference.make_edge_case(case_name, 70, 61)
    positions = make_positions(61)
    expected = reference.project_rows(X, landmarks, positions)
    assert_allclose(project(X, landmarks, positions), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("n_axes", [1, 2, 3])
@pytest.mark.parametrize(("g", "k"), [(1, 10), (2, 10), (3, 10), (9, 1), (9, 2), (9, 8), (40, 17)])
def test_every_shape_matches_numpy(n_axes, g, k):
    X, landmarks = reference.make_edge_case("ordinary", 20, g)
    X[0], positions = landmarks[0], make_positions(g, n_axes)
    expected = reference.project_rows(X, landmarks, positions, k, 3.0, 1.0)
    assert_allclose(project(X, landmarks, positions, k, 3.0, 1.0), expected, atol=1e-3, rtol=1e-4)


def test_duplicate_collinear_and_offset_positions():
    X, landmarks = reference.make_edge_case("ordinary", 30, 20)
    positions = np.arange(20)[:, None] // 2 * [1.0, 2.0]
    expected = reference.project_rows(X, landmarks, positions)
    assert_allclose(project(X, landmarks, positions + 1e9) - 1e9, expected, atol=1e-3)


def test_tie_averages_all_tied_landmarks():
    positions = make_positions(30)
    assert_allclose(project(np.zeros((1, 30)), np.eye(30), positions)[0], positions.mean(axis=0))


@pytest.mark.parametrize(("boost", "adjust"), [(0, 0), (1000, 0), (2, 1000)])
def test_extreme_settings_give_finite_positions(boost, adjust):
    X, landmarks = reference.make_edge_case("ordinary", 200, 50)
    assert np.isfinite(project(X, landmarks, make_positions(50), 10, boost, adjust)).all()


@pytest.mark.parametrize("case_name", ["float32", "one-hot"])
def test_projection_is_independent_of_batch_and_cached_neighbors(case_name):
    X, landmarks = reference.make_edge_case(case_name, 9000, 150)
    projector = Projector(LandmarkIndex(landmarks), make_positions(150))
    expected = projector.project_rows(X, n_jobs=3)
    alone = [projector.project_rows(X[[row]]).positions[0] for row in range(0, 9000, 300)]
    assert_array_equal(alone, expected.positions[::300])
    repeated = projector.project_neighbors(projector.find_neighbors(X, n_jobs=1))
    for field, same in zip(expected, repeated, strict=True):
        assert_array_equal(field, same)


def test_confined_rows_match_numpy():
    X, landmarks = reference.make_edge_case("float32", 200, 40, 3)
    result = Projector(LandmarkIndex(landmarks), make_positions(40), confine=True).project_rows(
        X * 2
    )
    expected = reference.project_rows(
        X * 2, landmarks, make_positions(40), focus=FOCUS, margin=MARGIN
    )
    assert_allclose(result.positions, expected, atol=2e-3)


def test_confined_rows_are_bounded_and_invalid_rows_are_marked():
    X, landmarks = reference.make_edge_case("binary", 3000, 40)
    X = X * 3.0
    X[7, 0] = np.nan
    result = Projector(LandmarkIndex(landmarks), make_positions(40), confine=True).project_rows(X)
    assert result.landmark[7] == -1
    assert np.isnan(result.positions[7]).all()
    assert np.abs(np.delete(result.positions, 7, axis=0) - 5).max() <= 5 + MARGIN


@pytest.mark.parametrize(
    ("positions", "options", "message"),
    [
        (np.ones((4, 2)), {}, r"\(4, 2\).*\(3, 3\)"),
        (np.ones((3, 4)), {}, "1 to 3 coordinates"),
        (np.full((3, 2), np.nan), {}, "positions contains NaN"),
        (np.eye(3), {"n_neighbors": 0}, "n_neighbors"),
        (np.eye(3), {"boost": np.nan}, "boost"),
    ],
)
def test_invalid_input_raises(positions, options, message):
    with pytest.raises(InputError, match=message):
        project(np.eye(3), np.eye(3), positions, **options)
