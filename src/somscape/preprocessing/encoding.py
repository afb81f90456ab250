"""From transformed columns to a model's features: imputed, reduced, and with categories."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._data.batch import Batch
from somscape._data.sampling import locate_rows
from somscape._data.source import Chunk, Source
from somscape._parallel.threads import map_chunks
from somscape.preprocessing.categories import CategoricalColumn, append_one_hot, read_codes
from somscape.preprocessing.imputation import impute_scattered
from somscape.preprocessing.names import ColumnFinder
from somscape.preprocessing.reduction import Reduction


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """The fitted steps that follow the column transforms. By default there are none.

    Attributes
    ----------
    donors : the transformed rows that missing values are imputed from.
    has_missing_values : whether the fitted sample had any.
    categorical : the columns whose features follow the numeric ones.
    """

    donors: np.ndarray | None = None
    has_missing_values: bool = False
    reduction: Reduction | None = None
    categorical: tuple[CategoricalColumn, ...] = ()

    @property
    def keeps_columns(self) -> bool:
        """Whether the features are just the numeric columns."""
        return self.reduction is None and not self.categorical

    def get_feature_names(self, names: Sequence[str]) -> list[str]:
        """Return the name of each feature, given those of the numeric columns."""
        if self.reduction:
            names = [f"PC{index + 1}" for index in range(self.reduction.axes.shape[1])]
        return [*names, *(name for column in self.categorical for name in column.feature_names)]

    def encode_numeric(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the numeric features, and each row's count of missing values if it imputes."""
        missing_counts = None
        if self.donors is not None:
            matrix, missing_counts = impute_scattered(matrix, self.donors)
        return self.reduction.project(matrix) if self.reduction else matrix, missing_counts

    def decode_numeric(
        self, features: np.ndarray, columns: list[int] | slice = slice(None)
    ) -> np.ndarray:
        """Return the transformed `columns` of `features`; after a reduction, approximately."""
        features = features[
            :, : features.shape[1] - sum(len(c.levels) + 1 for c in self.categorical)
        ]
        return self.reduction.invert(features, columns) if self.reduction else features[:, columns]

    def bind(self, source: Source) -> BatchEncoder | None:
        """Check that `source` has the categorical columns. Return None if there is no step."""
        if self.keeps_columns and self.donors is None:
            return None
        names = []
        for column in self.categorical:
            if not (match := ColumnFinder(source.schema).find_by_name(column.name)):
                raise InputError(
                    f"The data lack the categorical column {column.name!r}, which the model was "
                    "fitted on."
                )
            names.append(match.name)
        return BatchEncoder(self, tuple(names), source if names else None)

    def to_state(self) -> State:
        return {
            "donors": self.donors,
            "has_missing_values": self.has_missing_values,
            "reduction": self.reduction and astuple(self.reduction),
            "categorical": list(map(astuple, self.categorical)),
        }

    @classmethod
    def from_state(cls, state: State, n_columns: int) -> FeatureEncoder:
        donors, reduction = state["donors"], state["reduction"] and Reduction(*state["reduction"])
        matrices = [] if donors is None else [donors]
        matrices += [reduction.means[None], reduction.axes.T] if reduction else []
        if not all(
            len(m)
            and m.shape[1:] == (n_columns,)
            and m.dtype == np.float32
            and np.isfinite(m).all()
            for m in matrices
        ):
            raise InputError("the preprocessor is corrupt: its columns and features disagree.")
        categorical = tuple(
            CategoricalColumn(name, tuple(levels), float(magnitude))
            for name, levels, magnitude in state["categorical"]
        )
        return cls(donors, bool(state["has_missing_values"]), reduction, categorical)


@dataclass(frozen=True, eq=False)
class BatchEncoder:
    """An encoder bound to one source.

    Attributes
    ----------
    names : the source's names for the categorical columns.
    source : where the categories of rows without a chunk are read. It is not pickled.
    """

    encoder: FeatureEncoder
    names: tuple[str, ...]
    source: Source | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return BatchEncoder, (self.encoder, self.names)

    def encode(self, batch: Batch, chunk: Chunk | None = None) -> Batch:
        """Encode transformed values. Pass the `chunk` if all rows of `batch` are from one."""
        features, missing_counts = self.encoder.encode_numeric(batch.values)
        if self.names:
            codes = self._read_codes(batch, chunk)
            features = append_one_hot(features, self.encoder.categorical, codes)
        return replace(batch, values=features, missing_counts=missing_counts)

    def _read_codes(self, batch: Batch, chunk: Chunk | None) -> np.ndarray:
        read = partial(read_codes, self.encoder.categorical, self.names)
        if not len(batch.rows):
            return np.empty((0, len(self.names)), np.int16)
        if chunk is not None:
            is_whole = len(batch.rows) == chunk.n_rows
            return read(chunk, None if is_whole else np.asarray(batch.rows) - chunk.start)
        assert self.source is not None
        rows, samples = np.broadcast_arrays(np.asarray(batch.rows), batch.sample)
        order = np.lexsort([rows, samples])
        selected = np.split(rows[order], np.cumsum(np.bincount(samples)))
        tasks = list(zip(*locate_rows(self.source, dict(enumerate(selected))), strict=True))
        return np.concatenate(list(map_chunks(lambda task: read(*task), tasks)))[np.argsort(order)]
