"""The heat map of each population's medians."""

from collections.abc import Iterator

from somscape.workflows.report.context import ReportContext, Section


def build_sections(report: ReportContext) -> Iterator[Section]:
    if report.plots.columns:
        chart = report.plots.draw_heatmap()
        yield Section("clusters", "Medians", "clusters.html", {"chart": chart})
