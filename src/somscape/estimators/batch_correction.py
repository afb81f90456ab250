"""The saved pipeline step that removes batch effects, and its functions on a bound source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._base.serialization import State
from somscape._data.batch import Batch, RowResults
from somscape._data.batch_labels import RowLabels
from somscape._data.results import CORRECTED_SUFFIX
from somscape._data.source import Source
from somscape.landmarks.batch_reference import (
    MIN_SHARED_FRACTION,
    BatchMap,
    BatchReference,
    QuantileMap,
)
from somscape.preprocessing.matching import match_by_name
from somscape.preprocessing.pipeline import Correction
from somscape.preprocessing.selection import FittedColumns


@dataclass(frozen=True, eq=False)
class BatchCorrection:
    """A map for each batch. Its columns are the numeric features, then the `extra_columns`.

    Attributes
    ----------
    shared_fractions : how much of each batch resembles the others.
    extra_columns : measurements that the model does not use, such as state markers.
    requests : the `RowLabels.request` of the fitted batches, controls and groups; None if absent.
    """

    reference: BatchReference
    maps: Mapping[str, BatchMap]
    shared_fractions: Mapping[str, float]
    extra_columns: tuple[str, ...]
    group_names: tuple[str, ...]
    requests: tuple[str | None, ...]

    @property
    def n_features(self) -> int:
        return self.reference.landmarks.shape[1]

    @property
    def notes(self) -> tuple[str, ...]:
        names = [name for name, f in self.shared_fractions.items() if f < MIN_SHARED_FRACTION]
        note = (
            f"These batches share under {MIN_SHARED_FRACTION:.0%} of their rows' populations with "
            f"the others, and are corrected only in part: {format_list(names, 8)}."
        )
        return (note,) * bool(names)

    def bind(self, source: Source) -> Correction:
        return partial(_correct_features, self, self.get_labels(source))

    def bind_measurements(self, columns: FittedColumns, source: Source) -> MeasurementCorrector:
        extras = self.find_extra_columns(columns, source)
        names = (*columns.bind(source)[0], *extras.values())
        return MeasurementCorrector(self, columns, names, tuple(extras), self.get_labels(source))

    def get_labels(self, source: Source) -> RowLabels:
        """Return the batches of `source`, all of which must have a map."""
        if source.batches is None:
            column = self.requests[0]
            raise InputError(
                "The model corrects batch effects, so it needs the batch of each row. "
                + f"Give a sample sheet with the column {column!r}, or --batch-name. "
                * bool(column)
                + "In Python, pass batches=."
            )
        labels = source.batches.labels
        if unknown := [name for name in labels.names if name not in self.maps]:
            raise InputError(
                f"The model has no correction for the batches {format_list(unknown, 8)}. Run "
                "`somscape apply` on them, or call add_batches."
            )
        return labels

    def correct_rows(self, X: np.ndarray, names: Sequence[str], codes: np.ndarray) -> np.ndarray:
        """Correct each row of `X` as one of the batch `names[code]`."""
        present = np.flatnonzero(np.bincount(codes)).tolist()
        if len(present) == 1:
            return self.maps[names[present[0]]].apply(X, self.reference)
        out = np.empty(X.shape, np.float32)
        for code in present:
            rows = np.flatnonzero(codes == code)
            out[rows] = self.maps[names[code]].apply(X.take(rows, axis=0), self.reference)
        return out

    def find_extra_columns(self, columns: FittedColumns, source: Source) -> dict[int, str]:
        """Return the source's name for each of `extra_columns` that all its samples have."""
        found = {}
        for index, name in enumerate(self.extra_columns):
            try:
                [match] = match_by_name(columns.schema, [name], source.schema, columns.file_markers)
            except InputError:
                continue
            if match in source.common:
                found[index] = match
        return found

    def to_state(self) -> State:
        return {
            "reference": vars(self.reference),
            "maps": [
                [name, self.shared_fractions[name], *first, offsets, *second]
                for name, (first, offsets, second) in self.maps.items()
            ],
            "extra_columns": self.extra_columns,
            "group_names": self.group_names,
            "requests": self.requests,
        }

    @classmethod
    def from_state(cls, state: State) -> BatchCorrection:
        reference = BatchReference(**state["reference"])
        maps = {
            name: BatchMap(QuantileMap(*arrays[:2]), arrays[2], QuantileMap(*arrays[3:]))
            for name, _, *arrays in state["maps"]
        }
        fractions = {name: float(fraction) for name, fraction, *_ in state["maps"]}
        names = (tuple(state[key]) for key in ("extra_columns", "group_names", "requests"))
        step = cls(reference, maps, fractions, *names)
        width = step.n_features + len(step.extra_columns)
        if not all(batch_map.is_valid(reference, width) for batch_map in maps.values()):
            raise InputError("its batch correction is corrupt.")
        return step


