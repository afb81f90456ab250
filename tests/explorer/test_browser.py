"""Looking, naming and editing in Chromium."""

import re
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import somscape

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def explorer(driver, files, atlas):
    return driver.open_explorer(files, atlas)


def test_a_drag_moves_rows_survives_a_reload_and_is_undone_or_cancelled(
    page, driver, explorer, atlas
):
    start = atlas.positions_[0]
    driver.press("e")
    revision = driver.get_frame()["revision"]
    driver.drag([start, start + 1], release=False)
    driver.wait_for_frames(revision + 1)
    page.keyboard.press("Escape")
    page.mouse.up()
    driver.wait_until_drawn()
    assert_array_equal(explorer.atlas.positions_, atlas.positions_)
    expect(page.get_by_label("Undo")).to_be_disabled()

    driver.drag([start, start + np.array([2, 1])])
    assert_allclose(explorer.atlas.positions_[0] - start, [2, 1], atol=0.15)
    assert_array_equal(explorer.atlas.positions_[1:], atlas.positions_[1:])
    driver.press("+")
    viewport = driver.get_viewport()
    page.reload()
    driver.wait_until_drawn()
    assert driver.get_viewport() == viewport
    expect(page.get_by_text("Edited", exact=True)).to_be_visible()
    driver.press("Control+z")
    assert_array_equal(explorer.atlas.positions_, atlas.positions_)
    driver.click("Redo")
    assert explorer.atlas.positions_[0, 0] > start[0] + 1


def test_landmarks_are_picked_moved_duplicated_removed_once_and_added(
    page, driver, explorer, atlas
):
    positions = atlas.positions_[atlas.landmark_clusters_ == 0]
    low, high = positions.min(axis=0) - 0.3, positions.max(axis=0) + 0.3
    enclosed = ((atlas.positions_ > low) & (atlas.positions_ < high)).all(axis=1)
    colors = list(driver.read_legend().values())
    driver.press("r")
    driver.drag([low, high])
    expect(page.locator(".landmark-bar")).to_contain_text(f"{enclosed.sum()} landmarks")
    driver.drag([positions[0], positions[0] + 1])
    assert_array_equal((explorer.atlas.positions_ != atlas.positions_).all(axis=1), enclosed)
    driver.click("Pin")
    expect(page.locator(".legend")).to_contain_text("Pinned landmark")
    driver.click("Duplicate")
    assert len(explorer.atlas.positions_) == 48 + enclosed.sum()

    page.get_by_label("Remove").evaluate("button => [button.click(), button.click()]")
    driver.wait_until_drawn()
    assert_array_equal(explorer.atlas.landmarks_, atlas.landmarks_)
    driver.press("a")
    page.mouse.click(*driver.to_screen(positions[1]))
    driver.wait_until_drawn()
    assert_allclose(explorer.atlas.positions_[48:], [positions[1]], atol=0.15)
    assert_array_equal(explorer.atlas.landmark_clusters_[:48], atlas.landmark_clusters_)
    assert list(driver.read_legend().values()) == colors


def test_panning_and_zooming_never_edit(page, driver, explorer, atlas):
    first, start = driver.get_viewport(), atlas.positions_[0]
    driver.drag([start, start + np.array([60 / first["x_scale"], 0])])
    assert driver.get_viewport()["x"] == pytest.approx(first["x"] - 60 / first["x_scale"], abs=0.1)
    driver.press("ArrowRight")
    assert driver.get_viewport()["x"] == pytest.approx(first["x"], abs=0.1)
    driver.press(" ")

    page.mouse.move(*(point := driver.to_screen([1, 2]).round()))
    page.mouse.wheel(0, -300)
    page.wait_for_function(f"() => frames_by_view.map.viewport.x_scale > {first['x_scale']}")
    assert_allclose(driver.to_screen([1, 2]), point, atol=2)
    driver.press("f")
    assert driver.get_viewport() == first
    expect(page.get_by_label("Undo")).to_be_disabled()


def test_a_lasso_is_explained_named_and_exported(page, driver, explorer, atlas, table, files):
    driver.enclose_points(atlas.transform(table)[1000:2000])
    assert_array_equal(explorer.selection, np.arange(1000, 2000))
    expect(page.locator(".contrast").first).to_contain_text("beta")
    driver.enter_text("Name of the population", "<i>Second</i>")
    expect(page.locator(".legend")).to_contain_text("<i>Second</i>")
    expect(page.locator(".legend")).to_contain_text(": alpha high")
    expect(page.locator(".map")).to_be_focused()

    exports = files[0].parent / "somscape-exports"
    for button in ("Export rows", "Export"):
        driver.click(button)
        page.get_by_role("dialog").get_by_role("button", name="Export").click()
        expect(page.get_by_role("dialog")).to_be_hidden()
    assert set(pd.read_csv(exports / "selection.csv")["kind"]) == {"<b>two</b>"}
    populations = somscape.load(exports / "edited.somscape").annotate(table)["population"]
    assert_array_equal(populations == "<i>Second</i>", table["kind"] == "<b>two</b>")


