"""The interface of whatever runs a function on chunks: threads, or a Dask cluster."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

#: Results in submission order. Closing it cancels pending work and waits for running work.
type Results[Result] = Generator[Result]


class Executor(ABC):
    """Runs functions, which must be picklable and return their results, as they may run remotely.

    Results arrive in submission order, so they do not depend on the number of workers.
    """

    is_remote = False

    @abstractmethod
    def map[Result](
        self, function: Callable[..., Result], chunks: Sequence[Any], /, *extras: Sequence[Any]
    ) -> Results[Result]:
        """Yield `function(chunk, *extra)` for each chunk. One task may process several chunks."""

    def map_tasks[Result](
        self, function: Callable[..., Result], *arguments: Sequence[Any]
    ) -> Results[Result]:
        """Like the built-in `map`, with one task for each call."""
        yield from map(function, *arguments, strict=True)

    def reduce[Item, Mapped, Reduced](
        self,
        map_chunk: Callable[[Item], Mapped],
        reduce_partition: Callable[[list[Item], Iterator[Mapped]], Reduced],
        partitions: Sequence[list[Item]],
    ) -> Results[Reduced]:
        """Yield `reduce_partition(partition, map(map_chunk, partition))` for each partition."""
        chunks = [chunk for partition in partitions for chunk in partition]
        return reduce_in_order(partitions, self.map(map_chunk, chunks), reduce_partition)


def reduce_in_order[Item, Mapped, Reduced](
    partitions: Sequence[list[Item]],
    mapped: Results[Mapped],
    reduce_partition: Callable[[list[Item], Iterator[Mapped]], Reduced],
) -> Results[Reduced]:
    """Reduce each partition's items of `mapped`, which is closed at the end."""
    with closing(mapped):
        for partition in partitions:
            items = islice(mapped, len(partition))
            reduced = reduce_partition(partition, items)
            deque(items, maxlen=0)
            yield reduced
        deque(mapped, maxlen=0)
