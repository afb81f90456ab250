"""Describing clusters from a bounded sample, which is collected during a pass over the rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import is_sparse
from somscape._data.adapters.memory import MatrixSource
from somscape._data.batch import RowResults
from somscape._data.sampling import compute_sampling_keys
from somscape._data.schema import EARLIER_RESULT, Column
from somscape._data.source import Chunk, Source
from somscape._parallel.executor import get_executor
from somscape.estimators.atlas.contrasts import contrast_categories, contrast_columns
from somscape.estimators.atlas.description import (
    ClusterDescription,
    ClusterDescriptions,
    ExampleRow,
)
from somscape.estimators.atlas.keywords import find_keywords
from somscape.estimators.atlas.state import AtlasState
from somscape.estimators.preprocessor import Preprocessor
from somscape.preprocessing.names import ColumnFinder
from somscape.preprocessing.pipeline import BatchReader
from somscape.preprocessing.selection import MAX_SUMMARY_COLUMNS

if TYPE_CHECKING:
    import pandas as pd

#: Up to this many rows and values are sampled uniformly, and as many again from small clusters.
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 2**14, 2**22, 512
_MAX_OVERSAMPLING = 8
_MAX_CENTER_ROWS = 512
_TYPICAL_ROW_COUNT, _OUTLIER_ROW_COUNT = 3, 5
_MAX_CATEGORY_COLUMNS, _MAX_CATEGORY_VALUES = 16, 256
_MAX_KEYWORD_CHARACTERS, _MAX_TEXT_CHARACTERS, _MAX_CATEGORY_CHARACTERS = 2000, 300, 80
#: This many consecutively numbered columns are an embedding, even if no reader marked them.
_MIN_NUMBERED_DIMENSIONS = 32
_METADATA_REASONS = (None, "not part of the embedding")


class _SampledRows(NamedTuple):
    sample: np.ndarray
    row: np.ndarray
    cluster: np.ndarray
    novelty: np.ndarray
    is_imputed: np.ndarray
    features: np.ndarray  #: As the model receives them.
    values: np.ndarray  #: Of the described numeric columns, in their own units.
    cells: np.ndarray  #: Of the categories and the text column, as `str` objects.


@dataclass(frozen=True)
class DescriptionSample:
    """The sampled rows of some chunks, and the most novel of all their rows in each cluster."""

    blocks: list[_SampledRows] = field(default_factory=list)
    outliers: list[tuple[int, ExampleRow]] = field(default_factory=list)

    def __add__(self, other: DescriptionSample) -> DescriptionSample:
        ordered = sorted(self.outliers + other.outliers, key=lambda x: (x[0], -x[1].novelty))
        groups = (
            islice(group, _OUTLIER_ROW_COUNT) for _, group in groupby(ordered, lambda x: x[0])
        )
        return DescriptionSample(self.blocks + other.blocks, [x for g in groups for x in g])


class ClusterDescriber:
    """Describes an atlas's clusters in one source. It is small, and can be pickled.

    Parameters
    ----------
    fitted_names : the source's names for the model's columns.
    text : the column from which keywords and texts are taken.

    Attributes
    ----------
    names : the numeric columns that are described.
    dimensions : the fitted columns that are not, since they are an embedding's.
    """

    def __init__(
        self,
        state: AtlasState,
        preprocessor: Preprocessor,
        source: Source,
        fitted_names: Sequence[str],
        text: str | None,
        n_jobs: int | None,
    ) -> None:
        encoder = preprocessor._columns.encoder.bind(source)
        self._text = "" if text is None else find_text_column(source, text)
        self._named = list(
            dict.fromkeys(filter(None, [self._text, *(encoder.names if encoder else ())]))
        )
        has_sparse_values = isinstance(source, MatrixSource) and is_sparse(source.matrix)
        dimensions = find_dimensions(source.schema, fitted_names, source.named)
        self.dimensions = [] if has_sparse_values else dimensions  # Counts of terms or genes.
        self._titles = _select_numeric_columns(preprocessor, source, fitted_names)
        skipped = {*self.dimensions, *self._named}
        self.names = [name for name in self._titles if name not in skipped]
        self._categories = _select_categories(source, self._named, fitted_names, n_jobs)
        self._cell_names = list(dict.fromkeys([*self._categories, *filter(None, [self._text])]))
        self._sample_names = source.samples
        value_count = max(state.index.landmarks.shape[1], len(self.names))
        size = np.clip(_MAX_SAMPLE_VALUES // value_count, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS)
        sizes = np.bincount(state.clusters, state.dendrogram.counts) + 1
        oversampling = np.clip(sizes.mean() / sizes, 1, _MAX_OVERSAMPLING)
        self._rates = np.minimum(oversampling * size / max(source.count_rows().sum(), 1), 1)

    def sample_chunk(
        self,
        chunk: Chunk,
        features: np.ndarray,
        results: RowResults,
        raw: np.ndarray,
        raw_names: Sequence[str],
    ) -> DescriptionSample:
        """Sample a chunk, given its `raw` values of the columns `raw_names`, which include `names`.

        Whether a row is sampled depends on its index, its cluster and its sample's name alone.
        """
        clusters, novelty = results["cluster"], results["novelty"]
        offset = int.from_bytes(self._sample_names[chunk.sample].encode(errors="replace")) % 1009
        keys = compute_sampling_keys(chunk.start + np.arange(chunk.n_rows), offset * 0.5**0.5)
        rows = np.flatnonzero(keys < np.append(self._rates, 0)[clusters])
        novel = np.flatnonzero(novelty > 1)
        novel = novel[np.lexsort([-novelty[novel], clusters[novel]])]
        ranks = np.arange(len(novel)) - np.searchsorted(clusters[novel], clusters[novel])
        novel = novel[ranks < _OUTLIER_ROW_COUNT]
        cells = _read_cells(chunk, self._cell_names, np.r_[rows, novel])
        indices = {name: index for index, name in enumerate(raw_names)}
        block = _SampledRows(
            np.full(len(rows), chunk.sample),
            chunk.start + rows,
            clusters[rows].astype(np.intp),
            novelty[rows],
            results["n_missing"][rows] > 0 if "n_missing" in results else np.zeros(len(rows), bool),
            features[rows],
            raw[rows][:, [indices[name] for name in self.names]],
            cells[: len(rows)],
        )
        texts = map(_shorten_text, self._get_texts(cells[len(rows) :]))
        outliers = [
            (
                int(clusters[row]),
                ExampleRow(chunk.sample, chunk.start + row, float(novelty[row]), t),
            )
            for row, t in zip(novel.tolist(), texts, strict=True)
        ]
        return DescriptionSample([block] if len(rows) else [], outliers)

    def _get_texts(self, cells: np.ndarray) -> list[str]:
        if not self._text:
            return [""] * len(cells)
        return cells[:, self._cell_names.index(self._text)].tolist()

    def describe(self, samples: Iterable[DescriptionSample]) -> ClusterDescriptions:
        """Combine the samples of every chunk."""
        total, n_clusters = sum(samples, DescriptionSample()), len(self._rates)
        described = [ClusterDescription([], [], [], [], []) for _ in range(n_clusters)]
        if total.blocks:
            blocks = sorted(total.blocks, key=lambda block: self._sample_names[block.sample[0]])
            rows = _SampledRows(*map(np.concatenate, zip(*blocks, strict=True)))
            described = self._describe_rows(rows)
        for cluster, outlier in total.outliers:
            described[cluster].outlier_rows.append(outlier)
        return ClusterDescriptions(described, self._text, self._named, self.dimensions)

    def _describe_rows(self, rows: _SampledRows) -> list[ClusterDescription]:
        n_clusters, texts = len(self._rates), self._get_texts(rows.cells)
        groups = rows.cluster, 1 / self._rates[rows.cluster], n_clusters
        columns = contrast_columns(rows.values, [self._titles[n] for n in self.names], *groups)
        cells = dict(zip(self._categories, rows.cells.T.tolist(), strict=False))
        categories = [
            [c._replace(value=_shorten_text(c.value, _MAX_CATEGORY_CHARACTERS)) for c in contrasts]
            for contrasts in contrast_categories(cells, *groups)
        ]
        keywords = find_keywords(texts, *groups) if self._text else [[] for _ in columns]
        text_array = np.array(texts, object)
        typical = [_find_typical_rows(rows, cluster, text_array) for cluster in range(n_clusters)]
        fields = zip(columns, categories, keywords, typical, strict=True)
        return [ClusterDescription(*each, outlier_rows=[]) for each in fields]


def find_text_column(source: Source, query: str) -> str:
    """Return the name of the text column that `query` selects."""
    if not isinstance(query, str):
        raise InputError(f"text must be the name of a column; got a {type(query).__name__}.")
    finder = ColumnFinder(source.schema)
    if (column := finder.find_by_name(query)) is None:
        raise InputError(f"text: {finder.build_unknown_error(query)}")
    if column.numeric:
        raise InputError(f"text must name a column of text, but {column.name!r} holds numbers.")
    return column.name


def find_dimensions(schema: Sequence[Column], names: Sequence[str], named: bool) -> list[str]:
    """Return those of the columns `names` that are an embedding's numbered dimensions."""
    marked = {c.name for c in schema if c.measurement_type == "embedding" and named}
    groups: dict[str, dict[int, str]] = {}
    for name in names:
        prefix = name.rstrip("0123456789")
        if 0 < len(name) - len(prefix) < 10:
            groups.setdefault(prefix, {})[int(name[len(prefix) :])] = name
    return [
        name
        for group in groups.values()
        if (len(group) >= _MIN_NUMBERED_DIMENSIONS and max(group) - min(group) < len(group))
        or (len(groups) == 1 and len(group) == len(names) and marked.issuperset(names))
        for name in group.values()
    ]


