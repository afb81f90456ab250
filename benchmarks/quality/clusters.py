"""The default clusters: their F1 and ARI beside the peers', their number and their stability."""

from functools import cache
from itertools import combinations, product

import numpy as np
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from benchmarks.harness import make_mixture
from benchmarks.quality.peers import CLUSTERERS, get_peer_clusters, run_kmeans
from benchmarks.quality.scores import compute_ari, compute_mean_f1, compute_named_f1
from benchmarks.quality.sets import (
    CYTOMETRY,
    GENERAL,
    SIMULATED,
    SKEWED,
    UNSEEN,
    load_set,
    select_available,
    simulate_panel,
)
from benchmarks.quality.tables import format_scores, print_scores, print_table
from somscape import Atlas

AUTO_SETS = {
    "gated": CYTOMETRY,
    "unseen": UNSEEN,
    "simulated": SIMULATED,
    "20 gated populations": ("bendall_marrow_basal",),
    "24 simulated populations": ("panel_32",),
}
SEEDS, SEED_SUBSET = range(10), range(3)


def _fit_atlas(X: np.ndarray, **params) -> Atlas:
    """Fit without the t-SNE layout, which does not affect the clusters."""
    return Atlas(layout="grid", compute_labels=False, **params).fit(X)


@cache
def compute_labels_by_seed(method: str, name: str) -> list[np.ndarray]:
    """Return, for each seed, labels at the true number, at twice that and for us at "auto"."""
    if method in CLUSTERERS:
        seeds = SEED_SUBSET if method in ("FlowSOM", "k-means") else [0]
        return [get_peer_clusters(method, name, seed) for seed in seeds]
    data, results = load_set(name), []
    for seed in SEEDS:
        atlas = _fit_atlas(data.X, metric=data.metric, random_state=seed)
        landmark = atlas.annotate(data.X)["landmark"]
        counts = data.n_populations, 2 * data.n_populations, "auto"
        results.append(np.array([atlas.recut(n).landmark_clusters_[landmark] for n in counts]))
    return results


def _compute_scores(score, method: str, name: str, cuts: list[int]) -> np.ndarray:
    labels = load_set(name).labels
    return np.mean(
        [[score(labels, run[cut]) for cut in cuts] for run in compute_labels_by_seed(method, name)],
        axis=0,
    )


def print_cluster_scores() -> None:
    methods = ("somscape", *CLUSTERERS)
    for names, score, cuts, selected in [
        (CYTOMETRY, compute_mean_f1, [0, 1], methods),
        (UNSEEN, compute_mean_f1, [0, 1], ("somscape", "FlowSOM", "k-means")),
        (SIMULATED, compute_mean_f1, [0, 1], methods),
        (GENERAL, compute_ari, [0], methods),
        (("fashion_pca50",), compute_ari, [0], ("somscape", "Leiden")),
    ]:
        print_scores(
            {
                n: {m: _compute_scores(score, m, n, cuts) for m in selected}
                for n in select_available(names)
            }
        )
    rows = []
    for group, names in AUTO_SETS.items():
        if names := select_available(names):
            f1 = np.mean(
                [_compute_scores(compute_mean_f1, "somscape", n, [2, 0]) for n in names], axis=0
            )
            counts = [
                run[2].max() + 1
                for name in names
                for run in compute_labels_by_seed("somscape", name)
            ]
            rows.append([group, format_scores(f1, 3), f"{min(counts)} to {max(counts)}"])
    print_table(["Sets", 'F1, "auto" / true number', "Clusters"], rows)


def print_stability() -> None:
    def compute_agreement(method: str, name: str) -> list[float]:
        pairs = list(combinations(compute_labels_by_seed(method, name)[:3], 2))
        return [np.mean([adjusted_rand_score(a[cut], b[cut]) for a, b in pairs]) for cut in (0, 1)]

    names = select_available((*CYTOMETRY, "bodenmiller_bcrxl"))
    print_scores({n: {m: compute_agreement(m, n) for m in ("somscape", "FlowSOM")} for n in names})


