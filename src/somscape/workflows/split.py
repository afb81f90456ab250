"""The workflow of `split`: an FCS file for each sample and population of a results directory."""

import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from somscape._base.errors import InputError
from somscape._parallel.threads import map_chunks
from somscape.comparison.summary import StudySummary
from somscape.io.discovery import make_file_names
from somscape.io.fcs.discovery import open_fcs
from somscape.io.fcs.reader import FcsReader
from somscape.io.fcs.subsets import write_subsets
from somscape.workflows.loading import load_summary
from somscape.workflows.manifest import InputRecord, compute_checksum
from somscape.workflows.output_directory import read_manifest

_MAX_NAME_BYTES = 100


def split_results(directory: Path, output_directory: Path, queries: Sequence[str] = ()) -> int:
    """Write the populations that `queries` select, by default all, and return the file count."""
    records, study = read_manifest(directory).inputs, load_summary(directory)
    is_selected = study.populations.select(queries, "--population") if queries else True
    for record in records:
        _check_rows_file(directory, record)
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise InputError(f"{output_directory} exists. Choose a new or empty folder with -o.")
    names = study.populations.names
    labels = [name or f"cluster {study.populations.keys[i]}" for i, name in enumerate(names)]
    labels = [label.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") for label in labels]
    pairs = np.argwhere((study.counts > 0) & is_selected).tolist()
    stems = make_file_names(f"{study.samples[sample]}_{labels[index]}" for sample, index in pairs)
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_directory) as staging:
        paths: list[dict[int, Path]] = [{} for _ in records]
        for (sample, index), stem in zip(pairs, stems, strict=True):
            paths[sample][index] = Path(staging, f"{stem}.fcs")

        def split_sample(sample: int) -> None:
            [reader] = open_fcs(directory / records[sample].output, raw=True, compensation=False)
            write_subsets(reader, _read_populations(reader, study), paths[sample])

        list(map_chunks(split_sample, [i for i, own in enumerate(paths) if own]))
        for path in list(Path(staging).iterdir()):
            path.rename(output_directory / path.name)
    return len(pairs)


def _check_rows_file(directory: Path, record: InputRecord) -> None:
    path = directory / record.output
    if path.suffix != ".fcs":
        raise InputError(
            f"split reads FCS files, but {path} is not one. Run `somscape apply {directory} FILES "
            "--format fcs -o DIR` first."
        )
    if not path.is_file() or record.output_checksum not in (None, compute_checksum(path)):
        raise InputError(f"{path} is missing or was modified. Run `somscape apply` again.")


def _read_populations(reader: FcsReader, study: StudySummary) -> np.ndarray:
    """Return each event's index in `study.populations`, or -1."""
    channels = ["cluster"] if study.row_populations is None else ["cluster", "population"]
    groups = np.empty(reader.n_rows, np.int16)
    for start, stop in pairwise(reader.get_chunk_offsets()):
        values = np.nan_to_num(reader.read_matrix(start, stop, channels), nan=-1)
        cluster, *codes = values.astype(np.intp).T
        name_codes = codes[0] if codes else np.full(len(cluster), -1)
        groups[start:stop] = study.populations.get_row_indices(cluster, name_codes)
    return groups
