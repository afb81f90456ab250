"""The distance between a reference's centroid and a forgetting centroid of a stream."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._compute.blas import single_threaded_blas
from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu import drift
from somscape._data.matrices import make_row_slices
from somscape._parallel.threads import run_chunks
from somscape.centroid.calibration import DriftCalibration, calibrate_threshold
from somscape.centroid.features import LandmarkFeatures, estimate_gamma

#: The number of feature values that are computed together, on threads.
_BLOCK_FEATURES = 2**21
_HISTORY_BINS = 2048
#: Lower bounds of the alarm limits of one column: its shift in standard deviations, and repeats.
_MIN_SHIFT_LIMIT, _MIN_RUN_LIMIT = 2.0, 30


def _copy_aligned(values: np.ndarray) -> np.ndarray:
    array = allocate_aligned(values.shape, np.float64, None)
    array[...] = values
    return array


class _FeatureMap:
    """Transposed landmarks and a lower triangular whitening, padded with zeros to whole blocks."""

    def __init__(self, landmarks: np.ndarray, gamma: float, basis: np.ndarray) -> None:
        self.landmarks, self.gamma, self.basis = landmarks, gamma, basis
        scale = gamma / math.log(2)
        center = np.median(landmarks[:, basis.any(axis=1)], axis=1)
        centered = landmarks - center[:, None]
        table = np.vstack([2 * scale * centered, -scale * np.square(centered).sum(axis=0)])
        self._arguments = _copy_aligned(table), center, scale, basis

    @classmethod
    def from_landmarks(cls, landmarks: np.ndarray, gamma: float) -> _FeatureMap:
        size = round_up(len(landmarks) + 1, drift.BLOCK)
        transposed = allocate_aligned((landmarks.shape[1], size), np.float64)
        transposed[:, : len(landmarks)] = landmarks.T
        # A rotation preserves distances, and a triangular basis halves the work per row.
        triangle = np.linalg.qr(LandmarkFeatures(landmarks, gamma).whitening.T)[1].T
        basis = allocate_aligned((size, size), np.float64)
        basis[: len(landmarks), : triangle.shape[1]] = triangle
        return cls(transposed, gamma, basis)

    def compute_features(self, rows: np.ndarray, n_jobs: int | None) -> np.ndarray:
        size = len(self.basis)
        scratch_size = drift.GROUP * (size + rows.shape[1] + drift.BLOCK)
        if len(rows) <= drift.GROUP:  # Alignment would cost more than it saves.
            out = np.empty((len(rows), size), np.float32)
            drift.compute_features(*self._arguments, rows, np.empty(scratch_size), out)
            return out
        out = allocate_aligned((len(rows), size), np.float32, None)

        def compute_chunk(chunk: slice) -> None:
            scratch = allocate_aligned(scratch_size, np.float64, None)
            drift.compute_features(*self._arguments, rows[chunk], scratch, out[chunk])

        chunk_rows = round_up(2**23 // (size * (size + 2 * rows.shape[1])) + 1, drift.GROUP)
        run_chunks(compute_chunk, make_row_slices(len(rows), chunk_rows), n_jobs)
        return out


@dataclass
class LevelHistory:
    """The highest level in each bin of rows. Bins merge as the stream grows, to bound memory."""

    levels: np.ndarray = field(default_factory=lambda: np.zeros(_HISTORY_BINS))
    bin_size: int = 1

    def reserve(self, row_count: int) -> None:
        while row_count > len(self.levels) * self.bin_size:
            merged = self.levels.reshape(-1, 2).max(axis=1)
            self.levels, self.bin_size = np.pad(merged, (0, len(merged))), 2 * self.bin_size

    def get_levels(self, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the last row of each bin, and its level; NaN if it had no usable row."""
        self.reserve(row_count)
        starts = np.arange(0, row_count, self.bin_size)
        levels = self.levels[: len(starts)]
        return np.minimum(starts + self.bin_size, row_count) - 1, np.where(levels, levels, np.nan)


