"""Sources of rows: described columns, named samples, and chunks that read on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from somscape._data.batch_labels import BatchDesign, RowLabels
from somscape._data.executor import Executor
from somscape._data.schema import Column

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


class Chunk(Protocol):
    """A picklable description of consecutive rows of one sample."""

    @property
    def sample(self) -> int:
        """The index of its sample in `Source.samples`."""

    @property
    def start(self) -> int:
        """The offset of its first row within the sample."""

    @property
    def n_rows(self) -> int: ...

    def read_matrix(self, names: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        """Return the columns `names`, scaled and compensated, with NaN for missing values.

        The matrix is float32 if that is lossless, else float64, and may be a read-only view.
        `rows` selects ascending indices within the chunk.
        """

    def read_table(self, names: Sequence[str] | None = None) -> pa.Table:
        """Return the columns `names`, by default all, in their original types."""


class Acquisition(NamedTuple):
    """One sample as its instrument recorded it: with its own columns, and not compensated.

    Attributes
    ----------
    chunks : with the row offsets that they have in the source.
    range_limits : the largest value that a channel can record, where the file states it.
    time_step : the seconds in one unit of the time channel, if known.
    """

    schema: Sequence[Column]
    chunks: Sequence[Chunk]
    range_limits: Mapping[str, float] = {}
    time_step: float | None = None


class Source(ABC):
    """Rows that can be read repeatedly, in chunks whose offsets depend on the data alone.

    Attributes
    ----------
    named : whether columns are matched by name. If not, they are x0, x1... and go by position.
    has_range_labels : whether it is a DataFrame whose column labels are 0, 1, 2...
    notes : what the readers decided or skipped.
    options : the arguments of `read` that differ from their defaults.
    executor : where chunks must be processed, if not on local threads.
    batches : the batch of each row, for a model that corrects batch effects.
    """

    schema: tuple[Column, ...]
    samples: tuple[str, ...] = ("data",)
    named: bool = True
    has_range_labels: bool = False
    notes: tuple[str, ...] = ()
    options: Mapping[str, Any] = {}
    executor: Executor | None = None
    batches: BatchDesign | None = None

    @abstractmethod
    def get_chunks(self) -> Sequence[Chunk]:
        """Return every chunk, by sample and in row order."""

    @property
    def common(self) -> list[str]:
        """The names of the columns that are numeric in every sample."""
        return [column.name for column in self.schema if column.numeric]

    def count_rows(self) -> np.ndarray:
        """Return the row count of each sample."""
        row_counts = np.zeros(len(self.samples), np.int64)
        for chunk in self.get_chunks():
            row_counts[chunk.sample] += chunk.n_rows
        return row_counts

    def get_acquisitions(self) -> list[Acquisition]:
        """Return each sample for quality control."""
        chunks: list[list[Chunk]] = [[] for _ in self.samples]
        for chunk in self.get_chunks():
            chunks[chunk.sample].append(chunk)
        common = set(self.common)
        schema = [column for column in self.schema if column.name in common]
        return [Acquisition(schema, sample_chunks) for sample_chunks in chunks]

    def get_row_labels(self) -> pd.Index | None:
        """Return the index that a table of per-row results gets, if the rows have labels."""
        return None

    def restore_row_order(self, array: np.ndarray) -> np.ndarray:
        """Reorder per-row values from the order of the chunks to that of the user's input."""
        return array


class SourceView(Source):
    """The samples and columns of another source, with other chunks."""

    def __init__(self, source: Source, chunks: Sequence[Chunk]) -> None:
        self.source, self._chunks = source, chunks
        self.schema, self.samples = source.schema, source.samples
        self.named, self.has_range_labels = source.named, source.has_range_labels
        self.notes, self.options, self.executor = source.notes, source.options, source.executor
        self.batches = source.batches

    def get_chunks(self) -> Sequence[Chunk]:
        return self._chunks

    @property
    def common(self) -> list[str]:
        return self.source.common

    def get_acquisitions(self) -> list[Acquisition]:
        return self.source.get_acquisitions()


@dataclass(frozen=True, eq=False)
class FilteredChunk:
    """The selected rows of `parent`, renumbered consecutively."""

    parent: Chunk
    packed_mask: np.ndarray
    sample: int
    start: int
    n_rows: int

    def get_parent_rows(self) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(self.packed_mask, count=self.parent.n_rows))

    def read_matrix(self, names: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        selected = self.get_parent_rows()
        return self.parent.read_matrix(names, selected if rows is None else selected[rows])

    def read_table(self, names: Sequence[str] | None = None) -> pa.Table:
        return self.parent.read_table(names).take(self.get_parent_rows())


class FilteredSource(SourceView):
    """The rows of `source` for which `predicate(chunk)` is true. It stores one bit for each row."""

    def __init__(
        self, source: Source, predicate: Callable[[Chunk], np.ndarray], executor: Executor
    ) -> None:
        chunks, offsets = [], [0] * len(source.samples)
        parents = source.get_chunks()
        for parent, mask in zip(parents, executor.map(predicate, parents), strict=True):
            if row_count := int(np.count_nonzero(mask)):
                sample = parent.sample
                chunks.append(
                    FilteredChunk(parent, np.packbits(mask), sample, offsets[sample], row_count)
                )
                offsets[sample] += row_count
        super().__init__(source, chunks)
        self._filtered_chunks = chunks
        if source.batches:
            self.batches = source.batches.select_rows(self._select_codes, self.count_rows())

    def _select_codes(self, labels: RowLabels) -> np.ndarray:
        blocks = [
            labels.get_codes(chunk.sample, chunk.parent.start + chunk.get_parent_rows())
            for chunk in self._filtered_chunks
        ]
        return np.concatenate([labels.codes[:0], *blocks])

    def get_acquisitions(self) -> list[Acquisition]:
        return Source.get_acquisitions(self)  # The parent's have other row offsets.

    def get_parent_rows(self, samples: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Map row indices within `samples` of this view to those of the unfiltered source."""
        parent_rows = np.empty_like(rows)
        order = np.lexsort((rows, samples))
        stride = rows.max(initial=0) + 1
        keys = (samples * stride + rows)[order]
        for chunk in self._filtered_chunks:
            bounds = np.minimum([chunk.start, chunk.start + chunk.n_rows], stride)
            indices = order[slice(*np.searchsorted(keys, chunk.sample * stride + bounds))]
            offsets = chunk.get_parent_rows()[rows[indices] - chunk.start]
            parent_rows[indices] = chunk.parent.start + offsets
        return parent_rows
