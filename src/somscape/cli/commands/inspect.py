"""`somscape inspect`."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from somscape._base.errors import InputError
from somscape.cli import options
from somscape.cli.console import loading, printable

if TYPE_CHECKING:
    from somscape.estimators.preprocessor import Preprocessor
    from somscape.io.dataset import Dataset

_LAYOUT_KEYWORD = r"\$([A-Z]+\d|BEGIN|END|NEXTDATA|BYTEORD|MODE|SPILL|COMP)"


def inspect(
    files: Annotated[
        list[str], Argument(metavar="FILES", help="A file, or several to be mapped together.")
    ],
    panel: options.Panel = None,
    columns: options.Columns = None,
    exclude: options.Exclude = None,
    transform: options.Transforms = None,
    cofactor: options.Cofactors = None,
    scale: options.Scale = "auto",
    no_compensate: options.NoCompensate = False,
    compensation: options.Compensation = None,
    segment: options.Segment = None,
    layer: options.Layer = None,
    obsm: options.Obsm = None,
    encoding: options.Encoding = None,
    sample_column: options.SampleColumn = None,
    keywords: Annotated[
        bool, Option("--keywords", help="Show every keyword of every file.")
    ] = False,
) -> None:
    """Show what a file holds, and what map would do with each column."""
    with loading():
        from somscape import Preprocessor, read

    dataset = read(
        files,
        **options.read_options(
            no_compensate, compensation, segment, layer, obsm, encoding, sample_column
        ),
    )
    settings = options.preprocessor_options(columns, exclude, panel, transform, cofactor, scale)
    preprocessor: Preprocessor | None
    try:
        preprocessor = Preprocessor(**settings).fit(dataset)
        notes = list(preprocessor.notes_)
    except InputError as error:
        if settings:
            raise
        preprocessor, notes = None, [f"map would stop: {error}"]

    for name, reader in zip(dataset.samples, dataset.parts, strict=True):
        print(
            printable(
                f"{name}: {reader.n_rows:,} rows, {len(reader.schema):,} columns, {reader.format}"
            )
        )
    _print_table(
        ("Column", "Marker", "In the fit", "Transform"), _build_column_rows(dataset, preprocessor)
    )
    if notes := [*dataset.notes, *notes]:
        print("", *map(printable, notes), sep="\n")
    for name, reader in zip(dataset.samples, dataset.parts, strict=True):
        if keywords and reader.keywords:
            _print_table((f"Keywords of {name}", ""), list(reader.keywords.items()), max_width=24)
    if not keywords and (first := dataset.parts[0].keywords):
        rows = [item for item in first.items() if item[1].strip() and _is_sample_keyword(item[0])]
        _print_table((f"Keywords of {dataset.samples[0]}", ""), rows, max_width=24)
        print(f"--keywords shows all {len(first):,}.")


def _build_column_rows(
    dataset: Dataset, preprocessor: Preprocessor | None
) -> list[tuple[str, ...]]:
    transforms = preprocessor.transforms_ if preprocessor else {}
    return [
        (
            column.name,
            column.marker or "",
            f"no: {column.left_out}" if column.left_out else "yes",
            transforms[column.name].to_string() if column.name in transforms else "",
        )
        for column in (preprocessor.schema_ if preprocessor else dataset.schema)
    ]


def _is_sample_keyword(keyword: str) -> bool:
    """Return whether a standard keyword describes the sample, not channels, gates or layout."""
    return keyword.startswith("$") and not re.match(_LAYOUT_KEYWORD, keyword, re.IGNORECASE)


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]], max_width: int = 48) -> None:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), max_width) for column in zip(*cells, strict=True)]
    print()
    for row in cells:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
