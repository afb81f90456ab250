"""The rules that flag single events: margins, doublets, beads and abnormal event lengths."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from somscape._base.formatting import normalize_name
from somscape._data.channels import parse_mass
from somscape._data.schema import Column

_MAX_SIGNALS = 64
_MAD_LIMIT, _MAD_TO_SIGMA = 4, 1.4826
#: A floor on the robust deviation, relative to the median, for coarsely quantized values.
_MIN_RELATIVE_SPREAD = 0.01
_MIN_CALIBRATION_ROWS = 50
_SCATTER_PULSE = re.compile(
    r"(?P<detector>[fs])sc?(?:(?P<area>a|area|int)|(?P<height>h|height|peak)|(?P<width>w|width|tof))"
    r"(?:lin)?"
)
_WIDTH_SUFFIX = re.compile(r"(w|width|tof)(lin)?$")
_EVENT_LENGTH = re.compile(r"(event|cell)length")
#: The isotopes of EQ Four and EQ Six beads. Cerium 140 is in both, and not in cells.
_BEAD_MASSES = ("140", "151", "153", "165", "175"), ("140", "89", "115", "159", "175", "209")
_MIN_BEAD_CHANNELS, _MIN_BEAD_COUNTS = 3, 50


class QualityFlag(IntFlag):
    """What is wrong with a row. Each has the name of an `Exclusion`, in order of precedence."""

    TIME_ANOMALY = 1
    MARGIN = 2
    DOUBLET = 4
    BEAD = 8
    EVENT_LENGTH = 16

    @property
    def key(self) -> str:
        """The name of a single flag in tables."""
        return str(self.name).lower()


class Channels(NamedTuple):
    """The channels that are read, and their roles as indices in `columns`.

    Attributes
    ----------
    signals : the first ones, which are followed over time.
    pulse : a scatter channel's area and height, or else its width, or neither.
    beads : the channels of each kind of bead that enough channels would detect.
    identifiers : those that might number the files of a concatenation.
    """

    columns: tuple[Column, ...]
    signals: range
    time: int | None
    pulse: tuple[int, ...]
    event_length: int | None
    beads: tuple[tuple[int, ...], ...]
    identifiers: tuple[int, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def is_mass(self) -> bool:
        return any(c.measurement_type == "mass" or parse_mass(c.name) for c in self.columns)


def select_channels(schema: Sequence[Column]) -> Channels:
    """Find the role of each numeric column from its name and its `left_out` reason."""
    keys = {column: normalize_name(column.name) for column in schema if column.numeric}
    scatter = [c for c in keys if c.left_out == "scatter" and not _WIDTH_SUFFIX.search(keys[c])]
    columns = [*scatter, *(c for c in keys if c.left_out in (None, "DNA"))][:_MAX_SIGNALS]
    signals = range(len(columns))

    def add_columns(found: Sequence[Column]) -> tuple[int, ...]:
        columns.extend(column for column in found if column not in columns)
        return tuple(map(columns.index, found))

    clocks = [c for c in keys if c.left_out == "time" or keys[c] in ("time", "hdrt")]
    time = add_columns(sorted(clocks, key=lambda c: keys[c] != "time")[:1])
    length = add_columns([c for c in keys if _EVENT_LENGTH.fullmatch(keys[c])][:1])
    pulses = {(m[1], m.lastgroup): c for c in keys if (m := _SCATTER_PULSE.fullmatch(keys[c]))}
    candidates = [
        [pulses.get((detector, feature)) for feature in features]
        for detector in "fs"
        for features in (("area", "height"), ("width",))
    ]
    pulse = add_columns(next((list(filter(None, c)) for c in candidates if all(c)), []))
    by_mass = {parse_mass(column.name): column for column in keys}
    bead_sets = [[by_mass[mass] for mass in masses if mass in by_mass] for masses in _BEAD_MASSES]
    beads = tuple(
        add_columns(found)
        for found in bead_sets
        if "140" in by_mass and len(found) >= _MIN_BEAD_CHANNELS
    )
    identifiers = add_columns([c for c in keys if c.left_out in ("identifier", "label")][:8])
    time_index, length_index = next(iter(time), None), next(iter(length), None)
    return Channels(tuple(columns), signals, time_index, pulse, length_index, beads, identifiers)


@dataclass(frozen=True, eq=False)
class EventRules:
    """The limits for one sample. A limit of NaN flags nothing.

    Attributes
    ----------
    margins : the lower and the upper limit of each of `channels.columns`.
    max_pulse_width : of `_compute_pulse_widths`.
    """

    channels: Channels
    margins: np.ndarray
    max_pulse_width: float
    length_limits: tuple[float, float]

    @classmethod
    def calibrate(
        cls, channels: Channels, values: np.ndarray, range_limits: Mapping[str, float]
    ) -> EventRules:
        """Estimate the limits from `values`, rows from all over the sample."""
        margins = np.full((2, len(channels.columns)), np.nan, np.float32)
        max_width, length_limits = np.nan, (np.nan, np.nan)
        for j in () if channels.is_mass else channels.signals:
            column = channels.columns[j]
            margins[:, j] = _find_margins(column, values[:, j], range_limits.get(column.name))
        if channels.pulse:
            max_width = _compute_robust_limits(_compute_pulse_widths(channels, values))[1]
        if channels.event_length is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                lower, upper = _compute_robust_limits(np.log(values[:, channels.event_length]))
            length_limits = np.exp(lower), np.exp(upper)
        return cls(channels, margins, max_width, length_limits)

    def flag_events(self, values: np.ndarray, is_margin: np.ndarray) -> np.ndarray:
        """Return each row's `QualityFlag` as uint8, without `TIME_ANOMALY`."""
        channels, flags = self.channels, is_margin * np.uint8(QualityFlag.MARGIN)
        if channels.pulse:
            is_doublet = _compute_pulse_widths(channels, values) > self.max_pulse_width
            flags |= is_doublet * np.uint8(QualityFlag.DOUBLET)
        for cerium, *others in channels.beads:
            is_transformed = channels.columns[cerium].measurement_type == "transformed"
            limit = np.arcsinh(_MIN_BEAD_COUNTS / 5) if is_transformed else _MIN_BEAD_COUNTS
            rows = np.flatnonzero(values[:, cerium] > limit)
            flags[rows[(values[rows][:, others] > limit).all(axis=1)]] |= np.uint8(QualityFlag.BEAD)
        if channels.event_length is not None:
            lengths, (lower, upper) = values[:, channels.event_length], self.length_limits
            flags |= ((lengths < lower) | (lengths > upper)) * np.uint8(QualityFlag.EVENT_LENGTH)
        return flags

    @property
    def checked(self) -> QualityFlag:
        """The flags that this sample's channels allow."""
        conditions = {
            QualityFlag.MARGIN: bool(self.channels.signals) and not self.channels.is_mass,
            QualityFlag.DOUBLET: np.isfinite(self.max_pulse_width),
            QualityFlag.BEAD: bool(self.channels.beads),
            QualityFlag.EVENT_LENGTH: np.isfinite(self.length_limits[1]),
        }
        return QualityFlag(sum(flag for flag, is_checked in conditions.items() if is_checked))


