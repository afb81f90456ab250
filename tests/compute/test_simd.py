import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from somscape._compute.simd import operations as v
from somscape._compute.simd.elementary import exp, exp_double, log2
from somscape._compute.simd.operations import WIDTH


@pytest.mark.parametrize(
    ("function", "reference", "values", "tolerance"),
    [
        (exp, np.exp, np.linspace(-5, 5, 4096, dtype="f4"), 1e-6),
        (exp_double, np.exp, np.linspace(-700, 700, 4096), 1e-15),
        (log2, np.log2, np.geomspace(1e-30, 1e30, 4096, dtype="f4"), 3e-7),
    ],
)
def test_elementary_functions_match_numpy(function, reference, values, tolerance):
    @njit
    def apply(x, out):
        for i in range(0, len(x), WIDTH):
            v.store(out, i, function(v.load(x, i, WIDTH)))

    out = np.empty_like(values)
    apply(values, out)
    assert_allclose(out, reference(values.astype("f8")), rtol=tolerance)


def test_operations_match_numpy():
    @njit
    def run(x, order, out, square):
        a, b = v.load(x, 0), v.load(x, WIDTH)
        a += 1
        v.store(out, 0, v.where((a > b) & ~(b == 2), v.fma(a, b, 2), -b / 2))
        v.store(out, WIDTH, v.gather(x, v.load(order, 0) + v.iota()))
        v.store(out, 2 * WIDTH, v.load_first(x, 0, 3))
        v.store_first(out, 3 * WIDTH, 2, v.splat(np.float32(7)))
        v.store(out, 4 * WIDTH, v.add_pairs(a, b))
        v.transpose(x, 0, WIDTH, square, 0, WIDTH)
        return (
            v.reduce_sum(b),
            v.reduce_min(b),
            v.count_trailing_zeros(v.bitmask(b == v.reduce_min(b))),
        )

    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (WIDTH, WIDTH)).astype("f4")
    order = rng.permutation(WIDTH).astype("i4")
    out, square = np.zeros((5, WIDTH), "f4"), np.zeros_like(x)
    a, b, index = x[0] + 1, x[1], np.arange(WIDTH)

    assert run(x, order, out, square) == (b.sum(), b.min(), b.argmin())
    assert_array_equal(out[0], np.where((a > b) & (b != 2), a * b + 2, -b / 2))
    assert_array_equal(out[1], x.ravel()[order + index])
    assert_array_equal(out[2], x[0] * (index < 3))
    assert_array_equal(out[3], 7 * (index < 2))
    assert_array_equal(out[4], np.r_[a, b].reshape(-1, 2).sum(axis=1))
    assert_array_equal(square, x.T)
