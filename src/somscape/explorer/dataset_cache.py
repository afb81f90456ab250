"""Random access to the explored rows, which are indexed consecutively through all samples."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from somscape._base.errors import InputError
from somscape._data.matrices import read_block_matrix
from somscape._data.schema import EARLIER_RESULT
from somscape._data.source import Chunk, FilteredSource, Source, SourceView
from somscape._parallel.executor import get_executor
from somscape._parallel.threads import map_chunks
from somscape.explorer.categories import Categories, encode_categories, to_strings

_MAX_PREVIEW_ROWS = 100_000
_MAX_PREVIEW_VALUES = 2**24
_MAX_CACHED_VALUES = 2**27
_MAX_CODE_LEVELS = 20

#: The name under which `DatasetCache.get_categories` returns the samples.
SAMPLE = ""


def select_source_rows(source: Source, mask: np.ndarray) -> FilteredSource:
    """Return the view of the rows in `mask`, which runs through all samples."""
    sample_offsets = np.append(0, np.cumsum(source.count_rows()))

    def get_chunk_mask(chunk: Chunk) -> np.ndarray:
        return mask[sample_offsets[chunk.sample] + chunk.start :][: chunk.n_rows]

    return FilteredSource(source, get_chunk_mask, get_executor(source))


class CachedChunk:
    """A chunk that keeps the numeric `columns` once they have been read."""

    def __init__(self, chunk: Chunk, columns: Mapping[str, int]) -> None:
        self.sample, self.start, self.n_rows = chunk.sample, chunk.start, chunk.n_rows
        self._chunk, self._columns = chunk, columns

    @cached_property
    def _values(self) -> np.ndarray:
        return self._chunk.read_matrix(list(self._columns))

    def read_matrix(self, names: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        if not all(name in self._columns for name in names):
            return self._chunk.read_matrix(names, rows)
        return read_block_matrix(self._values, [self._columns[name] for name in names], rows)

    def read_table(self, names: Sequence[str] | None = None) -> pa.Table:
        return self._chunk.read_table(names)


class DatasetCache(SourceView):
    """A source with random access to its rows, and a random sample of them in memory.

    Attributes
    ----------
    numeric_columns : the index in `preview_values` of each column that is numeric in all samples.
    text_columns : the other columns.
    sheet : a label for each sample, by the name of a grouping.
    source_chunks : the source's own chunks, for the steps that need a sample's file.
    chunk_offsets : the index of each chunk's first row, and then `row_count`.
    preview_rows : the indices of the sampled rows, in random order.
    """

    def __init__(self, source: Source, sheet: Mapping[str, list[str]], cache_values: bool) -> None:
        self.sample_sizes = source.count_rows()
        self.row_count = int(self.sample_sizes.sum())
        if not self.row_count:
            raise InputError("The data has no rows.")
        common = set(source.common)
        names = [column.name for column in source.schema if column.left_out != EARLIER_RESULT]
        numeric_names = [name for name in names if name in common]
        self.numeric_columns = {name: index for index, name in enumerate(numeric_names)}
        self.text_columns = [name for name in names if name not in common]
        column_names = {column.name for column in source.schema}
        self.sheet = {
            f"{name} (of the sample)" if name in column_names or not name else name: list(labels)
            for name, labels in sheet.items()
        }

        self.source_chunks = [chunk for chunk in source.get_chunks() if chunk.n_rows]
        chunks = list(self.source_chunks)
        self.chunk_offsets = np.cumsum([0, *(chunk.n_rows for chunk in chunks)])
        width = max(len(numeric_names), 1)
        cached_count = cache_values * (self.chunk_offsets[1:] * width <= _MAX_CACHED_VALUES).sum()
        chunks[:cached_count] = [
            CachedChunk(chunk, self.numeric_columns) for chunk in chunks[:cached_count]
        ]
        super().__init__(source, chunks)
        size = min(self.row_count, _MAX_PREVIEW_ROWS, _MAX_PREVIEW_VALUES // width)
        self.preview_rows = np.random.default_rng(0).choice(self.row_count, size, replace=False)
        self.preview_values = self.read_rows(self.preview_rows, numeric_names)
        self.get_categories = lru_cache(4)(self._read_categories)

    def require_numeric(self, name: str) -> str:
        if name not in self.numeric_columns:
            raise InputError(f"There is no numeric column {name!r}.")
        return name

    def get_preview(self, names: Sequence[str]) -> np.ndarray:
        indices = [self.numeric_columns[name] for name in names]
        return read_block_matrix(self.preview_values, indices, None)

    def is_code_column(self, name: str) -> bool:
        """Tell whether a numeric column holds only a few distinct integers."""
        values = self.preview_values[:, self.numeric_columns[name]]
        for subset in (values[:100], values):  # The first 100 rule out most columns.
            levels = np.unique(subset[~np.isnan(subset)])
            if len(levels) > _MAX_CODE_LEVELS or (levels != np.rint(levels)).any():
                return False
        return True

    def locate_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's sample, and its index within that sample."""
        ends = np.cumsum(self.sample_sizes)
        samples = np.searchsorted(ends, rows, side="right")
        return samples, rows - (ends - self.sample_sizes)[samples]

    def map_rows[Result](
        self, function: Callable[[Chunk, np.ndarray], Result], sorted_rows: np.ndarray
    ) -> list[Result]:
        """Return `function(chunk, indices within it)` for each chunk with any of `sorted_rows`."""
        groups = np.split(sorted_rows, np.searchsorted(sorted_rows, self.chunk_offsets[1:-1]))
        tasks = [
            (chunk, group - offset)
            for chunk, group, offset in zip(self._chunks, groups, self.chunk_offsets, strict=False)
            if len(group)
        ]
        return list(map_chunks(lambda task: function(*task), tasks))

    def read_rows(self, rows: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """Return the columns `names` of one or more distinct rows, in the order of `rows`."""
        order = np.argsort(rows)
        blocks = self.map_rows(lambda chunk, found: chunk.read_matrix(names, found), rows[order])
        return np.concatenate(blocks)[np.argsort(order)]

    def map_all(self, function: Callable[[Chunk], np.ndarray]) -> np.ndarray:
        """Return `function(chunk)` for all chunks, concatenated."""
        return np.concatenate(list(map_chunks(function, self._chunks)))

    def read_column(self, name: str, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return self.map_all(lambda chunk: convert(chunk.read_matrix([name])[:, 0]))

    def search_text(self, query: str) -> np.ndarray:
        """Mark the rows with `query` in a text column, ignoring case."""

        def search_chunk(chunk: Chunk) -> np.ndarray:
            mask = np.zeros(chunk.n_rows, bool)
            for column in chunk.read_table(self.text_columns).columns:
                matches = pc.match_substring(to_strings(column), query, ignore_case=True)
                mask |= matches.fill_null(False).to_numpy(zero_copy_only=False)
            return mask

        return self.map_all(search_chunk)

    def encode_sample_labels(self, labels: Sequence[str]) -> Categories:
        """Return categories of rows from one label for each sample."""
        categories = encode_categories(pa.array(labels, pa.string()))
        return categories._replace(codes=categories.codes.repeat(self.sample_sizes))

    def _read_categories(self, name: str) -> Categories:
        """Return `SAMPLE`, a grouping of the sheet or any column as categories."""
        if name == SAMPLE:
            codes = np.arange(len(self.samples), dtype=np.int32).repeat(self.sample_sizes)
            return Categories(codes, list(self.samples))
        if name in self.sheet:
            return self.encode_sample_labels(self.sheet[name])
        if name in self.numeric_columns:
            numbers = self.read_column(name, lambda values: values + 0.0)  # Turns -0 into 0.
            return encode_categories(pa.array(numbers, from_pandas=True))
        if name not in self.text_columns:
            raise InputError(f"There is no column {name!r}.")
        blocks = map_chunks(lambda chunk: to_strings(chunk.read_table([name])[0]), self._chunks)
        return encode_categories(pa.concat_arrays(list(blocks)))
