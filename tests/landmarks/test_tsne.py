"""The t-SNE kernels, against exact forces in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from somscape._compute.cpu.tsne import DAMPING, RECORD
from somscape.landmarks import tsne


def make_positions(point_count, axis_count):
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 20, (5, axis_count))
    noise = rng.normal(0, 3, (point_count, axis_count))
    return (centers[rng.integers(5, size=point_count)] + noise).astype(np.float32)


def make_graph(point_count, k):
    rng = np.random.default_rng(1)
    steps = rng.permuted(np.tile(np.arange(-k, k) + 0.5, (point_count, 1)), axis=1)[:, :k]
    neighbors = (np.arange(point_count)[:, None] + steps + np.sign(steps) / 2) % point_count
    return neighbors.astype(np.int32), rng.dirichlet(np.ones(k), point_count)


def compute_exact_forces(positions, affinities=0):
    differences = positions[:, None].astype(np.float64) - positions
    kernel = 1 / (1 + (differences**2).sum(axis=2))
    attraction = np.einsum("ij,ijk->ik", affinities * kernel * (1 - 2 * kernel**4), differences)
    return attraction, np.einsum("ij,ijk->ik", kernel**2, differences), kernel.sum() - len(kernel)


def compute_repulsion(positions):
    point_count, axis_count = positions.shape
    points = np.pad(positions, [(0, 0), (0, RECORD - axis_count)]).ravel()
    repulsion = tsne.Repulsion(point_count, axis_count)
    kernel_sum = repulsion.update_forces(points)
    return repulsion.forces.reshape(-1, RECORD)[:, :axis_count], kernel_sum


@pytest.mark.parametrize("axis_count", [1, 2, 3])
@pytest.mark.parametrize("point_count", [2, 16, 17, 83, 700])
def test_repulsion_is_exact_with_theta_zero(point_count, axis_count, monkeypatch):
    monkeypatch.setattr(tsne, "_THETA", 0.0)
    positions = make_positions(point_count, axis_count)
    forces, kernel_sum = compute_repulsion(positions)
    _, expected_forces, expected_sum = compute_exact_forces(positions)
    assert_allclose(forces, expected_forces, atol=1e-4)
    assert kernel_sum == pytest.approx(expected_sum, rel=1e-3)


@pytest.mark.parametrize("axis_count", [1, 2, 3])
def test_barnes_hut_error_is_a_few_percent(axis_count):
    positions = make_positions(1000, axis_count)
    forces, kernel_sum = compute_repulsion(positions)
    _, expected_forces, expected_sum = compute_exact_forces(positions)
    distances = cdist(positions, positions)
    magnitudes = (distances / (1 + distances**2) ** 2).sum(axis=1)  # Before opposite forces cancel.
    assert np.mean(np.linalg.norm(forces - expected_forces, axis=1) / magnitudes) < 0.03
    assert kernel_sum == pytest.approx(expected_sum, rel=0.05)


def test_coincident_points_have_no_force():
    forces, kernel_sum = compute_repulsion(np.ones((100, 2), np.float32))
    assert not forces.any()
    assert kernel_sum == 100 * 99


@pytest.mark.parametrize(("axis_count", "k"), [(1, 3), (2, 8), (3, 19)])
def test_first_step_follows_the_exact_gradient(axis_count, k, monkeypatch):
    monkeypatch.setattr(tsne, "_THETA", 0.0)
    positions, (neighbors, affinities) = make_positions(90, axis_count), make_graph(90, k)
    directed = np.zeros((90, 90))
    np.put_along_axis(directed, neighbors, affinities, axis=1)
    symmetric = (directed + directed.T) / 2
    attraction, repulsion, kernel_sum = compute_exact_forces(positions, symmetric)
    stiffness = (symmetric / (1 + cdist(positions, positions) ** 2)).sum(axis=1, keepdims=True)
    gradient = attraction - repulsion * 90 / kernel_sum / 2

    actual = tsne.optimize_positions(positions, tsne.build_edge_lists(neighbors, affinities), [2])

    step = -tsne._LEARNING_RATE * gradient / (stiffness + DAMPING)
    assert_allclose(actual, positions + step.clip(-5, 5), atol=1e-3)


def test_positions_do_not_depend_on_the_thread_count():
    positions, edges = make_positions(9000, 2), tsne.build_edge_lists(*make_graph(9000, 4))
    single, threaded = (
        tsne.optimize_positions(positions, edges, [1] * 4, n_jobs=n_jobs) for n_jobs in (1, 3)
    )
    assert_array_equal(single, threaded)
