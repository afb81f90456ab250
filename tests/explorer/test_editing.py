import io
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
from somscape.plotting.raster import DotRenderer


def get_row_names(workspace):
    groups = workspace.groups
    return np.array([*groups.names, ""])[groups.get_codes(workspace.project_all())]


def assert_saved_atlas_matches_screen(workspace, data):
    file, projected = io.BytesIO(), workspace.project_all()
    workspace.edit.to_atlas().save(file)
    results = somscape.load(file).annotate(data)
    assert_allclose(results[["map_x", "map_y"]], projected.xy, atol=2e-3)
    clusters = np.append(workspace.edit.state.clusters, -1)[projected.landmark]
    assert_array_equal(results["cluster"], clusters)
    if "population" in results:
        assert_array_equal(
            results["population"].astype(object).fillna(""), get_row_names(workspace)
        )


def choose_random_edit(workspace, rng):
    ids = rng.choice(workspace.edit.ids, 3, replace=False).tolist()
    name = str(rng.choice(list(workspace.data.numeric_columns)))
    edits = [
        ("move_landmarks", {"ids": ids, "positions": rng.normal(0, 9, (3, 2)).tolist()}),
        ("add_landmark", {"position": rng.normal(0, 5, 2).tolist()}),
        ("duplicate_landmarks", {"ids": ids}),
        ("remove_landmarks", {"ids": ids}),
        ("pin_landmarks", {"ids": ids}),
        ("set_projection", {"n_neighbors": int(rng.integers(3, 20)), "boost": rng.uniform(1, 4)}),
        ("set_cut", {"n_clusters": int(rng.integers(1, 9))}),
        ("set_name", {"ids": ids, "name": f"Name {rng.integers(1000)}"}),
        ("set_column", {"name": name, "transform": str(rng.choice(["none", "asinh", "logicle"]))}),
        ("set_column", {"name": name, "weight": rng.uniform(0.5, 2)}),
        ("scatter_landmarks", {"n_landmarks": int(rng.integers(20, 40))}),
        ("select_groups", {"groups": [0, 1, 2]}),
        ("reset_edits", {}),
    ]
    return edits[rng.integers(len(edits))]


@pytest.mark.parametrize("seed", range(3))
def test_any_edits_can_be_saved_undone_and_redone(session, workspace, send, table, seed):
    rng, serializer = np.random.default_rng(seed), StateSerializer(session)
    snapshots = [workspace.history.current]
    for _ in range(15):
        command, values = choose_random_edit(workspace, rng)
        send(command, **values)
        snapshots.append(workspace.history.current)
        json.dumps(serializer.serialize(), allow_nan=False)
        assert_saved_atlas_matches_screen(workspace, table)
    for snapshot in snapshots[-2::-1]:
        send("undo")
        assert workspace.history.current == snapshot
    assert not workspace.is_edited
    for snapshot in snapshots[1:]:
        send("redo")
        assert workspace.history.current == snapshot


def test_a_drag_is_one_step_and_its_preview_matches_the_final_positions(workspace, send, atlas):
    before, ids = workspace.project_all().xy.copy(), workspace.edit.ids[[5]].tolist()
    for x in (1, 2, 3):
        positions = [(atlas.positions_[5] + [x, 0]).tolist()]
        send("move_landmarks", ids=ids, positions=positions, gesture=7, dragging=True)
        preview = workspace.projection_cache.project_preview(workspace.edit)
        assert_allclose(preview.xy, preview.select(workspace.project_all().xy), atol=1e-3)
    projected = workspace.project_all()
    assert ((projected.xy - before)[projected.landmark == 5, 0] > 0).mean() > 0.9
    send("undo")
    assert_allclose(workspace.project_all().xy, before, atol=1e-4)
    assert_array_equal(atlas.positions_, workspace.edit.positions)


