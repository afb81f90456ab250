import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import somscape
from somscape._parallel.threads import map_chunks, reduce_chunks, run_chunks
from tests import reference

X = reference.make_blobs(np.random.default_rng(0), 20_000, 8).astype(np.float32)


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_map_and_reduce_keep_the_order(n_jobs):
    assert list(map_chunks(str, range(50), n_jobs)) == [str(i) for i in range(50)]
    assert reduce_chunks(lambda i: ([i], 1), range(50), n_jobs) == (list(range(50)), 50)


def test_a_map_keeps_few_chunks_in_flight():
    started = []
    results = map_chunks(started.append, range(1000), 2)
    next(results)
    results.close()
    assert len(started) <= 6


def test_a_call_inside_a_call_does_not_wait_for_itself():
    assert reduce_chunks(lambda _: reduce_chunks(abs, range(10), 2), range(10), 2) == 450


@pytest.mark.parametrize("run", [run_chunks, lambda *given: list(map_chunks(*given))])
@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_or_ctrl_c_drops_the_chunks_that_wait(run, stop):
    done = []

    def work(chunk):
        if chunk == 5:
            signal.raise_signal(signal.SIGINT) if stop is KeyboardInterrupt else 1 / 0
        threading.Event().wait(0.002)
        done.append(chunk)

    with pytest.raises(stop):
        run(work, list(range(5000)), 2)
    assert len(done) < 1000


def annotated(_=None):
    return somscape.Atlas(n_landmarks=64, n_jobs=2).fit(X).annotate(X).to_numpy()


def test_callers_on_several_threads_get_the_same():
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(annotated, range(3)))
    assert_array_equal(results, [annotated()] * 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_the_same():
    expected = annotated()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(annotated).get(60), expected)


def test_a_spawned_child_gets_the_same():
    atlas = somscape.Atlas(n_landmarks=64, n_jobs=2).fit(X)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_array_equal(pool.apply_async(atlas.transform, [X]).get(120), atlas.transform(X))
