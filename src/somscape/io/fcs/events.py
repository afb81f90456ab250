"""The layout of events in the DATA segment, and decoding their bytes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import MAX_COLUMNS
from somscape._data.matrices import take_columns
from somscape.io.fcs.text import Keywords, parse_count, parse_number, require_count

_FLOAT_BITS = {"F": 32, "D": 64}
_FIELD_KEYS = ("$P{}DATATYPE", "$P{}B", "$P{}R", "$P{}E", "$P{}G", "$P{}N", "$P{}TYPE")


class Field(NamedTuple):
    """The encoding of one channel.

    Attributes
    ----------
    datatype : "I" for an unsigned integer, "F" or "D" for a float, "A" for decimal digits.
    size : the byte count.
    bits : the number of low bits that hold an integer; instruments store flags in the others.
    range, gain : $PnR, and the $PnG that applies.
    decades, log_zero : $PnE. A stored 0 decodes to `log_zero`, and `range` to `decades` more.
        `decades` is 0 for floats, to which $PnE does not apply.
    """

    datatype: str
    size: int
    bits: int
    range: float
    gain: float
    decades: float
    log_zero: float

    @property
    def fits_float32(self) -> bool:
        """Whether float32 represents every stored value exactly."""
        return self.datatype == "F" or (self.datatype == "I" and self.bits <= 24)

    def scale_values(self, stored: np.ndarray) -> np.ndarray:
        """Apply $PnE or $PnG, in float64."""
        values = stored.astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.decades:
                return 10 ** (values * self.decades / self.range) * self.log_zero
            return values / self.gain


class EventLayout:
    """The fields of an event. `byte_order` gives each byte's significance, from 0."""

    def __init__(self, fields: Sequence[Field], byte_order: tuple[int, ...]) -> None:
        self.fields, self._byte_order = fields, byte_order
        *self._offsets, self.event_size = accumulate([f.size for f in fields], initial=0)
        ascending = tuple(range(len(byte_order)))
        self._endianness = {ascending[::-1]: ">", ascending: "<"}.get(byte_order)
        (datatype, size), *other_types = {field[:2] for field in fields}
        self._uniform_dtype = None
        if not other_types and datatype != "A" and size in (1, 2, 4, 8) and self._endianness:
            code = "u" if datatype == "I" else "f"
            self._uniform_dtype = np.dtype(f"{self._endianness}{code}{size}")
        self._scaled_indices = {j for j, f in enumerate(fields) if f.decades or f.gain != 1}

    def decode_events(self, events: np.ndarray, indices: Sequence[int]) -> np.ndarray:
        """Return the stored values of the fields `indices` of a byte matrix, possibly as a view.

        The result is float32 where that is exact, else float64.
        """
        if self._uniform_dtype is not None and self._uniform_dtype.kind == "f":
            values = take_columns(events.view(self._uniform_dtype), indices)
            return values.astype(self._uniform_dtype.type, copy=False)
        fields = [self.fields[j] for j in indices]
        dtype = np.float32 if all(field.fits_float32 for field in fields) else np.float64
        if self._uniform_dtype is None:
            by_channel = np.empty((len(fields), len(events)), dtype)
            with np.errstate(invalid="ignore"):  # Raised by widening a signaling NaN.
                for row, index in enumerate(indices):
                    by_channel[row] = self._decode_field(events, index)
            return np.ascontiguousarray(by_channel.T)
        values = take_columns(events.view(self._uniform_dtype), indices)
        if any(field.bits < 8 * field.size for field in fields):
            values = values & np.array([2**f.bits - 1 for f in fields], f"u{values.itemsize}")
        return values.astype(dtype)

    def decode_scaled_events(self, events: np.ndarray, indices: Sequence[int]) -> np.ndarray:
        """Return the result of `decode_events` with $PnE and $PnG applied."""
        values = self.decode_events(events, indices)
        if self._scaled_indices.isdisjoint(indices):
            return values
        with np.errstate(invalid="ignore"):
            values = values.astype(np.float64)
        for j, index in enumerate(indices):
            if index in self._scaled_indices:
                values[:, j] = self.fields[index].scale_values(values[:, j])
        return values

    def _decode_field(self, events: np.ndarray, index: int) -> np.ndarray:
        field, offset = self.fields[index], self._offsets[index]
        raw = events[:, offset : offset + field.size]
        if field.datatype == "A":
            try:
                return np.ascontiguousarray(raw).view(f"S{field.size}")[:, 0].astype(np.float64)
            except ValueError as error:
                raise InputError("$DATATYPE is A, but the events are not digits.") from error
        word = np.zeros((len(raw), 1 << (field.size - 1).bit_length()), np.uint8)
        if self._endianness:
            word[:, : field.size] = raw if self._endianness == "<" else raw[:, ::-1]
        else:
            word[:, list(self._byte_order)] = raw
        if field.datatype == "I":
            return word.view(f"<u{word.shape[1]}")[:, 0] & (2**field.bits - 1)
        return word.view(f"<f{word.shape[1]}")[:, 0]


