"""The peers, with their own defaults. They are slow, so their answers are kept on disk."""

import os
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.cluster import KMeans
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph

from benchmarks.quality.sets import MAP_ROWS, load_set

CACHE = Path(os.environ.get("SOMSCAPE_PEER_CACHE", Path(tempfile.gettempdir()) / "somscape-peers"))
WARD_ROWS = 10_000  # Ward's memory grows with the square of the rows.
LEIDEN_ROWS = 30_000


def load_or_compute(key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    path = CACHE / f"{key}.npy"
    if not path.exists():
        answer = compute()
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, answer)
    return np.load(path)


def _cluster_subsample(X, n_rows, seed, cluster) -> np.ndarray:
    """Cluster at most `n_rows` rows, and give the rest the clusters of their nearest among them."""
    if len(X) <= n_rows:
        return np.array(cluster(X))
    sample = X[np.random.default_rng(seed).permutation(len(X))[:n_rows]]
    vote = KNeighborsClassifier(1, algorithm="brute")
    return vote.fit(sample, np.transpose(cluster(sample))).predict(X).T


def run_flowsom(X, counts, seed) -> np.ndarray:
    """Like every clustering peer, return one row of labels for each of the `counts`."""
    from flowsom.models import ConsensusCluster, SOMEstimator

    som = SOMEstimator(seed=seed)
    nodes = som.fit_predict(X)
    return np.array([ConsensusCluster(count).fit_predict(som.codes)[nodes] for count in counts])


def run_kmeans(X, counts, seed) -> np.ndarray:
    return np.array([KMeans(count, random_state=seed).fit_predict(X) for count in counts])


def run_ward(X, counts, seed) -> np.ndarray:
    def cluster(rows):
        tree = ward(rows)
        return [fcluster(tree, count, "maxclust") for count in counts]

    return _cluster_subsample(X, WARD_ROWS, seed, cluster)


def run_leiden(X, counts, seed) -> np.ndarray:
    """Leiden on 15 neighbours, at the resolution that comes closest to each count."""
    import igraph

    def cluster(rows):
        random.seed(seed)
        links = kneighbors_graph(rows, 15).tocoo()
        graph = igraph.Graph(len(rows), np.column_stack([links.row, links.col])).simplify()

        def communities(resolution):
            return graph.community_leiden("modularity", resolution=resolution).membership

        def closest(count):
            low, high, tried = 0.003, 10.0, []
            while len(tried) < 7 and (not tried or max(tried[-1]) + 1 != count):
                middle = (low * high) ** 0.5
                tried.append(communities(middle))
                low, high = (middle, high) if max(tried[-1]) < count else (low, middle)
            return min(tried, key=lambda labels: abs(max(labels) + 1 - count))

        return [closest(count) for count in counts]

    return _cluster_subsample(X, LEIDEN_ROWS, seed, cluster)


def run_umap(X) -> np.ndarray:
    from umap import UMAP

    return UMAP(random_state=0, n_jobs=1, compatibility_layout=False).fit_transform(X)


def run_opentsne(X) -> np.ndarray:
    from openTSNE import TSNE

    return np.asarray(TSNE(random_state=0).fit(X))


CLUSTERERS = {"FlowSOM": run_flowsom, "Leiden": run_leiden, "k-means": run_kmeans, "Ward": run_ward}
MAPPERS = {"UMAP": run_umap, "openTSNE": run_opentsne}


def get_peer_clusters(peer: str, name: str, seed: int) -> np.ndarray:
    """Return a peer's labels for a set, at its true number of populations and at twice that."""
    data = load_set(name)
    counts = [data.n_populations, 2 * data.n_populations]
    return load_or_compute(
        f"{peer}-{name}-{seed}", lambda: CLUSTERERS[peer](data.euclidean, counts, seed)
    )


def get_peer_map(peer: str, name: str) -> np.ndarray:
    rows = load_set(name).subsample(MAP_ROWS).euclidean
    return load_or_compute(f"{peer}-{name}", lambda: MAPPERS[peer](rows))
