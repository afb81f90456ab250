"""Parsing a table of populations and the markers that define them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name
from somscape.estimators.atlas.state import parse_population_name
from somscape.estimators.preprocessor import Preprocessor
from somscape.io.metadata_table import read_metadata_table
from somscape.preprocessing.names import ColumnFinder

#: A path, a DataFrame, or each population's list or dict of markers.
type MarkerInput = str | os.PathLike[str] | pd.DataFrame | Mapping[str, object]
#: A population's name, and its (marker, cell) pairs.
type _Entry = tuple[object, list[tuple[str, object]]]

_NAME_HEADERS = "population", "populations", "name", "cell type", "label"
_LIST_HEADERS = "markers", "marker", "phenotype", "definition"
_WORDS = {
    1: ("+", "++", "pos", "positive", "hi", "high"),
    -1: ("-", "neg", "negative", "lo", "low"),
    0: ("", "na", "n/a", "nan", "none", "<na>"),
}
_SIGNS = {word: sign for sign, words in _WORDS.items() for word in words}
_DASHES = str.maketrans("−–—‐", "----")
#: A plus sign always ends a term. A minus sign may be part of a name, as in HLA-DR.
_TERM = re.compile(r"([^,;|+]+?)\s*(\++|-(?=[\s,;|/]|$))[\s,;|/]*")


class MarkerTable(NamedTuple):
    """Definitions of populations.

    Attributes
    ----------
    names : each definition's population. One population may have several definitions.
    columns : each marker's index among the fitted columns.
    signs : definition x marker: +1, -1, or 0 where it does not matter.
    """

    names: list[str]
    columns: list[int]
    signs: np.ndarray


def parse_marker_table(table: MarkerInput, preprocessor: Preprocessor) -> MarkerTable:
    """Parse `table`, and find its markers among the columns that `preprocessor` was fitted to."""
    try:
        return _build_table(_list_entries(table, preprocessor), preprocessor)
    except InputError as error:
        label = os.fspath(table) if isinstance(table, str | os.PathLike) else "The marker table"
        raise InputError(f"{label}: {str(error).removeprefix(f'{label}: ')}") from None


def _list_entries(table: MarkerInput, preprocessor: Preprocessor) -> list[_Entry]:
    if isinstance(table, Mapping | pd.Series):
        return [(name, _parse_terms(name, markers)) for name, markers in table.items()]
    columns: list[tuple[str, list]]
    if isinstance(table, pd.DataFrame):
        frame = table if pd.api.types.is_integer_dtype(table.index) else table.reset_index()
        columns = [(str(header), cells.tolist()) for header, cells in frame.items()]
    elif isinstance(table, str | os.PathLike):
        expected = *_NAME_HEADERS, *_LIST_HEADERS, *preprocessor.titles_.values()
        cells = read_metadata_table(table, expected)
        columns = [(cells.headers[key], values) for key, values in cells.items()]
    else:
        raise InputError(f"it must be a path, a DataFrame or a dict; got {type(table).__name__}.")
    if len(columns) < 2:
        raise InputError("it needs a column of populations, and their markers in the others.")
    header, names = columns.pop(_find_header(columns, _NAME_HEADERS) or 0)
    if header in preprocessor.titles_.values():
        raise InputError(f"its first column must name the populations, but is {header!r}.")
    list_index = _find_header(columns, _LIST_HEADERS)
    if list_index is not None or (len(columns) == 1 and _has_terms(columns[0][1])):
        lists = columns[list_index or 0][1]
        return [(n, _parse_terms(n, terms)) for n, terms in zip(names, lists, strict=True)]
    # A column of remarks has words, and no sign.
    columns = [c for c in columns if c[0] in preprocessor.titles_.values() or not _is_text(c[1])]
    return [(name, [(h, cells[row]) for h, cells in columns]) for row, name in enumerate(names)]


def _find_header(columns: list[tuple[str, list]], headers: Sequence[str]) -> int | None:
    keys = [normalize_name(header) for header, _ in columns]
    return next((keys.index(key) for key in map(normalize_name, headers) if key in keys), None)


def _is_text(cells: list) -> bool:
    texts = [str(cell).strip().casefold() for cell in cells]
    filled = [text for text in texts if text not in _WORDS[0]]
    return all(text not in _SIGNS and re.search(r"[^\W\d]{2}", text) for text in filled)


def _has_terms(cells: list) -> bool:
    return any(re.search(r"\w[+-]", str(cell).translate(_DASHES)) for cell in cells)


def _parse_terms(name: object, markers: object) -> list[tuple[str, object]]:
    """Parse a dict of signs, a text such as "CD19-,CD4+", or a list of such texts."""
    if isinstance(markers, Mapping):
        return [(str(marker), cell) for marker, cell in markers.items()]
    is_list = isinstance(markers, Iterable) and not isinstance(markers, str)
    text = ",".join(map(str, markers)) if is_list else str(markers)  # type: ignore[call-overload]
    text = text.translate(_DASHES).strip()
    if remainder := _TERM.sub("", text):
        raise InputError(
            f"population {name!r} has {remainder!r}, which ends in neither + nor -. "
            "Write its markers as in CD19-,CD4+."
        )
    return [(marker, sign[0]) for marker, sign in _TERM.findall(text)]


def _parse_sign(cell: object, name: str, marker: str) -> int | None:
    """Return +1 or -1, 0 for an empty cell, and None for the number 0."""
    text = str(cell).translate(_DASHES).strip().casefold()
    if match := re.fullmatch(r"([+-]?[01])([.,]0*)?(e\+?0+)?", text):
        return int(match[1]) or None
    if text not in _SIGNS:
        raise InputError(
            f"population {name!r} has {cell!r} for {marker}; it must be +1, -1 or empty."
        )
    return _SIGNS[text]


def _find_column(marker: str, preprocessor: Preprocessor) -> int:
    finder = ColumnFinder(preprocessor.schema_)
    fitted = ColumnFinder([c for c in preprocessor.schema_ if c.name in preprocessor.columns_])
    if (column := fitted.find_by_name(marker) or finder.find_by_name(marker)) is None:
        raise finder.build_unknown_error(marker)
    if column.name not in preprocessor.columns_:
        raise InputError(
            f"{marker!r} is not one of the columns that the atlas was fitted to. Fit with it, or "
            "remove it from the table."
        )
    return preprocessor.columns_.index(column.name)


def _build_table(entries: list[_Entry], preprocessor: Preprocessor) -> MarkerTable:
    definitions: dict[frozenset[tuple[int, int]], str] = {}
    indices: dict[str, int] = {}
    has_zeros = False
    for raw_name, terms in entries:
        if not (name := parse_population_name("" if pd.isna(raw_name) else str(raw_name))):
            raise InputError("a row has no population name.")
        signs: dict[int, int] = {}
        for marker, cell in terms:
            if marker not in indices:
                indices[marker] = _find_column(marker, preprocessor)
            has_zeros |= (sign := _parse_sign(cell, name, marker)) is None
            if sign and signs.setdefault(indices[marker], sign) != sign:
                raise InputError(f"population {name!r} is both positive and negative for {marker}.")
        if not signs:
            raise InputError(f"population {name!r} has no positive or negative marker.")
        if (other := definitions.setdefault(frozenset(signs.items()), name)) != name:
            raise InputError(f"populations {format_list([other, name])} have the same markers.")
    if not definitions:
        raise InputError("it lists no population.")
    columns = sorted({column for definition in definitions for column, _ in definition})
    matrix = np.array([[dict(pairs).get(c, 0) for c in columns] for pairs in definitions])
    if has_zeros and (matrix >= 0).all():
        raise InputError(
            "it has 0 and 1 but no -1, so 0 is ambiguous. Write -1 for a negative marker, and "
            "leave the cell empty where the marker does not matter."
        )
    return MarkerTable(list(definitions.values()), columns, matrix)
