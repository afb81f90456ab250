import json
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import somscape
from somscape import InputError
from somscape.gating.gate_set import GateSet, SampleGates
from somscape.gating.shapes import Axis, Boolean, Ellipsoid, Polygon, Rectangle
from somscape.gating.tree import Gate, GateTree
from somscape.preprocessing.transforms import Transform

A, B = Axis("a", Transform("asinh", (5.0,))), Axis("b")
TRIANGLE = ((-2.0, -20.0), (3.0, -10.0), (0.5, 30.0))
TREE = GateTree(
    (
        Gate("high", Rectangle((B,), ((-5.0, None),))),
        Gate("triangle", Polygon((A, B), TRIANGLE), "high"),
        Gate("ring", Ellipsoid((A, B), (0.0, 1.0), ((2.0, 5.0), (5.0, 90.0))), inverted=True),
        Gate("either", Boolean("or", (("high/triangle", False), ("ring", True)))),
    )
)


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.normal(0, 10, (70_000, 2)), columns=["a", "b"])


def test_masks_match_numpy(table):
    table.loc[5, "b"] = np.nan
    points = np.c_[np.arcsinh(table.a / 5), table.b]
    offsets = points - (0, 1)
    in_ellipse = (offsets @ np.linalg.inv([[2, 5], [5, 90]]) * offsets).sum(axis=1) <= 1
    in_triangle = (table.b >= -5) & Path(TRIANGLE).contains_points(points)

    masks = GateSet(TREE).apply(table)

    assert list(masks) == ["high", "high/triangle", "ring", "either"]
    assert_array_equal(masks.T, [table.b >= -5, in_triangle, ~in_ellipse, in_triangle | in_ellipse])


def test_outlines_are_in_input_units():
    assert_array_equal(TREE["high"].shape.get_outline(), [[-5], [np.inf]])
    assert_allclose(TREE["high/triangle"].shape.get_outline()[0], [5 * np.sinh(-2), -20])
    assert_allclose(TREE["ring"].shape.get_outline()[:, 1].max(), 1 + 90**0.5, rtol=1e-3)


def test_edits_follow_dependencies():
    renamed = TREE.rename("high", "b+")
    assert renamed["either"].dependencies == ["b+/triangle", "ring"]
    assert [gate.path for gate in TREE.without("high")] == ["ring"]
    with pytest.raises(InputError, match="depends on itself"):
        TREE.with_gate(Gate("high", Boolean("and", (("either", False),))))
    with pytest.raises(InputError, match="name of its own"):
        TREE.rename("high", "ring")


def test_paths_resolve_by_their_end():
    assert GateSet(TREE).resolve_path("Triangle") == "high/triangle"
    with pytest.raises(InputError, match="nearest are: high/triangle"):
        GateSet(TREE).resolve_path("triangel")


def test_samples_use_their_own_gates(table, caplog):
    own = GateTree((Gate("high", Rectangle((B,), ((7.0, None),))),))
    gates = GateSet(TREE, (SampleGates("One.fcs", "", own),))
    assert GateSet.from_state(json.loads(json.dumps(gates.to_state()))) == gates

    masks = gates.apply({"one": table[:100], "two": table[:100]})

    assert_array_equal(masks["high"], np.r_[table.b[:100] >= 7, table.b[:100] >= -5])
    assert not masks["ring"][:100].any()
    assert "no gates for two" in caplog.text


def test_missing_column_names_the_gate(table):
    with pytest.raises(InputError, match=r"gate '.*' does not fit 'data'.*no numeric column 'a'"):
        GateSet(TREE).apply(table[["b"]])


def test_atlas_fits_inside_a_gate_and_saves_it(table, tmp_path):
    table, gates = table[:3000], GateSet(TREE)
    inside = gates.apply(table)["high/triangle"]
    atlas = clone(somscape.Atlas(16, n_references=0).with_gates(gates, "triangle")).fit(table)
    atlas.save(tmp_path / "model.som")
    loaded = pickle.loads(pickle.dumps(somscape.load(tmp_path / "model.som")))

    assert loaded.gates_ == gates
    assert_array_equal(loaded.predict(table) >= 0, inside)
    assert set(loaded.annotate(table).excluded[~inside]) == {"outside_gate"}
    assert_array_equal(loaded.with_gates(GateSet()).predict(table) >= 0, inside)
    assert_array_equal(loaded.with_gates(gates, "high").predict(table) >= 0, table.b >= -5)
