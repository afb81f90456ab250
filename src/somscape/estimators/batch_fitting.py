"""Sampling each batch of a source, checking the design, and fitting its correction."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._data.batch_labels import BatchDesign, RowLabels
from somscape._data.sampling import allocate_quotas, locate_rows
from somscape._data.source import Chunk, FilteredSource, Source
from somscape._parallel.executor import get_executor
from somscape._parallel.threads import map_chunks
from somscape.estimators.atlas.parent import ParentFilter
from somscape.estimators.batch_correction import BatchCorrection, build_correction_rows
from somscape.landmarks.batch_alignment import align_batches, align_new_batch
from somscape.landmarks.batch_reference import BatchRows
from somscape.preprocessing.pipeline import BatchReader, Pipeline, RowFilter, Step
from somscape.preprocessing.selection import FittedColumns

MIN_BATCH_ROWS, MAX_CORRECTED_COLUMNS = 30, 4096
_NEW_BATCH_ROWS, _MAX_EXTRA_COLUMNS = 8192, 256

type Filters = Sequence[Step[RowFilter]]


def fit_correction(
    pipeline: Pipeline, source: Source, rng: np.random.Generator, n_jobs: int
) -> BatchCorrection:
    """Learn a map for each batch of `source`, or inherit from a parent with the same columns."""
    columns, filters = pipeline.columns, get_learning_filters(pipeline)
    assert source.batches is not None
    assert isinstance(columns, FittedColumns)
    for parent in pipeline.filters:
        if isinstance(parent, ParentFilter) and parent.pipeline.corrections:
            step = cast("BatchCorrection", parent.pipeline.corrections[0])
            if parent.pipeline.columns is columns:
                return step
            _require_same_design(step, source.batches, source.batches.labels.names)
    labels, _, groups = design = source.batches
    if len(labels.names) < 2:
        raise InputError(
            f"Batch correction needs two batches or more; got only {labels.names[0]!r}."
        )
    fitted, extras = columns.bind(source)[0], _select_extra_columns(columns, source)
    convert = partial(build_correction_rows, columns, extras, list(range(len(extras))))
    origins = convert(np.zeros((1, len(fitted) + len(extras)), np.float32))[0]
    if len(origins) > MAX_CORRECTED_COLUMNS:
        raise InputError(
            f"Batch correction takes up to {MAX_CORRECTED_COLUMNS:,} columns; got "
            f"{len(origins):,}. Reduce them to principal components first."
        )
    count, n_features = len(labels.names), len(origins) - len(extras)
    quota = min(max(2**15 // count, 4096), min(2**17, 2**22 // len(origins)) // count)
    view = select_learning_rows(source, filters, design.controls, n_jobs)
    samples = sample_batches(view, [*fitted, *extras], range(count), max(quota, 256), rng, n_jobs)
    batches = [_convert_rows(batch, convert, n_features) for batch in samples]
    _require_enough_rows(labels.names, batches, design)
    if groups:
        _require_shared_groups(design, batches)
    reference, maps, fractions = align_batches(batches, origins, n_features, rng, n_jobs)
    return BatchCorrection(
        reference,
        dict(zip(labels.names, maps, strict=True)),
        dict(zip(labels.names, fractions, strict=True)),
        tuple(extras),
        groups.names if groups else (),
        design.requests,
    )


def get_learning_filters(pipeline: Pipeline) -> Filters:
    """Omit the filters by a parent's population, since a correction needs every population."""
    return [step for step in pipeline.filters if not isinstance(step, ParentFilter)]


def extend_pipeline(pipeline: Pipeline, source: Source, n_jobs: int) -> Pipeline:
    """Return a pipeline that corrects the new batches of `source`, as do its parents'."""
    learning_filters = get_learning_filters(pipeline)

    def extend(inner: Pipeline) -> Pipeline:
        columns = cast("FittedColumns", inner.columns)
        steps = cast("tuple[BatchCorrection, ...]", inner.corrections)
        extended = (_add_maps(step, columns, learning_filters, source, n_jobs) for step in steps)
        return replace(inner, corrections=tuple(extended))

    filters = (
        replace(step, pipeline=extend(step.pipeline)) if isinstance(step, ParentFilter) else step
        for step in pipeline.filters
    )
    return replace(extend(pipeline), filters=tuple(filters))