@pytest.mark.parametrize("n_values", [2, 1000])  # With two values, many landmarks are tied.
def test_moves_that_interrupt_the_projection_leave_no_stale_row(n_values):
    rng = np.random.default_rng(n_values)
    X = rng.integers(n_values, size=(4000, 9))
    session = start_session(dict(enumerate(np.split(X, 200))), somscape.Atlas(n_landmarks=60))
    workspace = session.workspace
    run_command(session, "set_projection", {"n_neighbors": 3})
    for index, landmark_id in enumerate(workspace.edit.ids[:12].tolist()):
        if index % 3:
            workspace.projection_cache.project_next_chunks(workspace.edit)
        else:
            assert_saved_atlas_matches_screen(workspace, X)
        positions = [rng.normal(0, 5, 2).tolist()]
        run_command(session, "move_landmarks", {"ids": [landmark_id], "positions": positions})
    assert_saved_atlas_matches_screen(workspace, X)


def test_added_and_duplicated_landmarks_get_rows_and_change_no_cluster(workspace, send):
    send("set_cut", n_clusters=9)
    clusters, ids = workspace.edit.state.clusters, workspace.edit.ids.tolist()
    send("add_landmark", position=workspace.project_all().xy[0].tolist())
    assert send("duplicate_landmarks", ids=[ids[3]]) == {"ids": [workspace.edit.ids[49]]}
    assert workspace.project_all().count_by_landmark(50)[[3, 48, 49]].all()
    for _ in range(2):  # The second request is stale.
        send("remove_landmarks", ids=[ids[clusters.argmin()]])
    assert_array_equal(workspace.edit.state.clusters[:-2], np.delete(clusters, clusters.argmin()))


def test_the_last_landmark_cannot_be_removed(workspace, send):
    with pytest.raises(InputError, match="must have 1 to"):
        send("remove_landmarks", ids=workspace.edit.ids.tolist())
    assert not workspace.is_edited


def test_a_request_for_an_earlier_version_is_dropped(session, workspace, send):
    version = session.version
    send("set_cut", n_clusters=7)
    run_command(session, "select_category", {"category": 1}, version)
    assert workspace.selection is None
    run_command(session, "select_category", {"category": 1}, version := session.version)
    send("map_selection")
    run_command(session, "add_landmark", {"position": [0, 0]}, version)
    assert not session.workspace.is_edited


@pytest.mark.parametrize("method", ["kmeans", "som"])
def test_training_moves_scattered_landmarks_towards_the_rows(workspace, send, table, method):
    send("scatter_landmarks", n_landmarks=16)
    scattered, mean_distance = workspace.edit, workspace.project_all().distance.mean()
    send("set_training", running=True, method=method, sigma=0.5)
    for step in range(10):
        workspace.trainer._recluster_time = 0 if step in (4, 9) else np.inf
        workspace.run_training_step()
    send("set_training", running=False)
    assert workspace.edit.atlas.n_references_ == scattered.atlas.n_references_ > 0
    assert workspace.project_all().distance.mean() < 0.92 * mean_distance
    assert_saved_atlas_matches_screen(workspace, table)
    send("undo")
    assert workspace.edit is scattered


@pytest.mark.parametrize("layout", ["tsne", "graph"])
def test_a_layout_moves_all_but_pinned_and_dragged_landmarks(workspace, send, layout):
    ids = workspace.edit.ids.tolist()
    send("pin_landmarks", ids=[ids[1]])
    send("set_training", layout_running=True, layout=layout)
    send("move_landmarks", ids=[ids[2]], positions=[[30.0, 30.0]], dragging=True)
    before = workspace.edit.positions
    workspace.run_training_step()
    assert np.flatnonzero((workspace.edit.positions == before).all(axis=1)).tolist() == [1, 2]


def test_the_graph_has_more_edges_with_more_neighbors(session, send):
    send("set_style", edges=True)
    edges = StateSerializer(session).serialize()["edges"]
    send("set_training", graph_neighbors=10)
    assert set(map(tuple, edges)) < set(map(tuple, StateSerializer(session).serialize()["edges"]))


def test_a_population_keeps_its_rows_at_any_number_of_clusters(workspace, send):
    send("select_groups", groups=[2])
    selected = workspace.selection.mask
    send("name_selection", name=" Mine ")
    for n_clusters in (1, 12):
        send("set_cut", n_clusters=n_clusters)
        assert_array_equal(get_row_names(workspace) == "Mine", selected)


