import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.text import Text
from PIL import Image

import somscape

VERSION1 = Path(__file__).parents[1] / "stored/version1/results"
EXPECTED_TEXTS = {
    "map": "1,198 rows in 8 samples",
    "markers": "The map by column",
    "heatmap": "The median of each column",
    "densities": "The distribution of each column",
    "abundance": "lines join pairs",
    "differential": "treated against control",
    "samples": "donor1_control",
}


def get_texts(figure):
    return [text.get_text() for text in figure.findobj(Text) if text.get_text()]


@pytest.mark.parametrize("kind", EXPECTED_TEXTS)
def test_each_kind_is_drawn_from_version1_results(kind, run, tmp_path, contents):
    directory, output = shutil.copytree(VERSION1, tmp_path / "results"), tmp_path / "new/figure.svg"
    run("plot", directory, kind, "-o", output)
    texts = [element.text for element in ElementTree.parse(output).iterfind(".//{*}text")]
    assert EXPECTED_TEXTS[kind] in " ".join(texts)
    assert texts == get_texts(somscape.plot(directory, kind))
    assert contents(directory) == contents(VERSION1)


def test_the_suffix_chooses_the_format(run, study, tmp_path):
    for suffix in ("PNG", "pdf"):
        run("plot", study.mapped, "heatmap", "-o", tmp_path / f"figure.{suffix}")
    assert Image.open(tmp_path / "figure.PNG").info["dpi"] == pytest.approx((300, 300), abs=0.1)
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_options_choose_groups_comparison_columns_and_title(run, results):
    run("compare", results, "--group", "phase", "--pair", "subject", "--reference", "before")
    run("compare", results, "--group", "day", "--subject", "subject", "--name", "days")
    assert "after against before" in get_texts(somscape.plot(results, "differential"))
    texts = get_texts(somscape.plot(results, "differential", name="days", columns="d", title="T"))
    assert {"T", "day1 against day0", "d"} <= set(texts)
    assert "a" not in texts
    texts = get_texts(somscape.plot(results, "densities", group="DAY", columns=["c,a"], title=""))
    assert [text for text in texts if text[0].isalpha()] == ["day0", "day1", "c", "a"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["differential"], "Run `somscape compare` first"),
        (["abundance", "--name", "x"], "no comparison named 'x'"),
        (["abundance", "--group", "x"], "no column 'x'"),
        (["markers", "--columns", "x"], "'x'"),
        (["map", "--columns", "a"], "not to map"),
        (["map", "-o", "figure.jpg"], "must end in .pdf, .svg, .png"),
    ],
)
def test_invalid_requests_are_explained_and_write_nothing(arguments, message, run, study, tmp_path):
    printed = run("plot", study.mapped, "-o", tmp_path / "figure.pdf", *arguments, status=2)
    assert message in printed.err
    assert not list(tmp_path.iterdir())
