"""Splitting one table into samples by the values of a column."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name
from somscape._data.arrow import to_strings
from somscape._data.schema import EARLIER_RESULT, Column, compute_chunk_size
from somscape._parallel.threads import map_chunks
from somscape.io.files import InputFile, TemporaryCopy
from somscape.io.protocols import SAMPLE_METADATA, SampleReader
from somscape.io.table_store import map_table, write_tables

MAX_SAMPLES = 10_000
#: A wider table is usually sparse, and a dense copy would cost more than reading it repeatedly.
_MAX_COPY_COLUMNS = 4096
_PROBE_ROWS = 512
_MISSING_CELLS = ("NA", "N/A", "#N/A", "NaN", "nan")  # "None" may well be a treatment.
#: The formats whose writers need their own reader, and what their samples are written as.
_FALLBACK_FORMATS = {"npy": "parquet", "xlsx": "csv"}


class RowRange(NamedTuple):
    """One sample's rows in one chunk of the table, once that chunk is sorted by sample."""

    chunk: int
    offset: int
    n_rows: int


@dataclass(frozen=True, eq=False)
class GroupedTable:
    """A table whose chunks can be read sorted by sample.

    Attributes
    ----------
    orders : the sorting permutation of each chunk that needs one, if there is no `copy`.
    copy : for each chunk, its sorted numbers with their row indices, and then its sorted table.
    """

    reader: SampleReader
    chunk_offsets: Sequence[int]
    numeric_indices: Mapping[str, int]
    orders: Mapping[int, np.ndarray]
    copy: TemporaryCopy | None

    def get_rows(self, row_range: RowRange) -> np.ndarray:
        """Return the indices of a range's rows within its chunk."""
        chunk, offset, n_rows = row_range
        if self.copy:
            return self._map_range(row_range, 0)["row"].to_numpy().astype(np.intp)
        rows = np.arange(offset, offset + n_rows)
        return self.orders[chunk][rows].astype(np.intp) if chunk in self.orders else rows

    def read_matrix(
        self, row_range: RowRange, names: Sequence[str], rows: np.ndarray | None
    ) -> np.ndarray:
        selection = slice(None) if rows is None else rows
        if self.copy:
            values = self._map_range(row_range, 0)["values"].chunk(0).flatten().to_numpy()
            indices = np.array([self.numeric_indices[name] for name in names], np.intp)
            return values.reshape(row_range.n_rows, -1)[selection].take(indices, axis=1)
        start, stop = self.chunk_offsets[row_range.chunk : row_range.chunk + 2]
        selected = self.get_rows(row_range)[selection]
        return self.reader.read_matrix(
            start, stop, names, None if len(selected) == stop - start else selected
        )

    def read_table(self, row_range: RowRange, names: Sequence[str] | None) -> pa.Table:
        if self.copy:
            table = self._map_range(row_range, 1)
            return table if names is None else table.select(names)
        start, stop = self.chunk_offsets[row_range.chunk : row_range.chunk + 2]
        return self.reader.read_table(start, stop, names).take(self.get_rows(row_range))

    def _map_range(self, row_range: RowRange, index: int) -> pa.Table:
        assert self.copy is not None
        table = map_table(self.copy.get_path(), 2 * row_range.chunk + index)
        return table.slice(row_range.offset, row_range.n_rows)


@dataclass(frozen=True, eq=False)
class SplitReader:
    """A `SampleReader` for the rows of `table` whose sample column has the value `label`."""

    table: GroupedTable
    label: str
    schema: tuple[Column, ...]
    chunks: Sequence[Sequence[RowRange]]
    chunk_offsets: Sequence[int]
    metadata: Mapping[str, str]  #: Its value in each column that is constant within every sample.
    notes: tuple[str, ...] = ()
    keywords: Mapping[str, str] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.table.reader.path

    @property
    def format(self) -> str:
        return _FALLBACK_FORMATS.get(self.table.reader.format, self.table.reader.format)

    @property
    def n_rows(self) -> int:
        return self.chunk_offsets[-1]

    def get_chunk_offsets(self) -> Sequence[int]:
        return self.chunk_offsets

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        blocks: list[np.ndarray] = []
        offset = 0
        for row_range in self.chunks[bisect_left(self.chunk_offsets, start)]:
            selected = None
            if rows is not None:
                selected = (
                    rows[slice(*np.searchsorted(rows, [offset, offset + row_range.n_rows]))]
                    - offset
                )
            if selected is None or len(selected) or not blocks:
                blocks.append(self.table.read_matrix(row_range, names, selected))
            offset += row_range.n_rows
        return np.concatenate(blocks)

    def read_table(self, start: int, stop: int, names: Sequence[str] | None = None) -> pa.Table:
        ranges = self.chunks[bisect_left(self.chunk_offsets, start)]
        tables = [self.table.read_table(row_range, names) for row_range in ranges]
        return pa.concat_tables(tables, promote_options="permissive").combine_chunks()

    def get_input_rows(self) -> np.ndarray:
        """Return the index in the table of each of its rows."""
        table, ranges = self.table, (row_range for chunk in self.chunks for row_range in chunk)
        return np.concatenate([table.chunk_offsets[r.chunk] + table.get_rows(r) for r in ranges])


