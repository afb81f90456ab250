"""`read(sample_column=)`: one table as several samples."""

import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse

import somscape
from somscape import InputError, read
from somscape.workflows.loading import load_dataset
from somscape.workflows.study import OutputOptions, map_files

FEATURES = ["a", "b", "c"]
pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture(params=["interleaved", "adjacent"])
def table(request):
    rng = np.random.default_rng(0)
    codes = np.append([0, 1, 2], rng.integers(3, size=297))
    codes = np.sort(codes) if request.param == "adjacent" else codes
    columns = {
        "donor": np.array(["p/1", "p2", "p3"])[codes],
        "arm": np.array(["x", "y", "x"])[codes],
        "age": np.array([30.5, 41, 52])[codes],
        "cell": [f"c{row}" for row in range(300)],
    }
    return pd.DataFrame(
        columns | dict(zip(FEATURES, rng.normal(size=(3, 300)).round(3), strict=True))
    )


def make_source(table, name, directory):
    adata = anndata.AnnData(
        table[FEATURES].to_numpy(), table.drop(columns=FEATURES).set_index("cell")
    )
    adata.var_names = FEATURES
    if name in ("pandas", "anndata"):
        return table if name == "pandas" else adata
    path = directory / f"cells.{name}"
    if name == "h5ad":
        adata.write_h5ad(path)
    else:
        {"csv": table.to_csv, "parquet": table.to_parquet}[name](path, index=False)
    return path


@pytest.mark.parametrize("name", ["csv", "parquet", "h5ad", "pandas", "anndata"])
def test_each_value_is_a_sample(name, table, tmp_path):
    dataset = read(make_source(table, name, tmp_path), sample_column="Donor")

    assert dataset.samples == ("p_1", "p2", "p3")
    assert dataset.sample_sheet["arm"] == ["x", "y", "x"]
    assert list(dataset.sample_sheet) == ["arm", "age"]
    assert [column.name for column in dataset.schema if not column.left_out] == FEATURES
    assert_array_equal(dataset.to_numpy(FEATURES), table[FEATURES])
    groups = [group for _, group in table.groupby("donor")]
    for chunk in pickle.loads(pickle.dumps(dataset.get_chunks())):
        expected, rows = (
            groups[chunk.sample][chunk.start :][: chunk.n_rows],
            np.arange(1, chunk.n_rows, 4),
        )
        assert_array_equal(chunk.read_matrix(["c", "a"], rows), expected[["c", "a"]].iloc[rows])
        assert chunk.read_table(["donor"])[0].to_pylist() == expected["donor"].tolist()


def test_results_keep_the_order_of_the_input(table):
    table.index = table["cell"]
    dataset = read(table, sample_column="donor")
    atlas = somscape.Atlas(n_landmarks=8).fit(dataset)
    annotated = atlas.annotate(dataset)

    assert_frame_equal(annotated.drop(columns="sample"), atlas.annotate(table))
    assert annotated["sample"].tolist() == table["donor"].str.replace("/", "_").tolist()
    assert_array_equal(atlas.preprocessor_.transform(dataset), atlas.preprocessor_.transform(table))


@pytest.mark.parametrize("table", ["interleaved"], indirect=True)
@pytest.mark.parametrize("name", ["csv", "h5ad"])
def test_a_study_is_one_anndata_and_its_directory_reopens(name, table, tmp_path):
    source = make_source(table, name, tmp_path)
    atlas, output = somscape.Atlas(n_landmarks=8), OutputOptions(tmp_path / "out", "h5ad")
    map_files(atlas, read(source, sample_column="donor"), output, fit=True)
    study = anndata.read_h5ad(tmp_path / "out" / "study.h5ad")
    expected = table.sort_values("donor", kind="stable")

    assert_array_equal(study.to_df(), expected[FEATURES])
    assert study.obs["arm"].tolist() == expected["arm"].tolist()
    assert study.obs["sample"].cat.categories.tolist() == ["p_1", "p2", "p3"]
    assert (study.obs_names if name == "h5ad" else study.obs["cell"]).tolist() == list(
        expected.cell
    )
    assert_array_equal(study.obs["somscape_cluster"].cat.codes, atlas.predict(expected))
    assert_array_equal(study.obsm["X_somscape"], atlas.transform(expected))
    assert_array_equal(load_dataset(tmp_path / "out").to_numpy(FEATURES), expected[FEATURES])


def test_wide_sparse_samples_stay_sparse(tmp_path):
    matrix = sparse.random_array((60, 1100), density=0.02, format="csr", dtype=np.float32, rng=0)
    obs = pd.DataFrame({"donor": ["a"] * 30 + ["b"] * 30}, index=list(map(str, range(60))))
    anndata.AnnData(matrix, obs).write_h5ad(tmp_path / "cells.h5ad")
    atlas = somscape.Atlas(n_landmarks=8, preprocessor=somscape.Preprocessor(columns=["1", "2*"]))
    dataset = read(tmp_path / "cells.h5ad", sample_column="donor")
    map_files(atlas, dataset, OutputOptions(tmp_path / "out", "h5ad"), fit=True)
    assert (matrix != anndata.read_h5ad(tmp_path / "out" / "study.h5ad").X).nnz == 0


def test_rows_without_a_sample_are_kept():
    dataset = read(pd.DataFrame({"s": [1, None, 1], "a": [0.5, 1.5, 2.5]}), sample_column="s")
    assert dataset.samples == ("1", "unassigned")
    assert dataset.notes == ("The sample 'unassigned' has the 1 row without a value in 's'.",)


def test_invalid_sample_columns():
    table = pd.DataFrame({"id": np.arange(10_001), "s": "a", "x": 0.5})
    for source, name, message in (
        (table, "donor", "'donor' is not a column"),
        (table, "id", "over 10,000 distinct"),
        ({"one": table[:5], "two": table[:5]}, "s", "'a' in 2 files"),
    ):
        with pytest.raises(InputError, match=message):
            read(source, sample_column=name)
