"""The state of a drift detector, which works on preprocessed rows."""

from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import check_count
from somscape._compute.cpu import drift
from somscape._data.duplicates import drop_repeated_rows
from somscape._data.matrices import is_finite
from somscape.centroid.monitor import DriftMonitor, LevelHistory
from somscape.estimators.novelty_calibration import split_blocks
from somscape.estimators.novelty_scorer import NoveltyScorer, ScorerParams, select_leading_columns
from somscape.estimators.sliding_window import SlidingWindow
from somscape.landmarks.kmeans import fit_kmeans
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.imputation import impute_rows

_RETAINED_WINDOWS = 10
#: The number of finished episodes whose changes are retained; memory would otherwise be unbounded.
MAX_EXPLAINED_EPISODES = 200


class DriftParams(NamedTuple):
    window: int
    expected_run_length: float
    lags: int
    false_alarm_rate: float

    @property
    def min_reference_rows(self) -> int:
        return max(self.window, 20) + self.lags


class Episode(NamedTuple):
    """A range of flagged rows, counted from 0 at the first row passed to `update`."""

    start: int
    end: int | None  #: The first row that is not flagged; None while the episode lasts.
    peak: float  #: The highest `level_`.
    columns: tuple[str, ...]  #: Those that had changed most when it started.


class ColumnChanges(NamedTuple):
    """The columns of `DriftDetector.explain`."""

    names: tuple[str, ...]
    shift: np.ndarray
    spread: np.ndarray
    share: np.ndarray
    reference: np.ndarray
    observed: np.ndarray


