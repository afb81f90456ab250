"""Inferring the type and the decimal mark of each column of a text table."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from somscape._base.errors import InputError
from somscape._data.arrow import FieldLayout, get_vector_width
from somscape._data.column_roles import assign_roles
from somscape._data.columns import HEAD_ROWS
from somscape._data.schema import Column
from somscape._parallel.threads import map_chunks
from somscape.io.csv.numbers import (
    MISSING_TOKENS,
    detect_decimal_mark,
    is_missing,
    parse_numbers,
    parse_plain_numbers,
)
from somscape.io.csv.parser import BlockParser
from somscape.io.csv.records import Block

#: The fraction of a numeric column's cells that may be text, such as "<LOD".
_MAX_TEXT_FRACTION = 0.2
_PROBE_ROWS = 64
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b.*|\d\d?:\d\d.*")
_POSSIBLE_NUMBER = r"(?i)^\s*([^a-z]*\pN|[-+]?inf|true|false)"
_NUMBER_WITH_COMMA = r"^[^a-zA-Z]*(,\d|\d\.\d{3}\.\d{3})[^a-zA-Z]*([eE][-+]?\d+)?$"
# Both patterns start with a literal, which `re` searches for quickly.
_COMMA_IN_NUMBER = re.compile(rb",(?<=\d,)\d")
_COMMA_IN_QUOTED_NUMBER = re.compile(rb'"[^\w",\n]{0,4}+\d[\d. ]*+,\d[\d.,]*+[^\w",\n]{0,4}+"')


class InferredColumns(NamedTuple):
    schema: tuple[Column, ...]
    layout: FieldLayout
    decimal_marks: str  #: One character for each field.
    notes: tuple[str, ...]


def infer_columns(
    names: Sequence[str], parser: BlockParser, blocks: Sequence[Block]
) -> InferredColumns:
    """Infer from the first rows, and from later ones for the columns that those leave open."""
    head = parser.read_text(parser.truncate_block(blocks[0], HEAD_ROWS), range(len(names)))
    plain = list(map(_probe_plain_numbers, head))
    if len(head[0]) < sum(block.n_rows for block in blocks):
        for field, cells in _sample_late_cells(names, head, plain, parser, blocks).items():
            head[field] = pa.chunked_array([*cells, *head[field].chunks])[: len(head[field])]
            plain[field] = _probe_plain_numbers(head[field])
    widths = [
        get_vector_width(cells) if values is None else 0
        for cells, values in zip(head, plain, strict=True)
    ]
    layout = FieldLayout(names, widths)
    marks, notes = _choose_decimal_marks(names, head, plain, parser.delimiter)

    columns, column_values, flags = [], [], []
    for name, (field, _) in layout.locations.items():
        cells, values, reason = head[field], plain[field], None
        if widths[field]:
            columns.append(Column(name, measurement_type="embedding"))
            column_values.append(np.empty(0))
            continue
        if values is None or marks[field] == ",":
            values, reason = _parse_column(cells, marks[field])
            if not reason and cells[int(np.isfinite(values).argmax())].as_py().strip().isalpha():
                flags.append(name)
        if not reason and _has_leading_zeros(cells, values):
            reason = "identifier"
        is_index = name == "Unnamed: 0" and len(np.unique(values)) == len(values)
        left_out = reason or ("identifier" if is_index else None)
        columns.append(Column(name, numeric=not reason, left_out=left_out))
        column_values.append(values)
    schema = assign_roles(columns, column_values.__getitem__, flags)
    return InferredColumns(schema, layout, marks, notes)


def _probe_plain_numbers(cells: pa.ChunkedArray) -> np.ndarray | None:
    # A failing cast is slow over many cells, so a few are tried first.
    return None if parse_plain_numbers(cells[:8]) is None else parse_plain_numbers(cells)


def _sample_late_cells(
    names: Sequence[str],
    head: Sequence[pa.ChunkedArray],
    plain: Sequence[np.ndarray | None],
    parser: BlockParser,
    blocks: Sequence[Block],
) -> dict[int, list[pa.Array]]:
    """Find values of the columns that start blank, and commas in those that start as integers."""
    blank_fields, integer_fields = [], []
    for field, (cells, values) in enumerate(zip(head, plain, strict=True)):
        if values is not None and abs(math.modf(values[0])[0]) > 0:
            continue
        if cells[0].as_py() in MISSING_TOKENS and is_missing(cells).all():
            blank_fields += [field] * (not names[field].startswith("Unnamed: "))
        elif _has_only_integers(cells[:_PROBE_ROWS].to_pylist()):
            integer_fields.append(field)
    pattern = _COMMA_IN_QUOTED_NUMBER if parser.delimiter == "," else _COMMA_IN_NUMBER
    # If the first rows already have decimal commas, the integer columns will follow those.
    if integer_fields and any(
        values is None
        and _has_commas(cells[:_PROBE_ROWS])
        and detect_decimal_mark(cells[:_PROBE_ROWS]) == ","
        and _is_numeric(cells[:_PROBE_ROWS], ",")
        for cells, values in zip(head, plain, strict=True)
    ):
        integer_fields = []

    def sample_block(block: Block) -> dict[int, pa.ChunkedArray]:
        fields = blank_fields
        if integer_fields and (block.has_quotes or parser.delimiter != ","):
            fields = fields + integer_fields * bool(pattern.search(parser.read_bytes(block)))
        found = {}
        for field, cells in zip(
            fields, parser.read_text(block, fields) if fields else (), strict=True
        ):
            if field in blank_fields:
                found[field] = cells.filter(~is_missing(cells))
            elif _probe_plain_numbers(cells) is None:
                found[field] = cells.filter(pc.match_substring_regex(cells, _NUMBER_WITH_COMMA))
        return found

    samples: dict[int, list[pa.Array]] = {}
    for found in map_chunks(sample_block, blocks) if blank_fields or integer_fields else ():
        for field, cells in found.items():
            if len(cells) and sum(map(len, samples.setdefault(field, []))) < HEAD_ROWS:
                samples[field] += cells.chunks
        n_complete = sum(sum(map(len, cells)) >= HEAD_ROWS for cells in samples.values())
        if n_complete == len(blank_fields) + len(integer_fields):
            break
    return samples


def _has_only_integers(cells: Sequence[str]) -> bool:
    """Return whether there are integers, and no number with a point or a comma."""
    text = "\n".join(cells)
    return bool(re.search(r"(?m)^[-+]?\d+$", text)) and not re.search(r"[.,]\d", text)


def _parse_column(cells: pa.ChunkedArray, decimal_mark: str) -> tuple[np.ndarray, str | None]:
    """Return the values, and why the column is not numeric. The reason never quotes a cell."""
    if not pc.any(pc.match_substring_regex(cells, _POSSIBLE_NUMBER)).as_py():
        is_empty = is_missing(pc.utf8_trim_whitespace(cells)).all()
        return np.full(len(cells), np.nan), "empty" if is_empty else "text"
    values, text_rows = parse_numbers(cells, decimal_mark)
    n_numbers = int(np.count_nonzero(~np.isnan(values)))
    if not len(text_rows):
        return values, None if n_numbers else "empty"
    if len(text_rows) <= max(_MAX_TEXT_FRACTION * (n_numbers + len(text_rows)), n_numbers > 1):
        return values, None
    if _DATE.fullmatch(cells[int(text_rows[0])].as_py().strip()):
        return values, "date"
    return values, f"text, as in data row {text_rows[0] + 1}" if n_numbers else "text"


def _is_numeric(cells: pa.ChunkedArray, decimal_mark: str) -> bool:
    return _parse_column(cells, decimal_mark)[1] is None


def _has_commas(cells: pa.ChunkedArray) -> bool:
    """Return whether any cell is a number with a comma, or with points between thousands."""
    return pc.any(pc.match_substring_regex(cells, _NUMBER_WITH_COMMA)).as_py()


def _has_leading_zeros(cells: pa.ChunkedArray, values: np.ndarray) -> bool:
    if (np.isfinite(values) & (values != np.rint(values))).any():
        return False
    return pc.any(pc.match_substring_regex(cells, r"^\s*0\d+\s*$")).as_py()


def _choose_decimal_marks(
    names: Sequence[str],
    head: Sequence[pa.ChunkedArray],
    plain: Sequence[np.ndarray | None],
    delimiter: str,
) -> tuple[str, tuple[str, ...]]:
    """Give each field the mark that its cells prove, else that of the other numeric fields."""
    if not any(
        values is None and _has_commas(cells) for cells, values in zip(head, plain, strict=True)
    ):
        return "." * len(head), ()
    marks: list[str] = []
    for cells, values in zip(head, plain, strict=True):
        mark: str = detect_decimal_mark(cells[:_PROBE_ROWS])
        mark = mark if mark in (".", ",") else detect_decimal_mark(cells)
        if values is None and mark != "absent" and not _is_numeric(cells, ",."[mark == "."]):
            mark = "text"
        marks.append(mark)
    default, notes = max(".,", key=marks.count), []
    if default not in marks and "ambiguous" in marks:
        field = marks.index("ambiguous")
        # Spreadsheets delimit by semicolons where the comma is the decimal mark.
        if delimiter not in ",;":
            example = head[field].filter(pc.match_substring(head[field], ","))[0].as_py()
            raise InputError(
                f"the comma of {example!r} in column {names[field]!r} may mark decimals or "
                "thousands. Save the file without thousands marks, or with decimal points."
            )
        default, meaning = (",", "decimal") if delimiter == ";" else (".", "thousands")
        notes.append(f"The comma in column {names[field]!r} is read as a {meaning} mark.")
    for field, values in enumerate(plain):
        # A program that delimits by commas does not group digits, so its 12.804 has a point.
        if delimiter == "," and values is not None and (np.modf(values)[0] != 0).any():
            marks[field] = "."
    return "".join(mark if mark in (".", ",") else default for mark in marks), tuple(notes)
