"""The pipeline's column steps: finding a model's columns in new data, and transforming them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from somscape._base.errors import InputError
from somscape._data.schema import Column
from somscape._data.source import Source
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.encoding import FeatureEncoder
from somscape.preprocessing.matching import match_by_name
from somscape.preprocessing.names import ColumnFinder, Selector
from somscape.preprocessing.transforms import NONE, Transform

#: The `left_out` of a column that is used by its categories, not as a number.
CATEGORICAL = "categorical"
MAX_SUMMARY_COLUMNS = 256


@dataclass(frozen=True, eq=False)
class FittedColumns:
    """The columns that a `Preprocessor` chose, with their transforms.

    Attributes
    ----------
    schema : the fitted input's columns. Each that is not used has the reason in `left_out`.
    transforms : that of every numeric column, used or not.
    named : whether the fitted input had column names.
    file_markers : the input's own marker where a panel replaced it; None if any is accepted.
    encoder : the steps from the transformed columns to an atlas's features.
    """

    schema: tuple[Column, ...]
    transforms: dict[str, Transform]
    transformer: ColumnTransformer
    state_columns: tuple[str, ...]
    notes: tuple[str, ...]
    named: bool
    file_markers: dict[str, str | None]
    encoder: FeatureEncoder = field(default_factory=FeatureEncoder)

    @property
    def n_features_in(self) -> int:
        return len(self.schema)

    @cached_property
    def feature_names_in(self) -> tuple[str, ...] | None:
        return tuple(column.name for column in self.schema) if self.named else None

    @cached_property
    def column_indices(self) -> np.ndarray | None:
        """The index in `schema` of each used column; None if that is all of them, in order."""
        index_by_name = {column.name: index for index, column in enumerate(self.schema)}
        indices = [index_by_name[name] for name in self.transformer.names]
        return None if indices == list(range(len(self.schema))) else np.array(indices)

    @cached_property
    def feature_names_out(self) -> tuple[str, ...]:
        return tuple(self.encoder.get_feature_names(self.transformer.names))

    @cached_property
    def summary_indices(self) -> list[int]:
        """The used columns that summaries cover: all, or those that lead in a reduction."""
        if reduction := self.encoder.reduction:
            return reduction.select_leading_columns(MAX_SUMMARY_COLUMNS)
        return list(range(len(self.transformer.names)))

    def find_names(self, selector: Selector) -> list[str]:
        return [column.name for column in ColumnFinder(self.schema).find_all(selector)]

    def build_unscaled_transformer(self, names: Sequence[str]) -> ColumnTransformer:
        """Return the transforms of any numeric columns without scaling, as for medians."""
        return ColumnTransformer(names, [self.transforms.get(name, NONE) for name in names])

    def bind(self, source: Source) -> tuple[Sequence[str], ColumnTransformer]:
        if self.named and source.named:
            names = match_by_name(
                self.schema, self.transformer.names, source.schema, self.file_markers
            )
        else:
            names = _order_by_position(source, self.feature_names_in)
            indices = self._get_indices(len(names))
            names = names if indices is None else [names[index] for index in indices]
        return names, self.transformer

    def convert_array(self, X: np.ndarray) -> np.ndarray:
        indices = self._get_indices(X.shape[1])
        return self.transformer(X if indices is None else X[:, indices])

    def _get_indices(self, n_columns: int) -> np.ndarray | None:
        """Positional input has either all the fitted input's columns, or only the used ones."""
        if n_columns == len(self.schema):
            return self.column_indices
        if n_columns != len(self.transformer.names):
            raise _make_width_error(n_columns, len(self.schema), "Preprocessor")
        return None


@dataclass(frozen=True)
class RawColumns:
    """Every column of the input, untransformed and at its own precision."""

    n_features_in: int
    feature_names_in: tuple[str, ...] | None
    estimator_name: str
    encoder: FeatureEncoder = field(default_factory=FeatureEncoder, compare=False)

    def bind(self, source: Source) -> tuple[Sequence[str], Callable[[np.ndarray], np.ndarray]]:
        if self.feature_names_in is None or not source.named:
            names = _order_by_position(source, self.feature_names_in)
            self._check_width(len(names))
            return names, np.asarray
        available = {column.name for column in source.schema}
        for name in self.feature_names_in:
            if name not in available:
                raise InputError(f"X must have one column {name!r}, as it had in fit.")
        return self.feature_names_in, np.asarray

    def convert_array(self, X: np.ndarray) -> np.ndarray:
        self._check_width(X.shape[1])
        return X

    def _check_width(self, n_columns: int) -> None:
        if n_columns != self.n_features_in:
            raise _make_width_error(n_columns, self.n_features_in, self.estimator_name)


def _order_by_position(source: Source, fitted_names: Sequence[str] | None) -> list[str]:
    """Return the source's column names in the fitted order, where one side has no names.

    Integer labels are names too: column 2 is the same column wherever a DataFrame has it.
    """
    names = [column.name for column in source.schema]
    if fitted_names is None and source.named:
        labels = list(map(str, range(len(names))))
        return labels if set(labels) == set(names) else names
    if fitted_names and source.has_range_labels and all(map(str.isdecimal, fitted_names)):
        if missing := [label for label in fitted_names if int(label) >= len(names)]:
            raise InputError(f"X must have one column {missing[0]}, as it had in fit.")
        return [names[int(label)] for label in fitted_names]
    return names


def _make_width_error(actual: int, expected: int, estimator_name: str) -> InputError:
    # scikit-learn's checks look for this wording.
    return InputError(
        f"X has {actual} features, but {estimator_name} is expecting {expected} features as input."
    )
