"""`split`, and the table of codes that FCS outputs come with."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import somscape
from somscape.io.fcs import subsets


@pytest.fixture
def fcs_results(run, study, results, tmp_path):
    (tmp_path / "names.csv").write_text("cluster,population\n1,../T\n")
    run("label", results, tmp_path / "names.csv")
    run("apply", results, *study.files[:2], "--format", "fcs", "-o", tmp_path / "fcs")
    return tmp_path / "fcs"


def test_files_partition_the_events(run, study, fcs_results, tmp_path, monkeypatch):
    monkeypatch.setattr(subsets, "_MAX_OPEN_FILES", 2)
    assert "6 FCS files" in run("split", fcs_results, "-o", tmp_path / "all").err
    for sample in (path.stem for path in study.files[:2]):
        whole = somscape.read(fcs_results / "rows" / f"{sample}.fcs")
        events = whole.to_numpy()
        for cluster, label in enumerate(["cluster 0", ".._T", "cluster 2"]):
            subset = somscape.read(tmp_path / "all" / f"{sample}_{label}.fcs")
            expected = events[events[:, whole.columns.index("cluster")] == cluster]
            assert_array_equal(subset.to_numpy(), expected)
            assert subset.parts[0].keywords["SOMSCAPE_POPULATION_0"] == "../T"

    run("split", fcs_results, "--population", "../t", "-o", tmp_path / "one")
    assert len(list((tmp_path / "one").iterdir())) == 2
    assert "new or empty" in run("split", fcs_results, "-o", tmp_path / "one", status=2).err
    assert "--format fcs" in run("split", study.mapped, "-o", tmp_path / "csv", status=2).err


def test_names_of_single_rows_decide_the_file(run, fcs_results, tmp_path):
    (tmp_path / "markers.csv").write_text("population,markers\nHigh,a+\nLow,a-\n")
    run("label", fcs_results, "--markers", tmp_path / "markers.csv", "--overwrite")
    run("split", fcs_results, "-o", tmp_path / "split")
    code = pd.read_csv(fcs_results / "codes.csv", index_col="name").code["Low"]
    for sample, count in pd.read_csv(fcs_results / "abundance.csv", index_col=0).Low.items():
        values = somscape.read(tmp_path / "split" / f"{sample}_Low.fcs").to_numpy(["population"])
        assert values.ravel().tolist() == [code] * count


def test_the_code_table_names_every_code(run, study, fcs_results, tmp_path):
    assert not (study.mapped / "codes.csv").exists()
    codes = pd.read_csv(fcs_results / "codes.csv").to_numpy().tolist()
    assert codes == [["population", -1, "(none)"], ["population", 0, "../T"]]

    run("map", fcs_results, "--within", 0, "-o", tmp_path / "child", *study.quick)
    names = pd.read_csv(tmp_path / "child/codes.csv", index_col="code").name
    values = somscape.read(tmp_path / "child/rows").to_numpy(["excluded"])
    assert names[np.unique(values).astype(int)].tolist() == ["(none)", "outside_parent"]
