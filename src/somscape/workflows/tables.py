"""The summary tables of a results directory."""

from collections.abc import Iterator, Sequence

import numpy as np

from somscape._data.batch import Exclusion
from somscape._data.columns import make_unique_names
from somscape._data.matrices import make_row_slices
from somscape._data.results import ResultSchema
from somscape.comparison.populations import Denominator, Populations
from somscape.comparison.sheet import SampleSheet
from somscape.comparison.summary import StudySummary
from somscape.io.metadata_table import write_metadata_table
from somscape.workflows.output_directory import Staging

LONG_TABLE_NAME = "sample_populations.csv"
_MEDIAN_BLOCK_ROWS = 2**19

type Column = Sequence[str] | np.ndarray
type NamedColumns = list[tuple[str, Column]]
type Table = dict[str, Column]


def write_summary_tables(staging: Staging, study: StudySummary) -> None:
    """Write the tables that do not depend on the sample sheet."""
    tables = {
        "clusters.csv": _build_cluster_table(study),
        "abundance.csv": _build_sample_table(study, study.populations.labels, study.counts),
        "distances.csv": _build_sample_table(study, study.samples, _downcast(study.distances)),
        "noise.csv": _build_sample_table(study, study.samples, _downcast(study.noise)),
    }
    if any(study.populations.names):
        tables["populations.csv"] = _build_population_table(study)
    for name, table in tables.items():
        write_metadata_table(staging.add_output(name), table)
    for index, block in enumerate(_build_median_blocks(study)):
        write_metadata_table(staging.add_output("medians.csv"), block, append=index > 0)


def write_code_table(staging: Staging, schema: ResultSchema) -> None:
    """Write the names of the codes in FCS outputs, if a channel holds any."""
    rows = [
        (column.name, code, name)
        for column in schema.columns
        if column.role == "category"
        for code, name in enumerate(["(none)", *column.categories], int(column.missing))
    ]
    if rows:
        channels, codes, names = zip(*rows, strict=True)
        table: Table = {"channel": channels, "code": np.array(codes), "name": names}
        write_metadata_table(staging.add_output("codes.csv"), table)


def build_long_table(study: StudySummary, sheet: SampleSheet, denominator: Denominator) -> Table:
    """Return a row for each sample and population, with the sheet's columns and every median."""
    population_count = len(study.populations)
    totals = denominator.compute_totals(study.counts)
    percentages = 100 * study.counts / np.where(totals > 0, totals, np.nan)[:, None]
    percentages[:, denominator.is_ignored] = np.nan
    medians = study.medians.reshape(study.counts.size, -1).T
    sample, *population = _make_key_columns(study.samples, study.populations, 1)
    values: NamedColumns = [
        *population,
        ("count", study.counts.ravel()),
        ("parent", _repeat_texts([denominator.description], study.counts.size)),
        ("parent_count", totals.repeat(population_count)),
        ("percent_of_parent", _downcast(percentages.ravel())),
        *([("percent_of_total", _compute_percent_of_total(study))] if study.parents else []),
        *zip((f"median_{t}" for t in study.columns.titles), map(_downcast, medians), strict=True),
    ]
    metadata = [
        (name, _repeat_texts(cells, population_count))
        for name, cells in sheet.items()
        if name != "sample" or list(cells) != study.samples
    ]
    # Our columns are named first, so that one of the sheet's cannot take their names.
    items = list(_make_table([sample, *values, *metadata]).items())
    return dict([items[0], *items[1 + len(values) :], *items[1 : 1 + len(values)]])


def _compute_percent_of_total(study: StudySummary) -> np.ndarray:
    """Return the counts as percentages of the rows that the outermost parent atlas assigned."""
    totals = study.n_assigned + study.exclusion_counts[:, Exclusion.OUTSIDE_PARENT]
    return _downcast((100 * study.counts / np.where(totals > 0, totals, np.nan)[:, None]).ravel())


def _make_table(columns: NamedColumns) -> Table:
    """Make the names unique, since a user's column may have the name of one of ours."""
    names, cells = zip(*columns, strict=True)
    return dict(zip(make_unique_names(names), cells, strict=True))


