"""The atlas being edited. The state is immutable: each edit returns another."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import MAX_LANDMARKS
from somscape.estimators.atlas.estimator import Atlas
from somscape.estimators.atlas.fitting import build_atlas_state
from somscape.estimators.atlas.references import transfer_references
from somscape.estimators.atlas.regions import MapSnapshot, NamedRegion
from somscape.estimators.atlas.state import AtlasState, ProjectionSettings
from somscape.estimators.preprocessor import Preprocessor
from somscape.explorer.dataset_cache import DatasetCache
from somscape.explorer.feature_cache import FeatureCache
from somscape.gating.gate_set import GateFilter, GateSet
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.layout import compute_layout
from somscape.landmarks.projection import Projector
from somscape.landmarks.references import ReferenceProjector

_COPY_OFFSET = 0.4  #: Of a copy from its original, in map units.
_COPY_SHIFT = 0.05  #: The fraction by which a copy moves towards one of the original's rows.

_NO_GATES = GateSet()

_id_counter = itertools.count()


def create_ids(count: int) -> np.ndarray:
    """Return landmark ids that this process has not used."""
    return np.fromiter(itertools.islice(_id_counter, count), np.int64)


@dataclass(frozen=True, eq=False)
class EditState:
    """An atlas, and the parts that change too often to build a new atlas each time.

    Attributes
    ----------
    atlas : gives the clusters, their names and the novelty calibration.
    projector : the landmarks and their positions, which may be newer than those of `atlas`.
    ids : an id for each landmark, which it keeps through all edits.
    pinned : marks the landmarks that the layout does not move.
    n_clusters : where the dendrogram is cut, before named clusters are taken out of it.
    origin : the state before the changes of `n_clusters` and the columns since the landmarks were
        last edited. Each such change starts from it, so that setting a value back restores it.
    reference_source : during training, the state whose references are transferred when it ends.
    """

    atlas: Atlas
    features: FeatureCache
    projector: Projector | ReferenceProjector
    ids: np.ndarray
    pinned: np.ndarray
    n_clusters: int
    origin: EditState | None = None
    reference_source: AtlasState | None = None

    @classmethod
    def from_atlas(cls, atlas: Atlas, data: DatasetCache) -> EditState:
        state = atlas._state
        count, n_dimensions = state.positions.shape
        if n_dimensions != 2:
            raise InputError(
                f"The explorer shows maps of 2 dimensions; this atlas has {n_dimensions}."
            )
        features, ids, pinned = FeatureCache(data, atlas), create_ids(count), np.zeros(count, bool)
        return cls(atlas, features, state.projector, ids, pinned, atlas.n_clusters_)

    @property
    def state(self) -> AtlasState:
        return self.atlas._state

    @property
    def index(self) -> LandmarkIndex:
        return self.projector.index

    @property
    def positions(self) -> np.ndarray:
        return self.projector.positions

    @property
    def has_stale_clusters(self) -> bool:
        """Whether training has moved the landmarks since they were clustered."""
        return self.index is not self.state.index

    @property
    def landmark_names(self) -> np.ndarray:
        return np.array(self.state.cluster_names, object)[self.state.clusters]

    def to_atlas(self) -> Atlas:
        """Return the atlas whose results are those on screen."""
        edit = self.recluster()
        return edit.atlas._with_state(edit.state.with_positions(edit.positions))

    def find_landmarks(self, ids: Sequence[int]) -> np.ndarray | None:
        """Return the index of each id, or None if any of them no longer exists."""
        indices = {landmark_id: index for index, landmark_id in enumerate(self.ids.tolist())}
        return np.array([indices[i] for i in ids], np.intp) if indices.keys() >= set(ids) else None

    def with_state(self, state: AtlasState) -> EditState:
        """Replace the atlas's state by one with the same landmarks."""
        return replace(self, atlas=self.atlas._with_state(state))

    def with_regions(self, regions: Iterable[NamedRegion]) -> EditState:
        return self.with_state(replace(self.state, regions=tuple(regions)))

    @property
    def gates(self) -> GateSet:
        return self.atlas.gates_ or _NO_GATES

    @cached_property
    def filter_gates(self) -> frozenset[str]:
        """The paths of the gates that decide which rows are on the map."""
        steps = [step for step in self.atlas._pipeline.filters if isinstance(step, GateFilter)]
        return frozenset(path for step in steps for path in step.gates.paths)

    def with_gates(self, gates: GateSet) -> EditState:
        return replace(self, atlas=self.atlas.with_gates(gates))

    @property
    def map_snapshot(self) -> MapSnapshot:
        references = self.projector if isinstance(self.projector, ReferenceProjector) else None
        return MapSnapshot(self.index, self.positions, self.state.projection, references)

    def with_positions(self, positions: np.ndarray) -> EditState:
        if isinstance(self.projector, ReferenceProjector):
            return replace(self, projector=self.projector.with_positions(positions))
        return self._with_landmark_projector(self.index, positions)

    def _with_landmark_projector(self, index: LandmarkIndex, positions: np.ndarray) -> EditState:
        projector = Projector(index, positions, *self.state.projection, confine=True)
        return replace(self, projector=projector)

    def with_projection(self, projection: ProjectionSettings) -> EditState:
        """Position rows by the landmarks alone, with those settings."""
        edit = self.recluster()
        state = replace(
            edit.state.with_positions(edit.positions), projection=projection, references=None
        )
        return replace(edit.with_state(state), projector=state.projector, origin=None)

    def with_trained_landmarks(self, landmarks: np.ndarray) -> EditState:
        index = LandmarkIndex(landmarks, self.index.device)
        return self._with_landmark_projector(index, self.positions)

    def with_name(self, mask: np.ndarray, name: str) -> EditState:
        """Name the landmarks in `mask`. A cluster that is partly in it is split."""
        clusters, names = self.state.clusters, self.landmark_names
        is_changed = mask & (names != name.strip())
        if not is_changed.any():
            return self
        is_split = np.isin(clusters, clusters[~is_changed])
        groups = np.where(is_changed & is_split, clusters.max() + 1, clusters)
        names[is_changed] = name.strip()
        previous = np.where(is_changed & is_split, -1, clusters)
        return self.with_state(_assign_clusters(self.state, groups, names, previous))

    def recluster(self) -> EditState:
        """Cluster the unnamed landmarks again, if training has moved them."""
        if not self.has_stale_clusters:
            return self
        edit = self._rebuild(self.index.landmarks, self.positions)
        return edit._cut(self.state.clusters, self.landmark_names, self.state.clusters)

    def recluster_without_references(self) -> EditState:
        """Recluster between two training steps, where embedding references would be wasted."""
        edit = replace(self.with_state(replace(self.state, references=None)), reference_source=None)
        return replace(edit.recluster(), reference_source=self.reference_source or self.state)

    def _rebuild(self, landmarks: np.ndarray, positions: np.ndarray, **fields: Any) -> EditState:
        """Take other landmarks, with a new dendrogram and calibration and without names."""
        if not 0 < len(landmarks) <= MAX_LANDMARKS:
            raise InputError(f"A map must have 1 to {MAX_LANDMARKS:,} landmarks.")
        edit = replace(self, origin=None, reference_source=None, **fields)
        index, rows = LandmarkIndex(landmarks, self.index.device), edit.features.training_rows
        params = replace(self.atlas._params, n_clusters=self.n_clusters)
        state = build_atlas_state(index, rows, rows, params, positions)
        state = replace(self._copy_row_names(state), projection=self.state.projection)
        source = (self.reference_source or self.state).with_positions(self.positions)
        state = transfer_references(source, state, rows)
        atlas = self.atlas._with_state(
            state, edit.features.preprocessor, n_landmarks=len(landmarks)
        )
        return replace(edit, atlas=atlas, projector=state.projector)

    def _copy_row_names(self, state: AtlasState) -> AtlasState:
        return replace(state, regions=self.state.regions, classifier=self.state.classifier)

    def _cut(
        self,
        clusters: np.ndarray,
        names: np.ndarray,
        previous: np.ndarray,
        groups: np.ndarray | None = None,
    ) -> EditState:
        """Keep the named `clusters`, and group the rest by `groups` or else by the dendrogram."""
        if groups is None:
            groups = self.state.dendrogram.cut(self.n_clusters)
        is_named = names != ""
        groups = np.where(is_named, -1 - clusters, groups)
        previous = np.where(is_named, clusters, previous)
        return self.with_state(_assign_clusters(self.state, groups, names, previous))

    def with_parameters(self, n_clusters: int, preprocessor: Preprocessor) -> EditState:
        """Take another cut or preprocessor. Named clusters keep their landmarks."""
        origin = self.origin or self
        features = self.features
        if preprocessor is not features.preprocessor:
            if describe_space(preprocessor) != describe_space(features.preprocessor):
                self._check_columns_are_independent()
            atlas = self.atlas._with_state(self.state, preprocessor)
            features = FeatureCache(features.data, atlas)
        edit = replace(self, n_clusters=n_clusters, features=features)
        source = next((e for e in (origin, self) if is_same_space(e.features, features)), None)
        if source is None:
            edit = edit._rebuild(origin._convert_landmarks(features), self.positions)
        else:
            state = self._copy_row_names(source.state)
            atlas = source.atlas._with_state(state, preprocessor).with_gates(self.gates)
            edit = replace(edit, atlas=atlas)
            if source.index is not self.index:
                edit = replace(edit, projector=source.projector).with_positions(self.positions)
        groups = None
        if source is origin and n_clusters == origin.n_clusters:
            groups = origin.state.clusters
        elif source is not None and source.index is self.index and n_clusters == self.n_clusters:
            groups = self.state.clusters
        edit = edit._cut(self.state.clusters, self.landmark_names, origin.state.clusters, groups)
        atlas = edit.atlas._with_state(edit.state, n_clusters=n_clusters)
        return replace(edit, atlas=atlas, origin=origin)

    def _check_columns_are_independent(self) -> None:
        """Raise if names of rows were fitted to the map's columns as they are."""
        if self.state.classifier:
            raise InputError(
                "The classifier that names the rows depends on the map's columns as they are. Run "
                "map again with other columns or transforms, and then label."
            )
        if self.state.regions:
            raise InputError(
                "Populations named by lasso depend on the map's columns as they are. Erase "
                "their names first, or change the columns before naming."
            )

    def _convert_landmarks(self, features: FeatureCache) -> np.ndarray:
        """Return the landmarks in another space: in a changed column, the mean of their rows.

        A landmark without rows takes the value of the nearest one that has some.
        """
        landmarks, assigned = self.index.landmarks, self.features.assign_preview(self.index)
        is_valid = (assigned >= 0) & np.isfinite(features.preview).all(axis=1)
        if not is_valid.any():
            raise InputError("With that column no row would have all its values.")
        assigned = assigned[is_valid]
        old_columns = dict(zip(self.features.names, self.features.preview[is_valid].T, strict=True))
        counts = np.bincount(assigned, minlength=len(landmarks))
        occupied = np.flatnonzero(counts)
        sources = occupied[LandmarkIndex(landmarks[occupied]).find_nearest(landmarks)[0][:, 0]]

        def convert_column(name: str, values: np.ndarray) -> np.ndarray:
            is_measured = ~np.isnan(features.get_preview_values([name])[is_valid, 0])
            if name in old_columns and (old_columns[name] == values)[is_measured].all():
                return landmarks[:, self.features.names.index(name)]
            return np.bincount(assigned, values, len(counts))[sources] / counts[sources]

        columns = map(convert_column, features.names, features.preview[is_valid].T, strict=True)
        return np.column_stack(list(columns))

    def _replace_landmarks(
        self, sources: np.ndarray, landmarks: np.ndarray, positions: np.ndarray, ids: np.ndarray
    ) -> EditState:
        """Take other landmarks, each with the cluster, name and pin of its `sources` entry."""
        edit = self._rebuild(landmarks, positions, ids=ids, pinned=self.pinned[sources])
        clusters = self.state.clusters[sources]
        return edit._cut(clusters, self.landmark_names[sources], clusters, clusters)

    def add_landmarks(self, landmarks: np.ndarray, positions: np.ndarray) -> EditState:
        """Append landmarks, each in the cluster of the nearest existing one."""
        return self._replace_landmarks(
            np.append(np.arange(len(self.ids)), self.index.find_nearest(landmarks)[0]),
            np.vstack([self.index.landmarks, landmarks]),
            np.vstack([self.positions, positions]),
            np.append(self.ids, create_ids(len(landmarks))),
        )

    def duplicate_landmarks(self, indices: np.ndarray) -> EditState:
        landmarks, assigned = self.index.landmarks, self.features.assign_preview(self.index)
        occupied, first_rows = np.unique(assigned, return_index=True)
        targets = landmarks.copy()
        targets[occupied[occupied >= 0]] = self.features.preview[first_rows[occupied >= 0]]
        copies = landmarks + _COPY_SHIFT * (targets - landmarks)
        return self.add_landmarks(copies[indices], self.positions[indices] + _COPY_OFFSET)

    def remove_landmarks(self, indices: np.ndarray) -> EditState:
        retained = np.delete(np.arange(len(self.ids)), indices)
        return self._replace_landmarks(
            retained, self.index.landmarks[retained], self.positions[retained], self.ids[retained]
        )

    def scatter_landmarks(self, n_landmarks: int, rng: np.random.Generator) -> EditState:
        """Start again from distinct random rows on a grid, without cluster names."""
        rows = self.features.training_rows
        distinct = np.unique(rows[rng.permutation(len(rows))[: 8 * n_landmarks]], axis=0)
        landmarks = rng.permutation(distinct)[:n_landmarks].astype(np.float64)
        ids, pinned = create_ids(len(landmarks)), np.zeros(len(landmarks), bool)
        return self._rebuild(landmarks, compute_layout("grid", landmarks), ids=ids, pinned=pinned)


