"""`somscape plot`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from somscape.cli import options
from somscape.cli.console import loading

Kind = Literal["map", "markers", "heatmap", "densities", "abundance", "differential", "samples"]


def plot(
    directory: options.ResultsDirectory,
    kind: Annotated[
        Kind,
        Argument(
            metavar="KIND",
            case_sensitive=False,
            help="map, markers, heatmap, densities, abundance, differential or samples.",
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="A .pdf, .svg or .png file.")
    ],
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Color samples by this sample sheet column.")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Show the comparison of this name.")
    ] = None,
    columns: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Show these markers, as in 'CD*,pS6'.")
    ] = None,
    title: Annotated[str | None, Option(help="Another heading; '' for none.")] = None,
) -> None:
    """Draw one figure of some results, for print."""
    with loading():
        from somscape.workflows.plot import write_plot

    write_plot(directory, kind, output, group=group, name=name, columns=columns, title=title)
