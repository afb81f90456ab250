import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import somscape
from benchmarks.bench_quality_control import inject_anomaly, simulate_events, write_events

QUICK = ("--landmarks", 20, "--clusters", 3, "--references", 0)


@pytest.fixture
def files(tmp_path):
    events, _ = inject_anomaly(simulate_events(3000), "clog", 0.1, np.random.default_rng(0))
    events.loc[::50, "FSC-A"] *= 2
    return [
        write_events(tmp_path / "=clog & co.fcs", events),
        write_events(tmp_path / "shuffled.fcs", events.sample(frac=1, random_state=0)),
    ]


def read_excluded(path):
    return somscape.read(path).to_numpy(["excluded"])[:, 0] > 0


def test_qc_writes_the_counts_and_the_page(files, run, tmp_path):
    other_panel = write_events(tmp_path / "other.fcs", pd.DataFrame({"CD3": [1.5, 2.5]}))
    printed = run("qc", *files, other_panel, "-o", tmp_path / "qc")

    table = pd.read_csv(tmp_path / "qc/qc.csv", index_col="sample")
    flags = somscape.check_quality(files[0])
    expected = [flags.any(axis=1).sum(), flags["time_anomaly"].sum(), flags["doublet"].sum()]
    assert table.loc["'=clog & co", ["flagged", "time_anomaly", "doublet"]].tolist() == expected
    assert table.loc["shuffled", ["time_anomaly", "bead"]].isna().all()
    assert "No row of shuffled is flagged by time" in printed.err
    page = (tmp_path / "qc/qc.html").read_text()
    assert "=clog &amp; co" in page
    assert "low rate" in page
    assert "only quality flags" in run("compare", tmp_path / "qc", "--group", "x", status=2).err


def test_map_reports_flags_without_excluding(files, run, tmp_path, record, contents):
    output = tmp_path / "out"
    run("qc", files[0], "-o", output)
    printed = run("map", files[0], "-o", output, *QUICK)

    assert record(output)["unplaced"] == 0
    assert "Nothing was excluded" in printed.err
    assert "anomalous in part of =clog & co" in record(output)["warnings"][-1]
    before = contents(output)
    assert "qc.csv" not in before
    assert "would erase" in run("qc", files[0], "-o", output, status=2).err
    assert contents(output) == before


def test_the_filter_is_saved_for_apply_and_label(files, run, tmp_path):
    output, names = tmp_path / "out", tmp_path / "names.csv"
    expected = [somscape.check_quality(path).any(axis=1) for path in files]
    run("map", files[0], "--qc", "-o", output, *QUICK)
    run("apply", output, files[1], "-o", tmp_path / "new")
    atlas = somscape.Atlas(20, 3, n_references=0).with_quality_control().fit(files[0])

    assert_array_equal(somscape.load(output / "atlas.somscape").landmarks_, atlas.landmarks_)
    assert_array_equal(atlas.labels_ < 0, expected[0])
    assert_array_equal(read_excluded(tmp_path / "new/rows/shuffled.fcs"), expected[1])
    files[0].unlink()
    names.write_text("cluster,population\n0,T cells\n")
    run("label", output, names)
    assert_array_equal(read_excluded(output / "rows" / files[0].name), expected[0])
    assert pd.read_csv(output / "qc.csv")["flagged"][0] == expected[0].sum()
