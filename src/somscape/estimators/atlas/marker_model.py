"""Assigning rows to the populations of a marker table.

Soft thresholds on each marker give the first assignment. Expectation-maximization then refines it
with a Gaussian for each population, and moves each threshold between the populations that the table
calls positive and those that it calls negative.
"""

import numpy as np
from scipy.special import log_expit, softmax

from somscape._compute.blas import single_threaded_blas

_ITERATIONS = 10
_SLOPE = 10.0  #: The change in log odds from a marker's negative level to its positive level.
#: A landmark contradicts an entry if it is this fraction of the gap between the levels past the
#: threshold, on the wrong side. The opposite level is at 0.5.
_MAX_VIOLATION = 0.35


def assign_populations(
    values: np.ndarray, landmark_values: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    """Return row x population probabilities; all 0 for a row that contradicts every population.

    Parameters
    ----------
    values : row x marker.
    landmark_values : the same for each row's nearest landmark, which has less noise.
    signs : population x marker: +1, -1, or 0 where it does not matter.
    """
    values = values.astype(np.float64)
    levels = initial_levels = np.array([_find_levels(column) for column in values.T]).T
    with single_threaded_blas():
        probabilities = softmax(_compute_log_likelihoods(values, levels, signs), axis=1)
        for _ in range(_ITERATIONS):
            is_matched = _find_matches(landmark_values, levels, signs)
            if not is_matched.any():
                break
            weights = probabilities * is_matched[:, None]
            sizes = weights.sum(axis=0) + 1e-6
            means = weights.T @ values / sizes[:, None]
            matched = values[is_matched]
            covariance = (matched.T @ matched - (means.T * sizes) @ means) / len(matched)
            covariance += np.diag(1e-3 * values.var(axis=0) + 1e-9)
            coefficients = np.linalg.solve(covariance, means.T)
            intercepts = np.log(sizes) - (means * coefficients.T).sum(axis=1) / 2
            # A population that is absent takes others' rows, which must not move a threshold.
            is_consistent = _compute_offsets(means, initial_levels) * signs > -_MAX_VIOLATION
            levels = _update_levels(initial_levels, means, sizes, signs * is_consistent)
            table_terms = _compute_log_likelihoods(values, levels, signs)
            probabilities = softmax(values @ coefficients + intercepts + table_terms, axis=1)
        return probabilities * _find_matches(landmark_values, levels, signs)[:, None]


def _find_levels(values: np.ndarray) -> tuple[float, float]:
    """Return a marker's negative and positive level, by 2-means."""
    low, high = np.quantile(values, [0.001, 0.999])
    if low == high:
        return low, max(values.max(), low + 1e-6)
    values = values.clip(low, high)
    for _ in range(30):
        is_positive = values > (low + high) / 2
        low, high = values[~is_positive].mean(), values[is_positive].mean()
    return low, high


def _update_levels(
    levels: np.ndarray, means: np.ndarray, sizes: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    """Average the means of the negative and of the positive populations, where both have rows."""
    weights = np.stack([signs < 0, signs > 0]) * (np.sqrt(sizes) * (sizes >= 1))[:, None]
    totals = weights.sum(axis=1)
    updated = (weights * means).sum(axis=1) / np.maximum(totals, 1)
    return np.where((totals > 0).all(axis=0) & (updated[1] > updated[0]), updated, levels)


def _compute_log_likelihoods(
    values: np.ndarray, levels: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    odds = _SLOPE * (values - levels.mean(axis=0)) / (levels[1] - levels[0])
    positive = log_expit(odds)
    terms = positive @ (signs > 0).T + (positive - odds) @ (signs < 0).T
    return terms + np.log(0.5) * (signs == 0).sum(axis=1)


def _compute_offsets(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the signed distance from each threshold, as a fraction of the gap between levels."""
    gaps = levels[1] - levels[0]
    # A marker that no row expresses has levels within its noise, which must contradict nothing.
    return (values - levels.mean(axis=0)) / np.maximum(gaps, np.median(gaps))


def _find_matches(values: np.ndarray, levels: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Mark the rows that, for some population, contradict none of its entries."""
    offsets = _compute_offsets(values, levels)
    is_high, is_low = offsets > _MAX_VIOLATION, offsets < -_MAX_VIOLATION
    violations = np.hstack([is_high, is_low]) @ np.hstack([signs < 0, signs > 0]).T.astype(float)
    return violations.min(axis=1) == 0
