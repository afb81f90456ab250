"""The workflow of `compare`: testing the groups of a results directory. No row is read."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from somscape._base.errors import InputError
from somscape.comparison.design import Design, DesignVariables
from somscape.comparison.effects import TestName, check_test_name
from somscape.comparison.figures import draw_comparison_chart
from somscape.comparison.populations import Denominator
from somscape.comparison.result import Comparison
from somscape.comparison.sheet import SampleSheet, get_sheet_variable, require_declared_subjects
from somscape.comparison.summary import StudySummary
from somscape.comparison.variables import Variable
from somscape.io.metadata_table import write_metadata_table
from somscape.workflows.loading import load_summary
from somscape.workflows.manifest import ComparisonRecord, RunManifest
from somscape.workflows.output_directory import Staging, open_staging, read_manifest
from somscape.workflows.progress import ProgressTracker
from somscape.workflows.report_files import write_chart, write_report
from somscape.workflows.sample_sheet import attach_sample_sheet, refresh_sample_sheet
from somscape.workflows.tables import LONG_TABLE_NAME, build_long_table

logger = logging.getLogger("somscape")


@dataclass(frozen=True)
class ComparisonSpec:
    """The options of a comparison. Variables are named by their column in the sample sheet."""

    group: str | None = None
    reference: str | None = None
    pair: str | None = None
    batch: str | None = None
    seed: int = 0
    subject: str | None = None
    covariates: Sequence[str] = ()
    trend: str | None = None
    test: TestName = "model"
    parent: Sequence[str] = ()
    ignore: Sequence[str] = ()


def get_output_name(stem: str, name: str, extension: str) -> str:
    """Return the file name of an output of the comparison `name`, which may be empty."""
    return f"{stem}_{name}.{extension}" if name else f"{stem}.{extension}"


def run_comparison(study: StudySummary, sheet: SampleSheet, spec: ComparisonSpec) -> Comparison:
    check_test_name(spec.test)

    def get_variable(column: str, option: str) -> Variable:
        return get_sheet_variable(sheet, study.samples, column, f"--{option}")

    def get_optional(column: str | None, option: str) -> Variable | None:
        return None if column is None else get_variable(column, option)

    variables = DesignVariables(
        get_optional(spec.group, "group"),
        get_optional(spec.trend, "trend"),
        get_optional(spec.pair, "pair"),
        get_optional(spec.subject, "subject"),
        get_optional(spec.batch, "batch"),
        [get_variable(column, "covariate") for column in spec.covariates],
    )
    design = Design(study.samples, study.n_assigned > 1, variables, spec.reference)
    require_declared_subjects(sheet, variables, design)
    denominator = Denominator.from_names(study.populations, spec.parent, spec.ignore, study.parents)
    return Comparison(study, design, spec.seed, test=spec.test, denominator=denominator)


def compare_groups(
    directory: Path,
    spec: ComparisonSpec,
    *,
    name: str = "",
    sheet: Path | None = None,
    n_jobs: int = -1,
    progress: ProgressTracker | None = None,
) -> Comparison:
    """Test a directory's samples, and add that to its results as the comparison `name`."""
    if name and not re.fullmatch(r"\w([\w .+-]{0,58}\w)?", name):
        raise InputError(
            f"--name {name!r} becomes part of file names. Use up to 60 letters and digits, with "
            "spaces or any of _ . + - between them."
        )
    progress = progress or ProgressTracker()
    read_manifest(directory)
    with open_staging(directory, filter(None, [sheet])) as staging:
        manifest, study = read_manifest(directory), load_summary(directory)
        previous_sheet, previous_denominator = manifest.sample_sheet, _get_denominator(manifest)
        if sheet:
            attach_sample_sheet(manifest, sheet)
        else:
            refresh_sample_sheet(manifest, directory)
        progress.begin("tests")
        spec = _add_corrected_batch(spec, manifest)
        comparison = run_comparison(study, manifest.sample_sheet, spec)
        # Names that differ only in case are one file on some file systems.
        replaced = [other for other in manifest.comparisons if other.casefold() == name.casefold()]
        for other in replaced:
            _remove_comparison(manifest, other)
        record = _write_comparison(staging, manifest, name, spec, comparison)
        has_new_sheet = manifest.sample_sheet != previous_sheet
        others = _rerun_comparisons(study, manifest, skip=[name])
        if has_new_sheet:
            _write_comparisons(staging, manifest, others)
        if (
            has_new_sheet
            or _get_denominator(manifest) != previous_denominator
            or LONG_TABLE_NAME not in manifest.outputs
        ):
            _write_long_table(staging, study, manifest)
        comparisons = {name: comparison} | others
        write_report(staging, study, manifest, comparisons, n_jobs, progress, has_new_map=False)
        record.seconds = progress.get_durations()
        staging.publish(manifest, retained=manifest.outputs)
    return comparison


