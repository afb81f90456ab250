"""Dask arrays and DataFrames: as sources to fit on, and as lazy results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from somscape._base.errors import InputError
from somscape._data.adapters.memory import MemoryChunk, MemorySource, as_source
from somscape._data.columns import HEAD_ROWS
from somscape._data.executor import Executor, Results
from somscape._data.schema import compute_chunk_offsets
from somscape._data.source import Source

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pyarrow as pa

type Collection = da.Array | dd.DataFrame
type Block = np.ndarray | pd.DataFrame


@dataclass(frozen=True)
class CollectionChunk:
    """Rows of one block. The executor sets `block`, on the worker that holds it."""

    block_index: int
    block_offset: int
    start: int
    n_rows: int
    block: MemorySource | None = None
    sample: int = 0

    def read_matrix(self, names: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        return self._resolve().read_matrix(names, rows)

    def read_table(self, names: Sequence[str] | None = None) -> pa.Table:
        return self._resolve().read_table(names)

    def _resolve(self) -> MemoryChunk:
        if self.block is None:
            raise InputError("This call takes no Dask collection. Pass its compute() instead.")
        return MemoryChunk(self.block, self.block_offset, self.n_rows)


class CollectionExecutor(Executor):
    """Sends functions to the blocks of a collection, so that no block is transferred."""

    def __init__(self, blocks: list[Delayed]) -> None:
        self._blocks = blocks

    def map[Result](
        self, function: Callable[..., Result], chunks: Sequence[Any], /, *extras: Sequence[Any]
    ) -> Results[Result]:
        shared = _wrap_opaque(function)
        calls = zip(chunks, *extras, strict=True)
        tasks = [
            dask.delayed(_run_on_block)(shared, self._blocks[index], _wrap_opaque(list(group)))
            for index, group in groupby(calls, lambda call: call[0].block_index)
        ]
        for results in dask.compute(*tasks):
            yield from results


class CollectionSource(Source):
    """A Dask array or DataFrame."""

    def __init__(self, data: Collection) -> None:
        data = _check_collection(data)
        blocks = _get_blocks(data)
        if isinstance(data, da.Array):
            sizes = data.chunks[0] if not np.isnan(data.shape[0]) else _count_block_rows(blocks)
            head = np.empty((0, data.shape[1]), data.dtype)
        else:
            sizes = _count_block_rows(blocks)
            block_count = int(np.searchsorted(np.cumsum(sizes), HEAD_ROWS)) + 1
            head = data.head(min(HEAD_ROWS, sum(sizes)), npartitions=min(block_count, len(sizes)))
        described = as_source(head)
        self.schema, self.named = described.schema, described.named
        self.has_range_labels = described.has_range_labels
        self.executor = CollectionExecutor(blocks)
        row_offsets = np.cumsum([0, *sizes]).tolist()
        self._chunks = [
            CollectionChunk(index, start, row_offsets[index] + start, stop - start)
            for index, size in enumerate(sizes)
            for start, stop in pairwise(compute_chunk_offsets(size, len(self.schema)))
        ]

    def get_chunks(self) -> list[CollectionChunk]:
        return self._chunks


def map_lazily(data: Collection, method: Callable[[Block], Block]) -> Collection:
    """Apply a fitted model's `method` to each block of rows, when the result is computed.

    Ensures: the result is a Dask array if `method` returns an array, and a Dask DataFrame if it
    returns a pandas one. Wrong columns raise their error at once.
    """
    data = _check_collection(data)
    is_array = isinstance(data, da.Array)
    empty = method(_make_example_row(data))[:0]
    shared, apply = _wrap_opaque((method, empty)), dask.delayed(_apply_method)
    if isinstance(empty, np.ndarray):
        sizes = data.chunks[0] if is_array else [np.nan] * data.npartitions
        return da.concatenate(
            [
                da.from_delayed(apply(block, shared), (size, *empty.shape[1:]), meta=empty)
                for block, size in zip(_get_blocks(data), sizes, strict=True)
            ]
        )
    if not isinstance(data, da.Array):
        return data.map_partitions(_apply_method, shared, meta=empty)

    import dask.dataframe as dd

    row_offsets = np.cumsum([0, *data.chunks[0]])[:-1]
    tables = [
        apply(block, shared, 0 if np.isnan(offset) else int(offset))
        for block, offset in zip(_get_blocks(data), row_offsets, strict=True)
    ]
    return dd.from_delayed(tables, meta=empty)


def _check_collection(data: Collection) -> Collection:
    """Return a 2-D collection whose blocks hold whole rows."""
    if not isinstance(data, da.Array):
        if getattr(data, "ndim", None) != 2:
            raise InputError(f"Pass a Dask array or DataFrame; got a {type(data).__name__}.")
        return data
    if data.ndim != 2:
        raise InputError(f"X must have two dimensions, rows and columns; got shape {data.shape}.")
    return data.rechunk({1: -1}) if len(data.chunks[1]) > 1 else data


def _get_blocks(data: Collection) -> list[Delayed]:
    blocks = data.to_delayed()
    return blocks.ravel().tolist() if isinstance(data, da.Array) else blocks


def _count_block_rows(blocks: list[Delayed]) -> tuple[int, ...]:
    return dask.compute(*(block.shape[0] for block in blocks))


def _make_example_row(data: Collection) -> Block:
    """Return one synthetic row with the collection's columns and types."""
    if isinstance(data, da.Array):
        return np.ones((1, data.shape[1]), data.dtype)
    row = data._meta_nonempty.iloc[:1].copy()
    return row.fillna(dict.fromkeys(row.select_dtypes("number").columns, 1))


@dataclass(frozen=True, eq=False)
class _Opaque:
    value: Any


def _wrap_opaque(value: object) -> Delayed:
    """Put a value into the graph once, without Dask hashing it or searching it for tasks."""
    return dask.delayed(_Opaque(value), traverse=False, pure=False)


def _run_on_block(function: _Opaque, block: Block, calls: _Opaque) -> list:
    source = as_source(block)
    return [function.value(replace(chunk, block=source), *extras) for chunk, *extras in calls.value]


def _apply_method(block: Block, shared: _Opaque, row_offset: int | None = None) -> Block:
    method, empty = shared.value
    result = method(block) if block.shape[0] else empty
    if isinstance(result, pd.DataFrame):  # A block may add a column that the others lack.
        result = result[empty.columns]
    if row_offset is None:
        return result
    return result.set_axis(pd.RangeIndex(row_offset, row_offset + len(result)))
