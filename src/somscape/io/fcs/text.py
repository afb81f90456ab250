"""The TEXT segment: keywords and their values between delimiters."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from somscape._base.errors import InputError

_PADDING = " \t\r\n\0"
_DELIMITERS = "|/\\\f!" + "".join(map(chr, range(1, 9)))


class Keywords(Mapping[str, str]):
    """A case-insensitive mapping that preserves the case of its keys. The last duplicate wins."""

    def __init__(self, keys: Iterable[str] = (), values: Iterable[str] = ()) -> None:
        self._keys = list(keys)
        self._values = dict(zip(map(str.upper, self._keys), values, strict=False))
        self._values.pop("", None)

    def __getitem__(self, key: str) -> str:
        return self._values[key.upper()]

    def __iter__(self) -> Iterator[str]:
        original_keys = {key.upper(): key for key in self._keys}
        return (original_keys[key] for key in self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __or__(self, other: Mapping[str, str]) -> Keywords:
        return Keywords([*self, *other], [*self.values(), *other.values()])

    def get_text(self, key: str) -> str:
        """Return the value of `key`, or "" if it is missing."""
        return self._values.get(key.upper(), "")

    def get_count(self, key: str) -> int | None:
        return parse_count(self.get_text(key))

    def get_channel_values(self, template: str, channel_count: int) -> list[str]:
        """Return `get_text` for each channel, with its number in a template such as "$P{}N"."""
        keys = _format_channel_keys(template, channel_count)
        return list(map(self._values.get, keys, [""] * channel_count, strict=True))


@lru_cache(256)
def _format_channel_keys(template: str, channel_count: int) -> list[str]:
    return [template.upper().format(number) for number in range(1, channel_count + 1)]


def parse_number(text: str) -> float | None:
    """Return the finite number in `text`, else None."""
    try:
        value = float(text or "nan")
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def parse_count(text: str) -> int | None:
    """Return the non-negative integer in `text`, else None."""
    if text.isascii() and text.isdigit() and len(text) < 100:
        return int(text)  # A float would round a range such as 2**64 - 1.
    value = parse_number(text)
    return int(value) if value is not None and value >= 0 and value.is_integer() else None


def require_count(key: str, text: str) -> int:
    if (value := parse_count(text)) is None:
        problem = f"is {text[:40]!r}, not an integer" if text else "is missing"
        raise InputError(f"the keyword {key} {problem}.")
    return value


def parse_text(segment: bytes) -> Keywords:
    """Parse a segment whose first byte is its delimiter.

    The standard escapes a delimiter by doubling it and forbids empty values, but instruments
    write them. A double delimiter is therefore an empty value after a keyword, and an escape
    within a value, since no keyword is empty.
    """
    text = segment.decode("latin-1")
    delimiter = text[0]
    tokens = text[1:].removesuffix(delimiter).split(delimiter)
    if segment.isascii() and all(tokens[::2]):
        tokens = list(map(str.strip, tokens, [_PADDING] * len(tokens), strict=True))
        return Keywords(tokens[::2], tokens[1::2])
    keys, values, index = [], [], 0
    while index + 1 < len(tokens):
        keys.append(_decode_token(tokens[index]))
        fragments = [tokens[index + 1]]
        index += 2
        while index + 1 < len(tokens) and not tokens[index]:
            fragments.append(tokens[index + 1])
            index += 2
        values.append(_decode_token(delimiter.join(fragments)))
    return Keywords(keys, values)


def _decode_token(token: str) -> str:
    with suppress(UnicodeDecodeError):  # Version 3.1 specifies UTF-8; older files use Latin-1.
        token = token.encode("latin-1").decode()
    return token.strip(_PADDING)


def format_text(keywords: Mapping[str, str]) -> bytes:
    """Return a segment. Readers disagree on escapes, so the delimiter is an unused character."""
    tokens = [token or " " for pair in keywords.items() for token in pair]
    used = set("".join(tokens))
    delimiter = next((d for d in _DELIMITERS if d not in used), _DELIMITERS[-1])
    tokens = [token.replace(delimiter, " ") for token in tokens]
    return (delimiter + delimiter.join(tokens) + delimiter).encode(errors="replace")
