"""What sets each cluster apart, as values, as text and in its saved form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from somscape._base.serialization import State

_NAME_KEYWORD_COUNT = 3


class ColumnContrast(NamedTuple):
    """A column's median in a cluster and in the other rows, or its mean if those are equal."""

    title: str
    value: float
    other_value: float
    is_mean: bool

    def __str__(self) -> str:
        value, other = _format_pair(self.value, self.other_value)
        return f"{self.title} {'mean ' * self.is_mean}{value} (others {other})"


class CategoryContrast(NamedTuple):
    """The fraction of a cluster's rows, and of the other rows, that have one value of a column."""

    column: str
    value: str
    fraction: float
    other_fraction: float

    def __str__(self) -> str:
        fractions = f"{self.fraction:.0%} (others {self.other_fraction:.0%})"
        return f"{self.column} = {self.value}: {fractions}"


class ExampleRow(NamedTuple):
    sample: int
    row: int  #: From 0, within the sample.
    novelty: float
    text: str  #: The start of its cell in the text column; empty without one.

    def format_location(self, samples: Sequence[str]) -> str:
        """Return its row number from 1, after its sample's name if there are several."""
        return f"{samples[self.sample]} " * (len(samples) > 1) + f"row {self.row + 1}"


class ClusterDescription(NamedTuple):
    """Each list starts with its strongest item."""

    columns: list[ColumnContrast]
    categories: list[CategoryContrast]
    keywords: list[str]
    typical_rows: list[ExampleRow]
    outlier_rows: list[ExampleRow]


@dataclass(frozen=True)
class ClusterDescriptions:
    """The description of each cluster.

    Attributes
    ----------
    text_column : the source of keywords and texts, or "".
    named_columns : the columns that the user named. A report may quote the values of no other.
    dimensions : the columns of an embedding, whose single values have no meaning.
    """

    clusters: list[ClusterDescription]
    text_column: str
    named_columns: list[str]
    dimensions: list[str]

    def suggest_keyword_names(self) -> list[str]:
        """Join each cluster's first keywords, and more or its number if the name is taken."""
        names: list[str] = []
        for number, cluster in enumerate(self.clusters):
            counts = range(_NAME_KEYWORD_COUNT, len(cluster.keywords) + _NAME_KEYWORD_COUNT)
            candidates = [", ".join(cluster.keywords[:count]) for count in counts]
            candidates += [f"{name} ({number})" for name in candidates[:1]]
            names.append(next((name for name in candidates if name not in names), ""))
        return names

    def format_contrasts(self) -> dict[str, list[str]]:
        """Return the columns of text that clusters.csv and `describe_clusters` share."""
        return {
            "distinctive_columns": ["; ".join(map(str, c.columns)) for c in self.clusters],
            "enriched_categories": ["; ".join(map(str, c.categories)) for c in self.clusters],
        }

    def to_state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> ClusterDescriptions:
        clusters = [
            ClusterDescription(
                [ColumnContrast(*fields) for fields in columns],
                [CategoryContrast(*fields) for fields in categories],
                keywords,
                [ExampleRow(*fields) for fields in typical_rows],
                [ExampleRow(*fields) for fields in outlier_rows],
            )
            for columns, categories, keywords, typical_rows, outlier_rows in state["clusters"]
        ]
        return cls(clusters, state["text_column"], state["named_columns"], state["dimensions"])


def _format_pair(first: float, second: float) -> list[str]:
    """Format two values with three significant digits, or as many as show their difference."""
    texts = []
    for value in (first, second):
        resolution = min(abs(value) / 100, abs(first - second) / 2 or math.inf) or 1
        decimals = max(-math.floor(math.log10(resolution)), 0)
        if decimals > 8 or abs(value) >= 1e15:
            texts.append(f"{value:.6g}")
        else:
            text = format(value, f"z{',' * (abs(value) >= 10_000)}.{decimals}f")
            texts.append(text.rstrip("0").rstrip(".") if decimals else text)
    return texts
