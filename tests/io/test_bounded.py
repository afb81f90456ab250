"""Files and memory-mapped arrays go through every estimator in pieces, from any thread."""

import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import somscape
from somscape import read

X = np.random.default_rng(0).normal(size=(3000, 4)).astype(np.float32)
MODELS = {
    "Atlas": lambda: somscape.Atlas(n_landmarks=16),
    "OnlineKMeans": lambda: somscape.OnlineKMeans(4),
    "SOM": lambda: somscape.SOM((2, 2)),
    "NoveltyDetector": lambda: somscape.NoveltyDetector(),
}


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """A file of 384 MB, more than the largest sample that a fit draws, and sparse on disk."""
    path = tmp_path_factory.mktemp("large") / "rows.npy"
    matrix = np.lib.format.open_memmap(path, "w+", np.float32, (3_000_000, 32))
    matrix[:20_000, :4] = np.resize(X, (20_000, 4))
    yield path
    path.unlink()


@pytest.mark.parametrize("opener", [read, lambda path: np.load(path, "r")], ids=["read", "memmap"])
@pytest.mark.parametrize("name", MODELS)
def test_no_estimator_loads_its_input_whole(name, opener, large_file):
    tracemalloc.start()
    try:
        data = opener(large_file)
        assert len(MODELS[name]().set_params(n_jobs=2).fit(data).predict(data)) == 3_000_000
        assert tracemalloc.get_traced_memory()[1] < 0.7 * large_file.stat().st_size
    finally:
        tracemalloc.stop()


def test_many_files_hold_no_handle_and_little_memory(tmp_path):
    table = pd.DataFrame(X[:20]).add_prefix("m")
    for index in range(40):
        table.to_csv(tmp_path / f"a{index}.csv.gz", index=False)
        table.to_parquet(tmp_path / f"b{index}.parquet")
    read(tmp_path / "b0.parquet").to_numpy()
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    dataset = read(tmp_path)
    blocks = [chunk.read_matrix(dataset.common) for chunk in dataset.get_chunks()]

    assert len(blocks) == 80
    assert len(os.listdir("/dev/fd")) <= before + 4  # noqa: PTH208
    assert len(pickle.dumps(dataset.get_chunks()[-1])) < 3000


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("pool_type", ["threads", "fork", "spawn"])
def test_one_dataset_from_several_threads_or_processes(pool_type, tmp_path):
    table = pd.DataFrame(np.tile(X, (30, 1))).add_prefix("m")
    table.to_parquet(tmp_path / "a.parquet")
    table[:500].to_csv(tmp_path / "b.csv.gz", index=False)
    dataset = read(tmp_path)
    atlas = MODELS["Atlas"]().fit(dataset)
    expected = atlas.transform(dataset)
    dataset.get_chunks()[0].read_matrix(
        dataset.common
    )  # Leaves a file open, part of the pool_type through.

    pool = (
        ThreadPoolExecutor(3)
        if pool_type == "threads"
        else ProcessPoolExecutor(1, multiprocessing.get_context(pool_type))
    )
    with pool:
        for positions in pool.map(atlas.transform, [dataset] * 3, timeout=200):
            assert_array_equal(positions, expected)
    assert_array_equal(atlas.transform(dataset), expected)
