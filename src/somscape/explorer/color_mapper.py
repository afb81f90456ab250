"""The colors of the rows, and their legend, for each way of coloring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, get_args

import numpy as np
from scipy.ndimage import gaussian_filter

from somscape._base.errors import InputError
from somscape._data.batch import Exclusion
from somscape._parallel.threads import map_chunks
from somscape.estimators.atlas.state import AtlasState
from somscape.explorer.axes import Axis
from somscape.explorer.categories import Categories
from somscape.explorer.comparisons import ComparisonResults
from somscape.explorer.dataset_cache import SAMPLE, DatasetCache
from somscape.explorer.feature_cache import FeatureCache
from somscape.explorer.groups import Groups
from somscape.explorer.loading import LoadedData
from somscape.explorer.projection_cache import ProjectedRows
from somscape.explorer.settings import ALL_OTHERS, Json, Style
from somscape.plotting.names import strip_common_prefix
from somscape.plotting.palettes import (
    compute_levels,
    compute_value_range,
    format_hex_color,
    get_category_colors,
    get_color_ramp,
    parse_hex_colors,
)
from somscape.plotting.raster import ColorTable
from somscape.preprocessing.quality_control import QualityFilter
from somscape.preprocessing.transforms import NONE

type PaletteType = Literal["qualitative", "sequential", "diverging"]
type RowFunction = Callable[[ProjectedRows], np.ndarray]

_OKABE_ITO = "0072b2 e69f00 009e73 d55e00 cc79a7 56b4e9 f0e442"
_MAX_LEGEND_ENTRIES = 250
_MAX_NOVELTY = 1.5
_MAX_LOG_RATIO = 2
_MAX_Q = 0.05
_DENSITY_GRID_SIZE = 192
_SMOOTHING_NEIGHBORS = 6
_PSEUDOCOUNT = 2  #: Rows added to both groups at each landmark, which damps small counts.


@dataclass(frozen=True, eq=False)
class ColorMap:
    """A legend and the colors of any rows. For categories, `get_codes` gives each row's entry."""

    palette_type: PaletteType
    legend: Json
    get_colors: Callable[[ProjectedRows], ColorTable]
    get_codes: RowFunction | None = None


def get_palette(name: str, count: int) -> np.ndarray:
    """Return `count` colors of a qualitative palette, continued by the default one."""
    colors = get_category_colors(count)
    if name == "tab20":
        pairs = get_color_ramp(name)[6::13].reshape(10, 2, 3)
        colors[:20] = pairs.transpose(1, 0, 2).reshape(20, 3)[:count]  # Saturated colors first.
    elif name == "colour-blind":
        colors[:7] = parse_hex_colors(_OKABE_ITO)[:count]
    return colors


def get_group_colors(groups: Groups, palette: str) -> np.ndarray:
    return get_palette(palette, max(groups.color_indices) + 1)[groups.color_indices]


def has_quality_flags(loaded: LoadedData) -> bool:
    """Tell whether the data comes from a cytometer, or its atlas excludes flagged rows."""
    types = {c.measurement_type for c in loaded.dataset.schema if c.numeric and not c.left_out}
    is_filtered = any(isinstance(step, QualityFilter) for step in loaded.atlas._pipeline.filters)
    return is_filtered or bool(types - {"plain", "embedding"})


def sample_ramp(name: str) -> list[str]:
    return list(map(format_hex_color, get_color_ramp(name)[::15]))


@lru_cache
def get_palette_previews(palette_type: PaletteType) -> dict[str, list[str]]:
    names = get_args(Style.model_fields[palette_type].annotation)
    if palette_type == "qualitative":
        return {name: list(map(format_hex_color, get_palette(name, 7))) for name in names}
    return {name: sample_ramp(name) for name in names}


