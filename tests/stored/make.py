"""Store models, results and a `watch` state in the current format, with their outputs.

Run `python -m tests.stored.make` once for a new format version. Older directories never change.
"""

import contextlib
import io
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import somscape
from somscape._base.serialization import FORMAT_VERSION
from somscape.cli.app import main as run_cli
from somscape.io.fcs.writer import write_fcs
from somscape.kernels import RBF, Linear, Offset, Polynomial

STORED_DIRECTORY = Path(__file__).parent
COLUMNS = ["CD3", "CD4", "CD8", "CD19"]
GATING_ML = """<g:Gating-ML xmlns:g="http://www.isac-net.org/std/Gating-ML/v2.0/gating"
 xmlns:d="http://www.isac-net.org/std/Gating-ML/v2.0/datatypes">
<g:RectangleGate g:id="Bright"><g:dimension g:compensation-ref="uncompensated" g:min="20">
<d:fcs-dimension d:name="Er170Di"/></g:dimension></g:RectangleGate></g:Gating-ML>"""
FCS_INPUTS = ["day1.fcs", "day2.fcs", "--samples", "samples.csv"]
#: The inputs and the options of `map` for each step that a pipeline can hold.
PIPELINES = {
    "batch": (FCS_INPUTS, ["--batch", "day"]),
    "gate": (FCS_INPUTS, ["--gates", "gates.xml", "--gate", "Bright"]),
    "quality": (FCS_INPUTS, ["--qc"]),
    "marker_table": (FCS_INPUTS, []),
    "within": (FCS_INPUTS, ["--within", "0"]),
    "table": (["table.csv"], ["--categorical", "plan"]),
}


def run_command(*arguments):
    try:
        run_cli([str(argument) for argument in arguments])
    except SystemExit as error:
        assert not error.code, arguments


def make_rows(n_rows, rng):
    return rng.normal(size=(n_rows, 4)) + 4 * np.eye(4)[rng.integers(3, size=n_rows)]


def make_table(rows):
    return pd.DataFrame(rows, columns=COLUMNS)


def make_batches(rows):
    return np.arange(len(rows)) % 2


def fit_models(rows):
    """Return fitted models by name: each class, and each with its optional parts."""
    preprocessor = somscape.Preprocessor(transformation={"CD3": "asinh(2)"}, scale=True)
    atlas = somscape.Atlas(24, 3, preprocessor=preprocessor).fit(make_table(rows))
    reduced = somscape.Preprocessor(n_components=3)
    models = {
        "atlas": atlas.label({0: "T cells", 1: "B cells"}),
        "atlas_labels": atlas.fit_labels(make_table(rows), np.array(COLUMNS)[rows.argmax(axis=1)]),
        "atlas_reduced": somscape.Atlas(16, 3, preprocessor=reduced, n_references=0).fit(rows),
        "atlas_streamed": somscape.Atlas(16, 3, method="som", metric="cosine").partial_fit(rows),
        "batch_corrector": somscape.BatchCorrector().fit(rows, make_batches(rows)),
        "kmeans": somscape.OnlineKMeans(5).fit(make_table(rows)),
        "som_streamed": somscape.SOM((3, 4)).partial_fit(rows),
        "novelty": somscape.NoveltyDetector(n_landmarks=16).fit(rows),
        "novelty_streamed": somscape.NoveltyDetector("centroid", n_landmarks=16).partial_fit(rows),
        "drift": somscape.DriftDetector(20, 200, lags=1).fit(rows),
        "centroid": somscape.KernelCentroid(RBF(0.05), 0.01, 12),
        "centroid_linear": somscape.KernelCentroid(Linear()),
        "centroid_fixed": somscape.KernelCentroid(
            Offset(Polynomial(0.1, 1, 2)), fixed_dictionary=rows[:6]
        ),
    }
    models["drift"].update(np.r_[rows[:50], rows[:50] + 9])
    for name in "centroid", "centroid_linear", "centroid_fixed":
        models[name].train(rows[:200])
    return models


def compute_outputs(model, rows):
    """Return a model's outputs for `rows`, and those after it has learned from them."""
    if isinstance(model, somscape.KernelCentroid):
        return {"distance": model.distance(rows), "next": model.test_then_train(rows)}
    if isinstance(model, somscape.DriftDetector):
        return {"novelty": model.novelty(rows), "next": model.update(rows), "level": model.level_}
    if isinstance(model, somscape.BatchCorrector):
        return {"transform": model.transform(rows, make_batches(rows))}
    X = make_table(rows) if hasattr(model, "feature_names_in_") else rows
    methods = [name for name in ("predict", "transform", "novelty") if hasattr(model, name)]
    outputs = {name: getattr(model, name)(X) for name in methods}
    if isinstance(model, somscape.Atlas):
        outputs["names"] = np.array(model.cluster_names_)
        if "confidence" in (table := model.annotate(X)):
            outputs["population"] = table["population"].to_numpy(str)
            outputs["confidence"] = table["confidence"].to_numpy()
    if isinstance(model, somscape.OnlineKMeans | somscape.SOM):
        outputs["next"] = model.partial_fit(X).cluster_centers_
    return outputs