def _fit_column_params(reference: np.ndarray, rate: float) -> np.ndarray:
    """Return each column's standardization, and alarm limits well beyond its reference values."""
    params = np.zeros((5, reference.shape[1]))
    for block in make_row_slices(reference.shape[1], 16):
        columns = np.ascontiguousarray(reference[:, block].T, np.float64)
        # A few extreme values must not dominate the standard deviation.
        winsorized = np.clip(columns, *np.quantile(columns, [0.002, 0.998], 1, keepdims=True))
        scales = winsorized.std(axis=1)
        is_contaminated = (scales > 0) & (2 * scales < columns.std(axis=1))
        values = np.where(is_contaminated[:, None], winsorized, columns)
        params[:2, block] = values.mean(axis=1), values.std(axis=1)
    centers, scales = params[:2]
    params[drift.VARIES] = varies = scales > 1e-7 * np.abs(centers)
    scales[~varies] = scales[varies].min() if varies.any() else 1
    params[drift.RECIPROCAL_SCALE] = 1 / scales

    stats, extremes = _pad_columns(np.zeros((2, 5, reference.shape[1])))
    drift.find_column_extremes(reference, _pad_columns(params), rate, stats, extremes)
    extremes = extremes[:, : reference.shape[1]]
    params[drift.SHIFT_WEIGHT] = 1 / np.maximum(2 * extremes[drift.CLIPPED_MEAN], _MIN_SHIFT_LIMIT)
    params[drift.RUN_WEIGHT] = varies / np.maximum(3 * extremes[drift.RUN_LENGTH], _MIN_RUN_LIMIT)
    return params


def _pad_columns(table: np.ndarray) -> np.ndarray:
    padded = allocate_aligned((*table.shape[:-1], round_up(table.shape[-1], drift.BLOCK)), float)
    padded[..., : table.shape[-1]] = table
    return padded


