"""Finding each row's nearest landmarks, and summing rows by landmark."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from somscape._base.errors import InputError
from somscape._base.validation import (
    MAX_LANDMARKS,
    Matrix,
    as_matrix,
    check_count,
    get_dense_rows,
    require_finite,
)
from somscape._compute.backend import Backend, LandmarkTotals, check_device
from somscape._compute.cpu.backend import CpuBackend
from somscape._compute.cuda.arrays import (
    allocate_on_device,
    as_gpu_rows,
    is_on_gpu,
    make_placeholder,
    to_host,
)
from somscape._data.matrices import make_row_slices
from somscape._parallel.threads import reduce_chunks, run_chunks

_MAX_VALUE = 1e150  # Squares must fit in float64.


def as_landmarks(landmarks: ArrayLike, minimum: int = 1) -> np.ndarray:
    """Return a validated float64 copy."""
    matrix = as_matrix(to_host(landmarks), "landmarks")
    if not minimum <= matrix.shape[0] <= MAX_LANDMARKS:
        raise InputError(
            f"There must be {minimum} to {MAX_LANDMARKS:,} landmarks; got shape {matrix.shape}."
        )
    points = get_dense_rows(matrix).astype(np.float64)
    require_measurable(points, "landmarks")
    return points


def is_measurable(block: np.ndarray) -> bool:
    """Return whether distances can be computed from these values."""
    minimum, maximum = float(block.min(initial=0)), float(block.max(initial=0))
    return -_MAX_VALUE <= minimum <= maximum <= _MAX_VALUE


def require_measurable(X: Matrix, name: str = "X") -> None:
    """Raise an error that gives the cause unless all of `X` is measurable."""
    blocks = make_row_slices(X.shape[0], 2**18 // X.shape[1])
    if not all(is_measurable(get_dense_rows(X, rows)) for rows in blocks):
        require_finite(X, name)
        raise InputError(f"{name} must be within ±{_MAX_VALUE:g}. Scale the data down.")


def as_rows(X: Matrix, landmarks: np.ndarray) -> Matrix:
    """Return `X` as a matrix, if it has the landmarks' columns."""
    X = as_matrix(X)
    if X.shape[1] != landmarks.shape[1]:
        raise InputError(
            f"X has shape {X.shape} and the landmarks {landmarks.shape}; "
            "both need the same number of columns."
        )
    return X


def get_block(X: Matrix, rows: slice) -> Matrix:
    """Return a slice of the result of `validate_rows` in the form that the back end takes."""
    return X[rows] if is_on_gpu(X) else get_dense_rows(X, rows)


def require_assigned(X: Matrix, landmark: np.ndarray) -> None:
    """Raise an error that gives the cause if a search left any row without a landmark."""
    if len(landmark) and landmark.min() < 0:
        rows = np.unique(np.nonzero(to_host(landmark) < 0)[0])
        require_finite(as_matrix(to_host(X)), rows=rows)
        raise InputError(f"Row {rows[0]} of X is too large for its distances to be computed.")


def open_backend(landmarks: np.ndarray, device: str) -> Backend:
    """Prepare finite float64 landmarks on a checked device."""
    if device == "cuda":
        from somscape._compute.cuda.backend import CudaBackend

        return CudaBackend(landmarks)
    return CpuBackend(landmarks)


