"""The CUDA back end against the CPU's, and against a matrix product in CuPy or PyTorch.

The targets are for an H100. Rows that start on the GPU need one of those two libraries.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from benchmarks.harness import Result, make_mixture, measure_seconds
from somscape._compute.backend import check_device
from somscape._compute.cuda.arrays import to_host
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import fit_kmeans
from somscape.landmarks.som import make_grid_positions

N_ROWS = 8_000_000
MAIN_SHAPE = (32, 256)
OTHER_SHAPES = [(13, 100), (32, 1024), (50, 333), (384, 256)]
CHECKED_ROWS = 10_000
#: Rows a second for `project` at the main shape, with 16 neighbours.
RESIDENT_TARGET, HOST_TARGET = 300e6, 100e6


def make_case(n_columns, n_landmarks):
    X = make_mixture(min(N_ROWS, N_ROWS * 32 // n_columns), n_columns)
    landmarks = fit_kmeans(X, n_landmarks, np.random.default_rng(0))
    return X, landmarks, make_grid_positions((32, 32))[:n_landmarks]


def format_rate(n_rows, seconds):
    return f"{n_rows / seconds / 1e6:,.1f}M rows/s"


def time_against_cpu(job, call, n_rows):
    """Time `call(device=...)`, with the CPU on all of its cores."""
    seconds, peer = (measure_seconds(partial(call, device=device)) for device in ("cuda", "cpu"))
    return Result(job, seconds, "CPU", peer, note=format_rate(n_rows, seconds))


def time_host_rows(X, landmarks, positions):
    shape = f"{X.shape[1]} x {len(landmarks)}"
    search = partial(somscape.nearest, landmarks=landmarks)
    project = partial(somscape.project, landmarks=landmarks, positions=positions, n_neighbors=16)
    sample = X[:CHECKED_ROWS]
    assert_array_equal(search(sample, device="cuda")[0], search(sample)[0])
    assert_allclose(project(sample, device="cuda"), project(sample), atol=2e-3)

    is_main = (X.shape[1], len(landmarks)) == MAIN_SHAPE
    for n in (1, 100, 10_000, len(X)) if is_main else (len(X),):
        yield time_against_cpu(f"nearest, {n:,} rows, {shape}", partial(search, X[:n]), n)
        yield time_against_cpu(f"project, {n:,} rows, {shape}", partial(project, X[:n]), n)
    if not is_main:
        return
    seconds = measure_seconds(partial(project, X, device="cuda"))
    job, target = f"project, {len(X):,} rows from the host, {shape}", len(X) / HOST_TARGET
    yield Result(job, seconds, target=target, note=format_rate(len(X), seconds))
    for job, call in {
        "sums of an epoch": lambda device: LandmarkIndex(landmarks, device).compute_totals(X),
        "kernel sums": lambda device: LandmarkIndex(landmarks, device).compute_kernel_sums(X, 0.01),
        "Atlas fit + annotate": lambda device: somscape.Atlas(device=device).fit(X).annotate(X),
    }.items():
        yield time_against_cpu(f"{job}, {len(X):,} rows, {shape}", call, len(X))


def time_device_rows(name, X, landmarks, positions):
    library, shape = import_module(name), f"{X.shape[1]} x {len(landmarks)}"
    to_gpu = library.asarray if name == "cupy" else lambda a: library.as_tensor(a).cuda()
    rows, points = to_gpu(X), to_gpu(landmarks.astype(np.float32))

    def search_by_product():
        norms, doubled = (points * points).sum(1), -2 * points.T
        for start in range(0, len(rows), 2**20):  # The whole product would not fit on every GPU.
            squared_distances = rows[start : start + 2**20] @ doubled
            squared_distances += norms
            indices = squared_distances.argmin(1)
        return int(indices[0])  # Waits for the GPU.

    search = partial(somscape.nearest, rows, landmarks, device="cuda")
    expected = somscape.nearest(X[:CHECKED_ROWS], landmarks)[0]
    assert_array_equal(to_host(search()[0][:CHECKED_ROWS]), expected)
    seconds, job = measure_seconds(search), f"{len(X):,} rows in {name}, {shape}"
    peer = "product + argmin", measure_seconds(search_by_product)
    yield Result(f"nearest, {job}", seconds, *peer, target=2, note=format_rate(len(X), seconds))

    seconds = measure_seconds(
        partial(somscape.project, rows, landmarks, positions, 16, device="cuda")
    )
    target = len(X) / RESIDENT_TARGET if (X.shape[1], len(landmarks)) == MAIN_SHAPE else None
    yield Result(f"project, {job}", seconds, target=target, note=format_rate(len(X), seconds))


def run():
    try:
        check_device("cuda")
    except somscape.InputError as error:
        print(f"Skipped. {error}", file=sys.stderr)
        return
    libraries = [name for name in ("cupy", "torch") if find_spec(name)]
    if not libraries:
        print("Rows on the GPU are skipped, as they need CuPy or PyTorch.", file=sys.stderr)
    for shape in [MAIN_SHAPE, *OTHER_SHAPES]:
        data = make_case(*shape)
        yield from time_host_rows(*data)
        for name in libraries:
            yield from time_device_rows(name, *data)
