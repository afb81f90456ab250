"""`BatchCorrector`, and `batches` in `Atlas`."""

import io
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import somscape
from benchmarks.quality import batch_sets
from somscape import Atlas, BatchCorrector, InputError

CENTERS = 8 * np.eye(4, 6)
EVEN = [1, 1, 1, 0]


def simulate(compositions, shift=1.0, seed=0, n_rows=1500):
    """Return rows, their batches and their populations."""
    rng = np.random.default_rng(seed)
    labels = np.concatenate([rng.choice(4, n_rows, p=np.divide(c, sum(c))) for c in compositions])
    batches = np.arange(len(compositions)).repeat(n_rows)
    shifts = rng.normal(0, shift, (len(compositions), 6))
    X = CENTERS[labels] + rng.normal(size=(len(labels), 6)) + shifts[batches]
    return X.astype(np.float32), batches, labels


def compute_residual(Z, batches, labels):
    """Return the largest difference between two batches in a population's mean."""
    means = pd.DataFrame(Z).groupby([labels, batches]).mean().groupby(level=0)
    return (means.max() - means.min()).to_numpy().max()


def reload_model(model):
    model.save(file := io.BytesIO())
    return somscape.load(file)


@pytest.mark.parametrize("shift", [0, 1, 10])
@pytest.mark.parametrize("seed", [0, 1])
def test_batches_of_unequal_composition_are_aligned(shift, seed):
    X, batches, labels = simulate([[6, 2, 2, 0], [2, 6, 2, 0], [2, 2, 3, 3]], shift, seed)
    Z = BatchCorrector().fit_transform(X, batches)

    assert compute_residual(Z, batches, labels) < 0.4
    means = pd.DataFrame(Z).groupby(labels).mean().to_numpy()
    distances = np.linalg.norm(means[1:] - means[0], axis=1)  # The last is in one batch only.
    assert_allclose(distances, 8 * 2**0.5, rtol=0.07)


def test_a_row_depends_on_itself_its_batch_and_the_model():
    X, batches, _ = simulate([EVEN] * 3)
    corrector = BatchCorrector(n_jobs=1).fit(X, batches)
    expected, rows = (
        corrector.transform(X, batches),
        np.random.default_rng(0).permutation(4500)[:99],
    )
    refitted = clone(corrector).set_params(n_jobs=3).fit(X, batches.astype(float))
    for model in (refitted, reload_model(corrector), pickle.loads(pickle.dumps(corrector))):
        assert_array_equal(model.transform(X[rows], batches[rows].astype(str)), expected[rows])
    assert_array_equal(corrector.transform(X[:1], [0]), expected[:1])
    assert_array_equal(corrector.transform(da.from_array(X, chunks=2000), batches), expected)


@pytest.mark.parametrize("shift", [1, 10])
def test_a_new_batch_moves_to_the_reference(shift):
    X, batches, labels = simulate([EVEN, EVEN, [6, 1, 2, 0]], shift)
    is_old = batches < 2
    corrector = BatchCorrector().fit(X[is_old], batches[is_old])
    Z = corrector.transform(X, batches)

    assert compute_residual(Z, batches, labels) < 0.4
    assert_array_equal(Z[is_old], corrector.transform(X[is_old], batches[is_old]))
    assert corrector.batches_ == ("0", "1")
    extended = reload_model(corrector.add_batches(X[~is_old], [2]))
    assert_array_equal(extended.transform(X[-5:], [2]), Z[-5:])


