"""The base of every estimator: one input path, parameters frozen at `fit`, and saving."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import Matrix, Seed, as_matrix, require_finite
from somscape._data.adapters.memory import MatrixSource, is_lazy
from somscape._data.batch import Batch, RowResults
from somscape._data.source import Chunk, Source
from somscape._parallel.executor import get_executor
from somscape._parallel.threads import limit_threads
from somscape.io.dataset import open_source
from somscape.preprocessing.pipeline import BatchReader, Pipeline

logger = logging.getLogger("somscape")

#: An array, a sparse matrix, a DataFrame, a Dask collection, or what `read` takes or returns.
type Data = Any
#: Computes results for a matrix of the model's rows, on `n_jobs` threads. A row without a result
#: is recognized by the first array.
type RowFunction = Callable[[np.ndarray, int | None], RowResults]

#: An array of up to this many values is converted in one call, not by the chunk.
MAX_DIRECT_VALUES = 2**16
_RUNTIME_PARAMS = ("n_jobs", "device")


def accepts_dask[Method: Callable[..., Any]](method: Method) -> Method:
    """Make `method(self, X)` return a lazy result if `X` is a Dask collection."""

    @functools.wraps(method)
    def dispatch(self: Estimator, X: Data, *args: Any, **kwargs: Any) -> Any:
        if type(X) is np.ndarray or not is_lazy(X):
            return method(self, X, *args, **kwargs)
        self._require_fitted()
        if self._pipeline.corrections:  # A block alone does not know its rows' batches.
            return method(self, self._open(X), *args, **kwargs)
        from somscape._data.adapters.dask import map_lazily

        return map_lazily(X, partial(_call_on_block, self, method.__name__, args, kwargs))

    return dispatch  # type: ignore[return-value]


def limits_threads[Method: Callable[..., Any]](method: Method) -> Method:
    """Keep everything that `method` calls, readers included, within the estimator's `n_jobs`."""

    @functools.wraps(method)
    def call_with_limit(self: Estimator, *args: Any, **kwargs: Any) -> Any:
        with limit_threads(self.n_jobs):
            return method(self, *args, **kwargs)

    return call_with_limit  # type: ignore[return-value]


