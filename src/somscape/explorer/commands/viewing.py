"""Commands that select rows, read them, and change how they are shown."""

from typing import Annotated

import numpy as np
from pydantic import Field

from somscape._base.errors import InputError
from somscape._base.formatting import format_count
from somscape._base.polygons import find_points_in_polygon
from somscape.estimators.atlas.regions import RegionStep
from somscape.explorer.commands.registry import (
    Ids,
    Index,
    Indices,
    Name,
    command,
    positional_command,
)
from somscape.explorer.row_details import describe_row
from somscape.explorer.selection import SelectionMode, find_nearest_row
from somscape.explorer.session import Session
from somscape.explorer.settings import ALL_OTHERS, Json, Point, ViewName


@command
def set_style(session: Session, **changes: object) -> None:
    if "column" in changes:
        changes = {"categorical": None} | changes
    if "grouping" in changes:
        changes = {"first": 0, "second": ALL_OTHERS} | changes
    style = session.workspace.style.with_changes(changes)
    if changes.get("by") == "comparison":
        measures = session.workspace.load_comparisons().measures
        if style.measure not in measures:
            style = style.with_changes({"measure": next(iter(measures))})
    session.workspace.get_color_map(style)  # Raises for a style that cannot be drawn.
    session.workspace.style = style


@command
def set_pane(session: Session, **changes: object) -> None:
    workspace = session.workspace
    pane = workspace.pane.with_changes(changes)
    for name in (pane.x, pane.y):
        workspace.data.require_numeric(name)
    workspace.pane = pane


@command
def inspect_column(session: Session, name: str) -> None:
    session.workspace.inspected_column = session.workspace.data.require_numeric(name)


@command
def select_polygon(
    session: Session,
    vertices: Annotated[list[Point], Field(min_length=3, max_length=10_000)],
    view: ViewName = "map",
    mode: SelectionMode = "new",
) -> None:
    workspace, polygon = session.workspace, np.array(vertices, np.float64)
    mask = find_points_in_polygon(workspace.get_points(view).xy, polygon)
    if view == "plot":
        step = workspace.plot.to_region_step(polygon)
    else:
        step = None if workspace.shows_uncorrected else RegionStep("add", polygon)
    workspace.select_rows(mask, mode, [step] if step else [])


@command
def select_landmarks(session: Session, ids: Ids, mode: SelectionMode = "new") -> None:
    workspace = session.workspace
    members = np.isin(workspace.edit.ids, ids)
    mask = np.append(members, False)[workspace.project_all().landmark]
    workspace.select_rows(mask, mode, [RegionStep(landmarks=np.flatnonzero(members))])


@positional_command
def select_groups(session: Session, groups: Indices, mode: SelectionMode = "new") -> None:
    workspace = session.workspace
    mask = np.isin(workspace.groups.get_codes(workspace.project_all()), groups)
    workspace.select_rows(mask, mode, workspace.groups.to_region_steps(groups))


@positional_command
def select_category(session: Session, category: Index, mode: SelectionMode = "new") -> None:
    workspace = session.workspace
    if workspace.style.by == "cluster":
        select_groups(session, [category], mode)
    elif get_codes := workspace.color_map.get_codes:
        workspace.select_rows(get_codes(workspace.project_all()) == category, mode)
    else:
        raise InputError("The map is not coloured by categories.")


@command
def select_text(session: Session, query: Name) -> Json | None:
    """Select the rows that contain `query` in a text column; an empty one selects none."""
    workspace = session.workspace
    if not query.strip():
        return clear_selection(session)
    mask = workspace.data.search_text(query.strip())
    workspace.select_rows(mask)
    return {"notice": f"Found “{query.strip()}” in {format_count(int(mask.sum()), 'row')}."}


@command
def clear_selection(session: Session) -> None:
    session.workspace.set_selection(None)


@command
def describe_nearest_row(
    session: Session,
    position: Point,
    radii: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=2, max_length=2)],
    view: ViewName = "map",
) -> Json | None:
    workspace = session.workspace
    if workspace.projection_cache.get_complete(workspace.edit) is None:
        return None
    xy = workspace.get_points(view).xy
    row = find_nearest_row(xy, position, radii)
    return None if row is None else describe_row(workspace, row) | {"position": xy[row].tolist()}
