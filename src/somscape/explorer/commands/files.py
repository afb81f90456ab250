"""Commands that open files or sub-maps, and export."""

from dataclasses import replace

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape.estimators.atlas.regions import NamedRegion, Region, RegionStep
from somscape.explorer import exports
from somscape.explorer.commands.registry import command
from somscape.explorer.edit_state import EditState, is_same_space
from somscape.explorer.loading import load_selected_files, load_subset
from somscape.explorer.session import Session
from somscape.explorer.settings import Json
from somscape.explorer.workspace import Workspace


@command
def list_directory(session: Session, directory: str | None = None) -> Json:
    return session.sandbox.list_directory(directory)


@command
def open_files(session: Session, paths: list[str], keep_map: bool = False) -> Json:
    workspace = session.workspace
    atlas = workspace.edit.to_atlas() if keep_map else None
    loaded = load_selected_files(paths, session.sandbox, workspace.loaded, atlas)
    notices = [session.open_workspace(loaded, depth=1), session.workspace.notice]
    return {"notice": " ".join([f"Opened {loaded.title}.", *notices, *loaded.dataset.notes[:3]])}


@command
def map_selection(session: Session) -> None:
    """Fit a new atlas to the selected rows, and show it."""
    workspace = session.workspace
    if workspace.selection is None:
        raise InputError("Select the rows to map.")
    projected, groups = workspace.project_all(), workspace.groups
    mask = workspace.selection.mask & (projected.landmark >= 0)
    codes = groups.get_codes(projected)
    group = codes[mask.argmax()]
    title = groups.labels[group] if (mask == (codes == group)).all() else "Selected rows"
    atlas, region = workspace.edit.to_atlas(), workspace.selection.region
    loaded = load_subset(workspace.loaded, atlas, mask, title, region)
    session.open_workspace(loaded, depth=len(session.workspaces))


@command
def close_workspace(session: Session) -> Json:
    """Go back. The populations that were named in a sub-map become part of its parent."""
    child = session.workspace
    child.pause_training()
    edit = None
    if child.loaded.subset is not None and child.edit.state.populations:
        edit = _adopt_populations(session.workspaces[-2], child)
    if edit is None:
        return {"notice": session.close_workspace()}
    if child.edit.gates == child.initial.gates:
        child.exported = child.edit
    saved = session.close_workspace()
    session.workspace.push_edit(edit, "the sub-map's names")
    names = format_list(child.edit.state.populations, 8)
    return {"notice": f"Named from the sub-map: {names}. {saved}".rstrip()}


def _adopt_populations(parent: Workspace, child: Workspace) -> EditState | None:
    """Add the child's populations as regions within the parent's selection, if that is a region."""
    scope = parent.selection.region if parent.selection else None
    if scope is None or not is_same_space(parent.edit.features, child.edit.features):
        return None
    names, groups = child.edit.state.populations, child.groups
    # Clusters and other regions need no positions, so the sub-map's references are not kept.
    snapshot = replace(child.edit.map_snapshot, references=None)
    regions = list(parent.edit.state.regions)
    for name in names:
        steps = (
            *groups.to_region_steps([groups.names.index(name)]),
            RegionStep("intersect", region=scope),
        )
        regions.append(NamedRegion(name, Region(snapshot, steps)))
    return parent.edit.with_regions(regions)


@command
def list_exports(session: Session) -> Json:
    names = exports.get_default_names(session)
    return {"directory": str(session.sandbox.output_directory), "names": names}


@command
def write_export(session: Session, export_type: exports.ExportType, name: str = "") -> Json:
    session.workspace.pause_training()
    return {"notice": exports.write_export(session, export_type, name)}
