"""Recognizing the rows of totals, means and standard deviations at the end of a text table."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from somscape.io.csv.dialect import Row, split_records
from somscape.io.csv.numbers import NUMBER_PATTERN, detect_decimal_mark, parse_numbers
from somscape.io.csv.parser import BlockParser
from somscape.io.csv.records import Block

_LABEL = re.compile(
    r"(?i)((?P<sum>(grand |sub)?totals?|sum|summe|gesamt)|(?P<mean>mean|average)|(?P<sd>sd)):?"
)
_TAIL_ROWS = 12
_TOLERANCE = 0.005  # Statistics are rounded, and may be computed from unrounded values.


def count_summary_rows(parser: BlockParser, blocks: Sequence[Block]) -> int:
    """Count the last rows that summarize the others.

    A label does not suffice, as SD is also a state and Total a company. The row must also have
    another structure than the data, or hold the statistic that its label names.
    """
    n_rows = blocks[-1].n_rows
    records = parser.read_records(parser.get_tail(blocks[-1], _TAIL_ROWS))
    lines = [record.decode(errors="replace") for record in records.to_pylist()]
    rows = [
        [cell.strip() for cell in row] for row in split_records(lines, parser.delimiter).values()
    ]
    first = len(rows)
    while first and _get_statistic(rows[first - 1]):
        first -= 1
    for index in range(first, len(rows)) if first else ():
        n_summaries = len(rows) - index
        data_blocks = [*blocks[:-1], parser.truncate_block(blocks[-1], n_rows - n_summaries)]
        row = rows[index]
        if _has_other_structure(row, rows[:first]) or _matches_data(row, parser, data_blocks):
            return n_summaries
    return 0


def _get_statistic(row: Row) -> str | None:
    match = _LABEL.fullmatch(next(filter(None, row), ""))
    return match and next(name for name, text in match.groupdict().items() if text)


def _has_other_structure(row: Row, data_rows: Sequence[Row]) -> bool:
    if len(row) != len(data_rows[-1]):
        return True
    columns = list(zip(*data_rows, strict=False))
    label_field = next(field for field, cell in enumerate(row) if cell)
    if all(not cell or NUMBER_PATTERN.fullmatch(cell) for cell in columns[label_field]):
        return True
    n_gaps = sum(not cell and all(column) for cell, column in zip(row, columns, strict=False))
    return n_gaps >= (len(row) / 2 if _get_statistic(row) == "sd" else 1)


def _matches_data(row: Row, parser: BlockParser, blocks: Sequence[Block]) -> bool:
    fields = [field for field, cell in enumerate(row) if NUMBER_PATTERN.fullmatch(cell)]
    if not fields:
        return False
    moments, stated = np.zeros((3, len(fields))), np.zeros(len(fields))
    for block in blocks:
        for index, cells in enumerate(parser.read_text(block, fields)):
            cells = pa.chunked_array([[row[fields[index]]], *cells.chunks], pa.string())
            values = parse_numbers(cells, ".,"[detect_decimal_mark(cells[:64]) == ","]).values
            stated[index], values = values[0], values[1:][np.isfinite(values[1:])]
            moments[:, index] += len(values), values.sum(), values @ values
    counts, sums, squares = moments
    with np.errstate(all="ignore"):
        deviations = np.sqrt((squares - sums**2 / counts) / [counts, counts - 1])
        expected = {"sum": sums, "mean": sums / counts, "sd": deviations}[_get_statistic(row) or ""]
    decimals = [len(re.split("[.,]", row[field] + ".")[1]) for field in fields]
    matches = np.isclose(stated, expected, _TOLERANCE, 0.5 * 0.1 ** np.array(decimals))
    n_matches = int(np.count_nonzero(np.atleast_2d(matches).any(axis=0)))
    # A row of totals often has averages in its other columns.
    return n_matches > 0 if expected is sums else 2 * n_matches > len(fields)
