"""An atlas's map of some data, as a Matplotlib figure."""

from functools import partial
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._data.results import AXES, UNASSIGNED
from somscape._data.sampling import RowSample, locate_rows
from somscape._data.source import Chunk, Source
from somscape._parallel.executor import get_executor
from somscape.estimators.atlas.state import AtlasState
from somscape.estimators.preprocessor import Preprocessor
from somscape.plotting import maps
from somscape.plotting.export import SCREEN_DPI
from somscape.plotting.figure import SceneFigure
from somscape.plotting.palettes import MISSING_COLOR, compute_value_range, get_category_colors
from somscape.plotting.raster import ColorTable, Viewport, to_plane
from somscape.plotting.scene import Chart, Scene, draw_heading, stack_scenes
from somscape.preprocessing.names import ColumnFinder
from somscape.preprocessing.pipeline import BatchReader

_MAX_ROWS, _MAX_VALUES = 10**6, 2**25
_MAX_CATEGORIES = 39  #: Rarer ones are gray, as missing values are.
_SECONDS_PER_YEAR = 31_556_952


def plot_landmarks(state: AtlasState, color: str | ArrayLike, title: str) -> SceneFigure:
    if not isinstance(color, str) or color not in ("cluster", "population"):
        raise InputError("Without data only the clusters can be drawn. Pass the rows as X.")
    xy = to_plane(state.positions)
    viewport = Viewport.from_points(xy, 1000, xy)
    codes = state.compute_results(state.index.landmarks)["population"] if state.names_rows else None
    counts = state.dendrogram.counts
    panels = _draw_clusters(xy, viewport, state.clusters, counts, state, color, codes)
    return _make_figure(panels, title)


