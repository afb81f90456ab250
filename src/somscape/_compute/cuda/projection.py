"""Kernels that search for a row's nearest landmarks and project the row, in one thread.

The arithmetic is that of the CPU kernel: float32 weights from float64 distances, by the law of
cosines, and float64 sums.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy import uint32

from somscape._compute.cpu.projection import MIN_LOG2_WEIGHT, RIDGE, solve_3x3
from somscape._compute.cuda.runtime import Kernel, Rows, cuda, device_function
from somscape._compute.cuda.search import (
    DeviceLandmarks,
    compute_exact_distance,
    scan_landmarks,
    search_row,
)
from somscape._compute.jit import (
    DoubleRows,
    FloatRows,
    OutDoubleRows,
    OutDoubles,
    OutFloatRows,
    OutIntRows,
    OutInts,
)
from somscape._compute.simd.elementary import LOG2E

# The fields of a neighbor's record: its position and log2 score, relative to the nearest neighbor.
_X, _Y, _Z, _SCORE = range(4)
RECORD = 4

_solve_system = device_function(solve_3x3.py_func)  # type: ignore[attr-defined]


class DeviceParams(NamedTuple):
    """A `ProjectionParams` on the GPU."""

    positions: DoubleRows
    table: FloatRows  #: 1 / (2 scale² ‖m_i - m_j‖²).
    n_found: int  #: The landmarks to search for.
    k: int  #: The number of those that the projection uses.
    boost: float
    adjust: float
    margin: float
    focus: float


class DeviceResult(NamedTuple):
    """A `ProjectionResult` on the GPU."""

    positions: OutDoubleRows
    landmark: OutInts
    distance: OutDoubles


@Kernel
def fill_pair_table(exact: DoubleRows, scale: float, table: OutFloatRows) -> None:
    """Compute `DeviceParams.table`; it is infinite for landmarks that coincide."""
    j = cuda.grid(1)
    if j < len(table):
        for i in range(cuda.blockIdx.y, len(table), cuda.gridDim.y):
            table[i, j] = 0.5 / (scale * scale) / compute_exact_distance(exact[:, i], exact, j)


@device_function
def _compute_scores(
    squared_distances: np.ndarray, params: DeviceParams, records: np.ndarray
) -> float:
    """Store the neighbors' scores, and return the binary logarithm of the nearest one's."""
    first, last = squared_distances[0], squared_distances[params.n_found - 1]
    inverse_last, inverse_range, root_first = 1 / last, 1 / (last - first), math.sqrt(first / last)
    mean = mean_square = harmonic = 0.0
    for rank in range(params.n_found):
        # Derive differences of distances from those of squares, to avoid cancellation.
        root = math.sqrt(squared_distances[rank] * inverse_last)
        excess = (squared_distances[rank] - first) * inverse_range / max(root + root_first, 1e-30)
        records[rank * RECORD + _SCORE] = excess
        records[rank * RECORD + _X] = (
            (last - squared_distances[rank]) * inverse_last * 10 / (1 + root)
        )
        weight = np.float64(np.float32(1) / np.float32(rank + 1))
        mean, mean_square = mean + excess * weight, mean_square + excess * excess * weight
        harmonic += weight
    mean /= harmonic
    slope = params.boost * LOG2E / math.sqrt(mean_square / harmonic - mean * mean)
    top_score = 0.0
    for rank in range(params.k):
        score = (mean - records[rank * RECORD + _SCORE]) * slope
        if params.n_found > params.k:
            taper = -math.expm1(-records[rank * RECORD + _X])
            score = score + math.log2(taper) if taper > 1e-30 else -1000.0
        if rank == 0:
            top_score = score
        records[rank * RECORD + _SCORE] = score - top_score
    return top_score


@device_function
def _store_positions(ids: np.ndarray, params: DeviceParams, records: np.ndarray) -> None:
    """Store the neighbors' positions, and divide each score by 1 + focus ‖p - p₁‖²."""
    positions, focus = params.positions, np.float32(params.focus)
    for rank in range(params.k):
        divisor = np.float32(1)
        for axis in range(3):
            step = np.float32(0)
            if axis < positions.shape[1]:
                step = np.float32(positions[ids[rank], axis] - positions[ids[0], axis])
            records[rank * RECORD + axis] = step
            divisor += focus * step * step
        if focus:
            records[rank * RECORD + _SCORE] -= math.log2(divisor)


