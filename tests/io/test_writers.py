import datetime
from dataclasses import replace

import anndata
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from somscape import read
from somscape._data.results import ResultSchema
from somscape._data.schema import EARLIER_RESULT
from somscape.io.fcs.writer import write_fcs
from somscape.io.formats import OUTPUT_FORMATS, create_row_writer
from somscape.io.writers import write_rows

NAMES = ("map_x", "map_y", "landmark", "cluster", "novelty")
SCHEMA = ResultSchema(n_clusters=3, populations=("T, naive", "=B"))
FEATURES = ["income", "age", "score"]
pytestmark = pytest.mark.usefixtures("small_chunks")


def make_results(rows):
    """Make results from row numbers. Row 1 has no results."""
    position = np.where(rows == 1, np.nan, rows / 4).astype(np.float32)
    cluster = np.where(rows == 1, -1, rows % 3).astype(np.int32)
    return dict(zip(NAMES, (position, position + 1, cluster, cluster, position), strict=True)) | {
        "population": np.int32([0, 1, 0, -1])[cluster]
    }


def map_chunk(chunk):
    rows = np.arange(chunk.n_rows) + chunk.start
    optional = {
        "confidence": np.float32(rows % 2 / 2),
        "excluded": np.int8(rows == 1) * 2,
        "age_corrected": np.float32(rows + 0.5),
    }
    return make_results(rows) | optional, chunk.n_rows


def write_output(path, format=None, schema=SCHEMA, n_jobs=2):
    dataset = read(path)
    writer = create_row_writer(dataset.parts[0], schema, format)
    output = path.with_name(f"{path.stem}_{n_jobs}{writer.suffix}")
    sums = write_rows(
        dataset, map_chunk, lambda _, sizes: sum(sizes), [writer], [output], n_jobs, 100
    )
    assert sum(sums) == dataset.n_rows
    return output


def save_table(table, path):
    if path.suffix == ".npy":
        np.save(path, table[FEATURES].to_records(index=False))
    elif path.suffix == ".h5ad":
        obs = table[["zip", "name"]].rename(index=str)
        anndata.AnnData(table[FEATURES].rename(index=str), obs).write_h5ad(path)
    else:
        writer = {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}
        writer[path.suffix](path, index=False)
    return path


@pytest.mark.parametrize("format", [None, *OUTPUT_FORMATS])
@pytest.mark.parametrize("input_format", ["csv", "parquet", "xlsx", "npy", "h5ad"])
def test_any_input_in_any_format_can_be_mapped_again(input_format, format, customers, tmp_path):
    source = save_table(customers, tmp_path / f"in.{input_format}")
    output = write_output(source, format)
    again = read(output)

    assert output.suffix == f".{format or input_format}"
    assert output.read_bytes() == write_output(source, format, n_jobs=1).read_bytes()
    features = [column.name for column in again.schema if not column.left_out]
    assert features[-3:] == FEATURES if format == "fcs" else features == FEATURES
    assert_array_equal(
        *(np.float32(values) for values in (again.to_numpy(FEATURES), customers[FEATURES]))
    )
    twice = read(write_output(output))
    assert twice.columns == again.columns
    assert any(column.left_out == EARLIER_RESULT for column in twice.schema)


@pytest.mark.parametrize(("format", "separator"), [(None, ","), ("tsv", "\t")])
def test_text_is_carried_unchanged(format, separator, customers, tmp_path):
    output = write_output(save_table(customers, tmp_path / "in.csv"), format)
    table = pd.read_csv(output, sep=separator, dtype={"zip": str}, parse_dates=["joined"])

    assert_frame_equal(table[customers.columns], customers)
    assert_frame_equal(
        table[list(NAMES)],
        pd.DataFrame(make_results(np.arange(150)))[list(NAMES)],
        check_dtype=False,
    )
    assert table.population[:5].fillna("").tolist() == [
        "T, naive",
        "",
        "T, naive",
        "T, naive",
        "'=B",
    ]


