"""Splitting the bytes of a text table into records, and into blocks that parse independently."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from somscape._base.errors import InputError
from somscape._parallel.threads import map_chunks

_LF, _CR, _QUOTE, _HASH = b'\n\r"#'
MAX_SHORT_LINE_BYTES = 2**20
_MAX_RECORD_BYTES = 2**26
_LINE_ENDING = re.compile(rb"\r\n?|\n")


class Block(NamedTuple):
    """A byte range of whole records."""

    start: int
    stop: int
    n_rows: int
    is_line_delimited: bool  #: Whether each line is a data row within `MAX_SHORT_LINE_BYTES`.
    has_quotes: bool


class Records(NamedTuple):
    """The whole records in a buffer."""

    offsets: np.ndarray
    data_rows: np.ndarray  #: The indices of the records that are neither blank nor comments.
    is_line_delimited: bool
    has_quotes: bool

    def take(self, buffer: pa.Buffer, rows: np.ndarray | None = None) -> pa.Array:
        """Return the data rows at the indices `rows`, by default all, with their line endings."""
        buffers = [None, pa.py_buffer(self.offsets.astype(np.int32)), buffer]
        records = pa.Array.from_buffers(pa.binary(), len(self.offsets) - 1, buffers)
        if rows is None and len(self.data_rows) == len(records):
            return records
        return records.take(self.data_rows if rows is None else self.data_rows[rows])


def map_bytes(path: Path, start: int, stop: int) -> pa.Buffer:
    """Memory-map a byte range. It counts as resident memory only while the buffer exists."""
    with pa.memory_map(str(path)) as file:
        file.seek(start)
        return file.read_buffer(stop - start)


def get_value_bytes(strings: pa.Array) -> pa.Buffer:
    """Return the concatenated bytes of a string array."""
    if not len(strings):
        return pa.py_buffer(b"")
    offsets = np.frombuffer(strings.buffers()[1], np.int32)[strings.offset :]
    return strings.buffers()[2][int(offsets[0]) : int(offsets[len(strings)])]


def join_lines(
    columns: Sequence[pa.Array],
    delimiter: str,
    prefixes: pa.Array | None = None,
    line_ending: str = "\n",
) -> pa.Buffer:
    """Return the lines for columns of strings, quoted as needed, after verbatim `prefixes`."""
    special = f'{delimiter}"\r\n'
    parts = [] if prefixes is None else [prefixes]
    for cells in columns:
        content = get_value_bytes(cells).to_pybytes()
        if any(code in content for code in special.encode()):
            escaped = pc.replace_substring(cells, '"', '""')
            quoted = pc.binary_join_element_wise('"', escaped, '"', "")
            cells = pc.if_else(pc.match_substring_regex(cells, f"[{special}]"), quoted, cells)
        parts.append(cells)
    parts[-1] = pc.binary_join_element_wise(parts[-1], line_ending, "")
    return get_value_bytes(pc.binary_join_element_wise(*parts, delimiter))


def find_records(buffer: pa.Buffer, delimiter: str, n_fields: int) -> Records:
    """Find the records. The last one needs no line ending."""
    codes = np.frombuffer(buffer, np.uint8)
    # One comparison finds the line endings and the quotes, as all of them sort below the digits.
    special = np.flatnonzero(codes <= _QUOTE)
    special_codes = codes[special]
    feeds, returns, quotes = (special[special_codes == code] for code in (_LF, _CR, _QUOTE))
    lone_returns = returns[codes[np.minimum(returns + 1, len(codes) - 1)] != _LF]
    ends = np.union1d(feeds, lone_returns) if len(lone_returns) else feeds
    if len(codes) and codes[-1] not in (_LF, _CR):
        ends = np.append(ends, len(codes) - 1)
    n_lines = len(ends)
    if len(quotes):
        quote_offsets = _find_quote_offsets(codes, quotes, delimiter)
        ends = ends[np.searchsorted(quote_offsets, ends, side="right") % 2 == 0]
    offsets = np.append(0, ends + 1)
    is_data = ~_find_blank_records(codes, offsets, delimiter)
    for record in np.flatnonzero(codes[offsets[:-1]] == _HASH):
        line = codes[offsets[record] : offsets[record + 1]]
        is_data[record] = np.count_nonzero(line == ord(delimiter)) >= max(n_fields - 1, 1)
    data_rows = np.flatnonzero(is_data)
    is_short = bool(np.diff(offsets).max(initial=0) < MAX_SHORT_LINE_BYTES)
    return Records(offsets, data_rows, len(data_rows) == n_lines and is_short, len(quotes) > 0)


def _find_quote_offsets(codes: np.ndarray, quotes: np.ndarray, delimiter: str) -> np.ndarray:
    """Return the quotes that open and close cells, without literal ones as in 5" disk."""
    opening = quotes[::2]
    preceding = codes[opening[opening > 0] - 1]
    if np.isin(preceding, [ord(delimiter), _LF, _CR, _QUOTE]).all():
        return quotes
    offsets = []
    for cell in _compile_quoted_cell(delimiter).finditer(codes.tobytes()):
        offsets += [cell.start(), cell.end() - 1] if cell[1] else [cell.start()]
    return np.array(offsets, np.intp)


