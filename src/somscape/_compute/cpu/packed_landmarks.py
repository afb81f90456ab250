"""Landmarks packed for the tile kernels: centered, scaled, in panels, and in compact groups."""

import math
from typing import NamedTuple

import numpy as np

from somscape._compute.buffers import round_up
from somscape._compute.cpu.tiles import MAX_INT16_NORM, PAD, PANEL
from somscape._compute.jit import Doubles, FloatRows, Floats, Ints, Longs
from somscape._compute.linalg import compute_squared_norms

_UNIT_ROUNDOFF = 2.0**-24
_EMPTY_SLOT_NORM = 1_700_000_000  # In float32, these bits are 6e22.


def estimate_median(points: np.ndarray) -> np.ndarray:
    """Return each column's median over at most 32 of the `points`."""
    sample = points[:: len(points) // 32 + 1]
    return np.sort(sample, axis=0)[len(sample) // 2]


class AffineScaling(NamedTuple):
    """The shift and the power of two that scale the landmarks to about unit size."""

    center: np.ndarray
    scale: float

    @classmethod
    def from_points(cls, points: np.ndarray) -> AffineScaling:
        """Use medians, so that an outlier does not reduce the precision of the other points."""
        n_columns = points.shape[1]
        center = np.zeros(round_up(n_columns, PAD))
        center[:n_columns] = estimate_median(points)
        extents = np.sort(np.abs(points - center[:n_columns]).max(axis=1))
        size = max(extents[len(extents) // 2], extents[-1] * 1e-6, 1e-150)
        return cls(center, 2.0 ** -math.frexp(size)[1])

    def transform(self, points: np.ndarray) -> np.ndarray:
        return (points - self.center[: points.shape[1]]) * self.scale


class Precision(NamedTuple):
    """The arithmetic of the candidate search, and bounds on its rounding error.

    Attributes
    ----------
    center, scale : as in `AffineScaling`.
    use_int16 : int16 is twice as fast as float32, but has a narrow range.
    shrink : the factor on both float32 norms that makes a computed distance a lower bound. It
        covers the worst-case rounding of the coordinates, of the row's norm and of every sum.
    slack : how much less than its bound a scaled distance may still be.
    """

    center: Doubles
    scale: float
    use_int16: bool = False
    shrink: float = 1.0
    slack: float = 0.0

    @classmethod
    def for_float32(cls, scaling: AffineScaling, n_columns: int) -> Precision:
        return cls(*scaling, False, 1 - (3 * n_columns + 16) * _UNIT_ROUNDOFF, 1e-18)

    @classmethod
    def for_int16(
        cls, scaling: AffineScaling, landmarks: np.ndarray, rows: np.ndarray
    ) -> Precision:
        """Fit the int16 range to the `landmarks`, and to twice the upper quartile of `rows`."""
        n_columns = landmarks.shape[1]
        sample = rows[:: len(rows) // 32 + 1]
        with np.errstate(over="ignore", invalid="ignore"):
            row_norm = np.sort(np.linalg.norm(scaling.transform(sample), axis=1))[
                len(sample) * 3 // 4
            ]
        max_norm = np.linalg.norm(scaling.transform(landmarks), axis=1).max()
        scale = (
            scaling.scale
            * MAX_INT16_NORM
            / max(1.4 * max_norm, 2 * row_norm if row_norm < 1e30 else 0, 1e-3)
        )
        points = (landmarks - scaling.center[:n_columns]) * scale
        rounding_error = np.linalg.norm(points - points.round(), axis=1).max()
        return cls(scaling.center, scale, True, 1.0, rounding_error + 0.51 * n_columns**0.5)

    def transform(self, landmarks: np.ndarray) -> np.ndarray:
        points = AffineScaling(self.center, self.scale).transform(landmarks)
        return points.round() if self.use_int16 else points


class PackedLandmarks(NamedTuple):
    """Slots that hold the landmarks group by group, followed by the group centers.

    Attributes
    ----------
    values : one panel per row, column by column: -2 m, or the bits of -m as pairs of int16.
    norms : ‖m‖², or the bits of half that as an int32.
    ids : the index of each slot's landmark, or of its group for a center.
    starts : the first slot of each group, then the first slot of the centers.
    radii : each group's maximum distance from its center.
    probe_order : for each group, all groups, nearest first.
    """

    values: FloatRows
    norms: Floats
    ids: Ints
    starts: Longs
    radii: Floats
    probe_order: Ints


def pack_landmarks(landmarks: np.ndarray, precision: Precision) -> PackedLandmarks:
    """Pack the landmarks as one group, in their own order."""
    n_slots = round_up(len(landmarks), PANEL)
    ids = np.arange(n_slots, dtype=np.int32)
    values, norms = _pack_panels(
        precision.transform(landmarks), slice(len(landmarks)), n_slots, precision
    )
    return PackedLandmarks(values, norms, ids, np.array([0, n_slots]), np.zeros(1, "f4"), ids[:1])


def pack_landmark_groups(
    landmarks: np.ndarray, precision: Precision, n_groups: int
) -> PackedLandmarks:
    """Pack the landmarks in up to `n_groups` groups, which a search can prune."""
    points = precision.transform(landmarks)
    group_ids, centers = _partition_points(points, n_groups)
    centers = centers.round() if precision.use_int16 else centers
    order, sizes = np.argsort(group_ids, kind="stable"), np.bincount(group_ids)
    offsets = np.cumsum(sizes) - sizes
    starts = np.r_[0, np.cumsum(-(-sizes // PANEL) * PANEL)]
    slots = np.r_[
        np.arange(len(points)) + np.repeat(starts[:-1] - offsets, sizes),
        starts[-1] + np.arange(len(centers)),
    ]
    n_slots = round_up(slots[-1] + 1, PANEL)
    values, norms = _pack_panels(np.vstack([points[order], centers]), slots, n_slots, precision)
    ids = np.zeros(n_slots, np.int32)
    ids[slots] = np.r_[order, : len(centers)]
    distances = np.linalg.norm(points - centers[group_ids], axis=1)
    radii = np.maximum.reduceat(distances[order], offsets) * (1 + 1e-5)
    probe_order = (
        np.argsort(_compute_distance_keys(centers, centers), axis=1).astype(np.int32).ravel()
    )
    return PackedLandmarks(values, norms, ids, starts, radii.astype(np.float32), probe_order)


def _pack_panels(
    points: np.ndarray, slots: np.ndarray | slice, n_slots: int, precision: Precision
) -> tuple[np.ndarray, np.ndarray]:
    n_columns, squared_distances = points.shape[1], compute_squared_norms(points)
    norms = np.full(n_slots, _EMPTY_SLOT_NORM, np.int32)
    if precision.use_int16:
        values = np.zeros((n_slots, round_up(n_columns, 2)), np.int16)
        values[slots, :n_columns], norms[slots] = -points, squared_distances // 2
    else:
        values = np.zeros((n_slots, n_columns), np.float32)
        values[slots] = -2 * points
        norms.view(np.float32)[slots] = squared_distances * precision.shrink
    by_column = values.view(np.int32).reshape(n_slots // PANEL, PANEL, -1).transpose(0, 2, 1)
    panels = np.ascontiguousarray(by_column).reshape(n_slots // PANEL, -1)
    return panels.view(np.float32), norms.view(np.float32)


def _compute_distance_keys(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    return compute_squared_norms(centers) - 2 * points @ centers.T


def _partition_points(points: np.ndarray, n_groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Group by farthest-point seeds. Groups affect the speed of a search, never its result."""
    norms = compute_squared_norms(points)
    min_distances, chosen = np.full(len(points), np.inf), [0]
    for _ in range(n_groups - 1):
        last = chosen[-1]
        np.minimum(
            min_distances, norms + points @ (-2 * points[last]) + norms[last], out=min_distances
        )
        chosen.append(int(min_distances.argmax()))
    centers = points[chosen]
    for _ in range(2):
        nearest = _compute_distance_keys(points, centers).argmin(axis=1)
        members = nearest == np.unique(nearest)[:, None]
        centers = members.astype(np.float64) @ points / members.sum(axis=1)[:, None]
    return members.argmax(axis=0), centers
