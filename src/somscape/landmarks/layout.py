"""The map positions of the landmarks: on a grid, by a spring graph, or by t-SNE.

In all three, neighboring landmarks are about one unit apart.
"""

import math

import numpy as np

from somscape._base.validation import check_choice, check_count
from somscape._compute.cpu.forces import (
    ForceGraph,
    ForceParams,
    allocate_axis_rows,
    run_gradient_descent,
)
from somscape.landmarks.geometry import (
    compute_pairwise_distances,
    compute_principal_coordinates,
    find_nearest_others,
    standardize_points,
)
from somscape.landmarks.graph import AffinityGraph, build_affinity_graph
from somscape.landmarks.index import LandmarkIndex

LAYOUTS = ("tsne", "graph", "grid")

_MASS_POWER = 0.5
_LONG_EDGE_THRESHOLD = 2  # Relative to the geometric mean of the squared lengths.
_MIN_EDGE_WEIGHT = 2e-3
# A repulsion slightly above t-SNE's makes the density within a cluster more uniform.
_REPULSION = {"tsne": 1.2, "graph": 5.0}
_GRAVITY = {"tsne": 5e-5, "graph": 3e-3}
_MOMENTUM = 0.9
# Without a limit, t-SNE's normalizer weakens the repulsion until isotropic clusters collapse.
_MAX_NORMALIZER = 7.5
_PAIRS_PER_CALL = 2**28