@cache
def _compile_quoted_cell(delimiter: str) -> re.Pattern[bytes]:
    return re.compile(rf'"(?<![^{re.escape(delimiter)}\r\n]")[^"]*+(?:""[^"]*+)*+(")?'.encode())


def _find_blank_records(codes: np.ndarray, offsets: np.ndarray, delimiter: str) -> np.ndarray:
    """Return a mask of the records that consist of `get_blank_characters`."""
    is_blank_code = np.zeros(256, bool)
    is_blank_code[list(get_blank_characters(delimiter).encode())] = True
    is_blank = np.zeros(len(offsets) - 1, bool)
    undecided, cursors = np.arange(len(is_blank)), offsets[:-1]
    while len(undecided):
        continues = is_blank_code[codes[cursors]]
        undecided, cursors = undecided[continues], cursors[continues] + 1
        at_end = cursors == offsets[undecided + 1]
        is_blank[undecided[at_end]] = True
        undecided, cursors = undecided[~at_end], cursors[~at_end]
    return is_blank


def get_blank_characters(delimiter: str) -> str:
    return f'{delimiter} \t\r\n"\x1a'


def find_blocks(
    path: Path, start: int, delimiter: str, n_fields: int, block_bytes: int
) -> Iterator[Block]:
    """Split a file from `start` into blocks of about `block_bytes`, and count their rows."""

    def scan_range(byte_range: tuple[int, int]) -> Block:
        records = find_records(map_bytes(path, *byte_range), delimiter, n_fields)
        stop = byte_range[0] + int(records.offsets[-1])
        return Block(
            byte_range[0],
            stop,
            len(records.data_rows),
            records.is_line_delimited,
            records.has_quotes,
        )

    size = path.stat().st_size
    ranges = list(pairwise(_find_line_starts(path, start, size, block_bytes)))
    for (_, stop), block in zip(ranges, map_chunks(scan_range, ranges), strict=True):
        if block.start != start:  # The range began inside a quoted cell.
            block = scan_range((start, stop))
        start = block.stop
        if start < stop and (stop == size or stop - start > _MAX_RECORD_BYTES):
            raise InputError(
                f"a quote that opens on line {get_line_number(path, start)} is never closed. "
                "The file may be truncated."
            )
        if block.n_rows:
            yield block


def _find_line_starts(path: Path, start: int, stop: int, spacing: int) -> list[int]:
    offsets = [start]
    with path.open("rb", buffering=0) as file:
        position = start + spacing
        while position < stop:
            file.seek(position)
            if (ending := _LINE_ENDING.search(file.read(4097))) and ending.start() < 4096:
                offsets.append(min(position + ending.end(), stop))
                position = offsets[-1] + spacing
            else:
                position += 4096
    return offsets if offsets[-1] == stop else [*offsets, stop]


def get_line_number(path: Path, offset: int) -> int:
    """Return the 1-based number of the line that contains the byte at `offset`."""
    with path.open(encoding="latin-1", newline="") as file:
        for number, line in enumerate(file, 1):
            offset -= len(line)
            if offset < 0:
                return number
    return number
