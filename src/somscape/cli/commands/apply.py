"""`somscape apply`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from somscape.cli import options
from somscape.cli.console import loading, print_run_summary, track_progress


def apply(
    context: Context,
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A saved atlas, or the results folder that has it.")
    ],
    files: options.Files,
    output: options.OutputDirectory,
    samples: options.Samples = None,
    panel: Annotated[
        Path | None,
        Option(
            metavar="SHEET", help="A table of channel and marker, to rename the files' markers."
        ),
    ] = None,
    no_compensate: options.NoCompensate = False,
    compensation: options.Compensation = None,
    segment: options.Segment = None,
    encoding: options.Encoding = None,
    sample_column: options.SampleColumn = None,
    text: options.Text = None,
    batch: Annotated[
        str | None, Option(metavar="COLUMN", help="The batch column, if not that of the atlas.")
    ] = None,
    batch_name: Annotated[
        str | None, Option(metavar="NAME", help="The one batch that all these files are from.")
    ] = None,
    write_corrected: options.WriteCorrected = False,
    format: options.Format = None,
    figure: options.Figures = None,
    title: options.Title = None,
    overwrite: options.Overwrite = False,
    jobs: options.Jobs = -1,
    device: options.Device = "cpu",
    scheduler: options.Scheduler = None,
) -> None:
    """Place new files on a saved atlas.

    Writes the same results as map, and warns of files with many novel rows. The files are read as
    those of the atlas were, unless an option says otherwise.
    """
    read_options = options.read_options(
        no_compensate, compensation, segment, encoding=encoding, sample_column=sample_column
    )
    with track_progress() as progress:
        with loading():
            from somscape.io.metadata_table import read_metadata_table
            from somscape.preprocessing.panel import PANEL_HEADERS, get_panel_markers
            from somscape.workflows.loading import MODEL_NAME, load_atlas, read_new_data
            from somscape.workflows.study import OutputOptions, map_files

        progress.begin("open")
        atlas = load_atlas(model).set_params(n_jobs=jobs, device=device)
        other_inputs = [model, model / MODEL_NAME, *filter(None, [compensation, panel])]
        figures, settings = (
            options.parse_figure_formats(figure),
            options.serialize_parameters(context.params),
        )
        output_options = OutputOptions(
            output, format, figures, title, samples, other_inputs, settings, overwrite
        )
        if panel:
            read_options["markers"] = get_panel_markers(read_metadata_table(panel, PANEL_HEADERS))
        dataset = read_new_data(files, atlas._get_read_options(), read_options)
        summary = map_files(
            atlas, dataset, output_options, fit=False, scheduler=scheduler, progress=progress
        )
    print_run_summary(summary, output)
