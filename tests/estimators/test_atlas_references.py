"""The atlas's map with references: its detail, its invariants, and the model's life cycle."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from somscape import Atlas, InputError, find_neighbors, load
from somscape.estimators.atlas.fitting import build_atlas_state
from somscape.estimators.atlas.references import transfer_references
from somscape.estimators.atlas.regions import MapSnapshot, NamedRegion, Region
from somscape.landmarks import refinement
from somscape.landmarks.index import LandmarkIndex


def make_blobs(row_count, seed=0, column_count=8):
    centers = np.random.default_rng(0).normal(0, 5, (4, column_count))
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=row_count)
    return (centers[labels] + rng.normal(size=(row_count, column_count))).astype("f4"), labels


def make_atlas(**params):
    return Atlas(**{"n_landmarks": 48} | params)


def compute_recall(X, positions):
    expected, actual = find_neighbors(X)[0], find_neighbors(positions)[0]
    return (actual[:, :, None] == expected[:, None]).any(axis=2).mean()


def compute_purity(positions, labels):
    return (labels[find_neighbors(positions, 5)[0]] == labels[:, None]).mean()


def serialize_model(atlas):
    atlas.save(file := io.BytesIO())
    return file.getvalue()


X, LABELS = make_blobs(1200)


@pytest.fixture(scope="module")
def atlas():
    return make_atlas().fit(X)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_references_add_detail_and_leave_clusters_unchanged(n_components, metric):
    params = {"n_components": n_components, "metric": metric}
    refined, plain = (make_atlas(n_references=n, **params).fit(X) for n in ("auto", 0))
    positions = refined.transform(X)
    rows = X / np.linalg.norm(X, axis=1, keepdims=True) if metric == "cosine" else X
    assert (refined.n_references_, plain.n_references_) == (1200, 0)
    gain = compute_recall(rows, positions) / compute_recall(rows, plain.transform(X))
    assert gain > (1.15 if n_components > 1 else 0.9)  # One axis has no room for more detail.
    assert compute_purity(positions, LABELS) > 0.99
    assert_array_equal(refined.labels_, plain.labels_)


@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_sampled_references_give_the_same_model_on_any_thread_count(n_components):
    params = {"n_references": 400, "n_components": n_components}
    single, threaded = (make_atlas(n_jobs=n_jobs, **params).fit(X) for n_jobs in (1, 3))
    assert single.n_references_ == 400
    assert serialize_model(single) == serialize_model(threaded)
    assert compute_purity(single.transform(X), LABELS) > 0.99


def test_all_takes_rows_beyond_the_fitted_sample_in_two_stages(monkeypatch):
    monkeypatch.setattr("somscape.estimators.atlas.fitting._MAX_SAMPLE_VALUES", 8 * 500)
    monkeypatch.setattr(refinement, "DEFAULT_REFERENCE_COUNT", 300)
    atlas = make_atlas(n_references="all").fit(X)
    assert (atlas.landmark_counts_.sum(), atlas.n_references_) == (500, 1200)
    first_stage = make_atlas(n_references=300).fit_transform(X)
    assert compute_recall(X, atlas.transform(X)) > 1.15 * compute_recall(X, first_stage)


def test_auto_takes_references_only_with_the_tsne_layout():
    assert make_atlas(method="som").fit(X).n_references_ == 0
    assert make_atlas(layout="graph", n_references=200).fit(X).n_references_ == 200


@pytest.mark.parametrize("value", [-1, 0.5, "every", True, 2**30])
def test_invalid_count_is_refused(value):
    with pytest.raises(InputError, match="n_references"):
        make_atlas(n_references=value).fit(X)


def test_rare_group_gets_its_own_island():
    rows = make_blobs(6000, column_count=20)[0]
    rows[:10] = rows[0] + 2.5 + np.random.default_rng(1).normal(size=(10, 20))
    positions = make_atlas(n_landmarks=128, n_references=2000).fit_transform(rows)
    distances = cdist(positions[:10], positions)
    assert distances[:, :10].max() < distances[:, 10:].min()


def test_map_range_bounds_new_and_binary_rows():
    rows = np.random.default_rng(0).random((2000, 12)) < 0.3
    atlas = make_atlas().fit(rows[:500])
    positions, (low, high) = atlas.transform(rows), atlas._result_schema.map_range
    assert low <= positions.min() < positions.max() <= high
    assert high - low < 1.1 * np.ptp(positions)


def test_saved_and_pickled_atlases_give_the_same_positions(atlas):
    rows = make_blobs(100, seed=1)[0]
    for copy in load(io.BytesIO(serialize_model(atlas))), pickle.loads(pickle.dumps(atlas)):
        assert_array_equal(copy.transform(rows), atlas.transform(rows))


def test_dropped_references_are_not_saved(atlas):
    plain = load(io.BytesIO(content := serialize_model(atlas.drop_references())))
    assert X[0].tobytes() in serialize_model(atlas)
    assert not any(row.tobytes() in content for row in X[:100])
    assert plain.n_references == plain.n_references_ == 0
    assert compute_purity(plain.transform(X), LABELS) > 0.99
    assert_array_equal(plain.predict(X), atlas.predict(X))


def test_references_that_a_region_needs_are_not_dropped(atlas):
    state = atlas._state
    snapshot = MapSnapshot(state.index, state.positions, state.projection, state.references)
    regions = (NamedRegion("drawn", Region(snapshot, ())),)
    with pytest.raises(InputError, match="need its references"):
        atlas._with_state(replace(state, regions=regions)).drop_references()


@pytest.mark.parametrize("key", ["rows", "sizes", "table", "anchors"])
def test_truncated_references_are_refused(atlas, key):
    state = atlas.to_state()
    state["chart"]["references"][key] = state["chart"]["references"][key][1:]
    with pytest.raises(InputError):
        Atlas.from_state(state)


def test_partial_fit_retains_earlier_references_and_adds_new_ones():
    new_rows = X[:200] + 30
    atlas = make_atlas().fit(X).partial_fit(new_rows)
    assert atlas.n_references_ == 1400
    positions = atlas.transform(np.vstack([X, new_rows]))
    assert compute_purity(positions, np.r_[LABELS, LABELS[:200] + 4]) > 0.99


@pytest.mark.parametrize("column_count", [8, 7])
def test_detail_returns_around_landmarks_that_have_changed(atlas, column_count):
    rows, positions = X[:, :column_count].copy(), atlas.positions_ + 1000
    index = LandmarkIndex(atlas.landmarks_[:, :column_count] + 0.01)
    plain = build_atlas_state(index, rows, rows, atlas._params, positions)
    state = transfer_references(atlas._state, plain, rows)
    refined, landmark, _ = state.projector.project_rows(rows)
    assert_array_equal(state.projector.positions, positions)
    assert_allclose(refined[landmark == 0].mean(axis=0), positions[0], atol=0.2)
    coarse = plain.projector.project_rows(rows).positions
    assert compute_recall(rows, refined) > compute_recall(rows, coarse)


def test_edited_moves_rows_with_their_landmarks_and_replaces_parts(atlas):
    moved = atlas.edited(X, positions=atlas.positions_ + 5)
    assert_allclose(moved.transform(X), atlas.transform(X) + 5, atol=1e-4)
    names = ["selected"] * 7 + [None] * 33
    fewer = atlas.edited(X, landmarks=atlas.landmarks_[:40], populations=names)
    table = load(io.BytesIO(serialize_model(fewer))).annotate(X)
    assert_array_equal(table["population"] == "selected", table["landmark"] < 7)
    assert compute_purity(fewer.transform(X), LABELS) > 0.99
    for changes in {"layout": "grid"}, {"boost": 3}:
        assert atlas.edited(X, **changes).n_references_ == 0
