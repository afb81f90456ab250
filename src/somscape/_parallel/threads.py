"""The shared thread pool, and mapping and reducing chunks on it."""

import functools
import itertools
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from somscape._base.errors import InputError
from somscape._compute.blas import single_threaded_blas


class _ThreadState(threading.local):
    #: The most threads that a call from this thread may use. A pool worker's calls run serially.
    max_threads: int | None = None


_state = _ThreadState()


def resolve_thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: -1 is every core that the process may use, -2 all but one, None one."""
    if n_jobs is None:
        return 1
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise InputError(f"n_jobs must be a number of threads, or -1 for all; got {n_jobs!r}.")
    count = int(n_jobs) if n_jobs > 0 else max(_count_usable_cores() + 1 + int(n_jobs), 1)
    return min(count, _state.max_threads or count)


@contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """Cap every `n_jobs` that this thread resolves within the block, defaults included."""
    previous, _state.max_threads = _state.max_threads, resolve_thread_count(n_jobs)
    try:
        yield
    finally:
        _state.max_threads = previous


@functools.cache
def _count_usable_cores() -> int:
    from joblib import cpu_count  # It respects affinity masks and container quotas.

    return cpu_count()


@functools.cache
def _get_pool(n_threads: int) -> ThreadPoolExecutor:
    def initialize_worker() -> None:
        _state.max_threads = 1

    return ThreadPoolExecutor(n_threads, "somscape", initialize_worker)


if hasattr(os, "register_at_fork"):  # A forked child inherits the pools but not their threads.
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
    os.register_at_fork(after_in_child=_count_usable_cores.cache_clear)


def map_chunks[Item, Result](
    function: Callable[[Item], Result], chunks: Iterable[Item], n_jobs: int | None = -1
) -> Generator[Result]:
    """Yield `function(chunk)` in order, with a few chunks in flight.

    A nested call runs on its worker. When the generator fails or is closed, pending chunks are
    canceled and running ones finish first.
    """
    n_threads = resolve_thread_count(n_jobs)
    remaining = iter(chunks)
    first = list(itertools.islice(remaining, 2))
    with single_threaded_blas():
        if n_threads == 1 or len(first) < 2:
            yield from map(function, itertools.chain(first, remaining))
            return
        pool = _get_pool(n_threads)
        pending: deque[Future[Result]] = deque()
        try:
            for chunk in itertools.chain(first, remaining):
                pending.append(pool.submit(function, chunk))
                if len(pending) > 2 * n_threads:
                    yield pending[0].result()
                    pending.popleft()
            while pending:
                yield pending[0].result()
                pending.popleft()
        finally:
            wait([future for future in pending if not future.cancel()])


def run_chunks[Item](
    function: Callable[[Item], object], chunks: list[Item], n_jobs: int | None = -1
) -> None:
    """Call a compiled `function` that writes its own results, with less overhead than a map.

    The calling thread works too, and each thread takes the next chunk when it is idle.
    """
    n_threads = resolve_thread_count(n_jobs)
    queue = deque(chunks)

    def drain_queue() -> None:
        try:
            while True:
                try:
                    chunk = queue.popleft()
                except IndexError:
                    return
                function(chunk)
        finally:
            queue.clear()

    worker_count = min(n_threads, len(chunks)) - 1
    futures = [_get_pool(n_threads).submit(drain_queue) for _ in range(worker_count)]
    try:
        drain_queue()
    finally:
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error


def reduce_chunks[Item, Result](
    function: Callable[[Item], Result], chunks: Iterable[Item], n_jobs: int | None = -1
) -> Result:
    """Sum, in order, the results of one or more chunks. Tuples are summed elementwise."""

    def add(a: Any, b: Any) -> Any:
        return tuple(map(operator.add, a, b, strict=True)) if isinstance(a, tuple) else a + b

    return functools.reduce(add, map_chunks(function, chunks, n_jobs))
