"""Detecting the delimiter and the header from the first lines of a text table."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from somscape._base.errors import InputError
from somscape._base.formatting import normalize_name
from somscape.io.csv.numbers import MISSING_TOKENS, NUMBER_PATTERN

_DELIMITERS = "\t;,|"  # From the rarest in text: the earlier one wins a tie.

type Row = list[str]


@dataclass(frozen=True)
class CsvDialect:
    """The structure of a text table.

    Attributes
    ----------
    header : a cell for each field, as written in the file; None if there is no header.
    n_leading_lines : the number of lines before the first data row.
    n_leading_records : the same in records; a quoted line break joins two lines into one record.
    n_skipped_rows : how many of those records are neither blank nor the header.
    """

    delimiter: str
    n_fields: int
    header: tuple[str, ...] | None
    n_leading_lines: int
    n_leading_records: int
    n_skipped_rows: int


def detect_dialect(
    lines: Sequence[str],
    delimiter: str | None = None,
    expected: Collection[str] = (),
    *,
    has_header_line: bool = False,
) -> CsvDialect:
    """Separate titles, the header and a row of units from the data; see `find_header`.

    With `has_header_line`, the first line is known to be the header, and the data follow it.
    """
    if not any(line.strip() for line in lines):
        raise InputError("the file is empty.")
    delimiter = delimiter or detect_delimiter(lines)
    records = split_records(lines, delimiter)
    end_lines = [end for end, row in records.items() if not is_blank(row)]
    rows = [records[end] for end in end_lines]
    if not rows:
        raise InputError("the file contains no table.")
    profile = _RowProfile(rows)
    header_index, data_index = (0, 1) if has_header_line else profile.find_header(expected)
    header = None if header_index is None else tuple(profile.align(rows[header_index]))
    n_lines = end_lines[data_index - 1] if data_index else 0
    n_records = sum(end <= n_lines for end in records)
    n_skipped = data_index - (header is not None)
    return CsvDialect(delimiter, profile.n_fields, header, n_lines, n_records, n_skipped)


def detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that splits the most lines into the same number of cells."""
    if declared := re.match(r'(?i)"?sep=([\t;,|])', lines[0]):
        return declared[1]
    lines = [line for line in lines if line.strip() and not line.startswith("# ")] or lines

    def count_consistent_rows(delimiter: str) -> int:
        counts = [line.count(delimiter) for line in lines]
        if 2 * counts.count(0) > len(lines) and not counts[-1]:
            return 0
        if any('"' in line for line in lines):
            widths = Counter(map(len, split_records(lines, delimiter).values()))
        else:
            widths = Counter(count + 1 for count in counts)
        return max((count for width, count in widths.items() if width > 1), default=0)

    has_one_name = "," not in lines[0] and any("," in line for line in lines)
    if has_one_name and all(re.fullmatch(r"\s*-?\d+(,\d+)?\s*", line) for line in lines[1:]):
        return ";"  # One column, with decimal commas.
    counts = {delimiter: count_consistent_rows(delimiter) for delimiter in _DELIMITERS}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    last_row = lines[-1].split()
    return " " if len(last_row) > 1 and _is_number(last_row[-1]) else ","


def split_records(lines: Sequence[str], delimiter: str) -> dict[int, Row]:
    """Return each record, keyed by the number of lines up to its end."""
    reader = csv.reader(lines, delimiter=delimiter)
    records = {}
    with suppress(csv.Error):  # A cell over the module's size limit ends the sample early.
        for row in reader:
            records[reader.line_num] = row
    return records


def find_header(rows: Sequence[Row], expected: Collection[str] = ()) -> tuple[int | None, int]:
    """Return the indices of the header, if there is one, and of the first data row.

    The first row with the most `expected` names is the header. If no row has one, the header is
    the row with names above the numeric columns. Requires: no row is blank.
    """
    return _RowProfile(rows).find_header(expected)


def is_blank(row: Row) -> bool:
    return not "".join(row).strip()


