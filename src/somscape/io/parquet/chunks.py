"""Random access to the chunks of a Parquet file, which decodes only from a row group's start."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

import pyarrow as pa
import pyarrow.parquet as pq

from somscape._base.errors import InputError
from somscape.io.files import InputFile
from somscape.io.table_store import map_table, write_tables

TOO_FEW_ROWS = "it has fewer rows than its footer states."
_CHUNKS_PER_BATCH = 4
_MAX_CURSORS = 4
_MAX_BUFFERED_BYTES = 2**26
_MAX_SKIPPED_CHUNKS = 32
_COLUMN_GROUP_SIZE = 32


def open_parquet_file(
    path: Path, int96_unit: str = "ns", metadata: pq.FileMetaData | None = None
) -> pq.ParquetFile:
    # With a buffer, Arrow reads a page at a time instead of a row group's whole column.
    return pq.ParquetFile(
        path,
        metadata=metadata,
        buffer_size=2**16,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
    )


def read_batches(
    file: pq.ParquetFile,
    fields: Sequence[int],
    batch_size: int,
    first_group: int = 0,
    *,
    use_threads: bool = True,
) -> Iterator[pa.RecordBatch]:
    names = file.schema_arrow.names
    selected = [names[field] for field in fields] if len(set(names)) == len(names) else None
    groups = list(range(first_group, file.num_row_groups))
    for batch in file.iter_batches(batch_size, groups, selected, use_threads):
        # Arrow also takes a dotted name as a path, so selecting "a" may return "a.b" too.
        yield batch.select(fields if selected is None else selected)


@dataclass(frozen=True)
class ChunkedFile:
    """A Parquet file in chunks of `chunk_size` rows."""

    file: InputFile
    n_rows: int
    n_fields: int
    group_offsets: tuple[int, ...]  #: The first row of each row group.
    chunk_size: int
    int96_unit: str

    def read_chunk(self, fields: Sequence[int], start: int) -> pa.Table:
        return _cursor_pool.read_chunk(self, tuple(fields), start)

    def get_group(self, row: int) -> int:
        return bisect_right(self.group_offsets, row) - 1

    def decode_chunks(self, fields: Sequence[int], start: int) -> Iterator[pa.Table]:
        """Yield every chunk from the row `start` on."""
        group, size = self.get_group(start), self.chunk_size
        n_skipped, pending = start - self.group_offsets[group], None
        with open_parquet_file(self.file.path, self.int96_unit) as file:
            for batch in read_batches(file, fields, size * _CHUNKS_PER_BATCH, group):
                table = pa.Table.from_batches([batch])
                table = table if pending is None else pa.concat_tables([pending, table])
                table, n_skipped = table.slice(n_skipped), max(n_skipped - table.num_rows, 0)
                while table.num_rows >= size:
                    yield table.slice(0, size)
                    table = table.slice(size)
                pending = table if table.num_rows else None
        if pending is not None:
            yield pending

    def write_copy(self, copy: Path) -> None:
        """Decode a group of columns at a time, and store its chunks for `read_copied_chunk`.

        A cursor holds megabytes of pages for each field, which is too much for hundreds of them.
        """
        fields = range(self.n_fields)
        groups = [fields[first:][:_COLUMN_GROUP_SIZE] for first in fields[::_COLUMN_GROUP_SIZE]]
        write_tables(copy, (table for group in groups for table in self.decode_chunks(group, 0)))

    def read_copied_chunk(self, copy: Path, fields: Sequence[int], start: int) -> pa.Table:
        n_chunks, chunk = -(-self.n_rows // self.chunk_size), start // self.chunk_size
        locations = [divmod(field, _COLUMN_GROUP_SIZE) for field in fields]
        tables = {group: map_table(copy, group * n_chunks + chunk) for group in dict(locations)}
        metadata = tables[locations[0][0]].schema.metadata
        schema = pa.schema([tables[group].field(index) for group, index in locations], metadata)
        return pa.table([tables[group][index] for group, index in locations], schema=schema)


class _Cursor:
    """Decodes sequentially. Threads request chunks slightly out of order, so it buffers a few."""

    def __init__(self, source: ChunkedFile, fields: tuple[int, ...], start: int) -> None:
        self.source, self.fields, self.lock = source, fields, Lock()
        self.buffered: dict[int, pa.Table] = {}
        group_start = source.group_offsets[source.get_group(start)]
        self.position = -(-group_start // source.chunk_size) * source.chunk_size
        self._chunks = source.decode_chunks(fields, self.position)

    def can_reach(self, start: int) -> bool:
        """Return whether it gets to a chunk about as fast as a new cursor would."""
        group_start = self.source.group_offsets[self.source.get_group(start)]
        earliest = group_start - _MAX_SKIPPED_CHUNKS * self.source.chunk_size
        return start in self.buffered or earliest <= self.position <= start

    def read_chunk(self, start: int) -> pa.Table | None:
        with self.lock:
            while self.position <= start:
                if (table := next(self._chunks, None)) is None:
                    return None
                self.buffered[self.position] = table
                self.position += self.source.chunk_size
                while len(self.buffered) > max(_MAX_BUFFERED_BYTES // (table.nbytes + 1), 2):
                    del self.buffered[next(iter(self.buffered))]
            return self.buffered.pop(start, None)


class _CursorPool:
    """The open cursors of this process, the most recently used one last."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = Lock()
        self._cursors: list[_Cursor] = []

    def read_chunk(self, source: ChunkedFile, fields: tuple[int, ...], start: int) -> pa.Table:
        cursor, table = self._acquire_cursor(source, fields, start), None
        try:
            table = cursor.read_chunk(start)
            if table is None:  # Another pass over the file took the chunk first.
                table = _Cursor(source, fields, start).read_chunk(start)
        finally:
            if table is None or (cursor.position >= source.n_rows and not cursor.buffered):
                with self._lock:
                    self._cursors = [other for other in self._cursors if other is not cursor]
        if table is None:
            raise InputError(TOO_FEW_ROWS)
        return table

    def _acquire_cursor(self, source: ChunkedFile, fields: tuple[int, ...], start: int) -> _Cursor:
        with self._lock:
            usable = [
                cursor
                for cursor in self._cursors
                if (cursor.source, cursor.fields) == (source, fields) and cursor.can_reach(start)
            ]
            cursor = max(usable, key=lambda cursor: cursor.position, default=None)
            cursor = cursor or _Cursor(source, fields, start)
            others = [other for other in self._cursors if other is not cursor]
            self._cursors = [*others[1 - _MAX_CURSORS :], cursor]
        return cursor


_cursor_pool = _CursorPool()
if hasattr(os, "register_at_fork"):  # Not on Windows.
    os.register_at_fork(after_in_child=_cursor_pool.reset)
