import io
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageFilter

from somscape.plotting.export import render_png, render_svg, save_scene
from somscape.plotting.figure import SceneFigure
from somscape.plotting.scene import Scene

TEXTS = ["$5 to $6 <b>&amp;", "制御性T細胞", "vertical"]


@pytest.fixture
def scene():
    scene = Scene(144, 108)
    pixels = np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]])
    scene.add_raster((72, 0, 72, 36), pixels)
    scene.add_rectangles([(90, 18, 30, 30)], "#ffcc00", ["<tooltip>"])
    scene.add_paths([[(30, 50), (60, 5), (70, 50)]], "#008080", 2)
    scene.add_circles([(130, 60), (100, 60)], ["#800080", "#808000"], 6)
    scene.add_text(140, 80, TEXTS[0], size=11, align="right", bold=True)
    scene.add_text(80, 98, TEXTS[1], size=11, align="center")
    scene.add_text(10, 60, TEXTS[2], size=14, vertical=True)
    return scene


def assert_images_match(actual, expected):
    """Compare PNG files, blurred so that antialiasing and rounding do not count."""
    blur = ImageFilter.GaussianBlur(3)
    images = [Image.open(io.BytesIO(png)).convert("RGB").filter(blur) for png in (actual, expected)]
    assert np.abs(np.subtract(*map(np.asarray, images), dtype=int)).max() < 60


def test_matplotlib_draws_what_pillow_does(scene):
    buffer = io.BytesIO()
    SceneFigure.from_scene(scene, 144).savefig(buffer, format="png")
    assert_images_match(buffer.getvalue(), render_png(scene, 144))


def test_a_browser_draws_what_pillow_does(scene, browser):
    del scene.shapes[-2]  # The browser may have no Japanese font.
    page = browser.new_page(viewport={"width": 288, "height": 216})
    page.set_content(f'<body style="margin:0;font-family:DejaVu Sans">{render_svg(scene)}')
    assert_images_match(page.screenshot(), render_png(scene, 144))
    assert page.text_content("title") == "<tooltip>"


def test_svg_text_is_text(scene, tmp_path):
    save_scene(scene, tmp_path / "figure.svg")
    for root in (ElementTree.parse(tmp_path / "figure.svg"), ElementTree.XML(render_svg(scene))):
        assert [element.text for element in root.iterfind(".//{*}text")] == TEXTS


def test_pdf_embeds_truetype_only_for_truetype_fonts(scene, tmp_path):
    save_scene(scene, tmp_path / "japanese.pdf")
    del scene.shapes[-2]
    save_scene(scene, tmp_path / "latin.pdf")
    japanese, latin = ((tmp_path / f"{name}.pdf").read_bytes() for name in ("japanese", "latin"))
    assert (b"/FontFile2" in japanese, b"/FontFile2" in latin) == (False, True)
    assert b"/ToUnicode" in japanese


@pytest.mark.parametrize("suffix", ["png", "pdf", "svg"])
def test_files_are_reproducible(scene, suffix, tmp_path):
    paths = [tmp_path / f"{name}.{suffix}" for name in "ab"]
    for path in paths:
        save_scene(scene, path)
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_png_and_inline_svg_do_not_import_matplotlib():
    code = """if True:
        import sys
        from somscape.plotting import axes, export
        scene = axes.draw_color_bar((-1, 1), "coolwarm", "q ≤ 0.05 µ…")
        export.render_png(scene), export.render_svg(scene)
        sys.exit("matplotlib" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
