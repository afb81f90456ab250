"""An immutable point in a kernel's feature space: a snapshot of a centroid."""

import copy
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import check_number, is_sparse
from somscape._data.matrices import make_row_slices
from somscape._parallel.threads import run_chunks
from somscape.centroid.evaluators import (
    DenseEvaluator,
    KernelEvaluator,
    ObjectEvaluator,
    Rows,
    count_rows,
    get_width,
    make_evaluator,
)
from somscape.centroid.inputs import OVERFLOW_ADVICE, as_samples, raise_not_finite
from somscape.kernels import Kernel


class FeatureVector:
    """The operators of a vector space, from a sum and a multiple."""

    __array_ufunc__ = None  # Makes a NumPy scalar on the left defer to `__rmul__`.

    def _add(self, other: FeatureVector) -> Any:
        raise NotImplementedError

    def _multiply(self, factor: float) -> Self:
        raise NotImplementedError

    def distance_function(self) -> DistanceFunction:
        raise NotImplementedError

    def __add__(self, other: object) -> Self:
        return self._add(other) if isinstance(other, FeatureVector) else NotImplemented

    def __radd__(self, other: object) -> Self:
        """Accept the 0 that `sum` starts from."""
        return self._multiply(1.0) if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: object) -> Self:
        return self._add(-other) if isinstance(other, FeatureVector) else NotImplemented

    def __neg__(self) -> Self:
        return self._multiply(-1.0)

    def __mul__(self, factor: float) -> Self:
        if not isinstance(factor, Real):
            return NotImplemented
        return self._multiply(check_number(factor, "the factor"))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Self:
        if not isinstance(divisor, Real):
            return NotImplemented
        if check_number(divisor, "the divisor") == 0:
            raise InputError("a centroid cannot be divided by 0.")
        return self * (1 / float(divisor))


def scale_squared_norm(squared_norm: float, factor: float) -> float:
    """Return the squared norm after scaling by `factor`; raise an error if it overflows."""
    if not math.isfinite(scaled := squared_norm * factor * factor):
        raise InputError(f"scaling by {factor:g} overflows. {OVERFLOW_ADVICE}")
    return scaled


