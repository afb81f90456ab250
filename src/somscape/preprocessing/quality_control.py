"""Quality flags for every row of a source, and the row filter that excludes by them.

A sample is read twice: a few rows of each block give its limits, and all rows are then flagged.
Its flags depend on no other sample.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from somscape._base.formatting import format_list
from somscape._base.serialization import State
from somscape._compute.blas import single_threaded_blas
from somscape._compute.cpu.quality import scan_blocks
from somscape._data.batch import Exclusion
from somscape._data.channels import ISOTOPE_PREFIX
from somscape._data.executor import Executor
from somscape._data.sampling import compute_sampling_keys
from somscape._data.source import Acquisition, Chunk, Source
from somscape._parallel.executor import ThreadExecutor, get_executor
from somscape.preprocessing.quality_control_events import EventRules, QualityFlag, select_channels
from somscape.preprocessing.quality_control_time import (
    QUANTILE_LEVELS,
    BlockSeries,
    Span,
    find_anomalies,
    find_clock_fault,
    interpolate_times,
)

_MAX_BLOCKS, _MIN_BLOCK_ROWS = 1024, 16
_SAMPLED_BLOCK_ROWS, _MAX_CALIBRATION_ROWS = 32, 8192
_MAX_WINDOWS, _MIN_WINDOW_ROWS = 200, 200
_MIN_PARALLEL_SAMPLES = 4
_UNSTABLE = "no state holds for half of the rows, as in a kinetic run or a concatenation"
#: The `Exclusion` of each combination of flags.
_EXCLUSIONS = np.array(
    [next((Exclusion[str(f.name)] for f in QualityFlag(bits)), 0) for bits in range(32)], np.int8
)


class TimeProfile(NamedTuple):
    """A sample in at most 200 windows of consecutive rows, for its figure.

    Attributes
    ----------
    offsets : the row offsets of the windows.
    times : at `offsets`, in seconds if `has_seconds`; None without a usable clock.
    shifts : window x signal: the mean fraction above a quantile, minus that of the median window.
    """

    offsets: np.ndarray
    times: np.ndarray | None
    has_seconds: bool
    shifts: np.ndarray
    titles: list[str]


class PackedFlags(NamedTuple):
    """A chunk's flags, in one bit for each row and one byte for each flagged row."""

    mask: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class SampleFlags:
    """The flags of every row of one sample. `events` is keyed by the chunks' row offsets."""

    spans: Sequence[Span] = ()
    events: Mapping[int, PackedFlags] = field(default_factory=dict)

    def get_flags(self, chunk: Chunk) -> np.ndarray:
        """Return the `QualityFlag` of each row, as uint8."""
        packed, flags = self.events[chunk.start], np.zeros(chunk.n_rows, np.uint8)
        flags[np.unpackbits(packed.mask, count=chunk.n_rows).view(bool)] = packed.values
        return _add_time_flags(flags, self.spans, chunk.start)


@dataclass(frozen=True, eq=False)
class SampleQuality:
    """What quality control found in one sample.

    Attributes
    ----------
    checked : the flags that the sample allows to be tested.
    histogram : the number of rows that were read with each combination of flags.
    clock_fault : why there is no check for time anomalies, or None.
    span_times : the start and the stop of each of `flags.spans`, on the profile's clock.
    """

    n_rows: int
    checked: QualityFlag
    histogram: np.ndarray
    flags: SampleFlags
    clock_fault: str | None
    profile: TimeProfile | None = None
    span_times: Sequence[Sequence[float]] = ()

    def count_rows(self, flags: int = 31) -> int:
        """Return the number of rows with any of `flags`; an estimate if only some were read."""
        count = self.histogram[np.arange(32) & flags > 0].sum()
        return round(count * (self.n_rows / max(self.histogram.sum(), 1)))


def assess_samples(
    acquisitions: Sequence[Acquisition], executor: Executor, *, estimate: bool = False
) -> list[SampleQuality]:
    """Check each sample. With `estimate`, only up to 32,768 rows of it are read and counted."""
    with single_threaded_blas():
        if isinstance(executor, ThreadExecutor) and len(acquisitions) >= _MIN_PARALLEL_SAMPLES:
            assess = partial(_assess_sample, executor=ThreadExecutor(1), estimate=estimate)
            return list(executor.map_tasks(assess, acquisitions))
        return [_assess_sample(acquisition, executor, estimate) for acquisition in acquisitions]


