"""Batch training of a self-organizing map, with the preconditions and guarantees of k-means."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from somscape._base.validation import Matrix
from somscape._compute.blas import single_threaded_blas
from somscape._compute.linalg import find_principal_axes
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import get_sample_size, sample_weighted_rows, take_first_rows

#: The width of the neighborhood at the end of training, in grid steps.
FINAL_SIGMA = 0.4


def make_grid_positions(shape: Sequence[int]) -> np.ndarray:
    """Return the coordinates of a grid's nodes, in C order."""
    return np.indices(tuple(shape), np.float64).reshape(len(shape), -1).T.copy()


def fit_som(
    X: Matrix,
    positions: np.ndarray,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
    start: np.ndarray | None = None,
    sigma: float = FINAL_SIGMA,
    n_epochs: int = 16,
    device: str = "cpu",
    n_jobs: int | None = -1,
) -> np.ndarray:
    """Return a batch SOM's landmarks in float64, for `positions` with a spacing of about 1.

    The width in the neighborhood function, exp(-distance² / width²), decreases to `sigma` during
    the first three quarters of the epochs.
    """
    n_landmarks = len(positions)
    rows, weights = sample_weighted_rows(X, weights, get_sample_size(n_landmarks, X.shape[1]), rng)
    initial_sigma = max(np.ptp(positions, axis=0).max() / 3, sigma)
    sigmas = [
        *np.geomspace(initial_sigma, sigma, n_epochs - n_epochs // 4),
        *[sigma] * (n_epochs // 4),
    ]
    min_size = min(max(16 * n_landmarks, 4096), len(rows))
    sizes = min_size + (len(rows) - min_size) * np.linspace(0, 1, n_epochs + 1)[1:] ** 8
    grid_distances: Any = sum(
        (axis[:, None] - axis) ** 2 for axis in positions.T.astype(np.float32)
    )
    with single_threaded_blas():
        landmarks = initialize_som_pca(rows[:min_size], positions) if start is None else start
        center = rows[0].astype(np.float64)
        for epoch_sigma, size in zip(sigmas, sizes, strict=True):
            subset = take_first_rows(rows, weights, math.ceil(size))
            counts, sums, _ = LandmarkIndex(landmarks, device).compute_totals(*subset, n_jobs)
            is_assigned = counts > 0
            # Relative to the nearest node with rows, so that no node's weights all underflow.
            to_assigned = grid_distances if is_assigned.all() else grid_distances[:, is_assigned]
            neighborhood = np.exp(
                np.maximum((to_assigned.min(axis=1)[:, None] - to_assigned) / epoch_sigma**2, -80.0)
            )
            totals = neighborhood @ np.c_[sums - counts[:, None] * center, counts][is_assigned]
            landmarks = center + totals[:, :-1] / totals[:, -1:]
    return landmarks


def initialize_som_pca(rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Map `positions` onto the principal axes of `rows`, the longest side onto the first axis."""
    mean = rows.mean(axis=0, dtype=np.float64)
    centered, deviations = rows - mean, positions.std(axis=0)
    size = np.abs(centered).max() or 1.0
    centered /= size
    n_axes = min(positions.shape[1], *rows.shape)
    axes = find_principal_axes(centered, centered[:n_axes].T, 6)
    grid_axes = np.argsort(-deviations, kind="stable")[:n_axes]
    standardized = ((positions - positions.mean(axis=0)) / np.where(deviations > 0, deviations, 1))[
        :, grid_axes
    ]
    return mean + standardized @ (axes * (centered @ axes).std(axis=0) * size).T