class Estimator[Params](BaseEstimator):
    """What all estimators share.

    `fit` calls `_start_fit`, works on the returned copy, and ends with `_set_fitted_state`, so an
    error leaves the estimator unchanged. Fitted methods read `_params`, never the constructor's
    attributes: `set_params` affects the next `fit` only, except for `n_jobs` and `device`.
    """

    n_jobs: int
    random_state: Seed

    _pipeline: Pipeline
    _params: Params  #: The validated parameters.
    _settings: dict[str, Any]  #: The constructor's arguments at `fit`, which are saved.
    _reader_notes: tuple[str, ...] = ()
    _allows_nan: ClassVar[bool] = False
    _checks_finite: ClassVar[bool] = True  #: Whether an array is scanned before it is learned.

    def _parse_params(self) -> Params:
        """Validate the constructor's arguments."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self._allows_nan
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_pipeline" in self.__dict__

    def _require_fitted(self) -> None:
        if "_pipeline" not in self.__dict__:  # Faster than scikit-learn's check, for single rows.
            check_is_fitted(self)

    @property
    def n_features_in_(self) -> int:
        return self._pipeline.columns.n_features_in

    @property
    def feature_names_in_(self) -> np.ndarray:
        if (names := self._pipeline.columns.feature_names_in) is None:
            raise AttributeError(f"This {type(self).__name__} was fitted without column names.")
        return np.array(names, object)

    @property
    def notes_(self) -> tuple[str, ...]:
        """What the readers decided or skipped, and what could not be done as requested."""
        self._require_fitted()
        return (*self._reader_notes, *self._get_model_notes())

    def _get_model_notes(self) -> tuple[str, ...]:
        return ()

    def _log_model_notes(self) -> None:
        for note in self._get_model_notes():
            logger.warning(note)

    def _freeze_params(self) -> Self:
        self._params, self._settings = self._parse_params(), self.get_params(deep=False)
        return self

    def _start_fit(self, X: Data, *, ordered: bool = False) -> tuple[Self, Source]:
        """Return an unfitted copy with frozen parameters, and `X` opened for learning."""
        estimator = type(self)(**self.get_params(deep=False))._freeze_params()
        source = estimator._open_for_learning(X, ordered=ordered)
        estimator._reader_notes = source.notes
        return estimator, source

    def _set_fitted_state(self, fitted: Self) -> Self:
        for name in [name for name in self.__dict__ if name.endswith("_")]:
            del self.__dict__[name]
        self.__dict__.update(fitted.__dict__)
        return self

    def _get_read_options(self) -> dict[str, Any]:
        return dict(self._pipeline.read_options) if self.__sklearn_is_fitted__() else {}

    def _open(self, X: Data) -> Source:
        """Open `X` with the saved reading options, and log what its reader decided or skipped."""
        if isinstance(X, Source):
            return X
        with limit_threads(self.n_jobs):
            source = open_source(X, self._get_read_options())
        for note in source.notes:
            logger.warning(note)
        return source

    def _open_for_learning(self, X: Data, *, ordered: bool = False) -> Source:
        if ordered and is_lazy(X):
            raise InputError("partial_fit takes rows in order; pass a Dask collection to fit.")
        source = self._open(X)
        if isinstance(source, MatrixSource) and self._checks_finite:
            require_finite(source.matrix)
        return source

    def _read_batches(self, source: Source) -> Iterator[Batch]:
        """Yield every chunk's batch, in order."""
        reader = self._pipeline.bind(source)
        return get_executor(source, self.n_jobs).map(reader.read, source.get_chunks())

    def _sample_rows(self, source: Source, n_rows: int, rng: np.random.Generator) -> np.ndarray:
        """Return up to `n_rows` included rows in random order, with equal quotas by sample."""
        executor = get_executor(source, self.n_jobs)
        rows = self._pipeline.bind(source).sample(source, n_rows, rng, executor).select_included()
        require_rows(len(rows))
        return rows

    def _takes_directly(self, X: Data) -> bool:
        """Tell whether `X` takes the fast route, which skips sources, chunks and threads."""
        return (
            isinstance(X, np.ndarray)
            and X.size <= MAX_DIRECT_VALUES
            and not self._pipeline.needs_source
        )

    def _map_rows(self, X: Data, compute: RowFunction) -> RowResults:
        """Return `compute`'s results for every row. Only an array's rows must all have one.

        If the pipeline has row filters, "excluded" holds each row's `Exclusion`.
        """
        self._require_fitted()
        if self._takes_directly(X):
            array = as_matrix(X)
            results = compute(self._pipeline.convert_array(array), self.n_jobs)
            _require_results(array, _find_missing_results(results))
            return results
        source = self._open(X)
        with limit_threads(self.n_jobs):  # A step may read the source when it is bound.
            reader, chunks = self._pipeline.bind(source), source.get_chunks()
        n_rows = sum(chunk.n_rows for chunk in chunks)
        no_codes = np.empty(0, np.int8) if reader.filters else None
        no_rows = Batch(np.empty((0, len(reader.names)), np.float32), 0, range(0), no_codes)
        results = {
            name: np.empty((n_rows, *array.shape[1:]), array.dtype)
            for name, array in reader.convert(no_rows).apply(lambda m: compute(m, 1)).items()
        }
        compute_chunk = partial(_compute_chunk, reader, compute, self.n_jobs)
        offset, invalid_rows = 0, [np.empty(0, np.intp)]
        outputs = get_executor(source, self.n_jobs).map(compute_chunk, chunks)
        for chunk, (chunk_results, chunk_invalid_rows) in zip(chunks, outputs, strict=True):
            for name, array in chunk_results.items():
                results[name][offset : offset + chunk.n_rows] = array
            invalid_rows.append(offset + chunk_invalid_rows)
            offset += chunk.n_rows
        self._report_invalid_rows(source, np.concatenate(invalid_rows), n_rows)
        return {name: source.restore_row_order(array) for name, array in results.items()}

    def _report_invalid_rows(self, source: Source, rows: np.ndarray, n_rows: int) -> None:
        if isinstance(source, MatrixSource):
            _require_results(source.matrix, rows)
        elif len(rows):
            logger.warning(
                "%d of %d rows have a missing or infinite value; their results are -1 or NaN.",
                len(rows),
                n_rows,
            )

    def _save_settings(self) -> State:
        """Return the arguments at `fit`, without those that suit only one machine or process."""
        settings = {k: v for k, v in self._settings.items() if k not in _RUNTIME_PARAMS}
        if not isinstance(settings["random_state"], int | np.integer):
            settings["random_state"] = None
        return settings

    @classmethod
    def _from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{k: v for k, v in settings.items() if k != "device"})._freeze_params()


def require_rows(row_count: int) -> None:
    if not row_count:
        raise InputError("Every row has a missing, infinite or too large value in a chosen column.")


def _call_on_block(
    estimator: Estimator, method_name: str, args: tuple, kwargs: dict[str, Any], block: Data
) -> Any:
    return getattr(estimator, method_name)(block, *args, **kwargs)


def _compute_chunk(
    reader: BatchReader, compute: RowFunction, n_jobs: int | None, chunk: Chunk
) -> tuple[RowResults, np.ndarray]:
    """Return a chunk's results, and the rows that have none although no filter excluded them."""
    batch = reader.read(chunk)
    results = batch.apply(lambda matrix: compute(matrix, n_jobs))
    rows = _find_missing_results(results)
    return results, rows if batch.filter_codes is None else rows[batch.filter_codes[rows] == 0]


def _find_missing_results(results: RowResults) -> np.ndarray:
    array = next(iter(results.values()))
    array = array if array.ndim == 1 else array[:, 0]
    return (~np.isfinite(array) if array.dtype.kind == "f" else array < 0).nonzero()[0]


def _require_results(X: Matrix, invalid_rows: np.ndarray) -> None:
    if len(invalid_rows):
        require_finite(X, rows=invalid_rows)
        raise InputError(f"Row {invalid_rows[0]} of X has a value that is too large for float32.")
