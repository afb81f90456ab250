"""A panel: the table that names each channel's marker and says which ones define cell types."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name
from somscape._data.markers import MARKER_CONFLICT
from somscape._data.schema import EARLIER_RESULT, Column
from somscape.preprocessing.names import ColumnFinder
from somscape.preprocessing.selection import FittedColumns
from somscape.preprocessing.transforms import Transform, parse_transform

type PanelTable = dict[str, list[str]]

#: The accepted headers of each column, by priority. They include those of CATALYST and diffcyt.
_ALIASES = {
    "channel": ("fcs_colname", "channel", "channel_name"),
    "marker": ("marker", "antigen", "marker_name"),
    "marker_class": ("marker_class", "class"),
    "transformation": ("transformation",),
}
PANEL_HEADERS = tuple(alias for aliases in _ALIASES.values() for alias in aliases)
_CLASS_REASONS = {"type": None, "state": "state marker", "none": "class none in the panel"}


class Panel(NamedTuple):
    """A panel applied to a schema."""

    schema: tuple[Column, ...]  #: With the panel's markers, and all but its types excluded.
    state_columns: tuple[str, ...] = ()
    transforms: Mapping[str, Transform] = {}
    file_markers: Mapping[str, str | None] = {}  #: See `FittedColumns`.


def parse_panel(panel: object) -> PanelTable:
    """Return the known columns of a DataFrame, an Arrow table or a mapping of lists, as text."""
    if isinstance(panel, Mapping):
        columns = panel
    else:
        import narwhals

        try:
            columns = narwhals.from_native(panel, eager_only=True).to_dict(as_series=False)  # type: ignore[call-overload]
        except TypeError as error:
            raise InputError(
                "panel must be a path, a DataFrame or a dict of lists, with the columns channel, "
                f"marker and marker_class; got a {type(panel).__name__}."
            ) from error
    by_key = {normalize_name(str(header)): cells for header, cells in columns.items()}
    table = {}
    for header, aliases in _ALIASES.items():
        if key := next((key for key in map(normalize_name, aliases) if key in by_key), None):
            table[header] = [cell.strip() if isinstance(cell, str) else "" for cell in by_key[key]]
    if not table.keys() & {"channel", "marker"}:
        raise InputError(
            "The panel needs the columns channel, marker and marker_class; it has "
            f"{format_list(list(map(str, columns))) or 'none'}."
        )
    if len({len(cells) for cells in table.values()}) > 1:
        raise InputError("The panel's columns differ in length.")
    return table


def apply_panel(schema: Sequence[Column], table: PanelTable) -> Panel:
    """Apply a panel to `schema`. If it has no classes, every channel that it lists is a type."""
    finder = ColumnFinder(schema)
    blanks = [""] * len(next(iter(table.values())))
    has_classes = any(table.get("marker_class", ()))
    listed: dict[str, Column] = {}
    transforms, file_markers = {}, dict[str, str | None]()
    rows = zip(*(table.get(header, blanks) for header in _ALIASES), strict=True)
    for channel, marker, class_text, transform_text in rows:
        if not (name := channel or marker):
            continue
        marker_class = (normalize_name(class_text) or "none") if has_classes else "type"
        if marker_class not in _CLASS_REASONS:
            raise InputError(
                f"In the panel, the marker_class of {name!r} must be type, state or none; "
                f"got {class_text!r}."
            )
        if (column := finder.find_by_name(name)) is None:
            if marker_class == "none":
                continue
            raise InputError(f"In the panel: {finder.build_unknown_error(name)}")
        reason = (marker_class == "none" and column.left_out) or _CLASS_REASONS[marker_class]
        updated = replace(column, marker=marker or column.marker, left_out=reason)
        if listed.setdefault(column.name, updated) != updated:
            raise InputError(f"The panel lists {column.name!r} twice, with different values.")
        if (column.left_out or "").startswith(MARKER_CONFLICT):
            file_markers[column.name] = None
        elif column.marker not in (None, updated.marker):
            file_markers[column.name] = column.marker
        # Estimating a transform needs the column in every sample.
        if transform_text and (marker_class != "none" or column.measurement_type != "plain"):
            transforms[column.name] = parse_transform(transform_text)
    return Panel(
        tuple(
            listed.get(c.name) or replace(c, left_out=c.left_out or "not in the panel")
            for c in schema
        ),
        tuple(name for name, c in listed.items() if c.left_out == _CLASS_REASONS["state"]),
        transforms,
        file_markers,
    )


def get_panel_markers(panel: object) -> dict[str, str]:
    """Return the marker of each channel that has one."""
    table = parse_panel(panel)
    if not table.keys() >= {"channel", "marker"}:
        raise InputError("The panel needs the columns channel and marker.")
    return dict(filter(all, zip(table["channel"], table["marker"], strict=True)))


def build_panel(columns: FittedColumns) -> PanelTable:
    """Return the decisions of a fit as a table that `parse_panel` reads back."""
    schema = [c for c in columns.schema if c.numeric and c.left_out != EARLIER_RESULT]
    classes = dict.fromkeys(columns.state_columns, "state")
    classes |= dict.fromkeys(columns.transformer.names, "type")
    return {
        "channel": [column.name for column in schema],
        "marker": [column.marker or "" for column in schema],
        "marker_class": [classes.get(column.name, "none") for column in schema],
        "transformation": [columns.transforms[column.name].to_string() for column in schema],
        "reason": [column.left_out or "" for column in schema],
    }
