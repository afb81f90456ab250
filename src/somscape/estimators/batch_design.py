"""Parsing `batches`, `controls` and `groups` into the labels that a source carries."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name
from somscape._data.batch_labels import BatchDesign, RowLabels
from somscape._data.source import Chunk, Source
from somscape._parallel.executor import get_executor
from somscape.io.dataset import Dataset

#: A column's name, a mapping by sample name, or a sequence with a value for each sample or row.
type BatchLabels = Any

MAX_BATCHES, MAX_GROUPS = 1000, 32
_MISSING_LABELS = frozenset(("", "None", "NA", "N/A", "n/a", "NaN", "nan", "<NA>", "NaT", "#N/A"))


def attach_batches[S: Source](
    source: S,
    batches: BatchLabels,
    controls: BatchLabels = None,
    groups: BatchLabels = None,
    sheet: Mapping[str, list[str]] | None = None,
) -> S:
    """Return a copy of `source` with `batches` set. A column that gives labels is no feature.

    `sheet` replaces the sample sheet of a `Dataset` while columns are looked up.
    """
    original, source = source, copy.copy(source)
    if sheet is not None and isinstance(source, Dataset):
        source.sample_sheet = dict(sheet)
    design = BatchDesign(
        _parse_labels(source, batches, "batches", MAX_BATCHES),
        None if controls is None else _parse_controls(source, controls),
        None if groups is None else _parse_labels(source, groups, "groups", MAX_GROUPS),
    )
    keys = {_fold(labels.request.partition("=")[0]) for labels in design if labels} - {""}
    source = copy.copy(original)
    source.batches = design
    source.schema = tuple(
        replace(column, left_out="describes the batches")
        if _fold(column.name) in keys and not column.left_out
        else column
        for column in source.schema
    )
    return source


def has_label_column(source: Source, name: str, headers: Iterable[str] = ()) -> bool:
    names = [*headers, *_get_sheet(source), *(column.name for column in source.schema)]
    return _find_name(names, name) is not None


def _fold(text: str) -> str:
    return " ".join(normalize_name(text, keep_separators=True).split())


def _find_name(names: Sequence[str], name: str) -> str | None:
    return name if name in names else next((n for n in names if _fold(n) == _fold(name)), None)


def _get_sheet(source: Source) -> Mapping[str, Sequence[str]]:
    return source.sample_sheet if isinstance(source, Dataset) else {}


def _parse_controls(source: Source, controls: BatchLabels) -> RowLabels:
    if isinstance(controls, str):
        column, separator, value = controls.partition("=")
        if not separator:
            raise InputError(f"controls must be COLUMN=VALUE, as in role=anchor; got {controls!r}.")
        labels = _read_labels(source, column.strip(), "controls", MAX_BATCHES)
        is_control = [_fold(name) == _fold(value) for name in labels.names]
        if not any(is_control):
            raise InputError(
                f"controls: the column {labels.request!r} has no value {value!r}, but "
                f"{format_list(labels.names, 8)}."
            )
    else:
        labels = _read_labels(source, controls, "controls", MAX_BATCHES)
        if not set(labels.names) <= {"False", "True", "0", "1"}:
            raise InputError(f"controls must be booleans; got {format_list(labels.names, 4)}.")
        is_control = [name in ("True", "1") for name in labels.names]
    codes = np.array(is_control, np.int8)[labels.codes]
    return RowLabels(
        ("False", "True"), codes, labels.offsets, (isinstance(controls, str) and controls) or ""
    )


def _parse_labels(source: Source, values: BatchLabels, parameter: str, limit: int) -> RowLabels:
    labels = _read_labels(source, values, parameter, limit)
    title = f"The column {labels.request!r}" if labels.request else parameter
    if "" in labels.names:
        indices = np.flatnonzero(labels.codes == labels.names.index(""))
        subject = f"{len(indices):,} of {len(labels.codes):,} rows"
        if labels.offsets is None:
            subject = format_list([source.samples[index] for index in indices], 8)
        raise InputError(f"{title} has no value for {subject}. Batch correction needs them all.")
    spellings: dict[str, str] = {}
    for name in labels.names:
        if (first := spellings.setdefault(_fold(name), name)) != name:
            raise InputError(
                f"{title} has both {first!r} and {name!r}. Spell them alike if they are the same, "
                "else make them differ by more than case or spacing."
            )
    return labels


def _read_labels(source: Source, values: BatchLabels, parameter: str, limit: int) -> RowLabels:
    """Return labels with sorted names, in which a missing value has the name ""."""
    if isinstance(values, RowLabels):
        return values
    row_counts, request = source.count_rows(), ""
    offsets: np.ndarray | None = row_counts.cumsum() - row_counts
    if isinstance(values, str):
        sheet, columns = _get_sheet(source), [column.name for column in source.schema]
        if not (request := _find_name(list(sheet), values) or _find_name(columns, values) or ""):
            raise InputError(
                f"{parameter}: there is no column {values!r} in the data"
                + (
                    f", nor in the sample sheet, which has {format_list(list(sheet))}."
                    if sheet
                    else ", and no sample sheet. Add --samples SHEET.csv with that column."
                )
            )
        if request in sheet:
            parts, offsets = [_factorize(sheet[request])], None
        else:
            read = partial(_factorize_chunk, request)
            parts = list(get_executor(source, -1).map(read, source.get_chunks()))
    else:
        values = _order_by_sample(source, values, parameter)
        if np.ndim(values) != 1 or len(values) not in (len(row_counts), row_counts.sum()):
            raise InputError(
                f"{parameter} must have a value for each of the {row_counts.sum():,} rows"
                + f", or each of the {len(row_counts)} samples" * (len(row_counts) > 1)
                + f"; got the shape {np.shape(values)}."
            )
        texts, codes = _factorize(values)
        if len(codes) != row_counts.sum():
            offsets = None
        elif len(row_counts) > 1:
            codes[source.restore_row_order(np.arange(len(codes)))] = codes.copy()
        parts = [(texts, codes)]
    names = sorted({text for texts, _ in parts for text in texts})
    if len(names) > limit:
        raise InputError(f"{parameter} has {len(names):,} distinct values; the limit is {limit:,}.")
    blocks = [np.searchsorted(names, texts).astype(np.int16)[codes] for texts, codes in parts]
    return RowLabels(
        tuple(names), np.concatenate([np.empty(0, np.int16), *blocks]), offsets, request
    )


def _order_by_sample(source: Source, values: BatchLabels, parameter: str) -> BatchLabels:
    """Turn a mapping, or a Series indexed by sample names, into a list in the samples' order."""
    import pandas as pd

    if isinstance(values, pd.Series) and len(source.samples) > 1 and source.samples[0] in values:
        values = values.to_dict()
    if not isinstance(values, Mapping):
        return values
    by_name = {str(key): value for key, value in values.items()}
    if missing := [sample for sample in source.samples if sample not in by_name]:
        raise InputError(f"{parameter} has no entry for the samples {format_list(missing, 5)}.")
    return [by_name[sample] for sample in source.samples]


def _factorize_chunk(name: str, chunk: Chunk) -> tuple[list[str], np.ndarray]:
    return _factorize(chunk.read_table([name])[0].to_pandas())


def _factorize(values: BatchLabels) -> tuple[list[str], np.ndarray]:
    """Return the text of each distinct value, and each value's index. 1.0 and "1" are alike."""
    if isinstance(values, list | tuple):  # A sheet's cells, for which pandas need not load.
        indices: dict[object, int] = {}
        codes = np.array([indices.setdefault(value, len(indices)) for value in values], np.int64)
        distinct = list(indices)
    else:
        import pandas as pd

        values = values if isinstance(values, pd.Series | pd.Categorical) else np.asarray(values)
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
    texts = [
        str(int(v) if isinstance(v, float | np.floating) and float(v).is_integer() else v).strip()
        for v in distinct
    ]
    return ["" if text in _MISSING_LABELS else text for text in texts], codes
