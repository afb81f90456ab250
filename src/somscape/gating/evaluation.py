"""Evaluating one sample's gates on its chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._compute.cpu.mixing import mix_columns
from somscape._data.markers import match_schemas
from somscape._data.schema import Column
from somscape._data.source import Chunk, FilteredChunk, Source
from somscape.gating.shapes import Axis, Boolean, Compensation, Rectangle
from somscape.gating.tree import Gate
from somscape.io.dataset import SampleChunk
from somscape.io.fcs.reader import FcsReader
from somscape.io.fcs.spillover import Spillover, parse_spillover
from somscape.io.fcs.text import parse_number
from somscape.io.protocols import SampleReader
from somscape.io.split import SplitReader
from somscape.preprocessing.names import format_full_name

#: FlowJo's prefix for a compensated channel, which its exports retain.
COMPENSATED_PREFIX = "Comp-"


class UnusableGateError(InputError):
    """A sample lacks what the gate `path` needs."""

    path: str


class _Input(NamedTuple):
    """Columns that are read together.

    Attributes
    ----------
    reader : reads `names` in place of the chunk's own reader, with another compensation.
    unmixing : the matrix that turns the columns `names` into dyes.
    """

    names: list[str]
    reader: FcsReader | None = None
    unmixing: np.ndarray | None = None

    def read_columns(self, chunk: Chunk) -> np.ndarray:
        if self.reader is None:
            values = chunk.read_matrix(self.names)
        else:
            values = _read_with(self.reader, chunk, self.names, None)
        if self.unmixing is not None:
            values = mix_columns(values, self.unmixing)
        return np.ascontiguousarray(values.T)


#: The index of an `_Input`, and that of a column among its results.
type _ColumnIndex = tuple[int, int]


@dataclass(frozen=True)
class SampleEvaluator:
    """Gates that are bound to the columns of one sample. It is picklable.

    Attributes
    ----------
    gates : each comes after its dependencies.
    columns : for each axis, its column and any denominator.
    """

    gates: Sequence[Gate]
    inputs: Sequence[_Input]
    columns: Mapping[Axis, list[_ColumnIndex]]
    time_step: float

    def evaluate(self, chunk: Chunk) -> dict[str, np.ndarray]:
        """Return the mask of each gate's rows, by path."""
        tables = [group.read_columns(chunk) for group in self.inputs]
        masks = {"": np.ones(chunk.n_rows, bool)}
        with np.errstate(all="ignore"):
            values = {axis: self._compute_values(axis, tables) for axis in self.columns}
            for gate in self.gates:
                shape, parent = gate.shape, masks[gate.parent]
                if isinstance(shape, Boolean):
                    combine = np.logical_and if shape.operator == "and" else np.logical_or
                    mask = combine.reduce([masks[path] ^ flag for path, flag in shape.operands])
                elif isinstance(shape, Rectangle):  # Comparing all rows costs less than selecting.
                    mask = shape.contains([values[axis] for axis in shape.axes])
                else:
                    rows, mask = np.flatnonzero(parent), np.zeros(chunk.n_rows, bool)
                    mask[rows] = shape.contains([values[axis][rows] for axis in shape.axes])
                masks[gate.path] = (~mask if gate.inverted else mask) & parent
        del masks[""]
        return masks

    def _compute_values(self, axis: Axis, tables: Sequence[np.ndarray]) -> np.ndarray:
        values, *others = (tables[group][index] for group, index in self.columns[axis])
        if axis.gain != 1:
            values = values * np.float64(axis.gain or self.time_step)
        if ratio := axis.ratio:
            values = ratio.a * (values - np.float64(ratio.b)) / (others[0] - np.float64(ratio.c))
        return np.clip(values, *np.array(axis.limits)) if axis.limits else values


def get_sample_reader(chunk: Chunk) -> SampleReader | None:
    """Return the reader of a chunk's sample, if it came from `read`."""
    if isinstance(chunk, FilteredChunk):
        return get_sample_reader(chunk.parent)
    return chunk.part if isinstance(chunk, SampleChunk) else None


