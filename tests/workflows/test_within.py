"""`map --within` and `Atlas.fit_within`."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import somscape

CHILD_OPTIONS = ("--landmarks", 20, "--clusters", 2, "--references", 0)


@pytest.fixture(scope="module")
def table():
    centers = np.array([[0, 0, 0], [0, 8, 0], [40, 0, 0], [0, 0, 40]]).repeat(200, axis=0)
    noise = np.random.default_rng(0).normal(size=centers.shape)
    return pd.DataFrame(centers + noise, columns=list("abc"))


@pytest.fixture(scope="module")
def parent(table):
    atlas = somscape.Atlas(40, 4, preprocessor=None, n_references=200).fit(table)
    return atlas.label(dict(zip(atlas.labels_[::200], ["T/CD4", "T/CD8", "B", ""], strict=True)))


def reload_atlas(atlas):
    atlas.save(file := io.BytesIO())
    return somscape.load(file)


def test_a_query_selects_by_name_ancestor_or_cluster(parent, table):
    unnamed = int(parent.labels_[-1])
    for query, blocks in [("t", [0, 1]), ("T/CD8", [1]), (["B", unnamed], [2, 3])]:
        child = parent.fit_within(table, query, n_landmarks=10, n_references=0)
        assert_array_equal(child.labels_ >= 0, np.isin(np.arange(800) // 200, blocks))
    for query in ("CD4", "", 4, -1, 1.0, None):
        with pytest.raises(somscape.InputError, match="clusters 0 to 3, and the populations"):
            parent.fit_within(table, query)


def test_saved_levels_nest(parent, table):
    child = reload_atlas(parent.fit_within(table, "T", n_clusters=2, n_references=0))
    assert child._pipeline.filters[0].state.references is None
    cluster = int(child.predict(table[:1])[0])
    only_b = somscape.Preprocessor(columns=["b"])
    grandchild = reload_atlas(child.fit_within(table, cluster, preprocessor=only_b))

    new_rows = table + 0.01
    new_rows.loc[0, "a"] = np.inf
    reasons = grandchild.annotate(new_rows)["excluded"].astype(object).fillna("")
    assert reasons.tolist() == ["missing_value"] + [""] * 199 + ["outside_parent"] * 600
    assert_array_equal(grandchild.predict(table.to_numpy()), grandchild.predict(table))


def test_names_of_single_rows_select_those_rows(parent, table):
    by_row = parent.fit_labels(table, np.where(table.a > 0, "Right", "Left"))
    table = table.copy()
    table.loc[0, "a"] = np.inf
    for atlas in (by_row, by_row.label({0: "Right"})):
        child = reload_atlas(atlas.fit_within(table, "Right", n_landmarks=10, n_references=0))
        results = child.annotate(table)
        assert_array_equal(results.cluster >= 0, atlas.annotate(table).population == "Right")
        assert results.excluded[0] == "missing_value"


def test_the_command_inherits_the_study(run, study, results, tmp_path, all_rows, record):
    names, child = tmp_path / "names.csv", tmp_path / "child"
    names.write_text("cluster,population\n0,Cells\n2,Cells\n")
    run("label", results, names)
    run("map", results, "--within", "cells", "-o", child, *CHILD_OPTIONS)

    parent_rows, rows = all_rows(results), all_rows(child)
    is_inside = parent_rows.population == "Cells"
    assert_array_equal(rows.cluster >= 0, is_inside)
    assert set(rows.excluded[~is_inside]) == {"outside_parent"}
    assert record(child)["sample_sheet"] == record(results)["sample_sheet"]
    long_table = pd.read_csv(child / "sample_populations.csv")
    sizes = is_inside.groupby(parent_rows["sample"]).agg(["sum", "size"]).loc[long_table["sample"]]
    assert_allclose(long_table.percent_of_parent, 100 * long_table["count"] / sizes["sum"].values)
    assert_allclose(long_table.percent_of_total, 100 * long_table["count"] / sizes["size"].values)
    assert set(long_table.parent) == {"Cells"}

    names.write_text("cluster,population\n1,Responders\n")
    run("label", child, names)
    run("compare", child, "--group", "phase", "--pair", "subject")
    top = pd.read_csv(child / "differential.csv").iloc[0]
    assert (top.population, top.measure) == ("Responders", "d")

    expected = all_rows(child)
    shutil.rmtree(results)
    run("apply", child, *study.files, "-o", tmp_path / "applied")
    pd.testing.assert_frame_equal(all_rows(tmp_path / "applied"), expected)


def test_column_options_apply_to_the_child_alone(run, study, tmp_path, all_rows, record):
    run("map", study.mapped, "--within", 0, "--exclude", "a,b", "-o", tmp_path, *CHILD_OPTIONS)
    assert record(tmp_path)["columns"] == ["c", "d"]
    assert_array_equal(all_rows(tmp_path).cluster >= 0, all_rows(study.mapped).cluster == 0)


def test_a_new_panel_overrides_the_parents_transforms(run, study, tmp_path, record):
    panel, child = tmp_path / "panel.csv", tmp_path / "child"
    panel.write_text("channel,marker_class,transformation\na,type,asinh(2)\nb,type,\n")
    run("map", study.mapped, "--within", 0, "--panel", panel, "-o", child, *CHILD_OPTIONS)
    assert record(child)["columns"] == ["a", "b"]
    assert record(child)["transforms"]["a"].startswith("asinh(2")


def test_invalid_arguments_change_nothing(run, study, results, tmp_path, contents):
    before, output = contents(results), tmp_path / "child"
    for arguments, message in [
        ((results, "-o", results), "must differ"),
        ((results, "--no-compensate", "-o", output), "--no-compensate"),
        ((study.files[0], "-o", output), "is not a results folder"),
        ((results, results, "-o", output), "one results folder"),
    ]:
        assert message in run("map", *arguments, "--within", 0, status=2).err
    assert contents(results) == before
    assert not output.exists()
