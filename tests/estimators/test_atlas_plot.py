import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from somscape import Atlas, InputError
from somscape.plotting.palettes import get_category_colors

GROUPS = np.random.default_rng(0).choice(3, 3000, p=[0.5, 0.3, 0.2])
FEATURES = pd.DataFrame(
    12 * np.eye(3)[GROUPS] + np.random.default_rng(1).normal(size=(3000, 3)), columns=list("abc")
)
FRAME = FEATURES.assign(
    text=np.array(["north", "south", None])[GROUPS],
    size=pd.Categorical.from_codes(GROUPS, ["small", "medium", "large"]),
    flag=GROUPS == 1,
    price=np.where(GROUPS == 2, np.nan, 100 * GROUPS + 1000),
    date=pd.to_datetime(["2001-01-01", "2004-01-01", "2007-01-01"])[GROUPS],
    note=[f"note {row}" for row in range(3000)],
)


@pytest.fixture(scope="module")
def atlas():
    return Atlas(50, 3).fit(FEATURES).label({0: "first"})


def get_texts(figure):
    assert isinstance(figure, Figure)
    return [text.get_text() for text in figure.findobj(Text) if text.get_text()]


def get_legend(figure):
    texts = get_texts(figure)
    return {texts[i + 1]: round(float(t[:-1])) for i, t in enumerate(texts) if t.endswith("%")}


def test_clusters_are_drawn_with_or_without_rows(atlas):
    assert "first" in get_texts(atlas.plot())
    assert list(get_legend(atlas.plot(FRAME, color="population")))[:2] == ["first", "cluster 1"]


@pytest.mark.parametrize(
    ("color", "expected"),
    [
        ("text", {"north": 50, "south": 30, "missing": 20}),
        ("SIZE", {"small": 50, "medium": 30, "large": 20}),
        (FRAME["flag"], {"False": 70, "True": 30}),
        (np.where(GROUPS % 2, "odd", "even"), {"even": 70, "odd": 30}),
    ],
)
def test_categories_are_listed_with_their_fractions(atlas, color, expected):
    assert get_legend(atlas.plot(FRAME, color=color)) == pytest.approx(expected, abs=2)


def test_each_row_has_the_color_of_its_own_category(atlas, tmp_path):
    paths = [tmp_path / "z.csv", tmp_path / "a.csv"]
    FRAME[:1000].to_csv(paths[0], index=False)
    FRAME[1000:].to_csv(paths[1], index=False)
    image = atlas.plot(paths, color="size").axes[0].images[0]
    pixels, (left, right, bottom, top) = np.asarray(image.get_array()), image.get_extent()
    x, y = atlas.transform(FEATURES).T
    columns, rows = (x - left) / (right - left), (top - y) / (top - bottom)
    indices = (np.clip([rows, columns], 0, 0.999).T * pixels.shape[:2]).astype(int)
    absorbed = 255.0 - pixels[*indices.T]
    palette = 255.0 - get_category_colors(3)[::-1]  # The texts are sorted: large, medium, small.
    similarity = absorbed @ (palette / np.linalg.norm(palette, axis=1, keepdims=True)).T
    assert (similarity.argmax(axis=1) == GROUPS).mean() > 0.98
    assert get_legend(atlas.plot(paths, color="sample")) == {"z": 33, "a": 67}


@pytest.mark.parametrize(("color", "tick"), [("c", "10"), ("price", "1,050"), ("date", "2,004")])
def test_numbers_and_dates_get_a_color_bar(atlas, color, tick):
    assert tick in get_texts(atlas.plot(FRAME, color=color))


def test_rare_categories_are_merged(atlas):
    legend = get_legend(atlas.plot(FRAME, color="note"))
    assert (len(legend), legend["other or missing"]) == (40, 99)


def test_annotations_of_anndata_are_columns(atlas):
    index = FRAME.index.astype(str)
    adata = anndata.AnnData(FEATURES.set_axis(index), obs=FRAME[["size", "price"]].set_axis(index))
    assert "medium" in get_legend(atlas.plot(adata, color="size"))
    assert "1,050" in get_texts(atlas.plot(adata, color="price"))


@pytest.mark.parametrize(("color", "message"), [([1, 2], "3,000 rows"), ("prize", "price")])
def test_an_invalid_color_is_explained(atlas, color, message):
    with pytest.raises(InputError, match=message):
        atlas.plot(FRAME, color=color)
