import io

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from somscape.explorer.assets import load_static_files
from somscape.explorer.axes import Axis
from somscape.explorer.categories import encode_categories
from somscape.explorer.color_mapper import compute_density_levels, get_palette, get_palette_previews
from somscape.explorer.groups import compute_medians
from somscape.explorer.projection_cache import ProjectedRows
from somscape.explorer.render import render_frame
from somscape.explorer.settings import ClientViewport
from somscape.plotting.raster import THEMES, DotRenderer
from somscape.preprocessing.transforms import parse_transform


def test_the_page_and_the_frames_have_the_same_background():
    for background, _ in THEMES.values():
        assert f"--background: #{bytes(background).hex()};" in load_static_files()["viewer.css"]


@pytest.mark.parametrize("name", get_palette_previews("qualitative"))
@pytest.mark.parametrize("count", [1, 7, 40])
def test_palettes_have_distinct_colors(name, count):
    assert len(np.unique(get_palette(name, count), axis=0)) == count


def test_density_is_highest_at_the_mode():
    xy = np.random.default_rng(0).normal(size=(20_000, 2)).astype(np.float32)
    levels = compute_density_levels(ProjectedRows(xy, np.zeros(len(xy), "i4"), np.zeros(len(xy))))
    assert np.corrcoef(levels, np.exp(-(xy**2).sum(axis=1) / 4))[0, 1] > 0.95


@pytest.mark.parametrize("by", ["cluster", "sample", "column", "density", "novelty", "difference"])
@pytest.mark.parametrize(("view", "scale"), [("map", 4), ("plot", 100)])
def test_every_color_mode_renders_quick_and_final_frames(workspace, send, by, view, scale):
    send("set_style", by=by)
    viewport = ClientViewport(
        x=0, y=0, x_scale=scale, y_scale=scale, width=200, height=150, pixel_ratio=2
    )
    quick, final = (
        Image.open(io.BytesIO(render_frame(DotRenderer(), workspace, view, viewport, final)[1]))
        for final in (False, True)
    )
    assert (quick.format, quick.size) == ("JPEG", (200, 150))
    assert (final.format, final.size) == ("PNG", (400, 300))
    assert len(final.getcolors(400 * 300)) > 10


def test_a_column_is_colored_as_the_legend_s_ticks_say(workspace, send, table):
    send("set_style", by="column", column="beta")
    ticks = workspace.color_map.legend["ticks"]
    line = np.polyfit([float(t["label"]) for t in ticks], [t["position"] for t in ticks], 1)
    expected = np.clip(np.polyval(line, table["beta"]), 0, 1) * 255
    assert_allclose(
        workspace.color_map.get_colors(workspace.project_all()).codes, expected, atol=0.501
    )


def test_text_is_colored_by_its_categories(workspace, send, table):
    send("set_style", by="column", column="kind")
    labels = np.array([entry["label"] for entry in workspace.color_map.legend["entries"]])
    codes = workspace.color_map.get_colors(workspace.project_all()).codes
    assert_array_equal(labels[codes], table["kind"])


def test_a_difference_shows_where_each_sample_has_more(workspace, send):
    send("set_style", by="difference", first=0, second=1)
    levels = workspace.color_map.get_colors(workspace.project_all()).codes
    only_first, shared, only_second = levels.reshape(3, -1).mean(axis=1)
    assert (only_first, only_second) == (255, 0)
    assert shared == pytest.approx(127.5, abs=5)


@pytest.mark.parametrize(
    "expected",
    [
        ["-10", "-2", "0.5", "2", "10", "1e3"],
        ["0.5 nM", "2 nM", "10 nM", "1 uM", "1 mM", "control"],
        ["day 2", "Day 10", "week-1", "week-2"],
    ],
)
def test_categories_are_in_natural_order(expected):
    assert encode_categories(pa.array(["", *expected[::-1]])).labels == expected


@pytest.mark.parametrize("transform", ["none", "asinh(150)", "log(1)", "logicle(262144,0.5,4.5,0)"])
@pytest.mark.parametrize("limits", [(-300, 200_000), (2, 7), (1000, 1040)])
def test_tick_labels_give_the_input_value_at_their_position(transform, limits):
    transform = parse_transform(transform)
    axis = Axis(transform, *transform(np.array(limits, float)))
    ticks = axis.compute_labels(0.1)
    values = [float(t["label"].replace("−", "-").replace("k", "e3")) for t in ticks]
    positions = [tick["position"] for tick in ticks]
    assert len(ticks) >= 3
    assert np.diff(positions).min() > 0.05
    assert_allclose(axis.to_positions(np.array(values)), positions, atol=1e-9)


def test_group_medians_match_numpy():
    rng = np.random.default_rng(0)
    matrix, codes = rng.normal(size=(500, 3)), rng.integers(-1, 4, 500)
    matrix[::9, 1] = np.nan
    expected = [np.nanmedian(matrix[codes == code], axis=0) for code in range(4)]
    assert_allclose(compute_medians(matrix, codes, 5), [*expected, [np.nan] * 3])
