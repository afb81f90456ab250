"""Per-sample and per-cluster statistics from one pass over the rows, and their saved form."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from somscape._base.serialization import State
from somscape._data.batch import Exclusion
from somscape.centroid.features import SampleSummary
from somscape.comparison.naming import suggest_names
from somscape.comparison.populations import Populations
from somscape.comparison.quantiles import OFFSET_LEVELS, OffsetSums, split_groups
from somscape.estimators.atlas.description import ClusterDescriptions

#: The fields whose key in a saved summary differs from their name.
_STATE_KEYS = {
    "cluster_novel_counts": "cluster_novel",
    "novelty_attributions": "novel_shares",
    "centroids": "summaries",
    "plot_columns": "shown_columns",
    "plot_sample": "shown",
}
_MIN_PLOT_SAMPLE_ROWS = 4


class SummaryColumns(NamedTuple):
    """The numeric columns that have medians. The fitted ones come first.

    Attributes
    ----------
    names, titles : as in the files, and as in tables and figures.
    scales : divisors that make differences comparable between columns.
    n_fitted : how many of them the atlas uses.
    tested : the indices of the columns in which groups are compared.
    are_markers : whether they come from a cytometer.
    n_omitted : the number of further columns that a reduced atlas uses, which have no medians.
    feature_titles : those of the atlas's features; empty in format version 1.
    """

    names: list[str]
    titles: list[str]
    scales: np.ndarray
    n_fitted: int
    tested: list[int]
    are_markers: bool
    n_omitted: int = 0
    feature_titles: Sequence[str] = ()

    @property
    def n_used(self) -> int:
        return self.n_fitted + self.n_omitted


class PlotSample(NamedTuple):
    """The rows that figures are drawn from: all rows, or an equal quota of each sample.

    Attributes
    ----------
    positions, landmark, sample : for each row.
    has_values : marks the rows that are in `values`.
    values : the transformed values of `StudySummary.plot_columns`.
    population : for each row, if the atlas names rows individually; else empty.
    """

    positions: np.ndarray
    landmark: np.ndarray
    sample: np.ndarray
    has_values: np.ndarray
    values: np.ndarray
    population: np.ndarray = np.empty(0, np.int16)


class RowPopulations(NamedTuple):
    """The populations of an atlas that names rows individually.

    Attributes
    ----------
    names, names_all_rows : see `Populations`.
    counts, novel_counts : sample x population: its rows, and its novel rows.
    """

    names: list[str]
    names_all_rows: bool
    counts: np.ndarray
    novel_counts: np.ndarray


@dataclass(frozen=True)
class StudySummary:
    """Samples on an atlas, summarized in a size that does not grow with their rows.

    Attributes
    ----------
    n_rows : the rows of each sample, assigned to a cluster or not.
    cluster_counts, cluster_novel_counts : sample x cluster: its rows, and its novel rows.
    novelty_attributions : sample x feature: its mean fraction of the novel rows' scores.
    medians : sample x population x column, of transformed values.
    cluster_medians, population_medians : the same over all samples, for clusters and populations.
    distances, noise : sample x sample; see `SampleDistances`.
    densities : sample x landmark: the sample's smoothed density there.
    dictionary, gamma, centroids : the samples as kernel centroids on some of the landmarks.
    landmark_positions, landmark_clusters : as in the atlas.
    measured_offsets : `quantile_offsets`, or None in a summary of format version 1.
    descriptions : None in a summary of format version 1, and in one made for a comparison alone.
    row_populations : None if every population is a union of clusters.
    imputed_counts : each sample's assigned rows with missing values; None in format version 1.
    parents : the populations within which the atlas was fitted, outermost first.
    filter_counts : sample x `Exclusion`; None without row filters. See `exclusion_counts`.
    """

    samples: list[str]
    columns: SummaryColumns
    cluster_names: list[str]
    n_rows: np.ndarray
    cluster_counts: np.ndarray
    cluster_novel_counts: np.ndarray
    novelty_attributions: np.ndarray
    medians: np.ndarray
    cluster_medians: np.ndarray
    population_medians: np.ndarray
    distances: np.ndarray
    noise: np.ndarray
    densities: np.ndarray
    dictionary: np.ndarray
    gamma: float
    centroids: list[SampleSummary]
    landmark_positions: np.ndarray
    landmark_clusters: np.ndarray
    plot_columns: list[int]
    plot_sample: PlotSample
    measured_offsets: np.ndarray | None = None
    row_populations: RowPopulations | None = None
    filter_counts: np.ndarray | None = None
    imputed_counts: np.ndarray | None = None
    parents: Sequence[str] = ()
    descriptions: ClusterDescriptions | None = None

    @cached_property
    def populations(self) -> Populations:
        if (rows := self.row_populations) is not None:
            return Populations(self.cluster_names, rows.names, rows.names_all_rows)
        return Populations(self.cluster_names)

    @property
    def plot_populations(self) -> np.ndarray:
        if self.row_populations is not None:
            return self.plot_sample.population.astype(np.intp)
        by_landmark = self.populations.cluster_to_population[self.landmark_clusters]
        return by_landmark[self.plot_sample.landmark]

    @cached_property
    def counts(self) -> np.ndarray:
        """The rows of each sample in each population."""
        if self.row_populations is not None:
            return self.row_populations.counts
        return self.populations.sum_clusters(self.cluster_counts)

    @property
    def novel_counts(self) -> np.ndarray:
        """The novel rows of each sample in each population."""
        if self.row_populations is not None:
            return self.row_populations.novel_counts
        return self.populations.sum_clusters(self.cluster_novel_counts)

    @property
    def fractions(self) -> np.ndarray:
        """Each population's fraction of each sample; NaN for a sample with no assigned row."""
        return self.counts / np.where(self.n_assigned > 0, self.n_assigned, np.nan)[:, None]

    @cached_property
    def n_assigned(self) -> np.ndarray:
        return self.cluster_counts.sum(axis=1)

    @cached_property
    def exclusion_counts(self) -> np.ndarray:
        """Sample x `Exclusion`. An unassigned row that passes the filters counts as missing."""
        counts = np.zeros((len(self.samples), len(Exclusion)), np.int64)
        if self.filter_counts is not None:
            counts[:, : self.filter_counts.shape[1]] = self.filter_counts
        counts[:, Exclusion.INCLUDED] = self.n_assigned
        counts[:, Exclusion.MISSING_VALUE] += self.n_rows - counts.sum(axis=1)
        return counts

    @property
    def n_missing(self) -> np.ndarray:
        """The rows of each sample that pass the filters, but have a missing value."""
        return self.exclusion_counts[:, Exclusion.MISSING_VALUE]

    @cached_property
    def n_novel(self) -> np.ndarray:
        return self.cluster_novel_counts.sum(axis=1)

    @cached_property
    def quantile_offsets(self) -> np.ndarray:
        """Population x column x `OFFSET_LEVELS`: a quantile minus the median, within a sample."""
        if self.measured_offsets is not None:
            return self.measured_offsets
        offsets = np.full((*self.medians.shape[1:], len(OFFSET_LEVELS)), np.nan)
        rows = self.plot_sample.has_values
        samples, populations = self.plot_sample.sample[rows], self.plot_populations[rows]
        for population in np.unique(populations):
            is_member = populations == population
            blocks = split_groups(
                self.plot_sample.values[is_member], samples[is_member], len(self.samples)
            )
            if parts := [
                OffsetSums.from_values(block, _MIN_PLOT_SAMPLE_ROWS)
                for block in blocks
                if block.shape[1] >= _MIN_PLOT_SAMPLE_ROWS
            ]:
                total = reduce(OffsetSums.merge, parts)
                offsets[population, self.plot_columns] = total.compute_means()
        return offsets

    def find_nearest_samples(self) -> np.ndarray:
        """Return the index of each sample's nearest other sample, or -1."""
        distances = np.where(np.isnan(self.distances), np.inf, self.distances)
        np.fill_diagonal(distances, np.inf)
        return np.where(np.isfinite(distances.min(axis=1)), distances.argmin(axis=1), -1)

    def suggest_cluster_names(self) -> list[str]:
        """Return each cluster's keywords if there is a text column, else its leading columns."""
        if self.descriptions and self.descriptions.text_column:
            return self.descriptions.suggest_keyword_names()
        return self._suggest_names(self.cluster_medians, self.cluster_counts)

    def suggest_population_names(self) -> list[str]:
        if self.descriptions and self.descriptions.text_column:
            names = self.suggest_cluster_names()
            return [names[c[0]] if c else "" for c in self.populations.clusters]
        return self._suggest_names(self.population_medians, self.counts)

    @cached_property
    def is_dimension(self) -> np.ndarray:
        """Mark the columns that are an embedding's dimensions, which describe nothing."""
        dimensions = set(self.descriptions.dimensions if self.descriptions else ())
        return np.array([name in dimensions for name in self.columns.names])

    def _suggest_names(self, medians: np.ndarray, counts: np.ndarray) -> list[str]:
        columns = self.columns
        fitted = np.flatnonzero(~self.is_dimension[: columns.n_fitted])
        return suggest_names(
            (medians / columns.scales)[:, fitted],
            [columns.titles[index] for index in fitted],
            # Within a parent, a marker's range may not reach from negative to positive.
            markers=columns.are_markers and not self.parents,
            sizes=counts.sum(axis=0),
        )

    def describe_populations(self) -> list[str]:
        """Return each population's name, or else the name suggested for its cluster."""
        suggestions, populations = self.suggest_cluster_names(), self.populations
        return [
            name or suggestions[clusters[0]]
            for name, clusters in zip(populations.names, populations.clusters, strict=True)
        ]

    def to_state(self) -> State:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        state["centroids"] = [centroid.to_state() for centroid in self.centroids]
        state["descriptions"] = self.descriptions and self.descriptions.to_state()
        return {_STATE_KEYS.get(name, name): value for name, value in state.items()}

    @classmethod
    def from_state(cls, state: State) -> StudySummary:
        names = {key: name for name, key in _STATE_KEYS.items()}
        state = {names.get(key, key): value for key, value in state.items()}
        state["columns"] = SummaryColumns(*state["columns"])
        state["centroids"] = [SampleSummary.from_state(saved) for saved in state["centroids"]]
        state["plot_sample"] = PlotSample(*state["plot_sample"])
        if saved := state.get("row_populations"):
            state["row_populations"] = RowPopulations(*saved)
        if saved := state.get("descriptions"):
            state["descriptions"] = ClusterDescriptions.from_state(saved)
        return cls(**state)
