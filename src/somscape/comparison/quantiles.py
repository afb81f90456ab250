"""Medians of every column within groups of rows, in bounded memory.

Values are stored as they arrive, so medians are exact until `compact` is called. Compaction sorts a
group's values and keeps one of each run, with a larger weight. What exceeds memory goes to disk.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from somscape._data.matrices import make_row_slices
from somscape._data.sampling import compute_sampling_keys
from somscape._parallel.threads import map_chunks

#: A median of fewer rows is too uncertain to be compared.
MIN_MEDIAN_ROWS = 10
#: The quantiles whose offsets from the median determine its sampling variance.
OFFSET_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8, 0.9])
_MAX_OFFSET_ROWS = 128
_MAX_MEMORY_BYTES = 160 * 2**20
_COLUMN_GROUP_VALUES = 2**22  #: Columns are processed in groups of about this many values.
_MIN_THREADED_VALUES = 2**20


def split_groups(values: np.ndarray, groups: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """Return each group's values as column x row. Group -1 is dropped."""
    order = np.argsort(groups.astype(np.int16), kind="stable")
    offsets = np.searchsorted(groups[order], np.arange(n_groups + 1))
    return [values.take(rows, axis=0).T.copy() for rows in np.split(order, offsets)[1:-1]]


class OffsetSums(NamedTuple):
    """Weighted sums of the offsets of the `OFFSET_LEVELS` quantiles from the median.

    Summed over samples, they give a distribution's shape without the shifts between samples.
    """

    sums: np.ndarray  #: ... x column x level
    weights: np.ndarray  #: ... x column

    @classmethod
    def from_values(cls, values: np.ndarray, min_rows: int = MIN_MEDIAN_ROWS) -> OffsetSums:
        """Summarize column x row `values`; under `min_rows` finite ones give a weight of 0."""
        is_finite = np.isfinite(values)
        values = np.sort(np.where(is_finite, values, np.inf), axis=1)
        counts = is_finite.sum(axis=1)
        sums = np.zeros((len(values), len(OFFSET_LEVELS)))
        for count in set(counts[counts >= min_rows].tolist()):
            columns = counts == count
            known = values[columns, :count].astype(np.float64)
            # Centering makes a constant column's offsets exactly 0.
            sums[columns] = (known - known[:, [count // 2]]) @ _make_offset_matrix(count)
        return cls(sums, np.where(counts >= min_rows, counts, 0))

    def merge(self, other: OffsetSums) -> OffsetSums:
        return OffsetSums(self.sums + other.sums, self.weights + other.weights)

    def compute_means(self) -> np.ndarray:
        return self.sums / np.where(self.weights > 0, self.weights, np.nan)[..., None]


@lru_cache(_MAX_OFFSET_ROWS)
def _make_offset_matrix(count: int) -> np.ndarray:
    """Return the matrix that maps `count` sorted values to their offsets times `count`."""
    # The k-th of n sorted values lies at level k / (n + 1) on average.
    ranks = (np.r_[OFFSET_LEVELS, 0.5] * (count + 1) - 1).clip(0, count - 1)
    interpolation = np.maximum(1 - np.abs(np.arange(count)[:, None] - ranks), 0)
    return count * (interpolation[:, :-1] - interpolation[:, -1:])


@dataclass(frozen=True)
class _StoredBlock:
    """A column x row block in a file, which reads a range of its columns when sliced."""

    path: Path
    offset: int
    shape: tuple[int, int]
    dtype: np.dtype

    def __getitem__(self, columns: slice) -> np.ndarray:
        start, stop, _ = columns.indices(self.shape[0])
        offset = self.offset + start * self.shape[1] * self.dtype.itemsize
        values = np.fromfile(self.path, self.dtype, (stop - start) * self.shape[1], offset=offset)
        return values.reshape(stop - start, -1)


@dataclass
class _Level:
    """The blocks of one group whose values have the same weight."""

    blocks: list[np.ndarray | _StoredBlock] = field(default_factory=list)
    size: int = 0

    def concatenate(self, columns: slice) -> np.ndarray:
        return np.concatenate([block[columns] for block in self.blocks], axis=1)


class GroupedQuantileSketch:
    """The values of each group's rows. It can be unpickled wherever `directory` is reachable."""

    def __init__(self, n_groups: int, n_columns: int, directory: Path, n_jobs: int | None) -> None:
        self._levels: list[dict[int, _Level]] = [{} for _ in range(n_groups)]
        self._n_columns, self._directory, self._n_jobs = n_columns, directory, n_jobs
        self._memory_bytes = 0

    def add(self, blocks: Sequence[np.ndarray]) -> None:
        """Add a chunk's rows, as `split_groups` returns them."""
        for group, block in enumerate(blocks):
            self._store_block(group, 1, block)

    def extend(self, other: GroupedQuantileSketch, *, copy: bool = False) -> None:
        """Add the contents of `other`, files too. Without `copy`, `other` becomes unusable."""
        for group, levels in enumerate(other._levels):
            for weight, level in levels.items():
                for block in level.blocks:
                    self._store_block(group, weight, block[:] if copy else block)

    def clear(self) -> None:
        """Release all values, and delete their files."""
        for group, levels in enumerate(self._levels):
            for weight in list(levels):
                self._remove_level(group, weight)

    def _store_block(self, group: int, weight: int, block: np.ndarray | _StoredBlock) -> None:
        if not block.shape[1]:
            return
        level = self._levels[group].setdefault(weight, _Level())
        level.size += block.shape[1]
        if isinstance(block, _StoredBlock):
            level.blocks.append(block)
            return
        if self._memory_bytes + block.nbytes <= _MAX_MEMORY_BYTES:
            self._memory_bytes += block.nbytes
            level.blocks.append(block)
            return
        last = level.blocks[-1] if level.blocks else None
        path = (
            last.path if isinstance(last, _StoredBlock) else self._directory / secrets.token_hex(8)
        )
        with path.open("ab") as stream:
            level.blocks.append(_StoredBlock(path, stream.tell(), block.shape, block.dtype))
            stream.write(np.ascontiguousarray(block).data)

    def _remove_level(self, group: int, weight: int) -> None:
        for block in self._levels[group].pop(weight).blocks:
            if isinstance(block, _StoredBlock):
                block.path.unlink(missing_ok=True)
            else:
                self._memory_bytes -= block.nbytes

    def compact(self, threshold: int, resolution: int) -> None:
        """Reduce levels of `threshold` values or more to between `resolution` and twice as many.

        Requires: `threshold >= 2 * resolution`.
        Ensures: each step moves a rank by at most `1 / (2 * resolution)` of the rows it covers.
        """

        def compact_level(key: tuple[int, int]) -> tuple[int, np.ndarray, np.ndarray]:
            level = self._levels[key[0]][key[1]]
            stride = 1 << ((level.size // resolution).bit_length() - 1)
            stop = level.size - level.size % stride
            start = (stride - level.size % 2) // 2  # Either side of the middle, so biases cancel.
            retained, remainders = [], []
            for columns in self._split_columns(level.size):
                values = level.concatenate(columns)
                remainders.append(values[:, stop:].copy())
                values[:, :stop].sort()
                retained.append(values[:, start:stop:stride].copy())
            return stride, np.concatenate(retained), np.concatenate(remainders)

        while keys := [
            (group, min(weights))
            for group, levels in enumerate(self._levels)
            if (weights := [weight for weight, level in levels.items() if level.size >= threshold])
        ]:
            for (group, weight), (stride, retained, remainder) in zip(
                keys, self._map_items(compact_level, keys), strict=True
            ):
                self._remove_level(group, weight)
                self._store_block(group, weight * stride, retained)
                self._store_block(group, weight, remainder)

    def summarize(self, unions: Sequence[Sequence[int]]) -> tuple[np.ndarray, OffsetSums]:
        """Return union x column medians, and the quantile offsets. Missing values are skipped."""

        def summarize_union(groups: Sequence[int]) -> tuple[np.ndarray, ...]:
            levels = [item for group in groups for item in self._levels[group].items()]
            if not levels:
                missing = np.full((self._n_columns, 1), np.nan)
                return missing[:, 0], *OffsetSums.from_values(missing)
            weights = np.repeat([w for w, _ in levels], [level.size for _, level in levels])
            union = _Level([block for _, level in levels for block in level.blocks])
            is_weighted = any(weight > 1 for weight, _ in levels)
            rows = np.arange(min(len(weights), _MAX_OFFSET_ROWS))
            if len(rows) < len(weights):
                cumulative = weights.cumsum()
                rows = cumulative.searchsorted(compute_sampling_keys(rows) * cumulative[-1])
            medians, subsamples = [], []
            for values in map(union.concatenate, self._split_columns(len(weights))):
                subsamples.append(values.take(rows, axis=1))
                medians.append(
                    _compute_weighted_medians(values, weights)
                    if is_weighted
                    else _compute_medians(values)
                )
            return np.concatenate(medians), *OffsetSums.from_values(np.concatenate(subsamples))

        results = self._map_items(summarize_union, unions)
        medians, sums, weights = map(np.array, zip(*results, strict=True))
        return medians, OffsetSums(sums, weights)

    def _split_columns(self, n_rows: int) -> list[slice]:
        return make_row_slices(self._n_columns, max(_COLUMN_GROUP_VALUES // n_rows, 1))

    def _map_items[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        n_rows = sum(level.size for levels in self._levels for level in levels.values())
        is_small = n_rows * self._n_columns < _MIN_THREADED_VALUES
        return map_chunks(function, items, 1 if is_small else self._n_jobs)


def _compute_medians(values: np.ndarray) -> np.ndarray:
    """Return the median along the last axis, reordering `values`."""
    size = values.shape[1]
    values.partition(size // 2)  # One pivot is vectorized; np.median's two are not.
    upper = values[:, size // 2]
    medians = (values[:, : (size + 1) // 2].max(axis=1).astype(np.float64) + upper) / 2
    for index in np.flatnonzero(np.isnan(values[:, size // 2 :].max(axis=1))):
        known = values[index][~np.isnan(values[index])]
        medians[index] = np.median(known.astype(np.float64)) if known.size else np.nan
    return medians


def _compute_weighted_medians(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    medians = np.full(len(values), np.nan)
    for index, column in enumerate(values):
        order = column.argsort()[: np.count_nonzero(column == column)]
        if order.size:
            cumulative = weights[order].cumsum()
            medians[index] = column[order[np.searchsorted(cumulative, cumulative[-1] / 2)]]
    return medians
