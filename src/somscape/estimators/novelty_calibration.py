"""How the distance to the nearest landmark becomes `novelty`."""

import math
from dataclasses import dataclass

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._compute.cpu.novelty import FLOOR, PENALTY, SEPARATION, compute_scores
from somscape._data.sampling import compute_sampling_keys
from somscape.landmarks.index import LandmarkIndex

#: The size of the holdout set for the threshold, if the data has five times as many rows.
HOLDOUT_ROWS = 4000
#: Distances to the data are measured to this many landmarks, drawn in proportion to their counts.
_MASS_POINTS = 1000
#: A landmark with at most this many rows does not make them ordinary.
_MAX_OUTLIER_COUNT = 4
_MIN_BIAS_ROWS = 50
_SEPARATION_WEIGHT = 0.58
_NO_RESIDUALS = np.empty(0)


def count_holdout_rows(row_count: int) -> int:
    return min(HOLDOUT_ROWS, row_count // 5)


def split_blocks(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split autocorrelated rows into training and holdout rows, by contiguous blocks.

    One block in five is held out, aperiodically, so that it cannot align with a weekly cycle.
    """
    groups, offsets = np.divmod(np.arange(len(rows)) * min(len(rows), 85) // len(rows), 5)
    is_holdout = (offsets == (compute_sampling_keys(groups, 0.5) * 5).astype(int)) & (len(rows) > 4)
    return rows[~is_holdout], rows[is_holdout]


def estimate_upper_quantile(scores: np.ndarray, rate: float) -> float:
    """Return the value that a new score exceeds with probability `rate`.

    If `scores` are too few to contain that quantile, their tail is extrapolated as exponential.
    """
    expected_count = (len(scores) + 1) * rate
    if expected_count >= 1:
        return float(np.quantile(scores, 1 - rate, method="weibull"))
    if not len(scores):
        return 0.0
    tail = np.sort(scores)[-min(len(scores) // 2 + 1, 10) :]
    return float(tail[-1] - np.mean(tail - tail[0]) * math.log(expected_count))


def _leave_one_out(
    index: LandmarkIndex, training: np.ndarray, n_jobs: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's landmark, and its landmark and distance if it were left out of the mean."""
    nearest, distances = index.find_nearest(training, 2, n_jobs)
    counts = np.bincount(nearest[:, 0])[nearest[:, 0]]
    own_distance = np.where(
        counts > 1, distances[:, 0] * counts / np.maximum(counts - 1, 1), np.inf
    )
    second_is_nearer = distances[:, 1] < own_distance
    landmark = np.where(second_is_nearer, nearest[:, 1], nearest[:, 0])
    return nearest[:, 0], landmark, np.minimum(own_distance, distances[:, 1])


def _is_small(index: LandmarkIndex, training: np.ndarray) -> bool:
    return len(index.landmarks) > 1 and len(training) < 4 * HOLDOUT_ROWS


def trim_outliers(index: LandmarkIndex, training: np.ndarray, n_jobs: int | None) -> LandmarkIndex:
    """Recompute k-means landmarks without the farthest 1% of `training`, if that is small.

    An outlier that shares a landmark with a few other rows moves it far enough to look ordinary.
    """
    if not _is_small(index, training):
        return index
    nearest, _, distance = _leave_one_out(index, training, n_jobs)
    is_outlier = distance > np.quantile(distance, 0.99, method="higher")
    landmarks = index.landmarks.copy()
    for landmark in np.unique(nearest[is_outlier]):
        if len(inliers := training[(nearest == landmark) & ~is_outlier]):
            landmarks[landmark] = inliers.mean(axis=0, dtype=np.float64)
    return LandmarkIndex(landmarks, index.device)


@dataclass(frozen=True)
class NoveltyCalibration:
    """Scales distances so that the false alarm rate of ordinary rows is above 1.

    With `d` the distance to the nearest landmark, `s² = (max(d², floor) + penalty) / threshold²`.
    Anomalies among the training rows get landmarks of their own, so each landmark has three terms:

    - floor: the squared distance to the next landmark, if it has only a few, isolated rows.
    - penalty: grows with its distance from the nearest `rare_share` of the data.
    - separation: grows as its group lies apart from the nearest tenth of the data. A score below 1
      moves towards 1 at these odds, so such a group ranks high but raises no alarm.
    """

    threshold: float
    terms: np.ndarray  #: Of shape (n_landmarks, 3).
    notes: tuple[str, ...] = ()
    #: How often each landmark is nearest to an unseen row. Small training counts overfit that.
    unseen_counts: np.ndarray | None = None

    @classmethod
    def calibrate(
        cls,
        index: LandmarkIndex,
        counts: np.ndarray,
        holdout: np.ndarray,
        training: np.ndarray | None = None,
        false_alarm_rate: float = 0.01,
        rare_share: float = 0.01,
        n_jobs: int | None = -1,
    ) -> NoveltyCalibration:
        """Set the threshold on `holdout`, to which the landmarks of `index` were not fitted.

        Pass the `training` rows if they are independent: leave-one-out distances then supplement
        a small `holdout`.
        """
        nearest, distance = (a[:, 0] for a in index.find_nearest(holdout, n_jobs=n_jobs))
        gaps = index.find_nearest(index.landmarks, min(2, len(counts)), n_jobs)[1][:, -1]
        isolation = gaps
        if training is not None and _is_small(index, training):
            own, other_nearest, other_distance = _leave_one_out(index, training, n_jobs)
            closest = np.full(len(counts), np.nan)
            np.fmin.at(closest, own, other_distance)
            isolation = np.fmax(gaps, closest)
            # k-means chose each row's landmark with that row, which biases these distances low.
            if len(holdout) >= _MIN_BIAS_ROWS and (median := np.median(other_distance)):
                other_distance *= np.clip(np.median(distance) / median, 1, 1.05)
            nearest, distance = np.r_[nearest, other_nearest], np.r_[distance, other_distance]

        # Discrete rows can all equal their landmarks; the landmarks' spacing then sets the scale.
        min_threshold = 1e-6 * max(np.abs(index.landmarks).max(), 1)
        if gaps.any():
            min_threshold = gaps[gaps > 0].min() / 4
        unit = max(estimate_upper_quantile(distance, 0.01), min_threshold)
        terms = np.zeros((len(counts), 3))
        if rare_share and counts.any():
            terms = _compute_terms(index, counts, isolation, unit, rare_share, n_jobs)
        squared = np.maximum(distance**2, terms[nearest, FLOOR]) + terms[nearest, PENALTY]
        threshold = max(estimate_upper_quantile(np.sqrt(squared), false_alarm_rate), min_threshold)
        terms[:, SEPARATION] *= (unit / threshold) ** 2
        notes = build_calibration_notes(len(distance), false_alarm_rate)
        return cls(threshold, terms, notes, np.bincount(nearest, minlength=len(counts)))

    @property
    def isolation_penalties(self) -> np.ndarray:
        """The part of a squared score that comes from each landmark, in squared distance units."""
        return self.terms[:, PENALTY] + self.terms[:, FLOOR]

    def compute_novelty(
        self, nearest: np.ndarray, distance: np.ndarray, residuals: np.ndarray = _NO_RESIDUALS
    ) -> np.ndarray:
        """Return float32 novelty from each row's `nearest` landmark; NaN where that is -1.

        `residuals` above 1 add to a row's separation.
        """
        scores = np.empty(len(nearest), np.float32)
        nearest, distance = np.ascontiguousarray(nearest), np.ascontiguousarray(distance, float)
        compute_scores(nearest, distance, self.terms, self.threshold, residuals, scores)
        return scores

    def to_state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State, n_landmarks: int) -> NoveltyCalibration:
        if "remoteness" in state:  # Format version 1 has only the penalty.
            state = state | {"terms": np.outer(state["remoteness"], np.eye(3)[PENALTY])}
        threshold, terms = float(state["threshold"]), np.ascontiguousarray(state["terms"], float)
        if not (0 < threshold < math.inf and terms.shape == (n_landmarks, 3)) or not np.all(
            np.isfinite(terms) & (terms >= 0)
        ):
            raise InputError("its novelty calibration is corrupt.")
        return cls(threshold, terms, tuple(state.get("notes", ())), state.get("unseen_counts"))


def build_calibration_notes(score_count: int, false_alarm_rate: float) -> tuple[str, ...]:
    if (score_count + 1) * false_alarm_rate >= 1:
        return ()
    return (
        f"{score_count:,} rows are too few to calibrate novelty to a false alarm rate of "
        f"{false_alarm_rate:g}. The rate may be about {1 / (score_count + 1):.2g}.",
    )


def _compute_terms(
    index: LandmarkIndex,
    counts: np.ndarray,
    isolation: np.ndarray,
    unit: float,
    rare_share: float,
    n_jobs: int | None,
) -> np.ndarray:
    """Return the landmarks' terms.

    `isolation` is the distance from each landmark's rows to other data, and `unit` the 99th
    percentile of distances to a landmark.
    """
    quantiles = (np.arange(_MASS_POINTS) + 0.5) / _MASS_POINTS
    sampled = np.searchsorted(np.cumsum(counts), quantiles * counts.sum())
    distinct, inverse = np.unique(sampled, return_inverse=True)
    distances = index.compute_distances(index.landmarks[distinct], n_jobs) / unit
    squared = np.square(np.minimum(distances.T, 1e15), dtype=np.float32).take(inverse, axis=1)
    squared.sort(axis=1)

    def compute_distance_to_measure(fraction: float) -> np.ndarray:
        """Return the mean squared distance to the nearest `fraction` of the data."""
        return squared[:, : math.ceil(fraction * _MASS_POINTS)].mean(axis=1, dtype=np.float64)

    rare, local, broad = map(compute_distance_to_measure, (rare_share, 0.01, 0.1))
    terms, excess = np.empty((len(counts), 3)), np.maximum(rare - 2, 0)
    # It saturates, so that a small, distant group cannot raise the threshold without bound.
    terms[:, PENALTY] = unit**2 * excess / (6 + excess / 2)
    is_isolated = (counts <= _MAX_OUTLIER_COUNT) & (isolation > unit)
    terms[:, FLOOR] = is_isolated * np.minimum(isolation, 1.5 * unit) ** 2
    terms[:, SEPARATION] = _SEPARATION_WEIGHT * np.maximum(broad - 1.1 * local, 0)
    return terms