def _add_corrected_batch(spec: ComparisonSpec, manifest: RunManifest) -> ComparisonSpec:
    """Adjust for a corrected batch, since its samples share the error of its correction."""
    column = manifest.batches and manifest.batches.requests[0]
    used = [spec.group, spec.trend, spec.pair, spec.subject, *spec.covariates]
    if not column or spec.batch or column.casefold() in [c.casefold() for c in used if c]:
        return spec
    cells = list(filter(None, manifest.sample_sheet.get(column, ())))
    if not 1 < len(set(cells)) < len(cells):
        return spec
    logger.info(f"The rows were corrected by {column}, so the tests adjust for it as --batch does.")
    return replace(spec, batch=column)


def write_sheet_results(
    staging: Staging, study: StudySummary, manifest: RunManifest
) -> dict[str, Comparison]:
    """Write what depends on the sample sheet: every recorded comparison, and the long table."""
    comparisons = _rerun_comparisons(study, manifest)
    _write_comparisons(staging, manifest, comparisons)
    _write_long_table(staging, study, manifest)
    return comparisons


def load_comparisons(directory: Path) -> dict[str, Comparison]:
    """Return a directory's comparisons by name; the unnamed one has the name ""."""
    return _rerun_comparisons(load_summary(directory), read_manifest(directory))


def get_comparison_specs(manifest: RunManifest) -> dict[str, ComparisonSpec]:
    records = {"": manifest.comparison, **manifest.comparisons}
    return {name: ComparisonSpec(**record.question) for name, record in records.items() if record}


def _get_denominator(manifest: RunManifest) -> tuple[list[str], list[str]]:
    """Return the `parent` and `ignore` of the unnamed comparison, which the long table follows."""
    spec = get_comparison_specs(manifest).get("", ComparisonSpec())
    return list(spec.parent), list(spec.ignore)


def _rerun_comparisons(
    study: StudySummary, manifest: RunManifest, skip: Collection[str] = ()
) -> dict[str, Comparison]:
    """Run the recorded comparisons. One that no longer applies is removed from `manifest`."""
    comparisons = {}
    for name, spec in get_comparison_specs(manifest).items():
        try:
            if name not in skip:
                comparisons[name] = run_comparison(study, manifest.sample_sheet, spec)
        except InputError as error:
            table = get_output_name("differential", name, "csv")
            logger.warning(f"The comparison in {table} no longer applies and is dropped. {error}")
            _remove_comparison(manifest, name)
    return comparisons


def _remove_comparison(manifest: RunManifest, name: str) -> None:
    outputs = {get_output_name("differential", name, "csv")}
    outputs |= {get_output_name("comparison", name, f) for f in ("png", *manifest.figure_formats)}
    manifest.outputs = [output for output in manifest.outputs if output not in outputs]
    if name:
        del manifest.comparisons[name]
    else:
        manifest.comparison = None


def _write_comparisons(
    staging: Staging, manifest: RunManifest, comparisons: dict[str, Comparison]
) -> None:
    specs = get_comparison_specs(manifest)
    for name, comparison in comparisons.items():
        _write_comparison(staging, manifest, name, specs[name], comparison)


def _write_comparison(
    staging: Staging, manifest: RunManifest, name: str, spec: ComparisonSpec, comparison: Comparison
) -> ComparisonRecord:
    path = staging.add_output(get_output_name("differential", name, "csv"))
    write_metadata_table(path, comparison.make_differential_columns())
    stem = get_output_name("comparison", name, "png").removesuffix(".png")
    write_chart(staging, manifest, stem, draw_comparison_chart(comparison))
    record = ComparisonRecord(
        question=asdict(spec),
        p_value=comparison.p_value,
        summary=comparison.summary,
        notes=comparison.notes,
        method=comparison.method,
    )
    if name:
        manifest.comparisons[name] = record
    else:
        manifest.comparison = record
    return record


def _write_long_table(staging: Staging, study: StudySummary, manifest: RunManifest) -> None:
    denominator = Denominator.from_names(
        study.populations, *_get_denominator(manifest), study.parents
    )
    table = build_long_table(study, manifest.sample_sheet, denominator)
    write_metadata_table(staging.add_output(LONG_TABLE_NAME), table)
