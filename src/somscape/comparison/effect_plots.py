"""The figures of a comparison's results."""

import math
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape.comparison.plots import (
    MAX_POPULATIONS,
    StudyPlots,
    describe_limit,
)
from somscape.comparison.result import Comparison, Selection, format_p_value
from somscape.plotting import maps, populations
from somscape.plotting.axes import draw_color_bar, pad_limits
from somscape.plotting.export import SCREEN_DPI
from somscape.plotting.names import strip_common_prefix
from somscape.plotting.palettes import MISSING_COLOR, map_value_colors
from somscape.plotting.raster import ColorTable
from somscape.plotting.samples import LARGE_PANEL_WIDTH, Samples, draw_strip_plot
from somscape.plotting.scene import Chart, Scene, arrange_grid, draw_heading, stack_scenes

SIGNIFICANCE_LEVEL = 0.05
_MAX_MEASURES = 64


class FormattedEffect(NamedTuple):
    change: str = "–"
    interval: str = "–"
    q: str = "–"
    is_significant: bool = False

    @property
    def q_statement(self) -> str:
        """Such as "q = 0.01", with no-break spaces; empty if there is no q."""
        text = f"q {self.q}" if "<" in self.q else f"q = {self.q}"
        return "" if self.q == "–" else text.replace(" ", "\N{NO-BREAK SPACE}")


