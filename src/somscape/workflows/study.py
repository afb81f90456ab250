"""The workflows of `map`, `apply` and `label`: one pass over the rows, then every result."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_count, format_list
from somscape._base.serialization import write_archive
from somscape._data.batch import EXCLUSION_REASONS
from somscape.comparison.aggregation import PartitionSummary, SummaryAggregator
from somscape.comparison.summary import StudySummary
from somscape.estimators.atlas.classifier import UNASSIGNED
from somscape.estimators.atlas.describer import find_text_column
from somscape.estimators.atlas.estimator import Atlas
from somscape.io.dataset import Dataset
from somscape.io.formats import FORMATS, create_row_writer
from somscape.io.metadata_table import write_metadata_table
from somscape.io.writers import write_rows
from somscape.preprocessing.panel import build_panel
from somscape.workflows.compare import write_sheet_results
from somscape.workflows.diagnostics import collect_warnings, detect_batch_effects
from somscape.workflows.loading import MODEL_NAME, SUMMARY_NAME, load_atlas, load_dataset
from somscape.workflows.manifest import InputRecord, RunManifest, compute_checksum, get_versions
from somscape.workflows.output_directory import Staging, open_staging, read_manifest
from somscape.workflows.progress import ProgressTracker
from somscape.workflows.report_files import REPORT_NAME, write_report
from somscape.workflows.sample_sheet import attach_sample_sheet, refresh_sample_sheet
from somscape.workflows.tables import write_code_table, write_summary_tables

logger = logging.getLogger("somscape")

STUDY_NAME = "study.h5ad"
_MAX_PROBE_CHUNKS = 8
_BATCH_OPTIONS = ("batch", "batch_name", "controls", "protect", "write_corrected")
_ALWAYS_WRITTEN = (MODEL_NAME, "clusters.csv", "abundance.csv", "map.png", REPORT_NAME)


@dataclass(frozen=True)
class OutputOptions:
    """Where results go, and in what form.

    Attributes
    ----------
    format : that of the files in rows/; by default each input's own.
    figures : further formats for the figures, "pdf" or "svg".
    title : of the map and the report; by default from the inputs' names.
    sheet : the path of the sample sheet; or `sheet_columns`, with a label for each sample.
    other_inputs : more files that the run reads, and so must not replace.
    settings : the command's arguments, for run.json.
    overwrite : whether results with population names may be replaced.
    """

    directory: Path
    format: str | None = None
    figures: Sequence[str] = ()
    title: str | None = None
    sheet: Path | None = None
    other_inputs: Sequence[Path] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    overwrite: bool = False
    sheet_columns: Mapping[str, list[str]] = field(default_factory=dict)


def map_files(
    atlas: Atlas,
    dataset: Dataset,
    output: OutputOptions,
    *,
    fit: bool,
    markers: Mapping[str, str] | None = None,
    scheduler: str | None = None,
    progress: ProgressTracker | None = None,
) -> StudySummary:
    """Write every result for `dataset`, after fitting the atlas to it if `fit`.

    `markers` is a table for `Atlas.fit_marker_table`. It saves the second pass of `label`.
    """
    progress = progress or ProgressTracker()
    paths = [part.path for part in dataset.parts]
    manifest = RunManifest(
        command="map" if fit else "apply",
        title=output.title or _derive_title(dataset),
        settings={**output.settings, "format": output.format, "figures": list(output.figures)},
        versions=get_versions(),
        read_options=dict(dataset.options),
        inputs=list(map(InputRecord.from_file, dataset.samples, paths, strict=True)),
        outputs=[],
        input_sheet=dataset.sample_sheet,
        sample_sheet={**dataset.sample_sheet, **output.sheet_columns},
    )
    if manifest.text_column is not None:
        find_text_column(dataset, manifest.text_column)  # Fails before the fit.
    if row_format := FORMATS.get(output.format or ""):
        row_format.resolve_function(row_format.writer)  # So does a missing extra.
    if output.sheet:
        attach_sample_sheet(manifest, output.sheet)
    if not dataset.n_rows:
        raise InputError(f"{paths[0]} has no rows{', nor has any other input' * (len(paths) > 1)}.")
    if any(map(output.settings.get, _BATCH_OPTIONS)) or (not fit and atlas.batches_):
        from somscape.workflows.batches import attach_run_batches

        dataset = attach_run_batches(atlas, dataset, manifest)
    inputs = [*paths, *output.other_inputs, *filter(None, [output.sheet])]
    with open_staging(output.directory, inputs) as staging, ExitStack() as stack:
        staging.check_targets(_ALWAYS_WRITTEN)
        if staging.previous and not output.overwrite:
            names = () if fit else atlas.populations_
            _refuse_to_erase_names(output.directory, (*markers, UNASSIGNED) if markers else names)
        for note in dataset.notes:
            logger.info(note)
        if scheduler is not None:
            from somscape._parallel.distributed import connect_cluster

            dataset = dataset.with_executor(stack.enter_context(connect_cluster(scheduler, paths)))
        if fit:
            progress.begin("fit")
            atlas.fit(dataset)
        else:
            atlas, dataset = atlas._bind_batches(dataset, None)
        if markers:
            atlas = atlas.fit_marker_table(dataset, markers)
        column_notes = _describe_columns(atlas)
        for note in column_notes:
            logger.info(note)
        manifest.notes = [*_get_reader_notes(dataset), *column_notes]
        return _write_results(staging, atlas, dataset, manifest, progress)


def rewrite_results(
    directory: Path,
    atlas: Atlas,
    *,
    sample_sheet: Mapping[str, list[str]] | None = None,
    other_inputs: Sequence[Path] = (),
    progress: ProgressTracker | None = None,
) -> StudySummary:
    """Write a directory's results again with another atlas, and optionally another sample sheet."""
    read_manifest(directory)
    with open_staging(directory, other_inputs) as staging:
        manifest, dataset = read_manifest(directory), load_dataset(directory)
        staging.check_targets(_ALWAYS_WRITTEN)
        if sample_sheet is not None and sample_sheet != manifest.sample_sheet:
            manifest.sample_sheet, manifest.sample_sheet_path = dict(sample_sheet), None
        else:
            refresh_sample_sheet(manifest, directory)
        manifest.versions = get_versions()
        manifest.notes = [*_get_reader_notes(dataset), *_describe_columns(atlas)]
        return _write_results(staging, atlas, dataset, manifest, progress or ProgressTracker())