class ColorMapper:
    """Builds the color maps of one dataset, and caches what takes a pass over all rows."""

    def __init__(self, data: DatasetCache, loaded: LoadedData) -> None:
        self._data, self._loaded = data, loaded
        self._get_column_levels = lru_cache(4)(self._read_column_levels)
        self.get_color_map = lru_cache(2)(self._build_color_map)

    def _build_color_map(
        self,
        style: Style,
        groups: Groups,
        features: FeatureCache,
        assigned: ProjectedRows,
        comparisons: ComparisonResults | None,
    ) -> ColorMap:
        match style.by:
            case "cluster":
                counts = groups.count_rows(assigned)
                colors = get_group_colors(groups, style.qualitative)
                fractions = counts / max(counts.sum(), 1)
                return _map_codes("Cluster", groups.labels, colors, fractions, groups.get_codes)
            case "sample":
                samples = self._data.get_categories(SAMPLE)
                labels = strip_common_prefix(samples.labels)
                return _map_categories(style, "Sample", samples._replace(labels=labels))
            case "column":
                return self._map_column(style, features)
            case "density":
                ticks = _make_ticks(["sparse", "dense"])
                return _map_levels(style, "Density", ticks, compute_density_levels)
            case "novelty":
                return _map_novelty(style, groups.state)
            case "difference":
                return self._map_difference(style, groups.state, assigned)
            case "batch" if features.reader.corrections and (batches := self._data.batches):
                codes, is_by_sample = batches.labels.codes, batches.labels.offsets is None
                codes = codes.repeat(self._data.sample_sizes) if is_by_sample else codes
                categories = Categories(codes.astype(np.int32), list(batches.labels.names))
                title = "Batch, corrected" if style.corrected else "Batch, before correction"
                return _map_categories(style, title, categories)
            case "quality":
                flags = self._quality_flags
                title = "Quality flags" if flags.labels else "No row is flagged"
                return _map_categories(style, title, flags)
            case "comparison" if comparisons:
                return _map_effects(style, comparisons)
        raise InputError(f"This data cannot be coloured by {style.by}.")

    @cached_property
    def _quality_flags(self) -> Categories:
        """Each row's first flag. Quality control needs whole samples, in a sub-map too."""
        dataset, rows = self._loaded.dataset, self._loaded.subset_rows
        chunks = [chunk for chunk in dataset.get_chunks() if chunk.n_rows]
        codes = np.concatenate(list(map_chunks(QualityFilter().bind(dataset), chunks)))
        codes = codes if rows is None else codes[rows]
        flags = [flag for flag in Exclusion if flag and flag in codes]
        lookup = np.full(len(Exclusion), -1, np.int32)
        lookup[flags] = range(len(flags))
        return Categories(lookup[codes], [f.name.capitalize().replace("_", " ") for f in flags])

    def _map_column(self, style: Style, features: FeatureCache) -> ColorMap:
        name, data = style.column, self._data
        is_categorical = name not in data.numeric_columns or style.categorical
        if is_categorical or (is_categorical is None and data.is_code_column(name)):
            return _map_categories(style, features.get_title(name), data.get_categories(name))
        axis = Axis.from_column(features, name)
        levels = self._get_column_levels(axis)
        return _map_levels(
            style,
            features.get_title(name),
            axis.compute_labels(),
            lambda projected: projected.select(levels),
            "" if axis.transform == NONE else f"Input units, on the scale {axis.transform}",
        )

    def _read_column_levels(self, axis: Axis) -> np.ndarray:
        # Searching among the levels' edges is faster than transforming every value.
        edges = axis.to_values(np.arange(0.5, 255) / 255)

        def find_levels(values: np.ndarray) -> np.ndarray:
            return np.where(np.isnan(values), -1, np.searchsorted(edges, values)).astype(np.int32)

        return self._data.read_column(axis.name, find_levels)

    def _map_difference(self, style: Style, state: AtlasState, assigned: ProjectedRows) -> ColorMap:
        codes, labels, _ = self._data.get_categories(style.grouping)
        if max(style.first, style.second) >= len(labels):
            raise InputError(f"That grouping has {len(labels)} groups; choose among them.")
        codes = assigned.select(codes)
        first = codes == style.first
        second = ~first & (codes >= 0) if style.second == ALL_OTHERS else codes == style.second
        samples = assigned.select(self._data.get_categories(SAMPLE).codes)
        log_ratios = compute_log_ratios(state, assigned.landmark, samples, first, second)
        levels = np.append(compute_levels(log_ratios, (-_MAX_LOG_RATIO, _MAX_LOG_RATIO)), -1)
        labels = [*labels, labels[1 - style.first] if len(labels) == 2 else "all others"]
        return _map_levels(
            style,
            f"{labels[style.first]} vs {labels[style.second]}",
            _make_ticks(["¼", "½", "1", "2", "4"]),
            lambda projected: levels.astype(np.int32)[projected.landmark],
            "Ratio of their shares of rows",
            "diverging",
        )


def _make_ticks(labels: Sequence[str]) -> list[Json]:
    return [{"position": i / (len(labels) - 1), "label": label} for i, label in enumerate(labels)]


def _map_novelty(style: Style, state: AtlasState) -> ColorMap:
    def compute_novelty_levels(projected: ProjectedRows) -> np.ndarray:
        novelty = state.calibration.compute_novelty(projected.landmark, projected.distance)
        return compute_levels(novelty, (0, _MAX_NOVELTY))

    ticks = _make_ticks(["0", "0.5", "1", f"≥{_MAX_NOVELTY}"])
    return _map_levels(style, "Novelty", ticks, compute_novelty_levels)


