"""The per-row result columns: their names, types and missing values, for every format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

#: An array for each result column. A categorical column holds its codes.
type Results = Mapping[str, np.ndarray]

AXES = ("map_x", "map_y", "map_z")

#: The population of the rows that are like none of the others.
UNASSIGNED = "unassigned"

#: Appended to a feature's name to name its batch-corrected values.
CORRECTED_SUFFIX = "_corrected"


@dataclass(frozen=True)
class ResultColumn:
    """One result column.

    Attributes
    ----------
    role : "position" is a map coordinate, "value" any other float, "index" an integer that is
        written as it is, and "category" an integer code that tables show as its category.
    missing : the value of a row that has none. The first category's code is `missing` + 1.
    maximum : an upper bound of typical values that holds for all samples; 0 if there is none.
    """

    name: str
    role: Literal["position", "value", "index", "category"]
    dtype: type[np.number] = np.float32
    missing: float = np.nan
    maximum: float = 0
    categories: tuple[str, ...] = ()

    @property
    def is_integer(self) -> bool:
        return self.role in ("index", "category")

    @property
    def is_categorical(self) -> bool:
        """Whether a format with a categorical type uses it."""
        return self.role == "category" or bool(self.categories)

    @property
    def first_code(self) -> int:
        return int(self.missing) + 1

    def get_category_indices(self, values: np.ndarray) -> np.ndarray:
        """Return each row's index in `categories`, or -1."""
        return values - self.first_code

    def to_arrow(self, values: np.ndarray) -> pa.Array:
        """Return categories as strings, with null for a missing category or float."""
        import pyarrow as pa

        if self.role != "category":
            return pa.array(values, from_pandas=True)
        indices = self.get_category_indices(values)
        return pa.array(self.categories, pa.string()).take(pa.array(indices, mask=indices < 0))

    def to_categorical(self, values: np.ndarray) -> pd.Categorical:
        import pandas as pd

        return pd.Categorical.from_codes(
            self.get_category_indices(values), pd.Index(self.categories)
        )


#: Every result column, in output order. A new column needs only an entry here.
RESULT_COLUMNS = {
    column.name: column
    for column in (
        *(ResultColumn(axis, "position") for axis in AXES),
        ResultColumn("landmark", "index", np.int32, -1),
        ResultColumn("cluster", "index", np.int32, -1),
        ResultColumn("novelty", "value", maximum=2),
        ResultColumn("population", "category", np.int32, -1),
        ResultColumn("confidence", "value", maximum=1),
        ResultColumn("n_missing", "index", np.int32, -1),
        ResultColumn("excluded", "category", np.int8, 0),
    )
}
_REQUIRED_COLUMNS = ("map_x", "landmark", "cluster", "novelty")


@dataclass(frozen=True, kw_only=True)
class ResultSchema:
    """The result columns of one run.

    Attributes
    ----------
    n_dimensions : the number of map axes.
    map_range : the minimum and the maximum coordinate that any row can have.
    populations : the name of each "population" code, from 0. If empty, there is no such column.
    exclusion_reasons : the name of each "excluded" code, from 1. If empty, there is no such column.
    optional_columns : further names from `RESULT_COLUMNS`, such as "confidence".
    extra_columns : float32 columns that follow the others; each name ends in `CORRECTED_SUFFIX`.
    features : the input columns that the model reads, which every format must keep numeric.
    """

    n_clusters: int
    n_dimensions: int = 2
    map_range: tuple[float, float] = (0.0, 0.0)
    populations: tuple[str, ...] = ()
    exclusion_reasons: tuple[str, ...] = ()
    optional_columns: tuple[str, ...] = ()
    extra_columns: tuple[str, ...] = ()
    features: tuple[str, ...] = ()

    @cached_property
    def columns(self) -> tuple[ResultColumn, ...]:
        columns = [
            *(replace(RESULT_COLUMNS[axis], maximum=self.map_range[1]) for axis in self.axes),
            *(RESULT_COLUMNS[name] for name in ("landmark", "novelty", *self.optional_columns)),
        ]
        for name, categories in {
            "cluster": tuple(map(str, range(self.n_clusters))),
            "population": self.populations,
            "excluded": self.exclusion_reasons,
        }.items():
            if categories or name in _REQUIRED_COLUMNS:
                column = RESULT_COLUMNS[name]
                columns.append(replace(column, categories=categories, maximum=len(categories)))
        columns.sort(key=lambda column: list(RESULT_COLUMNS).index(column.name))
        return (*columns, *(ResultColumn(name, "value") for name in self.extra_columns))

    @property
    def axes(self) -> tuple[str, ...]:
        return AXES[: self.n_dimensions]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    def with_column(self, name: str) -> ResultSchema:
        return replace(self, optional_columns=tuple({*self.optional_columns, name}))

    def make_missing(self, n_rows: int = 0) -> dict[str, np.ndarray]:
        """Return results in which every value of `n_rows` rows is missing."""
        return {
            column.name: np.full(n_rows, column.missing, column.dtype) for column in self.columns
        }

    def to_arrow(self, results: Results) -> dict[str, pa.Array]:
        return {column.name: column.to_arrow(results[column.name]) for column in self.columns}

    def to_pandas(self, results: Results) -> dict[str, np.ndarray | pd.Categorical]:
        """Return the columns of a DataFrame, without copying the numeric ones."""
        return {
            column.name: column.to_categorical(results[column.name])
            if column.role == "category"
            else results[column.name]
            for column in self.columns
        }


def is_result_name(name: str) -> bool:
    return name in RESULT_COLUMNS or name.endswith(CORRECTED_SUFFIX)


def find_earlier_results(names: Sequence[str]) -> set[str]:
    """Return the columns that an earlier run added. A user's own "cluster" is not one of them."""
    if not set(_REQUIRED_COLUMNS).issubset(names):
        return set()
    return set(filter(is_result_name, names[names.index(AXES[0]) :]))
