"""Finding the fitted columns in new data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._data.markers import MARKER_CONFLICT, match_schemas
from somscape._data.schema import Column
from somscape.preprocessing.names import format_full_name

_VALUE_DOMAINS = {"mass": "raw mass", "linear": "raw", "log": "raw", "transformed": "transformed"}


def match_by_name(
    fitted: Sequence[Column],
    names: Sequence[str],
    schema: Sequence[Column],
    file_markers: Mapping[str, str | None] | None = None,
) -> list[str]:
    """Return the name in `schema` of each of the fitted `names`, matched by marker and name.

    `file_markers` has the fitted files' own marker where a panel replaced it; either is accepted.
    """
    if fitted is schema or fitted == schema:
        return list(names)
    labels = {(c.name, c.marker) for c in schema if not _has_conflict(c)}
    file_markers = file_markers or {}
    expected = {
        c.name: replace(c, marker=file_markers[c.name])
        if c.name in file_markers and (c.name, c.marker) not in labels
        else c
        for c in fitted
    }
    matches = match_schemas(list(expected.values()), schema)
    if missing := [format_full_name(expected[n]) for n in names if n not in matches.columns]:
        raise InputError(
            f"The data lack {len(missing)} of the {len(names)} columns that the model was fitted "
            f"on: {format_list(missing, 12)}. They have: "
            f"{format_list(list(map(format_full_name, schema)), 12)}."
        )
    for name in names:
        _require_compatible(expected[name], matches.columns[name], name in matches.conflicts)
    return [matches.columns[name].name for name in names]


def _has_conflict(column: Column) -> bool:
    return (column.left_out or "").startswith(MARKER_CONFLICT)


def _require_compatible(expected: Column, actual: Column, has_other_marker: bool) -> None:
    if not actual.numeric:
        raise InputError(f"The column {actual.name!r} is not numeric, as it was in the fit.")
    has_conflict = expected.marker and _has_conflict(actual)
    if has_conflict or has_other_marker:
        found = f"its {actual.left_out}" if has_conflict else f"here it is {actual.marker}"
        raise InputError(
            f"The model was fitted on {expected.marker} in {expected.name}, but {found}. If that "
            f"is the same marker, pass a --panel with the row {actual.name},{expected.marker}, or "
            "markers= to read."
        )
    before, now = (_VALUE_DOMAINS.get(c.measurement_type) for c in (expected, actual))
    if (
        before
        and now
        and before != now
        and ("transformed" in (before, now) or expected.name != actual.name)
    ):
        raise InputError(
            f"The model was fitted on {before} values of {actual.name!r}, and these look {now}. "
            f"Use the {before} files, or fit a new model on these."
        )
