import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somscape.comparison import quantiles
from somscape.comparison.quantiles import OFFSET_LEVELS, GroupedQuantileSketch, split_groups


def make_sketch(values, groups, n_groups, directory, chunk_rows=700):
    sketch = GroupedQuantileSketch(n_groups, values.shape[1], directory, -1)
    for start in range(0, len(values), chunk_rows):
        rows = slice(start, start + chunk_rows)
        sketch.add(split_groups(values[rows], groups[rows], n_groups))
    return sketch


@pytest.mark.filterwarnings("ignore:All-NaN slice", "ignore:Mean of empty slice")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_rows", [1, 2, 3, 40, 5001])
@pytest.mark.parametrize("memory", [2**30, 3000])
def test_medians_match_numpy(n_rows, dtype, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(quantiles, "_MAX_MEMORY_BYTES", memory)
    monkeypatch.setattr(quantiles, "_COLUMN_GROUP_VALUES", 2000)
    rng = np.random.default_rng(n_rows)
    values = rng.normal(size=(n_rows, 5)).astype(dtype)
    values[rng.random(n_rows) < 0.7, 1] = np.nan
    values[:, 2] = np.nan
    values[:, 3] = rng.integers(0, 2, n_rows)
    groups = rng.integers(-1, 3, n_rows)
    unions = [[0], [1], [2], [3], [0, 2]]

    sketch = pickle.loads(pickle.dumps(make_sketch(values, groups, 4, tmp_path)))

    expected = [np.nanmedian(values[np.isin(groups, u)].astype(float), axis=0) for u in unions]
    assert_array_equal(sketch.summarize(unions)[0], expected)
    assert any(tmp_path.iterdir()) == (values[groups >= 0].nbytes > memory)
    sketch.clear()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("order", ["random", "ascending", "alternating"])
@pytest.mark.parametrize("partition_rows", [3001, 50_000, 400_000])
def test_compacted_medians_are_within_a_thousandth_in_rank(
    order, partition_rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(quantiles, "_MAX_MEMORY_BYTES", 20_000)
    rng = np.random.default_rng(partition_rows)
    n_rows = 400_000
    column = {
        "random": rng.lognormal(0, 2, n_rows),
        "ascending": np.arange(n_rows, dtype=float),
        "alternating": rng.normal(np.arange(n_rows) // partition_rows % 2 * 3, 1),
    }[order]
    values, groups = column[:, None], rng.choice(3, n_rows, p=[0.9, 0.099, 0.001])
    pooled = GroupedQuantileSketch(3, 1, tmp_path, -1)
    for start in range(0, n_rows, partition_rows):
        rows = slice(start, start + partition_rows)
        part = make_sketch(values[rows], groups[rows], 3, tmp_path, 32768)
        part.compact(2048, 1024)
        pooled.extend(part)
        pooled.compact(8192, 2048)

    unions = [[0], [1], [2], [0, 1]]
    for union, (median,) in zip(unions, pooled.summarize(unions)[0], strict=True):
        members = column[np.isin(groups, union)]
        assert abs((members < median).mean() - 0.5) <= 0.001 + 1 / len(members)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < values.nbytes / 5


def test_quantile_offsets_match_numpy(tmp_path):
    values = np.random.default_rng(0).lognormal(size=(109, 2))
    values[:30, 1] = np.nan
    _, offsets = make_sketch(values, np.arange(109) // 100, 2, tmp_path).summarize([[0], [1]])
    expected = np.nanquantile(values[:100], OFFSET_LEVELS, axis=0, method="weibull")
    assert_allclose(offsets.compute_means()[0], (expected - np.nanmedian(values[:100], axis=0)).T)
    assert np.isnan(offsets.compute_means()[1]).all()
