import io
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel

import somscape
from somscape import InputError
from somscape._parallel.executor import ThreadExecutor, make_partitions
from somscape.centroid.features import LandmarkFeatures
from somscape.comparison import aggregation
from somscape.comparison.design import ModelMatrix
from somscape.comparison.permutation import Permutations, compute_gram_matrix


def make_blobs(rng, n_rows, fraction=0.5, n_columns=3):
    return rng.normal(size=(n_rows, n_columns)) + 6 * (rng.random((n_rows, 1)) < fraction)


@pytest.fixture(scope="module")
def atlas():
    return somscape.Atlas(30, 2).fit(make_blobs(np.random.default_rng(0), 2000, 0.3))


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(1)
    return {f"s{i}": make_blobs(rng, 400, 0.2 + 0.3 * (i % 2)) for i in range(10)}


def compute_exact_mmd(A, B, gamma):
    within = sum(
        (rbf_kernel(X, gamma=gamma).sum() - len(X)) / len(X) / (len(X) - 1) for X in (A, B)
    )
    return np.sqrt(within - 2 * rbf_kernel(A, B, gamma=gamma).mean())


@pytest.mark.parametrize("n_columns", [2, 13, 32])
def test_distances_are_within_two_percent_of_compute_exact_mmd(n_columns):
    rng = np.random.default_rng(n_columns)
    rows = [make_blobs(rng, 1500, fraction, n_columns) / 3 for fraction in (0.5, 0.7, 0.5, 0.5)]
    rows[2] += 0.1
    rows[3] *= 1.3
    result = somscape.compare(dict(enumerate(rows)))
    expected = [compute_exact_mmd(rows[0], other, result.atlas._state.gamma) for other in rows[1:]]
    assert_allclose(result.distances[0, 1:], expected, rtol=0.02)
    assert result.p_value is None
    assert result.differential is None


def test_true_nulls_are_rejected_at_the_stated_rate(atlas):
    rng = np.random.default_rng(2)
    pool = {i: make_blobs(rng, rng.integers(100, 400), rng.uniform(0.25, 0.35)) for i in range(120)}
    gram = compute_gram_matrix(somscape.compare(pool, atlas).distances)
    test = Permutations(
        ModelMatrix(np.arange(10.0)[:, None] % 2, np.empty((10, 0)), np.zeros(10, int)), rng
    )
    draws = (rng.choice(120, 10, replace=False) for _ in range(1000))
    p_values = np.array([test.test_gram_matrix(gram[np.ix_(d, d)], np.ones(10)) for d in draws])
    assert 0.03 <= (p_values <= 0.05).mean() <= 0.07


def test_groups_differ_in_abundance_and_the_witness_says_where(atlas, samples):
    groups = {name: ["control", "case"][int(name[1]) % 2] for name in reversed(samples)}
    result = somscape.compare(samples, atlas, groups=groups)

    assert result.p_value == 2 / 252
    assert result.names == tuple(samples)
    assert_array_equal(result.abundance, [np.bincount(atlas.predict(X)) for X in samples.values()])
    top = result.differential.iloc[0]
    assert (top.cluster, top.measure) == (1, "abundance")
    assert top.effect == pytest.approx(np.log2(0.5 / 0.2), abs=0.2)
    assert set(result.differential.query("q <= 0.05").measure) == {"abundance"}
    assert_array_equal(result.witness("case", "control") > 0, atlas.landmark_clusters_ == 1)
    density = [
        rbf_kernel(samples[n], atlas.landmarks_, atlas._state.gamma).mean(0) for n in ("s0", "s1")
    ]
    assert_allclose(result.witness("s0", ["s1"]), density[0] - density[1], atol=1e-3)


def test_three_groups_are_each_tested_against_the_reference(atlas, samples):
    result = somscape.compare(samples, atlas, groups=[*"acacbcbcb", None], reference="b")
    assert result.differential.iloc[0].group == "c"
    assert list(result.differential.filter(like="mean_")) == ["mean_b", "mean_a", "mean_c"]
    assert result.differential.group.value_counts().to_dict() == {"a": 8, "c": 8}
    assert "s9" in result.notes[0]


def test_two_samples_are_tested_by_their_rows(atlas, samples):
    unlike, alike = ({name: samples[name] for name in ("s0", other)} for other in ("s1", "s2"))
    assert somscape.compare(unlike, atlas).p_value < 1e-6
    result = somscape.compare(alike, atlas)
    assert result.p_value > 0.001
    assert result.distances[0, 1] < 3 * result.noise[0, 1]
    assert "only the rows can be tested" in result.notes[0]


def test_rows_from_one_distribution_are_rejected_at_the_stated_rate(atlas):
    rng = np.random.default_rng(4)
    study = somscape.compare({i: make_blobs(rng, 200) for i in range(60)}, atlas).study
    features = LandmarkFeatures(study.dictionary, study.gamma)
    pairs = itertools.combinations(study.centroids, 2)
    assert 0.02 <= np.mean([features.rows_p_value(*pair) <= 0.05 for pair in pairs]) <= 0.08


def test_a_batch_that_explains_more_than_the_group_is_pointed_out(atlas, samples):
    halves, parity = np.arange(10) // 5, np.arange(10) % 2
    assert (
        "batch explains more"
        in somscape.compare(samples, atlas, groups=halves, batches=parity).notes[0]
    )
    assert not somscape.compare(samples, atlas, groups=parity, batches=halves).notes


