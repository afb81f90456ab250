"""The values of single rows, for the tooltip and the table."""

import math
from collections.abc import Sequence

import numpy as np

from somscape._data.source import Chunk
from somscape.explorer.color_mapper import get_group_colors
from somscape.explorer.settings import Json
from somscape.explorer.workspace import Workspace
from somscape.io.result_columns import is_measurement
from somscape.plotting.palettes import MISSING_COLOR, format_hex_color

_MAX_TOOLTIP_TEXTS = 12
_MAX_TOOLTIP_NUMBERS = 40
_MAX_TABLE_COLUMNS = 80
_PAGE_ROWS = 50

type Cell = float | str | None


def describe_row(workspace: Workspace, row: int) -> Json:
    """Return a row's results and values, with the column that colors the map first."""
    data, features, style = workspace.data, workspace.edit.features, workspace.style
    numeric = features.list_readable_columns()
    if style.by == "column" and style.column in numeric:
        numeric = list(dict.fromkeys([style.column, *numeric]))
    texts, rows = data.text_columns[:_MAX_TOOLTIP_TEXTS], np.array([row])
    names = [*texts, *numeric[:_MAX_TOOLTIP_NUMBERS]]
    cells = _read_cells(workspace, rows, names)[0]
    entries = list(zip(map(features.get_title, names), cells, strict=True))
    assigned, calibration = workspace.assigned, workspace.edit.state.calibration
    novelty = calibration.compute_novelty(assigned.landmark[rows], assigned.distance[rows])[0]
    return _describe_results(workspace, rows)[0] | {
        "novelty": to_json_number(novelty),
        "texts": entries[: len(texts)],
        "values": entries[len(texts) :],
        "omitted": len(data.text_columns) + len(numeric) - len(names),
    }


def describe_table_page(workspace: Workspace) -> Json:
    """Return one page of the selected rows, or of all rows if none is selected."""
    data, features, selection = workspace.data, workspace.edit.features, workspace.selection
    rows = np.flatnonzero(selection.mask) if selection else np.arange(data.row_count)
    page = min(workspace.pane.page, (len(rows) - 1) // _PAGE_ROWS)
    page_rows = rows[page * _PAGE_ROWS :][:_PAGE_ROWS]
    names = [*data.text_columns, *features.list_readable_columns()][:_MAX_TABLE_COLUMNS]
    results, cells = (
        _describe_results(workspace, page_rows),
        _read_cells(workspace, page_rows, names),
    )
    return {
        "columns": [*map(features.get_title, names), "Sample", "Row"],
        "rows": [
            result | {"cells": [*row_cells, result["sample"], str(result["row"])]}
            for result, row_cells in zip(results, cells, strict=True)
        ],
        "page": page,
        "offset": page * _PAGE_ROWS,
        "row_count": len(rows),
    }


def _describe_results(workspace: Workspace, rows: np.ndarray) -> list[Json]:
    groups, projected = workspace.groups, workspace.project_all()
    titles = [*groups.labels, "Not on the map"]
    colors = [*get_group_colors(groups, workspace.style.qualitative), MISSING_COLOR]
    codes = groups.find_groups(projected.landmark[rows], rows)
    samples, sample_rows = workspace.locate_input_rows(rows)
    return [
        {
            "title": titles[code],
            "color": format_hex_color(colors[code]),
            "position": xy.tolist() if code >= 0 else None,
            "sample": workspace.data.samples[sample],
            "row": row,
        }
        for code, xy, sample, row in zip(
            codes, workspace.get_points("map").xy[rows], samples, sample_rows.tolist(), strict=True
        )
    ]


def _read_cells(workspace: Workspace, rows: np.ndarray, names: Sequence[str]) -> list[list[Cell]]:
    """Return measurements as numbers, and other columns as text so that no digit is lost."""
    data = workspace.data
    measured = {column.name for column in data.schema if is_measurement(column)}
    numeric = [name for name in names if name in measured and name in data.numeric_columns]
    others = [name for name in names if name not in numeric]

    def read_chunk(chunk: Chunk, indices: np.ndarray) -> list[list[Cell]]:
        columns: dict[str, list[Cell]] = {}
        if numeric:
            values = chunk.read_matrix(numeric, indices).T.tolist()
            for name, column in zip(numeric, values, strict=True):
                columns[name] = list(map(to_json_number, column))
        if others:
            for name, column in chunk.read_table(others).take(indices).to_pydict().items():
                columns[name] = [None if cell is None else str(cell) for cell in column]
        return [[columns[name][i] for name in names] for i in range(len(indices))]

    return [cells for block in data.map_rows(read_chunk, rows) for cells in block]


def to_json_number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
