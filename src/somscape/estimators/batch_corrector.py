"""Removing batch effects from a matrix."""

from typing import Self

import numpy as np
from sklearn.base import TransformerMixin

from somscape._base.errors import InputError
from somscape._base.validation import Seed, as_generator
from somscape._data.batch import RowResults
from somscape.estimators.base import Data, limits_threads
from somscape.estimators.batch_design import BatchLabels
from somscape.estimators.corrected import CorrectedEstimator
from somscape.estimators.preprocessor import Preprocessor


class BatchCorrector(TransformerMixin, CorrectedEstimator[None]):
    """Aligns batches where they hold the same populations, and keeps differences in abundance.

    Ensures: a row's result depends on that row, its batch and the model alone.

    Parameters
    ----------
    preprocessor : None, "auto" or Preprocessor, default None
        None takes the values as they are: transformed channels, or principal components.
    random_state : int, Generator or None, default 0
    n_jobs : int, default -1

    Attributes
    ----------
    batches_ : tuple of str
    preprocessor_, notes_, n_features_in_, feature_names_in_
    """

    _archive_name = "BatchCorrector"
    _transforms_skewed_columns = True

    def __init__(
        self,
        preprocessor: Preprocessor | str | None = None,
        *,
        random_state: Seed = 0,
        n_jobs: int = -1,
    ) -> None:
        self.preprocessor = preprocessor
        self.random_state = random_state
        self.n_jobs = n_jobs

    def _parse_params(self) -> None:
        return None

    @limits_threads
    def fit(
        self,
        X: Data,
        batches: BatchLabels,
        *,
        controls: BatchLabels = None,
        groups: BatchLabels = None,
    ) -> Self:
        """Learn each batch's correction from a sample of its rows.

        Parameters
        ----------
        batches : a label for each row or sample, a mapping by sample name, or a column's name.
        controls : booleans in those forms, or "COLUMN=VALUE". Only these rows are learned from.
        groups : labels in those forms. Differences between groups are kept.
        """
        corrector, source = self._start_fit(X)
        source = self._attach_batches(source, batches, controls, groups)
        if source.batches is None:
            raise InputError("batches must give each row's batch; got None.")
        rng = as_generator(self.random_state)
        corrector._fit_pipeline(source, rng)
        corrector._fit_correction(source, rng)
        corrector._log_model_notes()
        return self._set_fitted_state(corrector)

    @limits_threads
    def transform(self, X: Data, batches: BatchLabels = None) -> np.ndarray:
        """Return corrected float32 rows. A new batch is corrected toward the fitted reference."""
        corrector, source = self._bind_batches(X, batches)
        return corrector._map_rows(source, _get_values)["values"]

    def fit_transform(
        self,
        X: Data,
        batches: BatchLabels,
        *,
        controls: BatchLabels = None,
        groups: BatchLabels = None,
    ) -> np.ndarray:
        return self.fit(X, batches, controls=controls, groups=groups).transform(X, batches)

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        self._require_fitted()
        return self.preprocessor_.get_feature_names_out()


def _get_values(matrix: np.ndarray, n_jobs: int | None) -> RowResults:
    return {"values": matrix}
