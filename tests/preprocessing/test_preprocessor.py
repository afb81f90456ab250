import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.utils.estimator_checks import parametrize_with_checks

from somscape import InputError, Preprocessor
from somscape._base.serialization import read_archive, write_archive
from somscape._data.adapters.memory import MatrixSource
from somscape._data.schema import Column
from somscape.preprocessing.panel import build_panel
from somscape.preprocessing.transforms import Transform

PANEL = (
    Column("Time", left_out="time"),
    Column("FSC-A", left_out="scatter"),
    Column("FL1-A", "CD4 FITC", measurement_type="linear"),
    Column("FL1-H", "CD4 FITC", left_out="same detector", measurement_type="linear"),
    Column("FL2-A", "HLA-DR", measurement_type="linear"),
    Column("FL3-A", "CD45", measurement_type="linear"),
    Column("FL4-A", "141Pr_CD45RA", measurement_type="linear"),
)


def make_source(values, schema):
    source = MatrixSource(values)
    source.schema, source.named = tuple(schema), True
    return source


@pytest.fixture(scope="module")
def flow():
    rng = np.random.default_rng(0)
    values = rng.normal(0, 50, (5000, 7)) + (rng.random((5000, 7)) < 0.3) * 1e4
    values[:, 1] = rng.uniform(1e4, 2e5, 5000)
    return make_source(values.astype(np.float32), PANEL)


@parametrize_with_checks([Preprocessor(), Preprocessor(transformation="asinh", scale=True)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (None, ["FL1-A", "FL2-A", "FL3-A", "FL4-A"]),
        (["cd45", "fl1-h"], ["FL3-A", "FL1-H"]),
        ("hladr, CD45RA", ["FL2-A", "FL4-A"]),
        ("CD4 FITC (FL1-H)", ["FL1-H"]),
        ("cd4*", ["FL1-A", "FL3-A"]),
        ("*-H", ["FL1-H"]),
        (r"re:^fl[2-3]{1,2}", ["FL2-A", "FL3-A"]),
        ([1, -1, "FSC-A"], ["FSC-A", "FL4-A"]),
    ],
)
def test_columns_by_channel_marker_pattern_or_position(flow, columns, expected):
    assert list(Preprocessor(columns).fit(flow).columns_) == expected


def test_every_column_that_is_left_out_has_a_reason(flow):
    fitted = Preprocessor(exclude=["*CD45*", "Time"]).fit(flow)

    assert fitted.left_out_ == {
        "Time": "time",
        "FSC-A": "scatter",
        "FL1-H": "same detector",
        "FL3-A": "excluded",
        "FL4-A": "excluded",
    }
    assert fitted.describe()[0] == "Using 2 of 7 columns: CD4 FITC (FL1-A), HLA-DR."


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": "CD4"}, r"could be CD4 FITC \(FL1-A\) or CD4 FITC \(FL1-H\)"),
        ({"columns": "HLA-DQ"}, "nearest: HLA-DR"),
        ({"exclude": "zzz*"}, "There are: Time, FSC-A"),
        ({"columns": "re:("}, "not a regular expression"),
        ({"columns": 7}, "no column 7"),
        ({"exclude": "*"}, "No column is left"),
        ({"cofactors": {"CD455": 5}}, "nearest: CD45"),
        ({"cofactors": -1}, "cofactor must be"),
        ({"scale": "yes"}, "scale must be"),
        ({"panel": {"name": ["FL1-A"]}}, "needs the columns channel"),
        ({"panel": {"channel": ["FL9-A"]}}, "In the panel: No column matches 'FL9-A'"),
        ({"panel": {"channel": ["FL1-A"], "marker_class": ["lineage"]}}, "type, state or none"),
    ],
)
def test_mistakes_are_named(flow, settings, message):
    with pytest.raises(InputError, match=message):
        Preprocessor(**settings).fit(flow)


def test_a_panel_fits_on_types_and_names_the_markers(flow):
    panel = pd.DataFrame(
        {
            "fcs_colname": ["FL1-A", "fl2-a", "FL3-A", "absent", None],
            "Antigen": ["CD4", None, "pS6", "x", None],
            "Marker class": ["type", "Type ", "state", "none", None],
        }
    )
    fitted = Preprocessor(panel=panel).fit(flow)

    assert (fitted.columns_, fitted.state_columns_) == (("FL1-A", "FL2-A"), ("FL3-A",))
    assert [fitted.titles_[name] for name in ("FL1-A", "FL2-A", "FL3-A")] == [
        "CD4",
        "HLA-DR",
        "pS6",
    ]
    assert fitted.left_out_["FL4-A"] == "not in the panel"


