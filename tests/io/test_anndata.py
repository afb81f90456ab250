import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse

import somscape
from somscape import InputError, read
from somscape.workflows.study import OutputOptions, map_files


@pytest.fixture
def adata():
    rng = np.random.default_rng(0)
    cell_type = np.arange(300) % 3
    counts = rng.poisson(0.4 + 4 * np.eye(3, 6)[cell_type]).astype(np.float32)
    obs = {
        "kind": pd.Categorical(np.array(["T", "B", None])[cell_type]),
        "n": pd.array([1, None] * 150),
    }
    return anndata.AnnData(
        sparse.csr_matrix(counts),
        pd.DataFrame(obs, index=[f"cell{row}" for row in range(300)]),
        pd.DataFrame(index=list("ABCDEF")),
        layers={"doubled": sparse.csc_matrix(2 * counts)},
        obsm={"X_pca": 9 * np.eye(3)[cell_type] + rng.normal(size=(300, 3))},
        uns={"study": "ours"},
    )


@pytest.fixture(params=["memory", "view", "file", "backed"])
def source(request, adata, tmp_path):
    adata.write_h5ad(path := tmp_path / "cells.h5ad")
    if request.param == "backed":
        yield (backed := anndata.read_h5ad(path, backed="r"))
        backed.file.close()
    else:
        yield {"memory": adata, "view": adata[:], "file": path}[request.param]


def test_each_matrix_and_the_annotations(source, adata, small_chunks):
    assert read(source).common == list("ABCDEF")
    assert_array_equal(read(source).to_numpy(), adata.X.toarray())
    assert_array_equal(read(source, layer="doubled").to_numpy(), 2 * adata.X.toarray())
    assert_array_equal(read(source, obsm="X_pca").to_numpy(), adata.obsm["X_pca"])
    assert {c.measurement_type for c in read(source, obsm="X_pca").schema if c.numeric} == {
        "embedding"
    }
    annotations = read(source).get_chunks()[1].read_table(["obs_names", "kind", "n"]).to_pylist()
    assert annotations[:2] == [
        {"obs_names": "cell16", "kind": "B", "n": 1},
        {"obs_names": "cell17", "kind": None, "n": None},
    ]


def test_a_wrong_choice_lists_the_right_ones(source):
    with pytest.raises(InputError, match=r"no 'pca'.*X_pca"):
        read(source, obsm="pca")
    with pytest.raises(InputError, match="not both"):
        read(source, obsm="X_pca", layer="doubled")


def test_other_hdf5_is_refused(tmp_path):
    h5py.File(tmp_path / "other.h5", "w").close()
    with pytest.raises(InputError, match=r"other\.h5.*no AnnData"):
        read(tmp_path / "other.h5")


@pytest.fixture
def annotated(adata):
    cells = read(adata, obsm="X_pca")
    return (
        somscape.Atlas(n_landmarks=20, n_clusters=3).fit(cells).label({0: "first"}).annotate(cells)
    )


def test_results_go_where_scverse_looks(adata, annotated, tmp_path):
    before = adata.copy()
    result = somscape.with_results(adata, annotated)

    assert_array_equal(result.obsm["X_somscape"], annotated[["map_x", "map_y"]])
    assert result.obs["somscape_cluster"].cat.categories.tolist() == ["0", "1", "2"]
    assert_array_equal(result.obs["somscape_cluster"].cat.codes, annotated["cluster"])
    assert "first" in result.obs["somscape_population"].cat.categories
    assert np.shares_memory(result.X.data, adata.X.data)
    assert_frame_equal(adata.obs, before.obs)
    assert list(adata.obsm) == ["X_pca"]
    result.write_h5ad(tmp_path / "result.h5ad")
    with pytest.raises(InputError, match="300 rows; got 5"):
        somscape.with_results(adata, annotated[:5].reset_index(drop=True))


def test_results_for_views_backed_files_and_reordered_tables(source, adata, annotated):
    if not isinstance(source, anndata.AnnData):
        source = anndata.read_h5ad(source)
    result = somscape.with_results(source, annotated.set_axis(adata.obs_names)[::-1])
    assert_array_equal(result.obs["somscape_landmark"], annotated["landmark"])
    assert_array_equal(result.X[:5].toarray(), adata.X[:5].toarray())


