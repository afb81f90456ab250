"""One data set of an FCS file, read a chunk at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from somscape._base.errors import InputError
from somscape._data.matrices import take_columns
from somscape._data.schema import Column, compute_chunk_offsets
from somscape.io.fcs.events import EventLayout
from somscape.io.fcs.spillover import Spillover
from somscape.io.fcs.text import Keywords, parse_number
from somscape.io.files import InputFile

if TYPE_CHECKING:
    import pyarrow as pa

#: A separate read costs about as much as copying this many bytes.
_SEEK_COST_BYTES = 16384


@dataclass(frozen=True, eq=False)
class FcsReader:
    """A `SampleReader`. Chunks are read into buffers: mapped pages count as resident memory.

    Attributes
    ----------
    raw : whether values are returned as stored, without $PnE, $PnG or compensation.
    spillover : the matrix with which values are compensated.
    """

    file: InputFile
    label: str
    keywords: Keywords
    layout: EventLayout
    data_start: int
    n_rows: int
    schema: tuple[Column, ...]
    raw: bool = False
    spillover: Spillover | None = None
    notes: tuple[str, ...] = ()
    format = "fcs"

    @property
    def path(self) -> Path:
        return self.file.path

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {column.name: j for j, column in enumerate(self.schema)}

    def get_chunk_offsets(self) -> Sequence[int]:
        return compute_chunk_offsets(self.n_rows, len(self.schema))

    def get_range_limits(self) -> dict[str, float]:
        """Return the value at which each light detector saturates.

        Only a $PnR that is a power of two counts, since software also writes the data's maximum.
        """
        limits = {}
        for column, field in zip(self.schema, self.layout.fields, strict=True):
            is_recorded = column.measurement_type != "transformed"
            if is_recorded and field.range >= 256 and math.log2(field.range).is_integer():
                stored = np.array([field.range - 1])
                limits[column.name] = float((stored if self.raw else field.scale_values(stored))[0])
        return limits

    def get_time_step(self) -> float | None:
        """Return the seconds in one unit of the time channel, if $TIMESTEP states them."""
        return max(parse_number(self.keywords.get_text("$TIMESTEP")) or 0, 0) or None

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        requested = [self._indices[name] for name in names]
        mixed = [self._indices[name] for name in self.spillover.names] if self.spillover else []
        with self.file.guard_read():
            events = self._read_events(start, stop, rows)
            if self.spillover is None or set(mixed).isdisjoint(requested):
                return self._decode_events(events, requested)
            # Compensating separately makes a channel's rounding independent of `names`.
            values = self.spillover.compensate(self._decode_events(events, mixed))
            if others := sorted(set(requested).difference(mixed)):
                values = np.concatenate([values, self._decode_events(events, others)], axis=1)
        column_indices = {index: j for j, index in enumerate(mixed + others)}
        return take_columns(values, [column_indices[index] for index in requested])

    def copy_events(self, start: int, stop: int, indices: Sequence[int], out: np.ndarray) -> None:
        """Copy stored values to a float matrix. $PnE is applied, as floats cannot have one."""
        with self.file.guard_read(), np.errstate(invalid="ignore", over="ignore"):
            out[:] = self.layout.decode_events(self._read_events(start, stop), indices)
            for j, index in enumerate(indices):
                if (field := self.layout.fields[index]).decades:
                    out[:, j] = field.scale_values(out[:, j])

    def read_table(self, start: int, stop: int, names: Sequence[str] | None = None) -> pa.Table:
        """Return scaled and compensated values, as a table has no keywords to derive them."""
        import pyarrow as pa

        names = list(self._indices if names is None else names)
        by_column = np.ascontiguousarray(self.read_matrix(start, stop, names).T)
        return pa.table(list(by_column), names=names)

    def _decode_events(self, events: np.ndarray, indices: Sequence[int]) -> np.ndarray:
        if self.raw:
            return self.layout.decode_events(events, indices)
        return self.layout.decode_scaled_events(events, indices)

    def _read_events(self, start: int, stop: int, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the bytes of a chunk, or of its `rows`, with one event in each row."""
        event_size = self.layout.event_size
        # Consecutive rows share one read.
        runs = np.flatnonzero([] if rows is None else np.diff(rows, prepend=-2) != 1)
        is_sparse = rows is not None and len(runs) * _SEEK_COST_BYTES < (stop - start) * event_size
        if rows is not None and is_sparse:
            events = np.empty((len(rows), event_size), np.uint8)
            bounds = pairwise([*runs.tolist(), len(rows)])
            buffers = (events[first:last].reshape(-1) for first, last in bounds)
            reads = list(zip((start + rows[runs]).tolist(), buffers, strict=True))
        else:
            events = np.empty((stop - start, event_size), np.uint8)
            reads = [(start, events.reshape(-1))]
        with self.path.open("rb") as file:
            for row, buffer in reads:
                file.seek(self.data_start + row * event_size)
                if file.readinto(buffer.data) != buffer.size:
                    raise InputError("the file was truncated while it was read.")
        return events if rows is None or is_sparse else events[rows]
