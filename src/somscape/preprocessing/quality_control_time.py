"""Time anomalies: segments of a sample whose event rate or signals differ from the typical ones.

A sample is cut into equal blocks of consecutive rows. Change points split the series of blocks into
segments, and a segment is anomalous if it differs from the median segment both significantly and
by a relevant amount. Signals are compared by rank, so no transform is needed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from somscape._compute.cpu.quality import find_segments
from somscape.preprocessing.quality_control_events import Channels

#: The quantiles of each signal at which its distribution function is followed.
QUANTILE_LEVELS = (0.1, 0.35, 0.65, 0.9)
_MIN_ROWS, _MIN_TICKS = 500, 10
#: Cohen's h of the fraction above a quantile; 0.3 is a shift of about 0.4 standard deviations.
_MIN_EFFECT_SIZE = 0.3
_MIN_RATE_RATIO = 1.7
_MIN_Z_SCORE = 6
_MAX_COVARIANCE_ROWS, _RIDGE = 4096, 0.01
_MAX_GAP_BLOCKS, _DISPERSION_WINDOWS = 3, 64
#: Converts the median absolute difference of normal values to their standard deviation.
_DIFFERENCE_TO_SIGMA = 1.05


class BlockSeries(NamedTuple):
    """A sample's statistics, block by block.

    Attributes
    ----------
    offsets : the row offsets of the blocks, from 0 to the row count.
    sizes : the number of rows that were read from each block.
    counts : block x quantile x signal: how many of those are above the quantile.
    """

    offsets: np.ndarray
    sizes: np.ndarray
    counts: np.ndarray


class Span(NamedTuple):
    """The rows from `start` up to `stop`, and what is anomalous in them."""

    start: int
    stop: int
    cause: str


def find_clock_fault(channels: Channels, values: np.ndarray) -> str | None:
    """Return why a sample cannot be checked over time, given rows from all over it in order."""
    if channels.time is None:
        return "there is no time channel"
    if len(values) < _MIN_ROWS:
        return f"there are fewer than {_MIN_ROWS} rows"
    times = values[:, channels.time].astype(np.float64)
    if not np.isfinite(times).all():
        return "the time channel has missing values"
    steps = np.diff(times)
    # A clock may jitter, by far less than it falls when it restarts.
    if restart_count := np.count_nonzero(steps < -0.002 * np.ptp(times)):
        if restart_count > 0.02 * len(steps):
            return "the rows are not in time order, so they were sorted or shuffled"
        return "the clock restarts, so files were concatenated or the counter overflowed"
    if np.count_nonzero(steps) < _MIN_TICKS or times[-1] <= times[0]:
        return f"the time channel has at most {_MIN_TICKS} increasing values"
    for j in channels.identifiers:
        run_count = np.count_nonzero(values[1:, j] != values[:-1, j]) + 1
        if 1 < run_count <= len(values) // 20 and run_count == len(np.unique(values[:, j])):
            return f"the rows are grouped by {channels.names[j]}, so files were concatenated"
    spaced = values[:: len(values) // 200, channels.signals]
    rises, falls = (spaced[1:] > spaced[:-1]).sum(axis=0), (spaced[1:] < spaced[:-1]).sum(axis=0)
    if (is_sorted := (np.minimum(rises, falls) == 0) & (rises + falls > _MIN_TICKS)).any():
        return f"the rows are sorted by {channels.names[is_sorted.argmax()]}"
    return None


def interpolate_times(rows: np.ndarray, times: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return strictly increasing times at `offsets`, by spreading each tick over its rows."""
    times = np.maximum.accumulate(times.astype(np.float64))
    is_new = np.r_[True, times[1:] > times[:-1]]
    rows, times = rows[is_new], times[is_new]
    end = times[-1] + (offsets[-1] - rows[-1]) * np.ptp(times[-64:]) / np.ptp(rows[-64:])
    return np.interp(offsets, np.r_[rows, offsets[-1]], np.r_[times, end])


