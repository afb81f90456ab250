"""From sampled rows to an atlas's state: landmarks, layout, dendrogram and calibration."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from somscape._base.validation import MAX_LANDMARKS, check_choice, check_count
from somscape._data.duplicates import drop_repeated_rows
from somscape._parallel.threads import map_chunks
from somscape.centroid.features import estimate_gamma
from somscape.estimators.atlas.state import AtlasState, ProjectionSettings
from somscape.estimators.novelty_calibration import (
    NoveltyCalibration,
    count_holdout_rows,
    trim_outliers,
)
from somscape.landmarks.graph import AffinityGraph, build_affinity_graph
from somscape.landmarks.hierarchy import build_dendrogram
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import fit_kmeans, seed_landmarks
from somscape.landmarks.layout import Layout, compute_layout
from somscape.landmarks.rare import cover_rare_groups
from somscape.landmarks.som import fit_som, make_grid_positions

_MAX_AUTO_LANDMARKS = 1024
_MAX_SAMPLE_VALUES = 2**25
_FREE_PROJECTION = ProjectionSettings(12, 1.25, 1.0)
_GRID_PROJECTION = ProjectionSettings(10, 2.0, 0.2)


def check_auto_count(value: object, name: str) -> int | str:
    if isinstance(value, str):
        return check_choice(value, f"{name}, unless an integer,", ("auto",))
    return check_count(value, name, 1, MAX_LANDMARKS)


@dataclass(frozen=True)
class AtlasParams:
    """An atlas's validated parameters."""

    n_landmarks: int | str
    n_clusters: int | str
    method: str
    layout: str
    n_components: int
    metric: str
    n_references: int | str
    device: str
    n_jobs: int | None

    def choose_landmark_count(self, n_rows: int) -> int:
        if isinstance(self.n_landmarks, int):
            return self.n_landmarks
        count = min(max(n_rows // 4, min(n_rows // 2, 64), 1), _MAX_AUTO_LANDMARKS)
        if self.method == "som":
            count = math.floor(count ** (1 / self.n_components) + 1e-9) ** self.n_components
        return max(count, self.n_clusters) if isinstance(self.n_clusters, int) else count

    def choose_sample_size(self, n_rows: int, n_columns: int) -> int:
        size = min(max(2**17, n_rows // 16), 2**19, _MAX_SAMPLE_VALUES // n_columns)
        return max(size, 4 * self.choose_landmark_count(n_rows))

    def make_grid(self, n_landmarks: int) -> np.ndarray:
        """Return the positions of a SOM's nodes; the last row of the grid may be incomplete."""
        side = math.ceil(n_landmarks ** (1 / self.n_components) - 1e-9)
        return make_grid_positions([side] * self.n_components)[:n_landmarks]


def fit_atlas_state(rows: np.ndarray, params: AtlasParams, rng: np.random.Generator) -> AtlasState:
    """Learn everything from finite rows in random order."""
    rows = drop_repeated_rows(rows)
    holdout_count = count_holdout_rows(len(rows))
    holdout, training = rows[:holdout_count], rows[holdout_count:]
    n_landmarks = params.choose_landmark_count(len(rows))
    landmarks = _fit_landmarks(training, n_landmarks, params, rng)
    if len(landmarks) < n_landmarks:  # The holdout rows may have values that no other row has.
        landmarks = _fit_landmarks(rows, n_landmarks, params, rng)
    index = LandmarkIndex(landmarks, params.device)
    if params.method == "kmeans":
        index = trim_outliers(index, training, params.n_jobs)
    return build_atlas_state(index, rows, holdout, params, training=training)


def build_atlas_state(
    index: LandmarkIndex,
    rows: np.ndarray,
    holdout: np.ndarray,
    params: AtlasParams,
    positions: np.ndarray | None = None,
    prior_counts: np.ndarray | None = None,
    training: np.ndarray | None = None,
) -> AtlasState:
    """Cluster and calibrate landmarks by finite rows, and embed them unless given `positions`.

    With `prior_counts`, the layout continues from `positions`. `training` is the part of `rows`
    that the landmarks were fitted to.
    """
    n_jobs = params.n_jobs
    graph = build_affinity_graph(index, rows, prior_counts, n_jobs=n_jobs)

    def embed_landmarks() -> np.ndarray:
        if positions is None:
            return compute_positions(index.landmarks, params, graph)
        if prior_counts is None:
            return positions
        return Layout(params.layout, index.landmarks, graph=graph).step(positions, n_steps=100)

    tasks: list[Callable[[], Any]] = [
        embed_landmarks,
        lambda: build_dendrogram(index.landmarks, graph, rows, n_jobs=n_jobs),
        lambda: NoveltyCalibration.calibrate(index, graph.counts, holdout, training, n_jobs=n_jobs),
        lambda: estimate_gamma(rows),
    ]
    embedding, dendrogram, calibration, gamma = map_chunks(operator.call, tasks, n_jobs)
    projection = _GRID_PROJECTION if params.layout == "grid" else _FREE_PROJECTION
    clusters = dendrogram.cut(params.n_clusters)
    return AtlasState(
        index, embedding, params.layout, projection, dendrogram, clusters, calibration, gamma
    )


def _fit_landmarks(
    rows: np.ndarray, count: int, params: AtlasParams, rng: np.random.Generator
) -> np.ndarray:
    device, n_jobs = params.device, params.n_jobs
    if params.method == "som":
        grid = params.make_grid(len(seed_landmarks(rows, count, rng)))
        return fit_som(rows, grid, rng, device=device, n_jobs=n_jobs)
    subset = rows[: max(2**16, 32 * count)]
    landmarks = fit_kmeans(subset, count, rng, max_epochs=3, device=device, n_jobs=n_jobs)
    return cover_rare_groups(LandmarkIndex(landmarks, device), rows, n_jobs)


def compute_positions(
    landmarks: np.ndarray, params: AtlasParams, graph: AffinityGraph | None = None
) -> np.ndarray:
    if params.method == "som" and params.layout == "grid":
        return params.make_grid(len(landmarks))
    return compute_layout(params.layout, landmarks, params.n_components, graph)
