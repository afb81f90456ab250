"""The columns and the numeric values of an Arrow table."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from somscape._base.errors import InputError
from somscape._base.validation import is_sparse
from somscape._data.column_roles import assign_roles
from somscape._data.columns import HEAD_ROWS, make_array_names, make_unique_names
from somscape._data.matrices import stack_columns, take_columns
from somscape._data.schema import Column

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import sparray

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
#: Fewer numbers in brackets are more likely a coordinate or a range than an embedding.
_MIN_TEXT_VECTOR_WIDTH = 4
_VECTOR_PATTERN = re.compile(r"\s*\[[-+.,\s\deEnaNif]*\]\s*")


class FieldLayout:
    """Maps columns to the fields of a table, in which an embedding is one field of many columns.

    Attributes
    ----------
    widths : the number of columns in each embedding field, and 0 for any other field.
    locations : each column's field index, and its index within that field.
    """

    def __init__(self, field_names: Sequence[str], widths: Sequence[int]) -> None:
        names: list[str] = []
        locations: list[tuple[int, int]] = []
        for field, (name, width) in enumerate(zip(field_names, widths, strict=True)):
            names += make_array_names(width, name) if width else [name]
            locations += [(field, element) for element in range(width or 1)]
        self.field_names, self.widths = list(field_names), list(widths)
        self.locations = dict(zip(make_unique_names(names), locations, strict=True))

    def get_fields(self, names: Sequence[str] | None = None) -> list[int]:
        """Return the ascending indices of the fields of the columns `names`, by default all."""
        return sorted(
            {self.locations[name][0] for name in (self.locations if names is None else names)}
        )

    def rename_fields(self, output_names: Mapping[str, str]) -> dict[int, str]:
        """Return the new name of each field whose columns are keys of `output_names`."""
        return {
            field: self.field_names[field] if output_names[name] == name else output_names[name]
            for name, (field, _) in self.locations.items()
            if name in output_names
        }

    def read_matrix(
        self, table: pa.Table, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Implement `Chunk.read_matrix` on a table of the fields `get_fields(names)`."""
        locations = [self.locations[name] for name in names]
        indices = {field: index for index, field in enumerate(self.get_fields(names))}
        if not any(self.widths[field] for field in indices):
            return table_to_matrix(table.select([indices[field] for field, _ in locations]), rows)
        blocks = {
            field: self._read_vectors(table[index], field)
            if self.widths[field]
            else to_float_array(table[index])[:, None]
            for field, index in indices.items()
        }
        if len(blocks) == 1:
            block = take_columns(blocks[locations[0][0]], [element for _, element in locations])
            return block if rows is None else block[rows]
        columns = [blocks[field][:, element] for field, element in locations]
        return stack_columns(columns, table.num_rows, rows)

    def flatten(
        self, fields: Sequence[pa.ChunkedArray], names: Sequence[str] | None = None
    ) -> pa.Table:
        """Return the columns `names`, by default all, from the fields `get_fields(names)`."""
        columns = {
            field: self._read_vectors(values, field).T if self.widths[field] else [values]
            for field, values in zip(self.get_fields(names), fields, strict=True)
        }
        names = list(self.locations if names is None else names)
        locations = map(self.locations.__getitem__, names)
        return pa.table([columns[field][element] for field, element in locations], names)

    def _read_vectors(self, values: pa.ChunkedArray, field: int) -> np.ndarray:
        name, width = self.field_names[field], self.widths[field]
        if values.null_count == len(values):  # Converted from pandas, such a chunk has no type.
            return np.full((len(values), width), np.nan, np.float32)
        try:
            lists = _to_lists(values)
        except pa.ArrowInvalid:
            raise InputError(
                f"Column {name!r} holds lists of {width} numbers, but also a list of other text."
            ) from None
        lengths = lists.value_lengths().drop_null().to_numpy()
        if (lengths != width).any():
            raise InputError(
                f"Column {name!r} holds lists of {width} numbers, but also one of "
                f"{lengths[lengths != width][0]}. Give every row the same length."
            )
        vectors = to_float_array(lists.flatten()).reshape(-1, width)
        if not lists.null_count:
            return vectors
        matrix = np.full((len(lists), width), np.nan, vectors.dtype)
        matrix[lists.is_valid().to_numpy(zero_copy_only=False)] = vectors
        return matrix


