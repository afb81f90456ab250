"""Parsing marker tables, and naming rows by them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import somscape
from somscape import InputError
from somscape.estimators.atlas.marker_table import parse_marker_table

MARKERS = ["CD3", "CD4", "HLA-DR"]
LISTS = {"CD4 T": "CD3+,CD4+,HLA-DR-", "Other T": "CD3+,CD4-"}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    kind = rng.choice(3, 1500, p=[0.6, 0.1, 0.3])
    levels = np.array([[4, 4, 0], [4, 0, 0], [0, 0, 4]])
    frame = pd.DataFrame(rng.normal(levels[kind], 0.5), columns=MARKERS)
    return frame.assign(kind=np.array(["CD4 T", "Other T", "unassigned"])[kind])


@pytest.fixture(scope="module")
def atlas(table):
    return somscape.Atlas(n_landmarks=16, n_clusters=3, n_references=0).fit(table)


def test_listed_populations_are_named_and_others_are_unassigned(atlas, table, caplog):
    named = atlas.fit_marker_table(table, LISTS | {"Absent": "CD3-,CD4+"})
    assert (named.annotate(table).population == table.kind).mean() > 0.99
    assert "No rows matched Absent" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "Populations,CD3,CD4,HLA-DR\nCD4 T,1,1,-1\nOther T,1,-1,\n",
        "My panel\n\n;cd3;cd4;hladr\nCD4 T;+;pos;−1\n\nOther T;1,0;-;0\n",
        "name,CD3,CD4,HLA-DR,Remarks\nCD4 T,1E+00,1,-1,see notes\nOther T,1,-1,,\n",
        "CD3,CD4,HLA-DR,Cell type\n+1,1.0,-1.0,CD4 T\n1,-1,NA,Other T\n",
        'Name,Markers,Notes\nCD4 T,"CD3+,CD4+,HLADR-",x\nOther T,"CD3+, CD4-",y\n',
        "subset\tgating\nCD4 T\tCD3+CD4+ HLA-DR–\nOther T\tCD4- CD3+\n",
        LISTS,
        {"CD4 T": ["CD3+", "CD4+", "HLA-DR-"], "Other T": {"CD3": 1, "CD4": -1}},
        pd.DataFrame([[1, 1, -1], [1, -1, None]], list(LISTS), MARKERS),
        pd.DataFrame({"population": list(LISTS), "markers": list(LISTS.values())}),
    ],
)
def test_every_format_gives_the_same_table(atlas, tmp_path, content):
    if isinstance(content, str):
        (tmp_path / "markers.csv").write_text(content, encoding="utf-8")
        content = tmp_path / "markers.csv"
    parsed = parse_marker_table(content, atlas.preprocessor_)
    assert (parsed.names, parsed.columns) == (list(LISTS), [0, 1, 2])
    assert_array_equal(parsed.signs, [[1, 1, -1], [1, -1, 0]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"T": "CD33+"}, "No column matches 'CD33'. The nearest: CD3"),
        ({"T": "kind+"}, "not one of the columns that the atlas was fitted to"),
        ({"T": "CD3+,CD4"}, "'CD4', which ends in neither"),
        ({"T": "CD3+,CD3-"}, "both positive and negative"),
        ({"T": {"CD3": 0.5}}, "must be \\+1, -1 or empty"),
        ({"T": {"CD3": 1, "CD4": 0}}, "0 is ambiguous"),
        ({"T": "CD3+", "U": "CD3+"}, "T, U have the same markers"),
        ({"T": ""}, "no positive or negative marker"),
        ({"": "CD3+"}, "no population name"),
        ({}, "lists no population"),
        (pd.DataFrame({"CD3": [1], "CD4": [1]}), "first column must name the populations"),
        (3, "must be a path"),
    ],
)
def test_invalid_tables_are_refused(atlas, table, content, message):
    with pytest.raises(InputError, match=message):
        atlas.fit_marker_table(table, content)
