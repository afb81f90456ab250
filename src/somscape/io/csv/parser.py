"""Parsing the blocks of a text table with Arrow, and locating malformed lines."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from somscape._base.errors import InputError
from somscape._data.arrow import table_to_matrix
from somscape.io.csv.dialect import split_records
from somscape.io.csv.numbers import MISSING_TOKENS
from somscape.io.csv.records import (
    MAX_SHORT_LINE_BYTES,
    Block,
    Records,
    find_records,
    get_line_number,
    get_value_bytes,
    map_bytes,
)

_NULL_VALUES = sorted(MISSING_TOKENS)


@dataclass(frozen=True)
class BlockParser:
    """Parses the blocks of one UTF-8 file. `rows` selects rows by their index in the block."""

    path: Path
    delimiter: str
    n_fields: int

    def read_bytes(self, block: Block) -> pa.Buffer:
        return map_bytes(self.path, block.start, block.stop)

    def read_records(self, block: Block, rows: np.ndarray | None = None) -> pa.Array:
        """Return the bytes of each row, with its line ending."""
        buffer, records = self._find_records(block)
        return records.take(buffer, rows)

    def read_text(
        self, block: Block, fields: Sequence[int], rows: np.ndarray | None = None
    ) -> list[pa.ChunkedArray]:
        """Return the cells of `fields` as they are written."""
        try:
            return self._parse_block(block, fields, rows, pa.string()).columns
        except pa.ArrowInvalid:
            self._validate_records(block)
            raise

    def read_plain_numbers(
        self, block: Block, fields: Sequence[int], rows: np.ndarray | None, decimal_mark: str
    ) -> np.ndarray | None:
        """Return `fields` as a matrix if each cell is an unformatted number or missing."""
        try:
            table = self._parse_block(block, fields, rows, pa.float64(), decimal_mark)
        except pa.ArrowInvalid:
            return None
        return table_to_matrix(table)

    def truncate_block(self, block: Block, n_rows: int) -> Block:
        if block.n_rows <= n_rows:
            return block
        records = self._find_records(self._estimate_range(block, n_rows))[1]
        if len(records.data_rows) <= n_rows:
            records = self._find_records(block)[1]
        stop = block.start + int(records.offsets[records.data_rows[n_rows]])
        return block._replace(stop=stop, n_rows=n_rows)

    def get_tail(self, block: Block, n_rows: int) -> Block:
        """Return the last `n_rows` of a block, or all of it."""
        estimate = self._estimate_range(block, n_rows)
        tail = block._replace(start=block.stop - (estimate.stop - estimate.start))
        records = self._find_records(tail)[1]
        if len(records.data_rows) <= n_rows + 1:  # Its first line may be partial.
            tail, records = block, self._find_records(block)[1]
        rows = records.data_rows[-n_rows:]
        return tail._replace(start=tail.start + int(records.offsets[rows[0]]), n_rows=len(rows))

    def _estimate_range(self, block: Block, n_rows: int) -> Block:
        """Return the start of a block with somewhat over `n_rows`, to save scanning all of it."""
        if block.has_quotes:
            return block
        size = (block.stop - block.start) * (n_rows * 9 // 8 + 8) // block.n_rows
        return block._replace(stop=min(block.start + size, block.stop))

    def _find_records(self, block: Block) -> tuple[pa.Buffer, Records]:
        buffer = self.read_bytes(block)
        return buffer, find_records(buffer, self.delimiter, self.n_fields)

    def _parse_block(
        self,
        block: Block,
        fields: Sequence[int],
        rows: np.ndarray | None,
        data_type: pa.DataType,
        decimal_mark: str = ".",
    ) -> pa.Table:
        if block.is_line_delimited and rows is None:
            buffer = self.read_bytes(block)
        else:
            buffer = get_value_bytes(self.read_records(block, rows))
        names = list(map(str, fields))
        if not len(buffer):
            return pa.table([pa.nulls(0, data_type)] * len(fields), names)
        return csv.read_csv(
            pa.BufferReader(buffer),
            csv.ReadOptions(
                column_names=list(map(str, range(self.n_fields))),
                use_threads=False,
                block_size=MAX_SHORT_LINE_BYTES if block.is_line_delimited else len(buffer) + 1,
            ),
            csv.ParseOptions(delimiter=self.delimiter),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, data_type),
                include_columns=names,
                null_values=_NULL_VALUES,
                decimal_point=decimal_mark,
            ),
        )

    def _validate_records(self, block: Block) -> None:
        buffer, records = self._find_records(block)
        for index, record in zip(records.data_rows, records.take(buffer).to_pylist(), strict=True):
            if problem := self._describe_problem(record):
                line = get_line_number(self.path, block.start + int(records.offsets[index]))
                excerpt = record.decode(errors="replace").strip()[:80]
                raise InputError(f"line {line}, {excerpt!r}, {problem}")

    def _describe_problem(self, record: bytes) -> str | None:
        try:
            rows = split_records([record.decode()], self.delimiter)
        except UnicodeDecodeError:
            return "is not valid UTF-8. Name the file's encoding, as in --encoding cp1252."
        for row in rows.values():
            if len(row) != self.n_fields:
                return (
                    f"has {len(row)} cell(s) where the table has {self.n_fields}. The file may be "
                    f"truncated, or a cell may contain an unquoted {self.delimiter!r}."
                )
        return None