def test_overlapping_lassos_report_true_totals_and_keep_other_colors(
    page, driver, explorer, atlas, table
):
    xy, legend = atlas.transform(table), driver.read_legend()
    order = np.argsort(xy[:1000, 0])
    for name, rows in [("First", order[:500]), ("Second", order[300:700])]:
        driver.enclose_points(xy[rows])
        selection = explorer.selection
        driver.enter_text("Name of the population", name)
    populations = explorer.atlas.annotate(table)["population"]
    assert_array_equal(np.flatnonzero(populations == "Second"), selection)
    counts = populations.value_counts()
    expect(page.locator(".notices")).to_contain_text(f"Second has {counts['Second']} rows.")
    expect(page.locator(".notices")).to_contain_text(
        re.compile(f"First lost .* has {counts['First']} ")
    )
    assert legend.items() < driver.read_legend().items()


def test_a_typed_name_stays_on_its_rows_when_the_slider_is_clicked(page, driver, explorer, atlas):
    page.get_by_label("Name of cluster 1").fill("Mistake")
    driver.press("Escape")
    expect(page.get_by_label("Name of cluster 1")).to_have_value("")
    assert explorer.atlas.populations_ == ()

    page.get_by_label("Name of cluster 2").fill("Typed")
    driver.click("Number of clusters", "slider")
    edited = explorer.atlas
    assert edited.n_clusters_ > 10
    is_named = np.array(edited.cluster_names_)[edited.landmark_clusters_] == "Typed"
    assert_array_equal(is_named, atlas.landmark_clusters_ == 2)


def test_clusters_with_one_name_are_one_population(page, driver, explorer, atlas):
    for cluster in (0, 2):
        driver.enter_text(f"Name of cluster {cluster}", "Both")
    assert len(driver.read_legend()) == 2
    page.locator(".legend button", has_text="Both").click()
    driver.wait_until_drawn()
    assert_array_equal(explorer.selection, np.flatnonzero(atlas.labels_ != 1))


def test_edits_are_back_after_a_restart_and_a_stopped_server_disables_the_page(
    page, driver, results
):
    explorer = driver.open_explorer(results)
    driver.enter_text("Name of cluster 1", "Kept")
    assert len(list(results.glob("explorer-edits-*"))) == 1
    explorer.close()
    expect(page.locator(".banner")).to_contain_text("somscape has stopped")
    assert page.locator("aside[inert], header[inert], main[inert]").count() == 3

    driver.open_explorer(results)
    expect(page.get_by_label("Name of cluster 1")).to_have_value("Kept")
    expect(page.locator(".notices")).to_contain_text("restored")


def test_opening_files_keeps_the_edits_and_the_way_back(page, driver, results):
    (results / "empty.csv").write_text("a,b\n")
    driver.open_explorer(results)
    driver.enter_text("Name of cluster 0", "Kept")
    driver.click("Open")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("empty.csv").check()
    expect(dialog).not_to_contain_text("abundance.csv")
    dialog.get_by_role("button", name="Open").click()
    expect(page.get_by_role("alert")).to_contain_text("no rows")
    expect(page.get_by_text("Edited", exact=True)).to_be_visible()

    dialog.get_by_label("empty.csv").uncheck()
    dialog.get_by_role("button", name="rows").click()
    dialog.get_by_label("right.csv").check()
    dialog.get_by_role("button", name="Open").click()
    expect(page.locator(".status")).to_contain_text("1,500 rows · 1 sample")
    driver.click("Back")
    expect(page.get_by_label("Name of cluster 0")).to_have_value("Kept")


def test_a_cancelled_export_writes_nothing(page, driver, explorer, files):
    driver.click("Export")
    page.get_by_label("All rows").check()
    # The engine is busy until the cancellation arrives, as it is during a long export.
    wait = lambda session: session.cancellation.wait(60)  # noqa: E731
    blocker = threading.Thread(target=explorer._engine.call, args=(wait,))
    blocker.start()
    page.get_by_role("dialog").get_by_role("button", name="Export").click()
    driver.click("Cancel")
    blocker.join()
    expect(page.locator(".notices")).to_contain_text("Cancelled")
    assert not list((files[0].parent / "somscape-exports").iterdir())


