import numpy as np
import pytest
from numpy.testing import assert_array_equal

from somscape._data.duplicates import drop_repeated_rows


@pytest.mark.parametrize("column_count", [1, 2, 40])
def test_copies_of_continuous_rows_are_dropped_in_order(column_count):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, column_count)).astype(np.float32)
    assert drop_repeated_rows(rows) is rows
    assert_array_equal(drop_repeated_rows(rows.repeat(rng.integers(1, 6, 500), axis=0)), rows)


@pytest.mark.parametrize(("column_count", "level_count"), [(1, 300), (3, 10), (8, 2), (4, 1)])
def test_discrete_rows_are_retained(column_count, level_count):
    rows = np.random.default_rng(0).integers(level_count, size=(3000, column_count)) / 10
    assert_array_equal(drop_repeated_rows(rows), rows)


def test_frequent_row_is_retained():
    rows = np.random.default_rng(0).normal(size=(500, 5))
    rows[::3] = 0
    assert_array_equal(drop_repeated_rows(rows), rows)
