"""The novelty score of each row, from its nearest landmark."""

import math

import numpy as np

from somscape._compute.jit import (
    DoubleRows,
    Doubles,
    FloatRows,
    Ints,
    OutDoubles,
    OutFloats,
    kernel,
)
from somscape._compute.simd.operations import HALF, convert, fma, load_first, reduce_sum, splat

#: The columns of the table of landmark terms.
PENALTY, FLOOR, SEPARATION = range(3)


@kernel
def compute_residuals(
    rows: FloatRows, nearest: Ints, landmarks: DoubleRows, weights: Doubles, out: OutDoubles
) -> None:
    """Compute each row's squared distance to its `nearest` landmark, with column `weights`."""
    width = len(weights)
    for i in range(len(rows)):
        sums, offset = splat(0.0), max(nearest[i], 0) * width
        for j in range(0, width, HALF):
            row = convert(load_first(rows, i * width + j, width - j, HALF), np.float64)
            difference = row - load_first(landmarks, offset + j, width - j)
            sums = fma(difference * load_first(weights, j, width - j), difference, sums)
        out[i] = reduce_sum(sums)


@kernel
def compute_scores(
    nearest: Ints,
    distances: Doubles,
    terms: DoubleRows,
    threshold: float,
    residuals: Doubles,
    out: OutFloats,
) -> None:
    """Compute the score that `NoveltyCalibration` defines. `residuals` may be empty."""
    for i in range(len(out)):
        if nearest[i] < 0:
            out[i] = np.nan
            continue
        squared = max(distances[i] ** 2, terms[nearest[i], FLOOR]) + terms[nearest[i], PENALTY]
        squared /= threshold * threshold
        odds = terms[nearest[i], SEPARATION]
        if len(residuals):
            odds += max(residuals[i] - 1, 0) / 2
        out[i] = min(math.sqrt(squared + max(1 - squared, 0) * (1 - 1 / (1 + odds))), 3e38)