def parse_layout(keywords: Keywords) -> EventLayout:
    """Parse the layout, and raise `InputError` for one that cannot be decoded unambiguously."""
    mode = keywords.get_text("$MODE").upper()
    if mode not in ("L", ""):
        raise InputError(f"it holds histograms ($MODE {mode[:10]}), not a list of events.")
    channel_count = require_count("$PAR", keywords.get_text("$PAR"))
    if not 0 < channel_count <= MAX_COLUMNS:
        raise InputError(f"$PAR must be 1 to {MAX_COLUMNS:,} channels; got {channel_count:,}.")
    default_datatype = keywords.get_text("$DATATYPE")
    columns = [keywords.get_channel_values(key, channel_count) for key in _FIELD_KEYS]
    fields: list[Field] = []
    try:
        for datatype, bits, limit, amplifier, gain, name, role in zip(*columns, strict=True):
            gain = "" if gain and "time" in (name.lower(), role.lower()) else gain
            fields.append(_parse_field(datatype or default_datatype, bits, limit, amplifier, gain))
    except InputError as error:
        raise InputError(str(error).replace("$Pn", f"$P{len(fields) + 1}")) from None
    return EventLayout(fields, _parse_byte_order(keywords.get_text("$BYTEORD"), fields))


def _parse_byte_order(text: str, fields: Sequence[Field]) -> tuple[int, ...]:
    sizes = {field.size for field in fields if field.datatype != "A"}
    if sizes <= {1}:
        return (0,)
    digits = text.replace(" ", "").split(",")
    ascending = list("12345678"[: len(digits)])
    if len(digits) < 2 or sorted(digits) != ascending:
        raise InputError(f"$BYTEORD must be a byte order such as 1,2,3,4; got {text[:40]!r}.")
    if digits not in (ascending, ascending[::-1]) and sizes != {len(digits)}:
        raise InputError(f"$BYTEORD {text} is undefined for values of {sorted(sizes)} bytes.")
    return tuple(int(digit) - 1 for digit in digits)


@lru_cache(1024)  # Most channels share their encoding.
def _parse_field(
    datatype: str, bits_text: str, range_text: str, amplifier_text: str, gain_text: str
) -> Field:
    datatype = datatype.upper()
    if datatype not in ("I", "F", "D", "A"):
        raise InputError(f"$DATATYPE must be I, F, D or A; got {datatype[:10]!r}.")
    if bits_text == "*":
        raise InputError("its events are text of varying width, which somscape does not read.")
    bits = require_count("$PnB", bits_text)
    if not 0 < bits <= 64 or bits != _FLOAT_BITS.get(datatype, bits):
        raise InputError(f"$PnB is {bits}, which is invalid for $DATATYPE {datatype}.")
    size = bits if datatype == "A" else math.ceil(bits / 8)
    limit = max(parse_count(range_text) or parse_number(range_text) or 0, 0)
    if limit > 1:
        bits = min(bits, (math.ceil(limit) - 1).bit_length())
    decades, log_zero = (parse_number(text) or 0 for text in amplifier_text.partition(",")[::2])
    gain = parse_number(gain_text) or 1
    if gain < 0 or decades:  # The standard forbids a gain on a log amplifier.
        gain = 1
    if datatype in _FLOAT_BITS:
        decades = 0
    elif decades and not (0 < decades <= 30 and limit > 0 <= log_zero):
        raise InputError(
            f"$PnE {amplifier_text[:40]!r} and $PnR {limit:g} describe no log amplifier."
        )
    return Field(datatype, size, bits, float(limit), gain, decades, log_zero or 1)