def plot_rows(
    state: AtlasState,
    preprocessor: Preprocessor,
    reader: BatchReader,
    source: Source,
    color: str | ArrayLike,
    title: str,
    n_jobs: int | None,
) -> SceneFigure:
    """See `Atlas.plot`."""
    sizes, n_features = source.count_rows(), state.index.landmarks.shape[1]
    if not isinstance(color, str) and np.shape(color) != (sizes.sum(),):
        raise InputError(
            f"color must be a name, or one value for each of the {sizes.sum():,} rows; "
            f"got shape {np.shape(color)}."
        )
    row_count, rng = min(_MAX_VALUES // n_features, _MAX_ROWS), np.random.default_rng(0)
    batch = reader.sample(source, row_count, rng, get_executor(source, n_jobs))
    rows = RowSample(batch.values, np.asarray(batch.sample), np.asarray(batch.rows))
    if not len(rows.row):
        raise InputError("There is no row to draw that has a finite value in every chosen column.")
    results = state.compute_results(batch.values, n_jobs)
    xy = to_plane(np.column_stack([results[axis] for axis in AXES if axis in results]))
    viewport = Viewport.from_points(xy, 1000, to_plane(state.positions))
    is_assigned = results["landmark"] >= 0
    weights = (sizes[rows.sample] / np.bincount(rows.sample)[rows.sample])[is_assigned]
    if not isinstance(color, str):
        input_rows = np.argsort(source.restore_row_order(np.arange(sizes.sum())), kind="stable")
        values = pd.Series(color).iloc[input_rows[(sizes.cumsum() - sizes)[rows.sample] + rows.row]]
    elif color in ("cluster", "population"):
        clusters = results["cluster"][is_assigned]
        codes = results["population"][is_assigned] if state.names_rows else None
        panels = _draw_clusters(xy[is_assigned], viewport, clusters, weights, state, color, codes)
        return _make_figure(panels, title)
    elif color == "novelty":
        values = pd.Series(results["novelty"], name=color)
    else:
        values = _read_column(preprocessor, source, color, rows, n_jobs).rename(color)
    return _make_figure(
        _draw_values(xy[is_assigned], viewport, values[is_assigned], weights), title
    )


def _make_figure(panels: list[Scene], title: str) -> SceneFigure:
    return SceneFigure.from_scene(Chart(panels, title, align_bottom=False).compose(), SCREEN_DPI)


def _read_column(
    preprocessor: Preprocessor, source: Source, query: str, rows: RowSample, n_jobs: int | None
) -> pd.Series:
    """Return the column that `query` names at the sampled `rows`, transformed if it is numeric."""
    schema = {column.name: column for column in source.schema}
    if query == "sample" and query not in schema:
        return pd.Series(pd.Categorical.from_codes(rows.sample, source.samples))
    columns = [schema[query]] if query in schema else ColumnFinder(source.schema).find_all(query)
    if len(columns) != 1:
        matches = format_list([column.name for column in columns], 8)
        raise InputError(f"color must name one column; {query!r} matches {matches}.")
    name, order = columns[0].name, np.lexsort([rows.row, rows.sample])
    selected = np.split(rows.row[order], np.cumsum(np.bincount(rows.sample)))
    read = partial(_read_rows, name=name, is_numeric=columns[0].numeric)
    parts = list(
        get_executor(source, n_jobs).map(read, *locate_rows(source, dict(enumerate(selected))))
    )
    values = pd.concat(parts, ignore_index=True).iloc[np.argsort(order)]
    if columns[0].numeric:
        return pd.Series(
            preprocessor._columns.build_unscaled_transformer([name])(values.to_numpy()[:, None])[
                :, 0
            ]
        )
    return values


def _read_rows(chunk: Chunk, rows: np.ndarray, *, name: str, is_numeric: bool) -> pd.Series:
    if is_numeric:
        return pd.Series(chunk.read_matrix([name], rows)[:, 0])
    return chunk.read_table([name]).column(0).take(rows).to_pandas(date_as_object=False)


def _draw_clusters(
    xy: np.ndarray,
    viewport: Viewport,
    clusters: np.ndarray,
    weights: np.ndarray,
    state: AtlasState,
    color: str,
    row_populations: np.ndarray | None = None,
) -> list[Scene]:
    names = list(enumerate(state.cluster_names))
    if color == "population":
        titles = [name or f"cluster {cluster}" for cluster, name in names]
        if row_populations is not None:
            clusters = np.where(row_populations >= 0, len(titles) + row_populations, clusters)
            titles += state.populations
        is_listed = [bool(name) or not state.names_all_rows for _, name in names]
        listed = [*compress(titles, is_listed), *titles[len(names) :]]
        labels = legend = list(dict.fromkeys(listed))
        clusters = np.array([labels.index(t) if t in labels else -1 for t in titles])[clusters]
    else:
        labels = [name or str(cluster) for cluster, name in names]
        legend = [f"{cluster}: {name}".removesuffix(": ") for cluster, name in names]
    return _draw_categories(xy, viewport, clusters, weights, labels, legend)


def _draw_values(
    xy: np.ndarray, viewport: Viewport, values: pd.Series, weights: np.ndarray
) -> list[Scene]:
    """Draw numbers and dates on a color scale, and anything else as categories."""
    values, name = values.infer_objects(), "" if values.name is None else str(values.name)
    if values.dtype.kind == "M":
        seconds = (values.dt.tz_localize(None) - pd.Timestamp(0).as_unit("s")).dt.total_seconds()
        values, name = 1970 + seconds / _SECONDS_PER_YEAR, f"{name}, year".removeprefix(", ")
    if values.dtype.kind in "iuf":
        numbers = values.to_numpy(float, na_value=np.nan)
        limits = compute_value_range(numbers)
        return [maps.draw_value_map(xy, numbers, limits, name, viewport, maps.MAP_SIZE, SCREEN_DPI)]
    if not isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype("string").replace("", None).astype("category")
    codes, categories = values.cat.codes.to_numpy(np.intp), values.cat.categories
    counts = np.bincount(codes[codes >= 0], minlength=len(categories))
    drawn = np.sort(
        np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MAX_CATEGORIES)]
    )
    old_to_new = np.full(len(categories) + 1, -1)
    old_to_new[drawn] = range(len(drawn))
    labels = [str(category) for category in categories[drawn]]
    other = "other or missing" if np.count_nonzero(counts) > len(drawn) else "missing"
    scene, legend = _draw_categories(
        xy, viewport, old_to_new[codes], weights, labels, labels, other
    )
    return [scene, stack_scenes([draw_heading(name, "", legend.width), legend], gap=3)]


def _draw_categories(
    xy: np.ndarray,
    viewport: Viewport,
    codes: np.ndarray,
    weights: np.ndarray,
    labels: list[str],
    legend: list[str],
    gray_label: str = "",
) -> list[Scene]:
    """Draw the map with `labels`, and its `legend`, in which `gray_label` stands for code -1."""
    colors = get_category_colors(len(labels))
    colors[[label == UNASSIGNED for label in labels]] = MISSING_COLOR
    table = ColorTable.from_categories(codes, colors)
    scene = maps.draw_map(xy, table, viewport, maps.MAP_SIZE, SCREEN_DPI)
    maps.add_labels(scene, viewport, xy, codes, labels, colors)
    sizes = np.bincount(codes % (len(labels) + 1), weights, len(labels) + 1)
    legend = legend + [gray_label] * bool(sizes[-1])
    return [scene, maps.draw_size_legend(legend, sizes, np.vstack([colors, MISSING_COLOR]))]
