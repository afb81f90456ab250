"""Writing every row with its results, on threads or on the workers of a cluster."""

import pickle
import secrets
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from somscape._base.errors import InputError
from somscape._data.executor import Executor, reduce_in_order
from somscape._data.results import Results
from somscape._parallel.executor import PARTITION_ROWS, get_reduction_executor, make_partitions
from somscape._parallel.threads import map_chunks
from somscape.io.dataset import Dataset, SampleChunk
from somscape.io.protocols import RowWriter

#: Returns a chunk's results, and a summary of it for the caller.
type MapChunk[Summary] = Callable[[SampleChunk], tuple[Results, Summary]]
#: Reduces a partition's chunks and their summaries.
type ReducePartition[Summary, Reduced] = Callable[[list[Any], Iterator[Summary]], Reduced]


def write_rows[Summary, Reduced](
    dataset: Dataset,
    map_chunk: MapChunk[Summary],
    reduce_partition: ReducePartition[Summary, Reduced],
    writers: Sequence[RowWriter],
    paths: Sequence[Path],
    n_jobs: int = -1,
    partition_rows: int = PARTITION_ROWS,
) -> Generator[Reduced]:
    """Write each sample by its writer to its path, and yield what `Executor.reduce` would.

    `reduce_partition` gets the summaries from `map_chunk`. The files are complete once the
    iterator is exhausted; after a failure they may be partial, so write to a staging directory.
    """
    executor = get_reduction_executor(dataset, n_jobs)
    partitions = make_partitions(dataset.get_chunks(), partition_rows)
    paths = [path.absolute() for path in paths]
    for reader, writer, path in zip(dataset.parts, writers, paths, strict=True):
        if not reader.n_rows:
            with writer.open(path):
                pass
    if executor.is_remote:
        return _write_on_cluster(executor, partitions, map_chunk, reduce_partition, writers, paths)
    chunks = dataset.get_chunks()
    encoded = executor.map(
        partial(_encode_chunk, map_chunk), chunks, [writers[chunk.sample] for chunk in chunks]
    )

    def append_chunks() -> Generator[Any]:
        with closing(encoded):
            for sample, sample_chunks in groupby(chunks, lambda chunk: chunk.sample):
                with writers[sample].open(paths[sample]) as append:
                    yield from _append_each(append, islice(encoded, len(list(sample_chunks))))

    return reduce_in_order(partitions, append_chunks(), reduce_partition)


def _encode_chunk[Summary](
    map_chunk: MapChunk[Summary], chunk: SampleChunk, writer: RowWriter
) -> tuple[object, Summary]:
    results, summary = map_chunk(chunk)
    return writer.encode(chunk.start, chunk.start + chunk.n_rows, results), summary


def _append_each(append: Callable[[Any], object], encoded: Iterator[Any]) -> Generator[Any]:
    for payload, summary in encoded:
        append(payload)
        yield summary


def _write_on_cluster[Summary, Reduced](
    executor: Executor,
    partitions: list[list[SampleChunk]],
    map_chunk: MapChunk[Summary],
    reduce_partition: ReducePartition[Summary, Reduced],
    writers: Sequence[RowWriter],
    paths: Sequence[Path],
) -> Generator[Reduced]:
    """Let the workers write into a temporary directory, and move their finished files into place.

    Every attempt at a task writes under a name of its own, and only the name that comes back
    counts. So a worker that dies, or a task that runs twice, leaves nothing in the results.
    """
    with tempfile.TemporaryDirectory(
        prefix=".writing-", dir=paths[0].parent, ignore_cleanup_errors=True
    ) as directory:
        task = partial(_write_partition, map_chunk, reduce_partition, Path(directory))
        partition_writers = [writers[partition[0].sample] for partition in partitions]
        spills: dict[int, list[Path]] = {}
        for partition, (file, reduced) in zip(
            partitions, executor.map_tasks(task, partitions, partition_writers), strict=True
        ):
            if _is_whole_sample(partition):
                file.replace(paths[partition[0].sample])
            else:
                spills.setdefault(partition[0].sample, []).append(file)
            yield reduced
        joined = executor.map_tasks(
            _join_spills, list(spills.values()), [writers[s] for s in spills]
        )
        for sample, file in zip(spills, joined, strict=True):
            file.replace(paths[sample])


def _is_whole_sample(partition: list[SampleChunk]) -> bool:
    return sum(chunk.n_rows for chunk in partition) == partition[0].part.n_rows


def _write_partition[Summary, Reduced](
    map_chunk: MapChunk[Summary],
    reduce_partition: ReducePartition[Summary, Reduced],
    directory: Path,
    partition: list[SampleChunk],
    writer: RowWriter,
) -> tuple[Path, Reduced]:
    """Write a whole sample's file, or else the spills that `_join_spills` makes one of."""
    if not directory.is_dir():
        raise InputError(
            f"A worker cannot see {directory.parent}. Write the results to storage that all "
            "workers share, under the same path and as the same user."
        )
    path = directory / secrets.token_hex(8)
    encoded = map_chunks(partial(_encode_chunk, map_chunk, writer=writer), partition, 1)
    with writer.open(path) if _is_whole_sample(partition) else _open_spill(path) as append:
        [reduced] = reduce_in_order([partition], _append_each(append, encoded), reduce_partition)
    return path, reduced


@contextmanager
def _open_spill(path: Path) -> Iterator[Callable[[Any], object]]:
    with path.open("wb") as file:
        yield partial(pickle.dump, file=file, protocol=5)


def _join_spills(spills: list[Path], writer: RowWriter) -> Path:
    path = spills[0].with_name(secrets.token_hex(8))
    with writer.open(path) as append:
        for spill in spills:
            with spill.open("rb") as file:  # Only this run's user can write there.
                while file.peek(1):
                    append(pickle.load(file))
    return path
