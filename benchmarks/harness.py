"""What every benchmark shares: the clock, the data and a row of the table."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

THREADS = 2


@dataclass(frozen=True)
class Result:
    """One row of the table.

    With a peer, `target` is the minimum ratio of its time to ours; without, the maximum seconds.
    """

    job: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    target: float | None = None
    note: str = ""


def measure_seconds(call: Callable[[], object], repeats: int = 5, warm_up: bool = True) -> float:
    """Return the median seconds of a call."""
    if warm_up:
        call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_interleaved(*calls: Callable[[], object], repeats: int = 5) -> list[float]:
    """Return each call's median seconds, interleaved so that system load affects all equally."""
    times = [[measure_seconds(call, 1) for call in calls] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def make_mixture(n_rows: int, n_columns: int, n_groups: int = 20, seed: int = 0) -> np.ndarray:
    """Return float32 rows from Gaussians of unit variance whose centers have a variance of 4."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, 2, (n_groups, n_columns)).astype(np.float32)
    rows = rng.standard_normal((n_rows, n_columns), dtype=np.float32)
    rows += centers[rng.integers(n_groups, size=n_rows)]
    return rows


def get_data_directory() -> Path | None:
    """Return the directory of public data sets, if SOMSCAPE_TEST_DATA names one."""
    directory = os.environ.get("SOMSCAPE_TEST_DATA")
    return Path(directory) if directory else None
