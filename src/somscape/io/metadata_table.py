"""Reading and writing small tables: sample sheets, panels, names and summaries."""

import csv
import io
import math
import os
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import normalize_name
from somscape._data.columns import make_unique_names
from somscape._data.matrices import make_row_slices
from somscape.io.files import InputFile

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_BYTES = 2**25
_HEADER_SEARCH_ROWS = 120
_COLUMNAR_BLOCK_CELLS = 2**20
_MIN_COLUMNAR_CELLS = 2**18  #: For fewer cells, importing Arrow costs more than it saves.


class MetadataTable(dict[str, list[str]]):
    """The stripped cells of each column, keyed by its name in lower case.

    `headers` maps those keys to the names as written in the file.
    """

    headers: dict[str, str]


def read_metadata_table(
    path: str | os.PathLike[str], expected: Collection[str] = (), encoding: str | None = None
) -> MetadataTable:
    """Read a CSV, TSV or Excel table as text, without titles, comments and blank rows.

    The header is the row with the `expected` names, in any worksheet; see `find_header`.
    """
    from somscape.io.csv.dialect import find_header, is_blank

    if not Path(path).is_file():
        raise InputError(f"{path}: no such file.")
    file = InputFile.from_path(Path(path))
    with file.guard_read(csv.Error):
        if file.size > _MAX_BYTES:
            raise InputError(f"a metadata table may have at most {_MAX_BYTES >> 20} MB.")
        tables = [
            [
                [unicodedata.normalize("NFC", cell).strip() for cell in row]
                for row in table
                if not is_blank(row) and not (row[0].startswith(("#", "```")) and is_blank(row[1:]))
            ]
            for table in _read_worksheets(file, encoding)
        ]
        if not any(tables):
            raise InputError("the file is empty.")
        rows = _select_table(tables, expected)
        width = max(map(len, rows))
        padded = [row + [""] * (width - len(row)) for row in rows[:_HEADER_SEARCH_ROWS]]
        header_index, data_index = find_header(padded, expected)
        header, *rows = rows[data_index if header_index is None else header_index :]
        if header_index is not None and header_index + 1 < data_index and not rows[0][0]:
            del rows[0]  # Units.
        if len(rows) > 1 and rows[-1][0].lower() == "total" and not all(rows[-1]):
            del rows[-1]
        if rows and all(len(row) == len(header) + 1 and row[-1] for row in rows):
            header = ["", *header]  # R writes no name above its row names.
        for row in rows:
            if not is_blank(row[len(header) :]):
                raise InputError(f"the row {row} has more cells than the header, {header}.")

    header = list(map(_unescape_formula, header))
    table = MetadataTable()
    table.headers = {}
    for index, key in enumerate(map(str.lower, make_unique_names(map(str.lower, header)))):
        cells = [_unescape_formula(row[index]) if index < len(row) else "" for row in rows]
        if header[index] or any(cells):
            table[key], table.headers[key] = cells, header[index] or key
    return table


def _read_worksheets(file: InputFile, encoding: str | None) -> list[list[list[str]]]:
    if file.path.suffix.lower() == ".xlsx":
        from somscape.io.xlsx import format_cell, list_worksheets, read_worksheet

        return [
            [list(map(format_cell, row)) for row in read_worksheet(file.path, name)]
            for name, is_visible in list_worksheets(file).items()
            if is_visible
        ]

    from somscape.io.csv.dialect import detect_delimiter
    from somscape.io.csv.encoding import detect_encoding, open_binary

    with open_binary(file.path) as stream:
        content = stream.read()
    text = content.decode(encoding or detect_encoding(content)).removeprefix("\ufeff")
    lines = io.StringIO(text, newline="").readlines() or [""]
    delimiter = detect_delimiter(lines[:_HEADER_SEARCH_ROWS]).replace(" ", ",")
    return [list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))]


def _select_table(tables: list[list[list[str]]], expected: Collection[str]) -> list[list[str]]:
    """Return the first worksheet that has an `expected` name in a header, else the largest."""
    keys = set(map(normalize_name, expected))
    for table in tables:
        for row in table[:_HEADER_SEARCH_ROWS]:
            if len(row) > 1 and keys.intersection(map(normalize_name, row)):
                return table
    return max(tables, key=lambda table: sum(bool(cell) for row in table for cell in row))


def escape_formula(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run as a formula."""
    is_formula = name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r"))
    return f"'{name}" if is_formula else name


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell


def write_metadata_table(
    path: str | os.PathLike[str], columns: Mapping[str, Iterable[object]], *, append: bool = False
) -> None:
    """Write columns as CSV. Text stays text in a spreadsheet; None and NaN are empty cells."""
    with Path(path).open("a" if append else "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        if not append:
            writer.writerow(map(escape_formula, columns))
        arrays = [values for values in columns.values() if isinstance(values, np.ndarray)]
        if len(arrays) == len(columns) > 1 and sum(map(len, arrays)) >= _MIN_COLUMNAR_CELLS:
            file.flush()
            for rows in make_row_slices(len(arrays[0]), _COLUMNAR_BLOCK_CELLS // len(arrays) + 1):
                file.buffer.write(_format_lines([values[rows] for values in arrays]))
        else:
            writer.writerows(zip(*map(_format_cells, columns.values()), strict=True))


def _format_cells(values: Iterable[object]) -> Iterable[object]:
    for value in values:
        if isinstance(value, str):
            yield escape_formula(value)
        else:
            yield "" if isinstance(value, float | np.floating) and math.isnan(value) else value


def _format_lines(arrays: Sequence[np.ndarray]) -> pa.Buffer:
    import pyarrow as pa

    from somscape._data.arrow import to_strings
    from somscape.io.csv.records import join_lines

    columns = []
    for values in arrays:
        array = pa.array(values, from_pandas=True)
        if values.dtype.kind not in "iuf":
            encoded = array.dictionary_encode()
            labels = map(str, _format_cells(encoded.dictionary.to_pylist()))
            array = pa.array(labels, pa.string()).take(encoded.indices)
        columns.append(to_strings(array))
    return join_lines(columns, ",", line_ending="\r\n")
