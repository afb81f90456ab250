"""Results directories and `watch` states of every format version open and continue to work."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.stored.make import run_command

VERSIONS = sorted(Path(__file__).parent.glob("version*"))


def read_rows(directory):
    return pd.concat(map(pd.read_csv, sorted(directory.glob("rows/*.csv"))), ignore_index=True)


def parse_events(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request):
    return request.param


@pytest.fixture
def results(stored, tmp_path):
    return shutil.copytree(stored / "results", tmp_path / "results")


def test_stored_results_can_be_compared(results, stored):
    (results / "differential.csv").unlink()

    run_command("compare", results, "--group", "condition", "--pair", "donor")

    actual, expected = (
        pd.read_csv(directory / "differential.csv", index_col=["cluster", "measure"])
        for directory in (results, stored / "results")
    )
    assert set(actual.index) == set(expected.index)
    for key in [(2, "pS6"), (1, "abundance"), (0, "abundance")]:
        assert actual.loc[key, "effect"] == pytest.approx(expected.loc[key, "effect"], rel=0.05)


def test_stored_results_can_be_labeled_without_their_inputs(results, stored, tmp_path):
    names = tmp_path / "names.csv"
    names.write_text("cluster,population\n2,Monocytes\n")

    run_command("label", results, names)

    actual, expected = read_rows(results), read_rows(stored / "results")
    expected.loc[expected["cluster"] == 2, "population"] = "Monocytes"
    pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-4, atol=1e-3)


def test_stored_results_can_be_applied_to_files(results, stored, tmp_path):
    run_command("apply", results, results / "rows", "-o", tmp_path / "applied")

    actual, expected = read_rows(tmp_path / "applied"), read_rows(stored / "results")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-4, atol=1e-3)


def test_a_stored_watch_state_resumes_its_open_episode(stored, tmp_path, capsys):
    directory = shutil.copytree(stored / "watch", tmp_path / "watch")

    run_command(
        *("watch", directory / "reference.csv", directory / "stream.csv", "--no-follow"),
        *("--window", 30, "--state", directory / "watch.state"),
    )

    actual = parse_events(capsys.readouterr().out)
    expected = parse_events((directory / "resumed.jsonl").read_text())
    assert min(event["row"] for event in actual) >= 200  # The state has seen 200 rows.
    [actual_end], [expected_end] = (
        [event for event in events if event["event"] == "drift_end"]
        for events in (actual, expected)
    )
    for key in ("row", "line", "start", "peak"):
        assert actual_end[key] == pytest.approx(expected_end[key], abs=1e-3)