class _RowProfile:
    """The width and the column types of the last rows of a sample, which are surely data."""

    def __init__(self, rows: Sequence[Row]) -> None:
        widths = Counter(len(row) for row in rows[len(rows) // 3 :])
        self.rows, self.n_fields = rows, max(widths, key=lambda width: (widths[width], width))
        body = [row for row in rows[len(rows) // 2 :] if len(row) == self.n_fields][-9:]
        body = body or [row for row in rows if len(row) == self.n_fields]
        columns = [[cell.strip() for cell in column] for column in zip(*body, strict=True)]
        self.filled_fields = [field for field, column in enumerate(columns) if any(column)]
        self.numeric_fields = [
            field
            for field, column in enumerate(columns)
            if 2 * sum(map(_is_number, column)) > sum(c not in MISSING_TOKENS for c in column)
        ]

    def align(self, row: Row) -> Row:
        """Return a header with one cell per field. R writes none above its row names."""
        if len(row) == self.n_fields - 1 == self.filled_fields[-1]:
            return ["", *row]
        return (row + [""] * self.n_fields)[: self.n_fields]

    def find_header(self, expected: Collection[str]) -> tuple[int | None, int]:
        rows = self.rows
        if (header := self._find_expected_row(expected)) is not None:
            return header, self._skip_units(header + 1)
        fitting = (index for index, row in enumerate(rows) if self._has_table_width(row))
        if not self.numeric_fields:
            candidates = list(fitting)
            widest = max(_count_filled(rows[index]) for index in candidates)
            header = next(i for i in candidates if _count_names(rows[i]) >= widest - (widest > 3))
            return header, header + 1
        first, scores = len(rows), {}
        for index in fitting:
            if self._is_data(rows[index]):
                first = index
                break
            scores[index] = self._score_header(rows[index])
        best = max(scores.values(), default=(0, 0))
        if best[0] and 2 * best[1] >= len(self.filled_fields):
            header = max(index for index, score in scores.items() if score == best)
            while scores.get(header - 1) == best and (
                self._is_units(rows[header]) or self._has_data_values(header)
            ):
                header -= 1
            return header, self._skip_units(header + 1)
        if first + 1 < len(rows) and self._is_numbered_header(rows[first], rows[first + 1]):
            return first, first + 1
        # Without a header, rows that miss most of their values are data too.
        while first and len(rows[first - 1]) == self.n_fields and not scores[first - 1][0]:
            first -= 1
        return None, first

    def _find_expected_row(self, expected: Collection[str]) -> int | None:
        if not expected:
            return None
        keys, min_filled = set(map(normalize_name, expected)), min(_count_filled(self.rows[-1]), 2)
        counts = [
            len(keys.intersection(map(normalize_name, row))) * (_count_filled(row) >= min_filled)
            for row in self.rows
        ]
        return counts.index(max(counts)) if any(counts) else None

    def _skip_units(self, index: int) -> int:
        rows = self.rows
        while index < len(rows) and self._is_units(rows[index]):
            if self._has_data_values(index):
                break
            index += 1
        return index

    def _has_table_width(self, row: Row) -> bool:
        min_width = min(self.n_fields - 1, self.filled_fields[-1] + 1)
        return len(row) >= min_width and is_blank(row[self.n_fields :])

    def _get_numeric_cells(self, row: Row) -> Row:
        aligned = self.align(row)
        return [aligned[field].strip() for field in self.numeric_fields]

    def _score_header(self, row: Row) -> tuple[int, int]:
        return sum(map(_is_text, self._get_numeric_cells(row))), _count_filled(row)

    def _is_data(self, row: Row) -> bool:
        cells = self._get_numeric_cells(row)
        return (
            len(row) == self.n_fields
            and 2 * _count_filled(row) > len(self.filled_fields)
            and 2 * sum(map(_is_number, cells)) >= len(cells)
            and not any(map(_is_text, cells))
        )

    def _has_data_values(self, index: int) -> bool:
        """Return whether a row has a censored value such as "<LOD", or text that recurs below."""
        row = self.rows[index]
        if any(cell.startswith(("<", ">", "≤", "≥")) for cell in self._get_numeric_cells(row)):
            return True
        return any(
            cell == below and _is_text(cell.strip())
            for other in self.rows[index + 1 :]
            if other != row
            for cell, below in zip(row, other, strict=False)
        )

    def _is_units(self, row: Row) -> bool:
        """Return whether the numeric fields hold short or bracketed text, and no number."""
        cells = self._get_numeric_cells(row)
        words = list(filter(_is_text, cells))
        if not words or any(map(_is_number, cells)):
            return "-" in cells and not any(cell.strip(" -") for cell in row)
        is_bracketed = all(word[0] in "[(" for word in words)
        return is_bracketed or (len(cells) > 1 and sum(map(len, words)) <= 5 * len(words))

    def _is_numbered_header(self, row: Row, next_row: Row) -> bool:
        """Return whether numbers are names: 0, 1, 2 from pandas, years or wavelengths."""

        def is_sequence(cells: Row) -> bool:
            if len(cells) < 2 or not all(cell.isascii() and cell.isdigit() for cell in cells):
                return False
            first, *steps = int(cells[0]), *{int(b) - int(a) for a, b in pairwise(cells)}
            if len(steps) > 1 or steps[0] <= 0:
                return False
            return (first, *steps) == (0, 1) or (first >= 100 and len(cells) > 2)

        names = list(filter(None, self._get_numeric_cells(row)))
        values = self._get_numeric_cells(next_row)[-len(names) :]
        return is_sequence(names) and not is_sequence(values)


def _count_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _count_names(row: Row) -> int:
    """Count the filled cells, and the blank one above row names."""
    return _count_filled(row) + (len(row) > 2 and not row[0].strip())


def _is_number(cell: str) -> bool:
    is_plain = cell.lstrip("-").replace(".", "", 1).isdecimal()  # Faster than the pattern.
    return is_plain or bool(NUMBER_PATTERN.fullmatch(cell))


def _is_text(cell: str) -> bool:
    return cell not in MISSING_TOKENS and not _is_number(cell)
