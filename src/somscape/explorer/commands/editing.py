"""Commands that edit the map. One that names a landmark that no longer exists does nothing."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from somscape._base.errors import InputError
from somscape._base.formatting import format_count
from somscape.estimators.atlas.state import ProjectionSettings
from somscape.explorer.columns import change_column
from somscape.explorer.commands.registry import Count, Ids, command
from somscape.explorer.session import Session
from somscape.explorer.settings import Json, Point
from somscape.preprocessing.transforms import Transform

_NEW_LANDMARK_ROWS = 10


@command
def move_landmarks(
    session: Session,
    ids: Ids,
    positions: list[Point],
    gesture: int | None = None,
    dragging: bool = False,
) -> None:
    if len(positions) != len(ids):
        raise InputError("Bad request: each landmark needs one position.")
    workspace, edit = session.workspace, session.workspace.edit
    workspace.dragged_ids = ids if dragging else []
    if (indices := edit.find_landmarks(ids)) is not None:
        moved = edit.positions.copy()
        moved[indices] = positions
        if not np.array_equal(moved, edit.positions):
            workspace.push_edit(edit.with_positions(moved), "the move", gesture)


@command
def cancel_gesture(session: Session, gesture: int) -> None:
    session.workspace.history.cancel_gesture(gesture)
    session.workspace.dragged_ids = []


@command
def add_landmark(session: Session, position: Point) -> None:
    """Add a landmark at the mean of the rows nearest to `position` on the map."""
    workspace, edit = session.workspace, session.workspace.edit
    cache = workspace.projection_cache
    projected = cache.get_complete(edit) or cache.project_preview(edit)
    distances = np.hypot(*(projected.xy - np.array(position, np.float32)).T)
    count = min(_NEW_LANDMARK_ROWS, len(distances) - projected.excluded_count)
    rows = np.argpartition(distances, count - 1)[:count]
    matrix = edit.features.read_rows(rows if projected.rows is None else projected.rows[rows])
    landmark = matrix.mean(axis=0, keepdims=True, dtype=np.float64)
    workspace.push_edit(edit.add_landmarks(landmark, np.array([position])), "the new landmark")


@command
def duplicate_landmarks(session: Session, ids: Ids) -> Json | None:
    workspace = session.workspace
    if (indices := workspace.edit.find_landmarks(ids)) is None:
        return None
    workspace.push_edit(workspace.edit.duplicate_landmarks(indices), "the duplication")
    return {"ids": workspace.edit.ids[-len(ids) :].tolist()}


@command
def remove_landmarks(session: Session, ids: Ids) -> None:
    workspace = session.workspace
    if (indices := workspace.edit.find_landmarks(ids)) is not None:
        workspace.push_edit(workspace.edit.remove_landmarks(indices), "the removal")


@command
def pin_landmarks(session: Session, ids: Ids) -> None:
    """Pin the landmarks, or unpin them if all are pinned."""
    edit = session.workspace.edit
    if (indices := edit.find_landmarks(ids)) is not None:
        pinned = edit.pinned.copy()
        pinned[indices] = not pinned[indices].all()
        session.workspace.push_edit(replace(edit, pinned=pinned), "the pinning")


@command
def scatter_landmarks(session: Session, n_landmarks: Count) -> Json:
    workspace = session.workspace
    edit = workspace.edit.scatter_landmarks(n_landmarks, workspace.trainer.rng)
    workspace.push_edit(edit, "the scattering")
    return {"notice": f"Scattered {format_count(len(edit.ids), 'landmark')}, ready for training."}


@command
def set_training(session: Session, **changes: object) -> None:
    session.workspace.set_training(session.workspace.training.with_changes(changes))


@command
def set_projection(
    session: Session,
    n_neighbors: Annotated[int, Field(ge=1, le=64)] | None = None,
    boost: Annotated[float, Field(ge=0, le=100)] | None = None,
    adjust: Annotated[float, Field(ge=0, le=100)] | None = None,
    gesture: int | None = None,
) -> None:
    edit = session.workspace.edit
    current = edit.state.projection
    projection = ProjectionSettings(
        n_neighbors or current.n_neighbors,
        current.boost if boost is None else boost,
        current.adjust if adjust is None else adjust,
    )
    session.workspace.push_edit(edit.with_projection(projection), "the placing", gesture)


@command
def set_column(
    session: Session,
    name: str,
    transform: Literal["none", "asinh", "log", "logicle"] | None = None,
    parameters: list[float] | None = None,
    weight: Annotated[float, Field(gt=0)] | None = None,
    used: bool | None = None,
    gesture: int | None = None,
) -> None:
    """Change a column. A `transform` without `parameters` has them estimated."""
    workspace = session.workspace
    requested = Transform(transform, tuple(parameters or ())) if transform else None
    name = workspace.data.require_numeric(name)
    edit = change_column(workspace.edit.recluster(), name, requested, weight, used)
    workspace.push_edit(edit, "the column's settings", gesture)


@command
def reset_edits(session: Session) -> Json:
    session.workspace.pause_training()
    session.workspace.push_edit(session.workspace.initial, "the reset")
    return {"notice": "The map is as it was opened. Undo brings your edits back."}


@command
def undo(session: Session) -> None:
    session.workspace.history.undo()
    session.workspace.pause_training()


@command
def redo(session: Session) -> None:
    session.workspace.history.redo()
    session.workspace.pause_training()
