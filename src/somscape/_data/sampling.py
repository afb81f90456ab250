"""Sampling the rows that a model is fitted on."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from somscape._data.executor import Executor
from somscape._data.matrices import is_finite
from somscape._data.source import Chunk, Source

_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2

#: Returns new values, given a chunk, ascending rows within it and their values.
type RowConverter = Callable[[Chunk, np.ndarray, np.ndarray], np.ndarray]


class RowSample(NamedTuple):
    """Rows in random order, so that any slice of them is an unbiased sample too."""

    values: np.ndarray
    sample: np.ndarray  #: Each row's index in `Source.samples`.
    row: np.ndarray  #: Each row's index within its sample.


def sample_stratified(
    source: Source,
    names: Sequence[str],
    n_rows: int,
    rng: np.random.Generator,
    executor: Executor,
    *,
    finite: bool = True,
    convert: RowConverter | None = None,
) -> RowSample:
    """Sample up to `n_rows` distinct rows, with an equal quota for each sample that can fill it.

    Ensures: the values depend neither on the order of the samples, nor on their format or chunk
    offsets, nor on `executor`. With `finite`, rows with a missing or infinite value are skipped,
    and a sample is drawn again if that loses more than a tenth of its quota. `convert` replaces
    each chunk's values before that, so that only its results are held in memory.
    """
    sizes = source.count_rows()
    by_name = sorted(range(len(sizes)), key=source.samples.__getitem__)
    quotas = np.empty_like(sizes)
    quotas[by_name] = allocate_quotas(sizes[by_name], n_rows)

    blocks: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {sample: [] for sample in by_name}
    requested = {sample: int(quotas[sample]) for sample in by_name if quotas[sample]}
    read = partial(_read_rows, names=list(names), finite=finite, convert=convert)
    while requested:
        selected = {
            sample: np.sort(rng.choice(sizes[sample], count, replace=False, shuffle=False))
            for sample, count in requested.items()
        }
        chunks, offsets = locate_rows(source, selected)
        blocks |= {sample: [] for sample in requested}
        for chunk, (values, rows) in zip(chunks, executor.map(read, chunks, offsets), strict=True):
            blocks[chunk.sample].append((values, chunk.start + rows))
        for sample, count in list(requested.items()):
            obtained, quota = sum(len(rows) for _, rows in blocks[sample]), int(quotas[sample])
            if obtained >= 0.9 * quota or count == sizes[sample]:
                del requested[sample]
            else:
                increased = count * quota // max(obtained, quota // 16, 1) + 1
                requested[sample] = min(int(sizes[sample]), increased)

    ordered = [(sample, *block) for sample in by_name for block in blocks[sample]]
    n_columns = ordered[0][1].shape[1] if ordered else len(names)
    return _shuffle_blocks(ordered, n_columns, n_rows, rng)


def select_rows(source: Source, n_rows: int, rng: np.random.Generator) -> dict[int, np.ndarray]:
    """Return ascending random rows of each sample, with equal quotas, for `locate_rows`."""
    sizes = source.count_rows()
    by_name = sorted(range(len(sizes)), key=source.samples.__getitem__)
    return {
        sample: np.sort(rng.choice(sizes[sample], quota, replace=False, shuffle=False))
        for sample, quota in zip(by_name, allocate_quotas(sizes[by_name], n_rows), strict=True)
    }


def allocate_quotas(sizes: np.ndarray, total: int) -> np.ndarray:
    """Split `total` evenly; what small samples cannot fill goes to the larger ones."""
    quotas = np.zeros_like(sizes)
    for allocated_count, sample in enumerate(np.argsort(sizes, kind="stable")):
        quotas[sample] = min(sizes[sample], total // (len(sizes) - allocated_count))
        total -= quotas[sample]
    return quotas


def compute_sampling_keys(indices: np.ndarray, offset: float = 0) -> np.ndarray:
    """Return a low-discrepancy key in [0, 1) for each index: evenly spread, with no period."""
    keys = indices * _INVERSE_GOLDEN_RATIO + offset
    return keys - np.floor(keys)


def locate_rows(
    source: Source, selected: Mapping[int, np.ndarray]
) -> tuple[list[Chunk], list[np.ndarray]]:
    """Return the chunks that hold each sample's ascending `selected` rows, and offsets in them."""
    chunks, offsets = [], []
    for chunk in source.get_chunks():
        if (rows := selected.get(chunk.sample)) is not None:
            first, last = np.searchsorted(rows, [chunk.start, chunk.start + chunk.n_rows])
            if last > first:
                chunks.append(chunk)
                offsets.append(rows[first:last] - chunk.start)
    return chunks, offsets


def _read_rows(
    chunk: Chunk,
    rows: np.ndarray,
    *,
    names: Sequence[str],
    finite: bool,
    convert: RowConverter | None,
) -> tuple[np.ndarray, np.ndarray]:
    values = chunk.read_matrix(names, None if len(rows) == chunk.n_rows else rows)
    values = convert(chunk, rows, values) if convert else values
    if finite and not is_finite(values):
        mask = np.isfinite(values).all(axis=1)
        return values[mask], rows[mask]
    return values, rows


def _shuffle_blocks(
    blocks: list[tuple[int, np.ndarray, np.ndarray]],
    n_columns: int,
    limit: int,
    rng: np.random.Generator,
) -> RowSample:
    count = sum(len(rows) for _, _, rows in blocks)
    dtype = np.result_type(np.float32, *{values.dtype for _, values, _ in blocks})
    result = RowSample(
        np.empty((count, n_columns), dtype), np.empty(count, np.int64), np.empty(count, np.int64)
    )
    permutation, offset = rng.permutation(count), 0
    for sample, values, rows in blocks:
        targets = permutation[offset : offset + len(rows)]
        result.values[targets], result.sample[targets], result.row[targets] = values, sample, rows
        offset += len(rows)
    return RowSample(*(field[:limit] for field in result))
