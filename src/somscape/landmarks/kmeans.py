"""Batch k-means: greedy k-means++ seeding, then Lloyd epochs.

Epochs run on a random sample, the early ones on a subset of it. Every function requires a positive
weight, rejects rows that are not finite, and returns the same bits on any number of threads.
"""

import numpy as np

from somscape._base.validation import Matrix, get_dense_rows
from somscape._compute.blas import single_threaded_blas
from somscape._compute.cpu.seeding import choose_seeds
from somscape.landmarks.index import LandmarkIndex, is_measurable, require_measurable
from somscape.landmarks.rebalancing import rebalance

_SAMPLE_BYTES = 2**28
_SEEDING_COLUMNS = 96
_MAX_SPLIT_MERGE_LANDMARKS = 128  # With more, one misplaced landmark adds little error.
# Over-relaxation lowers the error for any factor below 2, and halves the epochs needed.
_RELAXATION_FACTOR = 1.7


def sample_weighted_rows(
    X: Matrix, weights: np.ndarray | None, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a sample of at most `size` rows of `X`, in random order, with their weights."""
    if weights is None:
        chosen = rng.choice(X.shape[0], min(size, X.shape[0]), replace=False)
    elif np.count_nonzero(weights) > size:
        chosen, weights = rng.choice(len(weights), size, p=weights / weights.sum()), None
    else:
        chosen = rng.permutation(np.flatnonzero(weights))
    rows = get_dense_rows(X, chosen)
    if not is_measurable(rows):
        require_measurable(X)
    return rows, None if weights is None else weights[chosen]


def get_sample_size(n_landmarks: int, n_columns: int) -> int:
    """Return the maximum number of rows that a fit uses."""
    maximum = max(_SAMPLE_BYTES // (4 * n_columns), 4 * n_landmarks)
    return min(max(256 * n_landmarks, 2**16), maximum)


def take_first_rows(
    rows: np.ndarray, weights: np.ndarray | None, count: int
) -> tuple[np.ndarray, np.ndarray | None]:
    return rows[:count], None if weights is None else weights[:count]


def seed_landmarks(
    X: Matrix, n_landmarks: int, rng: np.random.Generator, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return `n_landmarks` distinct, well-spread rows, or all distinct rows if there are fewer."""
    seeds, remaining_weights = np.empty((0, X.shape[1])), weights
    while True:
        rows, row_weights = sample_weighted_rows(X, remaining_weights, 2048 + 6 * n_landmarks, rng)
        points = rows.astype(np.float64)
        if X.shape[1] > _SEEDING_COLUMNS:  # A random projection approximately preserves distances.
            with single_threaded_blas():
                points = (points - points[0]) @ rng.normal(size=(X.shape[1], _SEEDING_COLUMNS))
        row_weights = np.ones(len(rows)) if row_weights is None else row_weights
        chosen = rows[choose_seeds(points, row_weights, n_landmarks - len(seeds), rng)] + 0.0
        distinct = {row.tobytes(): row for row in chosen}
        seeds = np.vstack([seeds, *distinct.values()])
        if len(seeds) == n_landmarks:
            return seeds
        is_distinct = LandmarkIndex(seeds).find_nearest(X)[1][:, 0] > 0
        remaining_weights = is_distinct * (1.0 if weights is None else weights)
        if not remaining_weights.any():
            return seeds


def fit_kmeans(
    X: Matrix,
    n_landmarks: int,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
    start: np.ndarray | None = None,
    max_epochs: int | None = None,
    device: str = "cpu",
    n_jobs: int | None = -1,
) -> np.ndarray:
    """Return float64 k-means centers: fewer than `n_landmarks` if `X` has fewer distinct rows.

    Epochs stop when the error barely decreases, or at `max_epochs` for each sample size. Landmarks
    from `start` keep their order.
    """
    landmarks = seed_landmarks(X, n_landmarks, rng, weights) if start is None else start
    if len(landmarks) < n_landmarks and start is None:
        return landmarks
    rows, weights = sample_weighted_rows(X, weights, get_sample_size(*landmarks.shape), rng)
    sizes = [len(rows)]
    while start is None and sizes[0] // 4 >= max(16 * n_landmarks, 4096):
        sizes.insert(0, sizes[0] // 4)
    for size in sizes:
        # Cheap epochs run to convergence.
        is_cheap = size * n_landmarks * (X.shape[1] + 16) < 2**25
        limits = (100, 1e-5) if is_cheap else (30, 3e-3)
        subset = take_first_rows(rows, weights, size)
        landmarks = _run_lloyd(
            *subset, landmarks, max_epochs or limits[0], limits[1], device, n_jobs
        )
        if (
            start is None
            and size == sizes[0]
            and n_landmarks <= _MAX_SPLIT_MERGE_LANDMARKS
            and _apply_split_merge(*subset, landmarks)
        ):
            landmarks = _run_lloyd(
                *subset, landmarks, max_epochs or limits[0], limits[1], device, n_jobs
            )
    return landmarks


def _apply_split_merge(rows: np.ndarray, weights: np.ndarray | None, landmarks: np.ndarray) -> bool:
    """Leave a local minimum in which two centers share a cluster and two clusters a center."""
    weights = np.ones(len(rows)) if weights is None else weights
    counts = LandmarkIndex(landmarks).compute_totals(rows, weights).counts
    with single_threaded_blas():
        return rebalance(landmarks, counts, rows.astype(np.float64), weights, alpha=0)


def _run_lloyd(
    rows: np.ndarray,
    weights: np.ndarray | None,
    landmarks: np.ndarray,
    max_epochs: int,
    tolerance: float,
    device: str,
    n_jobs: int | None,
) -> np.ndarray:
    for epoch in range(max_epochs):
        index = LandmarkIndex(landmarks, device)
        counts, sums, errors = index.compute_totals(rows, weights, n_jobs)
        is_assigned = counts > 0
        landmarks = index.landmarks.copy()
        np.divide(sums, counts[:, None], out=landmarks, where=(errors > 0)[:, None])
        steps = landmarks - index.landmarks
        if not is_assigned.all() and _reseed_empty(landmarks, ~is_assigned, rows, n_jobs):
            continue
        gain = np.einsum("i,ij,ij->", counts, steps, steps)
        if gain <= tolerance * errors.sum():
            break
        if 0 < epoch < max_epochs - 1:
            landmarks += (_RELAXATION_FACTOR - 1) * steps
    return landmarks


def _reseed_empty(
    landmarks: np.ndarray, is_empty: np.ndarray, rows: np.ndarray, n_jobs: int | None
) -> bool:
    """Move empty landmarks to the farthest rows of other landmarks; return whether any moved."""
    ids, distances = (
        a[:, 0] for a in LandmarkIndex(landmarks[~is_empty]).find_nearest(rows, 1, n_jobs)
    )
    order = np.argsort(-distances, kind="stable")[: np.count_nonzero(distances)]
    worst = order[np.sort(np.unique(ids[order], return_index=True)[1])][: is_empty.sum()]
    landmarks[np.flatnonzero(is_empty)[: len(worst)]] = rows[worst]
    return len(worst) > 0
