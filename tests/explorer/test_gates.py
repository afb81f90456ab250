"""Gates in the explorer's plot."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from somscape import InputError
from somscape.explorer.axes import Axis
from somscape.explorer.commands import run_command
from somscape.explorer.gate_geometry import Outline, build_shape, find_outline
from somscape.explorer.launch import start_session
from somscape.explorer.serializer import StateSerializer
from somscape.gating import shapes
from somscape.gating.gate_set import GateSet, SampleGates
from somscape.gating.tree import Gate, GateTree
from somscape.preprocessing.transforms import parse_transform


def create_range_gate(name, column, low, parent=""):
    return Gate(name, shapes.Rectangle((shapes.Axis(column),), ((low, None),)), parent)


def count_rows(workspace):
    return {path: gate.row_count for path, gate in workspace.gated.by_path.items()}


def list_gates(session):
    return {gate["path"]: gate for gate in StateSerializer(session).serialize()["plot"]["gates"]}


@pytest.mark.parametrize("transform", ["none", "asinh(5)", "log(1)", "logicle(1000, 0.5, 4, 0)"])
@pytest.mark.parametrize(
    "outline",
    [
        Outline("rectangle", np.array([[0.8, 0.1], [-0.2, 0.7]])),
        Outline("rectangle", np.array([[0.2, -1e6], [0.6, 1e6]])),
        Outline("polygon", np.array([[0.1, 0.1], [0.9, 0.3], [0.5, 0.5], [0.4, 0.95]])),
    ],
)
def test_a_gate_contains_the_rows_that_are_plotted_inside_it(transform, outline):
    from matplotlib.path import Path

    transform = parse_transform(transform)
    values = dict(zip("xy", np.random.default_rng(0).normal(20, 40, (2, 2000)), strict=True))
    axes = [Axis(transform, *transform(np.array([-100, 150])), name) for name in "xy"]
    xy = np.column_stack([axis.to_positions(values[axis.name]) for axis in axes])
    expected = Path(outline.to_polygon()).contains_points(xy)

    shape = build_shape(outline, axes, {name: shapes.Axis(name, transform) for name in "xy"})
    columns = [axis.name for axis in shape.axes]
    assert_array_equal(shape.contains([values[name] for name in columns]), expected)
    transposed = find_outline(shape, columns, [1] * len(columns), axes[::-1])
    assert_array_equal(Path(transposed.to_polygon()).contains_points(xy[:, ::-1]), expected)


def test_gates_are_renamed_removed_and_restored(session, workspace, send, files, atlas):
    send("set_pane", name="plot", x="alpha", y="beta")
    send("add_gate", shape="rectangle", vertices=[[-1.0, -1.0], [0.5, 2.0]])
    send("set_pane", gate="Gate 1")
    send("add_gate", shape="rectangle", vertices=[[-1.0, 0.5], [2.0, 2.0]])
    send("rename_gate", path="Gate 1", name=" low/alpha ")
    assert workspace.plot_gate == "low/alpha"
    expected = {"low/alpha": 2000, "low/alpha/Gate 2": 1000}
    assert count_rows(workspace) == expected
    with pytest.raises(InputError, match="name"):
        send("rename_gate", path="low/alpha", name="")

    send("remove_gate", path="low/alpha")
    assert (workspace.edit.to_atlas().gates_, workspace.plot.row_count) == (None, 3000)
    send("undo")
    send("set_column", name="gamma", weight=2.0)
    send("set_cut", n_clusters=2)
    workspace.autosave()
    assert count_rows(start_session(files, atlas).workspace) == expected


def test_imported_gates_are_counted_by_sample_and_the_filter_is_fixed(files, atlas, table):
    parent = create_range_gate("A", "delta", -1)
    left, right = (GateTree((parent, create_range_gate("B", "beta", x, "A"))) for x in (6, 0))
    gates = GateSet(left, (SampleGates("right.csv", "", right),))
    session = start_session(files, atlas.with_gates(gates, "A"))
    run_command(session, "set_pane", {"name": "plot"})
    run_command(session, "select_gate", {"path": "A/B"})
    expected = (table["delta"] >= -1) & (table["beta"] >= np.repeat([6, 0], 1500))
    assert_array_equal(session.workspace.selection.mask, expected)
    entry = list_gates(session)["A/B"]
    assert (entry["count"], entry["varies"], entry["is_editable"]) == (expected.sum(), True, False)
    alone = start_session(files[1:], atlas.with_gates(gates)).workspace
    assert alone.gated.by_path["A/B"].gate == right["A/B"]
    with pytest.raises(InputError, match="selects the rows of this map"):
        run_command(session, "remove_gate", {"path": "A"})


def test_gates_on_an_absent_column_are_kept_but_not_shown(files, atlas):
    gates = GateSet(GateTree((create_range_gate("A", "absent", 0),)))
    workspace = start_session(files, atlas.with_gates(gates)).workspace
    assert "'absent'" in workspace.notice
    assert (count_rows(workspace), workspace.edit.to_atlas().gates_) == ({}, gates)


def test_nested_gates_are_drawn_and_dragged_in_the_browser(page, driver, files, atlas, table):
    expect = pytest.importorskip("playwright.sync_api").expect
    explorer = driver.open_explorer(files, atlas)
    driver.click("Plot", "radio")
    driver.choose("X", "alpha")
    driver.choose("Y", "beta")
    page.locator(".plot").hover()
    page.mouse.wheel(0, 200)
    entries = page.get_by_role("treeitem")

    driver.click("Range gate")
    driver.drag(driver.to_plot_positions([[-5, 5], [6, 6]]), "plot")
    assert_array_equal(explorer.selection, np.arange(1000, 3000))
    expect(entries).to_contain_text(["2,000 · 66.7%"])

    driver.click("Plot the rows inside")
    driver.click("Polygon gate")
    vertices = [[-5, 6], [15, 6], [15, 17], [-5, 17], [-5, 6]]
    for point in driver.to_screen(driver.to_plot_positions(vertices), "plot"):
        page.mouse.click(*point)
    expect(entries).to_contain_text(["2,000 · 66.7%", "1,000 · 50.0%"])
    assert_array_equal(explorer.selection, np.arange(1000, 2000))

    driver.drag(driver.to_plot_positions([[8, 12], [8, 1]]), "plot", release=False)
    driver.press("Escape")
    page.mouse.up()
    assert_array_equal(explorer.selection, np.arange(1000, 2000))
    driver.drag(driver.to_plot_positions([[8, 12], [8, 1]]), "plot")  # Also over group 0.
    assert_array_equal(explorer.selection, np.arange(2000, 3000))

    entries.first.get_by_label("Name of the gate").fill("<i>Low</i>")
    driver.press("Enter")
    driver.choose("Rows", "")
    driver.click("Rectangle gate")
    driver.drag(driver.to_plot_positions([[6, -4], [16, 6]]), "plot")
    driver.drag(driver.to_plot_positions([[6, 0], [12, 0]]), "plot")  # Its left edge.
    masks = explorer.atlas.gates_.apply(table)
    assert list(masks) == ["<i>Low</i>", "<i>Low</i>/Gate 2", "Gate 1"]
    assert_array_equal(explorer.selection, np.flatnonzero(masks["Gate 1"]))
    assert_allclose(table["alpha"][masks["Gate 1"]].min(), 12, atol=0.1)

    driver.click("Export")
    page.get_by_text("The gate tree as Gating-ML").click()
    page.locator("dialog").get_by_role("button", name="Export").click()
    expect(page.locator(".notices")).to_contain_text("gates.xml")
    exported = somscape.read_gates(files[0].parent / "somscape-exports" / "gates.xml")
    assert exported.apply(table).equals(masks)