def _add_maps(
    step: BatchCorrection, columns: FittedColumns, filters: Filters, source: Source, n_jobs: int
) -> BatchCorrection:
    """Add a map for each batch of `source` that has none. It depends on that batch alone."""
    assert source.batches is not None
    labels, controls, groups = design = source.batches
    codes = [code for code, name in enumerate(labels.names) if name not in step.maps]
    names = [labels.names[code] for code in codes]
    _require_same_design(step, design, names)
    extras = step.find_extra_columns(columns, source)
    convert = partial(build_correction_rows, columns, step.extra_columns, list(extras))
    read_names = [*columns.bind(source)[0], *extras.values()]
    view = select_learning_rows(source, filters, controls, n_jobs)
    known = {name: code for code, name in enumerate(step.group_names)}
    group_codes = np.array(
        [known.get(n, -1) if known else 0 for n in groups.names] if groups else [0]
    )

    def sample_batch(code: int) -> BatchRows:
        rng = np.random.default_rng(0)
        [batch] = sample_batches(view, read_names, [code], _NEW_BATCH_ROWS, rng, n_jobs)
        batch = _convert_rows(batch, convert, step.n_features)
        is_known = group_codes[batch.groups] >= 0
        if len(is_known) and not is_known.any():
            raise InputError(
                f"The batch {labels.names[code]!r} has none of the protected groups "
                f"{format_list(step.group_names, 8)}, so its effect cannot be estimated."
            )
        return BatchRows(batch.values[is_known], group_codes[batch.groups][is_known])

    batches = list(map(sample_batch, codes))
    _require_enough_rows(names, batches, design)
    maps, fractions = dict(step.maps), dict(step.shared_fractions)
    align = partial(align_new_batch, reference=step.reference)
    absent = [step.n_features + i for i in range(len(step.extra_columns)) if i not in extras]
    for name, (batch_map, fraction) in zip(names, map_chunks(align, batches, n_jobs), strict=True):
        first, offsets, second = maps[name] = batch_map
        first.shifts[absent] = second.shifts[absent] = offsets[:, absent] = 0
        fractions[name] = fraction
    return replace(step, maps=maps, shared_fractions=fractions)


def select_learning_rows(
    source: Source, filters: Filters, controls: RowLabels | None, n_jobs: int
) -> Source:
    """Return the rows that pass `filters` and, if there are `controls`, are among them."""
    if not filters and not controls:
        return source
    reader = BatchReader((), np.asarray, tuple(step.bind(source) for step in filters))
    predicate = partial(_is_learning_row, reader, controls)
    return FilteredSource(source, predicate, get_executor(source, n_jobs))


def _is_learning_row(reader: BatchReader, controls: RowLabels | None, chunk: Chunk) -> np.ndarray:
    rows = range(chunk.start, chunk.start + chunk.n_rows)
    mask = controls.get_codes(chunk.sample, rows) == 1 if controls else np.ones(len(rows), bool)
    return mask & reader.passes_filters(chunk) if reader.filters and mask.any() else mask


def sample_batches(
    source: Source,
    names: Sequence[str],
    codes: Collection[int],
    quota: int,
    rng: np.random.Generator,
    n_jobs: int,
) -> list[BatchRows]:
    """Read up to `quota` rows of each batch in `codes`, in random order, evenly by sample."""
    assert source.batches is not None
    (labels, _, groups), sizes = source.batches, source.count_rows()
    samples = sorted(np.flatnonzero(sizes).tolist(), key=source.samples.__getitem__)
    counts = np.zeros((len(sizes), len(labels.names)), np.int64)
    for sample in samples:
        sample_codes = labels.get_codes(
            sample, range(1 if labels.offsets is None else sizes[sample])
        )
        counts[sample] = np.bincount(sample_codes, minlength=counts.shape[1])
        counts[sample] *= sizes[sample] // len(sample_codes)
    quotas = np.zeros_like(counts)
    for code in codes:
        quotas[samples, code] = allocate_quotas(counts[samples, code], quota)

    def select_rows(sample: int) -> np.ndarray:
        starts = counts[sample].cumsum() - counts[sample]
        rows = np.concatenate(
            [
                starts[code] + rng.choice(counts[sample, code], quotas[sample, code], replace=False)
                for code in np.flatnonzero(quotas[sample])
            ]
        )
        if labels.offsets is not None:
            rows = np.argsort(labels.get_codes(sample, range(sizes[sample])), kind="stable")[rows]
        return np.sort(rows)

    selected = {sample: select_rows(sample) for sample in samples if quotas[sample].any()}
    chunks, offsets = locate_rows(source, selected)
    blocks = get_executor(source, n_jobs).map(partial(_read_rows, names), chunks, offsets)
    parts = sorted(
        zip(chunks, offsets, blocks, strict=True), key=lambda p: source.samples[p[0].sample]
    )
    values = np.concatenate([np.empty((0, len(names)), np.float32), *(p[2] for p in parts)])

    def get_codes(part: RowLabels) -> np.ndarray:
        blocks = [part.get_codes(chunk.sample, chunk.start + rows) for chunk, rows, _ in parts]
        return np.concatenate([np.empty(0, np.int16), *blocks])

    batch_codes = get_codes(labels)
    group_codes = get_codes(groups) if groups else np.zeros_like(batch_codes)
    members = (rng.permutation(np.flatnonzero(batch_codes == code)) for code in codes)
    return [BatchRows(values[rows], group_codes[rows]) for rows in members]


