"""The plot, the heat map, the table and sub-maps in Chromium."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def explorer(driver, files, atlas):
    return driver.open_explorer(files, atlas)


def test_the_plot_and_the_map_share_the_selection(page, driver, explorer, atlas, table):
    driver.click("Plot", "radio")
    driver.choose("Y", "gamma")
    driver.draw_lasso(driver.to_plot_positions([[6, 6], [6, 17], [-5, 17], [-5, 6]]), "plot")
    assert_array_equal(explorer.selection, np.arange(2000, 3000))

    screenshot = page.locator(".plot").screenshot()
    driver.enclose_points(atlas.transform(table)[:1000])
    assert_array_equal(explorer.selection, np.arange(1000))
    assert page.locator(".plot").screenshot() != screenshot
    page.mouse.move(*driver.to_screen(driver.to_plot_positions([[0, 12]])[0], "plot"))
    expect(page.get_by_role("tooltip")).to_contain_text("three")


def test_clusters_are_picked_merged_and_named_in_the_heat_map(page, driver, explorer, atlas, table):
    driver.click("Heat map", "radio")
    rows = page.locator(".heatmap tbody tr")
    median = table["alpha"][atlas.labels_ == 0].median()
    assert rows.first.locator(".cell").first.get_attribute("title").endswith(f" {median:.3g}")
    rows.nth(0).click()
    driver.wait_until_drawn()
    rows.nth(2).click(modifiers=["Shift"])
    driver.wait_until_drawn()
    assert_array_equal(explorer.selection, np.flatnonzero(atlas.labels_ != 1))
    page.get_by_label("Name of the picked clusters").fill("Merged")
    driver.click("Merge 2")
    expect(rows).to_have_count(2)
    assert explorer.atlas.cluster_names_ == ("Merged", "", "Merged")


def test_a_search_selects_rows_which_the_table_lists(page, driver, explorer):
    driver.click("Table", "radio")
    driver.enter_text("Search", "TWO")
    assert_array_equal(explorer.selection, np.arange(1000, 2000))
    driver.click("Next page")
    expect(page.locator(".pane-footer:visible")).to_contain_text("51–100 of 1,000 selected rows")
    cells = page.locator(".row-table tbody tr").first.locator("td").all_inner_texts()
    assert {"<b>two</b>", "left", "1050"} <= set(cells)


def test_a_population_is_mapped_again_with_a_way_back(page, driver, explorer, atlas):
    driver.enter_text("Name of cluster 1", "Parent")
    page.locator(".legend button", has_text="Parent").click()
    driver.click("Map this population")
    expect(page.locator(".status")).to_contain_text("1,000 rows")
    expect(page.locator(".title")).to_have_text("Parent")
    driver.click("Clusters", "tab")
    driver.click("Select cluster 0")
    assert set(atlas.labels_[explorer.selection]) == {1}
    driver.click("Back")
    assert explorer.atlas.populations_ == ("Parent",)


def test_rows_are_colored_by_the_effects_that_compare_found(
    page, driver, table, atlas, run_cli, tmp_path
):
    sizes = {
        f"{name}{i}": size + 9 * i for name, size in [("a", 100), ("b", 900)] for i in range(3)
    }
    for name, size in sizes.items():
        table[1000 - size :].to_parquet(tmp_path / f"{name}.parquet")
    sheet, results = tmp_path / "sheet.csv", tmp_path / "results"
    sheet.write_text("sample,group\n" + "".join(f"{name},{name[0]}\n" for name in sizes))
    atlas.save(tmp_path / "a.somscape")
    run_cli(
        "apply",
        tmp_path / "a.somscape",
        *sorted(tmp_path.glob("*.parquet")),
        "--samples",
        sheet,
        "-o",
        results,
    )
    explorer = driver.open_explorer(results)
    driver.click("Colour", "tab")
    driver.click("Comparison", "radio")
    expect(page.locator(".notices")).to_contain_text("no comparison yet")

    run_cli("compare", results, "--group", "group")
    driver.click("Comparison", "radio")
    expect(page.locator(".legend")).to_contain_text("abundance: b vs a")
    workspace = explorer._engine.call(lambda session: session.workspace)
    projected = workspace.project_all()
    effects = pd.read_csv(results / "differential.csv").query("measure == 'abundance'")
    expected = effects.set_index("cluster")["effect"][atlas.landmark_clusters_[projected.landmark]]
    levels = workspace.color_map.get_colors(projected).codes
    assert_allclose(levels, 127.5 * (1 + expected / expected.abs().max()), atol=0.6)
