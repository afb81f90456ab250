"""The groups of rows that the explorer lists: populations, and the clusters without a name."""

from functools import cached_property, lru_cache

import numpy as np

from somscape.comparison.naming import suggest_names
from somscape.comparison.populations import Populations
from somscape.estimators.atlas.describer import find_dimensions
from somscape.estimators.atlas.regions import RegionStep
from somscape.estimators.atlas.state import AtlasState
from somscape.explorer.axes import Axis
from somscape.explorer.feature_cache import FeatureCache
from somscape.explorer.projection_cache import ProjectedRows
from somscape.explorer.row_names import RowNames
from somscape.explorer.settings import Json
from somscape.plotting.palettes import map_value_colors

_MAX_MEDIAN_ROWS = 2000
_MAX_HEATMAP_COLUMNS = 60


class Groups:
    """The partition of the rows under one atlas state.

    Attributes
    ----------
    names : each group's population name; empty for an unnamed cluster.
    clusters : each group's cluster numbers; empty for a population that is named row by row.
    color_indices : each group's index in a palette, as in the report.
    cluster_groups : each cluster's group; -1 if a classifier names its rows.
    """

    def __init__(
        self,
        state: AtlasState,
        features: FeatureCache,
        suggestions: list[str],
        row_names: RowNames,
    ) -> None:
        self.state, self._features, self.suggestions = state, features, suggestions
        populations = Populations(state.cluster_names, state.populations, state.names_all_rows)
        self.names, self.clusters = populations.names, populations.clusters
        self.color_indices = populations.color_indices
        self.cluster_groups = populations.cluster_to_population
        self._landmark_groups = np.append(self.cluster_groups[state.clusters], -1).astype(np.int32)
        lookup = np.array([*map(self.names.index, state.populations), -1], np.int32)
        self._region_groups, self._class_groups = (
            None if codes is None else lookup[codes] for codes in row_names
        )
        self.get_codes = lru_cache(2)(self._get_codes)
        self.count_rows = lru_cache(1)(self._count_rows)

    @cached_property
    def labels(self) -> list[str]:
        """Each group's name, or else its cluster's number and suggested name."""

        def describe_cluster(number: int) -> str:
            suggestion = self.suggestions[number]
            return f"{number}: {suggestion}" if suggestion else f"Cluster {number}"

        pairs = zip(self.names, self.clusters, strict=True)
        return [name or describe_cluster(clusters[0]) for name, clusters in pairs]

    def find_groups(self, landmark: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
        """Return the group of the `rows` (None for all) with those landmarks; -1 if excluded."""
        codes, selector = self._landmark_groups[landmark], slice(None) if rows is None else rows
        if self._class_groups is not None:
            codes = np.where((codes < 0) & (landmark >= 0), self._class_groups[selector], codes)
        if self._region_groups is not None:
            region_groups = self._region_groups[selector]
            codes = np.where((region_groups >= 0) & (landmark >= 0), region_groups, codes)
        return codes

    def to_region_steps(self, groups: list[int]) -> list[RegionStep]:
        """Return the steps that find the rows of `groups` in any data; none for a class."""
        classes = self.state.classifier.names if self.state.classifier else ()
        if any(self.names.index(name) in groups for name in classes):
            return []
        steps = [RegionStep(landmarks=np.flatnonzero(np.isin(self._landmark_groups[:-1], groups)))]
        return steps + [
            RegionStep("add" if self.names.index(name) in groups else "remove", region=region)
            for name, region in self.state.regions
        ]

    def _get_codes(self, projected: ProjectedRows) -> np.ndarray:
        return self.find_groups(projected.landmark, projected.rows)

    def _count_rows(self, projected: ProjectedRows) -> np.ndarray:
        return np.bincount(self.get_codes(projected) + 1, minlength=len(self.names) + 1)[1:]

    @cached_property
    def _preview_codes(self) -> np.ndarray:
        features = self._features
        landmark = features.assign_preview(self.state.index)
        return self.find_groups(landmark, features.preview_rows)

    @cached_property
    def _label_weights(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The (group, landmark) pairs that have rows in the preview, and their row counts."""
        landmark, count = self._features.assign_preview(self.state.index), len(self.state.clusters)
        keys = (self._preview_codes.astype(np.int64) * count + landmark)[landmark >= 0]
        keys, row_counts = np.unique(keys, return_counts=True)
        return keys // count, keys % count, row_counts

    def find_label_anchors(self, positions: np.ndarray) -> dict[int, int]:
        """Return, by group, its landmark that is nearest to the group's center on the map."""
        groups, landmarks, weights = self._label_weights
        points, totals = positions[landmarks], np.bincount(groups, weights)
        sums = np.column_stack([np.bincount(groups, weights * axis) for axis in points.T])
        distances = np.hypot(*(points - sums[groups] / totals[groups, None]).T)
        order = np.argsort(-distances)  # The last entry of each group wins.
        return dict(zip(groups[order].tolist(), landmarks[order].tolist(), strict=True))

    @cached_property
    def heatmap(self) -> tuple[list[Json], np.ndarray, np.ndarray]:
        """The columns, and by group and column the median in input units and its color."""
        features, data = self._features, self._features.data
        readable = features.list_readable_columns()
        measured = {c.name for c in data.schema if not c.left_out}.union(features.names)
        names = [name for name in readable if name in measured] or features.names
        names = names[:_MAX_HEATMAP_COLUMNS]
        medians = compute_medians(
            features.get_preview_values(names), self._preview_codes, len(self.names)
        )
        colors = [
            map_value_colors(Axis.from_column(features, name).to_positions(column), (0, 1))
            for name, column in zip(names, medians.T, strict=True)
        ]
        columns = [{"name": name, "label": features.get_title(name)} for name in names]
        return columns, medians, np.stack(colors, axis=1)


def compute_medians(matrix: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    """Return each code's column medians over its first rows, ignoring NaN; NaN if it has none."""
    order = np.argsort(codes, kind="stable")
    offsets = np.searchsorted(codes[order], np.arange(count + 1))
    medians, columns = np.full((count, matrix.shape[1]), np.nan), np.arange(matrix.shape[1])
    for code in np.flatnonzero(np.diff(offsets)):
        rows = order[offsets[code] : offsets[code + 1]][:_MAX_MEDIAN_ROWS]
        values = np.sort(matrix[rows].T)  # NaN sorts last.
        sizes = np.count_nonzero(~np.isnan(values), axis=1)
        medians[code] = values[columns, (sizes - 1) // 2] / 2 + values[columns, sizes // 2] / 2
    return medians


def suggest_cluster_names(state: AtlasState, features: FeatureCache) -> list[str]:
    """Describe each cluster by the map's numeric columns, apart from an embedding's dimensions."""
    count, fitted = len(state.cluster_names), features.preprocessor
    dimensions = set(find_dimensions(fitted.schema_, fitted.columns_, fitted._columns.named))
    indices = [i for i in fitted._columns.summary_indices if fitted.columns_[i] not in dimensions]
    if not indices:
        return [""] * count
    clusters = np.append(state.clusters, -1)[features.assign_preview(state.index)]
    if features.reader.corrections:
        values = features.encoder.decode_numeric(features.preview, indices)
    else:
        values = features.reader.transform(features.get_preview_values(features.names))[:, indices]
    types = {c.measurement_type for c in fitted.schema_ if c.name in fitted.columns_}
    return suggest_names(
        compute_medians(values, clusters, count),
        [fitted.titles_[fitted.columns_[index]] for index in indices],
        markers=not types & {"plain", "embedding"},
        sizes=np.bincount(clusters + 1, minlength=count + 1)[1:],
    )