def test_a_text_table_keeps_its_dialect_and_its_bytes(tmp_path):
    (path := tmp_path / "in.csv").write_text(
        'Title\r\n\r\nnr;a;a\r\n"007";1,50;n/a\r\n\r\n8;2;1e3', "utf-8-sig"
    )
    assert write_output(path, schema=ResultSchema(n_clusters=3)).read_text("utf-8") == (
        "\ufeffnr;a;a;map_x;map_y;landmark;cluster;novelty\n"
        '"007";1,50;n/a;0;1;0;0;0\n'
        "8;2;1e3;;;-1;-1;\n"
    )


def test_the_users_own_columns_with_result_names_are_kept(tmp_path):
    (path := tmp_path / "towns.csv").write_text("population,cluster,area\n900,a,1.5\n")
    once = write_output(path, schema=ResultSchema(n_clusters=3))
    assert once.read_text().startswith("population,cluster_input,area,map_x")
    table = pd.read_csv(write_output(once))
    assert table.loc[0, ["population_input", "cluster_input", "population"]].tolist() == [
        900,
        "a",
        "T, naive",
    ]


def test_parquet_keeps_types_index_and_lists(customers, tmp_path):
    table = customers.assign(kind=pd.Categorical(["a", "b", None] * 50), vector=[[0.5, 1.5]] * 150)
    table.set_index("name").to_parquet(path := tmp_path / "in.parquet", row_group_size=40)
    output = write_output(path)

    assert_frame_equal(pd.read_parquet(output).iloc[:, :-6], pd.read_parquet(path))
    assert pq.read_table(output)["map_x"][:3].to_pylist() == [0, None, 0.5]
    assert pd.read_csv(write_output(path, "csv")).vector1.eq(1.5).all()


def test_long_identifiers_lose_no_digit_in_parquet(tmp_path):
    (path := tmp_path / "in.csv").write_text("id,a\n9007199254740993,1\n9007199254740995,1.5\n")
    table = pq.read_table(write_output(path, "parquet"))
    assert table["id"].to_pylist() == ["9007199254740993", "9007199254740995"]
    assert table["a"].type == pa.float64()


def test_a_worksheet_keeps_the_types_of_its_cells(customers, tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ["Title"],
        [],
        list(customers),
        *customers.values.tolist()[:40],
        [],
        *customers.values.tolist()[40:],
    ]:
        book.active.append(row)
    book.active["C4"].value, book.active["C4"].data_type = "=1+1", "s"
    book.save(path := tmp_path / "in.xlsx")
    output = write_output(path)

    table = pd.read_excel(output, engine="openpyxl", dtype={"zip": str})
    assert_frame_equal(table[customers.columns][1:], customers[1:])
    assert_array_equal(table.cluster, make_results(np.arange(150))["cluster"])
    sheet = openpyxl.load_workbook(output).active
    assert [(sheet[at].value, sheet[at].data_type) for at in ("C2", "M6")] == [
        ("=1+1", "s"),
        ("=B", "s"),
    ]


def test_a_matrix_becomes_records(tmp_path):
    np.save(path := tmp_path / "in.npy", X := np.arange(300, dtype=np.int16).reshape(100, 3))
    records = np.load(write_output(path))
    assert_array_equal(records["x"], X, strict=True)
    assert_array_equal(records["map_x"], make_results(np.arange(100))["map_x"])
    assert records["population"][3:5].tolist() == ["T, naive", "=B"]


def test_a_table_becomes_anndata(customers, tmp_path):
    table = customers.assign(**{"a/b": "x", "paid": pd.array([True, None, False] * 50)})
    adata = anndata.read_h5ad(write_output(save_table(table, tmp_path / "in.parquet"), "h5ad"))

    assert_array_equal(adata.to_df()[FEATURES], customers[FEATURES])
    for obs_key, name in (
        ("zip", "zip"),
        ("customer_id", "customer_id"),
        ("a_b", "a/b"),
        ("paid", "paid"),
    ):
        assert adata.obs[obs_key].tolist() == table[name].tolist()
    assert_array_equal(
        adata.obs["somscape_cluster"].cat.codes, make_results(np.arange(150))["cluster"]
    )
    assert adata.obs["somscape_population"].cat.categories.tolist() == ["T, naive", "=B"]
    assert adata.obsm["X_somscape"][2].tolist() == [0.5, 1.5]


