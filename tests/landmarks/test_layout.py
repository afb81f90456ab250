import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import cdist

from somscape._compute.cpu.forces import (
    ForceGraph,
    ForceParams,
    allocate_axis_rows,
    run_gradient_descent,
)
from somscape.landmarks.layout import LAYOUTS, Layout, compute_layout


def make_blobs(n=120, n_columns=6):
    rng = np.random.default_rng(0)
    groups = np.arange(n) % 4
    return rng.normal(0, 10, (4, n_columns))[groups] + rng.normal(size=(n, n_columns)), groups


def compute_distances(positions):
    distances = cdist(positions, positions)
    np.fill_diagonal(distances, np.inf)
    return distances


@pytest.mark.parametrize("n", [2, 31, 32, 70])
@pytest.mark.parametrize("springs", [False, True])
def test_one_step_matches_numpy(n, springs):
    rng = np.random.default_rng(n)
    start = rng.normal(0, 2, (n, 3))
    weights = np.triu(rng.random((n, n)) * (rng.random((n, n)) < 0.3), 1)
    endpoints = np.argwhere(weights).astype(np.int32)
    positions = allocate_axis_rows(n)
    positions[:, :n] = start.T
    masses = rng.uniform(0.5, 2, n).astype(np.float32)
    edges = (
        endpoints.ravel(),
        (weights[weights > 0, None] / masses[endpoints]).astype(np.float32).ravel(),
    )
    scratch = [allocate_axis_rows(n) for _ in range(3)]

    graph, params = ForceGraph(*edges, masses), ForceParams(springs, 2.0, 0.1, 0.9, 4.0)
    velocity, rates = allocate_axis_rows(n), allocate_axis_rows(n, 0.01)
    run_gradient_descent(positions, velocity, rates, graph, params, 1, *scratch)

    offsets = start[:, None] - start
    similarity = 1 / (1 + (offsets**2).sum(axis=2)) - np.eye(n)
    attraction = (weights + weights.T) / masses[:, None] * (1 if springs else similarity)
    normalizer = masses @ similarity @ masses / n
    repulsion = (
        2 * similarity**2 * masses / (1 if springs else np.clip(4, normalizer / 2, normalizer))
    )
    force = ((repulsion - attraction)[:, :, None] * offsets).sum(axis=1) - 0.1 * start
    assert_allclose(positions[:, :n].T, start + 0.01 * force, atol=1e-5)


@pytest.mark.parametrize("method", ["tsne", "graph"])
@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_layout_preserves_groups_at_unit_spacing(method, n_components):
    landmarks, groups = make_blobs()
    distances = compute_distances(compute_layout(method, landmarks, n_components))
    assert (groups[distances.argmin(axis=1)] == groups).mean() > 0.97
    assert 0.05 * n_components < np.median(distances.min(axis=1)) < 1 + n_components


@pytest.mark.parametrize("method", LAYOUTS)
@pytest.mark.parametrize("n", [1, 2, 3, 5, 40])
@pytest.mark.parametrize("n_columns", [1, 7])
def test_few_or_duplicate_landmarks_have_finite_positions(method, n, n_columns):
    for landmarks in make_blobs(n, n_columns)[0], np.ones((n, n_columns)):
        positions = compute_layout(method, landmarks)
        assert positions.shape == (n, 2)
        assert np.abs(positions).max() < 100


@pytest.mark.parametrize("method", ["tsne", "graph"])
@pytest.mark.parametrize(
    "change",
    [lambda m: m * 1e-6, lambda m: m + 1.7e9, lambda m: np.vstack([m, m[:1] + 1e12])],
    ids=["tiny", "offset", "one far away"],
)
def test_layout_preserves_groups_on_edge_cases(method, change):
    landmarks, groups = make_blobs()
    positions = compute_layout(method, change(landmarks))[: len(groups)]
    assert_array_equal(groups[compute_distances(positions).argmin(axis=1)], groups)


@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_grid_cells_are_distinct_and_fixed(n_components):
    landmarks = make_blobs(50)[0]
    cells = compute_layout("grid", landmarks, n_components)
    assert compute_distances(cells).min() == 1
    assert_array_equal(Layout("grid", landmarks).step(cells), cells)


@pytest.mark.parametrize("method", ["tsne", "graph"])
def test_pinned_landmarks_do_not_move(method):
    landmarks, groups = make_blobs()
    layout = Layout(method, landmarks)
    start = layout.step(np.random.default_rng(1).normal(size=(120, 2)), n_steps=3) + 1e-9
    moved = layout.step(start, pinned=groups == 0, n_steps=5)
    assert_array_equal((moved == start).all(axis=1), groups == 0)


def test_single_steps_equal_one_multi_step_call():
    landmarks = make_blobs()[0]
    positions = start = np.random.default_rng(1).normal(size=(120, 2))
    layout = Layout("tsne", landmarks)
    for _ in range(10):
        positions = layout.step(positions)
    assert_array_equal(positions, Layout("tsne", landmarks).step(start, n_steps=10))


def test_update_graph_accepts_another_landmark_count():
    landmarks = make_blobs()[0]
    layout = Layout("graph", landmarks)
    positions = layout.step(compute_layout("graph", landmarks))
    layout.update_graph(landmarks[:40])
    assert layout.edges.max() == 39
    assert np.isfinite(layout.step(positions[:40])).all()


def test_spring_graph_contains_the_spanning_tree():
    landmarks = make_blobs()[0]
    edges = Layout("graph", landmarks).edges
    tree = np.sort(np.transpose(minimum_spanning_tree(cdist(landmarks, landmarks)).nonzero()))
    assert set(map(tuple, tree)) <= set(map(tuple, edges))
    assert (
        connected_components(sparse.coo_array((np.ones(len(edges)), edges.T), (120, 120)))[0] == 1
    )
