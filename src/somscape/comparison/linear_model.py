"""Weighted linear models with moderated variances, fitted to many measures at once.

The variance of an observation is its known sampling variance plus the measure's between-sample
variance. That is estimated by the method of moments, and shrunk towards a prior that is fitted
across the measures (Smyth 2004). Arrays are measure x observation.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import digamma, polygamma, stdtr, stdtrit

from somscape._data.matrices import make_row_slices
from somscape.comparison.design import ModelMatrix, sum_by_code

_BATCH_VALUES = 2**18
_RANK_TOLERANCE = 1e-10
#: Real measures differ more in variance than a prior fitted to few of them suggests.
_MAX_PRIOR_DEGREES = 8.0
_MEASURES_PER_PRIOR_DEGREE = 4
#: A variance is at least the typical one times this over its degrees of freedom. Real samples
#: share unrecorded factors, such as a plate, which make a few of them agree more than by chance.
_FLOOR_DEGREES = 2.5


class Observations(NamedTuple):
    """Some measures of one family.

    Attributes
    ----------
    values : NaN where an observation is missing.
    sampling_variances : positive where `values` is known.
    scales : for each measure, a variance to which its between-sample variance is expected to be
        proportional. Only the prior depends on it.
    """

    values: np.ndarray
    sampling_variances: np.ndarray
    scales: np.ndarray

    def compute_weights(self, between_variances: np.ndarray) -> np.ndarray:
        variances = self.sampling_variances + between_variances[:, None]
        return 1 / np.where(np.isfinite(self.values), variances, np.inf)


class LeastSquaresFit(NamedTuple):
    """A weighted fit of each measure.

    Attributes
    ----------
    coefficients, variances : measure x tested column; NaN where not estimable. The variances hold
        if the weights are the observations' inverse variances.
    residuals : measure x observation.
    residual_weights : each weight times one minus the observation's leverage.
    degrees_of_freedom : of the residuals.
    """

    coefficients: np.ndarray
    variances: np.ndarray
    residuals: np.ndarray
    residual_weights: np.ndarray
    degrees_of_freedom: np.ndarray


class Estimates(NamedTuple):
    """Coefficients with their p-values and 95% intervals, as measure x tested column."""

    effect: np.ndarray
    p: np.ndarray
    ci_low: np.ndarray
    ci_high: np.ndarray


def fit_least_squares(
    model: ModelMatrix, values: np.ndarray, weights: np.ndarray
) -> LeastSquaresFit:
    """Fit each row of `values`. An observation with weight 0 is omitted, and may be NaN."""
    columns = np.column_stack([model.tested, model.covariates]).T
    scales = np.where((deviations := columns.std(axis=1)) > 0, deviations, 1)
    columns = (columns - columns.mean(axis=1, keepdims=True)) / scales[:, None]
    batches = make_row_slices(len(values), max(_BATCH_VALUES // columns.size, 1))
    fits = [_fit_batch(columns, model.blocks, values[rows], weights[rows]) for rows in batches]
    fit = LeastSquaresFit(*map(np.concatenate, zip(*fits, strict=True)))
    tested = slice(model.tested.shape[1])
    return fit._replace(
        coefficients=(fit.coefficients / scales)[:, tested],
        variances=(fit.variances / scales**2)[:, tested],
    )


def _fit_batch(
    columns: np.ndarray, blocks: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> LeastSquaresFit:
    block_weights = sum_by_code(weights, blocks)
    normalized_weights = weights / np.where(block_weights > 0, block_weights, 1)[:, blocks]

    def center_in_blocks(array: np.ndarray) -> np.ndarray:
        """Absorb the blocks' intercepts, so that many pairs cost no more than one."""
        return array - sum_by_code(array * normalized_weights, blocks)[:, blocks]

    X = np.stack([center_in_blocks(column) for column in columns], axis=1)
    y = center_in_blocks(np.where(weights > 0, values, 0))
    weighted = X * weights[:, None]
    # With a tiny ridge, ridge * covariance is the projector on the null space. That finds aliased
    # columns as an eigendecomposition would, and is several times faster.
    ridge = _RANK_TOLERANCE * np.where((totals := weights.sum(axis=1)) > 0, totals, 1)
    covariance = np.linalg.inv(weighted @ X.mT + ridge[:, None, None] * np.eye(len(columns)))
    variances = covariance.diagonal(axis1=1, axis2=2)
    aliased_fractions = ridge[:, None] * variances
    is_estimable, rank = aliased_fractions < 1e-4, (1 - aliased_fractions).sum(axis=1).round()
    pseudoinverse = covariance @ weighted
    coefficients = np.einsum("mpn,mn->mp", pseudoinverse, y)
    leverages = normalized_weights + np.einsum("mpn,mpn->mn", pseudoinverse, X)
    return LeastSquaresFit(
        np.where(is_estimable, coefficients, np.nan),
        np.where(is_estimable, variances, np.nan),
        y - np.einsum("mp,mpn->mn", coefficients, X),
        weights * np.maximum(1 - leverages, 0),
        (weights > 0).sum(axis=1) - (block_weights > 0).sum(axis=1) - rank,
    )


