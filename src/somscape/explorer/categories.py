"""Encoding a column as categories, in natural order."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MAX_LEVELS = 1000
_NUMBER_WITH_PREFIX = re.compile(
    r"((?:^-)?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)\s*(?:([pnuµμm])(?=(?:M|g|[lL]|s)\b))?"
)
_UNIT_PREFIXES = {"p": 1e-12, "n": 1e-9, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "m": 1e-3}


class Categories(NamedTuple):
    """Each row's index in `labels`, or -1 if it has no value or one of the omitted rare ones."""

    codes: np.ndarray
    labels: list[str]
    omitted_count: int = 0


def to_strings(column: pa.ChunkedArray) -> pa.Array:
    try:
        return column.cast(pa.large_string()).combine_chunks()
    except pa.ArrowException:  # Lists, structs and bytes.
        strings = [None if value is None else str(value) for value in column.to_pylist()]
        return pa.array(strings, pa.large_string())


def make_sort_key(label: str) -> list[tuple[str, float]]:
    """Return a key that orders numbers in text by value: "2 nM" < "10 nM" < "1 uM"."""
    parts = [*_NUMBER_WITH_PREFIX.split(label), "-inf", ""]
    return [
        (text.casefold(), float(number) * _UNIT_PREFIXES.get(prefix, 1))
        for text, number, prefix in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    ]


def encode_categories(values: pa.Array) -> Categories:
    """Encode the most frequent values. An empty string counts as missing."""
    value_counts = pc.value_counts(values.drop_null())
    if not pa.types.is_floating(values.type):
        value_counts = value_counts.filter(pc.not_equal(value_counts.field("values"), ""))
    by_frequency = np.argsort(-value_counts.field("counts").to_numpy(), kind="stable")
    levels = value_counts.field("values").take(by_frequency[:_MAX_LEVELS])
    labels = levels.cast(pa.string()).to_pylist()
    order = sorted(range(len(labels)), key=lambda index: make_sort_key(labels[index]))
    codes = pc.index_in(values, levels.take(np.array(order, int))).fill_null(-1).to_numpy()
    return Categories(codes, [labels[index] for index in order], len(value_counts) - len(labels))
