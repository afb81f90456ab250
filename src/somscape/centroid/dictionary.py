"""A centroid's dictionary: its vectors, their factor, and the centroid's coordinates on them."""

import bisect
from typing import NamedTuple, Self

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import is_sparse
from somscape._compute.buffers import allocate_aligned
from somscape._compute.cpu import centroid_training as training
from somscape._compute.cpu.centroid_training import CENTROID, SCALARS, SIZE, TrainingRule
from somscape._compute.cpu.kernel_values import TABLE, TILE, KernelParams
from somscape._compute.cpu.ldl_factor import LdlFactor, compute_coordinates, compute_weights
from somscape._data.matrices import make_row_slices
from somscape._parallel.threads import map_chunks
from somscape.centroid.distance_function import DistanceFunction
from somscape.centroid.evaluators import (
    DenseEvaluator,
    ObjectEvaluator,
    Rows,
    TabulatedEvaluator,
    count_rows,
    get_width,
    make_evaluator,
)
from somscape.centroid.inputs import Scales, compute_final_weights, raise_not_finite
from somscape.kernels import Kernel

_TABLE_PARAMS, _NO_TABLE, _NO_SCRATCH = KernelParams(TABLE), np.empty((0, 0)), np.empty(0)


class Resources(NamedTuple):
    memory_limit: int
    n_jobs: int


def _get_next_capacity(size: int) -> int:
    """Return the capacity that a full dictionary of `size` vectors grows to."""
    return 2 * size + 32


