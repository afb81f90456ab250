import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path
from numpy.testing import assert_array_equal

import somscape
from somscape import InputError
from somscape._base.polygons import find_points_in_polygon
from somscape.explorer.launch import start_session
from somscape.explorer.row_details import describe_row
from somscape.explorer.selection import compute_cliffs_delta, rank_columns


@pytest.mark.parametrize("n_vertices", [3, 12, 500])
def test_points_in_a_polygon_match_matplotlib(n_vertices):
    rng = np.random.default_rng(n_vertices)
    angles = np.sort(rng.uniform(0, 2 * np.pi, n_vertices))
    vertices = rng.uniform(0.3, 2, (n_vertices, 1)) * np.c_[np.cos(angles), np.sin(angles)]
    xy = rng.normal(size=(20_000, 2)).astype(np.float32)
    xy[0] = np.nan
    assert_array_equal(find_points_in_polygon(xy, vertices), Path(vertices).contains_points(xy))


def test_cliffs_delta_counts_every_pair_with_ties():
    rng = np.random.default_rng(0)
    a, b = rng.integers(2, 9, 40), np.sort(rng.integers(0, 7, 55))
    assert compute_cliffs_delta(a, b) == pytest.approx(np.sign(a[:, None] - b).mean())


def test_selections_are_replaced_joined_and_subtracted(workspace, send):
    send("set_style", by="column", column="kind")  # Its legend: <b>two</b>, one, three.
    send("select_category", category=1)
    send("select_category", category=0, mode="add")
    send("set_style", by="sample")
    send("select_category", category=0, mode="remove")
    assert_array_equal(np.flatnonzero(workspace.selection.mask), np.arange(1500, 2000))
    send("select_polygon", vertices=[[900, 900], [901, 900], [900, 901]])
    assert workspace.selection is None


@pytest.mark.parametrize("rows", [slice(1000, 2000), slice(1000, 1005)])
def test_the_column_that_separates_the_selection_ranks_first(workspace, table, rows):
    mask = np.zeros(len(table), bool)
    mask[rows] = True
    first = rank_columns(workspace.edit.features, mask)[0]
    assert first["name"] == "beta"
    assert first["medians"][0] == pytest.approx(table["beta"][mask].median())


def test_rows_given_by_index_are_named_only_if_they_fill_half_a_landmark(workspace, send):
    workspace.select_rows(np.arange(3000) == 5)
    with pytest.raises(InputError, match="less than half of any landmark's"):
        send("name_selection", name="Tiny")


def test_hovering_describes_the_row_under_the_pointer(workspace, send, table):
    position = workspace.project_all().xy[1600].tolist()
    row = send("describe_nearest_row", position=position, radii=[0.1, 0.1])
    assert (row["sample"], row["row"]) == ("right", 100)
    assert dict(row["texts"] + row["values"]) == pytest.approx(table.iloc[1600].to_dict())
    assert send("describe_nearest_row", position=[900, 900], radii=[1, 1]) is None


def test_a_row_s_description_omits_embedding_dimensions():
    vectors = np.random.default_rng(0).normal(size=(100, 64)).astype(np.float32)
    data = pd.DataFrame({"text": ["long " * 99] * 100, "vector": list(vectors)})
    workspace = start_session(data, somscape.Atlas(n_landmarks=8)).workspace
    workspace.project_all()
    row = describe_row(workspace, 3)
    assert (dict(row["texts"]), row["values"]) == ({"text": "long " * 99}, [])


def test_python_reads_and_sets_the_selection(explorer, table):
    assert explorer.selection.size == 0
    explorer.select(table["kind"] == "three")
    assert_array_equal(explorer.selection, np.arange(2000, 3000))
    with pytest.raises(InputError, match="among 3,000 rows"):
        explorer.select([3000])
    explorer.select([7, 3])
    explorer.close()
    assert explorer.selection.tolist() == [3, 7]
