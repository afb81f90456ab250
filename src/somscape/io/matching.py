"""Merging the schemas of several samples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name
from somscape._data.columns import make_unique_names
from somscape._data.markers import MARKER_CONFLICT, match_schemas
from somscape._data.schema import Column, MeasurementType

#: Where samples disagree the first wins: scaled log-amplified values are linear too.
_RAW_TYPES: tuple[MeasurementType, ...] = ("mass", "linear", "log")


class MergedSchema(NamedTuple):
    """The columns of all samples together.

    Attributes
    ----------
    common : the names that are numeric in every sample.
    sample_columns : for each sample, its own column for each name that it has.
    """

    schema: tuple[Column, ...]
    common: list[str]
    sample_columns: list[dict[str, Column]]
    notes: list[str]


def match_columns(schemas: Sequence[tuple[Column, ...]], titles: Sequence[str]) -> MergedSchema:
    """Match columns by marker and name. `titles` identify the samples in messages.

    Ensures: the result does not depend on the order of the samples. A column that a sample lacks,
    or has with another marker, is excluded from the default fit with that as the reason.
    """
    if all(schema == schemas[0] for schema in schemas):
        columns = {column.name: column for column in schemas[0]}
        numeric = [column.name for column in schemas[0] if column.numeric]
        return MergedSchema(schemas[0], numeric, [columns] * len(schemas), [])

    first_titles: dict[tuple[Column, ...], str] = {}
    for index in sorted(range(len(titles)), key=titles.__getitem__):
        first_titles.setdefault(schemas[index], titles[index])
    union: dict[str, Column] = {}
    samples: dict[str, dict[str, Column]] = {}
    conflicts, notes = set(), []
    for schema, title in first_titles.items():
        matches = match_schemas(list(union.values()), schema)
        conflicts |= matches.conflicts
        if moved := [
            f"{column.marker} from {column.name}"
            for name, column in matches.columns.items()
            if normalize_name(name) != normalize_name(column.name) and column.marker
        ]:
            notes.append(f"{title}: matched by marker, not by channel: {format_list(moved, 6)}.")
        matched = {column.name for column in matches.columns.values()}
        added = [column for column in schema if column.name not in matched]
        names = make_unique_names([*union, *(column.name for column in added)])[len(union) :]
        samples[title] = matches.columns | dict(zip(names, added, strict=True))
        for name, column in samples[title].items():
            if name not in union or (column.marker and not union[name].marker):
                union[name] = replace(column, name=name)

    merged = tuple(
        _merge_column(name, {t: c.get(name) for t, c in samples.items()}, name in conflicts)
        for name in union
    )
    common = [n for n in union if all(n in c and c[n].numeric for c in samples.values())]
    _require_overlap(samples, set(common))
    return MergedSchema(merged, common, [samples[first_titles[s]] for s in schemas], notes)


def replace_markers(schema: tuple[Column, ...], markers: Mapping[str, str]) -> tuple[Column, ...]:
    if not markers:
        return schema
    by_key = {normalize_name(name): marker for name, marker in markers.items()}
    return tuple(replace(c, marker=by_key.get(normalize_name(c.name), c.marker)) for c in schema)


def _merge_column(name: str, versions: Mapping[str, Column | None], has_conflict: bool) -> Column:
    present = {title: column for title, column in versions.items() if column}
    numeric = {title: column for title, column in present.items() if column.numeric}
    columns = list((numeric or present).values())
    reasons = [column.left_out for column in columns if column.left_out]
    is_common = len(numeric) == len(versions)
    for title, column in versions.items():
        if numeric and title not in numeric:
            reasons.append(f"{column.left_out} in {title}" if column else f"not in {title}")
    titles = {column.measurement_type: title for title, column in numeric.items()}
    raw = [measurement_type for measurement_type in _RAW_TYPES if measurement_type in titles]
    if raw and "transformed" in titles and not reasons:
        raise InputError(
            f"{name} is already transformed in {titles['transformed']} but raw in "
            f"{titles[raw[0]]}, so the two cannot be compared. Export both in the same way."
        )
    markers = {c.marker: title for title, c in reversed(present.items()) if c.marker}
    if has_conflict and not reasons:
        labels = [f"{marker} in {title}" for marker, title in sorted(markers.items())]
        reasons.append(f"{MARKER_CONFLICT}: {format_list(labels, 4)}")
    measurement_type: MeasurementType = next(iter(raw or titles), "plain")
    return replace(
        columns[0],
        name=name,
        marker=next((column.marker for column in present.values() if column.marker), None),
        left_out=reasons[0] if reasons else None,
        # No transform can be estimated for a column that some sample lacks.
        measurement_type=measurement_type if is_common else "plain",
    )


def _require_overlap(samples: dict[str, dict[str, Column]], common: set[str]) -> None:
    """Refuse samples without a common measurement, as one of them is not part of the study."""
    fitted = {
        title: {name for name, column in columns.items() if not column.left_out}
        for title, columns in samples.items()
    }
    widest = max(fitted, key=lambda title: len(fitted[title]))
    if not fitted[widest] or fitted[widest] & common:
        return
    outlier = min(fitted, key=lambda title: len(fitted[title] & fitted[widest]))
    raise InputError(
        f"{outlier} and {widest} have no measurement in common, by name or by marker. The first "
        f"has {list(samples[outlier])[:6]}, the second {list(samples[widest])[:6]}."
    )
