"""The explorer gives the results of `annotate` for every kind of atlas."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from somscape import InputError
from somscape.explorer.commands import run_command
from somscape.explorer.launch import start_session
from somscape.explorer.render import render_frame
from somscape.explorer.serializer import StateSerializer
from somscape.explorer.settings import ClientViewport
from somscape.gating import shapes
from somscape.gating.gate_set import GateSet
from somscape.gating.tree import Gate, GateTree
from somscape.plotting.raster import DotRenderer

VIEWPORT = ClientViewport(x=0.0, y=0.0, x_scale=5.0, y_scale=5.0, width=40, height=40)
GATES = GateSet(GateTree((Gate("A", shapes.Rectangle((shapes.Axis("delta"),), ((-1, None),))),)))
#: For each kind of atlas, a part of the message that refuses to change its columns.
KINDS = {
    "gate": None,
    "quality": None,
    "within": None,
    "missing": None,
    "batches": "batch correction",
    "classifier": "classifier",
    "categorical": "categories",
    "components": "principal components",
}


def fit_atlas(kind, table):
    """Return an atlas of that `kind`, and its data."""
    table = table.sample(frac=1, random_state=0, ignore_index=True).iloc[:, [0, 1, 2, 3, 5]]
    options = {"categorical": {"categorical": "kind"}, "components": {"n_components": 3}}
    preprocessor = somscape.Preprocessor(**options.get(kind, {}))
    atlas = somscape.Atlas(24, 3, preprocessor=preprocessor, n_references=0)
    match kind:
        case "gate":
            atlas = atlas.with_gates(GATES, "A")
        case "quality":
            table = table.assign(Time=np.arange(3000.0), delta=table["delta"].clip(upper=2))
            table.loc[1000:1200, "delta"] -= 20
            atlas = atlas.with_quality_control()
        case "within":
            return atlas.fit(table).fit_within(table, [0, 2], n_landmarks=24, n_clusters=2), table
        case "missing":
            table.loc[::7, "delta"] = table.loc[::50, ["alpha", "beta"]] = np.nan
        case "batches":
            table["day"] = np.repeat(["Monday", "Tuesday"], 1500)
            table.loc[1500:, "delta"] += 3
            return atlas.fit(table, batches="day"), table
        case "classifier":
            labels = table["kind"].mask((table["kind"] == "one") & (table["delta"] > 0), "high")
            return atlas.fit(table).fit_labels(table, labels), table
    return atlas.fit(table), table


def assert_shows_results(session, table):
    workspace = session.workspace
    atlas, projected = workspace.edit.to_atlas(), workspace.project_all()
    expected = atlas.annotate(table)
    assert_array_equal(projected.landmark, expected["landmark"])
    assert_allclose(projected.xy, expected[["map_x", "map_y"]], atol=1e-3)
    if atlas.populations_:
        names = np.array([*workspace.groups.names, ""])[workspace.groups.get_codes(projected)]
        assert_array_equal(names, expected["population"].astype(object).fillna(""))
    return expected


@pytest.mark.parametrize(("kind", "refusal"), KINDS.items())
def test_every_kind_of_atlas_shows_its_results_through_edits(kind, refusal, table, tmp_path):
    atlas, table = fit_atlas(kind, table)
    session = start_session(table, atlas, output=tmp_path)
    workspace, serializer = session.workspace, StateSerializer(session)

    def send(command, **values):
        return run_command(session, command, values)

    is_excluded = assert_shows_results(session, table)["cluster"] < 0
    assert is_excluded.any() == (kind in ("gate", "quality", "within", "missing"))
    for pane in ("heatmap", "table", "plot"):
        send("set_pane", name=pane)
        assert json.loads(json.dumps(serializer.serialize(), allow_nan=False))[pane]
    for by in serializer.serialize()["data"]["color_modes"]:
        send("set_style", by=by)
        for view in ("map", "plot"):
            render_frame(DotRenderer(), workspace, view, VIEWPORT, final=False)

    if refusal:
        with pytest.raises(InputError, match=refusal):
            send("set_column", name="delta", weight=2.0)
    else:
        send("set_column", name="delta", weight=2.0)
        assert_array_equal(assert_shows_results(session, table)["cluster"] < 0, is_excluded)
    send("set_cut", n_clusters=4)
    send("duplicate_landmarks", ids=workspace.edit.ids[:1].tolist())
    send("select_groups", groups=[0])
    send("name_selection", name="First")
    assert_array_equal(
        assert_shows_results(session, table)["population"] == "First", workspace.selection.mask
    )
    send("set_pane", x="delta", y="alpha")
    for view, low in (("plot", 0.5), ("map", float(np.median(workspace.edit.positions)))):
        send("select_polygon", view=view, vertices=[[low, -99.0], [low, 99.0], [999.0, low]])
        send("name_selection", name=view)
    expected = assert_shows_results(session, table)

    send("write_export", export_type="landmarks", name="landmarks.csv")
    send("write_export", export_type="rows", name="rows.parquet")
    assert_array_equal(
        pd.read_parquet(tmp_path / "rows.parquet")["landmark"].fillna(-1), expected["landmark"]
    )
    send("write_export", export_type="atlas", name="a")
    pd.testing.assert_frame_equal(somscape.load(tmp_path / "a.somscape").annotate(table), expected)
    send("select_groups", groups=[workspace.groups.names.index("map")])
    send("map_selection")
    rows = session.workspace.loaded.subset_rows
    assert_allclose(
        session.workspace.edit.features.read_rows(np.arange(len(rows))),
        workspace.edit.features.read_rows(rows),
        atol=1e-5,
    )


def test_batches_are_shown_before_and_after_correction(table):
    atlas, table = fit_atlas("batches", table)
    session = start_session(table.drop(columns="day"), atlas, batches=table["day"])
    workspace = session.workspace
    run_command(session, "set_style", {"by": "batch", "corrected": False})
    assert_array_equal(
        workspace.color_map.get_codes(workspace.project_all()), table["day"] == "Tuesday"
    )
    uncorrected = atlas._state.project_rows(atlas.preprocessor_.transform(table))["positions"]
    assert_allclose(workspace.get_points("map").xy, uncorrected, atol=1e-4)
    assert_shows_results(session, table)
    run_command(session, "set_style", {"corrected": True})
    assert_allclose(workspace.get_points("map").xy, atlas.transform(table), atol=1e-4)
    with pytest.raises(InputError, match="needs the batch of each row"):
        start_session(table.drop(columns="day"), atlas)


def test_rows_are_colored_by_their_quality_flag(table):
    atlas, table = fit_atlas("quality", table)
    session = start_session(table, atlas)
    run_command(session, "set_style", {"by": "quality"})
    labels = [entry["label"] for entry in session.workspace.color_map.legend["entries"]]
    run_command(session, "select_category", {"category": labels.index("Time anomaly")})
    assert_array_equal(
        session.workspace.selection.mask, somscape.check_quality(table)["time_anomaly"]
    )


def test_a_lasso_from_before_a_column_changed_names_the_same_rows(table, atlas):
    session = start_session(table, atlas)
    run_command(session, "set_pane", {"x": "alpha", "y": "beta"})
    vertices = [[0.5, -9.0], [0.5, 9.0], [9.0, 0.0]]
    run_command(session, "select_polygon", {"view": "plot", "vertices": vertices})
    run_command(session, "set_column", {"name": "gamma", "used": False})
    run_command(session, "name_selection", {"name": "A"})
    assert_array_equal(
        np.flatnonzero(assert_shows_results(session, table)["population"] == "A"), range(1000)
    )


def test_suggested_names_of_files_are_those_of_the_report(results, files, atlas):
    expected = pd.read_csv(results / "clusters.csv")["suggested_name"].tolist()
    for data in (results, files):
        assert start_session(data, atlas).workspace.groups.suggestions == expected
