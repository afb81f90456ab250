from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose

from somscape.plotting.axes import TICK_SIZE, Axes, compute_ticks, pad_limits
from somscape.plotting.text import measure_text


def test_tick_labels_state_their_values_within_the_limits():
    rng = np.random.default_rng(0)
    for _ in range(500):
        span = 10 ** rng.uniform(-9, 12)
        low = span * rng.choice([-0.5, 0, 1, 1e4]) * rng.normal()
        ticks = compute_ticks((low, low + span), 100)
        values = np.array(list(ticks))
        parsed = [float(label.replace("−", "-").replace(",", "")) for label in ticks.values()]
        assert 2 <= len(ticks) <= 8
        assert_allclose(parsed, values, rtol=0, atol=1e-6 * span)
        assert (np.abs(values - low - span / 2) <= span * 0.500001).all()


@pytest.mark.parametrize("limits", [(0, 1), (-0.13, 0.13), (12_000, 250_000), (1.7e9, 1.8e9)])
def test_tick_labels_do_not_overlap(limits):
    ticks = compute_ticks(limits, 100)
    for (a, first), (b, second) in pairwise(ticks.items()):
        gap = 100 * (b - a) / (limits[1] - limits[0])
        assert gap > (measure_text(first, TICK_SIZE) + measure_text(second, TICK_SIZE)) / 2


@pytest.mark.parametrize("values", [[], [np.nan], [0, 0], [-3, -3], [1, np.inf, 2]])
def test_limits_are_finite_and_distinct(values):
    low, high = pad_limits(np.array(values, float))
    assert -np.inf < low < high < np.inf


def test_larger_values_are_higher_and_further_right():
    axes = Axes(10, 20, 100, 50, (0, 4), (-1, 1))
    assert_allclose(axes.transform([0, 1, 4], [-1, 0, 1]), [[10, 70], [35, 45], [110, 20]])