def test_refused_column_settings_give_way_to_those_in_use(page, driver, table):
    explorer = driver.open_explorer(table[["alpha", "kind"]], somscape.Atlas(n_landmarks=16))
    driver.press("e")
    driver.click("Columns", "tab")
    driver.choose("Transform", "asinh")
    driver.enter_text("Cofactor", "3")
    assert str(explorer.atlas.preprocessor_.transforms_["alpha"]) == "asinh(3)"
    driver.enter_text("Cofactor", "0")
    expect(page.get_by_label("Cofactor")).to_have_value("3")
    driver.click("Shapes the map", "checkbox")
    expect(page.locator(".notices")).to_contain_text("at least one column")
    expect(page.get_by_label("Shapes the map")).to_be_checked()

    driver.click("Colour", "tab")
    driver.click("Column", "radio")
    expect(page.locator(".legend")).to_contain_text("asinh(3)")
    assert page.locator(".legend .ticks span").count() >= 3


def test_keys_work_after_a_click_and_the_view_follows_the_layout(page, driver, explorer, atlas):
    driver.press("e")
    driver.click("Train", "tab")
    page.get_by_label("Number of landmarks").fill("100")
    driver.click("Scatter landmarks")
    scattered = explorer.atlas
    page.keyboard.press(" ")
    driver.wait_for_frames(driver.get_frame()["revision"] + 25)
    driver.press(" ")
    trained, box = explorer.atlas, page.locator(".map").bounding_box()
    assert (trained.landmarks_ != scattered.landmarks_).any()
    assert np.ptp(trained.positions_) > np.ptp(scattered.positions_)
    points = driver.to_screen(trained.positions_) - [box["x"], box["y"]]
    assert ((points > 0) & (points < [box["width"], box["height"]])).all()

    driver.click("Alpha", "slider")
    driver.press("Control+z")
    assert_array_equal(explorer.atlas.landmarks_, scattered.landmarks_)
    driver.click("Reset to the map as opened")
    assert_array_equal(explorer.atlas.landmarks_, atlas.landmarks_)


def test_legends_and_tooltips_show_text_in_full_and_as_text(page, driver, table, atlas):
    doses = [f"<b>A treatment with a name as long as this one</b> {n} nM" for n in (100, 20, 3)]
    note = "word " * 80 + "end"
    driver.open_explorer(table.assign(dose=np.repeat(doses, 1000), note=note), atlas)
    driver.click("Colour", "tab")
    driver.click("Column", "radio")
    driver.choose("Column", "dose")
    assert list(driver.read_legend()) == doses[::-1]
    page.mouse.move(*driver.to_screen(atlas.transform(table)[1200]))
    expect(page.get_by_role("tooltip")).to_contain_text(table.columns[4])
    expect(page.get_by_role("tooltip")).to_contain_text(note)
    is_clipped = "list => list.some((element) => element.scrollWidth > element.clientWidth)"
    assert not page.locator(".legend .label, .tooltip .text dd").evaluate_all(is_clipped)
    assert page.locator("img, b").count() == 0


def test_the_view_is_saved_as_an_image_in_the_legend_colors(page, driver, explorer, atlas, table):
    with page.expect_download() as download:
        driver.click("Save the view as PNG")
    image = np.asarray(Image.open(download.value.path()).convert("RGB"), float)
    box, xy = page.locator(".map").bounding_box(), atlas.transform(table)
    assert len(image) == box["height"]
    assert image.shape[1] >= box["width"] + 200
    for cluster, channel in enumerate([2, 0, 1]):  # Blue, orange and green.
        x, y = driver.to_screen(xy[atlas.labels_ == cluster]).T
        pixels = image[(y - box["y"]).astype(int), x.astype(int)]
        assert np.mean(pixels.argmax(axis=1) == channel) > 0.9


def test_the_map_and_the_controls_fit_a_small_window(page, driver, explorer):
    scale = driver.get_viewport()["x_scale"]
    page.set_viewport_size({"width": 800, "height": 560})
    try:
        page.wait_for_function(f"() => frames_by_view.map.viewport.x_scale < {scale}")
        driver.press("e")
        for role, name in [("tab", "Clusters"), ("tab", "Columns"), ("button", "Export")]:
            expect(page.get_by_role(role, name=name, exact=True)).to_be_in_viewport(ratio=0.99)
    finally:
        page.set_viewport_size({"width": 1280, "height": 720})
