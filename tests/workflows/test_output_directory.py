import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from somscape import InputError
from somscape.comparison.aggregation import SummaryAggregator
from somscape.workflows import output_directory
from somscape.workflows.manifest import RunManifest
from somscape.workflows.output_directory import open_staging, read_manifest


def make_manifest():
    return RunManifest(versions={"somscape": "0"}, outputs=[])


def publish(directory, **files):
    with open_staging(directory, []) as results:
        for name, text in files.items():
            results.add_output(name.replace("_", "/")).write_text(text)
        results.publish(make_manifest())


def test_a_new_run_leaves_no_stale_file_and_keeps_the_users(study, results, run, contents, record):
    run("compare", results, "--group", "phase")
    (results / "notes.txt").write_text("mine")
    (results / "rows/extra.csv").write_text("mine")
    run("map", study.files[0], "-o", results, *study.quick, "--format", "parquet")
    remaining = contents(results).keys() - set(record(results)["outputs"])
    assert remaining == {"rows", "notes.txt", "rows/extra.csv"}
    assert not (results / "differential.csv").exists()


def test_no_input_is_overwritten(study, results, run, contents, tmp_path):
    before = contents(results)
    (tmp_path / "link.csv").symlink_to(results / "rows/s0_after.csv")
    for arguments in (
        ["map", results / "rows", "-o", results],
        ["map", tmp_path / "link.csv", "-o", results],
        ["apply", results, study.files[0], "-o", results],
        ["map", *study.files, "--samples", results / "abundance.csv", "-o", results],
    ):
        assert "is an input" in run(*arguments, status=2).err
    assert contents(results) == before


@pytest.mark.parametrize("name", ["clusters.csv", "medians.csv", "run.json", "rows/s0_before.csv"])
def test_a_file_that_is_not_ours_is_not_replaced(name, study, run, tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / name).write_text("mine")
    assert name in run("map", study.files[0], "-o", tmp_path, *study.quick, status=2).err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_ctrl_c_leaves_earlier_results_whole(study, results, run, contents, monkeypatch):
    before, reduce_partition = contents(results), SummaryAggregator.reduce_partition

    def interrupted(self, chunks, measured):
        if chunks[0].sample == 5:
            signal.raise_signal(signal.SIGINT)
        return reduce_partition(self, chunks, measured)

    monkeypatch.setattr(SummaryAggregator, "reduce_partition", interrupted)
    run("map", *study.files, "-o", results, *study.quick, "--seed", 1, status=130)
    assert contents(results) == before


