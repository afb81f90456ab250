"""The base of the estimators that have a `preprocessor` parameter."""

import copy
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from somscape._base.errors import InputError
from somscape._base.serialization import File, State, write_archive
from somscape._data.source import FilteredSource, Source
from somscape._parallel.executor import get_executor
from somscape.estimators.base import Data, Estimator
from somscape.estimators.preprocessor import Preprocessor
from somscape.preprocessing.pipeline import BatchReader, Pipeline, RowFilter, Step

if TYPE_CHECKING:
    from somscape.gating.gate_set import GateSet

_MIN_FIRST_BATCH_ROWS = 50


class PreprocessedEstimator[Params](Estimator[Params]):
    """An estimator whose pipeline takes its columns from `preprocessor_`."""

    preprocessor: Preprocessor | str | None
    preprocessor_: Preprocessor
    _archive_name: ClassVar[str]  #: What a model file calls the class.
    #: Whether "auto" transforms a table's skewed columns. Their tails are a detector's signal.
    _transforms_skewed_columns: ClassVar[bool] = False
    #: Whether it uses the preprocessor's `FeatureEncoder`.
    _encodes_features: ClassVar[bool] = False
    _filters: tuple[Step[RowFilter], ...] = ()  #: Those of the next `fit`.
    _gates: GateSet | None = None

    def _add_filter(self, step: Step[RowFilter]) -> Self:
        """Make `fit` learn from the rows that pass `step`, and save it after earlier filters."""
        self._filters += (step,)
        return self

    def _start_fit(self, X: Data, *, ordered: bool = False) -> tuple[Self, Source]:
        estimator, source = super()._start_fit(X, ordered=ordered)
        estimator._filters, estimator._gates = self._filters, self._gates
        return estimator, source

    def _select_passing_rows(self, source: Source) -> Source:
        """Return the rows of `source` that pass `_filters`."""
        if not self._filters:
            return source
        reader = BatchReader((), np.asarray, tuple(step.bind(source) for step in self._filters))
        view = FilteredSource(source, reader.passes_filters, get_executor(source, self.n_jobs))
        if not view.get_chunks():
            raise InputError("The row filters exclude every row, so there is nothing to fit.")
        return view

    @property
    def _uses_cosine(self) -> bool:
        return self._settings.get("metric") == "cosine"

    def __sklearn_clone__(self) -> Self:
        """Keep a fitted preprocessor fitted: it is a parameter, not something to learn again."""
        cloned = super().__sklearn_clone__()
        if self._filters:
            cloned._filters = self._filters
        if self._gates:
            cloned._gates = self._gates
        if _get_fitted(self.preprocessor):
            cloned.preprocessor = copy.copy(self.preprocessor)
        return cloned

    def _fit_pipeline(
        self, source: Source, rng: np.random.Generator, *, is_first_batch: bool = False
    ) -> None:
        """Fit what the `preprocessor` parameter requests. A fitted one is used unchanged."""
        if fitted := _get_fitted(self.preprocessor):
            self._set_preprocessor(copy.copy(fitted), source)
            return
        if isinstance(self.preprocessor, Preprocessor):
            preprocessor = clone(self.preprocessor)
        elif self.preprocessor is None:
            seed = int(rng.integers(2**31))
            preprocessor = Preprocessor(
                transformation="none", scale=False, n_components=None, random_state=seed
            )
        elif isinstance(self.preprocessor, str) and self.preprocessor == "auto":
            preprocessor = Preprocessor(random_state=int(rng.integers(2**31)))
            is_table = all(column.measurement_type == "plain" for column in source.schema)
            if is_table and not self._transforms_skewed_columns:
                preprocessor.transformation = "none"
        else:
            raise InputError(
                f"preprocessor must be 'auto', None or a Preprocessor; got {self.preprocessor!r}."
            )
        is_identity = self.preprocessor is None or (
            self.preprocessor == "auto" and not source.named
        )
        if is_first_batch and not is_identity and source.count_rows().sum() < _MIN_FIRST_BATCH_ROWS:
            raise InputError(
                f"The first batch decides how columns are transformed and scaled, so it needs "
                f"{_MIN_FIRST_BATCH_ROWS} rows; or pass a fitted Preprocessor, or "
                "preprocessor=None."
            )
        center = preprocessor.center and not self._uses_cosine
        preprocessor.set_params(center=center, n_jobs=self.n_jobs)
        self._set_preprocessor(
            preprocessor._fit(
                self._select_passing_rows(source), is_for_atlas=self._encodes_features
            ),
            source,
        )

    def _set_preprocessor(self, preprocessor: Preprocessor, source: Source) -> None:
        if not self._encodes_features:
            preprocessor = preprocessor._without_encoder(type(self).__name__)
        self.preprocessor_ = preprocessor
        self._pipeline = Pipeline(
            preprocessor._columns, dict(source.options), self._filters, normalize=self._uses_cosine
        )

    def _open_for_learning(self, X: object, *, ordered: bool = False) -> Source:
        # A fitted preprocessor's parameters hold only for input that is read as its own was.
        if not self.__sklearn_is_fitted__() and (fitted := _get_fitted(self.preprocessor)):
            self._pipeline = fitted._pipeline
        return super()._open_for_learning(X, ordered=ordered)

    def save(self, file: File) -> None:
        """Write the model to a path or a binary file object, for `somscape.load`."""
        write_archive(file, self._archive_name, self.to_state())

    def to_state(self) -> State:
        self._require_fitted()
        settings = self._save_settings()
        if _get_fitted(settings["preprocessor"]):
            settings["preprocessor"] = "fitted"
        elif isinstance(settings["preprocessor"], Preprocessor):
            settings["preprocessor"] = "custom"
        return {
            "settings": settings,
            "preprocessor": self.preprocessor_.to_state(),
            **self._pipeline.to_state(),
            **({"gates": self._gates.to_state()} if self._gates else {}),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        preprocessor, settings = Preprocessor.from_state(state["preprocessor"]), state["settings"]
        if settings["preprocessor"] in ("custom", "fitted"):
            make_copy = clone if settings["preprocessor"] == "custom" else copy.copy
            settings = settings | {"preprocessor": make_copy(preprocessor)}
        estimator = cls._from_settings(settings)
        estimator.preprocessor_ = preprocessor
        columns = preprocessor._columns
        estimator._pipeline = Pipeline.from_state(state, columns, estimator._uses_cosine)
        estimator._filters = estimator._pipeline.filters
        if "gates" in state:
            from somscape.gating.gate_set import GateSet

            estimator._gates = GateSet.from_state(state["gates"])
        return estimator


def _get_fitted(preprocessor: object) -> Preprocessor | None:
    if isinstance(preprocessor, FrozenEstimator):
        preprocessor = preprocessor.estimator
    is_fitted = isinstance(preprocessor, Preprocessor) and preprocessor.__sklearn_is_fitted__()
    return preprocessor if is_fitted else None  # type: ignore[return-value]
