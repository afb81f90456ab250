"""Replacing the landmarks, positions or projection settings of an atlas's state."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from somscape._data.matrices import select_finite_rows
from somscape.estimators.atlas.fitting import AtlasParams, build_atlas_state, compute_positions
from somscape.estimators.atlas.references import transfer_references
from somscape.estimators.atlas.state import AtlasState, ProjectionSettings
from somscape.estimators.base import require_rows
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.projection import Projector, as_positions


def edit_state(
    state: AtlasState,
    rows: np.ndarray,
    params: AtlasParams,
    landmarks: ArrayLike | None,
    positions: ArrayLike | None,
    projection: ProjectionSettings,
) -> AtlasState:
    """Return the state for `Atlas.edited`. Another layout or projection drops the references."""
    if params.layout != state.layout or projection != state.projection:
        state = replace(state, references=None)
    index = state.index if landmarks is None else LandmarkIndex(landmarks, params.device)
    points = None if positions is None else as_positions(positions, index.landmarks)
    if landmarks is not None:
        rows = select_finite_rows(np.ascontiguousarray(rows, np.float32))
        require_rows(len(rows))
        rebuilt = replace(
            build_atlas_state(index, rows, rows, params, points),
            regions=state.regions,
            classifier=state.classifier,
        )
        state = transfer_references(state, rebuilt, rows, params.n_jobs)
    elif points is not None:
        state = state.with_positions(points)
    elif params.layout != state.layout:
        state = state.with_positions(compute_positions(index.landmarks, params))
    Projector(index, state.positions, *projection)  # Validates the settings.
    return replace(state, layout=params.layout, projection=projection)
