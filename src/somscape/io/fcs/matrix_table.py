"""Reading a spillover matrix from a table, as FlowJo, R and pandas save one."""

import logging
import os
from collections.abc import Mapping, Sequence

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import normalize_name
from somscape.io.fcs.spillover import Spillover

type SpilloverSource = str | os.PathLike[str] | Mapping[str, Sequence]


def load_spillover(source: SpilloverSource) -> Spillover:
    """Return the matrix in a table's path, or in the result of `Spillover.to_dict`."""
    if isinstance(source, str | os.PathLike):
        return _read_table(source)
    try:
        names, matrix = tuple(map(str, source["channels"])), np.array(source["matrix"], np.float64)
        if matrix.shape == (len(names), len(names)) and np.isfinite(matrix).all():
            return Spillover(names, matrix)
    except KeyError, IndexError, TypeError, ValueError:
        pass
    raise InputError(
        "compensation must be True, False, the path of a table, or a dict of 'channels' and a "
        "square 'matrix'."
    )


def _read_table(path: str | os.PathLike[str]) -> Spillover:
    """Read one column for each detector and one row for each dye, as fractions or percentages.

    Rows that are named after the detectors may be in any order; others follow the columns' order.
    """
    from somscape.io.metadata_table import read_metadata_table

    table = read_metadata_table(path)
    columns = {table.headers[key]: cells for key, cells in table.items()}
    row_count = len(next(iter(columns.values())))
    label_columns = [name for name in columns if name.startswith("unnamed: ")]
    if not label_columns and len(columns) == row_count + 1:
        label_columns = list(columns)
    row_names = columns.pop(label_columns[0]) if label_columns else []
    row_keys = [normalize_name(_parse_channel(name)) for name in row_names]
    square = {n: c for n, c in columns.items() if normalize_name(_parse_channel(n)) in row_keys}
    columns = square if len(square) == row_count else columns  # Such as without a comment column.
    if len(columns) != row_count:
        raise InputError(
            f"{path}: a spillover matrix has the channels' names in its header and a row for "
            f"each; this one has {len(columns)} columns and {row_count} rows."
        )
    names = tuple(map(_parse_channel, columns))
    matrix = np.column_stack([_parse_column(path, *column) for column in columns.items()])
    if sorted(row_keys) == sorted(map(normalize_name, names)):
        matrix = matrix[[row_keys.index(normalize_name(name)) for name in names]]
    if (matrix.diagonal() > 50).all():
        matrix /= 100
    if matrix.sum() < matrix.trace():
        inverse = np.linalg.pinv(matrix)
        if np.allclose(inverse.diagonal(), 1, atol=0.02) and inverse.sum() > inverse.trace():
            logging.getLogger("somscape").info("%s is the inverse of a spillover matrix.", path)
            matrix = inverse
    if not ((matrix.diagonal() > 0.5) & (matrix.diagonal() < 2)).all():
        raise InputError(
            f"{path}: the diagonal of a spillover matrix is 1, or 100 for percentages. "
            "Put the rows in the order of the columns."
        )
    return Spillover(names, matrix)


def _parse_channel(header: str) -> str:
    """Return the channel in "# FL1-A", or in FlowJo's "FL1-A :: CD3"."""
    return header.partition(" :: ")[0].lstrip("# ")


def _parse_column(path: str | os.PathLike[str], name: str, cells: list[str]) -> np.ndarray:
    from somscape.io.csv.stream import parse_cells

    values = parse_cells(cells, ";")
    if not np.isfinite(values).all():
        cell = cells[int(np.isfinite(values).argmin())]
        raise InputError(f"{path}: the column {name!r} holds {cell!r}, which is not a number.")
    return values
