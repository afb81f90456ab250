import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import somscape
from somscape import Atlas, InputError, Preprocessor
from somscape._base.serialization import write_archive
from somscape._compute.cpu.mixing import normalize_rows


def blobs(n_rows=3000, n_columns=6, n_groups=4, seed=0):
    centres = np.random.default_rng(99).normal(0, 8, (n_groups, n_columns))
    rng = np.random.default_rng(seed)
    groups = rng.integers(n_groups, size=n_rows)
    return centres[groups] + rng.normal(size=(n_rows, n_columns)), groups


def saved(atlas):
    buffer = io.BytesIO()
    atlas.save(buffer)
    return buffer.getvalue()


X, GROUPS = blobs()
FRAME = pd.DataFrame(X, columns=list("abcdef"), index=np.arange(len(X)) + 100)


@pytest.fixture(scope="module")
def atlas():
    return Atlas(n_clusters=4).fit(X)


@parametrize_with_checks([Atlas(), Atlas(method="som", n_clusters=3)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("method", ["kmeans", "som"])
@pytest.mark.parametrize("layout", ["auto", "tsne", "graph", "grid"])
@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_every_method_and_layout_finds_the_groups(method, layout, n_components):
    fitted = Atlas(60, 4, method, layout, n_components).fit(X)
    positions = fitted.transform(X)
    assert positions.shape == (len(X), n_components)
    assert len(fitted.landmarks_) == 60
    assert adjusted_rand_score(GROUPS, fitted.labels_) == 1
    assert (
        np.abs(positions - fitted.positions_.mean(axis=0)) <= np.ptp(fitted.positions_) + 1
    ).all()


def test_all_methods_agree_with_each_other_and_numpy(atlas):
    table = atlas.annotate(X)
    assert list(table) == ["map_x", "map_y", "landmark", "cluster", "novelty"]
    assert_array_equal(table[["map_x", "map_y"]], atlas.transform(X))
    assert_array_equal(table["novelty"], atlas.novelty(X))
    assert_array_equal(table["cluster"], atlas.predict(X))
    assert_array_equal(table["cluster"], atlas.labels_)
    nearest = cdist(atlas.preprocessor_.transform(X), atlas.landmarks_).argmin(axis=1)
    assert_array_equal(table["landmark"], nearest)
    assert_array_equal(table["cluster"], atlas.landmark_clusters_[nearest])
    assert (np.diff(np.bincount(atlas.labels_)) <= 0).all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_row_maps_the_same_alone_or_in_a_batch(metric):
    rows = blobs(70_000, 19)[0]
    fitted = Atlas(200, metric=metric, compute_labels=False).fit(rows[:5000])
    table = fitted.annotate(rows)
    for row in (0, 1, 33_333, 69_999):
        assert_array_equal(fitted.annotate(rows[row : row + 1]), table[row : row + 1])


def test_the_same_seed_gives_the_same_bytes_on_any_number_of_threads():
    rows = blobs(70_000, 20)[0]
    one, three = (Atlas(200, n_jobs=n_jobs).fit(rows) for n_jobs in (1, 3))
    assert saved(one) == saved(three)
    assert_frame_equal(one.annotate(rows), three.annotate(rows), check_exact=True)
    assert saved(one) != saved(Atlas(200, random_state=1).fit(rows))


def test_about_one_fresh_row_in_a_hundred_is_novel():
    fitted = Atlas().fit(blobs(20_000)[0])
    assert 0.005 < (fitted.novelty(blobs(20_000, seed=1)[0]) > 1).mean() < 0.02
    assert (fitted.novelty(X[:50] + 30) > 1).all()


@pytest.mark.parametrize("n_columns", [1, 16, 37])
def test_unit_rows_match_numpy(n_columns):
    rows = np.random.default_rng(0).normal(size=(61, n_columns)) * np.logspace(-30, 30, 61)[:, None]
    expected = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    rows[:3] = expected[:3] = np.array([[0], [np.inf], [np.nan]])
    assert_allclose(normalize_rows(rows.astype(np.float32)), expected, rtol=3e-7)


def test_cosine_ignores_the_length_of_a_row():
    lengths = 2.0 ** np.random.default_rng(0).integers(-9, 9, (len(X), 1))
    fitted = Atlas(n_clusters=4, metric="cosine").fit(X * lengths)
    assert adjusted_rand_score(GROUPS, fitted.labels_) == 1
    assert_frame_equal(fitted.annotate(X), fitted.annotate(X * lengths))
    assert np.isfinite(fitted.transform(np.zeros((1, 6)))).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + np.array([1.7e9, 0, 0, 0, 0, 0]),
        lambda x: x * 1e-6,
        lambda x: x * 1e-30,
        lambda x: x * 1e30,
        lambda x: np.c_[x, np.full(len(x), 7.0)],
        lambda x: np.vstack([x, np.full((1, 6), 1e9)]),
        lambda x: np.round(x).astype(np.int16),
        lambda x: GROUPS[:, None] * 20 + x[:, :1] % 1,
        np.asfortranarray,
        sparse.csr_array,
    ],
    ids=[
        "offset",
        "small",
        "tiny",
        "huge",
        "constant",
        "far-row",
        "ties",
        "one-column",
        "fortran",
        "sparse",
    ],
)
def test_awkward_numbers(change):
    rows = change(X)
    table = Atlas(n_clusters=4).fit(rows).annotate(rows)[: len(X)]
    assert adjusted_rand_score(GROUPS, table["cluster"]) == 1
    xy = table[["map_x", "map_y"]].to_numpy()
    apart = cdist(xy[:500], xy[500:])
    assert (GROUPS[500:][apart.argmin(axis=1)] == GROUPS[:500]).mean() > 0.99
    assert np.abs(xy).max() < 100
    assert np.isfinite(table["novelty"]).all()


