"""Fitting an atlas's classifier to a column of labels, to gates or to a marker table."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from somscape._base.errors import InputError
from somscape._base.formatting import format_count, format_list
from somscape._data.batch import Exclusion
from somscape._data.results import UNASSIGNED
from somscape._data.source import Chunk, Source
from somscape._parallel.executor import get_executor
from somscape.estimators.atlas.classifier import RowClassifier
from somscape.estimators.atlas.classifier_training import train_classifier
from somscape.estimators.atlas.marker_model import assign_populations
from somscape.estimators.atlas.marker_table import MarkerTable
from somscape.estimators.atlas.state import parse_population_name
from somscape.gating.gate_set import GateEvaluator, GateSet
from somscape.landmarks.index import LandmarkIndex
from somscape.preprocessing.names import ColumnFinder
from somscape.preprocessing.pipeline import BatchReader

logger = logging.getLogger("somscape")

MAX_POPULATIONS = 256
MARKER_SAMPLE_ROWS = 2**16
#: The training sample has at most this many rows of each class, and this many values in all.
_MAX_CLASS_ROWS, _MAX_VALUES = 2**15, 2**24

#: A column's name, one label for each row, or gates.
type Labels = str | ArrayLike | GateSet
#: Returns the label of each row of a chunk. It is picklable.
type LabelReader = Callable[[Chunk], pd.Series]


class _ClassSample(NamedTuple):
    """The rows of a class that have the lowest random `keys`, of the `size` rows seen."""

    rows: np.ndarray
    keys: np.ndarray
    size: int

    def merge(self, other: _ClassSample) -> _ClassSample:
        rows, keys = np.vstack([self.rows, other.rows]), np.r_[self.keys, other.keys]
        return _ClassSample(rows, keys, self.size + other.size)

    def limit(self, count: int) -> _ClassSample:
        kept = np.argsort(self.keys, kind="stable")[:count]
        return _ClassSample(self.rows[kept], self.keys[kept], self.size)


def _open_labels(source: Source, reader: BatchReader, labels: Labels) -> tuple[LabelReader, str]:
    """Return the reader of `labels`, and a description of them."""
    if isinstance(labels, GateSet):
        evaluator = labels.bind(source)
        evaluator.log_notes()
        return partial(_read_gate_labels, evaluator, _name_gates(labels)), "the gates"
    if isinstance(labels, str):
        finder = ColumnFinder(source.schema)
        if (column := finder.find_by_name(labels)) is None:
            raise finder.build_unknown_error(labels)
        if column.name in reader.names:
            raise InputError(
                f"The labels, {column.name!r}, are one of the columns that the atlas was fitted "
                "to. Exclude that column, and fit again."
            )
        return partial(_read_label_column, column.name), f"the column {column.name!r}"
    sizes, index = source.count_rows(), source.get_row_labels()
    if np.shape(labels) != (sizes.sum(),):
        raise InputError(
            f"labels must be a column's name, or one label for each of the {sizes.sum():,} rows; "
            f"got shape {np.shape(labels)}."
        )
    series = pd.Series(labels)
    is_indexed = isinstance(labels, pd.Series) and index is not None and labels.index.is_unique
    if is_indexed and index is not None and index.isin(series.index).all():
        series = series.reindex(index)
    input_rows = np.argsort(source.restore_row_order(np.arange(sizes.sum())), kind="stable")
    return partial(_slice_labels, series.iloc[input_rows], sizes.cumsum() - sizes), "labeled rows"


def _name_gates(gates: GateSet) -> dict[str, str]:
    """Return each gate's population, the deepest first: its path below the shared ancestors."""
    paths = sorted(gates.paths, key=lambda path: -path.count("/"))
    leaves = [path for path in paths if not any(p.startswith(f"{path}/") for p in paths)]
    shared = [path for path in paths if all(leaf.startswith(f"{path}/") for leaf in leaves)]
    prefix = f"{shared[0]}/" if shared else ""
    return {path: path.removeprefix(prefix) for path in paths if path not in shared}


def _read_gate_labels(evaluator: GateEvaluator, names: dict[str, str], chunk: Chunk) -> pd.Series:
    masks, codes = evaluator.evaluate(chunk), np.full(chunk.n_rows, len(names))
    for code, path in reversed(list(enumerate(names))):
        codes[masks.get(path, slice(0))] = code
    categories = pd.Categorical([*names.values(), UNASSIGNED])
    return pd.Series(categories.take(codes))


def _read_label_column(name: str, chunk: Chunk) -> pd.Series:
    return chunk.read_table([name]).column(0).to_pandas()


def _slice_labels(labels: pd.Series, sample_offsets: np.ndarray, chunk: Chunk) -> pd.Series:
    start = sample_offsets[chunk.sample] + chunk.start
    return labels.iloc[start : start + chunk.n_rows]


