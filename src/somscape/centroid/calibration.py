"""The null distribution of the drift statistic, by a circular block bootstrap of the reference.

The block length follows from the autocorrelation. Each run includes a sampling error in the
reference mean, as the real stream does.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from somscape._compute.cpu import drift
from somscape._parallel.threads import map_chunks

_N_RUNS = 256
_MAX_RUN_STEPS = 30_000


class DriftCalibration(NamedTuple):
    """Squared distances: the alarm threshold, and the mean without drift."""

    threshold: float
    null_mean: float
    block: int  #: The bootstrap's block length; 1 for independent rows.


class _Dependence(NamedTuple):
    """The effect of the rows' autocovariance on the squared distance and on its bootstrap."""

    block_length: int
    mean: float
    variance_ratio: float  #: `mean` divided by the mean under the block bootstrap.
    dof: float  #: Degrees of freedom of a chi-square with the same coefficient of variation.
    bootstrap_dof: float  #: Lower, since a short reference has spurious correlations.


def _estimate_dof(covariance: np.ndarray) -> float:
    return float(np.trace(covariance) ** 2 / np.square(covariance).sum())


def _estimate_dependence(features: np.ndarray, rate: float) -> _Dependence:
    """Lag k adds its autocovariance times (1 - rate)**k to the forgetting centroid's variance.

    The sum is truncated at twice the lag beyond which its changes are within sampling error.
    """
    from scipy import fft

    n_rows = len(features)
    lags = np.arange(max(min(round(4 / rate), n_rows // 4), 1))
    length = fft.next_fast_len(n_rows + len(lags), real=True)
    spectra = fft.rfft(features.T, length)
    power = np.sum(np.abs(spectra) ** 2, axis=0, dtype=np.float64)
    covariance = fft.irfft(power, length)[: len(lags)] / (n_rows - lags)
    row_dof = _estimate_dof((features.T @ features).astype(np.float64))

    weights, min_variance = np.where(lags, 2, 1) * (1 - rate) ** lags, 0.05 * covariance[0]
    # Centering lowers every autocovariance by the variance of that mean.
    centering = 1 - np.cumsum(weights) / n_rows
    variances = np.maximum(np.cumsum(weights * covariance) / centering, min_variance)
    errors = np.sqrt(np.cumsum(weights**2) / (n_rows * row_dof))
    max_lag = next(
        lag
        for lag in lags
        if np.all(np.abs(np.log(variances[lag:] / variances[lag])) <= 3 * errors[lag:])
    )
    max_lag = min(2 * max_lag, lags[-1])
    block_length = min(3 * max_lag + 1, max(n_rows // 4, 1))

    weights *= np.maximum(1 - lags / block_length, 0)
    variance_ratio = variances[max_lag] / max(
        np.sum((weights * covariance)[: max_lag + 1]), min_variance
    )
    spectra *= np.sqrt(np.maximum(fft.rfft(weights, length).real, 0)).astype(np.float32)
    bootstrap_dof = _estimate_dof((spectra @ spectra.conj().T).real.astype(np.float64))
    sampling_noise = (1 + np.sum(weights[1:] ** 2) / 2) / n_rows
    dof = 1 / max(1 / bootstrap_dof - sampling_noise, 1 / max(row_dof, bootstrap_dof))
    return _Dependence(
        int(block_length),
        variances[max_lag] * rate / (2 - rate),
        variance_ratio,
        dof,
        bootstrap_dof,
    )


def calibrate_threshold(
    features: np.ndarray,
    rate: float,
    run_length: float,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> DriftCalibration:
    """Find the squared distance that is first reached after `run_length` rows, on average.

    Requires: `features` are the reference's, in order, centered, in float32.
    """
    from scipy.special import chdtrc, chdtri

    n_rows, size = features.shape
    if np.abs(features).max() < 1e-6:  # The reference is constant, and any change is drift.
        return DriftCalibration(1e-4 * rate, 0.0, 1)
    block_length, mean, variance_ratio, dof, bootstrap_dof = _estimate_dependence(features, rate)
    n_steps = round(min(run_length, max(_MAX_RUN_STEPS, 20 / rate)))
    sums = np.cumsum(
        np.concatenate([features[:1] * 0, features, features[:block_length]]), 0, np.float64
    )
    block_sums = (sums[block_length:][:n_rows] - sums[:n_rows]).astype(np.float32)
    # The error of the mean is a sum over blocks, approximated by at most 256 of them.
    n_blocks = min(n_rows // block_length, 256)

    def simulate_peak(n_streams: int, seed: int) -> float:
        generator = np.random.default_rng(seed)
        offset = block_sums[generator.integers(n_rows, size=n_blocks)].sum(axis=0)
        offset *= math.sqrt(n_streams / (n_blocks * n_rows * block_length))
        starts = generator.integers(n_rows, size=-(-n_steps // block_length) * n_streams)
        centroid = np.zeros(size, np.float32)
        return drift.simulate_run(
            features, starts, n_streams, block_length, n_steps, offset, rate, centroid
        )

    def simulate_threshold(n_streams: int) -> float:
        runs = map_chunks(
            partial(simulate_peak, n_streams), rng.integers(2**63, size=_N_RUNS), n_jobs
        )
        peaks = np.fromiter(runs, float) * variance_ratio / n_streams
        # A run is shorter than its mean length with probability 1 - 1/e. Peaks have an exponential
        # tail, so the threshold is linear in the logarithm of the run length.
        step = peaks.std() * math.sqrt(6) / math.pi
        return float(np.quantile(peaks, 1 / math.e) + step * math.log(max(run_length / n_steps, 1)))

    threshold = simulate_threshold(1)
    if block_length > 1:
        # One stream of long blocks only repeats the reference's excursions. A sum of three has the
        # same autocovariance and new excursions, but some of those are infeasible, hence the cap.
        threshold = min(simulate_threshold(3), 1.25 * threshold)
    # Take the same quantile of the narrower distribution that fresh rows will have.
    center = mean * (1 + 2 / (rate * n_rows))
    tail = max(chdtrc(bootstrap_dof, bootstrap_dof * threshold / center), 1e-300)
    threshold = float(min(center * chdtri(dof, tail) / dof, threshold))
    return DriftCalibration(threshold, float(min(mean, threshold / 1.2)), block_length)
