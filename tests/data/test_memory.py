import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from somscape import InputError
from somscape._data.adapters.memory import as_source

RNG = np.random.default_rng(0)
LIBRARIES = [
    lambda frame: frame,
    pl.from_pandas,
    pa.table,
    lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
]


def load(source, names):
    return np.concatenate([chunk.read_matrix(names) for chunk in source.get_chunks()])


@pytest.mark.parametrize("convert", LIBRARIES)
@pytest.mark.parametrize("n_rows", [12, 70_000])
def test_tables_of_every_library_agree(convert, n_rows):
    frame = pd.DataFrame(
        {
            "id": np.arange(n_rows),
            "epoch": 1.7e9 + RNG.integers(60, size=n_rows) / 4,
            "small": RNG.random(n_rows, np.float32),
            "gaps": pd.array([1, None] * (n_rows // 2)),
            "paid": RNG.random(n_rows) > 0.5,
            "name": "x",
            "day": pd.Timestamp("2020-01-01"),
        }
    )
    source, names = as_source(convert(frame)), ["gaps", "epoch", "paid", "small"]

    reasons = [column.left_out for column in source.schema]
    assert reasons == ["identifier", None, None, None, "flag", "text", "date"]
    assert_array_equal(load(source, names), frame[names].to_numpy(float, na_value=np.nan))
    assert source.get_chunks()[0].read_table(["name"])[0][0].as_py() == "x"
    with pytest.raises(InputError, match="no numeric column 'name'"):
        load(source, ["name"])


@pytest.mark.parametrize(
    "convert",
    [np.asfortranarray, np.float16, np.int64, sparse.coo_array, pd.DataFrame, np.ndarray.tolist],
)
def test_matrices(convert):
    X = RNG.integers(5, size=(40, 3)).astype(np.float32)
    source = as_source(convert(X))
    numbers = source.get_chunks()[0].read_matrix(["x2", "x0"], np.array([1, 7]))

    assert not source.named
    assert numbers.flags.c_contiguous
    assert_array_equal(numbers, X[[1, 7]][:, [2, 0]])


@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, lambda X: pd.DataFrame(X).add_prefix("m")]
)
def test_nothing_is_copied_whole(convert):
    data = convert(np.ones((600_000, 16), np.float32))
    tracemalloc.start()
    source = as_source(data)
    for chunk in source.get_chunks():
        chunk.read_matrix([column.name for column in source.schema])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600_000 * 16


@pytest.mark.parametrize(
    ("name", "values", "is_identifier"),
    [
        ("CustomerID", RNG.integers(50, size=500), True),
        ("zip_code", RNG.integers(10_000, 99_999, 500), True),
        ("member", RNG.permutation(500) + 77, True),
        ("member", RNG.choice(np.arange(10**6, 10**7, 7), 500, replace=False), True),
        ("income", np.unique(RNG.lognormal(11, 1, 200).round()), False),
        ("age", RNG.integers(18, 90, 500), False),
        ("number_of_children", RNG.integers(4, size=500), False),
        ("lipid", RNG.integers(90, size=500), False),
        ("price_index", RNG.normal(100, 5, 500), False),
    ],
)
def test_identifiers_by_name_and_by_being_unique(name, values, is_identifier):
    schema = as_source(pd.DataFrame({name: values, "other": 0.5})).schema
    assert schema[0].left_out == ("identifier" if is_identifier else None)


def test_a_table_is_never_left_without_columns():
    for frame in pd.DataFrame({"a": range(50), "b": range(50)}), pd.get_dummies(list("abcab")):
        assert not any(column.left_out for column in as_source(frame).schema)


def test_lists_of_floats_are_an_embedding():
    source = as_source(pa.table({"year": [1.5] * 3, "v": [[1.0, 2.0], None, [3.0, 4.0]]}))
    assert [column.name for column in source.schema if not column.left_out] == ["v0", "v1"]
    assert_array_equal(load(source, ["v1", "year"]), [[2, 1.5], [np.nan, 1.5], [4, 1.5]])
