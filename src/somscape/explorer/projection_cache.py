"""Keeping rows projected while the map changes: a preview at once, and all rows incrementally."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from somscape._parallel.threads import map_chunks, resolve_thread_count
from somscape.explorer.edit_state import EditState
from somscape.landmarks.projection import Projector
from somscape.landmarks.references import ReferenceProjector

_DRAG_PREVIEW_ROWS = 60_000
_TRAINING_PREVIEW_ROWS = 16_000  #: Fewer, since training repeats the search for every frame.
_CHUNKS_PER_THREAD = 2
_MAX_MOVED_FRACTION = 0.3  #: If more landmarks move, all rows are projected again.


@dataclass(frozen=True, eq=False)
class ProjectedRows:
    """All rows, or those with the indices `rows`. An excluded row has landmark -1."""

    xy: np.ndarray
    landmark: np.ndarray
    distance: np.ndarray
    rows: np.ndarray | None = None

    @classmethod
    def allocate(cls, row_count: int, rows: np.ndarray | None = None) -> ProjectedRows:
        xy = np.empty((row_count, 2), np.float32)
        return cls(xy, np.empty(row_count, np.int32), np.empty(row_count, np.float32), rows)

    def select(self, values: np.ndarray) -> np.ndarray:
        """Return these rows' entries of an array that has one for every row."""
        return values if self.rows is None else values[self.rows]

    def count_by_landmark(self, n_landmarks: int) -> np.ndarray:
        return np.pad(self._counts[1:], (0, n_landmarks + 1 - len(self._counts)))

    @property
    def excluded_count(self) -> int:
        return int(self._counts[0])

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.bincount(self.landmark + 1)


class _Search(NamedTuple):
    """The neighbors of the `rows` (None for all) that the `moved` landmarks affect."""

    moved: np.ndarray
    rows: np.ndarray | None
    neighbors: list[tuple[slice, Any]]


class _Block:
    """Rows that are projected again only if one of their nearest landmarks has moved.

    The other rows keep positions that may differ from fresh ones by rounding.
    """

    def __init__(self, read: Callable[[np.ndarray | None], np.ndarray], out: ProjectedRows) -> None:
        self._read, self._out = read, out
        self.projector: Projector | ReferenceProjector | None = None
        self.neighbors: np.ndarray | None = None
        self._search: _Search | None = None
        self._unshifted: np.ndarray | None = None

    def find_neighbors(self, edit: EditState) -> np.ndarray:
        """Return the landmarks that position each row, as (k, rows); -1 matches any landmark."""
        if self.neighbors is None:
            k = min(edit.state.projection.n_neighbors + 1, len(edit.positions))
            nearest, distances = edit.index.find_nearest(self._read(None), k)
            nearest[distances[:, 0] >= 0.999 * distances[:, -1], 0] = -1  # More may be tied.
            self.neighbors = np.ascontiguousarray(nearest.T, np.int16)
        return self.neighbors

    def _find_affected_rows(self, edit: EditState, moved: np.ndarray) -> np.ndarray | None:
        if moved.all():
            return None
        lookup, affected = np.append(moved, True), np.zeros(len(self._out.xy), bool)
        for landmarks in self.find_neighbors(edit):
            affected |= lookup.take(landmarks)
        return np.flatnonzero(affected)

    def update(self, edit: EditState, cache_search: bool = False) -> None:
        """Project the rows. `cache_search` speeds up the next move of the same landmarks."""
        projector, out = edit.projector, self._out
        if isinstance(projector, ReferenceProjector):
            if self._unshifted is None:
                result = projector.project_unshifted(self._read(None))
                self._unshifted, out.landmark[:], out.distance[:] = result
            np.add(self._unshifted, projector.shifts.take(out.landmark, axis=0), out=out.xy)
        elif self.projector is None:
            out.xy[:], out.landmark[:], out.distance[:] = projector.project_rows(self._read(None))
        else:
            moved = (projector.positions != self.projector.positions).any(axis=1)
            moved |= moved.mean() > _MAX_MOVED_FRACTION
            search = self._search
            if search is None or not np.array_equal(moved, search.moved):
                rows = self._find_affected_rows(edit, moved)
                search = _Search(moved, rows, projector.find_neighbors(self._read(rows)))
            self._search = search if cache_search else None
            target = slice(None) if search.rows is None else search.rows
            out.xy[target] = projector.project_neighbors(search.neighbors).positions
        self.projector = projector


