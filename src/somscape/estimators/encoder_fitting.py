"""Fitting a `FeatureEncoder`: the donors of missing values, the PCA and the categories."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from somscape._base.errors import InputError
from somscape._compute.cpu.mixing import normalize_rows
from somscape._data.executor import Executor
from somscape._data.matrices import is_finite, select_finite_rows
from somscape._data.sampling import locate_rows, select_rows
from somscape._data.source import Source
from somscape.landmarks.kmeans import fit_kmeans
from somscape.preprocessing import reduction
from somscape.preprocessing.categories import CategoricalColumn, fit_categorical_column, read_labels
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.encoding import FeatureEncoder
from somscape.preprocessing.estimation import ColumnStatistics
from somscape.preprocessing.fitting import ColumnFit, PreprocessorParams
from somscape.preprocessing.imputation import impute_rows, impute_scattered

_N_DONORS, _MIN_COMPLETE_ROWS, _MAX_DONOR_VALUES = 128, 128, 2**19
_MAX_CATEGORY_ROWS = 50_000


def fit_encoder(
    source: Source,
    fit: ColumnFit,
    params: PreprocessorParams,
    rng: np.random.Generator,
    executor: Executor,
) -> FeatureEncoder:
    transformer, encoder = fit.columns.transformer, FeatureEncoder()
    if fit.sample is None:
        return encoder
    sample = transformer(fit.sample)
    n_components = _choose_component_count(sample, params.n_components)
    if fit.imputes:
        if n_components:  # A search in so many columns would take longer than all other steps.
            donors = ColumnStatistics(list(sample.T)).medians[None].astype(np.float32)
        else:
            donors = _fit_donors(sample, rng)
        encoder = FeatureEncoder(donors, bool(np.isnan(sample).any()))
    if n_components:
        convert = partial(_convert_wide_rows, transformer, encoder, not params.center)
        density = np.count_nonzero(np.nan_to_num(sample)) / sample.size
        rows = reduction.sample_wide_rows(
            source, transformer.names, convert, density, rng, executor
        )
        if not rows.shape[0]:
            raise InputError("Every row has a missing or infinite value in a chosen column.")
        fitted = reduction.fit_reduction(rows, n_components, params.center, rng)
        encoder = replace(encoder, reduction=fitted)
    if fit.categorical_weights:
        features = encoder.encode_numeric(sample)[0]
        spread = _estimate_spread(features / (1 if n_components else fit.weights))
        spreads = {name: spread * weight for name, weight in fit.categorical_weights.items()}
        encoder = replace(encoder, categorical=_fit_categorical(source, spreads, rng, executor))
    return encoder


def _choose_component_count(sample: np.ndarray, requested: int | str | None) -> int:
    """Return the number of principal components, or 0 to keep the columns."""
    if not isinstance(requested, str):
        return requested or 0
    is_wide = sample.shape[1] > reduction.MAX_DENSE_COLUMNS or (
        sample.shape[1] > reduction.MAX_SPARSE_COLUMNS
        and np.count_nonzero(sample) <= reduction.MAX_SPARSE_DENSITY * sample.size
    )
    return reduction.AUTO_COMPONENTS if is_wide else 0


def _convert_wide_rows(
    transformer: ColumnTransformer, encoder: FeatureEncoder, normalize: bool, values: np.ndarray
) -> np.ndarray:
    rows = encoder.encode_numeric(transformer(values))[0]
    return normalize_rows(rows) if normalize else rows


def _fit_donors(sample: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return k-means centers of rows in random order, which may all have missing values."""
    rows = sample[: max(_MAX_DONOR_VALUES // sample.shape[1], 4 * _N_DONORS)]
    if not is_finite(rows):
        donors = select_finite_rows(sample)[: 2 * _N_DONORS]
        if len(donors) < min(_MIN_COMPLETE_ROWS, len(rows) / 4):
            # From coarse to fine, as rows filled with medians would get centers of their own.
            donors = ColumnStatistics(list(rows.T)).medians[None].astype(np.float32)
            for count in (2, 4, 8, 8, 16, 16, 32):
                filled = np.nan_to_num(impute_rows(rows, donors), posinf=0, neginf=0)
                donors = fit_kmeans(filled, count, rng, max_epochs=2).astype(np.float32)
        rows = select_finite_rows(impute_scattered(rows, donors)[0])
        rows = rows if len(rows) else donors
    return fit_kmeans(rows, _N_DONORS, rng, max_epochs=2).astype(np.float32)


def _estimate_spread(features: np.ndarray) -> float:
    """Return the root mean square of the robust standard deviations of the varying features."""
    statistics = ColumnStatistics(list(features.T))
    spreads = statistics.compute_scales()[statistics.ranges > 0]
    return float(np.sqrt(np.mean(spreads**2))) if len(spreads) else 1.0


def _fit_categorical(
    source: Source, spreads: Mapping[str, float], rng: np.random.Generator, executor: Executor
) -> tuple[CategoricalColumn, ...]:
    names: Sequence[str] = list(spreads)
    counters = [Counter[str]() for _ in names]
    located = locate_rows(source, select_rows(source, _MAX_CATEGORY_ROWS, rng))
    for columns in executor.map(partial(read_labels, names), *located):
        for counter, (labels, indices) in zip(counters, columns, strict=True):
            for label, count in zip(labels, np.bincount(indices).tolist(), strict=True):
                counter[label] += count
    return tuple(map(fit_categorical_column, names, counters, spreads.values(), strict=True))
