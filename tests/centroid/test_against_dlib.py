"""The outputs of dlib's kcentroid, by every route that a sample can take."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from somscape import KernelCentroid, kernels

KERNELS = {
    "rbf": kernels.RBF,
    "polynomial": kernels.Polynomial,
    "sigmoid": kernels.Sigmoid,
    "linear": kernels.Linear,
    "histogram_intersection": kernels.HistogramIntersection,
    "offset_rbf": lambda gamma, offset: kernels.Offset(kernels.RBF(gamma), offset),
}
CASES = [
    *("rbf_unbounded", "rbf_most_dependent", "rbf_oldest", "rbf_forgetting", "rbf_signed_weights"),
    *("polynomial", "sigmoid", "linear", "histogram_intersection", "offset_rbf"),
]


@pytest.fixture(scope="module")
def golden(golden_dir):
    cases = {}
    with np.load(golden_dir / "kernel_centroid.npz") as archive:
        for key, value in archive.items():
            case, field = key.split("/")
            cases.setdefault(case, {})[field] = value[()]
    return cases


def test_every_case_is_listed(golden):
    assert sorted(golden) == sorted(CASES)


@pytest.mark.parametrize("route", ["batch", "rows", "sparse", "callable"])
@pytest.mark.parametrize("name", CASES)
def test_golden_case(golden, name, route):
    case = golden[name]
    built_in = KERNELS[case["kernel"]](*case["kernel_params"])
    kernel = (lambda a, b: built_in(a, b)) if route == "callable" else built_in
    settings = [case[key] for key in ("tolerance", "max_dictionary_size", "remove_oldest_first")]

    def call_method(method, X, *scales):
        if route in ("rows", "callable"):
            return [method(*arguments) for arguments in zip(X, *scales, strict=True)]
        return method(sparse.csr_array(X) if route == "sparse" else X, *scales)

    centroid, other = KernelCentroid(kernel, *settings), KernelCentroid(kernel, *settings)
    call_method(
        centroid.train, case["X"], *(case[key] for key in ("cscale", "xscale") if key in case)
    )
    call_method(other.train, case["other_X"])

    actual = {
        "distances": call_method(centroid.distance, case["queries"]),
        "inner_products": call_method(centroid.inner_product, case["queries"]),
        "squared_norm": centroid.squared_norm,
        "distance_to_other": centroid.distance(other),
        "inner_product_with_other": centroid.inner_product(other),
    }
    for field, value in actual.items():
        assert_allclose(value, case[field], rtol=0, atol=1e-6, err_msg=field)
    assert centroid.samples_trained == len(case["X"])
    if "dictionary" in case:
        vectors = centroid.dictionary
        assert_array_equal(vectors.toarray() if route == "sparse" else vectors, case["dictionary"])
        assert_allclose(centroid.weights, case["weights"], rtol=0, atol=1e-5)
    elif route != "callable":
        assert centroid.dictionary_size == case["dictionary_size"]


def test_sinc_example():
    def make_curve(x):
        return np.column_stack([x, np.sinc(np.divide(x, np.pi))])

    centroid = KernelCentroid(kernels.RBF(0.1), tolerance=0.01, max_dictionary_size=15)
    centroid.train(make_curve(np.arange(-15, 9)))

    expected = [0.869913, 0.873408, 0.872807, 0.870432]
    assert_allclose(centroid.distance(make_curve([-1.5, 0, -0.5, -4.1])), expected, atol=1e-6)
