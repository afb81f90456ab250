"""Each row's 15 nearest neighbors at a recall of .95, beside pynndescent and faiss.

Every time includes building the index. A peer is timed once, with the cheapest setting that
reaches the recall. SOMSCAPE_BENCH_ROWS changes the row count from a million.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from sklearn.neighbors import NearestNeighbors

from benchmarks.harness import THREADS, Result, make_mixture
from benchmarks.quality.sets import simulate_panel
from somscape import find_neighbors

K, RECALL, QUERY_COUNT = 15, 0.95, 1000
ROW_COUNT = int(os.environ.get("SOMSCAPE_BENCH_ROWS", 1_000_000))


@cache
def make_rows() -> np.ndarray:
    return make_mixture(ROW_COUNT, 32, max(ROW_COUNT // 50_000, 1))


def search_exactly(X: np.ndarray) -> np.ndarray:
    return NearestNeighbors(algorithm="brute").fit(X).kneighbors(X[:QUERY_COUNT], K + 1)[1][:, 1:]


def compute_recall(indices: np.ndarray, expected: np.ndarray) -> float:
    """Score the first rows of `indices`, which may begin with each row itself."""
    return (indices[:QUERY_COUNT, : K + 1, None] == expected[:, None]).any(axis=1).mean()


def time_search(search: Callable[[], np.ndarray], expected: np.ndarray) -> tuple[float, float]:
    start, indices = time.perf_counter(), search()
    return time.perf_counter() - start, compute_recall(indices, expected)


def time_somscape(X: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    find_neighbors(X[:5000], K)
    return time_search(lambda: find_neighbors(X, K, n_jobs=THREADS)[0], expected)


@cache
def measure_baseline() -> tuple[np.ndarray, float, float]:
    expected = search_exactly(make_rows())
    return expected, *time_somscape(make_rows(), expected)


def make_result(peer: str, peer_seconds: float, peer_recall: float) -> Result:
    _, seconds, recall = measure_baseline()
    note = f"recall {recall:.3f}; the peer's {peer_recall:.3f}"
    return Result(f"`find_neighbors`, {ROW_COUNT:,} x 32", seconds, peer, peer_seconds, 2, note)


def run() -> Iterator[Result]:
    for part in time_pynndescent, time_faiss_ivf, time_faiss_hnsw, time_other_inputs:
        yield from part()


def time_pynndescent() -> Iterator[Result]:
    from pynndescent import NNDescent

    X, expected = make_rows(), measure_baseline()[0]
    NNDescent(X[:5000], n_jobs=THREADS)
    for degree in 30, 36, 48:
        seconds, recall = time_search(
            lambda k=degree: NNDescent(X, n_neighbors=k, n_jobs=THREADS).neighbor_graph[0], expected
        )
        if recall >= RECALL - 0.005:
            break
    yield make_result(f"pynndescent, {degree} neighbors", seconds, recall)


def time_faiss_ivf() -> Iterator[Result]:
    list_count = 4 * math.isqrt(ROW_COUNT)
    yield _time_faiss(f"IVF{list_count},Flat", "nprobe")


def time_faiss_hnsw() -> Iterator[Result]:
    yield _time_faiss("HNSW24", "efSearch")


def _time_faiss(description: str, parameter: str) -> Result:
    """Time the build and the search, but not the tuning of `parameter` between them."""
    import faiss

    faiss.omp_set_num_threads(THREADS)
    X, expected = make_rows(), measure_baseline()[0]
    start, index = time.perf_counter(), faiss.index_factory(X.shape[1], description)
    if parameter == "nprobe":
        index.cp.max_points_per_centroid, index.cp.niter = 40, 5
    index.train(X)
    index.add(X)
    build_seconds = time.perf_counter() - start
    for value in np.geomspace(4, 1024, 60).astype(int).tolist():
        faiss.ParameterSpace().set_index_parameter(index, parameter, value)
        if compute_recall(index.search(X[:QUERY_COUNT], K + 1)[1], expected) >= RECALL:
            break

    # Sorted by their coarse cell, consecutive queries read the same memory.
    def search() -> np.ndarray:
        cells = faiss.Kmeans(X.shape[1], 256, niter=2)
        cells.train(X[:10_000])
        order = cells.assign(X)[1].argsort(kind="stable")
        return index.search(X[order], K + 1)[1][order.argsort()]

    seconds, recall = time_search(search, expected)
    return make_result(f"faiss {description}, {parameter} {value}", build_seconds + seconds, recall)


def time_other_inputs() -> Iterator[Result]:
    for job, make_input in [
        ("1M x 3", lambda: make_mixture(1_000_000, 3)),
        ("200k x 32, simulated cytometry", lambda: simulate_panel(200_000, 32, 24).X),
        ("50k x 384", lambda: make_mixture(50_000, 384)),
        ("10k x 50, float64", lambda: make_mixture(10_000, 50).astype(float)),
    ]:
        seconds, recall = time_somscape(X := make_input(), search_exactly(X))
        yield Result(f"`find_neighbors`, {job}", seconds, note=f"recall {recall:.3f}")
