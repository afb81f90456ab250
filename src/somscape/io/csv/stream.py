"""Parsing CSV and JSON Lines one line at a time, where no later line can be consulted.

`detect_encoding` and `detect_dialect` apply to the first lines of a stream as to those of a file.
"""

import csv
import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from somscape._base.errors import InputError
from somscape._data.columns import make_array_names
from somscape.io.csv.numbers import parse_numbers, parse_plain_numbers

type _Json = str | bool | list[_Json] | dict[str, _Json] | None

# Numbers stay text, so that no digit is lost and CSV's rules apply to them.
_JSON_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line without its line ending."""
    if '"' not in line:
        return line.split(None if delimiter == " " else delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"It is not valid CSV: {error}.") from error


def parse_json_record(line: str) -> dict[str, str]:
    """Return the cells of a JSON object by key, or those of a JSON array as x0, x1 and so on.

    Nested keys are joined with ".", null is an empty cell, and a list is the cell "[1,2]".
    """
    try:
        record = _JSON_DECODER.decode(line)
        if isinstance(record, list):
            record = dict(zip(make_array_names(len(record)), record, strict=True))
        if isinstance(record, dict):
            return dict(_flatten_object(record))
    except (ValueError, RecursionError) as error:
        raise InputError(f"It is not one whole JSON value, as in JSON Lines: {error}.") from error
    raise InputError("It is not a JSON object.")


def _flatten_object(record: dict[str, _Json], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, str):
            yield prefix + key, value
        elif isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield prefix + key, f"[{','.join(map(str, value))}]"
        else:
            yield prefix + key, "" if value is None else str(value)


def parse_cells(cells: Sequence[str], delimiter: str) -> np.ndarray:
    """Parse each cell on its own, with either decimal mark; NaN where it is not a number.

    1,234 has a thousands mark among commas and a decimal mark among semicolons. Else it is NaN.
    """
    texts = pa.chunked_array([cells], pa.string())
    if (values := parse_plain_numbers(texts)) is not None:
        return values
    with_point, with_comma = (parse_numbers(texts, mark).values for mark in ".,")
    values = np.where(np.isnan(with_point), with_comma, with_point)
    if delimiter != ",":
        has_comma = pc.match_substring(texts, ",").to_numpy()
        ambiguous = has_comma & np.isfinite(with_point + with_comma)
        values[ambiguous] = with_comma[ambiguous] if delimiter == ";" else np.nan
    return values
