"""Keeping edits in a file, and merging them with names that were given elsewhere meanwhile."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._base.serialization import read_archive, write_archive
from somscape.estimators.atlas.estimator import Atlas
from somscape.explorer.edit_state import EditState


def compute_map_digest(atlas: Atlas) -> str:
    """Return a hash of the map and of what filters, gates or classifies its rows.

    It ignores the clusters' names, which `merge_names` reconciles.
    """
    state, pipeline, gates = atlas._state, atlas._pipeline, atlas.gates_
    arrays = [atlas.landmarks_, atlas.positions_, atlas.landmark_clusters_]
    steps = [type(step).__name__ for step in (*pipeline.filters, *pipeline.corrections)]
    others = [steps, gates and gates.to_state(), [name for name, _ in state.regions]]
    if state.classifier:
        arrays.append(state.classifier.output_weights)
        others.append(list(state.classifier.names))
    content = b"".join(array.astype(np.float32).tobytes() for array in arrays)
    return hashlib.sha256(content + json.dumps(others).encode()).hexdigest()[:8]


def write_edits(path: Path, edit: EditState, base: EditState) -> None:
    """Write `edit` as an atlas file that also records how it relates to `base`."""
    base_indices = {landmark_id: index for index, landmark_id in enumerate(base.ids.tolist())}
    relation = {
        "base_indices": np.array([base_indices.get(i, -1) for i in edit.ids.tolist()]),
        "base_names": base.state.cluster_names,
        "pinned": edit.pinned,
        "n_clusters": edit.n_clusters,
    }
    path.parent.mkdir(exist_ok=True)
    write_archive(path, "Atlas", edit.to_atlas().to_state() | {"explorer": relation})


def read_edits(path: Path, base: EditState) -> tuple[EditState, str]:
    """Return the saved edits of `base`, merged with its newer names as by `merge_names`."""
    state = read_archive(path)[1]
    try:
        atlas = Atlas.from_state(state).set_params(device=base.atlas.device)
        edit, relation = EditState.from_atlas(atlas, base.features.data), state["explorer"]
        ids = np.where(relation["base_indices"] >= 0, base.ids[relation["base_indices"]], edit.ids)
        edit = replace(edit, ids=ids, pinned=relation["pinned"], n_clusters=relation["n_clusters"])
        old_base = base.with_state(base.state.with_names(dict(enumerate(relation["base_names"]))))
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"The saved edits in {path} cannot be read ({error}). Move or delete that file."
        ) from error
    return merge_names(edit, old_base, base.atlas)


def merge_names(edit: EditState, base: EditState, other: Atlas) -> tuple[EditState, str]:
    """Apply to `edit` the names in which `other` differs from `base`, whose map it has.

    Where both renamed a landmark, `edit` wins. Also returns a notice of that, if it happened.
    """
    overruled = []
    names = zip(base.state.cluster_names, other.cluster_names_, strict=True)
    for cluster, (old_name, new_name) in enumerate(names):
        if new_name == old_name:
            continue
        members = np.isin(edit.ids, base.ids[base.state.clusters == cluster])
        clusters, is_added = edit.state.clusters, ~np.isin(edit.ids, base.ids)
        members |= is_added & ~np.isin(clusters, clusters[~members & ~is_added])
        if new_name and not np.isin(edit.landmark_names[members], [old_name, new_name]).all():
            overruled.append(new_name)
        edit = edit.with_name(members & (edit.landmark_names == old_name), new_name)
    notice = f" Your names replace these, given meanwhile: {format_list(overruled)}."
    return edit, notice if overruled else ""