def _stack_lags(rows: np.ndarray, lags: int) -> np.ndarray:
    """Append to each row the `lags` rows before it, newest first. The first `lags` are dropped."""
    if len(rows) <= lags:
        return np.empty((0, rows.shape[1] * (lags + 1)), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(rows, lags + 1, axis=0)
    return np.ascontiguousarray(windows[..., ::-1].transpose(0, 2, 1)).reshape(len(windows), -1)


class DriftStream:
    """The monitor and novelty scorer of a reference, and the episodes of the rows since."""

    monitor: DriftMonitor
    scorer: NoveltyScorer
    notes: tuple[str, ...]
    _seed: int

    def __init__(self, params: DriftParams, transformer: ColumnTransformer) -> None:
        self.params, self._transformer, self.names = params, transformer, transformer.names
        self.row_count, self.history = 0, LevelHistory()
        self.episodes: list[Episode] = []
        self._changes_by_start: dict[int, ColumnChanges] = {}
        self.recent = SlidingWindow(
            _RETAINED_WINDOWS * params.window + params.lags, len(self.names)
        )
        self._imputes = True  # Format version 1 skips incomplete rows.
        self._missing_balances = np.zeros(len(self.names), np.int32)
        self.is_missing, self.has_missing = np.zeros(len(self.names), np.uint8), False

    @property
    def is_drifting(self) -> bool:
        return bool(self.episodes) and self.episodes[-1].end is None

    def get_names(self, mask: np.ndarray) -> tuple[str, ...]:
        return tuple(self.names[index] for index in np.flatnonzero(mask))

    def fit(self, reference: np.ndarray, rng: np.random.Generator, n_jobs: int | None) -> None:
        """Make finite rows in time order the reference, which ends any episode."""
        window, run_length, lags, false_alarm_rate = self.params
        if len(reference) < self.params.min_reference_rows:
            raise InputError(
                f"The reference has {len(reference):,} usable rows, and needs at least "
                f"{self.params.min_reference_rows:,}; ten windows are better. Give more, or "
                "shorten window."
            )
        rows = _stack_lags(reference, lags)
        n_landmarks = 63 if rows.shape[1] <= 32 else 127 if rows.shape[1] <= 96 else 255
        # Landmarks overfit their rows' excursions, so the monitor calibrates on other rows.
        training, holdout = split_blocks(rows)
        n_landmarks = min(n_landmarks, len(holdout))
        landmarks = fit_kmeans(holdout, n_landmarks, rng, max_epochs=3, n_jobs=n_jobs)
        monitor = DriftMonitor.fit(training, landmarks, reference, window, run_length, rng, n_jobs)
        scorer_params = ScorerParams(false_alarm_rate=false_alarm_rate)
        training, holdout = split_blocks(drop_repeated_rows(rows))
        self.scorer = NoveltyScorer.fit(training, holdout, scorer_params, rng, n_jobs=n_jobs)
        self._end_episode(self.row_count)
        self.monitor, self._seed = monitor, int(rng.integers(2**63))
        self.notes = self._build_warnings(len(rows), monitor.calibration.block)

    def _build_warnings(self, row_count: int, block_length: int) -> tuple[str, ...]:
        run_length, required, reason = self.params.expected_run_length, 10 * self.params.window, ""
        if block_length > 1:
            required = max(required, min(100 * block_length, round(run_length)))
            reason = " Its rows depend on those before them, so they count for less."
        if row_count >= required:
            return ()
        return (
            f"The reference's {row_count:,} rows are too few to calibrate a run length of "
            f"{run_length:,.0f}; that takes about {required:,}.{reason}",
        )

    def refit_recent(self, n_jobs: int | None) -> None:
        """Make the retained rows the reference, without those before the current episode."""
        count = self.row_count - self.episodes[-1].start if self.is_drifting else None
        rows = impute_rows(self.recent.get_last(count), self.scorer.index.landmarks)
        self.fit(rows, np.random.default_rng([self._seed, self.row_count]), n_jobs)

    def continue_from(self, previous: DriftStream) -> None:
        """Take over the row count, the episodes and the history of `previous`."""
        previous._end_episode(previous.row_count)
        self.row_count, self.history = previous.row_count, previous.history
        self.episodes, self._changes_by_start = previous.episodes, previous._changes_by_start

    def find_usable_rows(self, matrix: np.ndarray) -> np.ndarray:
        finite = np.isfinite(matrix)
        return finite.any(axis=1) if self._imputes else finite.all(axis=1)

    def copy_lag_window(self) -> SlidingWindow:
        window = SlidingWindow(self.params.lags + 1, len(self.names))
        window.extend(self.recent.get_last(self.params.lags))
        return window

    def build_lagged_rows(self, matrix: np.ndarray, preceding: SlidingWindow) -> np.ndarray:
        """Return each row with its lags, imputed; all NaN if it is unusable or lacks lags."""
        lags = self.params.lags
        is_complete = is_finite(matrix)
        if is_complete and not lags:
            return matrix
        indices = (
            np.arange(len(matrix)) if is_complete else np.flatnonzero(self.find_usable_rows(matrix))
        )
        stacked = _stack_lags(np.concatenate([preceding.get_last(lags), matrix[indices]]), lags)
        stacked = impute_rows(stacked, self.scorer.index.landmarks)
        if len(stacked) == len(matrix):
            return stacked
        lagged = np.full((len(matrix), stacked.shape[1]), np.nan, np.float32)
        lagged[indices[len(indices) - len(stacked) :]] = stacked
        return lagged

    def track_missing(
        self, matrix: np.ndarray
    ) -> list[tuple[int, tuple[str, ...], tuple[str, ...]]]:
        """Return (row, columns now missing, columns now restored) for the next rows' changes."""
        if not self.has_missing and is_finite(matrix):
            return []
        state, toggles = self.is_missing.copy(), np.zeros(matrix.shape, np.uint8)
        drift.track_missing(matrix, self._missing_balances, self.is_missing, toggles.ravel())
        self.has_missing, changes = bool(self._missing_balances.any()), []
        for row in np.flatnonzero(toggles.any(axis=1)).tolist():
            state ^= toggles[row]
            missing, restored = toggles[row] & state, toggles[row] & ~state
            changes.append(
                (self.row_count + row, self.get_names(missing), self.get_names(restored))
            )
        return changes

    def update(self, lagged: np.ndarray, matrix: np.ndarray, n_jobs: int | None) -> np.ndarray:
        """Process the next rows, given their `build_lagged_rows`; return their drift flags."""
        monitor, is_drifting, first_row = self.monitor, self.is_drifting, self.row_count
        flags = np.ones(len(matrix), bool) if is_drifting else np.zeros(len(matrix), bool)
        is_complete = lagged is matrix or is_finite(matrix)
        toggles = monitor.track(
            lagged, matrix, is_complete, is_drifting, self.history, first_row, n_jobs
        )
        for index in toggles:
            flags[index:] = is_drifting = not is_drifting
            if is_drifting:
                columns = self.select_changed_columns()
                self.episodes.append(Episode(first_row + index, None, monitor.level, columns))
            else:
                self._end_episode(first_row + index)
        if is_drifting and monitor.peak_level > self.episodes[-1].peak:
            self.episodes[-1] = self.episodes[-1]._replace(peak=monitor.peak_level)
        self.recent.extend(matrix if is_complete else matrix[self.find_usable_rows(matrix)])
        self.row_count += len(matrix)
        return flags

    def _end_episode(self, row: int) -> None:
        if self.is_drifting:
            episode, changes_by_start = self.episodes[-1], self._changes_by_start
            changes_by_start[episode.start] = self._compute_changes(at_peak=True)
            self.episodes[-1] = episode._replace(end=row, peak=self.monitor.peak_level)
            if len(changes_by_start) > MAX_EXPLAINED_EPISODES:
                del changes_by_start[next(iter(changes_by_start))]

    def select_changed_columns(self) -> tuple[str, ...]:
        """Return the columns in which the recent rows differ most from the reference."""
        change = self.monitor.compute_changes()[2]
        significant = np.maximum(
            change - 4 / self.params.window, 0
        )  # Two standard errors, squared.
        return select_leading_columns(significant if significant.any() else change, self.names)

    def _compute_changes(self, *, at_peak: bool) -> ColumnChanges:
        shift, spread, change, *means = self.monitor.compute_changes(at_peak=at_peak)
        with np.errstate(over="ignore"):
            reference, observed = self._transformer.invert(np.array(means))
        share = change / (change.sum() or 1)
        return ColumnChanges(self.names, shift, spread, share, reference, observed)

    def find_changes(self, episode: Episode | None) -> ColumnChanges | None:
        """Return the changes at the peak of `episode`, or in the recent rows if that is None."""
        if episode is None or (self.is_drifting and episode.start == self.episodes[-1].start):
            return self._compute_changes(at_peak=episode is not None)
        return self._changes_by_start.get(episode.start)

    def to_state(self) -> State:
        changes = [
            [start, None if names == self.names else names, np.array(table)]
            for start, (names, *table) in self._changes_by_start.items()
        ]
        return {
            "monitor": self.monitor.to_state(),
            "scorer": self.scorer.to_state(),
            "recent": self.recent.get_last(),
            "episodes": self.episodes,
            "episode_changes": changes,
            "history": [self.history.levels.copy(), self.history.bin_size],
            "imputes": self._imputes,
            "missing": np.array([self._missing_balances, self.is_missing]),
            "rows_seen": self.row_count,
            "seed": self._seed,
            "notes": self.notes,
        }

    @classmethod
    def from_state(
        cls, state: State, params: DriftParams, transformer: ColumnTransformer
    ) -> DriftStream:
        self, n_columns = cls(params, transformer), len(transformer.names)
        width = n_columns * (params.lags + 1)
        self.episodes = [
            Episode(start, end, peak, tuple(names)) for start, end, peak, names in state["episodes"]
        ]
        peak_level = self.episodes[-1].peak if self.is_drifting else 1.0
        self.monitor = DriftMonitor.from_state(state["monitor"], n_columns, width, peak_level)
        self.scorer = NoveltyScorer.from_state(state["scorer"], width)
        self.recent.extend(state["recent"].reshape(len(state["recent"]), n_columns))
        self.row_count = check_count(state["rows_seen"], "its row count", 0)
        self._seed, self.notes = check_count(state["seed"], "its seed", 0), tuple(state["notes"])
        self._imputes = bool(state.get("imputes"))
        for start, names, table in state.get("episode_changes", ()):
            self._changes_by_start[start] = ColumnChanges(tuple(names or self.names), *table)
        if "history" in state:
            self.history.levels[:], bin_size = state["history"]
            self.history.bin_size = check_count(bin_size, "its bin size")
            self._missing_balances[:], self.is_missing[:] = state["missing"]
            self.has_missing = bool(self._missing_balances.any())
        return self
