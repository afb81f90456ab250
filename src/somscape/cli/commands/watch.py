"""`somscape watch`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer


def watch(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL",
            help="A saved model, a results folder, or a table of ordinary rows in order.",
        ),
    ],
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="CSV or JSON Lines; standard input if omitted."),
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Copy this column into each event, and do not fit it."),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep progress here, and resume from it if it exists."),
    ] = None,
    follow: Annotated[
        bool, typer.Option(help="Wait at the end of FILE for more lines, or stop there.")
    ] = True,
    window: Annotated[
        int | None, typer.Option(metavar="ROWS", help="Recent rows that count; 200 by default.")
    ] = None,
    run_length: Annotated[
        int | None,
        typer.Option(metavar="ROWS", help="Mean rows until a false alarm; 10000 by default."),
    ] = None,
    lags: Annotated[
        int | None, typer.Option(metavar="ROWS", help="Earlier rows to join to each one.")
    ] = None,
    rebaseline: Annotated[
        int | None,
        typer.Option(metavar="ROWS", help="Take a drift that lasts this long as the new normal."),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Draw the level and the episodes: HTML, PNG, PDF or SVG."
        ),
    ] = None,
    all_novel: Annotated[
        bool, typer.Option("--all-novel", help="Print each novel row during episodes too.")
    ] = False,
    encoding: Annotated[
        str | None, typer.Option(metavar="CODEC", help="The text encoding; detected by default.")
    ] = None,
) -> None:
    """Follow a stream, and print its novel rows and drift episodes as JSON Lines."""
    from somscape.workflows.watch import WatchOptions, watch_stream

    requested = {"window": window, "expected_run_length": run_length, "lags": lags}
    settings = {name: value for name, value in requested.items() if value is not None}
    options = WatchOptions(time, state, follow, rebaseline, settings, report, all_novel, encoding)
    watch_stream(model, None if file == Path("-") else file, options, _print_events)


def _print_events(events: list[dict[str, Any]]) -> None:
    sys.stdout.write("".join(json.dumps(event) + "\n" for event in events))
    sys.stdout.flush()
