"""Batch correction beside harmonypy and cycombinepy, and the group tests that follow it."""

import logging
from functools import partial

import numpy as np
import pandas as pd

import somscape
from benchmarks.harness import THREADS, get_data_directory
from benchmarks.quality import batch_sets


def correct_with_somscape(X: np.ndarray, batches: np.ndarray, **design: np.ndarray) -> np.ndarray:
    return somscape.BatchCorrector(n_jobs=THREADS).fit_transform(X, batches, **design)


def correct_with_harmony(X: np.ndarray, batches: np.ndarray) -> np.ndarray:
    from harmonypy import run_harmony

    table = pd.DataFrame({"batch": batches.astype(str)})
    return np.asarray(run_harmony(X, table, "batch", verbose=False, ncores=THREADS).Z_corr)


def correct_with_cycombine(X: np.ndarray, batches: np.ndarray) -> np.ndarray:
    from anndata import AnnData
    from cycombinepy import batch_correct

    adata = AnnData(X.copy(), pd.DataFrame({"batch": batches.astype(str)}).rename(index=str))
    batch_correct(adata, markers=list(adata.var_names))
    return np.asarray(adata.layers["cycombine_corrected"])


def print_batch_scores() -> None:
    data = get_data_directory()
    assert data is not None, "SOMSCAPE_TEST_DATA must name the directory of public data sets."
    scorers = [
        batch_sets.score_replicates,
        batch_sets.score_validation,
        batch_sets.score_cell_lines,
        batch_sets.score_mixing,
        batch_sets.score_simulated,
    ]
    from_controls = partial(batch_sets.score_validation, controls=True)
    for name, correct, extra in [
        ("None", lambda X, _: X, []),
        ("somscape", correct_with_somscape, [from_controls]),
        ("harmonypy", correct_with_harmony, []),
        ("cycombinepy", correct_with_cycombine, []),
    ]:
        scores = (item for score in scorers + extra for item in score(correct, data).items())
        print(f"{name}:", "; ".join(f"{key} {value:.3f}" for key, value in scores), flush=True)


def simulate_study(
    seed: int, effect: float, has_batch_effects: bool
) -> tuple[dict[str, np.ndarray], list[str], list[int]]:
    """Return 24 samples in 4 batches of unequal mix. `effect` shifts the cases' last column."""
    rng = np.random.default_rng(seed)
    centers = np.c_[6 * np.eye(6), np.zeros((6, 2))]
    batches = np.repeat(range(4), 6).tolist()
    groups = ["case" if i < count else "control" for count in (1, 2, 4, 5) for i in range(6)]
    shifts, gains = rng.normal(0, 0.6, (4, 8)), rng.lognormal(0, 0.1, (4, 8))
    samples = {}
    for index, (batch, group) in enumerate(zip(batches, groups, strict=True)):
        labels = rng.choice(6, 1500, p=rng.dirichlet(np.full(6, 15)))
        X = (centers + rng.normal(0, 0.1, centers.shape))[labels] + rng.normal(size=(1500, 8))
        X[:, -1] += effect * (group == "case")
        samples[f"s{index:02}"] = X * gains[batch] + shifts[batch] if has_batch_effects else X
    return samples, groups, batches


def print_false_discovery_rates(study_count: int = 25) -> None:
    """Print the mean fraction of discoveries that are false, at q <= .05, and the power."""
    logging.getLogger("somscape").setLevel(logging.ERROR)
    for effect in (0, 0.3):
        for case in ("no batch effect", "corrected", "protected"):
            rates = []
            for seed in range(study_count):
                samples, groups, batches = simulate_study(seed, effect, case != "no batch effect")
                atlas = somscape.Atlas(64, 6, n_references=0, compute_labels=False, n_jobs=1)
                design = {
                    "corrected": {"batches": batches},
                    "protected": {"batches": batches, "groups": groups},
                }
                atlas.fit(samples, **design.get(case, {}))
                result = somscape.compare(samples, atlas, groups=groups, batches=batches, n_jobs=1)
                table = result.differential
                is_true = ((table["measure"] == "x7") & (effect > 0)).to_numpy()
                is_found = (table["q"] <= 0.05).to_numpy()
                false_fraction = (is_found & ~is_true).sum() / max(is_found.sum(), 1)
                rates.append([false_fraction, (is_found & is_true).sum() / max(is_true.sum(), 1)])
            fdr, power = np.mean(rates, axis=0)
            print(
                f"effect {effect}, {case}: FDR {fdr:.3f}, power {power:.2f}",
                flush=True,
            )
