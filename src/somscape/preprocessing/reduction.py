"""Reducing very wide or sparse rows to their principal components."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from somscape._compute.blas import single_threaded_blas
from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu import features
from somscape._compute.linalg import find_principal_axes
from somscape._data.executor import Executor
from somscape._data.matrices import select_finite_rows
from somscape._data.sampling import locate_rows, select_rows
from somscape._data.source import Chunk, Source

AUTO_COMPONENTS = 64
#: Input with more columns is reduced by default. Sparse input has the lower limit.
MAX_DENSE_COLUMNS, MAX_SPARSE_COLUMNS = 2048, 1024
#: The greatest fraction of nonzero values in sparse input.
MAX_SPARSE_DENSITY = 0.2
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_BYTES = 16_384, 2**28
_EXTRA_AXES, _N_ITERATIONS = 16, 4


@dataclass(frozen=True, eq=False)
class Reduction:
    """Computes `(rows - means) @ axes`, in float32.

    Attributes
    ----------
    axes : orthonormal columns, by decreasing variance.
    variances : that of each component in the fitted sample.
    retained_fraction : their share of the sample's total variance.
    """

    means: np.ndarray
    axes: np.ndarray
    variances: np.ndarray
    retained_fraction: float

    def __reduce__(self) -> tuple[object, ...]:
        return Reduction, (self.means, self.axes, self.variances, self.retained_fraction)

    @cached_property
    def _padded_axes(self) -> np.ndarray:
        n_columns, n_components = self.axes.shape
        padded = allocate_aligned((n_columns, round_up(n_components, features.BLOCK)), np.float32)
        padded[:, :n_components] = self.axes
        return padded

    @cached_property
    def _projected_means(self) -> np.ndarray:
        return self._multiply(self.means[None])

    def _multiply(self, matrix: np.ndarray) -> np.ndarray:
        products = np.empty((len(matrix), self._padded_axes.shape[1]), np.float32)
        features.project_rows(matrix, self._padded_axes, products)
        return products[:, : self.axes.shape[1]]

    def project(self, matrix: np.ndarray) -> np.ndarray:
        return self._multiply(matrix) - self._projected_means

    def invert(self, components: np.ndarray, columns: list[int] | slice) -> np.ndarray:
        with single_threaded_blas():
            return components @ self.axes[columns].T + self.means[columns]

    def select_leading_columns(self, count: int) -> list[int]:
        """Return the ascending indices of the columns with the most variance in the components."""
        variances = (self.axes**2 * self.variances).sum(axis=1)
        return sorted(np.argsort(-variances, kind="stable")[:count].tolist())


def sample_wide_rows(
    source: Source,
    names: Sequence[str],
    convert: Callable[[np.ndarray], np.ndarray],
    density: float,
    rng: np.random.Generator,
    executor: Executor,
) -> Any:
    """Return finite converted rows, as a CSR matrix if `density`, the nonzero fraction, is low."""
    from scipy import sparse

    is_sparse = density <= MAX_SPARSE_DENSITY
    row_bytes = int(len(names) * (16 * density if is_sparse else 4)) + 1
    selected = select_rows(source, min(_MAX_SAMPLE_BYTES // row_bytes, _MAX_SAMPLE_ROWS), rng)
    located = zip(*locate_rows(source, selected), strict=True)
    # The order of the rows decides the rounding, so that of the samples must not affect it.
    chunks, offsets = zip(*sorted(located, key=lambda p: source.samples[p[0].sample]), strict=True)
    blocks = executor.map(partial(_read_block, names, convert, is_sparse), chunks, offsets)
    if is_sparse:
        return sparse.vstack(list(blocks), "csr")
    matrix, row_count = np.empty((sum(map(len, offsets)), len(names)), np.float32), 0
    for block in blocks:
        matrix[row_count : row_count + len(block)] = block
        row_count += len(block)
    return matrix[:row_count]


def _read_block(
    names: Sequence[str],
    convert: Callable[[np.ndarray], np.ndarray],
    is_sparse: bool,
    chunk: Chunk,
    rows: np.ndarray,
) -> Any:
    from scipy import sparse

    block = select_finite_rows(convert(chunk.read_matrix(names, rows)))
    if not is_sparse:
        return block
    entries = np.flatnonzero(block != 0).astype(np.int32)  # Much faster than SciPy's conversion.
    return sparse.csr_array((block.ravel()[entries], divmod(entries, block.shape[1])), block.shape)


def fit_reduction(
    rows: Any, n_components: int, center: bool, rng: np.random.Generator
) -> Reduction:
    """Fit to a dense or CSR float32 matrix. Without `center`, the origin is kept."""
    from scipy.sparse.linalg import LinearOperator

    n_rows, n_columns = rows.shape
    means = np.zeros(n_columns, np.float32)
    if center:
        means[:] = rows.sum(axis=0, dtype=np.float64) / n_rows

    def multiply(axes: np.ndarray) -> np.ndarray:
        return rows @ axes - means @ axes

    def multiply_transposed(scores: np.ndarray) -> np.ndarray:
        return rows.T @ scores - np.multiply.outer(means, scores.sum(axis=0))

    centered: Any = LinearOperator(
        rows.shape, multiply, multiply_transposed, multiply, np.float32, multiply_transposed
    )
    n_components = min(n_components, n_rows, n_columns)
    axes = rng.standard_normal((n_columns, min(n_components + _EXTRA_AXES, n_columns)), np.float32)
    values = rows if isinstance(rows, np.ndarray) else rows.data[:, None]
    squared_sum = np.einsum("ij,ij->i", values, values).sum(dtype=np.float64)
    with single_threaded_blas():
        axes = find_principal_axes(centered, axes, _N_ITERATIONS)
        scores = multiply(axes).astype(np.float64)
        variances, rotation = np.linalg.eigh(scores.T @ scores / n_rows)
        axes = axes @ rotation[:, ::-1][:, :n_components]
    variances = np.maximum(variances[::-1][:n_components], 0)
    total_variance = squared_sum / n_rows - np.square(means, dtype=np.float64).sum()
    fraction = min(variances.sum() / total_variance, 1) if total_variance > 0 else 1
    return Reduction(means, axes.astype(np.float32), variances, float(fraction))