@pytest.mark.parametrize("parameter", ["groups", "controls"])
def test_a_difference_between_groups_is_kept(parameter):
    X, batches, _ = simulate([EVEN] * 3, n_rows=3000)
    is_case = np.random.default_rng(1).random(len(X)) < np.array([0.1, 0.85, 0.5])[batches]
    X[is_case, 5] += 2
    is_old = batches < 2
    corrector = BatchCorrector().fit(X[is_old], batches[is_old], **{parameter: ~is_case[is_old]})
    with pytest.raises(InputError, match=f"fitted with {parameter}, so the batches 2 need"):
        corrector.transform(X, batches)
    Z = corrector.add_batches(X, batches, **{parameter: ~is_case}).transform(X, batches)

    assert_allclose(Z[is_case, 5].mean() - Z[~is_case, 5].mean(), 2, rtol=0.1)
    assert compute_residual(Z, batches, is_case) < 0.6


def test_floors_stay_and_extremes_shift_by_a_bounded_amount():
    X, batches, _ = simulate([EVEN] * 2, shift=0)
    X = X.clip(0) * np.float32([1, 1.4])[batches, None]
    X[:, 5] = 7
    corrector = BatchCorrector().fit(X, batches)
    Z = corrector.transform(X, batches)

    assert (Z[X == 0] == 0).all()
    assert Z.min() >= 0
    assert_array_equal(Z[:, 5], 7)
    extremes = np.float32([[1000] * 6, [-1000] * 6, [1e30] * 6])
    assert_allclose(corrector.transform(extremes, [1] * 3), extremes, atol=5)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_units_do_not_matter(scale):
    X, batches, labels = simulate([EVEN] * 2)
    Z = BatchCorrector().fit_transform((X + 100) * scale, batches)
    assert compute_residual(Z / scale, batches, labels) < 0.3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": [0] * 200}, "two batches"),
        ({"batches": [0, 1] * 99}, "each of the 200 rows"),
        ({"batches": ["a"] * 190 + ["tiny"] * 10}, r"tiny \(10\)"),
        ({"batches": ["a", None] * 100}, "no value for 100 of 200 rows"),
        ({"batches": np.array([1, np.nan] * 100)}, "no value for 100"),
        ({"batches": ["a", "A"] * 100}, "Spell them alike"),
        ({"batches": "day"}, "no column 'day'"),
        ({"controls": [True, False] * 100}, "no control: b"),
        ({"controls": [2, 3] * 100}, "booleans"),
        ({"groups": ["x", "y"] * 100}, "coincide"),
    ],
)
def test_an_invalid_design_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        BatchCorrector().fit(
            simulate([EVEN], n_rows=200)[0], **{"batches": ["a", "b"] * 100} | arguments
        )


def test_an_atlas_and_its_children_correct_their_rows():
    X, batches, labels = simulate([EVEN] * 3, shift=4, n_rows=600)
    table = pd.DataFrame(X, columns=list("abcdef")).assign(week=batches * 1.5)
    old = table[batches < 2]
    atlas = Atlas(30, 3, n_references=0).fit(old, batches="Week")

    assert atlas.preprocessor_.columns_ == tuple("abcdef")
    clusters = reload_model(atlas).annotate(table)["cluster"].to_numpy()
    assert pd.crosstab(clusters, labels).max(axis=1).sum() > 0.99 * len(X)
    assert_array_equal(atlas.predict(X, batches=table["week"]), clusters)
    assert_array_equal(atlas.predict(somscape.read(table, sample_column="week")), clusters)
    for params in ({}, {"preprocessor": somscape.Preprocessor(["a", "e"])}):
        child = reload_model(atlas.fit_within(old, 0, **params))
        assert_array_equal(child.predict(table) >= 0, clusters == 0)
    with pytest.raises(InputError, match="needs the batch of each row"):
        atlas.predict(X)


def test_public_data_sets_keep_their_biology(data_dir):
    def correct(X, batches):
        return BatchCorrector().fit_transform(X, batches)

    assert batch_sets.score_replicates(correct, data_dir)["replicates' EMD"] < 0.1
    assert batch_sets.score_cell_lines(correct, data_dir)["gap kept"] > 0.95
    assert batch_sets.score_simulated(correct, data_dir)["lone population's gap"] > 0.9
