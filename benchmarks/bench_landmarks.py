"""Search, projection, the two steps and the two estimators, beside their peers."""

from collections.abc import Iterator
from functools import partial

import faiss
import numpy as np
from flowsom.models import SOMEstimator
from flowsom.models.batch import BatchSOMEstimator
from sklearn.cluster import MiniBatchKMeans

import somscape
from benchmarks import plain_steps
from benchmarks.harness import (
    THREADS,
    Result,
    get_data_directory,
    make_mixture,
    measure_interleaved,
    measure_seconds,
)
from somscape.landmarks.som import make_grid_positions

#: The number of columns, and the grid.
SHAPES = [(13, (10, 10)), (32, (16, 16)), (32, (32, 32))]


def search_with_faiss(
    X: np.ndarray, landmarks: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    return faiss.knn(X, landmarks, k)[::-1]


def time_search(name: str, X: np.ndarray, landmarks: np.ndarray, k: int, target: float) -> Result:
    ours = partial(somscape.nearest, X, landmarks, k, n_jobs=THREADS)
    baseline = partial(search_with_faiss, X, landmarks, k)
    assert np.allclose(ours()[1] ** 2, baseline()[1], rtol=1e-3, atol=1e-2)
    seconds, peer = measure_interleaved(ours, baseline)
    return Result(f"`nearest`, k = {k}, {name}", seconds, "faiss", peer, target)


def fit_centers(X: np.ndarray, count: int) -> np.ndarray:
    return somscape.OnlineKMeans(count).fit(X).cluster_centers_.astype(np.float32)


def time_shape(
    label: str, X: np.ndarray, grid: tuple[int, int], with_projection: bool = False
) -> Iterator[Result]:
    positions = make_grid_positions(grid).astype(np.float32)
    landmarks = fit_centers(X, len(positions))
    name = f"{label} x {X.shape[1]} x {len(landmarks)}"
    yield time_search(name, X, landmarks, 1, 2)
    yield time_search(name, X, landmarks, 10, 8)
    if with_projection:
        project = partial(somscape.project, X, landmarks, positions, n_jobs=THREADS)
        yield Result(f"`project`, {name}", measure_seconds(project))
        yield from time_steps(X, landmarks, positions)


def time_steps(X: np.ndarray, landmarks: np.ndarray, positions: np.ndarray) -> Iterator[Result]:
    rows = np.random.default_rng(0).integers(len(X), size=20_000)
    for name, target, ours, baseline in [
        (
            "som_step",
            8,
            partial(somscape.som_step, X, landmarks, positions, row_indices=rows),
            partial(plain_steps.run_som_steps, X, landmarks, positions, rows, 0.001, 1.1),
        ),
        (
            "kmeans_step",
            4,
            partial(somscape.kmeans_step, X, landmarks, row_indices=rows),
            partial(plain_steps.run_kmeans_steps, X, landmarks, rows, 0.001, 0.01),
        ),
    ]:
        assert np.abs(ours() - baseline()).mean() < 1e-2  # Float32 breaks near-ties differently.
        seconds, peer = measure_interleaved(ours, baseline)
        job = f"`{name}`, 20k steps, {X.shape[1]} x {len(landmarks)}"
        yield Result(job, seconds, "plain loop", peer, target)


def compute_error(X: np.ndarray, landmarks: np.ndarray, power: int) -> float:
    return float((somscape.nearest(X, landmarks)[1] ** power).mean())


def time_kmeans(X: np.ndarray) -> Iterator[Result]:
    def fit_with_faiss() -> np.ndarray:
        model = faiss.Kmeans(X.shape[1], 256)
        model.train(X)
        return model.centroids

    ours = somscape.OnlineKMeans(256, n_jobs=THREADS)
    for peer, fit, note in [
        ("faiss", fit_with_faiss, "; it labels no rows"),
        (
            "MiniBatchKMeans",
            lambda: MiniBatchKMeans(256, random_state=0).fit(X).cluster_centers_,
            "",
        ),
    ]:
        seconds, peer_seconds = measure_interleaved(partial(ours.fit, X), fit)
        ratio = compute_error(X, ours.cluster_centers_, 2) / compute_error(X, fit(), 2)
        note = f"inertia {ratio:.3f} of the peer's{note}"
        yield Result("`OnlineKMeans(256).fit`, 1M x 32", seconds, peer, peer_seconds, 2, note)

    def fit_stream(model: somscape.OnlineKMeans | MiniBatchKMeans) -> None:
        for batch in np.split(X[:200_000], 200):
            model.partial_fit(batch)

    seconds, peer_seconds = measure_interleaved(
        lambda: fit_stream(somscape.OnlineKMeans(256)), lambda: fit_stream(MiniBatchKMeans(256))
    )
    job = "`OnlineKMeans(256).partial_fit`, 200 batches of 1,000 x 32"
    yield Result(job, seconds, "MiniBatchKMeans", peer_seconds)


def time_som(X: np.ndarray) -> Iterator[Result]:
    ours = somscape.SOM(n_jobs=THREADS)
    seconds = measure_seconds(partial(ours.fit, X))
    for name, peer in [
        ("FlowSOM", SOMEstimator(seed=0)),
        ("batch FlowSOM", BatchSOMEstimator(seed=0)),
    ]:
        peer.fit(X[:2000])
        peer_seconds = measure_seconds(partial(peer.fit, X), warm_up=False)
        ratio = compute_error(X, ours.cluster_centers_, 1) / compute_error(X, peer.codes, 1)
        note = f"quantisation error {ratio:.3f} of the peer's"
        yield Result("`SOM().fit`, 200k x 32", seconds, name, peer_seconds, 5, note)


def run() -> Iterator[Result]:
    for n_columns, grid in SHAPES:
        yield from time_shape("500k", make_mixture(500_000, n_columns), grid, with_projection=True)
    yield from time_shape("no groups, 500k", make_mixture(500_000, 32, n_groups=1), (16, 16))
    if directory := get_data_directory():
        cells = somscape.Preprocessor().fit_transform(
            somscape.read(directory / "study/bodenmiller_bcrxl/*.fcs")
        )
        for grid in [(16, 16), (32, 32)]:
            yield from time_shape("real cells, 173k", np.asarray(cells), grid)
    X = make_mixture(1_000_000, 32)
    yield from time_kmeans(X)
    yield from time_som(X[:200_000])