def _read_rows(names: Sequence[str], chunk: Chunk, rows: np.ndarray) -> np.ndarray:
    return chunk.read_matrix(names, rows)


def _select_extra_columns(columns: FittedColumns, source: Source) -> list[str]:
    """Return the state columns, and an instrument's other measurements that the model omits."""
    excluded = set(columns.transformer.names)
    common = set(source.common) - excluded if source.named else set()
    measured = [c.name for c in source.schema if not c.left_out and c.measurement_type != "plain"]
    names = dict.fromkeys([*columns.state_columns, *measured])
    return [name for name in names if name in common and name in columns.transforms][
        :_MAX_EXTRA_COLUMNS
    ]


def _convert_rows(
    batch: BatchRows, convert: Callable[[np.ndarray], np.ndarray], n_features: int
) -> BatchRows:
    """Drop the rows with a missing feature, and fill an extra column's gaps with its own values."""
    values = convert(batch.values)
    is_finite = np.isfinite(values)
    for j in n_features + np.flatnonzero(~is_finite[:, n_features:].all(axis=0)):
        values[~is_finite[:, j], j] = np.resize(
            values[is_finite[:, j], j], (~is_finite[:, j]).sum()
        )
    is_complete = is_finite[:, :n_features].all(axis=1)
    return BatchRows(values[is_complete], batch.groups[is_complete])


def _require_enough_rows(
    names: Sequence[str], batches: list[BatchRows], design: BatchDesign
) -> None:
    counts = {name: len(batch.values) for name, batch in zip(names, batches, strict=True)}
    if design.controls and (empty := [name for name, count in counts.items() if not count]):
        raise InputError(
            f"These batches have no control: {format_list(empty, 12)}. Omit their samples, or "
            "correct from all rows, without controls."
        )
    if small := [f"{name} ({count})" for name, count in counts.items() if count < MIN_BATCH_ROWS]:
        raise InputError(
            f"These batches have fewer than the {MIN_BATCH_ROWS} usable "
            f"{'control ' * bool(design.controls)}rows that a correction needs: "
            f"{format_list(small, 12)}. Omit them, or merge each with a similar batch."
        )


def _require_shared_groups(design: BatchDesign, batches: list[BatchRows]) -> None:
    """Require that common groups link all batches, directly or through other batches."""
    assert design.groups is not None
    memberships = [set(np.unique(batch.groups).tolist()) for batch in batches]
    linked = max(memberships, key=len)
    for _ in design.groups.names:
        linked = linked.union(*(groups for groups in memberships if groups & linked))
    pairs = zip(design.labels.names, memberships, strict=True)
    if isolated := [name for name, groups in pairs if not groups & linked]:
        raise InputError(
            f"The batches coincide with {design.groups.request or 'the protected groups'}: no "
            f"group of {format_list(isolated, 8)} occurs in the other batches, so the two effects "
            "cannot be separated. Measure a control in every batch, and correct from the controls."
        )


def _require_same_design(step: BatchCorrection, design: BatchDesign, names: Sequence[str]) -> None:
    parameters = ("batches", "controls", "groups")
    for parameter, request, part in zip(parameters, step.requests, design, strict=True):
        if request is not None and part is None:
            raise InputError(
                f"The correction was fitted with {parameter}{f' ({request})' * bool(request)}, so "
                f"the batches {format_list(names, 8)} need them too. "
                + "Add that column to the sample sheet. " * bool(request)
                + f"In Python, call add_batches with {parameter}=."
            )
