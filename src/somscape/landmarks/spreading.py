"""Evening out the density of projected rows, which averaging gathers in specks."""

import math

import numpy as np
from scipy.sparse import csr_array

# Lengths are in t-SNE's units, in which neighboring references lie about one apart.
_SPECK_SIGMA, _TARGET_SIGMA = 0.7, 2.0
_CELL_SIZE, _MAX_CELLS = 0.5, 2**19
_STEP_COUNT, _STEP_SIZE = 8, 2.0
_DENSITY_FLOOR = 0.2  # As a fraction of the mean. Sparser rows hardly move, so edges stay sharp.
_MIN_RATIO = 0.6  # Without it, rows collect in a ring around an island.


def spread_positions(positions: np.ndarray, weights: csr_array) -> np.ndarray:
    """Move the references so that the rows at `weights @ positions` have an even density.

    Each reference follows its rows down the gradient of log(density / blurred density), estimated
    on a grid. That expands specks, and leaves wider gaps open.
    """
    from scipy.ndimage import gaussian_filter

    origin = positions.min(axis=0) - 4 * _TARGET_SIGMA
    extents = positions.max(axis=0) + 4 * _TARGET_SIGMA - origin
    cell_size = max(_CELL_SIZE, (math.prod(extents.tolist()) / _MAX_CELLS) ** (1 / len(extents)))
    shape = tuple(math.ceil(extent / cell_size) + 1 for extent in extents)
    axes = ((positions - origin) / cell_size).T.copy()
    sigma, target, transposed = _SPECK_SIGMA / cell_size, None, weights.T
    rates = _STEP_SIZE * sigma**2 / (weights.sum(axis=0) + 0.3)
    for _ in range(_STEP_COUNT):
        indices = tuple((weights @ coordinates).astype(np.intp) for coordinates in axes)
        cells = np.ravel_multi_index(indices, shape, mode="clip")
        counts = np.bincount(cells, minlength=math.prod(shape)).astype(np.float32).reshape(shape)
        if target is None:
            target = gaussian_filter(counts, _TARGET_SIGMA / cell_size, truncate=3)
            floor = _DENSITY_FLOOR * target.take(cells).mean()
        ratios = (gaussian_filter(counts, sigma, truncate=3) + floor) / (target + floor)
        potential = np.log(np.maximum(ratios, _MIN_RATIO))
        for axis, coordinates in enumerate(axes):
            coordinates -= rates * (transposed @ np.gradient(potential, axis=axis).take(cells))
    return axes.T * cell_size + origin
