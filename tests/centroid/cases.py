"""Shared fixtures of the centroid tests: kernels, dictionary modes and a NumPy reference."""

import io

import numpy as np

from somscape import KernelCentroid
from somscape.kernels import RBF, HistogramIntersection, Linear, Offset, Polynomial, Sigmoid

DEFINITE_KERNELS = [
    RBF(0.7),
    Polynomial(0.5, 1, 3),
    Linear(),
    HistogramIntersection(),
    Offset(RBF(0.3), 0.5),
    Offset(Linear(), 2),
]
ALL_KERNELS = [*DEFINITE_KERNELS, Sigmoid()]
MODES = {
    "unbounded": {"tolerance": 0.02},
    "most dependent": {"max_dictionary_size": 21},
    "oldest": {"max_dictionary_size": 21, "remove_oldest_first": True},
    "fixed": {"fixed_dictionary": np.random.default_rng(9).uniform(0, 2, (13, 5))},
}


def make_rows(n_rows, n_columns=5, seed=0):
    """Rows that suit every kernel: not negative, and a third of the values zero."""
    return np.random.default_rng(seed).uniform(-1, 2, (n_rows, n_columns)).clip(0)


def compute_gram(kernel, A, B):
    return np.array([[kernel(a, b) for b in B] for a in A]).reshape(len(A), len(B))


def train_centroid(X, *arguments, **settings):
    centroid = KernelCentroid(*arguments, **settings)
    centroid.train(X)
    return centroid


def serialize_model(centroid):
    file = io.BytesIO()
    centroid.save(file)
    return file.getvalue()


def train_reference(K, scales, tolerance, limit, oldest):
    """Train with a full solve at every step; return the dictionary's row indices and weights."""
    retained, weights, floor = [], np.empty(0), 0

    def compute_residuals():
        return 1 / np.linalg.inv(K[np.ix_(retained, retained)]).diagonal()

    for x, (cscale, xscale) in enumerate(scales):
        coefficients = np.linalg.solve(K[np.ix_(retained, retained)], K[retained, x])
        if retained and K[x, x] - K[retained, x] @ coefficients <= max(tolerance, floor):
            weights = cscale * weights + xscale * coefficients
            continue
        is_full = len(retained) == limit
        if is_full:
            remaining = list(np.delete(retained, 0 if oldest else compute_residuals().argmin()))
            weights = np.linalg.solve(
                K[np.ix_(remaining, remaining)], K[np.ix_(remaining, retained)] @ weights
            )
            retained = remaining
        retained, weights = [*retained, x], np.append(cscale * weights, xscale)
        if is_full and not oldest:
            floor = compute_residuals().min()
    return retained, weights
