"""Writing rows as Parquet."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from somscape._data.results import Results, ResultSchema
from somscape.io.parquet.reader import ParquetReader
from somscape.io.protocols import SampleReader
from somscape.io.result_columns import find_mixed_columns, get_output_names, read_typed_table

# The footer stays in memory, with an entry for each column of each row group.
_ROW_GROUP_BYTES = 2**25


class ParquetWriter:
    """A `RowWriter`. A Parquet input keeps its fields and its metadata."""

    suffix = ".parquet"

    def __init__(self, reader: SampleReader, schema: ResultSchema, format: str | None) -> None:
        self._reader, self._schema = reader, schema
        self._mixed_columns = find_mixed_columns(reader)

    def encode(self, start: int, stop: int, results: Results) -> pa.Table:
        reader = self._reader
        if isinstance(reader, ParquetReader):
            names = reader.layout.rename_fields(get_output_names(reader.schema, self._schema))
            table = reader.read_fields(start, list(names))
            renamed = dict(zip(table.column_names, names.values(), strict=True))
            metadata = _rename_in_metadata(table.schema.metadata or {}, renamed)
            table = table.rename_columns(list(names.values())).replace_schema_metadata(metadata)
        else:
            table = read_typed_table(reader, start, stop, self._schema, self._mixed_columns)
        for name, values in self._schema.to_arrow(results).items():
            table = table.append_column(name, values)
        return table

    @contextmanager
    def open(self, path: Path) -> Iterator[Callable[[pa.Table], object]]:
        writer = None
        pending: list[pa.Table] = []

        def write_row_group() -> None:
            nonlocal writer
            table = pa.concat_tables(pending)
            pending.clear()
            if writer is None:
                # Dictionaries and statistics of floats cost time and footer, and save nothing.
                names = [f.name for f in table.schema if not pa.types.is_floating(f.type)]
                writer = stack.enter_context(
                    pq.ParquetWriter(
                        path, table.schema, use_dictionary=names, write_statistics=names
                    )
                )
            writer.write_table(table)

        def append_table(table: pa.Table) -> None:
            pending.append(table)
            if len(pending) * table.nbytes >= _ROW_GROUP_BYTES:
                write_row_group()

        with ExitStack() as stack:
            yield append_table
            if not self._reader.n_rows:
                pending.append(self.encode(0, 0, self._schema.make_missing()))
            if pending:
                write_row_group()


def _rename_in_metadata(
    metadata: Mapping[bytes, bytes], renamed: Mapping[str, str]
) -> dict[bytes, bytes]:
    """Update pandas' description of the fields, which it would else apply to the results."""
    if b"pandas" not in metadata:
        return dict(metadata)
    pandas = json.loads(metadata[b"pandas"])
    columns = []
    for column in pandas.get("columns", ()):
        old_name = column.get("field_name", column.get("name"))
        if (name := renamed.get(old_name)) is not None:
            columns.append(
                column if name == old_name else column | dict(name=name, field_name=name)
            )
    pandas["columns"] = columns
    pandas["index_columns"] = [
        renamed.get(index, index) if isinstance(index, str) else index
        for index in pandas.get("index_columns", ())
    ]
    return {**metadata, b"pandas": json.dumps(pandas).encode()}
