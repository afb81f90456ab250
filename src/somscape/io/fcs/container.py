"""Writing one FCS 3.1 data set around a stream of events."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._data.matrices import is_finite
from somscape.io.fcs.segments import HEADER_SIZE, MAX_HEADER_OFFSET
from somscape.io.fcs.text import Keywords, format_text

_MAX_RANGE = 1e30


class EncodedEvents(NamedTuple):
    values: np.ndarray
    maxima: np.ndarray  #: Of the finite values of each channel whose $PnR is not fixed.
    is_finite: bool


class FcsContainer(NamedTuple):
    """Everything in a file except its events.

    Attributes
    ----------
    keywords : those of the channels and the sample. Those of the layout are added.
    dtype : little-endian, and the same for every channel.
    fixed_range_count : how many leading channels keep their $PnR. That of the others grows to
        cover their values, so that no reader clips them.
    """

    keywords: Keywords
    dtype: np.dtype
    event_count: int
    channel_count: int
    fixed_range_count: int = 0

    def encode_events(self, values: np.ndarray) -> EncodedEvents:
        values = np.ascontiguousarray(values, self.dtype)
        by_channel = np.ascontiguousarray(values[:, self.fixed_range_count :].T)
        maxima = by_channel.max(axis=1, initial=0, where=np.isfinite(by_channel))
        return EncodedEvents(values, maxima, is_finite(values))

    @contextmanager
    def open(self, path: Path) -> Iterator[Callable[[EncodedEvents], None]]:
        """Yield the function that appends events. The HEADER and the TEXT are written last."""
        maxima, all_finite = np.zeros(self.channel_count - self.fixed_range_count), True
        longest_text = self._format_text(maxima + _MAX_RANGE, False, 10**19, 10**19)
        data_start = HEADER_SIZE + len(longest_text)
        if data_start > MAX_HEADER_OFFSET:
            raise InputError(f"{path}: the keywords are too long for an FCS file.")
        size = self.event_count * self.channel_count * self.dtype.itemsize
        with path.open("wb") as file:

            def append_events(events: EncodedEvents) -> None:
                nonlocal all_finite
                file.write(events.values.reshape(-1).data)
                np.maximum(maxima, events.maxima, out=maxima)
                all_finite &= events.is_finite

            file.seek(data_start)
            yield append_events
            if file.tell() != data_start + size:
                raise RuntimeError(f"{path} did not receive its {self.event_count} events.")
            file.write(b"0" * 8)  # The placeholder for the optional checksum.
            data_span = (data_start, data_start + size - 1) if size else (0, 0)
            text = self._format_text(maxima, all_finite, *data_span)
            header_span = data_span if data_span[1] <= MAX_HEADER_OFFSET else (0, 0)
            offsets = (HEADER_SIZE, HEADER_SIZE + len(text) - 1, *header_span, 0, 0)
            header = "FCS3.1    " + "".join(f"{offset:8d}" for offset in offsets)
            file.seek(0)
            file.write((header.encode() + text).ljust(data_start))

    def _format_text(self, maxima: np.ndarray, all_finite: bool, first: int, last: int) -> bytes:
        keywords = self.keywords
        layout = {
            **dict.fromkeys(("$BEGINANALYSIS", "$ENDANALYSIS", "$BEGINSTEXT", "$ENDSTEXT"), "0"),
            "$BEGINDATA": str(first),
            "$ENDDATA": str(last),
            "$NEXTDATA": "0",
            "$MODE": "L",
            "$BYTEORD": "1,2,3,4",
            "$DATATYPE": {"f4": "F", "f8": "D"}.get(self.dtype.str[1:], "I"),
            "$PAR": str(self.channel_count),
            "$TOT": str(self.event_count),
        }
        for number in range(1, self.channel_count + 1):
            layout[f"$P{number}B"] = str(8 * self.dtype.itemsize)
            layout[f"$P{number}E"] = keywords.get_text(f"$P{number}E") or "0,0"
        for number, maximum in enumerate(maxima.tolist(), self.fixed_range_count + 1):
            key = f"$P{number}R"
            limit = max(math.floor(min(maximum, _MAX_RANGE)) + 1, keywords.get_count(key) or 0)
            layout[key] = str(limit)
            if "transformation" in keywords:  # flowCore requires both after its own transforms.
                layout[f"flowCore_{key}min"], layout[f"flowCore_{key}max"] = "0", str(limit)
        if not all_finite and "transformation" not in keywords:
            layout["transformation"] = "applied"  # flowCore skips its range check, fatal on NaN.
        return format_text(Keywords() | layout | keywords | layout)


def sanitize_channel_name(name: str) -> str:
    """Return a valid $PnN, which has no comma because $SPILLOVER lists names."""
    return name.replace(",", " ")


def build_channel_keywords(names: Sequence[str], markers: Sequence[str | None]) -> dict[str, str]:
    """Return $PnN and $PnS."""
    keywords = {}
    for number, (name, marker) in enumerate(zip(names, markers, strict=True), 1):
        keywords[f"$P{number}N"] = sanitize_channel_name(name)
        if marker:
            keywords[f"$P{number}S"] = marker
    return keywords
