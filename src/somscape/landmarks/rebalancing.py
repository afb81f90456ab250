"""Split-merge moves that adapt landmarks to the distribution of a stream.

A landmark is freed by the merge that adds the least squared error, so empty landmarks go first. It
is reassigned to rows that would move a landmark away from its earlier rows, or to a split of the
landmark with the most error, if the gain exceeds the cost. A stream that is sorted by cluster
therefore keeps landmarks in every cluster.
"""

from typing import NamedTuple

import numpy as np

from somscape.landmarks.index import LandmarkIndex

_MIN_GAIN_RATIO = 1.5  # Of a split's gain to a merge's cost; above 1, so that noise has no effect.
_MIN_ROWS_TO_SPLIT = 32


class _Split(NamedTuple):
    """Two landmarks, with their counts, that replace `landmark`."""

    gain: float
    landmark: int
    points: np.ndarray
    counts: tuple[float, float]


def rebalance(
    landmarks: np.ndarray, counts: np.ndarray, rows: np.ndarray, weights: np.ndarray, alpha: float
) -> bool:
    """Adapt `landmarks` and `counts` to the next `rows`, in place; return whether any moved."""
    if len(landmarks) < 2:
        return False
    for n_moves in range(len(landmarks) // 4 + 4):
        index = LandmarkIndex(landmarks)
        assignments, distances = (found[:, 0] for found in index.find_nearest(rows))
        new_counts = np.bincount(assignments, weights, len(counts))
        pairs, costs = _compute_merge_costs(index, counts + new_counts)
        # A row's error weighs more if it would move a landmark away from many earlier rows.
        cost_weights = np.maximum(
            counts * np.expm1(-alpha * new_counts) ** 2 / (new_counts + 1e-300), 1
        )
        split = _propose_centroid(
            landmarks, counts, rows, weights, assignments, distances**2, cost_weights[assignments]
        )
        if not split.gain > _MIN_GAIN_RATIO * costs.min():
            errors = np.bincount(assignments, weights * distances**2, len(counts))
            total_errors = (counts + new_counts) * errors / (new_counts + 1e-300)
            can_split = np.bincount(assignments, None, len(counts)) >= _MIN_ROWS_TO_SPLIT
            max_error_index = int((total_errors * can_split).argmax())
            members = assignments == max_error_index
            costs[(pairs == max_error_index).any(axis=1)] = np.inf
            split = _propose_split(
                max_error_index, landmarks, counts, rows[members], weights[members]
            )
        if not split.gain > _MIN_GAIN_RATIO * costs.min():
            return n_moves > 0
        pair = pairs[costs.argmin()]
        landmarks[split.landmark], counts[split.landmark] = split.points[0], split.counts[0]
        freed, retained = pair[np.argsort(counts[pair], kind="stable")]
        counts[retained] += counts[freed]
        if counts[retained]:
            landmarks[retained] += (
                (landmarks[freed] - landmarks[retained]) * counts[freed] / counts[retained]
            )
        landmarks[freed], counts[freed] = split.points[1], split.counts[1]
    return True


def _compute_merge_costs(index: LandmarkIndex, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of neighboring landmarks, and the squared error that merging each adds."""
    others, distances = index.find_nearest(index.landmarks, min(len(counts), 4))
    indices = np.broadcast_to(np.arange(len(counts))[:, None], others.shape)
    distinct = others != indices
    pairs = np.column_stack([indices[distinct], others[distinct]])
    a, b = counts[pairs.T]
    return pairs, a * b / (a + b + 1e-300) * distances[distinct] ** 2


def _propose_centroid(
    landmarks: np.ndarray,
    counts: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    assignments: np.ndarray,
    squared_distances: np.ndarray,
    cost_weights: np.ndarray,
) -> _Split:
    """Try a new landmark at four rows with high error, and return the one with most gain."""
    cumulative_cost = np.cumsum(weights * cost_weights * squared_distances)
    candidates = np.r_[
        np.searchsorted(cumulative_cost, cumulative_cost[-1] * np.array([0.2, 0.5, 0.8])),
        squared_distances.argmax(),
    ]
    reductions = np.maximum(
        squared_distances[:, None] - LandmarkIndex(rows[candidates]).compute_distances(rows) ** 2, 0
    )
    gains = (weights * cost_weights) @ reductions
    best = int(gains.argmax())
    member_weights = weights * (reductions[:, best] > 0)
    landmark = int(assignments[candidates[best]])
    point = (
        rows[candidates[best]]
        if not member_weights.any()
        else member_weights @ rows / member_weights.sum()
    )
    # A positive initial count keeps a SOM's neighbors from moving it before its rows arrive.
    return _Split(
        gains[best],
        landmark,
        np.array([landmarks[landmark], point]),
        (counts[landmark], member_weights.sum() / 2),
    )


def _propose_split(
    landmark: int, landmarks: np.ndarray, counts: np.ndarray, rows: np.ndarray, weights: np.ndarray
) -> _Split:
    """Split a landmark along the principal axis of half its rows; evaluate on the other half."""
    points, half_counts = landmarks[[landmark, landmark]], (counts[landmark] / 2,) * 2
    if len(rows) < _MIN_ROWS_TO_SPLIT:
        return _Split(0, landmark, points, half_counts)
    centered = rows - np.average(rows, axis=0, weights=weights)
    training = centered[::2] * np.sqrt(weights[::2, None])
    axis = training[np.abs(training).sum(axis=1).argmax()]
    for _ in range(4):
        axis = (training @ (axis / (np.abs(axis).max() or 1))) @ training
    axis /= np.abs(axis).max() or 1
    axis /= np.linalg.norm(axis) or 1
    projections, weight = centered[1::2] @ axis, weights[1::2]
    sides = np.array([weight * (projections > 0), weight * (projections <= 0)])
    fractions = sides.sum(axis=1) / weight.sum()
    if not fractions.all():
        return _Split(0, landmark, points, half_counts)
    offsets = sides @ projections / sides.sum(axis=1)
    gain = (counts[landmark] + weights.sum()) * fractions.prod() * np.ptp(offsets) ** 2
    return _Split(
        gain, landmark, points + np.outer(offsets, axis), tuple(fractions * counts[landmark])
    )
