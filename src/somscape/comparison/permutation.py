"""Testing a design by permuting whole samples, within blocks such as pairs or batches."""

import itertools
import math

import numpy as np

from somscape._data.matrices import make_row_slices
from somscape.comparison.design import (
    ModelMatrix,
    drop_absorbed_rows,
    find_column_basis,
    sum_by_code,
)

#: All permutations are enumerated up to this count; beyond it, this many are drawn.
MAX_PERMUTATIONS = 20_000
_BATCH_VALUES = 2**20
_MIN_FLOAT32_OBSERVATIONS = 300
_TIE_TOLERANCE = 1e-9
#: Permutations hardly sample the contrast between small and large samples, so with weights of
#: exactly 1 / variance that contrast is significant too often (9% at a level of 5%).
_WEIGHT_POWER = 1.2


class Permutations:
    """The permutations of a model's tested rows that are equally likely under the null hypothesis.

    Attributes
    ----------
    labels : permutation x observation: an index into the distinct tested rows. The observed
        assignment comes first.
    is_exact : whether all permutations are enumerated.
    """

    def __init__(self, model: ModelMatrix, rng: np.random.Generator) -> None:
        self._model = model
        self._rows, observed = np.unique(model.tested, axis=0, return_inverse=True)
        blocks = [np.flatnonzero(model.blocks == block) for block in np.unique(model.blocks)]
        count = math.prod(_count_arrangements(observed[block]) for block in blocks)
        self.is_exact = count <= MAX_PERMUTATIONS
        self.labels = np.tile(observed.astype(np.int16), (min(count, MAX_PERMUTATIONS), 1))
        period = 1
        for block in blocks:
            if self.is_exact:
                arrangements = _enumerate_arrangements(observed[block])
                self.labels[:, block] = arrangements[np.arange(count) // period % len(arrangements)]
                period *= len(arrangements)
            else:
                self.labels[1:, block] = rng.permuted(self.labels[1:, block], axis=1)

    def compute_min_p_value(self) -> float:
        """Return the smallest attainable p-value; swapping whole groups changes no statistic."""
        if not self.is_exact:
            return 1 / len(self.labels)
        tested = self._model.tested
        return self.test_gram_matrix(tested @ tested.T, np.zeros(len(tested)))

    def test_gram_matrix(self, gram: np.ndarray, sampling_variances: np.ndarray) -> float:
        """Return the p-value of the sum of squares that the tested columns explain (PERMANOVA).

        `gram` holds the observations' inner products. Each observation is weighted by its inverse
        variance, so that noisy samples in one group do not make the observed statistic extreme.
        The weights ignore the tested columns, so the test stays exact for exchangeable samples.
        """
        weights = np.ones(len(gram))
        if sampling_variances.min() > 0:
            weights = sampling_variances.min() / sampling_variances
            projection = self._project_residuals(np.eye(len(gram)), weights)
            excess = np.sum(projection * gram) - projection.diagonal() @ sampling_variances
            variances = sampling_variances + max(excess / np.trace(projection), 0)
            weights = (variances.min() / variances) ** _WEIGHT_POWER
        gram = gram / (np.abs(gram).max() or 1)
        residual_gram = self._project_residuals(self._project_residuals(gram, weights).T, weights)
        # With many observations, no permutation ties with the observed one: float32 is enough.
        dtype = np.float64 if len(gram) < _MIN_FLOAT32_OBSERVATIONS else np.float32
        residual_gram = residual_gram.astype(dtype)
        rows = self._rows - self._rows.mean(axis=0)
        rows /= np.linalg.norm(rows, axis=0)

        def compute_statistics(batch: slice) -> np.ndarray:
            X = rows[self.labels[batch]].mT.copy()
            flat = X.reshape(-1, len(gram))
            explained = (flat.astype(dtype) @ residual_gram).reshape(X.shape) @ X.mT
            norms = self._project_residuals(flat, weights).reshape(X.shape) @ X.mT
            norms += 1e-12 * np.eye(rows.shape[1])  # A permutation may coincide with a covariate.
            if rows.shape[1] == 1:
                return (explained / norms).ravel()
            return np.trace(np.linalg.solve(norms, explained), axis1=1, axis2=2)

        batches = self._make_batches(self._model.tested.size)
        statistics = np.concatenate([compute_statistics(batch) for batch in batches])
        return float(np.mean(statistics >= statistics[0] - _TIE_TOLERANCE))

    def _project_residuals(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Regress each of `rows` on the blocks and covariates; return weights times residuals."""
        _, covariates, blocks = self._model

        def center_in_blocks(array: np.ndarray) -> np.ndarray:
            means = sum_by_code(array * weights, blocks) / np.bincount(blocks, weights)
            return array - means[:, blocks]

        residuals = center_in_blocks(rows) * weights
        if not covariates.size:
            return residuals
        roots = np.sqrt(weights)[:, None]
        centered = drop_absorbed_rows(center_in_blocks(covariates.T), covariates.T)
        basis = find_column_basis(centered.T * roots) * roots
        return residuals - rows @ basis @ basis.T

    def test_measures(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return p-values and false-discovery rates for observation x measure `values`.

        Requires: the tested columns are group indicators, and there are no covariates.

        Few samples allow no small p-value, so Benjamini and Hochberg's rule would miss even a huge
        effect among many null ones. The rate is therefore the number of measures that are as
        extreme in an average permutation, over the number that are as extreme in the data.
        """
        blocks, group_count = self._model.blocks, len(self._rows)
        known = np.isfinite(values).astype(np.float64)
        indicators = np.eye(blocks.max() + 1)[blocks]
        filled, block_sizes = np.where(known, values, 0), indicators.T @ known
        block_means = indicators.T @ filled / np.maximum(block_sizes, 1)
        centered = np.where(known, filled - block_means[blocks], 0)
        norms = np.linalg.norm(centered, axis=0)
        centered /= np.where(norms > _TIE_TOLERANCE * np.abs(filled).max(axis=0), norms, np.inf)
        degrees_of_freedom = np.maximum(block_sizes - 1, 0).sum(axis=0) - group_count / 2 - 0.5

        def compute_explained_fractions(batch: slice) -> np.ndarray:
            groups = ((self.labels[batch] == g).astype(np.float64) for g in range(group_count))
            return np.sum([(g @ centered) ** 2 / np.maximum(g @ known, 1) for g in groups], axis=0)

        def standardize(fractions: np.ndarray) -> np.ndarray:
            """Put fractions from any number of samples on one scale (Bartlett's statistic)."""
            return -np.maximum(degrees_of_freedom, 0) * np.log1p(-np.minimum(fractions, 1 - 1e-6))

        thresholds = compute_explained_fractions(slice(1))[0] - _TIE_TOLERANCE
        observed = standardize(thresholds)
        own_counts, pooled_counts = np.zeros((2, len(thresholds)))
        for batch in self._make_batches(len(thresholds)):
            fractions = compute_explained_fractions(batch)
            own_counts += (fractions >= thresholds).sum(axis=0)
            pooled_counts += _count_at_least(standardize(fractions), observed)
        p_values = np.where(known.any(axis=0), own_counts / len(self.labels), np.nan)
        rates = pooled_counts / len(self.labels) / _count_at_least(observed, observed)
        order = observed.argsort()
        rates[order] = np.minimum.accumulate(rates[order])
        return p_values, np.maximum(np.minimum(rates, 1), p_values)

    def _make_batches(self, values_per_permutation: int) -> list[slice]:
        size = _BATCH_VALUES // max(values_per_permutation, self.labels.shape[1])
        return make_row_slices(len(self.labels), max(size, 16))


def _count_at_least(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return values.size - np.searchsorted(np.sort(values, axis=None), thresholds)


def _count_arrangements(labels: np.ndarray) -> int:
    repeats = np.bincount(labels).tolist()
    return math.factorial(len(labels)) // math.prod(map(math.factorial, repeats))


def _enumerate_arrangements(labels: np.ndarray) -> np.ndarray:
    """Return each distinct order of `labels` as a row, with the given order first."""
    others = labels[labels != labels[0]]
    if not others.size:
        return labels[None]
    inner = _enumerate_arrangements(others)
    indices = np.array(list(itertools.combinations(range(len(labels)), len(others))))
    arrangements = np.full((len(indices), len(inner), len(labels)), labels[0])
    np.put_along_axis(arrangements, indices[:, None], inner[None], axis=2)
    rows = arrangements.reshape(-1, len(labels))
    return np.roll(rows, -(rows == labels).all(axis=1).argmax(), axis=0)


def compute_gram_matrix(distances: np.ndarray, blocks: np.ndarray | None = None) -> np.ndarray:
    """Return the inner products of points at these distances, centered within each block."""
    gram = -0.5 * np.square(distances, dtype=np.float64)
    blocks = np.zeros(len(distances), int) if blocks is None else blocks
    for block in np.unique(blocks):
        members = blocks == block
        gram[members] -= gram[members].mean(axis=0)
        gram[:, members] -= gram[:, members].mean(axis=1, keepdims=True)
    return gram


def compute_explained_fraction(distances: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the fraction of the squared distances between `labels`, and its null expectation."""
    total, within = (np.trace(compute_gram_matrix(distances, blocks)) for blocks in (None, labels))
    expected = (len(np.unique(labels)) - 1) / (len(labels) - 1)
    return (float(1 - within / total) if total > 0 else 0.0), expected