def apply_pipeline(model_path, output_directory):
    """Return the results of `apply` on the inputs beside a stored pipeline."""
    with contextlib.chdir(model_path.parent):
        inputs = PIPELINES[model_path.stem][0]
        run_command("apply", model_path, *inputs, "--format", "csv", "-o", output_directory)
    paths = sorted(output_directory.glob("rows/*.csv"))
    return pd.concat(map(pd.read_csv, paths), ignore_index=True).loc[:, "map_x":]


def write_models(directory, rng):
    rows = make_rows(640, rng)
    for name, model in fit_models(rows[:600]).items():
        model.save(directory / f"{name}.somscape")
        np.savez(directory / f"{name}.npz", rows=rows[600:], **compute_outputs(model, rows[600:]))


def write_pipelines(directory, work_directory, rng):
    for day in 1, 2:
        counts = 5 * np.sinh(np.abs(make_rows(400, rng)) * (0.7 + day / 10))
        events = np.c_[np.arange(400) * 10.0, counts].astype(np.float32)
        channels = ["Time", "Er170Di", "Nd145Di", "Nd146Di", "Nd142Di"]
        write_fcs(directory / f"day{day}.fcs", events, channels, ["", *COLUMNS])
    table = make_table(make_rows(300, rng).round(2)).mask(rng.random((300, 4)) < 0.05)
    table.assign(plan=rng.choice(["a", "b"], 300)).to_csv(directory / "table.csv", index=False)
    (directory / "samples.csv").write_text("file,day\nday1.fcs,one\nday2.fcs,two\n")
    (directory / "gates.xml").write_text(GATING_ML)
    (directory / "markers.csv").write_text("population,CD3,CD4\nT,1,-1\nHelper,-1,1\n")
    for name, (inputs, options) in PIPELINES.items():
        results, model_path = work_directory / name, directory / f"{name}.somscape"
        with contextlib.chdir(directory):
            sources = [work_directory / "batch"] if name == "within" else inputs
            run_command("map", *sources, *options, "-o", results, "--landmarks", 16)
            if name == "marker_table":
                run_command("label", results, "--markers", "markers.csv")
        shutil.copy(results / "atlas.somscape", model_path)
        expected = apply_pipeline(model_path, work_directory / f"{name}_applied")
        expected.to_csv(directory / f"{name}_expected.csv", index=False)


def write_results(directory, work_directory):
    """Map, label and compare the study of version 1, under a path that does not exist."""
    first = STORED_DIRECTORY / "version1" / "results" / "rows"
    (work_directory / "study").mkdir()
    for path in sorted(first.iterdir()):
        pd.read_csv(path).iloc[:, :4].to_csv(work_directory / "study" / path.name, index=False)
    sheet = [(path.name, *path.stem.split("_")) for path in sorted(first.iterdir())]
    with contextlib.chdir(work_directory):
        pd.DataFrame(sheet, columns=["file", "donor", "condition"]).to_csv("s.csv", index=False)
        Path("names.csv").write_text("cluster,population\n0,T cells\n1,B cells\n")
        options = ["--samples", "s.csv", "--clusters", 3, "--landmarks", 24]
        run_command("map", "study", "-o", "results", *options)
        run_command("label", "results", "names.csv")
        run_command("compare", "results", "--group", "condition", "--pair", "donor")
    manifest_path = shutil.copytree(work_directory / "results", directory) / "run.json"
    manifest_path.write_text(manifest_path.read_text().replace(str(work_directory), "/data"))


def write_watch_state(directory, work_directory):
    """Stop `watch` in an episode of drift, and store the events of the resumed run."""
    for name in "reference.csv", "stream.csv":
        shutil.copy(STORED_DIRECTORY / "version1" / "watch" / name, directory)
    lines = (directory / "stream.csv").read_text().splitlines(keepends=True)
    (work_directory / "first.csv").write_text("".join(lines[:201]))
    options = ["--no-follow", "--window", 30, "--state", work_directory / "watch.state"]
    with contextlib.chdir(directory):
        run_command("watch", "reference.csv", work_directory / "first.csv", *options)
        shutil.copy(work_directory / "watch.state", directory)
        with contextlib.redirect_stdout(events := io.StringIO()):
            run_command("watch", "reference.csv", "stream.csv", *options)
    (directory / "resumed.jsonl").write_text(events.getvalue())


def main(directory):
    rng = np.random.default_rng(0)
    for path in directory, directory / "pipelines", directory / "watch":
        path.mkdir()
    with tempfile.TemporaryDirectory() as name:
        write_models(directory, rng)
        write_pipelines(directory / "pipelines", Path(name), rng)
        write_results(directory / "results", Path(name))
        write_watch_state(directory / "watch", Path(name))


if __name__ == "__main__":
    main(Path(*sys.argv[1:] or [STORED_DIRECTORY, f"version{FORMAT_VERSION}"]).absolute())
