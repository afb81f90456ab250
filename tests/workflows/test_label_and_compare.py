import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from somscape import InputError
from somscape.workflows.label import read_cluster_names
from somscape.workflows.sample_sheet import read_sample_sheet


def test_compare_finds_the_effect_and_agrees_with_python(study, results, run, record):
    printed = run(
        "compare", results, "--group", "phase", "--reference", "Before", "--pair", "subject"
    )
    assert "after (6) against before (6)" in printed.out
    table = pd.read_csv(results / "differential.csv")
    assert list(table) == [
        "cluster",
        "measure",
        "mean_before",
        "mean_after",
        "effect",
        "p",
        "q",
        "ci_low",
        "ci_high",
        "n_samples",
    ]
    assert table.effect.abs().is_monotonic_decreasing
    assert (table.cluster[0], table.measure[0], table.n_samples[0]) == (2, "d", 12)
    assert table.index[table.q <= 0.05].tolist() == [0]
    assert table.mean_after[0] - table.mean_before[0] == pytest.approx(2, abs=0.3)

    sheet = pd.read_csv(study.sheet)
    atlas = somscape.load(results / "atlas.somscape")
    expected = somscape.compare(study.files, atlas, groups=sheet.Phase, pairs=sheet.subject)
    pd.testing.assert_frame_equal(table, expected.differential.reset_index(drop=True))
    assert record(results)["comparison"]["p_value"] == expected.p_value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--group", "dose"], "no column 'dose', but file, Phase, subject, day"),
        (["--group", "phase", "--reference", "during"], "not among the groups: before, after"),
        (["--group", "day", "--pair", "subject"], "day is confounded with subject"),
    ],
)
def test_a_wrong_design_is_named_and_changes_nothing(options, message, results, run, contents):
    before = contents(results)
    assert message in run("compare", results, *options, status=2).err
    assert contents(results) == before


def test_compare_takes_a_sheet_later_and_says_what_one_sample_a_side_means(results, run, tmp_path):
    (tmp_path / "two.csv").write_text("Sample;Arm\ns0_before;control\ns0_after;drug\n")
    printed = run("compare", results, "--group", "arm", "--samples", tmp_path / "two.csv")
    assert "only the rows can be tested" in printed.err
    assert pd.read_csv(results / "differential.csv").p.isna().all()


def test_a_group_spelled_two_ways_is_refused(study, results, run, tmp_path):
    (tmp_path / "sheet.csv").write_text(study.sheet.read_text().replace(",after", ",AFTER", 1))
    options = "--group", "phase", "--samples", tmp_path / "sheet.csv"
    assert "both 'AFTER' and 'after'" in run("compare", results, *options, status=2).err


def test_commands_refuse_a_folder_that_holds_no_results(run, tmp_path):
    assert "not a results folder" in run("compare", tmp_path, "--group", "a", status=2).err
    assert not any(tmp_path.iterdir())


def test_names_merge_clusters_and_appear_everywhere(study, results, run, all_rows, tmp_path):
    run("compare", results, "--group", "phase", "--pair", "subject")
    (tmp_path / "names.csv").write_text("cluster,population\n0,=big\n2,=big\n")
    run("label", results, tmp_path / "names.csv")

    rows, before = all_rows(results), all_rows(study.mapped)
    pd.testing.assert_frame_equal(rows[before.columns], before)
    assert_array_equal(rows.population.notna(), rows.cluster != 1)
    assert somscape.load(results / "atlas.somscape").cluster_names_ == ("=big", "", "=big")
    assert pd.read_csv(results / "clusters.csv").population.notna().tolist() == [True, False, True]
    merged = pd.read_csv(results / "populations.csv").iloc[0]
    assert (merged.cluster, merged.population) == ("0+2", "'=big")
    assert_allclose(merged.b, rows.b[rows.cluster != 1].median(), rtol=1e-6)
    abundance = pd.read_csv(results / "abundance.csv", index_col="sample")
    assert abundance.sum().to_dict() == {"'=big": merged["size"], "1": (rows.cluster == 1).sum()}
    for name in ("medians.csv", "differential.csv"):
        assert set(pd.read_csv(results / name).cluster) == {"0+2", "1"}
    assert "=big" in (results / "report.html").read_text()

    run("apply", results, study.files[0], "-o", tmp_path / "more")
    assert all_rows(tmp_path / "more").population.str.contains("=big").any()


def test_label_works_from_the_copies_once_the_inputs_have_gone(study, run, all_rows, tmp_path):
    copy = shutil.copy(study.files[0], tmp_path / "gone.csv")
    run("map", copy, "-o", tmp_path / "out", *study.quick)
    before = all_rows(tmp_path / "out")
    copy.unlink()
    for name in ("first", "second"):
        (tmp_path / "names.csv").write_text(f"cluster,population\n1,{name}\n")
        run("label", tmp_path / "out", tmp_path / "names.csv")
    rows = all_rows(tmp_path / "out")
    pd.testing.assert_frame_equal(rows.drop(columns="population"), before)
    assert set(rows.population.dropna()) == {"second"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("My names\n\nCluster;Population\n0;T cells\n1.0; B \n2;\n", {0: "T cells", 1: "B", 2: ""}),
        ("cluster,population,size\n0+2,T,1234\n", {0: "T", 2: "T"}),
        ("cluster;population;size\n0;T;1.200\n1;B;7,0\n", {0: "T", 1: "B"}),
        ("cluster,population,size\n0,T,1100\n", "comes from another run"),
        ("cluster,name\n0,T\n", "needs the columns cluster and population"),
        ("cluster,population\n3,T\n", "numbered 0 to 2"),
        ("cluster,population\n1,T\n1,B\n", "names cluster 1 twice"),
    ],
)
def test_reading_names(text, expected, tmp_path):
    (tmp_path / "names.csv").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_cluster_names(tmp_path / "names.csv", np.array([1200, 7, 34]))
    else:
        assert read_cluster_names(tmp_path / "names.csv", np.array([1200, 7, 34])) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["day2/a.fcs", "day1/a.fcs", "B.fcs"], ["1", "0", "2"]),
        (["day1_a", "day2_a", "b"], ["0", "1", "2"]),
        (["DAY1\\A.FCS", "other.fcs", "C:\\lab\\B.fcs"], ["0", "", "2"]),
        (["a.fcs", "B.fcs"], "could be"),
        (["B.fcs", "B.fcs"], "2 different lines for B"),
        (["x.fcs", "y.fcs"], "names none of the samples"),
    ],
)
def test_matching_a_sheet_to_the_samples(cells, expected, tmp_path):
    pd.DataFrame({"Line": range(len(cells)), "FCS": cells}).to_csv(tmp_path / "s.csv", index=False)
    samples = ["day1_a", "day2_a", "B"], ["/data/day1/a.fcs", "/data/day2/a.fcs", "/data/B.fcs"]
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_sample_sheet(tmp_path / "s.csv", *samples)
    else:
        assert read_sample_sheet(tmp_path / "s.csv", *samples)["Line"] == expected
