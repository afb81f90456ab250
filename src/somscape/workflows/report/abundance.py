"""Each population's share of the samples, by group and by sample."""

from collections.abc import Iterator

from somscape.workflows.report.context import ReportContext, Section


def build_sections(report: ReportContext) -> Iterator[Section]:
    if len(report.study.samples) < 2:
        return
    charts = {name: plots.draw_tested_abundance() for name, plots in report.comparisons.items()}
    if not charts and report.grouping:
        charts = {"": report.plots.draw_abundance()}
    values = {"charts": charts, "composition": report.plots.draw_composition(report.listed_samples)}
    yield Section("abundance", "Abundance", "abundance.html", values)
