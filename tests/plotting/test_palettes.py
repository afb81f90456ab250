import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somscape.plotting.palettes import (
    MISSING_COLOR,
    get_category_colors,
    get_color_ramp,
    get_group_colors,
    map_value_colors,
)


def test_category_colors_are_distinct_and_stable():
    assert len(np.unique(get_category_colors(200), axis=0)) == 200
    assert_array_equal(get_category_colors(200)[:7], get_category_colors(7))
    assert [len(np.unique(get_group_colors(n), axis=0)) for n in (0, 7, 8)] == [0, 7, 8]


def test_values_are_clipped_to_the_ramp_and_nan_is_gray():
    ramp, colors = get_color_ramp(), map_value_colors(np.array([-5, 0, 1, np.nan]), (0, 1))
    assert_array_equal(colors, [ramp[0], ramp[0], ramp[255], MISSING_COLOR])


@pytest.mark.parametrize("name", ["viridis", "magma_r", "coolwarm"])
def test_interpolated_ramps_match_matplotlib(name):
    expected = matplotlib.colormaps[name](np.arange(256), bytes=True)[:, :3]
    assert_allclose(get_color_ramp(name).astype(int), expected, atol=7)
