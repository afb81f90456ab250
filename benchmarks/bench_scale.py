"""`somscape map` as its input grows, in each format and on Dask: time by stage, and peak memory.

SOMSCAPE_BENCH_HUGE=1 adds 100 million rows, which need 30 GB in the temporary folder.
`python -m benchmarks.bench_scale FORMAT ROWS [FILES [COLUMNS [OPTION...]]]` times one other run.
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench_study import run_command
from benchmarks.generated import write_directory
from benchmarks.harness import THREADS, Result

_CORES, _BILLION = 256, 10**9


def time_map(files: Path, job: str, *options: object, target: float | None = None) -> Result:
    with tempfile.TemporaryDirectory(dir=files.parent) as results:
        usage = run_command("map", files, "-o", results, "--jobs", THREADS, *options)
        stages = json.loads((Path(results) / "run.json").read_text())["seconds"]
    parts = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in stages.items())
    return Result(job, usage.seconds, target=target, note=f"{usage.gigabytes:.2f} GB; {parts}")


def measure(kind: str, n_rows: int, n_files: int = 1, n_columns: int = 32, *options: str) -> Result:
    job = f"`map`, {n_rows / 1e6:g}M x {n_columns} in {n_files:,} .{kind} {' '.join(options)}"
    target = 10 if (kind, n_rows, n_columns, options) == ("fcs", 10**7, 32, ()) else None
    with tempfile.TemporaryDirectory() as temporary_directory:
        files = write_directory(
            Path(temporary_directory) / "files", kind, n_rows, n_files, n_columns
        )
        return time_map(files, job.strip(), *options, target=target)


class Cost(NamedTuple):
    """Processor seconds that one process must spend, those that workers share, and bytes sent."""

    serial: float
    shared: float
    moved: float


def read_costs(client: Any) -> Cost:
    import psutil

    commands = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(
        commands.ru_utime + commands.ru_stime + time.process_time(),  # The scheduler runs here.
        sum(client.run(time.process_time).values()),
        psutil.net_io_counters(pernic=True)["lo"].bytes_sent,
    )


def measure_costs(client: Any, call: Callable[[], Any]) -> tuple[Any, Cost]:
    before, result = read_costs(client), call()
    return result, Cost(*(b - a for a, b in zip(before, read_costs(client), strict=True)))


def time_dask(directory: Path) -> Iterator[Result]:
    from distributed import Client, LocalCluster

    sizes, n_files = (2 * 10**6, 10**7), (4, 20)
    small, large = (
        write_directory(directory / str(n), "fcs", n, k)
        for n, k in zip(sizes, n_files, strict=True)
    )
    job = f"`map`, 10M x 32 in {n_files[1]} .fcs"
    threaded = time_map(large, job, target=25)
    yield threaded
    options = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(n_workers=THREADS, **options) as cluster, Client(cluster) as client:
        remote = ["--scheduler", cluster.scheduler_address]
        run_command(
            "map", small, "-o", directory / "model", *remote
        )  # The workers load their libraries.
        spread, whole = measure_costs(client, lambda: time_map(large, job, *remote))
        # The fit's sample has stopped growing by 10M rows, so further rows cost what `apply` does.
        low, high = (
            measure_costs(
                client,
                partial(
                    run_command,
                    "apply",
                    directory / "model",
                    files,
                    "-o",
                    directory / "more",
                    *remote,
                ),
            )[1]
            for files in (small, large)
        )
    note = f"{spread.note}; {whole.moved / 1e6:.0f} MB sent"
    yield Result(
        f"{job}, on two Dask workers", spread.seconds, "threads", threaded.seconds, 0.8, note
    )

    steps = (_BILLION - sizes[1]) / (sizes[1] - sizes[0])
    far = Cost(*(c + steps * max(b - a, 0) for a, b, c in zip(low, high, whole, strict=True)))
    note = (
        f"not measured: {far.serial:.0f} s serial + {far.shared:.0f} s / {_CORES}, with "
        f"{far.moved / 1e9:.1f} GB sent; storage is taken to keep up"
    )
    job = f"ESTIMATE from 2M and 10M rows: a billion x 32 in 2,000 .fcs on {_CORES} cores"
    yield Result(job, far.serial + far.shared / _CORES, note=note)


def run() -> Iterator[Result]:
    measure("fcs", 10**4)  # Compiles, if need be.
    for n_rows in (10**6, 10**7, 10**8)[: 3 if os.environ.get("SOMSCAPE_BENCH_HUGE") else 2]:
        yield measure("fcs", n_rows)
    for kind in "parquet", "npy", "h5ad", "csv":
        yield measure(kind, 3 * 10**6)
    with tempfile.TemporaryDirectory() as directory:
        yield from time_dask(Path(directory))


if __name__ == "__main__":
    print(measure(sys.argv[1], *map(int, sys.argv[2:5]), *sys.argv[5:]))
