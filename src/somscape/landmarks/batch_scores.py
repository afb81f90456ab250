"""How far apart batches are, measured on sampled rows with a batch code each."""

from collections.abc import Sequence

import numpy as np

from somscape.landmarks.index import LandmarkIndex

_LEVELS = (np.arange(256) + 0.5) / 256
_MIXING_ROWS, _MIXING_NEIGHBORS = 4096, 30


def compute_mean_emd(X: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return each column's earth mover's distance, averaged over the pairs of batches."""
    quantiles = []
    for code in np.unique(codes):
        columns = np.sort(np.where(np.isfinite(X[codes == code]), X[codes == code], np.nan).T)
        indices = np.isfinite(columns).sum(axis=1, keepdims=True) * _LEVELS
        quantiles.append(np.take_along_axis(columns, indices.astype(int), axis=1))
    if (count := len(quantiles)) < 2:
        return np.zeros(X.shape[1])
    # The k-th smallest of n values is added in k differences and subtracted in n - 1 - k.
    weights = (2 * np.arange(count) - count + 1) / (count * (count - 1) / 2)
    ordered = np.sort(np.array(quantiles, np.float64), axis=0)
    return np.nan_to_num(np.tensordot(weights, ordered, 1).mean(axis=1))


def compute_mixing(X: np.ndarray, codes: np.ndarray, n_jobs: int = -1) -> float:
    """Return the fraction of neighbors from another batch, over that of a perfect mixture."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(X).all(axis=1)))
    X, codes = X[rows[:_MIXING_ROWS]], codes[rows[:_MIXING_ROWS]]
    if len(np.unique(codes)) < 2:
        return 1.0
    count = min(_MIXING_NEIGHBORS + 1, len(X))
    neighbors = LandmarkIndex(X).find_nearest(X, count, n_jobs)[0][:, 1:]
    expected = 1 - np.sum((np.bincount(codes) / len(codes)) ** 2)
    return float((codes[neighbors] != codes[:, None]).mean() / expected)


def compute_densities(
    columns: Sequence[np.ndarray], codes: np.ndarray, n_bins: int
) -> tuple[tuple[float, float], np.ndarray]:
    """Return the limits, and smoothed uint8 heights by column, batch and bin, on a root scale."""
    finite = np.concatenate([column[np.isfinite(column)] for column in columns])
    low, high = np.quantile(finite, [0.002, 0.998]).tolist() if len(finite) else (0, 0)
    margin = (high - low) / 20 or max(abs(low), 1)
    limits, count = (low - margin, high + margin), codes.max(initial=0) + 1
    counts = np.zeros((len(columns), count, n_bins + 2))
    for index, column in enumerate(columns):
        bins = (column - limits[0]) * (n_bins / (limits[1] - limits[0]))
        is_inside = (bins >= 0) & (bins < n_bins)
        np.add.at(counts[index], (codes[is_inside], bins[is_inside].astype(int) + 1), 1)
    smoothed = counts[..., :-2] + 2 * counts[..., 1:-1] + counts[..., 2:]
    heights = np.sqrt(smoothed / np.maximum(smoothed.sum(axis=2, keepdims=True), 1))
    return limits, (255 * heights / (heights.max() or 1)).round().astype(np.uint8)
