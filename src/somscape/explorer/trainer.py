"""Training the landmarks and computing their layout, one frame at a time."""

import time
from typing import NamedTuple

import numpy as np

from somscape.explorer.edit_state import EditState
from somscape.explorer.feature_cache import FeatureCache
from somscape.explorer.settings import TrainingSettings
from somscape.landmarks.layout import Layout
from somscape.landmarks.steps import kmeans_step, som_step

_MAX_ROWS_PER_STEP = 1000
_MAX_VALUES_PER_STEP = 2**25  #: Rows x landmarks x columns, which bounds a step's time.
_LAYOUT_ITERATIONS = 2
_GRAPH_INTERVAL_SECONDS = 0.3  #: The least time between updates of the graph during training.
_RECLUSTER_INTERVAL_SECONDS = 2
_MAX_UPDATE_FRACTION = 0.1  #: An interval grows if its update would take more of the time.


class _CachedLayout(NamedTuple):
    layout: Layout
    landmarks: np.ndarray
    next_update_time: float


class InteractiveTrainer:
    """The state that training and layout carry from one step to the next."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self._features: FeatureCache | None = None
        self._layouts: dict[tuple[str, int], _CachedLayout] = {}
        self._recluster_time = 0.0

    def start(self) -> None:
        self._recluster_time = time.monotonic() + _RECLUSTER_INTERVAL_SECONDS

    def get_layout(self, edit: EditState, method: str, n_neighbors: int) -> Layout:
        if edit.features is not self._features:
            self._features, self._layouts = edit.features, {}
        key, landmarks, now = (method, n_neighbors), edit.index.landmarks, time.monotonic()
        if key not in self._layouts:
            layout = Layout(method, landmarks, n_neighbors, rows=edit.features.training_rows)
            self._layouts[key] = _CachedLayout(layout, landmarks, now + _GRAPH_INTERVAL_SECONDS)
        cached = self._layouts[key]
        may_lag = edit.has_stale_clusters and cached.landmarks.shape == landmarks.shape
        if cached.landmarks is not landmarks and not (may_lag and now < cached.next_update_time):
            cached.layout.update_graph(landmarks)
            next_time = _schedule_update(now, _GRAPH_INTERVAL_SECONDS)
            self._layouts[key] = _CachedLayout(cached.layout, landmarks, next_time)
        return cached.layout

    def run_step(
        self, edit: EditState, settings: TrainingSettings, dragged_ids: list[int]
    ) -> EditState:
        """Return the state one frame later. The layout does not move `dragged_ids`."""
        if settings.running:
            if (now := time.monotonic()) >= self._recluster_time:
                edit = edit.recluster_without_references()
                self._recluster_time = _schedule_update(now, _RECLUSTER_INTERVAL_SECONDS)
            edit = edit.with_trained_landmarks(self._train(edit, settings))
        if settings.layout_running:
            fixed = edit.pinned | np.isin(edit.ids, dragged_ids)
            layout = self.get_layout(edit, settings.layout, settings.graph_neighbors)
            edit = edit.with_positions(layout.step(edit.positions, fixed, _LAYOUT_ITERATIONS))
        return edit

    def _train(self, edit: EditState, settings: TrainingSettings) -> np.ndarray:
        rows, landmarks = edit.features.training_rows, edit.index.landmarks
        n_iter = min(_MAX_ROWS_PER_STEP, max(_MAX_VALUES_PER_STEP // landmarks.size, 10))
        alpha, rng = settings.alpha, self.rng
        if settings.method == "kmeans":
            return kmeans_step(
                rows,
                landmarks,
                n_iter=n_iter,
                alpha=alpha,
                gravity=settings.gravity,
                random_state=rng,
            )
        return som_step(
            rows,
            landmarks,
            edit.positions,
            n_iter=n_iter,
            alpha=alpha,
            sigma=settings.sigma,
            random_state=rng,
        )


def _schedule_update(start_time: float, min_interval: float) -> float:
    """Return when to repeat an update that began at `start_time` and has just ended."""
    return start_time + max(min_interval, (time.monotonic() - start_time) / _MAX_UPDATE_FRACTION)
