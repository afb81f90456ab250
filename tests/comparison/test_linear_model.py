import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import false_discovery_control

from somscape.comparison.linear_model import (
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
from somscape.comparison.quantiles import OffsetSums

AGES = [31, 45, 52, 38, 61, 29, 47, 55, 33, 70, 41, 58]
DESIGNS = {
    "y ~ C(groups)": {"groups": [0, 1] * 6},
    "y ~ C(groups) + age + C(sex)": {
        "groups": [0, 1, 2] * 4,
        "covariates": {"age": AGES, "sex": list("ffmmfmfmmmff")},
    },
    "y ~ C(groups) + C(pairs)": {"groups": [0, 1] * 6, "pairs": np.arange(12) // 2},
    "y ~ trend + C(batches)": {"trend": AGES, "batches": np.arange(12) % 3},
}


def make_reference_data(formula, **columns):
    options = dict(DESIGNS[formula])
    return pd.DataFrame(options.pop("covariates", {}) | options | columns)


def select_tested(series):
    return series[series.index.str.contains("groups|trend")]


@pytest.mark.parametrize("formula", DESIGNS)
def test_single_measure_matches_statsmodels_ols(formula, make_design):
    from statsmodels.formula.api import ols

    values = np.random.default_rng(0).normal(size=(1, 12))
    values[0, 3] = np.nan
    model = make_design(**DESIGNS[formula]).model
    actual = fit_moderated_models(
        model, lambda: [Observations(values, np.full((1, 12), 1e-3), np.ones(1))]
    )
    expected = ols(formula, make_reference_data(formula, y=values[0]).dropna()).fit()
    assert_allclose(actual.effect[0], select_tested(expected.params))
    assert_allclose(actual.p[0], select_tested(expected.pvalues))
    assert_allclose(np.c_[actual.ci_low[0], actual.ci_high[0]], select_tested(expected.conf_int()))


@pytest.mark.parametrize("formula", DESIGNS)
def test_weighted_fit_matches_statsmodels_wls(formula, make_design):
    from statsmodels.formula.api import wls

    rng = np.random.default_rng(1)
    values, weights = rng.normal(size=(2, 12)), rng.lognormal(size=(2, 12))
    actual = fit_least_squares(make_design(**DESIGNS[formula]).model, values, weights)
    expected = wls(formula, make_reference_data(formula, y=values[1]), weights=weights[1]).fit()
    assert_allclose(actual.coefficients[1], select_tested(expected.params))
    assert_allclose(actual.variances[1], select_tested(expected.bse) ** 2 / expected.scale)
    assert_allclose(actual.residuals[1], expected.resid)
    assert actual.degrees_of_freedom[1] == expected.df_resid


def test_contrast_is_missing_without_its_group_or_the_reference(make_design):
    values = np.tile(np.arange(9.0), (3, 1))
    values[1, 2::3] = values[2, ::3] = np.nan
    fit = fit_least_squares(make_design(groups=[0, 1, 2] * 3).model, values, 1.0 * (values >= 0))
    assert_allclose(fit.coefficients, [[1, 2], [1, np.nan], [np.nan, np.nan]])


def test_q_values_match_scipy():
    p_values = np.random.default_rng(2).random((20, 2)) ** 3
    p_values[3, 1] = np.nan
    q_values, is_known = adjust_p_values(p_values), np.isfinite(p_values)
    assert_allclose(q_values[is_known], false_discovery_control(p_values[is_known]))
    assert np.isnan(q_values[3, 1])


def test_moderation_gains_power_and_intervals_cover(make_design):
    rng, model = np.random.default_rng(3), make_design(groups=[0, 0, 0, 1, 1, 1]).model
    values = rng.normal(size=(4000, 6)) / np.sqrt(rng.chisquare(10, (4000, 1)) / 10)
    values[:200, 3:] += 6
    batches = [
        Observations(v, np.full(v.shape, 0.01), np.ones(len(v))) for v in np.split(values, [7])
    ]
    fit = fit_moderated_models(model, lambda: batches)
    assert 0.035 <= (fit.p[200:] < 0.05).mean() <= 0.06
    assert ((fit.ci_low[:200] < 6) & (fit.ci_high[:200] > 6)).mean() >= 0.92
    assert (adjust_p_values(fit.p)[:200] <= 0.05).mean() >= 0.85


def simulate_null_families(rng, design, row_counts, spread):
    """Return abundances of 20 populations, from 30% to 0.03%, and skewed medians of 40 columns."""
    log_fractions = np.linspace(0, -7, 20) + spread * rng.normal(size=(len(row_counts), 20))
    fractions = np.exp(log_fractions) / np.exp(log_fractions).sum(axis=1, keepdims=True)
    counts = rng.multinomial(row_counts, fractions).T
    abundances = make_abundance_observations(counts, row_counts, np.ones(20, bool), design)
    sizes = row_counts // 25
    rows = [rng.gamma(2, size=(40, size)) + spread * rng.normal(size=(40, 1)) for size in sizes]
    sums = OffsetSums(*map(sum, zip(*map(OffsetSums.from_values, rows), strict=True)))
    medians = np.stack([np.median(values, axis=1) for values in rows], axis=1)
    return abundances, make_median_observations(
        medians[None], sizes[None], *compute_spreads(sums.compute_means()[None]), design
    )


@pytest.mark.parametrize("spread", [0, 0.4])
@pytest.mark.parametrize("sizes", [(3, 3, 3000), (13, 3, 300), (8, 8, 300)])
def test_nulls_hold_their_level_with_unequal_counts(sizes, spread, make_design):
    rng, groups = np.random.default_rng(4), np.repeat([0, 1], sizes[:2])
    design, row_counts = make_design(groups=groups), np.where(groups, sizes[2], 3000)
    rates = []
    for _ in range(60):
        families = simulate_null_families(rng, design, row_counts, spread)
        p_values = [
            fit_moderated_models(design.model, lambda f=family: [f]).p for family in families
        ]
        rates.append([[(p < 0.05).mean(), (adjust_p_values(p) <= 0.05).any()] for p in p_values])
    assert (np.mean(rates, axis=0) <= [0.065, 0.1]).all()


def test_absent_population_has_a_finite_significant_effect(make_design):
    design, totals = make_design(groups=[0, 0, 0, 1, 1, 1]), np.full(6, 5000.0)
    counts = np.array([[200, 170, 230, 0, 0, 0], [1000, 1100, 900, 2000, 2200, 1800]])
    observations = make_abundance_observations(counts, totals, np.ones(2, bool), design)
    fit = fit_moderated_models(design.model, lambda: [observations])
    assert -10 < fit.effect[0, 0] < -7
    assert fit.effect[1, 0] == pytest.approx(1, abs=0.01)
    assert (fit.p < 0.01).all()
