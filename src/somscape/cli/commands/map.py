"""`somscape map`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Context, Option

from somscape._base.errors import InputError
from somscape.cli import options
from somscape.cli.console import loading, print_run_summary, track_progress

#: The options that `--within` takes from the parent's results.
_INHERITED_OPTIONS = (
    "no_compensate compensation segment layer obsm encoding sample_column "
    "qc gates gate batch controls protect"
)


def map_command(
    context: Context,
    files: options.Files,
    output: options.OutputDirectory,
    samples: options.Samples = None,
    within: Annotated[
        list[str] | None,
        Option(metavar="POPULATION", help="Map this population or cluster of a results folder."),
    ] = None,
    qc: Annotated[
        bool, Option("--qc", help="Exclude time anomalies, margin events, doublets and beads.")
    ] = False,
    gates: Annotated[
        Path | None,
        Option(metavar="FILE", help="A FlowJo workspace or Gating-ML file, to count its gates."),
    ] = None,
    gate: Annotated[
        str | None, Option(metavar="PATH", help="Map only the rows inside this gate of --gates.")
    ] = None,
    panel: options.Panel = None,
    columns: options.Columns = None,
    exclude: options.Exclude = None,
    transform: options.Transforms = None,
    cofactor: options.Cofactors = None,
    scale: options.Scale = "auto",
    missing: options.Missing = "auto",
    categorical: options.Categorical = None,
    components: options.Components = "auto",
    no_compensate: options.NoCompensate = False,
    compensation: options.Compensation = None,
    segment: options.Segment = None,
    layer: options.Layer = None,
    obsm: options.Obsm = None,
    encoding: options.Encoding = None,
    sample_column: options.SampleColumn = None,
    batch: Annotated[
        str | None, Option(metavar="COLUMN", help="Correct the batch effects of this column.")
    ] = None,
    controls: Annotated[
        str | None, Option(metavar="COLUMN=VALUE", help="Learn the correction from these alone.")
    ] = None,
    protect: Annotated[
        str | None, Option(metavar="COLUMN", help="Groups whose differences the correction keeps.")
    ] = None,
    write_corrected: options.WriteCorrected = False,
    metric: Annotated[
        Literal["euclidean", "cosine"],
        Option(case_sensitive=False, help="cosine suits text and image embeddings."),
    ] = "euclidean",
    clusters: Annotated[str, Option(metavar="N", help="How many clusters.")] = "auto",
    landmarks: Annotated[str, Option(metavar="N", help="How many landmarks.")] = "auto",
    references: Annotated[
        str, Option(metavar="N", help="How many rows refine the map: a number from 0, or all.")
    ] = "auto",
    method: Annotated[
        Literal["kmeans", "som"], Option(case_sensitive=False, help="How landmarks are learned.")
    ] = "kmeans",
    layout: Annotated[
        Literal["auto", "tsne", "graph", "grid"],
        Option(case_sensitive=False, help="auto is tsne for kmeans, and grid for som."),
    ] = "auto",
    text: options.Text = None,
    format: options.Format = None,
    figure: options.Figures = None,
    title: options.Title = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    jobs: options.Jobs = -1,
    device: options.Device = "cpu",
    scheduler: options.Scheduler = None,
) -> None:
    """Map and cluster every row of some files.

    Fits an atlas, and writes it with the rows, summary tables, a picture and a report.
    """
    n_landmarks = options.parse_auto_count(landmarks, "--landmarks")
    n_clusters = options.parse_auto_count(clusters, "--clusters")
    read_options = options.read_options(
        no_compensate, compensation, segment, layer, obsm, encoding, sample_column
    )
    if gate is not None and not (gates or within):
        raise InputError("--gate needs --gates, the file that defines the gate.")
    with track_progress() as progress:
        with loading():
            from somscape import Atlas, Preprocessor, read
            from somscape.workflows.study import OutputOptions, map_files

        progress.begin("open")
        preprocessor_params = options.preprocessor_options(
            columns, exclude, panel, transform, cofactor, scale
        ) | options.parse_encoder_options(missing, categorical, components)
        atlas = Atlas(
            n_landmarks,
            n_clusters,
            method,
            layout,
            metric=metric,
            n_references=int(references) if references.isdecimal() else references.lower(),
            preprocessor=Preprocessor(**preprocessor_params, random_state=seed)
            if preprocessor_params
            else "auto",
            compute_labels=False,
            random_state=seed,
            n_jobs=jobs,
            device=device,
        )
        other_inputs: list[Path] = list(filter(None, [panel, compensation, gates]))
        figures, settings = (
            options.parse_figure_formats(figure),
            options.serialize_parameters(context.params),
        )
        output_options = OutputOptions(
            output, format, figures, title, samples, other_inputs, settings, overwrite
        )
        if within:
            from somscape.workflows.within import map_within

            summary = map_within(
                Path(files[0]),
                within,
                output_options,
                _select_child_params(context, atlas.get_params(deep=False)),
                preprocessor_params,
                scheduler=scheduler,
                progress=progress,
            )
        else:
            dataset = read(files, **read_options)
            atlas = atlas.with_quality_control() if qc else atlas
            if gates:
                from somscape.gating.reader import read_gates

                atlas = atlas.with_gates(read_gates(gates), gate)
            summary = map_files(
                atlas, dataset, output_options, fit=True, scheduler=scheduler, progress=progress
            )
    print_run_summary(summary, output)


def _select_child_params(context: Context, atlas_params: dict[str, Any]) -> dict[str, Any]:
    """Check the options for `--within`, and return the `atlas_params` that are not inherited."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    explicit = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
    if (count := len(context.params["files"])) > 1:
        raise InputError(f"--within takes one results folder in place of FILES; got {count} paths.")
    if conflicts := explicit.intersection(_INHERITED_OPTIONS.split()):
        raise InputError(
            f"--{min(conflicts).replace('_', '-')} cannot be used with --within, which reads, "
            "filters and corrects the rows as the parent's run did."
        )
    names = ["n_landmarks", "n_clusters", "random_state", "n_jobs", "device"]
    names += explicit & {"metric", "method", "layout"}
    names += ["n_references"] * ("references" in explicit)
    return {name: atlas_params[name] for name in names}
