"""Samples as centroids on shared landmarks, and the distances between them.

A sample is summarized by its mean RBF kernel against each landmark. Whitened, those means are
coordinates in which Euclidean distance is the maximum mean discrepancy (MMD).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._compute.blas import single_threaded_blas
from somscape._compute.linalg import compute_squared_distances, compute_squared_norms
from somscape._data.sampling import compute_sampling_keys

#: Rows retained per sample, to estimate its variance and its residual outside the landmarks' span.
PROBE_ROWS = 512
#: The cost of the residual estimate is quadratic in the total number of probes.
_MAX_TOTAL_PROBES = 4096
_BANDWIDTH_ROWS = 1000
#: Eigenvectors below this fraction of the largest eigenvalue contain only float32 rounding error.
_MIN_RELATIVE_EIGENVALUE = 1e-7


def estimate_gamma(rows: np.ndarray) -> float:
    """Return the RBF `gamma` that is one over the median squared distance of distinct rows."""
    from scipy.spatial.distance import pdist

    indices = _select_lowest(compute_sampling_keys(np.arange(len(rows))), _BANDWIDTH_ROWS)
    squared = pdist(rows[indices], "sqeuclidean")
    positive = squared[squared > 0]
    return 1 / float(np.median(positive)) if positive.size else 1.0


def select_dictionary(
    landmarks: np.ndarray, weights: np.ndarray, gamma: float, size: int
) -> np.ndarray:
    """Return the `size` landmarks that best span the weighted RBF features, by pivoted Cholesky.

    LAPACK's `dpstrf` has the same pivots and tolerance, but cannot stop after `size` of them.
    """
    if len(landmarks) <= size:
        return landmarks
    points = landmarks - np.median(landmarks, axis=0).astype(np.float64)
    norms, scales, residuals = compute_squared_norms(points), np.sqrt(weights), weights.copy()
    order, factor = np.arange(len(points)), np.empty((size, len(points)))
    tolerance = len(points) * 2.0**-53 * weights.max()
    with single_threaded_blas():
        for rank in range(size):
            best = rank + residuals[order[rank:]].argmax()
            if residuals[pivot := order[best]] <= tolerance:
                break
            order[rank], order[best] = pivot, order[rank]
            squared = np.maximum(norms + norms[pivot] - 2 * (points @ points[pivot]), 0)
            column = np.exp(-gamma * squared) * scales * scales[pivot]
            column -= factor[:rank, pivot] @ factor[:rank]
            factor[rank] = column / np.sqrt(residuals[pivot])
            residuals -= factor[rank] ** 2
    return landmarks[np.sort(order[:size])]


def _select_lowest(keys: np.ndarray, count: int) -> np.ndarray:
    selected = np.argpartition(keys, count)[:count] if len(keys) > count else np.arange(len(keys))
    return selected[np.argsort(keys[selected], kind="stable")]


@dataclass(frozen=True)
class SampleSummary:
    """The statistics of a sample that distances need. Chunk summaries are merged with `+`."""

    n_rows: int
    kernel_sums: np.ndarray
    probes: np.ndarray
    probe_ranks: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray, kernel_sums: np.ndarray, start: int = 0) -> SampleSummary:
        """Summarize finite `rows`, given the sum of their kernel values at each landmark.

        `start` is the index of the chunk's first row within its sample.
        """
        keys = compute_sampling_keys(np.arange(start, start + len(rows)))
        retained = _select_lowest(keys, PROBE_ROWS)
        return cls(len(rows), np.asarray(kernel_sums, np.float64), rows[retained], keys[retained])

    def __add__(self, other: SampleSummary) -> SampleSummary:
        keys = np.concatenate([self.probe_ranks, other.probe_ranks])
        retained = _select_lowest(keys, PROBE_ROWS)
        return SampleSummary(
            self.n_rows + other.n_rows,
            self.kernel_sums + other.kernel_sums,
            np.concatenate([self.probes, other.probes])[retained],
            keys[retained],
        )

    @property
    def kernel_means(self) -> np.ndarray:
        """The sample's smoothed density at each landmark; NaN if it has no rows."""
        return self.kernel_sums / (self.n_rows or np.nan)

    def to_state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> SampleSummary:
        summary = cls(**state)
        if summary.probes.ndim != 2 or summary.probe_ranks.shape != summary.probes.shape[:1]:
            raise InputError("a sample's summary is corrupt: its array shapes are inconsistent.")
        return summary


class SampleDistances(NamedTuple):
    """Sample x sample matrices, with NaN for a sample of fewer than two rows.

    Attributes
    ----------
    distances : MMD, with the bias of a finite sample removed; never negative.
    noise : the distance that sampling alone would put between samples of these sizes, before
        the bias is removed. A distance below it means nothing.
    """

    distances: np.ndarray
    noise: np.ndarray