def _map_effects(style: Style, comparisons: ComparisonResults) -> ColorMap:
    if (measure := comparisons.measures.get(style.measure)) is None:
        raise InputError(f"The comparisons have no measure {style.measure!r}.")
    limit = float(np.abs(measure.effect[np.isfinite(measure.effect)]).max(initial=0)) or 1
    effect, caption = measure.effect, measure.unit
    if style.significant_only:
        effect = np.where(measure.q < _MAX_Q, effect, np.nan)
        caption += f"; grey where q is not below {_MAX_Q}"
    levels = np.append(compute_levels(effect, (-limit, limit)), np.int32(-1))
    return _map_levels(
        style,
        style.measure,
        Axis(NONE, -limit, limit).compute_labels(),
        lambda projected: levels[projected.select(comparisons.codes)],
        caption,
        "diverging",
    )


def _map_categories(style: Style, title: str, categories: Categories) -> ColorMap:
    codes, labels, omitted_count = categories
    colors = get_palette(style.qualitative, len(labels))
    fractions = np.bincount(codes + 1, minlength=len(labels) + 1)[1:] / len(codes)
    return _map_codes(
        title, labels, colors, fractions, lambda projected: projected.select(codes), omitted_count
    )


def _map_codes(
    title: str,
    labels: list[str],
    colors: np.ndarray,
    fractions: np.ndarray,
    get_codes: RowFunction,
    omitted_count: int = 0,
) -> ColorMap:
    listed = zip(labels[:_MAX_LEGEND_ENTRIES], colors, fractions.tolist(), strict=False)
    entries = [
        {"label": label, "color": format_hex_color(color), "fraction": fraction}
        for label, color, fraction in listed
    ]
    omitted_count += len(labels) - len(entries)
    return ColorMap(
        "qualitative",
        _make_legend(title, entries=entries, omitted=omitted_count),
        lambda projected: ColorTable.from_categories(get_codes(projected), colors),
        get_codes,
    )


def _map_levels(
    style: Style,
    title: str,
    ticks: list[Json],
    get_levels: RowFunction,
    caption: str = "",
    palette_type: PaletteType = "sequential",
) -> ColorMap:
    ramp = style.sequential if palette_type == "sequential" else style.diverging
    legend = _make_legend(title, ramp=sample_ramp(ramp), ticks=ticks, caption=caption)
    get_levels = lru_cache(4)(get_levels)
    return ColorMap(
        palette_type, legend, lambda projected: ColorTable.from_levels(get_levels(projected), ramp)
    )


def _make_legend(title: str, **parts: object) -> Json:
    return {
        "title": title,
        "entries": [],
        "omitted": 0,
        "ramp": [],
        "ticks": [],
        "caption": "",
    } | parts


def compute_density_levels(projected: ProjectedRows) -> np.ndarray:
    """Return the density of rows around each row, on a square-root scale."""
    xy, size = projected.xy, _DENSITY_GRID_SIZE
    subset = slice(None, None, len(xy) // 20_000 + 1)
    cells = np.zeros(len(xy), np.int32)
    for axis in (0, 1):
        low, high = compute_value_range(xy[subset, axis])
        steps = (xy[:, axis] - np.float32(low)) * np.float32(0.8 * size / (high - low)) + 0.1 * size
        cells = cells * size + np.fmin(np.fmax(steps, 0), size - 1).astype(np.int32)
    counts = np.bincount(cells[np.isfinite(xy[:, 0] + xy[:, 1])], minlength=size**2)
    sigma = np.clip(300 / np.sqrt(len(xy)), 1.2, 8)
    density = np.sqrt(gaussian_filter(counts.reshape(size, size).astype(float), sigma)).ravel()
    return compute_levels(density, (0, compute_value_range(density[cells[subset]])[1] or 1))[cells]


def compute_log_ratios(
    state: AtlasState,
    landmark: np.ndarray,
    sample: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
) -> np.ndarray:
    """Return, around each landmark, log2 of the fraction of `first` rows over that of `second`.

    Within each of the two masks, every sample has the same weight.
    """
    index, n_landmarks = state.index, len(state.clusters)
    neighbors = index.find_nearest(index.landmarks, min(_SMOOTHING_NEIGHBORS, n_landmarks))[0]
    fractions, sizes = [], []
    for mask in (first & (landmark >= 0), second & (landmark >= 0)):
        if not mask.any():
            return np.zeros(n_landmarks)
        weights = 1 / np.maximum(np.bincount(sample[mask]), 1)
        totals = np.bincount(landmark[mask], weights[sample[mask]], n_landmarks)
        fractions.append(totals[neighbors].mean(axis=1) / totals.sum())
        sizes.append(np.count_nonzero(mask))
    prior = _PSEUDOCOUNT / min(sizes)
    return np.log2((fractions[0] + prior) / (fractions[1] + prior))
