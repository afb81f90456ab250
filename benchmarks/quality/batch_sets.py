"""Data sets with batch effects, and the scores of a correction on each."""

from collections.abc import Callable
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import wasserstein_distance

import somscape

#: Returns corrected rows for `(X, batches)` and the keywords `controls` and `groups`.
type Method = Callable[..., np.ndarray]


def compute_emd(pairs: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """Return the Wasserstein distance, averaged over columns and pairs."""
    columns = [pair for a, b in pairs for pair in zip(a.T, b.T, strict=True)]
    return float(np.mean([wasserstein_distance(a, b) for a, b in columns]))


def compute_gap(X: np.ndarray, mask: np.ndarray) -> float:
    return float(np.linalg.norm(X[mask].mean(axis=0) - X[~mask].mean(axis=0)))


def score_replicates(correct: Method, data: Path) -> dict[str, float]:
    table = pd.read_parquet(data / "batch/shaham_two_days.parquet")
    X = np.arcsinh(table.filter(regex=r"^m\d").to_numpy(np.float32) / 5)
    Z, days = correct(X, table["day"].to_numpy()), table["day"].to_numpy()
    samples = table.groupby(["person", "condition"]).indices.values()
    pairs = [(Z[rows[days[rows] == 1]], Z[rows[days[rows] == 2]]) for rows in samples]
    return {"replicates' EMD": compute_emd(pairs)}


def score_validation(correct: Method, data: Path, *, controls: bool = False) -> dict[str, float]:
    directory = data / "study/cytonorm_batches"
    sheet = pd.read_csv(directory / "samples.csv")
    channels = (data / "batch/cytonorm_reference/coding_detectors.txt").read_text().split()
    files = [somscape.read(directory / name).to_numpy(channels) for name in sheet["file"]]
    rows = sheet.loc[sheet.index.repeat(list(map(len, files)))]
    X, batches = np.arcsinh(np.concatenate(files) / 5), rows["batch"].to_numpy()
    is_control = (rows["role"] == "train").to_numpy()
    Z = correct(X, batches, **({"controls": is_control} if controls else {}))
    validation = [Z[~is_control & (batches == batch)] for batch in np.unique(batches)]
    name = "validation EMD" + ", from controls" * controls
    return {name: compute_emd(list(combinations(validation, 2)))}


def score_cell_lines(correct: Method, data: Path) -> dict[str, float]:
    table = pd.read_parquet(data / "rna/cell_lines.parquet")
    X, is_jurkat = table.filter(regex=r"^X").to_numpy(np.float32), table["cell_type"] == "jurkat"
    labels, Z = is_jurkat.to_numpy(), correct(X, table["dataset"].to_numpy())
    votes = labels[somscape.nearest(Z, Z, 16)[0][:, 1:]].mean(axis=1) > 0.5
    mixing = [compute_mixing(Z[mask], table["dataset"][mask]) for mask in (labels, ~labels)]
    return {
        "gap kept": compute_gap(Z, labels) / compute_gap(X, labels),
        "label accuracy": float((votes == labels).mean()),
        "mixing within a line": float(np.mean(mixing)),
    }


def compute_mixing(Z: np.ndarray, batches: np.ndarray) -> float:
    """Return the fraction of 30 neighbors from another batch, over that of a perfect mixture."""
    rows = np.random.default_rng(0).permutation(len(Z))[:8000]
    codes = pd.factorize(batches)[0][rows]
    neighbors = somscape.nearest(Z[rows], Z[rows], 31)[0][:, 1:]
    expected = 1 - np.sum((np.bincount(codes) / len(codes)) ** 2)
    return float((codes[neighbors] != codes[:, None]).mean() / expected)


def score_mixing(correct: Method, data: Path) -> dict[str, float]:
    arrays = np.load(data / "rna/ircolitis_cd8.npz")
    X, batches = arrays["X"].astype(np.float32), arrays["batch"]
    Z = correct(X, batches)
    rows = np.flatnonzero(batches == pd.Series(batches).mode()[0])[:4000]
    before, after = (somscape.nearest(A[rows], A[rows], 31)[0][:, 1:] for A in (X, Z))
    retained = (before[:, :, None] == after[:, None]).any(axis=2).mean()
    return {"mixing": compute_mixing(Z, batches), "neighbors kept": float(retained)}


def score_simulated(correct: Method, data: Path, seed: int = 0) -> dict[str, float]:
    """Distort real cells in four batches of unequal composition; one alone has a population."""
    table = pd.read_parquet(data / "labelled/bendall_marrow_basal.parquet").dropna()
    rng = np.random.default_rng(seed)
    X, labels = table.iloc[:, :13].to_numpy(np.float32), pd.factorize(table["label"])[0]
    X = np.arcsinh(X / 5) if X.max() > 50 else X
    unique = np.argsort(-np.bincount(labels))[2]
    weights = rng.lognormal(0, 1, (labels.max() + 1, 4))
    weights[unique] = [1, 0, 0, 0]
    cumulative = np.cumsum(weights / weights.sum(axis=1, keepdims=True), axis=1)[labels]
    batches = (rng.random((len(X), 1)) > cumulative[:, :3]).sum(axis=1)
    gains = rng.lognormal(0, 0.4, (4, X.shape[1]))
    gains /= np.exp(np.log(gains).mean(axis=0))
    distorted = np.arcsinh(np.sinh(X) * gains[batches]).astype(np.float32)
    Z = correct(distorted, batches)

    def compute_error(A: np.ndarray) -> float:
        return float(np.abs(A - X - np.median(A - X, axis=0)).mean())

    centers = np.array([X[labels == label].mean(axis=0) for label in range(labels.max() + 1)])
    neighbor = np.argsort(np.linalg.norm(centers - centers[unique], axis=1))[1]
    pair = np.isin(labels, [unique, neighbor])
    is_unique = labels[pair] == unique
    return {
        "error left": compute_error(Z) / compute_error(distorted),
        "lone population's gap": compute_gap(Z[pair], is_unique) / compute_gap(X[pair], is_unique),
    }
