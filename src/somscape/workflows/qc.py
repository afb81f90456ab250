"""The workflow of `qc`, and the quality flags in the results of `map` and `apply`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_count, format_list
from somscape._data.source import Acquisition
from somscape._parallel.executor import ThreadExecutor, get_executor
from somscape.io.dataset import Dataset, read
from somscape.io.discovery import find_files, make_sample_names
from somscape.io.metadata_table import write_metadata_table
from somscape.plotting.names import format_percent
from somscape.plotting.quality import draw_profile_legend, draw_time_profile
from somscape.plotting.scene import Scene
from somscape.preprocessing.pipeline import Pipeline
from somscape.preprocessing.quality_control import (
    QualityFilter,
    SampleQuality,
    assess_samples,
    assess_source,
    describe_clock_faults,
)
from somscape.preprocessing.quality_control_events import QualityFlag
from somscape.workflows.manifest import QualityRecord, RunManifest
from somscape.workflows.output_directory import Staging, open_staging
from somscape.workflows.report.context import Section
from somscape.workflows.report.page import render_page
from somscape.workflows.report.quality import (
    MAX_LISTED_SAMPLES,
    make_quality_table,
    select_most_flagged,
)

logger = logging.getLogger("somscape")

TABLE_NAME, PAGE_NAME = "qc.csv", "qc.html"
#: Without the filter, `map` estimates the flags of this many files at most.
_MAX_ESTIMATED_SAMPLES = 32
_NOTABLE_FRACTION = 0.01


def check_files(
    files: Sequence[str], read_options: Mapping[str, Any], directory: Path, manifest: RunManifest
) -> None:
    """Write qc.csv, qc.html and run.json, and record the flags in `manifest`.

    Each file is opened alone, so the files need not share a panel.
    """
    paths, notes = find_files(files)
    for note in notes:
        logger.info(note)
    datasets = [read(path, **read_options) for path in paths]
    samples = make_sample_names([(part.path, part.label) for d in datasets for part in d.parts])
    if len(datasets) == 1:  # A table that is split has samples named by their labels alone.
        samples = list(datasets[0].samples)
    manifest.title = manifest.title or (samples[0] if len(samples) == 1 else "Samples")
    with open_staging(directory, paths) as staging:
        if staging.previous and staging.previous.command != "qc":
            raise InputError(
                f"{directory} holds the results of `somscape {staging.previous.command}`, which "
                "this run would erase. Choose another folder with -o."
            )
        staging.check_targets([TABLE_NAME, PAGE_NAME])
        acquisitions = [a for dataset in datasets for a in dataset.get_acquisitions()]
        qualities = assess_samples(acquisitions, ThreadExecutor())
        _write_quality_results(staging, samples, qualities, manifest)
        staging.publish(manifest)


def record_quality(
    staging: Staging, pipeline: Pipeline, dataset: Dataset, manifest: RunManifest
) -> None:
    """Add the flags to a run: in full if `pipeline` excludes by them, else as an estimate."""
    manifest.excludes_flagged_rows = any(isinstance(s, QualityFilter) for s in pipeline.filters)
    if manifest.excludes_flagged_rows:
        _write_quality_results(staging, dataset.samples, assess_source(dataset), manifest)
        return
    acquisitions = dataset.get_acquisitions()
    raw = [i for i, a in enumerate(acquisitions) if dataset.parts[i].format == "fcs" and _is_raw(a)]
    selected = raw[:: max(-(-len(raw) // _MAX_ESTIMATED_SAMPLES), 1)]
    executor = get_executor(dataset)
    qualities = assess_samples([acquisitions[i] for i in selected], executor, estimate=True)
    samples = [dataset.samples[i] for i in selected]
    manifest.quality = list(map(_make_record, samples, qualities, strict=True))
    notable = [r for r in manifest.quality if r.flagged > _NOTABLE_FRACTION * r.rows]
    if notable:
        note = (
            f"Quality control would flag about {describe_flags(manifest.quality)} in "
            f"{format_count(len(selected), 'file')}{f' of {len(raw):,}' * (selected != raw)}. "
            "Nothing was excluded: see `somscape qc`, and `map --qc`."
        )
        manifest.notes.append(note)
        logger.info(note)
    anomalous = [r for r in notable if r.counts.get("time_anomaly", 0) > _NOTABLE_FRACTION * r.rows]
    if names := [f"{r.sample} ({r.counts['time_anomaly'] / r.rows:.0%})" for r in anomalous]:
        manifest.warnings.append(
            f"The event rate or the signals are anomalous in part of {format_list(names, 8)}. "
            "Those rows are on the map; if the change was not intended, exclude them with --qc."
        )


def describe_flags(records: Sequence[QualityRecord]) -> str:
    """Return a text such as "7.1% of the rows (time anomaly 4.0%, doublet 3.2%)"."""
    row_count = max(sum(record.rows for record in records), 1)
    counts = {f.key: sum(record.counts.get(f.key, 0) for record in records) for f in QualityFlag}
    parts = [
        f"{k.replace('_', ' ')} {format_percent(n / row_count)}" for k, n in counts.items() if n
    ]
    total = format_percent(sum(record.flagged for record in records) / row_count)
    return f"{total} of the rows" + f" ({', '.join(parts)})" * bool(parts)


def _is_raw(acquisition: Acquisition) -> bool:
    return all(c.measurement_type != "transformed" for c in acquisition.schema if not c.left_out)


def _make_record(sample: str, quality: SampleQuality) -> QualityRecord:
    return QualityRecord(
        sample=sample,
        rows=quality.n_rows,
        flagged=quality.count_rows(),
        counts={flag.key: quality.count_rows(flag) for flag in quality.checked},
        spans=list(quality.flags.spans),
        clock_fault=quality.clock_fault or "",
    )


def _write_quality_results(
    staging: Staging,
    samples: Sequence[str],
    qualities: Sequence[SampleQuality],
    manifest: RunManifest,
) -> None:
    manifest.quality = records = list(map(_make_record, samples, qualities, strict=True))
    warnings = describe_clock_faults(samples, qualities)
    manifest.warnings += warnings
    table = {
        "sample": samples,
        "rows": [record.rows for record in records],
        "flagged": [record.flagged for record in records],
        **{f.key: [record.counts.get(f.key) for record in records] for f in QualityFlag},
        "spans": ["; ".join(f"{a}:{b} ({cause})" for a, b, cause in r.spans) for r in records],
        "clock_fault": [record.clock_fault for record in records],
    }
    write_metadata_table(staging.add_output(TABLE_NAME), table)

    listed = select_most_flagged(records, MAX_LISTED_SAMPLES)
    limit = f" Only the {len(listed)} most flagged samples are shown." * (
        len(listed) < len(records)
    )
    scenes = [_draw_sample(records[i], qualities[i]) for i in listed if qualities[i].profile]
    flags = {"content": make_quality_table(records), "limit": limit}
    profiles = {"scenes": scenes, "legend": draw_profile_legend(), "limit": limit}
    sections = [
        Section("flags", "Flagged rows", "quality_flags.html", flags),
        Section("time", "Over time", "quality_profiles.html", profiles),
    ]
    counts = {
        "row": sum(record.rows for record in records),
        "sample": len(records),
        "flagged row": sum(record.flagged for record in records),
    }
    page = render_page(f"{manifest.title}: quality", counts, warnings, sections)
    staging.add_output(PAGE_NAME).write_text(page, encoding="utf-8")


def _draw_sample(record: QualityRecord, quality: SampleQuality) -> Scene:
    assert quality.profile is not None
    offsets, times, has_seconds, shifts, titles = quality.profile
    positions, x_label, rates = offsets, "Row", None
    if times is not None:
        positions, x_label = times, "Time (s)" if has_seconds else "Time (instrument units)"
        rates = (
            np.diff(offsets) / np.diff(times),
            f"Events per {'second' if has_seconds else 'unit'}",
        )
    spans = [
        (start_time, stop_time, f"Rows {start:,} to {stop - 1:,}: {cause}")
        for (start, stop, cause), (start_time, stop_time) in zip(
            record.spans, quality.span_times, strict=True
        )
    ]
    subtitle = f"{record.rows:,} rows. Flagged: {describe_flags([record])}."
    subtitle += f" Not checked over time: {record.clock_fault}." * bool(record.clock_fault)
    signals = shifts, titles
    return draw_time_profile(record.sample, subtitle, positions, x_label, rates, signals, spans)
