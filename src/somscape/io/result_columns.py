"""The input columns of an output file: their names and types beside the results."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from somscape._data.columns import make_unique_names
from somscape._data.results import ResultSchema
from somscape._data.schema import EARLIER_RESULT, Column
from somscape._parallel.threads import map_chunks
from somscape.io.protocols import SAMPLE_METADATA, SampleReader

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_EXACT_INTEGER = 2**53
_NON_MEASUREMENTS = (
    "identifier",
    "label",
    "flag",
    "date",
    "counter",
    SAMPLE_METADATA,
    EARLIER_RESULT,
)


def get_output_names(schema: Sequence[Column], result_schema: ResultSchema) -> dict[str, str]:
    """Map the input's columns to their names in the output.

    Earlier results are dropped. A user's column that is named like a result, such as "cluster",
    becomes "cluster_input".
    """
    names, reserved = [c.name for c in schema if c.left_out != EARLIER_RESULT], result_schema.names
    renamed = make_unique_names(f"{name}_input" if name in reserved else name for name in names)
    return dict(zip(names, renamed, strict=True))


def is_measurement(column: Column) -> bool:
    return column.numeric and column.left_out not in _NON_MEASUREMENTS


def read_typed_table(
    reader: SampleReader,
    start: int,
    stop: int,
    result_schema: ResultSchema,
    mixed_columns: Collection[str] | None = None,
) -> pa.Table:
    """Return a chunk under its output names, with the measurements of a text table as floats.

    Identifiers stay text, so that no digit is lost. So do the `mixed_columns`, unless they are
    features: then their text moves to a column NAME_text. With None, for text output, a column
    that is mixed in this chunk stays text, with its numbers reformatted.
    """
    import pyarrow as pa

    table = reader.read_table(start, stop)
    output_names = get_output_names(reader.schema, result_schema)
    arrays, text_arrays = {name: table[name] for name in output_names}, {}
    if names := _get_parsed_columns(reader, table.schema):
        features = set(map(str.casefold, result_schema.features))
        for name, values in zip(names, reader.read_matrix(start, stop, names).T, strict=True):
            cells, numbers = arrays[name], pa.array(values, from_pandas=True)
            if mixed_columns is None and _may_lose_text(values):
                arrays[name] = _select_text(cells, values).fill_null(numbers.cast(pa.string()))
            elif name not in (mixed_columns or ()):
                arrays[name] = numbers
            elif name.casefold() in features:
                arrays[name], text_arrays[f"{name}_text"] = numbers, _select_text(cells, values)
    names = make_unique_names([*output_names.values(), *text_arrays])
    return pa.table([*arrays.values(), *text_arrays.values()], names)


def find_mixed_columns(reader: SampleReader) -> frozenset[str]:
    """Return the measurements of a text table that have text, such as "<LOD", in any row."""
    if reader.format not in ("csv", "tsv", "xlsx"):
        return frozenset()
    names = [column.name for column in reader.schema if is_measurement(column)]

    def scan_chunk(offsets: tuple[int, int]) -> list[str]:
        values = dict(zip(names, reader.read_matrix(*offsets, names).T, strict=True))
        incomplete = [name for name in names if _may_lose_text(values[name])]
        table = reader.read_table(*offsets, incomplete)
        return [
            name
            for name in _get_parsed_columns(reader, table.schema)
            if _select_text(table[name], values[name]).null_count < table.num_rows
        ]

    chunks = list(pairwise(reader.get_chunk_offsets()))
    return frozenset().union(*map_chunks(scan_chunk, chunks))


def _get_parsed_columns(reader: SampleReader, schema: pa.Schema) -> list[str]:
    import pyarrow as pa

    strings = {field.name for field in schema if pa.types.is_string(field.type)}
    return [c.name for c in reader.schema if c.name in strings and is_measurement(c)]


def _may_lose_text(values: np.ndarray) -> bool:
    return not (np.abs(values) < _MAX_EXACT_INTEGER).all()


def _select_text(cells: pa.ChunkedArray, values: np.ndarray) -> pa.ChunkedArray:
    """Return null for every cell that `values` represents: a number or a missing value."""
    import pyarrow.compute as pc

    from somscape.io.csv.numbers import is_missing

    is_text = np.isnan(values) & ~is_missing(pc.utf8_trim_whitespace(cells))
    is_rounded = (np.abs(values) >= _MAX_EXACT_INTEGER) & pc.ascii_is_decimal(cells).to_numpy()
    return pc.if_else(is_text | is_rounded, cells, None)
