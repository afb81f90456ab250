"""Tests of a column's first values that show it to be an annotation, not a measurement."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

#: Fewer rows are monotonic or evenly spread by chance.
_MIN_ROWS = 50
#: Every larger float is an integer, but too long for a serial number.
_MAX_SERIAL = 1e40


def _drop_missing(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)].astype(np.float64)


def is_typical_measurement(values: np.ndarray) -> bool:
    """Rule out dates, epoch times, serial numbers and counters from the first values alone."""
    first_values = values[:12].tolist()
    if not first_values or not first_values[0] < 1.9e7 or first_values == sorted(first_values):
        return False
    return first_values[0] % 1 > 0 or len(set(first_values)) < len(first_values)


def is_integer(values: np.ndarray) -> bool:
    if not len(values) or float(values[0]) % 1 > 0:
        return False
    values = _drop_missing(values)
    return bool(len(values) and (values == np.rint(values)).all())


def has_few_codes(values: np.ndarray) -> bool:
    """Small integers that repeat, as the codes of categories do."""
    if not is_integer(values):
        return False
    codes = np.unique(_drop_missing(values))
    return bool(codes[0] >= -1 and codes[-1] < 1000 and len(codes) <= max(len(values) // 4, 3))


def has_keys(values: np.ndarray) -> bool:
    """Integers that are unique, sorted or all of five digits or more."""
    if not is_integer(values):
        return False
    values = _drop_missing(values)
    return bool(
        values.min() >= 10_000 or is_monotonic(values) or len(np.unique(values)) == len(values)
    )


def is_monotonic(values: np.ndarray) -> bool:
    first_values = values[:10].tolist()
    if len(values) < 10 or first_values != sorted(first_values):
        return False
    values = _drop_missing(values)
    return bool(len(values) >= 10 and values[-1] > values[0] and (values[1:] >= values[:-1]).all())


def is_clock(values: np.ndarray) -> bool:
    """Increasing, except for rare restarts such as those between concatenated recordings."""
    if is_monotonic(values):
        return True
    values = _drop_missing(values)
    rise_count, fall_count = (values[1:] > values[:-1]).sum(), (values[1:] < values[:-1]).sum()
    return bool(len(values) >= _MIN_ROWS and rise_count > 10 * max(fall_count, 1))


def _is_uniform(values: np.ndarray, tolerance: float) -> bool:
    """Bound the Kolmogorov-Smirnov distance from a uniform distribution."""
    values = np.sort(_drop_missing(values)) / 2  # The range of halved values cannot overflow.
    if len(values) < _MIN_ROWS:
        return False
    uniform = np.linspace(values[0], values[-1], len(values))
    return bool(np.abs(values - uniform).max() < tolerance * (values[-1] - values[0]))


def is_counter(values: np.ndarray) -> bool:
    """Increasing at a steady rate, unlike a measurement by which the table is sorted."""
    return is_monotonic(values) and _is_uniform(values, 0.07)


def covers_axis(values: np.ndarray) -> bool:
    """Spread from near zero over a range, as positions in an image are."""
    return _is_uniform(values, 0.2) and bool(0 <= np.nanmin(values) < np.nanmax(values) / 3)


def is_serial(values: np.ndarray) -> bool:
    """Integers that are unique by design, as measurements are only by chance."""
    if not is_integer(values):
        return False
    ordered = np.sort(_drop_missing(values))
    count = len(ordered)
    if count < 10 or np.abs(ordered).max() > _MAX_SERIAL or not np.diff(ordered).all():
        return False
    expected_ties = count**2 / (4 * (ordered[3 * count // 4] - ordered[count // 4]))
    is_fixed_width = ordered[0] >= 1e6 and len(f"{ordered[0]:.0f}") == len(f"{ordered[-1]:.0f}")
    return bool(expected_ties > 4 or (is_fixed_width and _is_uniform(ordered, 0.2)))


def is_epoch_time(values: np.ndarray) -> bool:
    """Unix times from 2001 to 2039, in seconds or a fraction of them, sorted or within 10 years."""
    if len(values) < 10 or not 1e9 <= values[0] < 2.2e18:
        return False
    seconds = _drop_missing(values) / 1000 ** (np.log10(float(values[0])) // 3 - 3)
    if not 1e9 <= seconds.min() < seconds.max() < 2.2e9:
        return False
    return bool(3600 < np.ptp(seconds) < 3.2e8) or is_monotonic(seconds)


def is_date(values: np.ndarray) -> bool:
    """Integers of the form YYYYMMDD, optionally followed by the time of day."""
    if len(values) < 3 or not 1.9e7 < values[0] < 2.1e13 or not is_integer(values):
        return False
    dates = _drop_missing(values) // 100 ** (np.log10(float(values[0])) // 2 - 3)
    year, month, day = dates // 10_000, dates // 100 % 100, dates % 100
    is_valid = (
        (np.abs(year - 2000) <= 100) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
    )
    return bool(is_valid.all())


def find_one_hot_columns(columns: Mapping[str, np.ndarray]) -> set[str]:
    """Return the 0/1 columns that share a prefix and are mutually exclusive."""
    groups = defaultdict(list)
    for name, values in columns.items():
        if (
            set(values[:8].tolist()) <= {0, 1}
            and len(values)
            and ((values == 0) | (values == 1)).all()
        ):
            for end in 0, *(match.start() for match in re.finditer(r"[_=:. ]", name)):
                groups[name[:end]].append(name)
    one_hot = set()
    for prefix, names in groups.items():
        counts = np.sum([columns[name] for name in names], axis=0)
        # Encoders may drop one level of a named category.
        min_count = int(prefix.lower() in ("", "is", "has"))
        if len(names) > 1 and counts.max() == 1 and counts.min() >= min_count:
            one_hot.update(names)
    return one_hot


def find_monotonic_copies(columns: Sequence[np.ndarray]) -> list[int]:
    """Return the indices of the columns that are an increasing function of an earlier one."""
    if len(columns) < 2 or len(columns[0]) < _MIN_ROWS:
        return []
    # The signs of successive differences select candidates, which all rows then confirm.
    heads = np.nan_to_num([column[:256] for column in columns]) / 2  # Halved against overflow.
    signs = np.sign(np.diff(heads)).astype(np.float32)
    agreements = signs @ signs.T
    counts = agreements.diagonal()
    is_candidate = (agreements >= 0.9 * np.maximum.outer(counts, counts)) & (counts > 16)
    copies = []
    for j in np.flatnonzero(np.tril(is_candidate, -1).any(axis=1)).tolist():
        source, copy = columns[int(is_candidate[j].argmax())], columns[j]
        is_present = np.isfinite(source) & np.isfinite(copy)
        steps = np.diff(copy[is_present][np.lexsort((copy[is_present], source[is_present]))] / 2)
        if (steps >= 0).all() and np.count_nonzero(steps) >= 16 and not is_monotonic(source):
            copies.append(j)
    return copies
