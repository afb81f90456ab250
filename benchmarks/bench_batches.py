"""`BatchCorrector`'s fit and transform, beside harmonypy and cycombinepy, each timed once."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Result, make_mixture, measure_seconds
from benchmarks.quality.batches import (
    correct_with_cycombine,
    correct_with_harmony,
    correct_with_somscape,
)


def make_batches(
    n_rows: int, n_columns: int, n_batches: int, n_groups: int = 20
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    batches = np.arange(n_rows) * n_batches // n_rows
    shifts = rng.normal(0, 0.5, (n_batches, n_columns)).astype(np.float32)
    return make_mixture(n_rows, n_columns, n_groups) + shifts[batches], batches


def _time_beside(
    peer: str, correct: Callable[..., np.ndarray], target: float, n_groups: int = 20
) -> Result:
    X, batches = make_batches(1_000_000, 32, 10, n_groups)
    seconds = measure_seconds(partial(correct_with_somscape, X, batches), 3)
    correct(X[::50], batches[::50])
    peer_seconds = measure_seconds(partial(correct, X, batches), 1, warm_up=False)
    return Result("`BatchCorrector`, 1M x 32 in 10 batches", seconds, peer, peer_seconds, target)


def time_harmony() -> Iterator[Result]:
    yield _time_beside("harmonypy", correct_with_harmony, 10)


def time_cycombine() -> Iterator[Result]:
    # Its SOM fails if a node is empty, as happens between separated groups.
    yield _time_beside("cycombinepy", correct_with_cycombine, 50, n_groups=1)


def time_other_inputs() -> Iterator[Result]:
    for shape in (1_000_000, 32, 10), (5000, 20, 3), (200_000, 50, 100), (50_000, 384, 4):
        call = partial(correct_with_somscape, *make_batches(*shape))
        yield Result(
            "`BatchCorrector`, {:,} x {} in {} batches".format(*shape), measure_seconds(call, 1)
        )


def run() -> Iterator[Result]:
    for part in time_harmony, time_cycombine, time_other_inputs:
        yield from part()
