"""Reading FlowJo workspaces and Gating-ML, and writing Gating-ML."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from somscape import InputError, read_gates
from somscape.cli.app import main
from somscape.gating.elements import parse_xml
from somscape.gating.flowjo import convert_biex
from somscape.gating.gate_set import GateSet
from somscape.gating.shapes import Axis, Compensation, Polygon, Ratio, Rectangle
from somscape.gating.tree import Gate, GateTree
from somscape.preprocessing.transforms import Transform
from tests.gating.test_gate_model import TREE
from tests.io.fcs.builders import build_fcs, simulate_fluorescence

DYES = simulate_fluorescence(600, 2)
SPILLOVER = np.array([[1, 0.3], [0.1, 1]])
EVENTS = np.c_[DYES @ SPILLOVER, np.arange(600)].astype(np.float32)
MATRIX = """<spilloverMatrix name="{name}" prefix="Comp-">
<spillover parameter="A">
<coefficient parameter="B" value=".3"/><coefficient parameter="A" value="1"/>
</spillover><spillover parameter="B">
<coefficient parameter="A" value=".1"/><coefficient parameter="B" value="1"/></spillover>
</spilloverMatrix>"""


def write_events(path, events=EVENTS, **keywords):
    keywords = {f"${key}": value for key, value in keywords.items()} | {"$TIMESTEP": 0.5}
    path.write_bytes(build_fcs(events, ["A", "B", "Time"], keywords=keywords))
    return path


def make_dimension(name, tag="dimension", **attributes):
    text = " ".join(f'{key.replace("_", "-")}="{value}"' for key, value in attributes.items())
    return f'<{tag} {text}><fcs-dimension name="{name}"/></{tag}>'


def make_vertices(*points):
    pair = '<vertex><coordinate value="{}"/><coordinate value="{}"/></vertex>'
    return "".join(pair.format(*point) for point in points)


def make_population(name, content, tag="RectangleGate", inside=1, children=""):
    gate = f'<Gate><{tag} eventsInside="{inside}">{content}</{tag}></Gate>'
    return (
        f'<Population name="{name}">{gate}<Subpopulations>{children}</Subpopulations></Population>'
    )


def write_workspace(directory, samples, matrix_name="Edited", transforms="", keywords=""):
    template = (
        '<Sample><DataSet uri="file:/C:/data/{}"/>{}<Transformations>{}</Transformations><Keywords>'
        "{}</Keywords><SampleNode><Subpopulations>{}</Subpopulations></SampleNode></Sample>"
    )
    matrix = MATRIX.format(name=matrix_name)
    text = "".join(template.format(k, matrix, transforms, keywords, v) for k, v in samples.items())
    (directory / "a.wsp").write_text(f"<Workspace><SampleList>{text}</SampleList></Workspace>")
    return directory / "a.wsp"


B_POSITIVE = make_population("B+", make_dimension("Comp-B", min=3000))


@pytest.mark.parametrize("compensation", [True, False])
def test_gates_use_the_compensation_of_the_workspace(tmp_path, compensation):
    events = write_events(tmp_path / "s.fcs", SPILLOVER="2,A,B,1,0.02,0,1")
    raw = make_population("raw", make_dimension("B", min=5900))
    gates = read_gates(write_workspace(tmp_path, {"s.fcs": B_POSITIVE + raw}))
    masks = gates.apply(somscape.read(events, compensation=compensation))
    assert_array_equal(masks.T, [DYES[:, 1] >= 3000, EVENTS[:, 1] >= 5900])


def test_exported_channels_are_not_compensated_again(tmp_path):
    (tmp_path / "s.fcs").write_bytes(build_fcs(DYES, ["Comp-A", "Comp-B"]))
    gate = make_population("B+", make_dimension("Comp-B", min=0))
    gates = read_gates(write_workspace(tmp_path, {"s.fcs": gate}))
    for source in (tmp_path / "s.fcs", pd.DataFrame(DYES, columns=["Comp-A", "Comp-B"])):
        assert_array_equal(gates.apply(source)["B+"], DYES[:, 1] >= 0)


def test_a_new_file_uses_its_own_matrix_and_clock(tmp_path):
    events = np.c_[DYES @ [[1, 0.6], [0, 1]], EVENTS[:, 2]]
    new = write_events(tmp_path / "new.fcs", events, SPILLOVER="2,A,B,1,0.6,0,1")
    clock = '<linear minRange="0" maxRange="99" gain="0.25"><parameter name="Time"/></linear>'
    gates = B_POSITIVE + make_population("early", make_dimension("Time", max=50))
    path = write_workspace(tmp_path, {"my%20s.fcs": gates}, "Acquisition-defined", clock)
    masks = read_gates(path).apply(new)
    assert_array_equal(masks["B+"], DYES[:, 1] >= 3000)
    assert masks["early"].sum() == 100
    assert read_gates(path).apply(write_events(tmp_path / "my s.fcs"))["early"].sum() == 200


def test_samples_are_identified_by_their_acquisition(tmp_path, caplog):
    keyword = '<Keyword name="$BTIM" value="10:00:00"/>'
    gates = read_gates(write_workspace(tmp_path, {"s.fcs": B_POSITIVE}, keywords=keyword))
    gates.apply(write_events(tmp_path / "renamed.fcs", BTIM="10:00:00"))
    assert "no gates for" not in caplog.text
    gates.apply(write_events(tmp_path / "s.fcs", BTIM="11:11:11"))
    assert "no gates for s" in caplog.text


def test_gates_on_the_edge_include_off_scale_rows(tmp_path):
    axis = '<linear minRange="0" maxRange="100"><parameter name="{}"/></linear>'
    square = make_dimension("A") + make_dimension("B")
    square += make_vertices((50, 0), (100, 0), (100, 100), (50, 100))
    gates = make_population("square", square, "PolygonGate")
    gates += make_population("outside", make_dimension("A", min=50, max=100), inside=0)
    path = write_workspace(tmp_path, {"s.fcs": gates}, "", axis.format("A") + axis.format("B"))
    masks = read_gates(path).apply(write_events(tmp_path / "s.fcs"))
    assert_array_equal(masks.T, [EVENTS[:, 0] >= 50, EVENTS[:, 0] < 50])


@pytest.mark.parametrize(
    ("parameters", "channels"),
    [
        ((-10, 4.41854, 0), [346.4, 463.0, 828.7, 1816.8, 3708.8]),
        ((-1000, 4.41854, 1), [1885.2, 1889.0, 1901.8, 2016.4, 3751.5]),
        ((-630, 5.6, 0.5), [1203.5, 1275.0, 1509.1, 2375.4, 3814.6]),
    ],
)
def test_biexponential_is_within_a_channel_of_flowkit(parameters, channels):
    scale = convert_biex(262144, *parameters)
    assert_allclose(4096 * scale([-30, 0, 100, 1000, 1e5]), channels, atol=1.1)


def test_gating_ml_quadrants_ellipsoids_and_booleans(tmp_path):
    divider = '<divider id="{0}" transformation-ref="t"><fcs-dimension name="{0}"/>{1}</divider>'
    (tmp_path / "g.xml").write_text(f"""<Gating-ML>
        <BooleanGate id="rest" parent_id="disk">
        <not><gateReference ref="middle"/></not></BooleanGate>
        <transformation id="t"><flog T="100" M="2"/></transformation>
        <transformation id="lin"><flin T="90" A="10"/></transformation>
        <QuadrantGate id="q">{divider.format("a", "<value>0</value><value>.5</value>")}
        {divider.format("b", "<value>0</value>")}<Quadrant id="middle">
        <position divider_ref="a" location=".2"/><position divider_ref="b" location="-1"/>
        </Quadrant></QuadrantGate>
        <EllipsoidGate id="disk">
        {make_dimension("a", transformation_ref="lin")}{make_dimension("b")}
        <mean><coordinate value=".1"/><coordinate value="0"/></mean><covarianceMatrix>
        <row><entry value=".0001"/><entry value="0"/></row>
        <row><entry value="0"/><entry value="1"/></row></covarianceMatrix>
        <distanceSquare value="64"/></EllipsoidGate></Gating-ML>""")
    a, b = np.random.default_rng(0).normal(0, 8, (2, 2000))
    masks = read_gates(tmp_path / "g.xml").apply(pd.DataFrame({"a": a, "b": b}))
    middle, disk = (a >= 1) & (a < 10) & (b < 1), np.hypot(a, b) <= 8
    assert_array_equal(masks[["middle", "disk", "disk/rest"]].T, [middle, disk, disk & ~middle])


def test_saved_gates_select_the_same_rows(tmp_path):
    logicle = Axis("a", Transform("logicle", (1000.0, 1.0, 4.0, 0.0)))
    log = Axis("b", Transform("log", (2.0,)))
    matrix = Compensation(("x",), ("a", "b"), ((1.0, 0.5),))
    shapes = {
        "<CD4> & 細胞/1": Polygon((logicle, log), ((0.1, 0.2), (0.6, 0.1), (0.3, 1.5))),
        "ratio": Rectangle((Axis("a", ratio=Ratio("b", 2.0, 1.0, 3.0)),), ((0.5, math.inf),)),
        "dye": Rectangle((Axis("x", compensation=matrix),), ((None, 3.0),)),
        "early": Rectangle((Axis("Time"),), ((None, 4.0),)),
    }
    tree = GateTree((*TREE, *(Gate(name, shape) for name, shape in shapes.items())))
    a, b, _ = values = np.random.default_rng(0).normal(0, 10, (3, 800)).astype(np.float32)
    events = tmp_path / "s.fcs"
    events.write_bytes(build_fcs(values.T, ["a", "b", "Time"], keywords={"$TIMESTEP": 0.1}))
    expected = GateSet(tree).apply(events)
    GateSet(tree).save(tmp_path / "g.xml")

    assert_array_equal(expected["ratio"], 2 * (a - 1) / (b - 3) >= 0.5)
    assert_array_equal(expected["dye"], (a + b / 2) / 1.25 < 3)
    assert expected.any().all()
    assert read_gates(tmp_path / "g.xml").apply(events)[list(expected)].equals(expected)
    with pytest.raises(InputError, match="XML cannot hold"):
        GateSet(GateTree((replace(TREE["high"], name="\x01"),))).save(tmp_path / "g.xml")


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        (make_population("x", "", "CurlyQuad"), "<CurlyQuad> is not supported"),
        (make_population("x", make_dimension("A", min="low")), "invalid"),
        (make_population("x", make_dimension("A") * 2, "PolygonGate"), "three finite vertices"),
        (make_population("x", make_dimension("B") * 2, "PolygonGate"), "<hyperlog> is not supp"),
    ],
)
def test_an_unsupported_gate_is_refused_by_name(tmp_path, gate, message):
    parent = make_population("all", make_dimension("B"), children=gate)
    transform = '<hyperlog><parameter name="B"/></hyperlog>'
    with pytest.raises(InputError, match=f"a.wsp: the gate 'all/x' cannot be read: .*{message}"):
        read_gates(write_workspace(tmp_path, {"s.fcs": parent}, transforms=transform))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY e "text">]><Workspace>&e;</Workspace>', "DOCTYPE"),
        ('<!DOCTYPE a SYSTEM "other.dtd"><Workspace/>', "DOCTYPE"),
        ("<Workspace><SampleList>", "not a FlowJo 10 workspace"),
        ("<Workspace/>", "no gates"),
        ("<html/>", "its root is <html>"),
    ],
)
def test_other_documents_are_refused(tmp_path, text, message):
    (tmp_path / "a.wsp").write_text(text)
    with pytest.raises(InputError, match=message):
        read_gates(tmp_path / "a.wsp")


def run_command(*arguments, exit_code=0):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    assert (ended.value.code or 0) == exit_code


def test_map_saves_gates_that_apply_uses(tmp_path, capsys):
    derived = make_population("island", make_dimension("tSNE1", min=0))
    workspace = write_workspace(tmp_path, {"s.fcs": B_POSITIVE + derived})
    first, second, inside = tmp_path / "first", tmp_path / "second", DYES[:, 1] >= 3000
    options = ["--gates", workspace, "--gate", "b+", "--references", 0, "--format", "csv"]
    run_command("map", write_events(tmp_path / "s.fcs"), *options, "-o", first)
    workspace.unlink()
    run_command("apply", first, write_events(tmp_path / "t.fcs", EVENTS[:300]), "-o", second)

    rows = pd.read_csv(first / "rows/s.csv")
    assert_array_equal(rows.excluded.fillna(""), np.where(inside, "", "outside_gate"))
    assert_array_equal(rows.cluster >= 0, inside)
    assert "inside the gate B+" in (first / "report.html").read_text("utf-8")
    (warning,) = json.loads((first / "run.json").read_text())["warnings"]
    assert warning.startswith("The gate 'island' does not fit 's'")
    counts = pd.read_csv(second / "gates.csv")[["sample", "gate", "count", "parent_count"]]
    assert counts.to_numpy().tolist() == [["t", "B+", inside[:300].sum(), 300]]
    run_command("watch", first / "atlas.somscape", first / "rows/s.csv", exit_code=2)
    assert "cannot filter a stream" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    "name",
    [
        "8_color_data_set/8_color_ICS_boolean_gate_testing.wsp",
        "8_color_data_set/reused_quad_gate_with_child.wsp",
        "simple_diamond_example/test_data_diamond_biex_rect.wsp",
        "simple_line_example/single_ellipse_51_events.wsp",
    ],
)
def test_counts_match_those_of_flowjo(data_dir, name):
    path = data_dir / "gates/flowkit" / name
    (events,) = path.parent.rglob("*.fcs")
    node = parse_xml(path).find(f".//SampleNode[@name='{events.name}']")
    expected = np.array([int(e.get("count")) for e in node.iterfind(".//Subpopulations/*[@count]")])
    counts = read_gates(path).apply(events).sum()
    # ElementTree lists a level's gates before their children, so both sides are sorted.
    errors = np.abs(np.sort(counts) - np.sort(expected))
    assert (errors <= np.maximum(3, 0.005 * np.sort(expected))).all()
