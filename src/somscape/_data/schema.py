"""The description of a source's columns."""

from dataclasses import dataclass
from typing import Literal

#: How a column was measured, which decides its default transform and scale.
MeasurementType = Literal["plain", "embedding", "mass", "linear", "log", "transformed"]

#: Why the result columns of an earlier run are excluded; a writer replaces them.
EARLIER_RESULT = "added by somscape"

_CHUNK_VALUES = 2**20
_WIDE_CHUNK_ROWS = 128


@dataclass(frozen=True)
class Column:
    """One column, as its reader describes it.

    Attributes
    ----------
    name : the channel or header name, unique within a source.
    marker : what the channel measures, if the file states it.
    numeric : whether `Chunk.read_matrix` can read it.
    left_out : why the default fit excludes it, such as "scatter" or "identifier".
    measurement_type : "plain" for a table's column, "embedding" for one of many dimensions in one
        unit, and for cytometry "mass" counts, "linear" or "log"-amplified light, or "transformed".
    """

    name: str
    marker: str | None = None
    numeric: bool = True
    left_out: str | None = None
    measurement_type: MeasurementType = "plain"


def compute_chunk_size(n_columns: int) -> int:
    """Return the row count of a chunk: a power of two that holds about a million values.

    A very wide table's holds up to four million, since each read also has a cost per column.
    """
    size = _CHUNK_VALUES >> (max(n_columns, 1) - 1).bit_length()
    return min(max(size, min(4 * size, _WIDE_CHUNK_ROWS), 16), 65536)


def compute_chunk_offsets(n_rows: int, n_columns: int) -> list[int]:
    """Return the chunk offsets, from 0 to `n_rows`, of a table with random access to its rows."""
    return [*range(0, n_rows, compute_chunk_size(n_columns)), n_rows]
