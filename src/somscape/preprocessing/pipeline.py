"""The fitted steps between a source and a model, which are saved with the model.

Rows pass the row filters, the column transforms, the encoder, the corrections and the
normalization, in that order. A step is bound to a source once, and then runs on each chunk, on any
thread or worker.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from somscape._base.serialization import State
from somscape._compute.cpu.mixing import normalize_rows
from somscape._data.batch import Batch, Exclusion
from somscape._data.executor import Executor
from somscape._data.sampling import sample_stratified
from somscape._data.source import Chunk, FilteredSource, Source
from somscape.preprocessing.encoding import BatchEncoder, FeatureEncoder

#: The module of each class of step that a model file may name.
_STEP_MODULES: dict[str, str] = {
    "BatchCorrection": "somscape.estimators.batch_correction",
    "GateFilter": "somscape.gating.gate_set",
    "QualityFilter": "somscape.preprocessing.quality_control",
    "ParentFilter": "somscape.estimators.atlas.parent",
}


class ColumnSelection(Protocol):
    """Finds the model's columns in new data, and transforms them."""

    @property
    def n_features_in(self) -> int: ...

    @property
    def encoder(self) -> FeatureEncoder: ...

    @property
    def feature_names_in(self) -> tuple[str, ...] | None:
        """The names of the fitted input's columns; None if it had none."""

    def bind(self, source: Source) -> tuple[Sequence[str], Callable[[np.ndarray], np.ndarray]]:
        """Return the source's names for the columns to read, and the transform of their values."""

    def convert_array(self, X: np.ndarray) -> np.ndarray:
        """Select and transform the columns of a 2-D array, by position. It may return `X`."""


class Step[Function](Protocol):
    """A saved step. Its class has `from_state(state)` and an entry in `_STEP_MODULES`."""

    def bind(self, source: Source) -> Function:
        """Check that `source` has what the step needs, and return a picklable function."""

    def to_state(self) -> State: ...


#: Returns the int8 `Exclusion` of each row of a chunk. It may read any of the chunk's columns.
type RowFilter = Callable[[Chunk], np.ndarray]
#: Returns new float32 values for a batch of transformed rows.
type Correction = Callable[[Batch], np.ndarray]


@dataclass(frozen=True)
class Pipeline:
    """Everything that a model needs to turn a source into its own rows.

    Attributes
    ----------
    read_options : the arguments of `read` for paths and AnnData.
    normalize : whether rows are scaled to unit length, for the cosine metric.
    """

    columns: ColumnSelection
    read_options: Mapping[str, Any] = field(default_factory=dict)
    filters: tuple[Step[RowFilter], ...] = ()
    corrections: tuple[Step[Correction], ...] = ()
    normalize: bool = False

    @property
    def needs_source(self) -> bool:
        """Whether a step needs more than a row's values, so that `convert_array` cannot be used."""
        return bool(self.filters or self.corrections or self.columns.encoder.categorical)

    def convert_array(self, X: np.ndarray) -> np.ndarray:
        """Return the model's rows for a 2-D array, without the overhead of a source."""
        matrix = self.columns.encoder.encode_numeric(self.columns.convert_array(X))[0]
        return normalize_rows(matrix) if self.normalize else matrix

    def bind(self, source: Source) -> BatchReader:
        """Check that `source` has the columns of every step, and return its reader."""
        names, transform = self.columns.bind(source)
        return BatchReader(
            tuple(names),
            transform,
            tuple(step.bind(source) for step in self.filters),
            tuple(step.bind(source) for step in self.corrections),
            self.normalize,
            self.columns.encoder.bind(source),
        )

    def to_state(self) -> State:
        """Return all but `columns` and `normalize`, which follow from the model's own state."""
        return {
            "read_options": dict(self.read_options),
            "filters": list(map(_save_step, self.filters)),
            "corrections": list(map(_save_step, self.corrections)),
        }

    @classmethod
    def from_state(cls, state: State, columns: ColumnSelection, normalize: bool) -> Pipeline:
        return cls(
            columns,
            dict(state.get("read_options", {})),
            tuple(map(_load_step, state.get("filters", ()))),
            tuple(map(_load_step, state.get("corrections", ()))),
            normalize,
        )


@dataclass(frozen=True)
class BatchReader:
    """A pipeline bound to one source. It is small and picklable.

    Attributes
    ----------
    names : the source's names for the model's columns.
    """

    names: tuple[str, ...]
    transform: Callable[[np.ndarray], np.ndarray]
    filters: tuple[RowFilter, ...] = ()
    corrections: tuple[Correction, ...] = ()
    normalize: bool = False
    encoder: BatchEncoder | None = None

    def read(self, chunk: Chunk, values: np.ndarray | None = None) -> Batch:
        """Run every step on a chunk. Pass `values` if the columns `names` are already read."""
        values = chunk.read_matrix(self.names) if values is None else values
        rows = range(chunk.start, chunk.start + chunk.n_rows)
        return self.convert(Batch(values, chunk.sample, rows, self.run_filters(chunk)), chunk)

    def convert(self, batch: Batch, chunk: Chunk | None = None) -> Batch:
        """Run the steps after the filters, on input values of the columns `names`.

        `chunk` is the one that holds all rows of `batch`. On a remote worker, it is required.
        """
        return self._correct(self._encode(batch, chunk))

    def _encode(self, batch: Batch, chunk: Chunk | None) -> Batch:
        batch = replace(batch, values=self.transform(batch.values))
        return self.encoder.encode(batch, chunk) if self.encoder else batch

    def _encode_rows(self, chunk: Chunk, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self._encode(Batch(values, chunk.sample, chunk.start + rows), chunk).values

    def _correct(self, batch: Batch) -> Batch:
        for correct in self.corrections:
            batch = replace(batch, values=correct(batch))
        return replace(batch, values=normalize_rows(batch.values)) if self.normalize else batch

    def run_filters(self, chunk: Chunk) -> np.ndarray | None:
        """Return each row's `Exclusion` by the first filter that excludes it; None without any."""
        codes = None
        for row_filter in self.filters:
            new_codes = row_filter(chunk)
            codes = new_codes if codes is None else np.where(codes, codes, new_codes)
        return codes

    def sample(
        self, source: Source, n_rows: int, rng: np.random.Generator, executor: Executor
    ) -> Batch:
        """Return up to `n_rows` converted rows that pass the filters, in random order."""
        view = FilteredSource(source, self.passes_filters, executor) if self.filters else None
        convert = self._encode_rows if self.encoder else None
        values, samples, rows = sample_stratified(
            view or source, self.names, n_rows, rng, executor, convert=convert
        )
        rows = view.get_parent_rows(samples, rows) if view else rows
        batch = Batch(values, samples, rows)
        if not len(rows):  # No chunk may have been converted.
            return self.convert(replace(batch, values=np.empty((0, len(self.names)), np.float32)))
        return self._correct(batch) if convert else self.convert(batch)

    def passes_filters(self, chunk: Chunk) -> np.ndarray:
        return np.asarray(self.run_filters(chunk) == Exclusion.INCLUDED)


def _save_step(step: Step) -> State:
    return {"type": type(step).__name__, "state": step.to_state()}


def _load_step(entry: State) -> Step:
    module = import_module(_STEP_MODULES[entry["type"]])
    return vars(module)[entry["type"]].from_state(entry["state"])