class DriftMonitor:
    """Tracks the level of a stream of float32 rows. Batch boundaries do not affect any bit.

    The level is the largest of: the distance between the centroids over its threshold, a column's
    shift over its limit, and a column's repeat count over its limit. An alarm starts at 1.
    """

    def __init__(
        self,
        feature_map: _FeatureMap,
        reference: np.ndarray,
        column_params: np.ndarray,
        rate: float,
        calibration: DriftCalibration,
    ) -> None:
        self._map, self._reference = feature_map, _copy_aligned(reference)
        self._rate, self.calibration = rate, calibration
        self._n_columns, self._params = column_params.shape[1], _pad_columns(column_params)
        self._all_columns_vary = bool(column_params[drift.VARIES].all())
        self._offset = allocate_aligned(len(reference), np.float64)
        self._stats, self._peak_stats = _pad_columns(np.zeros((2, *column_params.shape)))
        self._stats[drift.MEAN_SQUARE] = self._params[drift.VARIES]
        self._summary = np.array([0.0, 1.0])  # The current level and the episode's peak level.
        # The alarm ends halfway back to the mean without drift, so that it does not flicker.
        self._end_level = math.sqrt((1 + calibration.null_mean / calibration.threshold) / 2)

    @classmethod
    def fit(
        cls,
        rows: np.ndarray,
        landmarks: np.ndarray,
        reference: np.ndarray,
        window: int,
        run_length: float,
        rng: np.random.Generator,
        n_jobs: int | None,
    ) -> Self:
        """Calibrate on ordered `rows` with lags, and on the whole `reference` without lags."""
        rate = 2 / (window + 1)
        with single_threaded_blas():
            feature_map = _FeatureMap.from_landmarks(landmarks, estimate_gamma(rows))
            features = feature_map.compute_features(rows, n_jobs)
            centroid = features.mean(axis=0, dtype=np.float64)
            features -= centroid
            calibration = calibrate_threshold(features, rate, run_length, rng, n_jobs)
        return cls(feature_map, centroid, _fit_column_params(reference, rate), rate, calibration)

    def track(
        self,
        lagged: np.ndarray,
        rows: np.ndarray,
        is_complete: bool,
        is_alarmed: bool,
        history: LevelHistory,
        first_row: int,
        n_jobs: int | None,
    ) -> Iterator[int]:
        """Process rows, and pause to yield the index of each row at which the alarm toggles.

        `lagged` has a row for each of `rows`, which is NaN if that row must be skipped.
        `is_complete` asserts that `rows` are finite.
        """
        history.reserve(first_row + len(rows))
        position = stop = 0
        is_regular = self._all_columns_vary and is_complete
        while position < len(rows):
            if position == stop:
                start, stop = (
                    position,
                    min(position + _BLOCK_FEATURES // len(self._offset), len(rows)),
                )
                features = self._map.compute_features(lagged[start:stop], n_jobs)
            low, high = (self._end_level, math.inf) if is_alarmed else (0.0, 1.0)
            if not is_alarmed:
                self._summary[1] = 1
            position += drift.track_rows(
                features[position - start :],
                rows[position:stop],
                self._reference,
                self._params,
                self._rate,
                self.calibration.threshold,
                low,
                high,
                self._offset,
                self._stats,
                self._peak_stats,
                self._summary,
                history.levels,
                first_row + position,
                history.bin_size,
                is_regular,
            )
            if not low <= self._summary[0] < high:
                is_alarmed = not is_alarmed
                yield position - 1

    @property
    def level(self) -> float:
        return float(self._summary[0])

    @property
    def peak_level(self) -> float:
        return float(self._summary[1])

    def compute_changes(self, *, at_peak: bool = False) -> tuple[np.ndarray, ...]:
        """Return each column's shift, spread, size of change, reference mean and current mean."""
        stats = (self._peak_stats if at_peak else self._stats)[:, : self._n_columns]
        center, reciprocal_scale, varies, _, run_weight = self._params[:, : self._n_columns]
        shift = stats[drift.MEAN].copy()
        spread = np.sqrt(np.maximum(stats[drift.MEAN_SQUARE] - shift**2, 0))
        is_stuck = stats[drift.RUN_LENGTH] * run_weight > 1
        spread[is_stuck] = 0
        starts_varying = (varies == 0) & (stats[drift.CLIPPED_MEAN] > _MIN_SHIFT_LIMIT / 2)
        # Either event counts as much as a shift of about 3 standard deviations.
        change = shift**2 + (spread - varies) ** 2 + 8 * (is_stuck | starts_varying)
        return shift, spread, change, center, center + shift / reciprocal_scale

    def to_state(self) -> State:
        columns = slice(self._n_columns)
        return {
            "landmarks": self._map.landmarks,
            "gamma": self._map.gamma,
            "basis": self._map.basis,
            "reference": self._reference,
            "standard": self._params[:, columns].copy(),
            "rate": self._rate,
            "calibration": list(self.calibration),
            "gap": self._offset.copy(),
            "moments": self._stats[:, columns].copy(),
            "peak_moments": self._peak_stats[:, columns].copy(),
            "levels": self._summary.copy(),
        }

    @classmethod
    def from_state(cls, state: State, n_columns: int, width: int, peak_level: float) -> Self:
        if "levels" not in state:  # Format version 1 has no column limits and no peak statistics.
            moments = np.pad(state["moments"], [(0, 3), (0, 0)])
            level = math.sqrt(state["squared"] / (state["calibration"][0] or math.nan))
            state = state | {
                "standard": np.pad(state["standard"], [(0, 2), (0, 0)]),
                "moments": moments,
                "peak_moments": moments,
                "levels": [level, peak_level],
            }
        size = round_up(len(state["gap"]), drift.BLOCK)
        shapes: dict[str, tuple[int, ...]] = {
            "landmarks": (width, size),
            "basis": (size, size),
            "calibration": (3,),
            "levels": (2,),
            **dict.fromkeys(["standard", "moments", "peak_moments"], (5, n_columns)),
            **dict.fromkeys(["reference", "gap"], (size,)),
            **dict.fromkeys(["gamma", "rate"], ()),
        }
        arrays = {name: _copy_aligned(np.asarray(state[name], np.float64)) for name in shapes}
        if not (size and state["calibration"][0] > 0) or any(
            array.shape != shapes[name] or not np.isfinite(array).all()
            for name, array in arrays.items()
        ):
            raise InputError("its drift monitor is corrupt.")
        self = cls(
            _FeatureMap(arrays["landmarks"], float(state["gamma"]), arrays["basis"]),
            arrays["reference"],
            arrays["standard"],
            float(state["rate"]),
            DriftCalibration(*state["calibration"]),
        )
        self._offset, self._summary = arrays["gap"], arrays["levels"]
        self._stats[:, :n_columns] = arrays["moments"]
        self._peak_stats[:, :n_columns] = arrays["peak_moments"]
        return self