@device_function
def _solve_position(
    ids: np.ndarray,
    squared_distances: np.ndarray,
    unit: float,
    params: DeviceParams,
    records: np.ndarray,
    top_score: float,
) -> tuple[float, ...]:
    """Return the least-squares position, relative to that of the nearest landmark."""
    adjust, log2e = np.float32(params.adjust), np.float32(LOG2E)
    is_3d = params.positions.shape[1] == 3
    xx = xy = xz = yy = yz = zz = bx = by = bz = total_weight = cx = cy = cz = 0.0
    for i in range(params.k):
        first_record = uint32(i * RECORD)
        squared_distance = squared_distances[i]
        table_row = params.table[uint32(ids[i])]
        x = records[first_record + _X]
        y = records[first_record + _Y]
        z = records[first_record + _Z]
        score = records[first_record + _SCORE]
        score_weight = np.float64(math.exp2(max(score, np.float32(MIN_LOG2_WEIGHT))))
        total_weight = total_weight + score_weight
        cx = cx + score_weight * x
        cy = cy + score_weight * y
        cz = cz + score_weight * z
        for j in range(i + 1, params.k):
            record = uint32(j * RECORD)
            hx, hy = records[record + _X] - x, records[record + _Y] - y
            hz = records[record + _Z] - z if is_3d else np.float32(0)
            length, dot = hx * hx + hy * hy + hz * hz, hx * x + hy * y + hz * z
            difference = np.float32((squared_distance - squared_distances[uint32(j)]) * unit)
            t_offset = difference * table_row[uint32(ids[uint32(j)])]  # t - 1/2
            exponent = score + records[record + _SCORE] - t_offset * t_offset * log2e
            exponent -= adjust * math.log2(np.float32(1) + length)
            # The exponent is NaN for landmarks that coincide.
            if exponent > np.float32(MIN_LOG2_WEIGHT) and length > np.float32(1e-30):
                weight = np.float64(math.exp2(exponent) / length)
                target = np.float64((t_offset + np.float32(0.5)) * length + dot)
                wx, wy = weight * hx, weight * hy
                xx, xy, yy = xx + wx * hx, xy + wx * hy, yy + wy * hy
                bx, by = bx + wx * target, by + wy * target
                if is_3d:
                    xz, yz, zz = xz + wx * hz, yz + wy * hz, zz + weight * hz * hz
                    bz += weight * hz * target
    strength = max(math.exp2(min(max(-top_score, -126.0), 127.0)) * RIDGE, (xx + yy + zz) * 1e-13)
    ridge = strength * total_weight
    return _solve_system(
        (xx + ridge, xy, xz, yy + ridge, yz, zz + ridge),
        (bx + strength * cx, by + strength * cy, bz + strength * cz),
    )


@device_function
def _project_tied_row(
    row: np.ndarray,
    exact: np.ndarray,
    squared_distance: float,
    positions: np.ndarray,
    position: np.ndarray,
) -> None:
    """Take the mean position of all the landmarks that tie for nearest."""
    n_tied = 0
    for axis in range(len(position)):
        position[axis] = 0
    for landmark in range(len(positions)):
        if compute_exact_distance(row, exact, landmark) == squared_distance:
            n_tied += 1
            for axis in range(len(position)):
                position[axis] += positions[landmark, axis]
    for axis in range(len(position)):
        position[axis] /= n_tied


@device_function
def _project_row(
    rows: np.ndarray,
    row: int,
    landmarks: DeviceLandmarks,
    params: DeviceParams,
    ids: np.ndarray,
    squared_distances: np.ndarray,
    records: np.ndarray,
    out: DeviceResult,
) -> None:
    """Write the results of a row whose nearest landmarks are known."""
    positions, position, nearest = params.positions, out.positions[row], ids[0]
    out.landmark[row], out.distance[row] = nearest, math.sqrt(squared_distances[0])
    if nearest < 0:
        for axis in range(len(position)):
            position[axis] = math.nan
        return
    if squared_distances[0] == squared_distances[params.n_found - 1]:
        _project_tied_row(rows[row], landmarks.exact, squared_distances[0], positions, position)
        return
    top_score = _compute_scores(squared_distances, params, records)
    _store_positions(ids, params, records)
    solution = _solve_position(
        ids, squared_distances, landmarks.scale * landmarks.scale, params, records, top_score
    )
    for axis in range(len(position)):
        lower = upper = np.float32(0)
        for rank in range(1, params.k):
            value = records[rank * RECORD + axis]
            lower, upper = min(lower, value), max(upper, value)
        clamped = min(np.float64(upper), max(np.float64(lower), solution[axis]))
        excess = solution[axis] - clamped
        position[axis] = (
            positions[nearest, axis] + clamped + excess / (1 + abs(excess) / params.margin)
        )


@functools.cache
def get_projection_kernel(capacity: int) -> Kernel:
    """Return the projection kernel that keeps `capacity` candidates."""
    records_size = capacity * RECORD

    def project_rows(
        rows: Rows, landmarks: DeviceLandmarks, params: DeviceParams, out: DeviceResult
    ) -> None:
        candidates, ids = cuda.local.array(capacity, np.int32), cuda.local.array(capacity, np.int32)
        sums = cuda.local.array(capacity, np.float64)
        squared_distances = cuda.local.array(capacity, np.float64)
        records = cuda.local.array(records_size, np.float32)
        if search_row(rows, landmarks, params.n_found, candidates, sums, ids, squared_distances):
            _project_row(
                rows, cuda.grid(1), landmarks, params, ids, squared_distances, records, out
            )

    return Kernel(project_rows, capacity)


@Kernel
def project_full_scan(
    rows: Rows,
    landmarks: DeviceLandmarks,
    params: DeviceParams,
    out: DeviceResult,
    ids: OutIntRows,
    squared_distances: OutDoubleRows,
    records: OutFloatRows,
) -> None:
    """Project with more neighbors than any capacity allows, with one buffer row per thread."""
    thread = cuda.grid(1)
    if thread < len(ids):
        for row in range(thread, len(rows), len(ids)):
            scan_landmarks(
                rows[row], landmarks.exact, params.n_found, ids[thread], squared_distances[thread]
            )
            _project_row(
                rows,
                row,
                landmarks,
                params,
                ids[thread],
                squared_distances[thread],
                records[thread],
                out,
            )
