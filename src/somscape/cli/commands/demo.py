"""`somscape demo`."""

from pathlib import Path

from somscape.cli import options
from somscape.cli.console import loading, print_message, print_run_summary, track_progress


def demo(
    output: options.OutputDirectory = Path("somscape-demo"),
    overwrite: options.Overwrite = False,
    jobs: options.Jobs = -1,
) -> None:
    """Simulate a cytometry study, then clean, map, name and compare it.

    The folder gets the results, and the simulated files in study/.
    """
    print_message("Simulating raw files of 8 donors' blood, control and stimulated, in 2 batches.")
    with track_progress() as progress:
        with loading():
            from somscape.workflows.demo import run_demo

        comparison = run_demo(output, jobs, progress, overwrite)
    for line in comparison.summary:
        print_message(line)
    print_run_summary(comparison.study, output)