def is_same_space(first: FeatureCache, second: FeatureCache) -> bool:
    return first is second or describe_space(first.preprocessor) == describe_space(
        second.preprocessor
    )


def describe_space(preprocessor: Preprocessor) -> dict[str, object]:
    """Return the transform and weight of each column that shapes the map."""
    weights = preprocessor.weights or {}
    return {
        name: (preprocessor.transforms_[name], weights.get(name, 1))
        for name in preprocessor.columns_
    }


def _assign_clusters(
    state: AtlasState, groups: np.ndarray, names: np.ndarray, previous: np.ndarray
) -> AtlasState:
    """Make a cluster of each of the landmarks' `groups`, named by `names`.

    A cluster keeps the `previous` number that most of its rows had (-1 for none), named ones
    first, if that number is still in range. The others take the free numbers, largest first.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    count, weights = groups.max() + 1, state.dendrogram.counts + 1e-6
    is_usable = (previous >= 0) & (previous < count)
    pairs, pair_indices = np.unique((groups * count + previous)[is_usable], return_inverse=True)
    priorities = weights + (names != "") * weights.sum()
    overlaps = np.bincount(pair_indices, priorities[is_usable])
    numbers, is_free = np.full(count, -1, np.int32), np.ones(count, bool)
    for group, number in zip(*np.divmod(pairs[np.argsort(-overlaps)], count), strict=True):
        if numbers[group] < 0 and is_free[number]:
            numbers[group], is_free[number] = number, False
    by_size = np.argsort(-np.bincount(groups, weights), kind="stable")
    numbers[by_size[numbers[by_size] < 0]] = np.flatnonzero(is_free)
    clusters = numbers[groups]
    cluster_names = {
        cluster: name for cluster, name in zip(clusters.tolist(), names, strict=True) if name
    }
    return replace(state, clusters=clusters, names=cluster_names)
