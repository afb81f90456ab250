"""Suggested names for clusters, from the columns that set each apart.

Thresholds are fractions of a unit: the median over clusters of each one's largest deviation. So
one extreme cluster, such as saturated events, does not change the names of the others.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

_MAX_LEADING_COLUMNS = 3
_MAX_REFINEMENTS = 4
#: Maps a column's index to the term that describes a cluster in it.
type _Terms = dict[int, str]
#: Returns the term, if any, for (cluster, column, is above its duplicates, duplicates).
type _Refiner = Callable[[int, int, bool, list[int]], str]


def suggest_names(
    medians: np.ndarray, titles: Sequence[str], *, markers: bool, sizes: np.ndarray | None = None
) -> list[str]:
    """Describe each cluster. The names are distinct, but empty for clusters without rows.

    Parameters
    ----------
    medians : cluster x column, in comparable units; NaN for a cluster without rows.
    markers : whether to write "CD20+ IgM+", or else "income high, age low".
    sizes : the rows in each cluster; by default clusters count alike.
    """
    names = [""] * len(medians)
    clusters = np.flatnonzero(np.isfinite(medians).any(axis=1))
    if len(clusters) < 2:
        return names
    medians = np.ma.masked_invalid(medians[clusters].astype(np.float64))
    medians = np.where(medians.mask, np.ma.median(medians, axis=0).filled(0), medians.data)
    if markers:
        medians = np.maximum(medians, 0)  # Negative signal is noise.
        terms, unit, refine = _describe_markers(medians, _strip_pulse_suffix(titles))
    else:
        weights = np.ones(len(clusters)) if sizes is None else sizes[clusters] + 1e-9
        terms, unit, refine = _describe_columns(medians, titles, weights)
    for _ in range(_MAX_REFINEMENTS):
        _refine_duplicates(terms, medians, 0.1 * unit, refine)

    separator, default = (" ", "no distinct marker") if markers else (", ", "near the middle")
    occurrences: Counter[frozenset[str]] = Counter()
    for cluster, own in zip(clusters.tolist(), terms, strict=True):
        occurrences[key := frozenset(own.values())] += 1
        suffix = f" ({occurrences[key]})" if occurrences[key] > 1 else ""
        names[cluster] = (separator.join(own.values()) or default) + suffix
    return names


def _strip_pulse_suffix(titles: Sequence[str]) -> Sequence[str]:
    stems = [title[:-2] for title in titles if title.endswith(("-A", "-H"))]
    return stems if len(set(stems)) == len(titles) > 1 else titles


def _select_leading(strengths: np.ndarray, is_eligible: np.ndarray) -> list[int]:
    order = np.argsort(-strengths, kind="stable")
    return order[is_eligible[order]][:_MAX_LEADING_COLUMNS].tolist()


def _describe_markers(
    medians: np.ndarray, titles: Sequence[str]
) -> tuple[list[_Terms], float, _Refiner]:
    """A marker is positive relative to the other clusters, however many rows they have."""
    signals = medians - medians.min(axis=0)
    peaks = signals.max(axis=1)
    unit = max(np.median(peaks), 0.15 * peaks.max())
    is_saturated = (signals > 1.5 * unit).sum(axis=1) > 1
    ranges = signals[~is_saturated].max(axis=0)
    is_positive = signals > np.clip(ranges / 2, 0.25 * unit, 0.6 * unit)
    is_general = is_positive.mean(axis=0) > 0.7  # As CD45 is in blood.
    strengths = signals - signals[~is_saturated].mean(axis=0)
    terms = [
        {column: f"{titles[column]}+" for column in _select_leading(row, positive & ~is_general)}
        for row, positive in zip(strengths, is_positive, strict=True)
    ]

    def refine(cluster: int, column: int, is_high: bool, duplicates: list[int]) -> str:
        if is_positive[duplicates, column].all():
            return f"{titles[column]}(bright)" if is_high else ""
        if is_positive[cluster, column]:
            return "" if is_general[column] else f"{titles[column]}+"
        if is_high:
            return f"{titles[column]}(dim)"
        # The absence of a marker is no name by itself, unless most clusters have the marker.
        return f"{titles[column]}-" if terms[cluster] or is_general[column] else ""

    return terms, unit, refine


def _describe_columns(
    medians: np.ndarray, titles: Sequence[str], weights: np.ndarray
) -> tuple[list[_Terms], float, _Refiner]:
    """A column is high relative to the rows, without the most extreme tenth at either end."""
    limits = np.quantile(medians, [0.1, 0.9], axis=0, weights=weights, method="inverted_cdf")
    deviations = medians - np.average(medians.clip(*limits), axis=0, weights=weights)
    peaks = np.abs(deviations).max(axis=1)
    unit = np.median(peaks)
    terms = [
        {
            column: f"{titles[column]} {'high' if row[column] > 0 else 'low'}"
            for column in _select_leading(np.abs(row), np.abs(row) > 0.3 * max(peak, unit))
        }
        for row, peak in zip(deviations, peaks, strict=True)
    ]

    def refine(cluster: int, column: int, is_high: bool, _duplicates: list[int]) -> str:
        if column not in terms[cluster]:
            return f"{titles[column]} {'higher' if is_high else 'lower'}"
        is_extreme = is_high == (deviations[cluster, column] > 0)
        return f"{titles[column]} very {'high' if is_high else 'low'}" if is_extreme else ""

    return terms, unit, refine


def _refine_duplicates(
    terms: list[_Terms], medians: np.ndarray, min_range: float, refine: _Refiner
) -> None:
    """Give clusters with equal terms one more, for the column in which they differ most."""
    groups: dict[frozenset[str], list[int]] = {}
    for cluster, own in enumerate(terms):
        groups.setdefault(frozenset(own.values()), []).append(cluster)
    for duplicates in groups.values():
        values = medians[duplicates]
        ranges = np.ptp(values, axis=0)
        for column in _select_leading(ranges, ranges > min_range):
            is_high = values[:, column] > values[:, column].min() + ranges[column] / 2
            added = [
                refine(c, column, h, duplicates) for c, h in zip(duplicates, is_high, strict=True)
            ]
            existing = terms[duplicates[0]].get(column, "")
            if len({term or existing for term in added}) > 1:
                for cluster, term in zip(duplicates, added, strict=True):
                    terms[cluster] |= {column: term} if term else {}
                break
