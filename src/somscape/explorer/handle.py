"""The Python interface of an open explorer."""

import numpy as np
from numpy.typing import ArrayLike

from somscape._base.errors import InputError
from somscape.estimators.atlas.estimator import Atlas
from somscape.explorer.engine import Engine
from somscape.explorer.session import Session


class Explorer:
    """An open explorer. Its atlas and selection stay readable after `close`."""

    _engine: Engine

    @property
    def atlas(self) -> Atlas:
        """The map on screen with every edit so far. Later edits do not change the result."""
        return self._engine.call(lambda session: session.workspace.edit.to_atlas())

    @property
    def selection(self) -> np.ndarray:
        """The ascending indices of the selected rows, counted through all inputs in order."""

        def get_indices(session: Session) -> np.ndarray:
            selection, loaded = session.workspace.selection, session.workspace.loaded
            mask = np.zeros(loaded.dataset.n_rows, bool)
            mask[loaded.to_dataset_rows(np.flatnonzero(selection.mask if selection else []))] = True
            return np.flatnonzero(loaded.dataset.restore_row_order(mask))

        return self._engine.call(get_indices)

    def select(self, rows: ArrayLike) -> None:
        """Select the rows with those indices, or those that a boolean mask marks."""

        def select_rows(session: Session) -> None:
            loaded = session.workspace.loaded
            mask = np.zeros(loaded.dataset.n_rows, bool)
            try:
                mask[np.asarray(rows) if np.size(rows) else []] = True
            except IndexError as error:
                raise InputError(
                    f"rows must be indices among {len(mask):,} rows, or a mask of them: {error}."
                ) from error
            # A table that is split into samples is explored in another order than the input's.
            mask = mask[np.argsort(loaded.dataset.restore_row_order(np.arange(len(mask))))]
            subset = loaded.subset_rows
            session.workspace.select_rows(mask if subset is None else mask[subset])

        self._engine.call(select_rows)
