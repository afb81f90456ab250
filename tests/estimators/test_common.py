"""Checks that every estimator in the public API must pass. A new one is tested by existing."""

import inspect
import io
import logging
import pickle
import subprocess
import sys

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator

import somscape
from somscape import InputError, Preprocessor
from somscape.estimators.base import Estimator

COLUMNS = ["a", "b", "c"]
SMALL_PARAMS = {"n_landmarks": 12, "grid_shape": (3, 3), "window": 20, "expected_run_length": 50}
OTHER_PARAMS = {
    "n_landmarks": 5,
    "n_clusters": 2,
    "grid_shape": (2, 2),
    "alpha": 0.5,
    "metric": "cosine",
    "window": 50,
    "lags": 3,
    "memory": 60,
    "false_alarm_rate": 0.3,
    "scale": True,
    "random_state": 5,
}
PUBLIC = [getattr(somscape, name) for name in somscape.__all__]
ESTIMATORS = [cls for cls in PUBLIC if inspect.isclass(cls) and issubclass(cls, Estimator)]
ESTIMATORS.remove(somscape.BatchCorrector)  # Its `fit` needs batches; it has tests of its own.


def select_estimators(predicate=lambda cls: True):
    return pytest.mark.parametrize("cls", list(filter(predicate, ESTIMATORS)))


every_estimator = select_estimators()
with_preprocessor = select_estimators(lambda cls: "preprocessor" in cls().get_params())


def select_params(cls, params):
    return {name: value for name, value in params.items() if name in cls().get_params()}


def create_estimator(cls, **params):
    return cls(**select_params(cls, SMALL_PARAMS) | params)


def compute_output(estimator, X):
    return (estimator.transform if hasattr(estimator, "transform") else estimator.novelty)(X)


def learn_more(estimator, X):
    for name in ("partial_fit", "update"):
        if hasattr(estimator, name):
            getattr(estimator, name)(X)
    return estimator


def reload_estimator(estimator):
    if isinstance(estimator, Preprocessor):  # It is saved as a part of other models.
        atlas = somscape.Atlas(3, preprocessor=estimator).fit(make_rows())
        return reload_estimator(atlas).preprocessor_
    estimator.save(file := io.BytesIO())
    return somscape.load(file)


def make_rows(seed=0):
    rng = np.random.default_rng(seed)
    return np.float32(rng.normal(size=(400, 3)) + 4 * np.eye(3)[rng.integers(3, size=400)])


@pytest.fixture
def frame():
    return pd.DataFrame(make_rows(), columns=COLUMNS)


def test_the_estimators_are_found():
    assert len(ESTIMATORS) >= 6


@every_estimator
def test_every_form_of_a_table_gives_the_same_output(cls, frame, tmp_path):
    frame.to_parquet(path := tmp_path / "rows.parquet")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    forms = [
        frame,
        pl.from_pandas(frame),
        path,
        str(tmp_path / "rows.csv"),
        somscape.read(path),
        anndata.AnnData(frame.rename(index=str)),
    ]
    estimator = create_estimator(cls).fit(frame)
    expected = compute_output(estimator, frame)

    for form in [*forms, frame[COLUMNS[::-1]], frame.to_numpy(), sparse.csr_array(frame)]:
        assert_allclose(compute_output(estimator, form), expected, atol=1e-3)
    for form in forms:
        assert compute_output(create_estimator(cls).fit(form), form).shape == expected.shape


@every_estimator
def test_a_dask_array_can_be_fitted(cls):
    rows = make_rows()
    estimator = create_estimator(cls).fit(da.from_array(rows, chunks=150))
    actual = compute_output(estimator, da.from_array(rows, chunks=150))
    assert_array_equal(np.asarray(actual), compute_output(estimator, rows))


@every_estimator
@pytest.mark.parametrize("fitted_order", [[0, 1, 2], [2, 0, 1]])
def test_integer_column_labels_match_by_label(cls, fitted_order):
    frame = pd.DataFrame(make_rows())
    estimator = create_estimator(cls).fit(frame[fitted_order])
    expected = compute_output(estimator, frame[fitted_order].to_numpy())
    for order in ([0, 1, 2], [1, 2, 0]):
        assert_array_equal(compute_output(estimator, frame[order]), expected)


@every_estimator
def test_saved_reading_options_are_used(cls, frame, tmp_path):
    adata = anndata.AnnData(frame.rename(index=str), layers={"other": make_rows(1)})
    adata.write_h5ad(path := tmp_path / "cells.h5ad")
    dataset = somscape.read(path, layer="other")
    estimator = create_estimator(cls).fit(dataset)
    expected = compute_output(estimator, dataset)

    assert not np.allclose(compute_output(estimator, somscape.read(path)), expected)
    for model in (estimator, reload_estimator(estimator)):
        assert_array_equal(compute_output(model, path), expected)
        assert_array_equal(compute_output(model, adata), expected)


