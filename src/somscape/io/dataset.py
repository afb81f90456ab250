"""`read`: files, or tables in memory, as one source of named samples."""

import codecs
import copy
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_count
from somscape._base.validation import is_sparse
from somscape._data.adapters.memory import MemorySource, as_source, is_lazy
from somscape._data.executor import Executor
from somscape._data.schema import Column
from somscape._data.source import Acquisition, Source
from somscape._parallel.threads import run_chunks
from somscape.io.anndata import AnnDataSource, is_anndata
from somscape.io.discovery import find_files, make_file_names, make_sample_names
from somscape.io.files import TableReader, parse_partitions
from somscape.io.formats import open_samples
from somscape.io.matching import match_columns, replace_markers
from somscape.io.protocols import ReadOptions, SampleReader

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from somscape.io.fcs.matrix_table import SpilloverSource
    from somscape.io.split import SplitReader

_UNASSIGNED_SAMPLE = "unassigned"


@dataclass(frozen=True, slots=True, eq=False)
class SampleChunk:
    """Consecutive rows of one sample; see `Chunk`.

    Attributes
    ----------
    title : what messages call the sample.
    columns : the sample's own column for each of the dataset's column names.
    """

    part: SampleReader
    title: str
    columns: Mapping[str, Column]
    sample: int
    start: int
    n_rows: int

    def read_matrix(self, names: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        stop = self.start + self.n_rows
        return self.part.read_matrix(self.start, stop, self.resolve_names(names), rows)

    def read_table(self, names: Sequence[str] | None = None) -> pa.Table:
        """Return the sample's own columns, or those `names`, with nulls for any that it lacks."""
        import pyarrow as pa

        if names is None:
            return self.part.read_table(self.start, self.start + self.n_rows)
        present = {name: self.columns[name].name for name in names if name in self.columns}
        table = self.part.read_table(self.start, self.start + self.n_rows, list(present.values()))
        arrays = [table[present[n]] if n in present else pa.nulls(self.n_rows) for n in names]
        return pa.table(arrays, list(names))

    def resolve_names(self, names: Sequence[str]) -> list[str]:
        """Return the sample's own names for numeric columns of the dataset."""
        resolved = []
        for name in names:
            if (column := self.columns.get(name)) is None:
                raise InputError(f"{self.title} has no column {name!r}. Exclude one of the two.")
            if not column.numeric:
                raise InputError(
                    f"{self.title}: column {name!r} is not numeric: {column.left_out}."
                )
            resolved.append(column.name)
        return resolved


class Dataset(Source):
    """Samples that are read in chunks whenever they are needed. `read` returns one.

    Attributes
    ----------
    samples : the name of each sample.
    parts : the reader of each sample.
    schema : every column of any sample, matched by name.
    sample_sheet : a text for each sample, by column: the columns that are constant within each
        sample of a table that was split, or the partitions of Parquet files.
    notes : what the readers decided or skipped.
    options : the arguments of `read` that differ from their defaults.
    """

    def __init__(
        self,
        parts: Sequence[SampleReader],
        samples: Sequence[str],
        notes: Sequence[str] = (),
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.parts, self.samples, self.options = tuple(parts), tuple(samples), dict(options or {})
        self.named = any(not isinstance(part, MemorySource) or part.named for part in parts)
        self._titles = [
            f"sample {name!r}" if part.format == "memory" else str(part.path)
            for part, name in zip(parts, samples, strict=True)
        ]
        if not self.named and len({len(part.schema) for part in parts}) > 1:
            widths = {name: len(part.schema) for name, part in zip(samples, parts, strict=True)}
            raise InputError(f"Arrays must have the same number of columns; got {widths}.")
        nonempty = [sample for sample, part in enumerate(parts) if part.n_rows] or [0]
        titles = [Path(self._titles[sample]).name for sample in nonempty]
        markers = self.options.get("markers", {})
        matched = match_columns(
            [replace_markers(parts[sample].schema, markers) for sample in nonempty],
            titles if len(set(titles)) == len(titles) else [samples[sample] for sample in nonempty],
        )
        self.schema, self._common = matched.schema, matched.common
        self._sample_columns = dict(zip(nonempty, matched.sample_columns, strict=True))
        self.notes = (*notes, *self._merge_reader_notes(), *matched.notes)
        self.sample_sheet = _build_sample_sheet(
            [parse_partitions(part.path) if part.format == "parquet" else {} for part in parts]
        )

    @property
    def common(self) -> list[str]:
        return list(self._common)

    @property
    def is_split(self) -> bool:
        return "sample_column" in self.options

    @property
    def columns(self) -> list[str]:
        """The name of every column or channel."""
        return [column.name for column in self.schema]

    @property
    def markers(self) -> list[str | None]:
        """What each of `columns` measures, where the file says so."""
        return [column.marker for column in self.schema]

    @property
    def n_rows(self) -> int:
        return sum(part.n_rows for part in self.parts)

    def get_chunks(self) -> list[SampleChunk]:
        return self._chunks

    def get_acquisitions(self) -> list[Acquisition]:
        from somscape.io.fcs.reader import FcsReader

        acquisitions = []
        self.get_chunks()  # Creates the copies that chunks read.
        for sample, part in enumerate(self.parts):
            limits, time_step, columns = {}, None, {c.name: c for c in part.schema}
            if isinstance(part, FcsReader):
                limits, time_step = part.get_range_limits(), part.get_time_step()
                part = replace(part, spillover=None)
            chunks = [
                SampleChunk(part, self._titles[sample], columns, sample, start, stop - start)
                for start, stop in pairwise(part.get_chunk_offsets())
            ]
            acquisitions.append(Acquisition(part.schema, chunks, limits, time_step))
        return acquisitions

    def get_row_labels(self) -> pd.Index | None:
        part, *others = self.parts
        if others or not isinstance(part, MemorySource | TableReader):
            return None
        return part.get_row_labels()

    def to_numpy(self, columns: Sequence[str] | None = None, *, n_jobs: int = -1) -> np.ndarray:
        """Load `columns`, by default the `common` ones, with the rows in the input's order.

        The matrix is float32 if that is lossless, else float64.
        """
        names, chunks = self.common if columns is None else list(columns), self.get_chunks()
        if not chunks:
            return np.empty((0, len(names)), np.float32)
        if len(self.parts) == 1 and isinstance(part := self.parts[0], TableReader):
            matrix = part.load_matrix(chunks[0].resolve_names(names), n_jobs)
            if matrix is not None:
                return matrix
        first_block = chunks[0].read_matrix(names)
        if len(chunks) == 1:
            return first_block.copy()
        offsets, wider_chunks = list(accumulate((c.n_rows for c in chunks), initial=0)), []

        def load_chunk(matrix: np.ndarray, index: int) -> None:
            block = chunks[index].read_matrix(names) if index else first_block
            if block.itemsize > matrix.itemsize:
                wider_chunks.append(index)
            else:
                matrix[offsets[index] : offsets[index + 1]] = block

        matrix = np.empty((self.n_rows, len(names)), first_block.dtype)
        run_chunks(partial(load_chunk, matrix), list(range(len(chunks))), n_jobs)
        if wider_chunks:
            with np.errstate(invalid="ignore"):  # Their rows are uninitialized.
                matrix = matrix.astype(np.float64)
            run_chunks(partial(load_chunk, matrix), list(wider_chunks), n_jobs)
        return self.restore_row_order(matrix)

    def with_executor(self, executor: Executor) -> Dataset:
        """Return the same samples, to be processed by `executor`."""
        dataset = copy.copy(self)
        dataset.executor = executor
        return dataset

    def __repr__(self) -> str:
        return (
            f"<Dataset: {len(self.samples):,} sample(s), {self.n_rows:,} rows, "
            f"{len(self.schema):,} columns>"
        )

    @cached_property
    def _chunks(self) -> list[SampleChunk]:
        if self.executor is None:  # Ctrl-C could not interrupt this on a thread of the pool.
            self._create_copies()
        return [
            SampleChunk(
                part,
                self._titles[sample],
                self._sample_columns[sample],
                sample,
                start,
                stop - start,
            )
            for sample, part in enumerate(self.parts)
            for start, stop in pairwise(part.get_chunk_offsets())
        ]

    def _create_copies(self) -> None:
        for part in self.parts:
            if isinstance(part, TableReader) and part.copy:
                part.copy.get_path()

    def _merge_reader_notes(self) -> list[str]:
        """Return each note once, with the samples that it concerns."""
        samples_by_note: dict[str, list[str]] = {}
        for name, part in zip(self.samples, self.parts, strict=True):
            for note in part.notes:
                samples_by_note.setdefault(note, []).append(name)
        return [
            f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {note}"
            for note, names in samples_by_note.items()
        ]


class SplitDataset(Dataset):
    """The tables of `source`, with a sample for each value of `sample_column`."""

    def __init__(self, source: Dataset, sample_column: str) -> None:
        from somscape.io.split import split_samples

        self._source = source
        self._groups: list[list[SplitReader]] = [
            split_samples(part, sample_column) for part in source.parts
        ]
        readers = [reader for group in self._groups for reader in group]
        label, count = Counter(reader.label for reader in readers).most_common(1)[0]
        if count > 1:
            raise InputError(
                f"sample_column {sample_column!r} has the value {label!r} in {count} files. Put "
                "each sample into one file, or omit sample_column to make each file a sample."
            )
        notes = [
            f"The sample {_UNASSIGNED_SAMPLE!r} has the {format_count(reader.n_rows, 'row')} "
            f"without a value in {sample_column!r}."
            for reader in readers
            if not reader.label
        ]
        names = make_file_names(reader.label or _UNASSIGNED_SAMPLE for reader in readers)
        options = {**source.options, "sample_column": sample_column}
        super().__init__(readers, names, options=options)
        self.notes, self.named = (*source.notes, *notes), source.named
        self.sample_sheet = _build_sample_sheet([reader.metadata for reader in readers])

    def get_row_labels(self) -> pd.Index | None:
        return self._source.get_row_labels()

    def restore_row_order(self, array: np.ndarray) -> np.ndarray:
        restored, start = np.empty_like(array), 0
        for group in self._groups:
            table = restored[start:]
            for reader in group:
                table[reader.get_input_rows()] = array[start : start + reader.n_rows]
                start += reader.n_rows
        return restored

    def _create_copies(self) -> None:
        self._source.get_chunks()
        for group in self._groups:
            if sorted_copy := group[0].table.copy:
                sorted_copy.get_path()


def read(
    source: Any,
    *,
    raw: bool = False,
    segment: int | str | None = None,
    layer: str | None = None,
    obsm: str | None = None,
    compensation: "bool | SpilloverSource" = True,
    markers: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sample_column: str | None = None,
) -> Dataset:
    """Describe files, tables or an AnnData as a `Dataset`, without loading them.

    Parameters
    ----------
    source : a file, a directory or a pattern such as "*.fcs", or several; an AnnData, a DataFrame
        or an array; or a mapping from sample names to any of those.
    raw : return FCS values as they are stored, neither scaled nor compensated.
    segment : read only this data set of an FCS file, or this worksheet of a workbook.
    layer, obsm : read this matrix of an AnnData instead of X.
    compensation : True for each FCS file's own matrix, False for none, or another matrix: a CSV
        file, or a dict of "channels" and "matrix".
    markers : the marker of each channel named, which replaces that in the files.
    encoding : the encoding of text files, such as "cp1252"; by default it is detected.
    sample_column : the column that names each row's sample. Per-row results keep the input's order.
    """
    if not isinstance(compensation, bool):  # A model saves the values, as the file may change.
        from somscape.io.fcs.matrix_table import load_spillover

        compensation = load_spillover(compensation).to_dict()
    if encoding is not None:
        _check_encoding(encoding)
    read_options = ReadOptions(raw, segment, layer, obsm, compensation, encoding)
    defaults = ReadOptions._field_defaults
    options = {k: v for k, v in read_options._asdict().items() if v is not defaults[k]}
    options |= {"markers": dict(markers)} if markers else {}
    dataset = _open_dataset(source, read_options, options)
    return dataset if sample_column is None else SplitDataset(dataset, sample_column)


def open_source(data: Any, options: Mapping[str, Any] | None = None) -> Source:
    """Return anything that users pass as data as a `Source`; `options` are those of `read`."""
    if isinstance(data, Source):
        return data
    if is_lazy(data):
        from somscape._data.adapters.dask import CollectionSource

        return CollectionSource(data)
    if _is_path_list(data) or is_anndata(data) or _is_sample_mapping(data):
        # New rows for a model need no sample column, and get the same results without one.
        return read(data, **{k: v for k, v in (options or {}).items() if k != "sample_column"})
    return as_source(data)


def _open_dataset(source: Any, read_options: ReadOptions, options: dict[str, Any]) -> Dataset:
    if isinstance(source, Iterator):  # Such as the paths from Path.glob.
        source = sorted(source)
    if isinstance(source, Dataset) and not options:
        return source
    parts: list[SampleReader] = []
    if _is_sample_mapping(source):
        for name, data in source.items():
            parts += (found := _open_dataset(data, read_options, options).parts)
            if len(found) > 1:
                raise InputError(f"{name!r} must be one sample; got {len(found)}.")
        if not parts:
            raise InputError("No samples were given.")
        return Dataset(parts, list(map(str, source)), options=options)
    if is_anndata(source):
        matrix = AnnDataSource(source, read_options.layer, read_options.obsm)
        return Dataset([matrix], matrix.samples, options=options)
    if not _is_path_list(source):
        if is_lazy(source) or (isinstance(source, Source) and not isinstance(source, MemorySource)):
            raise InputError(f"read takes paths or data in memory; got a {type(source).__name__}.")
        return Dataset([as_source(source)], MemorySource.samples)

    paths, notes = find_files([source] if isinstance(source, str | os.PathLike) else source)
    parts = [part for path in paths for part in open_samples(path, read_options)]
    if (read_options.layer or read_options.obsm) and all(p.format != "h5ad" for p in parts):
        raise InputError(f"layer and obsm select a matrix of an .h5ad file; got {paths[0]}.")
    return Dataset(parts, make_sample_names([(p.path, p.label) for p in parts]), notes, options)


def _check_encoding(encoding: str) -> None:
    try:
        b"\0\0\0\0".decode(codecs.lookup(encoding).name, "ignore")
    except LookupError, TypeError:
        raise InputError(f"encoding must name one such as 'cp1252'; got {encoding!r}.") from None


def _build_sample_sheet(rows: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Transpose each sample's values, for the columns that all samples have."""
    return {k: [row[k] for row in rows] for k in rows[0] if all(k in row for row in rows)}


def _is_path_list(data: object) -> bool:
    items = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _is_sample_mapping(data: object) -> bool:
    return isinstance(data, Mapping) and not is_sparse(data)  # A DOK matrix is a dict too.
