"""The workflow of `plot`: one figure of a results directory. No row is read."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from somscape._base.atomic import write_atomically
from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._data.schema import Column
from somscape.comparison.effect_plots import ComparisonPlots
from somscape.comparison.figures import check_kind, draw_study_chart
from somscape.comparison.plots import StudyPlots, make_samples
from somscape.comparison.sheet import get_sheet_variable
from somscape.plotting.export import PRINT_DPI, save_scene
from somscape.plotting.scene import Scene
from somscape.preprocessing.names import ColumnFinder
from somscape.workflows.compare import get_comparison_specs, run_comparison
from somscape.workflows.loading import load_summary
from somscape.workflows.output_directory import read_manifest
from somscape.workflows.report_files import make_plots

if TYPE_CHECKING:
    from somscape.plotting.figure import SceneFigure

_SUFFIXES = ".pdf", ".svg", ".png"
_KINDS_WITH_COLUMNS = "markers", "heatmap", "densities", "differential"


def plot(
    directory: str | os.PathLike[str],
    kind: str,
    *,
    group: str | None = None,
    name: str | None = None,
    columns: str | Sequence[str] | None = None,
    title: str | None = None,
) -> "SceneFigure":
    """Return one figure of a results directory, as a Matplotlib figure.

    Parameters
    ----------
    kind : "map", "markers", "heatmap", "densities", "abundance", "differential" or "samples"
    group : str, optional
        The sample sheet's column that colors samples. By default, that of the comparison.
    name : str, optional
        The comparison to show. By default the unnamed one, else the first.
    columns : names or patterns, optional
        The markers or columns to show.
    title : str, optional
        Replaces the heading; "" removes it, with its caption.
    """
    from somscape.plotting.figure import SceneFigure

    scene = _draw_scene(Path(directory), kind, group, name, columns, title)
    return SceneFigure.from_scene(scene, PRINT_DPI)


def write_plot(
    directory: Path,
    kind: str,
    output: Path,
    *,
    group: str | None,
    name: str | None,
    columns: Sequence[str] | None,
    title: str | None,
) -> None:
    """Write the figure of `plot` to `output`."""
    if output.suffix.lower() not in _SUFFIXES:
        raise InputError(f"The output file must end in {', '.join(_SUFFIXES)}; got {output}.")
    scene = _draw_scene(directory, kind, group, name, columns, title)
    output.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(output) as path:
        save_scene(scene, path, PRINT_DPI)


def _draw_scene(
    directory: Path,
    kind: str,
    group: str | None,
    name: str | None,
    columns: str | Sequence[str] | None,
    title: str | None,
) -> Scene:
    check_kind(kind)
    manifest, study = read_manifest(directory), load_summary(directory)
    specs, sheet = get_comparison_specs(manifest), manifest.sample_sheet
    if name is not None and name not in specs:
        known = format_list(list(filter(None, specs))) or "none"
        raise InputError(f"{directory} has no comparison named {name!r}; its names are: {known}.")
    if kind == "differential" and not specs:
        raise InputError(f"{directory} has no comparison to draw. Run `somscape compare` first.")
    if group is not None and (name is not None or kind == "differential"):
        raise InputError("A comparison has its own groups: choose it by name, without group.")
    if group is not None:
        groups = get_sheet_variable(sheet, study.samples, group, "--group")
        plots = StudyPlots(study, make_samples(study, groups), PRINT_DPI)
    else:
        spec = specs.get(next(iter(specs), "") if name is None else name)
        has_groups = kind not in ("map", "markers", "heatmap")
        comparison = run_comparison(study, sheet, spec) if spec and has_groups else None
        plots = make_plots(study, manifest, comparison, PRINT_DPI)
    if columns:
        _select_columns(plots, kind, columns)
    chart = draw_study_chart(plots, kind)
    if title is None:
        title = manifest.title if kind == "map" else chart.title
    elif not title:
        chart = chart._replace(subtitle="")
    return chart._replace(title=title).compose()


def _select_columns(plots: StudyPlots, kind: str, queries: str | Sequence[str]) -> None:
    if kind not in _KINDS_WITH_COLUMNS:
        raise InputError(f"columns applies to {format_list(_KINDS_WITH_COLUMNS)}; not to {kind}.")
    columns = plots.study.columns
    available = columns.tested if kind == "differential" else plots.study.plot_columns
    schema = [Column(columns.names[index], columns.titles[index]) for index in available]
    selected = list(map(schema.index, ColumnFinder(schema).find_all(queries)))
    if isinstance(plots, ComparisonPlots) and kind == "differential":
        plots.measures = np.array(selected) + 1
    else:
        plots.columns = selected
