"""Invalid parameters and input raise an error and leave the state unchanged."""

import copy
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from somscape import InputError, KernelCentroid
from somscape.kernels import RBF, HistogramIntersection, Linear, Offset, Polynomial
from tests.centroid.cases import MODES, make_rows, serialize_model, train_centroid


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: KernelCentroid(tolerance=0), "tolerance"),
        (lambda: KernelCentroid(max_dictionary_size=1), "max_dictionary_size"),
        (lambda: KernelCentroid("rbf"), "kernel must be"),
        (lambda: KernelCentroid(RBF), "kernel must be"),
        (lambda: KernelCentroid(fixed_dictionary=[1, 2]), "fixed_dictionary"),
        (lambda: KernelCentroid(fixed_dictionary=[[1, math.nan]]), "NaN"),
        (lambda: KernelCentroid(fixed_dictionary=np.zeros((50_000, 1))), "memory limit"),
        (lambda: KernelCentroid(lambda a, b: None).train("x"), "finite number"),
        (lambda: KernelCentroid(Polynomial(1, -9, 0.5)).train([1]), "undefined"),
        (lambda: KernelCentroid(Polynomial(degree=9)).train([1e40]), "overflows"),
        (lambda: RBF(0), "gamma"),
        (lambda: Offset(0.5), "kernel first"),
    ],
)
def test_invalid_parameters_are_rejected(make, message):
    with pytest.raises(InputError, match=message):
        make()


def make_invalid_rows(value, convert=np.asarray):
    X = make_rows(400, seed=3) * 2
    X[333, 2] = value
    return convert(X)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernel", [RBF(), Linear(), HistogramIntersection()], ids=repr)
def test_invalid_input_leaves_state_unchanged(kernel, mode):
    centroid = train_centroid(make_rows(100), kernel, **MODES[mode])
    duplicate = copy.copy(centroid)
    for call, message in [
        (lambda: centroid.train(make_invalid_rows(math.nan)), "NaN at row 333, column 2"),
        (lambda: centroid.test_and_train(make_invalid_rows(math.inf)), "row 333, column 2"),
        (
            lambda: centroid.train(make_invalid_rows(math.inf, sparse.csc_array)),
            "row 333, column 2",
        ),
        (lambda: centroid.train(make_invalid_rows(math.nan)[333]), "NaN at row 0, column 2"),
        (lambda: centroid.distance(make_invalid_rows(math.nan)), "row 333, column 2"),
        (lambda: centroid.inner_product(make_invalid_rows(math.inf)), "row 333, column 2"),
        (lambda: centroid.train(np.ones(4)), "4 columns, but the centroid has 5"),
        (lambda: centroid.train("text"), "numbers"),
        (lambda: centroid.train([[1, 2], [3]]), "numbers"),
        (lambda: centroid.train(make_rows(3), 0.5), "both cscale and xscale"),
        (lambda: centroid.train(make_rows(3), [1, 1], 1), "each of the 3 rows"),
        (lambda: centroid.train(make_rows(3), 1, [1, math.nan, 1]), "xscale contains NaN"),
        (lambda: centroid.train(make_rows(1), math.inf, 1), "cscale"),
        (lambda: centroid.train(make_rows(2000), 10, 1), "overflows"),
        (lambda: centroid.train(make_rows(1) * 5, 1e300, 1), "overflows"),
        (lambda: centroid.scale_by(1e300), "overflows"),
        (lambda: centroid / 0, "divided by 0"),
        (
            lambda: centroid.distance(train_centroid(make_rows(9), RBF(0.2))),
            "kernels must be equal",
        ),
        (lambda: centroid + train_centroid(make_rows(9, 4), kernel), "5 columns, the other 4"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert_allclose(
        centroid.test_then_train(make_invalid_rows(1)),
        duplicate.test_then_train(make_invalid_rows(1)),
    )
    assert centroid.samples_trained == 500


def test_exceeding_memory_limit_leaves_state_unchanged():
    X = np.random.default_rng(0).normal(size=(600, 13))
    centroid = train_centroid(X[:50], memory_limit=1e6)
    before = serialize_model(centroid)

    with pytest.raises(InputError, match=r"gamma.*tolerance.*max_dictionary_size"):
        centroid.train(X[50:])

    assert serialize_model(centroid) == before
    centroid.memory_limit = 1e8
    centroid.train(X[50:])
    assert_allclose(centroid.weights, np.full(600, 1 / 600), rtol=1e-6)
