"""Each column on the map, and its distribution in each sample."""

from collections.abc import Iterator

from somscape.workflows.report.context import ReportContext, Section

_MAX_CURVES = 2400


def build_sections(report: ReportContext) -> Iterator[Section]:
    plots = report.plots
    if not plots.columns:
        return
    count = _MAX_CURVES // len(plots.columns)
    values = {
        "maps": plots.draw_markers(),
        "densities": plots.draw_densities(report.select_samples(count)),
        "note": report.describe_sample_limit(count),
    }
    yield Section("columns", f"By {plots.noun}", "columns.html", values)
