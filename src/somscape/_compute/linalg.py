"""Squared distances and principal axes in NumPy. Call these within `single_threaded_blas`."""

import numpy as np


def compute_squared_norms(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points)


def compute_squared_distances(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Return the float64 matrix of squared distances between the rows of `A` and of `B`."""
    center = np.median(B, axis=0).astype(np.float64)
    A, B = A - center, B - center
    squared_distances = A @ (-2 * B.T)
    squared_distances += compute_squared_norms(A)[:, None]
    squared_distances += compute_squared_norms(B)
    return np.maximum(squared_distances, 0, out=squared_distances)


def find_principal_axes(centered: np.ndarray, axes: np.ndarray, n_iterations: int) -> np.ndarray:
    """Return approximate principal axes as columns, by subspace iteration from `axes`."""
    for _ in range(n_iterations):
        axes = np.linalg.qr(centered.T @ (centered @ axes))[0]
    return axes
