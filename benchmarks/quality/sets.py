"""The labelled sets that quality is measured on: public ones, scikit-learn's, and simulated."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd
from sklearn import datasets

from benchmarks.harness import get_data_directory
from somscape import Preprocessor, read

MAP_ROWS = 30_000


@dataclass(frozen=True)
class LabelledSet:
    """Rows and their populations. Rows labelled -1 are clustered and mapped but not scored."""

    X: np.ndarray
    labels: np.ndarray
    metric: str = "euclidean"
    usual_count: int = 0

    @property
    def n_populations(self) -> int:
        """The number of labels, or where those are coarse, a usual number of clusters."""
        return self.usual_count or len(np.unique(self.labels[self.labels >= 0]))

    @property
    def euclidean(self) -> np.ndarray:
        """The rows as a peer without a cosine option should get them."""
        if self.metric == "euclidean":
            return self.X
        return self.X / np.linalg.norm(self.X, axis=1, keepdims=True)

    def subsample(self, n_rows: int) -> LabelledSet:
        rows = np.random.default_rng(0).permutation(len(self.X))[:n_rows]
        return LabelledSet(self.X[rows], self.labels[rows], self.metric)


def _make_set(X, labels, metric="euclidean") -> LabelledSet:
    codes = pd.factorize(np.asarray(labels), sort=True)[0]
    return LabelledSet(np.ascontiguousarray(X, dtype=np.float32), codes, metric)


def _load_gated(name: str, sample: int | None = None) -> LabelledSet:
    metadata = json.loads((get_data_directory() / "labelled" / "sets.json").read_text())[name]
    table = pd.read_parquet(get_data_directory() / "labelled" / metadata["file"])
    if sample is not None:
        table = table[table["sample"] == sorted(set(table["sample"]))[sample]]
    X = table[metadata["features"]].to_numpy()
    if metadata["transform"]:
        X = np.arcsinh(X / metadata["transform"]["asinh"])
    labels = table["label"].astype(object)
    return _make_set(X, labels.mask(table["multi_gate"]) if "multi_gate" in table else labels)


def _load_bodenmiller(markers: tuple[str, ...] = ()) -> LabelledSet:
    """The study has no gates. These rough lineages are model-labelled, by thresholds."""
    files = sorted((get_data_directory() / "study" / "bodenmiller_bcrxl").glob("*.fcs"))
    fitted = Preprocessor().fit(data := read(files))
    X = pd.DataFrame(fitted.transform(data), columns=[fitted.titles_[c] for c in fitted.columns_])
    myeloid = (X.CD7 < 1.5) & ((X.CD33 > 1) | (X["HLA-DR"] > 2))
    gates = [X.CD20 > 2.5, myeloid, (X.CD3 > 1.5) & (X.CD4 > 2), X.CD3 > 1.5, X.CD7 > 1.5]
    labels = np.select(gates, range(5), 5)
    return replace(_make_set(X[list(markers or X)], labels), usual_count=20)


def _load_docstrings() -> LabelledSet:
    stored = np.load(get_data_directory() / "embeddings" / "docstrings_minilm.npz")
    return _make_set(stored["X"], stored["label"], "cosine")


def _load_fashion() -> LabelledSet:
    stored = np.load(get_data_directory() / "images" / "fashion_pca50.npz")
    return _make_set(stored["X"], stored["label"])


def _load_table(path: str) -> LabelledSet:
    table = pd.read_parquet(get_data_directory() / path)
    return _make_set(table.drop(columns="label"), table["label"])


def _load_digits() -> LabelledSet:
    return _make_set(*datasets.load_digits(return_X_y=True))


def _load_wine() -> LabelledSet:
    X, labels = datasets.load_wine(return_X_y=True)
    return _make_set((X - X.mean(axis=0)) / X.std(axis=0), labels)


def _sample_labels(rng, n_rows: int, n_groups: int, imbalance: float) -> np.ndarray:
    weights = rng.permutation(np.geomspace(1, imbalance, n_groups))
    return rng.choice(n_groups, n_rows, p=weights / weights.sum())


def simulate_panel(n_rows: int, n_markers: int, n_groups: int, seed: int = 0) -> LabelledSet:
    """Simulate mass cytometry: a lineage tree of populations, of sizes across two decades."""
    rng = np.random.default_rng(seed)
    levels = [np.where(rng.random(n_markers) < 0.3, rng.uniform(2, 5, n_markers), 0)]
    while len(levels) < n_groups:
        child = levels[rng.integers(len(levels))].copy()
        flipped = rng.choice(n_markers, rng.integers(1, 5), replace=False)
        child[flipped] = np.where(child[flipped] > 0, 0, rng.uniform(2, 5, len(flipped)))
        levels.append(child)
    labels = _sample_labels(rng, n_rows, n_groups, 100)
    spread = rng.uniform(0.3, 0.7, (n_groups, n_markers))[labels]
    brightness = rng.normal(0, spread) + rng.normal(0, 0.2, (n_rows, 1))
    counts = rng.poisson((5 * np.sinh(np.array(levels)[labels]) + 1) * np.exp(brightness))
    return _make_set(np.arcsinh((counts - rng.random(counts.shape)) / 5), labels)


def _make_ellipsoids() -> LabelledSet:
    """Gaussians of unequal size, spread and orientation."""
    rng = np.random.default_rng(1)
    labels = _sample_labels(rng, 30_000, 12, 30)
    shapes = rng.normal(0, 1, (12, 10, 10)) * rng.uniform(0.15, 0.5, (12, 1, 1))
    noise = np.einsum("nij,nj->ni", shapes[labels], rng.normal(size=(len(labels), 10)))
    return _make_set(rng.normal(0, 2, (12, 10))[labels] + noise, labels)


def _make_heavy_tails() -> LabelledSet:
    """Student's t with two degrees of freedom around each centre."""
    rng = np.random.default_rng(2)
    labels = _sample_labels(rng, 30_000, 8, 5)
    noise = rng.normal(size=(len(labels), 12)) / np.sqrt(rng.chisquare(2, (len(labels), 1)) / 2)
    return _make_set(rng.normal(0, 2.5, (8, 12))[labels] + noise, labels)


