from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from somscape import InputError, read
from somscape.io.dataset import open_source
from somscape.io.discovery import make_sample_names
from somscape.io.fcs.writer import write_fcs


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(contents):
        for name, text in contents.items():
            Path(name).parent.mkdir(exist_ok=True, parents=True)
            Path(name).write_text(text)
        return list(contents)

    return write


def test_columns_match_by_name_whatever_their_order_or_case(write_files):
    paths = write_files({"a.csv": "CD3,CD4,CD8\n1.5,2,3\n", "b.csv": "cd4,extra,CD3\n5,6,4.5\n"})
    dataset = read(paths)

    assert dataset.common == ["CD3", "CD4"]
    assert_array_equal(dataset.to_numpy(), [[1.5, 2], [4.5, 5]])
    assert [c.left_out for c in dataset.schema] == [None, None, "not in b.csv", "not in a.csv"]
    assert read(paths[::-1]).schema == dataset.schema
    assert dataset.get_chunks()[1].read_table(["CD4", "CD8"]).to_pylist() == [
        {"CD4": "5", "CD8": None}
    ]
    with pytest.raises(InputError, match=r"b\.csv has no column 'CD8'"):
        dataset.to_numpy(["CD8"])


def test_names_that_differ_only_in_case_within_a_file_stay_distinct(write_files):
    dataset = read(write_files({"a.csv": "t,T\n1,2\n", "b.csv": "T,t\n4,3\n"}))
    assert_array_equal(dataset.to_numpy(["t", "T"]), [[1, 2], [3, 4]])


def test_files_with_nothing_in_common_are_refused(write_files):
    with pytest.raises(InputError, match=r"b\.csv and a\.csv have no measurement in common"):
        read(write_files({"a.csv": "x,y\n1,2\n", "b.csv": "z\n1\n"}))


def test_raw_and_transformed_files_do_not_mix(tmp_path):
    values, channels = (
        np.random.default_rng(0).normal(3, 1, (200, 3)),
        ["Nd142Di", "Nd143Di", "Nd144Di"],
    )
    write_fcs(tmp_path / "done.fcs", values, channels)
    write_fcs(tmp_path / "raw.fcs", 5 * np.sinh(values), channels)
    with pytest.raises(InputError, match=r"transformed in done\.fcs but raw in raw\.fcs"):
        read(tmp_path)


def test_directories_and_patterns(write_files):
    table = "x\n1.5\n"
    write_files(
        dict.fromkeys(
            ["d/b.CSV", "d/a[1].csv", "d/.hidden.csv", "d/~$a.xlsx", "d/x.png", "d/e/c.tsv"], table
        )
    )
    write_files({"d/samples.csv": "file,group\n"})

    assert read("d").samples == read("d/*").samples == ("a[1]", "b")
    assert "samples.csv" in read("d").notes[0]
    assert read("d/**/*.tsv").samples == read(Path("d").rglob("*.tsv")).samples == ("c",)
    assert read(["d/a[1].csv", "d/e/../a[1].csv"]).samples == ("a[1]",)


@pytest.mark.parametrize(
    ("source", "cause"),
    [("gone.csv", "no such file"), ("*.fcs", "found no"), (".", "found no"), ([], "No files")],
)
def test_nothing_to_read(source, cause, write_files):
    with pytest.raises(InputError, match=cause):
        read(source)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["/d1/a.fcs", "/d2/a.fcs", "/d2/b.fcs"], ["d1_a", "d2_a", "b"]),
        (["/p/x/a.csv", "/q/x/A.csv"], ["p_x_a", "q_x_A"]),
        (["/d/a.csv", "/d/a.csv.gz"], ["a_csv", "a_csv_gz"]),
        (["/d/a.csv", "/d/A.csv"], ["a_csv", "A_csv.1"]),
        (["/d/run.001", "/d/run.002", "/d/a:b.csv"], ["run.001", "run.002", "a_b"]),
    ],
)
def test_sample_names_are_distinct_file_names(paths, names):
    assert make_sample_names([(Path(path), "") for path in paths]) == names


def test_a_mapping_names_its_samples(write_files):
    [path] = write_files({"a.csv": "x,y\n1.5,2\n"})
    dataset = read({"file": path, "frame": pd.DataFrame({"y": [4], "x": [3.5]})})
    assert dataset.samples == ("file", "frame")
    assert_array_equal(dataset.to_numpy(), [[1.5, 2], [3.5, 4]])
    with pytest.raises(InputError, match="same number of columns"):
        read({"a": np.ones((2, 2)), "b": np.ones((2, 3))})


def test_a_dictionary_of_keys_is_a_matrix():
    matrix = sparse.dok_array(np.eye(3))
    assert len(open_source(matrix).schema) == 3


@pytest.mark.parametrize(
    "option", [{"obsm": "X_pca"}, {"compensation": {"channels": ["x"], "matrix": [[1]]}}]
)
def test_options_of_another_format_are_refused(option, write_files):
    with pytest.raises(InputError, match=r"a\.csv"):
        read(write_files({"a.csv": "x\n1\n"}), **option)


def test_to_numpy_widens_for_a_later_sample():
    dataset = read({"narrow": np.float32([[0.5]]), "wide": np.float64([[1.7e9 + 0.25]])})
    assert dataset.to_numpy().tolist() == [[0.5], [1.7e9 + 0.25]]


def test_the_tables_of_an_earlier_run_are_skipped(write_files):
    write_files({"d/a.csv": "x\n1\n", "d/clusters.csv": "y\n1\n"})
    write_files({"d/run.json": '{"outputs": ["clusters.csv", "rows/a.csv"]}'})
    assert read("d").samples == read("d/*.csv").samples == ("a",)