class ComparisonPlots(StudyPlots):
    """Draws the figures of a comparison that has a design.

    Attributes
    ----------
    entries : contrast x population x measure: an index into `effects`, or -1 if it is untested.
    measures : the indices of the medians that `draw_differential` may show.
    """

    def __init__(self, comparison: Comparison, dpi: int = SCREEN_DPI, n_jobs: int | None = -1):
        study, design, effects = comparison.study, comparison.design, comparison.effects
        if design is None or effects is None:
            raise InputError("This figure needs groups or a trend: pass one to compare.")
        names = strip_common_prefix(study.samples)
        samples = Samples(names, *design.groups, design.pairs.codes, design.trend, design.title)
        super().__init__(study, samples, dpi, n_jobs)
        self.comparison, self.design, self.effects = comparison, design, effects
        self.is_significant = effects.q <= SIGNIFICANCE_LEVEL
        self.entries = np.full((len(design.contrasts), *comparison.values.shape[1:]), -1)
        self.entries[effects.contrast, effects.population, effects.measure] = range(len(effects.q))
        # Untested entries have the index -1, and so get the appended row.
        estimates = np.c_[effects.effect, effects.ci_low, effects.ci_high, effects.q]
        self._estimates = np.vstack([estimates, np.full(4, np.nan)])
        self.measures = np.arange(1, len(comparison.measure_names))
        self.per_unit = "" if design.trend is None else f" per unit of {design.title}"
        is_scaled = (study.columns.scales[study.columns.tested] != 1).any()
        self.median_unit = f"change in the {'standardized ' * bool(is_scaled)}median{self.per_unit}"

    def describe_contrast(self, contrast: int) -> str:
        name, reference = self.design.contrasts[contrast], self.design.groups.levels[0]
        return f"Trend over {name}" if self.per_unit else f"{name} against {reference}"

    def format_effect(self, entry: int) -> FormattedEffect:
        if entry < 0:
            return FormattedEffect()
        effect, low, high, q = self._estimates[entry].tolist()
        # The effect and its bounds share their decimals: two, or more if all are small.
        size = abs(effect) if math.isnan(low) else max(abs(low), abs(high))
        decimals = 1 - math.floor(math.log10(size)) if 1e-9 < size < 0.1 else 2
        interval = "–" if math.isnan(low) else f"{low:,.{decimals}f} to {high:,.{decimals}f}"
        return FormattedEffect(
            f"{effect:+,.{decimals}f}".replace("-", "−"),
            interval.replace("-", "−"),
            "–" if math.isnan(q) else format_p_value(q, "").replace("=", "").strip(),
            q <= SIGNIFICANCE_LEVEL,
        )

    def _describe_entry(self, entry: int) -> str:
        effects, effect = self.effects, self.effects.effect[entry]
        name = self.comparison.measure_names[effects.measure[entry]]
        formatted = self.format_effect(entry)
        text = f"{name if effects.measure[entry] else 'log2'} {formatted.change}"
        if self.per_unit:
            text += " per unit"
        elif not effects.measure[entry]:
            text = f"{2 ** abs(effect):,.1f}-fold {'up' if effect > 0 else 'down'}"
        if len(self.design.contrasts) > 1:
            text = f"{self.design.contrasts[effects.contrast[entry]]}: {text}"
        return f"{text}, {formatted.q_statement}".removesuffix(", ")

    def rank_entries(self) -> np.ndarray:
        """Order the entries: the significant ones by effect size, then the others by p-value."""
        keys = np.where(self.is_significant, 0, np.nan_to_num(self.effects.p, nan=1))
        return np.argsort(keys, kind="stable")

    def _select_best_contrasts(self) -> np.ndarray:
        """Return the first of `rank_entries` for each population and measure, in that order."""
        entries, effects = self.rank_entries(), self.effects
        cells = effects.population[entries] * self.entries.shape[2] + effects.measure[entries]
        return entries[np.sort(np.unique(cells, return_index=True)[1])]

    def draw_tested_abundance(self) -> Chart:
        subtitles, entries = [""] * len(self.labels), self._select_best_contrasts()
        for entry in entries[self.effects.measure[entries] == 0]:
            subtitles[self.effects.population[entry]] = self._describe_entry(entry)
        fractions = self.comparison.values[:, :, 0]
        return self.draw_abundance(fractions, subtitles, self.comparison.denominator)

    def draw_effects(self, count: int = 8, *, has_abundances: bool = True) -> Chart:
        """Draw the `count` leading effects by sample, alternating medians and abundances."""
        effects, entries = self.effects, self._select_best_contrasts()
        entries = entries[(effects.measure[entries] > 0) | has_abundances]
        is_median = effects.measure[entries] > 0
        ranks = np.where(is_median, is_median.cumsum(), (~is_median).cumsum())
        panels = []
        for entry in entries[np.lexsort([ranks, ~self.is_significant[entries]])[:count]]:
            population, measure = effects.population[entry], effects.measure[entry]
            values = self.comparison.values[:, population, measure] * (1 if measure else 100)
            label = f"median {self.comparison.measure_names[measure]}" if measure else "share, %"
            titles = self.labels[population], self._describe_entry(entry)
            panels.append(draw_strip_plot(values, self.samples, *titles, label))
        subtitle, legend = self.samples.describe_marks(), self.samples.draw_legend()
        return Chart(panels, "The leading effects", subtitle, legend)

    def draw_differential(self) -> Chart:
        """Draw each population's change in abundance, beside a heat map of its medians' changes."""
        effects, ranked = self.effects, self.rank_entries()
        all_rows, all_measures = effects.population[ranked], effects.measure[ranked]
        all_measures = all_measures[np.isin(all_measures, self.measures)]
        rows = sorted(list(dict.fromkeys(all_rows.tolist()))[:MAX_POPULATIONS])
        measures = sorted(list(dict.fromkeys(all_measures.tolist()))[:_MAX_MEASURES])
        titles = [self.comparison.measure_names[measure] for measure in measures]
        estimates, q = self._estimates[:, :3], self._estimates[:, 3]
        is_significant = q <= SIGNIFICANCE_LEVEL
        entries = self.entries[:, rows]
        sizes = np.abs(np.nan_to_num(estimates[entries[:, :, measures], 0]))
        limit, top = float(sizes.max(initial=0)) or 1, populations.measure_header(titles)
        limits, panels = pad_limits(np.append(estimates[entries[:, :, 0]], 0)), []
        for contrast, table in enumerate(entries):
            scene, abundances, cells = (
                self.draw_row_labels(rows, top),
                table[:, 0],
                table[:, measures],
            )
            label = "log2 ratio of shares" + " per unit" * bool(self.per_unit)
            populations.append_intervals(
                scene, top, estimates[abundances], limits, is_significant[abundances], label
            )
            q_values = [self.format_effect(entry).q for entry in abundances]
            populations.append_text_column(scene, top, "q", q_values)
            colors = map_value_colors(estimates[cells, 0], (-limit, limit), "coolwarm")
            colors[cells < 0] = 255
            tooltips = [
                self._describe_entry(entry) if entry >= 0 else f"{titles[j]}: not tested"
                for (_, j), entry in np.ndenumerate(cells)
            ]
            populations.append_cells(
                scene, top, titles, colors, tooltips, is_marked=is_significant[cells]
            )
            heading = draw_heading(self.describe_contrast(contrast), "", scene.width, size=9)
            panels.append(stack_scenes([heading, scene]))
        subtitle = (
            "Abundance with its 95% interval, and medians (blank if untested). "
            f"Dark or dotted: q\xa0≤\xa0{SIGNIFICANCE_LEVEL}"
            + describe_limit(len(set(all_rows)), len(rows), "populations")
            + describe_limit(len(set(all_measures)), len(measures), f"{self.noun}s")
        )
        legend = draw_color_bar((-limit, limit), "coolwarm", self.median_unit)
        return Chart(panels, "Differences by population", subtitle, legend, column_count=1)

    def draw_overview(self, sides: tuple[Selection, Selection] | None = None) -> Chart:
        """Draw the distances, the samples, the witness and the four leading effects."""
        chart, effects = self.draw_samples(), self.draw_effects(4).panels
        witness = draw_witness(self, self.comparison, sides)
        panels = [*chart.panels, witness, arrange_grid(effects, 2, align_bottom=True)]
        return chart._replace(panels=panels, column_count=2)


def draw_witness(
    plots: StudyPlots, comparison: Comparison, sides: tuple[Selection, Selection] | None = None
) -> Scene:
    """Draw the map, red where the first of `sides` is denser and blue where the second is."""
    study, sides = plots.study, sides or comparison.get_witness_sides()
    values = comparison.witness(*sides)
    limit = float(np.abs(values).max(initial=0)) or 1
    colors = ColorTable.from_values(values, (-limit, limit), "coolwarm")
    colors = colors._replace(codes=colors.codes[study.plot_sample.landmark])
    scene = maps.draw_map(plots.xy, colors, plots.viewport, LARGE_PANEL_WIDTH - 20, plots.dpi)
    labels = study.populations.labels
    borders = np.tile(MISSING_COLOR, (len(labels), 1))
    maps.add_labels(scene, plots.viewport, plots.xy, study.plot_populations, labels, borders, 6)
    first, second = (", ".join(map(str, np.ravel(side))) for side in sides)
    subtitle = f"Broad trends in density. Red: more in {first}. Blue: more in {second}"
    heading = draw_heading("Where they differ", subtitle, LARGE_PANEL_WIDTH)
    color_bar = draw_color_bar((-limit, limit), "coolwarm", "difference in smoothed density")
    return stack_scenes([heading, scene, color_bar], gap=2)
