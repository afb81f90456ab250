"""The weighted co-neighbor graph of the landmarks, the input of the layout and the clustering."""

from typing import NamedTuple

import numpy as np

from somscape.landmarks.index import LandmarkIndex

_LANDMARKS_PER_NEIGHBOR = 10
_PSEUDOCOUNT = 0.01


class AffinityGraph(NamedTuple):
    """Each row connects its nearest landmark to the next nearest, with weights of 1 / rank."""

    weights: np.ndarray  #: Symmetric, float32, one row and column for each landmark.
    counts: np.ndarray  #: The number of rows assigned to each landmark.
    nearest: np.ndarray  #: Each row's two nearest landmarks.
    distances: np.ndarray  #: Its distances to those.

    def compute_variances(self, unit: float) -> tuple[np.ndarray, float]:
        """Return each landmark's mean, and the median, of squared second-neighbor distances.

        The distance to the nearest landmark would be zero for a landmark with one row.
        """
        squared_distances, n = (self.distances[:, 1] / unit) ** 2, len(self.counts)
        median, nearest = float(np.median(squared_distances)), self.nearest[:, 0]
        return (np.bincount(nearest, squared_distances, n) + median) / (
            np.bincount(nearest, None, n) + 1
        ), median


def build_affinity_graph(
    index: LandmarkIndex,
    rows: np.ndarray,
    earlier_counts: np.ndarray | None = None,
    n_neighbors: int = 8,
    n_jobs: int | None = -1,
) -> AffinityGraph:
    """Connect landmarks by finite `rows`, and by `earlier_counts` of rows that were discarded.

    Those rows, and a pseudocount that keeps every landmark connected, are at their landmark.
    """
    n = len(index.landmarks)
    k = min(n_neighbors, n, max(n // _LANDMARKS_PER_NEIGHBOR, 3))
    earlier = np.zeros(n) if earlier_counts is None else earlier_counts
    neighbors, distances = index.find_nearest(rows, k, n_jobs)
    self_neighbors = index.find_nearest(index.landmarks, k, n_jobs)[0]
    # Coincident landmarks are ranked by index, so move each one to the front of its own list.
    self_neighbors[:, 1:] = np.where(
        self_neighbors[:, 1:] == np.arange(n)[:, None], self_neighbors[:, :1], self_neighbors[:, 1:]
    )
    self_neighbors[:, 0] = np.arange(n)

    rank_weights = 1 / np.arange(1, k)
    all_neighbors = np.vstack([neighbors, self_neighbors])
    weights = np.r_[np.ones(len(rows)), earlier + _PSEUDOCOUNT]
    pairs = all_neighbors[:, :1].astype(np.int64) * n + all_neighbors[:, 1:]
    sums = np.bincount(
        pairs.ravel(), np.outer(weights, rank_weights / rank_weights.sum()).ravel(), n * n
    )
    directed = sums.astype(np.float32).reshape(n, n)
    counts = np.bincount(neighbors[:, 0], minlength=n) + earlier
    return AffinityGraph(directed + directed.T, counts, neighbors[:, :2], distances[:, :2])
