import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somscape import InputError
from somscape.comparison.design import sum_by_code
from somscape.comparison.populations import Denominator, Populations


def test_repeated_samples_are_averaged_by_subject(make_design):
    design = make_design(groups=list("aaaaabbbb"), subjects=[0, 0, 0, 1, 1, 2, 3, 3, 3])
    assert design.describe_contrasts() == "b (2) against a (2)"
    values = np.array([[1, 2, 3, 4, np.nan, 6, 7, 8, 9]])
    assert_allclose(design.average_known(values), [[2, 4, 6, 8]])


def test_subjects_in_both_groups_become_pairs(make_design):
    design = make_design(groups=list("aabb") * 3, subjects=np.arange(12) // 4)
    assert_array_equal(design.model.blocks, [0, 0, 1, 1, 2, 2])
    assert_array_equal(design.model.tested.ravel(), [0, 1] * 3)


def test_few_subjects_in_both_groups_stay_one_unit_each(make_design):
    design = make_design(groups=list("aabbab"), subjects=[0, 1, 2, 3, 4, 4])
    assert_allclose(design.model.tested.ravel(), [0, 0, 1, 1, 0.5])


def test_incomplete_pairs_are_excluded_from_counts_and_means(make_design):
    design = make_design(groups=list("abababa"), pairs=[0, 0, 1, 1, 2, 2, 3])
    assert design.describe_contrasts() == "b (3) against a (3)"
    assert "s6" in design.notes[0]
    values = np.array([[1, np.nan, 3, 4, 5, 6, 7]])
    assert_allclose(design.average_known(values), [[np.nan, np.nan, 3, 4, 5, 6]])


def test_covariate_that_is_constant_within_pairs_is_harmless(make_design):
    covariates = {"sex": list("ffmmff")}
    design = make_design(groups=[0, 1] * 3, pairs=np.arange(6) // 2, covariates=covariates)
    assert design.covariate_names == ["sex (2 levels)"]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("age", ["31", "4,5", "52", "38", "#DIV/0!", "NA", "7", "9"], "age (numeric)"),
        ("weight", [f"{i * i} kg" for i in range(8)], "weight (numeric)"),
        ("Plate", [1, 1, 2, 2, 3, 3, 3, 3], "Plate (3 levels)"),
        ("arm", ["A1", "A1", "A2", "A2", "A3", "A3", "A3", "A3"], "arm (3 levels)"),
        ("arm", pd.Series([1, 1, 2, 2, 3, 3, 3, 3], dtype="category"), "arm (3 levels)"),
        ("day", ["2024-01-03"] * 4 + ["2024-01-09"] * 4, "day (2 levels)"),
    ],
)
def test_covariates_are_numeric_or_categorical(name, values, expected, make_design):
    assert make_design(groups=[0, 1] * 4, covariates={name: values}).covariate_names == [expected]


@pytest.mark.parametrize(
    "texts", [["0", "2,5 uM", "10 uM"], ["day 0", "Day 2.5", "day 10"], ["0", "25e-1", "+10"]]
)
def test_trend_is_parsed_with_its_unit(texts, make_design):
    assert_allclose(make_design(trend=texts).trend, [0, 2.5, 10])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"covariates": {"age": [3, 1, 4, 1, 5, 9], "site": list("xyxyxy")}},
            "groups is confounded with site,",
        ),
        ({"batches": list("xyxyxy")}, "groups is confounded with batches"),
        (
            {
                "pairs": [0, 0, 1, 1, 2, 2],
                "covariates": {"u": [1, 2, 4, 7, 1, 1], "v": list("aabaaa")},
            },
            "no residual degrees of freedom: 6 samples .* groups, pairs, u, v",
        ),
        ({"subjects": [0, 1] * 3}, "no residual degrees of freedom: 2 values of subjects"),
        ({"covariates": {"age": ["3", "1", "4", "?", "5", "9"]}}, "mixes numbers with '\\?'"),
        ({"trend": range(6)}, "either groups"),
        ({"groups": None, "trend": ["1 uM"] * 3 + ["1 mM"] * 3}, "one unit"),
        ({"groups": None, "trend": ["1", "10", "1,000"] * 2}, "thousands or decimals"),
        ({"groups": None, "trend": ["5", "500", "1.080"] * 2}, "thousands or decimals"),
        ({"covariates": {"age": ["3", "1", "4", "x0", "5", "9"]}}, "mixes numbers with 'x0'"),
        ({"groups": None, "trend": ["1", "1.0"] * 3}, "needs two values"),
    ],
)
def test_invalid_design_names_its_columns(options, message, make_design):
    options = {key: v for key, v in ({"groups": [0, 1] * 3} | options).items() if v is not None}
    with pytest.raises(InputError, match=message):
        make_design(**options)


def test_denominator_selects_by_name_path_or_cluster():
    populations = Populations(["T/CD4", "T/CD8", "Tumor", "", "T/CD4"])
    counts = np.array([[1, 10, 100, 1000]])
    for parent, ignore, expected in [
        (["t"], [], 11),
        ([], ["3"], 111),
        (["T", "3"], ["0+4"], 1010),
    ]:
        denominator = Denominator.from_names(populations, parent, ignore)
        assert denominator.compute_totals(counts) == [expected]
    with pytest.raises(InputError, match="no population 'B', but T/CD4"):
        Denominator.from_names(populations, ["B"])


def test_numeric_name_does_not_collide_with_a_cluster_number():
    assert Populations(["2", "", ""]).labels == ["2", "1", "cluster 2"]


@pytest.mark.parametrize("code_count", [1, 7, 200, 500])
def test_sum_by_code_matches_numpy(code_count):
    rng = np.random.default_rng(0)
    values, codes = rng.normal(size=(2, 500)), rng.permutation(500) % code_count
    assert_allclose(sum_by_code(values, codes), [np.bincount(codes, row) for row in values])
