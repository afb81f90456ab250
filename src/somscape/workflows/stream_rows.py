"""Parsing lines of CSV or JSON Lines into a model's rows, as they arrive."""

import json
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name
from somscape._data.arrow import split_vector
from somscape._data.columns import make_array_names
from somscape._data.schema import Column
from somscape.io.csv.dialect import detect_dialect
from somscape.io.csv.encoding import UTF8, detect_encoding
from somscape.io.csv.stream import parse_cells, parse_json_record, split_line
from somscape.io.tail import MAX_LINE_BYTES, get_utf16_codec
from somscape.preprocessing.matching import match_by_name
from somscape.preprocessing.selection import FittedColumns

JSON = "json"
#: The maximum number of lines, such as titles and comments, before the header.
_MAX_LEADING_LINES = 30
_MAX_LOGGED_LEADING_LINES = 3

_log = logging.getLogger("somscape")


class RecordSchema(NamedTuple):
    """The fields of a record, and which of them the model reads."""

    delimiter: str
    header: list[str]  #: The JSON keys or the header's cells; empty strings without a header.
    indices: list[int]  #: Of the model's columns, among the fields followed by vector elements.
    time_index: int | None
    vectors: Sequence[Sequence[int]] = ()  #: The index and length of each field such as "[1, 2]".


class StreamRows(NamedTuple):
    """Preprocessed rows, with NaN for unreadable values, and their origins."""

    matrix: np.ndarray
    line_numbers: list[int]
    times: list[str | None]
    json_lines: list[str]  #: Empty for CSV.
    time_key: str = ""

    def get_time(self, index: int) -> str | float | None:
        """Return a row's time as text, or as a number if it is one in JSON."""
        if (time := self.times[index]) and self.json_lines:
            value = json.loads(self.json_lines[index], parse_int=float).get(self.time_key)
            if type(value) is float and math.isfinite(value):
                return json.loads(time)
        return time


