"""`map --batch`, and the commands that follow it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

OPTIONS = ("--landmarks", 30, "--clusters", 3, "--references", 0)


@pytest.fixture
def days(tmp_path):
    """Three days with four samples each. The state marker `s` is higher in cases, and drifts."""
    rng, lines = np.random.default_rng(0), ["file,day,condition"]
    for day in range(3):
        (directory := tmp_path / ("new" if day == 2 else "old")).mkdir(exist_ok=True)
        for index, condition in enumerate(["control", "case"] * 2):
            rows = 8 * np.eye(3, 4)[rng.integers(3, size=400)] + rng.normal(size=(400, 4))
            rows += np.array([5, -5, 5, 3]) * day + [0, 0, 0, condition == "case"]
            name = f"d{day}_{index}.csv"
            pd.DataFrame(rows.round(3), columns=list("abcs")).to_csv(directory / name, index=False)
            lines.append(f"{name},<day {day}>,{condition}")
    (tmp_path / "sheet.csv").write_text("\n".join(lines))
    (tmp_path / "markers.csv").write_text("channel,marker_class\na,type\nb,type\nc,type\ns,state")
    return tmp_path


def map_days(run, days, *options, status=0):
    inputs = days / "old", "--samples", days / "sheet.csv", "--panel", days / "markers.csv"
    return run("map", *inputs, "-o", days / "out", *OPTIONS, *options, status=status)


def test_a_study_is_corrected_compared_and_extended(run, days, all_rows, record):
    out, later = days / "out", days / "later"
    map_days(run, days, "--batch", "Day", "--protect", "condition", "--write-corrected")
    rows = all_rows(out)
    assert_array_equal(rows.s[:400], pd.read_csv(days / "old/d0_0.csv").s)
    means = rows.groupby("sample").s_corrected.mean().to_numpy()
    assert_allclose(means - means.mean(), [-0.5, 0.5] * 4, atol=0.2)
    assert pd.crosstab(rows["sample"], rows.cluster).to_numpy().min() > 100
    drift = pd.read_csv(out / "batches.csv")
    assert (drift.emd_after < drift.emd_before / 10).all()
    report = (out / "report.html").read_text("utf-8")
    assert "had drifted" in report
    assert "<day 1>" not in report

    run("compare", out, "--group", "condition")
    assert record(out)["comparison"]["question"]["batch"] == "day"
    medians = pd.read_csv(out / "sample_populations.csv").filter(regex=r"\bs$|_s$").iloc[:, 0]
    expected = rows.groupby(["sample", "cluster"]).s_corrected.median()
    assert_allclose(np.sort(medians), np.sort(expected), atol=1e-3)

    model = (out / "atlas.somscape").read_bytes()
    assert "--batch-name" in run("apply", out, days / "new", "-o", later, status=2).err
    run(
        "apply",
        out,
        days / "new",
        "--samples",
        days / "sheet.csv",
        "--write-corrected",
        "-o",
        later,
    )
    new_rows = all_rows(later)
    assert_allclose(new_rows.s_corrected.mean(), means.mean(), atol=0.15)
    assert (new_rows.novelty > 1).mean() < 0.04
    assert (out / "atlas.somscape").read_bytes() == model

    (days / "names.csv").write_text("cluster,population\n0,First\n")
    run("label", later, days / "names.csv")
    assert_array_equal(all_rows(later).s_corrected, new_rows.s_corrected)
    run("map", later, "--within", "First", "-o", days / "child", *OPTIONS)
    assert_array_equal(all_rows(days / "child").cluster >= 0, new_rows.cluster == 0)


def test_an_uncorrected_batch_is_reported(run, days):
    assert "--batch day" in map_days(run, days).err
    assert "need --batch" in map_days(run, days, "--protect", "day", status=2).err
    assert "coincide" in map_days(run, days, "--batch", "day", "--protect", "day", status=2).err
    assert (
        "no control: <day 1>"
        in map_days(run, days, "--batch", "day", "--controls", "file=d0_0.csv", status=2).err
    )
