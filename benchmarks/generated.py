"""Files of any size in every format, written a block at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from somscape.io.fcs.container import FcsContainer, build_channel_keywords
from somscape.io.fcs.text import Keywords

_BLOCK_VALUES = 2**25


def blocks(n_rows: int, n_columns: int, seed: int) -> Iterator[np.ndarray]:
    """Yield float32 rows from one mixture of 20 Gaussians, the same for every seed."""
    centers = np.random.default_rng(0).normal(4, 2, (20, n_columns)).astype(np.float32)
    rng, step = np.random.default_rng(seed + 1), _BLOCK_VALUES // n_columns
    for start in range(0, n_rows, step):
        rows = rng.standard_normal((min(step, n_rows - start), n_columns), np.float32)
        rows += centers[rng.integers(20, size=len(rows))]
        yield rows


def write_file(path: Path, n_rows: int, n_columns: int = 32, seed: int = 0) -> Path:
    """Write an .fcs, .csv, .parquet, .npy or .h5ad file, each as its usual library would."""
    rows, names = blocks(n_rows, n_columns, seed), [f"CD{j + 1}" for j in range(n_columns)]
    if path.suffix == ".fcs":
        channels = [f"X{j + 100}Di" for j in range(n_columns)]
        keywords = Keywords() | build_channel_keywords(channels, names)
        frame = FcsContainer(keywords, np.dtype("<f4"), n_rows, n_columns)
        with frame.open(path) as append:
            for block in rows:
                append(frame.encode_events(5 * np.sinh(block / 2)))
    elif path.suffix in (".csv", ".parquet"):
        schema = pa.schema([(name, pa.float32()) for name in names])
        kind = csv.CSVWriter if path.suffix == ".csv" else pq.ParquetWriter
        with kind(path, schema) as writer:
            for block in rows:
                writer.write_table(pa.table(list(block.T.copy()), schema=schema))
    else:
        plain = path.with_suffix(".npy")
        matrix = np.lib.format.open_memmap(plain, "w+", np.float32, (n_rows, n_columns))
        done = 0
        for block in rows:
            matrix[done : done + len(block)] = block
            done += len(block)
        if path.suffix == ".h5ad":
            import anndata

            anndata.AnnData(np.asarray(matrix)).write_h5ad(path)
            plain.unlink()
    return path


def write_directory(
    directory: Path, kind: str, n_rows: int, n_files: int, n_columns: int = 32
) -> Path:
    directory.mkdir()
    for number in range(n_files):
        write_file(directory / f"sample{number:04}.{kind}", n_rows // n_files, n_columns, number)
    return directory
