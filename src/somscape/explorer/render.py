"""Rendering a view of a workspace as a frame."""

import math

import numpy as np

from somscape.explorer.projection_cache import ProjectedRows
from somscape.explorer.settings import ClientViewport, Json, ViewName
from somscape.explorer.workspace import Workspace
from somscape.plotting.raster import DotRenderer, Viewport, compute_dot_coverage, encode_image

_MAX_PIXELS = 12_000_000
_MAX_QUICK_ROWS = 1_200_000  #: Up to this count, rows that are projected are all in every frame.
_RADIUS_PER_SPACING = 0.75  #: A dot's radius, relative to the typical distance between rows.
_RADIUS_LIMITS = 0.5, 3.0
_PLOT_AREA = 0.1  #: The typical fraction of a plot that rows occupy.
_TICK_SPACING_PX = 44, 30


def get_render_key(workspace: Workspace, view: ViewName) -> object:
    """Return a value that stays equal for as long as the view's image does."""
    edit = workspace.edit
    geometry = edit.projector if view == "map" else (edit.index, workspace.pane)
    draft = workspace.gate_draft if view == "map" else bool(workspace.gate_draft)
    return geometry, edit.atlas, workspace.selection, workspace.style, draft


def render_frame(
    renderer: DotRenderer,
    workspace: Workspace,
    view: ViewName,
    viewport: ClientViewport,
    final: bool,
) -> tuple[Json, bytes]:
    """Return a frame's header and image: a PNG of all rows if `final`, else a quick JPEG."""
    style, total_count = workspace.style, workspace.data.row_count
    points = _get_points(workspace, view, final)
    width, height = viewport.width, viewport.height
    pixel_ratio = min(viewport.pixel_ratio if final else 1, math.sqrt(_MAX_PIXELS / width / height))

    # The dots of a preview are enlarged and weighted to approximate the image of all rows.
    fraction = len(points.xy) / total_count
    area = len(workspace.edit.ids) if view == "map" else _PLOT_AREA
    drawn_count = total_count if view == "map" else max(workspace.plot.row_count, 1)
    spacing = math.sqrt(area * viewport.x_scale * viewport.y_scale / drawn_count)
    radii = np.clip(_RADIUS_PER_SPACING * spacing / np.array([1, fraction**0.25]), *_RADIUS_LIMITS)
    full_radius, radius = radii * style.dot_size * pixel_ratio
    area_ratio = compute_dot_coverage(full_radius).sum() / compute_dot_coverage(radius).sum()
    image = renderer.render(
        points.xy,
        workspace.color_map.get_colors(points),
        Viewport(
            viewport.x,
            viewport.y,
            viewport.x_scale * pixel_ratio,
            max(round(width * pixel_ratio), 1),
            max(round(height * pixel_ratio), 1),
            viewport.y_scale / viewport.x_scale,
        ),
        radius,
        opacity=style.opacity,
        weight=area_ratio / fraction,
        theme=style.theme,
        selected=workspace.get_highlight(view, points),
    )
    header: Json = {"view": view, "viewport": viewport.model_dump(), "row_count": len(points.xy)}
    if view == "plot":
        header["ticks"] = _compute_ticks(workspace, viewport)
    return header | {"final": final}, encode_image(image, "png" if final else "jpeg", quick=True)


def _get_points(workspace: Workspace, view: ViewName, final: bool) -> ProjectedRows:
    edit, cache = workspace.edit, workspace.map_cache
    if final:
        return workspace.get_points(view)
    is_small = workspace.data.row_count <= _MAX_QUICK_ROWS
    if view == "plot":
        rows = workspace.assigned if is_small else cache.project_preview(edit)
        return workspace.plot.get_points(rows)
    complete = cache.get_complete(edit) if is_small and not workspace.gate_draft else None
    return complete or cache.project_preview(edit)


def _compute_ticks(workspace: Workspace, viewport: ClientViewport) -> list[list[Json]]:
    centers, sizes = (viewport.x, viewport.y), np.array([viewport.width, viewport.height])
    half_ranges = sizes / [viewport.x_scale, viewport.y_scale] / 2
    return [
        axis.compute_ticks(spacing, center - half_range, center + half_range)
        for axis, spacing, center, half_range in zip(
            workspace.plot.axes, _TICK_SPACING_PX / sizes, centers, half_ranges, strict=True
        )
    ]
