"""Locating the data sets of a file, and the keywords and events of each."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from somscape._base.errors import InputError
from somscape.io.fcs.events import EventLayout, parse_layout
from somscape.io.fcs.text import Keywords, parse_count, parse_text

HEADER_SIZE = 58
#: The largest offset that the HEADER's eight digits can hold.
MAX_HEADER_OFFSET = 99_999_999
_CHECKSUM_SIZE = 8
_VERSION = re.compile(rb"FCS(\d\.\d)")

Span = tuple[int, int]  #: The first and last byte, counted from the data set's start.


@dataclass(frozen=True)
class DataSet:
    """One HEADER with its TEXT and DATA. `data_start` counts from the start of the file."""

    version: str
    keywords: Keywords
    layout: EventLayout
    data_start: int
    event_count: int
    notes: tuple[str, ...]

    def get_channel_values(self, template: str) -> list[str]:
        return self.keywords.get_channel_values(template, len(self.layout.fields))


def read_data_sets(file: BinaryIO) -> Iterator[DataSet]:
    """Yield the linked data sets, after verifying that their events are within the file."""
    size = file.seek(0, os.SEEK_END)
    base: int | None = 0
    while base is not None:
        version, text, header_data = _read_header(file, base, size)
        notes: list[str] = []
        segment = _read_span(file, base, text)
        keywords = parse_text(segment)
        if supplement := _read_supplement(file, base, size, text, segment[:1], keywords):
            keywords = supplement | keywords
        layout = parse_layout(keywords)
        start, event_count = _locate_events(keywords, layout, text, header_data, size - base, notes)
        next_base = _find_next_base(file, base, size, text, keywords, notes)
        yield DataSet(version, keywords, layout, base + start, event_count, tuple(notes))
        base = next_base


def _read_header(file: BinaryIO, base: int, size: int) -> tuple[str, Span, Span]:
    if base and base + HEADER_SIZE > size:
        raise _build_truncation_error("$NEXTDATA puts another data set at", base, size)
    header = _read_span(file, base, (0, HEADER_SIZE - 1))
    match = _VERSION.match(header)
    if not match:
        raise InputError("it is not an FCS file." if size else "the file is empty.")
    version = match[1].decode()
    if not "2.0" <= version < "4.0":
        raise InputError(f"it is FCS {version}; somscape reads versions 2.0 to 3.2.")
    if len(header) < HEADER_SIZE:
        raise _build_truncation_error("its HEADER ends at", HEADER_SIZE - 1, size)
    fields = (header[offset : offset + 8].strip(b" \0") for offset in range(10, 42, 8))
    first, last, *data = (int(field) if field.isdigit() else 0 for field in fields)
    if not 42 <= first < last:  # Version 2.0 may leave out the offsets of ANALYSIS.
        raise InputError("its HEADER has no offsets for the keywords; the file is damaged.")
    if base + last > size:
        raise _build_truncation_error("its keywords end at", base + last, size)
    return version, (first, last), (data[0], data[1])


def _build_truncation_error(description: str, offset: int, size: int) -> InputError:
    return InputError(
        f"the file is truncated: {description} byte {offset:,}, but it has only {size:,} bytes. "
        "Copy or export it again."
    )


def _read_span(file: BinaryIO, base: int, span: Span) -> bytes:
    file.seek(base + span[0])
    return file.read(span[1] - span[0] + 1)


def _get_span(keywords: Keywords, name: str) -> Span:
    return keywords.get_count(f"$BEGIN{name}") or 0, keywords.get_count(f"$END{name}") or 0


def _read_supplement(
    file: BinaryIO, base: int, size: int, text: Span, delimiter: bytes, keywords: Keywords
) -> Keywords:
    """Read the supplemental TEXT. Some instruments point it at the primary one, or at a ZIP."""
    first, last = _get_span(keywords, "STEXT")
    if (
        HEADER_SIZE <= first < last <= min(size - base, first + MAX_HEADER_OFFSET)
        and not text[0] <= first < text[1]
        and _read_span(file, base, (first, first)) == delimiter
    ):
        return parse_text(_read_span(file, base, (first, last)))
    return Keywords()


def _locate_events(
    keywords: Keywords,
    layout: EventLayout,
    text: Span,
    header: Span,
    available: int,
    notes: list[str],
) -> tuple[int, int]:
    """Return the offset of the first event, and the event count.

    The HEADER and the TEXT both give offsets. The pair that fits $TOT is right, and the HEADER's
    if both do. An end is often one too large.
    """
    event_size, event_count = layout.event_size, keywords.get_count("$TOT")
    spans = [
        (first, last)
        for first, last in dict.fromkeys([header, _get_span(keywords, "DATA")])
        if first >= 42 and not text[0] <= first < text[1]
    ]
    if not event_count:
        # Version 2.0 need not give $TOT, and an interrupted acquisition leaves it at 0.
        spans = [(first, last) for first, last in spans if last - first + 1 >= max(event_size, 2)]
        if not spans and event_count == 0:
            return 0, 0
        if spans:
            spans, event_count = spans[:1], (spans[0][1] - spans[0][0] + 1) // event_size
            notes.append(f"$TOT gives no count; the DATA segment holds {event_count:,} events.")
    if not spans or not event_count:
        raise InputError("neither its HEADER nor its keywords give the offsets of the events.")

    required = event_count * event_size
    in_bounds = [(first, last) for first, last in spans if first + required <= available]
    exact = [span for span in in_bounds if span[1] - span[0] + 1 == required]
    off_by_one = [span for span in in_bounds if abs(span[1] - span[0] + 1 - required) == 1]
    if exact or off_by_one:
        # A HEADER that is off by one at its start yields to exact keywords.
        same_start = exact and off_by_one and abs(exact[0][0] - off_by_one[0][0]) <= 1
        matching = (
            exact if same_start else [span for span in in_bounds if span in exact + off_by_one]
        )
        return matching[0][0], event_count
    if packed := [span for span in spans if _is_bit_packed(keywords, layout, event_count, span)]:
        raise InputError(
            f"its events are packed into {packed[0][1] - packed[0][0] + 1:,} bytes without byte "
            "boundaries, which somscape does not read. Export it again as FCS 3.1."
        )
    if not in_bounds or any(last - first + 1 - required in (0, 1) for first, last in spans):
        end = max(first for first, _ in spans) + required - 1
        raise _build_truncation_error(f"its {event_count:,} events end at", end, available)

    # No pair fits. Accept a start offset if it is unique and no other segment follows too early.
    first, last = in_bounds[0][0], max(last for _, last in in_bounds)
    is_open = (
        last <= first or last == MAX_HEADER_OFFSET or available - first - required <= _CHECKSUM_SIZE
    )
    if any(start != first for start, _ in in_bounds) or not (is_open or last - first >= required):
        raise InputError(
            f"its {event_count:,} events of {event_size} bytes need {required:,} bytes, but its "
            f"offsets give {' and '.join(f'{b - a + 1:,}' for a, b in spans)}; it is damaged."
        )
    if extra_count := max(min(last + 1, available) - first - required, 0) // event_size:
        notes.append(
            f"The DATA segment has space for {extra_count:,} events past $TOT; they are not read."
        )
    return first, event_count


def _is_bit_packed(keywords: Keywords, layout: EventLayout, event_count: int, span: Span) -> bool:
    bits = sum(
        parse_count(b) or 0 for b in keywords.get_channel_values("$P{}B", len(layout.fields))
    )
    return bits < 8 * layout.event_size and abs(span[1] - span[0] + 1 - bits * event_count / 8) < 2


def _find_next_base(
    file: BinaryIO, base: int, size: int, text: Span, keywords: Keywords, notes: list[str]
) -> int | None:
    next_offset = keywords.get_count("$NEXTDATA")
    if not next_offset:
        return None
    # The offset counts from this data set, though some writers count from the start of the file.
    for next_base in (base + next_offset, next_offset):
        if base + text[1] <= next_base < size and _VERSION.match(
            _read_span(file, next_base, (0, 5))
        ):
            return next_base
    if base + next_offset > size:
        return base + next_offset  # Raises when it is read, so that this one remains readable.
    notes.append("$NEXTDATA announces another data set, but none is there.")
    return None
