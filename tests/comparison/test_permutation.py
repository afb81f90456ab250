import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial.distance import cdist

from somscape.comparison.design import ModelMatrix
from somscape.comparison.permutation import (
    MAX_PERMUTATIONS,
    Permutations,
    compute_explained_fraction,
)


def make_permutations(groups, blocks=None):
    blocks = np.zeros(len(groups), int) if blocks is None else np.array(blocks)
    model = ModelMatrix(np.array(groups, float)[:, None], np.empty((len(groups), 0)), blocks)
    return Permutations(model, np.random.default_rng(0))


def test_every_permutation_within_blocks_is_listed_once():
    groups, blocks = [0, 1, 2, 0, 1, 1, 0], [0, 0, 0, 0, 1, 1, 1]
    expected = {
        first + second
        for first in itertools.permutations(groups[:4])
        for second in itertools.permutations(groups[4:])
    }
    test = make_permutations(groups, blocks)
    assert test.is_exact
    assert test.labels[0].tolist() == groups
    assert sorted(map(tuple, test.labels.tolist())) == sorted(expected)


def test_drawn_permutations_stay_within_blocks():
    test = make_permutations([0, 1] * 30, np.arange(60) // 2)
    assert not test.is_exact
    assert len(test.labels) == MAX_PERMUTATIONS
    assert (test.labels.reshape(-1, 30, 2).sum(axis=2) == 1).all()


@pytest.mark.parametrize("paired", [False, True])
def test_p_values_match_scipy(paired):
    values = np.random.default_rng(1).normal(size=(12, 6))
    values[6:] += np.linspace(0, 2, 6)
    test = make_permutations([0] * 6 + [1] * 6, np.arange(12) % 6 if paired else None)
    expected = stats.permutation_test(
        (values[:6], values[6:]),
        lambda a, b, axis: np.abs(a.mean(axis) - b.mean(axis)),
        permutation_type="samples" if paired else "independent",
        alternative="greater",
    ).pvalue
    assert_allclose(test.test_measures(values)[0], expected)
    assert test.test_gram_matrix(
        np.outer(values[:, 3], values[:, 3]), np.ones(12)
    ) == pytest.approx(expected[3])
    assert test.compute_min_p_value() == pytest.approx(2 / (64 if paired else 924))


@pytest.mark.parametrize("blocks", [None, np.arange(18) // 6])
def test_true_nulls_are_rejected_at_the_stated_rate_with_missing_values(blocks):
    rng = np.random.default_rng(2)
    values = rng.lognormal(size=(18, 1500))
    if blocks is not None:
        values += 5 * blocks[:, None]
    values[rng.random(values.shape) < 0.15] = np.nan
    groups = [0, 0, 0, 0, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 1]
    assert (
        0.03 <= (make_permutations(groups, blocks).test_measures(values)[0] <= 0.05).mean() <= 0.07
    )


@pytest.mark.parametrize("sizes", [(9, 3), (5, 5)])
@pytest.mark.parametrize("between_variance", [0, 0.01])
def test_overall_test_holds_its_level_with_unequal_counts(sizes, between_variance):
    rng, groups = np.random.default_rng(4), np.repeat([0, 1], sizes)
    test, variances = make_permutations(groups), np.where(groups, 1 / 300, 1 / 3000)
    points = (
        rng.normal(size=(500, len(groups), 10)) * np.sqrt(variances + between_variance)[:, None]
    )
    p_values = np.array([test.test_gram_matrix(X @ X.T, 10 * variances) for X in points])
    assert (p_values <= 0.05).mean() <= 0.06
    shifted = points[0] + 0.2 * groups[:, None]
    assert test.test_gram_matrix(shifted @ shifted.T, 10 * variances) <= 0.01


def test_overall_test_adjusts_for_a_covariate():
    rng, groups = np.random.default_rng(5), np.repeat([0.0, 1.0], 5)[:, None]
    covariate = groups + 0.5 * rng.normal(size=(10, 1))
    test = Permutations(ModelMatrix(groups, covariate, np.zeros(10, int)), rng)
    points = rng.normal(size=(500, 10, 5)) + 5 * covariate
    assert np.mean([test.test_gram_matrix(X @ X.T, np.ones(10)) <= 0.05 for X in points]) <= 0.06


def test_a_constant_has_p_one_and_a_one_sided_measure_has_none(make_design):
    values = np.array([[0.1] * 6, [1, 2, 3, np.nan, np.nan, np.nan]])
    values = make_design(groups=[0, 0, 0, 1, 1, 1]).average_known(values).T
    assert_allclose(make_permutations([0, 0, 0, 1, 1, 1]).test_measures(values)[0], [1, np.nan])


def test_explained_fraction_is_the_r_squared():
    values, labels = np.random.default_rng(3).normal(size=(9, 1)), np.arange(9) % 2
    fraction, null_fraction = compute_explained_fraction(cdist(values, values), labels)
    assert fraction == pytest.approx(np.corrcoef(values[:, 0], labels)[0, 1] ** 2)
    assert null_fraction == 1 / 8


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("n_true", [0, 3, 20])
def test_false_discoveries_are_controlled_and_large_effects_found(n_true, paired):
    rng, groups = np.random.default_rng(n_true), np.arange(14 if paired else 10) % 2
    test = make_permutations(groups, np.arange(14) // 2 if paired else None)
    false_fractions, powers = [], []
    for _ in range(300):
        shared = rng.normal(size=(len(groups), 6)).repeat(10, axis=1)
        values = rng.standard_t(4, shared.shape) + shared
        values[:, 40:][rng.random((len(groups), 20)) < 0.5] = np.nan
        values[:, :n_true] += 15 * groups[:, None]
        actual = test.test_measures(values)[1] <= 0.05
        false_fractions.append(actual[n_true:].sum() / max(actual.sum(), 1))
        powers.append(actual[:n_true].sum() / max(n_true, 1))
    assert np.mean(false_fractions) <= 0.07
    assert np.mean(powers) >= 0.9 * bool(n_true)