@every_estimator
def test_set_params_after_fit_changes_only_the_next_fit(cls):
    rows, more_rows = make_rows(), make_rows(1)
    expected = learn_more(create_estimator(cls).fit(rows), more_rows)
    changes = select_params(cls, OTHER_PARAMS)

    estimator = learn_more(create_estimator(cls).fit(rows).set_params(**changes), more_rows)

    for model in (estimator, reload_estimator(estimator)):
        assert_array_equal(compute_output(model, rows), compute_output(expected, rows))
    refitted = create_estimator(cls, **changes).fit(rows)
    assert_array_equal(compute_output(estimator.fit(rows), rows), compute_output(refitted, rows))


@every_estimator
def test_save_pickle_clone_and_freeze(cls, frame):
    estimator = create_estimator(cls).fit(frame)
    copies = [
        reload_estimator(estimator),
        pickle.loads(pickle.dumps(estimator)),
        clone(estimator).fit(frame),
        clone(FrozenEstimator(estimator)).fit(frame * 3, None),
    ]
    for model in copies:
        assert_array_equal(compute_output(model, frame), compute_output(estimator, frame))
        assert list(model.feature_names_in_) == COLUMNS
    with pytest.raises(NotFittedError):
        compute_output(clone(estimator), frame)


@every_estimator
def test_a_failed_fit_leaves_the_estimator_unchanged(cls, frame):
    estimator = create_estimator(cls).fit(frame)
    before = pickle.dumps(estimator)
    with pytest.raises(InputError):
        estimator.fit(np.empty((0, 3)))
    assert pickle.dumps(estimator) == before


@every_estimator
def test_reader_notes_are_logged_and_kept(cls, frame, tmp_path, caplog):
    (tmp_path / "rows.csv").write_text("Exported table\n" + frame.to_csv(index=False))
    [note] = somscape.read(tmp_path).notes

    with caplog.at_level(logging.WARNING, "somscape"):
        estimator = create_estimator(cls).fit(tmp_path)

    assert note in estimator.notes_
    assert caplog.messages.count(note) == 1


@with_preprocessor
@pytest.mark.parametrize("wrap", [lambda fitted: fitted, FrozenEstimator])
def test_a_fitted_preprocessor_is_never_refitted(cls, wrap, frame):
    fitted = Preprocessor(scale=True).fit(frame * 10)
    estimator = clone(create_estimator(cls, preprocessor=wrap(fitted))).fit(frame)
    for model in (estimator, reload_estimator(estimator).fit(frame)):
        assert_array_equal(model.preprocessor_.transform(frame), fitted.transform(frame))


@with_preprocessor
def test_positions_in_preprocessor_settings_survive_saving(cls):
    estimator = create_estimator(cls, preprocessor=Preprocessor(weights={0: 2})).fit(make_rows())
    refitted = reload_estimator(estimator).fit(make_rows())
    assert_array_equal(refitted.preprocessor_.transform(np.ones((1, 3))), [[2, 1, 1]])


@select_estimators(lambda cls: hasattr(cls, "partial_fit") and hasattr(cls(), "preprocessor"))
def test_one_row_cannot_decide_the_scales(cls):
    with pytest.raises(InputError, match="first batch"):
        cls(preprocessor=Preprocessor(scale=True)).partial_fit(make_rows()[:1])


def test_a_panel_can_be_a_path(frame, tmp_path):
    (path := tmp_path / "panel.csv").write_text("channel,marker_class\na,type\nb,state\nc,type\n")
    assert Preprocessor(panel=path).fit(frame).columns_ == ("a", "c")


THREAD_PROGRAM = """
import sys, threading, numpy as np, somscape
from somscape.cli.app import main
rows = np.random.default_rng(0).normal(size=(70_000, 3))
np.savetxt("rows.csv", rows, "%.4f", ",", header="a,b,c", comments="")
for name in sys.argv[1:]:
    estimator = getattr(somscape, name)(n_jobs=1)
    for data in ("rows.csv", rows):
        for method in ("fit", "partial_fit", "update", "transform", "novelty"):
            getattr(estimator, method, len)(data)
        assert threading.active_count() == 1, (name, threading.enumerate())
try:
    main(["map", "rows.csv", "-o", "results", "-j", "1", "--landmarks", "20"])
except SystemExit as error:
    assert not error.code
assert threading.active_count() == 1, ("map", threading.enumerate())
"""


def test_one_job_starts_no_thread(tmp_path):
    command = [sys.executable, "-c", THREAD_PROGRAM, *(cls.__name__ for cls in ESTIMATORS)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
