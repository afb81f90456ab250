"""Commands that cut the dendrogram and name populations."""

from collections import Counter
from dataclasses import replace

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_count
from somscape.estimators.atlas.regions import NamedRegion
from somscape.estimators.atlas.state import parse_population_name
from somscape.explorer.commands.registry import Count, Indices, Name, command
from somscape.explorer.edit_state import EditState
from somscape.explorer.session import Session
from somscape.explorer.settings import Json
from somscape.explorer.workspace import Workspace


@command
def set_cut(session: Session, n_clusters: Count, gesture: int | None = None) -> None:
    edit = session.workspace.edit.recluster()
    edit = edit.with_parameters(n_clusters, edit.features.preprocessor)
    session.workspace.push_edit(edit, "the number of clusters", gesture)


@command
def set_name(
    session: Session, name: Name, ids: Indices | None = None, populations: list[Name] | None = None
) -> None:
    """Name the landmarks `ids`, and rename the `populations` that are named row by row."""
    edit, name = session.workspace.edit, parse_population_name(name)
    named = _rename_row_populations(edit, populations or [], name)
    named = named.with_name(np.isin(edit.ids, ids or []), name)
    if named is not edit:
        session.workspace.push_edit(named, "the name")


def _rename_row_populations(edit: EditState, old_names: list[str], name: str) -> EditState:
    names = {old_name: name for old_name in old_names if old_name != name}
    if (classifier := edit.state.classifier) and names.keys() & classifier.names:
        edit = edit.with_state(replace(edit.state, classifier=classifier.rename(names)))
    if any(old_name in names for old_name, _ in edit.state.regions):
        regions = [NamedRegion(names.get(old, old), region) for old, region in edit.state.regions]
        edit = edit.with_regions(region for region in regions if region.name)
    return edit


@command
def name_selection(session: Session, name: Name) -> Json:
    """Name the selected rows: as whole groups, else as a region, else by their landmarks."""
    workspace, name = session.workspace, parse_population_name(name)
    if not name or (selection := workspace.selection) is None:
        raise InputError("Select some rows, and give them a name.")
    edit, projected, groups = workspace.edit, workspace.project_all(), workspace.groups
    mask, old_counts = selection.mask & (projected.landmark >= 0), _count_populations(workspace)
    totals = projected.count_by_landmark(len(edit.ids))
    selected = np.bincount(projected.landmark[mask], minlength=len(totals))
    members = np.isin(edit.state.clusters, edit.state.clusters[selected > 0])
    codes = groups.get_codes(projected)[mask]
    selected_groups = np.unique(codes)
    if mask.sum() == totals[members].sum() and np.array_equal(
        codes, groups.cluster_groups[edit.state.clusters[projected.landmark[mask]]]
    ):
        edit = edit.with_name(members, name)
    elif (
        edit.state.classifier and len(codes) == groups.count_rows(projected)[selected_groups].sum()
    ):
        old_names = [groups.names[group] for group in selected_groups]
        edit = _rename_row_populations(edit, old_names, name)
        edit = edit.with_name(np.isin(edit.landmark_names, old_names), name)
    elif selection.region:
        if edit.features.encoder.donors is None:  # Else it may have rows that no plot shows.
            workspace.row_names.add_region(selection.region, mask)
        edit = edit.with_regions([*edit.state.regions, NamedRegion(name, selection.region)])
    else:
        members = (2 * selected >= totals) & (selected > 0)
        if not members.any():
            raise InputError(
                "These rows are less than half of any landmark's. Lasso them on the map to name "
                "them row by row."
            )
        edit = edit.with_name(members, name)
    if name not in edit.state.populations:
        raise InputError("None of the selected rows is on the map.")
    workspace.push_edit(edit, "the name")
    return {"notice": _describe_naming(workspace, name, old_counts)}


def _count_populations(workspace: Workspace) -> Counter[str]:
    groups = workspace.groups
    counts = groups.count_rows(workspace.project_all()).tolist()
    return Counter({name: n for name, n in zip(groups.names, counts, strict=True) if name})


def _describe_naming(workspace: Workspace, name: str, old_counts: Counter[str]) -> str:
    """State the total of population `name`, and of each other one that lost rows to it."""
    assert workspace.selection is not None
    counts, groups = _count_populations(workspace), workspace.groups
    sentences = [f"{name} has {format_count(counts[name], 'row')}."]
    codes = groups.get_codes(workspace.project_all())[workspace.selection.mask]
    if missed_count := np.count_nonzero(codes != groups.names.index(name)):
        sentences.append(f"{missed_count:,} of the selected rows are not in it.")
    if extra_count := counts[name] - (len(codes) - missed_count):
        sentences.append(f"{extra_count:,} of its rows are not selected.")
    sentences += [
        f"{other} lost {count:,} and has {format_count(counts[other], 'row')}."
        for other, count in (old_counts - counts).items()
    ]
    return " ".join(sentences)