@pytest.mark.parametrize("method", ["kmeans", "som"])
@pytest.mark.parametrize("n_distinct", [1, 2, 3, 9])
def test_fewer_distinct_rows_than_landmarks_or_clusters(method, n_distinct, caplog):
    rows = np.eye(9)[np.arange(900) % n_distinct]
    fitted = Atlas(50, 12, method).fit(rows)
    assert len(fitted.landmarks_) == n_distinct
    assert np.bincount(fitted.labels_).min() > 0
    assert fitted.n_clusters_ == len(set(fitted.labels_))
    assert f"made {fitted.n_clusters_}" in caplog.text
    assert np.isfinite(fitted.annotate(np.eye(9)).to_numpy()).all()
    if method == "kmeans":
        assert fitted.n_clusters_ == n_distinct
        assert fitted.novelty(rows).max() <= 1


def test_binary_rows_stay_on_the_map():
    rows = np.random.default_rng(0).random((4000, 12)) < 0.3
    fitted = Atlas(n_references=0).fit(rows)
    xy = fitted.transform(rows)
    assert (xy >= fitted.positions_.min(axis=0) - 1.01).all()
    assert (xy <= fitted.positions_.max(axis=0) + 1.01).all()


@pytest.mark.parametrize("n_rows", [1, 2, 5, 12])
def test_as_many_clusters_as_rows(n_rows):
    assert sorted(Atlas(n_clusters=n_rows).fit_predict(X[:n_rows])) == list(range(n_rows))


def test_a_table_is_matched_by_name_and_keeps_its_index_and_bad_rows(caplog):
    fitted = Atlas(n_clusters=4).fit(FRAME.assign(note="x"))
    other = FRAME[list("fedcba")].assign(extra=1.0)
    other.loc[103, "c"] = np.inf
    table = fitted.annotate(other)
    assert_frame_equal(table.drop(103), fitted.annotate(FRAME).drop(103))
    assert table.loc[103, ["landmark", "cluster"]].tolist() == [-1, -1]
    assert table.loc[103, ["map_x", "map_y", "novelty"]].isna().all()
    assert "1 of 3000 rows" in caplog.text
    assert Atlas().fit(other).labels_[3] == -1
    with pytest.raises(InputError, match="fitted on: b"):
        fitted.predict(FRAME.drop(columns="b"))


@pytest.mark.parametrize("n_rows", [10, 40_000])
@pytest.mark.parametrize("method", ["fit", "transform", "predict", "novelty", "annotate"])
def test_nan_in_an_array_names_its_row_and_column(atlas, n_rows, method):
    rows = blobs(n_rows)[0]
    rows[n_rows - 2, 3] = np.nan
    with pytest.raises(InputError, match=f"NaN at row {n_rows - 2}, column 3"):
        getattr(Atlas(compute_labels=False) if method == "fit" else atlas, method)(rows)


