"""`somscape explore`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from somscape.cli import options
from somscape.cli.console import print_message


def explore(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="FILES_OR_DIR", help="Data files, or a folder of results."),
    ],
    atlas: Annotated[
        Path | None, typer.Option(help="Start from this saved atlas instead of fitting one.")
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(help="A sample sheet, whose columns group the samples.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The folder for exports. [default: somscape-exports beside the data]",
        ),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 0,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the address.")
    ] = False,
    encoding: options.Encoding = None,
    sample_column: options.SampleColumn = None,
    device: options.Device = "cpu",
) -> None:
    """Look at a map in the browser: drag landmarks, select rows and name populations."""
    from somscape.explorer.launch import BrowserExplorer, start_session
    from somscape.explorer.server import create_listener

    requested = {"encoding": encoding, "sample_column": sample_column}
    read_options = {name: value for name, value in requested.items() if value is not None}
    # A terminal that is closed then ends the explorer as Ctrl-C does, which saves the edits.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with create_listener(port) as listener:
        session = start_session(inputs, atlas, samples, output, device, read_options)
        if not os.access(directory := output or session.sandbox.roots[0], os.W_OK):
            print_message(
                f"Warning: {directory} is read-only. To save anything, start again with -o FOLDER."
            )
        explorer = BrowserExplorer(session, listener)
        print_message("The explorer runs at this address until you press Ctrl-C:")
        print(explorer.url, flush=True)
        if not no_browser:
            explorer.show()
        explorer.wait()
