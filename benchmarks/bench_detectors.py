"""NoveltyDetector beside IsolationForest; DriftDetector and `somscape watch` beside river."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from river.drift import ADWIN
from sklearn.ensemble import IsolationForest

from benchmarks.harness import THREADS, Result, make_mixture, measure_seconds
from benchmarks.quality_detectors import find_river_alarms
from somscape import DriftDetector, NoveltyDetector
from somscape.workflows.watch import WatchOptions, watch_stream


def fit_and_score(model, X):
    flagged = np.mean(model.fit(X).predict(X) == -1)
    assert flagged < 0.2


def benchmark_novelty():
    from joblib import parallel_config

    for n_rows, n_columns, target in [(10**6, 32, 10), (10**6, 3, None), (50_000, 384, None)]:
        X = make_mixture(n_rows, n_columns)
        seconds = measure_seconds(partial(fit_and_score, NoveltyDetector(n_jobs=THREADS), X))
        with parallel_config("threading", n_jobs=THREADS):  # Its scoring ignores its own n_jobs.
            forest = IsolationForest(n_jobs=THREADS, random_state=0)
            peer_seconds = measure_seconds(
                lambda X=X, forest=forest: forest.fit(X).score_samples(X), warm_up=False
            )
        job = f"`NoveltyDetector` fit + score, {n_rows:,} x {n_columns}"
        yield Result(job, seconds, "IsolationForest", peer_seconds, target)

    X = make_mixture(10**6, 32)
    detector = NoveltyDetector(n_jobs=THREADS).fit(X)
    for n_rows in (1, 100, 10_000, 10**6):
        for name in ("predict", "explain"):
            call = partial(getattr(detector, name), X[:n_rows])
            yield Result(f"`NoveltyDetector.{name}`, {n_rows:,} x 32", measure_seconds(call))
        call = partial(NoveltyDetector(n_jobs=THREADS).fit(X).partial_fit, X[:n_rows])
        yield Result(f"`NoveltyDetector.partial_fit`, {n_rows:,} x 32", measure_seconds(call))
    centroid = NoveltyDetector("centroid", n_jobs=THREADS)
    job = '`NoveltyDetector("centroid")` fit + score, 100,000 x 32'
    yield Result(job, measure_seconds(partial(fit_and_score, centroid, X[:100_000])))


def benchmark_drift():
    for n_columns in (8, 32):
        X = make_mixture(10**6, n_columns).astype(np.float64)
        detector = DriftDetector(n_jobs=THREADS)
        job = f"`DriftDetector.fit`, 10,000 x {n_columns}"
        yield Result(job, measure_seconds(partial(detector.fit, X[:10_000])))
        rows, job = iter(X), "`DriftDetector.update`"
        seconds = measure_seconds(
            lambda rows=rows, update=detector.update: update(next(rows)), 2001
        )
        yield Result(f"{job}, one row of {n_columns}", seconds, target=20e-6)
        for n_rows in (100, 10**6):
            seconds = measure_seconds(partial(detector.update, X[:n_rows]))
            target = 1 if n_rows == 10**6 else None
            yield Result(f"{job}, {n_rows:,} x {n_columns}", seconds, target=target)
        seconds = measure_seconds(partial(detector.update, X[:10_000]))
        peer_seconds = measure_seconds(lambda X=X: list(find_river_alarms(ADWIN, X[:10_000])))
        yield Result(f"{job}, 10,000 x {n_columns}", seconds, "ADWIN on each column", peer_seconds)


def benchmark_watch():
    table = pd.DataFrame(make_mixture(110_000, 8).round(4), columns=list("abcdefgh"))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        DriftDetector().fit(table[:10_000]).save(directory / "model")
        table[10_000:].to_csv(directory / "CSV", index=False)
        table[10_000:].to_json(directory / "JSON Lines", orient="records", lines=True)
        for file_format in ("CSV", "JSON Lines"):
            call = partial(
                watch_stream,
                directory / "model",
                directory / file_format,
                WatchOptions(follow=False),
            )
            yield Result(
                f"`watch`, 100,000 x 8 in {file_format}, once started",
                measure_seconds(partial(call, len)),
            )


def run():
    for part in (benchmark_novelty, benchmark_drift, benchmark_watch):
        yield from part()
