"""The `somscape` command: its subcommands, and how any of them ends.

A subcommand is a function in a file of its own, which imports the library inside the function so
that `--help` loads none of it.
"""

import io
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from somscape._base.errors import InputError
from somscape._base.version import __version__
from somscape.cli.commands.apply import apply
from somscape.cli.commands.compare import compare
from somscape.cli.commands.demo import demo
from somscape.cli.commands.explore import explore
from somscape.cli.commands.inspect import inspect
from somscape.cli.commands.label import label
from somscape.cli.commands.map import map_command
from somscape.cli.commands.plot import plot
from somscape.cli.commands.qc import qc
from somscape.cli.commands.split import split
from somscape.cli.commands.watch import watch
from somscape.cli.console import log_to_stderr, print_message

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("map")(map_command)
app.command()(apply)
app.command()(qc)
app.command()(explore)
app.command()(label)
app.command()(compare)
app.command()(plot)
app.command()(split)
app.command()(watch)
app.command()(inspect)
app.command()(demo)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"somscape {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Map, cluster, flag and compare millions of rows through a few hundred landmarks."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with 0, with 2 after an input error, or with 130 when interrupted."""
    # A plain kill then unwinds like Ctrl-C, which removes unfinished files.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A redirected stream may have a legacy encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with log_to_stderr():
            app(arguments, prog_name="somscape", windows_expand_args=False)
    except InputError as error:
        _exit_with_error(str(error))
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        _exit_with_error(f"{prefix}{error.strerror or error}")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_with_error(message: str) -> NoReturn:
    print_message(f"Error: {message}")
    sys.exit(2)
