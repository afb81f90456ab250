"""What a sub-map inherits from its parent's pipeline."""

import numpy as np
from numpy.testing import assert_array_equal

import somscape
from somscape.estimators.batch_design import attach_batches
from somscape.explorer.commands import run_command
from somscape.explorer.launch import start_session


def test_a_sub_map_keeps_the_correction_and_excludes_other_rows(table, tmp_path):
    table = table.drop(columns="kind").assign(day=np.tile(["first", "second"], 1500))
    table.loc[table.day == "second", "delta"] += 3
    atlas = somscape.Atlas(48, 3, n_references=0).fit(table, batches="day")
    session = start_session(attach_batches(somscape.read(table), "day"), atlas)
    for _ in range(2):
        run_command(session, "select_groups", {"groups": [0]})
        run_command(session, "map_selection", {})

    child, rows = session.workspace.edit.to_atlas(), session.workspace.loaded.subset_rows
    assert child._correction is atlas._correction
    child.save(tmp_path / "child.somscape")
    landmarks = somscape.load(tmp_path / "child.somscape").annotate(table).landmark.to_numpy()
    assert_array_equal(np.flatnonzero(landmarks >= 0), rows)
    assert_array_equal(landmarks[rows], session.workspace.project_all().landmark)
