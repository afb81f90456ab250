"""Commands that draw and edit gates in the plot. An edit applies to every sample."""

from dataclasses import replace
from itertools import count
from typing import Annotated

from pydantic import Field

from somscape._base.errors import InputError
from somscape.explorer.commands.registry import Name, command
from somscape.explorer.gate_cache import list_trees, map_trees
from somscape.explorer.gate_geometry import (
    ShapeName,
    build_shape,
    can_plot,
    parse_outline,
)
from somscape.explorer.selection import SelectionMode
from somscape.explorer.session import Session
from somscape.explorer.settings import Point
from somscape.explorer.workspace import Workspace
from somscape.gating import shapes
from somscape.gating.gate_set import GateSet
from somscape.gating.tree import Gate, GateTree

Vertices = Annotated[list[Point], Field(max_length=1000)]


@command
def preview_gate(
    session: Session, shape: ShapeName | None = None, vertices: Vertices | None = None
) -> None:
    """Highlight the rows of a gate that is being dragged; without arguments, stop that."""
    outline = parse_outline(shape, vertices or []) if shape else None
    session.workspace.gate_draft = outline and outline.to_polygon().tolist()


@command
def add_gate(session: Session, shape: ShapeName, vertices: Vertices) -> None:
    """Add a gate within that of the plotted rows, and select its rows."""
    workspace = session.workspace
    workspace.gate_draft = None
    used_names = {gate.name for tree in list_trees(workspace.edit.gates) for gate in tree}
    name = next(name for number in count(1) if (name := f"Gate {number}") not in used_names)
    outline = parse_outline(shape, vertices)
    gate = Gate(
        name, build_shape(outline, workspace.plot.axes, _list_axes(workspace)), workspace.plot_gate
    )
    _put_gate(workspace, gate, "the new gate")


@command
def move_gate(session: Session, path: str, vertices: Vertices) -> None:
    workspace = session.workspace
    workspace.gate_draft = None
    gate, outline = _require_editable(workspace, path), workspace.get_gate_outline(path)
    if outline is None or not outline.is_exact:
        raise InputError(f"The gate {path!r} cannot be moved in this plot.")
    outline = parse_outline(outline.shape, vertices)
    own_axes = dict(zip(workspace.gated.by_path[path].columns, gate.shape.axes, strict=True))
    shape = build_shape(outline, workspace.plot.axes, _list_axes(workspace) | own_axes)
    _put_gate(workspace, replace(gate, shape=shape), "the gate's move")


@command
def rename_gate(session: Session, path: str, name: Name) -> None:
    workspace, name = session.workspace, " ".join(name.split())
    if name == _require_editable(workspace, path).name:
        return
    old_gates = workspace.edit.gates
    gates = map_trees(old_gates, lambda tree: tree.rename(path, name))
    if len(gates.paths) != len(old_gates.paths):
        raise InputError(f"Another sample has a gate named {name!r} there.")
    paths, pane = dict(zip(old_gates.paths, gates.paths, strict=True)), workspace.pane
    _push_gates(workspace, gates, "the gate's name")
    workspace.pane = pane.with_changes(
        {"gate": paths.get(pane.gate, ""), "active_gate": paths.get(pane.active_gate, "")}
    )


@command
def remove_gate(session: Session, path: str) -> None:
    """Remove a gate with all that depend on it."""
    workspace = session.workspace
    _require_editable(workspace, path)
    gates = map_trees(workspace.edit.gates, lambda tree: tree.without(path))
    _push_gates(workspace, gates, "the gate's removal")


@command
def select_gate(session: Session, path: str, mode: SelectionMode = "new") -> None:
    """Select a gate's rows, and show it in the plot of its parent's rows."""
    workspace = session.workspace
    gate, columns = _require_gate(workspace, path), workspace.gated.by_path[path].columns
    changes = {"active_gate": path, "gate": gate.parent}
    is_plotted = workspace.get_gate_outline(path) is not None
    if (
        not is_plotted
        and can_plot(gate.shape)
        and set(columns) <= set(workspace.data.numeric_columns)
    ):
        changes |= dict(zip("xy", columns, strict=False))
    workspace.pane = workspace.pane.with_changes(changes)
    workspace.select_gate(path, mode)


def _require_gate(workspace: Workspace, path: str) -> Gate:
    if path not in workspace.gated.by_path:
        raise InputError(f"There is no gate {path!r}.")
    return workspace.gated.by_path[path].gate


def _require_editable(workspace: Workspace, path: str) -> Gate:
    gate = _require_gate(workspace, path)
    if path in workspace.edit.filter_gates:
        raise InputError(
            f"The gate {path!r} selects the rows of this map, so it cannot be changed here."
        )
    return gate


def _list_axes(workspace: Workspace) -> dict[str, shapes.Axis]:
    markers = {column.name: column.marker for column in workspace.data.schema}
    return {
        axis.name: shapes.Axis(axis.name, axis.transform, markers[axis.name])
        for axis in workspace.plot.axes
    }


def _push_gates(workspace: Workspace, gates: GateSet, label: str) -> None:
    workspace.evaluate_gates(gates)
    workspace.push_edit(workspace.edit.with_gates(gates), label)


def _put_gate(workspace: Workspace, gate: Gate, label: str) -> None:
    def add_to_tree(tree: GateTree) -> GateTree:
        return tree.with_gate(gate) if not gate.parent or gate.parent in tree else tree

    _push_gates(workspace, map_trees(workspace.edit.gates, add_to_tree), label)
    workspace.pane = workspace.pane.with_changes({"active_gate": gate.path})
    workspace.select_gate(gate.path, "new", amend=True)
