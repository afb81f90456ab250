"""Files from real instruments, against independent decodes and the Gating-ML 2.0 results."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from flowutils.transforms import hyperlog
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from somscape.io.fcs import open_fcs
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.transforms import Transform
from tests.io.fcs.builders import read_values

GATING_DATA = "fcs/bd_facscalibur_gatingml_data1_fcs20.fcs"


def test_every_data_set_matches_its_independent_decode(data_dir):
    expected = json.loads((data_dir / "fcs/expected.json").read_text("utf-8"))
    assert len(expected) == 24
    for name, first in expected.items():
        for segment, entry in enumerate([first, *first.get("further_datasets", [])]):
            (reader,) = open_fcs(data_dir / "fcs" / name, raw=True, segment=segment)
            assert (reader.n_rows, reader.data_start) == (entry["n_events"], entry["data_start"]), (
                name
            )
            assert [column.name for column in reader.schema] == entry["channels"], name
            assert [column.marker for column in reader.schema] == entry["markers"], name
            means = read_values(reader).mean(axis=0, dtype=np.float64)
            assert_allclose(means, entry["raw_means"], 1e-10, err_msg=name)


def test_scaled_values_match_the_reference(data_dir):
    expected = np.load(data_dir / "fcs/reference/data1_scaled.npy")
    assert_allclose(read_values(*open_fcs(data_dir / GATING_DATA)), expected, 1e-12)


def test_the_finer_copy_of_an_lmd_compensates_as_the_instrument_did(data_dir):
    path = data_dir / "fcs/beckman_fc500_10bit_two_datasets.lmd"
    coarse = read_values(*open_fcs(path, segment=0), ["FL1 Log", "FL2 Log"])
    fine = read_values(*open_fcs(path), ["FL1", "FL2"]) / 1024
    shown = (coarse > 1) & (coarse < 1000)
    assert np.quantile(np.abs(fine / coarse - 1)[shown], 0.99) < 0.05


def get_attributes(element):
    return {key.partition("}")[2]: value for key, value in element.attrib.items()}


def to_gating_scale(values, element):
    """Gating-ML's asinh and log are ours, shifted and scaled. Its others only serve the gates."""
    kind = element.tag.partition("}")[2]
    t, w, m, a = (float(get_attributes(element).get(key, 0)) for key in "TWMA")
    ln10 = np.log(10)
    if kind == "flin":
        return (values + a) / (t + a)
    if kind == "hyperlog":
        return hyperlog(values, None, t=t, m=m, w=w, a=a)
    transform, center, scale = {
        "logicle": (("logicle", (t, w, m, a)), 0, 1),
        "fasinh": (("asinh", (t / np.sinh(m * ln10),)), -a * ln10, (m + a) * ln10),
        "flog": (("log", (1e-30,)), np.log10(t) - m, m),
    }[kind]
    transformer = ColumnTransformer(
        ["x"], [Transform(*transform)], np.array([center]), np.array([scale])
    )
    return transformer(values[:, None])[:, 0]


def test_the_22_reference_gates(data_dir, tmp_path):
    directory = data_dir / "fcs/reference"
    elements = {
        get_attributes(e).get("id"): e
        for e in ElementTree.parse(directory / "gml_all_gates.xml").iter()
    }
    (tmp_path / "spill.csv").write_text(
        ",FL1-H,FL2-H,FL3-H\nFITC,1,0.02,0.06\nPE,0.11,1,0.07\nPerCP,0.09,0.01,1\n"
    )
    (plain,) = open_fcs(data_dir / GATING_DATA)
    (compensated,) = open_fcs(data_dir / GATING_DATA, compensation=tmp_path / "spill.csv")
    detectors = {"FITC": "FL1-H", "PE": "FL2-H", "PerCP": "FL3-H"}

    def evaluate_gate(gate):
        parent = get_attributes(gate).get("parent_id")
        inside = evaluate_gate(elements[parent]) if parent else np.ones(plain.n_rows, bool)
        for dimension in gate.findall("{*}dimension"):
            limits, name = get_attributes(dimension), get_attributes(dimension[0])["name"]
            reader = compensated if limits["compensation-ref"] == "MySpill" else plain
            values = read_values(reader, [detectors.get(name, name)])[:, 0]
            if "transformation-ref" in limits:
                values = to_gating_scale(values, elements[limits["transformation-ref"]][0])
            inside &= values >= float(limits.get("min", "-inf"))
            inside &= values < float(limits.get("max", "inf"))
        return inside

    results = sorted((directory / "gates").glob("Results_*.txt"))
    assert len(results) == 22
    for path in results:
        gate = elements[path.stem.removeprefix("Results_")]
        assert_array_equal(evaluate_gate(gate), np.loadtxt(path, bool), path.stem)


@pytest.mark.parametrize(
    ("pattern", "n_columns", "kind", "cofactors"),
    [
        ("study/bodenmiller_bcrxl/*.fcs", 24, "asinh", 5),
        ("study/cytonorm_batches/*.fcs", 37, "asinh", 5),
        ("fcs/cytof_dvs*", 37, "asinh", 5),
        ("fcs/cytof_double*", 13, "none", None),
        ("fcs/guava*", 2, "none", None),
        (GATING_DATA, 4, "log", None),
        ("fcs/miltenyi_macsquant_float*", 3, "asinh", [0.7, 0.3, 0.6]),
        ("fcs/bd_fortessa_fcs30.fcs", 4, "asinh", [44, 37, 118, 55]),
    ],
)
def test_default_channels_and_transforms(data_dir, pattern, n_columns, kind, cofactors):
    fitted = somscape.Preprocessor().fit(somscape.read(sorted(data_dir.glob(pattern))))
    transforms = fitted.conversion_.transforms

    assert [transform.kind for transform in transforms] == [kind] * n_columns
    assert (fitted.conversion_.scales == 1).all()
    if cofactors:
        assert_allclose([transform.parameters[0] for transform in transforms], cofactors, 0.15)
