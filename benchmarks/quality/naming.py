"""Names from labelled rows and from marker tables, against the expert gates."""

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.harness import get_data_directory
from benchmarks.quality.sets import CYTOMETRY, GENERAL, load_set, select_available
from somscape import Atlas, Preprocessor
from somscape._base.formatting import normalize_name

_MARKER_SETS = {
    "scyan_bmmc": "labelled/bendall_marrow_basal.parquet",
    "scyan_aml": "annotation/levine32_balanced_1500.parquet",
}


def compute_macro_f1(expected: np.ndarray, actual: np.ndarray) -> float:
    """Average over the expected labels, so that "unassigned" counts as an error."""
    return f1_score(expected, actual, labels=np.unique(expected), average="macro")


def print_label_scores() -> None:
    """Train on a random half of the labelled rows, and score the other half."""
    print("| Set | somscape | Discriminant | 15 neighbours | Unassigned |\n|---|---|---|---|---|")
    for name in select_available((*CYTOMETRY, *GENERAL)):
        data = load_set(name)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(data.labels >= 0))
        train, test = np.array_split(rows, 2)
        X, labels = data.euclidean, data.labels.astype(str)
        atlas = Atlas(n_references=0).fit(X[train]).fit_labels(X[train], labels[train])
        predictions = [atlas.annotate(X[test])["population"].to_numpy(str)]
        for peer in (LinearDiscriminantAnalysis(), KNeighborsClassifier(15, algorithm="brute")):
            predictions.append(peer.fit(X[train], labels[train]).predict(X[test]))
        scores = " | ".join(f"{compute_macro_f1(labels[test], p):.4f}" for p in predictions)
        print(f"| `{name}` | {scores} | {np.mean(predictions[0] == 'unassigned'):.2%} |")


def print_omitted_populations() -> None:
    """Train without each population in turn, and count its rows that are unassigned."""
    for name in select_available(("flowsom_spleen", "multicentre_cytof", "hipc_tcell_1369")):
        data = load_set(name).subsample(10_000)
        atlas, fractions = Atlas(n_references=0).fit(data.X), []
        for label in range(data.n_populations):
            is_omitted = data.labels == label
            named = atlas.fit_labels(data.X, np.where(is_omitted, -1, data.labels))
            fractions.append(np.mean(named.annotate(data.X[is_omitted]).population == "unassigned"))
        print(f"`{name}`:", ", ".join(f"{fraction:.0%}" for fraction in sorted(fractions)))


def print_marker_table_scores() -> None:
    """Fit to all rows without their labels, and score those of the listed populations."""
    if (directory := get_data_directory()) is None:
        return
    print("| Table | Accuracy | Macro F1 | Unassigned |\n|---|---|---|---|")
    for name, path in _MARKER_SETS.items():
        table, frame = directory / "annotation" / f"{name}.csv", pd.read_parquet(directory / path)
        markers = pd.read_csv(table, index_col=0)
        X = np.arcsinh(frame[markers.columns] / 5)
        preprocessor = Preprocessor(transformation="none", scale=False)
        atlas = Atlas(preprocessor=preprocessor, n_references=0).fit(X).fit_marker_table(X, table)
        actual = atlas.annotate(X)["population"].map(normalize_name).to_numpy(str)
        expected = frame["label"].map(normalize_name).to_numpy(str)
        is_scored = np.isin(expected, markers.index.map(normalize_name))
        is_scored &= ~np.asarray(frame.get("multi_gate", False))
        expected, actual = expected[is_scored], actual[is_scored]
        print(
            f"| `{name}.csv` | {np.mean(expected == actual):.3f} | "
            f"{compute_macro_f1(expected, actual):.3f} | {np.mean(actual == 'unassigned'):.2%} |"
        )
