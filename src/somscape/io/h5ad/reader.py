"""One matrix of an AnnData file as a `SampleReader`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
import pyarrow as pa

from somscape._base.errors import InputError
from somscape._data.arrow import matrix_to_arrays
from somscape._data.columns import HEAD_ROWS
from somscape._data.matrices import read_block_matrix
from somscape._data.schema import compute_chunk_size
from somscape.io.anndata import build_anndata_schema, select_matrix, suggest_reduction
from somscape.io.files import InputFile, TableReader, TemporaryCopy
from somscape.io.h5ad import elements
from somscape.io.protocols import ReadOptions

if TYPE_CHECKING:
    import pandas as pd

_LIBRARY_ERRORS = (KeyError, ValueError, TypeError, RuntimeError, pa.ArrowException)


@dataclass(frozen=True, kw_only=True)
class H5adReader(TableReader):
    """The matrix at `matrix_key`, which is read through a `copy` if it is stored by column."""

    matrix_key: str
    obs_keys: dict[str, str]  #: The HDF5 path of the index and of each column of obs, by name.

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        with self.file.guard_read(*_LIBRARY_ERRORS), elements.open_file(self.path) as file:
            block = self._read_block(file, start, stop)
        return read_block_matrix(block, [self._matrix_indices[name] for name in names], rows)

    def read_table(self, start: int, stop: int, names: Sequence[str] | None = None) -> pa.Table:
        names = [column.name for column in self.schema] if names is None else names
        arrays = {}
        with self.file.guard_read(*_LIBRARY_ERRORS), elements.open_file(self.path) as file:
            if variables := [name for name in names if name not in self.obs_keys]:
                block = self._read_block(file, start, stop)
                block = block[:, [self._matrix_indices[name] for name in variables]]
                arrays = dict(zip(variables, matrix_to_arrays(block), strict=True))
            for name in self.obs_keys.keys() & names:
                arrays[name] = elements.read_column(file[self.obs_keys[name]], slice(start, stop))
        return pa.table({name: arrays[name] for name in names})

    def get_row_labels(self) -> pd.Index:
        import pandas as pd

        return pd.Index(self.read_table(0, self.n_rows, [self.schema[0].name])[0].to_pandas())

    @cached_property
    def _matrix_indices(self) -> dict[str, int]:
        return {column.name: index for index, column in enumerate(self.schema, -1)}

    def _read_block(self, file: h5py.File, start: int, stop: int) -> elements.Block:
        element = file[self.matrix_key]
        if self.copy is None:
            return elements.read_matrix_rows(element, start, stop)
        chunk = start // compute_chunk_size(len(self.schema))
        return elements.read_copied_rows(element, self.copy.get_path(), chunk, stop - start)


def open_h5ad(path: Path, options: ReadOptions) -> list[H5adReader]:
    source = InputFile.from_path(path)
    with source.guard_read(*_LIBRARY_ERRORS), elements.open_file(path) as file:
        if "obs" not in file or "var" not in file:
            raise InputError("it is an HDF5 file, but no AnnData: it has no obs or no var.")
        if elements.get_encoding(file["obs"]) != "dataframe":
            raise InputError("it predates anndata 0.7. Open it with anndata and save it again.")
        layers, obsm = (dict(elements.list_children(file.get(key))) for key in ("layers", "obsm"))
        group, name = select_matrix(options.layer, options.obsm, "X" in file, layers, obsm)
        key = f"{group}/{(obsm if group == 'obsm' else layers)[name]}" if group else name
        n_rows, n_columns = elements.get_matrix_shape(file[key])
        if not n_rows:
            raise InputError(f"{name} has no rows.")

        def read_var(var_key: str) -> list[Any]:
            return elements.read_column(file["var"][var_key]).to_pylist()

        (_, var_index), *var_columns = elements.list_children(file["var"])
        obs_children, encoding = (
            elements.list_children(file["obs"]),
            elements.get_encoding(file[key]),
        )
        schema = build_anndata_schema(
            (group, name),
            n_columns,
            read_var(var_index),
            {name: partial(read_var, key) for name, key in var_columns},
            [name for name, _ in obs_children[1:]],
            None if encoding.endswith("_matrix") else lambda: file[key][:HEAD_ROWS],
        )
    obs_columns = zip([schema[0], *schema[1 + n_columns :]], obs_children, strict=True)
    write_copy = partial(
        elements.copy_csc_by_chunk, source.path, key, compute_chunk_size(len(schema))
    )
    reader = H5adReader(
        file=source,
        format="h5ad",
        schema=schema,
        n_rows=n_rows,
        notes=suggest_reduction(group, n_columns, obsm),
        matrix_key=key,
        obs_keys={column.name: f"obs/{key}" for column, (_, key) in obs_columns},
        copy=TemporaryCopy(source, write_copy) if encoding == "csc_matrix" else None,
    )
    return [reader]
