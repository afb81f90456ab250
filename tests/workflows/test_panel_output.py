import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import somscape
from somscape.io.fcs.writer import write_fcs
from tests.io.fcs.builders import simulate_fluorescence

CHANNELS = ["FSC-A", "FITC-A", "PE-A", "APC-A"]
QUICK = ("--landmarks", 20, "--clusters", 3)


@pytest.fixture
def sample(tmp_path):
    path = tmp_path / "a.fcs"
    write_fcs(path, simulate_fluorescence(300, 4), CHANNELS, [None, "CD3", "CD4", "CD14"])
    return path


def test_an_edited_panel_is_read_back_and_never_replaced(run, sample, tmp_path):
    output, panel_path = tmp_path / "out", tmp_path / "out/panel.csv"
    run("map", sample, "-o", output, *QUICK)
    panel = pd.read_csv(panel_path).fillna("")
    assert panel.marker_class.tolist() == ["none", "type", "type", "type"]
    assert panel.reason.tolist() == ["scatter", "", "", ""]

    panel.loc[3, ["marker_class", "transformation"]] = "state", "asinh(7)"
    panel.to_csv(panel_path, index=False)
    edited = panel_path.read_bytes()
    run("map", sample, "-o", output, "--panel", panel_path, *QUICK)

    preprocessor = somscape.load(output / "atlas.somscape").preprocessor_
    assert (preprocessor.columns_, preprocessor.state_columns_) == (("FITC-A", "PE-A"), ("APC-A",))
    assert panel_path.read_bytes() == edited
    assert pd.read_csv(output / "panel_2.csv").transformation[3] == "asinh(7)"


def test_a_panel_in_the_output_directory_is_the_users(run, sample, tmp_path):
    (tmp_path / "panel.csv").write_text("my notes")
    run("map", sample, "-o", tmp_path, *QUICK)
    assert (tmp_path / "panel.csv").read_text() == "my notes"


def test_apply_refuses_another_marker_until_a_panel_renames_it(run, sample, tmp_path):
    other, first, second = tmp_path / "b.fcs", tmp_path / "first", tmp_path / "second"
    write_fcs(other, simulate_fluorescence(300, 4), CHANNELS, [None, "CD3", "CD4", "Leu-M3"])
    run("map", sample, "-o", first, *QUICK)

    assert "Leu-M3" in run("apply", first, other, "-o", second, status=2).err
    run("apply", first, other, "-o", second, "--panel", first / "panel.csv")
    assert_array_equal(*(somscape.read(path / "rows").to_numpy() for path in (first, second)))
