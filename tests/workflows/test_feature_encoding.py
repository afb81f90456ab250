"""Missing values, categories and principal components, in Python and through the commands."""

import io
import json

import anndata
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import somscape
from somscape import Atlas, InputError, Preprocessor

QUICK = {"n_references": 0, "n_landmarks": 64}
QUICK_OPTIONS = ("--references", 0, "--landmarks", 64)


def reload_atlas(atlas):
    atlas.save(file := io.BytesIO())
    file.seek(0)
    return somscape.load(file)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    values = rng.normal(0, 2, (5, 30))[rng.integers(5, size=2000)] + rng.normal(size=(2000, 30))
    return pd.DataFrame(values, columns=[f"m{index}" for index in range(30)])


def mask_values(table, fraction):
    return table.mask(np.random.default_rng(1).random(table.shape) < fraction)


@pytest.mark.parametrize("fraction", [0.05, 0.2])  # At 0.2, almost no row is complete.
def test_rows_with_scattered_missing_values_keep_their_clusters(table, fraction):
    incomplete = mask_values(table, fraction)
    expected = Atlas(**QUICK).fit(table)
    results = reload_atlas(Atlas(**QUICK).fit(incomplete)).annotate(incomplete)
    assert_array_equal(results["n_missing"], incomplete.isna().sum(axis=1))
    assert adjusted_rand_score(expected.labels_, results["cluster"]) > 0.99
    assert adjusted_rand_score(expected.labels_, expected.predict(incomplete)) > 0.99
    assert (results["novelty"] > 1).mean() < 0.03


def test_only_rows_with_most_values_are_imputed(table):
    atlas, rows = Atlas(**QUICK).fit(table), table[:4].copy()
    rows.iloc[0, :14] = rows.iloc[1, :15] = rows.iloc[2, 0] = np.nan
    rows.iloc[2, 1] = np.inf
    results = atlas.annotate(rows)
    assert (results["cluster"] >= 0).tolist() == [True, False, False, True]
    assert results["n_missing"].tolist() == [14, 15, 1, 0]
    assert "n_missing" not in atlas.annotate(table)
    lazy = atlas.annotate(dd.from_pandas(rows, npartitions=2)).compute(scheduler="sync")
    assert_array_equal(lazy["cluster"], results["cluster"])


def test_missing_selects_what_is_imputed(table):
    incomplete = mask_values(table, 0.01)
    atlas = Atlas(preprocessor=Preprocessor(missing="exclude"), **QUICK).fit(incomplete)
    assert_array_equal(atlas.labels_ < 0, incomplete.isna().any(axis=1))
    assert_array_equal(np.isnan(Preprocessor().fit_transform(incomplete)), incomplete.isna())
    assert np.isfinite(Preprocessor(missing="impute").fit_transform(incomplete)).all()


@pytest.fixture(scope="module")
def customers():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.normal(40, 10, 1200),
            "income": rng.normal(5e4, 1e4, 1200),
            "plan": rng.choice(["Basic", "Gold", "Pro"], 1200),
            "store": rng.integers(1, 9, 1200),
        }
    )


def test_each_categorical_column_weighs_as_one_numeric_column(customers):
    preprocessor = Preprocessor(categorical="plan,store", weights={"store": 2})
    features = preprocessor.fit_transform(customers)
    variances = pd.Series(features.var(axis=0), preprocessor.get_feature_names_out())
    by_column = variances.groupby(lambda name: name.partition("=")[0]).sum()
    assert_allclose(by_column[["age", "income", "plan", "store"]], [1, 1, 1, 4], rtol=0.03)
    assert preprocessor.categorical_ == ("plan", "store")
    assert_allclose(preprocessor.inverse_transform(features), customers[["age", "income"]], 1e-5)


def test_categories_match_in_any_spelling_and_unseen_ones_are_novel(customers):
    atlas = Atlas(preprocessor=Preprocessor(categorical=["plan", "store"]), **QUICK).fit(customers)
    atlas, expected = reload_atlas(atlas), atlas.annotate(customers)
    respelled = customers.assign(
        plan=customers["plan"].str.upper() + " ", store=customers.store * 1.0
    )
    pd.testing.assert_frame_equal(atlas.annotate(respelled), expected)
    unseen = atlas.annotate(customers.assign(plan="Platinum"))
    assert (unseen["cluster"] >= 0).all()
    assert unseen["novelty"].median() > expected["novelty"].median()
    with pytest.raises(InputError, match="lack the categorical column 'plan'"):
        atlas.predict(customers.drop(columns="plan"))


