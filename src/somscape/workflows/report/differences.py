"""A section for each comparison: its figures, and every significant result."""

from collections.abc import Iterator

import numpy as np

from somscape.comparison.effect_plots import ComparisonPlots, draw_witness
from somscape.plotting.names import format_number, format_percent
from somscape.workflows.report.context import ReportContext, Section
from somscape.workflows.report.tables import Cell, Row, Table, make_effect_cells

_LEADING_RESULTS = 10  #: Listed if none is significant.
_MAX_EXPANDED_RESULTS = 250


def build_sections(report: ReportContext) -> Iterator[Section]:
    for index, (name, plots) in enumerate(report.comparisons.items()):
        count = int(plots.is_significant.sum())
        entries = plots.rank_entries()[: count or _LEADING_RESULTS]
        populations = plots.effects.population[entries]
        values = {
            "plots": plots,
            "witness": draw_witness(plots, plots.comparison),
            "count": count,
            "is_expanded": count <= _MAX_EXPANDED_RESULTS,
            "tables": [
                (population, _make_table(plots, entries[populations == population]))
                for population in np.unique(populations)
            ],
            "file_name": f"differential{'_' * bool(name)}{name}.csv",
        }
        title = f"Differences: {name}" if name else "Differences"
        yield Section(f"differences{index or ''}", title, "differences.html", values)


def _make_table(plots: ComparisonPlots, entries: np.ndarray) -> Table:
    design, effects, rows = plots.design, plots.effects, []
    has_several = len(design.contrasts) > 1
    for entry in entries.tolist():
        measure, contrast = effects.measure[entry], effects.contrast[entry]
        label = plots.comparison.measure_names[measure]
        label += f" in {design.contrasts[contrast]}" * has_several
        means = effects.means[entry, [0, contrast + 1] if design.trend is None else [0]]
        cells = [Cell((format_number if measure else format_percent)(mean)) for mean in means]
        rows.append(Row(label, "", cells + make_effect_cells(plots.format_effect(entry))))
    groups = [design.groups.levels[0], "Group" if has_several else design.contrasts[0]]
    headers = [*(groups if design.trend is None else ["Mean"]), "Change", "95% interval", "q"]
    return Table("Measure", headers, rows)
