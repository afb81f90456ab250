"""The rows that a drift detector is given, as float32 matrices in their order."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from somscape._data.adapters.memory import is_table
from somscape._data.batch import Batch
from somscape._data.matrices import is_finite
from somscape._data.sampling import locate_rows
from somscape._data.source import Chunk, Source
from somscape._parallel.executor import get_executor
from somscape.estimators.base import Data
from somscape.estimators.preprocessor import Preprocessor
from somscape.preprocessing.pipeline import BatchReader

_REFERENCE_RANGES = 4


def convert_single_row(row: object, preprocessor: Preprocessor) -> np.ndarray | None:
    """The fast path for a vector or a dict of finite numbers; None for any other input."""
    columns = preprocessor._columns
    if type(row) is np.ndarray and row.shape == (columns.n_features_in,) and row.dtype.kind == "f":
        matrix = columns.convert_array(row[None])
    elif type(row) is dict and columns.named:
        cells = [row.get(name) for name in preprocessor.columns_]
        if not all(isinstance(cell, float | int) for cell in cells):
            return None
        matrix = columns.transformer(np.array([cells], np.float64))
    else:
        return None
    return matrix if is_finite(matrix) else None


def as_table(rows: Data, n_columns: int) -> Data:
    """Give two dimensions to one row, or to the values of a single series."""
    if type(rows) is not np.ndarray:
        if isinstance(rows, Mapping) and all(map(_is_cell, rows.values())):
            import pandas as pd

            return pd.DataFrame([{name: np.nan if x is None else x for name, x in rows.items()}])
        if hasattr(rows, "to_frame") and not is_table(rows):
            return rows.to_frame() if n_columns == 1 else rows.to_frame().T.infer_objects()
        cells = rows if isinstance(rows, list | tuple) else [rows]
        if not all(_is_cell(cell) and not isinstance(cell, str) for cell in cells):
            return rows
        rows = np.asarray(rows)
    if rows.ndim < 2:
        return rows.reshape((-1, n_columns) if n_columns == 1 or not rows.size else (1, -1))
    return rows


def _is_cell(value: object) -> bool:
    return value is None or np.isscalar(value) or hasattr(value, "isoformat")


def read_reference_rows(source: Source, reader: BatchReader, max_rows: int) -> np.ndarray:
    """Return the finite rows in order; of more than `max_rows`, a few evenly spaced ranges."""
    offsets = np.cumsum([0, *source.count_rows()])
    n_rows, length = offsets[-1], max_rows // _REFERENCE_RANGES
    starts = np.linspace(0, n_rows - length, _REFERENCE_RANGES).astype(np.int64)
    rows = np.arange(n_rows) if n_rows <= max_rows else np.add.outer(starts, range(length)).ravel()
    by_sample = np.split(rows, np.searchsorted(rows, offsets[1:-1]))
    selected = {sample: rows - offsets[sample] for sample, rows in enumerate(by_sample)}
    blocks = get_executor(source).map(partial(_read_rows, reader), *locate_rows(source, selected))
    return np.concatenate([np.empty((0, len(reader.names)), np.float32), *blocks])


def _read_rows(reader: BatchReader, chunk: Chunk, rows: np.ndarray) -> np.ndarray:
    batch = Batch(chunk.read_matrix(reader.names, rows), chunk.sample, chunk.start + rows)
    return reader.convert(batch).select_included()
