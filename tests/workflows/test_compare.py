import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import somscape
from somscape.workflows.compare import load_comparisons

STORED_RESULTS = Path(__file__).parents[1] / "stored" / "version1" / "results"


def test_repeated_subjects_must_be_declared(results, run):
    assert "Add --subject subject" in run("compare", results, "--group", "day", status=2).err
    output = run("compare", results, "--group", "day", "--subject", "subject").out
    assert "day1 (3) against day0 (3)" in output
    assert "all 20 permutations of subject means" in output


def test_named_comparisons_coexist_and_follow_a_corrected_sheet(study, results, run, tmp_path):
    sheet_path, sheet = tmp_path / "sheet.csv", pd.read_csv(study.sheet)
    sheet.assign(dose=range(12)).to_csv(sheet_path, index=False)
    options = "--group", "phase", "--pair", "subject", "--test", "permutation"
    run("compare", results, *options, "--ignore", "1", "--samples", sheet_path)
    options = "--trend", "dose", "--subject", "file", "--covariate", "phase"
    run("compare", results, *options, "--name", "by dose")
    assert list(load_comparisons(results)) == ["", "by dose"]
    assert "mean_all" in pd.read_csv(results / "differential_by dose.csv")
    before = pd.read_csv(results / "differential.csv")
    assert (before.p[0], set(before.cluster)) == (2 / 64, {0, 2})

    sheet.assign(Phase=sheet.Phase.replace({"before": "x", "after": "control"})).to_csv(
        sheet_path, index=False
    )
    messages = run("compare", results, "--group", "day", "--subject", "subject", "--name", "d").err
    assert "sheet.csv has changed in Phase, dose" in messages
    assert "differential_by dose.csv no longer applies" in messages
    assert not list(results.glob("*by dose*"))
    assert_allclose(pd.read_csv(results / "differential.csv").effect[0], -before.effect[0])

    table = pd.read_csv(results / "sample_populations.csv")
    assert list(table)[:6] == ["sample", "file", "Phase", "subject", "day", "cluster"]
    assert set(table.Phase) == {"x", "control"}
    assert_allclose(table.groupby("sample").percent_of_parent.sum(), 100, rtol=1e-6)
    assert table.percent_of_parent.isna().equals(table.cluster == 1)


def test_long_table_matches_the_rows(study, all_rows):
    table = pd.read_csv(study.mapped / "sample_populations.csv", index_col=["sample", "cluster"])
    groups = all_rows(study.mapped).groupby(["sample", "cluster"])
    assert table["count"].to_dict() == groups.size().to_dict()
    assert_allclose(table.median_d, groups.d.median()[table.index], atol=1e-6)
    assert_allclose(table.percent_of_parent, 100 * table["count"] / table.parent_count, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--group", "phase", "--name", "../up"], "part of file names"),
        ([], "either groups (--group) or a trend"),
        (["--trend", "phase"], "must be numbers"),
        (["--group", "phase", "--parent", "T"], "no population 'T'"),
    ],
)
def test_invalid_options_are_refused(options, message, results, run):
    assert message in run("compare", results, *options, status=2).err


def test_version1_results_are_compared_with_their_corrected_sheet(run, record, tmp_path):
    results = shutil.copytree(STORED_RESULTS, tmp_path / "results")
    sheet = pd.DataFrame(record(results)["sample_sheet"]).replace("treated", "drug")
    sheet.to_csv(tmp_path / "samples.csv", index=False)
    os.utime(results / "run.json", (0, 0))
    run("compare", results, "--group", "condition", "--pair", "donor")
    expected, actual = (
        pd.read_csv(directory / "differential.csv").iloc[0]
        for directory in (STORED_RESULTS, results)
    )
    assert (actual.measure, actual.mean_drug) == (
        expected.measure,
        pytest.approx(expected.mean_treated),
    )
    assert actual.ci_low < expected.effect < actual.ci_high
    assert actual.q < 0.05 < expected.q


def test_medians_written_in_blocks_are_the_same(study, run, tmp_path, monkeypatch):
    monkeypatch.setattr("somscape.workflows.tables._MEDIAN_BLOCK_ROWS", 50)
    run("apply", study.mapped, *study.files, "-o", tmp_path)
    assert (tmp_path / "medians.csv").read_bytes() == (study.mapped / "medians.csv").read_bytes()


def test_one_table_is_split_into_samples_with_their_groups(study, run, tmp_path):
    path, results = tmp_path / "cells.parquet", tmp_path / "out"
    tables = [
        pd.read_csv(file).assign(tube=file.stem, phase=file.stem[3:], donor=file.stem[:2])
        for file in study.files
    ]
    pd.concat(tables, ignore_index=True).to_parquet(path)
    run("map", path, "--sample-column", "tube", "-o", results, *study.quick)
    (tmp_path / "more.csv").write_text(
        "tube,age\n" + "".join(f"{file.stem},{i * i % 7}\n" for i, file in enumerate(study.files))
    )
    options = "--group", "phase", "--pair", "donor", "--covariate", "age"
    run("compare", results, *options, "--samples", tmp_path / "more.csv")
    actual = pd.read_csv(results / "differential.csv").iloc[0]

    dataset, atlas = (
        somscape.read(path, sample_column="tube"),
        somscape.load(results / "atlas.somscape"),
    )
    ages = {"age": {file.stem: i * i % 7 for i, file in enumerate(study.files)}}
    result = somscape.compare(dataset, atlas, groups="phase", pairs="donor", covariates=ages)
    assert actual.measure == "d"
    assert actual.p == pytest.approx(result.differential.p[0], rel=1e-3)
    with pytest.raises(somscape.InputError, match="The column donor repeats"):
        somscape.compare(dataset, atlas, trend=range(12))
