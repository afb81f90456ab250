"""Reassigning landmarks to groups that are too small for k-means to resolve."""

import numpy as np

from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import fit_kmeans

_MAX_CANDIDATES = 1024
_MIN_ROWS = 8
_MAX_ERROR_RATIO = 0.7  # Of a row's squared distances to its group and to its landmark.
_MIN_ISOLATION_RATIO = 2.0
_LANDMARKS_PER_MOVE = 16
_LANDMARKS_PER_GROUP, _ROWS_PER_LANDMARK = 3, 6


def cover_rare_groups(
    index: LandmarkIndex, rows: np.ndarray, n_jobs: int | None = -1
) -> np.ndarray:
    """Return the landmarks, with redundant ones moved to compact groups of high-error rows."""
    landmarks = index.landmarks.copy()
    n_candidates = min(len(rows) // 50, _MAX_CANDIDATES)
    if n_candidates < _MIN_ROWS or len(landmarks) < _LANDMARKS_PER_MOVE:
        return landmarks
    nearest, distances = (result[:, 0] for result in index.find_nearest(rows, 1, n_jobs))
    outliers = np.sort(np.argpartition(distances, -n_candidates)[-n_candidates:])
    groups = [
        outliers[members]
        for members in _find_compact_groups(rows[outliers], distances[outliers], n_jobs)
    ]
    neighbors, spacings = (result[:, 1] for result in index.find_nearest(landmarks, 2, n_jobs))
    counts = np.bincount(nearest, minlength=len(landmarks))
    radii = np.bincount(nearest, distances, len(landmarks)) / counts.clip(1)
    isolated = _find_isolated_landmarks(spacings, radii, counts)

    # One landmark projects all its rows to a point; three span an area.
    groups = [np.flatnonzero(nearest == landmark) for landmark in isolated] + groups
    redundant = _find_redundant_landmarks(
        neighbors, counts * spacings**2, isolated, len(landmarks) // _LANDMARKS_PER_MOVE
    )
    rng = np.random.default_rng(0)
    for group_index, members in enumerate(groups):
        indices = isolated[group_index : group_index + 1].tolist()
        n_requested = min(_LANDMARKS_PER_GROUP, len(members) // _ROWS_PER_LANDMARK)
        n_requested = min(n_requested, len(indices) + len(redundant))
        if n_requested > len(indices):
            centers = fit_kmeans(rows[members[:256]], n_requested, rng, max_epochs=2, n_jobs=1)
            indices += [redundant.pop(0) for _ in centers[len(indices) :]]
            landmarks[indices] = centers
    return landmarks


def _find_isolated_landmarks(
    spacings: np.ndarray, radii: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return the landmarks whose spacing is large relative to the radius of their rows."""
    eligible = np.flatnonzero((counts >= _MIN_ROWS) & (radii > 0))
    if not len(eligible):
        return eligible
    isolation = spacings[eligible] / radii[eligible]
    return eligible[isolation > _MIN_ISOLATION_RATIO * np.median(isolation)]


def _find_compact_groups(
    rows: np.ndarray, distances: np.ndarray, n_jobs: int | None
) -> list[np.ndarray]:
    """Return masks of groups of rows that are much nearer to their center than to any landmark."""
    # In high dimensions, a group's rows are nearer to their mean than to each other.
    neighbors = LandmarkIndex(rows).find_nearest(rows, _MIN_ROWS, n_jobs)[0]
    centers = LandmarkIndex(rows[neighbors].mean(axis=1, dtype=np.float64))
    covers = centers.compute_distances(rows) ** 2 < _MAX_ERROR_RATIO * distances[:, None] ** 2
    support, groups = covers.sum(axis=0), []
    while support.max() >= _MIN_ROWS:
        groups.append(members := covers[:, support.argmax()].copy())
        support -= covers[members].sum(axis=0)
        covers[members] = False
    # The farthest come first, since the tails of large clusters also qualify as compact.
    return sorted(groups, key=lambda members: -distances[members].mean())


def _find_redundant_landmarks(
    neighbors: np.ndarray, losses: np.ndarray, excluded: np.ndarray, count: int
) -> list[int]:
    """Return `count` landmarks with the smallest `losses` whose nearest neighbor is retained."""
    freed: list[int] = []
    retained = set(excluded.tolist())
    for landmark in np.argsort(losses, kind="stable").tolist():
        if len(freed) == count:
            break
        if landmark not in retained and neighbors[landmark] not in freed:
            freed.append(landmark)
            retained.add(neighbors[landmark])
    return freed
