"""Deciding, for one source, which columns to use and how to transform and scale each."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._data.column_roles import SEVERAL_EMBEDDINGS, find_embeddings
from somscape._data.executor import Executor
from somscape._data.markers import MARKER_CONFLICT
from somscape._data.sampling import sample_stratified
from somscape._data.schema import Column
from somscape._data.source import Source
from somscape.preprocessing import estimation
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.estimation import ColumnStatistics
from somscape.preprocessing.names import ColumnFinder, Selector
from somscape.preprocessing.panel import Panel, PanelTable, apply_panel
from somscape.preprocessing.reduction import MAX_SPARSE_COLUMNS
from somscape.preprocessing.selection import CATEGORICAL, FittedColumns
from somscape.preprocessing.transforms import AUTO, NONE, Transform

_CYTOMETRY_TYPES = ("mass", "linear", "log", "transformed")
_MAX_SAMPLE_VALUES = 2**22


class PreprocessorParams(NamedTuple):
    """The parsed parameters of a `Preprocessor`. A selector of None means all columns."""

    columns: Selector | None
    exclude: Selector | None
    panel: PanelTable | None
    transforms: list[tuple[Selector | None, Transform]]  #: In order of increasing priority.
    scale: bool | None  #: None is "auto".
    weights: list[tuple[Selector, float]]
    center: bool
    missing: str
    categorical: Selector | None
    n_components: int | str | None


class ColumnFit(NamedTuple):
    """The fitted columns, and what the steps after their transforms are fitted from."""

    columns: FittedColumns
    sample: np.ndarray | None  #: Input values of the used columns; None if no step needs them.
    imputes: bool
    weights: np.ndarray
    categorical_weights: dict[str, float]


def fit_columns(
    source: Source, params: PreprocessorParams, rng: np.random.Generator, executor: Executor
) -> ColumnFit:
    if params.scale is None and not (source.named and params.center):
        params = params._replace(scale=False)
    panel = apply_panel(source.schema, params.panel) if params.panel else Panel(source.schema)
    schema, finder = panel.schema, ColumnFinder(panel.schema)
    categorical = _select_categorical(finder, params)
    selected, reasons = _select_columns(schema, finder, params, categorical)
    requests = _resolve_requests(panel, finder, selected, params)
    transforms = {
        column.name: estimation.resolve_transform(requests.get(column.name, AUTO), column)
        for column in schema
        if column.numeric
    }

    # Mass cytometry with its defaults needs no values at all.
    is_cytometry = [column.measurement_type in _CYTOMETRY_TYPES for column in selected]
    imputes = params.missing == "impute" or (
        params.missing == "auto"
        and (source.named or source.has_range_labels)
        and not any(is_cytometry)
    )
    may_reduce = params.n_components is not None and (
        params.n_components != "auto" or len(selected) > MAX_SPARSE_COLUMNS
    )
    needs_encoder = imputes or may_reduce or bool(categorical)
    needs_statistics = params.scale or needs_encoder or not all(is_cytometry)
    incomplete = [name for name, transform in transforms.items() if not transform.is_complete]
    sample: dict[str, np.ndarray] = {}
    if names := list(dict.fromkeys([c.name for c in selected if needs_statistics] + incomplete)):
        max_rows = 100_000 if incomplete else 20_000 if source.named or params.scale else 2_000
        row_count = min(max(_MAX_SAMPLE_VALUES // len(names), 1000), max_rows)
        values = sample_stratified(source, names, row_count, rng, executor, finite=False).values
        sample = dict(zip(names, np.ascontiguousarray(values.T), strict=True))
    for name in incomplete:
        transforms[name] = estimation.estimate_transform(transforms[name].kind, sample[name])

    if source.named and params.columns is None and params.panel is None and needs_statistics:
        fractions = {c.name: np.isfinite(sample[c.name]).mean() for c in selected}
        if max(fractions.values()) >= 0.5:
            reasons |= {name: "mostly missing" for name, value in fractions.items() if value < 0.5}
            selected = [column for column in selected if column.name not in reasons]
    names = [column.name for column in selected]

    def compute_statistics() -> ColumnStatistics:
        return ColumnStatistics(
            [sample[n] if transforms[n] == NONE else transforms[n](sample[n]) for n in names]
        )

    statistics = compute_statistics() if needs_statistics else None
    if statistics and params.scale is not False and source.named:
        skewed = [
            column.name
            for column, is_skewed in zip(selected, statistics.find_skewed_columns(), strict=True)
            if is_skewed
            and column.measurement_type == "plain"
            and requests.get(column.name, AUTO) == AUTO
        ]
        transforms |= {
            name: estimation.estimate_transform("asinh", sample[name]) for name in skewed
        }
        statistics = compute_statistics() if skewed else statistics
    used = [transforms[name] for name in names]
    centers, notes = np.zeros(len(used)), list[str]()
    scales = estimation.compute_decade_scales(used) if params.scale is None else np.ones(len(used))
    if statistics:
        centers, scales, notes = _estimate_scaling(selected, statistics, scales, params)
    weights = {c.name: weight for key, weight in params.weights for c in finder.find_all(key)}
    columns = FittedColumns(
        tuple(replace(column, left_out=reasons.get(column.name)) for column in schema),
        transforms,
        ColumnTransformer(names, used, centers, scales / [weights.get(n, 1.0) for n in names]),
        panel.state_columns,
        tuple(notes),
        source.named,
        dict(panel.file_markers),
    )
    return ColumnFit(
        columns,
        np.array([sample[name] for name in names]).T if needs_encoder else None,
        imputes,
        np.array([weights.get(name, 1.0) for name in names]),
        {name: weights.get(name, 1.0) for name in categorical},
    )


def _select_categorical(finder: ColumnFinder, params: PreprocessorParams) -> list[str]:
    if params.categorical is None:
        return []
    excluded = [] if params.exclude is None else finder.find_all(params.exclude)
    return [column.name for column in finder.find_all(params.categorical) if column not in excluded]


def _select_columns(
    schema: Sequence[Column],
    finder: ColumnFinder,
    params: PreprocessorParams,
    categorical: list[str],
) -> tuple[list[Column], dict[str, str]]:
    """Return the columns to use, and the reason for excluding each other one."""
    reasons = {c.name: c.left_out or ("not chosen" if c.numeric else "not numeric") for c in schema}
    is_default = params.columns is None and params.panel is None
    if params.columns is not None:
        selected = finder.find_all(params.columns, prefer_fitted=True)
    else:
        selected = [column for column in schema if column.numeric and not column.left_out]
    if is_default:
        if len(selected) == 1:  # One channel alone would map to a line.
            selected += _find_main_scatter(schema)
        ambiguous = (MARKER_CONFLICT, SEVERAL_EMBEDDINGS)
        selected += [column for column in schema if reasons[column.name].startswith(ambiguous)]
    if params.exclude is not None:
        excluded = set(finder.find_all(params.exclude)).intersection(selected)
        reasons |= {column.name: "excluded" for column in excluded}
        selected = [column for column in selected if column not in excluded]
    reasons |= dict.fromkeys(categorical, CATEGORICAL)
    selected = [column for column in selected if column.name not in categorical]
    if categorical and not selected:
        raise InputError("At least one numeric column must be used beside the categorical ones.")
    embeddings = find_embeddings([c for c in selected if c.left_out == SEVERAL_EMBEDDINGS])
    if is_default and len(embeddings) > 1:
        raise InputError(
            f"There are several embeddings: {format_list(list(embeddings))}. Select one, as in "
            f"--columns {shlex.quote(next(iter(embeddings)))}, or with columns= in Python."
        )
    for column in selected:
        if not column.numeric:
            raise InputError(
                f"The column {column.name!r} does not hold numbers. To use its categories, "
                "name it in --categorical, or in categorical= in Python."
            )
        if (reason := reasons.pop(column.name)).startswith(MARKER_CONFLICT):
            raise InputError(
                f"In channel {column.name}, the {reason}. Use --exclude "
                f"{shlex.quote(column.name)}, or if they are one marker, name it in a --panel."
            )
    if not selected:
        skipped = format_list([f"{name} ({reason})" for name, reason in reasons.items()], 12)
        raise InputError(
            f"No column is left to use: {skipped}. Select some with --columns, or with columns= "
            "in Python."
        )
    return selected, reasons


def _find_main_scatter(schema: Sequence[Column]) -> list[Column]:
    """Return one forward and one side scatter channel, preferring area to height."""
    scatter = [
        c for c in schema if c.left_out == "scatter" and not re.search(r"(?i)w(idth)?$", c.name)
    ]
    scatter.sort(key=lambda column: not column.name.endswith("A"))
    return [c for side in "FS" for c in [c for c in scatter if c.name.upper().startswith(side)][:1]]


def _resolve_requests(
    panel: Panel, finder: ColumnFinder, selected: Sequence[Column], params: PreprocessorParams
) -> Mapping[str, Transform]:
    """Return the requested transform of each column. Parameters override the panel."""
    # A transform for all columns does not apply to the time or an identifier.
    targets = [*selected, *(c for c in panel.schema if c.measurement_type in _CYTOMETRY_TYPES)]
    requests = dict(panel.transforms)
    for selector, transform in params.transforms:
        if selector is not None or transform != AUTO:
            columns = targets if selector is None or selector == "*" else finder.find_all(selector)
            requests |= {column.name: transform for column in columns}
    return requests


def _estimate_scaling(
    selected: Sequence[Column],
    statistics: ColumnStatistics,
    scales: np.ndarray,
    params: PreprocessorParams,
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the centers, the scales and notes."""
    medians = statistics.medians if params.center else np.zeros(len(selected))
    ranges = statistics.ranges / scales
    is_plain = np.array([column.measurement_type == "plain" for column in selected])
    is_auto = params.scale is None
    if params.scale or (is_auto and is_plain.all() and estimation.have_different_units(ranges)):
        reason = ", as the columns' ranges differ more than tenfold" if is_auto else ""
        return medians, statistics.compute_scales(), [f"Standardised robustly{reason}."]

    notes = []
    max_range = ranges[~is_plain].max(initial=0)
    if is_auto and max_range and (is_wide := is_plain & (ranges > 3 * max_range)).any():
        # Scatter would otherwise dominate transformed fluorescence.
        scales = np.where(is_wide, statistics.ranges / max_range, scales)
        names = [selected[j].name for j in np.flatnonzero(is_wide).tolist()]
        notes.append(f"Scaled to the range of the other columns: {format_list(names, 12)}.")
    max_range = (statistics.ranges / scales).max()
    # An offset far beyond the data's range would use up float32's precision.
    centers = np.where(np.abs(medians) > 16 * (max_range or 1e3) * scales, medians, 0.0)
    if max_range and not 1e-12 < max_range < 1e12:  # Squared distances would overflow float32.
        scales = scales * 2.0 ** max(math.frexp(max_range)[1] - 1, -1000)
    return centers, scales, notes
