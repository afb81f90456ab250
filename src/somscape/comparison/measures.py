"""Abundances and medians on the scale on which they are tested, with their sampling variances.

Arguments have a column for each sample, and results one for each unit of the design.
"""

import numpy as np

from somscape.comparison.design import Design
from somscape.comparison.linear_model import Observations, fit_least_squares
from somscape.comparison.quantiles import OFFSET_LEVELS

#: A median's variance is that of the normal distribution with the same tails at this z-score.
_TAIL_Z_SCORE = 2.5


def _average_units(design: Design, samples: Observations) -> Observations:
    counts, is_known = design.count_comparable(samples.values), np.isfinite(samples.values)
    sums, variance_sums = (design.sum_units(np.where(is_known, array, 0)) for array in samples[:2])
    return Observations(sums / counts, variance_sums / counts**2, samples.scales)


def make_abundance_observations(
    counts: np.ndarray, totals: np.ndarray, is_in_total: np.ndarray, design: Design
) -> Observations:
    """Return log2 of `counts` over each sample's `totals`, which is NaN for an unused sample.

    `is_in_total` marks the populations whose rows are counted in `totals`.
    """
    pooled = counts[:, totals > 0].sum(axis=1, keepdims=True) / np.nansum(totals)
    expected = np.where(pooled > 0, pooled, np.nan) * totals
    # This pseudocount leaves the logarithm nearly unbiased at any count. A constant one would
    # overstate rare populations in small samples, and so confound abundance with sample size.
    pseudocounts = expected / (1 + 2 * expected)
    values = np.log2((counts + pseudocounts) / (totals + pseudocounts / pooled.clip(0.5)))

    # A low count is more uncertain than its expectation under the null hypothesis suggests.
    unit_values = design.average_known(values)
    fit = fit_least_squares(design.model, unit_values, np.isfinite(unit_values).astype(float))
    fitted = np.fmin(design.expand_units(2 ** (unit_values - fit.residuals)), pooled)
    complements = np.where(is_in_total[:, None], (1 - fitted).clip(1e-6), 1 + fitted)
    variances = complements / np.where(fitted > 0, fitted * totals, np.nan) / np.log(2) ** 2
    scales = np.where(is_in_total, (1 - pooled[:, 0]).clip(1e-6) ** 2, 1)
    return _average_units(design, Observations(values, variances, scales))


def compute_spreads(quantile_offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return population x column x level absolute offsets without NaN, and their mean squares."""
    offsets = _fill_missing(_fill_missing(np.abs(quantile_offsets), axis=0), axis=1)
    offsets = np.nan_to_num(offsets, nan=1)
    # A column that is mostly one value in a population takes some spread from the others.
    scales = np.mean(offsets**2, axis=2)
    scales += 0.01 * scales.mean(axis=0)
    scales[scales == 0] = scales.max() * 1e-6 or 1
    return offsets, scales


def make_median_observations(
    medians: np.ndarray, counts: np.ndarray, offsets: np.ndarray, scales: np.ndarray, design: Design
) -> Observations:
    """Return a measure for each population and column, in that order.

    Parameters
    ----------
    medians : population x column x sample.
    counts : population x sample.
    offsets, scales : from `compute_spreads`.
    """
    # The median of n rows lies at a level of 0.5 with a standard deviation of 0.5 / sqrt(n).
    shifts = _TAIL_Z_SCORE * 0.5 / np.sqrt(np.maximum(counts, 1))
    middle = len(OFFSET_LEVELS) // 2
    levels = np.insert(OFFSET_LEVELS, middle, 0.5)
    basis = np.delete(np.eye(len(levels)), middle, axis=0)
    lower, upper = (
        offsets @ np.stack([np.interp(0.5 + sign * shifts, levels, row) for row in basis], axis=1)
        for sign in (-1, 1)
    )
    variances = (lower**2 + upper**2) / (2 * _TAIL_Z_SCORE**2)
    variances += 0.01 * scales[:, :, None] / np.maximum(counts, 1)[:, None]
    shape = -1, counts.shape[1]
    samples = Observations(medians.reshape(shape), variances.reshape(shape), scales.ravel())
    return _average_units(design, samples)


def _fill_missing(array: np.ndarray, axis: int) -> np.ndarray:
    """Replace NaN by the mean of the known values along `axis`, where there are any."""
    counts = np.isfinite(array).sum(axis=axis, keepdims=True)
    means = np.nansum(array, axis=axis, keepdims=True) / np.where(counts, counts, np.nan)
    return np.where(np.isfinite(array), array, means)
