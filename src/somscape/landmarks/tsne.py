"""t-SNE steps on a neighbor graph, from positions that already have the global layout."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu import tsne
from somscape._compute.cpu.tsne import EDGE_BLOCK, LEAF_SIZE, RECORD
from somscape._data.matrices import make_row_slices
from somscape._parallel.threads import resolve_thread_count, run_chunks

_THETA = 0.35
_LARGE_SET, _LARGE_SET_THETA = 2**15, 0.5  # A third faster, for .001 of the neighbors.
_MOMENTUM = 0.7
_LEARNING_RATE = 1.5
_DECAY_FRACTION = 0.3  # The learning rate falls to zero over this last fraction of the steps.
_SUBTREE_COUNT = 8
_REPULSION_INTERVAL = 2  # Steps that share the forces. More, or any in a small set, oscillate.
_SMALL_SET = 4096
_MIN_BLOCK_POINTS = 1024


class EdgeLists(NamedTuple):
    """A symmetric graph in CSR form, each row padded with zero weights to `EDGE_BLOCK` edges."""

    offsets: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def build_edge_lists(neighbors: np.ndarray, affinities: np.ndarray) -> EdgeLists:
    """Return (P + Pᵀ) / 2, where row `i` of P has `affinities[i]` at `neighbors[i]`."""
    point_count, k = neighbors.shape
    neighbors, affinities = np.ravel(neighbors), np.ravel(affinities).astype(np.float32, copy=False)
    reverse_ranks, degrees = np.empty_like(neighbors), np.zeros(point_count, np.int64)
    tsne.count_edges(neighbors, k, reverse_ranks, degrees)
    degrees += -degrees % EDGE_BLOCK
    offsets = np.append(0, np.cumsum(degrees))
    targets = np.repeat(np.arange(point_count, dtype=np.int32), degrees)
    weights = np.zeros(len(targets), np.float32)
    tsne.fill_edges(neighbors, k, reverse_ranks, affinities, offsets.copy(), targets, weights)
    return EdgeLists(offsets, targets, weights)


def _make_blocks(count: int, minimum: int, n_jobs: int | None) -> list[slice]:
    """Return a few equal ranges for each thread. No result depends on their boundaries."""
    thread_count = resolve_thread_count(n_jobs)
    block_count = min(count // (minimum * thread_count), 4) * thread_count or count // minimum or 1
    return make_row_slices(count, -(-count // block_count))


class Repulsion:
    """The Barnes-Hut approximation of the repulsive forces, with its tree and buffers."""

    def __init__(self, point_count: int, axis_count: int, n_jobs: int | None = -1) -> None:
        self._axis_count, self._n_jobs = axis_count, n_jobs
        self._theta = _THETA if point_count < _LARGE_SET else _LARGE_SET_THETA
        self._keys = np.arange(point_count, dtype=np.int64)
        self._slots = np.empty(round_up(point_count, LEAF_SIZE), np.int32)
        leaf_count = len(self._slots) // LEAF_SIZE
        self._sources = allocate_aligned((2 * leaf_count + len(self._slots)) * RECORD, np.float32)
        self._variances = np.zeros(2 * leaf_count, np.float32)
        self._sizes, self._starts = np.zeros((2, 2 * leaf_count), np.int64)
        tsne.find_node_ranges(point_count, self._sizes, self._starts)
        self._kernel_sums = np.zeros(leaf_count)
        self._blocks = _make_blocks(leaf_count, _MIN_BLOCK_POINTS // LEAF_SIZE, n_jobs)
        self.forces = allocate_aligned(point_count * RECORD, np.float32)

    def _build_tree(self, points: np.ndarray) -> None:
        """Build the tree anew: in a stale one, leaves overlap and forces take far longer."""

        def build_subtree(root: int, stop_node: int = len(self._variances)) -> None:
            ranges = self._sizes, self._starts
            tsne.build_subtree(points, *ranges, root, stop_node, self._keys, self._slots)

        if len(self._keys) <= _SMALL_SET:
            return build_subtree(1)
        build_subtree(1, _SUBTREE_COUNT)
        run_chunks(build_subtree, list(range(_SUBTREE_COUNT, 2 * _SUBTREE_COUNT)), self._n_jobs)

    def update_forces(self, points: np.ndarray) -> float:
        """Fill in `forces`, and return the sum of the Cauchy kernel over all ordered pairs."""
        self._build_tree(points)
        tree = points, self._slots, self._sources, self._variances
        tsne.summarize_tree(*tree)

        def compute_block(leaves: slice) -> None:
            queue = np.empty(2 * len(self._variances) + len(self._slots) + 1, np.int32)
            outputs = queue, self.forces, self._kernel_sums
            tsne.compute_repulsion(
                *tree, self._axis_count, self._theta, leaves.start, leaves.stop, *outputs
            )

        run_chunks(compute_block, self._blocks, self._n_jobs)
        return float(self._kernel_sums.sum())


def optimize_positions(
    positions: np.ndarray,
    edges: EdgeLists,
    exaggerations: Sequence[float],
    constrain: Callable[[np.ndarray], None] | None = None,
    n_jobs: int | None = -1,
) -> np.ndarray:
    """Return float32 positions after one step for each of the `exaggerations`.

    `constrain` may change the positions in place after each step.
    """
    point_count, axis_count = positions.shape
    points, new_points, velocities = (
        allocate_aligned(point_count * RECORD, np.float32) for _ in range(3)
    )
    points.reshape(-1, RECORD)[:, :axis_count] = positions
    pairs, new_pairs = np.tile(points.view(np.int64)[::2], (2, 1))
    repulsion = Repulsion(point_count, axis_count, n_jobs)
    blocks = _make_blocks(point_count, 2 * _MIN_BLOCK_POINTS, n_jobs)

    def step_block(block: slice) -> None:
        inputs = points, pairs, *edges, repulsion.forces, axis_count
        decay = min((1 - step / len(exaggerations)) / _DECAY_FRACTION, 1)
        strength = point_count / max(kernel_sum, 1e-6) / exaggerations[step]
        rates = strength, _LEARNING_RATE * decay, _MOMENTUM
        outputs = velocities, new_points, new_pairs.view(np.float32)
        tsne.step_points(*inputs, *rates, block.start, block.stop, *outputs)

    for step in range(len(exaggerations)):
        if step % _REPULSION_INTERVAL == 0 or point_count <= _SMALL_SET:
            kernel_sum = repulsion.update_forces(points)
        run_chunks(step_block, blocks, n_jobs)
        points, new_points, pairs, new_pairs = new_points, points, new_pairs, pairs
        if constrain:
            constrain(points.reshape(-1, RECORD)[:, :axis_count])
            pairs[:] = points.view(np.int64)[::2]
    return points.reshape(-1, RECORD)[:, :axis_count].copy()
