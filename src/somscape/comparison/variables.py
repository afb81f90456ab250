"""Per-sample variables of a design, parsed from mappings, sequences and sample sheet columns."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name

if TYPE_CHECKING:
    import pandas as pd

#: One value for each sample: by sample name, or in the samples' order.
type SampleValues = Mapping[Hashable, object] | Collection[object] | pd.Series

#: Narrower than a data table's missing tokens, since "None" and "-" can name a treatment.
_MISSING_VALUES = frozenset(
    (
        *("NA", "N/A", "n/a", "NaN", "nan", "<NA>", "NaT"),
        *("#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"),
    )
)
_REFERENCE_NAMES = (
    *("reference", "control", "ctrl", "baseline", "untreated", "unstim", "wt"),
    *("unstimulated", "wildtype", "vehicle", "placebo", "healthy"),
)
#: A number between an optional prefix and an optional unit, as in "day 7" or "2,5 uM".
_QUANTITY = re.compile(r"([^\d+.,-]*?)\s*([+-]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(\D*)")


class Variable(NamedTuple):
    """A named text for each sample, which is empty where the value is missing.

    `is_categorical` marks values that are categories even if they are written as numbers.
    """

    name: str
    texts: list[str]
    is_categorical: bool = False

    @classmethod
    def from_values(cls, values: SampleValues, samples: Sequence[str], name: str) -> Variable:
        """Parse a mapping or Series by sample name, or a sequence in the samples' order."""
        if isinstance(label := getattr(values, "name", None), str):  # A DataFrame's column.
            name = label
        is_categorical = str(getattr(values, "dtype", "")) == "category"
        if isinstance(values, Mapping) or _has_named_index(values):
            by_name = {str(key): value for key, value in dict(values).items()}  # type: ignore[arg-type]
            if missing := [sample for sample in samples if sample not in by_name]:
                raise InputError(
                    f"{name} has no entry for the samples {format_list(missing, 5)}; it has "
                    f"{format_list(list(by_name), 5)}. Give None to exclude a sample."
                )
            values = [by_name[sample] for sample in samples]
        if isinstance(values, str) or np.ndim(values) != 1 or len(values) != len(samples):  # type: ignore[arg-type]
            raise InputError(
                f"{name} must have a value for each of the {len(samples)} samples, by name or in "
                f"their order; got {values!r:.80}."
            )
        texts = ["" if value is None else str(value).strip() for value in values]
        return cls(name, ["" if t in _MISSING_VALUES else t for t in texts], is_categorical)

    @property
    def is_missing(self) -> np.ndarray:
        return np.array([not text for text in self.texts])

    def to_factor(self) -> Factor:
        levels = list(dict.fromkeys(filter(None, self.texts)))
        codes = {level: code for code, level in enumerate(levels)}
        return Factor(np.array([codes.get(text, -1) for text in self.texts]), levels)

    def parse_numbers(self, *, allow_prefix: bool) -> tuple[np.ndarray, list[str]]:
        """Return the numbers, and the texts that are not numbers in the most common unit."""
        matches = [_QUANTITY.fullmatch(text.replace("−", "-")) for text in self.texts]
        units = [
            (normalize_name(match[1]), normalize_name(match[3]))
            if match and (allow_prefix or not match[1])
            else None
            for match in matches
        ]
        unit = max(dict.fromkeys(filter(None, units)), key=units.count, default=None)
        numbers = np.array([float(m[2].replace(",", ".")) if m else np.nan for m in matches])
        numbers[np.isinf(numbers)] = np.nan
        is_zero = [u == ("", "") for u in units] & (numbers == 0)  # It needs no unit.
        numbers[[u is None or u != unit for u in units] & ~is_zero] = np.nan
        invalid = [t for t, n in zip(self.texts, numbers, strict=True) if t and np.isnan(n)]
        if not invalid and (ambiguous := _find_ambiguous_number([m[2] for m in matches if m])):
            raise InputError(
                f"{self.name} has the value {ambiguous!r}, whose mark may separate thousands or "
                "decimals. Write it without a thousands mark, or with a fourth decimal."
            )
        return numbers, invalid


def _find_ambiguous_number(numbers: list[str]) -> str | None:
    """Return a number such as 1,080 or 1.080 that the others do not show to be a decimal."""
    for mark in ",.":
        marked = [number for number in numbers if mark in number]
        is_ambiguous = all(re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", n) for n in marked)
        # A point is a decimal mark, unless other numbers have a comma or are in the hundreds.
        is_doubtful = mark == "," or any(re.fullmatch(r".*,.*|[+-]?\d{3}", n) for n in numbers)
        if marked and is_ambiguous and is_doubtful:
            return marked[0]
    return None


def _has_named_index(values: SampleValues) -> bool:
    """Tell a Series indexed by name from a sequence or a Series with the default index."""
    return hasattr(values, "keys") and list(values.keys()) != list(range(len(values)))


class Factor(NamedTuple):
    """Each sample's index in `levels`, or -1 where it has no value."""

    codes: np.ndarray
    levels: list[str]

    @classmethod
    def from_values(cls, values: SampleValues | None, samples: Sequence[str], name: str) -> Factor:
        if values is None:
            return cls(np.full(len(samples), -1), [])
        return Variable.from_values(values, samples, name).to_factor()

    def select_samples(self, is_selected: np.ndarray) -> Factor:
        """Clear the other samples' values, and drop the levels that become unused."""
        codes = np.where(is_selected, self.codes, -1)
        return self._reorder_levels(np.unique(codes[codes >= 0]).tolist(), codes)

    def with_reference(self, reference: object) -> Factor:
        """Move a level to the front: `reference`, or by default one named like a control."""
        keys = [normalize_name(level) for level in self.levels]
        folded = [level.casefold() for level in self.levels]
        if reference is None:
            first = next((keys.index(name) for name in _REFERENCE_NAMES if name in keys), 0)
        elif str(reference) in self.levels:
            first = self.levels.index(str(reference))
        elif isinstance(reference, Real) and str(float(reference)) in self.levels:
            first = self.levels.index(str(float(reference)))
        elif folded.count(str(reference).casefold()) == 1:
            first = folded.index(str(reference).casefold())
        else:
            raise InputError(
                f"The reference {str(reference)!r} is not among the groups: "
                f"{format_list(self.levels)}."
            )
        others = [level for level in range(len(self.levels)) if level != first]
        return self._reorder_levels([first, *others], self.codes)

    def _reorder_levels(self, order: list[int], codes: np.ndarray) -> Factor:
        new_codes = np.full(len(self.levels) + 1, -1)
        new_codes[order] = range(len(order))
        return Factor(new_codes[codes], [self.levels[level] for level in order])
