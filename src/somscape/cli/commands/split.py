"""`somscape split`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from somscape._base.formatting import format_count
from somscape.cli import options
from somscape.cli.console import loading, print_message


def split(
    directory: options.ResultsDirectory,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    population: Annotated[
        list[str] | None, Option(metavar="NAME", help="Write only this population. Repeatable.")
    ] = None,
    jobs: options.Jobs = -1,
) -> None:
    """Write an FCS file for each sample and population."""
    with loading():
        from somscape.workflows.split import split_results

    file_count = split_results(directory, output, population or ())
    print_message(f"Wrote {format_count(file_count, 'FCS file')} to {output}")
