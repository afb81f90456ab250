"""NumPy's .npy files: a matrix, or records with named fields."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
import pyarrow as pa

from somscape._base.errors import InputError
from somscape._data.adapters.memory import build_matrix_schema, require_width
from somscape._data.arrow import ArrowLayout, matrix_to_arrays
from somscape._data.columns import HEAD_ROWS
from somscape._data.matrices import read_block_matrix
from somscape._data.results import Results, ResultSchema
from somscape.io.files import InputFile, TableReader
from somscape.io.protocols import ReadOptions
from somscape.io.result_columns import get_output_names

_LIBRARY_ERRORS = (ValueError, TokenError, SyntaxError, pa.ArrowException)


@dataclass(frozen=True, kw_only=True)
class NpyReader(TableReader):
    layout: ArrowLayout | None  #: None for a matrix.

    def map_rows(self, start: int, stop: int) -> np.ndarray:
        """Memory-map a chunk. It counts as resident memory only while the array exists."""
        with self.file.guard_read(*_LIBRARY_ERRORS):
            return np.asarray(_map_array(self.path)[start:stop])

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        block = self.map_rows(start, stop)
        if self.layout:
            table = _records_to_table(block).select(self.layout.get_fields(names))
            return self.layout.read_matrix(table, names, rows)
        matrix = read_block_matrix(block, [int(name.removeprefix("x")) for name in names], rows)
        # Callers may retain many chunks, and each map would hold a file handle.
        return matrix.copy() if np.may_share_memory(matrix, block) else matrix

    def read_table(self, start: int, stop: int, names: Sequence[str] | None = None) -> pa.Table:
        block = self.map_rows(start, stop)
        if self.layout:
            table = self.layout.flatten(_records_to_table(block).columns)
        else:
            table = pa.table(matrix_to_arrays(block), [column.name for column in self.schema])
        return table if names is None else table.select(names)


def open_npy(path: Path, options: ReadOptions) -> list[NpyReader]:
    file = InputFile.from_path(path)
    with file.guard_read(*_LIBRARY_ERRORS):
        array = _map_array(path)
        has_fields = array.dtype.names is not None
        if array.ndim != (1 if has_fields else 2) or not (has_fields or array.dtype.kind in "biuf"):
            raise InputError(
                f"it must hold a matrix of real numbers, or records; got {array.dtype} "
                f"in the shape {array.shape}."
            )
        if not len(array):
            raise InputError("the array has no rows.")
        layout = ArrowLayout(_records_to_table(array[:HEAD_ROWS])) if has_fields else None
        require_width(len(layout.schema) if layout else array.shape[1])
    schema = layout.schema if layout else build_matrix_schema(array.shape[1])
    return [NpyReader(file=file, format="npy", schema=schema, n_rows=len(array), layout=layout)]


def _map_array(path: Path) -> np.ndarray:
    array = np.lib.format.open_memmap(path, "r", max_header_size=2**20)
    return array[:, None] if array.ndim == 1 and array.dtype.names is None else array


def _records_to_table(records: np.ndarray) -> pa.Table:
    columns = {}
    for name in records.dtype.names or ():
        values = np.array(records[name], records.dtype[name].base.newbyteorder("="), order="C")
        if values.ndim == 1:
            columns[name] = pa.array(values)
        else:
            elements = values.ravel().astype(np.result_type(values, np.float32), copy=False)
            columns[name] = pa.FixedSizeListArray.from_arrays(elements, values[0].size)
    return pa.table(columns)


class NpyWriter:
    """A `RowWriter` of records: the input's fields, or its matrix as "x", and the results."""

    suffix = ".npy"

    def __init__(self, reader: NpyReader, schema: ResultSchema, format: str | None) -> None:
        self._reader, self._schema = reader, schema

    def encode(self, start: int, stop: int, results: Results) -> np.ndarray:
        block = self._reader.map_rows(start, stop)
        fields = {"x": block}
        if layout := self._reader.layout:
            names = layout.rename_fields(get_output_names(self._reader.schema, self._schema))
            fields = {name: block[layout.field_names[field]] for field, name in names.items()}
        for column in self._schema.columns:
            values = results[column.name]
            if column.role == "category":
                values = np.array([*column.categories, ""])[column.get_category_indices(values)]
            fields[column.name] = values
        dtype = [(name, values.dtype, values.shape[1:]) for name, values in fields.items()]
        records = np.empty(len(block), dtype)
        for name, values in fields.items():
            records[name] = values
        return records

    @contextmanager
    def open(self, path: Path) -> Iterator[Callable[[np.ndarray], object]]:
        with path.open("wb") as file:

            def append_records(records: np.ndarray) -> None:
                if not file.tell():
                    header = np.lib.format.header_data_from_array_1_0(records)
                    header["shape"] = (self._reader.n_rows,)
                    np.lib.format.write_array_header_2_0(file, header)
                file.write(records.view(np.uint8).data)

            yield append_records