def _downcast(values: np.ndarray) -> np.ndarray:
    """Convert to float32, which prints fewer digits, if the error is negligible for their range."""
    with np.errstate(over="ignore"):
        downcast = values.astype(np.float32)
    is_finite = np.isfinite(values)
    errors = np.abs(downcast[is_finite] - values[is_finite])
    is_negligible = not errors.size or errors.max() <= 1e-6 * np.ptp(values[is_finite])
    return downcast if is_negligible else values


def _repeat_texts(texts: Sequence[str], repeats: int, tiles: int = 1) -> np.ndarray:
    return np.tile(np.array(texts, object).repeat(repeats), tiles)


def _make_key_columns(samples: list[str], populations: Populations, repeats: int) -> NamedColumns:
    """Return the columns that identify `repeats` rows for each sample and population."""
    columns: NamedColumns = [
        ("sample", _repeat_texts(samples, len(populations) * repeats)),
        ("cluster", _repeat_texts(populations.keys, repeats, len(samples))),
    ]
    if any(populations.names):
        columns.append(("population", _repeat_texts(populations.names, repeats, len(samples))))
    return columns


def _build_sample_table(study: StudySummary, names: Sequence[str], values: np.ndarray) -> Table:
    return _make_table([("sample", study.samples), *zip(names, values.T, strict=True)])


def _make_profile_columns(
    study: StudySummary,
    counts: np.ndarray,
    novel_counts: np.ndarray,
    medians: np.ndarray,
    suggested_names: list[str],
) -> NamedColumns:
    return [
        ("size", counts.sum(axis=0)),
        ("share", _downcast(counts.sum(axis=0) / max(counts.sum(), 1))),
        ("novel", novel_counts.sum(axis=0)),
        ("suggested_name", suggested_names),
        *zip(study.columns.titles, map(_downcast, medians.T), strict=True),
    ]


def _build_cluster_table(study: StudySummary) -> Table:
    names = study.cluster_names
    profiles = _make_profile_columns(
        study,
        study.cluster_counts,
        study.cluster_novel_counts,
        study.cluster_medians,
        study.suggest_cluster_names(),
    )
    population = [("population", names)] if any(names) else []
    return _make_table(
        [
            ("cluster", np.arange(len(names))),
            *population,
            *profiles,
            *_make_description_columns(study),
        ]
    )


def _make_description_columns(study: StudySummary) -> NamedColumns:
    if (descriptions := study.descriptions) is None:
        return []
    clusters = descriptions.clusters
    columns = descriptions.format_contrasts()
    columns["typical_rows"] = [
        "; ".join(row.format_location(study.samples) for row in c.typical_rows) for c in clusters
    ]
    if descriptions.text_column:
        columns["keywords"] = [", ".join(c.keywords) for c in clusters]
        columns["typical_text"] = [next((row.text for row in c.typical_rows), "") for c in clusters]
    return list(columns.items())


def _build_population_table(study: StudySummary) -> Table:
    populations = study.populations
    profiles = _make_profile_columns(
        study,
        study.counts,
        study.novel_counts,
        study.population_medians,
        study.suggest_population_names(),
    )
    keys: NamedColumns = [("cluster", populations.keys), ("population", populations.names)]
    return _make_table([*keys, *profiles])


def _build_median_blocks(study: StudySummary) -> Iterator[Table]:
    """Yield medians.csv for a few samples at a time, since it has a row for every median."""
    titles = study.columns.titles
    columns = [_downcast(values) for values in study.medians.transpose(2, 0, 1)]
    block_size = _MEDIAN_BLOCK_ROWS // study.medians[0].size + 1
    for samples in make_row_slices(len(study.samples), block_size):
        counts = study.counts[samples]
        yield dict(_make_key_columns(study.samples[samples], study.populations, len(titles))) | {
            "column": _repeat_texts(titles, 1, counts.size),
            "n": counts.repeat(len(titles)),
            "median": np.stack([column[samples] for column in columns], axis=2).ravel(),
        }
