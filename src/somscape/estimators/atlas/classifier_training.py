"""Training a `RowClassifier` on labeled rows."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.special import chdtri
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from somscape._compute.blas import single_threaded_blas
from somscape._data.results import UNASSIGNED
from somscape.estimators.atlas.classifier import RowClassifier

_HIDDEN_UNITS = 64
_BATCH_ROWS, _STEPS_PER_STAGE = 256, 300
_MAX_EPOCHS_PER_STAGE = 100
_LEARNING_RATES = 0.02, 0.02, 0.01, 0.005, 0.002, 0.0005
_WEIGHT_PENALTY = 0.3  #: On the squared weights, relative to the loss summed over all rows.
#: A class is drawn in proportion to its size to this power, so that rare ones are learned too.
_SIZE_EXPONENT = 0.7
#: An outlier's squared distance exceeds this multiple of that quantile of its class's rows.
_OUTLIER_FACTOR, _OUTLIER_QUANTILE = 2.0, 0.995
_PRIOR_ROWS = 10  #: The weight of the pooled variance in a class's own.


def train_classifier(
    rows: np.ndarray,
    classes: np.ndarray,
    names: Sequence[str],
    sizes: np.ndarray,
    rng: np.random.Generator,
) -> RowClassifier:
    """Train on preprocessed `rows` and their `classes`, which index `names`.

    `sizes` counts each class in the data that `rows` were sampled from.

    Requires: every class has a row.
    """
    center = rows.mean(axis=0, dtype=np.float64)
    scale = np.sqrt(rows.var(axis=0, dtype=np.float64).mean()) or 1
    standardized = ((rows - center) / scale).astype(np.float32)
    hidden, output = _train_layers(standardized, classes, sizes, rng)
    hidden[:-1] /= scale  # So that the layer takes rows as they are.
    hidden[-1] -= (center[:, None] * hidden[:-1]).sum(axis=0)
    means, precisions = _fit_outlier_limits(rows, classes, len(names))
    precisions[np.array(names) == UNASSIGNED] = 0
    arrays = (array.astype(np.float32, order="C") for array in (hidden, output, means, precisions))
    return RowClassifier(tuple(names), next(arrays), next(arrays), next(arrays), next(arrays))


def _train_layers(
    rows: np.ndarray, classes: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of the two layers, each with its bias as the last row."""
    if len(sizes) == 1:
        return np.zeros((rows.shape[1] + 1, _HIDDEN_UNITS)), np.zeros((_HIDDEN_UNITS + 1, 1))
    weights = (sizes**_SIZE_EXPONENT / np.bincount(classes))[classes]
    stage_rows = np.clip(
        _MAX_EPOCHS_PER_STAGE * len(rows), *_BATCH_ROWS * np.r_[30, _STEPS_PER_STAGE]
    )
    network = MLPClassifier(
        (_HIDDEN_UNITS,),
        alpha=_WEIGHT_PENALTY * _BATCH_ROWS / len(rows),
        batch_size=_BATCH_ROWS,
        shuffle=False,
        max_iter=1,
        warm_start=True,
        random_state=int(rng.integers(2**31)),
    )
    one_of_each = np.unique(classes, return_index=True)[1]  # `fit` needs every class each time.
    with (
        single_threaded_blas(),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        for rate in _LEARNING_RATES:
            drawn = rng.choice(len(rows), stage_rows - len(sizes), p=weights / weights.sum())
            drawn = np.r_[one_of_each, drawn]
            network.set_params(learning_rate_init=rate).fit(rows[drawn], classes[drawn])
    hidden, output = (
        np.vstack(layer).astype(np.float64)
        for layer in zip(network.coefs_, network.intercepts_, strict=True)
    )
    # For two classes, scikit-learn has one output: the log odds of the second.
    output = np.column_stack([0 * output, output]) if len(sizes) == 2 else output
    # Restore the true class frequencies, or rare populations would be counted too often.
    output[-1] += (1 - _SIZE_EXPONENT) * np.log(sizes)
    return hidden, output


def _fit_outlier_limits(
    rows: np.ndarray, classes: np.ndarray, n_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `RowClassifier.means` and `precisions`."""
    members = [rows[classes == index].astype(np.float64) for index in range(n_classes)]
    counts = np.bincount(classes)[:, None]
    means = np.array([values.mean(axis=0) for values in members])
    squares = counts * np.array([values.var(axis=0) for values in members])
    pooled = squares.sum(axis=0) / max(len(rows) - n_classes, 1)
    # With few rows in each class, the variance between the classes is all that is known.
    pooled += rows.var(axis=0, dtype=np.float64) * (n_classes / len(rows)) ** 2
    pooled += 0.01 * pooled.mean() + 1e-12
    precisions = (counts + _PRIOR_ROWS) / (squares + _PRIOR_ROWS * pooled)
    distances = [
        (np.square(values - mean) * precision).sum(axis=1)
        for values, mean, precision in zip(members, means, precisions, strict=True)
    ]
    # A small class's own rows underestimate the tail, so no limit is below a normal's,
    # and each is widened for the error in its class's means and variances.
    floor = chdtri(rows.shape[1], 1 - _OUTLIER_QUANTILE)
    limits = np.maximum([np.quantile(values, _OUTLIER_QUANTILE) for values in distances], floor)
    return means, precisions / (_OUTLIER_FACTOR * limits[:, None] * (1 + _PRIOR_ROWS / counts))
