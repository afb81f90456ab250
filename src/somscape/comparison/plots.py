"""The figures of a study and of a comparison: from their summaries to the arrays of `plotting`."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_count
from somscape._compute.blas import single_threaded_blas
from somscape._data.results import UNASSIGNED
from somscape._parallel.threads import map_chunks
from somscape.comparison.permutation import compute_gram_matrix
from somscape.comparison.summary import StudySummary
from somscape.comparison.variables import Variable
from somscape.plotting import maps, populations, samples
from somscape.plotting.axes import Limits, draw_color_bar, draw_legend, pad_limits
from somscape.plotting.export import SCREEN_DPI
from somscape.plotting.names import format_number, format_percent, strip_common_prefix
from somscape.plotting.palettes import (
    MISSING_COLOR,
    compute_value_range,
    format_hex_color,
    get_category_colors,
    map_value_colors,
)
from somscape.plotting.raster import ColorTable, Viewport, to_plane
from somscape.plotting.samples import PANEL_WIDTH, Samples
from somscape.plotting.scene import Chart, Scene, draw_heading, stack_scenes

MAX_POPULATIONS = 100  #: In a heat map or a grid of panels.
_MAX_PANEL_POINTS = 20_000
_MAX_OPTIMAL_ORDERING = 250


def make_samples(study: StudySummary, groups: Variable | None = None) -> Samples:
    """Return the study's samples, in the `groups` of a sample sheet's column, or in none."""
    missing = np.full(len(study.samples), -1)
    samples = Samples(strip_common_prefix(study.samples), missing, [], missing)
    if groups is None or groups.is_missing.all():
        return samples
    codes, levels = groups.to_factor().with_reference(None)
    return samples._replace(groups=codes, group_names=levels, variable_name=groups.name)


class StudyPlots:
    """Draws the figures of one study, with rasters at `dpi`.

    Attributes
    ----------
    labels : each population's name, or else its cluster's number and suggested name.
    colors : each population's color, which is that of its largest cluster.
    columns : the indices into `study.plot_columns` of the columns that are drawn.
    """

    def __init__(
        self, study: StudySummary, samples: Samples, dpi: int = SCREEN_DPI, n_jobs: int | None = -1
    ) -> None:
        self.study, self.samples, self.dpi, self.n_jobs = study, samples, dpi, n_jobs
        names, keys = study.populations.names, study.populations.keys
        self.labels = [
            name or f"{key}: {suggestion}".removesuffix(": ")
            for name, key, suggestion in zip(names, keys, study.describe_populations(), strict=True)
        ]
        color_indices = study.populations.color_indices
        self.colors = get_category_colors(max(color_indices) + 1)[color_indices]
        self.colors[np.array(names) == UNASSIGNED] = MISSING_COLOR
        self.hex_colors = list(map(format_hex_color, self.colors))
        self.columns = list(range(len(study.plot_columns)))
        self.noun = "marker" if study.columns.are_markers else "column"
        self.xy = to_plane(study.plot_sample.positions)

    @cached_property
    def viewport(self) -> Viewport:
        return Viewport.from_points(self.xy, 1000, to_plane(self.study.landmark_positions))

    @cached_property
    def _value_limits(self) -> list[Limits]:
        values = self.study.plot_sample.values
        return [compute_value_range(column) for column in values[:: len(values) // 15_000 + 1].T]

    def _get_title(self, column: int) -> str:
        return self.study.columns.titles[self.study.plot_columns[column]]

    def _describe_column_limit(self) -> str:
        columns, is_default = self.study.columns, len(self.columns) == len(self.study.plot_columns)
        count = len({*range(columns.n_fitted), *columns.tested}) + columns.n_omitted
        return describe_limit(count, len(self.columns), f"{self.noun}s") * is_default

    @cached_property
    def _labeled_map(self) -> Scene:
        codes, labels = self.study.plot_populations, self.study.populations.labels
        colors = ColorTable.from_categories(codes, self.colors)
        scene = maps.draw_map(self.xy, colors, self.viewport, maps.MAP_SIZE, self.dpi)
        maps.add_labels(scene, self.viewport, self.xy, codes, labels, self.colors)
        return scene

    def draw_map(self, title: str = "") -> Chart:
        study, sample_count = self.study, len(self.study.samples)
        subtitle = (
            format_count(study.n_assigned.sum(), "row")
            + f" in {sample_count:,} samples" * (sample_count > 1)
            + f", mapped by {format_count(study.columns.n_used, self.noun)}"
        )
        legend = maps.draw_size_legend(self.labels, study.counts.sum(axis=0), self.colors)
        return Chart([self._labeled_map, legend], title, subtitle, align_bottom=False)

    def draw_markers(self) -> Chart:
        rows = self.study.plot_sample
        xy, viewport, limits = self.xy[rows.has_values], self.viewport, self._value_limits

        def draw_panel(column: int) -> Scene:
            arguments = limits[column], self._get_title(column), viewport, PANEL_WIDTH, self.dpi
            return maps.draw_value_map(xy, rows.values[:, column], *arguments)

        panels = list(map_chunks(draw_panel, self.columns, self.n_jobs))
        subtitle = f"The mean transformed value at each position{self._describe_column_limit()}"
        return Chart(panels, f"The map by {self.noun}", subtitle, None, choose_column_count(panels))

    def draw_sample_maps(self, indices: np.ndarray, dpi: int) -> list[Scene]:
        """Draw the map of each of the samples `indices`, colored by population."""
        study, viewport, codes = self.study, self.viewport, self.study.plot_populations
        offsets = np.searchsorted(study.plot_sample.sample, np.arange(len(study.samples) + 1))
        point_count = min(int(np.median(np.diff(offsets))), _MAX_PANEL_POINTS)

        def draw_panel(index: int) -> Scene:
            start, stop = offsets[index : index + 2]
            rows = slice(start, stop, (stop - start) // _MAX_PANEL_POINTS + 1)
            colors = ColorTable.from_categories(codes[rows], self.colors)
            scene = maps.draw_map(self.xy[rows], colors, viewport, PANEL_WIDTH, dpi, point_count)
            group = self.samples.get_group_name(index)
            subtitle = ", ".join(
                filter(None, [group, format_count(study.n_assigned[index], "row")])
            )
            heading = draw_heading(self.samples.names[index], subtitle, PANEL_WIDTH, size=7.5)
            return stack_scenes([heading, scene])

        return list(map_chunks(draw_panel, indices.tolist(), self.n_jobs))

    def draw_row_labels(self, rows: Sequence[int], top: float) -> Scene:
        labels, colors = ([items[i] for i in rows] for items in (self.labels, self.hex_colors))
        return populations.draw_row_labels(labels, colors, top)

    def draw_heatmap(self) -> Chart:
        study, sizes = self.study, self.study.counts.sum(axis=0)
        rows, fitted_count = np.flatnonzero(sizes)[:MAX_POPULATIONS], study.columns.n_fitted
        profiles = (study.population_medians[rows] / study.columns.scales)[:, :fitted_count]
        rows = rows[compute_leaf_order(np.nan_to_num(profiles))].tolist()
        columns = np.take(study.plot_columns, self.columns)
        medians, titles = study.population_medians[np.ix_(rows, columns)], self._get_titles()
        limits = [self._value_limits[column] for column in self.columns]
        top = populations.measure_header(titles)
        scene = self.draw_row_labels(rows, top)
        fractions = [format_percent(sizes[row] / sizes.sum()) for row in rows]
        populations.append_text_column(scene, top, "share", fractions)
        populations.append_cells(
            scene,
            top,
            titles,
            np.stack(list(map(map_value_colors, medians.T, limits, strict=True)), axis=1),
            [f"{titles[j]}: {format_number(value)}" for (_, j), value in np.ndenumerate(medians)],
            is_muted=columns >= fitted_count,
        )
        legend = draw_color_bar((0, 1), "viridis", f"median, scaled to the {self.noun}'s range")
        subtitle = "Similar populations are adjacent"
        subtitle += f"; {self.noun}s in gray did not shape the map" * bool(
            max(columns) >= fitted_count
        )
        subtitle += describe_limit(int(np.count_nonzero(sizes)), len(rows), "populations")
        subtitle += self._describe_column_limit()
        return Chart([scene], f"The median of each {self.noun}", subtitle, legend)

    def _get_titles(self) -> list[str]:
        return list(map(self._get_title, self.columns))

    def draw_densities(self, indices: np.ndarray | None = None) -> Chart:
        """Draw each column's distribution in the samples `indices`, by default all."""
        rows, count = self.study.plot_sample, len(self.study.samples)
        sample = rows.sample[rows.has_values]
        indices = np.intersect1d(
            np.arange(count) if indices is None else indices, np.unique(sample)
        )
        selected, panels = self.samples.select(indices), []
        for column in self.columns:
            limits = pad_limits(np.array(self._value_limits[column]))
            densities = samples.compute_densities(rows.values[:, column], sample, count, limits)
            title = self._get_title(column)
            panels.append(samples.draw_densities(densities[indices], limits, selected, title))
        title, subtitle = f"The distribution of each {self.noun}", "Transformed values"
        subtitle += ", with a curve for each sample" * (count > 1) + self._describe_column_limit()
        return Chart(panels, title, subtitle, selected.draw_legend(), choose_column_count(panels))

    def draw_abundance(
        self,
        fractions: np.ndarray | None = None,
        subtitles: Sequence[str] = (),
        denominator: str = "all rows",
    ) -> Chart:
        """Draw sample x population `fractions` by group, or as bars if there are no groups."""
        if not self.samples.group_names:
            return self.draw_composition(np.arange(len(self.study.samples)))
        fractions = self.study.fractions if fractions is None else fractions
        indices = np.flatnonzero(np.isfinite(fractions).any(axis=0)).tolist()
        subtitles = subtitles or [""] * len(self.labels)
        panels = [
            samples.draw_strip_plot(
                100 * fractions[:, i], self.samples, self.labels[i], subtitles[i], "share, %"
            )
            for i in indices
        ]
        subtitle = f"Each population's share of {denominator}. {self.samples.describe_marks()}"
        legend = self.samples.draw_legend()
        return Chart(panels, "Abundance", subtitle, legend, choose_column_count(panels))

    def draw_composition(self, indices: np.ndarray) -> Chart:
        """Draw a stacked bar of the populations in each of the samples `indices`."""
        selected, labels = self.samples.select(indices), self.study.populations.labels
        scene = populations.draw_row_labels(selected.names, selected.colors)
        fractions = self.study.fractions[indices]
        populations.append_stacked_bars(scene, fractions, labels, self.hex_colors, 540)
        legend = draw_legend(self.labels[:MAX_POPULATIONS], self.hex_colors, scene.width)
        panel = stack_scenes([scene, legend], gap=8)
        subtitle = "Each population's share of each sample"
        return Chart([panel], "Composition", subtitle, selected.draw_legend())

    def draw_samples(self) -> Chart:
        """Draw the distances between samples, and the samples in two dimensions."""
        indices = np.flatnonzero(self.study.n_assigned > 1)
        if len(indices) < 2:
            raise InputError(
                "Distances need two samples with at least two assigned rows each; "
                f"there {'is 1' if len(indices) else 'are 0'}."
            )
        distances = self.study.distances[np.ix_(indices, indices)]
        selected, condensed = self.samples.select(indices), np.triu_indices(len(indices), 1)
        panels = [
            samples.draw_distances(distances, compute_leaf_order(distances[condensed]), selected),
            samples.draw_sample_map(*_compute_principal_coordinates(distances), selected),
        ]
        return Chart(panels, legend=selected.draw_legend(), align_bottom=False)


