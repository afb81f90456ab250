"""What every section of the report is built from, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from somscape.comparison.effect_plots import ComparisonPlots
from somscape.comparison.plots import StudyPlots, describe_limit
from somscape.comparison.summary import StudySummary
from somscape.workflows.manifest import RunManifest

_MAX_SAMPLES = 240


class Section(NamedTuple):
    """A part of the page: `template` is rendered with `values`, and with `report`."""

    id: str
    title: str
    template: str
    values: Mapping[str, object]


@dataclass(frozen=True)
class ReportContext:
    """The results that the report describes.

    Attributes
    ----------
    plots : the study's figures.
    comparisons : by name; the unnamed one has the key "".
    """

    manifest: RunManifest
    plots: StudyPlots
    comparisons: Mapping[str, ComparisonPlots]

    @property
    def study(self) -> StudySummary:
        return self.plots.study

    @property
    def grouping(self) -> str:
        """The sample sheet's column by which samples are colored, or ""."""
        samples = self.plots.samples
        return samples.variable_name if samples.trend is None else ""

    @cached_property
    def listed_samples(self) -> np.ndarray:
        """The samples that get a row, a bar and a map."""
        return self.select_samples(_MAX_SAMPLES)

    def select_samples(self, count: int) -> np.ndarray:
        """Return up to `count` sample indices, sorted by group and taken from each in turn."""
        samples = self.plots.samples
        groups = samples.groups % (len(samples.group_names) + 1)  # Samples without one come last.
        order = np.argsort(groups, kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return order[np.sort(np.argsort(ranks, kind="stable")[:count])]

    def describe_sample_limit(self, count: int = _MAX_SAMPLES) -> str:
        return describe_limit(len(self.study.samples), count, "samples")
