"""Categorical columns as one-hot features."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from somscape._base.errors import InputError
from somscape._data.source import Chunk

if TYPE_CHECKING:
    import pyarrow as pa

MAX_LEVELS = 32


@dataclass(frozen=True, eq=False)
class CategoricalColumn:
    """A feature for each of `levels`, and a last one for all other values.

    Attributes
    ----------
    levels : normalized labels, by decreasing frequency. That of a missing value is "".
    magnitude : the value of a row's own feature. Its other features are 0.
    """

    name: str
    levels: tuple[str, ...]
    magnitude: float

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={level or '(missing)'}" for level in (*self.levels, "(other)")]

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels)}

    def find_codes(self, labels: Sequence[str]) -> np.ndarray:
        return np.array([self._codes.get(label, len(self.levels)) for label in labels], np.int16)


def fit_categorical_column(name: str, counts: Counter[str], spread: float) -> CategoricalColumn:
    """Fit to the `counts` of labels, with the variance of a numeric column of that `spread`."""
    total = counts.total()
    if len(counts) > max(MAX_LEVELS, total / 2):
        raise InputError(
            f"The categorical column {name!r} has {len(counts):,} distinct values in {total:,} "
            "rows, like an identifier or free text. Remove it from categorical."
        )
    levels = sorted(counts, key=lambda label: (-counts[label], label))[:MAX_LEVELS]
    fractions = np.array([counts[level] for level in levels]) / total
    impurity = 1 - (fractions**2).sum() - (1 - fractions.sum()) ** 2
    # The lower bound makes a rare flag weigh as much as a common one, as in a numeric column.
    return CategoricalColumn(name, tuple(levels), spread / math.sqrt(max(impurity, 0.5)))


def read_labels(
    names: Sequence[str], chunk: Chunk, rows: np.ndarray | None = None
) -> list[tuple[list[str], np.ndarray]]:
    """Return, for each column, normalized labels and each row's index in them."""
    table = chunk.read_table(names)
    return [
        _encode_labels(name, table[name] if rows is None else table[name].take(rows))
        for name in names
    ]


def read_codes(
    columns: Sequence[CategoricalColumn],
    names: Sequence[str],
    chunk: Chunk,
    rows: np.ndarray | None = None,
) -> np.ndarray:
    """Return the level codes of `columns`, which the chunk calls `names`, as a matrix."""
    pairs = zip(columns, read_labels(names, chunk, rows), strict=True)
    return np.column_stack([c.find_codes(labels)[indices] for c, (labels, indices) in pairs])


def append_one_hot(
    matrix: np.ndarray, columns: Sequence[CategoricalColumn], codes: np.ndarray
) -> np.ndarray:
    offsets = np.cumsum([matrix.shape[1], *(len(column.levels) + 1 for column in columns)])
    features = np.zeros((len(matrix), offsets[-1]), np.float32)
    features[:, : offsets[0]] = matrix
    np.put_along_axis(features, codes + offsets[:-1], [c.magnitude for c in columns], axis=1)
    return features


def _encode_labels(name: str, column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    import pyarrow as pa

    try:
        texts = column.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
    except pa.ArrowException:
        raise InputError(f"The column {name!r} holds {column.type}, not categories.") from None
    return list(map(_normalize_label, texts.dictionary.to_pylist())), texts.indices.to_numpy()


def _normalize_label(text: str) -> str:
    """Return one spelling for "Gold" and "gold ", and for "1", "01" and "1.0"."""
    text = " ".join(text.split()).casefold()
    try:
        if text.isdecimal():  # A float would round a long code.
            return str(int(text))
        number = float(text)
    except ValueError:
        return text
    return "" if math.isnan(number) else repr(number).removesuffix(".0")
