import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somscape import InputError
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.transforms import Transform, parse_transform

TRANSFORM_STRINGS = [
    "asinh(5)",
    "none",
    "log(0.01)",
    "logicle(262144, 0.5, 4.5, 0)",
    "asinh(6000)",
    "logicle(10000, 1, 4, 0.5)",
    "logicle(1000, 0, 4, 1)",
]


def make_transformer(n_columns, rng):
    transforms = [
        parse_transform(TRANSFORM_STRINGS[j % len(TRANSFORM_STRINGS)]) for j in range(n_columns)
    ]
    names = list(map(str, range(n_columns)))
    return ColumnTransformer(
        names, transforms, rng.normal(size=n_columns), rng.uniform(1, 2, n_columns)
    )


def make_wide_range_values(shape, rng):
    return (rng.choice([-1, 1], shape) * 10 ** rng.uniform(-6, 8, shape)).astype(np.float32)


@pytest.mark.parametrize("n_columns", [1, 3, 16, 17, 50])
@pytest.mark.parametrize("n_rows", [0, 1, 257])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compiled_conversion_matches_numpy(n_columns, n_rows, dtype):
    rng = np.random.default_rng(0)
    transformer, X = (
        make_transformer(n_columns, rng),
        make_wide_range_values((n_rows, n_columns), rng),
    )
    expected = np.column_stack([t(x) for t, x in zip(transformer.transforms, X.T, strict=True)])

    result = transformer(X.astype(dtype))

    assert result.dtype == np.float32
    assert_allclose(result, (expected - transformer.centres) / transformer.scales, 1e-6, 2e-6)


def test_a_row_converts_the_same_alone_in_any_type_and_after_pickling():
    rng = np.random.default_rng(1)
    transformer, X = make_transformer(11, rng), make_wide_range_values((40, 11), rng)
    together = transformer(X)

    assert_array_equal(np.vstack([transformer(row[None]) for row in X]), together)
    assert_array_equal(transformer(np.asfortranarray(X, np.float64)), together)
    assert_array_equal(pickle.loads(pickle.dumps(transformer))(X), together)


@pytest.mark.parametrize("text", TRANSFORM_STRINGS)
def test_missing_and_infinite_values_stay_so_and_huge_ones_stay_finite(text):
    transform = parse_transform(text)
    values = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 0], np.float32)

    for result in ColumnTransformer(["x"], [transform])(values[:, None])[:, 0], transform(values):
        assert_array_equal(result[:3], values[:3])
        assert np.isfinite(result[3:]).all()


def test_asinh_keeps_its_relative_precision_near_zero():
    values = np.geomspace(1e-20, 100, 999, dtype=np.float32)[:, None]
    assert_allclose(
        ColumnTransformer(["x"], [Transform("asinh", (5,))])(values), np.arcsinh(values / 5), 3e-6
    )


@pytest.mark.parametrize("text", TRANSFORM_STRINGS)
def test_inverse_and_spelling_round_trip(text):
    transform, values = parse_transform(text), np.geomspace(0.1, 1e5, 20)

    assert_allclose(transform.inverse(transform(values)), values, 1e-8)
    assert parse_transform(transform.to_string()) == transform


@pytest.mark.parametrize("request_", ["ArcSinh:150", " asinh( 150 ) ", 150, np.float32(150)])
def test_spellings_of_one_transform(request_):
    assert parse_transform(request_) == Transform("asinh", (150.0,))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("sqrt", "one of auto, none, asinh"),
        ("asinh(0)", "positive"),
        ("asinh(nan)", "positive"),
        ("asinh(five)", "numbers"),
        ("none(1)", "no parameters"),
        ("logicle(1000)", "T, W, M, A"),
        ("logicle(1000, 3, 4, 0)", "W <= M/2"),
    ],
)
def test_wrong_transforms_are_explained(request_, message):
    with pytest.raises(InputError, match=message):
        parse_transform(request_)
