"""Distances between samples on shared landmarks, against exact MMD."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg.lapack import dpstrf

from benchmarks.harness import make_mixture
from somscape._compute.blas import single_threaded_blas
from somscape.centroid.features import (
    LandmarkFeatures,
    SampleSummary,
    compute_squared_distances,
    estimate_gamma,
    select_dictionary,
)
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import fit_kmeans


class MmdFixture:
    def __init__(self, rows, n_landmarks=256):
        self.gamma = estimate_gamma(rows)
        self.index = LandmarkIndex(fit_kmeans(rows, n_landmarks, np.random.default_rng(0), None))
        self.features = LandmarkFeatures(self.index.landmarks, self.gamma)

    def summarize(self, rows, start=0):
        return SampleSummary.from_rows(
            rows, self.index.compute_kernel_sums(rows, self.gamma), start
        )

    def compute_distances(self, *samples):
        return self.features.compute_distances([self.summarize(rows) for rows in samples])

    def compute_exact_mmd(self, a, b):
        """The unbiased estimate from every pair of rows."""

        def compute_kernel_mean(A, B):
            total = np.exp(-self.gamma * compute_squared_distances(A, B)).sum()
            return (total - len(A)) / (len(A) * (len(A) - 1)) if A is B else total / len(A) / len(B)

        return np.sqrt(
            compute_kernel_mean(a, a) + compute_kernel_mean(b, b) - 2 * compute_kernel_mean(a, b)
        )


CHANGES = {
    "shift": lambda X: X + 2 * np.eye(X.shape[1], dtype=np.float32)[0],
    "spread": lambda X: X * 1.3,
    "abundance": lambda X: X[X[:, 0] > np.quantile(X[:, 0], 0.3)],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("n_columns", [1, 2, 13, 32])
def test_mmd_is_within_two_percent_of_exact(n_columns, change):
    X = make_mixture(4000, n_columns)
    a, b = X[:2000], CHANGES[change](X[2000:])
    fixture = MmdFixture(np.vstack([a, b]))
    assert fixture.compute_distances(a, b).distances[0, 1] == pytest.approx(
        fixture.compute_exact_mmd(a, b), rel=0.02
    )


def test_mmd_of_wide_rows_and_rows_far_from_landmarks():
    X = make_mixture(4000, 384)
    a, fixture = X[:2000], MmdFixture(X[:2000], 64)
    for b in (X[2000:] + 0.7, X[2000:] + 50):
        assert fixture.compute_distances(a, b).distances[0, 1] == pytest.approx(
            fixture.compute_exact_mmd(a, b), rel=0.04
        )


def test_distances_within_one_sample_are_below_noise():
    X = make_mixture(32_000, 8)
    distances, noise = MmdFixture(X).compute_distances(*np.split(X, 16))
    pairs = np.triu_indices(16, 1)
    assert_array_equal(distances, distances.T)
    assert not distances.diagonal().any()
    assert np.mean(distances[pairs] < noise[pairs]) > 0.85
    assert np.mean(distances[pairs] == 0) > 0.4


def test_equal_tiny_and_empty_samples():
    X = make_mixture(1000, 3)
    distances = MmdFixture(X).compute_distances(X, X.copy(), X[:2], X[:1], X[:0]).distances
    assert distances[0, 1] == 0
    assert np.isfinite(distances[:3, :3]).all()
    assert np.isnan(distances[3:]).all()


def test_chunk_summaries_merge():
    X = make_mixture(5000, 4)
    fixture = MmdFixture(X)
    whole, parts = fixture.summarize(X), fixture.summarize(X[:77]) + fixture.summarize(X[77:], 77)
    assert_array_equal(parts.probes, whole.probes)
    assert_allclose(parts.kernel_means, whole.kernel_means, rtol=1e-5)


@pytest.mark.parametrize(
    ("n_columns", "sizes"), [(1, (200, 200)), (8, (40, 900)), (32, (600, 600))]
)
@single_threaded_blas()
def test_row_test_has_nominal_type_one_error(n_columns, sizes):
    X = make_mixture(800 * sum(sizes), n_columns)
    fixture, p_values = MmdFixture(X[:5000], 48), []
    for rows in np.split(X, 800):
        a, b = fixture.summarize(rows[: sizes[0]]), fixture.summarize(rows[sizes[0] :])
        p_values.append(fixture.features.rows_p_value(a, b))
    assert 0.03 <= np.mean(np.less(p_values, 0.05)) <= 0.07
    assert fixture.features.rows_p_value(a, fixture.summarize(rows[sizes[0] :] + 3)) < 1e-3


def test_dictionary_has_the_pivots_of_lapack():
    rng = np.random.default_rng(0)
    landmarks, weights = 1e4 + rng.normal(size=(200, 6)), rng.uniform(1, 100, 200)
    kernel = np.exp(-0.1 * compute_squared_distances(landmarks, landmarks))
    pivots = dpstrf(kernel * np.sqrt(np.outer(weights, weights)))[1][:50] - 1
    assert_array_equal(select_dictionary(landmarks, weights, 0.1, 50), landmarks[np.sort(pivots)])


def test_dictionary_larger_than_the_rank_has_every_distinct_landmark():
    landmarks = np.repeat(np.eye(3), 10, axis=0)
    dictionary = select_dictionary(landmarks, np.ones(30), 1.0, 8)
    assert (len(dictionary), len(np.unique(dictionary, axis=0))) == (8, 3)
