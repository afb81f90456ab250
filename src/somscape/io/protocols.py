"""What a file format provides: a `SampleReader` per sample, and a `RowWriter` for its results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from somscape._data.results import Results
from somscape._data.schema import Column

if TYPE_CHECKING:
    import pyarrow as pa

#: Why a column that is constant within each sample is not fitted.
SAMPLE_METADATA = "describes the sample"


class ReadOptions(NamedTuple):
    """The arguments of `read` that a format may use."""

    raw: bool = False
    segment: int | str | None = None
    layer: str | None = None
    obsm: str | None = None
    compensation: Any = True
    encoding: str | None = None


class SampleReader(Protocol):
    """The rows of one sample, described without being loaded.

    A reader is small and picklable, holds no open file, and may be used by many threads at once.
    `start` and `stop` are always adjacent entries of `get_chunk_offsets()`.
    """

    @property
    def path(self) -> Path:
        """Its file. A sample in memory has the empty path."""

    @property
    def format(self) -> str:
        """A key of `formats.FORMATS`, or "memory"."""

    @property
    def label(self) -> str:
        """What distinguishes it from the other samples of its file; empty if there are none."""

    @property
    def schema(self) -> tuple[Column, ...]: ...

    @property
    def n_rows(self) -> int: ...

    @property
    def keywords(self) -> Mapping[str, str]: ...

    @property
    def notes(self) -> tuple[str, ...]:
        """What the reader decided or skipped. They neither name the file nor quote its text."""

    def get_chunk_offsets(self) -> Sequence[int]:
        """Return the row offsets of the chunks, from 0 to `n_rows`."""

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Implement `Chunk.read_matrix`. Requires: `names` are numeric columns of `schema`."""

    def read_table(self, start: int, stop: int, names: Sequence[str] | None = None) -> pa.Table:
        """Return the columns `names`, by default all, as an export shows them."""


class RowWriter[Encoded](Protocol):
    """Writes one sample with its results. It is picklable and holds no open file.

    It is constructed from the sample's reader, the `ResultSchema` and the requested format.
    """

    @property
    def suffix(self) -> str: ...

    def encode(self, start: int, stop: int, results: Results) -> Encoded:
        """Encode one chunk as a picklable value, on any thread or process."""

    def open(self, path: Path) -> AbstractContextManager[Callable[[Encoded], object]]:
        """Create the file, and yield the function that appends each chunk, in row order."""
