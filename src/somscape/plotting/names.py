"""Formatting names and numbers for labels."""

import math
import os
from collections.abc import Sequence


def strip_common_prefix(names: Sequence[str]) -> list[str]:
    """Remove the whole words with which all names begin."""
    prefix = os.path.commonprefix(list(names))  # noqa: RUF071  These are not paths.
    length = max(prefix.rfind(separator) for separator in "_- /") + 1
    should_strip = length >= 4 and len(names) > 1 and all(name[length:] for name in names)
    return [name[length:] if should_strip else name for name in names]


def format_percent(fraction: float) -> str:
    """Format a fraction with enough digits to distinguish a small one from zero."""
    if math.isnan(fraction):
        return "–"
    if 0 < fraction < 0.0001:
        return "<0.01%"
    return f"{fraction:.2%}" if 0 < fraction < 0.01 else f"{fraction:.1%}"


def format_number(value: float) -> str:
    """Format a value with about three significant digits; a dash if it is not finite."""
    if not math.isfinite(value):
        return "–"
    size = abs(value)
    spec = ",.0f" if 100 <= size < 1e12 else ".2f" if 0.01 <= size < 100 or not size else ".2g"
    return format(value, spec).replace("-", "−")
