"""The plot of one column against another."""

from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from somscape.estimators.atlas.regions import RegionStep
from somscape.explorer.axes import Axis
from somscape.explorer.feature_cache import FeatureCache
from somscape.explorer.projection_cache import ProjectedRows
from somscape.explorer.selection import Selection


class Plot:
    """The rows' positions on two axes, which run from 0 to 1; NaN for rows not in `subset`."""

    def __init__(self, features: FeatureCache, x: str, y: str, subset: Selection | None) -> None:
        self._data, self._features, self._subset = features.data, features, subset
        self.row_count = np.count_nonzero(subset.mask) if subset else self._data.row_count
        self.axes = [Axis.from_column(features, name, with_tails=True) for name in (x, y)]
        self.titles = [
            features.get_title(axis.name) + f" ({axis.scale_name})" * bool(axis.scale_name)
            for axis in self.axes
        ]
        self._names = [x, y]
        self.get_points = lru_cache(4)(self._get_points)

    def to_region_step(self, vertices: np.ndarray) -> RegionStep | None:
        """Convert a polygon to the map's features, if those are just the two axes rescaled.

        A region cannot express that only the rows of a gate are plotted.
        """
        features = self._features
        reader, transformer = features.reader, features.preprocessor._columns.transformer
        is_rescaled = not (reader.normalize or reader.corrections or features.encoder.reduction)
        if self._subset or not (is_rescaled and set(self._names) <= set(features.names)):
            return None
        columns = list(map(features.names.index, self._names))
        low, high = np.array([(axis.low, axis.high) for axis in self.axes]).T
        vertices = low + vertices * (high - low) - transformer.centres[columns]
        return RegionStep("add", vertices / transformer.scales[columns], columns=columns)

    def _to_positions(self, values: np.ndarray) -> np.ndarray:
        columns = [axis.to_positions(c) for axis, c in zip(self.axes, values.T, strict=True)]
        return np.clip(np.column_stack(columns), -1e30, 1e30).astype(np.float32)

    @cached_property
    def _all_positions(self) -> np.ndarray:
        xy = self._data.map_all(lambda chunk: self._to_positions(chunk.read_matrix(self._names)))
        if self._subset:
            xy[~self._subset.mask] = np.nan
        return xy

    @cached_property
    def _preview_positions(self) -> np.ndarray:
        xy = self._to_positions(self._data.get_preview(self._names))
        if self._subset:
            xy[~self._subset.mask[self._data.preview_rows]] = np.nan
        return xy

    def _get_points(self, rows: ProjectedRows) -> ProjectedRows:
        """Return all rows or the preview, with their positions in the plot as `xy`."""
        xy = self._all_positions if rows.rows is None else self._preview_positions[: len(rows.xy)]
        return replace(rows, xy=xy)
