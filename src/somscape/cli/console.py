"""What commands tell the user, on standard error: notes and progress."""

import atexit
import gc
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from somscape._base.formatting import format_count
from somscape.workflows.progress import ProgressCallback, ProgressTracker

if TYPE_CHECKING:
    from somscape.comparison.summary import StudySummary

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that a name in a file cannot control the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def print_message(text: str) -> None:
    """Print a line on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(
            ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        )


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print what the library logs."""
    logger, handler = logging.getLogger("somscape"), _NoteHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def loading() -> Iterator[None]:
    """Keep the garbage collector off the objects that imports create, which saves over a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


@contextmanager
def track_progress() -> Iterator[ProgressTracker]:
    """Yield a tracker in the stage "start". It draws a bar if standard error is a terminal."""
    with _show_progress_bar() if sys.stderr.isatty() else nullcontext() as callback:
        tracker = ProgressTracker(callback)
        tracker.begin("start")
        yield tracker


@contextmanager
def _show_progress_bar() -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True
    ) as bar:

        def update_bar(stage: str, done: int, total: int | None) -> None:
            if not bar.tasks or bar.tasks[0].description != stage:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(stage, total=total)
            bar.update(bar.task_ids[0], completed=done, total=total)

        yield update_bar


def print_run_summary(summary: "StudySummary", directory: Path) -> None:
    from somscape._data.batch import describe_exclusions
    from somscape.workflows.report_files import REPORT_NAME

    if summary.filter_counts is not None and (summary.n_rows > summary.n_assigned).any():
        print_message(f"Excluded: {describe_exclusions(summary.exclusion_counts.sum(axis=0))}.")
    noun = "population" if any(summary.populations.names) else "cluster"
    print_message(
        f"Placed {format_count(summary.n_assigned.sum(), 'row')} of "
        f"{format_count(len(summary.samples), 'sample')} in "
        f"{format_count(len(summary.populations), noun)}. The report is {directory / REPORT_NAME}"
    )
