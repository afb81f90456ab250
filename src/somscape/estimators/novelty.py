"""Flagging the rows that are unlike those seen before."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from sklearn.base import OutlierMixin

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import Seed, as_generator, check_choice, check_count, check_number
from somscape._compute.backend import check_device
from somscape._data.adapters.memory import is_lazy
from somscape._data.batch import RowResults
from somscape._data.duplicates import drop_repeated_rows
from somscape._data.source import Source
from somscape.estimators.atlas.fitting import check_auto_count
from somscape.estimators.base import Data, accepts_dask, limits_threads, require_rows
from somscape.estimators.novelty_calibration import HOLDOUT_ROWS, split_blocks
from somscape.estimators.novelty_scorer import NoveltyScorer, ScorerParams
from somscape.estimators.preprocessed import PreprocessedEstimator
from somscape.estimators.preprocessor import Preprocessor
from somscape.estimators.sliding_window import SlidingWindow
from somscape.landmarks.index import LandmarkIndex

if TYPE_CHECKING:
    import pandas as pd

    from somscape.centroid.kernel_centroid import KernelCentroid

_TRAINING_ROWS = 2**15
#: Past this width, half of the training rows are used.
_WIDE_COLUMNS = 128
_SAMPLE_VALUES = 2**25


class NoveltyParams(NamedTuple):
    scorer: ScorerParams
    memory: int


class NoveltyDetector(OutlierMixin, PreprocessedEstimator[NoveltyParams]):
    """Scores how unlike the training rows a row is; a score above 1 makes it novel.

    Data are an array, a sparse matrix, a DataFrame, an AnnData, paths, or the result of
    `somscape.read`. An array must be finite. In a table, a row with a missing or infinite value is
    not learned from; it scores NaN, and `predict` gives it -1.

    Parameters
    ----------
    method : {"landmarks", "centroid"}, default "landmarks"
        The distance to the nearest landmark, or to one kernel centroid of all rows.
    false_alarm_rate : float, default 0.01
        The share of fresh, ordinary rows that score above 1.
    n_landmarks : int or "auto", default "auto"
        "auto" takes up to 1,024.
    rare_share : float, default 0.01
        Groups smaller than this share of the training rows score higher. Raise it to flag
        larger groups of anomalies; 0 trusts every training row. For "landmarks" only.
    memory : int, default 10_000
        How many of the latest rows `partial_fit` remembers.
    metric : {"euclidean", "cosine"}, default "euclidean"
        "cosine" scales each row to unit length, as embeddings need.
    preprocessor : "auto", None or Preprocessor, default "auto"
    random_state : int, Generator or None, default 0
    n_jobs : int, default -1
    device : {"cpu", "cuda"}, default "cpu"

    Attributes
    ----------
    landmarks_ : ndarray of shape (n_landmarks, n_columns), in preprocessed units
    centroid_ : KernelCentroid, or None for the method "landmarks"
    offset_ : -1.0, as `decision_function` is `score_samples - offset_`
    preprocessor_ : Preprocessor
    n_features_in_, feature_names_in_
    """

    _archive_name = "NoveltyDetector"
    #: The landmarks and counts of `fit`, which represent its rows in `partial_fit`.
    _prior: tuple[np.ndarray, np.ndarray] | None

    def __init__(
        self,
        method: str = "landmarks",
        false_alarm_rate: float = 0.01,
        *,
        n_landmarks: int | str = "auto",
        rare_share: float = 0.01,
        memory: int = 10_000,
        metric: str = "euclidean",
        preprocessor: Preprocessor | str | None = "auto",
        random_state: Seed = 0,
        n_jobs: int = -1,
        device: str = "cpu",
    ) -> None:
        self.method = method
        self.false_alarm_rate = false_alarm_rate
        self.n_landmarks = n_landmarks
        self.rare_share = rare_share
        self.memory = memory
        self.metric = metric
        self.preprocessor = preprocessor
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device

    @property
    def landmarks_(self) -> np.ndarray:
        return self.scorer_.index.landmarks

    @property
    def centroid_(self) -> KernelCentroid | None:
        return self.scorer_.centroid

    def _parse_params(self) -> NoveltyParams:
        n_landmarks = check_auto_count(self.n_landmarks, "n_landmarks")
        check_device(self.device)
        check_choice(self.metric, "metric", ("euclidean", "cosine"))
        scorer = ScorerParams(
            check_choice(self.method, "method", ("landmarks", "centroid")),
            n_landmarks if isinstance(n_landmarks, int) else None,
            check_number(self.false_alarm_rate, "false_alarm_rate", 1e-5, 0.5),
            check_number(self.rare_share, "rare_share", 0, 0.5),
        )
        return NoveltyParams(scorer, check_count(self.memory, "memory", 50, 10**7))

    def _get_model_notes(self) -> tuple[str, ...]:
        return self.scorer_.calibration.notes

    @limits_threads
    def fit(self, X: Data, y: object = None) -> Self:
        """Learn from a sample of `X`, and set the threshold on other rows of it."""
        detector, source = self._start_fit(X)
        rng, params = as_generator(self.random_state), detector._params.scorer
        detector._fit_pipeline(source, rng)
        n_holdout = max(HOLDOUT_ROWS, math.ceil(20 / params.false_alarm_rate))
        width = len(detector.preprocessor_.columns_)
        n_training = min(_TRAINING_ROWS // (1 + (width > _WIDE_COLUMNS)), _SAMPLE_VALUES // width)
        n_training = max(n_training, 16 * (params.n_landmarks or 0))
        rows = drop_repeated_rows(detector._sample_rows(source, n_training + n_holdout, rng))
        # For few rows, leave-one-out distances to landmarks replace most of the holdout set.
        divisor = 10 if params.method == "landmarks" and len(rows) < 4 * HOLDOUT_ROWS else 5
        n_holdout = max(min(n_holdout, len(rows) // divisor), len(rows) - n_training)
        holdout, training = rows[:n_holdout], rows[n_holdout:]
        scorer = detector.scorer_ = NoveltyScorer.fit(
            training, holdout, params, rng, independent=True, device=self.device, n_jobs=self.n_jobs
        )
        detector._reset_stream(int(rng.integers(2**63)))
        detector._prior = scorer.index.landmarks, scorer.counts
        detector._log_model_notes()
        return self._set_fitted_state(detector)

    def _reset_stream(self, seed: int) -> None:
        self.offset_ = -1.0
        self._seed, self._n_streamed = seed, 0
        self._prior = None
        memory = self._params.memory
        self._recent = SlidingWindow(memory + memory // 8, len(self.preprocessor_.columns_))

    @limits_threads
    def partial_fit(self, X: Data, y: object = None) -> Self:
        """Learn from the next rows of a stream, and forget those more than `memory` rows back.

        The model is refitted at fixed row counts, each time that an eighth of what it remembers is
        new, so batch boundaries do not matter. The first batch decides the preprocessing.
        """
        check_device(self.device)
        if self.__sklearn_is_fitted__():
            return self._learn_stream(self._open_for_learning(X, ordered=True))
        detector, source = self._start_fit(X, ordered=True)
        rng = as_generator(self.random_state)
        detector._fit_pipeline(source, rng, is_first_batch=True)
        detector._reset_stream(int(rng.integers(2**63)))
        return self._set_fitted_state(detector._learn_stream(source))

    def _learn_stream(self, source: Source) -> Self:
        recent = SlidingWindow(self._recent.capacity, len(self.preprocessor_.columns_))
        n_streamed = 0
        for batch in self._read_batches(source):
            recent.extend(rows := batch.select_included())
            n_streamed += len(rows)
        if self._prior is None and not self._n_streamed:
            require_rows(n_streamed)
        previous_refit = self._get_refit_row_count()
        self._recent.extend(recent.get_last())
        self._n_streamed += n_streamed
        if (refit_row_count := self._get_refit_row_count()) > previous_refit:
            self._refit_window(refit_row_count)
        return self

    def _get_refit_row_count(self) -> int:
        """Return the row count of the latest scheduled refit."""
        count, step = self._n_streamed, self._params.memory // 8
        if self._prior is None:
            step = min(step, 2 ** max(count.bit_length() - 4, 0))
        return count - count % step

    def _refit_window(self, refit_row_count: int) -> None:
        (params, memory), n_later = self._params, self._n_streamed - refit_row_count
        rows = drop_repeated_rows(self._recent.get_last(memory + n_later)[: -n_later or None])
        (training, holdout), weights = split_blocks(rows), None
        if self._prior is not None and refit_row_count < memory:
            landmarks, counts = self._prior
            prior_weight = 0.8 * min((memory - refit_row_count) / counts.sum(), 1)
            weights = np.concatenate([prior_weight * counts, np.ones(len(training))])
            training = np.concatenate([landmarks, training])
            params = replace(params, n_landmarks=params.n_landmarks or len(landmarks))
        rng = np.random.default_rng([self._seed, refit_row_count])
        self.scorer_ = NoveltyScorer.fit(
            training, holdout, params, rng, weights=weights, device=self.device, n_jobs=self.n_jobs
        )

    def _get_scorer(self) -> NoveltyScorer:
        """Return the scorer on `device`, which may have been set since the fit."""
        self._require_fitted()
        if self.scorer_.index.device != self.device:
            self.scorer_ = replace(self.scorer_, index=LandmarkIndex(self.landmarks_, self.device))
        return self.scorer_

    @accepts_dask
    def novelty(self, X: Data) -> np.ndarray:
        """Return each row's novelty: `false_alarm_rate` of ordinary rows exceed 1."""
        return self._map_rows(X, partial(_compute_result, self._get_scorer().compute_novelty))[
            "result"
        ]

    def score_samples(self, X: Data) -> np.ndarray:
        """Return minus the novelty: the lower, the more unusual."""
        return -self.novelty(X).astype(np.float64)

    def decision_function(self, X: Data) -> np.ndarray:
        """Return 1 minus the novelty, which is negative for a novel row."""
        return self.score_samples(X) + 1

    def predict(self, X: Data) -> np.ndarray:
        """Return -1 for a novel row and 1 for an ordinary one."""
        return 2 * (self.novelty(X) <= 1).astype(np.int64) - 1

    def explain(self, X: Data) -> "pd.DataFrame":
        """Return each column's share of each row's score, as a pandas DataFrame; rows sum to 1."""
        import pandas as pd

        if is_lazy(X):
            raise InputError("explain takes rows in memory; select those of interest first.")
        compute, source = (
            partial(_compute_result, self._get_scorer().compute_attributions),
            self._open(X),
        )
        attributions, columns = (
            self._map_rows(source, compute)["result"],
            self.preprocessor_.columns_,
        )
        return pd.DataFrame(attributions, source.get_row_labels(), list(columns), copy=False)

    def to_state(self) -> State:
        return super().to_state() | {
            "scorer": self.scorer_.to_state(),
            "seed": self._seed,
            "rows_streamed": self._n_streamed,
            "recent": self._recent.get_last(),
            "prior": self._prior,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        self = super().from_state(state)
        width = len(self.preprocessor_.columns_)
        self.scorer_ = NoveltyScorer.from_state(state["scorer"], width)
        self._reset_stream(check_count(state["seed"], "its seed", 0))
        self._n_streamed = check_count(state["rows_streamed"], "its row count", 0)
        self._recent.extend(state["recent"].reshape(len(state["recent"]), width))
        if state["prior"] is not None:
            landmarks, counts = state["prior"]
            self._prior = landmarks.reshape(len(counts), width), counts
        return self


def _compute_result(
    compute: Callable[..., np.ndarray], rows: np.ndarray, n_jobs: int | None
) -> RowResults:
    return {"result": compute(rows, n_jobs)}
