"""`somscape qc`."""

from typer import Context

from somscape.cli import options
from somscape.cli.console import loading, print_message


def qc(
    context: Context,
    files: options.Files,
    output: options.OutputDirectory,
    segment: options.Segment = None,
    encoding: options.Encoding = None,
    sample_column: options.SampleColumn = None,
    title: options.Title = None,
    jobs: options.Jobs = -1,
) -> None:
    """Check cytometry files for clogs, margin events, doublets and beads.

    Writes qc.csv, and a page with each file's event rate and signals over time. To exclude the
    flagged rows, use map --qc.
    """
    with loading():
        from somscape.workflows.manifest import RunManifest, get_versions
        from somscape.workflows.qc import PAGE_NAME, check_files, describe_flags

    # The flags use uncompensated values, so a faulty spillover matrix is no obstacle.
    read_options = options.read_options(True, None, segment, None, None, encoding, sample_column)
    manifest = RunManifest(
        command="qc",
        title=title or "",
        settings=options.serialize_parameters(context.params),
        versions=get_versions(),
        outputs=[],
    )
    check_files(files, read_options, output, manifest)
    for warning in manifest.warnings:
        print_message(f"Warning: {warning}")
    print_message(f"Flagged {describe_flags(manifest.quality)}. The page is {output / PAGE_NAME}")
