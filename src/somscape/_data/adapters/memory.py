"""Arrays and DataFrames as sources: described and read by the chunk, never copied whole."""

import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import MAX_COLUMNS, as_matrix
from somscape._data.column_roles import assign_roles
from somscape._data.columns import HEAD_ROWS, make_array_names, make_unique_names
from somscape._data.matrices import read_block_matrix, stack_columns
from somscape._data.schema import Column, compute_chunk_offsets
from somscape._data.source import Source

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


def as_source(data: object) -> MemorySource:
    """Return an array, a sparse matrix, or a pandas, Polars or Arrow table as a source."""
    if isinstance(data, MemorySource):
        return data
    if _is_pandas(data):
        return PandasVectorSource(data) if _has_vector_column(data) else PandasSource(data)
    return ArrowSource(data) if is_table(data) else MatrixSource(data)


def is_lazy(data: object) -> bool:
    """Tell whether `data` is a Dask collection."""
    return type(data).__module__.startswith("dask") and hasattr(type(data), "__dask_graph__")


def is_table(data: object) -> bool:
    """Tell whether `data` is a DataFrame or an Arrow table, and so has named columns."""
    cls = type(data)
    return _is_pandas(data) or (hasattr(cls, "__arrow_c_stream__") and hasattr(cls, "schema"))


