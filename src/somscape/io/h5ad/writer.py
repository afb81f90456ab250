"""Writing rows as AnnData: into a copy of an AnnData input, else into a new file."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
from scipy import sparse

from somscape._data.columns import make_unique_names
from somscape._data.results import Results, ResultSchema
from somscape._data.schema import EARLIER_RESULT
from somscape.io.anndata import DEFAULT_KEY, INDEX_NAME, get_obs_key, is_color_key, is_result_key
from somscape.io.h5ad import builder
from somscape.io.h5ad.elements import Block, open_file
from somscape.io.h5ad.reader import H5adReader
from somscape.io.protocols import SampleReader
from somscape.io.result_columns import find_mixed_columns, is_measurement

MAP_KEY = f"X_{DEFAULT_KEY}"


class H5adWriter:
    """A `RowWriter`. In a new file, measurements go into X and the other columns into obs."""

    suffix = ".h5ad"

    def __init__(self, reader: SampleReader, schema: ResultSchema, format: str | None) -> None:
        self._reader, self._schema, self._is_copy = reader, schema, isinstance(reader, H5adReader)
        self._variables = list(filter(is_measurement, reader.schema))
        mixed = find_mixed_columns(reader)
        names = [
            column.name
            for column in reader.schema
            if column.name in mixed
            or not (is_measurement(column) or column.left_out == EARLIER_RESULT)
        ]
        self._obs_keys = make_obs_keys(names, schema)
        self._obs_keys |= {name: f"{self._obs_keys[name]}_text" for name in mixed}
        self._obs_keys |= {INDEX_NAME: "_index"} if INDEX_NAME in names else {}
        self._is_sparse = False
        if reader.format == "h5ad" and not self._is_copy:
            self._is_sparse = builder.is_mostly_zero(self._read_x(*reader.get_chunk_offsets()[:2]))

    def encode(self, start: int, stop: int, results: Results) -> builder.RowBlocks:
        blocks = encode_results(self._schema, results)
        if not self._is_copy:
            matrix = self._read_x(start, stop)
            blocks["X"] = sparse.csr_array(matrix) if self._is_sparse else matrix
            blocks |= builder.encode_column(
                "obs/_index", pa.array(np.arange(start, stop)).cast("string")
            )
            if self._obs_keys:
                table = self._reader.read_table(start, stop, list(self._obs_keys))
                for name, key in self._obs_keys.items():
                    values = table[name].cast("string") if key == "_index" else table[name]
                    blocks |= builder.encode_column(f"obs/{key}", values)
        return builder.RowBlocks(start, blocks)

    @contextmanager
    def open(self, path: Path) -> Iterator[Callable[[builder.RowBlocks], object]]:
        if self._is_copy:
            shutil.copyfile(self._reader.path, path)
        with open_file(path, "r+" if self._is_copy else "w") as file:
            if not self._is_copy:
                obs_keys = [key for key in self._obs_keys.values() if key != "_index"]
                builder.create_anndata(file, self._variables, obs_keys)
            write_rows = partial(builder.write_blocks, file, self._reader.n_rows)
            with replace_results(file, self._schema, self._is_copy):
                if not self._reader.n_rows:
                    write_rows(self.encode(0, 0, self._schema.make_missing()))
                yield write_rows

    def _read_x(self, start: int, stop: int) -> np.ndarray:
        return self._reader.read_matrix(start, stop, [column.name for column in self._variables])


def make_obs_keys(names: Iterable[str], schema: ResultSchema) -> dict[str, str]:
    """Map column names to distinct keys in obs, where a slash would start a group."""
    names, reserved = list(names), ["_index", ".", *map(get_obs_key, schema.names)]
    keys = make_unique_names([*reserved, *(name.replace("/", "_") for name in names)])
    return dict(zip(names, keys[len(reserved) :], strict=True))


def encode_results(schema: ResultSchema, results: Results) -> dict[str, Block]:
    blocks: dict[str, Block] = {
        f"obsm/{MAP_KEY}": np.column_stack([results[a] for a in schema.axes])
    }
    for column in schema.columns[schema.n_dimensions :]:
        key, values = f"obs/{get_obs_key(column.name)}", results[column.name]
        if column.is_categorical:
            key, values = f"{key}/codes", column.get_category_indices(values)
        blocks[key] = values
    return blocks


@contextmanager
def replace_results(file: h5py.File, schema: ResultSchema, has_uns: bool = False) -> Iterator[None]:
    """Delete earlier results, and register those that are written within the block."""
    if has_uns:
        remaining = builder.remove_children(file, "uns", is_color_key)
        builder.register_children(file["uns"], remaining)
    obs = builder.remove_children(file, "obs", is_result_key)
    obsm = builder.remove_children(file, "obsm", lambda name: name == MAP_KEY)
    for column in schema.columns[schema.n_dimensions :]:
        key = get_obs_key(column.name)
        obs.append((key, key))
        if column.is_categorical:
            builder.create_categorical(file, f"obs/{key}", column.categories)
    yield
    builder.register_children(file["obs"], obs)
    builder.register_children(file["obsm"], [*obsm, (MAP_KEY, MAP_KEY)])
