"""The base of `OnlineKMeans` and `SOM`: all that does not depend on the learning rule."""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from somscape._base.errors import InputError
from somscape._base.serialization import File, State, write_archive
from somscape._base.validation import Matrix, as_generator, as_matrix
from somscape._compute.backend import check_device
from somscape._data.adapters.memory import MatrixSource, MemorySource, is_lazy
from somscape._data.batch import RowResults
from somscape._data.source import Source
from somscape.estimators.base import Data, Estimator, accepts_dask, limits_threads
from somscape.estimators.preprocessor import Preprocessor
from somscape.landmarks.index import LandmarkIndex, require_assigned, require_measurable
from somscape.landmarks.kmeans import get_sample_size
from somscape.landmarks.online import OnlineLandmarks
from somscape.preprocessing.pipeline import Pipeline
from somscape.preprocessing.selection import RawColumns


class LandmarkParams(NamedTuple):
    """The validated parameters. `grid` is None for k-means, which ignores `sigma`."""

    n_landmarks: int
    alpha: float
    grid: np.ndarray | None
    sigma: float


class LandmarkEstimator(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator[LandmarkParams]
):
    """Arrays, DataFrames and Dask collections are used untransformed.

    Files go through a default `Preprocessor`, and then so does all later input.
    """

    device: str
    preprocessor_: Preprocessor
    _stream: OnlineLandmarks
    _checks_finite = False  # The search finds such rows without another pass.

    def _fit_landmarks(
        self, rows: Matrix, weights: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        raise NotImplementedError

    def _start_stream(self, rng: np.random.Generator, **initial_state: Any) -> None:
        n_landmarks, alpha, grid, sigma = self._params
        seed = int(rng.integers(2**32))
        self._stream = OnlineLandmarks(
            n_landmarks, grid, alpha=alpha, sigma=sigma, seed=seed, **initial_state
        )

    def _fit_pipeline(self, source: Source, X: Data) -> None:
        if isinstance(source, MemorySource) or is_lazy(X):
            names = tuple(column.name for column in source.schema) if source.named else None
            self._pipeline = Pipeline(RawColumns(len(source.schema), names, type(self).__name__))
        else:
            self.preprocessor_ = Preprocessor(missing="exclude", n_jobs=self.n_jobs).fit(source)
            self._pipeline = self.preprocessor_._pipeline

    def _read_in_memory(self, source: Source, sample_weight: ArrayLike | None) -> Matrix | None:
        """Return all rows of data that are in memory; None for other data."""
        if not isinstance(source, MemorySource):
            if sample_weight is not None:
                raise InputError("sample_weight needs rows in memory: an array or a DataFrame.")
            return None
        if isinstance(source, MatrixSource) and self._is_raw:
            return self._pipeline.convert_array(source.matrix)
        names, transform = self._pipeline.columns.bind(source)
        return transform(source.read_matrix(0, source.n_rows, names))

    @property
    def _is_raw(self) -> bool:
        return isinstance(self._pipeline.columns, RawColumns)

    def _takes_directly(self, X: Data) -> bool:
        # With nothing to convert, the index splits an array of any size better by itself.
        return super()._takes_directly(X) or (isinstance(X, np.ndarray) and self._is_raw)

    def _report_invalid_rows(self, source: Source, rows: np.ndarray, n_rows: int) -> None:
        if len(rows) and isinstance(source, MemorySource):
            require_measurable(as_matrix(self._read_in_memory(source, None)))
        super()._report_invalid_rows(source, rows, n_rows)

    @limits_threads
    def fit(self, X: Data, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit on a random sample of the rows, then label them all.

        `X` is a finite array, sparse matrix or DataFrame. It may also be a Dask collection or
        what `read` takes or returns; then there are no weights, and `labels_` is not computed.

        Ensures: the same seed gives the same bits for every `n_jobs`; after an error, the
        estimator is unchanged.
        """
        check_device(self.device)
        fitted, source = self._start_fit(X)
        fitted._fit_pipeline(source, X)
        rng = as_generator(self.random_state)
        if (rows := fitted._read_in_memory(source, sample_weight)) is None:
            n_columns = len(fitted._pipeline.bind(source).names)
            size = get_sample_size(fitted._params.n_landmarks, n_columns)
            rows = fitted._sample_rows(source, size, rng)
        weights = _check_weights(sample_weight, rows.shape[0])
        if not rows.shape[0]:
            raise InputError(f"X has no rows to fit on (0 sample(s), shape={rows.shape}).")
        if weights is not None and not weights.any():
            raise InputError("sample_weight must not be all zero.")

        index = LandmarkIndex(fitted._fit_landmarks(rows, weights, rng), self.device)
        labels, distances = _find_nearest(index, rows, self.n_jobs).values()
        require_assigned(rows, labels)
        counts = np.bincount(labels, weights, len(index.landmarks))
        fitted._start_stream(rng, landmarks=index.landmarks, counts=counts)
        if isinstance(source, MemorySource):
            fitted.labels_, fitted.inertia_ = labels, _sum_squares(distances, weights)
        return self._set_fitted_state(fitted)

    @limits_threads
    def partial_fit(self, X: Data, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn from each row once, in order, continuing from any earlier call or `fit`.

        Ensures: the result does not depend on how the rows are split into calls. Rows sorted by
        group leave landmarks in every group. After an error in an array, nothing has been learned.
        """
        if self.__sklearn_is_fitted__():
            learner, source = self, self._open_for_learning(X, ordered=True)
        else:
            check_device(self.device)
            learner, source = self._start_fit(X, ordered=True)
            learner._fit_pipeline(source, X)
            learner._start_stream(as_generator(self.random_state))
        if (rows := learner._read_in_memory(source, sample_weight)) is None:
            for batch in learner._read_batches(source):
                learner._stream.update(batch.select_included())
        else:
            require_measurable(rows)
            learner._stream.update(rows, _check_weights(sample_weight, rows.shape[0]))
        if learner is not self:
            if not learner._stream.n_rows:
                raise InputError("The first call needs a row whose sample_weight is not zero.")
            self._set_fitted_state(learner)
        for outdated in ("labels_", "inertia_"):
            self.__dict__.pop(outdated, None)
        return self

    def _get_index(self) -> LandmarkIndex:
        self._require_fitted()
        return self._stream.get_index(self.device)

    @property
    def cluster_centers_(self) -> np.ndarray:
        """The landmarks, in float64; read-only."""
        self._require_fitted()
        return self._stream.get_index().landmarks

    @accepts_dask
    def predict(self, X: Data) -> np.ndarray:
        """Return each row's nearest landmark; in files, -1 for a row with a missing value."""
        return self._map_rows(X, partial(_find_nearest, self._get_index()))["landmark"]

    def score(self, X: Data, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return minus the weighted sum of squared distances to the nearest landmarks."""
        distances = self._map_rows(X, partial(_find_nearest, self._get_index()))["distance"]
        weights = _check_weights(sample_weight, len(distances))
        return -_sum_squares(np.nan_to_num(distances), weights)

    def save(self, file: File) -> None:
        """Write the model, which `load` opens ready for more `partial_fit`; not its `labels_`."""
        write_archive(file, type(self).__name__, self.to_state())

    def to_state(self) -> State:
        self._require_fitted()
        return {
            "settings": self._save_settings(),
            "stream": self._stream.to_state(),
            "columns": self._pipeline.columns.feature_names_in,
            "preprocessor": None if self._is_raw else self.preprocessor_.to_state(),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        settings = {k: tuple(v) if isinstance(v, list) else v for k, v in state["settings"].items()}
        model = cls._from_settings(settings)
        model._stream = OnlineLandmarks.from_state(state["stream"])
        if state["preprocessor"]:
            model.preprocessor_ = Preprocessor.from_state(state["preprocessor"])
            model._pipeline = model.preprocessor_._pipeline
        else:
            n_columns = model._stream.get_index().landmarks.shape[1]
            names = state["columns"] and tuple(state["columns"])
            model._pipeline = Pipeline(RawColumns(n_columns, names, cls.__name__))
        return model


def _check_weights(sample_weight: ArrayLike | None, n_rows: int) -> np.ndarray | None:
    """Return one float64 weight for each row, or None if none were given."""
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, np.float64)
    if weights.shape not in ((), (n_rows,)):
        raise InputError(f"sample_weight has shape {weights.shape}, but X has {n_rows} rows.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("sample_weight must be finite and not negative.")
    return np.full(n_rows, weights)


def _sum_squares(distances: np.ndarray, weights: np.ndarray | None) -> float:
    weighted = distances if weights is None else distances * weights
    return float(np.einsum("i,i->", weighted, distances))


def _find_nearest(index: LandmarkIndex, rows: Matrix, n_jobs: int | None) -> RowResults:
    landmarks, distances = index.find_nearest(rows, 1, n_jobs)
    return {"landmark": landmarks[:, 0], "distance": distances[:, 0]}