def _refuse_to_erase_names(directory: Path, new_names: Sequence[str]) -> None:
    names: Sequence[str] = ()
    with suppress(InputError):  # A missing or corrupt model has no names to lose.
        names = load_atlas(directory).populations_
    if erased := [name for name in names if name not in new_names]:
        raise InputError(
            f"The results in {directory} have named populations, which this run would erase: "
            f"{format_list(erased, 5)}. Choose another folder with -o, or add --overwrite."
        )


def _derive_title(dataset: Dataset) -> str:
    """Name the results after the one input file, or else the directory that the inputs share."""
    if len(dataset.samples) == 1:
        return dataset.samples[0]
    try:
        common = Path(os.path.commonpath([part.path.resolve() for part in dataset.parts]))
    except ValueError:  # The inputs are on several drives.
        return "Samples"
    return (common.stem if common.is_file() else common.name) or "Samples"


def _write_results(
    staging: Staging,
    atlas: Atlas,
    dataset: Dataset,
    manifest: RunManifest,
    progress: ProgressTracker,
) -> StudySummary:
    summary = _write_rows(staging, atlas, dataset, manifest, progress)
    progress.begin("tables")
    atlas.save(staging.add_output(MODEL_NAME))
    write_archive(staging.add_output(SUMMARY_NAME), "Survey", summary.to_state())
    write_summary_tables(staging, summary)
    panel_path = staging.add_output(staging.find_available_name("panel.csv"))
    write_metadata_table(panel_path, build_panel(atlas.preprocessor_._columns))
    manifest.editable_outputs = {panel_path.name: compute_checksum(panel_path)}
    _record_results(manifest, atlas, summary)
    if atlas.batches_:
        from somscape.workflows.batches import record_batches

        record_batches(staging, atlas, dataset, manifest)
    else:
        manifest.warnings += detect_batch_effects(summary, manifest.sample_sheet)
    if atlas._pipeline.filters or any(part.format == "fcs" for part in dataset.parts):
        from somscape.workflows.qc import record_quality

        progress.begin("quality")
        record_quality(staging, atlas._pipeline, dataset, manifest)
    if atlas.gates_:
        from somscape.workflows.gates import describe_gate_filters, write_gate_counts

        manifest.notes += describe_gate_filters(atlas._pipeline.filters)
        manifest.warnings += write_gate_counts(staging, atlas.gates_, dataset, atlas.n_jobs)
    comparisons = write_sheet_results(staging, summary, manifest)
    write_report(staging, summary, manifest, comparisons, atlas.n_jobs, progress)
    manifest.seconds = progress.get_durations()
    staging.publish(manifest)
    for warning in manifest.warnings:
        logger.warning(warning)
    return summary


def _record_results(manifest: RunManifest, atlas: Atlas, summary: StudySummary) -> None:
    preprocessor = atlas.preprocessor_
    manifest.columns, manifest.left_out = list(preprocessor.columns_), preprocessor.left_out_
    manifest.transforms = {name: t.to_string() for name, t in preprocessor.transforms_.items()}
    manifest.landmarks, manifest.clusters = len(atlas.landmarks_), atlas.n_clusters_
    manifest.notes += [_describe_method(atlas), *atlas._get_model_notes()]
    manifest.warnings = collect_warnings(summary)
    for index, record in enumerate(manifest.inputs):
        record.rows, record.novel = int(summary.n_rows[index]), int(summary.n_novel[index])
        record.unplaced = record.rows - int(summary.n_assigned[index])
        counts = zip(EXCLUSION_REASONS, summary.exclusion_counts[index, 1:].tolist(), strict=True)
        record.excluded = {reason: count for reason, count in counts if count}
    if summary.imputed_counts is not None:
        for record, count in zip(manifest.inputs, summary.imputed_counts.tolist(), strict=True):
            record.imputed = count
        if total := summary.imputed_counts.sum():
            note = (
                f"Missing values are imputed in {format_count(total, 'row')}, from the columns "
                "that each has."
            )
            logger.info(note)
            manifest.notes.append(note)
    manifest.rows = sum(record.rows for record in manifest.inputs)
    manifest.unplaced = sum(record.unplaced for record in manifest.inputs)


