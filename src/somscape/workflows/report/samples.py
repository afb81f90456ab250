"""The map of each sample, and a table of the samples."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from somscape._data.batch import Exclusion
from somscape.plotting.names import format_percent
from somscape.workflows.report.context import ReportContext, Section
from somscape.workflows.report.tables import Cell, Row, Table

_MAX_EXPANDED_SAMPLES = 24


def build_sections(report: ReportContext) -> Iterator[Section]:
    listed = report.listed_samples
    is_expanded = np.isin(listed, report.select_samples(_MAX_EXPANDED_SAMPLES))
    dpi = 180 if is_expanded.all() else 110
    panels = report.plots.draw_sample_maps(listed, dpi) if len(listed) > 1 else []
    values = {
        "expanded": list(compress(panels, is_expanded)),
        "collapsed": list(compress(panels, ~is_expanded)),
        "content": _make_table(report),
    }
    yield Section("samples", "By sample", "samples.html", values)


def _make_table(report: ReportContext) -> Table:
    study, samples, nearest = (
        report.study,
        report.plots.samples,
        report.study.find_nearest_samples(),
    )
    has_neighbors, rows = bool((nearest >= 0).any()), []
    reasons = [code for code in Exclusion if code and study.exclusion_counts[:, code].any()]
    for index in report.listed_samples:
        assigned, other = study.n_assigned[index], nearest[index]
        cells = [
            *[Cell(samples.get_group_name(index), "text")] * bool(report.grouping),
            Cell(f"{study.n_rows[index]:,}"),
            *(Cell(f"{count:,}") for count in study.exclusion_counts[index, reasons]),
            *[Cell(f"{assigned:,}")] * bool(reasons),
            Cell(format_percent(study.n_novel[index] / max(assigned, 1))),
        ]
        if has_neighbors:
            text = f"{samples.names[other]} ({study.distances[index, other]:.3f})"
            cells.append(Cell(text if other >= 0 else "–", "text"))
        rows.append(Row(study.samples[index], "", cells))
    headers = [report.grouping] * bool(report.grouping) + ["Rows"]
    headers += [code.name.capitalize().replace("_", " ") for code in reasons]
    headers += ["Included"] * bool(reasons) + ["Novel"]
    return Table("Sample", headers + ["Nearest sample (distance)"] * has_neighbors, rows)
