"""Writing FCS 3.1: a sample with its results as additional channels, or a plain matrix."""

import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._data.columns import make_unique_names
from somscape._data.results import Results, ResultSchema
from somscape.io.fcs.container import (
    EncodedEvents,
    FcsContainer,
    build_channel_keywords,
    sanitize_channel_name,
)
from somscape.io.fcs.discovery import LOG_AMPLIFIED_KEY
from somscape.io.fcs.reader import FcsReader
from somscape.io.fcs.spillover import SPILLOVER_KEYS, Spillover, parse_spillover
from somscape.io.fcs.text import Keywords
from somscape.io.protocols import SampleReader
from somscape.io.result_columns import get_output_names

_CHANNEL_KEY = re.compile(r"([$@#]?P|flowCore_\$P)([0-9]{1,5})(\D.*)", re.IGNORECASE | re.DOTALL)
_OBSOLETE_KEY = re.compile(r"SOMSCAPE_|\$(UNICODE|(BEGIN|END)TEXT|P\d+DATATYPE)$", re.IGNORECASE)
#: Written for a missing result. flowCore fails on NaN, and no valid result is negative.
_MISSING_RESULT = -1


class FcsWriter:
    """A `RowWriter`.

    An FCS sample keeps its uncompensated values and its keywords, so that every reader scales and
    compensates them as before. The map is shifted to non-negative values, as FlowJo clips others.
    """

    suffix = ".fcs"

    def __init__(
        self, reader: SampleReader, schema: ResultSchema, format: str | None = None
    ) -> None:
        self._reader, self._schema = reader, schema
        renamed = get_output_names(reader.schema, schema)
        self._indices = [j for j, c in enumerate(reader.schema) if c.numeric and c.name in renamed]
        columns = [reader.schema[j] for j in self._indices]
        self._names = [column.name for column in columns]
        if text_names := [c.name for c in reader.schema if not c.numeric and c.name in renamed]:
            logging.getLogger("somscape").warning(
                "%s: FCS holds numbers only, so its rows are written without %s.",
                reader.path.name,
                format_list(text_names),
            )
        added = list(map(sanitize_channel_name, schema.names))
        names = make_unique_names(
            [*(sanitize_channel_name(renamed[name]) for name in self._names), *added]
        )
        keywords, fixed_range_count = Keywords(), 0
        if isinstance(reader, FcsReader):
            is_float32 = all(reader.layout.fields[j].fits_float32 for j in self._indices)
            keywords, fixed_range_count = _copy_keywords(reader, self._indices), len(columns)
            keywords |= _build_spillover_keywords(reader, self._names, names)
        else:
            offsets = reader.get_chunk_offsets()[:2]
            is_float32 = not reader.n_rows or (
                reader.read_matrix(offsets[0], offsets[1], self._names).itemsize == 4
            )
        self._shift = max(math.ceil(-schema.map_range[0]), 0)
        keywords |= build_channel_keywords(names, [*(column.marker for column in columns), *added])
        keywords |= self._build_result_keywords(len(columns) + 1)
        dtype = np.dtype("<f4" if is_float32 else "<f8")
        self._container = FcsContainer(
            keywords, dtype, reader.n_rows, len(names), fixed_range_count
        )

    def _build_result_keywords(self, first_number: int) -> dict[str, str]:
        keywords = {"SOMSCAPE_MAP_SHIFT": str(self._shift)}
        for number, column in enumerate(self._schema.columns, first_number):
            # Equal ranges in every sample let one gate apply to all of them.
            maximum = column.maximum + self._shift * (column.role == "position")
            keywords[f"$P{number}R"] = str(math.ceil(maximum) + 1)
            keywords[f"P{number}DISPLAY"] = "LIN"
            if column.role == "category":
                for code, name in enumerate(column.categories, column.first_code):
                    keywords[f"SOMSCAPE_{column.name.upper()}_{code}"] = name
        return keywords

    def encode(self, start: int, stop: int, results: Results) -> EncodedEvents:
        container, input_count = self._container, len(self._indices)
        rows = np.empty((stop - start, container.channel_count), container.dtype)
        if isinstance(self._reader, FcsReader):
            self._reader.copy_events(start, stop, self._indices, rows[:, :input_count])
        else:
            rows[:, :input_count] = self._reader.read_matrix(start, stop, self._names)
        for j, column in enumerate(self._schema.columns, input_count):
            values = results[column.name] + self._shift * (column.role == "position")
            rows[:, j] = np.nan_to_num(values, nan=_MISSING_RESULT)
        return container.encode_events(rows)

    def open(self, path: Path) -> AbstractContextManager[Callable[[EncodedEvents], None]]:
        return self._container.open(path)


