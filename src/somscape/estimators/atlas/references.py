"""Giving an atlas's state its references: after a fit, and after its landmarks have changed."""

from dataclasses import replace

import numpy as np

from somscape._base.validation import check_choice, check_count
from somscape.estimators.atlas.fitting import AtlasParams
from somscape.estimators.atlas.state import AtlasState
from somscape.landmarks.refinement import DEFAULT_REFERENCE_COUNT, MAX_REFERENCES, fit_references

_MAX_AUTO_VALUES = 2**24  # Limits the model of very wide rows to 64 MB.


def check_reference_count(value: object) -> int | str:
    if isinstance(value, str):
        return check_choice(value, "n_references, unless an integer,", ("auto", "all"))
    return check_count(value, "n_references", 0, MAX_REFERENCES)


def choose_reference_count(params: AtlasParams, row_count: int, column_count: int) -> int:
    if isinstance(params.n_references, int):
        return min(params.n_references, row_count)
    if params.n_references == "all":
        return check_count(row_count, "With n_references='all', the row count", 0, MAX_REFERENCES)
    if params.layout != "tsne":
        return 0
    return min(DEFAULT_REFERENCE_COUNT, _MAX_AUTO_VALUES // column_count, row_count)


def add_references(
    state: AtlasState, rows: np.ndarray, count: int, total_rows: int, n_jobs: int | None
) -> AtlasState:
    """Refine the map with `count` of `rows`, which are a sample of `total_rows` in random order.

    The landmarks move to where they are projected on the refined map.
    """
    references = fit_references(
        state.index, state.positions, rows, count, total_rows=total_rows, n_jobs=n_jobs
    )
    if references is None:
        return state
    return replace(state, positions=references.positions, references=references)


def transfer_references(
    old: AtlasState, new: AtlasState, rows: np.ndarray, n_jobs: int | None = -1
) -> AtlasState:
    """Return `new` with references, if `old` has any. Its landmarks keep their positions.

    If most landmarks of `new` are those of `old`, the references stay where they are. Otherwise as
    many of `rows`, which are finite and in the space of `new`, are embedded around the landmarks.
    """
    if old.references is None or old.positions.shape[1] != new.positions.shape[1]:
        return new
    landmarks = new.index.landmarks
    if landmarks.shape[1] == old.index.landmarks.shape[1]:
        is_unchanged = old.index.find_nearest(landmarks)[1] == 0
        if is_unchanged.mean() >= 0.5:
            return replace(new, references=old.references.with_landmarks(new.index, new.positions))
    count = len(old.references.table)
    references = fit_references(
        new.index, new.positions, rows, count, is_anchored=True, n_jobs=n_jobs
    )
    return replace(new, references=references)