@pytest.mark.parametrize("n_rows", [0, 90])
def test_fcs_in_every_format(n_rows, tmp_path):
    values = np.random.default_rng(0).normal(100, 30, (n_rows, 2)).astype(np.float32)
    write_fcs(path := tmp_path / "in.fcs", values, ["A", "B"], ["CD3", None])
    for table in (
        pd.read_csv(write_output(path, "csv")),
        pd.read_parquet(write_output(path, "parquet")),
    ):
        assert_array_equal(table[["A", "B"]].to_numpy(np.float32), values)
    adata = anndata.read_h5ad(write_output(path, "h5ad"))
    assert_array_equal(adata.X, values)
    assert adata.var["marker"].tolist() == ["CD3", ""]
    assert read(write_output(path)).n_rows == n_rows


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "npy", "h5ad", "fcs"])
def test_optional_columns_are_written_from_the_schema(suffix, customers, tmp_path):
    schema = replace(
        SCHEMA,
        exclusion_reasons=("margin", "doublet"),
        optional_columns=("confidence",),
        extra_columns=("age_corrected",),
    )
    source = save_table(customers, tmp_path / f"in.{suffix.replace('fcs', 'csv')}")
    output = read(write_output(source, "fcs" if suffix == "fcs" else None, schema))
    names = [column.name for column in output.schema if column.left_out == EARLIER_RESULT][-3:]
    confidence, excluded, corrected = output.get_chunks()[0].read_table(names)[:2].columns

    assert [name.removeprefix("somscape_") for name in names] == list(schema.names[-3:])
    assert confidence.cast("float64").to_pylist() == [0, 0.5]
    assert corrected.cast("float64").to_pylist() == [0.5, 1.5]
    if suffix == "fcs":
        assert excluded.to_pylist() == [0, 2]
        assert output.parts[0].keywords["SOMSCAPE_EXCLUDED_2"] == "doublet"
    else:
        assert [cell or None for cell in excluded.to_pylist()] == [None, "doublet"]


def test_late_text_is_not_lost_in_another_format(tmp_path):
    (path := tmp_path / "in.csv").write_text("a,code\n" + "0.5,1.5\n" * 300 + "<LOD,X7\n")
    schema = replace(SCHEMA, features=("a",))

    table = pq.read_table(write_output(path, "parquet", schema)).select(["a", "a_text", "code"])
    assert table[-2:].to_pydict() == dict(a=[0.5, None], a_text=[None, "<LOD"], code=["1.5", "X7"])
    assert write_output(path, "tsv", schema).read_text().splitlines()[-1].startswith("<LOD\tX7\t")
    obs = anndata.read_h5ad(write_output(path, "h5ad", schema)).obs
    assert obs[["a_text", "code_text"]].iloc[-1].tolist() == ["<LOD", "X7"]


def test_text_embeddings_are_written_unchanged(tmp_path):
    (path := tmp_path / "in.csv").write_text('n,v\na,"[0.5, 1, 2, 3]"\n')
    twice = write_output(write_output(path)).read_text()
    assert twice.startswith(f'n,v,{",".join(SCHEMA.names)}\na,"[0.5, 1, 2, 3]",0,1,')


def test_int96_timestamps_are_unchanged(tmp_path):
    dates = [datetime.datetime(9999, 12, 31), datetime.datetime(2020, 1, 1)]
    table = pa.table({"a": [0.5, 1.5], "until": dates})
    pq.write_table(table, path := tmp_path / "in.parquet", use_deprecated_int96_timestamps=True)
    assert pq.read_table(write_output(path))["until"].to_pylist() == dates


def test_pandas_metadata_follow_a_renamed_column(tmp_path):
    table = pd.DataFrame({"a": [0.5, 1.5], "cluster": pd.array(["u", "v"], "string")})
    table.to_parquet(path := tmp_path / "in.parquet")
    output = pd.read_parquet(write_output(path))
    assert (output["cluster"].dtype, output["cluster_input"].dtype) == (np.int32, "string")
