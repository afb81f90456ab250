import copy

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.stats import mannwhitneyu

import somscape
from somscape._data.schema import Column
from somscape.estimators.atlas import contrasts, describer
from somscape.estimators.atlas.description import ColumnContrast
from somscape.estimators.atlas.keywords import find_keywords

TOPICS = np.array(["Refund the invoice", "Parcel delivery was late", "請求書の再発行"])


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    group = rng.choice(3, 3000, p=[0.7, 0.27, 0.03])
    columns = {
        "income": rng.normal(np.array([30_000, 90_000, 30_000])[group], 3000),
        "age": rng.normal(np.array([30, 30, 72])[group], 2),
        "noise": rng.normal(size=3000),
        "plan": np.where(group == 1, "gold", rng.choice(["basic", "free"], 3000)),
        "shop": rng.choice(["east", "west"], 3000),
        "note": [f"customer {index}: {topic}" for index, topic in enumerate(TOPICS[group])],
    }
    return pd.DataFrame(columns, index=rng.permutation(3000))


@pytest.fixture(scope="module")
def atlas(table):
    return somscape.Atlas(60, 3, n_references=0).fit(table)


def test_contrasts_equal_those_of_pandas(atlas, table):
    actual, labels = atlas.describe_clusters(table), atlas.labels_
    assert actual["size"].tolist() == np.bincount(labels).tolist()
    incomes = table.income[labels == 1].median(), table.income[labels != 1].median()
    assert actual.distinctive_columns[1] == "income {:,.0f} (others {:,.0f})".format(*incomes)
    assert actual.distinctive_columns[2].startswith("age 7")
    assert actual.enriched_categories[1] == "plan = gold: 100% (others 0%)"
    assert "noise" not in actual.distinctive_columns.sum()
    assert "shop" not in actual.enriched_categories.sum()
    assert "keywords" not in actual


def test_example_rows_are_central_or_novel_and_index_the_input(atlas, table):
    table = table.copy()
    table.iloc[1234, 0] = 1e6
    source = somscape.read(table, sample_column="shop")  # This reorders the rows.
    actual, results = atlas.describe_clusters(source, text="Note"), atlas.annotate(table)
    for cluster, row in actual.iterrows():
        members = table[results.cluster == cluster][["income", "age", "noise"]]
        typical = table.iloc[row.typical_rows]
        assert typical.note.tolist() == row.typical_texts
        assert len(typical) == 3
        deviations = (typical[members.columns] - members.median()).abs() / [3000, 2, 1]
        assert deviations.max(axis=None) < 1
        novelty = np.where(results.cluster == cluster, results.novelty, 0)
        expected = [value for value in np.sort(novelty)[:-6:-1] if value > 1]
        assert novelty[row.outlier_rows].tolist() == expected  # Rows of one landmark may tie.
    assert actual.outlier_texts[results.cluster.iloc[1234]][0] == table.note.iloc[1234]
    assert actual.keywords[0] == ["invoice", "refund"]
    assert "請求" in actual.keywords[2]


def test_small_sample_is_weighted_and_independent_of_threads(atlas, table, monkeypatch):
    monkeypatch.setattr(describer, "_MAX_SAMPLE_ROWS", 600)
    large = pd.concat([table] * 25)
    actual = atlas.describe_clusters(large)
    expected = copy.copy(atlas).set_params(n_jobs=1).describe_clusters(large)
    pd.testing.assert_frame_equal(actual, expected)
    percent = int(actual.enriched_categories[0].split("others ")[1].partition("%")[0])
    assert 2 <= percent <= 8  # 5% of all rows; about 20% of the unweighted sample.
    assert actual.distinctive_columns[2].startswith("age 7")


def test_absent_clusters_and_invalid_text_columns(atlas, table):
    actual = atlas.describe_clusters(table[atlas.labels_ == 1][:1], text="note")
    assert actual.typical_rows.tolist() == [[], [0], []]
    assert not actual.distinctive_columns.sum()
    assert not atlas.describe_clusters(table[:0], text="note")["size"].any()
    for text, message in [("age", "holds numbers"), ("notes", "nearest: note"), ([], "a list")]:
        with pytest.raises(somscape.InputError, match=message):
            atlas.describe_clusters(table, text=text)


def test_weighted_auc_equals_that_of_repeated_rows():
    rng = np.random.default_rng(1)
    values, clusters = np.sort(rng.integers(6, size=200)), rng.integers(3, size=200)
    weights = np.array([1, 2, 5])[clusters]
    actual = contrasts._compute_auc(values, clusters, weights.astype(float), 4)
    values, clusters = values.repeat(weights), clusters.repeat(weights)
    pairs = [(values[clusters == c], values[clusters != c]) for c in range(3)]
    expected = [mannwhitneyu(a, b).statistic / (len(a) * len(b)) for a, b in pairs]
    np.testing.assert_allclose(actual, [*expected, 0.5])


def test_wide_input_with_missing_values_and_equal_medians():
    values, clusters = np.random.default_rng(0).normal(size=(200, 300)), np.arange(200) // 100
    values[:, 250], values[:45, 250], values[100:110, 250] = 0, 2, np.nan
    titles = [f"c{index}" for index in range(300)]
    actual = contrasts.contrast_columns(values, titles, clusters, np.ones(200), 2)
    assert list(map(str, actual[0])) == ["c250 mean 0.9 (others 0)"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((2019, 2004), "2019 (others 2004)"),
        ((52.5201, 52.5233), "52.52 (others 52.523)"),
        ((-0.00123, 1e20), "-0.00123 (others 1e+20)"),
    ],
)
def test_values_are_formatted_to_show_their_difference(values, expected):
    assert str(ColumnContrast("x", *values, is_mean=False)) == f"x {expected}"


def test_texts_without_words_have_no_keywords():
    assert find_keywords(["", "12 3", "the"], np.array([0, 0, 1]), np.ones(3), 2) == [[], []]


@pytest.mark.parametrize(
    ("names", "measurement_type", "named", "expected"),
    [
        ([f"embedding{i}" for i in range(8)], "embedding", True, True),
        ([f"dim_{i}" for i in range(1, 65)], "plain", True, True),
        ([f"x{i}" for i in range(384)], "embedding", False, True),
        ([f"x{i}" for i in range(4)], "embedding", False, False),
        ([f"CD{3 * i}" for i in range(40)], "plain", True, False),
        (["CD3", "CD4", "MS4A1"], "embedding", True, False),
    ],
)
def test_find_dimensions(names, measurement_type, named, expected):
    schema = [Column(name, measurement_type=measurement_type) for name in names]
    assert describer.find_dimensions(schema, names, named) == names * expected


def test_sparse_columns_are_described():
    X = np.random.default_rng(0).poisson(0.05, (200, 40)).astype(float)
    X[:50, 7] = 9
    atlas = somscape.Atlas(10, 2, n_references=0).fit(X := csr_array(X))
    assert atlas.describe_clusters(X).distinctive_columns[1] == "x7 9 (others 0)"


def test_typical_rows_have_a_text_and_no_imputed_values(atlas, table):
    blank = table.assign(note=table.note.mask(np.arange(len(table)) % 2 == 0))
    assert all(atlas.describe_clusters(blank, text="note").typical_texts.sum())
    table = table.assign(noise=table.noise.mask(np.arange(len(table)) % 2 == 0))
    assert all(index % 2 for index in atlas.describe_clusters(table).typical_rows.sum())