@pytest.mark.parametrize("has_references", [False, True])
def test_a_named_lasso_keeps_its_rows_through_map_edits_and_finds_its_region_in_new_data(
    workspace, send, table, has_references
):
    if not has_references:
        send("set_projection", boost=2.0)
    atlas, xy = workspace.edit.to_atlas(), workspace.project_all().xy
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    low, high = np.median(xy[:1000], axis=0) + 0.001, xy[:1000].max(axis=0) + 0.1
    send("select_polygon", vertices=(low + corners * (high - low)).tolist())
    send("name_selection", name="Corner")
    expected = ((xy > low) & (xy < high)).all(axis=1)
    assert 50 < expected.sum() < 600

    ids = workspace.edit.ids.tolist()
    new_rows = table.iloc[:, :5] + np.random.default_rng(1).normal(0, 0.5, (3000, 5))
    new_xy = atlas.transform(new_rows)
    for command, values in [
        ("set_cut", {"n_clusters": 8}),
        ("move_landmarks", {"ids": ids[::2], "positions": [[9.0, 9.0]] * 24}),
        ("remove_landmarks", {"ids": ids[:9]}),
        ("scatter_landmarks", {"n_landmarks": 12}),
    ]:
        send(command, **values)
        assert_array_equal(get_row_names(workspace) == "Corner", expected)
        assert_saved_atlas_matches_screen(workspace, table)
    populations = workspace.edit.to_atlas().annotate(new_rows)["population"]
    assert_array_equal(populations == "Corner", ((new_xy > low) & (new_xy < high)).all(axis=1))
    with pytest.raises(InputError, match="named by lasso"):
        send("set_column", name="beta", weight=2)
    send("set_name", populations=["Corner"], name="")
    assert workspace.edit.state.populations == ()


def test_a_lasso_in_the_plot_within_a_cluster_is_named_row_by_row(
    session, workspace, send, table, files, atlas
):
    send("select_groups", groups=[0, 1])
    send(
        "select_polygon",
        view="plot",
        vertices=[[-1, -1], [2, -1], [2, 0.2], [-1, 0.2]],
        mode="remove",
    )
    selected = workspace.selection.mask
    assert selected.sum() % 1000
    send("name_selection", name="Upper")
    assert_saved_atlas_matches_screen(workspace, table)
    workspace.autosave()
    assert_array_equal(get_row_names(start_session(files, atlas).workspace) == "Upper", selected)


def test_names_given_in_nested_sub_maps_reach_the_first_map(
    session, workspace, send, name_cluster, table
):
    expected = np.full(3000, "", object)
    for name in ("Outer", "Inner"):
        send("select_groups", groups=[0])
        send("map_selection")
        child = session.workspace
        send("set_cut", n_clusters=3)
        name_cluster(session, 0, name)
        send("select_polygon", vertices=[[-999, -999], [999, -999], [999, 999]])
        send("name_selection", name=f"{name} lasso")
        names = get_row_names(child)
        expected[child.loaded.subset_rows[names != ""]] = names[names != ""]
    send("close_workspace")
    assert "Inner lasso" in send("close_workspace")["notice"]
    assert len(set(expected)) == 5
    assert_array_equal(get_row_names(workspace), expected)
    assert_saved_atlas_matches_screen(workspace, table)


def test_a_changed_column_moves_the_landmarks_in_that_column_alone(session, workspace, send, atlas):
    send("set_column", name="beta", transform="asinh", parameters=[2.0])
    landmarks = workspace.edit.index.landmarks
    assert_array_equal(np.delete(landmarks, 1, axis=1), np.delete(atlas.landmarks_, 1, axis=1))
    assert np.corrcoef(landmarks[:, 1], atlas.landmarks_[:, 1])[0, 1] > 0.95
    send("inspect_column", name="beta")
    column = StateSerializer(session).serialize()["column"]
    assert column["parameters"] == (2.0,)
    assert sum(column["histogram"]) == workspace.data.row_count


