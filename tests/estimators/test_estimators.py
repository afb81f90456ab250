import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import somscape
from somscape import SOM, InputError, OnlineKMeans
from tests import reference

both = pytest.mark.parametrize("make", [lambda: OnlineKMeans(12), lambda: SOM((3, 4))])
# A weight is not the same as a repeated row, since rows are drawn at random.
UNEQUAL_DRAWS = {
    f"check_sample_weight_equivalence_on_{kind}_data": "as for MiniBatchKMeans"
    for kind in ("dense", "sparse")
}


def rows(n_rows=600, n_columns=5):
    return reference.make_blobs(np.random.default_rng(0), n_rows, n_columns)


def sorted_groups(sizes, n_columns):
    rng = np.random.default_rng(1)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    centers = rng.normal(0, 60 / n_columns**0.5, (len(sizes), n_columns))
    return centers[groups] + rng.normal(size=(len(groups), n_columns))


@parametrize_with_checks([OnlineKMeans(), SOM()], expected_failed_checks=lambda _: UNEQUAL_DRAWS)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@both
def test_results_agree_with_the_centres_in_a_pipeline(make):
    X = rows()
    pipeline = make_pipeline(StandardScaler(), make()).fit(X)
    squared_distances = reference.compute_squared_distances(
        pipeline[0].transform(X), pipeline[1].cluster_centers_
    )
    assert_array_equal(pipeline.predict(X), squared_distances.argmin(axis=1))
    assert_array_equal(pipeline[1].labels_, squared_distances.argmin(axis=1))
    assert_allclose([-pipeline.score(X), pipeline[1].inertia_], squared_distances.min(axis=1).sum())


def test_transform_gives_distances_or_positions():
    X = rows()
    kmeans, som = OnlineKMeans().fit(X), SOM().fit(X)
    assert_allclose(
        kmeans.transform(X) ** 2, reference.compute_squared_distances(X, kmeans.cluster_centers_)
    )
    distances = np.linalg.norm(som.transform(X) - som.positions_[som.labels_], axis=1)
    assert np.median(distances) < 1


@both
def test_partial_fit_ignores_where_batches_end_and_being_saved(make):
    X, weights = rows(10_000), np.random.default_rng(0).integers(3, size=10_000) * 2.0
    X[:9000] = X[:9000].astype(np.float32)
    whole, cut = make().partial_fit(X, sample_weight=weights), make()
    for part in np.split(np.arange(len(X)), [*range(1, 90), 6000, 6150, 6150, 7000, 9000]):
        batch = X[part].astype(np.float32) if (part < 9000).all() else X[part]
        cut.partial_fit(batch, sample_weight=weights[part])
        if len(part) > 1:
            cut.predict(X[:1])
            cut.save(file := io.BytesIO())
            cut = pickle.loads(pickle.dumps(somscape.load(file)))
    assert_array_equal(cut.cluster_centers_, whole.cluster_centers_)


@pytest.mark.parametrize("alpha", [0, 0.02])
def test_partial_fit_follows_the_rule(alpha):
    X = np.random.default_rng(0).normal(size=(3000, 3))
    model = OnlineKMeans(3, alpha=alpha).fit(X)
    centers, counts = model.cluster_centers_.copy(), np.bincount(model.labels_).astype(float)
    for x in X[:200]:
        winner = reference.compute_squared_distances([x], centers).argmin()
        counts[winner] += 2
        centers[winner] += 2 * max(1 / counts[winner], alpha) * (x - centers[winner])
    assert_allclose(model.partial_fit(X[:200], sample_weight=2).cluster_centers_, centers)


@pytest.mark.parametrize("n_columns", [2, 20])
@pytest.mark.parametrize("sizes", [[9000] * 6, [60_000, 700, 5000, 700], [9000, 9000]])
def test_partial_fit_copes_with_rows_sorted_by_group(sizes, n_columns):
    X = sorted_groups(sizes, n_columns)
    for make in (lambda: OnlineKMeans(len(sizes)), lambda: OnlineKMeans(36), lambda: SOM((6, 6))):
        assert -make().partial_fit(X).score(X) < 1.35 * make().fit(X).inertia_


def test_fewer_distinct_rows_than_clusters():
    X = np.repeat(np.eye(3), 2000, axis=0)
    with pytest.warns(ConvergenceWarning, match="only 3 distinct rows"):
        model = OnlineKMeans(5).fit(X)
    assert model.inertia_ == 0
    assert len(model.partial_fit(rows(20, 3)).cluster_centers_) == 5
    assert OnlineKMeans(5).partial_fit(X[:1]).predict(X).max() == 0


@both
def test_dataframes_match_by_name(make):
    frame = pd.DataFrame(rows(), columns=list("abcde"))
    model = make().fit(frame)
    assert_array_equal(model.predict(frame[list("edcba")]), model.labels_)
    with pytest.raises(InputError, match="column 'c'"):
        model.predict(frame.rename(columns={"c": "z"}))


@both
def test_files_are_read_by_the_chunk(make, tmp_path):
    frame = pd.DataFrame(rows(), columns=list("abcde")).assign(note="text")
    frame.loc[3, "b"] = np.nan
    frame.to_parquet(path := tmp_path / "rows.parquet")
    for model in (make().fit(somscape.read(path)), make().partial_fit(somscape.read(path))):
        model.save(file := io.BytesIO())
        labels = somscape.load(file).predict(somscape.read(path))
        assert labels[3] == -1
        assert_array_equal(np.delete(labels, 3), model.predict(frame.drop(3)))


@both
def test_dask_arrays_give_lazy_results(make):
    lazy = pytest.importorskip("dask.array").from_array(X := rows(), chunks=(250, 2))
    model = make().fit(lazy)
    assert_array_equal(model.predict(lazy).compute(), model.predict(X))
    assert -model.score(X) < 1.3 * make().fit(X).inertia_


@both
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_an_error_leaves_the_model_as_it_was(make, method):
    X = rows(100_000)
    model = make().fit(X[:500])
    before = pickle.dumps(model)
    X[99_999, 2] = np.nan
    with pytest.raises(InputError, match="NaN at row 99999, column 2"):
        getattr(model, method)(X)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (OnlineKMeans(0), "n_clusters"),
        (OnlineKMeans(9000), "8,192"),
        (OnlineKMeans(alpha=-1), "alpha"),
        (SOM(10), "grid_shape"),
        (SOM((100, 100)), "8,192"),
        (SOM(sigma=0), "sigma"),
    ],
)
def test_bad_settings_are_named(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(rows())
