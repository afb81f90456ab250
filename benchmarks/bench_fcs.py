"""Reading and writing FCS beside FlowIO, and preprocessing beside NumPy and FlowUtils."""

import tempfile
import warnings
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import flowio
import flowutils
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import somscape
from benchmarks.harness import THREADS, Result, get_data_directory, make_mixture, measure_seconds
from somscape._data.results import ResultSchema
from somscape.io.fcs.container import FcsContainer, build_channel_keywords
from somscape.io.fcs.spillover import Spillover
from somscape.io.fcs.text import Keywords
from somscape.io.fcs.writer import FcsWriter, write_fcs

SIZES = (1, 100, 10_000, 1_000_000)
NAMES = [f"FL{j + 1}-A" for j in range(32)]


def read_with_flowio(path: Path) -> np.ndarray:
    """Do the is_comparable job: scale by the keywords, and compensate where there is a matrix."""
    with warnings.catch_warnings(action="ignore"):
        data = flowio.FlowData(str(path), ignore_offset_error=True)
    events = data.as_array()
    if text := data.text.get("spillover"):
        matrix, names = flowutils.compensate.get_spill(text)
        indices = [data.pnn_labels.index(name) for name in names]
        events = flowutils.compensate.compensate(events, matrix, indices)
    return events


def benchmark_reading(job: str, paths: list[Path]) -> Result:
    data = somscape.read(paths[0])
    is_comparable = [name != "Time" for name in data.columns]  # FlowIO turns ticks into seconds.
    assert_allclose(
        data.to_numpy()[::97, is_comparable],
        read_with_flowio(paths[0])[::97, is_comparable],
        1e-5,
        1e-3,
    )
    ours = measure_seconds(lambda: somscape.read(paths).to_numpy())
    if len(paths) == 1:
        peer = measure_seconds(partial(read_with_flowio, paths[0]), warm_up=False)
    else:
        peer = measure_seconds(lambda: np.vstack([read_with_flowio(path) for path in paths]))
    return Result(f"read FCS, {job}", ours, "FlowIO", peer, 2)


def benchmark_files(directory: Path) -> Iterator[Result]:
    path = directory / "events.fcs"
    for n_rows in SIZES:
        values = 100 * make_mixture(n_rows, 32)
        write_fcs(path, values, NAMES)
        yield benchmark_reading(f"{n_rows:,} x 32 floats", [path])
    yield benchmark_writing(path, directory / "out.fcs")

    matrix = np.eye(32) + np.random.default_rng(0).uniform(0, 0.01, (32, 32)) * (1 - np.eye(32))
    write_fcs(
        path, values, NAMES, None, {"$SPILLOVER": Spillover(tuple(NAMES), matrix).format_keyword()}
    )
    yield benchmark_reading("1,000,000 x 32 floats, compensated", [path])

    amplifiers = {f"$P{n}{k}": v for n in range(1, 9) for k, v in (("E", "4,1"), ("R", "1024"))}
    keywords = Keywords() | amplifiers | build_channel_keywords(NAMES[:8], [None] * 8)
    container = FcsContainer(keywords, np.dtype("<u2"), 1_000_000, 8, 8)
    with container.open(path) as append:
        append(
            container.encode_events(np.random.default_rng(0).integers(1024, size=(1_000_000, 8)))
        )
    yield benchmark_reading("1,000,000 x 8 log-amplified integers", [path])

    if shared := get_data_directory():
        yield benchmark_reading(
            "16 CyTOF files, joined", sorted(shared.glob("study/bodenmiller_bcrxl/*.fcs"))
        )
        yield benchmark_reading(
            "Accuri C6 Plus, 1,589 events", list(shared.glob("fcs/bd_accuri_c6plus*"))
        )
        yield benchmark_reading(
            "Cytek NL-2000, 20,000 events", list(shared.glob("fcs/cytek_nl2000*"))
        )


def benchmark_writing(source: Path, target: Path) -> Result:
    (reader,) = somscape.read(source).parts
    names = ("map_x", "map_y", "landmark", "cluster", "novelty")
    results = np.ones((5, reader.n_rows), np.float32)

    def ours() -> None:
        writer = FcsWriter(reader, ResultSchema(n_clusters=2))
        with writer.open(target) as append:
            for start, stop in pairwise(reader.get_chunk_offsets()):
                chunk = dict(zip(names, results[:, start:stop], strict=True))
                append(writer.encode(start, stop, chunk))

    def peer() -> None:
        stored = np.frombuffer(flowio.FlowData(str(source)).events, np.float32).reshape(-1, 32)
        with target.open("wb") as file:
            events = array("f", np.column_stack([stored, results.T]).tobytes())
            flowio.create_fcs(file, events, [*NAMES, *names])

    return Result(
        "copy FCS, adding results, 1,000,000 x 32",
        measure_seconds(ours),
        "FlowIO",
        measure_seconds(peer),
    )


def benchmark_preprocessing() -> Iterator[Result]:
    for n_rows in SIZES:
        X = 100 * make_mixture(n_rows, 32)
        fitted = somscape.Preprocessor(transformation="asinh(150)", n_jobs=THREADS).fit(X)
        assert_allclose(fitted.transform(X)[::97], np.arcsinh(X[::97] / 150), 1e-5)
        ours, peer = (
            measure_seconds(partial(fitted.transform, X)),
            measure_seconds(lambda X=X: np.arcsinh(X / 150)),
        )
        yield Result(f"Preprocessor.transform, asinh, {n_rows:,} x 32", ours, "NumPy", peer)

    table = pd.DataFrame(X * np.geomspace(1, 1e3, 32, dtype=np.float32)[np.r_[0:32:2, 1:32:2]])
    table = table.add_prefix("measure ")
    yield Result(
        "Preprocessor.fit_transform, standardising a 1,000,000 x 32 DataFrame",
        measure_seconds(lambda: somscape.Preprocessor(n_jobs=THREADS).fit_transform(table)),
        "pandas",
        measure_seconds(lambda: (table - table.mean()) / table.std()),
    )

    X = 100 * make_mixture(100_000, 13).astype(np.float64)
    fitted = somscape.Preprocessor(transformation="logicle(262144, 0.5, 4.5, 0)", n_jobs=THREADS)
    logicle = partial(flowutils.transforms.logicle, X, None)
    assert_allclose(fitted.fit_transform(X), logicle(), 0, 1e-6)
    ours, peer = (
        measure_seconds(partial(fitted.transform, X)),
        measure_seconds(logicle, warm_up=False),
    )
    yield Result("Preprocessor.transform, logicle, 100,000 x 13 float64", ours, "FlowUtils", peer)


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as directory:
        yield from benchmark_files(Path(directory))
    yield from benchmark_preprocessing()