class RowParser:
    """Finds the header, then reads rows. No row's values depend on later lines."""

    def __init__(
        self,
        columns: FittedColumns,
        time_column: str | None,
        schema: RecordSchema | None,
        encoding: str | None,
    ) -> None:
        self._columns, self._time_column = columns, time_column
        self.schema, self.encoding = schema, encoding
        self._header_errors: list[tuple[tuple[bool, int, int], str]] = []
        self._unmatched_keys: list[str] = []
        self._logged_columns: set[int] = set()

    def parse(self, lines: Sequence[bytes], first_number: int) -> StreamRows:
        """Parse lines. A malformed one is logged and, below the header, counts as a row."""
        if lines and not self.encoding and (not self.schema or get_utf16_codec(lines[0])):
            sample = b"".join(lines)
            if not sample.isascii():
                self.encoding = get_utf16_codec(sample) or detect_encoding(sample)
        cells: list[str] = []
        numbers: list[int] = []
        times, texts, malformed = [], [], []
        for number, raw in enumerate(lines, first_number):
            line = raw.decode(self.encoding or UTF8, "replace").lstrip("\ufeff").rstrip("\r\n")
            try:
                if len(raw) > MAX_LINE_BYTES:
                    raise InputError(f"It is longer than {MAX_LINE_BYTES:,} bytes.")
                if (record := self._parse_record(line)) is None:
                    continue
            except InputError as error:
                if self.schema is None:
                    self._skip_leading_line(number, line, str(error))
                    continue
                _log.warning("Skipped line %d. %s", number, error)
                malformed.append(len(numbers))
                record = [""] * len(self.schema.indices), None
            cells += record[0]
            times.append(record[1])
            numbers.append(number)
            texts.append(line)
        columns, schema = self._columns, self.schema
        if schema is None or not numbers:
            return StreamRows(np.empty((0, len(columns.transformer.names)), np.float32), [], [], [])

        values = parse_cells(cells, schema.delimiter).reshape(len(numbers), -1)
        matrix = columns.transformer(values)
        is_invalid = ~np.isfinite(matrix)
        is_invalid[malformed] = False
        for column in set(np.flatnonzero(is_invalid.any(axis=0)).tolist()) - self._logged_columns:
            row = int(is_invalid[:, column].argmax())
            self._logged_columns.add(column)
            _log.warning(
                "Line %d: column %r has %r, which is not a finite number. Such values count as "
                "missing, without further warnings.",
                *(numbers[row], columns.transformer.names[column]),
                cells[row * values.shape[1] + column][:60],
            )
        if schema.delimiter == JSON and schema.time_index is not None:
            return StreamRows(matrix, numbers, times, texts, schema.header[schema.time_index])
        return StreamRows(matrix, numbers, times, [])

    def _skip_leading_line(self, number: int, line: str, reason: str) -> None:
        # The error names the line that is most likely to be the intended header.
        is_other_format = "\0" in line or line.strip() in ("[", "{")
        priority = is_other_format, max(map(line.count, ",;	|")), sum(map(str.isalpha, line))
        self._header_errors.append((priority, f"line {number}: {reason}"))
        if len(self._header_errors) <= _MAX_LOGGED_LEADING_LINES:
            _log.warning("Skipped line %d. %s", number, reason)
        elif len(self._header_errors) == _MAX_LOGGED_LEADING_LINES + 1:
            _log.warning("Skipping more lines, until one names the model's columns.")
        if len(self._header_errors) >= _MAX_LEADING_LINES:
            self.require_header()

    def require_header(self) -> None:
        """Raise an error if there have been lines, but none with the model's columns."""
        if self.schema is None and self._header_errors:
            reason = max(self._header_errors, key=lambda error: error[0])[1]
            raise InputError(f"No line of the input names the model's columns; see {reason}")

    def _parse_record(self, line: str) -> tuple[list[str], str | None] | None:
        """Return the model's cells and the time; None for a header or a blank line."""
        if not line.strip(' \t,;|"\x1a'):
            return None
        if self.schema is None and "\0" in line:
            raise InputError("It is not text. If it is, name its encoding with --encoding.")
        is_json = self.schema.delimiter == JSON if self.schema else line.lstrip()[0] in "{["
        cells = self._split_json(line) if is_json else self._split_csv(line)
        if cells is None or (schema := self.schema) is None:
            return None
        for index, length in schema.vectors:
            elements = split_vector(cells[index]) or [cells[index]] * length
            if len(elements) != length:
                raise InputError(f"It has a list of {len(elements)} numbers, not {length}.")
            cells += elements
        time = None if schema.time_index is None else cells[schema.time_index].strip()
        return [cells[index] for index in schema.indices], time

    def _split_json(self, line: str) -> list[str]:
        record, schema = parse_json_record(line), self.schema
        keys = list(record)
        if schema is None:
            schema = self.schema = self._match_fields(JSON, keys, list(record.values()))
        elif keys == schema.header:
            return list(record.values())
        elif not self._columns.named:  # The first record's keys fix the order of the columns.
            if len(keys) != len(schema.header):
                raise InputError(f"It has {len(keys)} values, not {len(schema.header)}.")
        elif keys != self._unmatched_keys:
            try:
                schema = self.schema = self._match_fields(JSON, keys, [])
            except InputError:  # An absent key is a missing value.
                self._unmatched_keys = keys
        return [record.get(key, "") for key in schema.header]

    def _split_csv(self, line: str) -> list[str] | None:
        if (schema := self.schema) is None:
            schema = self.schema = self._detect_schema(line)
            if any(schema.header):
                return None
        cells, field_count = split_line(line, schema.delimiter), len(schema.header)
        first = schema.vectors[0][0] if schema.vectors else schema.indices[0]
        if len(cells) == field_count and cells[first].lstrip()[:1] in "0123456789-+.[":
            return cells
        # A header recurs where files are concatenated, perhaps with another column order.
        if self._columns.named:
            try:
                self.schema = self._detect_schema(line)
                return None
            except InputError:
                pass
        elif cells == schema.header:
            return None
        shorter, longer = sorted([cells, schema.header], key=len)
        if len(cells) != field_count and (
            not any(schema.header) or "".join(longer[len(shorter) :]).strip()
        ):
            raise InputError(f"It has {len(cells)} values, not {field_count}.")
        return (cells + [""] * field_count)[:field_count]

    def _detect_schema(self, line: str) -> RecordSchema:
        """Return the schema that a header implies, or a first data row for unnamed columns."""
        columns = self._columns
        dialect = detect_dialect([line], expected=columns.feature_names_in or ())
        # One line of words could be one column's name; the model's width decides.
        delimiter = (
            " " if dialect.n_fields == 1 < len(columns.transformer.names) else dialect.delimiter
        )
        cells = [cell.strip() for cell in split_line(line, delimiter)]
        schema = self._match_fields(delimiter, cells, cells)
        is_data = (
            not columns.named
            and cells != list(map(str, range(max(len(cells), 2))))
            and (
                bool(schema.vectors)
                or np.isfinite(parse_cells([cells[i] for i in schema.indices], delimiter)).any()
            )
        )
        return schema._replace(header=[""] * len(cells)) if is_data else schema

    def _match_fields(self, delimiter: str, names: list[str], cells: list[str]) -> RecordSchema:
        """Find the model's columns and the time column among the fields `names`."""
        columns, time_index = self._columns, None
        if self._time_column is not None:
            keys, time_key = list(map(normalize_name, names)), normalize_name(self._time_column)
            if time_key not in keys:
                raise InputError(
                    f"It has no {self._time_column!r} for --time, only {format_list(names, 12)}."
                )
            time_index = keys.index(time_key)
        if not columns.named:
            return self._match_positions(RecordSchema(delimiter, names, [], time_index), cells)

        # `read` names the elements of a field "embedding" embedding0, embedding1 and so on.
        fitted_names, vectors, all_names = {c.name for c in columns.schema}, [], list(names)
        for index, name in enumerate(names):
            length = 0
            while name not in fitted_names and f"{name}{length}" in fitted_names:
                length += 1
            elements = make_array_names(length, name)
            if set(elements) & set(columns.transformer.names) - set(names):
                vectors.append([index, length])
                all_names += elements
        schema = [Column(name) for name in all_names]
        matched = match_by_name(
            columns.schema, columns.transformer.names, schema, columns.file_markers
        )
        if duplicates := [name for name in matched if all_names.count(name) > 1]:
            raise InputError(f"It names {format_list(duplicates, 12)} more than once.")
        return RecordSchema(
            delimiter, names, list(map(all_names.index, matched)), time_index, vectors
        )

    def _match_positions(self, schema: RecordSchema, cells: list[str]) -> RecordSchema:
        """For unnamed columns, take the one list of the right length, or else all fields."""
        width, field_count = self._columns.n_features_in, len(cells)
        indices = [index for index in range(field_count) if index != schema.time_index]
        vectors = [[i, width] for i in indices if len(split_vector(cells[i])) == width]
        if len(vectors) == 1:
            schema = schema._replace(vectors=vectors)
            indices = list(range(field_count, field_count + width))
        if len(indices) != width:
            raise InputError(
                f"It has {len(indices)} values, and the model, whose columns have no names, takes "
                f"{width} by position. Name a time column with --time."
            )
        selected = self._columns.column_indices
        return schema._replace(
            indices=indices if selected is None else [indices[i] for i in selected]
        )