def test_default_transforms_follow_the_signal(flow):
    measurement_types = ["plain", "mass", "linear", "log", "transformed"]
    source = make_source(
        flow.matrix[:, 2:], [Column(s, measurement_type=s) for s in measurement_types]
    )
    transforms = Preprocessor().fit(source).transforms_

    assert [t.kind for t in transforms.values()] == ["none", "asinh", "asinh", "log", "none"]
    assert transforms["mass"].parameters == (5,)
    assert transforms["linear"].parameters[0] == pytest.approx(1.96 * 50, rel=0.05)


def test_transforms_and_cofactors_per_channel(flow):
    fitted = Preprocessor(
        transformation={"*": "logicle", "HLA-DR": "none"}, cofactors={"cd45": 150}, scale=False
    ).fit(flow)

    assert [t.kind for t in fitted.conversion_.transforms] == [
        "logicle",
        "none",
        "asinh",
        "logicle",
    ]
    assert fitted.transforms_["Time"] == Transform("none")
    assert_allclose(fitted.transform(flow)[:, 2], np.arcsinh(flow.matrix[:, 5] / 150), 3e-6)


@pytest.mark.parametrize("offset", [0, 50, 150])
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_without_negatives_the_cofactor_is_still_near_the_noise(offset, unit):
    rng = np.random.default_rng(0)
    values = np.maximum(rng.normal(offset, 50, 9000) + (rng.random(9000) < 0.3) * 1e4, 0) * unit
    source = make_source(values[:, None], [Column("FL1", measurement_type="linear")])

    (cofactor,) = Preprocessor().fit(source).transforms_["FL1"].parameters

    assert 15 < cofactor / unit < 200


def test_a_few_slight_negatives_do_not_stretch_the_noise():
    values = np.random.default_rng(0).lognormal(7, 0.5, (9000, 1))
    values[:30] = -1
    source = make_source(values, [Column("FL1", measurement_type="linear")])

    assert Preprocessor().fit(source).transforms_["FL1"].parameters[0] > 50


@pytest.mark.parametrize("outlier_count", [25, 200])
@pytest.mark.parametrize("offset", [0, 250])
def test_negative_outliers_do_not_change_the_cofactor_much(outlier_count, offset):
    rng = np.random.default_rng(0)
    values = rng.normal(offset, 70, (9000, 1)) + (rng.random((9000, 1)) < 0.3) * 5000
    values[:outlier_count] = rng.normal(-40_000, 3000, (outlier_count, 1))
    source = make_source(values, [Column("FL1", measurement_type="linear")])

    assert 20 < Preprocessor().fit(source).transforms_["FL1"].parameters[0] < 700


def test_one_of_several_embeddings_must_be_selected():
    rng = np.random.default_rng(0)
    table = pa.table({name: rng.random((9, 12)).tolist() for name in ("text1", "image")})

    with pytest.raises(InputError, match="several embeddings: text1, image"):
        Preprocessor().fit(table)
    assert Preprocessor("text1").fit(table).columns_ == tuple(f"text1{j}" for j in range(12))
    assert Preprocessor(exclude="text1").fit(table).columns_[0] == "image0"


def test_genes_that_end_in_zero_are_not_embeddings(flow):
    genes = [Column(name, measurement_type="embedding") for name in ("IL10", "CXCL10")]
    assert len(Preprocessor().fit(make_source(flow.matrix[:, :2], genes)).columns_) == 2


def test_fcs_colname_wins_over_channel(flow):
    panel = {"channel": ["142"], "fcs_colname": ["FL2-A"]}
    assert Preprocessor(panel=panel).fit(flow).columns_ == ("FL2-A",)


def test_the_panel_of_a_fit_reproduces_it(flow):
    first = Preprocessor(["FSC-A", "FL2-A", "cd45"], transformation={"cd45": "logicle"}).fit(flow)
    panel = build_panel(first._columns)

    assert_array_equal(Preprocessor(panel=panel).fit_transform(flow), first.transform(flow))
    assert Preprocessor(panel=panel, cofactors=7).fit(flow).transforms_["FL3-A"].parameters == (7,)


def test_titles_are_short_where_that_is_unambiguous(flow):
    markers = ["141Pr_CD7", "CD21;FITC;530/30", "Viability (c)", "a", "X", "X", None]
    schema = [Column(name, marker) for name, marker in zip("abcdefg", markers, strict=True)]
    fitted = Preprocessor().fit(make_source(flow.matrix, schema))
    titles = list(fitted.titles_.values())

    assert titles == ["CD7", "CD21", "Viability", "a (d)", "X (e)", "X (f)", "g"]
    assert fitted._columns.find_names(titles) == list("abcdefg")


def test_a_single_channel_is_fitted_with_scatter(flow):
    fitted = Preprocessor().fit(make_source(flow.matrix[:, :3], PANEL[:3]))
    assert fitted.columns_ == ("FL1-A", "FSC-A")


