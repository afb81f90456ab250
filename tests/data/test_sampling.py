import numpy as np
import pytest
from numpy.testing import assert_array_equal

from somscape import read
from somscape._data import schema
from somscape._data.sampling import allocate_quotas, sample_stratified
from somscape._parallel.executor import ThreadExecutor


def numbered(n_rows, sample):
    return np.c_[np.full(n_rows, sample), np.arange(n_rows)].astype(float)


def draw(samples, n_rows):
    return sample_stratified(
        read(samples), ["x0", "x1"], n_rows, np.random.default_rng(0), ThreadExecutor()
    )


def test_a_huge_sample_gets_no_more_than_its_share():
    sampled = draw(
        {"huge": numbered(100_000, 0), "usual": numbered(900, 1), "tiny": numbered(20, 2)}, 1000
    )
    assert np.bincount(sampled.sample).tolist() == [490, 490, 20]
    assert_array_equal(sampled.values, np.c_[sampled.sample, sampled.row])
    assert len(np.unique(sampled.values, axis=0)) == 1000
    assert sampled.row.max() > 95_000


def test_neither_the_order_of_samples_nor_chunk_edges_matter(monkeypatch):
    a, b = numbered(700, 0), numbered(3000, 1)
    expected = draw({"a": a, "b": b}, 500).values
    monkeypatch.setattr(schema, "_CHUNK_VALUES", 64)
    monkeypatch.setattr(schema, "_WIDE_CHUNK_ROWS", 16)
    assert_array_equal(draw({"b": b, "a": a}, 500).values, expected)


def test_rows_with_gaps_are_made_up_for():
    rows = numbered(10_000, 0)
    rows[rows[:, 1] % 5 > 0, 0] = np.nan
    values = draw({"a": rows, "none": np.full((50, 2), np.nan)}, 450).values
    assert np.isfinite(values).all()
    assert 360 <= len(values) <= 450


@pytest.mark.parametrize("seed", range(10))
def test_shares_add_up_and_fit(seed):
    sizes = np.random.default_rng(seed).integers(0, 50, 8)
    fractions = allocate_quotas(sizes, 150)
    assert fractions.sum() == min(150, sizes.sum())
    assert ((fractions == sizes) | (fractions >= fractions.max() - 1)).all() and (
        fractions <= sizes
    ).all()