@pytest.mark.parametrize("kind", ["all", "distances", "samples", "witness", "effects"])
def test_each_figure_can_be_saved(kind, atlas, samples):
    result = somscape.compare(samples, atlas, groups=[0, 1] * 5, pairs=np.arange(10) // 2)
    file = io.BytesIO()
    result.plot(kind).savefig(file, format="svg")
    titles = {"distances": b"Distances", "samples": b"lines join pairs", "witness": b"Where they"}
    assert titles.get(kind, b"share, %") in file.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1]}, "a value for each of the 10 samples"),
        ({"groups": pd.Series({"s0": "a"})}, "no entry for the samples s1"),
        ({"groups": [0] * 10}, "needs two groups"),
        ({"groups": [0, 1] * 5, "test": "t"}, 'test must be "model" or'),
        ({"trend": range(10), "test": "permutation"}, "needs exchangeable samples"),
        ({"pairs": range(10)}, "pass groups as well"),
        ({"groups": [0, 1] * 5, "batches": [0, 1] * 5}, "group is confounded with batch"),
    ],
)
def test_invalid_design_is_refused(options, message, atlas, samples):
    with pytest.raises(InputError, match=message):
        somscape.compare(samples, atlas, **options)


def test_samples_longer_than_a_partition_get_close_medians(atlas, tmp_path, monkeypatch):
    monkeypatch.setattr(aggregation, "PARTITION_ROWS", 70_000)
    rng = np.random.default_rng(3)
    samples = {"long": make_blobs(rng, 150_000), "short": make_blobs(rng, 30_000)}
    source = somscape.read(samples)
    aggregator = pickle.loads(
        pickle.dumps(aggregation.SummaryAggregator(atlas, source, tmp_path, -1, project_all=True))
    )
    partitions = ThreadExecutor().reduce(
        lambda c: aggregator.map_chunk(c)[1],
        aggregator.reduce_partition,
        make_partitions(source.get_chunks(), 70_000),
    )
    study = aggregator.merge_partitions(
        pickle.loads(pickle.dumps(partition)) for partition in partitions
    )

    long, short = (X[atlas.predict(X) == 0] for X in samples.values())
    assert_array_equal(study.medians[1, 0], np.median(short, axis=0))
    assert_allclose((long < study.medians[0, 0]).mean(axis=0), 0.5, atol=0.001)
    assert_allclose((np.r_[long, short] < study.cluster_medians[0]).mean(axis=0), 0.5, atol=0.001)
    assert study.cluster_counts[:, 0].tolist() == [len(long), len(short)]


def test_a_novel_row_that_lies_on_a_landmark_is_explained_by_what_sets_that_apart():
    rows = np.random.default_rng(5).normal(size=(3000, 3))
    rows[:6] = 0, 0, 50
    study = somscape.compare(
        {"odd": rows[:6], "rest": rows[6:]}, somscape.Atlas(40).fit(rows)
    ).study
    assert study.n_novel[0] == 6
    assert study.novelty_attributions[0, 2] > 0.9


@pytest.mark.parametrize("test", ["model", "permutation"])
def test_only_the_model_finds_an_effect_with_three_samples_a_side(test, atlas):
    rng = np.random.default_rng(6)
    samples = {i: make_blobs(rng, 400) + np.array([0, 0, i % 2]) for i in range(6)}
    table = somscape.compare(samples, atlas, groups=[0, 1] * 3, test=test).differential
    shifted = table.iloc[:2]
    assert shifted.measure.nunique() == 1
    assert shifted.n_samples.tolist() == [6, 6]
    if test == "model":
        assert table.index[table.q <= 0.05].tolist() == [0, 1]
        assert ((shifted.ci_low < shifted.effect) & (shifted.ci_low > 0)).all()
    else:
        assert_allclose(shifted.p, 0.1)


def test_trend_gives_the_slope_per_unit(atlas):
    rng, doses = np.random.default_rng(7), np.arange(7) * 10
    samples = {dose: make_blobs(rng, 3000, 0.1 * 2 ** (dose / 30)) for dose in doses}
    result = somscape.compare(samples, atlas, trend=doses)
    top = result.differential.iloc[0]
    assert (top.cluster, top.measure) == (1, "abundance")
    assert top.ci_low < 1 / 30 < top.ci_high < 1 / 25
    assert result.p_value == 2 / 5040
    assert_array_equal(result.witness("high", "low") > 0, atlas.landmark_clusters_ == 1)


@pytest.mark.parametrize("container", [list, np.array, pd.DataFrame, lambda v: {"sex": v}])
def test_covariate_removes_the_effect_that_it_explains(container, atlas):
    rng, sexes = np.random.default_rng(8), list("fffffmfmmmmm")
    samples = {i: make_blobs(rng, 1000, 0.2 + 0.3 * (sex == "m")) for i, sex in enumerate(sexes)}
    options = {"groups": np.arange(12) // 6, "covariates": container(sexes)}
    result = somscape.compare(samples, atlas, **options)
    assert result.differential.effect.abs().max() < 0.2
    assert result.p_value > 0.05
    assert "(2 levels)" in result.method


def test_parent_and_ignore_set_the_denominator():
    rng = np.random.default_rng(9)
    counts = {i: [300, 100, 50 + 400 * (i % 2)] for i in range(6)}
    samples = {i: rng.normal(np.eye(3).repeat(n, axis=0) * 20) for i, n in counts.items()}
    atlas = somscape.Atlas(30, 3).fit(samples[0]).label({0: "T/CD4", 1: "T/CD8", 2: "debris"})

    def compare_abundances(**options):
        table = somscape.compare(samples, atlas, groups=[0, 1] * 3, **options).differential
        return table[table.measure == "abundance"].set_index("population").sort_index()

    assert (compare_abundances().q < 0.05).all()
    ignored, relative = compare_abundances(ignore="debris"), compare_abundances(parent="T")
    assert_allclose(ignored[["mean_1", "effect"]], [[0.75, 0], [0.25, 0]], atol=1e-9)
    assert_allclose(relative.mean_1, [0.75, 0.25, 450 / 400])
