"""Parsing the cells of a text table as numbers."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MISSING_TOKENS = (
    "", "NA", "N/A", "n.a.", "NaN", "-NaN", "Null", "None", "Nil", "Missing", "<NA>", "NaT", "#N/A",
    "#NA", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!", "\\N", "?", ".", "-", "--",
    "–", "—",
)  # fmt: skip
MISSING_TOKENS = frozenset(
    convert(token) for token in _MISSING_TOKENS for convert in (str, str.lower, str.upper)
)

_GROUP_SEPARATORS = "[ '’\u00a0\u202f\u2009]"
_UNITS = r"^([-+(]?)[$€£¥] ?|[ \x{a0}]?[%$€£¥](\)?)$"
_PLAIN_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
#: Any cell that may be a number, with either decimal mark.
NUMBER_PATTERN = re.compile(
    rf"(?i)[-+−($€£¥]{{0,3}} ?((\d|[.,]\d)([\d.,]|{_GROUP_SEPARATORS})*(e[-+]?\d+)?|inf|infinity)"
    r"[-)%$€£¥]*"
)


class ParsedNumbers(NamedTuple):
    values: np.ndarray  #: NaN for missing values and for text.
    text_rows: np.ndarray  #: The indices of the cells that are neither numbers nor missing.


def parse_numbers(cells: pa.ChunkedArray, decimal_mark: str) -> ParsedNumbers:
    """Parse plain numbers, and those with thousands marks, a currency, "%" or parentheses."""
    if (values := parse_plain_numbers(cells, decimal_mark)) is not None:
        return ParsedNumbers(values, np.empty(0, np.intp))
    cells = pc.utf8_trim_whitespace(cells)
    missing = is_missing(cells)
    cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    cells = pc.replace_substring_regex(cells, _UNITS, r"\1\2")
    cells = pc.replace_substring_regex(cells, r"^\((.+)\)$|^(.+)-$", r"-\1\2")
    separator = f"({_GROUP_SEPARATORS}|[{',' if decimal_mark == '.' else '.'}])"
    grouped = rf"^[-+]?[1-9]\d{{0,2}}({separator}\d\d)*({separator}\d{{3}})+([{decimal_mark}]\d*)?$"
    cells = pc.if_else(
        pc.match_substring_regex(cells, grouped),
        pc.replace_substring_regex(cells, separator, ""),
        cells,
    )
    cells = pc.replace_substring(cells, ",", ".") if decimal_mark == "," else cells
    for token, digit in ("true", "1"), ("false", "0"):
        cells = pc.if_else(pc.equal(pc.ascii_lower(cells), token), digit, cells)
    is_number = pc.match_substring_regex(cells, _PLAIN_NUMBER)
    values = pc.if_else(is_number, cells, None).cast(pa.float64()).to_numpy()
    return ParsedNumbers(values, np.flatnonzero(~is_number.to_numpy() & ~missing))


def parse_plain_numbers(cells: pa.ChunkedArray, decimal_mark: str = ".") -> np.ndarray | None:
    """Return the values if every cell is an unformatted number, else None."""
    if decimal_mark == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    try:
        return cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None


def is_missing(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.is_in(cells, pa.array(sorted(MISSING_TOKENS))).to_numpy()


def detect_decimal_mark(cells: pa.ChunkedArray) -> Literal[".", ",", "ambiguous", "absent"]:
    """Return the decimal mark that a column's cells prove; 1,234 and 1.234 prove neither."""

    def count_matches(number: str) -> int:
        pattern = rf"^[^a-zA-Z\d.,]*({number})[^a-zA-Z\d.,]*$"
        return pc.sum(pc.match_substring_regex(cells, pattern)).as_py() or 0

    def count_evidence(mark: str, other: str) -> int:
        numbers = (
            rf"[^a-zA-Z.,]*[{mark}](\d\d?|\d{{4,}}|\d+[eE][-+]?\d+)",  # Not three digits after it.
            rf"(0?|\d{{4,}}|[\d{other}]+[{other} ]\d{{3}})[{mark}]\d+",  # No lone group before it.
            rf"\d{{1,3}}([{other}]\d{{3}}){{2,}}",  # The other mark, twice.
        )
        return count_matches("|".join(numbers))

    n_points, n_commas = count_evidence(".", ","), count_evidence(",", ".")
    if n_points or n_commas:
        return "." if n_points >= n_commas else ","
    return "ambiguous" if count_matches(r"\d{1,3},\d{3}") else "absent"