def _make_topics() -> LabelledSet:
    """Embeddings: topics made of subtopics, under noise that is larger than either."""
    rng = np.random.default_rng(3)
    labels = _sample_labels(rng, 10_000, 15, 8)
    subtopics = rng.normal(0, 0.8, (15, 6, 128))[labels, rng.integers(6, size=len(labels))]
    noise = rng.normal(size=(len(labels), 128)) * np.geomspace(3.5, 0.8, 128)
    return _make_set(rng.normal(0, 0.6, (15, 128))[labels] + subtopics + noise, labels, "cosine")


def _make_branches() -> LabelledSet:
    """A continuous trajectory that forks three times; each stretch has its label."""
    rng = np.random.default_rng(4)
    steps = rng.normal(0, 2, (7, 15))
    starts = np.zeros((7, 15))
    for branch in range(1, 7):
        parent = (branch - 1) // 2
        starts[branch] = starts[parent] + steps[parent]
    labels = _sample_labels(rng, 30_000, 7, 4)
    along = rng.random((len(labels), 1)) * steps[labels]
    return _make_set(starts[labels] + along + rng.normal(0, 0.5, along.shape), labels)


_LINEAGE_MARKERS = ("CD3", "CD45", "CD4", "CD20", "CD33", "CD123", "CD14", "IgM", "HLA-DR", "CD7")
SKEWED = ("shuttle", "pageblocks", "mammography", "annthyroid")
_PUBLIC: dict[str, Callable[[], LabelledSet]] = {
    "bendall_marrow_basal": partial(_load_gated, "bendall_marrow_basal"),
    "flowcap_gvhd": partial(_load_gated, "flowcap_gvhd", sample=0),
    "flowsom_spleen": partial(_load_gated, "flowsom_spleen"),
    "hipc_tcell": partial(_load_gated, "hipc_tcell"),
    "hipc_tcell_1369": partial(_load_gated, "hipc_tcell_1369"),
    "multicentre_cytof": partial(_load_gated, "multicentre_cytof", sample=0),
    "docstrings": _load_docstrings,
    "mammoth": partial(_load_table, "shapes/mammoth_10k.parquet"),
    "bodenmiller_bcrxl": _load_bodenmiller,
    "bodenmiller_lineage": partial(_load_bodenmiller, _LINEAGE_MARKERS),
    "fashion_pca50": _load_fashion,
    **{name: partial(_load_table, f"anomaly/{name}.parquet") for name in SKEWED},
}
_OTHER_SAMPLES = {
    f"{name}_{sample + 1}": partial(_load_gated, name, sample)
    for name, samples in [("flowcap_gvhd", (1, 3, 5, 7, 9)), ("multicentre_cytof", (3, 8, 14))]
    for sample in samples
}
_GENERATED: dict[str, Callable[[], LabelledSet]] = {
    "digits": _load_digits,
    "wine": _load_wine,
    "panel_12": partial(simulate_panel, 40_000, 12, 10, seed=1),
    "panel_32": partial(simulate_panel, 60_000, 32, 24, seed=2),
    "ellipsoids": _make_ellipsoids,
    "heavy_tails": _make_heavy_tails,
    "topics": _make_topics,
    "branches": _make_branches,
}
CYTOMETRY = tuple(_PUBLIC)[:6]
UNSEEN = tuple(_OTHER_SAMPLES)
GENERAL = ("docstrings", "digits", "wine")
SIMULATED = ("panel_12", "panel_32", "ellipsoids", "heavy_tails", "topics", "branches")
MAPPED = (
    "bendall_marrow_basal",
    "hipc_tcell",
    "mammoth",
    "flowsom_spleen",
    "docstrings",
    "digits",
    "panel_32",
    "branches",
)


def select_available(names: tuple[str, ...]) -> list[str]:
    """Return those of the sets that can be loaded here."""
    return [name for name in names if name in _GENERATED or get_data_directory() is not None]


@cache
def load_set(name: str) -> LabelledSet:
    return (_PUBLIC | _OTHER_SAMPLES | _GENERATED)[name]()
