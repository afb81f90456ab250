"""The one pass over all rows, which computes their results and aggregates a `StudySummary`.

`map_chunk` and `reduce_partition` run on any thread or machine. `merge_partitions` then combines
their results in order.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from somscape._compute.blas import single_threaded_blas
from somscape._data.batch import Batch, RowResults, count_exclusions
from somscape._data.matrices import take_columns
from somscape._data.results import AXES
from somscape._data.sampling import allocate_quotas, compute_sampling_keys
from somscape._data.schema import EARLIER_RESULT
from somscape._data.source import Chunk, Source
from somscape._parallel.executor import PARTITION_ROWS, get_reduction_executor, make_partitions
from somscape.centroid.features import LandmarkFeatures, SampleSummary, select_dictionary
from somscape.comparison.populations import Populations
from somscape.comparison.quantiles import GroupedQuantileSketch, OffsetSums, split_groups
from somscape.comparison.summary import PlotSample, RowPopulations, StudySummary, SummaryColumns
from somscape.estimators.atlas.describer import ClusterDescriber, DescriptionSample
from somscape.estimators.atlas.estimator import Atlas
from somscape.estimators.atlas.parent import get_parent_names
from somscape.estimators.novelty_scorer import NoveltyScorer
from somscape.landmarks.index import LandmarkIndex
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.selection import MAX_SUMMARY_COLUMNS

_DICTIONARY_SIZE = 384
#: Maps are drawn from this many rows, and those colored by a column from fewer.
_MAX_PLOT_ROWS, _MAX_VALUE_ROWS = 500_000, 60_000
_MAX_PLOT_COLUMNS = 64
#: All samples together keep about this many rows, from which their noise is estimated.
_TOTAL_PROBE_ROWS = 8192
#: The arguments of `GroupedQuantileSketch.compact` that keep medians within 0.1% in rank.
_PARTITION_COMPACTION, _POOLED_COMPACTION = (2048, 1024), (8192, 2048)


@dataclass(frozen=True)
class _Totals:
    """The statistics that are additive over the chunks of a sample."""

    counts: np.ndarray  #: By group: see `SummaryAggregator._assign_groups`.
    novel_counts: np.ndarray
    filter_counts: np.ndarray
    imputed_count: int
    attribution_sums: np.ndarray
    centroid: SampleSummary
    plot_samples: list[PlotSample]
    description_sample: DescriptionSample = field(default_factory=DescriptionSample)

    def __add__(self, other: _Totals) -> _Totals:
        return _Totals(*map(operator.add, vars(self).values(), vars(other).values(), strict=True))


class ChunkSummary(NamedTuple):
    totals: _Totals
    group_values: list[np.ndarray]  #: As `split_groups` returns them.


class PartitionSummary(NamedTuple):
    """Consecutive rows of one sample. `quantiles` is set if they are the whole sample."""

    sample: int
    n_rows: int
    totals: _Totals
    sketch: GroupedQuantileSketch
    quantiles: tuple[np.ndarray, OffsetSums] | None


class SummaryAggregator:
    """Summarizes the samples of one source. It is small, and can be pickled.

    Parameters
    ----------
    temporary_directory : for values that exceed memory. Every worker must reach it.
    project_all : whether `map_chunk` returns every row's position. If not, the plot sample is
        smaller and only its rows are projected, which is faster, and clusters are not described.
    text : the column from which the clusters' keywords are taken.
    adds_corrected : whether `map_chunk` also returns the batch-corrected columns.
    """

    def __init__(
        self,
        atlas: Atlas,
        source: Source,
        temporary_directory: Path,
        n_jobs: int,
        *,
        project_all: bool,
        text: str | None = None,
        adds_corrected: bool = False,
    ) -> None:
        self._atlas, self._directory = atlas, temporary_directory
        self._n_jobs, self._project_all = n_jobs, project_all
        self._reader = atlas._pipeline.bind(source)
        self._samples, self._row_counts = list(source.samples), source.count_rows()
        self._is_compacted = self._row_counts.sum() > PARTITION_ROWS
        self._populations = populations = build_populations(atlas)
        self._names_rows, self._n_groups = atlas._state.names_rows, atlas.n_clusters_
        self._unions = populations.clusters  # The groups of each population.
        if self._names_rows:
            self._unions = [[self._n_groups + index] for index in range(len(populations))]
            self._n_groups += len(populations)
        self._columns, self._transformer = _select_columns(atlas, source, self._reader.names)
        self._read_names = [*self._reader.names, *self._columns.names[self._columns.n_fitted :]]
        self._summary_indices = [
            *atlas.preprocessor_._columns.summary_indices,
            *range(len(self._reader.names), len(self._read_names)),
        ]
        self.corrector, self._adds_corrected = None, adds_corrected
        if atlas._correction:
            self.corrector = atlas._correction.bind_measurements(
                atlas.preprocessor_._columns, source
            )
            self._read_names = list(dict.fromkeys([*self._read_names, *self.corrector.names]))
        arguments = atlas._state, atlas.preprocessor_, source, self._reader.names, text, n_jobs
        self._describer = describer = ClusterDescriber(*arguments) if project_all else None
        metadata = describer.names if describer and describer.dimensions else []
        self._plot_columns = _select_plot_columns(atlas, self._columns, metadata)
        dictionary = select_dictionary(
            atlas.landmarks_, atlas.landmark_counts_ + 1.0, atlas._state.gamma, _DICTIONARY_SIZE
        )
        self._dictionary = LandmarkIndex(dictionary, atlas._state.index.device)
        plot_rows = _MAX_PLOT_ROWS if project_all else _MAX_VALUE_ROWS
        quotas = allocate_quotas(self._row_counts, plot_rows)
        self._plot_rates = quotas / np.maximum(self._row_counts, 1)
        self._value_rate = _MAX_VALUE_ROWS / max(quotas.sum(), 1)

    def summarize(self, source: Source) -> StudySummary:
        """Make the pass without keeping any row's results."""
        executor = get_reduction_executor(source, self._n_jobs)
        partitions = make_partitions(source.get_chunks())
        return self.merge_partitions(
            executor.reduce(self._summarize_chunk, self.reduce_partition, partitions)
        )

    def _summarize_chunk(self, chunk: Chunk) -> ChunkSummary:
        return self.map_chunk(chunk)[1]

    def map_chunk(self, chunk: Chunk) -> tuple[RowResults, ChunkSummary]:
        """Return a chunk's result columns, and its input to `reduce_partition`."""
        raw = chunk.read_matrix(self._read_names)
        batch = self._reader.read(chunk, raw[:, : len(self._reader.names)])
        shifts, corrected = self._correct_measurements(raw, batch)
        raw = take_columns(raw, self._summary_indices)
        results, summary = self._map_batch(raw, batch, chunk.sample, chunk.start, shifts)
        results |= corrected
        if self._describer is not None:
            rows = self._describer.sample_chunk(
                chunk, batch.values, results, raw, self._columns.names
            )
            summary = summary._replace(totals=replace(summary.totals, description_sample=rows))
        return results, summary

    def _correct_measurements(
        self, raw: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray | None, RowResults]:
        """Return the batch correction's shifts of the summary's columns, and its result columns."""
        if (corrector := self.corrector) is None:
            return None, {}
        indices = {name: index for index, name in enumerate(self._read_names)}
        corrected_indices = [indices[name] for name in corrector.names]
        values, shifts = take_columns(raw, corrected_indices), np.zeros(raw.shape, np.float32)
        codes = corrector.labels.get_codes(batch.sample, batch.rows)
        shifts[:, corrected_indices] = own = corrector.compute_shifts(values, codes)
        results = corrector.compute_output_columns(values, own) if self._adds_corrected else {}
        return take_columns(shifts, self._summary_indices), results

    def _map_batch(
        self,
        raw: np.ndarray,
        batch: Batch,
        sample: int,
        start: int,
        shifts: np.ndarray | None = None,
    ) -> tuple[RowResults, ChunkSummary]:
        matrix, state = batch.values, self._atlas._state
        compute = state.compute_results if self._computes_all else state.assign_rows
        results = batch.apply(lambda rows: compute(rows, self._n_jobs))
        # Untransformed values keep their precision, which may be more than float32's.
        values = raw if self._transformer.is_identity else self._transformer(raw)
        values = values if shifts is None else values + shifts
        cluster, is_novel = results["cluster"], results["novelty"] > 1
        is_assigned = cluster >= 0
        assigned = matrix if is_assigned.all() else matrix[is_assigned]
        kernel_sums = self._dictionary.compute_kernel_sums(assigned, state.gamma, self._n_jobs)
        groups = self._assign_groups(results)
        blocks = [block for codes, count in groups for block in split_groups(values, codes, count)]
        totals = _Totals(
            np.array([block.shape[1] for block in blocks]),
            np.concatenate([np.bincount(codes[is_novel], minlength=n) for codes, n in groups]),
            count_exclusions(results.get("excluded", np.empty(0, np.int8))),
            int((results["n_missing"][is_assigned] > 0).sum()) if "n_missing" in results else 0,
            self._sum_attributions(matrix[is_novel]),
            SampleSummary.from_rows(assigned, kernel_sums, start),
            [self._sample_plot_rows(results, matrix, values, sample, start)],
        )
        return results, ChunkSummary(totals, blocks)

    @property
    def _computes_all(self) -> bool:
        return self._project_all or self._names_rows

    def _assign_groups(self, results: RowResults) -> list[tuple[np.ndarray, int]]:
        """Return each row's code and the number of codes, for each partition of the rows.

        The groups are the clusters and, if the atlas names rows individually, the populations.
        """
        groups = [(results["cluster"], self._atlas.n_clusters_)]
        if self._names_rows:
            codes = self._populations.get_row_indices(results["cluster"], results["population"])
            groups.append((codes, len(self._populations)))
        return groups

    def _sum_attributions(self, novel_rows: np.ndarray) -> np.ndarray:
        """Sum each column's fraction of the rows' novelty scores, as `NoveltyDetector` gives it."""
        if not len(novel_rows):
            return np.zeros(novel_rows.shape[1])
        state = self._atlas._state
        scorer = NoveltyScorer(state.index, state.calibration, self._atlas.landmark_counts_)
        return scorer.compute_attributions(novel_rows, self._n_jobs).sum(axis=0, dtype=np.float64)

    def _sample_plot_rows(
        self, results: RowResults, matrix: np.ndarray, values: np.ndarray, sample: int, start: int
    ) -> PlotSample:
        keys = compute_sampling_keys(np.arange(start, start + len(values)))
        rate = self._plot_rates[sample]
        rows = np.flatnonzero((keys < rate) & (results["cluster"] >= 0))
        has_values = keys[rows] < rate * self._value_rate
        if self._computes_all:
            projected = {name: column[rows] for name, column in results.items()}
        else:
            projected = self._atlas._state.compute_results(matrix[rows], self._n_jobs)
        return PlotSample(
            np.column_stack([projected[axis] for axis in AXES if axis in projected]),
            projected["landmark"].astype(np.int16),
            np.full(len(rows), sample, np.int32),
            has_values,
            values[rows[has_values]][:, self._plot_columns],
            np.array(self._assign_groups(projected)[1][0] if self._names_rows else [], np.int16),
        )

    def _create_sketch(self) -> GroupedQuantileSketch:
        shape = self._n_groups, len(self._columns.names)
        return GroupedQuantileSketch(*shape, self._directory, self._n_jobs)

    def reduce_partition(
        self, chunks: Sequence[Chunk], summaries: Iterator[ChunkSummary]
    ) -> PartitionSummary:
        """Combine the summaries of consecutive chunks of one sample."""
        sketch, totals = self._create_sketch(), None
        for summary in summaries:
            sketch.add(summary.group_values)
            totals = summary.totals if totals is None else totals + summary.totals
        assert totals is not None
        sample, n_rows = chunks[0].sample, sum(chunk.n_rows for chunk in chunks)
        is_whole = n_rows == self._row_counts[sample]
        quantiles = sketch.summarize(self._unions) if is_whole else None
        if self._is_compacted:
            sketch.compact(*_PARTITION_COMPACTION)
        return PartitionSummary(sample, n_rows, self._limit_probes(totals), sketch, quantiles)

    def _limit_probes(self, totals: _Totals) -> _Totals:
        centroid, rows = totals.centroid, slice(max(_TOTAL_PROBE_ROWS // len(self._samples), 16))
        probes, ranks = centroid.probes[rows].copy(), centroid.probe_ranks[rows].copy()
        return replace(totals, centroid=replace(centroid, probes=probes, probe_ranks=ranks))

    def merge_partitions(self, partitions: Iterable[PartitionSummary]) -> StudySummary:
        """Combine every partition of every sample."""
        unions, n_columns = self._unions, len(self._columns.names)
        empty_batch = Batch(self._atlas.landmarks_[:0].astype(np.float32), 0, range(0))
        _, empty = self._map_batch(np.empty((0, n_columns), np.float32), empty_batch, 0, 0)
        totals = [empty.totals] * len(self._samples)
        medians = np.full((len(self._samples), len(unions), n_columns), np.nan)
        remaining_rows = self._row_counts.copy()
        pooled, current = self._create_sketch(), self._create_sketch()
        _, offsets = current.summarize(unions)
        for partition in partitions:
            sample, quantiles = partition.sample, partition.quantiles
            totals[sample] += partition.totals
            remaining_rows[sample] -= partition.n_rows
            if quantiles is None:
                current.extend(partition.sketch, copy=True)
                current.compact(*_POOLED_COMPACTION)
                if not remaining_rows[sample]:
                    quantiles = current.summarize(unions)
                    current.clear()
            if quantiles is not None:
                medians[sample], offsets = quantiles[0], offsets.merge(quantiles[1])
            pooled.extend(partition.sketch)
            if self._is_compacted:
                pooled.compact(*_POOLED_COMPACTION)
        cluster_medians, _ = pooled.summarize([[c] for c in range(self._atlas.n_clusters_)])
        has_merges = self._names_rows or len(unions) < len(cluster_medians)
        population_medians = pooled.summarize(unions)[0] if has_merges else cluster_medians
        pooled.clear()
        return self._build_summary(totals, medians, offsets, cluster_medians, population_medians)

    def _build_summary(
        self,
        totals: list[_Totals],
        medians: np.ndarray,
        offsets: OffsetSums,
        cluster_medians: np.ndarray,
        population_medians: np.ndarray,
    ) -> StudySummary:
        atlas, centroids = self._atlas, [total.centroid for total in totals]
        (counts, population_counts), (novel_counts, population_novel_counts) = (
            np.hsplit(np.array(by_group), [atlas.n_clusters_])
            for by_group in zip(*((t.counts, t.novel_counts) for t in totals), strict=True)
        )
        row_populations = RowPopulations(
            list(atlas.populations_),
            atlas._state.names_all_rows,
            population_counts,
            population_novel_counts,
        )
        with single_threaded_blas():
            features = LandmarkFeatures(self._dictionary.landmarks, atlas._state.gamma)
            distances, noise = features.compute_distances(centroids)
            means = np.array([centroid.kernel_means for centroid in centroids]) @ features.whitening
            densities = means @ features.compute_coordinates(atlas.landmarks_).T
        plot_samples = (part for total in totals for part in total.plot_samples)
        return StudySummary(
            samples=self._samples,
            columns=_fill_scales(self._columns, medians),
            cluster_names=list(atlas.cluster_names_),
            n_rows=self._row_counts,
            cluster_counts=counts,
            cluster_novel_counts=novel_counts,
            novelty_attributions=np.array([total.attribution_sums for total in totals])
            / np.maximum(novel_counts.sum(axis=1, keepdims=True), 1),
            medians=medians,
            cluster_medians=cluster_medians,
            population_medians=population_medians,
            distances=distances,
            noise=noise,
            densities=densities.astype(np.float32),
            dictionary=features.landmarks,
            gamma=features.gamma,
            centroids=centroids,
            landmark_positions=atlas.positions_,
            landmark_clusters=atlas.landmark_clusters_,
            plot_columns=self._plot_columns,
            plot_sample=PlotSample(*map(np.concatenate, zip(*plot_samples, strict=True))),
            imputed_counts=np.array([total.imputed_count for total in totals]),
            parents=get_parent_names(atlas._pipeline.filters),
            measured_offsets=offsets.compute_means(),
            descriptions=self._describer.describe(total.description_sample for total in totals)
            if self._describer
            else None,
            row_populations=row_populations if self._names_rows else None,
            filter_counts=np.array([total.filter_counts for total in totals])
            if self._reader.filters
            else None,
        )


def build_populations(atlas: Atlas) -> Populations:
    state = atlas._state
    row_names = state.populations if state.names_rows else ()
    return Populations(state.cluster_names, row_names, state.names_all_rows)


def _select_columns(
    atlas: Atlas, source: Source, fitted: Sequence[str]
) -> tuple[SummaryColumns, ColumnTransformer]:
    """Return the columns that every sample has, and their transforms without scaling."""
    preprocessor = atlas.preprocessor_
    schema = {column.name: column for column in source.schema}
    used, indices = set(fitted), preprocessor._columns.summary_indices
    others = [n for n in source.common if n not in used and schema[n].left_out != EARLIER_RESULT]
    fitted, encoder = [fitted[j] for j in indices], preprocessor._columns.encoder
    if encoder.reduction:
        leading = {*others[:MAX_SUMMARY_COLUMNS], *preprocessor.state_columns_}
        others = [name for name in others if name in leading]
    # New files may name a fitted column differently, or be arrays with no names.
    model_names = [*(preprocessor.columns_[j] for j in indices), *others]
    state_indices = [j for j, name in enumerate(model_names) if name in preprocessor.state_columns_]
    measurement_indices = [
        j for j, n in enumerate([*fitted, *others]) if j < len(fitted) or not schema[n].left_out
    ]
    columns = SummaryColumns(
        names=[*fitted, *others],
        titles=[preprocessor.titles_.get(name, name) for name in model_names],
        scales=np.r_[preprocessor.conversion_.scales[indices], np.full(len(others), np.nan)],
        n_fitted=len(fitted),
        tested=state_indices or measurement_indices,
        are_markers=schema[fitted[0]].measurement_type not in ("plain", "embedding"),
        n_omitted=len(used) - len(fitted),
        feature_titles=encoder.get_feature_names(
            [preprocessor.titles_[name] for name in preprocessor.columns_]
        ),
    )
    return columns, preprocessor._columns.build_unscaled_transformer(model_names)


def _fill_scales(columns: SummaryColumns, medians: np.ndarray) -> SummaryColumns:
    """Give a scale to the columns outside the fit, if the fitted ones were standardized."""
    scales = columns.scales.copy()
    is_unscaled = (scales[: columns.n_fitted] == 1).all()
    for j in range(columns.n_fitted, len(scales)):
        finite = medians[:, :, j][np.isfinite(medians[:, :, j])]
        scales[j] = 1 if is_unscaled or not finite.size else finite.std() or 1
    return columns._replace(scales=scales)


def _select_plot_columns(atlas: Atlas, columns: SummaryColumns, metadata: list[str]) -> list[int]:
    """Return the fitted, tested and `metadata` columns; of too many, those that vary most."""
    selected = sorted({*columns.tested, *map(columns.names.index, metadata)})
    unfitted = [j for j in selected if j >= columns.n_fitted][: _MAX_PLOT_COLUMNS // 2]
    fitted = atlas.preprocessor_._columns
    landmarks = fitted.encoder.decode_numeric(atlas.landmarks_, fitted.summary_indices)
    by_variance = np.argsort(-landmarks.std(axis=0), kind="stable")
    return sorted(by_variance[: _MAX_PLOT_COLUMNS - len(unfitted)].tolist()) + unfitted