def describe_clock_faults(samples: Sequence[str], qualities: Sequence[SampleQuality]) -> list[str]:
    """Return a sentence for each reason why samples were not checked over time."""
    names_by_fault: dict[str, list[str]] = {}
    for name, quality in zip(samples, qualities, strict=True):
        if quality.clock_fault:
            names_by_fault.setdefault(quality.clock_fault, []).append(name)
    return [
        f"No row of {format_list(names, 8)} is flagged by time: {fault}."
        for fault, names in names_by_fault.items()
    ]


def _assess_sample(acquisition: Acquisition, executor: Executor, estimate: bool) -> SampleQuality:
    chunks, channels = acquisition.chunks, select_channels(acquisition.schema)
    n_rows = sum(chunk.n_rows for chunk in chunks)
    if not (n_rows and channels.columns):
        empty = {c.start: _pack_flags(np.zeros(c.n_rows, np.uint8)) for c in chunks}
        reason = "there is no time channel" if n_rows else "there are no rows"
        return SampleQuality(n_rows, QualityFlag(0), np.zeros(32), SampleFlags((), empty), reason)
    block_count = min(max(n_rows // _MIN_BLOCK_ROWS, 1), _MAX_BLOCKS)
    offsets = np.arange(block_count + 1) * n_rows // block_count
    rows = offsets[:-1, None] + np.arange(_SAMPLED_BLOCK_ROWS)
    rows = rows[rows < offsets[1:, None]]
    values = _read_rows(chunks, channels.names, rows, executor)
    keys = compute_sampling_keys(np.arange(len(rows)))
    with np.errstate(over="ignore"):
        calibration = values[keys * len(rows) < _MAX_CALIBRATION_ROWS].astype(np.float32)
    rules = EventRules.calibrate(channels, calibration, acquisition.range_limits)
    ranks = (np.array(QUANTILE_LEVELS) * len(calibration)).astype(int)
    thresholds = np.sort(calibration.T, axis=1)[:, ranks].T

    if estimate or len(rows) == n_rows:
        read_offsets = np.searchsorted(rows, offsets)
        counts, flags = _scan_rows(rules, thresholds, values, read_offsets)
        complete = () if estimate else chunks
        events = {c.start: _pack_flags(flags[c.start :][: c.n_rows]) for c in complete}
    else:
        read_offsets = offsets
        counts, events = _scan_chunks(rules, thresholds, offsets, chunks, executor)
    series = BlockSeries(offsets, np.diff(read_offsets), counts[:, :, : len(channels.signals)])
    signals = channels.columns[: len(channels.signals)]
    titles = [ISOTOPE_PREFIX.sub("", column.marker or column.name) for column in signals]

    times, spans = None, []
    if (fault := find_clock_fault(channels, values)) is None:
        clock = values[:, channels.time].astype(np.float64) * (acquisition.time_step or 1)
        steps, times = np.diff(clock), interpolate_times(rows, clock, offsets)
        is_above = (calibration[:, None] > thresholds)[:, :, : len(titles)]
        spans = find_anomalies(series, times, steps[steps > 0].min(), is_above, titles)
        if 2 * sum(span.stop - span.start for span in spans) > n_rows:
            spans, fault = [], _UNSTABLE

    sample_flags = SampleFlags(spans, events)
    if estimate:
        for span in spans:
            flags[slice(*np.searchsorted(rows, span[:2]))] |= np.uint8(QualityFlag.TIME_ANOMALY)
        histogram = np.bincount(flags, minlength=32)
    else:
        histogram = sum(map(_count_flags, map(sample_flags.get_flags, chunks)), np.zeros(32, int))
    checked = rules.checked | (0 if fault else QualityFlag.TIME_ANOMALY)
    profile = _build_profile(series, times, acquisition.time_step is not None, titles)
    span_times = [
        np.interp(span[:2], offsets, times).tolist() for span in spans if times is not None
    ]
    return SampleQuality(n_rows, checked, histogram, sample_flags, fault, profile, span_times)


def _read_rows(
    chunks: Sequence[Chunk], names: list[str], rows: np.ndarray, executor: Executor
) -> np.ndarray:
    return np.concatenate(list(executor.map(partial(_read_chunk_rows, names, rows), chunks)))


def _read_chunk_rows(names: list[str], rows: np.ndarray, chunk: Chunk) -> np.ndarray:
    first, last = np.searchsorted(rows, [chunk.start, chunk.start + chunk.n_rows])
    if first == last:
        return np.empty((0, len(names)), np.float32)
    is_whole = last - first == chunk.n_rows
    return chunk.read_matrix(names, None if is_whole else rows[first:last] - chunk.start)


def _scan_rows(
    rules: EventRules, thresholds: np.ndarray, values: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    counts, is_margin = scan_blocks(values, thresholds, rules.margins, offsets)
    return counts.astype(np.float64), rules.flag_events(values, is_margin)


def _scan_chunk(
    rules: EventRules, thresholds: np.ndarray, offsets: np.ndarray, chunk: Chunk
) -> tuple[slice, np.ndarray, PackedFlags]:
    """Return the blocks that a chunk overlaps, its counts in them, and its flags."""
    first = int(np.searchsorted(offsets, chunk.start, "right")) - 1
    last = int(np.searchsorted(offsets, chunk.start + chunk.n_rows))
    local_offsets = np.clip(offsets[first : last + 1] - chunk.start, 0, chunk.n_rows)
    values = chunk.read_matrix(rules.channels.names)
    counts, flags = _scan_rows(rules, thresholds, values, local_offsets)
    return slice(first, last), counts, _pack_flags(flags)


def _scan_chunks(
    rules: EventRules,
    thresholds: np.ndarray,
    offsets: np.ndarray,
    chunks: Sequence[Chunk],
    executor: Executor,
) -> tuple[np.ndarray, dict[int, PackedFlags]]:
    totals, events = np.zeros((len(offsets) - 1, *thresholds.shape)), {}
    results = executor.map(partial(_scan_chunk, rules, thresholds, offsets), chunks)
    for chunk, (blocks, counts, flags) in zip(chunks, results, strict=True):
        totals[blocks] += counts
        events[chunk.start] = flags
    return totals, events


def _pack_flags(flags: np.ndarray) -> PackedFlags:
    is_flagged = flags > 0
    return PackedFlags(np.packbits(is_flagged), flags[np.flatnonzero(is_flagged)])


def _count_flags(flags: np.ndarray) -> np.ndarray:
    flagged = flags[np.flatnonzero(flags > 0)]
    return np.r_[len(flags) - len(flagged), np.bincount(flagged, minlength=32)[1:]]


def _add_time_flags(flags: np.ndarray, spans: Sequence[Span], first_row: int) -> np.ndarray:
    for start, stop, _ in spans:
        rows = slice(max(start - first_row, 0), max(stop - first_row, 0))
        flags[rows] |= np.uint8(QualityFlag.TIME_ANOMALY)
    return flags


def _build_profile(
    series: BlockSeries, times: np.ndarray | None, has_seconds: bool, titles: list[str]
) -> TimeProfile:
    count = min(max(series.sizes.sum() // _MIN_WINDOW_ROWS, 1), _MAX_WINDOWS)
    bounds = np.arange(count + 1) * len(series.sizes) // count
    sizes = np.add.reduceat(series.sizes, bounds[:-1])
    fractions = np.add.reduceat(series.counts.mean(axis=1), bounds[:-1]) / sizes[:, None]
    shifts = (fractions - np.median(fractions, axis=0)).astype(np.float32)
    window_times = None if times is None else times[bounds]
    return TimeProfile(series.offsets[bounds], window_times, has_seconds, shifts, titles)


_assessments: WeakKeyDictionary[Source, list[SampleQuality]] = WeakKeyDictionary()


def assess_source(source: Source) -> list[SampleQuality]:
    """Check every sample, once for as long as `source` exists: a run binds its filters often."""
    if source not in _assessments:
        _assessments[source] = assess_samples(source.get_acquisitions(), get_executor(source))
    return _assessments[source]


class QualityFilter:
    """The pipeline step that excludes flagged rows. It has no state: each sample has its limits."""

    def bind(self, source: Source) -> partial[np.ndarray]:
        return partial(_get_exclusions, [quality.flags for quality in assess_source(source)])

    def to_state(self) -> State:
        return {}

    @classmethod
    def from_state(cls, state: State) -> QualityFilter:
        return cls()


def _get_exclusions(samples: Sequence[SampleFlags], chunk: Chunk) -> np.ndarray:
    return _EXCLUSIONS.take(samples[chunk.sample].get_flags(chunk))
