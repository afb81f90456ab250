"""Matching channels by marker, between the files of a study and against a fitted model."""

import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import somscape
from somscape import InputError, Preprocessor
from somscape._base.serialization import read_archive, write_archive
from somscape.io.fcs.writer import write_fcs
from tests.io.fcs.builders import simulate_fluorescence

VALUES = simulate_fluorescence(200, 3)
CHANNELS, MARKERS = ["FITC-A", "PE-A", "APC-A"], ["CD3", "CD4", "CD14"]
ISOTOPES = ["Nd142Di", "Nd145Di", "Er170Di"]


@pytest.fixture
def write(tmp_path):
    def write_sample(name, markers=MARKERS, channels=CHANNELS, values=VALUES):
        write_fcs(tmp_path / f"{name}.fcs", values, channels, markers)
        return tmp_path / f"{name}.fcs"

    return write_sample


def reload(preprocessor):
    file = io.BytesIO()
    write_archive(file, "Preprocessor", preprocessor.to_state())
    return Preprocessor.from_state(read_archive(file)[1])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"markers": ["CD4", "CD3", "CD14"], "values": VALUES[:, [1, 0, 2]]}),
        ({}, {"markers": ["cd3e FITC", "CD4-PE", None]}),
        ({}, {"channels": ["Comp-FITC-A", "BV421-A", "APC.A"]}),
        ({"channels": ISOTOPES}, {"channels": ["Nd142Dd", "CD4(Nd145)Dd", "Er170Dd"]}),
        (
            {"channels": ISOTOPES},
            {"channels": ISOTOPES, "markers": ["142Nd_CD3", "CD4_RPA", "CD14"]},
        ),
        (
            {"channels": ISOTOPES, "markers": None},
            {"channels": ["Nd142Dd", *ISOTOPES[1:]], "markers": None},
        ),
    ],
)
def test_the_same_markers_match_whatever_their_channels(write, first, second):
    paths = [write("a", **first), write("b", **second)]
    fitted = reload(Preprocessor().fit(paths[0]))

    assert_array_equal(somscape.read(paths).to_numpy(), np.vstack([VALUES, VALUES]))
    assert len(Preprocessor().fit(paths).columns_) == 3
    assert_array_equal(fitted.transform(paths[1]), fitted.transform(paths[0]))


def test_another_marker_in_a_channel_is_refused_until_a_panel_names_it(write):
    paths = [write("a"), write("b", ["CD3", "CD4", "CD16"])]
    with pytest.raises(InputError, match=r"APC-A.*CD14 in a\.fcs, CD16 in b\.fcs.*--panel"):
        Preprocessor().fit(paths)

    assert Preprocessor(exclude="APC-A").fit(paths).columns_ == ("FITC-A", "PE-A")
    fitted = reload(Preprocessor(panel={"channel": CHANNELS, "marker": MARKERS}).fit(paths))
    assert fitted.transform(paths).shape == (400, 3)


def test_a_model_refuses_another_marker_until_it_is_renamed(write):
    original, changed = write("a"), write("b", ["CD3", "CD4", "CD16"])
    fitted = Preprocessor().fit(original)

    for paths in [changed], [original, changed]:
        with pytest.raises(InputError, match=r"fitted on CD14 in APC-A.*CD16"):
            fitted.transform(paths)
    renamed = somscape.read(changed, markers={"APC-A": "CD14"})
    assert_array_equal(fitted.transform(renamed), fitted.transform(original))


def test_after_a_panel_both_its_markers_and_those_of_the_files_are_accepted(write):
    original = write("a", ["Ab1", "Ab2", "Ab3"])
    fitted = reload(Preprocessor(panel={"channel": CHANNELS, "marker": MARKERS}).fit(original))

    assert_array_equal(fitted.transform(write("b")), fitted.transform(original))
    with pytest.raises(InputError, match="Ab9"):
        fitted.transform(write("c", ["Ab1", "Ab2", "Ab9"]))


def test_a_channel_that_one_file_lacks_is_excluded(write):
    extra = write("b", [*MARKERS, "CD27"], [*CHANNELS, "BV605-A"], VALUES[:, [0, 1, 2, 0]])
    assert Preprocessor().fit([write("a"), extra]).left_out_ == {"BV605-A": "not in a.fcs"}