@pytest.mark.parametrize(
    "setting",
    [
        {"n_landmarks": 0},
        {"n_landmarks": 10**6},
        {"n_clusters": "many"},
        {"n_clusters": 2.5},
        {"method": "umap"},
        {"layout": "pca"},
        {"n_components": 4},
        {"metric": "manhattan"},
        {"preprocessor": "asinh"},
        {"device": "tpu"},
    ],
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Atlas(**setting).fit(X)


def test_wrong_shapes_and_no_rows(atlas):
    with pytest.raises(InputError, match="5 features"):
        atlas.transform(X[:, :5])
    with pytest.raises(InputError, match="two dimensions"):
        atlas.transform(X[0])
    with pytest.raises(InputError, match="no rows"):
        Atlas().fit(X[:0])
    with pytest.raises(NotFittedError):
        Atlas().recut(3)
    assert atlas.annotate(X[:0]).shape == (0, 5)


def test_recut_is_nested_and_leaves_the_original(atlas):
    finer = atlas.recut(9)
    assert (finer.n_clusters, finer.n_clusters_, atlas.n_clusters_) == (9, 9, 4)
    assert (pd.crosstab(finer.predict(X), atlas.labels_) > 0).sum(axis=1).eq(1).all()
    assert_array_equal(finer.transform(X), atlas.transform(X))
    assert_array_equal(finer.predict(X), Atlas(n_clusters=9).fit_predict(X))


def test_label_names_and_merges_clusters(atlas):
    named = atlas.label({0: "T", 2: "T", 3: " B "})
    table = named.annotate(X)
    assert_array_equal(table["cluster"], atlas.labels_)
    expected = table["cluster"].map({0: "T", 2: "T", 3: "B"})
    assert_array_equal(table["population"].astype(object).fillna(""), expected.fillna(""))
    assert (named.populations_, atlas.populations_) == (("T", "B"), ())
    assert named.label({3: None, 1: "NK"}).cluster_names_ == ("T", "NK", "T", "")
    assert named.recut(9).annotate(X)["population"].astype(str).equals(expected)
    assert named.recut(1).populations_ == ()
    for names in ({4: "x"}, {0: 5}, ["x"]):
        with pytest.raises(InputError):
            atlas.label(names)


def test_saved_and_pickled_atlases_give_the_same_results(tmp_path):
    preprocessor = Preprocessor(exclude="f", transformation="asinh(5)")
    named = Atlas(preprocessor=preprocessor, n_clusters=4).fit(FRAME).label({1: "Ünïcode"})
    assert not hasattr(preprocessor, "columns_")
    named.save(tmp_path / "a.somscape")
    for other in somscape.load(tmp_path / "a.somscape"), pickle.loads(pickle.dumps(named)):
        assert_frame_equal(other.annotate(FRAME), named.annotate(FRAME), check_exact=True)
        assert_array_equal(other.recut(7).predict(FRAME), named.recut(7).predict(FRAME))
        assert saved(other) == saved(named)


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("landmarks", lambda a: a[:, :2]),
        ("landmarks", lambda a: a * np.nan),
        ("positions", lambda a: a[1:]),
        ("clusters", lambda a: a + 1),
        ("tree", lambda tree: tree | {"merges": tree["merges"] * 0}),
        ("tree", lambda tree: tree | {"natural_count": 0}),
        ("layout", lambda _: None),
    ],
)
def test_a_damaged_model_is_refused(atlas, tmp_path, part, damage):
    state = atlas.to_state()
    state["chart"][part] = damage(state["chart"][part])
    write_archive(tmp_path / "bad.somscape", "Atlas", state)
    with pytest.raises(InputError, match=r"bad\.somscape"):
        somscape.load(tmp_path / "bad.somscape")


def test_in_a_pipeline_with_pandas_output():
    pipeline = make_pipeline(StandardScaler(), Atlas(50)).set_output(transform="pandas")
    assert list(pipeline.fit_transform(FRAME)) == ["map_x", "map_y"]
