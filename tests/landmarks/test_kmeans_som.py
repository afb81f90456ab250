import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans

from somscape import nearest
from somscape.landmarks.kmeans import fit_kmeans, seed_landmarks
from somscape.landmarks.som import fit_som, make_grid_positions
from tests import reference


def make_rng():
    return np.random.default_rng(0)


def compute_inertia(X, landmarks):
    return (nearest(X, landmarks)[1] ** 2).sum()


@pytest.mark.parametrize(("n_columns", "n_landmarks"), [(2, 12), (9, 40), (130, 12)])
def test_kmeans_inertia_matches_scikit_learn(n_columns, n_landmarks):
    X = reference.make_blobs(make_rng(), 4000, n_columns)
    baseline = KMeans(n_landmarks, random_state=0).fit(X).inertia_
    assert compute_inertia(X, fit_kmeans(X, n_landmarks, make_rng())) < 1.05 * baseline


@pytest.mark.parametrize("case_name", reference.EDGE_CASES)
def test_no_landmark_is_empty_on_edge_cases(case_name):
    X = np.vstack(reference.make_edge_case(case_name, 600, 1))
    landmarks = fit_kmeans(X, 30, make_rng())
    assert len(landmarks) == min(30, len(np.unique(X + 0.0, axis=0)))
    assert len(np.unique(nearest(X, landmarks)[0])) == len(landmarks)
    assert np.isfinite(fit_som(X, make_grid_positions((3, 5)), make_rng())).all()


def test_seeding_finds_distinct_rows_that_its_sample_misses():
    X = np.zeros((100_000, 2))
    X[[5, 99_000]] = [[1, 0], [1, 1e-12]]
    assert len(seed_landmarks(X, 8, make_rng())) == 3


def test_empty_landmark_is_reseeded():
    X = reference.make_blobs(make_rng(), 500, 3)
    landmarks = fit_kmeans(X, 3, make_rng(), start=np.r_[X[:2], [[1e3] * 3]])
    assert set(nearest(X, landmarks)[0].flat) == {0, 1, 2}


@pytest.mark.parametrize("n_rows", [500, 200_000])
def test_fit_uses_sample_weights(n_rows):
    X, weights = np.resize([0.0, 1, 100], (n_rows, 1)), np.resize([1.0, 3, 0], n_rows)
    assert_allclose(fit_kmeans(X, 1, make_rng(), weights), [[0.75]], atol=0.01)
    assert_allclose(
        fit_som(X, make_grid_positions((1, 1)), make_rng(), weights), [[0.75]], atol=0.01
    )


def test_som_preserves_topology_of_a_rectangle():
    X, grid = make_rng().random((5000, 2)) * [1, 2] + 1.7e9, make_grid_positions((6, 12))
    first, second = grid[nearest(X, fit_som(X, grid, make_rng()), 2)[0].T]
    assert (np.abs(first - second).max(axis=1) > 1).mean() < 0.02


def test_fit_is_independent_of_n_jobs():
    X, grid = (
        reference.make_blobs(make_rng(), 70_000, 7).astype(np.float32),
        make_grid_positions((12, 12)),
    )
    assert_array_equal(*(fit_kmeans(X, 150, make_rng(), n_jobs=n) for n in (1, 3)))
    assert_array_equal(*(fit_som(X, grid, make_rng(), n_jobs=n) for n in (1, 3)))


@pytest.mark.parametrize("seed", range(5))
def test_kmeans_recovers_every_center(seed):
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, 2, (30, 32))
    X = centers[rng.integers(30, size=6000)] + rng.normal(size=(6000, 32))
    assert nearest(centers, fit_kmeans(X, 30, rng))[1].max() < 1