def print_lineage_scores() -> None:
    rows = [
        [method, format_scores(_compute_scores(compute_named_f1, method, name, [0, 1]))]
        for name in select_available(("bodenmiller_bcrxl",))
        for method in ("somscape", "FlowSOM")
    ]
    print_table(["Tool", "F1 with 20 / 40 clusters"], rows)


def print_largest_clusters() -> None:
    rng = np.random.default_rng(0)
    tables = {name: load_set(name).X for name in select_available(SKEWED)}
    tables["lognormal"] = rng.lognormal(0, 1.5, (50_000, 8))
    tables["Cauchy"] = rng.standard_cauchy((50_000, 8))
    rows = []
    for name, X in tables.items():
        atlas = _fit_atlas(X)
        results = [atlas.recut(n).predict(X) for n in ("auto", 10)]
        results.append(run_kmeans(X, [10], 0)[0])
        rows.append([name, *(f"{np.bincount(labels).max() / len(X):.0%}" for labels in results)])
    print_table(["Table", 'somscape, "auto"', "somscape, 10", "k-means, 10"], rows)


def print_blob_counts() -> None:
    """Gaussians of unequal size whose nearest centres lie ten standard deviations apart."""
    rng, rows = np.random.default_rng(7), []
    for n_rows in (500, 5000, 50_000):
        exact = []
        for n_columns, n_blobs in product((2, 4, 16, 64), (2, 3, 6, 10, 20, 35)):
            fractions = rng.uniform(1, 3, n_blobs)
            sizes = (n_rows * fractions / fractions.sum()).astype(int)
            if sizes.min() >= 20:
                centers = rng.normal(size=(n_blobs, n_columns))
                centers *= 10 / pdist(centers).min()
                X = make_blobs(sizes, centers=centers, random_state=0)[0]
                exact.append(_fit_atlas(X).n_clusters_ == n_blobs)
        rows.append([f"{n_rows:,}", f"{sum(exact)} of {len(exact)}"])
    print_table(["Rows", "Exact count"], rows)


def print_rare_groups(n_rows: int = 5_000_000, n_rare: int = 1000) -> None:
    """The rare rows are a copy of one population, shifted in four columns."""
    rows = []
    for name, make, shift in [
        ("20 Gaussians x 32, shifted by 8 spreads", lambda: make_mixture(n_rows, 32), 4.0),
        ("20 Gaussians x 8, shifted by 16 spreads", lambda: make_mixture(n_rows, 8), 8.0),
        (
            "simulated cytometry x 12, 4 markers raised",
            lambda: simulate_panel(n_rows, 12, 10).X,
            4.0,
        ),
    ]:
        X = make()
        population = np.argsort(np.linalg.norm(X[: 20 * n_rare] - X[0], axis=1))[: n_rare // 2]
        noise = X[population].std(axis=0) * np.random.default_rng(1).normal(
            size=(n_rare, X.shape[1])
        )
        X[-n_rare:] = X[population].mean(axis=0) + noise + shift * (np.arange(X.shape[1]) < 4)
        is_rare, results = np.arange(n_rows) >= n_rows - n_rare, []
        for seed in SEED_SUBSET:
            atlas = Atlas(random_state=seed).fit(X)
            cluster = np.bincount(atlas.labels_[is_rare]).argmax()
            is_rare_landmark, inside = atlas.landmark_clusters_ == cluster, atlas.labels_ == cluster
            f1 = 2 * (inside & is_rare).sum() / (inside.sum() + n_rare)
            results.append(
                [
                    f1,
                    is_rare_landmark.sum(),
                    cdist(
                        atlas.positions_[is_rare_landmark], atlas.positions_[~is_rare_landmark]
                    ).min(),
                ]
            )
        f1, n_landmarks, distances = np.transpose(results)
        rows.append(
            [name, format_scores(f1), format_scores(n_landmarks, 0), format_scores(distances, 1)]
        )
    print_table(["Background", "F1", "Landmarks", "Gap on the map"], rows)
