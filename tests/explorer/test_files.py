import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from somscape import InputError
from somscape.explorer.commands import run_command
from somscape.explorer.launch import start_session


def read_sheet(directory):
    return json.loads((directory / "run.json").read_text())["sample_sheet"]


def test_apply_reproduces_the_edited_map(session, workspace, send, run_cli, files, tmp_path):
    send("move_landmarks", ids=workspace.edit.ids[:1].tolist(), positions=[[20.0, -20.0]])
    send("select_groups", groups=[1])
    send("name_selection", name="Found")
    send("write_export", export_type="atlas", name="mine")
    assert not workspace.is_edited
    atlas_path = session.sandbox.output_directory / "mine.somscape"
    run_cli("apply", atlas_path, *files, "-o", tmp_path / "out")
    rows = pd.concat(pd.read_csv(tmp_path / "out" / "rows" / path.name) for path in files)
    assert_allclose(rows[["map_x", "map_y"]], workspace.project_all().xy, atol=2e-3)
    assert_array_equal(rows["population"] == "Found", workspace.selection.mask)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_rows_are_exported_with_their_results(
    session, workspace, send, name_cluster, table, suffix
):
    name_cluster(session, 0, "=1+1")
    send("select_groups", groups=[0])
    send("write_export", export_type="rows", name=f"all.{suffix}")
    send("write_export", export_type="selection", name=f"selected.{suffix}")
    read, directory = getattr(pd, f"read_{suffix}"), session.sandbox.output_directory
    rows, selected = (read(directory / f"{name}.{suffix}") for name in ("all", "selected"))
    expected = table.join(workspace.edit.to_atlas().annotate(table).drop(columns="population"))
    pd.testing.assert_frame_equal(rows[expected.columns], expected, check_dtype=False)
    assert rows[["sample", "row"]].iloc[1501].tolist() == ["right", 1]
    pd.testing.assert_frame_equal(selected, rows[workspace.selection.mask].reset_index(drop=True))
    assert set(selected["population"]) == {"'=1+1" if suffix == "csv" else "=1+1"}


def test_rows_of_a_nested_sub_map_are_exported_with_their_input_indices(session, send, table):
    session.workspace.select_rows(np.arange(3000) % 2 == 1)
    send("map_selection")
    session.workspace.select_rows(np.arange(1500) >= 1000)
    send("map_selection")
    send("write_export", export_type="rows", name="rows.csv")
    rows = pd.read_csv(session.sandbox.output_directory / "rows.csv")
    assert rows["row"].tolist() == list(range(501, 1500, 2))
    assert_allclose(rows["gamma"], table["gamma"][2001::2])
    assert_allclose(rows[["map_x", "map_y"]], session.workspace.project_all().xy, atol=2e-3)


def test_samples_with_other_columns_and_missing_values_share_one_table(table, atlas, tmp_path):
    incomplete = table[:10].assign(alpha=[np.inf, *table["alpha"][1:10]], tags=[["a", "b"]] * 10)
    session = start_session({"complete": table[10:20], "other": incomplete}, atlas, output=tmp_path)
    run_command(session, "write_export", {"export_type": "rows", "name": "all.csv"})
    rows = pd.read_csv(tmp_path / "all.csv")
    assert rows["tags"].notna().tolist() == [False] * 10 + [True] * 10
    assert rows.index[rows["map_x"].isna() & (rows["cluster"] == -1)].tolist() == [10]


def test_landmarks_are_exported_in_the_units_of_the_input(session, workspace, send, table):
    send("write_export", export_type="landmarks", name="landmarks.csv")
    landmarks = pd.read_csv(session.sandbox.output_directory / "landmarks.csv")
    assert_allclose(landmarks[["map_x", "map_y"]], workspace.edit.positions)
    mean = np.average(landmarks["alpha"], weights=landmarks["rows"])
    assert mean == pytest.approx(table["alpha"].mean(), abs=0.1)


@pytest.mark.parametrize("delete_inputs", [False, True])
def test_a_results_directory_is_opened_updated_and_copied(
    files, results, name_cluster, delete_inputs
):
    for path in files if delete_inputs else []:
        path.unlink()
    session = start_session(results)
    assert session.workspace.data.get_categories("side").labels == ["L", "R"]
    name_cluster(session, 0, "Named")
    session.workspace.autosave()
    run_command(session, "write_export", {"export_type": "update"})
    assert not list(results.glob("explorer-edits-*"))
    run_command(session, "write_export", {"export_type": "results", "name": "copy"})
    for directory in (results, session.sandbox.output_directory / "copy"):
        assert somscape.load(directory / "atlas.somscape").populations_ == ("Named",)
        assert read_sheet(directory)["side"] == ["L", "R"]


@pytest.mark.parametrize("restart", [False, True])
def test_an_update_keeps_the_sheet_and_the_names_that_label_gave_meanwhile(
    results, name_cluster, run_cli, tmp_path, restart
):
    sheet, names = tmp_path / "doses.csv", tmp_path / "names.csv"
    sheet.write_text("file,dose\nleft.csv,1\nright.csv,2\n")
    names.write_text("cluster,population\n0,Overruled\n1,From label\n")
    session = start_session(results, samples=sheet)
    name_cluster(session, 0, "From explorer")
    edit = session.workspace.edit
    run_command(
        session, "duplicate_landmarks", {"ids": edit.ids[edit.state.clusters == 1].tolist()}
    )
    session.workspace.autosave()
    run_cli("label", results, names)
    if restart:
        session = start_session(results, samples=sheet)
    notice = run_command(session, "write_export", {"export_type": "update"})["notice"]
    assert "Overruled" in notice + session.workspace.notice
    updated = somscape.load(results / "atlas.somscape")
    assert updated.cluster_names_ == ("From explorer", "From label", "")
    assert read_sheet(results)["dose"] == ["1", "2"]