class Dictionary:
    """The vectors, oldest first, and the centroid as a point in their span.

    Dense vectors are stored in `_buffer`. Sparse rows and objects are stored in
    `_tabulated_vectors`; the compiled loop then receives their indices in `_buffer` and a table of
    kernel values, so one training rule serves every representation.
    """

    def __init__(self, kernel: Kernel, template: Rows) -> None:
        self.kernel, self.evaluator, self.width = (
            kernel,
            make_evaluator(kernel, template),
            get_width(template),
        )
        dense = isinstance(self.evaluator, DenseEvaluator)
        self._tabulated_vectors: Rows = None if dense else self.evaluator.convert_rows(template[:0])
        self._buffer = np.empty((0, template.shape[1] if dense else 1))
        self._factor = LdlFactor.zeros(0)
        self._state = allocate_aligned(
            (training.STATE_ROW_COUNT, len(self._factor.pivots)), np.float64
        )

    @property
    def size(self) -> int:
        return int(self._state[SCALARS, SIZE])

    @property
    def vectors(self) -> Rows:
        return (
            self._buffer[: self.size]
            if self._tabulated_vectors is None
            else self._tabulated_vectors
        )

    def to_point(self, n_jobs: int) -> DistanceFunction:
        size, weights = self.size, np.empty(self._state.shape[1])
        squared_norm = compute_weights(self._factor, size, self._state[CENTROID], weights)
        vectors = (
            self.vectors.copy() if self._tabulated_vectors is None else self._tabulated_vectors
        )
        return DistanceFunction(
            self.kernel, self.evaluator, vectors, weights[:size], squared_norm, n_jobs
        )

    def scale(self, factor: float) -> None:
        self._state[CENTROID] *= factor

    def copy(self, *, share_vectors: bool) -> Self:
        """Return a copy. Use `share_vectors` only if neither copy will modify its vectors."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        if share_vectors:
            duplicate._state = allocate_aligned(self._state.shape, np.float64, None)
            duplicate._state[:] = self._state
        else:
            duplicate._reallocate(len(self._buffer))
        return duplicate

    def __setstate__(self, state: dict[str, object]) -> None:
        """Reallocate, since unpickled arrays may be read-only and are not aligned."""
        vars(self).update(state)
        self._reallocate(len(self._buffer))

    def _reallocate(self, capacity: int) -> None:
        size, factor = self.size, LdlFactor.zeros(capacity)
        factor.matrix[:size, :size] = self._factor.matrix[:size, :size]
        factor.pivots[:size] = self._factor.pivots[:size]
        factor.reciprocals[:size] = self._factor.reciprocals[:size]
        state = allocate_aligned((training.STATE_ROW_COUNT, len(factor.pivots)), np.float64)
        n_common = min(state.shape[1], self._state.shape[1])
        state[:, :n_common] = self._state[:, :n_common]
        buffer = np.zeros((capacity, self._buffer.shape[1]))
        buffer[:size] = self._buffer[:size]
        self._factor, self._state, self._buffer = factor, state, buffer

    def reserve(self, min_capacity: int, capacity_target: int, memory_limit: int) -> None:
        """Grow to `capacity_target`, or to the memory limit if that allows `min_capacity`."""
        row_size = self._buffer.shape[1]
        if is_sparse(self._tabulated_vectors):
            row_size += 2 * self._tabulated_vectors.nnz // max(self.size, 1)

        def get_peak_bytes(capacity: int) -> int:  # Reallocation and rollback need a second copy.
            return 2 * 8 * capacity * (capacity + row_size)

        capacity = bisect.bisect(range(capacity_target + 1), memory_limit, key=get_peak_bytes) - 1
        if capacity < min_capacity:
            raise InputError(
                f"the dictionary would exceed its memory limit of {memory_limit / 1e6:,.4g} MB, "
                f"which holds {capacity:,} vectors. Lower gamma, raise tolerance or set "
                "max_dictionary_size, so that it keeps fewer; or raise memory_limit."
            )
        self._reallocate(capacity)

    def train_rows(
        self, rows: Rows, scales: Scales, rule: TrainingRule, test_mode: int, resources: Resources
    ) -> np.ndarray | None:
        """Train atomically on `rows`; return their distances unless `test_mode` is NO_TEST."""
        n_rows = count_rows(rows)
        if n_rows == 1:  # The compiled loop validates a single row before any mutation.
            return self._train_sequentially(rows, scales, rule, test_mode, resources.memory_limit)
        may_evict = (
            rule.admission == training.ADMIT_BY_TOLERANCE and self.size + n_rows > rule.max_size
        )
        backup = self.copy(share_vectors=not may_evict)
        try:
            if rule.admission == training.ADMIT_NONE and test_mode == training.NO_TEST:
                self._train_parallel(rows, scales, resources.n_jobs)
                return None
            return self._train_sequentially(rows, scales, rule, test_mode, resources.memory_limit)
        except BaseException:
            vars(self).update(vars(backup))
            self._factor.matrix[:, self.size :] = 0
            raise

    def _train_sequentially(
        self, rows: Rows, scales: Scales, rule: TrainingRule, test_mode: int, memory_limit: int
    ) -> np.ndarray | None:
        n_rows, start = count_rows(rows), 0
        distances = None if test_mode == training.NO_TEST else np.empty(n_rows)
        while start < n_rows:
            stop = 1 if n_rows == 1 else min(start + self._get_chunk_size(), n_rows)
            out = np.empty(stop - start) if distances is None else distances[start:stop]
            chunk = self.evaluator.convert_rows(rows[start:stop])
            n_trained, status = self._train_chunk(
                chunk, scales.get_pairs(start, stop), rule, test_mode, out
            )
            start += n_trained
            if status == training.NOT_FINITE:
                raise_not_finite(rows)
            if status == training.CAPACITY_EXCEEDED:
                self.reserve(
                    self.size + 1, min(_get_next_capacity(self.size), rule.max_size), memory_limit
                )
        return distances

    def _get_chunk_size(self) -> int:
        """Bound the duration of a compiled call; a row's cost is quadratic in the capacity."""
        max_rows = max(2**24 // (len(self._buffer) + 1) ** 2, 1) * 32
        return min(max_rows, self.evaluator.get_chunk_size(self.vectors))

    def _train_chunk(
        self,
        rows: Rows,
        scales: np.ndarray,
        rule: TrainingRule,
        test_mode: int,
        distances: np.ndarray,
    ) -> tuple[int, int]:
        evaluator, size, n_rows = self.evaluator, self.size, len(scales)
        if isinstance(evaluator, TabulatedEvaluator):
            pool = evaluator.stack_rows(self._tabulated_vectors, rows)
            params, table = _TABLE_PARAMS, evaluator.compute_table(pool, rows)
            diagonal = table[size:].diagonal().copy()
            self._buffer[:size, 0] = np.arange(size)
            rows = np.arange(size, size + n_rows, dtype=np.float64)[:, None]
        else:
            assert isinstance(evaluator, DenseEvaluator)
            params, table, diagonal = evaluator.params, _NO_TABLE, evaluator.compute_diagonal(rows)
        scratch = _NO_SCRATCH
        if n_rows > 1:
            scratch = allocate_aligned(TILE * (sum(self._buffer.shape) + 5), np.float64, None)
        dictionary = self._factor, rule, self._state, self._buffer
        outcome = training.train_rows(
            *dictionary, params, table, rows, diagonal, scales, test_mode, distances, scratch
        )
        if self._tabulated_vectors is not None:
            self._tabulated_vectors = evaluator.take_rows(
                pool, self._buffer[: self.size, 0].astype(np.int64)
            )
        return outcome

    def _train_parallel(self, rows: Rows, scales: Scales, n_jobs: int) -> None:
        """Train a fixed dictionary, which needs only each vector's weighted kernel sum."""
        evaluator, vectors, size = self.evaluator, self.vectors, self.size

        def sum_chunk(chunk: slice) -> tuple[float, np.ndarray]:
            chunk_rows = evaluator.convert_rows(rows[chunk])
            if not np.isfinite(evaluator.compute_diagonal(chunk_rows)).all():
                raise_not_finite(rows)
            decay, row_weights = compute_final_weights(scales.get_pairs(chunk.start, chunk.stop))
            return decay, evaluator.compute_weighted_sums(chunk_rows, row_weights, vectors)

        chunks = make_row_slices(count_rows(rows), evaluator.get_chunk_size(vectors))
        n_threads = 1 if isinstance(evaluator, ObjectEvaluator) else n_jobs
        values, added = np.zeros((2, self._state.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            for decay, sums in map_chunks(sum_chunk, chunks, n_threads):
                values[:size] = decay * values[:size] + sums
                self.scale(decay)
            compute_coordinates(self._factor, size, values, added)
            self._state[CENTROID] += added
        if not np.isfinite(self.to_point(n_jobs).squared_norm):
            raise_not_finite(rows)

    def add_if_compatible(self, other: object) -> bool:
        """Add `other` if it has the same vectors and factor, and return whether it does."""
        size = self.size
        if not (
            isinstance(other, Dictionary)
            and type(other.evaluator) is type(self.evaluator)
            and self.evaluator.are_equal(self.vectors, other.vectors)
            and np.array_equal(self._factor.pivots[:size], other._factor.pivots[:size])
        ):
            return False
        self._state[CENTROID, :size] += other._state[CENTROID, :size]
        return True

    def reset_floor(self) -> None:
        """Reset the admission floor, after the dictionary has grown other than by swaps."""
        self._state[SCALARS, [training.FLOOR, training.ROUNDING_ERROR]] = 0

    def to_state(self) -> State:
        size = self.size
        return {
            "upper": self._factor.matrix[:size, :size][~np.tri(size, dtype=bool)],
            "pivots": self._factor.pivots[:size].copy(),
            "coordinates": self._state[CENTROID, :size].copy(),
            "inverse_diagonal": self._state[training.INVERSE_DIAGONAL, :size].copy(),
            "floor": float(self._state[SCALARS, training.FLOOR]),
            "wear": float(self._state[SCALARS, training.ROUNDING_ERROR]),
            "room": len(self._buffer) - size,  # A reallocation ends a tile, which affects rounding.
        }

    @classmethod
    def from_state(cls, state: State, kernel: Kernel, vectors: Rows) -> Self:
        self, size = cls(kernel, vectors), count_rows(vectors)
        shapes = dict.fromkeys(["pivots", "coordinates", "inverse_diagonal"], (size,))
        shapes["upper"] = (size * (size - 1) // 2,)
        if any(state[name].shape != shape for name, shape in shapes.items()):
            raise InputError("the centroid is corrupt: its array shapes are inconsistent.")
        arrays = [state[name] for name in ("upper", "pivots", "coordinates", "floor")]
        if not (all(np.isfinite(values).all() for values in arrays) and state["pivots"].all()):
            raise InputError("the centroid is corrupt: it has non-finite values.")
        free_capacity = max(int(state.get("room", 0)), 0)  # Optional in format version 1.
        self._reallocate(min(size + free_capacity, _get_next_capacity(size)))
        upper = self._factor.matrix[:size, :size]
        upper[~np.tri(size, dtype=bool)] = state["upper"]
        np.fill_diagonal(upper, 1)
        self._factor.pivots[:size] = state["pivots"]
        self._factor.reciprocals[:size] = 1 / state["pivots"]
        self._state[CENTROID, :size] = state["coordinates"]
        self._state[training.INVERSE_DIAGONAL, :size] = state["inverse_diagonal"]
        self._state[SCALARS, :3] = size, state["floor"], state["wear"]
        if self._tabulated_vectors is None:
            self._buffer[:size] = vectors
        else:
            self._tabulated_vectors = self.evaluator.convert_rows(vectors)
        return self