def fit_moderated_models(
    model: ModelMatrix, get_batches: Callable[[], Iterable[Observations]]
) -> Estimates:
    """Estimate and test the coefficients of `model.tested` for a family of measures.

    `get_batches` is called once for each of two passes, so the family need not be in memory.
    """
    parts = [(*_estimate_variances(model, batch), batch.scales) for batch in get_batches()]
    total, degrees, sampling, scales = map(np.concatenate, zip(*parts, strict=True))
    moderated, degrees = moderate_variances(total, degrees, sampling, scales)
    offsets = np.cumsum([len(part[0]) for part in parts[:-1]], dtype=int)
    between_parts = np.split(np.fmax(moderated - sampling, 0), offsets)
    fits = [
        fit_least_squares(model, batch.values, batch.compute_weights(between))[:2]
        for batch, between in zip(get_batches(), between_parts, strict=True)
    ]
    effect, variances = map(np.concatenate, zip(*fits, strict=True))
    errors, degrees = np.sqrt(variances), degrees[:, None]
    distinct_degrees, inverse = np.unique(degrees, return_inverse=True)
    margins = stdtrit(distinct_degrees, 0.975)[inverse] * errors
    p_values = 2 * stdtr(degrees, -np.abs(effect) / errors)
    return Estimates(effect, p_values, effect - margins, effect + margins)


def _estimate_variances(model: ModelMatrix, batch: Observations) -> tuple[np.ndarray, ...]:
    """Return each measure's residual variance, its degrees of freedom, and its sampling part."""
    is_known = np.isfinite(batch.values)
    sampling_variances = np.where(is_known, batch.sampling_variances, 0)
    between = sampling_variances.sum(axis=1) / np.maximum(is_known.sum(axis=1), 1)
    for _ in range(2):
        weights = batch.compute_weights(between)
        fit = fit_least_squares(model, batch.values, weights)
        divisors = np.where(fit.degrees_of_freedom > 0, fit.residual_weights.sum(axis=1), np.nan)
        # The expectation of `total` is `sampling` plus the between-sample variance.
        total = np.vecdot(weights * fit.residuals, fit.residuals) / divisors
        sampling = np.vecdot(fit.residual_weights, sampling_variances) / divisors
        between = np.fmax(total - sampling, 0)
    return total, fit.degrees_of_freedom, sampling


def moderate_variances(
    total: np.ndarray, degrees: np.ndarray, sampling: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior of each measure's `total` variance, and its degrees of freedom.

    The prior is a scaled inverse chi-square around `sampling + ratio * scales`. Its parameters
    match the mean and the variance of the logarithms of `total`.
    """
    degrees = np.where(degrees > 0, degrees, np.nan)
    is_usable = total > 1e-6 * sampling  # Constant measures say nothing about the others.
    max_degrees = min(_MAX_PRIOR_DEGREES, (is_usable.sum() - 1) / _MEASURES_PER_PRIOR_DEGREE)
    if max_degrees <= 0:
        return total, degrees
    half_degrees = degrees[is_usable] / 2
    logs = np.log(total[is_usable]) - digamma(half_degrees) + np.log(half_degrees)

    def compute_log_residuals(log_ratio: float) -> np.ndarray:
        return logs - np.log(sampling[is_usable] + np.exp(log_ratio) * scales[is_usable])

    log_ratio = _find_root(lambda x: compute_log_residuals(x).mean(), -40, 40)
    typical = sampling + np.exp(log_ratio) * scales
    excess = compute_log_residuals(log_ratio).var(ddof=1) - polygamma(1, half_degrees).mean()
    prior_degrees = _find_root(lambda x: polygamma(1, x / 2) - excess, 0, max_degrees)
    prior_sum = 2 * np.exp(digamma(prior_degrees / 2)) * typical
    posterior = (prior_sum + degrees * total) / (prior_degrees + degrees)
    floor = typical * np.minimum(_FLOOR_DEGREES / degrees, 1)
    return np.maximum(posterior, floor), prior_degrees + degrees


def _find_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Bisect a decreasing function, or return the nearer bound. `scipy.optimize` loads slowly."""
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if function(middle) > 0 else (low, middle)
    return (low + high) / 2


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Return Benjamini and Hochberg's q-values, over the entries that are not NaN."""
    order = np.argsort(p_values, axis=None)[: np.isfinite(p_values).sum()]
    rates = p_values.flat[order] * len(order) / np.arange(1, len(order) + 1)
    q_values = np.full(p_values.shape, np.nan)
    q_values.flat[order] = np.minimum.accumulate(rates[::-1])[::-1]
    return q_values
