"""BlosSOM's two ways to train landmarks a few random rows at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from somscape._base.errors import InputError
from somscape._base.validation import (
    Matrix,
    Seed,
    as_generator,
    check_count,
    check_number,
    get_dense_rows,
)
from somscape._compute.cpu.steps import get_steps_per_call, run_steps
from somscape.landmarks.index import as_landmarks, as_rows, is_measurable, require_measurable
from somscape.landmarks.projection import as_positions

_FULL_VALIDATION_THRESHOLD = 2**14  # Validating this many values takes negligible time.


def kmeans_step(
    X: Matrix,
    landmarks: ArrayLike,
    n_iter: int = 100,
    alpha: float = 0.001,
    gravity: float = 0.01,
    row_indices: ArrayLike | None = None,
    random_state: Seed = None,
) -> np.ndarray:
    """Draw rows one by one, and move the nearest landmark toward each.

    Requires: the rows drawn are finite.
    Ensures: no argument changes. With no rows or no landmarks, nothing moves.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_rows, n_columns)
    landmarks : array-like of shape (n_landmarks, n_columns)
    n_iter : how many rows are drawn, uniformly and with replacement.
    alpha : the fraction of the distance to the row that the nearest landmark moves, from 0 to 1.
    gravity : every other landmark moves at `gravity * alpha / n_landmarks`; from 0 to 1.
    row_indices : the rows to take, in order, in place of random ones.
    random_state : fresh randomness by default, since a loop calls this repeatedly.

    Returns
    -------
    The moved landmarks, in float64 so that small moves add up over many calls.
    """
    moved = as_landmarks(landmarks, minimum=0)
    alpha, gravity = check_number(alpha, "alpha", 0, 1), check_number(gravity, "gravity", 0, 1)
    gravity_rate = gravity * alpha / len(moved) if len(moved) > 1 else 0.0
    for rows in _sample_batches(
        as_rows(X, moved), moved, n_iter, row_indices, random_state, gravity_rate
    ):
        moved = run_steps(rows, moved, alpha, gravity=gravity_rate)
    return moved


def som_step(
    X: Matrix,
    landmarks: ArrayLike,
    positions: ArrayLike,
    n_iter: int = 100,
    alpha: float = 0.001,
    sigma: float = 1.1,
    row_indices: ArrayLike | None = None,
    random_state: Seed = None,
) -> np.ndarray:
    """Draw rows one by one, and move the nearest landmark and its neighbors on the map to each.

    A landmark at distance `d` on the map from the nearest one moves at the rate
    `alpha * exp(-d² / sigma²)`. The `positions`, of shape (n_landmarks, 1 to 3), need not form a
    grid. All else is as in `kmeans_step`.
    """
    moved = as_landmarks(landmarks, minimum=0)
    positions = as_positions(positions, moved)
    alpha, sigma = check_number(alpha, "alpha", 0, 1), check_number(sigma, "sigma", 0, above=True)
    for rows in _sample_batches(as_rows(X, moved), moved, n_iter, row_indices, random_state):
        moved = run_steps(rows, moved, alpha, positions=positions, sigma=sigma)
    return moved


def _sample_batches(
    X: Matrix,
    landmarks: np.ndarray,
    n_iter: int,
    row_indices: ArrayLike | None,
    random_state: Seed,
    gravity: float = 0,
) -> Iterator[np.ndarray]:
    """Yield the training rows in batches that `run_steps` accepts."""
    n_rows, n_iter = X.shape[0], check_count(n_iter, "n_iter", 0)
    requested = None if row_indices is None else _as_indices(row_indices, n_rows)
    if not n_rows or not len(landmarks):
        return
    if n_rows * X.shape[1] <= _FULL_VALIDATION_THRESHOLD:
        require_measurable(X)
    step = get_steps_per_call(landmarks, gravity)
    if requested is None:
        rng, sizes = as_generator(random_state), (min(step, n) for n in range(n_iter, 0, -step))
        batches = (rng.integers(n_rows, size=size) for size in sizes)
    else:
        batches = (requested[start : start + step] for start in range(0, len(requested), step))
    for indices in batches:
        rows = get_dense_rows(X, indices)
        if not is_measurable(rows):
            require_measurable(X)
        yield rows


def _as_indices(row_indices: ArrayLike | None, n_rows: int) -> np.ndarray:
    indices = np.asarray(row_indices)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise InputError(
            f"row_indices must be a list of integers; got {indices.dtype} of shape {indices.shape}."
        )
    if indices.size and not 0 <= indices.min() <= indices.max() < n_rows:
        raise InputError(
            f"row_indices run from {indices.min()} to {indices.max()}, but X has {n_rows} rows."
        )
    return indices.astype(np.intp, copy=False)
