"""One dataset in the explorer, with its edits, selection, settings and caches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from somscape._base.errors import InputError
from somscape._base.polygons import find_points_in_polygon
from somscape.estimators.atlas.estimator import Atlas
from somscape.estimators.atlas.regions import Region, RegionStep
from somscape.estimators.atlas.state import AtlasState
from somscape.explorer.autosave import compute_map_digest, read_edits, write_edits
from somscape.explorer.color_mapper import ColorMap, ColorMapper
from somscape.explorer.comparisons import ComparisonResults
from somscape.explorer.dataset_cache import SAMPLE, DatasetCache
from somscape.explorer.edit_state import EditState, is_same_space
from somscape.explorer.feature_cache import FeatureCache
from somscape.explorer.gate_cache import GatedRows
from somscape.explorer.gate_geometry import Outline, find_outline
from somscape.explorer.groups import Groups, suggest_cluster_names
from somscape.explorer.history import History
from somscape.explorer.loading import LoadedData
from somscape.explorer.path_sandbox import ATLAS_SUFFIX
from somscape.explorer.plot import Plot
from somscape.explorer.projection_cache import ProjectedRows, ProjectionCache
from somscape.explorer.row_names import RowNameCache
from somscape.explorer.selection import Selection, SelectionMode
from somscape.explorer.settings import (
    ClientViewport,
    PaneSettings,
    Style,
    TrainingSettings,
    ViewName,
)
from somscape.explorer.trainer import InteractiveTrainer
from somscape.gating.gate_set import GateSet
from somscape.workflows.output_directory import MANIFEST_NAME
from somscape.workflows.sample_sheet import guess_group_column

_DATA_STYLE_FIELDS = {"by", "categorical", "first", "second"}


@dataclass(frozen=True)
class Snapshot:
    """What undo restores."""

    edit: EditState
    selection: Selection | None = None


class Workspace:
    """The explorer's state for one dataset.

    Attributes
    ----------
    initial : the state as opened.
    base : the state that the results directory holds, or else `initial`.
    exported : the state that was last written by an export, or else `initial`.
    notice : what to tell the user on opening.
    gate_draft : the polygon, in the plot, of the gate that is being dragged.
    """

    def __init__(self, loaded: LoadedData, style: Style, autosave_directory: Path | None) -> None:
        self.loaded, self._autosave_directory = loaded, autosave_directory
        self.data = DatasetCache(loaded.source, loaded.sheet, cache_values=bool(loaded.files))
        self.initial = self.base = self.exported = EditState.from_atlas(loaded.atlas, self.data)
        self.initial.features.training_rows  # noqa: B018  Raises if every row is excluded.
        self.history, self.notice = History(Snapshot(self.initial)), ""
        if (path := self.autosave_path) and path.exists():
            edit, conflicts = read_edits(path, self.base)
            self.push_edit(edit, "the restored edits")
            self.notice = f"Your earlier edits are restored; Undo takes them back.{conflicts}"
        self.restored = self._autosaved = self.edit

        self._projection_cache = ProjectionCache(self.edit)
        self._uncorrected_cache: ProjectionCache | None = None
        self._color_mapper, self.trainer = ColorMapper(self.data, loaded), InteractiveTrainer()
        self._get_groups, self._get_plot = lru_cache(2)(self._build_groups), lru_cache(1)(Plot)
        self.row_names = RowNameCache()
        self._suggestions: tuple[object, list[str]] = None, []
        layout = "graph" if loaded.atlas.layout_ == "graph" else "tsne"
        self.training = TrainingSettings().with_changes(
            {"method": loaded.atlas.method, "layout": layout}
        )
        features = self.edit.features
        indices = features.preprocessor._columns.summary_indices
        variances = features.encoder.decode_numeric(self.edit.index.landmarks, indices).var(axis=0)
        names = [features.names[index] for index in indices]
        x, y, *_ = [names[index] for index in np.argsort(-variances, kind="stable")] * 2
        self.pane, self.inspected_column = PaneSettings(x=x, y=y), x
        self.style = Style().with_changes(
            style.model_dump(exclude=_DATA_STYLE_FIELDS)
            | {"column": x, "grouping": guess_group_column(self.data.sheet) or SAMPLE}
        )
        self.comparisons: ComparisonResults | None = None
        self._comparisons_time = 0
        self.dragged_ids: list[int] = []
        self._gated = GatedRows()
        self.notice = " ".join([self.notice, *self.gated.notes[:2]]).strip()
        self.gate_draft: list[list[float]] | None = None
        self.map_viewport: ClientViewport | None = None

    @property
    def edit(self) -> EditState:
        return self.history.current.edit

    @property
    def selection(self) -> Selection | None:
        return self.history.current.selection

    @property
    def is_running(self) -> bool:
        return self.training.running or self.training.layout_running

    @property
    def is_edited(self) -> bool:
        """Whether there are edits that no export has written."""
        return self.edit is not self.exported and self.edit is not self.base

    @property
    def groups(self) -> Groups:
        return self._get_groups(self.edit.state, self.edit.features)

    def _build_groups(self, state: AtlasState, features: FeatureCache) -> Groups:
        key = state.index, state.clusters.tobytes()
        if key != self._suggestions[0]:
            self._suggestions = key, self._suggest_names(state, features)
        return Groups(
            state, features, self._suggestions[1], self.row_names.get_codes(state, features)
        )

    def _suggest_names(self, state: AtlasState, features: FeatureCache) -> list[str]:
        """Return the report's suggestions while its clusters are unchanged, else new ones."""
        results = self.loaded.results
        if (
            results
            and np.array_equal(results.atlas.landmarks_, state.index.landmarks)
            and np.array_equal(results.atlas.landmark_clusters_, state.clusters)
        ):
            return results.suggestions
        return suggest_cluster_names(state, features)

    @property
    def plot(self) -> Plot:
        subset = self.gated.by_path[self.plot_gate].rows if self.plot_gate else None
        return self._get_plot(self.edit.features, self.pane.x, self.pane.y, subset)

    @property
    def gated(self) -> GatedRows:
        """The atlas's gates with their rows; without any rows if they do not fit the data."""
        if self._gated.gates is not (gates := self.edit.gates):
            try:
                self.evaluate_gates(gates)
            except InputError as error:
                self._gated = GatedRows(gates, notes=[f"No gate is shown. {error}"])
        return self._gated

    def evaluate_gates(self, gates: GateSet) -> None:
        previous = self._gated if self._gated.by_path else GatedRows()
        self._gated = previous.update(gates, self.data)

    @property
    def plot_gate(self) -> str:
        """The gate whose rows are plotted. It is empty for all rows, as after undoing that gate."""
        return self.pane.gate if self.pane.gate in self.gated.by_path else ""

    def get_gate_outline(self, path: str) -> Outline | None:
        """Return a gate's outline in the plot. It is exact only if the gate may be dragged."""
        gate, columns, gains, varies, *_ = self.gated.by_path[path]
        outline = find_outline(gate.shape, columns, gains, self.plot.axes)
        is_fixed = varies or gate.inverted or path in self.edit.filter_gates
        return outline._replace(is_exact=False) if outline and is_fixed else outline

    def select_gate(self, path: str, mode: SelectionMode, amend: bool = False) -> None:
        """Select the rows of a child of `plot_gate`; if `amend`, within the last undo step."""
        outline = self.get_gate_outline(path)
        step = outline and outline.is_exact and self.plot.to_region_step(outline.to_polygon())
        region = Region(self.edit.map_snapshot, (step,)) if step else None
        mask = self.gated.by_path[path].rows.mask
        selection = Selection.combine(self.selection, mask, mode, region)
        if amend:
            self.history.current = Snapshot(self.edit, selection)
        else:
            self.set_selection(selection)

    def get_highlight(self, view: ViewName, rows: ProjectedRows) -> np.ndarray | None:
        """Mark those of `rows` that are selected, or on the map those of a gate being dragged."""
        if not self.gate_draft:
            return rows.select(self.selection.mask) if self.selection else None
        if view == "plot":  # It shows all rows, and so is rendered once for the whole drag.
            return None
        return find_points_in_polygon(self.plot.get_points(rows).xy, np.array(self.gate_draft))

    @property
    def color_map(self) -> ColorMap:
        return self.get_color_map(self.style)

    def get_color_map(self, style: Style) -> ColorMap:
        features = self.edit.features
        return self._color_mapper.get_color_map(
            style, self.groups, features, self.assigned, self.comparisons
        )

    def load_comparisons(self) -> ComparisonResults:
        """Read the results' comparisons, again if a run has changed the directory since."""
        if self.loaded.results is None:
            raise InputError("Only a results folder has comparisons.")
        directory = self.loaded.results.directory
        modified = (directory / MANIFEST_NAME).stat().st_mtime_ns
        if self.comparisons is None or modified != self._comparisons_time:
            self.comparisons = ComparisonResults(directory, self._assign_groups)
            self._comparisons_time = modified
        return self.comparisons

    def _assign_groups(self, atlas: Atlas) -> tuple[Groups, np.ndarray]:
        """Return another atlas's groups, and that of each row."""
        state, features = atlas._state, FeatureCache(self.data, atlas)
        landmark = features.map_all(lambda matrix: state.index.find_nearest(matrix)[0][:, 0])
        groups = Groups(state, features, [], self.row_names.get_codes(state, features))
        return groups, groups.find_groups(landmark, None)

    @property
    def projection_cache(self) -> ProjectionCache:
        if not self._projection_cache.is_valid_for(self.edit):
            self._projection_cache = ProjectionCache(self.edit)
        return self._projection_cache

    @property
    def shows_uncorrected(self) -> bool:
        return self.style.by == "batch" and not self.style.corrected

    @property
    def map_cache(self) -> ProjectionCache:
        """The cache of the positions that the map shows. Results follow `projection_cache`."""
        if not self.shows_uncorrected:
            return self.projection_cache
        if not (self._uncorrected_cache and self._uncorrected_cache.is_valid_for(self.edit)):
            features = self.edit.features.uncorrected
            self._uncorrected_cache = ProjectionCache(replace(self.edit, features=features))
        return self._uncorrected_cache

    @property
    def assigned(self) -> ProjectedRows:
        return self.projection_cache.get_assigned(self.edit)

    def project_all(self) -> ProjectedRows:
        return self.projection_cache.project_all(self.edit)

    def get_points(self, view: ViewName) -> ProjectedRows:
        """Return all rows with their positions in `view`."""
        self.project_all()
        if view == "map":
            return self.map_cache.project_all(self.edit)
        return self.plot.get_points(self.assigned)

    def locate_input_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's sample and its index there, counting rows outside a sub-map too."""
        samples, indices = self.data.locate_rows(rows)
        subset = self.loaded.subset
        return samples, indices if subset is None else subset.get_parent_rows(samples, indices)

    def push_edit(self, edit: EditState, label: str, gesture: int | None = None) -> None:
        selection = self.selection
        if edit.features is not self.edit.features:
            self.edit.features.release()
        if selection and not is_same_space(edit.features, self.edit.features):
            selection = replace(selection, region=None)  # It is defined on the old features.
        self.history.push(Snapshot(edit, selection), label, gesture)

    def select_rows(
        self, mask: np.ndarray, mode: SelectionMode = "new", steps: Sequence[RegionStep] = ()
    ) -> None:
        """Select the rows of `mask`, which are those that any `steps` find on the current map."""
        region = Region(self.edit.map_snapshot, tuple(steps)) if steps else None
        self.set_selection(Selection.combine(self.selection, mask, mode, region))

    def set_selection(self, selection: Selection | None) -> None:
        if selection is not self.selection:
            self.history.push(Snapshot(self.edit, selection), "the selection")
            self.pane = self.pane.with_changes({"page": 0})

    def _amend_edit(self, edit: EditState) -> None:
        self.history.current = replace(self.history.current, edit=edit)

    def set_training(self, settings: TrainingSettings) -> None:
        """Start, stop or adjust training. A run is one undo step, until the next edit."""
        if (settings.running or settings.layout_running) and not self.is_running:
            self.push_edit(self.edit, "the training" if settings.running else "the layout")
            self.trainer.start()
        self.training = settings
        self.update_clusters()

    def pause_training(self) -> None:
        self.set_training(self.training.with_changes({"running": False, "layout_running": False}))

    def update_clusters(self) -> None:
        if not self.training.running:
            self._amend_edit(self.edit.recluster())

    def run_training_step(self) -> None:
        self._amend_edit(self.trainer.run_step(self.edit, self.training, self.dragged_ids))

    @property
    def autosave_path(self) -> Path | None:
        """The file for the edits of this map. Another map of the same data has another."""
        if self._autosave_directory is None:
            return None
        digest = compute_map_digest(self.base.to_atlas())
        return self._autosave_directory / f"explorer-edits-{digest}{ATLAS_SUFFIX}"

    def autosave(self) -> None:
        """Bring the autosave file up to date. After a failure, the next edit tries again."""
        if self.edit is self._autosaved or not (path := self.autosave_path):
            return
        self._autosaved = self.edit
        if self.edit is self.base:
            path.unlink(missing_ok=True)
        else:
            write_edits(path, self.edit, self.base)

    def rebase(self, edit: EditState) -> None:
        """Record that the results directory now holds `edit`."""
        if path := self.autosave_path:
            path.unlink(missing_ok=True)
        if edit is not self.edit:
            self.push_edit(edit, "the merged names")
        self.base = self.exported = self._autosaved = edit