def _get_reader_notes(dataset: Dataset) -> list[str]:
    """Return the readers' notes without the inputs' directories, since reports are shared."""
    prefixes = {f"{path}{os.sep}" for part in dataset.parts for path in part.path.parents}
    longest_first = sorted(prefixes, key=len, reverse=True)
    return [
        note.removeprefix(next(filter(note.startswith, longest_first), ""))
        for note in dataset.notes
    ]


def _describe_columns(atlas: Atlas) -> list[str]:
    lines = list(atlas.preprocessor_.describe())
    if atlas.preprocessor_.state_columns_:
        lines.append("State markers do not shape the map; `compare` tests their medians.")
    return lines


def _describe_method(atlas: Atlas) -> str:
    params = atlas._params
    method = {"kmeans": "k-means", "som": "a self-organising map"}[params.method]
    layout = {"tsne": "by t-SNE", "graph": "by springs", "grid": "on a grid"}[atlas._state.layout]
    references = f"of {atlas.n_references_:,} reference rows, which t-SNE has positioned"
    return (
        f"The atlas has {format_count(len(atlas.landmarks_), 'landmark')}, learned by {method} "
        f"with the {params.metric} metric, laid out {layout} and merged into "
        f"{format_count(atlas.n_clusters_, 'cluster')}. Each row is placed by its nearest "
        f"{references if atlas.n_references_ else 'landmarks'}."
        + (f" {classifier.description}" if (classifier := atlas._state.classifier) else "")
    )


def _has_missing_values(atlas: Atlas, dataset: Dataset) -> bool:
    """Tell whether the atlas imputes values in a few evenly spaced chunks."""
    if atlas._pipeline.columns.encoder.donors is None:
        return False
    names, chunks = atlas._pipeline.columns.bind(dataset)[0], dataset.get_chunks()
    probes = chunks[:: len(chunks) // _MAX_PROBE_CHUNKS + 1]
    return any(np.isnan(chunk.read_matrix(names)).any() for chunk in probes)


def _write_rows(
    staging: Staging,
    atlas: Atlas,
    dataset: Dataset,
    manifest: RunManifest,
    progress: ProgressTracker,
) -> StudySummary:
    """Make the one pass over the rows, and record each sample's file in `manifest`."""
    progress.begin("rows", dataset.n_rows)
    aggregator = SummaryAggregator(
        atlas,
        dataset,
        staging.temporary_directory,
        atlas.n_jobs,
        project_all=True,
        text=manifest.text_column,
        adds_corrected=(adds_corrected := bool(manifest.settings.get("write_corrected"))),
    )
    schema = atlas._result_schema
    if adds_corrected and aggregator.corrector:
        schema = replace(schema, extra_columns=aggregator.corrector.output_names)
    if manifest.command == "apply" and _has_missing_values(atlas, dataset):
        schema = schema.with_column("n_missing")
    writers = [create_row_writer(part, schema, manifest.row_format) for part in dataset.parts]
    names = [f"rows/{name}{w.suffix}" for name, w in zip(dataset.samples, writers, strict=True)]
    staging.check_targets(names)
    paths = list(map(staging.add_output, names))

    def track_progress(partitions: Iterator[PartitionSummary]) -> Iterator[PartitionSummary]:
        for partition in partitions:
            progress.advance(partition.n_rows)
            yield partition
        progress.begin("summaries")

    partitions = write_rows(
        dataset, aggregator.map_chunk, aggregator.reduce_partition, writers, paths, atlas.n_jobs
    )
    with closing(partitions):  # No thread may still be writing when the staging area is removed.
        summary = aggregator.merge_partitions(track_progress(partitions))
    for record, name, path in zip(manifest.inputs, names, paths, strict=True):
        record.output, record.output_checksum = name, compute_checksum(path)
    if any(path.suffix == ".fcs" for path in paths):
        write_code_table(staging, schema)
    is_requested = manifest.row_format or dataset.is_split
    if is_requested and len(paths) > 1 and all(path.suffix == ".h5ad" for path in paths):
        from somscape.io.h5ad.study import write_study

        staging.check_targets([STUDY_NAME])
        sheets = manifest.sample_sheet, manifest.input_sheet
        write_study(staging.add_output(STUDY_NAME), dataset, paths, schema, *sheets)
    return summary