@pytest.mark.parametrize("max_bytes", [5_000, 300_000])
def test_a_failed_write_leaves_earlier_results_whole(max_bytes, study, results, run, contents):
    resource = pytest.importorskip("resource")
    before, limits = contents(results), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        stderr = run("map", *study.files, "-o", results, *study.quick, "--seed", 1, status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.strerror(errno.EFBIG) in stderr.splitlines()[-1]
    assert str(results) in stderr.splitlines()[-1]
    assert contents(results) == before


@pytest.mark.parametrize("failing_move", range(7))
def test_a_failure_while_publishing_is_undone(failing_move, tmp_path, contents, monkeypatch):
    publish(tmp_path, a="old", rows_b="old")
    before, replace, moves = contents(tmp_path), Path.replace, iter(range(99))

    def failing(source, target):
        if next(moves) == failing_move:
            raise OSError(errno.ENOSPC, "No space remaining on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(OSError, match="No space"):
        publish(tmp_path, a="new", c="new", rows_d="new")
    assert contents(tmp_path) == before


def test_ctrl_c_while_publishing_waits_for_the_end(tmp_path, monkeypatch):
    publish(tmp_path, a="old", b="old")
    move = output_directory._move_file
    monkeypatch.setattr(
        output_directory, "_move_file", lambda *p: (signal.raise_signal(signal.SIGINT), move(*p))
    )
    with pytest.raises(KeyboardInterrupt):
        publish(tmp_path, a="new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "run.json"]
    assert (tmp_path / "a").read_text() == "new"


def test_any_command_restores_what_a_killed_one_had_moved(tmp_path, contents):
    publish(tmp_path, a="old", b="old")
    before = contents(tmp_path)
    script = """if True:
        import os, sys, pathlib
        from somscape.workflows import manifest, output_directory as module
        move = module._move_file
        module._move_file = lambda old, new: os._exit(9) if new.name == "d" else move(old, new)
        with module.open_staging(pathlib.Path(sys.argv[1])) as staging:
            for name in "acd":
                staging.add_output(name).write_text("new")
            staging.publish(manifest.RunManifest(versions={}, outputs=[]))
    """
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    assert not (tmp_path / "run.json").exists()
    assert read_manifest(tmp_path).outputs == ["a", "b", "run.json"]
    assert contents(tmp_path) == before


def test_two_runs_cannot_share_a_folder(tmp_path):
    with open_staging(tmp_path, []) as first:
        first.add_output("a").write_text("first")
        with pytest.raises(InputError, match="Another somscape run"):
            publish(tmp_path, a="second")
        first.publish(make_manifest())
    assert (tmp_path / "a").read_text() == "first"


def test_run_json_cannot_have_files_outside_removed(tmp_path):
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/run.json").write_text(
        json.dumps({"versions": {"somscape": "0"}, "outputs": ["../mine"]})
    )
    with pytest.raises(InputError, match="corrupt"):
        publish(tmp_path / "out", a="new")
    assert (tmp_path / "mine").exists()


def write_names(directory, text="cluster,population\n0,T cells\n"):
    (directory / "names.csv").write_text(text, encoding="utf-8")
    return directory / "names.csv"


def test_population_names_are_not_erased_without_overwrite(study, results, run, contents, tmp_path):
    run("label", results, write_names(tmp_path))
    before = contents(results)
    model = shutil.copy(results / "atlas.somscape", tmp_path)
    for command in (["map", *study.quick], ["apply", study.mapped]):
        stderr = run(*command, study.files[0], "-o", results, status=2).err
        assert "T cells" in stderr and "--overwrite" in stderr
    assert contents(results) == before

    run("apply", model, study.files[0], "-o", results)
    run("map", study.files[0], "-o", results, *study.quick, "--overwrite")
    assert not (results / "populations.csv").exists()


@pytest.fixture
def moved_input(study, run, tmp_path):
    """Results of two inputs, of which the first has since been removed."""
    inputs = [Path(shutil.copy(path, tmp_path)) for path in study.files[:2]]
    run("map", *inputs, "-o", tmp_path / "out", *study.quick)
    inputs[0].unlink()
    return inputs, [tmp_path / "out" / "rows" / path.name for path in inputs]


def test_an_unchanged_input_is_preferred_and_paths_stay(moved_input, run, tmp_path):
    inputs, copies = moved_input
    copies[1].write_text("".join(copies[1].read_text().splitlines(keepends=True)[:101]))
    run("label", tmp_path / "out", write_names(tmp_path))
    manifest = read_manifest(tmp_path / "out")
    assert manifest.rows == 600
    assert [record.path for record in manifest.inputs] == list(map(str, inputs))


@pytest.mark.parametrize("edit", [lambda rows: rows[:100], lambda rows: rows[::-1]])
def test_a_modified_copy_is_refused(edit, moved_input, run, contents, tmp_path):
    copy = moved_input[1][0]
    header, *rows = copy.read_text().splitlines(keepends=True)
    copy.write_text("".join([header, *edit(rows)]))
    before = contents(tmp_path / "out")
    stderr = run("label", tmp_path / "out", write_names(tmp_path), status=2).err
    assert f"rows/{copy.name} was modified" in stderr
    assert contents(tmp_path / "out") == before


def test_names_that_look_alike_are_one_population(results, run, tmp_path):
    text = "cluster,population\n0,CD4 T\n1,CD4\u00a0T\n2,CD4  T\u200b\n"
    assert "in 1 population." in run("label", results, write_names(tmp_path, text)).err


def test_a_manifest_from_a_newer_version_is_refused(results):
    manifest = json.loads((results / "run.json").read_text()) | {"format_version": 99}
    (results / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="newer somscape"):
        read_manifest(results)
