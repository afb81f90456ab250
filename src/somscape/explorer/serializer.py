"""A session's state as its clients see it: named parts of plain JSON values."""

from functools import lru_cache

import numpy as np

from somscape.explorer.color_mapper import (
    get_group_colors,
    get_palette_previews,
    has_quality_flags,
    sample_ramp,
)
from somscape.explorer.columns import describe_column
from somscape.explorer.dataset_cache import SAMPLE
from somscape.explorer.edit_state import EditState
from somscape.explorer.feature_cache import FeatureCache
from somscape.explorer.gate_cache import GatedRows
from somscape.explorer.groups import Groups
from somscape.explorer.plot import Plot
from somscape.explorer.projection_cache import ProjectedRows
from somscape.explorer.row_details import describe_table_page, to_json_number
from somscape.explorer.selection import Selection, rank_columns
from somscape.explorer.session import Session
from somscape.explorer.settings import Json, PaneSettings
from somscape.plotting.palettes import MISSING_COLOR, format_hex_color

_MAX_SLIDER_CLUSTERS = 100


class StateSerializer:
    """Builds the parts, each again only when its inputs have changed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._undragged = session.workspace.edit
        self._table: Json | None = None
        self._table_key: object = None
        self._get_data = lru_cache(1)(self._describe_data)
        self._get_plot = lru_cache(1)(self._describe_plot)
        self._get_column = lru_cache(1)(describe_column)
        self._get_landmarks = lru_cache(1)(_describe_landmarks)
        self._get_labels = lru_cache(1)(_describe_labels)
        self._get_selection = lru_cache(1)(_describe_selection)
        self._get_groups = lru_cache(1)(_describe_groups)
        self._get_heatmap = lru_cache(1)(_describe_heatmap)

    def serialize(self) -> Json:
        workspace = self._session.workspace
        edit, style, pane, data = workspace.edit, workspace.style, workspace.pane, workspace.data
        groups, assigned, color_map = workspace.groups, workspace.assigned, workspace.color_map
        features, selection, viewport = edit.features, workspace.selection, workspace.map_viewport
        max_clusters = min(_MAX_SLIDER_CLUSTERS, int(np.count_nonzero(edit.atlas.landmark_counts_)))
        # A client draws the landmarks that it drags, so positions are sent when the drag ends.
        is_dragging = workspace.dragged_ids and edit.atlas is self._undragged.atlas
        if not is_dragging or workspace.is_running:
            self._undragged = edit
        return self._get_groups(groups, assigned, style.qualitative) | {
            "version": self._session.version,
            "data": self._get_data(features, self._session.workspace_version),
            "viewport": viewport and viewport.model_dump(),
            "style": style.model_dump(),
            "pane": pane.model_dump() | {"gate": workspace.plot_gate},
            "training": workspace.training.model_dump(),
            "projection": edit.state.projection._asdict()
            | {"has_references": edit.state.references is not None},
            "cut": {
                "n_clusters": edit.n_clusters,
                "maximum": max(max_clusters, edit.n_clusters),
            },
            "history": workspace.history.get_labels() | {"is_edited": workspace.is_edited},
            "landmarks": self._get_landmarks(self._undragged),
            "edges": self._list_edges() if style.edges else [],
            "labels": self._get_labels(self._undragged, groups),
            "excluded_count": assigned.excluded_count if assigned.rows is None else None,
            "legend": color_map.legend,
            "palettes": {
                "palette_type": color_map.palette_type,
                "selected": style.model_dump()[color_map.palette_type],
                "previews": get_palette_previews(color_map.palette_type),
            },
            "levels": data.get_categories(style.grouping).labels
            if style.by == "difference"
            else [],
            "measures": list(workspace.comparisons.measures) if workspace.comparisons else [],
            "selection": selection and self._get_selection(selection, features),
            "column": self._get_column(features, workspace.inspected_column),
            "plot": self._get_plot(workspace.plot, workspace.gated, pane)
            if pane.name == "plot"
            else None,
            "heatmap": self._get_heatmap(groups, assigned, style.qualitative)
            if pane.name == "heatmap"
            else None,
            "table": self._get_table() if pane.name == "table" else None,
        }

    def _describe_data(self, features: FeatureCache, data_id: int) -> Json:
        *parents, workspace = self._session.workspaces
        data = workspace.data
        labels = [{"name": name, "label": name} for name in (*data.sheet, *data.text_columns)]
        numeric: list[Json] = [
            {"name": name, "label": features.get_title(name), "numeric": True, "used": used}
            for used in (True, False)
            for name in data.numeric_columns
            if (name in features.names) == used
        ]
        codes = [column for column in numeric if data.is_code_column(column["name"])]
        return {
            "id": data_id,
            "title": workspace.loaded.title,
            "parent_title": parents[-1].loaded.title if parents else None,
            "notice": workspace.notice,
            "is_autosaved": workspace.autosave_path is not None,
            "row_count": data.row_count,
            "sample_count": len(data.samples),
            "columns": [*numeric, *labels],
            "has_text": bool(data.text_columns),
            "groupings": [{"name": SAMPLE, "label": "Sample"}, *labels, *codes],
            "color_modes": [
                "cluster",
                "sample",
                "column",
                "density",
                "novelty",
                "difference",
                *["quality"] * has_quality_flags(workspace.loaded),
                *["batch"] * bool(features.reader.corrections),
                *["comparison"] * bool(workspace.loaded.results),
            ],
        }

    def _describe_plot(self, plot: Plot, gated: GatedRows, pane: PaneSettings) -> Json:
        """Return the titles and the gates. Those that the plot shows have `vertices`."""
        workspace, gates = self._session.workspace, []
        counts = {path: evaluated.row_count for path, evaluated in gated.by_path.items()}
        for path, depth in gated.list_depth_first():
            gate, count = gated.by_path[path].gate, counts[path]
            entry = {
                "path": path,
                "name": gate.name,
                "depth": depth,
                "count": count,
                "fraction": count / max(counts.get(gate.parent, workspace.data.row_count), 1),
                "is_active": path == pane.active_gate,
                "is_filter": path in workspace.edit.filter_gates,
                "varies": gated.by_path[path].varies,
            }
            if gate.parent == workspace.plot_gate and (outline := workspace.get_gate_outline(path)):
                shape, vertices, is_exact = outline
                entry |= {"shape": shape, "vertices": vertices.tolist(), "is_editable": is_exact}
            gates.append(entry)
        return {"titles": plot.titles, "gates": gates}

    def _list_edges(self) -> list[list[int]]:
        workspace = self._session.workspace
        n_neighbors = workspace.training.graph_neighbors
        return workspace.trainer.get_layout(workspace.edit, "graph", n_neighbors).edges.tolist()

    def _get_table(self) -> Json | None:
        """Return the page, which is updated only once all rows are projected."""
        workspace = self._session.workspace
        projected = workspace.projection_cache.get_complete(workspace.edit)
        key = projected, workspace.groups, workspace.selection, workspace.pane, workspace.style
        if projected is not None and key != self._table_key:
            self._table, self._table_key = describe_table_page(workspace), key
        return self._table


def _describe_landmarks(edit: EditState) -> Json:
    return {
        "ids": edit.ids.tolist(),
        "positions": edit.positions.round(4).tolist(),
        "clusters": edit.state.clusters.tolist(),
        "pinned": edit.ids[edit.pinned].tolist(),
    }


def _describe_labels(edit: EditState, groups: Groups) -> list[Json]:
    """Return the labels on the map, names first: where two overlap, the later one is hidden."""
    anchors = groups.find_label_anchors(edit.positions)
    order = sorted(anchors, key=lambda group: (not groups.names[group], group))
    return [
        {"text": groups.names[group] or str(groups.clusters[group][0]), "landmark": anchors[group]}
        for group in order
    ]


def _describe_groups(groups: Groups, assigned: ProjectedRows, palette: str) -> Json:
    """Return the parts "clusters" and "row_populations"."""
    state, colors = groups.state, list(map(format_hex_color, get_group_colors(groups, palette)))
    cluster_counts = np.bincount(state.clusters, assigned.count_by_landmark(len(state.clusters)))
    colors.append(format_hex_color(MISSING_COLOR))
    classes = state.classifier.names if state.classifier else ()
    row_names = {*classes, *(named.name for named in state.regions)}
    total, group_counts = max(cluster_counts.sum(), 1), groups.count_rows(assigned)
    clusters = [
        {
            "name": name,
            "suggestion": groups.suggestions[cluster],
            "color": colors[groups.cluster_groups[cluster]],
            "fraction": float(cluster_counts[cluster] / total),
        }
        for cluster, name in enumerate(state.cluster_names)
    ]
    row_populations = [
        {"group": i, "name": name, "color": colors[i], "fraction": float(group_counts[i] / total)}
        for i, name in enumerate(groups.names)
        if name in row_names
    ]
    return {"clusters": clusters, "row_populations": row_populations}


def _describe_heatmap(groups: Groups, assigned: ProjectedRows, palette: str) -> Json:
    columns, medians, cell_colors = groups.heatmap
    counts, colors = groups.count_rows(assigned), get_group_colors(groups, palette)
    rows = [
        {
            "label": groups.labels[i],
            "name": groups.names[i],
            "suggestion": groups.suggestions[clusters[0]] if clusters else "",
            "clusters": clusters,
            "color": format_hex_color(colors[i]),
            "fraction": float(counts[i] / max(counts.sum(), 1)),
            "medians": list(map(to_json_number, medians[i])),
            "colors": list(map(format_hex_color, cell_colors[i])),
        }
        for i, clusters in enumerate(groups.clusters)
    ]
    return {"columns": columns, "groups": rows, "ramp": sample_ramp("viridis")}


def _describe_selection(selection: Selection, features: FeatureCache) -> Json:
    count = int(np.count_nonzero(selection.mask))
    columns = rank_columns(features, selection.mask)
    return {"row_count": count, "fraction": count / selection.total_count, "columns": columns}
