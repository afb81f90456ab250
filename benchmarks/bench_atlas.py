"""Fitting an atlas and annotating every row, beside FlowSOM, UMAP and openTSNE."""

import io
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import pandas as pd

from benchmarks.harness import THREADS, Result, make_mixture, measure_seconds
from benchmarks.quality.sets import simulate_panel
from somscape import Atlas, load

SIZES = (1, 100, 10_000, 1_000_000)


def fit_and_annotate(X, **params) -> pd.DataFrame:
    return Atlas(n_jobs=THREADS, **params).fit(X).annotate(X)


@cache
def make_rows() -> np.ndarray:
    return make_mixture(1_000_000, 32)


def run() -> Iterator[Result]:
    for part in (
        time_flowsom,
        time_umap_100k,
        time_umap_1m,
        time_opentsne,
        time_all_references,
        time_other_inputs,
        time_single_calls,
    ):
        yield from part()


def compare_with_peer(
    X: np.ndarray, name: str, peer: Callable, target: float, repeats: int = 1, **params
) -> Result:
    import numba

    numba.set_num_threads(min(THREADS, numba.config.NUMBA_NUM_THREADS))
    peer(X[:5000])  # Compiles it.
    peer_seconds = measure_seconds(partial(peer, X), repeats, warm_up=False)
    seconds = measure_seconds(partial(fit_and_annotate, X, **params))
    job = f"`fit` + `annotate`, {len(X):,} x {X.shape[1]}{', all references' * bool(params)}"
    return Result(job, seconds, name, peer_seconds, target, "peer timed once" * (repeats == 1))


def time_flowsom() -> Iterator[Result]:
    from flowsom.models import BatchFlowSOMEstimator

    def cluster_rows(X: np.ndarray) -> np.ndarray:
        return BatchFlowSOMEstimator(n_clusters=20).fit_predict(X)

    assert fit_and_annotate(make_rows())["cluster"].nunique() == 20
    yield compare_with_peer(make_rows(), "FlowSOM, batch", cluster_rows, 2.5, repeats=3)


def run_umap(X: np.ndarray) -> np.ndarray:
    from umap import UMAP

    return UMAP(n_jobs=THREADS, compatibility_layout=False).fit_transform(X)


def time_umap_100k() -> Iterator[Result]:
    yield compare_with_peer(make_rows()[:100_000], "UMAP", run_umap, 5)


def time_umap_1m() -> Iterator[Result]:
    yield compare_with_peer(make_rows(), "UMAP", run_umap, 30)


def time_opentsne() -> Iterator[Result]:
    from openTSNE import TSNE

    X = simulate_panel(170_000, 10, 12).X
    yield compare_with_peer(X, "openTSNE", TSNE(n_jobs=THREADS).fit, 100, n_references="all")


def time_all_references() -> Iterator[Result]:
    for X, target, repeats in (simulate_panel(170_000, 10, 12).X, None, 3), (make_rows(), 20, 1):
        call = partial(fit_and_annotate, X, n_references="all")
        job = f"`fit` + `annotate`, {len(X):,} x {X.shape[1]}, all references"
        yield Result(job, measure_seconds(call, repeats, warm_up=repeats > 1), target=target)


def time_other_inputs() -> Iterator[Result]:
    X = make_rows()
    for job, rows, params in [
        ("1M x 32, no references", lambda: X, {"n_references": 0}),
        ("1M x 32, simulated cytometry", lambda: simulate_panel(1_000_000, 32, 24).X, {}),
        ("1M x 32, one Gaussian", lambda: make_mixture(1_000_000, 32, 1), {}),
        ("1M x 32, float64 in Fortran order", lambda: np.asfortranarray(X, np.float64), {}),
        ("1M x 32, DataFrame", lambda: pd.DataFrame(X).add_prefix("c"), {}),
        ("1M x 32, SOM", lambda: X, {"method": "som"}),
        ("1M x 3", lambda: make_mixture(1_000_000, 3), {}),
        ("100k x 384, cosine", lambda: make_mixture(100_000, 384), {"metric": "cosine"}),
        ("10k x 50", lambda: make_mixture(10_000, 50), {}),
        ("100 x 32", lambda: X[:100], {}),
    ]:
        seconds = measure_seconds(partial(fit_and_annotate, rows(), **params), repeats=3)
        yield Result(f"`fit` + `annotate`, {job}", seconds)


def time_single_calls() -> Iterator[Result]:
    X = make_rows()
    atlas = Atlas(n_jobs=THREADS).fit(X)
    for method in ("transform", "predict", "novelty", "annotate"):
        for n_rows in SIZES:
            seconds = measure_seconds(
                partial(getattr(atlas, method), X[:n_rows]), 5 + 200 // n_rows
            )
            target = 150e-6 if (method, n_rows) == ("transform", 1) else None
            yield Result(f"`{method}`, {n_rows:,} x 32", seconds, target=target)

    stream = Atlas(n_jobs=THREADS).partial_fit(X[:10_000])
    for n_rows in SIZES:
        seconds = measure_seconds(
            partial(stream.partial_fit, X[:n_rows]), 3 + 200 // n_rows, warm_up=False
        )
        yield Result(f"`partial_fit`, {n_rows:,} x 32", seconds)
    yield Result(
        "`partial_fit`, then `predict`",
        measure_seconds(lambda: stream.partial_fit(X[:1]).predict(X[:1])),
    )

    def save_and_load() -> None:
        atlas.save(file := io.BytesIO())
        load(file)

    yield Result("`recut`", measure_seconds(partial(atlas.recut, 30)))
    yield Result("`label`", measure_seconds(partial(atlas.label, {0: "first"})))
    yield Result("`save` + `load`", measure_seconds(save_and_load))
    yield Result("`plot`, 1M rows", measure_seconds(partial(atlas.plot, X), repeats=3))
