"""The state behind `Atlas.partial_fit`: online landmarks, and a reservoir sample of the rows."""

from dataclasses import replace

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._data.duplicates import drop_repeated_rows
from somscape._data.sampling import compute_sampling_keys
from somscape.estimators.atlas.fitting import AtlasParams, build_atlas_state
from somscape.estimators.atlas.references import add_references, choose_reference_count
from somscape.estimators.atlas.state import AtlasState
from somscape.estimators.novelty_calibration import HOLDOUT_ROWS
from somscape.landmarks.online import OnlineLandmarks

_AUTO_ROWS = 2048  # A stream's length is unknown, so "auto" assumes this row count.
_RESERVOIR_ROWS, _RESERVOIR_VALUES = 2**15, 2**22
_HOLDOUT_FRACTION = 0.1
_MIN_HOLDOUT_ROWS = 500


class AtlasStream:
    """Learns from rows in order. Nothing in it depends on how they were split into batches.

    Each row gets a sampling key. The rows with the lowest keys are retained, to cluster the
    landmarks by, and the very lowest are held out from learning, to set the novelty threshold.
    """

    def __init__(self, online: OnlineLandmarks, prior: AtlasState | None, n_columns: int) -> None:
        self.online, self.prior, self.n_rows = online, prior, 0
        capacity = min(_RESERVOIR_ROWS, _RESERVOIR_VALUES // n_columns)
        self._capacity = max(capacity, 2 * HOLDOUT_ROWS)
        self._reservoir = [(np.empty(0), np.empty((0, n_columns), np.float32))]

    @classmethod
    def start(
        cls, params: AtlasParams, prior: AtlasState | None, n_columns: int, seed: int
    ) -> AtlasStream:
        """Start empty, or continue from a `prior` state."""
        count = params.choose_landmark_count(_AUTO_ROWS) if prior is None else len(prior.clusters)
        grid = params.make_grid(count) if params.method == "som" else None
        if prior is None:
            return cls(OnlineLandmarks(count, grid, seed=seed), None, n_columns)
        landmarks, counts = prior.index.landmarks, prior.dendrogram.counts
        online = OnlineLandmarks(count, grid, seed=seed, landmarks=landmarks, counts=counts)
        return cls(online, prior, n_columns)

    def update(self, rows: np.ndarray) -> None:
        """Learn from finite, preprocessed rows."""
        row_numbers = np.arange(self.n_rows, self.n_rows + len(rows)) + 1
        keys = compute_sampling_keys(row_numbers)
        self.online.update(rows[keys >= _get_holdout_threshold(row_numbers)])
        self.n_rows += len(rows)
        retained = keys * self.n_rows < self._capacity
        self._reservoir.append((keys[retained], rows[retained]))
        if len(self._reservoir) > 64:
            self._reservoir = [self._read_reservoir()]

    def _read_reservoir(self) -> tuple[np.ndarray, np.ndarray]:
        keys, rows = (np.concatenate(blocks) for blocks in zip(*self._reservoir, strict=True))
        retained = keys * self.n_rows < self._capacity
        return keys[retained], rows[retained]

    def build_state(self, params: AtlasParams) -> AtlasState:
        """Embed, cluster and calibrate the current landmarks."""
        keys, rows = self._read_reservoir()
        state, total_rows = self._build_landmark_state(keys, rows, params), self.n_rows
        if self.prior and self.prior.references:
            # The prior references represent the rows of the first fit, with keys to match.
            prior_rows = self.prior.references.lists.rows
            prior_count = max(int(self.prior.dendrogram.counts.sum()), len(prior_rows))
            prior_keys = np.random.default_rng(0).permutation(len(prior_rows)) / prior_count
            keys, rows = np.append(prior_keys, keys), np.vstack([prior_rows, rows])
            total_rows += prior_count
        count = choose_reference_count(params, *rows.shape)
        rows = rows[np.argsort(keys, kind="stable")]
        return add_references(state, rows, count, total_rows, params.n_jobs)

    def _build_landmark_state(
        self, keys: np.ndarray, rows: np.ndarray, params: AtlasParams
    ) -> AtlasState:
        index, prior = self.online.get_index(params.device), self.prior
        holdout = rows[keys < _get_holdout_threshold(self.n_rows)]
        if prior is None:
            distinct = drop_repeated_rows(rows)
            if len(distinct) < min(0.8 * len(rows), 4 * HOLDOUT_ROWS):
                # Copies of the holdout rows were learned, which leaves leave-one-out distances.
                return build_atlas_state(index, distinct, holdout[:0], params, training=distinct)
            return build_atlas_state(index, rows, holdout, params)

        old_to_new = index.find_nearest(prior.index.landmarks)[0][:, 0]
        new_to_old = prior.index.find_nearest(index.landmarks)[0][:, 0]
        counts = np.bincount(old_to_new, prior.dendrogram.counts, len(old_to_new))
        prior_counts = counts * len(rows) / self.n_rows
        positions = prior.positions
        if prior.layout != "grid":
            jitter = np.random.default_rng(0).normal(0, 0.01, positions.shape)
            positions = positions[new_to_old] + jitter
        state = build_atlas_state(index, rows, holdout, params, positions, prior_counts)
        calibration = prior.calibration if len(holdout) < _MIN_HOLDOUT_ROWS else state.calibration
        state = replace(
            state, projection=prior.projection, calibration=calibration, gamma=prior.gamma
        )
        names = prior.landmark_names
        return replace(state, regions=prior.regions, classifier=prior.classifier).with_populations(
            [names[old] for old in new_to_old]
        )

    def to_state(self) -> State:
        keys, rows = self._read_reservoir()
        return {
            "online": self.online.to_state(),
            "earlier": self.prior and self.prior.to_state(),
            "n_rows": self.n_rows,
            "lots": keys,
            "rows": rows,
        }

    @classmethod
    def from_state(cls, state: State, n_columns: int) -> AtlasStream:
        prior = state["earlier"] and AtlasState.from_state(state["earlier"])
        stream = cls(OnlineLandmarks.from_state(state["online"]), prior, n_columns)
        keys, rows = state["lots"], state["rows"].astype(np.float32)
        if (
            rows.shape != (len(keys), n_columns)
            or not np.isfinite(rows).all()
            or stream.online.landmarks.shape[1] != n_columns
        ):
            raise InputError("its stream is corrupt.")
        stream.n_rows, stream._reservoir = int(state["n_rows"]), [(keys, rows)]
        return stream


def _get_holdout_threshold(n_rows: np.ndarray | int) -> np.ndarray:
    return np.minimum(_HOLDOUT_FRACTION, HOLDOUT_ROWS / n_rows)
