import numpy as np
import pytest

from somscape.comparison.naming import suggest_names

MARKERS = ["CD45", "CD3", "CD20", "IgM"]


def test_markers_that_set_a_cluster_apart_name_it():
    medians = np.array([[5, 4, 0, 0], [5, 0, 4, 3], [5, 0, 3, 0], [5, 0, 0, 0], [np.nan] * 4])
    names = suggest_names(medians, MARKERS, markers=True)
    assert names == ["CD3+", "CD20+ IgM+", "CD20+", "no distinct marker", ""]
    medians[4] = 0
    assert suggest_names(medians, MARKERS, markers=True)[3:] == ["no distinct marker", "CD45-"]
    names = suggest_names(np.array([[-9, 4], [0, 0], [4, 0]]), ["FITC-A", "PE-A"], markers=True)
    assert names == ["PE+", "no distinct marker", "FITC+"]


@pytest.mark.parametrize("saturated", [[9, 9, 9], [3, 9, 0]])
def test_saturated_cluster_does_not_change_other_names(saturated):
    medians = np.array([[3, 3.5, 0], [3, 0, 0], [0, 0, 4], [0, 0, 0], saturated])
    names = suggest_names(medians, ["CD3", "CD4", "CD20"], markers=True)
    assert [sorted(name.split()) for name in names[:3]] == [["CD3+", "CD4+"], ["CD3+"], ["CD20+"]]


def test_rare_extreme_cluster_does_not_hide_differences_between_large_ones():
    medians = np.array([[1000, 1200, 1000], [400, 2000, 1000], [700, 1600, 90_000]])
    names = suggest_names(medians, "abc", markers=False, sizes=np.array([55, 43, 2]))
    assert names == ["b low, a high", "b high, a low", "c high"]


@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize("column_count", [1, 3, 20])
def test_names_are_distinct(markers, column_count):
    medians = np.random.default_rng(column_count).lognormal(size=(40, column_count))
    medians[1] = medians[2]
    names = suggest_names(medians, [f"m{j}" for j in range(column_count)], markers=markers)
    assert len(set(filter(None, names))) == 40