def choose_column_count(panels: Sequence[Scene]) -> int:
    """Return the columns of a grid that fills a page's width, and is wider for many panels."""
    width = max((panel.width for panel in panels), default=PANEL_WIDTH)
    return max(int(4 * PANEL_WIDTH / width), int((0.8 * len(panels)) ** 0.5), 1)


def describe_limit(count: int, shown_count: int, noun: str) -> str:
    return f" ({shown_count:,} of {count:,} {noun} are shown)" if count > shown_count else ""


def compute_leaf_order(observations: np.ndarray) -> np.ndarray:
    """Order rows, or the items of a condensed distance matrix, by average linkage."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    if observations.ndim == 2 and len(observations) < 2:
        return np.arange(len(observations))
    is_small = len(observations) <= _MAX_OPTIMAL_ORDERING**2 / 2
    return leaves_list(linkage(observations, "average", optimal_ordering=is_small))


def _compute_principal_coordinates(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points in two dimensions, and the fraction of the variation along each."""
    gram = compute_gram_matrix(distances)
    with single_threaded_blas():
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
    eigenvalues = np.maximum(eigenvalues[:-3:-1], 0)
    total = max(np.trace(gram), eigenvalues.sum()) or 1
    return eigenvectors[:, :-3:-1] * np.sqrt(eigenvalues), eigenvalues / total
