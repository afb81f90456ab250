"""The distances between samples, as a heat map and in two dimensions."""

from collections.abc import Iterator

import numpy as np

from somscape.workflows.report.context import ReportContext, Section


def build_sections(report: ReportContext) -> Iterator[Section]:
    study = report.study
    if (study.n_assigned > 1).sum() > 1:
        noise = np.nanmedian(study.noise[np.triu_indices(len(study.samples), 1)])
        values = {"chart": report.plots.draw_samples(), "noise": f"{noise:.2g}"}
        yield Section("distances", "Distances", "distances.html", values)
