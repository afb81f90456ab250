"""Naming rows from labeled rows and from gates."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import somscape
from somscape import InputError
from somscape.estimators.atlas.classifier import RowClassifier
from somscape.gating.gate_set import GateSet
from somscape.gating.shapes import Axis, Rectangle
from somscape.gating.tree import Gate, GateTree


@pytest.fixture(scope="module")
def table():
    """Two separated groups; the first is a continuum that the labels cut at b = 0.5."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 3)), columns=["a", "b", "c"])
    frame.loc[1000:, "a"] += 10
    return frame.assign(kind=np.select([frame.a > 5, frame.b > 0.5], ["far", "high"], "low"))


@pytest.fixture(scope="module")
def atlas(table):
    return somscape.Atlas(n_landmarks=12, n_clusters=2, n_references=0).fit(table)


@pytest.fixture(scope="module")
def named(atlas, table):
    return atlas.fit_labels(table, table.kind.where(table.index % 2 == 0))


@pytest.mark.parametrize(("n_columns", "n_classes"), [(1, 1), (3, 2), (19, 70)])
def test_predict_matches_numpy(n_columns, n_classes):
    rng = np.random.default_rng(1)
    shapes = (9000, n_columns), (n_columns + 1, 64), (65, n_classes), (n_classes, n_columns)
    X, hidden, output, means = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    precisions = np.full_like(means, 0.4 / n_columns)
    logits = np.maximum(X @ hidden[:-1] + hidden[-1], 0) @ output[:-1] + output[-1]
    best = logits.argmax(axis=1)
    is_outlier = ((X - means[best]) ** 2 * precisions[best]).sum(axis=1) > 1
    X[7, 0] = np.nan
    classifier = RowClassifier(tuple(map(str, range(n_classes))), hidden, output, means, precisions)

    codes, confidence = classifier.predict(X)

    expected_codes = np.where(is_outlier, n_classes, best)
    expected_confidence = softmax(logits, axis=1).max(axis=1) * ~is_outlier
    expected_codes[7], expected_confidence[7] = -1, np.nan
    assert_array_equal(codes, expected_codes)
    assert_allclose(confidence, expected_confidence, atol=1e-4)


def test_unlabeled_rows_are_named_across_landmarks(named, atlas, table):
    results = named.annotate(table)
    assert (results.population == table.kind)[1::2].mean() > 0.98
    is_near_cut = (table.b - 0.5).abs().lt(0.03) & (table.kind != "far")
    assert results.confidence[is_near_cut].mean() < 0.9 < results.confidence.mean()
    assert named.populations_ == ("low", "far", "high", "unassigned")
    assert atlas.populations_ == ()
    assert_array_equal(named.labels_, atlas.labels_)


def test_a_row_like_no_population_is_unassigned(named, atlas, table):
    rows = pd.DataFrame({"a": [0, 0, np.inf], "b": 0.0, "c": [15, 1e30, 0]})
    results = named.annotate(rows)
    assert results.population[:2].tolist() == ["unassigned"] * 2
    assert pd.isna(results.population[2])
    assert_array_equal(results.confidence, [0, 0, np.nan])
    partial = atlas.fit_labels(table, np.where(table.kind == "far", 7, -1)).annotate(table)
    assert_array_equal(partial.population, np.where(table.kind == "far", "7", "unassigned"))


def test_results_depend_on_the_row_and_the_saved_model_alone(named, table):
    named.save(file := io.BytesIO())
    loaded, expected = somscape.load(file).set_params(n_jobs=1), named.annotate(table)
    for rows in (slice(None), slice(3, 4), slice(None, None, -7)):
        pd.testing.assert_frame_equal(
            loaded.annotate(table[rows]), expected[rows], check_exact=True
        )


def test_a_shuffled_series_is_aligned_and_threads_change_nothing(named, atlas, table):
    labels = table.kind.where(table.index % 2 == 0).sample(frac=1, random_state=0)
    refitted = atlas.recut(2).set_params(n_jobs=1).fit_labels(table, labels)
    pd.testing.assert_frame_equal(refitted.annotate(table), named.annotate(table), check_exact=True)


def test_names_survive_edits_and_a_cluster_name_overrides_them(named, table):
    expected = named.annotate(table)
    for edited in (named.recut(5), named.recut(2).partial_fit(table)):
        assert_array_equal(edited.annotate(table).population, expected.population)
    results = named.label({1: "manual"}).annotate(table)
    is_manual = results.cluster == 1
    assert_array_equal(results.population, np.where(is_manual, "manual", expected.population))
    assert_array_equal(results.confidence, np.where(is_manual, 1, expected.confidence))


def test_each_row_gets_its_deepest_gate(atlas, table):
    def make_gate(name, column, low, high, parent=""):
        return Gate(name, Rectangle((Axis(column),), ((low, high),)), parent)

    gates = (
        make_gate("Live", "c", -1.0, None),
        make_gate("Far", "a", 5.0, None, "Live"),
        make_gate("Near", "a", None, 5.0, "Live"),
        make_gate("High", "b", 0.5, None, "Live/Near"),
    )
    results = atlas.fit_labels(table, GateSet(GateTree(gates))).annotate(table)
    expected = table.kind.map({"far": "Far", "low": "Near", "high": "Near/High"})
    assert (results.population == expected.where(table.c >= -1, "unassigned")).mean() > 0.98


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("kidn", "The nearest: kind"),
        ("a", "one of the columns that the atlas was fitted to"),
        (["x"], "each of the 1,500 rows"),
        ([None] * 1500, "No row that the atlas can map has a population"),
        (range(1500), "at most 256 populations"),
    ],
)
def test_invalid_labels_are_refused(atlas, table, labels, message):
    with pytest.raises(InputError, match=message):
        atlas.fit_labels(table, labels)
