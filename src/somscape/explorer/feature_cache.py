"""The explored rows in the landmarks' space, as the atlas's pipeline gives them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from somscape._base.errors import InputError
from somscape._data.batch import Batch, Exclusion
from somscape._data.matrices import select_finite_rows
from somscape._data.source import Chunk, FilteredSource, Source
from somscape._parallel.threads import map_chunks
from somscape.estimators.atlas.estimator import Atlas
from somscape.explorer.dataset_cache import DatasetCache, select_source_rows
from somscape.landmarks.index import LandmarkIndex
from somscape.preprocessing.transforms import NONE, Transform


class FeatureCache:
    """One pipeline bound to the data. A row that it excludes has NaN for every feature.

    Attributes
    ----------
    names : the data's names for the columns that shape the map.
    """

    def __init__(self, data: DatasetCache, atlas: Atlas) -> None:
        self.data, self.preprocessor = data, atlas.preprocessor_
        pipeline = atlas._pipeline
        if isinstance(data.source, FilteredSource):  # A sub-map's rows have passed the filters.
            pipeline = replace(pipeline, filters=())
        self.reader = pipeline.bind(data.source)
        self.names, self.encoder = self.reader.names, self.preprocessor._columns.encoder
        for name in self.names:
            if name not in data.numeric_columns:
                raise InputError(f"Column {name!r} is not numeric in every sample.")
        self._fitted_names = dict(zip(self.names, self.preprocessor.columns_, strict=True))
        self.assign_preview = lru_cache(1)(self._assign_preview)

    @cached_property
    def filter_codes(self) -> np.ndarray | None:
        """Each row's `Exclusion` by the row filters; None if the pipeline has none."""
        if not self.reader.filters:
            return None
        codes = map_chunks(self.reader.run_filters, self.data.source_chunks)
        return np.concatenate(list(map(np.asarray, codes)))

    @cached_property
    def preview_rows(self) -> np.ndarray:
        """A random sample of the rows that pass the filters, however few of all those are."""
        if self.filter_codes is None:
            return self.data.preview_rows
        if not len(rows := np.flatnonzero(self.filter_codes == Exclusion.INCLUDED)):
            raise InputError("The atlas's row filters exclude every row of this data.")
        size = min(len(rows), len(self.data.preview_rows))
        return np.random.default_rng(0).choice(rows, size, replace=False)

    def get_preview_values(self, names: Sequence[str]) -> np.ndarray:
        """Return the input's values of `preview_rows`."""
        if self.filter_codes is None:
            return self.data.get_preview(names)
        return self.data.read_rows(self.preview_rows, names)

    @cached_property
    def preview(self) -> np.ndarray:
        return self._convert_rows(self.preview_rows, self.get_preview_values(self.names))

    @cached_property
    def data_preview(self) -> np.ndarray:
        """The features of `data.preview_rows`, which include rows that filters exclude."""
        if self.filter_codes is None:
            return self.preview
        return self._convert_rows(self.data.preview_rows, self.data.get_preview(self.names))

    @cached_property
    def training_rows(self) -> np.ndarray:
        """The rows of `preview` that are not excluded."""
        if not len(rows := select_finite_rows(self.preview)):
            raise InputError("Every row has a missing or infinite value in a chosen column.")
        return rows

    @cached_property
    def uncorrected(self) -> FeatureCache:
        """The same rows without their batch correction."""
        features = copy.copy(self)
        features.reader = replace(self.reader, corrections=())
        features.assign_preview = lru_cache(1)(features._assign_preview)
        features.release()
        return features

    def select_fitted_rows(self) -> Source:
        """Return the rows to fit a preprocessor to. A child atlas has its parent's."""
        if self.filter_codes is None:
            return self.data
        mask = np.isin(self.filter_codes, [Exclusion.INCLUDED, Exclusion.OUTSIDE_PARENT])
        return select_source_rows(self.data, mask)

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._convert_rows(rows, self.data.read_rows(rows, self.names))

    def read_chunk(self, chunk_index: int, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the features of one chunk, or of the `rows` within it."""
        chunk = self.data.get_chunks()[chunk_index]
        indices = np.arange(chunk.n_rows) if rows is None else rows
        batch = Batch(chunk.read_matrix(self.names, rows), chunk.sample, chunk.start + indices)
        return self._convert(batch, self.data.chunk_offsets[chunk_index] + indices, chunk)

    def map_all(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return `function(features)` for all chunks, concatenated."""
        indices = range(len(self.data.get_chunks()))
        return np.concatenate(list(map_chunks(lambda i: function(self.read_chunk(i)), indices)))

    def _convert_rows(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self._convert(Batch(values, *self.data.locate_rows(rows)), rows)

    def _convert(self, batch: Batch, rows: np.ndarray, chunk: Chunk | None = None) -> np.ndarray:
        matrix = self.reader.convert(batch, chunk).values
        if self.filter_codes is None:
            return matrix
        return np.where(self.filter_codes[rows, None], np.float32(np.nan), matrix)

    def _assign_preview(self, index: LandmarkIndex) -> np.ndarray:
        """Return the nearest landmark of each row of `preview`, or -1."""
        return index.find_nearest(self.preview)[0][:, 0]

    def get_fitted_name(self, name: str) -> str:
        """Return the preprocessor's name for a column of the data."""
        return self._fitted_names.get(name, name)

    def get_title(self, name: str) -> str:
        return self.preprocessor.titles_.get(self.get_fitted_name(name), name)

    def get_transform(self, name: str) -> Transform:
        return self.preprocessor.transforms_.get(self.get_fitted_name(name), NONE)

    def get_weight(self, name: str) -> float:
        return (self.preprocessor.weights or {}).get(self.get_fitted_name(name), 1)

    def list_readable_columns(self) -> list[str]:
        """Return the numeric columns without embedding dimensions: the map's first."""
        schema = {column.name: column for column in self.data.schema}
        measured = [name for name in self.data.numeric_columns if not schema[name].left_out]
        names = dict.fromkeys([*self.names, *measured, *self.data.numeric_columns])
        return [name for name in names if schema[name].measurement_type != "embedding"]

    def release(self) -> None:
        """Free the matrices, which are computed again on demand."""
        for name in ("preview", "data_preview", "training_rows"):
            vars(self).pop(name, None)
