"""Resolving a user's column selectors: channel, marker, index or pattern."""

import difflib
import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name
from somscape._data.channels import ISOTOPE_PREFIX
from somscape._data.column_roles import find_embeddings
from somscape._data.schema import Column

#: A name, pattern or index, or several of them.
type Selector = str | int | Iterable[str | int]

_WORD_SEPARATOR = re.compile(r"[\s_;,/()\[\]]+")


def build_titles(columns: Sequence[Column]) -> dict[str, str]:
    """Return each column's title in tables and figures: its marker, unless that is ambiguous."""
    short = {column.name: _shorten_marker(column) for column in columns}
    counts = Counter(text for pair in short.items() for text in set(pair))
    return {
        c.name: short[c.name] if counts[short[c.name]] == 1 else format_full_name(c)
        for c in columns
    }


def _shorten_marker(column: Column) -> str:
    """Return "CD7" for "141Pr_CD7", "CD7;FITC;530/30" and "CD7 (FL1-A)", or else the name."""
    marker = (column.marker or "").removesuffix(f" ({column.name})").partition(";")[0]
    return ISOTOPE_PREFIX.sub("", marker).strip() or column.name


def format_full_name(column: Column) -> str:
    has_marker = column.marker and column.marker != column.name
    return f"{column.marker} ({column.name})" if has_marker else column.name


class ColumnFinder:
    """Resolves selectors against one schema."""

    def __init__(self, schema: Sequence[Column]) -> None:
        self._schema = schema
        self._by_name = {column.name: column for column in schema}

    def find_all(self, selector: Selector, *, prefer_fitted: bool = False) -> list[Column]:
        """Return the selected columns, in the requested order and without duplicates.

        With `prefer_fitted`, a pattern skips the columns that the default fit excludes, unless it
        matches no other.
        """
        is_single = isinstance(selector, str) or not isinstance(selector, Iterable)
        items = [selector] if is_single else selector
        found = (c for item in items for c in self._resolve(item, prefer_fitted))  # type: ignore[union-attr]
        return list(dict.fromkeys(found))

    def find_by_name(self, name: str) -> Column | None:
        """Return the column with this channel or marker name; the closest match wins."""
        if name in self._by_name:
            return self._by_name[name]
        folded, key = name.strip().casefold(), normalize_name(name)
        predicates: list[Callable[[Column], bool]] = [
            lambda c: name in (c.marker, _shorten_marker(c), format_full_name(c)),
            lambda c: c.name.casefold() == folded,
            lambda c: (c.marker or "").casefold() == folded,
            lambda c: normalize_name(c.name) == key,
            lambda c: normalize_name(c.marker or "") == key,
            # As in "141Pr_CD7" and "CD4 FITC".
            lambda c: key in map(normalize_name, _WORD_SEPARATOR.split(c.marker or "")),
        ]
        for predicate in predicates if key else ():
            matches = list(filter(predicate, self._schema))
            if len(matches) > 1:
                raise InputError(
                    f"{name!r} could be {' or '.join(map(format_full_name, matches))}. Use a "
                    f"channel name, such as {matches[0].name!r}."
                )
            if matches:
                return matches[0]
        return None

    def build_unknown_error(self, name: str) -> InputError:
        """Return the error for a name that matches nothing, with the nearest names."""
        aliases = {
            text.casefold(): format_full_name(column)
            for column in self._schema
            for text in (column.name, column.marker, *_WORD_SEPARATOR.split(column.marker or ""))
            if text
        }
        close = difflib.get_close_matches(name.casefold(), aliases, 6, 0.5)
        if nearest := list(dict.fromkeys(aliases[text] for text in close))[:3]:
            return InputError(f"No column matches {name!r}. The nearest: {', '.join(nearest)}.")
        available = format_list(list(map(format_full_name, self._schema)))
        return InputError(f"No column matches {name!r}. There are: {available}.")

    def _resolve(self, item: object, prefer_fitted: bool) -> list[Column]:
        if isinstance(item, Integral) and not isinstance(item, bool):
            return [self._find_by_index(int(item))]
        if not isinstance(item, str):
            raise InputError(f"A column is selected by its name or index; got {item!r}.")
        if column := self.find_by_name(item):
            return [column]
        for name, columns in find_embeddings(self._schema).items():
            if normalize_name(name) == normalize_name(item):
                return columns
        if "," in item and not item.startswith("re:"):
            items = filter(None, map(str.strip, item.split(",")))
            return self.find_all(items, prefer_fitted=prefer_fitted)
        if not (matches := self._find_by_pattern(item)):
            raise self.build_unknown_error(item)
        if not prefer_fitted:
            return matches
        numeric = [column for column in matches if column.numeric]
        return [column for column in numeric if not column.left_out] or numeric or matches

    def _find_by_index(self, index: int) -> Column:
        if str(index) in self._by_name:  # A DataFrame's columns may have integer labels.
            return self._by_name[str(index)]
        if not -len(self._schema) <= index < len(self._schema):
            raise InputError(
                f"There is no column {index}: there are {len(self._schema)}, counted from 0."
            )
        return self._schema[index]

    def _find_by_pattern(self, pattern: str) -> list[Column]:
        expression = pattern[3:] if pattern.startswith("re:") else f"^{fnmatch.translate(pattern)}"
        try:
            search = re.compile(expression, re.IGNORECASE).search
        except re.error as error:
            raise InputError(f"{pattern!r} is not a regular expression: {error}.") from error
        return [c for c in self._schema if search(c.name) or (c.marker and search(c.marker))]