class DistanceFunction(FeatureVector):
    """The point `Σ weights[i] φ(dictionary[i])`. Calling it gives distances to samples or points.

    It is immutable; `+`, `-`, `*` and `/` return new points.
    """

    def __init__(
        self,
        kernel: Kernel,
        evaluator: KernelEvaluator,
        vectors: Rows,
        weights: np.ndarray,
        squared_norm: float | None = None,
        n_jobs: int = -1,
    ) -> None:
        self._kernel, self._evaluator, self._vectors, self._weights = (
            kernel,
            evaluator,
            vectors,
            weights,
        )
        self._cached_norm, self._n_jobs = squared_norm, n_jobs

    @property
    def kernel(self) -> Kernel:
        return self._kernel

    @property
    def dictionary(self) -> Rows:
        return self._evaluator.convert_rows(self._vectors).copy()

    @property
    def weights(self) -> np.ndarray:
        return self._weights.copy()

    @property
    def squared_norm(self) -> float:
        if self._cached_norm is None:
            self._cached_norm = self._compute_inner_product(self)
        return self._cached_norm

    @property
    def _width(self) -> int | None:
        return get_width(self._vectors) or None

    def distance_function(self) -> Self:
        return self

    def distance(self, x: Any) -> Any:
        """Return the distance to a sample, to each row of a table, or to another point."""
        if isinstance(x, FeatureVector):
            return math.sqrt(max((self - x.distance_function()).squared_norm, 0))
        return self._evaluate_samples(x, distances=True)

    __call__ = distance

    def inner_product(self, x: Any) -> Any:
        """Return the inner product with a sample, with each row of a table, or with a point."""
        if isinstance(x, FeatureVector):
            return self._compute_inner_product(self._check_compatible(x))
        return self._evaluate_samples(x, distances=False)

    def _check_compatible(self, other: FeatureVector) -> DistanceFunction:
        """Return `other` as a point; raise an error unless its kernel and width are equal."""
        point = other.distance_function()
        if point.kernel != self.kernel:
            raise InputError(f"the kernels must be equal; got {self.kernel} and {point.kernel}.")
        if self._width and point._width and self._width != point._width:
            raise InputError(f"one centroid has {self._width} columns, the other {point._width}.")
        return point

    def _compute_products(self, evaluator: KernelEvaluator, rows: Rows) -> np.ndarray:
        if not len(self._weights):
            return np.zeros(count_rows(rows))
        return evaluator.compute_weighted_sums(self._vectors, self._weights, rows)

    def _compute_checked_products(self, evaluator: KernelEvaluator, rows: Rows) -> np.ndarray:
        # An infinite value can give finite products, but never a finite value with itself.
        return np.where(
            np.isfinite(evaluator.compute_diagonal(rows)),
            self._compute_products(evaluator, rows),
            np.nan,
        )

    def _compute_distances(self, evaluator: KernelEvaluator, rows: Rows) -> np.ndarray:
        squared = (
            evaluator.compute_diagonal(rows)
            + self.squared_norm
            - 2 * self._compute_products(evaluator, rows)
        )
        return np.sqrt(np.maximum(squared, 0))

    def _evaluate_samples(self, x: Any, *, distances: bool) -> Any:
        evaluator = self._evaluator
        rows, is_single = as_samples(x, not isinstance(evaluator, ObjectEvaluator), self._width)
        # Fast path for one dense row, unless a subclass overrides the distance computation.
        if is_single and type(self) is DistanceFunction and isinstance(evaluator, DenseEvaluator):
            diagonal, product = evaluator.evaluate_single_row(self._vectors, self._weights, rows)
            if not math.isfinite(squared := diagonal + self.squared_norm - 2 * product):
                raise_not_finite(rows)
            return math.sqrt(max(squared, 0)) if distances else product
        results = self._evaluate_rows(
            rows, self._compute_distances if distances else self._compute_checked_products
        )
        return float(results[0]) if is_single else results

    def _get_evaluator(self, rows: Rows) -> KernelEvaluator:
        return self._evaluator if len(self._weights) else make_evaluator(self.kernel, rows)

    def _evaluate_rows(
        self, rows: Rows, compute: Callable[[KernelEvaluator, Rows], np.ndarray]
    ) -> np.ndarray:
        evaluator, results = self._get_evaluator(rows), np.empty(count_rows(rows))

        def evaluate_chunk(chunk: slice) -> None:
            with np.errstate(over="ignore", invalid="ignore"):
                results[chunk] = compute(evaluator, evaluator.convert_rows(rows[chunk]))

        if len(results) == 1:
            evaluate_chunk(slice(None))
        else:
            size = evaluator.get_chunk_size(self._vectors if len(self._weights) else rows[:0])
            n_jobs = 1 if isinstance(evaluator, ObjectEvaluator) else self._n_jobs
            run_chunks(evaluate_chunk, make_row_slices(len(results), size), n_jobs)
        if not np.isfinite(results).all():
            raise_not_finite(rows)
        return results

    def _compute_inner_product(self, other: DistanceFunction) -> float:
        if not len(other._weights):
            return 0.0
        return float(
            np.sum(other._weights * self._evaluate_rows(other._vectors, self._compute_products))
        )

    def _multiply(self, factor: float) -> Self:
        scaled = copy.copy(self)
        scaled._cached_norm = scale_squared_norm(self.squared_norm, factor)
        scaled._weights = self._weights * factor
        return scaled

    def _add(self, other: FeatureVector) -> DistanceFunction:
        point = self._check_compatible(other)
        if not (len(self._weights) and len(point._weights)):
            return self if len(self._weights) else point
        evaluator = point._evaluator if is_sparse(point._vectors) else self._evaluator
        vectors, others = (
            evaluator.convert_rows(self._vectors),
            evaluator.convert_rows(point._vectors),
        )
        if evaluator.are_equal(vectors, others):
            weights = self._weights + point._weights
        else:
            vectors = evaluator.stack_rows(vectors, others)
            weights = np.concatenate([self._weights, point._weights])
        return DistanceFunction(self.kernel, evaluator, vectors, weights, n_jobs=self._n_jobs)

    def __repr__(self) -> str:
        return f"<DistanceFunction of {len(self._weights)} vectors, with {self.kernel!r}>"