class LandmarkIndex:
    """Fixed landmarks, ready to be searched from any number of threads.

    No result depends on `n_jobs`, and no row's result on the other rows.
    """

    def __init__(self, landmarks: ArrayLike, device: str = "cpu") -> None:
        self.device = check_device(device)
        self.landmarks = as_landmarks(landmarks)
        self.landmarks.flags.writeable = False
        self.backend = open_backend(self.landmarks, device)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.landmarks, self.device)

    @cached_property
    def cpu_backend(self) -> CpuBackend:
        """The back end for CPU-only operations."""
        return self.backend if isinstance(self.backend, CpuBackend) else CpuBackend(self.landmarks)

    def validate_rows(self, X: Matrix) -> Matrix:
        """Return `X` checked: a `Matrix`, or a CuPy or PyTorch array, which stays on the GPU."""
        if not is_on_gpu(X):
            return as_rows(X, self.landmarks)
        if self.device != "cuda":
            raise InputError("X is on the GPU. Pass device='cuda', or copy X to the host.")
        as_rows(make_placeholder(X), self.landmarks)
        return as_gpu_rows(X)

    def make_blocks(self, X: Matrix, k: int = 1) -> list[slice]:
        """Split `X` into the back end's blocks, which are larger if `X` is on the GPU."""
        size = self.backend.get_block_size(X.shape[0], k)
        return make_row_slices(X.shape[0], size * 16 if is_on_gpu(X) else size)

    def find_nearest(
        self, X: Matrix, k: int = 1, n_jobs: int | None = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return indices and distances, each `(n, k)`: -1 and NaN for a row that is not finite."""
        X, k = self.validate_rows(X), check_count(k, "k", 1, len(self.landmarks))
        indices = allocate_on_device(X, (X.shape[0], k), np.int32)
        distances = allocate_on_device(X, (X.shape[0], k), np.float64)

        def search_block(rows: slice) -> None:
            self.backend.find_nearest(get_block(X, rows), indices[rows], distances[rows])

        run_chunks(search_block, self.make_blocks(X, k), n_jobs)
        return indices, distances

    def compute_distances(self, X: Matrix, n_jobs: int | None = -1) -> np.ndarray:
        """Return each row's distance to every landmark."""
        X = as_rows(X, self.landmarks)
        result = np.empty((X.shape[0], len(self.landmarks)))

        def compute_block(rows: slice) -> None:
            np.sqrt(
                self.cpu_backend.compute_squared_distances(get_dense_rows(X, rows)),
                out=result[rows],
            )

        run_chunks(
            compute_block,
            make_row_slices(X.shape[0], 2**16 // max(self.landmarks.shape) + 16),
            n_jobs,
        )
        return result

    def compute_totals(
        self, X: Matrix, weights: np.ndarray | None = None, n_jobs: int | None = -1
    ) -> LandmarkTotals:
        """Sum the finite rows that are assigned to each landmark."""
        X = self.validate_rows(X)
        if not X.shape[0]:
            n_landmarks = len(self.landmarks)
            return LandmarkTotals(np.zeros(n_landmarks), self.landmarks * 0, np.zeros(n_landmarks))

        def sum_block(rows: slice) -> LandmarkTotals:
            block_weights = (
                None if weights is None else np.ascontiguousarray(weights[rows], np.float64)
            )
            return self.backend.compute_totals(get_block(X, rows), block_weights)

        return LandmarkTotals(*reduce_chunks(sum_block, self.make_blocks(X), n_jobs))

    def compute_kernel_sums(self, X: Matrix, gamma: float, n_jobs: int | None = -1) -> np.ndarray:
        """Return, for each landmark, the sum of exp(-gamma ‖x - m‖²) over the finite rows."""
        X = self.validate_rows(X)
        if not X.shape[0]:
            return np.zeros(len(self.landmarks))

        def sum_block(rows: slice) -> np.ndarray:
            return self.backend.compute_kernel_sums(get_block(X, rows), gamma)

        return reduce_chunks(sum_block, self.make_blocks(X), n_jobs)


def nearest(
    X: Matrix, landmarks: ArrayLike, k: int = 1, *, n_jobs: int | None = -1, device: str = "cpu"
) -> tuple[np.ndarray, np.ndarray]:
    """Find the `k` nearest landmarks of each row, by Euclidean distance.

    Requires: finite values; `k` at most the number of landmarks.
    Ensures: the answer is that of float64 arithmetic on the values passed, and the lowest index
    wins a tie.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_rows, n_columns)
    landmarks : array-like of shape (n_landmarks, n_columns)
    device : "cpu" or "cuda". There, a CuPy or PyTorch `X` gives results of the same type.

    Returns
    -------
    indices : int32 ndarray of shape (n_rows, k), nearest first
    distances : float64 ndarray of shape (n_rows, k)
    """
    indices, distances = LandmarkIndex(landmarks, device).find_nearest(X, k, n_jobs)
    require_assigned(X, indices)
    return indices, distances
