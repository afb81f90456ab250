import subprocess
import sys

import flowio
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from somscape.io.fcs.writer import write_fcs


def test_rows_keep_their_values_and_agree_with_the_model(study, all_rows):
    rows, atlas = all_rows(study.mapped), somscape.load(study.mapped / "atlas.somscape")
    inputs = pd.concat(map(pd.read_csv, sorted(study.files)), ignore_index=True)
    pd.testing.assert_frame_equal(rows[inputs.columns], inputs)
    expected = atlas.annotate(inputs)
    pd.testing.assert_frame_equal(rows[expected.columns], expected, check_dtype=False, atol=1e-4)


def test_the_command_fits_what_python_fits(study):
    atlas = somscape.Atlas(40, 3).fit(somscape.read(study.files))
    assert_array_equal(somscape.load(study.mapped / "atlas.somscape").landmarks_, atlas.landmarks_)


def test_tables_agree_with_the_rows(study, all_rows):
    rows, columns = all_rows(study.mapped), list("abcd")
    clusters = pd.read_csv(study.mapped / "clusters.csv", index_col="cluster")
    by_cluster = rows.groupby("cluster")
    assert_array_equal(clusters["size"], by_cluster.size())
    assert_array_equal(clusters["novel"], (rows.novelty > 1).groupby(rows.cluster).sum())
    assert_allclose(clusters[columns], by_cluster[columns].median(), rtol=1e-6)
    assert "a high" in clusters.suggested_name[1]

    abundance = pd.read_csv(study.mapped / "abundance.csv", index_col="sample")
    assert_array_equal(abundance.sort_index(), pd.crosstab(rows["sample"], rows.cluster))

    medians = pd.read_csv(study.mapped / "medians.csv").set_index(["sample", "cluster", "column"])
    expected = rows.melt(["sample", "cluster"], columns).groupby(["sample", "cluster", "variable"])
    assert_allclose(medians.sort_index(), expected.value.agg(["size", "median"]), rtol=1e-6)

    distances = pd.read_csv(study.mapped / "distances.csv", index_col=0)
    assert list(distances) == list(distances.index) == [path.stem for path in study.files]
    assert_array_equal(distances, distances.T)
    assert pd.read_csv(study.mapped / "noise.csv", index_col=0).iloc[0, 1] > 0


def test_run_json_says_what_was_done(study, record, contents):
    said = record(study.mapped)
    assert said["columns"] == list("abcd")
    assert list(said["left_out"]) == ["code"]
    assert said["settings"]["landmarks"] == "40"
    assert said["rows"] == sum(entry["rows"] for entry in said["inputs"]) == 3900
    assert {"fit", "rows", "report"} <= said["seconds"].keys()
    assert set(said["outputs"]) == contents(study.mapped).keys() - {"rows"}


def test_any_number_of_threads_gives_the_same_bytes(study, run, tmp_path, contents):
    run("map", *study.files, "--samples", study.sheet, "-o", tmp_path, *study.quick, "-j", 3)
    again, first = contents(tmp_path), contents(study.mapped)
    assert [name for name in first if first[name] != again[name]] == ["run.json"]


def test_rows_that_cannot_be_placed_stay_and_are_counted(study, run, tmp_path, all_rows, record):
    table = pd.read_csv(study.files[0])
    table.loc[[3, 7], "a"] = [np.nan, np.inf]
    table.to_csv(tmp_path / "gaps.csv", index=False)
    table.assign(b=np.nan)[:5].fillna({"b": np.inf}).to_csv(tmp_path / "lost.csv", index=False)
    table[:1].to_csv(tmp_path / "one.csv", index=False)

    said = run("apply", study.mapped, *sorted(tmp_path.glob("*.csv")), "-o", tmp_path / "out").err

    assert "6 of 306 rows have a missing or infinite value" in said
    assert "Missing values are imputed in 1 row" in said
    rows = all_rows(tmp_path / "out")
    assert list(rows.index[rows.cluster == -1]) == [7, *range(300, 305)]
    assert list(rows.index[rows.n_missing > 0]) == [3, 303]
    assert rows.map_x[rows.cluster == -1].isna().all()
    assert [entry["unplaced"] for entry in record(tmp_path / "out")["inputs"]] == [1, 5, 0]


