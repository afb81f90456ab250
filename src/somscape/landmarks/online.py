"""Landmarks that learn from a stream, taking each row once and in order."""

import numpy as np

from somscape._base.serialization import State
from somscape._base.validation import Matrix, get_dense_rows
from somscape._compute.blas import single_threaded_blas
from somscape._compute.cpu.steps import get_steps_per_call, run_steps
from somscape._data.matrices import make_row_slices
from somscape.landmarks.index import LandmarkIndex, as_landmarks
from somscape.landmarks.kmeans import fit_kmeans, seed_landmarks
from somscape.landmarks.projection import as_positions
from somscape.landmarks.rebalancing import rebalance
from somscape.landmarks.som import FINAL_SIGMA, fit_som


class OnlineLandmarks:
    """The state behind every `partial_fit`: k-means, or a SOM if there are `positions`.

    Rows are buffered into blocks of a fixed size. The first block gets a batch fit, unless
    `landmarks` and `counts` initialize the state. Each later block starts with split-merge moves;
    then every row takes a step at the rate max(1 / count, alpha). The rows of a partial block
    affect `landmarks` but are committed only with their block, so the result is independent of how
    the stream is split into calls.
    """

    def __init__(
        self,
        n_landmarks: int,
        positions: np.ndarray | None = None,
        *,
        alpha: float = 0.001,
        sigma: float = FINAL_SIGMA,
        seed: int = 0,
        landmarks: np.ndarray | None = None,
        counts: np.ndarray | None = None,
    ) -> None:
        self.n_landmarks, self.positions = n_landmarks, positions
        self.alpha, self.sigma, self.seed = alpha, sigma, seed
        self.n_rows = 0  #: The rows seen with a positive weight.
        self._block_size = max(4096, 4 * n_landmarks)
        self._committed = None if landmarks is None else (landmarks, np.asarray(counts, np.float64))
        self._current = self._committed
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._indexes: dict[str, LandmarkIndex] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return self.from_state, (self.to_state(),)

    def update(self, rows: Matrix, weights: np.ndarray | None = None) -> None:
        """Learn from finite rows, with weights of zero or more."""
        indices = np.arange(rows.shape[0]) if weights is None else np.flatnonzero(weights)
        while len(indices):
            batch, indices = np.split(indices, [self._block_size - self.n_rows % self._block_size])
            batch_weights = (
                np.ones(len(batch)) if weights is None else weights[batch].astype(np.float64)
            )
            pending = [*self._pending, (get_dense_rows(rows, batch), batch_weights)]
            if len(pending) > 64:
                pending = [_concatenate_batches(pending)]
            if (self.n_rows + len(batch)) % self._block_size:
                self._pending, self._current = pending, None
            else:
                self._committed = self._current = self._fit_block(*_concatenate_batches(pending))
                self._pending = []
            self.n_rows, self._indexes = self.n_rows + len(batch), {}

    @property
    def landmarks(self) -> np.ndarray:
        """In float64. For k-means there are no more than there have been distinct rows."""
        return self._get_current()[0]

    @property
    def counts(self) -> np.ndarray:
        """The weight of the rows that each landmark was trained on."""
        return self._get_current()[1]

    def get_index(self, device: str = "cpu") -> LandmarkIndex:
        """Return the landmarks, ready to be searched; it is cached until they change."""
        if device not in self._indexes:
            self._indexes[device] = LandmarkIndex(self.landmarks, device)
        return self._indexes[device]

    def _get_current(self) -> tuple[np.ndarray, np.ndarray]:
        self._current = self._current or self._fit_block(*_concatenate_batches(self._pending))
        return self._current

    def _fit_block(self, rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the landmarks and counts after one more block."""
        rows = rows.astype(np.float64, copy=False)
        rng = np.random.default_rng([self.seed, self.n_rows // self._block_size])
        if self._committed is None:
            if self.positions is None:
                landmarks = fit_kmeans(rows, self.n_landmarks, rng, weights)
            else:
                landmarks = fit_som(rows, self.positions, rng, weights, sigma=self.sigma)
            return landmarks, LandmarkIndex(landmarks).compute_totals(rows, weights).counts

        landmarks, counts = self._add_missing_landmarks(*self._committed, rows, weights, rng)
        with single_threaded_blas():
            if rebalance(landmarks, counts, rows, weights, self.alpha):
                landmarks, counts = self._reorder_for_grid(landmarks, counts, rng)
        for batch in make_row_slices(len(rows), get_steps_per_call(landmarks)):
            landmarks = run_steps(
                rows[batch],
                landmarks,
                self.alpha,
                positions=self.positions,
                sigma=self.sigma,
                counts=counts,
                weights=weights[batch],
            )
        return landmarks, counts

    def _add_missing_landmarks(
        self,
        landmarks: np.ndarray,
        counts: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return copies, with seeds added if earlier blocks had too few distinct rows."""
        added = landmarks[:0]
        if n_missing := self.n_landmarks - len(landmarks):
            is_distinct = LandmarkIndex(landmarks).find_nearest(rows)[1][:, 0] > 0
            if is_distinct.any():
                added = seed_landmarks(rows, n_missing, rng, weights * is_distinct)
        return np.vstack([landmarks, added]), np.concatenate([counts, np.zeros(len(added))])

    def _reorder_for_grid(
        self, landmarks: np.ndarray, counts: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Reassign the landmarks to a SOM's nodes so that adjacent nodes are similar again."""
        if self.positions is None or self._committed is None:
            return landmarks, counts
        from scipy.optimize import linear_sum_assignment
        from scipy.spatial.distance import cdist

        smooth = fit_som(
            landmarks, self.positions, rng, start=self._committed[0], sigma=1, n_epochs=4
        )
        order = linear_sum_assignment(cdist(smooth, landmarks, "sqeuclidean"))[1]
        return landmarks[order], counts[order]

    def to_state(self) -> State:
        landmarks, counts = self._committed or (None, None)
        settings = ("n_landmarks", "positions", "alpha", "sigma", "seed")
        return {
            "start": {name: getattr(self, name) for name in settings}
            | {"landmarks": landmarks, "counts": counts},
            "n_rows": self.n_rows,
            "waiting": list(_concatenate_batches(self._pending)) if self._pending else None,
        }

    @classmethod
    def from_state(cls, state: State) -> OnlineLandmarks:
        online = cls(**state["start"])
        online.n_rows, pending = int(state["n_rows"]), state["waiting"]
        if pending:
            online._pending, online._current = [(pending[0], pending[1])], None
        online._validate_shapes()
        return online

    def _validate_shapes(self) -> None:
        """Reject inconsistent shapes, since the kernels do not check bounds."""
        rows, weights = self._pending[0] if self._pending else (np.empty((0, 0)), np.empty(0))
        is_valid = rows.ndim == 2 and weights.shape == (len(rows),) == (
            self.n_rows % self._block_size,
        )
        if self._committed:
            landmarks, counts = as_landmarks(self._committed[0]), self._committed[1]
            is_valid &= counts.shape == (len(landmarks),) and rows.shape[1] in (
                0,
                landmarks.shape[1],
            )
            if self.positions is not None:
                as_positions(self.positions, landmarks)
        if not is_valid:
            raise ValueError("the arrays of its stream have inconsistent shapes")


def _concatenate_batches(
    batches: list[tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray]:
    rows, weights = zip(*batches, strict=True)
    return np.concatenate(rows, dtype=np.float64), np.concatenate(weights, dtype=np.float64)
