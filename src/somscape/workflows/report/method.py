"""The methods paragraph, and the notes of the run."""

import re
from collections.abc import Iterator

from somscape._base.formatting import format_count, format_list
from somscape._base.version import __version__
from somscape._data.batch import describe_exclusions
from somscape.preprocessing.transforms import parse_transform
from somscape.workflows.report.batches import describe_correction
from somscape.workflows.report.context import ReportContext, Section

_MAX_LISTED_COLUMNS = 60
_COMPENSATION_NOTE = re.compile("Compensated with (its own|the given)")
_ENCODER_NOTE = re.compile("The columns are reduced|Categories are one-hot|Missing values are imp")
_QUALITY_METHOD = (
    "Where a file had the necessary channels, we excluded intervals with an anomalous event rate "
    "or signal, events at a detector's range limit, calibration beads, and events whose scatter "
    "pulse width or event length was over 4 scaled median absolute deviations from the median."
)
_LIBRARY_NAMES = {"python": "Python", "numpy": "NumPy", "scipy": "SciPy", "numba": "Numba"}


def build_sections(report: ReportContext) -> Iterator[Section]:
    sentences = [
        _describe_software(report),
        *(note for note in report.manifest.notes if note.startswith("Only the rows inside")),
        _QUALITY_METHOD * report.manifest.excludes_flagged_rows,
        _describe_columns(report),
        _describe_compensation(report),
        _describe_transforms(report),
        *(note for note in report.manifest.notes if _ENCODER_NOTE.match(note)),
        describe_correction(report),
        _describe_atlas(report),
        _describe_keywords(report),
        *(plots.comparison.method for plots in report.comparisons.values()),
    ]
    if report.comparisons and report.manifest.versions["somscape"] != __version__:
        sentences.append(f"The tests were run with somscape {__version__}.")
    paragraph = " ".join(filter(None, sentences))
    yield Section("method", "Methods", "method.html", {"paragraph": paragraph})


def _describe_software(report: ReportContext) -> str:
    versions, study = report.manifest.versions, report.study
    libraries = [
        f"{name} {versions[key]}" for key, name in _LIBRARY_NAMES.items() if key in versions
    ]
    noun = "event" if study.columns.are_markers else "row"
    excluded = int((study.n_rows - study.n_assigned).sum())
    reasons = describe_exclusions(study.exclusion_counts.sum(axis=0))
    return (
        f"We analyzed {format_count(int(study.n_assigned.sum()), noun)} from "
        f"{format_count(len(study.samples), 'sample')}"
        + f", after excluding {excluded:,} ({reasons})," * bool(excluded)
        + f" with somscape {versions['somscape']} ({', '.join(libraries)})."
    )


def _describe_columns(report: ReportContext) -> str:
    columns, noun = report.study.columns, report.plots.noun
    titles = format_list(columns.titles[: columns.n_fitted], _MAX_LISTED_COLUMNS)
    text = f"The map and the clusters were based on {format_count(columns.n_used, noun)}"
    if report.study.is_dimension[: columns.n_fitted].all():
        text += ", the dimensions of an embedding."
    elif columns.n_omitted:
        text += f". Medians were computed for the {columns.n_fitted} that varied most in the PCA."
    else:
        text += f" ({titles})."
    if others := [columns.titles[j] for j in columns.tested if j >= columns.n_fitted]:
        text += f" Medians were also computed for {format_list(others, _MAX_LISTED_COLUMNS)}."
    return text


def _describe_compensation(report: ReportContext) -> str:
    matches = (_COMPENSATION_NOTE.search(note) for note in report.manifest.notes)
    if not (sources := {match[1] for match in matches if match}):
        return ""
    matrix = "each file's own" if sources == {"its own"} else "a given"
    return f"Fluorescence was compensated, where necessary, with {matrix} spillover matrix."


def _describe_transforms(report: ReportContext) -> str:
    columns, transforms = report.study.columns, report.manifest.transforms
    # The inputs of `apply` may spell a fitted column otherwise than the model does.
    fitted = [] if columns.n_omitted else report.manifest.columns
    names = [*fitted, *columns.names[len(fitted) :]]
    titles_by_formula: dict[str, list[str]] = {}
    for index in sorted({*range(columns.n_fitted), *columns.tested}):
        formula = str(parse_transform(transforms.get(names[index], "none")))
        formula = re.sub(r"^asinh\(", "asinh(x/", formula).replace("log", "log10", formula == "log")
        titles_by_formula.setdefault(formula, []).append(columns.titles[index])
    parts = [
        formula + f" for {format_list(titles, _MAX_LISTED_COLUMNS)}" * (len(titles_by_formula) > 1)
        for formula, titles in titles_by_formula.items()
        if formula != "none"
    ]
    text = (
        f"transformed by {'; '.join(parts[:_MAX_LISTED_COLUMNS])}" if parts else "not transformed"
    )
    is_scaled = bool((columns.scales[: columns.n_fitted] != 1).any())
    return f"Values were {text}.{' Columns were scaled to a common spread.' * is_scaled}"


def _describe_keywords(report: ReportContext) -> str:
    if not (descriptions := report.study.descriptions) or not descriptions.text_column:
        return ""
    return (
        f"A cluster's keywords were the words of {descriptions.text_column} whose mean TF-IDF "
        "weight most exceeded that in the other rows."
    )


def _describe_atlas(report: ReportContext) -> str:
    manifest, populations = report.manifest, report.study.populations
    text = "A previously fitted atlas was applied. " * (manifest.command == "apply")
    if parents := report.study.parents:
        text += f"Only the population {' within '.join(reversed(parents))} was mapped. "
    text += next((note for note in manifest.notes if note.startswith("The atlas has")), "")
    if (seed := manifest.settings.get("seed")) is not None:
        text += f" The random seed was {seed}."
    if any(populations.names) and not report.study.row_populations:
        text += (
            f" Naming and merging the clusters gave {format_count(len(populations), 'population')}."
        )
    return text
