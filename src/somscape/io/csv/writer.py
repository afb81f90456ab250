"""Writing rows as CSV or TSV."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from somscape._data.arrow import to_strings
from somscape._data.results import Results, ResultSchema
from somscape.io.csv.reader import CsvReader
from somscape.io.csv.records import join_lines
from somscape.io.metadata_table import escape_formula
from somscape.io.protocols import SampleReader
from somscape.io.result_columns import get_output_names, read_typed_table


class CsvWriter:
    """A `RowWriter`. A text table that keeps its delimiter also keeps the bytes of its rows."""

    def __init__(self, reader: SampleReader, schema: ResultSchema, format: str | None) -> None:
        self._reader, self._schema = reader, schema
        self._delimiter = "\t" if (format or reader.format) == "tsv" else ","
        self._verbatim_reader = None
        output_names = get_output_names(reader.schema, schema)
        self._header = list(map(escape_formula, output_names.values()))
        if isinstance(reader, CsvReader) and reader.format != "xlsx":
            if format is None and reader.dialect.delimiter != " ":
                self._delimiter = reader.dialect.delimiter
            if reader.dialect.delimiter == self._delimiter:
                self._verbatim_reader = reader
                self._header = list(reader.get_output_header(output_names).values())
        self.suffix = ".tsv" if self._delimiter == "\t" else ".csv"

    def encode(self, start: int, stop: int, results: Results) -> pa.Buffer:
        reader, cells = self._verbatim_reader, []
        uses_commas = reader and 2 * reader.decimal_marks.count(",") > len(reader.decimal_marks)
        for column in self._schema.columns:
            escaped = replace(column, categories=tuple(map(escape_formula, column.categories)))
            strings = to_strings(escaped.to_arrow(results[column.name]))
            is_localized = uses_commas and not column.is_integer
            cells.append(pc.replace_substring(strings, ".", ",") if is_localized else strings)
        if reader is None:
            inputs = read_typed_table(self._reader, start, stop, self._schema).columns
        elif len(self._header) == reader.dialect.n_fields:
            records = pc.ascii_rtrim(reader.read_records(start).view(pa.string()), "\r\n")
            return join_lines(cells, self._delimiter, records)
        else:
            fields = reader.layout.rename_fields(get_output_names(reader.schema, self._schema))
            inputs = reader.read_fields(start, list(fields))
        return join_lines([*map(to_strings, inputs), *cells], self._delimiter)

    @contextmanager
    def open(self, path: Path) -> Iterator[Callable[[pa.Buffer], object]]:
        header = [*self._header, *map(escape_formula, self._schema.names)]
        with path.open("wb") as file:
            if self._verbatim_reader and self._verbatim_reader.has_bom:
                file.write(codecs.BOM_UTF8)
            file.write(join_lines([pa.array([name]) for name in header], self._delimiter))
            yield file.write
