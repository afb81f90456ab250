"""The thread executor, choosing a source's executor, and grouping chunks into partitions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from somscape._data.executor import Executor, Results
from somscape._data.source import Chunk, Source
from somscape._parallel.threads import map_chunks, resolve_thread_count

PARTITION_ROWS = 2**20
_MAX_REDUCTION_THREADS = 12


@dataclass(frozen=True)
class ThreadExecutor(Executor):
    """Maps on the thread pool, and reduces on the calling thread. `n_jobs=1` starts no thread."""

    n_jobs: int | None = -1

    def map[Result](
        self, function: Callable[..., Result], chunks: Sequence[Any], /, *extras: Sequence[Any]
    ) -> Results[Result]:
        return self.map_tasks(function, chunks, *extras)

    def map_tasks[Result](
        self, function: Callable[..., Result], *arguments: Sequence[Any]
    ) -> Results[Result]:
        calls = list(zip(*arguments, strict=True))
        return map_chunks(lambda call: function(*call), calls, self.n_jobs)


def get_executor(source: Source, n_jobs: int | None = -1) -> Executor:
    return source.executor or ThreadExecutor(n_jobs)


def get_reduction_executor(source: Source, n_jobs: int | None = -1) -> Executor:
    """Like `get_executor`, but cap "all cores": each thread holds tens of megabytes in flight."""
    if n_jobs == -1:
        n_jobs = min(resolve_thread_count(n_jobs), _MAX_REDUCTION_THREADS)
    return get_executor(source, n_jobs)


def make_partitions[Item: Chunk](
    chunks: Sequence[Item], max_rows: int = PARTITION_ROWS
) -> list[list[Item]]:
    """Group consecutive chunks of one sample, with up to `max_rows` rows in each group."""
    partitions: list[list[Item]] = []
    for chunk in chunks:
        first = partitions[-1][0] if partitions else None
        stop = chunk.start + chunk.n_rows
        if first and first.sample == chunk.sample and stop - first.start <= max_rows:
            partitions[-1].append(chunk)
        else:
            partitions.append([chunk])
    return partitions
