from itertools import combinations

import numpy as np
from numpy.testing import assert_allclose

from somscape.plotting.maps import add_labels, draw_map
from somscape.plotting.palettes import get_category_colors
from somscape.plotting.raster import ColorTable, Viewport
from somscape.plotting.samples import Samples, compute_densities, draw_strip_plot
from somscape.plotting.scene import Circles, Paths, Text


def select_shapes(scene, cls):
    return [shape for shape in scene.shapes if isinstance(shape, cls)]


def draw_labeled_map(xy, codes, labels):
    viewport, colors = Viewport.from_points(xy, 400), get_category_colors(len(labels))
    scene = draw_map(xy, ColorTable.from_categories(codes, colors), viewport, 400, 72)
    add_labels(scene, viewport, xy, codes, labels, colors)
    return scene, viewport


def test_labels_are_at_their_clusters():
    codes = np.arange(3000) % 3
    xy = np.random.default_rng(0).normal(size=(3000, 2)) + 8 * np.eye(3, 2)[codes]
    scene, viewport = draw_labeled_map(xy, codes, ["T", "1", "B"])
    texts, (left, _, _, top) = select_shapes(scene, Text), viewport.extent
    assert [text.text for text in texts] == ["T", "1", "B"]
    positions = [text.xy * [1, -1] / viewport.scale + [left, top] for text in texts]
    assert_allclose(positions, 8 * np.eye(3, 2), atol=0.7)


def test_labels_of_coincident_clusters_do_not_overlap():
    xy = np.random.default_rng(0).normal(size=(4000, 2))
    scene, _ = draw_labeled_map(xy, np.arange(4000) % 8, [f"population {i}" for i in range(8)])
    boxes = [shape.xy[0] for shape in select_shapes(scene, Paths) if not shape.line_width]
    assert len(boxes) == 8
    for first, second in combinations(boxes, 2):
        assert ((first[2] <= second[0]) | (second[2] <= first[0])).any()


def test_strip_plot_reads_correctly_against_its_ticks_and_joins_complete_pairs():
    samples = Samples("abcdef", np.array([0, 1, 0, 1, 0, -1]), "xy", np.array([0, 0, 1, 1, 2, 2]))
    scene = draw_strip_plot(np.array([10, 30, 20, np.nan, 15, 99]), samples, "", "", "")
    ticks = [text for text in select_shapes(scene, Text) if text.text.isdigit()]
    centers = [tick.xy[1] - 0.36 * tick.size for tick in ticks]
    to_value = np.poly1d(np.polyfit(centers, [int(tick.text) for tick in ticks], 1))
    (circles,), (*_, pair_lines, mean_bar) = (
        select_shapes(scene, Circles),
        select_shapes(scene, Paths),
    )
    assert_allclose(to_value(circles.xy[:, 1]), [10, 30, 20, 15])
    assert_allclose(to_value(pair_lines.xy[..., 1]), [[10, 30]])
    assert_allclose(to_value(mean_bar.xy[..., 1]), [[15, 15]])


def test_densities_match_the_distribution_of_each_sample():
    sample = np.repeat([0, 2], [20_000, 10_000])
    values = np.random.default_rng(0).normal(sample - 1)
    values[::7] = np.nan
    densities = compute_densities(values, sample, 3, (-6, 6))
    centers = -6 + 12 * (np.arange(64) + 0.5) / 64
    for index in (0, 2):
        expected = np.exp(-((centers - index + 1) ** 2) / 2)
        assert_allclose(densities[index], expected / expected.sum(), atol=0.004)
    assert not densities[1].any()