def test_an_update_does_not_erase_a_newer_map(results, files, name_cluster, run_cli):
    session = start_session(results)
    name_cluster(session, 0, "Old")
    run_cli("map", *files, "--landmarks", 20, "-o", results)
    with pytest.raises(InputError, match="Another run has changed"):
        run_command(session, "write_export", {"export_type": "update"})


def test_edits_of_files_are_restored_until_they_are_undone(
    session, send, files, atlas, name_cluster
):
    name_cluster(session, 0, "Kept")
    send("pin_landmarks", ids=session.workspace.edit.ids[[4]].tolist())
    session.workspace.autosave()
    restarted = start_session(files, atlas)
    assert restarted.workspace.edit.atlas.populations_ == ("Kept",)
    assert np.flatnonzero(restarted.workspace.edit.pinned).tolist() == [4]
    run_command(restarted, "undo", {})
    restarted.workspace.autosave()
    assert start_session(files, atlas).workspace.edit.atlas.populations_ == ()


def test_files_and_atlases_are_opened_and_replaced_edits_are_saved(session, send, name_cluster):
    listed = send("list_directory")["files"]
    assert [entry["name"] for entry in listed] == ["left.csv", "right.csv"]
    send("open_files", paths=[listed[0]["path"]])
    assert session.workspace.data.row_count == 1500
    name_cluster(session, 0, "Earlier")
    assert "edited.somscape" in send("close_workspace")["notice"]
    send("open_files", paths=["somscape-exports/edited.somscape"])
    send("open_files", paths=["right.csv"], keep_map=True)
    workspace = session.workspace
    assert (workspace.data.samples, workspace.edit.atlas.populations_) == (("right",), ("Earlier",))


def test_a_file_that_cannot_be_opened_changes_nothing(
    session, workspace, send, files, name_cluster
):
    (files[0].parent / "other.csv").write_text("p,q\n1,2\n3,4\n")
    name_cluster(session, 0, "Kept")
    with pytest.raises(InputError, match="alpha"):
        send("open_files", paths=["other.csv"], keep_map=True)
    assert session.workspace is workspace
    assert workspace.is_edited


def test_nothing_is_read_outside_the_sandbox(send, files, tmp_path):
    outside = tmp_path / "outside.csv"
    outside.write_bytes(files[0].read_bytes())
    (files[0].parent / "link.csv").symlink_to(outside)
    (files[0].parent / "up").symlink_to(tmp_path)
    for path in (str(outside), "../outside.csv", "link.csv", "up/outside.csv", "a\0b"):
        with pytest.raises(InputError, match="outside the folders"):
            send("open_files", paths=[path])
    with pytest.raises(InputError, match="outside the folders"):
        send("list_directory", directory="..")
    listing = send("list_directory")
    assert (listing["directories"], len(listing["files"])) == ([], 2)


def test_nothing_is_written_outside_the_sandbox_or_over_a_file(session, send, tmp_path):
    directory = session.sandbox.output_directory
    send("write_export", export_type="landmarks", name="taken.csv")
    (directory / "link.csv").symlink_to(tmp_path / "target.csv")
    before = sorted(tmp_path.rglob("*"))
    for name in ("../up.csv", str(tmp_path / "abs.csv"), "a\\b.csv", "taken.csv", "link.csv", "x"):
        with pytest.raises(InputError):
            send("write_export", export_type="rows", name=name)
    assert sorted(tmp_path.rglob("*")) == before

    directory.rename(tmp_path / "moved")
    directory.symlink_to(tmp_path / "moved")
    with pytest.raises(InputError, match="leads outside"):
        send("write_export", export_type="rows", name="new.csv")


def test_a_real_study_can_be_transformed_and_compared(data_dir, tmp_path):
    files = sorted((data_dir / "study" / "bodenmiller_bcrxl").glob("*.fcs"))[:2]
    session = start_session(files, somscape.Atlas(n_landmarks=64), output=tmp_path)
    names = session.workspace.edit.features.names
    run_command(
        session, "set_column", {"name": names[0], "transform": "asinh", "parameters": [20.0]}
    )
    run_command(session, "set_style", {"by": "difference"})
    edited = session.workspace.edit.to_atlas()
    assert edited.preprocessor_.columns_ == names
    assert_array_equal(edited.transform(somscape.read(files)), session.workspace.project_all().xy)


def test_a_table_that_is_split_into_samples_keeps_its_row_indices(table, atlas, tmp_path):
    shuffled, path = table.sample(frac=1, random_state=0), tmp_path / "table.csv"
    shuffled.assign(note="é").to_csv(path, index=False, encoding="cp1252")
    options = {"sample_column": "kind", "encoding": "cp1252"}
    session = start_session([path], atlas, read_options=options)
    assert session.workspace.data.sample_sizes.tolist() == [1000] * 3

    with somscape.explore(session.workspace.loaded.dataset, atlas, browser=False) as explorer:
        explorer.select(shuffled["kind"] == "three")
        workspace = explorer._engine.call(lambda session: session.workspace)
        labels = workspace.data.get_categories("kind")
        assert {labels.labels[code] for code in labels.codes[workspace.selection.mask]} == {"three"}
        assert_array_equal(explorer.selection, np.flatnonzero(shuffled["kind"] == "three"))
