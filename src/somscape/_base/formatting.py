"""Formatting lists and counts for messages, and normalizing names for comparison."""

import re
import unicodedata
from collections.abc import Sequence

_SEPARATORS = re.compile(r"[\s_.,/()-]+")


def format_list(names: Sequence[str], limit: int = 40) -> str:
    """Join `names` with commas, and count those past `limit`."""
    remainder = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + remainder


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def normalize_name(name: str, *, keep_separators: bool = False) -> str:
    """Return a key that is equal for variants of one name, such as "HLA-DR" and "hla_dr".

    With `keep_separators`, only letter case and Unicode form are ignored.
    """
    key = unicodedata.normalize("NFKC", name).casefold()
    return key if keep_separators else _SEPARATORS.sub("", key)