def _select_numeric_columns(
    preprocessor: Preprocessor, source: Source, fitted_names: Sequence[str]
) -> dict[str, str]:
    """Return the titles of the fitted columns, the state markers and an embedding's metadata."""
    model_names = dict(zip(fitted_names, preprocessor.columns_, strict=True))
    reasons = {column.name: column.left_out for column in source.schema}
    titles, names = preprocessor.titles_, source.common
    if preprocessor._columns.encoder.reduction:
        others = [n for n in names if n not in model_names and reasons[n] != EARLIER_RESULT]
        leading = [fitted_names[index] for index in preprocessor._columns.summary_indices]
        names = [*leading, *others[:MAX_SUMMARY_COLUMNS]]
    return {
        name: titles.get(model_names.get(name, name), name)
        for name in names
        if name in model_names
        or name in preprocessor.state_columns_
        or reasons[name] in _METADATA_REASONS
    }


def _select_categories(
    source: Source, named: Sequence[str], fitted_names: Sequence[str], n_jobs: int | None
) -> list[str]:
    """Return the `named` columns, and the columns of text or labels that have few values."""
    candidates = [
        column.name
        for column in source.schema
        if column.left_out not in (EARLIER_RESULT, "date")
        and (not column.numeric or (column.left_out == "label" and column.name not in fitted_names))
        and column.name not in named
    ][: 4 * _MAX_CATEGORY_COLUMNS]
    if not candidates or not (chunks := source.get_chunks()):
        return list(named)
    count_values = partial(_count_distinct_values, candidates)
    [counts] = get_executor(source, n_jobs).map(count_values, chunks[:1])
    selected = [n for n, c in zip(candidates, counts, strict=True) if c <= _MAX_CATEGORY_VALUES]
    return [*named, *selected[:_MAX_CATEGORY_COLUMNS]]


