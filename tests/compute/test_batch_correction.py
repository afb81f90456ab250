"""The batch correction's kernels, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from somscape._compute.cpu import batch_correction as kernels


@pytest.mark.parametrize(("n_columns", "n_landmarks"), [(1, 1), (16, 32), (37, 67)])
def test_kernels_match_numpy(n_columns, n_landmarks):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, n_columns)).astype(np.float32)
    landmarks = rng.normal(size=(n_landmarks, max(n_columns - 2, 1)))
    distances = ((X[:, None, : landmarks.shape[1]] - landmarks) ** 2).sum(axis=2)
    memberships = kernels.compute_memberships(X, landmarks, 3.0)
    assert_allclose(memberships, softmax(-distances / 3, axis=1), atol=1e-5)

    offsets = rng.normal(size=(n_landmarks, n_columns))
    tapers = np.float32([[-1], [0.5]]).repeat(n_columns, axis=1)
    means = memberships @ offsets
    expected = X - means * np.clip((X + 1) / np.maximum(0.5, means), 0, 1)
    assert_allclose(
        kernels.subtract_offsets(X, landmarks, 3.0, offsets, tapers), expected, atol=1e-4
    )

    shifts = rng.normal(size=(n_columns, 5)).astype(np.float32)
    grid = np.float32([[-1], [2]]).repeat(n_columns, axis=1)
    X[:3, -1] = np.nan, np.inf, -1e30
    expected = [
        x + np.interp(x, np.linspace(-1, 1, 5), y) for x, y in zip(X.T, shifts, strict=True)
    ]
    assert_allclose(kernels.add_interpolated_shifts(X, grid, shifts).T, expected, atol=1e-5)

    order = rng.permutation(50)
    expected = [block.sum(axis=0) for block in np.split(memberships[order], [7, 7])]
    assert_allclose(kernels.sum_blocks(memberships, order, np.array([0, 7, 7, 50])), expected, 1e-5)
