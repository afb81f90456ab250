import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.io.fcs.builders import build_fcs, simulate_fluorescence

MARKUP = "<b id=x>a&b"
NAMES = ["制御性T細胞", "CD45RA- CCR7+ central memory CD4 T cells, activated, second subset"]
GROUPS = ["control", "高用量の治療群", "treated_with_a_long_compound_name_at_10_mg_per_kg"]

# Lists the table cells outside the window, and the figures' texts that are cut or that collide.
FIND_LAYOUT_FAULTS = """() => {
  const faults = [];
  for (const cell of document.querySelectorAll("td, tbody th")) {
    if (cell.getBoundingClientRect().right > innerWidth) faults.push(cell.textContent);
  }
  for (const svg of document.querySelectorAll("svg")) {
    const outer = svg.getBoundingClientRect(), boxes = [];
    for (const text of svg.checkVisibility() ? svg.querySelectorAll("text") : []) {
      const box = text.getBoundingClientRect(), margin = Math.min(box.width, box.height) / 3;
      const collides = (other) =>
        Math.min(box.right, other.right) - Math.max(box.left, other.left) > margin &&
        Math.min(box.bottom, other.bottom) - Math.max(box.top, other.top) > margin;
      if (box.left < outer.left - 3 || box.right > outer.right + 3 || boxes.some(collides)) {
        faults.push(text.textContent);
      }
      boxes.push(box);
    }
  }
  return faults;
}"""


