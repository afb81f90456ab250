"""Writing the elements of an AnnData file a range of rows at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow as pa
from scipy import sparse

from somscape._data.arrow import to_strings
from somscape._data.schema import Column
from somscape.io.h5ad.elements import (
    Block,
    Element,
    get_encoding,
    get_indexed_layout,
    list_children,
)

_MIN_SPARSE_COLUMNS = 1000
_MAX_SPARSE_DENSITY = 1 / 3


class RowBlocks(NamedTuple):
    start: int
    blocks: dict[str, Block]  #: Rows for each element, by its HDF5 path.


def is_mostly_zero(matrix: np.ndarray) -> bool:
    """Return whether CSR suits a matrix that starts with these rows."""
    is_wide = matrix.shape[1] >= _MIN_SPARSE_COLUMNS
    return is_wide and bool(np.count_nonzero(matrix) < _MAX_SPARSE_DENSITY * matrix.size)


def encode_column(key: str, values: pa.Array | pa.ChunkedArray) -> dict[str, Block]:
    """Return the blocks for one column of obs: floats, nullable integers or booleans, or text."""
    if pa.types.is_floating(values.type):
        return {key: values.to_numpy(zero_copy_only=False)}
    if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
        filled = values.fill_null(pa.scalar(0).cast(values.type))
        return {
            f"{key}/mask": values.is_null().to_numpy(zero_copy_only=False),
            f"{key}/values": filled.to_numpy(zero_copy_only=False),
        }
    return {key: to_strings(values).to_numpy(zero_copy_only=False)}


def create_anndata(file: h5py.File, variables: Sequence[Column], obs_keys: Sequence[str]) -> None:
    """Write var, and declare the columns of obs."""
    _set_encoding(file, "anndata", "0.1.0")
    var = {"_index": [column.name for column in variables]}
    if any(column.marker for column in variables):
        var["marker"] = [column.marker or "" for column in variables]
    for name, keys in ("obs", obs_keys), ("var", list(var)[1:]):
        frame = _set_encoding(file.create_group(name), "dataframe", "0.2.0")
        frame.attrs["_index"] = "_index"
        frame.attrs["column-order"] = np.array(keys, h5py.string_dtype())
    for key, values in var.items():
        _write_strings(file, f"var/{key}", values)


def create_categorical(file: h5py.File, key: str, categories: Sequence[str]) -> None:
    """Declare a column whose rows go to KEY/codes."""
    _set_encoding(file.create_group(key), "categorical", "0.2.0").attrs["ordered"] = False
    _write_strings(file, f"{key}/categories", categories)


def write_blocks(file: h5py.File, n_rows: int, rows: RowBlocks) -> None:
    """Write rows in ascending order, into elements of `n_rows` that are created on first use."""
    for key, block in rows.blocks.items():
        if isinstance(block, sparse.csr_array):
            _append_csr(file, key, n_rows, rows.start, block)
            continue
        if key not in file:
            _create_dataset(file, key, (n_rows, *block.shape[1:]), block.dtype)
        file[key][rows.start : rows.start + len(block)] = block


def remove_children(
    file: h5py.File, key: str, is_removed: Callable[[str], bool]
) -> list[tuple[str, str]]:
    """Delete entries of the group at `key`, creating it if absent, and list those that remain."""
    if key not in file:
        _set_encoding(file.create_group(key), "dict", "0.1.0")
    children = list_children(file[key])
    for name, child_key in children:
        if is_removed(name):
            del file[key][child_key]
    return [(name, child_key) for name, child_key in children if not is_removed(name)]


def register_children(group: h5py.Group, children: Sequence[tuple[str, str]]) -> None:
    """Make `list_children` return these names, for the elements that are now at these keys."""
    is_frame, names = get_encoding(group) == "dataframe", [name for name, _ in children]
    if (layout := get_indexed_layout(group)) is None:
        if is_frame:
            group.attrs["column-order"] = np.array(names[1:], h5py.string_dtype())
        return
    names_key, prefix = layout
    for index, (_, key) in enumerate(children):
        group.move(key, f"renumbered_{index}")
    for index in range(len(children)):
        group.move(f"renumbered_{index}", f"{prefix}_{index}")
    del group[names_key]
    _write_strings(group, names_key, names)
    if is_frame:
        group.attrs.update({"df:shape": [group.attrs["df:shape"][0], len(names)], "df:index": 0})


def _append_csr(
    file: h5py.File, key: str, n_rows: int, start: int, block: sparse.csr_array
) -> None:
    if key not in file:
        group = _set_encoding(file.create_group(key), "csr_matrix", "0.1.0")
        group.attrs["shape"] = (n_rows, block.shape[1])
        group.create_dataset("indptr", (n_rows + 1,), np.int64)
        for name, dtype in ("data", block.dtype), ("indices", np.int32):
            group.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(2**16,))
    group = file[key]
    offset = len(group["data"])
    group["indptr"][start : start + len(block.indptr)] = block.indptr.astype(np.int64) + offset
    for name, values in ("data", block.data), ("indices", block.indices):
        group[name].resize((offset + block.nnz,))
        group[name][offset:] = values


def _set_encoding(element: Element, encoding: str, version: str) -> Element:
    element.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return element


def _create_dataset(
    group: h5py.Group, key: str, shape: tuple[int, ...], dtype: np.dtype
) -> h5py.Dataset:
    is_text = dtype.kind == "O"
    dataset = group.create_dataset(key, shape, h5py.string_dtype() if is_text else dtype)
    if key.endswith("/values") and not get_encoding(dataset.parent):
        encoding = "nullable-boolean" if dtype.kind == "b" else "nullable-integer"
        _set_encoding(dataset.parent, encoding, "0.1.0")
    return _set_encoding(dataset, "string-array" if is_text else "array", "0.2.0")


def _write_strings(group: h5py.Group, key: str, values: Sequence[str]) -> None:
    _create_dataset(group, key, (len(values),), np.dtype(object))[:] = np.array(values, object)
