"""Agglomerative clustering of landmarks on their affinity graph."""

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu.agglomeration import Clusters, MergeRule, agglomerate
from somscape._compute.simd.operations import WIDTH
from somscape.landmarks.geometry import find_nearest_others
from somscape.landmarks.graph import AffinityGraph

_OUTLIER_RATIO = 25  # Of a squared distance to the local squared spacing of the landmarks.
_MIN_CLUSTER_ROWS = 5
#: Heavy tails would take all clusters but one. So down to this number of clusters, the log cost of
#: a merge grows by `PENALTY` times the excess of its mass over `LARGE_FRACTION`.
UNPENALIZED_COUNT, PENALTY = 10, 100.0
#: The number of clusters at which landmarks are reassigned.
REFINED_COUNT = 48


def suppress_outliers(
    points: np.ndarray, squared_distances: np.ndarray, graph: AffinityGraph, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the landmarks, their variances and the row indices, all without outliers.

    A far landmark with almost no rows is replaced by the nearest one that has some. `distances`
    is `graph.distances` in the unit of `points`.
    """
    n, nearest = len(points), graph.nearest[:, 0]
    indices = np.arange(n)
    neighbors = np.c_[indices, find_nearest_others(squared_distances, min(8, n - 1))]
    # The distance to the first landmark would be zero for a landmark with one row. Half of the
    # square of that to the second approximates it.
    row_variances = distances[:, 1] ** 2
    median = np.median(row_variances)
    spacings = np.maximum(squared_distances[indices, neighbors[:, 1]], median)

    min_rows = min(_MIN_CLUSTER_ROWS, graph.counts.sum() / 100)
    cores = neighbors[indices, (graph.counts[neighbors].cumsum(axis=1) >= min_rows).argmax(axis=1)]
    is_outlier = squared_distances[indices, cores] > _OUTLIER_RATIO * spacings[cores]
    sources = np.where(is_outlier, cores, indices)
    inliers = np.flatnonzero(row_variances <= (_OUTLIER_RATIO * spacings[sources])[nearest])
    sums = np.bincount(nearest[inliers], row_variances[inliers], n)
    variances = (sums + median) / (np.bincount(nearest[inliers], minlength=n) + 1)
    return points[sources], variances[sources] / 2, inliers


def merge_landmarks(
    points: np.ndarray, variances: np.ndarray, weights: np.ndarray, rule: MergeRule
) -> tuple[np.ndarray, np.ndarray]:
    """Return the merges in order, and the sum and maximum of each one's Fisher ratios by column.

    Greedy merging leaves landmarks on the wrong side of a border. So a first pass finds
    `REFINED_COUNT` parts, landmarks move between those, and a second pass merges within them first.
    """
    n = len(points)
    parts = np.zeros(n, np.int32)
    if n > 2 * REFINED_COUNT:
        stage = parts, REFINED_COUNT, PENALTY
        merges = run_stages(points, variances, weights, rule, [stage])[0]
        parts = np.arange(n, dtype=np.int32)
        for a, b in merges[::-1].tolist():
            parts[b] = parts[a]
        parts = _refine_partition(parts, weights)
    whole = np.zeros_like(parts)
    stages = [(parts, len(np.unique(parts)), PENALTY)] if parts.any() else []
    stages += [(whole, UNPENALIZED_COUNT, PENALTY), (whole, 1, 0.0)]
    return run_stages(points, variances, weights, rule, stages)


def run_stages(
    points: np.ndarray,
    variances: np.ndarray,
    weights: np.ndarray,
    rule: MergeRule,
    stages: list[tuple[np.ndarray, int, float]],
) -> tuple[np.ndarray, np.ndarray]:
    """Merge by each stage in turn: (parts, final cluster count, penalty). See `agglomerate`."""
    n, n_columns = points.shape
    # One more vector per row, since a stride that is a power of two causes cache conflicts.
    table = allocate_aligned((n, round_up(n, WIDTH) + WIDTH), np.float32)
    moments = allocate_aligned((2, n, round_up(n_columns, WIDTH)), np.float32)
    masses = weights.sum(axis=1, dtype=np.float64)
    np.multiply(weights, np.float32(1 / masses.sum()), out=table[:, :n])
    moments[0, :, :n_columns], moments[1, :, :n_columns] = points, variances[:, None] / n_columns
    clusters = Clusters(table, moments[0], moments[1], masses / masses.sum(), np.ones(n))
    merges, ratios, start = np.empty((n - 1, 2), np.int32), np.empty((n - 1, 2)), 0
    for parts, count, penalty in stages:
        stop = max(n - count, start)
        buffers = np.zeros(n), np.zeros(n, np.int32), np.zeros(n)
        agglomerate(
            clusters, parts, rule, penalty, *buffers, merges[start:stop], ratios[start:stop]
        )
        start = stop
    return merges[:start], ratios[:start]


def _refine_partition(parts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Move each landmark to the part that it has most weight to, with a bias toward small parts."""
    n, (sources, targets) = len(parts), np.nonzero(weights > 0)
    edge_weights, parts = weights[sources, targets], np.unique(parts, return_inverse=True)[1]
    count = parts.max() + 1
    for step in range(6):
        sums = np.bincount(sources * count + parts[targets], edge_weights, n * count)
        sums = sums.reshape(n, count)
        best = (sums / (sums.sum(axis=0) + 1e-30) ** 0.25).argmax(axis=1)
        # Half of the landmarks move at a time, or two neighbors could swap parts indefinitely.
        is_free = (np.arange(n) % 2 == step % 2) & (np.bincount(parts)[parts] > 3)
        parts = np.where(is_free, best, parts)
    return parts.astype(np.int32)