def open_report(browser, directory):
    """Open the page, and check what must hold for any report, at three widths."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto((directory / "report.html").as_uri())
    for width in (390, 768, 1920):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(FIND_LAYOUT_FAULTS) == []
    assert [event for event in events if not event.startswith("data:")] == [page.url]
    targets = page.eval_on_selector_all("nav a", "links => links.map(link => link.hash.slice(1))")
    assert targets == page.eval_on_selector_all("section", "all => all.map(section => section.id)")
    assert str(directory.parent) not in page.content()
    return page


def read_rows(page, selector):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.eval_on_selector_all(f"{selector} tbody tr", script)


def parse_number(text):
    return float(text.replace("−", "-").removesuffix("%"))


def test_the_report_opens_with_each_population_and_states_the_methods(browser, results, run):
    run("compare", results, "--group", "phase", "--pair", "subject", "--reference", "before")
    page = open_report(browser, results)
    assert page.get_attribute("section", "id") == "populations"
    table = pd.read_csv(results / "differential.csv").query("measure == 'abundance'")
    rows = read_rows(page, "#populations")
    for row, expected in zip(rows, table.sort_values("cluster").itertuples(), strict=True):
        before, after, change, low, high = map(parse_number, [*row[1:4], *row[4].split(" to ")])
        assert [before / 100, after / 100, change, low, high] == pytest.approx(
            [
                expected.mean_before,
                expected.mean_after,
                *table.loc[expected.Index, ["effect", "ci_low", "ci_high"]],
            ],
            abs=0.006,
        )
        assert float(row[5]) == pytest.approx(expected.q, rel=0.06)
    assert "d\N{NO-BREAK SPACE}↑" in rows[2][6]
    assert page.locator("#columns image").count() == 2 * 4  # A map and a color bar for each.
    assert page.locator("#samples svg").count() == 12
    assert "after (6) against before (6)" in page.inner_text("#populations")
    assert "Left out" in page.inner_text("#method")
    paragraph = page.inner_text("#paragraph")
    for part in ("3,900 rows from 12 samples", "NumPy 2", "(a, b, c, d)", "not transformed"):
        assert part in paragraph
    for part in ("40 landmarks", "k-means", "seed was 0", "linear models", "subject"):
        assert part in paragraph


def test_every_result_is_listed_under_its_whole_name(browser, run, tmp_path):
    rng, files = np.random.default_rng(0), [tmp_path / f"患者{i}.csv" for i in range(12)]
    centers = 12 * rng.normal(size=(12, 9))
    for index, file in enumerate(files):
        rows = centers[np.arange(480) % 12] + rng.normal(size=(480, 9)) + 0.7 * (index % 3)
        pd.DataFrame(rows, columns=["前方散乱光", "x" * 60, *"abcdefg"]).to_csv(file, index=False)
    sheet, names, output = tmp_path / "sheet.csv", tmp_path / "names.csv", tmp_path / "out"
    columns = {"file": [file.name for file in files], "group": GROUPS * 4, "dose": [0, 1, 2] * 4}
    pd.DataFrame(columns).to_csv(sheet)
    pd.DataFrame({"cluster": range(8), "population": NAMES * 4}).to_csv(names, index=False)
    run("map", *files, "--samples", sheet, "-o", output, "--landmarks", 60, "--clusters", 12)
    run("label", output, names)
    run("compare", output, "--trend", "dose", "--name", "dose")
    run("compare", output, "--group", "group")

    page = open_report(browser, output)
    for section, file in (("differences", "differential"), ("differences1", "differential_dose")):
        significant = pd.read_csv(output / f"{file}.csv").query("q <= 0.05")
        listed = [parse_number(row[-3]) for row in read_rows(page, f"#{section}")]
        assert len(significant) > 40
        assert sorted(listed) == pytest.approx(sorted(significant["effect"]), abs=0.006)
    assert [row[0] for row in read_rows(page, "#populations")[:2]] == NAMES
    assert NAMES[0] in page.locator("#abundance details text").all_text_contents()
    assert "0+2" not in page.text_content("main")
    assert page.evaluate("[...document.fonts].map(font => font.status)") == ["loaded"]


def test_two_hundred_samples_stay_readable_and_names_stay_text(browser, run, tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "in").mkdir()
    for i in range(200):
        table = pd.DataFrame(rng.normal(size=(20, 2)), columns=[MARKUP, "$y$"])
        table.to_csv(tmp_path / f"in/{i:03} a&amp;b.csv", index=False)
    sheet = tmp_path / "in/samples.csv"
    files = sorted(path.name for path in sheet.parent.iterdir())
    pd.DataFrame({"file": files, "group": np.repeat(["early", "late"], 100)}).to_csv(sheet)
    options = "--samples", sheet, "--landmarks", 20, "--title", MARKUP
    run("map", tmp_path / "in", "-o", tmp_path / "out", *options)

    page = open_report(browser, tmp_path / "out")
    assert page.locator("#x").count() == 0
    assert page.inner_text("h1") == MARKUP
    assert MARKUP in page.locator("#clusters text").all_text_contents()
    assert [row[0] for row in read_rows(page, "#samples")] == [name[:-4] for name in files]
    assert page.locator("#samples svg:visible").count() == 24
    assert page.locator("#samples svg:visible", has_text="late").count() == 12
    assert page.evaluate("document.documentElement.scrollHeight") < 7000
    page.click("#samples summary")
    assert page.locator("#samples svg:visible").count() == 200


def test_no_text_cell_or_title_row_reaches_the_report(run, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 3)).round(3), columns=list("abc")).assign(
        address=[f"{row + 12} Secret Street" for row in range(200)],
        remark=["Secret remark"] * 200,
        mixed=[*range(199), "Secret note"],
    )
    text = f"Patient: Secret Name\n\n{table.to_csv(index=False)}"
    (tmp_path / "table.csv").write_text(text)
    run("map", tmp_path / "table.csv", "-o", tmp_path / "out", "--landmarks", 20)
    assert "Secret" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_compare_does_not_import_matplotlib(results):
    code = """if True:
        import atexit, os, sys
        from somscape.cli.app import main
        atexit.register(lambda: "matplotlib" in sys.modules and os._exit(1))
        main(sys.argv[1:])"""
    arguments = ["compare", results, "--group", "phase", "--pair", "subject"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)


def test_the_methods_state_the_compensation_and_each_transform(run, tmp_path):
    values = simulate_fluorescence(3000, 2) @ [[1, 0.2], [0, 1]]
    keywords = {"$SPILLOVER": "2,FITC-A,PE-A,1,0.2,0,1"}
    (tmp_path / "a.fcs").write_bytes(build_fcs(values, ["FITC-A", "PE-A"], keywords=keywords))
    options = "--cofactor", "FITC-A=150", "--cofactor", "PE-A=200", "--landmarks", 20
    run("map", tmp_path / "a.fcs", "-o", tmp_path / "out", *options)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "own spillover matrix. Values were transformed by asinh(x/150) for FITC-A; " in page
