"""Reading row ranges from the elements of an AnnData file, by anndata's on-disk format."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
from scipy import sparse

from somscape._base.errors import InputError

type Element = h5py.Dataset | h5py.Group
type Block = np.ndarray | sparse.csr_array

#: Groups whose children are numbered: the key of their names, and the prefix of the children.
INDEXED_LAYOUTS = {
    ("dataframe", "0.3.0"): ("columns", "column"),
    ("dict", "0.2.0"): ("keys", "item"),
}
_ENTRIES_PER_STEP = 2**21


@contextmanager
def open_file(path: Path, mode: str = "r") -> Iterator[h5py.File]:
    with ExitStack() as stack:
        try:  # Shared storage often has no locks; `InputFile` detects a file that changes.
            file = h5py.File(path, mode, locking=False)
        except OSError:
            if mode != "r":
                raise
            # HDF5 refuses a path that this process has open with other flags, as a backed AnnData.
            file = h5py.File(stack.enter_context(path.open("rb")))
        yield stack.enter_context(file)


def get_encoding(element: Element) -> str:
    return element.attrs.get("encoding-type", "")


def get_indexed_layout(group: h5py.Group) -> tuple[str, str] | None:
    return INDEXED_LAYOUTS.get((get_encoding(group), group.attrs.get("encoding-version")))


def list_children(group: h5py.Group | None) -> list[tuple[str, str]]:
    """Return the name and the key of each entry of a mapping or data frame, its index first."""
    if group is None:
        return []
    if layout := get_indexed_layout(group):
        names = group[layout[0]].asstr()[:]
        children = [(name, f"{layout[1]}_{index}") for index, name in enumerate(names)]
        if get_encoding(group) == "dataframe":
            children.insert(0, children.pop(group.attrs["df:index"]))
        return children
    if get_encoding(group) == "dataframe":
        return [(key, key) for key in (group.attrs["_index"], *group.attrs["column-order"])]
    return [(key, key) for key in group]


def get_matrix_shape(element: Element) -> tuple[int, int]:
    if isinstance(element, h5py.Dataset) and element.ndim == 2 and element.dtype.kind in "biuf":
        return element.shape
    if get_encoding(element) in ("csr_matrix", "csc_matrix"):
        n_rows, n_columns = map(int, element.attrs["shape"])
        return n_rows, n_columns
    if get_encoding(element) == "dataframe":
        columns = [element[key] for _, key in list_children(element)[1:]]
        if columns and all(isinstance(c, h5py.Dataset) and c.dtype.kind in "biuf" for c in columns):
            return len(columns[0]), len(columns)
    raise InputError("the selected entry is not a matrix of numbers.")


def read_matrix_rows(element: Element, start: int, stop: int) -> Block:
    """Return rows of a dense matrix, a CSR matrix or a data frame."""
    if isinstance(element, h5py.Dataset):
        return element[start:stop]
    if get_encoding(element) == "dataframe":
        return np.column_stack([element[key][start:stop] for _, key in list_children(element)[1:]])
    offsets = element["indptr"][start : stop + 1].astype(np.int64)
    entries = slice(offsets[0], offsets[-1])
    block = sparse.csr_array(
        (element["data"][entries], element["indices"][entries], offsets - offsets[0]),
        shape=(stop - start, get_matrix_shape(element)[1]),
    )
    block.check_format()
    return block


def copy_csc_by_chunk(path: Path, key: str, chunk_size: int, copy: Path) -> None:
    """Sort the entries of a CSC matrix by chunk of rows, for `read_copied_rows`."""
    with open_file(path) as file, copy.open("wb") as target:
        element = file[key]
        indptr = element["indptr"][:].astype(np.int64)
        n_chunks = -(-get_matrix_shape(element)[0] // chunk_size)
        starts = range(0, indptr[-1], _ENTRIES_PER_STEP)
        steps = [slice(start, min(start + _ENTRIES_PER_STEP, indptr[-1])) for start in starts]
        row_indices, counts = element["indices"].astype(np.int64), np.zeros(n_chunks, np.int64)
        for step in steps:
            counts += np.bincount(row_indices[step] // chunk_size, minlength=n_chunks)
        dtype = _get_entry_dtype(element)
        offsets = 8 * (n_chunks + 1) + np.append(0, np.cumsum(counts)) * dtype.itemsize
        target.write(offsets.tobytes())
        for step in steps:
            entries = np.empty(step.stop - step.start, dtype)
            chunks, entries["row"] = np.divmod(row_indices[step], chunk_size)
            entries["column"] = (
                np.searchsorted(indptr, np.arange(step.start, step.stop), "right") - 1
            )
            entries["value"] = element["data"][step]
            order = np.argsort(chunks, kind="stable")
            present, splits = np.unique(chunks[order], return_index=True)
            for chunk, piece in zip(present, np.split(entries[order], splits[1:]), strict=True):
                target.seek(offsets[chunk])
                offsets[chunk] += target.write(piece.tobytes())


def read_copied_rows(element: Element, copy: Path, chunk: int, n_rows: int) -> Block:
    dtype = _get_entry_dtype(element)
    start, stop = np.fromfile(copy, np.int64, 2, offset=8 * chunk)
    entries = np.fromfile(copy, dtype, (stop - start) // dtype.itemsize, offset=start)
    shape = n_rows, get_matrix_shape(element)[1]
    return sparse.csr_array((entries["value"], (entries["row"], entries["column"])), shape=shape)


def _get_entry_dtype(element: Element) -> np.dtype:
    return np.dtype([("row", np.uint16), ("column", np.uint32), ("value", element["data"].dtype)])


def read_column(element: Element, rows: slice = slice(None)) -> pa.Array:
    """Return rows of one column of obs or var."""
    if get_encoding(element) == "categorical":
        return _decode_categories(element["codes"][rows], element["categories"])
    if get_encoding(element).startswith("nullable-"):
        return _read_values(element["values"], rows, element["mask"][rows])
    if "categories" in element.attrs:  # As anndata 0.7 stores a categorical.
        return _decode_categories(element[rows], element.file[element.attrs["categories"]])
    return _read_values(element, rows)


def _decode_categories(codes: np.ndarray, categories: Element) -> pa.Array:
    return read_column(categories).take(pa.array(codes, mask=codes < 0))


def _read_values(dataset: h5py.Dataset, rows: slice, mask: np.ndarray | None = None) -> pa.Array:
    if h5py.check_string_dtype(dataset.dtype):
        return pa.array(dataset.asstr("utf-8")[rows], pa.string(), mask=mask)
    return pa.array(dataset[rows], mask=mask)
