"""A perceptron with one hidden layer, in which a row's rounding is independent of other rows."""

import math

import numpy as np

from somscape._compute.jit import FloatRows, OutFloats, OutInts, inline, kernel
from somscape._compute.simd.operations import WIDTH, fma, load, load_scalar, store

#: The number of a layer's outputs is padded to a multiple of this.
BLOCK = 4 * WIDTH


@inline
def _apply_layer(inputs: np.ndarray, offset: int, weights: FloatRows, out: OutFloats) -> None:
    """Compute `inputs[offset:] @ weights[:-1] + weights[-1]`, in four independent vectors."""
    n, stride = len(weights) - 1, weights.shape[1]
    for j in range(0, stride, BLOCK):
        k = n * stride + j
        a, b = load(weights, k, WIDTH), load(weights, k + WIDTH, WIDTH)
        c, d = load(weights, k + 2 * WIDTH, WIDTH), load(weights, k + 3 * WIDTH, WIDTH)
        for i in range(n):
            k, x = i * stride + j, load_scalar(inputs, offset + i)
            a = fma(load(weights, k, WIDTH), x, a)
            b = fma(load(weights, k + WIDTH, WIDTH), x, b)
            c = fma(load(weights, k + 2 * WIDTH, WIDTH), x, c)
            d = fma(load(weights, k + 3 * WIDTH, WIDTH), x, d)
        store(out, j, a)
        store(out, j + WIDTH, b)
        store(out, j + 2 * WIDTH, c)
        store(out, j + 3 * WIDTH, d)


@kernel
def classify_rows(
    rows: FloatRows,
    hidden_weights: FloatRows,
    output_weights: FloatRows,
    means: FloatRows,
    precisions: FloatRows,
    hidden: OutFloats,
    logits: OutFloats,
    codes: OutInts,
    probabilities: OutFloats,
    distances: OutFloats,
) -> None:
    """Compute each row's most probable class, its probability and the distance to its mean.

    The distance is the sum of squared differences times `precisions`.
    `hidden` and `logits` are workspaces as wide as the two layers.
    """
    n_classes, n_columns = means.shape
    for row in range(len(rows)):
        _apply_layer(rows, row * n_columns, hidden_weights, hidden)
        for j in range(len(hidden)):
            hidden[j] = max(hidden[j], np.float32(0))
        _apply_layer(hidden, 0, output_weights, logits)
        best = 0
        for j in range(1, n_classes):
            best = j if logits[j] > logits[best] else best
        total, distance = 0.0, 0.0
        for j in range(n_classes):
            difference = logits[j] - logits[best]
            if difference > -18:  # Smaller terms are below float32's resolution.
                total += math.exp(difference)
        for j in range(n_columns):
            distance += np.float64(rows[row, j] - means[best, j]) ** 2 * precisions[best, j]
        codes[row], probabilities[row], distances[row] = best, 1 / total, min(distance, 3e38)