def test_apply_names_novel_files_and_their_columns(study, run, tmp_path):
    pd.read_csv(study.files[0]).eval("c = c - 9")[list("dcba")].to_csv(
        tmp_path / "odd.csv", index=False
    )
    said = run("apply", study.mapped, tmp_path / "odd.csv", study.files[1], "-o", tmp_path / "out")
    [warning] = [line for line in said.err.splitlines() if "novel rows" in line]
    assert "odd has many novel rows" in warning
    assert "most in c (" in warning
    name = f"rows/{study.files[1].name}"
    assert (tmp_path / "out" / name).read_bytes() == (study.mapped / name).read_bytes()


def test_clusters_that_follow_samples_are_pointed_out(study, run, tmp_path, record):
    for barcode, path in enumerate(study.files[:3]):
        pd.read_csv(path).eval(f"d = d + {40 * barcode}").to_csv(tmp_path / path.name, index=False)
    said = run("map", tmp_path, "-o", tmp_path / "out", *study.quick, "--scale", "none").err
    assert "follow the samples, which differ most in d" in said
    assert record(study.mapped)["warnings"] == []


def test_apply_reads_files_as_map_did(run, tmp_path, record):
    values = np.random.default_rng(0).lognormal(5, 1, (400, 2)).astype(np.float32)
    spillover = {"$SPILLOVER": "2,FL1-A,FL2-A,1,0.4,0,1"}
    write_fcs(tmp_path / "tube.fcs", values, ["FL1-A", "FL2-A"], ["CD3", "CD4"], spillover)
    options = ["--no-compensate", "--cofactor", "cd4=7", "--cofactor", 50, "--landmarks", 20]
    run("map", tmp_path / "tube.fcs", "-o", tmp_path / "first", *options, "--clusters", 1)
    run(
        "apply", tmp_path / "first/atlas.somscape", tmp_path / "tube.fcs", "-o", tmp_path / "second"
    )

    medians = pd.read_csv(tmp_path / "second/clusters.csv")[["CD3", "CD4"]]
    assert_allclose(medians.iloc[0], np.median(np.arcsinh(values / [50, 7]), axis=0), rtol=1e-5)
    assert flowio.FlowData(str(tmp_path / "second/rows/tube.fcs")).event_count == 400


def test_options_reach_the_atlas_and_the_outputs(study, run, tmp_path):
    run(
        *("map", study.files[0], "-o", tmp_path, "--columns", "a,b", "--columns", "c"),
        *("--exclude", "B", "--transform", "a=asinh(2)", "--metric", "cosine", "--seed", 4),
        *("--method", "SOM", "--landmarks", 16, "--clusters", 2, "--format", "parquet"),
        *("--figure", "pdf,svg", "--title", "My $heading$"),
    )
    atlas = somscape.load(tmp_path / "atlas.somscape")
    assert atlas.preprocessor_.columns_ == ("a", "c")
    assert atlas.preprocessor_.transforms_["a"].parameters == (2,)
    assert (atlas.metric, atlas.layout_, atlas.random_state) == ("cosine", "grid", 4)
    assert pd.read_parquet(tmp_path / "rows/s0_before.parquet").cluster.nunique() == 2
    assert (tmp_path / "map.pdf").read_bytes().startswith(b"%PDF")
    assert "My $heading$" in (tmp_path / "map.svg").read_text()


