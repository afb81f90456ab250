"""Dask, on worker processes that these tests start and that listen on 127.0.0.1 alone."""

import os
import signal
import socket
from contextlib import contextmanager, suppress
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import somscape
from somscape import Atlas, InputError, read
from somscape._data.results import ResultSchema
from somscape._parallel import distributed as distributed
from somscape._parallel.distributed import connect_cluster
from somscape.io.fcs.writer import write_fcs
from somscape.io.formats import create_row_writer
from somscape.io.writers import write_rows
from somscape.workflows.progress import ProgressTracker
from somscape.workflows.study import OutputOptions, map_files

CHANNELS = ["A", "B", "C"]


@contextmanager
def start_cluster(n_workers):
    with LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        yield cluster


@contextmanager
def use_cluster(dataset, scheduler):
    with connect_cluster(scheduler, [part.path for part in dataset.parts]) as executor:
        yield dataset.with_executor(executor)


@pytest.fixture(scope="module")
def client():
    with start_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def make_blobs(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    return np.float32(9 * np.eye(3)[rng.integers(3, size=n_rows)] + rng.normal(size=(n_rows, 3)))


@pytest.fixture
def dataset(tmp_path):
    (directory := tmp_path / "files").mkdir()
    tables = [pd.DataFrame(make_blobs(1500, seed), columns=CHANNELS) for seed in range(8)]
    for number, table in enumerate(tables[:4]):
        table.to_parquet(directory / f"{number}.parquet")
    tables[4].to_csv(directory / "plain.csv")
    tables[5].to_csv(directory / "packed.csv.gz")
    tables[6][:100].to_excel(directory / "book.xlsx")
    write_fcs(directory / "events.fcs", tables[7].to_numpy(), CHANNELS)
    return read(sorted(directory.iterdir()))


def run_map(dataset, directory, **options):
    atlas = Atlas(n_landmarks=30, preprocessor=somscape.Preprocessor(transformation="none"))
    map_files(atlas, dataset, OutputOptions(directory), fit=True, **options)
    files = [path for path in directory.rglob("*") if path.name not in ("run.json", "report.html")]
    return {path.relative_to(directory): path.is_dir() or path.read_bytes() for path in files}


def test_collections_fit_as_their_values_do_and_give_lazy_results(client):
    X = make_blobs(3000)
    frame = pd.DataFrame(X, columns=CHANNELS, index=np.arange(3000) * 2).assign(name="x")
    pairs = [(X, da.from_array(X, chunks=((1000, 0, 2000), 2))), (frame, dd.from_pandas(frame, 3))]
    for in_memory, lazy in pairs:
        expected = Atlas(n_landmarks=30).fit(in_memory)
        with client.as_current():
            atlas = Atlas(n_landmarks=30).fit(lazy)
        results = [atlas.transform(lazy), atlas.predict(lazy), atlas.annotate(lazy)]

        assert_array_equal(atlas.landmarks_, expected.landmarks_)
        assert list(map(type, results)) == [da.Array, da.Array, dd.DataFrame]
        positions, clusters, table = (client.compute(result, sync=True) for result in results)
        assert_array_equal(positions, expected.transform(in_memory))
        assert_array_equal(clusters, expected.predict(in_memory))
        assert_frame_equal(table, expected.annotate(in_memory))


def test_wrong_columns_are_refused_before_anything_is_computed():
    atlas = Atlas(n_landmarks=10).fit(make_blobs(200))
    with pytest.raises(InputError):
        atlas.transform(da.ones((10, 4)))
    with pytest.raises(InputError, match="two dimensions"):
        atlas.transform(da.ones(10))


@pytest.mark.parametrize("name", ["OnlineKMeans", "SOM", "NoveltyDetector"])
def test_the_other_estimators_take_collections(name):
    model = getattr(somscape, name)()
    X = make_blobs(2000)
    lazy = da.from_array(X, chunks=700)
    assert_array_equal(model.fit(lazy).predict(lazy).compute(), model.predict(X))


@pytest.mark.parametrize("fault", ["version", "files"])
def test_a_worker_that_cannot_help_is_named(fault, client, dataset):
    def replace_attribute(name, value):
        module = __import__(name.split(".")[0])
        before = getattr(module, name.split(".")[1])
        setattr(module, name.split(".")[1], value)
        return before

    name, value, message = {
        "version": ("somscape.__version__", "0.0.1", r"has somscape 0\.0\.1"),
        "files": ("os.access", lambda path, mode: False, r"lacks .*0\.parquet"),
    }[fault]
    worker = min(client.nthreads())
    before = client.run(replace_attribute, name, value, workers=[worker])[worker]
    try:
        with (
            pytest.raises(InputError, match=f"{worker} {message}"),
            use_cluster(dataset, client),
        ):
            pass
    finally:
        client.run(replace_attribute, name, before, workers=[worker])


def test_no_scheduler_and_no_workers(dataset, monkeypatch):
    monkeypatch.setattr(distributed, "TIMEOUT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with (
            pytest.raises(InputError, match=f"responds at {address}"),
            use_cluster(dataset, address),
        ):
            pass
    with pytest.raises(InputError, match="must be an address"), use_cluster(dataset, ""):
        pass
    with (
        start_cluster(0) as idle,
        Client(idle, set_as_default=False) as client,
        pytest.raises(InputError, match="no workers"),
        use_cluster(dataset, client),
    ):
        pass


def test_a_workers_input_error_comes_back(client, dataset):
    with (
        use_cluster(dataset, client) as remote,
        pytest.raises(InputError, match="no column 'Z'"),
    ):
        list(remote.executor.map(lambda chunk: chunk.read_matrix(["Z"]), remote.get_chunks()))


def test_map_gives_the_same_bytes_though_a_worker_is_killed(client, dataset, tmp_path):
    expected = run_map(dataset, tmp_path / "local")
    address = client.scheduler.address
    assert run_map(dataset, tmp_path / "whole", scheduler=address) == expected

    victims = [min(client.run(os.getpid).values())]

    def kill_once(title, done, total):
        if done and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    assert (
        run_map(dataset, tmp_path / "hurt", scheduler=address, progress=ProgressTracker(kill_once))
        == expected
    )
    assert not victims


def test_a_worker_that_dies_within_a_large_file_leaves_no_trace(client, tmp_path):
    def compute(chunk, crash_flag=None):
        if crash_flag and chunk.start == 3 * 65536:
            with suppress(FileNotFoundError):
                crash_flag.unlink()
                os._exit(1)
        results = ResultSchema(n_clusters=1).make_missing(chunk.n_rows)
        return results | {"map_x": chunk.read_matrix(["x0"])[:, 0]}, 1

    def write(dataset, name, compute):
        writers = [create_row_writer(dataset.parts[0], ResultSchema(n_clusters=1), "parquet")]
        paths = [tmp_path / name]
        return list(
            write_rows(dataset, compute, lambda _, ones: sum(ones), writers, paths, 2, 2**17)
        )

    np.save(tmp_path / "in.npy", make_blobs(300_000))
    (crash_flag := tmp_path / "fuse").touch()
    dataset = read(tmp_path / "in.npy")
    client.wait_for_workers(2)
    with use_cluster(dataset, client) as remote:
        assert (
            write(remote, "far", partial(compute, crash_flag=crash_flag))
            == write(dataset, "near", compute)
            == [2, 2, 1]
        )

    assert (tmp_path / "far").read_bytes() == (tmp_path / "near").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"in.npy", "far", "near"}


def test_workers_delete_their_copies_of_the_inputs(client, tmp_path):
    pd.DataFrame(make_blobs(50)).add_prefix("m").to_csv(tmp_path / "a.csv.gz", index=False)
    with use_cluster(read(tmp_path / "a.csv.gz"), client) as dataset:
        [path] = dataset.executor.map(
            lambda chunk: chunk.part.copy.get_path(), dataset.get_chunks()
        )
        assert path.exists()
    assert not path.exists()