def _correct_features(step: BatchCorrection, labels: RowLabels, batch: Batch) -> np.ndarray:
    codes, width = labels.get_codes(batch.sample, batch.rows), step.n_features
    corrected = step.correct_rows(batch.values[:, :width], labels.names, codes)
    is_numeric = batch.values.shape[1] == width
    return corrected if is_numeric else np.hstack([corrected, batch.values[:, width:]])


@dataclass(frozen=True, eq=False)
class MeasurementCorrector:
    """Corrects a source's transformed, unscaled columns, including those outside the model.

    Attributes
    ----------
    names : the source's names for the model's columns, then for the extra columns that it has.
    extra_indices : the index in `step.extra_columns` of each of the latter.
    """

    step: BatchCorrection
    columns: FittedColumns
    names: tuple[str, ...]
    extra_indices: tuple[int, ...]
    labels: RowLabels

    @property
    def model_names(self) -> list[str]:
        extras = [self.step.extra_columns[index] for index in self.extra_indices]
        return [*self.columns.transformer.names, *extras]

    def compute_shifts(self, raw: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return what to add to the transformed values of `raw`, which has the columns `names`."""
        step, columns, width = self.step, self.columns, self.step.n_features
        before = build_correction_rows(columns, step.extra_columns, self.extra_indices, raw)
        after = step.correct_rows(before, self.labels.names, codes)
        reduction = columns.encoder.reduction
        with np.errstate(invalid="ignore"):
            shifts = np.nan_to_num(after - before, copy=False)
        fitted = shifts[:, :width]
        if reduction:
            fitted = fitted @ reduction.axes.T
        extras = shifts[:, width:][:, self.extra_indices]
        return np.hstack([fitted * columns.transformer.scales.astype(np.float32), extras])

    def transform(self, raw: np.ndarray) -> np.ndarray:
        """Return the transformed values of `raw`, before the correction."""
        return self.columns.build_unscaled_transformer(self.model_names)(raw)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(name + CORRECTED_SUFFIX for name in self.model_names)

    def compute_output_columns(self, raw: np.ndarray, shifts: np.ndarray) -> RowResults:
        """Return the corrected columns in the input's units. An unshifted value stays exact."""
        transformer = self.columns.build_unscaled_transformer(self.model_names)
        values = np.where(shifts, transformer.invert(transformer(raw) + shifts), raw)
        return dict(zip(self.output_names, values.T.astype(np.float32, "C"), strict=True))


def build_correction_rows(
    columns: FittedColumns, extra_columns: Sequence[str], indices: Sequence[int], raw: np.ndarray
) -> np.ndarray:
    """Return a correction's input. `raw` has the model's columns, then the extras at `indices`."""
    n_fitted = len(columns.transformer.names)
    features = columns.encoder.encode_numeric(columns.transformer(raw[:, :n_fitted]))[0]
    extras = np.full((len(raw), len(extra_columns)), np.nan, np.float32)
    if indices:
        transformer = columns.build_unscaled_transformer([extra_columns[i] for i in indices])
        extras[:, indices] = transformer(raw[:, n_fitted:])
    return np.hstack([features, extras])
