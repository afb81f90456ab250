"""What holds for every format of table, and what is special to Parquet, .npy and .xlsx."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import anndata
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from somscape import InputError, read
from somscape.io import xlsx
from somscape.io.parquet import reader as parquet_reader

X = np.random.default_rng(0).integers(-40, 40, (333, 5)) / np.float32(8)
X = np.where(X > 1, 0, X).astype(np.float32)
TABLE = pd.DataFrame(X).add_prefix("x")


def make_h5ad_writer(matrix):
    return lambda path: anndata.AnnData(matrix, var=pd.DataFrame(index=TABLE.columns)).write_h5ad(
        path
    )


WRITERS = {
    "plain.csv": lambda path: TABLE.to_csv(path, index=False),
    "compressed.tsv.gz": lambda path: TABLE.to_csv(path, sep="\t", index=False),
    "one_group.parquet": TABLE.to_parquet,
    "odd_groups.parquet": lambda path: TABLE.to_parquet(path, row_group_size=50),
    "tiny_groups.parquet": lambda path: TABLE.to_parquet(path, row_group_size=3),
    "list.parquet": lambda path: pq.write_table(pa.table({"x": list(X)}), path, row_group_size=70),
    "rows.npy": lambda path: np.save(path, X),
    "columns.npy": lambda path: np.save(path, np.asfortranarray(X.astype(">f8"))),
    "records.npy": lambda path: np.save(path, TABLE.to_records(index=False)),
    "book.xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2, startcol=1),
    "dense.h5ad": make_h5ad_writer(X),
    "csr.h5ad": make_h5ad_writer(sparse.csr_matrix(X)),
    "csc.h5ad": make_h5ad_writer(sparse.csc_matrix(X)),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    WRITERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


def test_chunks_give_the_values_in_any_order_on_any_thread(path, small_chunks):
    dataset = read(path)
    assert dataset.common == list(TABLE.columns)
    assert_array_equal(dataset.to_numpy(), X)

    def check_chunk(chunk):
        expected, rows = X[chunk.start :][: chunk.n_rows], np.arange(0, chunk.n_rows, 3)
        assert_array_equal(chunk.read_matrix(["x3", "x0"]), expected[:, [3, 0]])
        assert_array_equal(chunk.read_matrix(["x1"], rows), expected[rows][:, [1]])
        assert_array_equal(chunk.read_table(["x4"])[0].cast(pa.float64()), expected[:, 4])
        return chunk.n_rows

    chunks = pickle.loads(pickle.dumps(dataset.get_chunks()))
    assert len(chunks) > 5
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(check_chunk, np.random.default_rng(1).permutation(chunks))) == len(X)


def test_a_truncated_file_is_refused_at_once(path):
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(b",")] if path.suffix == ".csv" else content[:-200])
    with pytest.raises(InputError, match=path.name):
        read(path)


@pytest.mark.parametrize(
    "name", ["plain.csv", "odd_groups.parquet", "rows.npy", "records.npy", "book.xlsx"]
)
def test_corruption_gives_values_or_an_input_error(name, tmp_path):
    WRITERS[name](tmp_path / name)
    content, rng = np.fromfile(tmp_path / name, np.uint8), np.random.default_rng(5)
    n_refused = 0
    for attempt in range(25):
        corrupted, byte_count = content.copy(), 128 if name.endswith("npy") else len(content)
        corrupted[rng.integers(byte_count, size=4)] = rng.integers(256, size=4)
        corrupted.tofile(path := tmp_path / f"{attempt}{name}")
        try:
            read(path).to_numpy()
        except InputError as error:
            n_refused += path.name in str(error)
    assert n_refused


def test_wide_parquet_is_read_in_column_groups(tmp_path, monkeypatch, small_chunks):
    monkeypatch.setattr(parquet_reader, "_MAX_PAGE_BYTES", 0)
    wide = (
        pd.DataFrame(np.tile(X[:50], 14))
        .add_prefix("m")
        .assign(kind=pd.Categorical(["a", "b"] * 25))
    )
    wide.to_parquet(tmp_path / "wide.parquet", row_group_size=21)
    dataset = read(tmp_path / "wide.parquet")

    assert dataset.parts[0].copy is not None
    assert_array_equal(dataset.to_numpy(["m69", "m1", "m33"]), wide[["m69", "m1", "m33"]])
    assert dataset.get_chunks()[-1].read_table(["kind"])[0].to_pylist() == ["a", "b"]


def test_parquet_types_and_roles(tmp_path):
    n_rows = 800
    table = pd.DataFrame(
        {
            "a": np.arange(n_rows) % 7,
            "a.b": np.linspace(0.5, 1, n_rows, dtype=np.float32),
            "gaps": pd.array([1, None] * (n_rows // 2), "Int16"),
            "order_id": np.arange(n_rows, dtype=float),
            "when": pd.Timestamp("2020-01-01"),
        },
        index=pd.Index(np.arange(n_rows) % 3, name="plate"),
    )
    table.to_parquet(tmp_path / "t.parquet")
    dataset = read(tmp_path / "t.parquet")

    reasons = [column.left_out for column in dataset.schema]
    assert reasons == [None, None, None, "identifier", "date", "identifier"]
    assert dataset.to_numpy(["a.b", "gaps"]).dtype == np.float32
    expected = table[["gaps", "a"]].to_numpy(float, na_value=np.nan)
    assert_array_equal(dataset.to_numpy(["gaps", "a"]), expected)
    assert_array_equal(dataset.get_chunks()[0].read_matrix(["gaps", "a"]), expected)


@pytest.mark.parametrize(
    "array", [np.zeros((2, 2, 2)), np.array([[{}]]), np.zeros((0, 3)), np.ones((2, 2), complex)]
)
def test_npy_that_is_no_table(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=r"a\.npy"):
        read(tmp_path / "a.npy")


def test_worksheets(tmp_path, monkeypatch):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["text"]}).to_excel(book, sheet_name="Notes", index=False)
        TABLE[:20].to_excel(book, sheet_name="May", index=False)
        TABLE[20:50].to_excel(book, sheet_name="June", index=False)
    dataset = read(path)

    assert dataset.samples == ("book_May", "book_June")
    assert "Skipped 1 worksheet" in dataset.notes[0]
    assert_array_equal(dataset.to_numpy(), X[:50])
    assert read(path, segment="June").n_rows == read(path, segment=2).n_rows == 30
    with pytest.raises(InputError, match="no worksheet 'July'"):
        read(path, segment="July")
    monkeypatch.setattr(xlsx, "MAX_XML_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        read(path)


def test_an_empty_workbook(tmp_path):
    openpyxl.Workbook().save(tmp_path / "book.xlsx")
    with pytest.raises(InputError, match=r"book\.xlsx.*empty"):
        read(tmp_path / "book.xlsx")


def test_long_text_makes_parquet_chunks_shorter(tmp_path):
    notes = [f"{row:04}" * 2000 for row in range(3000)]
    pq.write_table(pa.table({"a": np.arange(3000) / 2, "note": notes}), tmp_path / "t.parquet")
    chunks = read(tmp_path / "t.parquet").get_chunks()
    assert [chunk.n_rows for chunk in chunks] == [2048, 952]
    assert chunks[1].read_matrix(["a"])[0, 0] == 1024


def test_hidden_worksheets_are_skipped(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx", engine="openpyxl") as book:
        TABLE[:20].to_excel(book, sheet_name="Shown", index=False)
        TABLE.to_excel(book, sheet_name="Raw", index=False)
        book.sheets["Raw"].sheet_state = "hidden"
    assert read(path).n_rows == 20
    assert read(path, segment="Raw").n_rows == len(TABLE)


def test_hive_partitions_are_samples_and_columns(tmp_path):
    table = TABLE.assign(site=np.where(np.arange(333) < 100, "a/1", "b"), year=2020)
    table.to_parquet(tmp_path / "data", partition_cols=["site", "year"], index=False)
    dataset = read(tmp_path / "data")

    assert dataset.samples == ("a_1_2020", "b_2020")
    assert dataset.sample_sheet == {"site": ["a/1", "b"], "year": ["2020", "2020"]}
    assert_array_equal(dataset.to_numpy(), X)
    assert dataset.get_chunks()[1].read_table(["site"])[0].to_pylist() == ["b"] * 233


@pytest.mark.parametrize("convert", [list, lambda rows: [str(row.tolist()) for row in rows]])
def test_a_pandas_column_of_vectors_is_an_embedding(convert, small_chunks):
    dataset = read(pd.DataFrame({"x": convert(X), "stars": np.arange(333) % 5}))
    assert [c.name for c in dataset.schema if not c.left_out] == list(TABLE.columns)
    assert_array_equal(dataset.to_numpy(TABLE.columns), X)
