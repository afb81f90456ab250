"""The commands from start to exit, and `compare` beside exact MMD.

`python -m benchmarks.bench_study ROWS FILES [COLUMNS]` times one `map` of another size.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import somscape
from benchmarks.harness import THREADS, Result, make_mixture, measure_seconds
from somscape.io.fcs.writer import write_fcs
from somscape.io.metadata_table import write_metadata_table


class Usage(NamedTuple):
    seconds: float
    gigabytes: float


def run_command(*arguments: object) -> Usage:
    """Run somscape in a process of its own, and return its time and its peak resident memory."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", _MEASURED, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""},  # As after `pip install`.
    ) as process:
        output, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(errors)
    return Usage(time.perf_counter() - start, int(output.split()[-2]) * 1024 / 1e9)


# getrusage would count this process too, as a child starts from its parent's peak.
_MEASURED = """
import atexit, runpy
atexit.register(lambda: print(*(s for s in open("/proc/self/status") if s.startswith("VmHWM"))))
runpy.run_module("somscape", run_name="__main__")
"""


def measure_median_usage(repeats: int, *arguments: object) -> Usage:
    runs = [run_command(*arguments) for _ in range(repeats)]
    return Usage(*map(statistics.median, zip(*runs, strict=True)))


def write_files(directory: Path, n_rows: int, n_files: int, n_columns: int = 32) -> Path:
    """Write mass cytometry files from one mixture, with a sheet that puts them in two groups."""
    (directory / "files").mkdir(parents=True)
    rng = np.random.default_rng(0)
    centers = rng.normal(2, 1, (20, n_columns)).astype(np.float32)
    channels = [f"X{j + 100}Di" for j in range(n_columns)]
    markers = [f"CD{j + 1}" for j in range(n_columns)]
    names = [f"sample{i:04}.fcs" for i in range(n_files)]
    for name in names:
        rows = rng.standard_normal((n_rows // n_files, n_columns), np.float32)
        rows += 2 * centers[rng.choice(20, len(rows), p=rng.dirichlet(np.full(20, 20.0)))]
        write_fcs(directory / "files" / name, 5 * np.sinh(rows / 2), channels, markers)
    write_metadata_table(
        directory / "sheet.csv", {"file": names, "group": ["ab"[i % 2] for i in range(n_files)]}
    )
    return directory


def read_stage_seconds(study: Path) -> dict[str, float]:
    return json.loads((study / "results" / "run.json").read_text())["seconds"]


def time_map(study: Path, job: str, repeats: int, target: float | None = None) -> Result:
    output = ["-o", study / "results", "--samples", study / "sheet.csv", "--jobs", THREADS]
    usage = measure_median_usage(repeats, "map", study / "files", *output)
    parts = ", ".join(
        f"{stage} {seconds:.1f}" for stage, seconds in read_stage_seconds(study).items()
    )
    note = f"{usage.gigabytes:.2f} GB; {parts}"
    return Result(f"`somscape map`, {job}", usage.seconds, target=target, note=note)


def time_other(job: str, *arguments: object) -> Result:
    usage = run_command(*arguments, "--jobs", THREADS)
    return Result(
        f"`somscape {arguments[0]}`, {job}", usage.seconds, note=f"{usage.gigabytes:.2f} GB"
    )


def time_commands(directory: Path) -> Iterator[Result]:
    yield Result("`somscape --help`", measure_median_usage(5, "--help").seconds, target=0.3)
    small = write_files(directory / "small", 10_000, 1)
    run_command("map", small / "files", "-o", small / "results")  # Compiles, if need be.
    yield time_map(small, "10,000 x 32", 5, target=1.5)
    medium = write_files(directory / "medium", 10**6, 16)
    yield time_map(medium, "1M x 32 in 16 files", 1)
    yield Result("Its report, 32 markers", read_stage_seconds(medium)["report"], target=1)

    large = write_files(directory / "large", 10**7, 16)
    yield time_map(large, "10M x 32 in 16 files", 1, target=10)
    yield time_other("the same", "apply", large / "results", large / "files", "-o", large / "more")
    yield time_other("the same", "compare", large / "results", "--group", "group")

    yield time_other("1M x 32 in 16 files", "compare", medium / "results", "--group", "group")

    wide = write_files(directory / "wide", 200 * 500, 200, 768)
    output = ["-o", wide / "results", "--samples", wide / "sheet.csv", "--clusters", 40]
    run_command("map", wide / "files", *output)
    job = "200 files x 768 columns x 40 clusters"
    yield time_other(job, "compare", wide / "results", "--group", "group")

    many = write_files(directory / "many", 2 * 10**6, 2000)
    yield time_map(many, "2M x 32 in 2,000 files", 1)
    yield time_other("the same", "compare", many / "results", "--group", "group")


def compute_kernel_mean(A: np.ndarray, B: np.ndarray, gamma: float) -> float:
    """Return the mean RBF kernel over all pairs, in float32 blocks that stay in the cache."""
    left = np.c_[2 * gamma * A, -gamma * (A * A).sum(1), np.ones(len(A))].astype(np.float32)
    right = np.c_[B, np.ones(len(B)), -gamma * (B * B).sum(1)].astype(np.float32).T.copy()
    total = 0.0
    for start in range(0, len(A), 64):
        block = left[start : start + 64] @ right
        total += float(np.exp(block, out=block).sum())
    return total / (len(A) * len(B))


def time_exact_mmd() -> Iterator[Result]:
    n_samples, n_rows = 16, 50_000
    rows = make_mixture(n_samples * n_rows, 32).reshape(n_samples, n_rows, 32)
    rows[1::2] += 0.3
    samples = {f"s{i}": sample for i, sample in enumerate(rows)}
    options = {"groups": ["a", "b"] * 8, "n_jobs": THREADS}
    result = somscape.compare(samples, **options)

    start, (A, B), gamma = time.perf_counter(), rows[:2], result.atlas._state.gamma
    within = (compute_kernel_mean(A, A, gamma) + compute_kernel_mean(B, B, gamma)) * n_rows - 2
    exact = np.sqrt(within / (n_rows - 1) - 2 * compute_kernel_mean(A, B, gamma))
    one_pair, n_pairs = time.perf_counter() - start, n_samples * (n_samples - 1) // 2
    all_pairs, sharing = one_pair * n_pairs, one_pair / 3 * (n_pairs + n_samples)
    error = result.distances[0, 1] / exact - 1
    assert abs(error) < 0.02
    peer = "exact MMD in NumPy, one pair x 120"
    for job, atlas in (("fitting its atlas", None), ("on a fitted atlas", result.atlas)):
        seconds = measure_seconds(
            lambda atlas=atlas: somscape.compare(samples, atlas, **options), 5, False
        )
        note = (
            f"distance off by {error:+.2%}; {sharing / seconds:,.0f}x if the peer computes each "
            "sample's own term once"
        )
        yield Result(f"`compare`, 16 x 50k x 32, {job}", seconds, peer, all_pairs, 1000, note)

    for size in (100, 10_000):
        few = {name: sample[: size // 4] for name, sample in list(samples.items())[:4]}
        seconds = measure_seconds(lambda few=few: somscape.compare(few, n_jobs=THREADS))
        yield Result(f"`compare`, {size:,} rows in 4 samples", seconds)


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as directory:
        yield from time_commands(Path(directory))
    yield from time_exact_mmd()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        sizes = [int(argument) for argument in sys.argv[1:]]
        print(time_map(write_files(Path(temporary_directory), *sizes), " x ".join(sys.argv[1:]), 1))
