"""How well the detectors detect, beside their peers: `python -m benchmarks.quality_detectors`."""

import argparse
import json
import logging
from functools import partial

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import get_data_directory, make_mixture
from somscape import Atlas, DriftDetector, NoveltyDetector

RUN_LENGTH = 10_000


def compute_novelty_aucs(directory, make_model, contaminated=False):
    """Return each set's ROC AUC over three splits, trained on half of its normal (or all) rows."""
    aucs = {}
    for path in sorted((directory / "anomaly").glob("*.parquet")):
        table = pd.read_parquet(path)
        labels, values = table.pop("label").to_numpy(), []
        for seed in range(3):
            eligible = np.flatnonzero((labels == 0) | contaminated)
            training = np.random.default_rng(seed).permutation(eligible)[: len(eligible) // 2]
            test = np.setdiff1d(np.arange(len(labels)), training)
            X = StandardScaler().fit(table.iloc[training]).transform(table)
            scores = _compute_scores(make_model(seed).fit(X[training]), X[test])
            values.append(roc_auc_score(labels[test], scores))
        aucs[path.stem] = np.mean(values)
    return aucs


def _compute_scores(model, X):
    if isinstance(model, NearestNeighbors):
        return model.kneighbors(X)[0][:, -1]
    return model.novelty(X) if isinstance(model, Atlas) else -model.score_samples(X)


def report_novelty():
    def make_detector(seed, **settings):
        return NoveltyDetector(random_state=seed, **settings)

    models = {
        "NoveltyDetector()": make_detector,
        "rare_share=0.1": partial(make_detector, rare_share=0.1),
        "method='centroid'": partial(make_detector, method="centroid"),
        "Atlas().novelty": lambda seed: Atlas(
            n_references=0, compute_labels=False, random_state=seed
        ),
        "5th nearest neighbour": lambda seed: NearestNeighbors(n_neighbors=5),
        "IsolationForest": lambda seed: IsolationForest(random_state=seed),
    }
    print("| Mean ROC AUC | Clean | Anomalies left in |\n|---|---|---|")
    for name, make in models.items():
        means = [
            np.mean([*compute_novelty_aucs(get_data_directory(), make, contaminated).values()])
            for contaminated in (0, 1)
        ]
        print(f"| {name} | {means[0]:.3f} | {means[1]:.3f} |", flush=True)


def report_false_alarms():
    """Train on some ordinary rows of each kind, and count the flags among 100,000 others."""
    shape = 110_000, 8
    generators = {
        "Gaussian, 2 columns": lambda rng: rng.normal(size=(shape[0], 2)),
        "20 groups, 32 columns": lambda rng: make_mixture(shape[0], 32, seed=rng),
        "20 groups, 384 columns": lambda rng: make_mixture(shape[0], 384, seed=rng),
        "Heavy tails (Student's t, 2 degrees), 8 columns": lambda rng: rng.standard_t(2, shape),
        "Counts (Poisson, mean 1), 8 columns": lambda rng: rng.poisson(1, shape),
        "Yes or no, 8 columns": lambda rng: rng.integers(2, size=shape),
    }
    print("| Rows | 1,000 to train on | 10,000 |\n|---|---|---|")
    for name, make in generators.items():
        rates = {1000: [], 10_000: []}
        for X in (make(np.random.default_rng(seed)) for seed in range(5)):
            for n_rows, values in rates.items():
                values.append(np.mean(NoveltyDetector().fit(X[:n_rows]).predict(X[10_000:]) < 0))
        cells = [f"{min(values):.1%} to {max(values):.1%}" for values in rates.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def make_stream(rng, n_rows, n_columns, correlation=0.0):
    """Return Gaussian rows of unit spread, each with this correlation to the one before."""
    noise = rng.standard_normal((n_columns, n_rows + 300), dtype=np.float32)
    rows = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise)
    return rows.T[300:].astype(np.float32, order="C")


def report_run_lengths():
    print("| Columns | Autocorrelation | Reference | Rows per alarm | Range of 20 references |")
    print("|---" * 5 + "|")
    cases = [(d, rho, n) for d in (1, 8, 32) for rho in (0, 0.5, 0.9) for n in (2000, 20_000)]
    for n_columns, correlation, n_reference in cases:
        counts = []
        for seed in range(20):
            rng = np.random.default_rng([seed, n_columns])
            detector = DriftDetector().fit(make_stream(rng, n_reference, n_columns, correlation))
            detector.update(make_stream(rng, 300_000, n_columns, correlation))
            counts.append(len(detector.episodes_))
        mean, low, high = 300_000 / np.maximum([np.mean(counts), max(counts), min(counts)], 1)
        cells = n_columns, correlation, n_reference, f"{mean:,.0f}", f"{low:,.0f} to {high:,.0f}"
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _correlate_columns(X):
    return np.column_stack([X[:, 0], 0.9 * X[:, 0] + np.sqrt(0.19) * X[:, 1], X[:, 2:]])


#: Changes to rows of 8 independent columns.
CHANGES = {
    "One column shifts by 0.5": lambda X: X + 0.5 * np.eye(8)[0],
    "One column shifts by 1": lambda X: X + np.eye(8)[0],
    "One column shifts by 3": lambda X: X + 3 * np.eye(8)[0],
    "All columns shift by 0.25": lambda X: X + 0.25,
    "All spreads grow by a quarter": lambda X: X * 1.25,
    "Two columns come to correlate": _correlate_columns,
}


def print_delays(detectors, n_ordinary):
    """Print the median rows from a change, which follows ordinary rows, to the first alarm."""
    print(f"| Median delay | {' | '.join(detectors)} |\n{'|---' * (len(detectors) + 1)}|")
    for name, change in CHANGES.items():
        runs = [make_stream(np.random.default_rng([1, seed]), 2400, 8) for seed in range(40)]
        runs = [np.vstack([X[:n_ordinary], change(X[n_ordinary:])], dtype=X.dtype) for X in runs]
        cells = []
        for first_alarm in detectors.values():
            delays = np.array([first_alarm(X) for X in runs]) + 1 - n_ordinary
            median = np.median(delays[delays > 0])
            cells.append(f"{median:.0f}" if median <= 2000 else "over 2000")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def make_alarm_finder(reference, window, run_length=RUN_LENGTH):
    state = DriftDetector(window, run_length).fit(reference).to_state()
    return lambda X: np.append(DriftDetector.from_state(state).update(X), True).argmax()


def find_river_alarms(make, X):
    """Yield the rows at which any column's own detector raises an alarm; then all start afresh."""
    detectors = [make() for _ in X.T]
    for index, row in enumerate(X.tolist()):
        for detector, value in zip(detectors, row, strict=True):
            detector.update(value)
        if any(detector.drift_detected for detector in detectors):
            yield index
            detectors = [make() for _ in X.T]


def tune_river_detector(make, low, high):
    """Find by bisection the setting at which a river detector has our run length on 8 columns."""
    X = make_stream(np.random.default_rng(2), 10 * RUN_LENGTH, 8)
    for _ in range(7):
        middle = (low * high) ** 0.5
        too_many = sum(1 for _ in find_river_alarms(partial(make, middle), X)) > 10
        low, high = (middle, high) if too_many else (low, middle)
    return partial(make, high)


def report_delays():
    from river.drift import ADWIN, PageHinkley

    reference = make_stream(np.random.default_rng(0), 10_000, 8)

    def make_river_finder(make):
        return lambda X: next(find_river_alarms(make, X), len(X))

    detectors = {
        "DriftDetector()": make_alarm_finder(reference, 200),
        "window=50": make_alarm_finder(reference, 50),
        "ADWIN": make_river_finder(
            tune_river_detector(lambda rarity: ADWIN(delta=1 / rarity), 1.01, 1e4)
        ),
        "PageHinkley": make_river_finder(
            tune_river_detector(lambda threshold: PageHinkley(threshold=threshold), 50, 1000)
        ),
    }
    print_delays(detectors, 400)


def report_delays_beside_alibi():
    """Needs alibi-detect and PyTorch, whose calibration is only practical for short runs."""
    import torch
    from alibi_detect.cd import MMDDriftOnline

    torch.manual_seed(0)
    reference = make_stream(np.random.default_rng(0), 1000, 8)
    online = MMDDriftOnline(reference, 500, 50, backend="pytorch", n_bootstraps=5000, verbose=False)

    def find_alibi_alarm(X):
        online.reset_state()
        return next((i for i, x in enumerate(X) if online.predict(x)["data"]["is_drift"]), len(X))

    detectors = {
        "DriftDetector": make_alarm_finder(reference, 50, 500),
        "MMDDriftOnline": find_alibi_alarm,
    }
    for name, first_alarm in detectors.items():
        lengths = [
            first_alarm(make_stream(np.random.default_rng([3, i]), 5000, 8)) for i in range(40)
        ]
        print(f"{name}: mean run length {np.mean(lengths):.0f}")
    print_delays(detectors, 100)


def _describe_alarms(flags, starts, inside):
    """Compare flagged rows and the starts of alarms with the rows inside labelled windows."""
    windows = np.flatnonzero(np.diff(inside, prepend=0, append=0)).reshape(-1, 2)
    n_detected = sum(flags[start:end].any() for start, end in windows)
    return (
        f"{n_detected} of {len(windows)} windows met, "
        f"{np.sum(~inside[starts])} of {len(starts)} alarms "
        f"outside them, {flags[~inside].mean():.0%} of other rows flagged"
    )


def report_real_streams():
    from river.drift import ADWIN

    directory = get_data_directory() / "streams"
    for path in sorted(directory.glob("*.parquet")):
        table = pd.read_parquet(path)
        has_windows = path.name in json.loads((directory / "nab_windows.json").read_text())
        labels = table["label"].to_numpy(bool) & has_windows
        table = table.drop(columns=["label", "timestamp", "part"], errors="ignore")
        n_reference = int(labels.argmax()) if has_windows else 4000
        reference, stream, inside = table[:n_reference], table[n_reference:], labels[n_reference:]

        print(f"\n{path.stem}: {n_reference} + {len(stream)} rows")
        for lags in (0, 48) if has_windows else (0,):
            detector = DriftDetector(lags=lags).fit(reference)
            scores, flags = detector.novelty(stream)[48:], detector.update(stream)
            starts = [episode.start for episode in detector.episodes_]
            print(f"lags={lags}: {_describe_alarms(flags, starts, inside)}")
            print(f"  {np.mean(scores[~inside[48:]] > 1):.0%} of other rows are novel")
            if has_windows:
                print(f"  novelty AUC {roc_auc_score(inside[48:], scores):.2f}")
            for start, _, _, columns in detector.episodes_[-3:]:
                print(f"  row {n_reference + start}: {', '.join(columns)}")
        scaled = StandardScaler().fit(reference).transform(table)
        alarms = [
            row - n_reference for row in find_river_alarms(ADWIN, scaled) if row >= n_reference
        ]
        print(f"ADWIN: {_describe_alarms(np.isin(np.arange(len(stream)), alarms), alarms, inside)}")


def main():
    parts = (
        report_novelty,
        report_false_alarms,
        report_run_lengths,
        report_delays,
        report_real_streams,
        report_delays_beside_alibi,
    )
    parts = {part.__name__.removeprefix("report_"): part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(parts)}; by default all but the last"
    )
    logging.getLogger("somscape").setLevel(logging.ERROR)
    for name in parser.parse_args().names or list(parts)[:-1]:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
