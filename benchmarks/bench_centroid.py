"""KernelCentroid beside dlib's kcentroid. It needs g++, libdlib-dev and libopenblas-dev."""

import copy
import ctypes
import subprocess
import tempfile
import weakref
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

from benchmarks.harness import THREADS, Result, make_mixture, measure_interleaved, measure_seconds
from somscape import KernelCentroid, kernels

TOLERANCE = 1e-3
#: Columns, vectors, and the minimum ratio for training.
SHAPES = [(8, 64, 4), (32, 256, 20), (32, 512, 50), (3, 37, None), (384, 101, None)]


def build_dlib(directory):
    library, source = Path(directory, "dlib.so"), Path(__file__).with_name("dlib_kcentroid.cpp")
    flags = ["-O3", "-march=native", "-DNDEBUG", "-shared", "-fPIC"]
    subprocess.run(["g++", *flags, source, "-o", library, "-lopenblas"], check=True)
    dlib = ctypes.CDLL(library)
    handle, long, double = ctypes.c_void_p, ctypes.c_long, ctypes.c_double
    array = np.ctypeslib.ndpointer(np.float64, flags="C")
    dlib.create.argtypes = [double, double, long, ctypes.c_bool]
    dlib.duplicate.argtypes = dlib.destroy.argtypes = [handle]
    dlib.train.argtypes = [handle, array, long, long]
    dlib.distances.argtypes = [handle, array, long, long, array]
    dlib.create.restype = dlib.duplicate.restype = handle
    return dlib


class DlibCentroid:
    def __init__(self, dlib, handle):
        self.dlib, self.handle = dlib, handle
        weakref.finalize(self, dlib.destroy, handle)

    def __copy__(self):
        return DlibCentroid(self.dlib, self.dlib.duplicate(self.handle))

    def train(self, X):
        self.dlib.train(self.handle, X, *X.shape)

    def distance(self, X):
        out = np.empty(len(X))
        self.dlib.distances(self.handle, X, *X.shape, out)
        return out


def make_centroid(n_columns, size=10**6, oldest=False, kernel=None, **settings):
    kernel = kernel or kernels.RBF(0.1 / n_columns)
    return KernelCentroid(kernel, TOLERANCE, size, oldest, n_jobs=THREADS, **settings)


def make_centroid_pair(dlib, n_columns, size, oldest=False):
    own = make_centroid(n_columns, size, oldest)
    return own, DlibCentroid(dlib, dlib.create(own.kernel.gamma, TOLERANCE, size, oldest))


def time_training(job, centroids, X, target, peer_repeats=5):
    """Time training on copies; then both centroids have learned the rows, and must agree."""
    seconds, results = [], []

    def train(start):
        results.append(duplicate := copy.copy(start))
        duplicate.train(X)

    for side, repeats in zip(range(2), (5, peer_repeats), strict=True):
        seconds.append(measure_seconds(partial(train, centroids[side]), repeats, warm_up=side == 0))
        centroids[side] = results[-1]
    np.testing.assert_allclose(
        centroids[0].distance(X[:100]), centroids[1].distance(X[:100]), atol=1e-6
    )
    note = "" if peer_repeats > 1 else "dlib timed once"
    return Result(f"{job}, {len(X):,} rows", seconds[0], "dlib", seconds[1], target, note)


def benchmark_against_dlib(dlib, n_columns, size, target):
    shape, X = f"{n_columns} x {size}", make_mixture(210_000, n_columns).astype(np.float64)
    history, fresh = X[:200_000], X[200_000:]
    if size <= 256:  # dlib takes time in the cube of the size for each swap: minutes at 512.
        centroids = list(make_centroid_pair(dlib, n_columns, size))
        yield time_training(
            f"`train` {shape}, from empty", centroids, fresh, target, 1 if size > 64 else 5
        )

    # Both start from the vectors that a long stream leaves, so that swaps are as rare as there.
    converged, centroids = (
        make_centroid(n_columns, size),
        list(make_centroid_pair(dlib, n_columns, size)),
    )
    converged.train(history)
    for model in centroids:
        model.train(converged.dictionary)
    job = f"`train` {shape}, after 200,000 rows"
    yield time_training(job, centroids, fresh, target, 1 if size > 256 else 5)
    yield time_training(f"`train` {shape}, the same rows again (no swaps)", centroids, fresh, None)

    queries = history[:50_000]
    own_seconds, peer_seconds = measure_interleaved(
        *(partial(model.distance, queries) for model in centroids)
    )
    yield Result(
        f"`distance` {shape}, 50,000 rows", own_seconds, "dlib", peer_seconds, target and 10
    )

    centroids, rows = (
        list(make_centroid_pair(dlib, n_columns, size, True)),
        X[: min(2**27 // size**2 + size, 10_000)],
    )
    yield time_training(f"`train` {shape}, `remove_oldest_first`", centroids, rows, target and 5)


def benchmark_calls():
    X = make_mixture(1_000_000, 8).astype(np.float64)
    models = {"": make_centroid(8, 64), ", fixed": make_centroid(8, fixed_dictionary=X[:64])}
    for label, model in models.items():
        model.train(X)
        for name in ("train", "test_then_train", "test_and_train", "distance", "inner_product"):
            call, job = getattr(model, name), f"`{name}` 8 x 64{label}"
            yield Result(
                f"{job}, one row", measure_seconds(partial(call, X[0]), 2001), target=20e-6
            )
            for n_rows in (100, 10_000, 1_000_000):
                yield Result(f"{job}, {n_rows:,} rows", measure_seconds(partial(call, X[:n_rows])))

    def train_from_empty(rows, kernel):
        make_centroid(rows.shape[1], 64, kernel=kernel).train(rows)

    rows = np.abs(X[:100_000])
    others = [kernels.Polynomial(0.1, 1, 3), kernels.Sigmoid(), kernels.HistogramIntersection()]
    for kernel in [*others, kernels.Linear()]:
        job = f"`train` 8 x 64, {type(kernel).__name__}, 100,000 rows"
        yield Result(job, measure_seconds(partial(train_from_empty, rows, kernel)))
    rows = sparse.random_array((10_000, 2**18), density=50 / 2**18, format="csr", rng=0)
    job = "`train` 262,144 x 64, 10,000 sparse rows of 50 values"
    yield Result(job, measure_seconds(partial(train_from_empty, rows, kernels.RBF(0.03))))

    a, b = make_centroid(8, 256), make_centroid(8, 256)
    a.train(X[:10_000])
    b.train(X[-10_000:])
    yield Result("`a + b`, 8 x 256", measure_seconds(lambda: a + b))
    yield Result("`a.distance(b)`, 8 x 256", measure_seconds(lambda: a.distance(b)))


def run():
    with tempfile.TemporaryDirectory() as directory:
        dlib = build_dlib(directory)
        for shape in SHAPES:
            yield from benchmark_against_dlib(dlib, *shape)
    yield from benchmark_calls()
