import io
import logging
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import somscape
from benchmarks.harness import make_mixture
from benchmarks.quality_detectors import compute_novelty_aucs
from somscape import Atlas, InputError, NoveltyDetector

each_model = pytest.mark.parametrize(
    "model", [NoveltyDetector, partial(Atlas, n_references=0)], ids=["detector", "atlas"]
)
each_method = pytest.mark.parametrize("method", ["landmarks", "centroid"])


def make_gaussian(n_rows, n_columns=4, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_columns))


def serialize_model(detector):
    detector.save(file := io.BytesIO())
    return file.getvalue()


@parametrize_with_checks([NoveltyDetector(), NoveltyDetector("centroid")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@each_method
@pytest.mark.parametrize("n_columns", [1, 8, 40])
def test_false_alarm_rate_is_calibrated(method, n_columns):
    X = make_mixture(40_000, n_columns, seed=n_columns)
    detector = NoveltyDetector(method, n_landmarks="auto" if method == "landmarks" else 128)
    assert 0.005 < np.mean(detector.fit(X[:10_000]).predict(X[10_000:]) == -1) < 0.02


def test_custom_rate_on_heavy_tails():
    X = np.random.default_rng(0).standard_t(2, (40_000, 3))
    detector = NoveltyDetector(false_alarm_rate=0.1).fit(X[:10_000])
    assert 0.08 < np.mean(detector.novelty(X[10_000:]) > 1) < 0.12


@each_method
@pytest.mark.parametrize("n_columns", [1, 5, 14])
def test_discrete_rows_are_calibrated(method, n_columns):
    X = (np.random.default_rng(0).random((30_000, n_columns)) < 0.2).astype(float)
    detector = NoveltyDetector(method).fit(X[:10_000])
    assert np.mean(detector.predict(X[10_000:]) == -1) <= 0.02
    assert detector.predict(np.full((1, n_columns), 3.0)) == -1


@each_method
def test_constant_rows(method):
    detector = NoveltyDetector(method).fit(np.full((500, 3), 7.0))
    assert_array_equal(detector.predict([[7, 7, 7], [7, 7.5, 7]]), [1, -1])


def test_score_is_landmark_distance_without_rare_share():
    detector, X = NoveltyDetector(rare_share=0).fit(make_gaussian(2000)), make_gaussian(300, seed=1)
    ratios = detector.novelty(X) / cdist(X, detector.landmarks_).min(axis=1)
    assert_allclose(ratios, ratios[0], rtol=1e-4)
    assert_allclose(detector.decision_function(X), 1 - detector.novelty(X), atol=1e-6)


def test_the_centroid_method_scores_by_its_centroid():
    detector, X = NoveltyDetector("centroid").fit(make_gaussian(500)), make_gaussian(300, seed=1)
    ratios = detector.novelty(X) / detector.centroid_.distance(X)
    assert_allclose(ratios, ratios[0], rtol=1e-5)


@each_model
def test_outlier_with_own_landmark_is_novel(model):
    X = make_gaussian(3000, 6)
    X[:6] += 30 * np.eye(6)
    assert (model().fit(X).novelty(X[:6]) > 1).all()


def test_small_distant_group_is_ordinary_and_masks_no_outlier():
    X = make_gaussian(20_000, 16)
    X[::50, 0] += 500
    detector = NoveltyDetector().fit(X[:10_000])
    assert np.mean(detector.novelty(X[10_000::50]) > 1) < 0.25
    assert np.mean(detector.novelty(2.2 * make_gaussian(200, 16, 1)) > 1) > 0.9


def test_rare_share_ranks_anomaly_cluster_first():
    X, is_anomaly = make_gaussian(4000, 8), np.arange(4000) < 160
    X[is_anomaly] = X[is_anomaly] * 0.5 + 6
    assert roc_auc_score(is_anomaly, NoveltyDetector(rare_share=0.1).fit(X).novelty(X)) > 0.98


@each_method
def test_explain_names_the_column_in_a_table_of_mixed_units(method):
    table = pd.DataFrame(make_gaussian(3000) * [1e4, 1, 1e-3, 5], columns=list("abcd"))
    detector = NoveltyDetector(method, n_landmarks=100).fit(table)
    anomalies = table.iloc[10:20, ::-1].assign(c=0.02)

    attributions = detector.explain(anomalies)

    assert (detector.predict(anomalies) == -1).all()
    assert list(attributions.columns) == list("abcd")
    assert attributions.index.equals(anomalies.index)
    assert (attributions["c"] > 0.8).all()
    assert_allclose(attributions.sum(axis=1), 1, rtol=1e-5)


@each_method
def test_missing_values(method, caplog):
    X = make_gaussian(500)
    X[7, 2] = np.nan
    table = pd.DataFrame(X, columns=list("abcd"))
    detector = NoveltyDetector(method).fit(table)
    with caplog.at_level(logging.WARNING, "somscape"):
        assert_array_equal(np.flatnonzero(np.isnan(detector.novelty(table))), [7])
    assert "1 of 500 rows" in caplog.text
    assert detector.predict(table)[7] == -1
    assert detector.explain(table).iloc[7].isna().all()
    for call in (detector.fit, detector.partial_fit, detector.predict):
        with pytest.raises(InputError, match="NaN at row 7, column 2"):
            call(X)


def test_results_depend_neither_on_threads_nor_on_the_batch():
    X = make_mixture(50_000, 5)
    one, three = (NoveltyDetector(n_jobs=n_jobs).fit(X) for n_jobs in (1, 3))
    assert serialize_model(one) == serialize_model(three)
    assert_array_equal(one.novelty(X)[777:778], three.novelty(X[777:778]))


@pytest.mark.parametrize("fitted", [False, True])
def test_partial_fit_is_independent_of_batches_and_saving(fitted):
    X, models = make_gaussian(1500, seed=1), []
    for boundaries in ([], [1, 2, 3, 40, 41, 700, 1499]):
        detector = NoveltyDetector(memory=400, n_landmarks=30)
        if fitted:
            detector.fit(make_gaussian(300))
        for batch in np.split(X, boundaries):
            detector = somscape.load(io.BytesIO(serialize_model(detector.partial_fit(batch))))
        models.append(serialize_model(pickle.loads(pickle.dumps(detector))))
    assert models[0] == models[1]


@each_method
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
def test_partial_fit_learns_the_new_and_then_forgets_the_old(method, start):
    old, new = make_gaussian(5000), make_gaussian(7000, seed=1) + 12
    detector = NoveltyDetector(method, memory=4000, n_landmarks=100)

    def compute_novel_fractions():
        return [np.mean(detector.novelty(X[-1000:]) > 1) for X in (old, new)]

    getattr(detector, start)(old[:4000])
    assert compute_novel_fractions() == pytest.approx([0.01, 1], abs=0.03)
    detector.partial_fit(new[:2000])
    assert compute_novel_fractions() == pytest.approx([0.01, 0.01], abs=0.06)
    detector.partial_fit(new[2000:6000])
    assert compute_novel_fractions() == pytest.approx([1, 0.01], abs=0.03)


def test_small_first_batch_of_a_table_is_rejected():
    with pytest.raises(InputError, match="first batch"):
        NoveltyDetector().partial_fit(pd.DataFrame(make_gaussian(3), columns=list("abcd")))


@each_method
def test_saving(method, tmp_path):
    table = pd.DataFrame(make_gaussian(400), columns=list("abcd"))
    detector = NoveltyDetector(method, preprocessor=somscape.Preprocessor(exclude="b")).fit(table)
    detector.save(tmp_path / "d")
    assert_array_equal(somscape.load(tmp_path / "d").novelty(table), detector.novelty(table))


@pytest.mark.parametrize(
    "setting", [{"method": "svm"}, {"false_alarm_rate": 0}, {"memory": 3}, {"rare_share": -1}]
)
def test_invalid_parameters_are_rejected(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        NoveltyDetector(**setting).fit(make_gaussian(50))


@pytest.mark.parametrize(("contaminated", "minimum"), [(False, 0.95), (True, 0.87)])
def test_mean_auc_on_the_public_sets(data_dir, contaminated, minimum):
    aucs = compute_novelty_aucs(
        data_dir, lambda seed: NoveltyDetector(random_state=seed), contaminated
    )
    assert len(aucs) == 12
    assert np.mean(list(aucs.values())) >= minimum


def test_distant_group_ranks_high_without_raising_alarms():
    X, is_member = make_gaussian(4000, 8), np.arange(4000) < 200
    X[is_member] = X[is_member] * 0.5 + 6
    novelty = NoveltyDetector().fit(X).novelty(X)
    assert roc_auc_score(is_member, novelty) > 0.95
    assert novelty[is_member].max() < 1


def test_score_matches_numpy():
    X, queries = np.random.default_rng(0).standard_t(3, (2, 1500, 7)).astype(np.float32)
    detector = NoveltyDetector().fit(X)
    scorer, squared = detector.scorer_, cdist(queries, detector.landmarks_, "sqeuclidean")
    nearest = squared.argmin(axis=1)
    penalty, floor, separation = scorer.calibration.terms[nearest].T
    base = (np.maximum(squared.min(axis=1), floor) + penalty) / scorer.calibration.threshold**2
    residuals = (queries - detector.landmarks_[nearest]) ** 2 @ scorer.column_weights
    odds = separation + np.maximum(residuals - 1, 0) / 2
    expected = np.sqrt(base + np.maximum(1 - base, 0) * odds / (1 + odds))
    assert_allclose(detector.novelty(queries), expected, rtol=1e-5)


@each_model
@pytest.mark.parametrize(("n_columns", "repeated_fraction"), [(1, 1), (6, 1), (6, 0.5)])
def test_repeated_rows_do_not_raise_the_false_alarm_rate(model, n_columns, repeated_fraction):
    rng, X = np.random.default_rng(0), make_mixture(6000, n_columns, 4)
    copies = np.where(rng.random(1000) < repeated_fraction, rng.integers(3, 6, 1000), 1)
    fitted = model().fit(np.repeat(X[:1000], copies, axis=0))
    assert 0.002 < np.mean(fitted.novelty(X[1000:]) > 1) < 0.025


@each_model
def test_random_vectors_among_fitted_embeddings_are_novel(model, data_dir):
    embeddings = np.load(data_dir / "embeddings" / "docstrings_minilm.npz")["X"]
    X = np.vstack([make_gaussian(20, 384), embeddings])
    is_novel = model(metric="cosine").fit(X).novelty(X) > 1
    assert is_novel[:20].sum() >= 19
    assert is_novel[20:].mean() < 0.015


@each_model
@pytest.mark.parametrize("n_rows", [10, 30])
def test_tiny_fit_has_few_false_alarms_and_a_note(model, n_rows):
    models = [model().fit(make_gaussian(n_rows, seed=seed)) for seed in range(1, 9)]
    assert np.mean([fitted.novelty(make_gaussian(500)) > 1 for fitted in models]) < 0.05
    assert any("too few" in note for note in models[0].notes_)


def test_cosine_metric_ignores_the_length_of_rows():
    X = make_gaussian(1000, 8) + 5
    detector = NoveltyDetector(metric="cosine").fit(X * np.linspace(1, 50, 1000)[:, None])
    loaded = somscape.load(io.BytesIO(serialize_model(detector)))
    assert_allclose(loaded.novelty(X[:50] * 1000), detector.novelty(X[:50]), atol=1e-3)
    assert_array_equal(detector.predict([np.full(8, 900.0), np.eye(8)[0]]), [1, -1])


@each_model
def test_repeated_rows_in_a_stream_do_not_raise_the_false_alarm_rate(model):
    X = make_mixture(3000, 6, 4)
    fitted = model().partial_fit(np.repeat(X[:300], 4, axis=0))
    assert np.mean(fitted.novelty(X[300:]) > 1) < 0.04
