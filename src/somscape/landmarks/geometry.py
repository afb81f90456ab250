"""Distances and principal axes of the landmarks themselves."""

import numpy as np

from somscape._compute.blas import single_threaded_blas
from somscape._compute.linalg import find_principal_axes


def standardize_points(landmarks: np.ndarray) -> tuple[np.ndarray, float]:
    """Center and scale landmarks to a median extent of 1; also return the scale."""
    centered = landmarks - np.median(landmarks, axis=0)
    extents = np.abs(centered).max(axis=1)
    unit = max(np.median(extents), extents.max() * 1e-15) or 1.0
    return centered / unit, unit


def compute_pairwise_distances(points: np.ndarray) -> np.ndarray:
    """Return every pair's squared distance. Requires: `points` are centered."""
    with single_threaded_blas():
        squared_distances = points @ points.T
    norms = squared_distances.diagonal().copy()
    squared_distances *= -2
    squared_distances += np.add.outer(norms, norms)
    return np.maximum(squared_distances, 0, out=squared_distances)


def find_nearest_others(squared_distances: np.ndarray, k: int) -> np.ndarray:
    """Return each landmark's `k` nearest others, nearest first, from squared distances."""
    keys = squared_distances.astype(np.float32).view(np.int32).astype(np.int64) << 32
    keys += np.arange(len(squared_distances))  # Sorting one key is fast, and breaks ties by index.
    np.fill_diagonal(keys, -1)
    keys.partition(k, axis=1)
    return np.sort(keys[:, : k + 1], axis=1)[:, 1:] & 0xFFFFFFFF


def compute_principal_coordinates(points: np.ndarray, n_components: int) -> np.ndarray:
    """Project on the axes of most variance, each signed so that its longer tail is positive."""
    centered = points - points.mean(axis=0)
    with single_threaded_blas():
        start = np.random.default_rng(0).normal(size=(points.shape[1], n_components + 5))
        projected = centered @ find_principal_axes(centered, start, 4)
        directions, singular_values, _ = np.linalg.svd(projected, full_matrices=False)
    coordinates = (directions * singular_values)[:, :n_components]
    coordinates *= np.where((coordinates**3).sum(axis=0) < 0, -1, 1)
    return np.pad(coordinates, [(0, 0), (0, n_components - coordinates.shape[1])])
