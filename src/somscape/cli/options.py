"""The options that several commands share, and turning them into the library's arguments."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from somscape._base.errors import InputError


def _check_device(device: str) -> str:
    from somscape._compute.backend import check_device

    return check_device(device)


def _limit_threads(context: Context, jobs: int) -> int:
    if jobs != -1:
        from somscape._parallel.threads import limit_threads

        context.with_resource(limit_threads(jobs))
    return jobs


Files = Annotated[
    list[str],
    Argument(metavar="FILES", help="FCS files or tables; also folders and patterns."),
]
ResultsDirectory = Annotated[
    Path, Argument(metavar="DIR", help="The results folder of map or apply.")
]
OutputDirectory = Annotated[
    Path, Option("--output", "-o", metavar="DIR", help="The results folder.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace results even if their populations have names.")
]
Samples = Annotated[
    Path | None,
    Option(metavar="SHEET", help="A table with a column `file`, and others such as `condition`."),
]
Format = Annotated[
    Literal["csv", "tsv", "parquet", "fcs", "h5ad"] | None,
    Option(case_sensitive=False, help="The format of rows/. By default, each input's own."),
]
Figures = Annotated[
    list[str] | None,
    Option("--figure", metavar="pdf|svg", help="Also write the pictures in this format."),
]
WriteCorrected = Annotated[
    bool, Option("--write-corrected", help="Add the batch-corrected values to rows/.")
]
Title = Annotated[str | None, Option(help="The heading of the map and the report.")]
Text = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="Name clusters by this column's keywords, and quote it in the report.",
    ),
]
Seed = Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same results.")]
Jobs = Annotated[
    int,
    Option(
        "--jobs", "-j", metavar="N", callback=_limit_threads, help="Threads; -1 for every core."
    ),
]
Device = Annotated[
    Literal["cpu", "cuda"],
    Option(case_sensitive=False, callback=_check_device, help="Where to compute."),
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Work on this Dask cluster, which must share the storage."),
]

Columns = Annotated[
    list[str] | None,
    Option(metavar="NAMES", help="Fit on these channels, markers or patterns, as in 'CD*,IgM'."),
]
Exclude = Annotated[list[str] | None, Option(metavar="NAMES", help="Leave these out of the fit.")]
Panel = Annotated[
    Path | None,
    Option(
        metavar="SHEET", help="A table of channel, marker, marker_class: fit `type`, test `state`."
    ),
]
Transforms = Annotated[
    list[str] | None,
    Option(
        "--transform",
        metavar="[NAME=]KIND",
        help="auto, asinh, logicle, log or none, for all columns or those named.",
    ),
]
Cofactors = Annotated[
    list[str] | None,
    Option("--cofactor", metavar="[NAME=]VALUE", help="Use asinh(x/VALUE) for all or those named."),
]
Scale = Annotated[
    Literal["auto", "robust", "none"],
    Option(case_sensitive=False, help="Standardise columns; auto does if their units differ."),
]
Missing = Annotated[
    Literal["auto", "impute", "exclude"],
    Option(case_sensitive=False, help="For rows with missing values; auto imputes in tables."),
]
Categorical = Annotated[
    list[str] | None, Option(metavar="NAMES", help="Also fit on these columns' categories.")
]
Components = Annotated[
    str, Option(metavar="N", help="Fit on N principal components, or none; auto does if very wide.")
]

NoCompensate = Annotated[bool, Option("--no-compensate", help="Ignore the spillover in FCS files.")]
Compensation = Annotated[
    Path | None,
    Option(metavar="MATRIX", help="A CSV spillover matrix, in place of the files' own."),
]
Segment = Annotated[
    str | None,
    Option(metavar="N", help="Read only this data set of an FCS file, from 0, or this worksheet."),
]
Layer = Annotated[str | None, Option(metavar="KEY", help="Read this layer of an .h5ad file.")]
Obsm = Annotated[str | None, Option(metavar="KEY", help="Read this obsm matrix of an .h5ad file.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="That of text files, as cp1252. By default, detected.")
]
SampleColumn = Annotated[
    str | None, Option(metavar="NAME", help="Split a table into a sample for each value of NAME.")
]


def read_options(
    no_compensate: bool,
    compensation: Path | None,
    segment: str | None,
    layer: str | None = None,
    obsm: str | None = None,
    encoding: str | None = None,
    sample_column: str | None = None,
) -> dict[str, Any]:
    """Return the arguments of `somscape.read` that the options set."""
    if no_compensate and compensation:
        raise InputError("--no-compensate and --compensation contradict each other. Give one.")
    requested = {
        "compensation": False if no_compensate else compensation,
        "segment": int(segment) if segment and segment.isdecimal() else segment,
        "layer": layer,
        "obsm": obsm,
        "encoding": encoding,
        "sample_column": sample_column,
    }
    return {name: value for name, value in requested.items() if value is not None}


def preprocessor_options(
    columns: list[str] | None,
    exclude: list[str] | None,
    panel: Path | None,
    transforms: list[str] | None,
    cofactors: list[str] | None,
    scale: str,
) -> dict[str, Any]:
    """Return the arguments of `Preprocessor` that the options set."""
    from somscape.io.metadata_table import read_metadata_table

    requested = {
        "columns": columns,
        "exclude": exclude,
        "panel": panel and read_metadata_table(panel, ("channel", "marker", "fcs_colname")),
        "transformation": _parse_assignments(transforms),
        "cofactors": {
            name: _parse_cofactor(text) for name, text in _parse_assignments(cofactors).items()
        },
        "scale": None if scale == "auto" else scale,
    }
    return {name: value for name, value in requested.items() if value}


def parse_encoder_options(
    missing: str, categorical: list[str] | None, components: str
) -> dict[str, Any]:
    """Return the further arguments of `Preprocessor` that the options of `map` set."""
    is_none = components.lower() in ("none", "0")
    requested = {
        "missing": missing,
        "categorical": categorical or "auto",
        "n_components": None if is_none else parse_auto_count(components, "--components"),
    }
    return {name: value for name, value in requested.items() if value != "auto"}


def _parse_assignments(settings: list[str] | None) -> dict[str, str]:
    """Split NAME=VALUE. A bare value is for all columns, and yields to the named ones."""
    pairs = [setting.rpartition("=")[::2] for setting in settings or []]
    return {name or "*": value for name, value in sorted(pairs, key=lambda pair: bool(pair[0]))}


def _parse_cofactor(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--cofactor takes a number, as in CD4=150; got {text!r}.") from None


def parse_auto_count(text: str, option: str) -> int | str:
    if text.lower() == "auto":
        return "auto"
    if not text.isdecimal() or not int(text):
        raise InputError(f"{option} takes a whole number from 1, or auto; got {text!r}.")
    return int(text)


def parse_figure_formats(figures: list[str] | None) -> list[str]:
    formats = {part.strip().lower() for figure in figures or [] for part in figure.split(",")}
    if unknown := formats - {"png", "pdf", "svg"}:
        raise InputError(f"--figure takes pdf or svg; got {min(unknown)!r}.")
    return sorted(formats - {"png"})


def serialize_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a command's parameters as run.json can hold them."""
    return {
        name: str(value) if isinstance(value, Path) else value
        for name, value in parameters.items()
        if name != "files"  # They are listed as inputs.
    }