def bind_sample(
    gates: Sequence[Gate], source: Source, reader: SampleReader | None, sample: str
) -> SampleEvaluator:
    """Find the columns of `gates` in `source`, or in its sample's FCS file."""
    fcs = reader if isinstance(reader, FcsReader) else None
    is_split_fcs = isinstance(reader, SplitReader) and isinstance(reader.table.reader, FcsReader)
    inputs: dict[object, _Input] = {}

    def locate_column(axis: Axis, name: str, marker: str | None) -> _ColumnIndex:
        mode = axis.compensation
        if is_split_fcs and isinstance(mode, Compensation):
            raise InputError("its own compensation cannot be used with sample_column.")
        if fcs is None or mode == "source":
            group = inputs.setdefault(key := "source", _Input([]))
            name = _find_column(source.schema, name, marker, mode != "none")
        elif isinstance(mode, Compensation) and not _is_exported(fcs, name):
            if mode not in inputs:
                names = [_find_column(fcs.schema, detector) for detector in mode.detectors]
                inputs[mode] = _Input(names, _with_spillover(fcs, None), mode.inverse)
            return list(inputs).index(mode), mode.dyes.index(name)
        else:
            key = "file" if mode == "file" and not _is_exported(fcs, name) else "none"
            if key not in inputs:
                spillover = _get_own_spillover(fcs, source) if key == "file" else None
                inputs[key] = _Input([], _with_spillover(fcs, spillover))
            group, name = inputs[key], _find_column(fcs.schema, name, marker, mode != "none")
        if name not in group.names:
            group.names.append(name)
        return list(inputs).index(key), group.names.index(name)

    columns: dict[Axis, list[_ColumnIndex]] = {}
    for gate in gates:
        try:
            for axis in gate.shape.axes:
                if axis not in columns:
                    columns[axis] = [locate_column(axis, axis.name, axis.marker)]
                    if axis.ratio:
                        columns[axis].append(locate_column(axis, axis.ratio.denominator, None))
        except InputError as error:
            unusable = UnusableGateError(f"The gate {gate.path!r} does not fit {sample!r}: {error}")
            unusable.path = gate.path
            raise unusable from None
    time_step = parse_number(fcs.keywords.get_text("$TIMESTEP")) if fcs else None
    return SampleEvaluator(gates, list(inputs.values()), columns, time_step or 1.0)


def _find_column(
    schema: Sequence[Column], name: str, marker: str | None = None, is_compensated: bool = False
) -> str:
    numeric = [column for column in schema if column.numeric]
    for candidate in [COMPENSATED_PREFIX + name] * is_compensated + [name]:
        # By marker, the prefixed name would match the uncompensated column too.
        expected = Column(candidate, marker if candidate == name else None)
        matches = match_schemas([expected], numeric)
        if matches.conflicts:
            raise InputError(f"its {name} measures {matches.columns[name].marker}, not {marker}.")
        if matches.columns:
            return matches.columns[candidate].name
    columns = format_list(list(map(format_full_name, numeric)), 12)
    raise InputError(f"it has no numeric column {name!r}. It has: {columns}.")


def _is_exported(fcs: FcsReader, name: str) -> bool:
    """Return whether the file stores the compensated values of the channel `name`."""
    return bool(match_schemas([Column(COMPENSATED_PREFIX + name)], fcs.schema).columns)


def _get_own_spillover(fcs: FcsReader, source: Source) -> Spillover | None:
    if not source.options.keys() & {"raw", "compensation"}:
        return fcs.spillover  # It spares the channels that are compensated already.
    channels = [column.name for column in fcs.schema]
    spillover = parse_spillover(fcs.keywords, channels)
    return spillover and spillover.select_channels([name in channels for name in spillover.names])


def _with_spillover(fcs: FcsReader, spillover: Spillover | None) -> FcsReader:
    return replace(fcs, raw=False, spillover=spillover)


def _read_with(
    reader: FcsReader, chunk: Chunk, names: Sequence[str], rows: np.ndarray | None
) -> np.ndarray:
    if isinstance(chunk, FilteredChunk):
        selected = chunk.get_parent_rows()
        return _read_with(reader, chunk.parent, names, selected if rows is None else selected[rows])
    return reader.read_matrix(chunk.start, chunk.start + chunk.n_rows, names, rows)