class LandmarkFeatures:
    """The part of the RBF kernel's feature space that the landmarks span.

    Attributes
    ----------
    whitening : ndarray of shape (n_landmarks, n_directions)
        Turns kernel values at the landmarks into orthonormal coordinates.
    """

    def __init__(self, landmarks: np.ndarray, gamma: float) -> None:
        self.landmarks = np.asarray(landmarks, np.float64)
        self.gamma = float(gamma)
        eigenvalues, eigenvectors = np.linalg.eigh(
            self._evaluate_kernel(self.landmarks, self.landmarks)
        )
        retained = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
        self.whitening = eigenvectors[:, retained] / np.sqrt(eigenvalues[retained])

    def _evaluate_kernel(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        exponents = compute_squared_distances(A, B)
        exponents *= -self.gamma
        return np.exp(exponents, out=exponents)

    def compute_coordinates(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's feature vector; meant for thousands of rows, not millions."""
        return self._evaluate_kernel(rows, self.landmarks) @ self.whitening

    def compute_distances(self, samples: Sequence[SampleSummary]) -> SampleDistances:
        """Return the MMD between every two samples, and its noise level."""
        from scipy.spatial.distance import cdist

        usable = [i for i, sample in enumerate(samples) if sample.n_rows > 1]
        distances, noise = np.full((2, len(samples), len(samples)), np.nan)
        if usable:
            selected = [samples[i] for i in usable]
            means = np.array([sample.kernel_means for sample in selected]) @ self.whitening
            probe_count = min(PROBE_ROWS, max(_MAX_TOTAL_PROBES // len(selected), 2))
            errors, probes = np.empty(len(selected)), []
            for i, sample in enumerate(selected):
                coordinates = self.compute_coordinates(sample.probes)
                errors[i] = coordinates.var(axis=0, ddof=1).sum() / sample.n_rows
                probes.append((sample.probes[:probe_count], coordinates[:probe_count].copy()))
            bias = errors[:, None] + errors
            squared = (
                cdist(means, means, "sqeuclidean") - bias + self._estimate_residual_mmd(probes)
            )
            np.fill_diagonal(bias, 0)
            distances[np.ix_(usable, usable)] = np.sqrt(np.maximum(squared, 0))
            noise[np.ix_(usable, usable)] = np.sqrt(bias)
        return SampleDistances(distances, noise)

    def _estimate_residual_mmd(self, probes: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Estimate the squared MMD outside the landmarks' span, from (rows, coordinates).

        It matters for wide data and for rows far from every landmark. The estimate is unbiased
        but noisy, so it is shrunk towards zero by its own variance.
        """
        sizes = np.array([len(rows) for rows, _ in probes])
        starts = np.cumsum(sizes) - sizes
        all_rows, all_coordinates = (np.concatenate(part) for part in zip(*probes, strict=True))
        sums, squared_sums = np.zeros((2, len(probes), len(probes)))
        for i, (rows, coordinates) in enumerate(probes):
            residuals = self._evaluate_kernel(rows, all_rows[starts[i] :])
            residuals -= coordinates @ all_coordinates[starts[i] :].T
            np.fill_diagonal(residuals, 0)  # A row against itself is the bias.
            offsets = starts[i:] - starts[i]
            sums[i, i:] = sums[i:, i] = np.add.reduceat(residuals.sum(axis=0), offsets)
            residuals *= residuals
            squared_sums[i, i:] = squared_sums[i:, i] = np.add.reduceat(
                residuals.sum(axis=0), offsets
            )
        pairs = np.outer(sizes, sizes) - np.diag(sizes)
        means = sums / pairs
        variances = np.maximum(squared_sums / pairs - means**2, 0) / pairs
        residual_mmd = np.add.outer(means.diagonal(), means.diagonal()) - 2 * means
        error = 2 * np.add.outer(variances.diagonal(), variances.diagonal()) + 4 * variances
        shrinkage = np.divide(
            9 * error, residual_mmd**2, out=np.ones_like(residual_mmd), where=residual_mmd > 0
        )
        return residual_mmd * np.maximum(1 - shrinkage, 0)

    def rows_p_value(self, a: SampleSummary, b: SampleSummary) -> float:
        """Test whether two samples' rows, taken as independent draws, share one distribution.

        Without a difference the squared distance is a weighted sum of chi-squares, whose first
        three moments are matched here. It says nothing about groups of samples.
        """
        from scipy.special import chdtrc

        if min(a.n_rows, b.n_rows) < 2:
            return float("nan")
        distance = np.sum(((a.kernel_means - b.kernel_means) @ self.whitening) ** 2)
        pooled = self.compute_coordinates(np.concatenate([a.probes, b.probes]))
        covariance = np.atleast_2d(np.cov(pooled.T)) * (1 / a.n_rows + 1 / b.n_rows)
        weights = np.linalg.eigvalsh(covariance)
        first, second, third = (np.sum(weights**power) for power in (1, 2, 3))
        if first < 1e-20:  # The probes are all one row.
            return float(distance < 1e-12)
        degrees_of_freedom = second**3 / third**2
        return float(
            chdtrc(
                degrees_of_freedom, max((distance - first) * second / third + degrees_of_freedom, 0)
            )
        )
