import copy
import io
import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn.exceptions import NotFittedError

import somscape
from benchmarks.quality_detectors import make_stream
from somscape import DriftDetector, InputError
from somscape._base.serialization import read_archive, write_archive
from somscape.centroid.features import LandmarkFeatures, estimate_gamma
from somscape.centroid.monitor import DriftMonitor, LevelHistory
from somscape.estimators.novelty_calibration import split_blocks
from somscape.preprocessing.imputation import impute_rows

NAMES = ["flow", "heat", "load", "noise"]


def make_gaussian(n_rows, n_columns=4, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_columns))


def serialize_model(detector):
    detector.save(file := io.BytesIO())
    return file.getvalue()


def make_episode_rows():
    X = make_gaussian(2000, seed=2)
    X[500:1000, 2] += 2
    return X


@pytest.fixture(scope="module")
def fitted():
    return DriftDetector(100, 100_000).fit(pd.DataFrame(make_gaussian(4000), columns=NAMES))


@pytest.fixture
def detector(fitted):
    return copy.deepcopy(fitted)


@pytest.mark.parametrize(("n_columns", "n_landmarks"), [(1, 5), (8, 32), (19, 45)])
def test_distance_matches_numpy(n_columns, n_landmarks):
    reference, X = (make_gaussian(300, n_columns, seed).astype(np.float32) for seed in (0, 1))
    landmarks, rng = make_gaussian(n_landmarks, n_columns, 2), np.random.default_rng(0)
    monitor = DriftMonitor.fit(reference, landmarks, reference, 19, 100, rng, 1)

    actual = []
    for row in X:
        list(monitor.track(row[None], row[None] * np.nan, False, False, LevelHistory(), 0, 1))
        actual.append(monitor.level**2 * monitor.calibration.threshold)

    feature_space = LandmarkFeatures(landmarks, estimate_gamma(reference))

    def compute_features(rows):
        spanned = feature_space.compute_coordinates(rows)
        return np.c_[spanned, np.sqrt(np.maximum(1 - np.square(spanned).sum(axis=1), 0))]

    offsets = compute_features(X) - compute_features(reference).mean(axis=0)
    assert_allclose(actual, np.square(lfilter([0.1], [1, -0.9], offsets, axis=0)).sum(axis=1), 1e-4)


@pytest.mark.parametrize(
    ("n_columns", "correlation", "factor"), [(1, 0, 2), (8, 0, 2), (8, 0.5, 3), (3, 0.9, 3)]
)
def test_the_run_length_without_drift(n_columns, correlation, factor):
    rng = np.random.default_rng(n_columns)
    detector = DriftDetector().fit(make_stream(rng, 10_000, n_columns, correlation))
    detector.update(make_stream(rng, 500_000, n_columns, correlation))
    assert 10_000 / factor < 500_000 / len(detector.episodes_) < 10_000 * factor
    assert not detector.notes_


def test_another_window_and_run_length_on_skewed_rows():
    X = np.random.default_rng(0).exponential(size=(110_000, 3))
    detector = DriftDetector(30, 1000).fit(X[:10_000])
    detector.update(X[10_000:])
    assert 500 < 100_000 / len(detector.episodes_) < 2000


@pytest.mark.parametrize("n_weeks", [16, 17, 18, 34])
def test_holdout_blocks_do_not_align_with_a_cycle(n_weeks):
    days = np.arange(n_weeks * 7 * 48) // 48 % 7
    for part in split_blocks(days):
        assert np.bincount(part, minlength=7).min() > len(part) / 14


def test_columns_that_did_not_move_are_rarely_named():
    fitted, is_correct = DriftDetector().fit(make_gaussian(5000, 8)), []
    for seed in range(1, 41):
        detector = copy.deepcopy(fitted)
        detector.update(make_gaussian(600, 8, seed) + np.outer(np.arange(600) > 400, np.eye(8)[3]))
        is_correct.append(detector.episodes_[-1].columns == (detector.preprocessor_.columns_[3],))
    assert np.mean(is_correct) >= 0.85


def test_a_run_length_beyond_the_simulation():
    rng = np.random.default_rng(0)
    detector = DriftDetector(20, 150_000).fit(make_stream(rng, 20_000, 2))
    detector.update(make_stream(rng, 3_000_000, 2))
    assert 75_000 < 3_000_000 / len(detector.episodes_) < 300_000