class ArrowLayout(FieldLayout):
    """A `FieldLayout` with the `schema` that follows from the types of a table's fields.

    Parameters
    ----------
    head : the table's first rows.
    index_names : the fields that only identify rows.
    """

    def __init__(self, head: pa.Table, index_names: Collection[str] = ()) -> None:
        fields = head.slice(0, HEAD_ROWS).columns
        super().__init__(head.column_names, list(map(get_vector_width, fields)))
        sources = [fields[field] for field, _ in self.locations.values()]
        columns, flags = [], []
        for (name, (field, _)), values in zip(self.locations.items(), sources, strict=True):
            if self.widths[field]:
                columns.append(Column(name, measurement_type="embedding"))
            elif _is_numeric_type(values.type):
                columns.append(Column(name, left_out="identifier" if name in index_names else None))
                flags += [name] * pa.types.is_boolean(values.type)
            else:
                reason = "date" if pa.types.is_temporal(values.type) else "text"
                columns.append(Column(name, numeric=False, left_out=reason))
        self.schema = assign_roles(columns, lambda index: to_float_array(sources[index]), flags)


def get_vector_width(values: pa.ChunkedArray) -> int:
    """Return the common length of lists of floats, also as text "[0.1, ...]"; else 0."""
    if values.type in _TEXT_TYPES:
        cells = values[:64].to_pylist()
        elements = next((split_vector(cell) for cell in cells if cell and cell[0] == "["), [])
        if len(elements) < _MIN_TEXT_VECTOR_WIDTH:
            return 0
        if not any("." in cell for cell in cells if cell):  # Lists of integers are tags or tokens.
            return 0
        values = values[:64]
    elif not (
        isinstance(values.type, _LIST_TYPES) and pa.types.is_floating(values.type.value_type)
    ):
        return 0
    try:
        lengths = _to_lists(values).value_lengths().drop_null().unique()
    except pa.ArrowInvalid:
        return 0
    return lengths[0].as_py() if len(lengths) == 1 else 0


def split_vector(cell: str) -> list[str]:
    """Return the elements of a list of numbers as JSON or NumPy prints it; none for other text."""
    return cell.strip()[1:-1].replace(",", " ").split() if _VECTOR_PATTERN.fullmatch(cell) else []


def _to_lists(values: pa.ChunkedArray) -> pa.Array:
    """Return a list array. Text is parsed, and is null unless it is a nonempty list."""
    array = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if array.type not in _TEXT_TYPES:
        return array

    import pyarrow.compute as pc

    array = array.cast(pa.large_string())
    elements = pc.ascii_trim(pc.replace_substring(array, ",", " "), "[] \t\r\n")
    is_list = pc.and_(pc.match_substring(array, "["), pc.not_equal(elements, ""))
    lists = pc.ascii_split_whitespace(pc.if_else(is_list, elements, None))
    return lists.cast(pa.list_(pa.float64()))


def get_float_type(data_types: Iterable[pa.DataType]) -> pa.DataType:
    """Return float32 if it represents all `data_types` exactly, else float64."""
    is_narrow = all(each == pa.float32() or each.bit_width <= 16 for each in set(data_types))
    return pa.float32() if is_narrow else pa.float64()


def to_float_array(values: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Return numbers in their `get_float_type`; null becomes NaN."""
    if values.type != (float_type := get_float_type([values.type])):
        values = values.cast(float_type, safe=False)
    return values.to_numpy(zero_copy_only=False)


def table_to_matrix(table: pa.Table, rows: np.ndarray | None = None) -> np.ndarray:
    """Implement `Chunk.read_matrix` for all the columns of a numeric table."""
    table = table if rows is None else table.take(rows)
    data_types = set(table.schema.types)
    float_type = get_float_type(data_types)
    if not table.num_rows or not data_types:
        n_rows = table.num_rows if rows is None else len(rows)
        return np.empty((n_rows, table.num_columns), f"f{float_type.byte_width}")
    if data_types != {float_type}:
        columns = [values.cast(float_type, safe=False) for values in table]
        table = pa.table(columns, table.column_names)
    [batch] = table.combine_chunks().to_batches()
    return batch.to_tensor(null_to_nan=True).to_numpy()


def from_pandas(series: pd.Series | pd.Index) -> pa.Array:
    """Convert a pandas column, to text if it mixes types."""
    try:
        return pa.array(series, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError:
        return pa.array(series.astype(str))


def matrix_to_arrays(block: np.ndarray | sparray) -> list[pa.Array]:
    """Return the columns of a dense or sparse matrix, in its own type."""
    dense = block.toarray() if is_sparse(block) else np.asarray(block)  # type: ignore[union-attr]
    return list(map(pa.array, np.array(dense.T, dense.dtype.newbyteorder("="), order="C")))


def to_strings(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Format values so that they read back the same; null is the empty string."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    try:
        strings = values.cast(pa.string())
    except pa.ArrowNotImplementedError, pa.ArrowInvalid:  # Lists, structs and raw bytes.
        items = [None if item is None else str(item) for item in values.to_pylist()]
        strings = pa.array(items, pa.string())
    return strings.fill_null("") if strings.null_count else strings


def _is_numeric_type(data_type: pa.DataType) -> bool:
    checks = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(data_type) for check in checks)