def test_unusable_categorical_columns_are_refused(customers):
    with pytest.raises(InputError, match="1,200 distinct values"):
        Preprocessor(categorical="income").fit(customers)
    with pytest.raises(InputError, match="one numeric column"):
        Preprocessor(categorical="*").fit(customers)
    with pytest.raises(InputError, match="NoveltyDetector cannot use"):
        somscape.NoveltyDetector(preprocessor=Preprocessor(categorical="plan")).fit(customers)


def test_the_commands_take_categories_and_missing_values(customers, run, tmp_path):
    customers.assign(income=customers["income"].mask(customers.index < 7)).to_csv(
        path := tmp_path / "customers.csv", index=False
    )
    run("map", path, "-o", tmp_path / "map", "--categorical", "plan", *QUICK_OPTIONS)
    run("apply", tmp_path / "map", path, "-o", tmp_path / "apply")
    mapped, applied = (pd.read_csv(tmp_path / n / "rows" / path.name) for n in ("map", "apply"))
    pd.testing.assert_frame_equal(mapped, applied)
    assert mapped["n_missing"].sum() == 7
    assert json.loads((tmp_path / "map/run.json").read_text())["inputs"][0]["imputed"] == 7
    assert "plan (3 levels)" in (tmp_path / "map/report.html").read_text()


@pytest.fixture(scope="module")
def counts():
    """Return sparse counts of four groups, and each row's group."""
    rng = np.random.default_rng(0)
    groups = rng.integers(4, size=600)
    rates = 0.03 + 1.5 * (rng.random((4, 1500)) < 0.04)
    return sparse.csr_array(rng.poisson(rates[groups]).astype(np.float32)), groups


@pytest.mark.parametrize("density", [0.1, 1])
def test_components_match_the_singular_value_decomposition(density):
    rng = np.random.default_rng(0)
    X = (rng.normal(1, 1, (500, 90)) * 0.7 ** np.arange(90)) * (rng.random((500, 90)) < density)
    preprocessor = Preprocessor(n_components=5).fit(X)
    components = preprocessor.transform(X)
    left, singular_values, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    assert_allclose(abs(components), abs(left[:, :5] * singular_values[:5]), atol=1e-3)
    assert_array_equal(preprocessor.transform(X[7:8]), components[7:8])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_wide_sparse_input_is_reduced_by_default(counts, metric):
    X, groups = counts
    atlas = Atlas(metric=metric, **QUICK).fit(X)
    assert atlas.landmarks_.shape == (64, 64)
    assert adjusted_rand_score(groups, atlas.labels_) > 0.99
    assert_array_equal(reload_atlas(atlas).transform(X[:9].toarray()), atlas.transform(X)[:9])
    assert atlas.preprocessor_.inverse_transform(atlas.landmarks_).shape == (64, 1500)


def test_dense_embeddings_and_standalone_preprocessors_are_not_reduced(counts):
    X = np.random.default_rng(0).normal(size=(80, 1536))
    assert Atlas(n_landmarks=8, n_references=0).fit(X).landmarks_.shape[1] == 1536
    assert Preprocessor().fit_transform(counts[0]).shape == counts[0].shape


def test_map_summarizes_the_leading_columns_of_wide_input(counts, run, tmp_path):
    X, groups = counts
    genes = pd.DataFrame(index=[f"gene{index}x" for index in range(X.shape[1])])
    anndata.AnnData(X, var=genes).write_h5ad(path := tmp_path / "counts.h5ad")
    run("map", path, "-o", tmp_path / "out", *QUICK_OPTIONS)
    rows = anndata.read_h5ad(tmp_path / "out/rows/counts.h5ad")
    assert (rows.X != X).nnz == 0
    clusters = pd.read_csv(tmp_path / "out/clusters.csv").filter(regex="^gene")
    assert clusters.shape == (4, 256)
    expected = pd.DataFrame(X.toarray(), columns=genes.index).groupby(
        rows.obs["somscape_cluster"].values
    )
    assert_allclose(clusters, expected.median()[clusters.columns])
    assert adjusted_rand_score(groups, rows.obs["somscape_cluster"]) > 0.99
    assert "based on 1,500 columns" in (tmp_path / "out/report.html").read_text()
