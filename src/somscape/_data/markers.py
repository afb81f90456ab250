"""Matching the columns of two schemas by name and by the marker that each one measures."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from somscape._base.formatting import normalize_name
from somscape._data.channels import parse_mass, split_detector, strip_isotope
from somscape._data.schema import Column

#: The start of `Column.left_out` for a channel whose marker differs between samples.
MARKER_CONFLICT = "markers differ"

_DYE = re.compile(
    r"(?<![a-z\d])(fitc|pe|apc|percp|amcyan|ecd|rd1|pc\d|h7|fl\d+|texas.?red|dazzle|vio[a-z]*"
    r"|pac(ific)?.?(blue|orange)|cy.?\d(.?5)?|\d{3}/\d\d"
    r"|(alexa|alexa.?fluor|a[fx]|bu?v|bb|cf|e.?f(luor)?|qdot|fire|r[by]?|v|dazzle|vio).?\d{3})+"
    r"([-.][ahw])?(?![a-z\d])"
)
_WORD_SEPARATOR = re.compile(r"[\s_,/()\[\]]+")


class ColumnMatches(NamedTuple):
    columns: dict[str, Column]  #: The actual column for each expected name that has one.
    conflicts: set[str]  #: The expected names whose channel has another marker.


@lru_cache(4096)
def _parse_marker(label: str, name: str) -> tuple[str, ...]:
    """Return the words of `label` that identify the antigen, without isotope and dye."""
    if label == name and split_detector(name)[1]:
        return ()
    label = strip_isotope(label.removesuffix(f"({name})").partition(";")[0], name).casefold()
    words = map(normalize_name, _WORD_SEPARATOR.split(_DYE.sub(" ", label)))
    # CD8a and CD3e are the chains that antibodies to CD8 and CD3 bind.
    return tuple({"cd8a": "cd8", "cd3e": "cd3"}.get(word, word) for word in words if word)


def _get_marker_words(column: Column) -> tuple[str, ...]:
    return _parse_marker(column.marker, column.name) if column.marker else ()


def _have_same_marker(first: Column, second: Column) -> bool:
    """One label may have further words, as "CD196_CCR6" and "CCR6" do."""
    shorter, longer = sorted(map(_get_marker_words, (first, second)), key=len)
    return bool(shorter) and ("".join(shorter) == "".join(longer) or set(shorter) <= set(longer))


def match_schemas(expected: Sequence[Column], actual: Sequence[Column]) -> ColumnMatches:
    """Match each column at most once: by marker where that is unambiguous, else by name.

    Names may differ in case and punctuation, and those of one isotope in anything.
    """
    unmatched = {column.name: column for column in expected}
    available = {column.name: column for column in actual}
    matches = ColumnMatches({}, set())

    def match_by_key(
        get_key: Callable[[Column], object],
        accept: Callable[[Column, Column], bool] = lambda *_: True,
    ) -> None:
        if not unmatched or not available:
            return
        left = [(get_key(column), column) for column in unmatched.values()]
        right = [(get_key(column), column) for column in available.values()]
        counts, by_key = Counter(key for key, _ in left + right), dict(right)
        for key, column in left:
            if key and counts[key] == 2 and key in by_key and accept(column, by_key[key]):
                matches.columns[unmatched.pop(column.name).name] = available.pop(by_key[key].name)

    def get_marker(column: Column) -> str:
        return "".join(_get_marker_words(column))

    match_by_key(lambda c: c.name, _have_same_marker)
    match_by_key(lambda c: get_marker(c) and (get_marker(c), split_detector(c.name)[1]))
    match_by_key(get_marker)
    match_by_key(lambda c: c.name)
    match_by_key(lambda c: normalize_name(c.name, keep_separators=True))
    match_by_key(lambda c: normalize_name(c.name))
    match_by_key(lambda c: parse_mass(c.name))
    match_by_key(lambda c: get_marker(c) or normalize_name(c.name))
    for column in expected:
        match = matches.columns.get(column.name)
        if (
            match
            and get_marker(match)
            and get_marker(column)
            and not _have_same_marker(column, match)
        ):
            matches.conflicts.add(column.name)
    return matches
