"""Kernel evaluation on the three representations of samples.

Dense rows are a C-ordered float64 matrix, sparse rows a CSR array with sorted columns, and the
samples of a Python kernel a list of objects.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from somscape import kernels
from somscape._base.errors import InputError
from somscape._base.validation import is_sparse
from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu import kernel_values
from somscape._compute.cpu.kernel_values import TILE, KernelParams
from somscape._compute.linalg import compute_squared_norms

#: An ndarray, a SciPy CSR array or a list; the evaluator determines which.
Rows = Any
#: ‖x - v‖² is expanded into dot products only while cancellation costs under 4 bits.
_MAX_EXPANDED_EXPONENT = 12

KERNEL_TYPES: dict[type, int] = {
    kernels.RBF: kernel_values.RBF,
    kernels.Polynomial: kernel_values.POLYNOMIAL,
    kernels.Sigmoid: kernel_values.SIGMOID,
    kernels.Linear: kernel_values.LINEAR,
    kernels.HistogramIntersection: kernel_values.HISTOGRAM,
}


def get_kernel_params(kernel: kernels.Kernel) -> KernelParams | None:
    """Return the compiled form of a built-in kernel, or None for any other callable."""
    if type(kernel) is kernels.Offset:
        inner = get_kernel_params(kernel.kernel)
        return inner and inner._replace(offset=inner.offset + kernel.offset)
    kernel_type = KERNEL_TYPES.get(type(kernel))
    return None if kernel_type is None else KernelParams(kernel_type, **vars(kernel))


def count_rows(rows: Rows) -> int:
    return len(rows) if isinstance(rows, list) else rows.shape[0]


def get_width(rows: Rows) -> int | None:
    return None if isinstance(rows, list) else rows.shape[1]


class KernelEvaluator(ABC):
    """A kernel, with the operations on one representation of rows."""

    @abstractmethod
    def convert_rows(self, rows: Rows) -> Rows:
        """Return validated rows in this representation, copied only if necessary."""

    @abstractmethod
    def stack_rows(self, a: Rows, b: Rows) -> Rows: ...

    def take_rows(self, rows: Rows, indices: np.ndarray) -> Rows:
        return rows[indices]

    @abstractmethod
    def are_equal(self, a: Rows, b: Rows) -> bool: ...

    @abstractmethod
    def compute_diagonal(self, rows: Rows) -> np.ndarray:
        """Return k(x, x) for each row."""

    @abstractmethod
    def compute_weighted_sums(self, vectors: Rows, weights: np.ndarray, rows: Rows) -> np.ndarray:
        """Return, for each row, the weighted sum of its kernel values with the vectors."""

    @abstractmethod
    def get_chunk_size(self, vectors: Rows) -> int:
        """Return the number of rows to evaluate against `vectors` per call."""


class DenseEvaluator(KernelEvaluator):
    def __init__(self, params: KernelParams) -> None:
        self.params = params

    def convert_rows(self, rows: Rows) -> np.ndarray:
        return np.ascontiguousarray(rows.toarray() if is_sparse(rows) else rows, np.float64)

    def stack_rows(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.concatenate([a, b])

    def are_equal(self, a: np.ndarray, b: np.ndarray) -> bool:
        return np.array_equal(a, b)

    def compute_diagonal(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty(len(rows))
        kernel_values.compute_diagonal(self.params, rows, out)
        return out

    def compute_weighted_sums(
        self, vectors: np.ndarray, weights: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        out = np.empty(len(rows))
        scratch = allocate_aligned((64 + rows.shape[1]) * TILE, np.float64, None)
        values, columns = scratch[: 64 * TILE], scratch[64 * TILE :]
        if self.params.kernel_type == kernel_values.RBF and len(rows) >= max(len(vectors), 128):
            center, scale = vectors.mean(axis=0), self.params.gamma / math.log(2)
            centered = vectors - center
            exponents = -scale * compute_squared_norms(centered)
            if exponents.min(initial=0) > -_MAX_EXPANDED_EXPONENT:
                packed = np.zeros((round_up(len(vectors), 4), rows.shape[1] + 2))
                packed[: len(vectors)] = np.column_stack([2 * scale * centered, exponents, weights])
                kernel_values.compute_rbf_sums(packed, center, scale, rows, columns, values, out)
                return out + self.params.offset * weights.sum()
        kernel_values.compute_weighted_sums(
            self.params, vectors, weights, rows, columns, values, out
        )
        return out

    def evaluate_single_row(
        self, vectors: np.ndarray, weights: np.ndarray, row: Rows
    ) -> tuple[float, float]:
        """Return `compute_diagonal` and `compute_weighted_sums` of one row in a single call."""
        values = np.empty(len(vectors) + 1)
        return kernel_values.evaluate_single_row(
            self.params, vectors, weights, self.convert_rows(row), values
        )

    def get_chunk_size(self, vectors: np.ndarray) -> int:
        n_vectors, width = vectors.shape
        n_rows = min(2**26 // ((n_vectors + 1) * (width + 16)), 2**16 // width)
        return max(n_rows // 32, 1) * 32


class TabulatedEvaluator(KernelEvaluator):
    """An evaluator that precomputes kernel values as a table."""

    @abstractmethod
    def compute_table(self, vectors: Rows, rows: Rows) -> np.ndarray:
        """Return the kernel values, of shape (n_vectors, n_rows)."""

    def compute_weighted_sums(self, vectors: Rows, weights: np.ndarray, rows: Rows) -> np.ndarray:
        return np.einsum("i,ij->j", weights, self.compute_table(vectors, rows))


class SparseEvaluator(TabulatedEvaluator):
    def __init__(self, params: KernelParams) -> None:
        self.params = params

    def convert_rows(self, rows: Rows) -> Rows:
        from scipy.sparse import csr_array

        rows = csr_array(rows, dtype=np.float64)
        if not rows.has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        return rows

    def stack_rows(self, a: Rows, b: Rows) -> Rows:
        from scipy.sparse import vstack

        return vstack([a, b], format="csr")

    def are_equal(self, a: Rows, b: Rows) -> bool:
        return a.shape == b.shape and (a != b).nnz == 0

    def compute_diagonal(self, rows: Rows) -> np.ndarray:
        (starts, _, values), out = _get_csr_arrays(rows), np.empty(rows.shape[0])
        kernel_values.compute_sparse_diagonal(self.params, starts, values, out)
        return out

    def compute_table(self, vectors: Rows, rows: Rows) -> np.ndarray:
        buckets = np.full(4 << int(rows.nnz).bit_length(), -1, np.int64)
        scratch = buckets, np.empty(2 * rows.nnz, np.int64), np.empty(rows.shape[0])
        out = np.empty((vectors.shape[0], rows.shape[0]))
        kernel_values.evaluate_sparse(
            self.params, *_get_csr_arrays(vectors), *_get_csr_arrays(rows), *scratch, out
        )
        return out

    def get_chunk_size(self, vectors: Rows) -> int:
        return 128


def _get_csr_arrays(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts, columns = rows.indptr.astype(np.int64), rows.indices.astype(np.int64)
    return starts, columns, np.ascontiguousarray(rows.data)


class ObjectEvaluator(TabulatedEvaluator):
    def __init__(self, kernel: kernels.Kernel) -> None:
        self.kernel = kernel

    def convert_rows(self, rows: list[object]) -> list[object]:
        """Copy mutable containers, which the caller may reuse; keep other objects' identity."""
        containers = np.ndarray, list, dict, set, bytearray
        return [copy.copy(row) if isinstance(row, containers) else row for row in rows]

    def stack_rows(self, a: list[object], b: list[object]) -> list[object]:
        return a + b

    def take_rows(self, rows: list[object], indices: np.ndarray) -> list[object]:
        return [rows[index] for index in indices]

    def are_equal(self, a: list[object], b: list[object]) -> bool:
        def is_equal(x: Any, y: Any) -> bool:
            return x is y or (type(x) is type(y) and np.array_equal(x, y))

        return len(a) == len(b) and all(map(is_equal, a, b, strict=True))

    def _evaluate_pair(self, a: object, b: object) -> float:
        value = self.kernel(a, b)
        try:
            if math.isfinite(value):
                return float(value)
        except TypeError:
            pass
        raise InputError(f"the kernel must return a finite number; got {value!r}.")

    def compute_diagonal(self, rows: list[object]) -> np.ndarray:
        return np.array([self._evaluate_pair(row, row) for row in rows])

    def compute_table(self, vectors: list[object], rows: list[object]) -> np.ndarray:
        values = [self._evaluate_pair(vector, row) for vector in vectors for row in rows]
        return np.reshape(values, (len(vectors), len(rows))).astype(np.float64)

    def get_chunk_size(self, vectors: list[object]) -> int:
        return 1


def make_evaluator(kernel: kernels.Kernel, rows: Rows) -> KernelEvaluator:
    """Return the evaluator for the representation of `rows`."""
    params = get_kernel_params(kernel)
    if params is None:
        return ObjectEvaluator(kernel)
    return SparseEvaluator(params) if is_sparse(rows) else DenseEvaluator(params)