class ProjectionCache:
    """Projects rows for the edit states that differ only in positions or names.

    The arrays that it returns are overwritten with the positions of the next state.
    """

    def __init__(self, edit: EditState) -> None:
        self._key = _get_key(edit)
        self._features = features = edit.features
        size = _TRAINING_PREVIEW_ROWS if edit.has_stale_clusters else _DRAG_PREVIEW_ROWS
        matrix = features.data_preview[:size]
        self._preview = ProjectedRows.allocate(len(matrix), features.data.preview_rows[:size])
        self._preview_block = _Block(
            lambda rows: matrix if rows is None else matrix[rows], self._preview
        )
        self._complete: tuple[object, ProjectedRows] | None = None
        self._assigned: ProjectedRows | None = None

    def is_valid_for(self, edit: EditState) -> bool:
        return self._key == _get_key(edit)

    @cached_property
    def _all_rows(self) -> ProjectedRows:
        return ProjectedRows.allocate(self._features.data.row_count)

    @cached_property
    def _blocks(self) -> list[_Block]:
        offsets, out = self._features.data.chunk_offsets, self._all_rows
        return [
            _Block(
                partial(self._features.read_chunk, index),
                ProjectedRows(out.xy[rows], out.landmark[rows], out.distance[rows]),
            )
            for index, rows in enumerate(map(slice, offsets[:-1], offsets[1:], strict=True))
        ]

    def project_preview(self, edit: EditState) -> ProjectedRows:
        """Return as many rows as can be projected for every frame."""
        if self._preview_block.projector is not edit.projector:
            self._preview_block.update(edit, cache_search=True)
            self._preview = replace(self._preview)  # A new identity invalidates derived caches.
        return self._preview

    def project_next_chunks(self, edit: EditState) -> bool:
        """Project a few more chunks, in tens of milliseconds. Return whether all are done."""
        if self.get_complete(edit) is None:
            self._complete = None
            stale = [block for block in self._blocks if block.projector is not edit.projector]
            if _process_first_blocks(partial(_Block.update, edit=edit), stale):
                self._complete = edit.projector, replace(self._all_rows)
        return self._complete is not None

    def prepare_next_chunks(self, edit: EditState) -> bool:
        """Find a few more chunks' neighbors, for the next drag. Return whether all are done."""
        if isinstance(edit.projector, ReferenceProjector):  # Its drags need no search.
            return True
        blocks = [b for b in (self._preview_block, *self._blocks) if b.neighbors is None]
        return _process_first_blocks(partial(_Block.find_neighbors, edit=edit), blocks)

    def get_complete(self, edit: EditState) -> ProjectedRows | None:
        """Return all rows, if they have been projected for `edit`."""
        complete = self._complete
        return complete[1] if complete and complete[0] is edit.projector else None

    def project_all(self, edit: EditState) -> ProjectedRows:
        while (projected := self.get_complete(edit)) is None:
            self.project_next_chunks(edit)
        return projected

    def get_assigned(self, edit: EditState) -> ProjectedRows:
        """Return all rows once their landmarks are known, else the preview; `xy` may be stale.

        The result keeps its identity through moves, so values derived from it can be cached.
        """
        if self._assigned is None or self._assigned.rows is not None:
            self._assigned = self.get_complete(edit) or self._assigned or self.project_preview(edit)
        return self._assigned


def _get_key(edit: EditState) -> object:
    """Return what decides the rows' positions, apart from those of the landmarks."""
    if isinstance(edit.projector, ReferenceProjector):
        return edit.projector.lists
    return edit.index, edit.state.projection


def _process_first_blocks(function: Callable[[_Block], object], blocks: list[_Block]) -> bool:
    """Call `function` on the first few blocks, and return whether those were all."""
    batch = blocks[: _CHUNKS_PER_THREAD * resolve_thread_count(-1)]
    return len(list(map_chunks(function, batch))) == len(blocks)