def _compute_pulse_widths(channels: Channels, values: np.ndarray) -> np.ndarray:
    """Return area over height, or the recorded width. NaN where the height is not positive."""
    if len(channels.pulse) == 1:
        return values[:, channels.pulse[0]]
    area, height = (values[:, j] for j in channels.pulse)
    with np.errstate(all="ignore"):
        return area / np.where(height > 0, height, np.nan)


def _compute_robust_limits(values: np.ndarray) -> tuple[float, float]:
    values = values[np.isfinite(values)]
    if len(values) < _MIN_CALIBRATION_ROWS:
        return np.nan, np.nan
    median = float(np.median(values))
    spread = _MAD_TO_SIGMA * float(np.median(np.abs(values - median)))
    radius = _MAD_LIMIT * max(spread, _MIN_RELATIVE_SPREAD * abs(median))
    return median - radius, median + radius


def _find_margins(column: Column, values: np.ndarray, limit: float | None) -> tuple[float, float]:
    """Return the lower and the upper margin of a channel.

    Only scatter has a lower one: fluorescence at the bottom of its scale is a negative cell.
    """
    values = np.sort(values[np.isfinite(values)])
    upper = values[-1] if _has_clipped_maximum(values) else np.nan
    # Exports keep a $PnR that describes their values no longer, or that is just their maximum.
    if limit is not None and values.max(initial=0) <= 2 * limit:
        upper = np.fmin(upper, limit)
    is_clipped = column.left_out == "scatter" and _has_clipped_maximum(values[::-1])
    return values[0] if is_clipped else np.nan, upper


def _has_clipped_maximum(ordered: np.ndarray) -> bool:
    """Tell whether the last value is over 5 times as frequent as each of the 10 before it."""
    changes = np.flatnonzero(ordered[1:] != ordered[:-1])
    if len(changes) < _MIN_CALIBRATION_ROWS:  # Codes and small counts have ties anyway.
        return False
    return bool(len(ordered) - 1 - changes[-1] > (changes[-1] - changes[-11]) / 2)
