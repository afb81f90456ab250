"""The base of the estimators whose pipeline may correct batch effects."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from somscape._base.errors import InputError
from somscape._data.source import Source
from somscape.estimators.base import Data, limits_threads
from somscape.estimators.batch_design import BatchLabels, attach_batches, has_label_column
from somscape.estimators.preprocessed import PreprocessedEstimator

if TYPE_CHECKING:
    from somscape.estimators.batch_correction import BatchCorrection


class CorrectedEstimator[Params](PreprocessedEstimator[Params]):
    """An estimator that takes `batches`."""

    @property
    def _correction(self) -> BatchCorrection | None:
        self._require_fitted()
        return cast("BatchCorrection | None", next(iter(self._pipeline.corrections), None))

    @property
    def batches_(self) -> tuple[str, ...]:
        """The batches that have a correction."""
        return tuple(self._correction.maps) if self._correction else ()

    def _get_model_notes(self) -> tuple[str, ...]:
        return self._correction.notes if self._correction else ()

    @staticmethod
    def _attach_batches(
        source: Source, batches: BatchLabels, controls: BatchLabels, groups: BatchLabels
    ) -> Source:
        if batches is not None:
            return attach_batches(source, batches, controls, groups)
        if controls is not None or groups is not None:
            raise InputError("controls and groups guide a batch correction: pass batches as well.")
        return source

    def _fit_correction(self, source: Source, rng: np.random.Generator) -> None:
        """Learn a correction, if `source` has batches."""
        if source.batches:
            from somscape.estimators.batch_fitting import fit_correction

            step = fit_correction(self._pipeline, source, rng, self.n_jobs)
            self._pipeline = replace(self._pipeline, corrections=(step,))

    def _open(self, X: Data) -> Source:
        """Open `X`, and take its batches from the column that gave the fitted ones."""
        source = super()._open(X)
        if source.batches or not self.__sklearn_is_fitted__() or not self._correction:
            return source
        column = self._correction.requests[0]
        return (
            attach_batches(source, column)
            if column and has_label_column(source, column)
            else source
        )

    def _label_rows(self, X: Data, batches: BatchLabels) -> Data:
        """Return `X` with `batches` attached, if they are given."""
        if batches is None:
            return X
        if self._correction is None:
            raise InputError("The model was fitted without batches, so it cannot correct any.")
        return attach_batches(super()._open(X), batches)

    def _bind_batches(
        self,
        X: Data,
        batches: BatchLabels,
        controls: BatchLabels = None,
        groups: BatchLabels = None,
    ) -> tuple[Self, Data]:
        """Return this estimator, or a copy that corrects the new batches too, and its input."""
        X = self._label_rows(X, batches)
        if (step := self._correction) is None:
            return self, X
        source = self._open(X)
        if (design := source.batches) is None or set(design.labels.names) <= step.maps.keys():
            return self, source
        from somscape.estimators.batch_fitting import extend_pipeline

        def choose_labels(
            given: BatchLabels, attached: BatchLabels, saved: str | None
        ) -> BatchLabels:
            is_present = saved and has_label_column(source, saved.partition("=")[0])
            return given if given is not None else attached or (saved if is_present else None)

        others = map(choose_labels, (controls, groups), design[1:], step.requests[1:], strict=True)
        source, estimator = attach_batches(source, design.labels, *others), copy.copy(self)
        estimator._pipeline = extend_pipeline(self._pipeline, source, self.n_jobs)
        estimator._filters = estimator._pipeline.filters
        if estimator._get_model_notes() != self._get_model_notes():
            estimator._log_model_notes()
        return estimator, source

    @limits_threads
    def add_batches(
        self,
        X: Data,
        batches: BatchLabels,
        *,
        controls: BatchLabels = None,
        groups: BatchLabels = None,
    ) -> Self:
        """Return a model that also corrects the new batches of `X`, toward the saved reference."""
        return self._bind_batches(X, batches, controls, groups)[0]
