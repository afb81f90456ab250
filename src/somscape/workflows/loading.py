"""Opening the model, the summary and the rows of a results directory."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from somscape._base.errors import InputError
from somscape._base.formatting import normalize_name
from somscape._base.serialization import read_archive
from somscape.comparison.summary import StudySummary
from somscape.estimators.loading import load
from somscape.workflows.manifest import InputRecord, RunManifest, compute_checksum
from somscape.workflows.output_directory import has_results, read_manifest

if TYPE_CHECKING:
    from somscape.estimators.atlas.estimator import Atlas
    from somscape.io.dataset import Dataset
    from somscape.io.protocols import SampleReader

MODEL_NAME = "atlas.somscape"
SUMMARY_NAME = "samples.summary"
#: The reading options that select a part of a file. A copy in rows/ holds only that part.
_PART_OPTIONS = ("segment", "sample_column", "encoding")


def find_model_path(path: Path) -> Path:
    """Return the model file of a results directory, or `path` if it is a file."""
    has_results(directory := path if path.is_dir() else path.parent)
    return directory / MODEL_NAME if path.is_dir() else path


def load_atlas(path: Path) -> "Atlas":
    """Open a model file, or that of a results directory."""
    from somscape.estimators.atlas.estimator import Atlas  # `compare` needs no estimator.

    atlas = load(find_model_path(path))
    if not isinstance(atlas, Atlas):
        raise InputError(f"{path} holds a {type(atlas).__name__}, but an Atlas is needed.")
    return atlas


def read_new_data(
    data: object, saved_options: Mapping[str, Any], options: Mapping[str, Any]
) -> "Dataset":
    """Read `data` with `options` and a model's `saved_options`, whose sample column it may lack."""
    from somscape.io.dataset import read

    merged = {**saved_options, **options}
    column = merged.pop("sample_column", "")
    dataset = read(data, **merged)
    is_present = normalize_name(column) in map(normalize_name, dataset.columns)
    if "sample_column" in options or (column and is_present):
        return read(dataset, sample_column=column)
    return dataset


def load_summary(directory: Path) -> StudySummary:
    state = read_archive(directory / SUMMARY_NAME)[1]
    try:
        return StudySummary.from_state(state)
    except (LookupError, TypeError) as error:
        raise InputError(
            f"{directory / SUMMARY_NAME} is corrupt ({error!r}). Run `somscape apply` to write "
            "the results again."
        ) from error


def load_dataset(directory: Path) -> "Dataset":
    """Return the samples of a results directory.

    Each is read from its input or, if that has moved or changed, from its verified copy in rows/.
    """
    from somscape.io.dataset import Dataset, read

    manifest = read_manifest(directory)
    records_by_path: dict[str, list[InputRecord]] = defaultdict(list)
    for record in manifest.inputs:
        records_by_path[record.path].append(record)
    readers: dict[str, SampleReader] = {}
    for path, records in records_by_path.items():
        parts = read(path, **manifest.read_options).parts if records[0].is_input_unchanged() else ()
        if [part.n_rows for part in parts] != [record.rows for record in records]:
            parts = tuple(_open_copy(directory, manifest, record) for record in records)
        readers |= {record.sample: part for record, part in zip(records, parts, strict=True)}
    samples = [record.sample for record in manifest.inputs]
    dataset = Dataset([readers[s] for s in samples], samples, options=manifest.read_options)
    if manifest.batches is None:
        return dataset
    from somscape.estimators.batch_design import attach_batches

    batches, controls, groups = manifest.batches.requests
    return attach_batches(dataset, batches, controls, groups, manifest.batches.sheet)


def _open_copy(directory: Path, manifest: RunManifest, record: InputRecord) -> "SampleReader":
    from somscape.io.dataset import read

    def make_error(reason: str) -> InputError:
        return InputError(
            f"{record.path} has moved or changed since {directory} was written, and its copy "
            f"{record.output} {reason}. Put the input back, or run `somscape apply` on the files "
            "where they are now."
        )

    path = directory / record.output
    if manifest.row_format:
        raise make_error("is in another format")
    if not path.is_file():
        raise make_error("is missing")
    if record.output_checksum not in (None, compute_checksum(path)):
        raise make_error("was modified")
    options = {k: v for k, v in manifest.read_options.items() if k not in _PART_OPTIONS}
    if "sample_column" in manifest.read_options:  # Such a copy has the selected matrix as its X.
        options |= {"layer": None, "obsm": None}
    [part] = read(path, **options).parts
    if part.n_rows != record.rows:
        raise make_error(f"has {part.n_rows:,} of its {record.rows:,} rows")
    return part
