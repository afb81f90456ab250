"""`somscape compare`."""

from typing import Annotated, Literal

from typer import Option

from somscape.cli import options
from somscape.cli.console import loading, print_message, printable, track_progress


def _column_option(text: str) -> object:
    return Option(metavar="COLUMN", help=text)


def compare(
    directory: options.ResultsDirectory,
    group: Annotated[str | None, _column_option("The sample sheet's column of groups.")] = None,
    reference: Annotated[
        str | None, Option(metavar="GROUP", help="The group that effects are measured from.")
    ] = None,
    trend: Annotated[
        str | None, _column_option("A dose or a time: tests its slope, in place of --group.")
    ] = None,
    pair: Annotated[str | None, _column_option("Compares samples within each pair.")] = None,
    subject: Annotated[
        str | None, _column_option("Counts repeated samples of a subject as one.")
    ] = None,
    batch: Annotated[str | None, _column_option("Compares samples within each batch.")] = None,
    covariate: Annotated[
        list[str] | None, _column_option("A number or a category to adjust for. Repeatable.")
    ] = None,
    parent: Annotated[
        list[str] | None,
        Option(metavar="POPULATION", help="What abundances are relative to. Repeatable."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="POPULATION", help="Neither counted nor tested. Repeatable."),
    ] = None,
    test: Annotated[
        Literal["model", "permutation"], Option(help="How single measures are tested.")
    ] = "model",
    name: Annotated[
        str, Option("--name", metavar="NAME", help="Keeps this comparison beside others.")
    ] = "",
    samples: options.Samples = None,
    seed: options.Seed = 0,
    jobs: options.Jobs = -1,
) -> None:
    """Test whether groups of samples differ, and where.

    Adds differential.csv, comparison.png and a part of the report to the results.
    """
    with loading():
        from somscape.workflows.compare import ComparisonSpec, compare_groups, get_output_name
        from somscape.workflows.report_files import REPORT_NAME

    spec = ComparisonSpec(
        group=group,
        reference=reference,
        pair=pair,
        batch=batch,
        seed=seed,
        subject=subject,
        covariates=covariate or (),
        trend=trend,
        test=test,
        parent=parent or (),
        ignore=ignore or (),
    )
    with track_progress() as progress:
        comparison = compare_groups(
            directory, spec, name=name, sheet=samples, n_jobs=jobs, progress=progress
        )
    for line in comparison.summary:
        print(printable(line), flush=True)
    for note in comparison.notes:
        print_message(f"Warning: {note}")
    table = directory / get_output_name("differential", name, "csv")
    print_message(f"The effects are in {table}, and the report is {directory / REPORT_NAME}")
