"""Processing files on the workers of a Dask cluster that shares their storage."""

import os
import pickle
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from somscape._base.errors import InputError
from somscape._base.extras import require_extra
from somscape._base.version import __version__
from somscape._data.executor import Executor, Results
from somscape._parallel.executor import PARTITION_ROWS, ThreadExecutor
from somscape._parallel.threads import limit_threads
from somscape._parallel.worker_cache import clear_worker_cache

if TYPE_CHECKING:
    from distributed import Client, Future

#: How long to wait for the scheduler to respond, and for the first worker.
TIMEOUT_SECONDS = 15.0
_MAX_TIMEOUTS_WITHOUT_WORKERS = 8


@contextmanager
def connect_cluster(scheduler: str | Client, paths: Iterable[Path]) -> Iterator[Executor]:
    """Yield an executor for the address of a Dask scheduler, or for a client, which stays open.

    Ensures: every worker has this version of somscape and can read `paths`, else an `InputError`.
    """
    require_extra("dask", "distributed", "a Dask cluster")
    from distributed import Client

    client = scheduler if isinstance(scheduler, Client) else _create_client(scheduler)
    try:
        _check_workers(client, paths)
        yield ClusterExecutor(client)
    finally:
        with suppress(Exception):  # A lost cluster must not hide the run's own result or error.
            client.run(clear_worker_cache, on_error="ignore", callback_timeout=TIMEOUT_SECONDS)
        if client is not scheduler:
            client.close()


def _create_client(address: str) -> Client:
    from distributed import Client

    if not isinstance(address, str) or not address.strip():  # Dask would start its own cluster.
        raise InputError(f"The scheduler must be an address, as tcp://HOST:8786; got {address!r}.")
    try:
        return Client(address, timeout=TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler responds at {address}: {error}. Check the address, which looks "
            "like tcp://HOST:8786, and that the scheduler is running."
        ) from error


def _check_workers(client: Client, paths: Iterable[Path]) -> None:
    def inspect_worker(sizes: dict[str, int]) -> tuple[str | None, list[str]]:
        # Nested, so that it is pickled by value and also runs where somscape is not installed.
        from importlib import import_module, util

        version = import_module("somscape").__version__ if util.find_spec("somscape") else None
        actual = {path: Path(path).stat().st_size for path in sizes if os.access(path, os.R_OK)}
        return version, [path for path, size in sizes.items() if actual.get(path) != size]

    try:
        client.wait_for_workers(1, timeout=TIMEOUT_SECONDS)
    except TimeoutError:
        raise _make_no_workers_error(client) from None
    sizes = {str(path): path.stat().st_size for path in paths}
    for worker, (version, missing) in client.run(inspect_worker, sizes).items():
        if version != __version__:
            installed = f"somscape {version}" if version else "no somscape"
            raise InputError(
                f"The worker {worker} has {installed}. Install {__version__} on every worker."
            )
        if missing:
            raise InputError(
                f"The worker {worker} lacks {missing[0]}, or has another file there "
                f"({len(missing)} file(s) in all). Put the files on storage that all workers "
                "share, under one path."
            )


def _make_no_workers_error(client: Client) -> InputError:
    return InputError(f"The Dask scheduler at {client.scheduler.address} has no workers.")


class ClusterExecutor(Executor):
    """Submits groups of consecutive chunks as tasks, with a few in flight per worker thread."""

    is_remote = True

    def __init__(self, client: Client) -> None:
        self.client = client

    def map[Result](
        self, function: Callable[..., Result], chunks: Sequence[Any], /, *extras: Sequence[Any]
    ) -> Results[Result]:
        n_rows = sum(chunk.n_rows for chunk in chunks)
        task_rows = row_count = min(PARTITION_ROWS, n_rows // (2 * self._count_threads()))
        tasks: list[list[tuple]] = []
        for call in zip(chunks, *extras, strict=True):
            if row_count >= task_rows:
                tasks.append([])
                row_count = 0
            tasks[-1].append(call)
            row_count += call[0].n_rows
        return self._submit(function, tasks)

    def map_tasks[Result](
        self, function: Callable[..., Result], *arguments: Sequence[Any]
    ) -> Results[Result]:
        return self._submit(function, [[call] for call in zip(*arguments, strict=True)])

    def reduce[Item, Mapped, Reduced](
        self,
        map_chunk: Callable[[Item], Mapped],
        reduce_partition: Callable[[list[Item], Iterator[Mapped]], Reduced],
        partitions: Sequence[list[Item]],
    ) -> Results[Reduced]:
        """Map and reduce each partition on one worker, so that only its result is transferred."""
        return self.map_tasks(partial(_reduce_locally, map_chunk, reduce_partition), partitions)

    def _count_threads(self) -> int:
        return max(sum(self.client.nthreads().values()), 1)

    def _submit[Result](
        self, function: Callable[..., Result], tasks: list[list[tuple]]
    ) -> Results[Result]:
        from cloudpickle import dumps

        # As bytes, Dask neither hashes the arguments nor searches them for tasks.
        pickled_function, name = dumps(function), f"somscape-{secrets.token_hex(8)}"
        max_pending = 3 * self._count_threads()
        pending: deque[Future] = deque()
        try:
            for index, calls in enumerate(tasks):
                arguments = (__version__, pickled_function, dumps(calls))
                pending.append(
                    self.client.submit(_run_task, *arguments, key=(name, index), priority=-index)
                )
                if len(pending) > max_pending:
                    yield from self._wait_for(pending.popleft())
            while pending:
                yield from self._wait_for(pending.popleft())
        finally:
            if pending and self.client.status == "running":
                self.client.cancel(list(pending))

    def _wait_for(self, future: Future) -> list:
        from distributed import KilledWorker

        timeout_count = 0
        while timeout_count < _MAX_TIMEOUTS_WITHOUT_WORKERS:
            try:
                return future.result(timeout=TIMEOUT_SECONDS)
            except TimeoutError:
                if future.status == "error":  # The task itself timed out, on its storage.
                    raise future.exception() from None
                timeout_count = 0 if self.client.nthreads() else timeout_count + 1
            except KilledWorker as error:
                raise InputError(
                    "One task killed several workers in a row. Give each thread 1 GB of memory."
                ) from error
            except CancelledError as error:
                raise InputError(f"The Dask scheduler was lost during the run: {error}") from error
        raise _make_no_workers_error(self.client)


def _reduce_locally[Item, Mapped, Reduced](
    map_chunk: Callable[[Item], Mapped],
    reduce_partition: Callable[[list[Item], Iterator[Mapped]], Reduced],
    partition: list[Item],
) -> Reduced:
    [reduced] = ThreadExecutor(1).reduce(map_chunk, reduce_partition, [partition])
    return reduced


def _run_task(version: str, function: bytes, calls: bytes) -> list:
    if version != __version__:  # A worker that joined after the check.
        raise InputError(f"A worker has somscape {__version__}. Install {version} on every worker.")
    arguments = zip(*pickle.loads(calls), strict=True)
    with limit_threads(1):  # Dask already runs one task on each of the worker's threads.
        return list(ThreadExecutor(1).map_tasks(pickle.loads(function), *arguments))
