"""The per-measure tests of a comparison."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._data.matrices import make_row_slices
from somscape.comparison.design import Design
from somscape.comparison.linear_model import (
    Estimates,
    Observations,
    adjust_p_values,
    fit_least_squares,
    fit_moderated_models,
)
from somscape.comparison.measures import (
    compute_spreads,
    make_abundance_observations,
    make_median_observations,
)
from somscape.comparison.permutation import Permutations
from somscape.comparison.populations import Denominator
from somscape.comparison.quantiles import MIN_MEDIAN_ROWS
from somscape.comparison.summary import StudySummary

_BATCH_VALUES = 2**17

type TestName = Literal["model", "permutation"]


def check_test_name(test: str) -> None:
    if test not in ("model", "permutation"):
        raise InputError(f'test must be "model" or "permutation"; got {test!r}.')


class Effects(NamedTuple):
    """An entry for each population, measure and contrast, with the largest effect first.

    Attributes
    ----------
    population, measure : indices into `Comparison.values`. Measure 0 is the abundance.
    contrast : an index into `Design.contrasts`.
    means : entry x group, over the tested samples.
    """

    population: np.ndarray
    measure: np.ndarray
    contrast: np.ndarray
    means: np.ndarray
    effect: np.ndarray
    p: np.ndarray
    q: np.ndarray
    ci_low: np.ndarray
    ci_high: np.ndarray
    n_samples: np.ndarray


def collect_values(study: StudySummary, denominator: Denominator) -> np.ndarray:
    """Return sample x population x measure: the abundance, then each tested column's median."""
    totals = denominator.compute_totals(study.counts)
    fractions = study.counts / np.where(totals > 0, totals, np.nan)[:, None]
    values = np.concatenate([fractions[:, :, None], study.medians[:, :, study.columns.tested]], 2)
    values[study.counts < MIN_MEDIAN_ROWS, 1:] = np.nan
    values[:, denominator.is_ignored] = np.nan
    if denominator.is_counted.sum() == 1 < len(study.populations):  # It is 100% of itself.
        values[:, denominator.is_counted, 0] = np.nan
    values[np.isinf(values)] = np.nan
    return values


def estimate_effects(
    study: StudySummary,
    values: np.ndarray,
    design: Design,
    denominator: Denominator,
    permutations: Permutations | None,
) -> Effects:
    """Test each of `values` by a linear model, or by `permutations` if they are given.

    Abundances are few and medians many, so each family has its own false-discovery rate.
    """
    values, is_tested = values.transpose(1, 2, 0), design.groups.codes >= 0
    population_count, measure_count, sample_count = values.shape
    batches = make_row_slices(population_count, max(_BATCH_VALUES // values[0].size, 1))
    counts, scales = study.counts.T, study.columns.scales[study.columns.tested, None]
    totals = denominator.compute_totals(study.counts)
    totals = np.where(is_tested & (totals > 0), totals, np.nan)
    results: list[tuple[np.ndarray, ...]]
    if permutations is None:
        tested_counts = np.where(np.isfinite(values[:, 0]), counts, 0)
        abundances = make_abundance_observations(
            tested_counts, totals, denominator.is_counted, design
        )
        offsets, spreads = compute_spreads(study.quantile_offsets[:, study.columns.tested] / scales)

        def get_medians() -> Iterator[Observations]:
            for batch in batches:
                yield make_median_observations(
                    values[batch, 1:] / scales,
                    counts[batch],
                    offsets[batch],
                    spreads[batch],
                    design,
                )

        fits = [fit_moderated_models(design.model, f) for f in (lambda: [abundances], get_medians)]
        results = [(*fit, adjust_p_values(fit.p)) for fit in fits]
    else:
        # One row of a typical sample is added, the same for all, so that an absence is finite.
        log_fractions = np.log2(values[:, 0] + 1 / np.nanmedian(totals))
        results = [
            _test_by_permutation(design, design.average_known(family), permutations)
            for family in (log_fractions, (values[:, 1:] / scales).reshape(-1, sample_count))
        ]
    shape = population_count, -1, len(design.contrasts)
    effect, p, ci_low, ci_high, q = (
        np.concatenate([abundance.reshape(shape), median.reshape(shape)], axis=1).ravel()
        for abundance, median in zip(*results, strict=True)
    )
    order = np.argsort(-np.abs(effect), kind="stable")[: np.isfinite(effect).sum()]
    rows, contrast = np.divmod(order, len(design.contrasts))
    parts = [_describe_samples(values[b].reshape(-1, sample_count), design) for b in batches]
    means, sample_counts = map(np.concatenate, zip(*parts, strict=True))
    population, measure = np.divmod(rows, measure_count)
    effect, p, q, ci_low, ci_high = (array[order] for array in (effect, p, q, ci_low, ci_high))
    return Effects(
        population,
        measure,
        contrast,
        means[rows],
        effect,
        p,
        q,
        ci_low,
        ci_high,
        sample_counts[rows],
    )


def _test_by_permutation(
    design: Design, values: np.ndarray, permutations: Permutations
) -> tuple[np.ndarray, ...]:
    """Return the fields of `Estimates`, then q. All contrasts share the p-value of one test."""
    weights = np.isfinite(values).astype(np.float64)
    effect = fit_least_squares(design.model, values, weights).coefficients
    p, q = (np.broadcast_to(a[:, None], effect.shape) for a in permutations.test_measures(values.T))
    missing = np.full(effect.shape, np.nan)
    return *Estimates(effect, p, missing, missing), q


def _describe_samples(values: np.ndarray, design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Return measure x group means in which units count alike, and each measure's sample count."""
    sample_counts = design.expand_units(design.count_comparable(values))
    is_tested = np.isfinite(values) & np.isfinite(sample_counts)
    weights = np.where(is_tested, 1 / sample_counts, 0)
    groups = np.eye(len(design.groups.levels))[design.groups.codes]
    divisors = weights @ groups
    means = np.where(is_tested, weights * values, 0) @ groups / np.where(divisors, divisors, np.nan)
    return means, is_tested.sum(axis=1)
