"""Detecting when a stream's distribution departs from its reference."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._base.serialization import State
from somscape._base.validation import (
    Seed,
    as_generator,
    as_matrix,
    check_count,
    check_number,
    require_finite,
)
from somscape._data.matrices import make_row_slices
from somscape.estimators.base import Data, limits_threads, logger
from somscape.estimators.drift_input import as_table, convert_single_row, read_reference_rows
from somscape.estimators.drift_stream import (
    MAX_EXPLAINED_EPISODES,
    DriftParams,
    DriftStream,
    Episode,
)
from somscape.estimators.preprocessed import PreprocessedEstimator
from somscape.estimators.preprocessor import Preprocessor
from somscape.preprocessing.pipeline import Pipeline

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

#: The maximum number of values in a row with its lags.
MAX_WIDTH = 4096
_REFERENCE_ROWS, _REFERENCE_VALUES = 2**17, 2**26
_BLOCK_VALUES = 2**22


class DriftDetector(PreprocessedEstimator[DriftParams]):
    """Raises an alarm while a stream's recent rows are distributed unlike the reference.

    Rows are one row, an array, a DataFrame or files. For a single series, a 1-D input is many rows.
    An array must be finite; in a table, a row with missing values is judged by its other columns.

    Ensures: the flags do not depend on how rows are batched, or on saving and loading in between.

    Parameters
    ----------
    window : int, default 200
        About how many recent rows count. A longer window finds smaller changes, later.
    expected_run_length : int, default 10_000
        The mean number of rows until a false alarm.
    lags : int, default 0
        How many earlier rows to join to each one, so that the shape of a series counts too.
    false_alarm_rate : float, default 0.01
        The share of ordinary rows whose `novelty` exceeds 1.
    preprocessor : "auto", None or Preprocessor, default "auto"
        "auto" standardizes every column, so that no wide column masks a narrow one.
    random_state : int, Generator or None, default 0
    n_jobs : int, default -1

    Attributes
    ----------
    episodes_ : list of Episode
    drifting_ : bool, whether the last episode still lasts
    level_ : float, the distance from the reference as a multiple of the one that raises an alarm
    missing_columns_ : tuple of str, the columns that are currently mostly empty
    n_seen_ : int, the rows passed to `update`
    notes_ : tuple of str, why the run length may be off
    preprocessor_ : Preprocessor
    n_features_in_, feature_names_in_
    """

    _archive_name = "DriftDetector"
    _stream: DriftStream

    def __init__(
        self,
        window: int = 200,
        expected_run_length: float = 10_000,
        *,
        lags: int = 0,
        false_alarm_rate: float = 0.01,
        preprocessor: Preprocessor | str | None = "auto",
        random_state: Seed = 0,
        n_jobs: int = -1,
    ) -> None:
        self.window = window
        self.expected_run_length = expected_run_length
        self.lags = lags
        self.false_alarm_rate = false_alarm_rate
        self.preprocessor = preprocessor
        self.random_state = random_state
        self.n_jobs = n_jobs

    @property
    def episodes_(self) -> list[Episode]:
        return self._stream.episodes

    @property
    def drifting_(self) -> bool:
        return self._stream.is_drifting

    @property
    def level_(self) -> float:
        return self._stream.monitor.level

    @property
    def missing_columns_(self) -> tuple[str, ...]:
        return self._stream.get_names(self._stream.is_missing)

    @property
    def n_seen_(self) -> int:
        return self._stream.row_count

    def _parse_params(self) -> DriftParams:
        return DriftParams(
            check_count(self.window, "window", 2, 20_000),
            check_number(self.expected_run_length, "expected_run_length", 10, 1e12),
            check_count(self.lags, "lags", 0, MAX_WIDTH - 1),
            check_number(self.false_alarm_rate, "false_alarm_rate", 1e-5, 0.5),
        )

    def _get_model_notes(self) -> tuple[str, ...]:
        return self._stream.notes

    @limits_threads
    def fit(self, X: Data, y: object = None) -> Self:
        """Learn the reference distribution from rows in time order, and start a stream."""
        detector, source = self._start_fit(as_table(X, n_columns=1))
        rng, params = as_generator(self.random_state), detector._params
        if isinstance(self.preprocessor, str) and self.preprocessor == "auto":
            detector.preprocessor = Preprocessor(scale=True, random_state=int(rng.integers(2**31)))
        detector._fit_pipeline(source, rng)
        detector.preprocessor = self.preprocessor
        width = len(detector.preprocessor_.columns_) * (params.lags + 1)
        if params.lags and width > MAX_WIDTH:
            raise InputError(
                f"With its lags a row has {width:,} values; the maximum is {MAX_WIDTH:,}."
            )
        max_rows = max(min(_REFERENCE_ROWS, _REFERENCE_VALUES // width), 20 * params.window)
        rows = read_reference_rows(source, detector._pipeline.bind(source), max_rows)
        return self._set_fitted_state(detector._start_stream(rows, rng))

    def _fit_converted(
        self, rows: np.ndarray, preprocessor: Preprocessor, rng: np.random.Generator
    ) -> Self:
        """Fit to finite rows that `preprocessor` has already converted."""
        preprocessor = preprocessor._without_encoder("watch")
        self.preprocessor_, self._pipeline = preprocessor, Pipeline(preprocessor._columns)
        return self._freeze_params()._start_stream(rows, rng)

    def _start_stream(self, reference: np.ndarray, rng: np.random.Generator) -> Self:
        self._stream = DriftStream(self._params, self.preprocessor_._columns.transformer)
        self._stream.fit(reference, rng, self.n_jobs)
        self._log_model_notes()
        return self

    def update(self, rows: Data) -> np.ndarray:
        """Take the next rows, and return whether each lies in an episode of drift."""
        self._require_fitted()
        stream, flags = self._stream, []
        row = convert_single_row(rows, self.preprocessor_)
        if row is not None and not (self._params.lags or stream.has_missing):
            return stream.update(row, row, self.n_jobs)
        for matrix in self._read_blocks(rows) if row is None else [row]:
            for index, missing, _ in stream.track_missing(matrix):
                if missing:
                    message = "No values in %s as of row %d; the other columns are still monitored."
                    logger.warning(message, format_list(missing, 12), index)
            lagged = stream.build_lagged_rows(matrix, stream.recent)
            if lagged is not matrix and (count := np.sum(~stream.find_usable_rows(matrix))):
                logger.warning("%d of %d rows are missing, and are skipped.", count, len(matrix))
            flags.append(stream.update(lagged, matrix, self.n_jobs))
        return flags[0] if len(flags) == 1 else np.concatenate([np.empty(0, bool), *flags])

    def novelty(self, rows: Data) -> np.ndarray:
        """Return the novelty of the next rows, without taking them; NaN where lags are missing."""
        self._require_fitted()
        stream, scores = self._stream, [np.empty(0, np.float32)]
        preceding = stream.copy_lag_window()
        for matrix in self._read_blocks(rows):
            lagged = stream.build_lagged_rows(matrix, preceding)
            scores.append(stream.scorer.compute_novelty(lagged, self.n_jobs))
            preceding.extend(
                matrix[stream.find_usable_rows(matrix)] if self._params.lags else matrix[:0]
            )
        return np.concatenate(scores)

    def _read_blocks(self, rows: Data) -> Iterator[np.ndarray]:
        """Yield converted rows in blocks. An array is validated before its first block."""
        n_columns = len(self.preprocessor_.columns_)
        rows = as_table(rows, n_columns)
        if self._takes_directly(rows):
            matrices: Iterable[np.ndarray] = [self._pipeline.convert_array(as_matrix(rows, "rows"))]
            require_finite(as_matrix(rows, "rows"), "rows")
        else:
            matrices = (batch.values for batch in self._read_batches(self._open_for_learning(rows)))
        size = max(_BLOCK_VALUES // (n_columns * (self._params.lags + 1)), 1)
        for matrix in matrices:
            yield from (matrix[block] for block in make_row_slices(len(matrix), size))

    def explain(self, episode: Episode | int | None = None) -> "pd.DataFrame":
        """Return how each column differs from the reference, largest change first.

        By default it describes the recent rows. Pass an `episode`, or its index in `episodes_`, to
        describe the rows at its peak. The pandas DataFrame has the `shift` of the mean and the
        `spread`, both in the reference's standard deviations, each column's `share` of the change,
        and the `reference` and `observed` means in the input's units.
        """
        import pandas as pd

        self._require_fitted()
        if not (episode is None or isinstance(episode, Episode)):
            if not (count := len(self.episodes_)):
                raise InputError("There is no episode to explain.")
            episode = self.episodes_[check_count(episode, "episode", -count, count - 1)]
        if (changes := self._stream.find_changes(episode)) is None:
            raise InputError(
                f"{episode} has no recorded changes; a detector retains those of its last "
                f"{MAX_EXPLAINED_EPISODES} episodes."
            )
        columns = changes._asdict()
        table = pd.DataFrame(columns, pd.Index(columns.pop("names"), name="column"))
        return table.sort_values("share", ascending=False, kind="stable")

    def plot(self) -> "Figure":
        """Return a Matplotlib figure of `level_` over the stream, with the episodes shaded."""
        from somscape.plotting.figure import SceneFigure
        from somscape.plotting.streams import draw_drift

        self._require_fitted()
        scene = draw_drift(*self._stream.history.get_levels(self.n_seen_), self.episodes_)
        return SceneFigure.from_scene(scene, 150)

    @limits_threads
    def rebaseline(self, reference: Data = None) -> Self:
        """Accept a new normal, which ends any episode. The history and the row count stay.

        Without a `reference` it is the last ten windows of the stream, but no rows from before
        the current episode.
        """
        self._require_fitted()
        if reference is None:
            self._stream.refit_recent(self.n_jobs)
            self._log_model_notes()
            return self
        fitted = type(self)(**self._settings).set_params(n_jobs=self.n_jobs).fit(reference)
        fitted._stream.continue_from(self._stream)
        return self._set_fitted_state(fitted.set_params(**self.get_params(deep=False)))

    def to_state(self) -> State:
        return super().to_state() | self._stream.to_state()

    @classmethod
    def from_state(cls, state: State) -> Self:
        self = super().from_state(state)
        transformer = self.preprocessor_._columns.transformer
        self._stream = DriftStream.from_state(state, self._params, transformer)
        return self
