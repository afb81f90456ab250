"""The map, colored by population."""

from collections.abc import Iterator

from somscape.workflows.report.context import ReportContext, Section


def build_sections(report: ReportContext) -> Iterator[Section]:
    count = len(report.plots.xy)
    drawn = f"{count:,}" if count < report.study.n_assigned.sum() else ""
    yield Section(
        "map", "Map", "embedding.html", {"chart": report.plots.draw_map(), "drawn": drawn}
    )
