"""Each column's density by batch, before and after the correction."""

import base64
from collections.abc import Iterator

import numpy as np

from somscape._base.formatting import format_count, format_list
from somscape.plotting.axes import TICK_SIZE, Axes, draw_legend
from somscape.plotting.palettes import format_hex_color, get_category_colors
from somscape.plotting.scene import MUTED_COLOR, Scene
from somscape.plotting.text import elide_text
from somscape.workflows.manifest import ColumnDrift
from somscape.workflows.report.context import ReportContext, Section

#: A column has drifted if its EMD exceeds this fraction of its standard deviation.
_DRIFT_THRESHOLD = 0.15
_EXPANDED_COUNT, _PANEL_WIDTH, _GAP = 8, 196, 8


def build_sections(report: ReportContext) -> Iterator[Section]:
    if (record := report.manifest.batches) is None:
        return
    count = min(len(record.names), record.MAX_PLOTTED_BATCHES)
    colors = list(map(format_hex_color, get_category_colors(count)))
    panels = [_draw_densities(column, record.names, colors) for column in record.columns]
    drifted = [c.title for c in record.columns if c.relative_emd > _DRIFT_THRESHOLD]
    values = {
        "record": record,
        "drifted": format_list(drifted, 20),
        "threshold": f"{_DRIFT_THRESHOLD:.0%}",
        "legend": draw_legend(record.names, colors),
        "expanded": panels[:_EXPANDED_COUNT],
        "collapsed": panels[_EXPANDED_COUNT:],
    }
    yield Section("batches", "Batches", "batches.html", values)


def describe_correction(report: ReportContext) -> str:
    """Return the sentence of the methods paragraph."""
    if (record := report.manifest.batches) is None:
        return ""
    column, controls, groups = record.requests
    return (
        f"Batch effects ({column}, {format_count(len(record.names), 'level')}) were corrected by "
        "quantile mapping in the composition that the batches share, and by local offsets"
        + f", learned from the controls ({controls})" * bool(controls)
        + f", within each {groups}" * bool(groups)
        + "."
    )


def _draw_densities(column: ColumnDrift, names: list[str], colors: list[str]) -> Scene:
    heights = np.frombuffer(base64.b64decode(column.densities), np.uint8)
    scene, width = Scene(_PANEL_WIDTH, 96), (_PANEL_WIDTH - _GAP) / 2
    scene.add_text(0, 6, elide_text(column.title, _PANEL_WIDTH - 12), bold=True)
    stages = zip(("before", "after"), heights.reshape(2, -1, column.N_BINS), strict=True)
    for index, (stage, curves) in enumerate(stages):
        axes = Axes(index * (width + _GAP), 25, width, 54, column.limits, (0, 255))
        label = stage + f", EMD {column.emd[index]:.2g}" * (len(names) > 1)
        scene.add_text(axes.left, 18, label, size=TICK_SIZE, color=MUTED_COLOR)
        x = np.linspace(*column.limits, 2 * column.N_BINS + 1)[1::2]
        count = len(curves)
        scene.add_paths(axes.transform(x, curves), colors[:count], 0.8, names[:count])
        axes.draw_x_axis(scene)
    return scene
