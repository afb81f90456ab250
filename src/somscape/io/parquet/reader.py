"""A Parquet file as a `SampleReader`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from somscape._base.errors import InputError
from somscape._data.adapters.memory import require_width
from somscape._data.arrow import ArrowLayout, get_float_type, to_float_array
from somscape._data.columns import HEAD_ROWS
from somscape._data.matrices import make_row_slices
from somscape._data.schema import compute_chunk_size
from somscape._parallel.threads import run_chunks
from somscape.io.files import InputFile, TableReader, TemporaryCopy, parse_partitions
from somscape.io.parquet.chunks import TOO_FEW_ROWS, ChunkedFile, open_parquet_file, read_batches
from somscape.io.protocols import ReadOptions

_LIBRARY_ERRORS = (pa.ArrowException, ValueError)
_MAX_HEAD_FIELDS = 512
_MAX_PAGE_BYTES = 2**27
_FIELD_PAGE_BYTES = 2**21  # A dictionary and a page of data, at the usual sizes.


@dataclass(frozen=True, kw_only=True)
class ParquetReader(TableReader):
    """A Parquet file. A wide one with large row groups is read through a `copy`."""

    layout: ArrowLayout
    chunks: ChunkedFile
    partitions: Mapping[str, str]  #: Constant fields from the path, which follow the file's own.

    def get_chunk_offsets(self) -> list[int]:
        return [*range(0, self.n_rows, self.chunks.chunk_size), self.n_rows]

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        if not names:
            return np.empty((stop - start if rows is None else len(rows), 0), np.float32)
        with self.file.guard_read(*_LIBRARY_ERRORS):
            table = self.read_fields(start, self.layout.get_fields(names))
            return self.layout.read_matrix(table, names, rows)

    def read_table(self, start: int, stop: int, names: Sequence[str] | None = None) -> pa.Table:
        with self.file.guard_read(*_LIBRARY_ERRORS):
            fields = self.read_fields(start, self.layout.get_fields(names))
            return self.layout.flatten(fields.columns, names)

    def read_fields(self, start: int, fields: Sequence[int]) -> pa.Table:
        """Return ascending `fields` of a chunk as stored, where an embedding is one field."""
        stored = [field for field in fields if field < self.chunks.n_fields]
        with self.file.guard_read(*_LIBRARY_ERRORS):
            if self.copy is None:
                table = self.chunks.read_chunk(stored or [0], start)
            else:
                table = self.chunks.read_copied_chunk(self.copy.get_path(), stored or [0], start)
        for name in (self.layout.field_names[field] for field in fields[len(stored) :]):
            table = table.append_column(name, pa.repeat(self.partitions[name], table.num_rows))
        return table if stored else table.remove_column(0)

    def load_matrix(self, names: Sequence[str], n_jobs: int) -> np.ndarray | None:
        """Return whole columns in Fortran order, the file's own; None if one is in a list."""
        fields = [self.layout.locations[name][0] for name in names]
        if any(self.layout.widths[field] for field in fields):
            return None
        with self.file.guard_read(*_LIBRARY_ERRORS):
            metadata = pq.read_metadata(self.path)
            data_types = metadata.schema.to_arrow_schema().types
            item_size = get_float_type(data_types[field] for field in fields).byte_width
            # Arrow's pool reuses pages, which cost no page faults.
            memory = pa.allocate_buffer(self.n_rows * len(names) * item_size)
            matrix = np.ndarray((self.n_rows, len(names)), f"f{item_size}", memory, order="F")

            def load_columns(group: slice) -> None:
                start, batch_size = 0, max(2**18 // len(fields[group]), 2**14)
                with open_parquet_file(self.path, metadata=metadata) as file:
                    for batch in read_batches(file, fields[group], batch_size, use_threads=False):
                        for column, values in enumerate(batch.columns, group.start):
                            matrix[start : start + len(batch), column] = to_float_array(values)
                        start += len(batch)
                if start != self.n_rows:
                    raise InputError(TOO_FEW_ROWS)

            group_size = max(2**20 // self.n_rows, len(names) // 32, 1)
            run_chunks(load_columns, make_row_slices(len(names), group_size), n_jobs)
        return matrix


def open_parquet(path: Path, options: ReadOptions) -> list[ParquetReader]:
    file = InputFile.from_path(path)
    with file.guard_read(*_LIBRARY_ERRORS), open_parquet_file(path) as parquet:
        metadata = parquet.metadata
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        *group_offsets, n_rows = accumulate((group.num_rows for group in groups), initial=0)
        if not n_rows:
            raise InputError("the table has no rows.")
        head, int96_unit = _read_head(parquet), _choose_int96_unit(path, metadata)
        n_fields = head.num_columns
        partitions = {k: v for k, v in parse_partitions(path).items() if k not in head.schema.names}
        for name, value in partitions.items():
            head = head.append_column(name, pa.repeat(value, head.num_rows))
        pandas_metadata = json.loads((metadata.metadata or {}).get(b"pandas", "{}"))
        index_names = [n for n in pandas_metadata.get("index_columns", ()) if isinstance(n, str)]
        layout = ArrowLayout(head, index_names)
        require_width(len(layout.schema))
    row_bytes = sum(group.total_byte_size for group in groups) // n_rows  # Text may be long.
    chunk_size = compute_chunk_size(max(len(layout.schema), row_bytes // 16))
    chunks = ChunkedFile(file, n_rows, n_fields, tuple(group_offsets), chunk_size, int96_unit)
    page_bytes = min(n_fields * _FIELD_PAGE_BYTES, max(group.total_byte_size for group in groups))
    reader = ParquetReader(
        file=file,
        format="parquet",
        schema=layout.schema,
        n_rows=n_rows,
        layout=layout,
        chunks=chunks,
        partitions=partitions,
        copy=TemporaryCopy(file, chunks.write_copy) if page_bytes > _MAX_PAGE_BYTES else None,
    )
    return [reader]


def _read_head(file: pq.ParquetFile) -> pa.Table:
    """Return the first rows. In a wide table, fields known to be fractional are left null."""
    schema, group = file.schema_arrow, file.metadata.row_group(0)
    is_wide, fractional = len(schema) > _MAX_HEAD_FIELDS, set()
    for column in map(group.column, range(group.num_columns) if is_wide else ()):
        bounds = column.statistics if column.physical_type in ("FLOAT", "DOUBLE") else None
        if bounds and bounds.has_min_max and (bounds.min % 1 or bounds.max % 1):
            fractional.add(column.path_in_schema)
    fields = [index for index, name in enumerate(schema.names) if name not in fractional]
    batch = next(read_batches(file, fields, HEAD_ROWS))
    arrays = dict(zip(fields, batch.columns, strict=True))
    columns = [
        arrays.get(i, pa.nulls(batch.num_rows, field.type)) for i, field in enumerate(schema)
    ]
    return pa.Table.from_arrays(columns, schema.names)


def _choose_int96_unit(path: Path, metadata: pq.FileMetaData) -> str:
    """Return "ns", unless an INT96 timestamp such as 9999-12-31 would overflow it."""
    columns = map(metadata.schema.column, range(metadata.num_columns))
    if names := [column.path for column in columns if column.physical_type == "INT96"]:
        with open_parquet_file(path, "us", metadata) as file:
            for batch in file.iter_batches(columns=names):
                try:
                    for values in filter(lambda v: pa.types.is_timestamp(v.type), batch.columns):
                        values.cast(pa.timestamp("ns"))
                except pa.ArrowInvalid:
                    return "us"
    return "ns"