def _is_pandas(data: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


@dataclass(frozen=True)
class MemoryChunk:
    """Consecutive rows of a `MemorySource`."""

    source: MemorySource
    start: int
    n_rows: int
    sample: int = 0

    def read_matrix(self, names: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        return self.source.read_matrix(self.start, self.start + self.n_rows, names, rows)

    def read_table(self, names: Sequence[str] | None = None) -> pa.Table:
        return self.source.read_table(self.start, self.start + self.n_rows, names)


class MemorySource(Source):
    """One sample, owned by the caller. It is also that sample's reader in a `Dataset`."""

    path, format, label = Path(), "memory", ""
    keywords: Mapping[str, str] = {}
    n_rows: int

    def get_chunk_offsets(self) -> list[int]:
        return compute_chunk_offsets(self.n_rows, len(self.schema))

    def get_chunks(self) -> list[MemoryChunk]:
        offsets = self.get_chunk_offsets()
        return [MemoryChunk(self, start, stop - start) for start, stop in pairwise(offsets)]

    @abstractmethod
    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return what `Chunk.read_matrix` does, for any range of rows."""

    def read_table(self, start: int, stop: int, names: Sequence[str] | None = None) -> pa.Table:
        """Return a range of rows of the columns `names`, by default all, in their own types."""
        import pyarrow as pa

        indices = {column.name: index for index, column in enumerate(self.schema)}
        names = list(indices if names is None else names)
        return pa.table(self.read_arrays(start, stop, [indices[name] for name in names]), names)

    @abstractmethod
    def read_arrays(self, start: int, stop: int, indices: Sequence[int]) -> list[pa.Array]:
        """Return a range of rows of the columns at `indices` in `schema`."""

    def get_numeric_indices(self, names: Sequence[str]) -> list[int]:
        try:
            return [self._numeric_indices[name] for name in names]
        except KeyError as error:
            raise InputError(f"The data have no numeric column {error.args[0]!r}.") from None

    @cached_property
    def _numeric_indices(self) -> dict[str, int]:
        return {column.name: index for index, column in enumerate(self.schema) if column.numeric}


class MatrixSource(MemorySource):
    """A dense, sparse or memory-mapped matrix."""

    named = False

    def __init__(self, data: object) -> None:
        self.matrix = as_matrix(data)
        self.n_rows = self.matrix.shape[0]
        self.schema = build_matrix_schema(self.matrix.shape[1])

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        return read_block_matrix(self.matrix[start:stop], self.get_numeric_indices(names), rows)

    def read_arrays(self, start: int, stop: int, indices: Sequence[int]) -> list[pa.Array]:
        from somscape._data.arrow import matrix_to_arrays

        return matrix_to_arrays(self.matrix[start:stop][:, indices])


@lru_cache(maxsize=8)
def build_matrix_schema(n_columns: int) -> tuple[Column, ...]:
    """Describe the columns of an array, which are taken as they are."""
    return tuple(Column(name, measurement_type="embedding") for name in make_array_names(n_columns))


class PandasSource(MemorySource):
    """A pandas DataFrame. One whose columns are only numbered is an array by another name."""

    def __init__(self, frame: pd.DataFrame) -> None:
        require_width(frame.shape[1])
        self.frame, self.n_rows = frame, len(frame)
        self.named = list(frame.columns) != list(range(frame.shape[1]))
        self.has_range_labels = not self.named
        names = make_unique_names(frame.columns) if self.named else make_array_names(frame.shape[1])
        self.arrays = [_get_numeric_array(series) for _, series in frame.items()]
        columns = [
            Column(name, measurement_type="plain" if self.named else "embedding")
            if values is not None
            else Column(name, numeric=False, left_out="date" if dtype.kind in "mM" else "text")
            for name, values, dtype in zip(names, self.arrays, frame.dtypes, strict=True)
        ]
        flags = [name for name, dtype in zip(names, frame.dtypes, strict=True) if dtype.kind == "b"]
        self.schema = assign_roles(
            columns, lambda index: self._read_column(index, 0, HEAD_ROWS), flags
        )

    def get_row_labels(self) -> pd.Index:
        return self.frame.index

    def read_arrays(self, start: int, stop: int, indices: Sequence[int]) -> list[pa.Array]:
        from somscape._data.arrow import from_pandas

        return [from_pandas(self.frame.iloc[start:stop, index]) for index in indices]

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        columns = [
            self._read_column(index, start, stop) for index in self.get_numeric_indices(names)
        ]
        return stack_columns(columns, stop - start, rows)

    def _read_column(self, index: int, start: int, stop: int) -> np.ndarray:
        values = self.arrays[index][start:stop]
        if isinstance(values, np.ndarray):
            return values
        return values.to_numpy(np.float64, na_value=np.nan)


def _get_numeric_array(series: pd.Series) -> Any:
    """Return a column's own array if it holds numbers, else None."""
    dtype = series.dtype
    if dtype.kind in "biuf":
        return series.values if isinstance(dtype, np.dtype) else series.array
    if isinstance(dtype, np.dtype) and dtype.kind == "O":
        infer = sys.modules["pandas"].api.types.infer_dtype
        if infer(series) in ("floating", "integer", "mixed-integer-float", "decimal", "boolean"):
            return series.array
    return None


def _has_vector_column(frame: pd.DataFrame) -> bool:
    for index in np.flatnonzero([dtype.kind in "OU" for dtype in frame.dtypes]):
        cells = frame.iloc[:HEAD_ROWS, index].dropna()
        first = next(iter(cells), None)
        if isinstance(first, np.ndarray | list | tuple) or str(first).startswith("["):
            import pyarrow as pa

            from somscape._data.arrow import from_pandas, get_vector_width

            if get_vector_width(pa.table([from_pandas(cells)], [""])[0]):
                return True
    return False


class _FieldSource(MemorySource):
    """A table whose fields may each hold several columns."""

    def __init__(self, n_rows: int, field_names: Sequence[str]) -> None:
        import pyarrow as pa

        from somscape._data.arrow import ArrowLayout

        head = self._read_fields(0, HEAD_ROWS, range(len(field_names)))
        self._layout = ArrowLayout(pa.table(head, field_names))
        self.n_rows, self.schema = n_rows, self._layout.schema
        require_width(len(self.schema))

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        import pyarrow as pa

        if not self.get_numeric_indices(names):
            return stack_columns([], stop - start, rows)
        fields = self._read_fields(start, stop, self._layout.get_fields(names))
        return self._layout.read_matrix(pa.table(fields, [""] * len(fields)), names, rows)

    def read_arrays(self, start: int, stop: int, indices: Sequence[int]) -> list[pa.Array]:
        names = [self.schema[index].name for index in indices]
        fields = self._read_fields(start, stop, self._layout.get_fields(names))
        return self._layout.flatten(fields, names).columns

    @abstractmethod
    def _read_fields(
        self, start: int, stop: int, fields: Sequence[int]
    ) -> list[pa.ChunkedArray]: ...


class ArrowSource(_FieldSource):
    """An Arrow table, or a Polars DataFrame or any other that shares its memory as one."""

    def __init__(self, data: object) -> None:
        import pyarrow as pa

        self.table = data if isinstance(data, pa.Table) else pa.table(data)
        super().__init__(self.table.num_rows, self.table.column_names)

    def _read_fields(self, start: int, stop: int, fields: Sequence[int]) -> list[pa.ChunkedArray]:
        return self.table.select(fields).slice(start, stop - start).columns


class PandasVectorSource(_FieldSource):
    """A pandas DataFrame with a column of embeddings, converted to Arrow a chunk at a time."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        super().__init__(len(frame), list(map(str, frame.columns)))

    def get_row_labels(self) -> pd.Index:
        return self.frame.index

    def _read_fields(self, start: int, stop: int, fields: Sequence[int]) -> list[pa.ChunkedArray]:
        import pyarrow as pa

        from somscape._data.arrow import from_pandas

        arrays = [from_pandas(self.frame.iloc[start:stop, field]) for field in fields]
        return pa.table(arrays, [""] * len(arrays)).columns


def require_width(n_columns: int) -> None:
    if not 0 < n_columns <= MAX_COLUMNS:
        raise InputError(f"A table must have 1 to {MAX_COLUMNS:,} columns; got {n_columns:,}.")
