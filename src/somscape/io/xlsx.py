"""Excel workbooks. A worksheet is read through a CSV copy, and so by the same rules."""

import csv
import datetime
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from somscape._base.errors import InputError
from somscape._base.formatting import format_count
from somscape._data.results import Results, ResultSchema
from somscape.io.csv.reader import CsvReader, scan_table
from somscape.io.csv.records import get_blank_characters
from somscape.io.files import InputFile, TemporaryCopy
from somscape.io.protocols import ReadOptions
from somscape.io.result_columns import get_output_names

#: A worksheet is loaded whole, which takes about twice the size of its XML.
MAX_XML_BYTES = 300 * 10**6
_LIBRARY_ERRORS = (CalamineError, zipfile.BadZipFile)
_TIME_FORMATS: dict[type, str] = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


def list_worksheets(file: InputFile) -> dict[str, bool]:
    """Return whether each worksheet is visible, by name."""
    with file.guard_read(*_LIBRARY_ERRORS):
        with zipfile.ZipFile(file.path) as archive:
            xml_bytes = sum(item.file_size for item in archive.infolist())
        if xml_bytes > MAX_XML_BYTES:
            raise InputError(
                f"the workbook unpacks to {xml_bytes // 10**6:,} MB, and the limit is "
                f"{MAX_XML_BYTES // 10**6}. Save the worksheet as CSV."
            )
        with CalamineWorkbook.from_path(file.path) as workbook:
            sheets = workbook.sheets_metadata
    return {sheet.name: sheet.visible == SheetVisibleEnum.Visible for sheet in sheets}


def read_worksheet(path: Path, name: str) -> Iterator[Sequence[object]]:
    with CalamineWorkbook.from_path(path) as workbook:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        if sheet.height:
            yield from sheet.iter_rows()


def format_cell(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _copy_as_csv(path: Path, name: str, copy: Path) -> None:
    with copy.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(format_cell, row) for row in read_worksheet(path, name))


def open_xlsx(path: Path, options: ReadOptions) -> list[CsvReader]:
    """Return the visible worksheet with the most numbers, and any others with the same columns.

    `options.segment` selects one instead, hidden or not, by name or by index.
    """
    file, segment = InputFile.from_path(path), options.segment
    visibility = list_worksheets(file)
    names = [name for name, is_visible in visibility.items() if is_visible]
    with file.guard_read(*_LIBRARY_ERRORS):
        if segment is not None:
            choices: dict[int | str, str] = dict(enumerate(visibility))
            choices.update(zip(visibility, visibility, strict=True))
            if segment not in choices:
                raise InputError(f"it has no worksheet {segment!r}, only {list(visibility)}.")
            names = [choices[segment]]
        readers, errors = {}, []
        for name in names:
            try:
                copy = TemporaryCopy(file, partial(_copy_as_csv, file.path, name))
                readers[name] = scan_table(file, copy, ",")
            except InputError as error:
                errors.append(error)
        if not readers:
            raise errors[0] if errors else InputError("it has no visible worksheet.")

    def get_names(reader: CsvReader) -> set[str]:
        return {column.name for column in reader.schema}

    largest = max(readers.values(), key=lambda r: r.n_rows * sum(c.numeric for c in r.schema))
    selected = {name: r for name, r in readers.items() if get_names(r) == get_names(largest)}
    n_hidden = len(visibility) - len(names) if segment is None else 0
    n_skipped = len(readers) - len(selected) + n_hidden
    note = (
        f"Skipped {format_count(n_skipped, 'worksheet')}, hidden or with other columns; "
        "--segment selects one."
    )
    return [
        replace(
            reader,
            format="xlsx",
            label=name if len(selected) > 1 else "",
            keywords={"worksheet": name},
            notes=reader.notes + (note,) * (reader is largest and n_skipped > 0),
        )
        for name, reader in selected.items()
    ]


class XlsxWriter:
    """A `RowWriter` for the table of a worksheet. Each cell keeps its value and its type."""

    suffix = ".xlsx"

    def __init__(self, reader: CsvReader, schema: ResultSchema, format: str | None) -> None:
        self._reader, self._schema = reader, schema

    def encode(self, start: int, stop: int, results: Results) -> list[pa.Array]:
        return list(self._schema.to_arrow(results).values())

    @contextmanager
    def open(self, path: Path) -> Iterator[Callable[[list[pa.Array]], object]]:
        import xlsxwriter

        reader, name = self._reader, self._reader.keywords["worksheet"]
        header = reader.get_output_header(get_output_names(reader.schema, self._schema))
        records = islice(read_worksheet(reader.path, name), reader.dialect.n_leading_records, None)
        blanks = get_blank_characters(",")
        rows = enumerate((row for row in records if "".join(map(str, row)).strip(blanks)), 1)

        options = {"constant_memory": True, "nan_inf_to_errors": True, "tmpdir": str(path.parent)}
        with path.open("wb") as file, xlsxwriter.Workbook(file, options) as workbook:
            workbook.set_properties({"created": datetime.datetime(2000, 1, 1)})  # Reproducible.
            worksheet = workbook.add_worksheet(name)
            styles = {
                cls: workbook.add_format({"num_format": pattern})
                for cls, pattern in _TIME_FORMATS.items()
            }

            def write_row(row_index: int, values: list[object]) -> None:
                for index, value in enumerate(values):
                    if not isinstance(value, str):
                        worksheet.write(row_index, index, value, styles.get(type(value)))
                    elif value:
                        worksheet.write_string(row_index, index, value)

            def append_results(arrays: list[pa.Array]) -> None:
                results = zip(*(array.to_pylist() for array in arrays), strict=True)
                for values, (row_index, row) in zip(results, rows, strict=False):
                    write_row(row_index, [*(row[field] for field in header), *values])

            write_row(0, [*header.values(), *self._schema.names])
            yield append_results