def _count_distinct_values(names: Sequence[str], chunk: Chunk) -> list[int]:
    cells = _read_cells(chunk, names, np.arange(min(chunk.n_rows, 8 * _MAX_CATEGORY_VALUES)))
    return [len(set(column)) for column in cells.T]


def _read_cells(chunk: Chunk, names: Sequence[str], rows: np.ndarray) -> np.ndarray:
    """Return the start of the cells at `rows` of the columns `names`, as `str` objects."""
    cells = np.empty((len(rows), len(names)), object)
    if cells.size:
        from somscape._data.arrow import to_strings

        for index, column in enumerate(chunk.read_table(names)):
            texts = to_strings(column.take(rows)).to_pylist()
            cells[:, index] = [text[:_MAX_KEYWORD_CHARACTERS] for text in texts]
    return cells


def _shorten_text(text: str, limit: int = _MAX_TEXT_CHARACTERS) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _find_typical_rows(rows: _SampledRows, cluster: int, texts: np.ndarray) -> list[ExampleRow]:
    """Return the distinct members that are nearest to the cluster's median in the model's space."""
    members = np.flatnonzero(rows.cluster == cluster)
    if not len(members):
        return []
    # Rows with a text are preferred, and so are complete ones: imputation makes a row more central.
    for is_preferred in (texts != "", ~rows.is_imputed):
        if 4 * np.count_nonzero(is_preferred[members]) >= len(members):
            members = members[is_preferred[members]]
    features = rows.features[members]
    center = np.median(features[:: len(features) // _MAX_CENTER_ROWS + 1], axis=0)
    distances = np.square(features - center, dtype=np.float64).sum(axis=1)
    examples: dict[bytes, ExampleRow] = {}
    for index in members[np.argsort(distances, kind="stable")[: 32 * _TYPICAL_ROW_COUNT]]:
        text, novelty = _shorten_text(texts[index]), float(rows.novelty[index])
        example = ExampleRow(int(rows.sample[index]), int(rows.row[index]), novelty, text)
        examples.setdefault(rows.features[index].tobytes(), example)
        if len(examples) == _TYPICAL_ROW_COUNT:
            break
    return list(examples.values())


def describe_source(
    state: AtlasState,
    preprocessor: Preprocessor,
    reader: BatchReader,
    source: Source,
    text: str | None,
    n_jobs: int | None,
) -> pd.DataFrame:
    """See `Atlas.describe_clusters`."""
    import pandas as pd

    describer = ClusterDescriber(state, preprocessor, source, reader.names, text, n_jobs)
    sizes, sample = np.zeros(len(state.cluster_names), np.int64), DescriptionSample()
    process = partial(_process_chunk, state, reader, describer, n_jobs)
    for counts, part in get_executor(source, n_jobs).map(process, source.get_chunks()):
        sizes, sample = sizes + counts, sample + part
    descriptions = describer.describe([sample])
    table: dict[str, object] = {"population": state.cluster_names} if state.names else {}
    table |= {"size": sizes, "share": sizes / max(sizes.sum(), 1)}
    table |= descriptions.format_contrasts()
    if text is not None:
        table["keywords"] = [cluster.keywords for cluster in descriptions.clusters]
    examples = {
        "typical": [cluster.typical_rows for cluster in descriptions.clusters],
        "outlier": [cluster.outlier_rows for cluster in descriptions.clusters],
    }
    for prefix, lists in examples.items():
        indices = iter(_find_input_indices(source, [row for rows in lists for row in rows]))
        table[f"{prefix}_rows"] = [list(islice(indices, len(rows))) for rows in lists]
        if text is not None:
            table[f"{prefix}_texts"] = [[row.text for row in rows] for rows in lists]
    return pd.DataFrame(table).rename_axis("cluster")


def _find_input_indices(source: Source, examples: Sequence[ExampleRow]) -> list[int]:
    """Return the index of each of the distinct `examples` among the rows of the user's input."""
    offsets = np.r_[0, source.count_rows().cumsum()]
    numbers = np.zeros(offsets[-1], np.uint16)  # Pages that stay zero take no memory.
    numbers[[offsets[row.sample] + row.row for row in examples]] = range(1, len(examples) + 1)
    numbers = source.restore_row_order(numbers)
    indices = np.flatnonzero(numbers)
    return indices[np.argsort(numbers[indices])].tolist()


def _process_chunk(
    state: AtlasState,
    reader: BatchReader,
    describer: ClusterDescriber,
    n_jobs: int | None,
    chunk: Chunk,
) -> tuple[np.ndarray, DescriptionSample]:
    """Return the size of each cluster in `chunk`, and the chunk's sample."""
    names = list(dict.fromkeys([*reader.names, *describer.names]))
    raw = chunk.read_matrix(names)
    batch = reader.read(chunk, raw[:, : len(reader.names)])
    results = batch.apply(lambda rows: state.assign_rows(rows, n_jobs))
    counts = np.bincount(results["cluster"] + 1, minlength=len(state.cluster_names) + 1)[1:]
    return counts, describer.sample_chunk(chunk, batch.values, results, raw, names)