def test_scatter_chosen_beside_fluorescence_does_not_drown_it(flow):
    ranges = np.ptp(Preprocessor(["FSC-A", "CD45"]).fit_transform(flow), axis=0)
    assert ranges[0] == pytest.approx(ranges[1], rel=0.1)


@pytest.mark.parametrize(
    ("load", "scaled"), [(load_wine, True), (load_iris, False), (load_digits, False)]
)
def test_tables_are_standardised_only_when_their_units_differ(load, scaled):
    table = load(as_frame=True).data
    assert (Preprocessor().fit(table).conversion_.scales != 1).any() == scaled


def test_arrays_and_principal_components_are_taken_as_they_are():
    X = (np.random.default_rng(0).normal(size=(500, 20)) * np.geomspace(50, 0.1, 20)).astype("f4")
    wine = load_wine().data.astype(np.float32)

    assert_array_equal(Preprocessor().fit_transform(pd.DataFrame(X).add_prefix("PC")), X)
    assert_array_equal(Preprocessor().fit_transform(wine), wine)


def test_scaling_withstands_outliers_constants_and_rare_flags():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(7, 3, 4000), np.full(4000, 0.1), rng.random(4000) < 0.01])
    X[:20, 0] = 1e9

    result = Preprocessor(scale=True).fit_transform(X)

    assert result[20:, 0].std() == pytest.approx(1, abs=0.1)
    assert not result[:, 1].any()
    assert set(result[:, 2]) == {0, 2}


@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 30), (1.7e18, 1e6), (0, 1e-40), (0, 1e60)])
def test_awkward_numbers_survive_float32(offset, unit):
    X = offset + unit * np.random.default_rng(0).normal(size=(300, 2))
    fitted = Preprocessor().fit(X)
    result = fitted.transform(X)

    assert 1e-12 < result.std() < 1e12
    assert_allclose(fitted.inverse_transform(result), X, 0, unit * 1e-3)


def test_without_centring_the_origin_stays():
    table = load_wine(as_frame=True).data + 1e6
    assert_array_equal(Preprocessor(center=False).fit_transform(table), table.astype("f4"))


def test_skewed_columns_are_transformed_and_empty_ones_excluded():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"a": rng.lognormal(0, 2.5, 3000), "b": rng.normal(size=3000), "c": np.nan}
    )
    fitted = Preprocessor().fit(table)

    assert fitted.left_out_ == {"c": "mostly missing"}
    assert [t.kind for t in fitted.conversion_.transforms] == ["asinh", "none"]
    assert Preprocessor(transformation="none").fit(table).transforms_["a"].kind == "none"


def test_new_data_are_matched_by_name():
    table = load_wine(as_frame=True).data
    fitted = Preprocessor(exclude="ash").fit(table)
    expected = fitted.transform(table)
    shuffled = table.iloc[:, ::-1].drop(columns="ash").assign(extra="x").rename(columns=str.upper)

    assert_array_equal(fitted.transform(shuffled), expected)
    assert_array_equal(fitted.transform(table.to_numpy()), expected)
    assert_array_equal(fitted._pipeline.convert_array(table.to_numpy()[:1]), expected[:1])
    with pytest.raises(InputError, match=r"lack 1 of the 12 columns .*: hue\."):
        fitted.transform(table.drop(columns="hue"))


def test_transformed_values_are_not_transformed_again(flow):
    schema = [Column(column.name, measurement_type="transformed") for column in PANEL]
    with pytest.raises(InputError, match="fitted on raw values of 'FL1-A'"):
        Preprocessor().fit(flow).transform(make_source(flow.matrix, schema))


def test_a_revision_changes_only_what_it_names(flow):
    first = Preprocessor().fit(flow)
    second = first._clone_with(transformation={"cd45": 7}, weights={"HLA-DR": 2}).fit(flow)

    assert second.transforms_ == first.transforms_ | {"FL3-A": Transform("asinh", (7,))}
    assert_array_equal(second.transform(flow)[:, :2], first.transform(flow)[:, :2] * [1, 2])


def test_state_round_trip(flow):
    fitted = Preprocessor(["FSC-A", "cd4*"], transformation={"cd45": "logicle"}).fit(flow)
    file = io.BytesIO()
    write_archive(file, "Preprocessor", fitted.to_state())
    _, state = read_archive(file)
    loaded = Preprocessor.from_state(state)

    assert_array_equal(loaded.transform(flow), fitted.transform(flow))
    assert (loaded.describe(), loaded.get_params()) == (fitted.describe(), fitted.get_params())
    with pytest.raises(InputError, match="corrupt"):
        Preprocessor.from_state(state | {"scales": np.zeros(3)})