def find_anomalies(
    series: BlockSeries, times: np.ndarray, tick: float, is_above: np.ndarray, titles: list[str]
) -> list[Span]:
    """Return the anomalous spans, in order and disjoint.

    Parameters
    ----------
    times : at `series.offsets`.
    tick : the resolution of the clock.
    is_above : row x quantile x signal, for some of the sample's rows.
    titles : of the signals.
    """
    found = [*_find_rate_anomalies(series.offsets, times, tick)]
    if titles:
        found += _find_signal_anomalies(series, is_above, titles)
    groups: list[tuple[int, int, list[str]]] = []
    for start, stop, cause in sorted(found):
        if groups and start <= groups[-1][1] + _MAX_GAP_BLOCKS:
            start, previous_stop, causes = groups.pop()
            groups.append((start, max(stop, previous_stop), [*causes, cause]))
        else:
            groups.append((start, stop, [cause]))
    # A change point may lie anywhere within the nearest half of a neighboring block.
    offsets, padding = series.offsets.tolist(), int(series.offsets[1]) // 2
    return [
        Span(
            max(offsets[start] - padding, 0),
            min(offsets[stop] + padding, offsets[-1]),
            ", ".join(list(dict.fromkeys(causes))[:4]),
        )
        for start, stop, causes in groups
    ]


def _find_rate_anomalies(offsets: np.ndarray, times: np.ndarray, tick: float) -> Iterator[Span]:
    """Yield spans of blocks. Poisson arrivals give the least noise that is assumed."""
    log_intervals = np.log(np.diff(times) / np.diff(offsets))
    noise = max(
        _DIFFERENCE_TO_SIGMA * np.median(np.abs(np.diff(log_intervals))), offsets[1] ** -0.5
    )
    bounds = find_segments(log_intervals[:, None] / noise, 4 * np.log(len(log_intervals)))
    row_counts, durations = np.diff(offsets[bounds]), np.diff(times[bounds])
    expected = row_counts * _compute_weighted_median(durations / row_counts, row_counts)
    limits = np.maximum(_MIN_RATE_RATIO, np.exp(_MIN_Z_SCORE * noise / np.sqrt(np.diff(bounds))))
    is_fast, is_slow = (durations + tick) * limits < expected, durations - tick > expected * limits
    for i in np.flatnonzero(is_fast | is_slow):
        yield Span(bounds[i], bounds[i + 1], "high rate" if is_fast[i] else "low rate")


def _find_signal_anomalies(
    series: BlockSeries, is_above: np.ndarray, titles: list[str]
) -> Iterator[Span]:
    """Yield spans of blocks, named after the signal that differs most."""
    counts = series.counts.reshape(len(series.sizes), -1)
    indicators = is_above[:: len(is_above) // _MAX_COVARIANCE_ROWS + 1].reshape(-1, counts.shape[1])
    covariance = np.atleast_2d(np.cov(indicators, rowvar=False, dtype=np.float32))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance + _RIDGE * np.eye(len(covariance))))
    # Without a change, a further segment gains a chi-squared value with this mean.
    freedom = float(np.sum(whitening @ covariance * whitening))
    scores = (counts / series.sizes[:, None]) @ whitening.T * np.sqrt(series.sizes.mean())
    bounds = find_segments(scores, freedom + 3 * np.sqrt(2 * freedom) + 10)
    angles, sizes = _compute_angles(counts, series.sizes, bounds[:-1])
    effects = np.abs(angles - _compute_weighted_median(angles, sizes[:, 0]))
    dispersions = _estimate_dispersions(counts, series.sizes)
    limits = np.maximum(_MIN_EFFECT_SIZE, _MIN_Z_SCORE * np.sqrt(dispersions / sizes))
    for i in np.flatnonzero((effects > limits).any(axis=1)):
        yield Span(bounds[i], bounds[i + 1], titles[effects[i].argmax() % len(titles)])


def _compute_angles(
    counts: np.ndarray, sizes: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return Anscombe's transform of each segment's fractions, of variance 1 / size; and sizes."""
    sizes = np.add.reduceat(sizes, starts)[:, None]
    fractions = (np.add.reduceat(counts, starts) + 0.375) / (sizes + 0.75)
    return 2 * np.arcsin(np.sqrt(fractions)), sizes


def _estimate_dispersions(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return each column's variance between adjacent windows, relative to that of sampling.

    Some instruments fluctuate throughout a run, which is their normal state.
    """
    starts = np.arange(0, len(sizes) - 1, max(len(sizes) // _DISPERSION_WINDOWS, 1))
    angles, sizes = _compute_angles(counts, sizes, starts)
    deviations = _DIFFERENCE_TO_SIGMA * np.median(np.abs(np.diff(angles, axis=0)), axis=0)
    return np.maximum(deviations**2 * sizes.mean(), 1)


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.quantile(values, 0.5, axis=0, weights=weights, method="inverted_cdf")