@pytest.mark.parametrize("n_components", [1, 3])
def test_an_atlas_of_an_array_in_other_dimensions_is_applied(n_components, run, tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 3))
    somscape.Atlas(20, 2, n_components=n_components).fit(X).save(tmp_path / "model")
    np.save(tmp_path / "X.npy", X)
    run("apply", tmp_path / "model", tmp_path / "X.npy", "-o", tmp_path / "out", "--format", "csv")
    assert pd.read_csv(tmp_path / "out/rows/X.csv").filter(like="map_").shape == (300, n_components)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--clusters", "many"], "--clusters takes a whole number"),
        (["--landmarks", "99999"], "landmarks"),
        (["--cofactor", "a=wide"], "--cofactor takes a number"),
        (["--columns", "aa"], "No column matches 'aa'"),
        (["--figure", "gif"], "--figure takes pdf or svg"),
        (["--panel", "absent.csv"], "absent.csv"),
        (["--jobs", "0"], "number of threads"),
        (["absent.fcs"], "absent.fcs"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(options, message, study, run, tmp_path):
    printed = run("map", study.files[0], "-o", tmp_path / "out", *options, status=2)
    assert pd.Series(printed.err.splitlines()).str.contains(f"^Error: .*{message}").tolist() == [
        True
    ]
    assert not (tmp_path / "out").exists()


def test_inspect_shows_what_map_would_do(run, tmp_path):
    values = np.random.default_rng(0).lognormal(3, 1, (50, 3)).astype(np.float32)
    keywords = {"$CYT": "CyTOF\x1b[2J"}
    write_fcs(
        tmp_path / "a.fcs", values, ["Time", "Er170Di", "Nd145Di"], ["", "CD3", "CD4"], keywords
    )
    lines = [" ".join(line.split()) for line in run("inspect", tmp_path / "a.fcs").out.splitlines()]
    assert lines[0] == "a: 50 rows, 3 columns, fcs"
    assert "Time no: time none" in lines
    assert any(line.startswith("Er170Di CD3 yes asinh(5") for line in lines)
    assert r"$CYT CyTOF\x1b[2J" in lines


def test_help_loads_no_numerical_library():
    script = "import sys, somscape.cli.app; print({'numpy', 'numba', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_demo_finds_what_it_simulated(run, tmp_path, record):
    assert "Simulating" in run("demo", "-o", tmp_path).err
    assert record(tmp_path)["comparison"]["p_value"] == 2 / 256
    effects = pd.read_csv(tmp_path / "differential.csv").query("q < 0.05").head(3)
    assert list(zip(effects.population, effects.measure, strict=True)) == [
        ("B", "pS6"),
        ("T/regulatory", "pSTAT5"),
        ("classical monocytes", "abundance"),
    ]
    assert (effects.q < 0.001).all()
    fractions = pd.read_csv(tmp_path / "populations.csv", index_col="population").share
    assert 0.001 < fractions["plasmacytoid DC"] < 0.003  # The beads would add 0.02.
    inputs = {sample["sample"]: sample["excluded"] for sample in record(tmp_path)["inputs"]}
    assert 570 < inputs.pop("donor3_control")["time_anomaly"] < 700  # The clog has 600 events.
    assert all(excluded.keys() == {"bead", "event_length"} for excluded in inputs.values())

    (tmp_path / "study/samples.csv").write_text("mine")
    assert "would replace" in run("demo", "-o", tmp_path, status=2).err
    assert (tmp_path / "study/samples.csv").read_text() == "mine"


def test_a_missing_extra_is_reported_before_the_fit(run, tmp_path, monkeypatch):
    monkeypatch.setattr("somscape._base.extras.find_spec", lambda module: None)
    monkeypatch.setattr("somscape.Atlas.fit", lambda *_: pytest.fail("Atlas.fit was called."))
    (path := tmp_path / "table.csv").write_text("a,b\n1.5,2.5\n0.5,3.5\n")
    result = run("map", path, "--format", "h5ad", "-o", tmp_path / "out", status=2)
    assert "somscape[anndata]" in result.err