def write_fcs(
    path: str | os.PathLike[str],
    values: np.ndarray,
    channels: Sequence[str],
    markers: Sequence[str | None] | None = None,
    keywords: Mapping[str, str] | None = None,
) -> None:
    """Write a matrix as float32 events."""
    channel_keywords = build_channel_keywords(channels, markers or [None] * len(channels))
    all_keywords = Keywords() | (keywords or {}) | channel_keywords
    container = FcsContainer(all_keywords, np.dtype("<f4"), len(values), len(channels))
    with container.open(Path(path)) as append_events:
        append_events(container.encode_events(values))


def _copy_keywords(reader: FcsReader, indices: Sequence[int]) -> Keywords:
    """Renumber the keywords of the channels `indices`, and convert them to FCS 3.1 floats."""
    numbers = {index + 1: number for number, index in enumerate(indices, 1)}
    keywords = {}
    for key, value in reader.keywords.items():
        match = _CHANNEL_KEY.fullmatch(key)
        if not _OBSOLETE_KEY.match(key) and (not match or int(match[2]) in numbers):
            key = f"{match[1]}{numbers[int(match[2])]}{match[3]}" if match else key
            keywords[key.upper() if key.startswith("$") else key] = value

    keywords["$ORIGINALITY"] = "Appended"
    for number, index in enumerate(indices, 1):
        field, key = reader.layout.fields[index], f"$P{number}"
        if not re.match(r"[0.]*(,|$)", keywords.get(f"{key}E", "")) and f"{key}G" in keywords:
            keywords[f"{key}G"] = "1"
        keywords[f"{key}E"] = "0,0"
        if field.decades:
            keywords[f"{key}R"] = str(math.ceil(min(10**field.decades * field.log_zero, 1e30)))
            keywords[f"{key}D"] = f"Logarithmic,{field.decades:.15g},{field.log_zero:.15g}"
            keywords[LOG_AMPLIFIED_KEY.format(number)] = "TRUE"
        elif not field.range or not reader.keywords.get_count(f"$P{index + 1}R"):
            keywords[f"{key}R"] = str(math.ceil(field.range) if field.range > 1 else 2**field.bits)
    return Keywords() | keywords


def _build_spillover_keywords(
    reader: FcsReader, input_names: Sequence[str], output_names: Sequence[str]
) -> dict[str, str]:
    """Return the applied matrix, or else the file's own, for the channels of the output.

    FlowKit requires a row for every channel but scatter and time, so the identity fills the rest.
    """
    spillover = reader.spillover
    with suppress(InputError):  # An invalid matrix that was not applied is copied unchanged.
        spillover = spillover or parse_spillover(reader.keywords, input_names)
    if spillover is None or not set(spillover.names) <= set(input_names):
        return {}
    renamed = dict(zip(input_names, output_names, strict=False))
    spillover = spillover.drop_unmixed_channels()
    mixed = [renamed[name] for name in spillover.names]
    names = [n for n in output_names if n in mixed or n[:4].lower() not in ("fsc-", "ssc-", "time")]
    matrix, indices = np.eye(len(names)), np.array([names.index(name) for name in mixed], np.intp)
    matrix[np.ix_(indices, indices)] = spillover.matrix
    # Readers differ in the key that they prefer, so all keys must agree.
    keys = [key for key in reader.keywords if key.upper() in SPILLOVER_KEYS and key != "$COMP"]
    return dict.fromkeys([*keys, "$SPILLOVER"], Spillover(tuple(names), matrix).format_keyword())