def test_an_episode_has_a_start_an_end_and_its_column(detector):
    flags = detector.update(make_episode_rows())
    (episode,) = detector.episodes_
    assert 500 < episode.start < 540
    assert 1000 < episode.end < 1200
    assert episode.columns == ("load",)
    assert episode.peak > 1 > detector.level_
    assert_array_equal(np.flatnonzero(flags), np.arange(episode.start, episode.end))


def test_explain_distinguishes_shift_from_spread(detector):
    detector.update(make_gaussian(600, seed=3) * [1, 3, 1, 1] + [0, 0, 0, -4])
    table = detector.explain()
    assert detector.drifting_
    assert list(table.index[:2]) == ["noise", "heat"]
    assert table.loc["noise", "shift"] == pytest.approx(-4, abs=0.4)
    assert table.loc["heat", "spread"] == pytest.approx(3, abs=0.6)
    assert table["share"].sum() == pytest.approx(1)


@pytest.mark.parametrize("lags", [0, 3])
def test_result_is_independent_of_batches_and_saving(lags):
    whole = DriftDetector(50, 2000, lags=lags).fit(make_gaussian(1000))
    batched, X, flags = copy.deepcopy(whole), make_episode_rows(), []
    expected = whole.update(X)
    for batch in np.split(X, [0, 1, 2, 5, 510, 511, 700, 1999]):
        flags += list(batched.update(batch[0] if len(batch) == 1 else batch))
        batched = somscape.load(io.BytesIO(serialize_model(batched)))
    assert_array_equal(flags, expected)
    assert expected.any()
    assert serialize_model(batched) == serialize_model(whole)


def test_result_is_independent_of_threads():
    one, three = (DriftDetector(50, 500, n_jobs=n).fit(make_gaussian(9000)) for n in (1, 3))
    assert serialize_model(one) == serialize_model(three)


def test_named_rows_are_matched_by_name(detector):
    table = pd.DataFrame(make_gaussian(3, seed=5) + np.arange(4), columns=NAMES)
    duplicate, reordered = copy.deepcopy(detector), table[NAMES[::-1]]
    duplicate.update(table)
    for rows in (
        reordered.iloc[0],
        reordered.iloc[1].to_dict() | {"note": "x"},
        reordered.iloc[2:],
    ):
        assert detector.update(rows).shape == (1,)
    assert serialize_model(detector) == serialize_model(duplicate)


def test_lags_detect_a_change_of_shape():
    rng = np.random.default_rng(0)
    wave = np.sin(np.arange(4000) / 5) + rng.normal(0, 0.1, 4000)
    shuffled = rng.permutation(wave[:600])
    unlagged, lagged = (DriftDetector(lags=lags).fit(pd.Series(wave[:3000])) for lags in (0, 12))

    novelty = lagged.novelty(np.append(wave[3000:], shuffled))

    assert np.isnan(novelty[:12]).all()
    assert np.mean(novelty[12:1000] > 1) < 0.05 < 0.9 < np.mean(novelty[1012:] > 1)
    assert lagged.n_seen_ == 0
    assert not lagged.update(wave[3000:]).any()
    assert lagged.update(shuffled)[-400:].all()
    assert unlagged.update(0.5).shape == (1,)


@pytest.mark.parametrize("has_reference", [False, True])
def test_rebaselining_accepts_the_new_normal(detector, has_reference):
    detector.update(make_gaussian(1500, seed=1) + 3)
    detector.rebaseline(make_gaussian(2000, seed=2) + 3 if has_reference else None)
    assert [episode.end for episode in detector.episodes_] == [1500]
    assert not detector.update(make_gaussian(1000, seed=3) + 3).any()
    assert detector.update(make_gaussian(100, seed=4))[-1]
    assert detector.episodes_[1].start > 2500


def test_a_constant_reference_and_a_constant_column():
    constant = DriftDetector().fit(np.full((2000, 2), 5.0))
    assert not constant.update(np.full((500, 2), 5.0)).any()
    assert constant.update(np.full((20, 2), [5.0, 5.5]))[-1]
    assert constant.episodes_[0].columns == ("x1",)


