"""The forces between landmarks on the map, and gradient descent on them.

Coordinates are three rows (x, y, z), padded to a multiple of `BLOCK`. Unused axes are zero.
"""

from typing import NamedTuple

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.jit import FloatRows, Floats, Ints, OutFloatRows, inline, kernel
from somscape._compute.simd.operations import (
    WIDTH,
    fma,
    load,
    load_scalar,
    maximum,
    minimum,
    splat,
    store,
)

BLOCK = 2 * WIDTH
_MAX_STEP = 2.0
_MAX_REPULSION_GAIN = 2.0  # A stronger repulsion scatters the landmarks of compact clusters.


class ForceGraph(NamedTuple):
    endpoints: Ints  #: Edge `e` connects the landmarks at indices `2e` and `2e + 1`.
    weights: Floats  #: The attraction on each endpoint.
    masses: Floats


class ForceParams(NamedTuple):
    use_springs: bool  #: Attraction in proportion to edge length, in place of the t-SNE gradient.
    repulsion: float
    gravity: float  #: The attraction to the origin.
    momentum: float
    max_normalizer: float  #: A soft limit on the mean kernel sum, which divides t-SNE's repulsion.


def allocate_axis_rows(n_landmarks: int, fill: float = 0) -> np.ndarray:
    """Return a buffer with one row for each axis."""
    return allocate_aligned((3, round_up(n_landmarks, BLOCK)), np.float32, fill)


@inline
def _compute_repulsion(
    positions: np.ndarray, masses: np.ndarray, repulsive: np.ndarray, sums: np.ndarray
) -> float:
    """Sum every pair's repulsion into `repulsive`; return the sum of their Cauchy kernels."""
    stride = positions.shape[1]
    for start in range(0, stride, BLOCK):
        x, y = load(positions, start, BLOCK), load(positions, stride + start, BLOCK)
        z = load(positions, 2 * stride + start, BLOCK)
        force_x = force_y = force_z = kernels = splat(np.float32(0), BLOCK)
        for other in range(len(masses)):
            dx, dy = x - load_scalar(positions, other), y - load_scalar(positions, stride + other)
            dz = z - load_scalar(positions, 2 * stride + other)
            similarity = 1 / fma(dx, dx, fma(dy, dy, fma(dz, dz, 1)))
            weighted = similarity * load_scalar(masses, other)
            kernels += weighted
            force = weighted * similarity
            force_x, force_y = fma(force, dx, force_x), fma(force, dy, force_y)
            force_z = fma(force, dz, force_z)
        store(repulsive, start, force_x)
        store(repulsive, stride + start, force_y)
        store(repulsive, 2 * stride + start, force_z)
        store(sums, start, kernels)
    total = 0.0
    for i in range(len(masses)):
        total += (load_scalar(sums, i) - load_scalar(masses, i)) * load_scalar(masses, i)
    return total


@inline
def _compute_attraction(
    positions: np.ndarray,
    endpoints: np.ndarray,
    weights: np.ndarray,
    use_springs: bool,
    attractive: np.ndarray,
) -> None:
    for offset in range(0, attractive.size, BLOCK):
        store(attractive, offset, splat(np.float32(0), BLOCK))
    for edge in range(len(endpoints) // 2):
        a = np.uint32(load_scalar(endpoints, 2 * edge))
        b = np.uint32(load_scalar(endpoints, 2 * edge + 1))
        dx = positions[0, b] - positions[0, a]
        dy = positions[1, b] - positions[1, a]
        dz = positions[2, b] - positions[2, a]
        force = np.float32(1)
        if not use_springs:
            force /= np.float32(1) + dx * dx + dy * dy + dz * dz
        force_a = force * load_scalar(weights, 2 * edge)
        force_b = force * load_scalar(weights, 2 * edge + 1)
        for axis, difference in enumerate((dx, dy, dz)):
            attractive[axis, a] += force_a * difference
            attractive[axis, b] -= force_b * difference


@kernel
def run_gradient_descent(
    positions: OutFloatRows,
    velocity: OutFloatRows,
    rates: FloatRows,
    graph: ForceGraph,
    params: ForceParams,
    n_steps: int,
    attractive: OutFloatRows,
    repulsive: OutFloatRows,
    sums: OutFloatRows,
) -> None:
    """Move the landmarks along their forces per unit of mass, each coordinate times its rate."""
    endpoints, weights, masses = graph
    use_springs, repulsion, gravity, momentum, max_normalizer = params
    for _ in range(n_steps):
        kernel_sum = _compute_repulsion(positions, masses, repulsive, sums)
        normalizer = max(kernel_sum / len(masses), 1e-6)
        normalizer = max(min(normalizer, max_normalizer), normalizer / _MAX_REPULSION_GAIN)
        strength = repulsion if use_springs else repulsion / normalizer
        _compute_attraction(positions, endpoints, weights, use_springs, attractive)
        for offset in range(0, positions.size, BLOCK):
            position = load(positions, offset, BLOCK)
            force = fma(load(repulsive, offset, BLOCK), strength, load(attractive, offset, BLOCK))
            force = (force - position * gravity) * load(rates, offset, BLOCK)
            step = fma(load(velocity, offset, BLOCK), momentum, force)
            step = minimum(maximum(step, -_MAX_STEP), _MAX_STEP)
            store(velocity, offset, step)
            store(positions, offset, position + step)
