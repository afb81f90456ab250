"""What the tables count: populations, and the rows that their abundance is a fraction of."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name


class Populations:
    """Clusters that share a name make one population; an unnamed cluster is its own.

    Parameters
    ----------
    row_names : the atlas's populations, if it names rows individually; else empty.
    names_all_rows : whether every row has a name, so that unnamed clusters are no populations.

    Attributes
    ----------
    names : each population's name; empty for an unnamed cluster.
    clusters : each population's clusters, the largest first; none if it only has individual rows.
    cluster_to_population : each cluster's population, or -1.
    keys : each population's cluster numbers, such as "3" or "3+7".
    labels : each population's name, or else its cluster's number; all are distinct.
    """

    def __init__(
        self,
        cluster_names: Sequence[str],
        row_names: Sequence[str] = (),
        names_all_rows: bool = False,
    ) -> None:
        members: dict[str | int, list[int]] = {}
        for cluster, name in enumerate(cluster_names):
            if name or not names_all_rows:
                members.setdefault(name or cluster, []).append(cluster)
        members |= {name: [] for name in row_names if name not in members}
        self.clusters = list(members.values())
        self.names = [key if isinstance(key, str) else "" for key in members]
        self.keys = ["+".join(map(str, clusters)) for clusters in self.clusters]
        self.labels = []
        for name, key in zip(self.names, self.keys, strict=True):
            while not name and key in members:  # A population is named like this cluster's number.
                key = f"cluster {key}"
            self.labels.append(name or key)
        self.cluster_to_population = np.full(len(cluster_names), -1)
        for population, clusters in enumerate(self.clusters):
            self.cluster_to_population[clusters] = population
        self._row_name_indices = np.array([*map(self.names.index, row_names), -1])

    def __len__(self) -> int:
        return len(self.names)

    def get_row_indices(self, cluster: np.ndarray, name_code: np.ndarray) -> np.ndarray:
        """Return each row's population or -1, from its cluster and its index in `row_names`."""
        by_cluster = np.append(self.cluster_to_population, -1)[cluster]
        return np.where(name_code >= 0, self._row_name_indices[name_code], by_cluster)

    @property
    def color_indices(self) -> list[int]:
        """Each population's index in the palette: its largest cluster's, or else an unused one."""
        used = {clusters[0] for clusters in self.clusters if clusters}
        unused = (index for index in itertools.count() if index not in used)
        return [clusters[0] if clusters else next(unused) for clusters in self.clusters]

    def sum_clusters(self, counts: np.ndarray) -> np.ndarray:
        """Turn counts by cluster, along the last axis, into counts by population."""
        return np.stack([counts[..., clusters].sum(axis=-1) for clusters in self.clusters], -1)

    def select(self, queries: Sequence[str], option: str) -> np.ndarray:
        """Mark the populations that `queries` name: by name or cluster, or as "T" names "T/CD4"."""
        is_selected = np.zeros(len(self), bool)
        for query in map(str.strip, queries):
            candidates = (
                [f"{label}/".startswith(f"{query}/") for label in self.labels],
                [key == query for key in self.keys],
                [_fold(f"{name}/").startswith(_fold(f"{query}/")) for name in self.names],
            )
            if not query or not (matches := next(filter(any, candidates), None)):
                raise InputError(
                    f"{option}: there is no population {query!r}, but {format_list(self.labels)}."
                )
            is_selected |= matches
        return is_selected


def _fold(name: str) -> str:
    return normalize_name(name, keep_separators=True)


class Denominator(NamedTuple):
    """The populations whose rows an abundance is divided by, and those that are tested."""

    is_counted: np.ndarray
    is_ignored: np.ndarray
    description: str

    @classmethod
    def from_names(
        cls,
        populations: Populations,
        parent: Sequence[str] = (),
        ignore: Sequence[str] = (),
        ancestors: Sequence[str] = (),
    ) -> Denominator:
        """`ancestors` are the populations within which the atlas was fitted, outermost first."""
        is_ignored = populations.select(ignore, "ignore")
        is_counted = (populations.select(parent, "parent") if parent else True) & ~is_ignored
        if not is_counted.any():
            raise InputError(f"ignore ({format_list(ignore)}) leaves no population to divide by.")
        description = " + ".join(parent) or ["all rows", *ancestors][-1]
        description += f" except {format_list(ignore)}" if ignore else ""
        return cls(is_counted, is_ignored, description)

    def compute_totals(self, counts: np.ndarray) -> np.ndarray:
        """Return each sample's denominator, from sample x population `counts`."""
        return counts[:, self.is_counted].sum(axis=1)
