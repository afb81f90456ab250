"""Spillover matrices: their keyword syntax, and compensating with them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import normalize_name
from somscape.io.fcs.text import Keywords

SPILLOVER_KEYS = ("$SPILLOVER", "SPILL", "$SPILL", "SPILLOVER", "$COMP")
_MAX_CONDITION_NUMBER = 1e10


@dataclass(frozen=True, eq=False)
class Spillover:
    """`matrix[i, j]` is the fraction of the dye of channel `names[i]` that `names[j]` detects."""

    names: tuple[str, ...]
    matrix: np.ndarray

    @cached_property
    def inverse(self) -> np.ndarray:
        if len(self.names) and not np.linalg.cond(self.matrix) < _MAX_CONDITION_NUMBER:
            raise InputError(
                "the spillover matrix has no inverse. Pass another with --compensation, or skip "
                "compensation with --no-compensate."
            )
        return np.ascontiguousarray(np.linalg.inv(self.matrix))

    def compensate(self, values: np.ndarray) -> np.ndarray:
        """Return `values @ inverse` in the dtype of `values`. Rows do not affect each other."""
        from somscape._compute.cpu.mixing import mix_columns

        return mix_columns(values, self.inverse)

    def format_keyword(self) -> str:
        """Return the value of $SPILLOVER."""
        numbers = (repr(value).removesuffix(".0") for value in self.matrix.ravel().tolist())
        return ",".join([str(len(self.names)), *self.names, *numbers])

    def to_dict(self) -> dict[str, list]:
        return {"channels": list(self.names), "matrix": self.matrix.tolist()}

    def select_channels(self, mask: Sequence[bool]) -> Spillover:
        if all(mask):
            return self
        indices = np.flatnonzero(mask)
        return Spillover(tuple(compress(self.names, mask)), self.matrix[np.ix_(indices, indices)])

    def drop_unmixed_channels(self) -> Spillover:
        """Drop the channels whose row and column are those of the identity."""
        is_mixed = self.matrix != np.eye(len(self.names))
        return self.select_channels((is_mixed | is_mixed.T).any(axis=0).tolist())

    def match_channels(self, channels: Sequence[str]) -> Spillover:
        """Use the names in `channels` where they differ only in case or punctuation."""
        names = self.names
        if not set(names) <= set(channels):
            by_key = {normalize_name(channel): channel for channel in channels}
            names = tuple(n if n in channels else by_key.get(normalize_name(n), n) for n in names)
        if len(set(names)) < len(names):
            raise InputError("the spillover matrix names a channel twice. Try --no-compensate.")
        return self if names == self.names else Spillover(names, self.matrix)


def parse_spillover(keywords: Keywords, channels: Sequence[str]) -> Spillover | None:
    """Return the matrix in `keywords`, with channel numbers converted to names.

    $COMP counts only in the syntax of $SPILLOVER: its standard syntax does not name the channels.
    """
    for key in SPILLOVER_KEYS:
        text = keywords.get_text(key)
        if text and (spillover := _parse_keyword(key, text, tuple(channels))):
            return spillover
    return None


@lru_cache(64)  # The files of a study share their matrix.
def _parse_keyword(key: str, text: str, channels: tuple[str, ...]) -> Spillover | None:
    tokens = text.rstrip(", ").split(",")
    size = int(tokens[0]) if re.fullmatch(r"\s*[0-9]{1,5}\s*", tokens[0]) else 0
    if len(tokens) <= size + 1 or (key == "$COMP" and len(tokens) != 1 + size + size**2):
        return None
    try:
        matrix = np.array(tokens[-(size**2) :], np.float64).reshape(size, size)
    except ValueError:
        matrix = np.array(np.nan)
    names = _rejoin_names([token.strip() for token in tokens[1 : -(size**2)]], channels)
    if not np.isfinite(matrix).all() or len(names) not in (0, size):
        raise InputError(
            f"its spillover matrix ({key}) is damaged. Pass one with --compensation, or skip "
            "compensation with --no-compensate."
        )
    by_number = {str(number): channel for number, channel in enumerate(channels, 1)}
    if not set(names) <= set(channels) and set(names) <= by_number.keys():
        names = [by_number[name] for name in names]
    return Spillover(tuple(names), matrix).match_channels(channels) if names else None


def _rejoin_names(tokens: list[str], channels: Sequence[str]) -> list[str]:
    """Restore names that contain commas, which were valid before version 3.1."""
    for channel in channels:
        fragments = [fragment.strip() for fragment in channel.split(",")]
        for start in range(len(tokens) if len(fragments) > 1 else 0):
            if tokens[start : start + len(fragments)] == fragments:
                tokens[start : start + len(fragments)] = [channel]
    return tokens
