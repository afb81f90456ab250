"""How clusters and maps are scored against known populations."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import pdist
from scipy.stats import mode, spearmanr
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.neighbors import NearestNeighbors


def compute_mean_f1(labels: np.ndarray, clusters: np.ndarray) -> float:
    """Match populations to clusters one to one, and average F1 over the populations."""
    table = contingency_matrix(labels[labels >= 0], clusters[labels >= 0])
    f1 = 2 * table / np.add.outer(table.sum(axis=1), table.sum(axis=0))
    return f1[linear_sum_assignment(f1, maximize=True)].sum() / len(table)


def compute_named_f1(labels: np.ndarray, clusters: np.ndarray) -> float:
    """Score clusters after naming each for its commonest population, as an analyst would."""
    codes = np.unique(clusters, return_inverse=True)[1]
    return compute_mean_f1(labels, contingency_matrix(codes, labels).argmax(axis=1)[codes])


def compute_ari(labels: np.ndarray, clusters: np.ndarray) -> float:
    return adjusted_rand_score(labels[labels >= 0], clusters[labels >= 0])


class MapScores(NamedTuple):
    recall: float
    accuracy: float
    spearman: float


def _find_neighbors(points: np.ndarray, n_queries: int = 3000, k: int = 30) -> np.ndarray:
    found = NearestNeighbors(n_neighbors=k + 1).fit(points).kneighbors(points[:n_queries])[1]
    is_self = found == np.arange(len(found))[:, None]
    return np.take_along_axis(found, np.argsort(is_self, axis=1, kind="stable")[:, :k], axis=1)


class MapJudge:
    """Scores maps of the same rows. Requires rows in random order: the first are the queries."""

    def __init__(self, X: np.ndarray, labels: np.ndarray) -> None:
        self.labels = labels
        self.neighbors = _find_neighbors(X)
        self.distances = pdist(X[:1000])

    def __call__(self, positions: np.ndarray) -> MapScores:
        recall = (
            (_find_neighbors(positions)[:, :, None] == self.neighbors[:, None]).any(axis=2).mean()
        )
        labels = self.labels[self.labels >= 0]
        votes = mode(labels[_find_neighbors(positions[self.labels >= 0])], axis=1).mode
        spearman = spearmanr(self.distances, pdist(positions[:1000])).statistic
        return MapScores(recall, (votes == labels[: len(votes)]).mean(), spearman)
