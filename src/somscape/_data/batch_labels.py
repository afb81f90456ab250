"""The batch in which each row of a source was measured, and what its correction must respect."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class RowLabels:
    """A category for every row of a source.

    Attributes
    ----------
    codes : indices in `names`: one for each sample or, with `offsets`, for each row in chunk order.
    offsets : where each sample's rows start in `codes`.
    request : the column, or "COLUMN=VALUE", that they were read from; empty for given values.
    """

    names: tuple[str, ...]
    codes: np.ndarray
    offsets: np.ndarray | None = None
    request: str = ""

    def get_codes(self, sample: int | np.ndarray, rows: range | np.ndarray) -> np.ndarray:
        """Return the code of each of `rows`, which are indices within `sample`."""
        if self.offsets is None:
            return np.broadcast_to(self.codes[sample], len(rows))
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop)
        return self.codes[self.offsets[sample] + rows]


class BatchDesign(NamedTuple):
    """Each row's batch; whether it is a control, as code 1; and its protected group."""

    labels: RowLabels
    controls: RowLabels | None = None
    groups: RowLabels | None = None

    @property
    def requests(self) -> tuple[str | None, ...]:
        return tuple(None if labels is None else labels.request for labels in self)

    def select_rows(
        self, read_codes: Callable[[RowLabels], np.ndarray], row_counts: np.ndarray
    ) -> BatchDesign:
        """Return the design of a filtered source, whose per-row codes `read_codes` gives."""

        def select(labels: RowLabels) -> RowLabels:
            if labels.offsets is None:
                return labels
            return replace(
                labels, codes=read_codes(labels), offsets=row_counts.cumsum() - row_counts
            )

        labels, controls, groups = self
        return BatchDesign(select(labels), controls and select(controls), groups and select(groups))