def test_a_column_outside_the_map_changes_nothing_and_settings_set_back_restore_it(table):
    preprocessor = somscape.Preprocessor(exclude="delta", scale=True)
    atlas = somscape.Atlas(48, 9, preprocessor=preprocessor).fit(table[::2])
    session, expected = start_session(table, atlas), atlas.annotate(table)
    request_sequences = [
        [("set_column", {"name": "delta", "transform": "asinh", "parameters": [7.0]})],
        [("set_column", {"name": "beta", "transform": name}) for name in ("asinh", "none")],
        [("set_column", {"name": "beta", "weight": weight}) for weight in (3, 0.2, 1)],
        [("set_column", {"name": "alpha", "used": used}) for used in (False, True)],
        [("set_cut", {"n_clusters": count}) for count in (2, 20, 9)],
    ]
    for requests in request_sequences:
        for command, values in requests:
            run_command(session, command, values)
        edited = session.workspace.edit.to_atlas()
        pd.testing.assert_frame_equal(edited.annotate(table), expected, check_exact=True)
    assert str(edited.preprocessor_.transforms_["delta"]) == "asinh(7)"


def test_a_column_can_leave_the_map(workspace, send, table):
    send("set_column", name="delta", used=False)
    assert_saved_atlas_matches_screen(workspace, table.drop(columns="delta"))


def make_edge_cases():
    rng = np.random.default_rng(0)
    sparse = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc"))
    sparse.iloc[::7, 0], sparse.iloc[3, 1] = np.nan, np.inf
    return {
        "one row": np.ones((1, 3)),
        "equal rows": np.ones((50, 3)),
        "one column": rng.normal(size=(200, 1)),
        "binary": rng.integers(2, size=(200, 4)),
        "missing": sparse.assign(empty=np.nan, time=pd.Timestamp(0), note=[None, "x", ""] * 100),
    }


@pytest.mark.parametrize("name", make_edge_cases())
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_edge_cases_can_be_shown_and_edited(name, metric):
    data = make_edge_cases()[name]
    session = start_session(data, somscape.Atlas(metric=metric))
    workspace, serializer = session.workspace, StateSerializer(session)
    viewport = ClientViewport(x=0, y=0, x_scale=5, y_scale=9, width=50, height=50)
    requests = [
        *(("set_style", {"by": by}) for by in ("density", "novelty", "difference", "column")),
        *(("set_style", {"column": c["name"]}) for c in serializer.serialize()["data"]["columns"]),
        *(("inspect_column", {"name": column}) for column in workspace.data.numeric_columns),
        *(("set_pane", {"name": "plot", "x": column}) for column in workspace.data.numeric_columns),
        ("set_style", {"edges": True}),
        ("set_pane", {"name": "table"}),
        ("select_text", {"query": "x"}),
        ("select_groups", {"groups": [0]}),
        ("set_pane", {"name": "heatmap"}),
        ("add_landmark", {"position": [0, 0]}),
        ("set_column", {"name": workspace.inspected_column, "weight": 2}),
        ("describe_nearest_row", {"position": [0, 0], "radii": [1e6, 1e6]}),
        ("set_training", {"running": True, "layout_running": True}),
    ]
    for command, values in requests:
        messages = [run_command(session, command, values), serializer.serialize()]
        view = "plot" if workspace.pane.name == "plot" else "map"
        messages.append(render_frame(DotRenderer(), workspace, view, viewport, final=True)[0])
        json.dumps(messages, allow_nan=False)
    workspace.run_training_step()
    run_command(session, "set_training", {"running": False})
    assert_saved_atlas_matches_screen(workspace, data)


def test_only_two_dimensional_atlases_are_accepted(table):
    with pytest.raises(InputError, match="maps of 2 dimensions"):
        somscape.explore(table, somscape.Atlas(n_landmarks=9, n_components=3), browser=False)
    with pytest.raises(InputError, match="needs an Atlas"):
        somscape.explore(table, somscape.SOM(), browser=False)
