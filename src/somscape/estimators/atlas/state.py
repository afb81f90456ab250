"""What an atlas has learned, and the per-row results that follow from it."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import check_choice, check_count, check_number
from somscape._data.batch import RowResults
from somscape._data.results import AXES
from somscape.estimators.atlas.classifier import RowClassifier
from somscape.estimators.atlas.regions import (
    MapSnapshot,
    NamedRegion,
    find_region_rows,
    load_regions,
    save_regions,
)
from somscape.estimators.novelty_calibration import NoveltyCalibration
from somscape.landmarks.hierarchy import Dendrogram, renumber_by_size
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.layout import LAYOUTS
from somscape.landmarks.projection import Projector
from somscape.landmarks.references import ReferenceProjector

_ZERO_WIDTH = re.compile("[\u200b\u2060\ufeff\u00ad]")


class ProjectionSettings(NamedTuple):
    """The settings of `project`."""

    n_neighbors: int
    boost: float
    adjust: float


@dataclass(frozen=True, eq=False)
class AtlasState:
    """Landmarks with their positions, clusters and names. No part of it changes once made."""

    index: LandmarkIndex
    positions: np.ndarray
    layout: str
    projection: ProjectionSettings
    dendrogram: Dendrogram
    clusters: np.ndarray  #: Each landmark's.
    calibration: NoveltyCalibration
    gamma: float
    names: Mapping[int, str] = field(default_factory=dict)  #: Of the clusters that have one.
    references: ReferenceProjector | None = None  #: With the same `index` and `positions`.
    regions: tuple[NamedRegion, ...] = ()  #: They override names of clusters and earlier regions.
    classifier: RowClassifier | None = None  #: It names the rows of unnamed clusters.

    def __reduce__(self) -> tuple[object, ...]:
        return AtlasState.from_state, (self.to_state(), self.index.device)

    @cached_property
    def projector(self) -> Projector | ReferenceProjector:
        if self.references is not None:
            return self.references
        return Projector(self.index, self.positions, *self.projection, confine=True)

    @cached_property
    def map_snapshot(self) -> MapSnapshot:
        return MapSnapshot(self.index, self.positions, self.projection, self.references)

    @cached_property
    def map_range(self) -> tuple[float, float]:
        return self.projector.compute_range()

    @cached_property
    def cluster_names(self) -> tuple[str, ...]:
        return tuple(self.names.get(cluster, "") for cluster in range(self.clusters.max() + 1))

    @cached_property
    def populations(self) -> tuple[str, ...]:
        classes = self.classifier.names if self.classifier else ()
        names = [*self.cluster_names, *classes, *(name for name, _ in self.regions)]
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def names_rows(self) -> bool:
        """Whether a row's population may differ from its cluster's name."""
        return bool(self.regions or self.classifier)

    @property
    def names_all_rows(self) -> bool:
        """Whether the rows of unnamed clusters have a population too."""
        return self.classifier is not None

    @cached_property
    def population_codes(self) -> np.ndarray:
        """Each landmark's index in `populations`, or -1."""
        codes = {name: code for code, name in enumerate(self.populations)}
        return np.array([codes.get(n, -1) for n in self.cluster_names], np.int32)[self.clusters]

    @property
    def landmark_names(self) -> list[str]:
        return [self.cluster_names[cluster] for cluster in self.clusters]

    def compute_results(self, matrix: np.ndarray, n_jobs: int | None = -1) -> RowResults:
        """Return every result column for preprocessed rows."""
        positions, landmark, distance = self.projector.project_rows(matrix, n_jobs)
        columns = dict(zip(AXES, positions.T.astype(np.float32, order="C"), strict=False))
        columns["landmark"] = landmark
        columns["cluster"] = _look_up(self.clusters, landmark)
        columns["novelty"] = self.calibration.compute_novelty(landmark, distance)
        if self.populations:
            columns["population"] = codes = _look_up(self.population_codes, landmark)
            if self.classifier:
                classes, confidence = self.classify_rows(matrix, n_jobs)
                columns["confidence"] = confidence
                confidence[codes >= 0], confidence[landmark < 0] = 1, np.nan
                np.copyto(codes, classes, where=(codes < 0) & (landmark >= 0))
            known = self.map_snapshot, positions, landmark
            masks = find_region_rows(self.regions, matrix, known, n_jobs)
            for (name, _), mask in zip(self.regions, masks, strict=True):
                codes[mask] = self.populations.index(name)
                if self.classifier:
                    columns["confidence"][mask] = 1
        return columns

    def classify_rows(
        self, matrix: np.ndarray, n_jobs: int | None = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's index in `populations` and its confidence, by `classifier` alone."""
        assert self.classifier is not None
        codes, confidence = self.classifier.predict(matrix, n_jobs)
        indices = np.array(list(map(self.populations.index, self.classifier.names)), np.int32)
        return _look_up(indices, codes), confidence

    def with_classifier(self, classifier: RowClassifier) -> AtlasState:
        """Replace all names with those that `classifier` gives."""
        return replace(self, names={}, regions=(), classifier=classifier)

    def project_rows(self, matrix: np.ndarray, n_jobs: int | None = -1) -> RowResults:
        """Return the positions alone, as one matrix."""
        positions, landmark, _ = self.projector.project_rows(matrix, n_jobs)
        return {"positions": positions.astype(np.float32), "landmark": landmark}

    def assign_rows(self, matrix: np.ndarray, n_jobs: int | None = -1) -> RowResults:
        """Return the results that need only the nearest landmark, which is faster."""
        landmark, distance = (found[:, 0] for found in self.index.find_nearest(matrix, 1, n_jobs))
        cluster = _look_up(self.clusters, landmark)
        novelty = self.calibration.compute_novelty(landmark, distance)
        return {"landmark": landmark, "cluster": cluster, "novelty": novelty}

    def with_positions(self, positions: np.ndarray) -> AtlasState:
        """Move the landmarks on the map; their rows follow them."""
        references = self.references and self.references.with_positions(positions)
        return replace(self, positions=positions, references=references)

    def with_device(self, device: str) -> AtlasState:
        index = LandmarkIndex(self.index.landmarks, device)
        references = self.references and self.references.with_index(index)
        return replace(self, index=index, references=references)

    def with_names(self, names: Mapping[int, str | None]) -> AtlasState:
        """Give clusters new names, or take theirs away with None or an empty text."""
        if not hasattr(names, "items"):
            raise InputError(f"names must be a dict from cluster to name; got {names!r}.")
        merged = dict(self.names)
        for cluster, name in names.items():
            number = check_count(cluster, "A cluster's number", 0, len(self.cluster_names) - 1)
            merged[number] = parse_population_name(name)
        return replace(self, names={cluster: name for cluster, name in merged.items() if name})

    def recut(self, n_clusters: int | str) -> AtlasState:
        """Cut the dendrogram again. A cluster keeps a name that all of its landmarks had."""
        return self._with_clusters(self.dendrogram.cut(n_clusters), self.landmark_names)

    def with_populations(self, landmark_names: Sequence[str | None]) -> AtlasState:
        """Make one cluster of the landmarks that share a name; the rest stay in theirs."""
        if len(landmark_names) != len(self.clusters):
            raise InputError(
                f"populations has {len(landmark_names)} entries for {len(self.clusters)} landmarks."
            )
        names = [parse_population_name(name) for name in landmark_names]
        codes = {name: -code for code, name in enumerate(dict.fromkeys(names), 1) if name}
        groups = np.array([codes.get(*pair) for pair in zip(names, self.clusters, strict=True)])
        return self._with_clusters(renumber_by_size(groups, self.dendrogram.counts), names)

    def _with_clusters(self, clusters: np.ndarray, landmark_names: list[str]) -> AtlasState:
        shared: dict[int, str] = {}
        for cluster, name in zip(clusters.tolist(), landmark_names, strict=True):
            shared[cluster] = name if shared.get(cluster, name) == name else ""
        return replace(self, clusters=clusters, names={c: n for c, n in shared.items() if n})

    def to_state(self) -> State:
        return {
            "landmarks": self.index.landmarks,
            "positions": self.positions,
            "layout": self.layout,
            "placing": self.projection._asdict(),
            "tree": self.dendrogram.to_state(),
            "clusters": self.clusters,
            "novelty": self.calibration.to_state(),
            "gamma": self.gamma,
            "names": self.cluster_names,
            "references": self.references and self.references.to_state(),
            "regions": save_regions(self.regions, self.map_snapshot),
            "classifier": self.classifier and self.classifier.to_state(),
        }

    @classmethod
    def from_state(cls, state: State, device: str = "cpu") -> AtlasState:
        index = LandmarkIndex(state["landmarks"], device)
        n_landmarks, clusters = len(index.landmarks), state["clusters"]
        if clusters.shape != (n_landmarks,) or set(clusters) != set(range(len(state["names"]))):
            raise InputError("its clusters are corrupt.")
        projection = ProjectionSettings(**state["placing"])
        positions = Projector(index, state["positions"], *projection).positions
        references = state.get("references")
        atlas_state = cls(
            index,
            positions,
            check_choice(state["layout"], "layout", LAYOUTS),
            projection,
            Dendrogram.from_state(state["tree"], n_landmarks),
            clusters.astype(np.int32),
            NoveltyCalibration.from_state(state["novelty"], n_landmarks),
            check_number(state["gamma"], "gamma", 0, above=True),
            {cluster: name.strip() for cluster, name in enumerate(state["names"]) if name},
            references and ReferenceProjector.from_state(references, index, positions),
        )
        regions = load_regions(state.get("regions", ()), atlas_state.map_snapshot)
        saved, n_columns = state.get("classifier"), index.landmarks.shape[1]
        classifier = RowClassifier.from_state(saved, n_columns) if saved else None
        return replace(atlas_state, regions=regions, classifier=classifier)


def _look_up(values: np.ndarray, landmark: np.ndarray) -> np.ndarray:
    """Look up each row's value; a row without a landmark gets -1."""
    return np.append(values, np.int32(-1))[landmark]


def parse_population_name(name: object) -> str:
    if not (name is None or isinstance(name, str)):
        raise InputError(f"A population's name must be text; got {name!r}.")
    # Names that look alike are one name: spreadsheets add no-break and zero-width spaces.
    visible = _ZERO_WIDTH.sub("", unicodedata.normalize("NFC", name or ""))
    return " ".join(visible.split())
