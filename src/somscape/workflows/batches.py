"""Batch correction in a run: its options, its record in run.json, and its measured effect."""

import base64
import logging
from collections.abc import Mapping

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._data.batch_labels import BatchDesign
from somscape.estimators.atlas.estimator import Atlas
from somscape.estimators.batch_correction import build_correction_rows
from somscape.estimators.batch_design import attach_batches, has_label_column
from somscape.estimators.batch_fitting import (
    get_learning_filters,
    sample_batches,
    select_learning_rows,
)
from somscape.io.dataset import Dataset
from somscape.io.metadata_table import write_metadata_table
from somscape.landmarks.batch_scores import compute_densities, compute_mean_emd, compute_mixing
from somscape.workflows.manifest import BatchRecord, ColumnDrift, RunManifest
from somscape.workflows.output_directory import Staging
from somscape.workflows.sample_sheet import guess_group_column

logger = logging.getLogger("somscape")

_MAX_PLOTTED_COLUMNS, _SCORED_ROWS = 64, 2**15
_GROUP_COLUMNS = ("condition", "group", "treatment")


def attach_run_batches(atlas: Atlas, dataset: Dataset, manifest: RunManifest) -> Dataset:
    """Label the rows as the command's options request, else as a fitted `atlas` was labeled."""
    settings, sheet = manifest.settings, dict(manifest.sample_sheet)
    if dataset.batches:
        return dataset
    requests = [settings.get(name) for name in ("batch", "controls", "protect")]
    if manifest.command == "apply":
        if (step := atlas._correction) is None:
            raise InputError("The atlas was fitted without --batch, so it has no batch correction.")
        for index, saved in enumerate(step.requests):
            if saved and has_label_column(dataset, saved.partition("=")[0], sheet):
                requests[index] = requests[index] or saved
        if name := settings.get("batch_name"):
            requests[0] = requests[0] or step.requests[0] or "batch"
            sheet[str(requests[0])] = [name] * len(dataset.samples)
        if not requests[0]:
            step.get_labels(dataset)  # Raises the error that says what to add.
    elif not requests[0]:
        raise InputError("--controls, --protect and --write-corrected need --batch COLUMN.")
    dataset = attach_batches(dataset, requests[0], requests[1], requests[2], sheet)
    if manifest.command == "apply" and dataset.batches:
        names = dataset.batches.labels.names
        if known := [name for name in names if name in atlas.batches_]:
            logger.info(f"Batches that keep their saved correction: {format_list(known, 8)}.")
        if new := [name for name in names if name not in known]:
            logger.info(f"New batches, corrected toward the reference: {format_list(new, 8)}.")
    return dataset


def record_batches(staging: Staging, atlas: Atlas, dataset: Dataset, manifest: RunManifest) -> None:
    """Measure the correction on sampled rows, for run.json, batches.csv and the report."""
    step, design, columns = atlas._correction, dataset.batches, atlas.preprocessor_._columns
    assert step is not None
    assert design is not None
    corrector, names = step.bind_measurements(columns, dataset), design.labels.names
    view = select_learning_rows(dataset, get_learning_filters(atlas._pipeline), None, atlas.n_jobs)
    quota = max(min(_SCORED_ROWS, 2**23 // len(corrector.names)) // len(names), 64)
    rng = np.random.default_rng(0)
    samples = sample_batches(view, corrector.names, range(len(names)), quota, rng, atlas.n_jobs)
    codes = np.arange(len(names)).repeat([len(sample.values) for sample in samples])
    raw = np.concatenate([sample.values for sample in samples])
    before = corrector.transform(raw)
    after = before + corrector.compute_shifts(raw, codes)
    features = build_correction_rows(columns, (), (), raw)
    stages = features, step.correct_rows(features, names, codes)
    distances = np.array([compute_mean_emd(X, codes) for X in (before, after)]).T
    spreads = np.ma.masked_invalid(before).std(axis=0).filled(0)
    relative = distances[:, 0] / np.where(spreads > 0, spreads, 1)
    titles = [atlas.preprocessor_.titles_.get(name, name) for name in corrector.model_names]
    order, drifts = np.argsort(-relative, kind="stable"), []
    for j in order[:_MAX_PLOTTED_COLUMNS]:
        plotted = codes < BatchRecord.MAX_PLOTTED_BATCHES
        limits, heights = compute_densities(
            [before[plotted, j], after[plotted, j]], codes[plotted], ColumnDrift.N_BINS
        )
        densities = base64.b64encode(heights.tobytes()).decode()
        emd = tuple(distances[j].tolist())
        drifts.append(
            ColumnDrift(
                title=titles[j],
                emd=emd,
                relative_emd=relative[j],
                limits=limits,
                densities=densities,
            )
        )
    manifest.batches = BatchRecord(
        names=list(names),
        requests=list(design.requests),
        sheet=_build_sheet(design),
        emd=tuple(distances.mean(axis=0).tolist()),
        mixing=tuple(compute_mixing(X, codes, atlas.n_jobs) for X in stages),
        columns=drifts,
    )
    table = {"column": [titles[j] for j in order]}
    table |= dict(zip(("emd_before", "emd_after"), distances[order].T, strict=True))
    write_metadata_table(staging.add_output("batches.csv"), table)
    if len(names) > 1:
        logger.info(
            f"Corrected {len(names)} batches: their mean EMD went from "
            f"{manifest.batches.emd[0]:.3g} to {manifest.batches.emd[1]:.3g}."
        )
    manifest.warnings += _warn_of_confounding(design, step.requests, manifest.sample_sheet)


def _build_sheet(design: BatchDesign) -> dict[str, list[str]]:
    """Return the sample sheet's columns as they were used, since the sheet may be edited later."""
    sheet = {}
    for part in (design.controls, design.labels, design.groups):
        if part and part.offsets is None:
            column, separator, value = part.request.partition("=")
            names = ("", value) if separator else part.names
            sheet[column.strip()] = [names[code] for code in part.codes]
    return sheet


def _warn_of_confounding(
    design: BatchDesign, requests: tuple[str | None, ...], sheet: Mapping[str, list[str]]
) -> list[str]:
    """Warn if the batches' mixes of conditions differ, and the correction was not told of them."""
    column, labels = guess_group_column(sheet) or "", design.labels
    if column.casefold() not in _GROUP_COLUMNS or labels.offsets is not None or any(requests[1:]):
        return []
    groups = np.unique(sheet[column], return_inverse=True)[1]
    counts = np.zeros((len(labels.names), groups.max() + 1))
    np.add.at(counts, (labels.codes, groups), 1)
    if np.ptp(counts / counts.sum(axis=1, keepdims=True), axis=0).max() < 0.5:
        return []
    return [
        f"The batches differ in their mix of {column}, so the correction may have removed part of "
        f"its effect. Add --protect {column}, or correct from --controls."
    ]
