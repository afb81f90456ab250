"""Kernels for `KernelCentroid`: immutable values that compare by their parameters.

Calling one gives its value for two vectors. A centroid evaluates these six in compiled code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from somscape._base.errors import InputError
from somscape._base.validation import Matrix, check_number, is_sparse

__all__ = ["RBF", "HistogramIntersection", "Kernel", "Linear", "Offset", "Polynomial", "Sigmoid"]

#: Any symmetric function of two samples that returns a number.
Kernel = Callable[[Any, Any], float]


def _as_vectors(a: Matrix, b: Matrix) -> tuple[np.ndarray, np.ndarray]:
    a, b = (np.asarray(x.toarray() if is_sparse(x) else x, np.float64).squeeze() for x in (a, b))
    if a.ndim > 1 or a.shape != b.shape:
        raise InputError(f"a kernel takes two vectors of one length; got {a.shape} and {b.shape}.")
    return a.ravel(), b.ravel()


def _check_parameters(kernel: object, **minimums: float) -> None:
    """Convert each named parameter to a float that exceeds its minimum."""
    for name, minimum in minimums.items():
        value = check_number(getattr(kernel, name), name, minimum, above=True)
        object.__setattr__(kernel, name, value)


@dataclass(frozen=True)
class RBF:
    """`exp(-gamma ‖a - b‖²)`. A good `gamma` is one over the typical squared distance of rows."""

    gamma: float = 0.1

    def __post_init__(self) -> None:
        _check_parameters(self, gamma=0)

    def __call__(self, a: ArrayLike, b: ArrayLike) -> float:
        a, b = _as_vectors(a, b)
        return math.exp(-self.gamma * np.sum((a - b) ** 2))


@dataclass(frozen=True)
class Polynomial:
    """`(gamma a·b + coef) ** degree`. A fractional degree needs a base that is never negative."""

    gamma: float = 1.0
    coef: float = 0.0
    degree: float = 1.0

    def __post_init__(self) -> None:
        _check_parameters(self, gamma=0, degree=0, coef=-math.inf)

    def __call__(self, a: ArrayLike, b: ArrayLike) -> float:
        return float((self.gamma * np.dot(*_as_vectors(a, b)) + self.coef) ** self.degree)


@dataclass(frozen=True)
class Sigmoid:
    """`tanh(gamma a·b + coef)`. It is not positive definite: squared norms can be negative."""

    gamma: float = 0.1
    coef: float = -1.0

    def __post_init__(self) -> None:
        _check_parameters(self, gamma=-math.inf, coef=-math.inf)

    def __call__(self, a: ArrayLike, b: ArrayLike) -> float:
        return math.tanh(self.gamma * np.dot(*_as_vectors(a, b)) + self.coef)


@dataclass(frozen=True)
class Linear:
    """`a·b`. Its centroid is exact: a dictionary of one vector, the weighted sum of the samples."""

    def __call__(self, a: ArrayLike, b: ArrayLike) -> float:
        return float(np.dot(*_as_vectors(a, b)))


@dataclass(frozen=True)
class HistogramIntersection:
    """`Σ min(a_j, b_j)`, for counts and other values that are never negative."""

    def __call__(self, a: ArrayLike, b: ArrayLike) -> float:
        return float(np.minimum(*_as_vectors(a, b)).sum())


@dataclass(frozen=True)
class Offset:
    """`kernel(a, b) + offset`, around any kernel."""

    kernel: Kernel = RBF()
    offset: float = 0.01

    def __post_init__(self) -> None:
        if not callable(self.kernel) or isinstance(self.kernel, type):
            raise InputError(f"Offset takes a kernel first, as in RBF(); got {self.kernel!r}.")
        _check_parameters(self, offset=-math.inf)

    def __call__(self, a: ArrayLike, b: ArrayLike) -> float:
        return self.kernel(a, b) + self.offset
