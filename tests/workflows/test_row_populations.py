"""Populations that are named row by row reach every table and figure."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import somscape
from somscape import InputError
from somscape.explorer.commands import run_command
from somscape.explorer.launch import start_session
from somscape.gating.gate_set import GateSet
from somscape.gating.shapes import Axis, Rectangle
from somscape.gating.tree import Gate, GateTree
from somscape.workflows.label import label_results
from somscape.workflows.loading import load_summary
from somscape.workflows.study import OutputOptions, map_files

COLUMNS = ["alpha", "beta", "gamma"]


@pytest.fixture
def directory(tmp_path):
    """The results of four samples, each with three separated groups of rows."""
    rng, paths = np.random.default_rng(0), [tmp_path / f"s{i}.csv" for i in range(4)]
    for path in paths:
        group = rng.integers(3, size=500)
        frame = pd.DataFrame(rng.normal(size=(500, 3)) + 12 * np.eye(3)[group], columns=COLUMNS)
        frame.assign(kind=np.array(["A", "B", "C"])[group]).to_csv(path, index=False)
    atlas = somscape.Atlas(n_landmarks=32, n_clusters=3, n_references=0)
    map_files(atlas, somscape.read(paths), OutputOptions(tmp_path / "results"), fit=True)
    return tmp_path / "results"


def assert_tables_match_rows(directory):
    """Check the tables, the summary and `compare` against rows/, and return those rows."""
    paths = sorted((directory / "rows").iterdir())
    rows = pd.concat([pd.read_csv(path).assign(sample=path.stem) for path in paths])
    rows["label"] = rows["population"].fillna(rows["cluster"].astype(str))
    abundance = pd.read_csv(directory / "abundance.csv", index_col="sample")
    expected = pd.crosstab(rows["sample"].values, rows["label"].values)
    assert set(expected) <= set(abundance)
    assert (abundance == expected.reindex(columns=abundance.columns, fill_value=0)).all(axis=None)

    table = pd.read_csv(directory / "populations.csv").set_index(abundance.columns)
    groups = rows.groupby("label")
    table = table.loc[groups.size().index]
    assert (table["size"] == groups.size()).all()
    assert (table["novel"] == groups["novelty"].agg(lambda values: (values > 1).sum())).all()
    assert_allclose(table[COLUMNS], groups[COLUMNS].median(), atol=1e-5)

    summary = load_summary(directory)
    assert (
        np.bincount(summary.plot_populations, minlength=abundance.shape[1]) == abundance.sum()
    ).all()
    for (sample, label), medians in rows.groupby(["sample", "label"])[COLUMNS].median().iterrows():
        index = summary.samples.index(sample), summary.populations.labels.index(label)
        assert_allclose(summary.medians[index], medians, atol=1e-5)
    atlas = somscape.load(directory / "atlas.somscape")
    inputs = sorted(directory.parent.glob("s?.csv"))
    comparison = somscape.compare(inputs, atlas=atlas, groups=["x", "x", "y", "y"])
    assert (comparison.abundance.to_numpy() == abundance.to_numpy()).all()
    figure = atlas.plot(inputs, color="population")
    assert set(rows["population"].dropna()) <= {
        text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))
    }
    return rows


def test_a_named_lasso_is_counted_after_update(directory):
    session = start_session(directory)
    rows = pd.concat(map(pd.read_csv, (directory / "rows").iterdir()))
    x, y = rows.loc[rows["cluster"] == 0, ["map_x", "map_y"]].median()
    vertices = [[x, y], [x + 1e3, y], [x + 1e3, y + 1e3], [x, y + 1e3]]
    run_command(session, "select_polygon", {"vertices": vertices})
    run_command(session, "name_selection", {"name": "Lasso"})
    run_command(session, "write_export", {"export_type": "update"})

    rows = assert_tables_match_rows(directory)
    assert 0 < (rows.loc[rows["cluster"] == 0, "population"] == "Lasso").mean() < 1
    assert "Lasso" in (directory / "report.html").read_text()


@pytest.mark.parametrize("option", ["markers", "from_column", "gates"])
def test_label_names_rows_in_every_output(directory, tmp_path, option):
    values = {"markers": tmp_path / "m.csv", "from_column": "kind", "gates": tmp_path / "g.xml"}
    values["markers"].write_text("population,markers\nA,alpha+\nB,beta+\nC,gamma+\n")
    shapes = [Rectangle((Axis(column),), ((6.0, None),)) for column in COLUMNS]
    GateSet(GateTree(tuple(map(Gate, "ABC", shapes, strict=True)))).save(values["gates"])

    label_results(directory, **{option: values[option]})

    rows = assert_tables_match_rows(directory)
    assert (rows["population"] == rows["kind"]).mean() > 0.995
    assert rows["confidence"].median() > 0.95
    assert set(pd.read_csv(directory / "abundance.csv")) == {"sample", *"ABC", "unassigned"}
    assert "Rows were named" in (directory / "report.html").read_text()


def test_label_erases_cluster_names_only_with_overwrite(directory, tmp_path):
    (names := tmp_path / "names.csv").write_text("cluster,population\n1,Manual\n")
    with pytest.raises(InputError, match="exactly one of"):
        label_results(directory, names, from_column="kind")
    label_results(directory, names)
    with pytest.raises(InputError, match="would erase: Manual"):
        label_results(directory, from_column="kind")
    assert (
        "Manual"
        not in label_results(directory, from_column="kind", overwrite=True).populations.names
    )

    label_results(directory, names)
    names.write_text((directory / "populations.csv").read_text().replace("Manual", "Renamed"))
    label_results(directory, names)
    rows = assert_tables_match_rows(directory)
    assert ((rows["population"] == "Renamed") == (rows["cluster"] == 1)).all()
