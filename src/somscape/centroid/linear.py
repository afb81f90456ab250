"""The exact centroid of a linear kernel, which needs no dictionary."""

import copy
import math
from typing import Self

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import is_sparse
from somscape._compute.cpu import centroid_training as training
from somscape._compute.cpu.kernel_values import LINEAR
from somscape._data.matrices import make_row_slices
from somscape._data.schema import compute_chunk_size
from somscape.centroid.dictionary import Resources
from somscape.centroid.distance_function import DistanceFunction, FeatureVector
from somscape.centroid.evaluators import (
    DenseEvaluator,
    KernelEvaluator,
    Rows,
    SparseEvaluator,
    get_kernel_params,
)
from somscape.centroid.inputs import Scales, compute_final_weights, raise_not_finite
from somscape.kernels import Kernel

_SPARSE_CHUNK_ROWS = 64


def is_linear(kernel: Kernel) -> bool:
    params = get_kernel_params(kernel)
    return params is not None and params.kernel_type == LINEAR


class LinearPoint(DistanceFunction):
    """A point for the kernel `a·b + offset`, evaluated on differences to avoid cancellation.

    It is one vector with weight 1; with an offset, the zero vector carries the rest of the weight.
    """

    _evaluator: DenseEvaluator

    @classmethod
    def from_vector(
        cls, kernel: Kernel, evaluator: DenseEvaluator, vector: np.ndarray, mass: float, n_jobs: int
    ) -> Self:
        vectors, weights = vector[None].copy(), np.ones(1)
        if evaluator.params.offset:
            vectors, weights = np.stack([vector, np.zeros_like(vector)]), np.array([1, mass - 1])
        squared_norm = float(np.square(vector).sum()) + evaluator.params.offset * mass * mass
        return cls(kernel, evaluator, vectors, weights, squared_norm, n_jobs)

    def _get_evaluator(self, rows: Rows) -> KernelEvaluator:
        return SparseEvaluator(self._evaluator.params) if is_sparse(rows) else self._evaluator

    def _compute_products(self, evaluator: KernelEvaluator, rows: Rows) -> np.ndarray:
        vector, offset = self._vectors[0], self._evaluator.params.offset
        products = rows @ vector if is_sparse(rows) else np.einsum("ij,j->i", rows, vector)
        return self._weights[0] * products + offset * self._weights.sum()

    def _compute_distances(self, evaluator: KernelEvaluator, rows: Rows) -> np.ndarray:
        if is_sparse(rows):
            return super()._compute_distances(evaluator, rows)
        differences, excess_mass = (
            rows - self._weights[0] * self._vectors[0],
            self._weights.sum() - 1,
        )
        squared = (
            np.einsum("ij,ij->i", differences, differences)
            + self._evaluator.params.offset * excess_mass * excess_mass
        )
        return np.sqrt(np.maximum(squared, 0))

    def _add(self, other: FeatureVector) -> DistanceFunction:
        point = self._check_compatible(other)
        vector, mass = self._weights @ self._vectors, self._weights.sum() + point._weights.sum()
        if len(point._weights):
            vector += point._weights @ point._vectors
        return self.from_vector(self.kernel, self._evaluator, vector, mass, self._n_jobs)


class LinearSum:
    """The weighted sum of the samples, and of their weights. A substitute for `Dictionary`."""

    def __init__(self, kernel: Kernel, template: Rows) -> None:
        params = get_kernel_params(kernel)
        assert params is not None
        self.kernel, self.evaluator, self.width = kernel, DenseEvaluator(params), template.shape[1]
        self.size = 2 if params.offset else 1
        self._vector, self._mass = np.zeros(self.width), 0.0

    def to_point(self, n_jobs: int) -> DistanceFunction:
        return LinearPoint.from_vector(
            self.kernel, self.evaluator, self._vector, self._mass, n_jobs
        )

    def scale(self, factor: float) -> None:
        self._vector, self._mass = self._vector * factor, self._mass * factor

    def copy(self, *, share_vectors: bool) -> Self:
        return copy.copy(self)  # The vector is replaced, never changed.

    def train_rows(
        self,
        rows: Rows,
        scales: Scales,
        rule: training.TrainingRule,
        test_mode: int,
        resources: Resources,
    ) -> np.ndarray | None:
        """Train atomically on `rows`; return their distances unless `test_mode` is NO_TEST."""
        vector, mass, n_rows = self._vector.copy(), self._mass, rows.shape[0]
        distances = None if test_mode == training.NO_TEST else np.empty(n_rows)
        size = compute_chunk_size(self.width)
        if is_sparse(rows):
            size = 4096 if distances is None else _SPARSE_CHUNK_ROWS
        with np.errstate(over="ignore", invalid="ignore"):
            for chunk in make_row_slices(n_rows, size):
                pairs = scales.get_pairs(chunk.start, chunk.stop)
                out = np.empty(len(pairs)) if distances is None else distances[chunk]
                train_chunk = self._train_sparse if is_sparse(rows) else self._train_dense
                mass = train_chunk(vector, mass, rows[chunk], pairs, test_mode, out)
            if not math.isfinite(np.square(vector).sum() + mass * mass):
                raise_not_finite(rows)
        self._vector, self._mass = vector, float(mass)
        return distances

    def _train_dense(
        self,
        vector: np.ndarray,
        mass: float,
        rows: Rows,
        pairs: np.ndarray,
        test_mode: int,
        out: np.ndarray,
    ) -> float:
        offset, rows = self.evaluator.params.offset, self.evaluator.convert_rows(rows)
        return training.train_linear(vector, mass, offset, rows, pairs, test_mode, out)

    def _train_sparse(
        self,
        vector: np.ndarray,
        mass: float,
        rows: Rows,
        pairs: np.ndarray,
        test_mode: int,
        out: np.ndarray,
    ) -> float:
        decay, row_weights = compute_final_weights(pairs)
        if test_mode != training.NO_TEST:
            # Columns that are zero in all `rows` decay together, so their norm represents them.
            used_columns = np.unique(rows.indices)
            reduced = np.append(
                vector[used_columns], np.linalg.norm(np.delete(vector, used_columns))
            )
            dense = np.pad(rows[:, used_columns].toarray(), [(0, 0), (0, 1)])
            self._train_dense(reduced, mass, dense, pairs, test_mode, out)
        vector *= decay
        vector += row_weights @ rows
        return decay * mass + row_weights.sum()

    def to_state(self) -> State:
        return {"mass": self._mass}

    @classmethod
    def from_state(cls, state: State, kernel: Kernel, vectors: Rows) -> Self:
        self = cls(kernel, vectors)
        self._vector, self._mass = self.evaluator.convert_rows(vectors)[0], float(state["mass"])
        if not math.isfinite(self._mass):
            raise InputError("the centroid is corrupt: it has non-finite values.")
        return self
