"""A block of rows on its way through the pipeline, and why rows are excluded."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from somscape._data.matrices import is_finite, select_finite_rows

#: Per-row arrays by name. A row without a result has NaN, or -1 in an integer array.
type RowResults = dict[str, np.ndarray]


class Exclusion(IntEnum):
    """Why a row is excluded. The codes are written to FCS files, so they never change."""

    INCLUDED = 0
    MISSING_VALUE = 1
    OUTSIDE_GATE = 2
    OUTSIDE_PARENT = 3
    TIME_ANOMALY = 4
    MARGIN = 5
    DOUBLET = 6
    BEAD = 7
    EVENT_LENGTH = 8


#: What the `excluded` column shows for each code from 1.
EXCLUSION_REASONS = tuple(reason.name.lower() for reason in Exclusion if reason)
#: How messages and the report describe the rows that have each code from 1.
EXCLUSION_LABELS = {
    Exclusion.MISSING_VALUE: "with a missing value",
    Exclusion.OUTSIDE_GATE: "outside the gate",
    Exclusion.OUTSIDE_PARENT: "outside the parent population",
    Exclusion.TIME_ANOMALY: "in time anomalies",
    Exclusion.MARGIN: "at a range limit",
    Exclusion.DOUBLET: "doublets",
    Exclusion.BEAD: "beads",
    Exclusion.EVENT_LENGTH: "with an abnormal event length",
}


def count_exclusions(codes: np.ndarray) -> np.ndarray:
    """Return the number of rows with each `Exclusion`."""
    return np.bincount(codes, minlength=len(Exclusion))


def describe_exclusions(counts: np.ndarray) -> str:
    """List the nonzero counts, which are indexed by `Exclusion`: "12 doublets, 3 beads"."""
    labels = EXCLUSION_LABELS.items()
    return ", ".join(f"{counts[code]:,} {label}" for code, label in labels if counts[code])


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """The values of one chunk, or of rows sampled from many.

    Attributes
    ----------
    sample : the index in `Source.samples`; an array with one for each row if they were sampled.
    rows : each row's index within its sample.
    filter_codes : the int8 `Exclusion` that the row filters gave each row; None without filters.
    missing_counts : each row's number of missing input values; None if none are ever imputed.
    """

    values: np.ndarray
    sample: int | np.ndarray
    rows: range | np.ndarray
    filter_codes: np.ndarray | None = None
    missing_counts: np.ndarray | None = None

    @property
    def exclusion(self) -> np.ndarray:
        """Each row's int8 `Exclusion`. A filter's reason takes precedence over a missing value."""
        codes = np.zeros(len(self.values), np.int8)
        if not is_finite(self.values):
            codes[~np.isfinite(self.values).all(axis=1)] = Exclusion.MISSING_VALUE
        if self.filter_codes is None:
            return codes
        return np.where(self.filter_codes, self.filter_codes, codes)

    def select_included(self) -> np.ndarray:
        """Return the values of the rows that are not excluded."""
        if self.filter_codes is None:
            return select_finite_rows(self.values)
        return self.values[self.exclusion == Exclusion.INCLUDED]

    def apply(self, compute: Callable[[np.ndarray], RowResults]) -> RowResults:
        """Return `compute(values)`, with missing results for the rows that a filter excluded.

        If there are filters, "excluded" is added, which holds `exclusion`; with
        `missing_counts`, "n_missing".

        Requires: `compute` itself gives a missing result for a row that is not finite.
        """
        counts = {} if self.missing_counts is None else {"n_missing": self.missing_counts}
        if self.filter_codes is None:
            return compute(self.values) | counts
        included = self.filter_codes == Exclusion.INCLUDED
        results = {}
        for name, array in compute(self.values[included]).items():
            missing = np.nan if array.dtype.kind == "f" else -1
            results[name] = np.full((len(included), *array.shape[1:]), missing, array.dtype)
            results[name][included] = array
        return results | counts | {"excluded": self.exclusion}
