"""Reading tables beside their libraries' whole-file reads, and writing rows in each format."""

import tempfile
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from pyarrow import csv

import somscape
from benchmarks.generated import write_file
from benchmarks.harness import THREADS, Result, measure_seconds
from somscape._data.results import ResultSchema
from somscape._parallel.threads import map_chunks
from somscape.io.dataset import Dataset, SampleChunk
from somscape.io.formats import create_row_writer
from somscape.io.writers import write_rows

_TARGET_RATIO = round(1 / 1.2, 2)
_SCHEMA = ResultSchema(n_clusters=20)


def load_matrix(path: Path) -> np.ndarray:
    return somscape.read(path).to_numpy(n_jobs=THREADS)


def read_chunks(path: Path) -> None:
    dataset = somscape.read(path)
    deque(
        map_chunks(lambda chunk: chunk.read_matrix(dataset.common), dataset.get_chunks(), THREADS),
        0,
    )


def compare_with_arrow(path: Path, n_rows: int, n_columns: int) -> Iterator[Result]:
    read_peer = csv.read_csv if path.suffix == ".csv" else pq.read_table
    np.testing.assert_allclose(
        load_matrix(write_file(path, n_rows, n_columns))[:, -1], read_peer(path)[-1]
    )
    peer = measure_seconds(partial(read_peer, path))
    shape, target = (
        f"{n_rows:,} x {n_columns} {path.suffix}",
        _TARGET_RATIO if n_rows > 10**4 else None,
    )
    yield Result(
        f"`read().to_numpy()`, {shape}",
        measure_seconds(partial(load_matrix, path)),
        "PyArrow",
        peer,
        target,
    )
    if (n_rows, n_columns) == (10**6, 32):
        job = f"The same as matrices of rows, by the chunk, {shape}"
        yield Result(job, measure_seconds(partial(read_chunks, path)), "PyArrow", peer, target)


def time_other_formats(directory: Path) -> Iterator[Result]:
    import anndata

    peers: dict[str, Any] = {"npy": np.load, "h5ad": anndata.read_h5ad}
    for format, read_peer in peers.items():
        path = write_file(directory / f"rows.{format}", 10**6)
        seconds, peer = (
            measure_seconds(partial(load_matrix, path)),
            measure_seconds(partial(read_peer, path)),
        )
        yield Result(
            f"`read().to_numpy()`, 1,000,000 x 32 .{format}", seconds, read_peer.__name__, peer
        )

    table = pd.DataFrame(load_matrix(write_file(directory / "rows.npy", 10**4))).add_prefix("m")
    table.to_excel(book := directory / "rows.xlsx", index=False)
    peer = measure_seconds(partial(pd.read_excel, book, engine="calamine"), 3)
    yield Result(
        "`read().to_numpy()`, 10,000 x 32 .xlsx",
        measure_seconds(partial(load_matrix, book), 3),
        "pandas",
        peer,
    )

    table = pd.concat([table] * 20)
    table.to_csv(localized := directory / "german.csv", sep=";", decimal=",", index=False)
    options = csv.ParseOptions(delimiter=";"), csv.ConvertOptions(decimal_point=",")
    peer = measure_seconds(partial(csv.read_csv, localized, None, *options))
    job = "`read().to_numpy()`, 200,000 x 32 .csv with decimal commas"
    yield Result(
        job, measure_seconds(partial(load_matrix, localized)), "PyArrow", peer, _TARGET_RATIO
    )


def make_results(chunk: SampleChunk) -> tuple[dict[str, np.ndarray], None]:
    rng = np.random.default_rng(chunk.start)
    indices = {
        name: rng.integers(20, size=chunk.n_rows, dtype=np.int32)
        for name in ("landmark", "cluster")
    }
    return {name: rng.random(chunk.n_rows, np.float32) for name in _SCHEMA.names} | indices, None


def write_output(dataset: Dataset, format: str | None, path: Path) -> None:
    writers = [create_row_writer(dataset.parts[0], _SCHEMA, format)]
    deque(write_rows(dataset, make_results, lambda *_: None, writers, [path], THREADS), 0)


def time_writers(directory: Path) -> Iterator[Result]:
    for source, formats in ("csv", [None]), ("parquet", [None, "csv", "h5ad"]), ("npy", [None]):
        dataset = somscape.read(write_file(directory / f"rows.{source}", 10**6))
        for format in formats:
            seconds = measure_seconds(
                partial(write_output, dataset, format, directory / "written"), 3, warm_up=False
            )
            yield Result(
                f"Writing 1,000,000 x 32 .{source} with results as .{format or source}", seconds
            )


def time_with_results() -> Iterator[Result]:
    import anndata

    for n_rows in 100, 10**4, 10**6:
        adata = anndata.AnnData(np.zeros((n_rows, 32), np.float32))
        results = pd.DataFrame(dict.fromkeys(_SCHEMA.names, 0), index=adata.obs_names)
        yield Result(
            f"`with_results`, {n_rows:,} rows",
            measure_seconds(partial(somscape.with_results, adata, results)),
        )


def run() -> Iterator[Result]:
    shapes = [(1, 32), (100, 32), (10**4, 32), (10**6, 32), (10**6, 3), (50_000, 384)]
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for format in "csv", "parquet":
            for shape in shapes:
                yield from compare_with_arrow(directory / f"rows.{format}", *shape)
        yield from time_other_formats(directory)
        yield from time_writers(directory)
    yield from time_with_results()