class Layout:
    """The forces on a set of landmarks, applied a few steps at a time.

    `n_neighbors` is the number of nearest others that the spring graph joins each landmark to.
    t-SNE takes its affinities from `graph`, or else from those that `rows` make, or else from
    those that the landmarks make as rows.

    Attributes
    ----------
    edges : ndarray of shape (n_edges, 2)
        The pairs of landmarks that attract each other; none for a grid.
    """

    def __init__(
        self,
        method: str,
        landmarks: np.ndarray,
        n_neighbors: int = 4,
        *,
        rows: np.ndarray | None = None,
        graph: AffinityGraph | None = None,
    ) -> None:
        self.method = check_choice(method, "layout", LAYOUTS)
        self.n_neighbors = check_count(n_neighbors, "n_neighbors")
        self.rows = landmarks[:0] if rows is None else rows
        self._velocity = np.empty((0, 0))
        self.update_graph(landmarks, graph)

    def update_graph(self, landmarks: np.ndarray, graph: AffinityGraph | None = None) -> None:
        """Rebuild the forces after the landmarks have moved or changed in number."""
        n = len(landmarks)
        edges, weights, masses = np.empty((0, 2), int), np.empty(0), np.ones(n)
        if self.method == "graph" and n > 1:
            edges = _build_spring_graph(
                compute_pairwise_distances(standardize_points(landmarks)[0]), self.n_neighbors
            )
            weights = np.ones(len(edges))
        elif self.method == "tsne" and n > 1:
            rows = self.rows if len(self.rows) else landmarks
            edges, weights, masses = _compute_affinities(
                landmarks, graph or build_affinity_graph(LandmarkIndex(landmarks), rows)
            )
        self.edges = np.ascontiguousarray(edges, np.int32)
        self._edge_weights = (weights[:, None] / masses[edges]).astype(np.float32).ravel()
        self._masses = masses.astype(np.float32)
        self._stiffness = np.maximum(np.bincount(edges.ravel(), self._edge_weights, n), 1)

    def step(
        self,
        positions: np.ndarray,
        pinned: np.ndarray | None = None,
        n_steps: int = 1,
        exaggeration: float = 1,
    ) -> np.ndarray:
        """Return the positions after `n_steps`; those that the mask `pinned` marks stay as is.

        `exaggeration` strengthens the edges, which lets groups pass through each other.
        """
        if not len(self.edges):
            return np.array(positions, np.float64)
        n, n_axes = positions.shape
        is_free = np.ones(n, bool) if pinned is None else ~np.asarray(pinned, bool)
        coordinates, rates = allocate_axis_rows(n), allocate_axis_rows(n)
        coordinates[:n_axes, :n] = positions.T
        rates[:n_axes, :n] = is_free / (self._stiffness * exaggeration)
        if self._velocity.shape != coordinates.shape:
            self._velocity = allocate_axis_rows(n)
        self._velocity[rates == 0] = 0

        edge_weights = self._edge_weights * np.float32(exaggeration)
        graph = ForceGraph(self.edges.ravel(), edge_weights, self._masses)
        max_normalizer = _MAX_NORMALIZER if exaggeration == 1 else math.inf
        forces = _REPULSION[self.method], _GRAVITY[self.method], _MOMENTUM, max_normalizer
        params = ForceParams(self.method == "graph", *forces)
        scratch = allocate_axis_rows(n), allocate_axis_rows(n), allocate_axis_rows(n)
        per_call = max(_PAIRS_PER_CALL // n**2, 1)
        for n_done in range(0, n_steps, per_call):
            steps = min(per_call, n_steps - n_done)
            run_gradient_descent(coordinates, self._velocity, rates, graph, params, steps, *scratch)
        return np.where(is_free[:, None], coordinates[:n_axes, :n].T, positions).astype(
            np.float64, order="C"
        )


def compute_layout(
    method: str, landmarks: np.ndarray, n_components: int = 2, graph: AffinityGraph | None = None
) -> np.ndarray:
    """Return converged positions, initialized along the landmarks' principal axes."""
    points = standardize_points(landmarks)[0]
    # Clip the norms, so that an outlier does not determine a principal axis.
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    max_norm = 3 * np.median(lengths) or 1
    start = compute_principal_coordinates(
        points * max_norm / np.maximum(lengths, max_norm), n_components
    )
    if method == "grid":
        return _assign_grid_cells(start)
    # Starting at the final scale preserves the global arrangement.
    start *= 0.45 * math.sqrt(len(start)) / (start[:, 0].std() or 1)
    start += np.random.default_rng(0).normal(0, 1e-3, start.shape)  # Separates duplicates.
    layout = Layout(method, landmarks, graph=graph)
    return layout.step(layout.step(start, n_steps=100, exaggeration=4), n_steps=200)


def _assign_grid_cells(start: np.ndarray) -> np.ndarray:
    """Assign each point a distinct cell, in the points' order along each axis."""
    n, n_axes = start.shape
    order = np.argsort(start[:, 0], kind="stable")
    per_slice = math.ceil(n / math.ceil(n ** (1 / n_axes) - 1e-9))
    cells = np.empty(start.shape)
    for slice_index, first in enumerate(range(0, n, per_slice)):
        members = order[first : first + per_slice]
        cells[members, 0] = slice_index
        if n_axes > 1:
            cells[members, 1:] = _assign_grid_cells(start[members, 1:])
    return cells


def _compute_affinities(
    landmarks: np.ndarray, graph: AffinityGraph
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return t-SNE's edges, their affinities, and the landmarks' masses, which average 1.

    A landmark with more rows has more mass, and so more area. An edge that is long relative to the
    variance of its rows is weakened: a rare group has too few landmarks to absorb its own edge
    weight, and would attach to a large cluster.
    """
    masses = (graph.counts + 0.5) ** _MASS_POWER
    masses /= masses.mean()
    edges = np.argwhere(np.triu(graph.weights > 0, 1))
    weights = graph.weights[tuple(edges.T)]
    points, unit = standardize_points(landmarks)
    variances = np.maximum(graph.compute_variances(unit)[0], 1e-30)
    lengths = compute_pairwise_distances(points)[tuple(edges.T)] / variances[edges].max(axis=1)
    mean_length = np.exp(np.average(np.log(lengths + 1e-30), weights=weights))
    weights = weights / np.maximum(lengths / (_LONG_EDGE_THRESHOLD * mean_length), 1) ** 2
    totals = np.bincount(edges.ravel(), weights.repeat(2), len(masses))
    conditional = weights[:, None] / totals[edges]
    is_strong = conditional.max(axis=1) > _MIN_EDGE_WEIGHT
    return edges[is_strong], (conditional * masses[edges]).mean(axis=1)[is_strong], masses


def _build_spring_graph(squared_distances: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Join each landmark to its nearest others, and all of them by a minimum spanning tree."""
    n = len(squared_distances)
    others = find_nearest_others(squared_distances, min(n_neighbors, n - 1))
    adjacency = np.zeros((n, n), bool)
    np.put_along_axis(
        adjacency, np.column_stack([others, _build_spanning_tree(squared_distances)]), True, axis=1
    )
    return np.argwhere(np.triu(adjacency | adjacency.T, 1))


def _build_spanning_tree(squared_distances: np.ndarray) -> np.ndarray:
    """Return each landmark's parent by Prim's method, which suits a complete graph."""
    n = len(squared_distances)
    parents, min_distances, outside = np.zeros(n, np.int64), np.full(n, np.inf), np.ones(n, bool)
    newest = 0
    for _ in range(n - 1):
        outside[newest], min_distances[newest] = False, np.inf
        closer = outside & (squared_distances[newest] < min_distances)
        parents[closer], min_distances[closer] = newest, squared_distances[newest, closer]
        newest = int(min_distances.argmin())
    return parents