def test_large_shift_is_detected_after_autocorrelated_reference():
    rng = np.random.default_rng(0)
    for n_columns, shift in [(1, 6), (1, 1000), (3, 6), (3, 1000)]:
        detector = DriftDetector().fit(make_stream(rng, 3000, n_columns, 0.998))
        assert detector.update(make_stream(rng, 400, n_columns, 0.998) + shift)[-1]


def test_single_outlier_raises_no_alarm(detector):
    X = make_gaussian(1500, seed=6)
    X[100, 0] = 1e30
    assert not detector.update(X).any()
    assert detector.explain()["shift"].abs().max() < 0.5


def test_long_reference_is_sampled_in_ranges():
    rng = np.random.default_rng(0)
    detector = DriftDetector(50, 1000).fit(make_stream(rng, 400_000, 2, 0.8))
    detector.update(make_stream(rng, 100_000, 2, 0.8))
    assert 500 < 100_000 / len(detector.episodes_) < 2000


def test_short_reference_is_noted_or_rejected(caplog):
    assert "too few" in DriftDetector().fit(make_gaussian(400)).notes_[0]
    assert "too few" in caplog.text
    assert (
        "depend"
        in DriftDetector().fit(make_stream(np.random.default_rng(0), 2500, 2, 0.97)).notes_[0]
    )
    with pytest.raises(InputError, match="150 usable rows"):
        DriftDetector().fit(make_gaussian(150))


def test_empty_rows_are_skipped(detector):
    table = pd.DataFrame(make_episode_rows(), columns=NAMES)
    table.iloc[[3, 700]] = np.nan
    duplicate = copy.deepcopy(detector)
    flags = detector.update(table)
    assert_array_equal(np.delete(flags, [3, 700]), duplicate.update(table.dropna()))
    assert (flags[3], flags[700], detector.n_seen_) == (False, True, 2000)


def test_records_equal_table_rows(detector):
    table, duplicate = (
        pd.DataFrame(make_episode_rows()[400:700], columns=NAMES),
        copy.deepcopy(detector),
    )
    records = table.iloc[:, ::-1].assign(note="text").to_dict("records")
    records[7]["heat"], table.loc[7, "heat"] = None, np.nan

    flags = np.concatenate([detector.update(record) for record in [*records, []]])

    assert_array_equal(flags, duplicate.update(table))
    assert serialize_model(detector) == serialize_model(duplicate)


