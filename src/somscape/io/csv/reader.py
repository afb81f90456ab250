"""A text table as a `SampleReader`: scanned once for its blocks, and parsed a block at a time."""

import codecs
import logging
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from somscape._base.errors import InputError
from somscape._base.formatting import format_count
from somscape._data.adapters.memory import require_width
from somscape._data.arrow import FieldLayout
from somscape._data.columns import make_array_names, make_unique_names
from somscape._data.matrices import stack_columns
from somscape._data.schema import compute_chunk_size
from somscape.io.csv.columns import infer_columns
from somscape.io.csv.dialect import CsvDialect, detect_dialect
from somscape.io.csv.encoding import COMPRESSIONS, UTF8, copy_as_utf8, detect_encoding, read_sample
from somscape.io.csv.footer import count_summary_rows
from somscape.io.csv.numbers import parse_numbers
from somscape.io.csv.parser import BlockParser
from somscape.io.csv.records import Block, find_blocks
from somscape.io.files import InputFile, TableReader, TemporaryCopy
from somscape.io.protocols import ReadOptions

_MAX_BLOCK_BYTES = 2**22
_MAX_DIALECT_LINES = 120
_MAX_DIALECT_BYTES = 2**23


@dataclass(frozen=True, kw_only=True)
class CsvReader(TableReader):
    """A table in UTF-8 text: the file itself, or its `copy`. A chunk is one of `blocks`."""

    dialect: CsvDialect
    layout: FieldLayout
    decimal_marks: str  #: One character for each field.
    has_bom: bool
    blocks: tuple[Block, ...]
    chunk_offsets: tuple[int, ...]
    _warned_fields: set[int] = field(default_factory=set, compare=False)

    def get_chunk_offsets(self) -> list[int]:
        return list(self.chunk_offsets)

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        layout, n_rows = self.layout, stop - start if rows is None else len(rows)
        fields = [layout.locations[name][0] for name in names]
        if not fields:
            return stack_columns([], n_rows)
        with self.file.guard_read(pa.ArrowException):
            parser, block = self._get_parser(), self._get_block(start)
            if any(layout.widths[field] for field in fields):
                fields = layout.get_fields(names)
                columns = [
                    cells if layout.widths[field] else self._parse_field(field, cells)
                    for field, cells in zip(
                        fields, parser.read_text(block, fields, rows), strict=True
                    )
                ]
                return layout.read_matrix(pa.table(columns, list(map(str, fields))), names)
            marks = {self.decimal_marks[field] for field in fields}
            if len(marks) == 1:
                matrix = parser.read_plain_numbers(block, fields, rows, *marks)
                if matrix is not None:
                    return matrix
            cells = parser.read_text(block, fields, rows)
            return stack_columns(list(map(self._parse_field, fields, cells, strict=True)), n_rows)

    def read_table(self, start: int, stop: int, names: Sequence[str] | None = None) -> pa.Table:
        with self.file.guard_read(pa.ArrowException):
            return self.layout.flatten(
                self.read_fields(start, self.layout.get_fields(names)), names
            )

    def read_fields(self, start: int, fields: Sequence[int]) -> list[pa.ChunkedArray]:
        """Return the cells of a chunk as they are written."""
        with self.file.guard_read(pa.ArrowException):
            return self._get_parser().read_text(self._get_block(start), fields) if fields else []

    def get_output_header(self, output_names: Mapping[str, str]) -> dict[int, str]:
        """Return the name of each field in an output: as in the input, unless it is renamed."""
        original = self.dialect.header or self.layout.field_names
        return {
            field: original[field] if name == self.layout.field_names[field] else name
            for field, name in self.layout.rename_fields(output_names).items()
        }

    def read_records(self, start: int) -> pa.Array:
        """Return the bytes of each row of a chunk, with its line ending."""
        with self.file.guard_read(pa.ArrowException):
            return self._get_parser().read_records(self._get_block(start))

    def _get_block(self, start: int) -> Block:
        return self.blocks[bisect_left(self.chunk_offsets, start)]

    def _get_parser(self) -> BlockParser:
        path = self.copy.get_path() if self.copy else self.path
        return BlockParser(path, self.dialect.delimiter, self.dialect.n_fields)

    def _parse_field(self, field: int, cells: pa.ChunkedArray) -> np.ndarray:
        values, text_rows = parse_numbers(cells, self.decimal_marks[field])
        if len(text_rows) and field not in self._warned_fields:
            self._warned_fields.add(field)
            logging.getLogger("somscape").warning(
                "%s: column %r has text among its numbers, such as %r, which counts as missing.",
                self.path.name,
                self.layout.field_names[field],
                cells[int(text_rows[0])].as_py()[:40],
            )
        return values