def split_samples(reader: SampleReader, sample_column: str) -> list[SplitReader]:
    """Return a reader for each value of `sample_column`, in order of first appearance."""
    name, offsets = _find_column(reader.schema, sample_column), list(reader.get_chunk_offsets())
    if not reader.n_rows:
        raise InputError("sample_column cannot split a table that has no rows.")
    keeps_orders = reader.format == "memory" or len(reader.schema) > _MAX_COPY_COLUMNS
    candidates = [
        column.name
        for column in reader.schema
        if column.left_out != EARLIER_RESULT and column.measurement_type != "embedding"
    ]
    ranges: dict[str, list[RowRange]] = {}
    metadata: dict[str, dict[str, str]] = {}
    orders, is_grouped = {}, True

    def scan_chunk(bounds: tuple[int, int]) -> tuple[list[str], np.ndarray, dict[str, list[str]]]:
        # `candidates` shrinks as results arrive, which saves work and changes no result.
        table = reader.read_table(*bounds, list(dict.fromkeys([name, *candidates])))
        labels, codes = _encode_samples(table[name])
        return labels, codes, _find_constant_columns(table, codes)

    for chunk, (labels, codes, constants) in enumerate(
        map_chunks(scan_chunk, list(pairwise(offsets)))
    ):
        counts = np.bincount(codes).tolist()
        for label, offset, count in zip(labels, accumulate([0, *counts]), counts, strict=False):
            ranges.setdefault(label, []).append(RowRange(chunk, offset, count))
        if len(ranges) > MAX_SAMPLES:
            raise InputError(
                f"sample_column {name!r} has over {MAX_SAMPLES:,} distinct values, which is the "
                "limit on samples. Choose the column that names each row's sample."
            )
        candidates = [
            column
            for column in candidates
            if column in constants
            and all(
                metadata.setdefault(label, {}).setdefault(column, value) == value
                for label, value in zip(labels, constants[column], strict=True)
            )
        ]
        if (np.diff(codes) < 0).any():
            is_grouped = False
            if keeps_orders:
                orders[chunk] = np.argsort(codes, kind="stable").astype(
                    np.min_scalar_type(len(codes))
                )

    numeric = [column.name for column in reader.schema if column.numeric]
    has_few_ranges = sum(map(len, ranges.values())) <= 2 * len(offsets)
    copy = None
    if not keeps_orders and not (is_grouped and has_few_ranges):
        write = partial(_write_sorted_copy, reader, name, numeric)
        copy = TemporaryCopy(InputFile.from_path(reader.path), write)
    table = GroupedTable(reader, offsets, {n: i for i, n in enumerate(numeric)}, orders, copy)

    # A measurement that is the same everywhere, or one in samples of one row, describes no sample.
    fitted = {column.name for column in reader.schema if not column.left_out}
    sheet_columns = [
        column
        for column in candidates
        if column == name
        or column not in fitted
        or (
            len({cells[column] for cells in metadata.values()}) > 1
            and reader.n_rows >= 2 * len(ranges)
        )
    ]
    excluded = {name, *sheet_columns}.intersection(fitted)
    schema = tuple(
        replace(column, left_out=SAMPLE_METADATA) if column.name in excluded else column
        for column in reader.schema
    )
    readers = []
    for label, sample_ranges in ranges.items():
        chunks = list(_group_ranges(sample_ranges, compute_chunk_size(len(schema))))
        chunk_offsets = list(
            accumulate((sum(r.n_rows for r in chunk) for chunk in chunks), initial=0)
        )
        cells = {
            column: metadata.get(label, {})[column] for column in sheet_columns if column != name
        }
        readers.append(SplitReader(table, label, schema, chunks, chunk_offsets, cells))
    return readers


def _find_column(schema: Sequence[Column], requested: str) -> str:
    names = [column.name for column in schema]
    matches = [name for name in names if normalize_name(name) == normalize_name(str(requested))]
    if requested in names or len(matches) == 1:
        return requested if requested in names else matches[0]
    names = [column.name for column in schema if column.left_out] or names
    raise InputError(f"sample_column {requested!r} is not a column. Try {format_list(names, 20)}.")


def _format_cells(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return pc.utf8_trim_whitespace(to_strings(values))


def _encode_samples(values: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return the distinct labels in order of appearance, and each row's index among them."""
    encoded = _format_cells(values).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _find_constant_columns(table: pa.Table, codes: np.ndarray) -> dict[str, list[str]]:
    """Return each sample's value in the columns that are constant within every sample."""
    first_rows = np.unique(codes, return_index=True)[1]
    constants = {}
    for name, values in zip(table.column_names, table.columns, strict=True):
        for n_rows in _PROBE_ROWS, len(codes):  # Most columns fail on a few rows.
            cells = _format_cells(values[:n_rows])
            if not cells.equals(cells.take(first_rows[codes[:n_rows]])):
                break
        else:
            firsts = cells.take(first_rows).to_pylist()
            constants[name] = ["" if cell in _MISSING_CELLS else cell for cell in firsts]
    return constants


def _group_ranges(ranges: Sequence[RowRange], chunk_size: int) -> Iterator[list[RowRange]]:
    chunk: list[RowRange] = []
    n_rows = 0
    for row_range in ranges:
        if chunk and n_rows + row_range.n_rows > chunk_size:
            yield chunk
            chunk, n_rows = [], 0
        chunk.append(row_range)
        n_rows += row_range.n_rows
    yield chunk


def _write_sorted_copy(reader: SampleReader, name: str, numeric: Sequence[str], path: Path) -> None:
    def sort_chunk(bounds: tuple[int, int]) -> tuple[pa.Table, pa.Table]:
        table = reader.read_table(*bounds)
        order = np.argsort(_encode_samples(table[name])[1], kind="stable").astype(np.uint32)
        values = pa.array(reader.read_matrix(*bounds, numeric)[order].ravel())
        lists = pa.ListArray.from_arrays(np.arange(len(order) + 1) * len(numeric), values)
        return pa.table({"row": order, "values": lists}), table.take(order)

    sorted_chunks = map_chunks(sort_chunk, list(pairwise(reader.get_chunk_offsets())))
    write_tables(path, (table for tables in sorted_chunks for table in tables))
