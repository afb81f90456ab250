"""The search at other sizes and in other forms of input, where a tuned path tends to be slow."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse

import somscape
from benchmarks.bench_landmarks import fit_centers, search_with_faiss, time_search
from benchmarks.harness import THREADS, Result, make_mixture, measure_interleaved, measure_seconds

CONVERTERS = {
    "float64": np.float64,
    "Fortran order": np.asfortranarray,
    "a DataFrame": lambda X: pd.DataFrame(dict(enumerate(X.T))),
}


def run() -> Iterator[Result]:
    for n_rows, n_columns, n_landmarks in [
        (500_000, 3, 77),
        (200_000, 50, 333),
        (50_000, 384, 501),
        (10_000, 2000, 255),
    ]:
        X = make_mixture(n_rows, n_columns)
        landmarks, name = fit_centers(X, n_landmarks), f"{n_rows:,} x {n_columns} x {n_landmarks}"
        yield time_search(name, X, landmarks, 1, 2)
        yield time_search(name, X, landmarks, 10, 8 if n_columns <= 128 else 4)

    X = make_mixture(500_000, 32)
    model = somscape.OnlineKMeans(256, n_jobs=THREADS).fit(X)
    landmarks = model.cluster_centers_.astype(np.float32)
    for name, convert in CONVERTERS.items():
        rows = convert(X)
        seconds, peer = measure_interleaved(
            partial(somscape.nearest, rows, landmarks, n_jobs=THREADS),
            partial(search_with_faiss, rows, landmarks, 1),
        )
        yield Result(f"`nearest`, 500,000 x 32 x 256, {name}", seconds, "faiss", peer, 2)
    sparse = scipy.sparse.random_array(
        (20_000, 2000), density=0.02, format="csr", dtype="f4", rng=0
    )
    seconds = measure_seconds(partial(somscape.nearest, sparse, sparse[:256], n_jobs=THREADS))
    yield Result("`nearest`, 20,000 x 2000 x 256, sparse with 2% filled", seconds)

    positions = np.random.default_rng(0).random((256, 2)) * 16
    for n_rows in (1, 100, 10_000):
        rows, name = X[:n_rows], f"{n_rows:,} x 32 x 256"
        peer = measure_seconds(partial(search_with_faiss, rows, landmarks, 1), 51)
        seconds = measure_seconds(partial(somscape.nearest, rows, landmarks, n_jobs=THREADS), 51)
        yield Result(f"`nearest`, {name}", seconds, "faiss", peer)
        seconds = measure_seconds(partial(model.predict, rows), 51)
        yield Result(f"`OnlineKMeans.predict`, {name}", seconds, "faiss", peer)
        yield Result(
            f"`project`, {name}",
            measure_seconds(partial(somscape.project, rows, landmarks, positions), 51),
        )
        yield Result(
            f"`OnlineKMeans.partial_fit`, {name}",
            measure_seconds(partial(model.partial_fit, rows), 51),
        )
    yield Result(
        "`som_step`, 100 steps, 32 x 256",
        measure_seconds(partial(somscape.som_step, X, landmarks, positions), 51),
    )
