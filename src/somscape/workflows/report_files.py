"""Writing the figures and the report into a results directory."""

from collections.abc import Mapping

from somscape.comparison.effect_plots import ComparisonPlots
from somscape.comparison.plots import StudyPlots, make_samples
from somscape.comparison.result import Comparison
from somscape.comparison.summary import StudySummary
from somscape.comparison.variables import Variable
from somscape.plotting.export import SCREEN_DPI, save_scene
from somscape.plotting.scene import Chart
from somscape.workflows.manifest import RunManifest
from somscape.workflows.output_directory import Staging
from somscape.workflows.progress import ProgressTracker
from somscape.workflows.report.page import render_report
from somscape.workflows.sample_sheet import guess_group_column

REPORT_NAME = "report.html"


def make_plots(
    study: StudySummary,
    manifest: RunManifest,
    comparison: Comparison | None,
    dpi: int = SCREEN_DPI,
    n_jobs: int | None = -1,
) -> StudyPlots:
    """Color samples by the design of `comparison`, or else by the sheet's likeliest groups."""
    if comparison is not None:
        return ComparisonPlots(comparison, dpi, n_jobs)
    header = guess_group_column(manifest.sample_sheet)
    groups = header and Variable.from_values(manifest.sample_sheet[header], study.samples, header)
    return StudyPlots(study, make_samples(study, groups or None), dpi, n_jobs)


def write_chart(staging: Staging, manifest: RunManifest, stem: str, chart: Chart) -> None:
    """Write `chart` as a PNG file, and in the run's other figure formats."""
    scene = chart.compose()
    for figure_format in ("png", *manifest.figure_formats):
        save_scene(scene, staging.add_output(f"{stem}.{figure_format}"))


def write_report(
    staging: Staging,
    study: StudySummary,
    manifest: RunManifest,
    comparisons: Mapping[str, Comparison],
    n_jobs: int,
    progress: ProgressTracker,
    *,
    has_new_map: bool = True,
) -> None:
    """Write the report, with samples colored by the first comparison, and a new map's files."""
    plots = make_plots(study, manifest, next(iter(comparisons.values()), None), n_jobs=n_jobs)
    if has_new_map:
        progress.begin("map")
        write_chart(staging, manifest, "map", plots.draw_map(manifest.title))
    progress.begin("report")
    page = render_report(manifest, plots, comparisons)
    staging.add_output(REPORT_NAME).write_text(page, encoding="utf-8")
