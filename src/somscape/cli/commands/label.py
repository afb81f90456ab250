"""`somscape label`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from somscape.cli import options
from somscape.cli.console import loading, print_run_summary, track_progress


def label(
    directory: options.ResultsDirectory,
    names: Annotated[
        Path | None,
        Argument(metavar="[NAMES]", help="A table with the columns cluster and population."),
    ] = None,
    markers: Annotated[
        Path | None,
        Option(
            metavar="TABLE", help="Name rows by each population's markers: +1/-1, or CD3+,CD4-."
        ),
    ] = None,
    from_column: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Name all rows like those that have a label in this column."),
    ] = None,
    gates: Annotated[
        Path | None,
        Option(metavar="FILE", help="Name rows like those in FlowJo or Gating-ML gates."),
    ] = None,
    overwrite: options.Overwrite = False,
    jobs: options.Jobs = -1,
    device: options.Device = "cpu",
) -> None:
    """Name clusters, or name each row by markers, labels or gates.

    Clusters that get the same name become one population. The model, the rows, the tables, any
    comparison and the report are updated.
    """
    with track_progress() as progress:
        with loading():
            from somscape.workflows.label import label_results

        summary = label_results(
            directory,
            names,
            markers=markers,
            from_column=from_column,
            gates=gates,
            overwrite=overwrite,
            n_jobs=jobs,
            device=device,
            progress=progress,
        )
    print_run_summary(summary, directory)
