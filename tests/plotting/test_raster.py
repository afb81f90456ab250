import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from somscape.plotting.palettes import get_color_ramp
from somscape.plotting.raster import ColorTable, DotRenderer, Viewport


def test_viewport_excludes_outliers_and_encloses_anchors():
    xy = np.random.default_rng(0).uniform(0, 10, (20_000, 2))
    xy[:3] = [[1e6, 0], [np.nan, 1], [0, -1e6]]
    viewport = Viewport.from_points(xy, 500, anchors=np.array([[15.0, 5.0]]))
    assert_allclose(viewport.extent, [0, 15, 0, 10], atol=0.7)
    assert_allclose(viewport.width / viewport.height, 16.2 / 11.2, rtol=0.01)


def test_points_are_rendered_at_their_pixels_with_separate_scales():
    xy = np.array([[0.5, 5], [7.5, 35], [99, 0], [np.nan, 0]])
    colors = ColorTable.from_categories(np.array([0, 1, 0, 0]), [[200, 0, 0], [0, 0, 200]])
    image = DotRenderer().render(xy, colors, Viewport(4, 20, 1, 8, 4, aspect=0.1), 0.5)
    assert_array_equal(np.argwhere((image < 255).any(axis=2)), [[0, 7], [3, 0]])
    assert (image[3, 0].argmax(), image[0, 7].argmax()) == (0, 2)


def test_overlapping_points_show_their_mean_value_despite_a_large_offset():
    colors = ColorTable.from_values(np.tile([0.0, 2.0], 9) + 1.7e9, (1.7e9, 1.7e9 + 2))
    image = DotRenderer().render(np.zeros((18, 2)), colors, Viewport(0, 0, 1, 3, 3), 0.5)
    assert_array_equal(image[1, 1], get_color_ramp()[128])