def _format_label(label: object) -> str:
    """Return a label's population; empty for an unlabeled row, which scikit-learn marks by -1."""
    if isinstance(label, float | np.floating) and label.is_integer():
        label = int(label)
    name = parse_population_name(label.decode() if isinstance(label, bytes) else str(label))
    return "" if name == "-1" else UNASSIGNED if name.casefold() == UNASSIGNED else name


def _check_population_count(names: Iterable[object]) -> None:
    if len(texts := list(map(str, names))) > MAX_POPULATIONS:
        raise InputError(
            f"There may be at most {MAX_POPULATIONS} populations, but there are more: "
            f"{', '.join(texts[:4])}..."
        )


def _sample_chunk(
    reader: BatchReader, read_labels: LabelReader, seed: int, chunk: Chunk
) -> dict[str, _ClassSample]:
    codes, labels = pd.factorize(read_labels(chunk))
    _check_population_count(labels)
    batch = reader.read(chunk)
    codes[batch.exclusion != Exclusion.INCLUDED] = -1
    keys = np.random.default_rng([seed, chunk.sample, chunk.start]).random(chunk.n_rows)
    names = np.array(list(map(_format_label, labels)), object)
    samples = {}
    for name in filter(None, dict.fromkeys(names)):
        if len(rows := np.flatnonzero(np.r_[names == name, False][codes])):
            samples[name] = _ClassSample(batch.values[rows], keys[rows], len(rows))
    return samples


def fit_to_labels(
    source: Source,
    reader: BatchReader,
    labels: Labels,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> RowClassifier:
    """Train on a sample of each label's rows, drawn in one pass."""
    read_labels, origin = _open_labels(source, reader, labels)
    sample_chunk = partial(_sample_chunk, reader, read_labels, int(rng.integers(2**63)))
    samples: dict[str, _ClassSample] = {}
    for chunk_samples in get_executor(source, n_jobs).map(sample_chunk, source.get_chunks()):
        for name, sample in chunk_samples.items():
            samples[name] = samples[name].merge(sample) if name in samples else sample
        _check_population_count(samples)
        limit = min(_MAX_CLASS_ROWS, _MAX_VALUES // (len(reader.names) * len(samples) or 1) + 1)
        samples |= {name: s.limit(limit) for name, s in samples.items() if len(s.keys) > 2 * limit}
    if not samples.keys() - {UNASSIGNED}:
        raise InputError(f"No row that the atlas can map has a population in {origin}.")
    names = sorted(samples, key=lambda name: (name == UNASSIGNED, -samples[name].size, name))
    blocks = [samples[name].limit(limit).rows for name in names]
    rows, classes = np.vstack(blocks), np.arange(len(names)).repeat(list(map(len, blocks)))
    sizes = np.array([samples[name].size for name in names])
    classifier = train_classifier(rows, classes, names, sizes, rng)
    is_correct = classifier.predict(rows, n_jobs)[0] == classes
    recalls = np.bincount(classes, is_correct) / np.bincount(classes)
    description = (
        f"Rows were named by a neural network with one hidden layer, trained on {origin} "
        f"({format_count(len(rows), 'row')}); it reproduces "
        f"{np.average(recalls, weights=sizes):.1%} of those labels"
    )
    if missed := [name for name, recall in zip(names, recalls, strict=True) if recall < 0.5]:
        description += f", but under half of those of {format_list(missed, 8)}"
    logger.log(logging.WARNING if missed else logging.INFO, f"{description}.")
    return replace(classifier, description=f"{description}.")


def fit_to_markers(
    rows: np.ndarray, index: LandmarkIndex, table: MarkerTable, rng: np.random.Generator
) -> RowClassifier:
    """Assign preprocessed `rows` by the table, and train on those assignments."""
    _check_population_count(table.names)
    landmarks = index.landmarks[index.find_nearest(rows, 1)[0][:, 0]]
    values, landmark_values = rows[:, table.columns], landmarks[:, table.columns]
    probabilities = assign_populations(values, landmark_values, table.signs)
    # Labels drawn from the probabilities teach the classifier their uncertainty.
    definitions = (probabilities.cumsum(axis=1) <= rng.random((len(rows), 1))).sum(axis=1)
    drawn, classes, sizes = np.unique(definitions, return_inverse=True, return_counts=True)
    names = [[*table.names, UNASSIGNED][definition] for definition in drawn]
    if names == [UNASSIGNED]:
        raise InputError("No row matches any population of the marker table.")
    description = (
        f"Rows were named from a table of {format_count(len(set(table.names)), 'population')} by "
        f"{format_count(len(table.columns), 'marker')}: thresholds refined by a Gaussian mixture "
        "labeled a sample, on which a neural network with one hidden layer was trained."
    )
    if absent := [name for name in dict.fromkeys(table.names) if name not in names]:
        description += f" No rows matched {format_list(absent, 8)}."
        logger.warning("No rows matched %s.", format_list(absent))
    return replace(train_classifier(rows, classes, names, sizes, rng), description=description)
