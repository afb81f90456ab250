"""Describing an FCS file as one reader for each sample in it."""

import os
from dataclasses import replace
from functools import lru_cache
from io import BufferedReader
from itertools import islice
from pathlib import Path

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import check_count
from somscape._data.channels import Channel
from somscape._data.column_roles import describe_channels
from somscape._data.columns import make_unique_names
from somscape.io.fcs import lmd
from somscape.io.fcs.compensation import plan_compensation
from somscape.io.fcs.matrix_table import SpilloverSource, load_spillover
from somscape.io.fcs.reader import FcsReader
from somscape.io.fcs.segments import DataSet, read_data_sets
from somscape.io.fcs.spillover import SPILLOVER_KEYS, Spillover
from somscape.io.fcs.text import parse_number
from somscape.io.files import InputFile

#: Our keyword for a log-amplified channel whose values were written as linear floats.
LOG_AMPLIFIED_KEY = "P{}LOGAMPLIFIED"
_SAMPLE_EVENTS = 2048


def open_fcs(
    path: str | os.PathLike[str],
    raw: bool = False,
    segment: int | str | None = None,
    compensation: bool | SpilloverSource = True,
) -> list[FcsReader]:
    """Describe a file from its keywords and a sample of its events.

    Parameters
    ----------
    raw : return values as stored, without $PnE, $PnG or compensation.
    segment : the index of the only data set to read. By default each is a sample, except the
        coarser of two copies of the same events.
    compensation : True for the file's own spillover matrix, False for none, or another matrix.
    """
    if segment is not None:
        segment = check_count(segment, "segment", 0)
    matrix = compensation if isinstance(compensation, bool) else load_spillover(compensation)
    try:
        source = InputFile.from_path(Path(path))
        with source.path.open("rb") as file:
            data_sets = list(islice(read_data_sets(file), None if segment is None else segment + 1))
            selected = _select_data_sets(data_sets, segment, raw)
            readers = []
            for index, data_set in selected.items():
                events = _sample_events(file, data_set)
                label = str(index) if len(selected) > 1 else ""
                readers.append(_build_reader(source, label, data_set, events, raw, matrix))
            return readers
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def _select_data_sets(
    data_sets: list[DataSet], segment: int | None, raw: bool
) -> dict[int, DataSet]:
    selected: dict[int, DataSet] = {}
    for index, data_set in enumerate(data_sets):
        if index and lmd.are_copies(data_sets[index - 1], data_set):
            first = selected.pop(index - 1)
            note = f"Data set {index} is read; {index - 1} is a coarser copy of the same events."
            data_set = data_set if raw else lmd.merge_copies(first, data_set)
            data_set = replace(data_set, notes=(*data_set.notes, note))
        selected[index] = data_set
    if segment is None:
        return selected
    if segment not in selected:
        raise InputError(
            f"there is no data set {segment}: it has {len(data_sets)}, counted from 0."
        )
    return {segment: selected[segment]}


def _sample_events(file: BufferedReader, data_set: DataSet) -> np.ndarray:
    """Return the bytes of some events: from the middle, or evenly spread to judge compensation.

    A clog distorts consecutive events so that they look compensated.
    """
    total, size = data_set.event_count, data_set.layout.event_size
    is_spread = total > _SAMPLE_EVENTS and any(map(data_set.keywords.get_text, SPILLOVER_KEYS))
    block_count = 32 if is_spread else 1
    blocks = np.empty((block_count, min(total, _SAMPLE_EVENTS) // block_count * size), np.uint8)
    for index, block in enumerate(blocks):
        start = (total * (2 * index + 1) // block_count - len(block) // size) // 2
        file.seek(data_set.data_start + start * size)
        file.readinto(block.data)
    return blocks.reshape(-1, size)


def _build_reader(
    source: InputFile,
    label: str,
    data_set: DataSet,
    events: np.ndarray,
    raw: bool,
    compensation: bool | Spillover,
) -> FcsReader:
    keywords, layout = data_set.keywords, data_set.layout
    values = layout.decode_scaled_events(events, range(len(layout.fields)))
    ranges = [field.range for field in layout.fields]
    transformed = _find_flowcore_transforms(data_set, values)
    cytometer = keywords.get_text("$CYT")
    schema = describe_channels(_parse_channels(data_set), values, ranges, cytometer, transformed)
    spillover, notes = None, list[str]()
    if raw:  # A log amplifier stores logarithms.
        schema = tuple(
            replace(column, measurement_type="transformed")
            if field.decades and column.measurement_type == "log"
            else column
            for column, field in zip(schema, layout.fields, strict=True)
        )
    elif compensation:
        given = compensation if isinstance(compensation, Spillover) else None
        spillover, notes = plan_compensation(keywords, schema, values, given)
    if spillover:  # Compensation produces negative values, which have no logarithm.
        schema = tuple(
            replace(column, measurement_type="linear")
            if column.measurement_type == "log" and column.name in spillover.names
            else column
            for column in schema
        )
    return FcsReader(
        source,
        label,
        keywords,
        layout,
        data_set.data_start,
        data_set.event_count,
        schema,
        raw,
        spillover,
        (*data_set.notes, *notes),
    )


def _find_flowcore_transforms(data_set: DataSet, values: np.ndarray) -> list[int]:
    """Return the channels that flowCore transformed: it records their new, far smaller range."""
    if data_set.keywords.get_text("transformation") != "custom":
        return []
    limits = [parse_number(text) or 0 for text in data_set.get_channel_values("flowCore_$P{}Rmax")]
    return [
        j
        for j, (field, limit) in enumerate(zip(data_set.layout.fields, limits, strict=True))
        if 0 < limit < min(field.range / 16, 5000) and not (values[:, j] > 1.5 * limit).any()
    ]


def _parse_channels(data_set: DataSet) -> tuple[Channel, ...]:
    keys = ("$P{}N", "$P{}S", "$P{}TYPE", lmd.UNUSED_KEY, LOG_AMPLIFIED_KEY)
    decades = tuple([field.decades for field in data_set.layout.fields])
    return _build_channels(decades, *(tuple(data_set.get_channel_values(key)) for key in keys))


@lru_cache(64)  # The files of a study share their channels.
def _build_channels(decades: tuple[float, ...], *keywords: tuple[str, ...]) -> tuple[Channel, ...]:
    names, markers = keywords[:2]
    unique = make_unique_names(name or markers[j] or f"P{j + 1}" for j, name in enumerate(names))
    return tuple(
        Channel(name, marker or None, bool(decade_count or log_flag), channel_type, reason or None)
        for name, decade_count, marker, channel_type, reason, log_flag in zip(
            unique, decades, *keywords[1:], strict=True
        )
    )