def test_invalid_input_leaves_state_unchanged(detector):
    before, X = serialize_model(detector), make_gaussian(100_000)
    X[-1, 0] = np.inf
    for call, message in [
        (lambda: detector.update(X), "row 99999, column 0"),
        (lambda: detector.update(X[-1]), "row 0, column 0"),
        (lambda: detector.update(np.ones(3)), "3 features"),
        (lambda: detector.update({"flow": 1.0}), "lack 3 of the 4"),
        (detector.rebaseline, "0 usable rows"),
        (lambda: detector.fit(make_gaussian(5)), "5 usable rows"),
        (lambda: DriftDetector(window=0).fit(X), "window"),
        (lambda: DriftDetector(lags=2000).fit(make_gaussian(5)), "With its lags"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert serialize_model(detector) == before
    with pytest.raises(NotFittedError):
        DriftDetector().update(X)


def test_corrupt_file_is_rejected(detector):
    archive_name, state = read_archive(io.BytesIO(serialize_model(detector)))
    state["monitor"]["basis"] = state["monitor"]["basis"][:5]
    write_archive(file := io.BytesIO(), archive_name, state)
    with pytest.raises(InputError, match="corrupt"):
        somscape.load(file)


@pytest.fixture(scope="module")
def weather(data_dir):
    table = pd.read_parquet(data_dir / "streams" / "noaa_weather.parquet").drop(columns="label")
    return DriftDetector().fit(table[:6000]), table[6000:8000].reset_index(drop=True)


@pytest.mark.parametrize("column", [f"feat_{number}" for number in range(1, 9)])
def test_each_weather_column_is_monitored(weather, column):
    fitted, rows = weather
    shifted, stuck, empty = rows.copy(), rows.copy(), rows.copy()
    shifted.loc[500:, column] += 5 * rows[column].std()
    stuck.loc[500:, column] = rows[column].median()
    empty.loc[500:, column] = np.nan
    for changed in (shifted, stuck):
        (detector := copy.deepcopy(fitted)).update(changed)
        (episode,) = detector.episodes_
        assert 500 < episode.start < 700
        assert (episode.end, episode.columns[0]) == (None, column)
    detector = copy.deepcopy(fitted)
    assert not detector.update(empty).any()
    assert detector.missing_columns_ == (column,)


@pytest.mark.parametrize("preprocessor", ["auto", None])
def test_narrow_column_is_not_masked_by_wide_seasonal_ones(preprocessor):
    X = make_gaussian(4400, 30) + 20 * np.sin(np.arange(4400) / 60)[:, None] * (np.arange(30) > 0)
    X[4200:, 0] += 5
    detector = DriftDetector(preprocessor=preprocessor).fit(X[:4000])
    detector.update(X[4000:])
    assert [(e.start > 200, e.columns[0]) for e in detector.episodes_] == [(True, "x0")]


def test_rare_flag_is_not_reported_as_stuck():
    X = np.c_[make_gaussian(30_000, 2), np.random.default_rng(1).random(30_000) < 0.005]
    assert DriftDetector(200, 1e6).fit(X[:5000]).update(X[5000:]).mean() < 0.01


@pytest.mark.parametrize("lags", [0, 2])
def test_other_columns_are_monitored_while_one_is_empty(lags, caplog):
    whole = DriftDetector(100, 1e6, lags=lags).fit(pd.DataFrame(make_gaussian(4000), columns=NAMES))
    table, batched = pd.DataFrame(make_episode_rows(), columns=NAMES), copy.deepcopy(whole)
    table.loc[100:, "heat"] = np.nan

    whole.update(table)

    assert caplog.text.count("No values in heat as of row 119") == len(caplog.records) == 1
    assert [(500 < e.start < 540, e.columns) for e in whole.episodes_] == [(True, ("load",))]
    for start, stop in itertools.pairwise([0, 101, 110, 111, 700, 2000]):
        batched.update(table[start:stop])
        batched = somscape.load(io.BytesIO(serialize_model(batched)))
    assert serialize_model(batched) == serialize_model(whole)
    assert whole.rebaseline().missing_columns_ == ("heat",)


def test_imputation_matches_numpy():
    rng = np.random.default_rng(0)
    X, donors = make_gaussian(200, 5).astype(np.float32), make_gaussian(70, 5, 1).astype(np.float32)
    X[:, 1:][rng.random((200, 4)) < 0.3] = np.nan
    nearest = np.nansum((X[:, None] - donors) ** 2, axis=2).argmin(axis=1)
    assert_array_equal(impute_rows(X, donors), np.where(np.isnan(X), donors[nearest], X))


def test_finished_episode_is_explained_in_input_units():
    detector = DriftDetector(100, 1e6).fit(make_gaussian(4000) * 10 + 50)
    with pytest.raises(InputError, match="no episode"):
        detector.explain(0)
    detector.update(make_episode_rows() * [10, 10, -10, 10] + 50)
    detector = somscape.load(io.BytesIO(serialize_model(detector.rebaseline())))

    change = detector.explain(detector.episodes_[0]).iloc[0]

    assert change.name == "x2"
    assert change["shift"] == pytest.approx(-2, abs=0.35)
    assert list(change[["reference", "observed"]]) == pytest.approx([50, 30], abs=3.5)
    assert detector.explain(-1).equals(detector.explain(detector.episodes_[0]))


def test_history_has_the_highest_level_of_each_bin(detector):
    levels = []
    for row in make_gaussian(2501, seed=7):
        detector.update(row)
        levels.append(detector.level_)
    rows, maxima = detector._stream.history.get_levels(2501)
    assert_array_equal(rows, [*range(1, 2500, 2), 2500])
    assert_array_equal(maxima, np.maximum.reduceat(levels, range(0, 2501, 2)))


def test_plot_names_the_columns_of_an_episode(detector):
    detector.plot()
    detector.update(make_episode_rows())
    detector.plot().savefig(file := io.BytesIO(), format="svg")
    assert b">load<" in file.getvalue()


def test_small_variation_of_a_constant_column_is_drift():
    X = make_gaussian(3300) * [1, 1, 1, 0]
    X[3100:, 3] = make_gaussian(200, 1)[:, 0] / 1000
    detector = DriftDetector(200, 1e6).fit(X[:3000])
    detector.update(X[3000:])
    assert [(100 < e.start < 150, e.columns) for e in detector.episodes_] == [(True, ("x3",))]
