"""Projecting rows by their nearest references: rows that t-SNE has given positions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._compute.backend import ProjectionResult
from somscape._compute.cpu.reference_projection import NEIGHBOR_COUNT, interpolate_positions
from somscape._data.matrices import make_row_slices
from somscape._parallel.threads import run_chunks
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.neighbors import InvertedLists
from somscape.landmarks.projection import as_positions

_MIN_PROBES, _MAX_PROBES = 3, 16
_MIN_CANDIDATES = 96  # Short lists get more probes, until they hold this many on average.
_LONG_LIST = 64
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 4096, 32768


def choose_probe_count(lists: InvertedLists) -> int:
    """Return how many lists the projection of a row scans."""
    count = _MIN_CANDIDATES * len(lists.sizes) // len(lists.rows)
    return min(max(count, _MIN_PROBES), _MAX_PROBES, len(lists.sizes))


@dataclass(frozen=True, eq=False)
class ReferenceProjector:
    """References on the map, ready to project rows. It is immutable, and cheap to move.

    A row's position is an average of its nearest references' positions, plus the shift of its
    nearest landmark. A row that equals a reference gets that reference's position.

    Attributes
    ----------
    lists : the references, which are distinct rows.
    table : float32; for each reference, its t-SNE coordinates and then its position.
    anchors : the landmarks' positions when the references got theirs.
    positions : the landmarks' positions now.
    """

    lists: InvertedLists
    table: np.ndarray
    anchors: np.ndarray
    positions: np.ndarray

    @property
    def index(self) -> LandmarkIndex:
        return self.lists.index

    @cached_property
    def shifts(self) -> np.ndarray:
        """How far each landmark, and so each of its rows, has moved, in float32."""
        return (self.positions - self.anchors).astype(np.float32)

    @cached_property
    def _has_shifts(self) -> bool:
        return bool(self.shifts.any())

    def compute_range(self) -> tuple[float, float]:
        """Return bounds on every coordinate of every row's position, rounding included."""
        points = np.vstack([np.hsplit(self.table, 2)[1], self.anchors])
        low = (points.min(axis=0) + self.shifts.min(axis=0)).min()
        high = (points.max(axis=0) + self.shifts.max(axis=0)).max()
        margin = 1e-5 * (np.abs(points).max() + np.abs(self.shifts).max())
        return float(low - margin), float(high + margin)

    def project_rows(self, X: np.ndarray, n_jobs: int | None = -1) -> ProjectionResult:
        """Return each row's float32 position, its nearest landmark and the distance to that."""
        result = self.project_unshifted(X, n_jobs)
        if self._has_shifts:
            result.positions[:] += self.shifts.take(result.landmark, axis=0)
        return result

    def project_unshifted(self, X: np.ndarray, n_jobs: int | None = -1) -> ProjectionResult:
        """Return what `project_rows` does before it adds `shifts[landmark]` to the positions."""
        X, list_size = np.ascontiguousarray(X, np.float32), len(self.table) / len(self.anchors)
        probes, distances = self.index.find_nearest(X, choose_probe_count(self.lists), n_jobs)
        positions = np.empty((len(X), self.anchors.shape[1]), np.float32)

        def project_block(rows: slice) -> None:
            if list_size < _LONG_LIST:
                candidates = self.lists.scan(X[rows], NEIGHBOR_COUNT, probes[rows])
            else:
                candidates = self.lists.scan_until_match(X[rows], NEIGHBOR_COUNT, probes[rows])
            interpolate_positions(candidates, self.table, positions[rows])

        block_rows = min(max(len(X) // 4, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
        run_chunks(project_block, make_row_slices(len(X), block_rows), n_jobs)
        landmark = probes[:, 0].copy()
        if (is_missing := np.isnan(positions[:, 0])).any():
            rows = np.flatnonzero(is_missing & (landmark >= 0))  # Their lists are all empty.
            positions[rows] = self.anchors[landmark[rows]]
        return ProjectionResult(positions, landmark, distances[:, 0].copy())

    def with_positions(self, positions: ArrayLike) -> ReferenceProjector:
        """Return a projector in which the landmarks, each with its rows, lie at `positions`."""
        positions = as_positions(positions, self.index.landmarks)
        if positions.shape != self.anchors.shape:
            raise InputError(
                f"positions must have shape {self.anchors.shape}; got {positions.shape}."
            )
        return replace(self, positions=positions)

    def with_index(self, index: LandmarkIndex) -> ReferenceProjector:
        """Return a projector that searches the same landmarks on another device."""
        return replace(self, lists=InvertedLists(index, self.lists.rows, self.lists.sizes))

    def with_landmarks(self, index: LandmarkIndex, positions: ArrayLike) -> ReferenceProjector:
        """Return a projector with other landmarks, in which the references keep their positions.

        Those of a landmark that is retained at another position move with it.
        """
        positions = as_positions(positions, index.landmarks)
        old_to_new, distances = index.find_nearest(self.index.landmarks)
        moved = np.where(distances == 0, positions[old_to_new[:, 0]], self.positions)
        table = self.table.copy()
        shifts = np.repeat(self.with_positions(moved).shifts, self.lists.sizes, axis=0)
        np.hsplit(table, 2)[1][:] += shifts
        lists, order = InvertedLists.from_rows(index, self.lists.rows)
        return ReferenceProjector(lists, table[order], positions, positions)

    def to_state(self) -> State:
        rows, sizes = self.lists.rows, self.lists.sizes
        return {"rows": rows, "sizes": sizes, "table": self.table, "anchors": self.anchors}

    @classmethod
    def from_state(
        cls, state: State, index: LandmarkIndex, positions: np.ndarray
    ) -> ReferenceProjector:
        rows, table = (np.ascontiguousarray(state[key], np.float32) for key in ("rows", "table"))
        sizes, anchors = state["sizes"].astype(np.int64), state["anchors"]
        if not (
            sizes.shape == (len(index.landmarks),)
            and 0 <= sizes.min() <= sizes.max() <= len(rows) > 0
            and rows.shape == (sizes.sum(), index.landmarks.shape[1])
            and table.shape == (len(rows), 2 * positions.shape[1])
            and all(np.isfinite(values).all() for values in (rows, table))
        ):
            raise InputError("its references are corrupt.")
        anchors = as_positions(anchors, index.landmarks)
        return cls(InvertedLists(index, rows, sizes), table, anchors, anchors).with_positions(
            positions
        )
