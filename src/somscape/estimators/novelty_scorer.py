"""Scoring preprocessed rows for novelty, and attributing a score to columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._compute.cpu.novelty import compute_residuals
from somscape.centroid.features import estimate_gamma
from somscape.estimators.novelty_calibration import (
    NoveltyCalibration,
    build_calibration_notes,
    estimate_upper_quantile,
    trim_outliers,
)
from somscape.kernels import RBF
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import fit_kmeans

if TYPE_CHECKING:
    from somscape.centroid.kernel_centroid import KernelCentroid

_MAX_AUTO_LANDMARKS = 1024
#: A kernel narrower than the median distance follows the data's shape, not only its center.
_GAMMA_FACTOR = 8
_MAX_LEADING_COLUMNS = 5
_SCALE_SAMPLE_ROWS = 2048


@dataclass(frozen=True)
class ScorerParams:
    method: str = "landmarks"
    n_landmarks: int | None = None
    false_alarm_rate: float = 0.01
    rare_share: float = 0.01


@dataclass(frozen=True)
class NoveltyScorer:
    """Landmarks and their calibration, optionally with a kernel centroid that gives distances."""

    index: LandmarkIndex
    calibration: NoveltyCalibration
    counts: np.ndarray
    centroid: "KernelCentroid | None" = None
    #: Reciprocal robust variances, scaled so that a quarter of the rows have a residual above 1.
    #: Anomalies among the training rows inflate a column's standard deviation, but not these.
    column_weights: np.ndarray | None = None

    @classmethod
    def fit(
        cls,
        training: np.ndarray,
        holdout: np.ndarray,
        params: ScorerParams,
        rng: np.random.Generator,
        *,
        weights: np.ndarray | None = None,
        independent: bool = False,
        device: str = "cpu",
        n_jobs: int | None = -1,
    ) -> NoveltyScorer:
        """Fit to finite `training` rows, and set the threshold on `holdout`.

        With `independent`, the rows are not autocorrelated, so leave-one-out estimates are valid.
        """
        count = params.n_landmarks or min(max(len(training) * 4 // 5, 1), _MAX_AUTO_LANDMARKS)
        landmarks = fit_kmeans(training, count, rng, weights, None, 4, device, n_jobs)
        index, rate = LandmarkIndex(landmarks, device), params.false_alarm_rate
        if independent and params.rare_share:
            index = trim_outliers(index, training, n_jobs)
        counts = index.compute_totals(training, weights, n_jobs).counts
        if params.method == "landmarks":
            pooled = training if independent else None
            calibration = NoveltyCalibration.calibrate(
                index, counts, holdout, pooled, rate, params.rare_share, n_jobs
            )
            scorer = cls(index, calibration, counts)
            return scorer._fit_weights(training, holdout, n_jobs) if params.rare_share else scorer

        from somscape.centroid.kernel_centroid import KernelCentroid

        kernel = RBF(_GAMMA_FACTOR * estimate_gamma(training))
        centroid = KernelCentroid(kernel, fixed_dictionary=landmarks, n_jobs=n_jobs or 1)
        weights = np.ones(len(training)) if weights is None else weights
        centroid.train(training, 1.0, weights / weights.sum())
        distances = centroid.distance(holdout if len(holdout) else training)
        # The distance saturates far from the data, and must still exceed the threshold there.
        ceiling = np.sqrt(1 + centroid.squared_norm) * (1 - 1e-6)
        ceiling = min(ceiling, max(np.quantile(distances, 1 - rate / 2), 1e-6))
        threshold = float(np.clip(estimate_upper_quantile(distances, rate), 1e-6, ceiling))
        notes = build_calibration_notes(len(holdout), rate)
        calibration = NoveltyCalibration(threshold, np.zeros((len(landmarks), 3)), notes)
        return cls(index, calibration, counts, centroid)

    def _fit_weights(
        self, training: np.ndarray, holdout: np.ndarray, n_jobs: int | None
    ) -> NoveltyScorer:
        columns = np.sort(training[:: len(training) // _SCALE_SAMPLE_ROWS + 1].T).astype(float)
        tail, deviations = columns.shape[1] // 10, columns.std(axis=1)
        scales = (columns[:, -1 - tail] - columns[:, tail]) / 2.56  # The normal interdecile range.
        scales = np.where(scales > 0, np.maximum(scales, deviations / 10), deviations)
        weights = np.divide(1, scales**2, out=np.zeros_like(scales), where=scales > 0)
        holdout = holdout[:: len(holdout) // _SCALE_SAMPLE_ROWS + 1]
        nearest = self.index.find_nearest(holdout, n_jobs=n_jobs)[0][:, 0]
        residuals = self._compute_residuals(holdout, nearest, weights)
        unit = np.quantile(residuals, 0.75) if len(residuals) else 0
        return replace(self, column_weights=weights / unit) if unit > 0 else self

    def _compute_residuals(
        self, matrix: np.ndarray, nearest: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        residuals, matrix = np.empty(len(matrix)), np.ascontiguousarray(matrix, np.float32)
        compute_residuals(matrix, nearest, self.index.landmarks, weights, residuals)
        return residuals

    def compute_novelty(self, matrix: np.ndarray, n_jobs: int | None = -1) -> np.ndarray:
        """Return each row's novelty, or NaN if the row is not finite."""
        if self.centroid is not None:
            finite = np.isfinite(matrix).all(axis=1)
            novelty = np.full(len(matrix), np.nan, np.float32)
            novelty[finite] = self.centroid.distance(matrix[finite]) / self.calibration.threshold
            return novelty
        nearest, distance = (a[:, 0] for a in self.index.find_nearest(matrix, n_jobs=n_jobs))
        if self.column_weights is None:
            return self.calibration.compute_novelty(nearest, distance)
        residuals = self._compute_residuals(matrix, nearest, self.column_weights)
        return self.calibration.compute_novelty(nearest, distance, residuals)

    def compute_attributions(self, matrix: np.ndarray, n_jobs: int | None = -1) -> np.ndarray:
        """Return each column's fraction of each row's squared distance from ordinary rows."""
        landmarks, penalties = self.index.landmarks, self.calibration.isolation_penalties
        nearest = self.index.find_nearest(matrix, n_jobs=n_jobs)[0][:, 0]
        squared = np.square(matrix - landmarks[nearest])
        # A landmark's penalty goes to the columns that separate it from an unpenalized landmark.
        if len(rows := np.flatnonzero(penalties[nearest])):
            ordinary = LandmarkIndex(landmarks[penalties <= np.median(penalties)])
            distinct, inverse = np.unique(nearest[rows], return_inverse=True)
            targets = ordinary.find_nearest(landmarks[distinct], n_jobs=n_jobs)[0][:, 0]
            fractions = _normalize_rows((landmarks[distinct] - ordinary.landmarks[targets]) ** 2)
            squared[rows] += (penalties[distinct, None] * fractions)[inverse]
        squared[nearest < 0] = np.nan
        return _normalize_rows(squared).astype(np.float32)

    def to_state(self) -> State:
        return {
            "landmarks": self.index.landmarks,
            "counts": self.counts,
            "scale": self.calibration.to_state(),
            "centroid": self.centroid and self.centroid.to_state(),
            "column_weights": self.column_weights,
        }

    @classmethod
    def from_state(cls, state: State, n_columns: int) -> NoveltyScorer:
        index, centroid = LandmarkIndex(state["landmarks"]), None
        if (weights := state.get("column_weights")) is not None:
            weights = np.array(weights, float).reshape(n_columns)
        if index.landmarks.shape != (*state["counts"].shape, n_columns):
            raise InputError("it is corrupt: its landmarks and its columns are inconsistent.")
        if state["centroid"]:
            from somscape.centroid.kernel_centroid import KernelCentroid

            centroid = KernelCentroid.from_state(state["centroid"])
        calibration = NoveltyCalibration.from_state(state["scale"], len(index.landmarks))
        return cls(index, calibration, state["counts"], centroid, weights)


def _normalize_rows(squared: np.ndarray) -> np.ndarray:
    """Scale each row to a sum of 1; a row of zeros becomes uniform."""
    totals = squared.sum(axis=1, keepdims=True)
    uniform = np.full_like(squared, 1 / squared.shape[1])
    return np.divide(squared, totals, out=uniform, where=totals != 0)


def select_leading_columns(attributions: np.ndarray, names: Sequence[str]) -> tuple[str, ...]:
    """Return the names of up to 5 columns with at least 30% of the largest attribution."""
    order = np.argsort(-attributions, kind="stable")[:_MAX_LEADING_COLUMNS]
    return tuple(names[j] for j in order if attributions[j] >= 0.3 * attributions[order[0]])