def test_a_mapped_file_keeps_all_it_had_and_scanpy_plots_it(adata, tmp_path):
    scanpy = pytest.importorskip("scanpy")
    adata.write_h5ad(tmp_path / "cells.h5ad")
    atlas = somscape.Atlas(n_landmarks=20, n_clusters=3)
    map_files(
        atlas,
        read(tmp_path / "cells.h5ad", obsm="X_pca"),
        OutputOptions(tmp_path / "out"),
        fit=True,
    )
    result = anndata.read_h5ad(tmp_path / "out" / "rows" / "cells.h5ad")

    assert_frame_equal(result.obs[["kind", "n"]], adata.obs)
    assert (result.layers["doubled"] != adata.layers["doubled"]).nnz == 0
    assert result.uns["study"] == "ours"
    axes = scanpy.pl.embedding(result, "somscape", color="somscape_cluster", show=False)
    assert len(axes.collections[0].get_offsets()) == 300


def test_an_absent_layer_gets_the_names_of_those_there():
    adata = anndata.AnnData(np.eye(3), layers={"counts": np.eye(3)})
    with pytest.raises(InputError, match=r"no 'raw'; it has \['counts'\]"):
        somscape.read(adata, layer="raw")


def test_results_align_by_name_with_a_subset(adata, annotated):
    subset = annotated.sort_values("novelty")[:50]
    result = somscape.with_results(adata, subset, key_added="sub")

    assert_array_equal(result.obs.loc[subset.index, "sub_landmark"], subset["landmark"])
    assert_array_equal(result[subset.index].obsm["X_sub"], subset[["map_x", "map_y"]])
    assert result.obs["sub_cluster"].isna().sum() == 250
    assert np.isnan(result.obsm["X_sub"]).all(axis=1).sum() == 250
    fewer = somscape.with_results(adata[9:4:-1], annotated)
    assert_array_equal(fewer.obs["somscape_landmark"], annotated["landmark"][9:4:-1])


def test_annotate_keeps_the_obs_names(source, adata):
    atlas = somscape.Atlas(n_landmarks=8).fit(adata)
    assert atlas.annotate(source).index.tolist() == adata.obs_names.tolist()


def test_the_indexed_layout_is_read_and_written(adata, tmp_path):
    adata.obs["a/b"], adata.uns["somscape_cluster_colors"] = 1.5, ["red"]
    adata.write_h5ad(tmp_path / "cells.h5ad", compat="0.14")
    path = tmp_path / "cells.h5ad"
    for name in "once", "twice":
        dataset = read(path, obsm="X_pca")
        map_files(somscape.Atlas(n_landmarks=8), dataset, OutputOptions(tmp_path / name), fit=True)
        path = tmp_path / name / "rows" / "cells.h5ad"
    result = anndata.read_h5ad(path)

    assert_array_equal(read(path, layer="doubled").to_numpy(), 2 * adata.X.toarray())
    assert_frame_equal(result.obs.iloc[:, :3], adata.obs)
    assert list(result.obs)[3:] == ["somscape_landmark", "somscape_cluster", "somscape_novelty"]
    assert (list(result.obsm), result.uns) == (["X_pca", "X_somscape"], {"study": "ours"})


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_is_open_as_backed(mode, adata, tmp_path):
    adata.obsm["frame"] = pd.DataFrame(adata.obsm["X_pca"], adata.obs_names, list("uvw"))
    adata.write_h5ad(path := tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(path, backed=mode)
    for source in path, backed:
        assert_array_equal(read(source, obsm="frame").to_numpy(), adata.obsm["X_pca"])
    backed.file.close()


def test_csc_with_small_index_types(adata, tmp_path):
    small = anndata.AnnData(adata.X[:100].tocsc())
    small.write_h5ad(path := tmp_path / "cells.h5ad")
    with h5py.File(path, "r+") as file:
        for key, dtype in ("X/indices", np.int8), ("X/indptr", np.uint16):
            file[key] = file.pop(key)[:].astype(dtype)
    assert_array_equal(read(path).to_numpy(), small.X.toarray())
