"""The opening section: a row for each population, with its share in each group and its change."""

from collections.abc import Iterator

import numpy as np

from somscape._base.formatting import format_list
from somscape.comparison.effect_plots import ComparisonPlots
from somscape.comparison.plots import StudyPlots
from somscape.plotting.names import format_percent
from somscape.workflows.report.context import ReportContext, Section
from somscape.workflows.report.tables import Cell, Row, Table, make_effect_cells

_MAX_LISTED_MEDIANS = 3


def build_sections(report: ReportContext) -> Iterator[Section]:
    tables = [(name, p, _make_comparison_table(p)) for name, p in report.comparisons.items()]
    values = {"comparisons": tables, "sizes": None if tables else _make_size_table(report.plots)}
    yield Section("populations", "Populations", "populations.html", values)


def _make_size_table(plots: StudyPlots) -> Table:
    study, samples, sizes = plots.study, plots.samples, plots.study.counts.sum(axis=0)
    shares = [sizes / max(sizes.sum(), 1)]
    for group in range(len(samples.group_names)):
        fractions = study.fractions[(samples.groups == group) & (study.n_assigned > 0)]
        shares.append(fractions.sum(axis=0) / (len(fractions) or np.nan))
    rows = [
        Row(label, color, [Cell(f"{size:,}"), *map(Cell, map(format_percent, row))])
        for label, color, size, row in zip(
            plots.labels, plots.hex_colors, sizes, np.transpose(shares), strict=True
        )
    ]
    return Table("Population", ["Rows", "Share", *samples.group_names], rows)


def _make_comparison_table(plots: ComparisonPlots) -> Table:
    design, effects = plots.design, plots.effects
    headers = list(design.groups.levels) if design.trend is None else ["Share"]
    if len(design.contrasts) == 1:
        headers += ["log2 change", "95% interval", "q"]
    else:
        headers += [f"{name}: log2 change, q, 95% interval" for name in design.contrasts]
    rows = []
    for population, label in enumerate(plots.labels):
        entries = plots.entries[:, population, 0]
        shares = effects.means[entries.max()] if entries.max() >= 0 else None
        cells = [
            Cell("–" if shares is None else format_percent(shares[group]))
            for group in range(len(design.groups.levels))
        ]
        for effect in map(plots.format_effect, entries):
            text = f"{effect.change}, {effect.q_statement}".removesuffix(", ")
            text += f"\n{effect.interval}"
            style = "significant" * effect.is_significant
            cells += make_effect_cells(effect) if len(entries) == 1 else [Cell(text, style)]
        cells.append(Cell(_list_changed_medians(plots, population), "text"))
        rows.append(Row(label, plots.hex_colors[population], cells))
    return Table("Population", [*headers, "Medians that differ"], rows)


def _list_changed_medians(plots: ComparisonPlots, population: int) -> str:
    effects, names = plots.effects, plots.comparison.measure_names
    is_listed = plots.is_significant & (effects.population == population) & (effects.measure > 0)
    changes = zip(effects.measure[is_listed], effects.effect[is_listed], strict=True)
    texts = [f"{names[measure]}\u00a0{'↑' if effect > 0 else '↓'}" for measure, effect in changes]
    return format_list(list(dict.fromkeys(texts)), _MAX_LISTED_MEDIANS)
