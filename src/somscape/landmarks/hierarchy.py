"""The dendrogram of the landmarks, which can be cut at any number of clusters."""

from dataclasses import dataclass

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import check_count
from somscape._compute.cpu.agglomeration import MergeRule
from somscape.landmarks.agglomeration import merge_landmarks, suppress_outliers
from somscape.landmarks.density_separation import find_border_pairs, measure_separation
from somscape.landmarks.geometry import compute_pairwise_distances, standardize_points
from somscape.landmarks.graph import AffinityGraph

DEFAULT_RULE = MergeRule()
MAX_AUTO_CLUSTERS = 40
_BASE_CLUSTER_COUNT = 12
# Down to this number of clusters, "auto" also undoes a merge with Fisher ratios above these: their
# sum over the columns, and their maximum, since in an embedding even noise gives a large sum.
_FISHER_CLUSTER_COUNT, _MIN_FISHER_RATIOS = 30, (8, 5)
_MAX_DOMINANT_FRACTION = 0.96


@dataclass(frozen=True)
class Dendrogram:
    """The order in which clusters of landmarks merge.

    Attributes
    ----------
    merges : ndarray of shape (n_landmarks - 1, 2)
        The representative landmarks of the merged cluster and of the part that joins it.
    counts : ndarray of shape (n_landmarks,)
        The number of sampled rows assigned to each landmark.
    auto_cluster_count : int
        The number of clusters for "auto".
    has_separated_clusters : bool
        Whether the density of the rows has a significant dip between any two clusters.
    """

    merges: np.ndarray
    counts: np.ndarray
    auto_cluster_count: int
    has_separated_clusters: bool = True

    def cut(self, n_clusters: int | str = "auto") -> np.ndarray:
        """Return each landmark's cluster, numbered from the largest.

        There are fewer clusters than `n_clusters` if too few landmarks have rows.
        """
        count = check_count(
            self.auto_cluster_count if n_clusters == "auto" else n_clusters, "n_clusters"
        )
        count = min(count, int(np.count_nonzero(self.counts)))
        groups = _find_roots(self.merges[: len(self.counts) - count], len(self.counts))
        return renumber_by_size(groups, self.counts)

    def to_state(self) -> State:
        return {
            "merges": self.merges,
            "counts": self.counts,
            "natural_count": self.auto_cluster_count,
            "separated": self.has_separated_clusters,
        }

    @classmethod
    def from_state(cls, state: State, n_landmarks: int) -> Dendrogram:
        dendrogram = cls(
            state["merges"],
            state["counts"],
            state["natural_count"],
            bool(state.get("separated", True)),
        )
        if not (
            dendrogram.merges.shape == (n_landmarks - 1, 2)
            and dendrogram.merges.dtype.kind == "i"
            and ((dendrogram.merges >= 0) & (dendrogram.merges < n_landmarks)).all()
            and len(np.unique(dendrogram.merges[:, 1])) == n_landmarks - 1
            and dendrogram.counts.shape == (n_landmarks,)
            and (dendrogram.counts >= 0).all()
            and dendrogram.counts.any()
            and dendrogram.auto_cluster_count in range(1, n_landmarks + 1)
        ):
            raise InputError("its dendrogram is corrupt.")
        return dendrogram


def renumber_by_size(groups: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Number the landmarks' groups from 0, the one with the most rows first."""
    groups = np.unique(groups, return_inverse=True)[1]
    order = np.argsort(-np.bincount(groups, counts), kind="stable")
    return np.argsort(order)[groups].astype(np.int32)


def build_dendrogram(
    landmarks: np.ndarray,
    graph: AffinityGraph,
    rows: np.ndarray,
    rule: MergeRule = DEFAULT_RULE,
    n_jobs: int | None = -1,
) -> Dendrogram:
    """Merge landmarks by their `graph`, and choose a cut from the density of its `rows`."""
    counts = graph.counts
    if len(landmarks) == 1:
        return Dendrogram(np.empty((0, 2), np.int32), counts, 1, False)
    points, unit = standardize_points(landmarks)
    squared_distances, distances = compute_pairwise_distances(points), graph.distances / unit
    points, variances, inliers = suppress_outliers(points, squared_distances, graph, distances)
    pairs, ratios = merge_landmarks(points, variances, graph.weights, rule)

    borders = find_border_pairs(graph.nearest, distances, squared_distances)
    separation = measure_separation(rows, inliers, graph.nearest[:, 0], borders, pairs, n_jobs)
    merges, detached_sizes = _assign_representatives(pairs, counts, separation.is_enclosed)
    is_cut = separation.has_gap
    largest = np.bincount(_find_roots(merges[~is_cut], len(counts)), counts).max() / counts.sum()
    if not (separation.is_unimodal_between_gaps and largest <= _MAX_DOMINANT_FRACTION):
        is_cut = separation.has_valley.copy()
        nonempty = np.flatnonzero(detached_sizes > 0)
        is_cut[nonempty[1 - _BASE_CLUSTER_COUNT :]] = True
        tested = nonempty[1 - _FISHER_CLUSTER_COUNT :]
        if separation.is_multimodal:
            is_cut[tested] |= (ratios[tested] > _MIN_FISHER_RATIOS).all(axis=1)
    order = np.lexsort((is_cut, detached_sizes > 0))
    count = min(int(is_cut.sum()) + 1, MAX_AUTO_CLUSTERS)
    return Dendrogram(merges[order], counts, count, separation.is_multimodal)


def _assign_representatives(
    pairs: np.ndarray, counts: np.ndarray, is_enclosed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Represent each cluster by a landmark of one part, so that any merge can be undone.

    Undoing a merge detaches the other part: the only enclosed one, or else the smaller. Also
    returns the row count of that part.
    """
    representatives, sizes = list(range(len(counts))), counts.tolist()
    merges, detached_sizes = [], []
    for (a, b), (a_enclosed, b_enclosed) in zip(pairs.tolist(), is_enclosed.tolist(), strict=True):
        detaches_b = sizes[a] >= sizes[b] if a_enclosed == b_enclosed else b_enclosed
        retained, detached = (a, b) if detaches_b else (b, a)
        merges.append((representatives[retained], representatives[detached]))
        detached_sizes.append(sizes[detached])
        representatives[a], sizes[a] = representatives[retained], sizes[a] + sizes[b]
    return np.array(merges, np.int32), np.array(detached_sizes)


def _find_roots(merges: np.ndarray, n_landmarks: int) -> np.ndarray:
    """Return each landmark's representative after any subset of a dendrogram's merges."""
    groups = np.arange(n_landmarks)
    groups[merges[:, 1]] = merges[:, 0]
    for _ in range(n_landmarks.bit_length()):
        groups = groups[groups]
    return groups
