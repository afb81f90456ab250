"""Every interface uses the requested device, or raises an error before it reads data."""

import io
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import somscape
from somscape import SOM, Atlas, InputError, NoveltyDetector, OnlineKMeans
from somscape._compute.cpu.backend import CpuBackend
from somscape.cli.app import main
from somscape.explorer.commands import run_command
from somscape.explorer.launch import start_session
from tests import reference

X = reference.make_blobs(np.random.default_rng(0), 600, 4)
ABSENT = "absent.csv"  # Reading the data before checking the device raises another error.


def run_cli(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments), "--device", "cuda"])
    return stop.value.code


@pytest.fixture(scope="module")
def saved_atlas():
    file = io.BytesIO()
    Atlas(12, 3, n_references=0).fit(X).save(file)
    return file.getvalue()


@pytest.fixture
def atlas(saved_atlas):
    return somscape.load(io.BytesIO(saved_atlas))


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setattr("somscape._compute.backend.find_spec", lambda name: None)


@pytest.mark.parametrize(
    "call",
    [
        lambda: somscape.nearest(None, None, device="cuda"),
        lambda: somscape.project(None, None, None, device="cuda"),
        lambda: Atlas(device="cuda").fit(ABSENT),
        lambda: Atlas(device="cuda").partial_fit(ABSENT),
        lambda: OnlineKMeans(device="cuda").fit(ABSENT),
        lambda: SOM(device="cuda").partial_fit(ABSENT),
        lambda: NoveltyDetector(device="cuda").fit(ABSENT),
        lambda: somscape.compare({"a": ABSENT, "b": ABSENT}, device="cuda"),
        lambda: somscape.explore(ABSENT, browser=False, device="cuda"),
    ],
)
def test_calls_report_the_missing_extra_first(no_extra, call):
    with pytest.raises(InputError, match=r"extra \[cuda\]"):
        call()


def test_a_loaded_atlas_does_not_fall_back(no_extra, atlas):
    with pytest.raises(InputError, match=r"extra \[cuda\]"):
        atlas.set_params(device="cuda").transform(X)


@pytest.mark.parametrize(
    "command",
    [
        ["map", ABSENT, "-o", "out"],
        ["apply", "absent.somscape", ABSENT, "-o", "out"],
        ["label", "out", ABSENT],
        ["explore", ABSENT, "--no-browser"],
    ],
)
def test_commands_report_the_missing_extra_first(no_extra, command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_cli(*command) == 2
    assert "extra [cuda]" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_without_a_gpu_there_is_one_message(tmp_path):
    pytest.importorskip("numba_cuda", reason="needs the extra [cuda]")
    program = [sys.executable, "-c", "from somscape.cli.app import main; main()"]
    command = [*program, "map", ABSENT, "-o", tmp_path / "out", "--device", "cuda"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert result.returncode == 2
    assert "needs an NVIDIA GPU" in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.fixture
def calls(monkeypatch):
    """Count the calls of each device's back end. The CPU does the work of both."""
    pytest.importorskip("numba_cuda", reason="needs the extra [cuda]")
    counts = Counter()

    class CountingBackend:
        def __init__(self, landmarks, device):
            self.backend, self.device = CpuBackend(landmarks), device

        def __getattr__(self, name):
            counts[self.device, name.replace("project_neighbors", "project_rows")] += 1
            return getattr(self.backend, name)

    monkeypatch.setattr("somscape._compute.cuda.runtime.require_gpu", lambda: None)
    monkeypatch.setattr("somscape.landmarks.index.open_backend", CountingBackend)
    return counts


def assert_on_gpu(calls, *methods):
    assert all(calls["cuda", method] for method in methods), calls
    assert not calls["cpu", "project_rows"]
    assert not calls["cpu", "compute_kernel_sums"]
    calls.clear()


@pytest.mark.parametrize("model", [OnlineKMeans(4), SOM((3, 3)), Atlas(9), Atlas(9, method="som")])
def test_models_fit_and_predict_on_the_gpu(calls, model):
    model.set_params(device="cuda").fit(X)
    assert_on_gpu(calls, "compute_totals")
    model.predict(X)
    assert_on_gpu(calls, "find_nearest")
    model.partial_fit(X).predict(X)
    assert_on_gpu(calls, "find_nearest")


def test_a_loaded_atlas_moves_to_the_gpu_and_back(calls, atlas):
    atlas.set_params(device="cuda").recut(2).transform(X)
    assert_on_gpu(calls, "project_rows")
    atlas.set_params(device="cpu").transform(X)
    assert not calls["cuda", "project_rows"]


def test_references_are_searched_through_landmarks_on_the_gpu(calls):
    atlas = Atlas(12, 3).fit(X)
    expected = atlas.transform(X)
    calls.clear()
    np.testing.assert_array_equal(atlas.set_params(device="cuda").transform(X), expected)
    assert not calls["cpu", "find_nearest"]
    assert_on_gpu(calls, "find_nearest")


def test_a_fitted_detector_moves_to_the_gpu(calls):
    NoveltyDetector(n_landmarks=9).fit(X).set_params(device="cuda").predict(X)
    assert_on_gpu(calls, "find_nearest")


def test_compare_runs_on_the_gpu(calls, atlas):
    samples = {"a": X[:300], "b": X[300:]}
    somscape.compare(samples, device="cuda")
    assert_on_gpu(calls, "compute_totals", "compute_kernel_sums")
    somscape.compare(samples, atlas, device="cuda")
    assert_on_gpu(calls, "compute_kernel_sums")
    assert atlas.device == "cpu"
    somscape.compare(samples, atlas.set_params(device="cuda"))
    assert_on_gpu(calls, "compute_kernel_sums")


def test_commands_run_on_the_gpu(calls, tmp_path):
    data, names, out = tmp_path / "rows.csv", tmp_path / "names.csv", tmp_path / "out"
    pd.DataFrame(X, columns=list("abcd")).to_csv(data, index=False)
    names.write_text("cluster,population\n0,First\n")
    for command in (
        ["map", data, "-o", out, "--landmarks", 12, "--references", 0],
        ["apply", out, data, "-o", tmp_path / "more"],
        ["label", out, names],
    ):
        assert not run_cli(*command)
        assert_on_gpu(calls, "project_rows")


def test_explorer_projects_rows_on_the_gpu(calls, atlas):
    session = start_session(X, atlas, device="cuda")
    for edit, values in [
        (
            "move_landmarks",
            {"ids": session.workspace.edit.ids[:1].tolist(), "positions": [[1.0, 2.0]]},
        ),
        ("add_landmark", {"position": [0.0, 0.0]}),
        ("scatter_landmarks", {"n_landmarks": 20}),
    ]:
        run_command(session, edit, values)
        assert len(session.workspace.project_all().xy) == len(X)
        assert_on_gpu(calls, "project_rows")