def open_text(path: Path, options: ReadOptions) -> list[CsvReader]:
    file, encoding = InputFile.from_path(path), options.encoding
    with file.guard_read(pa.ArrowException):
        codec = encoding or detect_encoding(read_sample(path))
        if codecs.lookup(codec).name in ("utf-8", "utf-8-sig"):
            codec = UTF8
        is_direct = codec == UTF8 and path.suffix.lower() not in COMPRESSIONS
        copy = None if is_direct else TemporaryCopy(file, partial(copy_as_utf8, file.path, codec))
        is_guess = not (encoding or codec.startswith("utf"))
        notes = [f"Decoded as {codec}; --encoding selects another encoding."] * is_guess
        return [scan_table(file, copy, notes=notes)]


def scan_table(
    file: InputFile,
    copy: TemporaryCopy | None,
    delimiter: str | None = None,
    *,
    has_header_line: bool = False,
    notes: Collection[str] = (),
) -> CsvReader:
    """Describe the UTF-8 table in `copy`, or in `file` if there is no copy.

    Ensures: no note quotes the file's text, since notes are saved with models and reports.
    """
    path = copy.get_path() if copy else file.path
    lines = _read_first_lines(path)
    has_bom = bool(lines) and lines[0].startswith(codecs.BOM_UTF8)
    text = [line.decode(errors="replace").removeprefix("\ufeff") for line in lines]
    dialect = detect_dialect(text, delimiter, has_header_line=has_header_line)
    require_width(dialect.n_fields)
    parser = BlockParser(path, dialect.delimiter, dialect.n_fields)

    start = sum(map(len, lines[: dialect.n_leading_lines])) or has_bom * len(codecs.BOM_UTF8)
    line_bytes = max(map(len, lines[-8:]))
    block_bytes = min(_MAX_BLOCK_BYTES, line_bytes * compute_chunk_size(dialect.n_fields))
    blocks = list(find_blocks(path, start, parser.delimiter, parser.n_fields, block_bytes))
    if not blocks:
        raise InputError("the table has a header but no rows.")
    n_summaries = count_summary_rows(parser, blocks)
    blocks[-1] = parser.truncate_block(blocks[-1], blocks[-1].n_rows - n_summaries)
    parser.read_text(parser.get_tail(blocks[-1], 1), [0])  # Detects truncation.

    notes = list(notes)
    if dialect.n_skipped_rows:
        notes.append(f"Skipped {format_count(dialect.n_skipped_rows, 'line')} above the data.")
    if n_summaries:
        notes.append(f"Skipped {format_count(n_summaries, 'summary row')} below the data.")
    if dialect.header is None:
        notes.append("Found no header, so the columns are named x0, x1 and so on.")
    names = make_unique_names(dialect.header or make_array_names(dialect.n_fields))
    columns = infer_columns(names, parser, blocks)
    require_width(len(columns.schema))
    chunk_offsets = tuple(accumulate((block.n_rows for block in blocks), initial=0))
    return CsvReader(
        file=file,
        format="tsv" if dialect.delimiter == "\t" else "csv",
        schema=columns.schema,
        n_rows=chunk_offsets[-1],
        notes=(*notes, *columns.notes),
        copy=copy,
        dialect=dialect,
        layout=columns.layout,
        decimal_marks=columns.decimal_marks,
        has_bom=has_bom,
        blocks=tuple(blocks),
        chunk_offsets=chunk_offsets,
    )


def _read_first_lines(path: Path) -> list[bytes]:
    lines: list[bytes] = []
    size = 0
    with path.open(encoding="latin-1", newline="") as file:  # Latin-1 preserves every byte.
        for line in islice(iter(lambda: file.readline(_MAX_DIALECT_BYTES), ""), _MAX_DIALECT_LINES):
            lines.append(line.encode("latin-1"))
            size += len(line)
            if size > _MAX_DIALECT_BYTES or (size > 2**18 and len(lines) > 15):
                break
    return lines
