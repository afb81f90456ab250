"""The table of quality flags, from the records in run.json."""

from collections.abc import Iterator

from somscape._data.batch import EXCLUSION_REASONS
from somscape.plotting.names import format_percent
from somscape.workflows.manifest import QualityRecord
from somscape.workflows.report.context import ReportContext, Section
from somscape.workflows.report.tables import Cell, Row, Table

MAX_LISTED_SAMPLES = 240


def build_sections(report: ReportContext) -> Iterator[Section]:
    if records := report.manifest.quality:
        values = {"content": make_quality_table(records), "count": len(records)}
        yield Section("quality", "Quality", "quality.html", values)


def select_most_flagged(records: list[QualityRecord], count: int) -> list[int]:
    """Return, in order, the indices of the `count` samples with the largest flagged fractions."""
    fractions = [record.flagged / max(record.rows, 1) for record in records]
    return sorted(sorted(range(len(records)), key=lambda index: -fractions[index])[:count])


def make_quality_table(records: list[QualityRecord]) -> Table:
    keys = [key for key in EXCLUSION_REASONS if any(key in record.counts for record in records)]
    has_notes, rows = any(record.clock_fault for record in records), []
    for index in select_most_flagged(records, MAX_LISTED_SAMPLES):
        record = records[index]
        counts = [*map(record.counts.get, keys), record.flagged]
        texts = ["–" if n is None else format_percent(n / max(record.rows, 1)) for n in counts]
        cells = [Cell(f"{record.rows:,}"), *map(Cell, texts)]
        rows.append(Row(record.sample, "", cells + [Cell(record.clock_fault, "text")] * has_notes))
    headers = ["Rows", *(key.replace("_", " ").capitalize() for key in keys), "Any flag"]
    return Table("Sample", headers + ["Not checked over time, because"] * has_notes, rows)
