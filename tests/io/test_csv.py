import csv
import gzip
import io
import json
import logging
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from somscape import InputError, read

FEATURES = ["income", "age", "score"]


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(tmp_path / name)

    return read_content


def get_features(dataset):
    return [column.name for column in dataset.schema if not column.left_out]


def read_cells(dataset, name):
    return [
        cell for chunk in dataset.get_chunks() for cell in chunk.read_table([name])[0].to_pylist()
    ]


def to_csv(table, **options):
    return table.to_csv(index=False, **options)


def insert_lines(table, after_header="", between="", ending="\n"):
    header, *rows = [to_csv(table[:0])] + [
        to_csv(table[i : i + 10], header=False) for i in range(0, 150, 10)
    ]
    return (header + after_header + between.join(rows)).removesuffix("\n") + ending


def group_digits(table, marks):
    return table.assign(income=[f"{value:,.2f}".translate(marks) for value in table.income])


VARIANTS = {
    "clean": to_csv,
    "pandas index": lambda t: t.to_csv(),
    "R write.csv": lambda t: t.rename(index=str).to_csv(quoting=csv.QUOTE_NONNUMERIC),
    "R write.table": lambda t: t.to_csv(sep="\t", index_label=False),
    "spaces": lambda t: to_csv(t, sep=" "),
    "semicolons and decimal commas": lambda t: to_csv(t, sep=";", decimal=","),
    "tabs and decimal commas": lambda t: to_csv(t, sep="\t", decimal=","),
    "quoted decimal commas": lambda t: to_csv(t, decimal=","),
    "pipes": lambda t: to_csv(t, sep="|"),
    "all quoted": lambda t: to_csv(t, quoting=csv.QUOTE_ALL),
    "sep line": lambda t: "sep=;\n" + to_csv(t, sep=";"),
    "byte-order mark": lambda t: to_csv(t).encode("utf-8-sig"),
    "Excel Unicode text": lambda t: to_csv(t, sep="\t").encode("utf-16"),
    "Windows-1252": lambda t: to_csv(t).encode("cp1252"),
    "CRLF": lambda t: to_csv(t, lineterminator="\r\n"),
    "CR": lambda t: to_csv(t, lineterminator="\r", quoting=csv.QUOTE_NONNUMERIC),
    "title": lambda t: "Customers, by region\n\nExported,2024\n" + to_csv(t),
    "padded title": lambda t: "Customers,,,,,,\nRun,5,,,,,\n,,,,,,\n" + to_csv(t),
    "groups above the header": lambda t: "Who,,,,Money,,\n" + to_csv(t),
    "units": lambda t: insert_lines(t, after_header=",,,,EUR,years,-\n"),
    "empty rows": lambda t: insert_lines(t, between="\n,,,,,,\n  \n"),
    "comments": lambda t: "# made by a script\n" + insert_lines(t, between="# next\n"),
    "no last line end": lambda t: insert_lines(t, ending=""),
    "totals": lambda t: to_csv(t) + "\nTotal,,,,1,2,3\nMean,,,,1,2,3\n",
    "separator at line ends": lambda t: to_csv(t.assign(**{"": ""})),
    "thousands commas": lambda t: to_csv(group_digits(t, {})),
    "thousands points": lambda t: to_csv(group_digits(t, {44: ".", 46: ","}), sep=";", decimal=","),
    "thousands spaces": lambda t: to_csv(group_digits(t, {44: "\u202f", 45: "−"})),
    "currency": lambda t: to_csv(
        t.assign(income=[f"${v}" if v > 0 else f"(${-v})" for v in t.income])
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_gives_the_same_table(variant, customers, read_content, small_chunks):
    dataset = read_content(VARIANTS[variant](customers))

    assert get_features(dataset) == FEATURES
    assert len(dataset.get_chunks()) > 3
    assert_array_equal(dataset.to_numpy(FEATURES), customers[FEATURES])
    assert read_cells(dataset, "zip") == customers.zip.tolist()
    assert read_cells(dataset, "name") == customers.name.tolist()


def test_gzip_is_read_through_a_copy_that_is_deleted_with_the_dataset(
    customers, read_content, tmp_path, monkeypatch
):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    dataset = read_content(gzip.compress(to_csv(customers).encode()), "Day 1.CSV.gz")

    assert dataset.samples == ("Day 1",)
    assert_array_equal(dataset.to_numpy(FEATURES), customers[FEATURES])
    del dataset
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("text", "columns", "values"),
    [
        ("1.5,2\n3,4\n", ["x0", "x1"], [[1.5, 2], [3, 4]]),
        ("\ufeff1.5,2\n3,4\n", ["x0", "x1"], [[1.5, 2], [3, 4]]),
        ("NA,,2\n3,4,5\n6,7,8\n", ["x0", "x1", "x2"], [[np.nan, np.nan, 2], [3, 4, 5], [6, 7, 8]]),
        ("# a b\n1e0 2e0\n3e0 4e0\n", ["x0", "x1"], [[1, 2], [3, 4]]),
        ("0,1,2\n.5,.6,.7\n", ["0", "1", "2"], [[0.5, 0.6, 0.7]]),
        ("k,2019,2020,2021\na,1,5,2\n", ["k", "2019", "2020", "2021"], [[1, 5, 2]]),
        ("a,a,a.1\n1,2,3\n", ["a", "a.2", "a.1"], [[1, 2, 3]]),
        (" a , b \n 1 , 2 \n", ["a", "b"], [[1, 2]]),
        ("height\n1,5\n2\n", ["height"], [[1.5], [2]]),
        ("height\n1.5\n\n2\n", ["height"], [[1.5], [2]]),
        ("a;b\n1,234;2,345\n", ["a", "b"], [[1.234, 2.345]]),
        ('a,b\n"1,234",5\n950,6\n', ["a", "b"], [[1234, 5], [950, 6]]),
        ("a;b\n1.234;2,5\n950;3\n", ["a", "b"], [[1234, 2.5], [950, 3]]),
        ('size,a\n5" disk,1\n3" disk,2\n"x\ny",3\n', ["size", "a"], [[1], [2], [3]]),
        ("color,a\n#FF0000,1\n#00FF00,2\n", ["color", "a"], [[1], [2]]),
        ("stat,a\nsum,1\nmean,2\n", ["stat", "a"], [[1], [2]]),
    ],
)
def test_small_tables(text, columns, values, read_content):
    dataset = read_content(text)
    assert dataset.columns == columns
    assert_array_equal(dataset.to_numpy(), values)


@pytest.mark.parametrize(
    "token", ["", "NA", " na", "NaN", "N/A", "null", "None", "#DIV/0!", "-", "?"]
)
def test_missing_value_tokens(token, read_content, caplog):
    dataset = read_content(f"a,b\n1,2\n{token},3\n4,5\n")
    assert_array_equal(dataset.to_numpy(), [[1, 2], [np.nan, 3], [4, 5]])
    assert not caplog.records


def test_late_fraction_and_late_text(read_content, caplog):
    dataset = read_content("a,b\n" + "1,2\n" * 70_000 + "1.5,<LOD\n3,4\n")
    with caplog.at_level(logging.WARNING):
        assert_array_equal(dataset.to_numpy()[-2:], [[1.5, np.nan], [3, 4]])
    assert "'b'" in caplog.text and "<LOD" in caplog.text
    assert read_cells(dataset, "b")[-2] == "<LOD"


def test_exclusion_reasons(read_content):
    rows = [f"007,2020-01-0{i},{i} kg,,TRUE,{i}.5,{i}.25,{i % 2}" for i in range(1, 9)]
    dataset = read_content("\n".join(["agent,day,weight,unused,paid,x,y,label", *rows]))
    assert [column.left_out for column in dataset.schema] == [
        *("identifier", "date", "text", "empty", "flag", None, None, "label")
    ]


def test_flowjo_export_gets_the_roles_of_its_channels(read_content):
    values = np.random.default_rng(0).normal(3000, 2000, (50, 4)).round(1)
    rows = "\n".join(",".join(map(str, row)) for row in values)
    dataset = read_content("FSC-A,SSC-A,Comp-FITC-A :: CD3,Time\n" + rows)
    assert get_features(dataset) == ["Comp-FITC-A :: CD3"]
    assert dataset.markers[2] == "CD3"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("\n \n", "empty"),
        ("a,b\n", "no rows"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "line 4.*truncated"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "line 3.*3 cell"),
        ('a,b\n1,2\n3,4\n"5,6\n7,8\n', "line 4 is never closed"),
        ("a\tb\n1,234\t5\n", "'1,234' in column 'a'.*decimals or thousands"),
        (b"\xd0\xcf\x11\xe0" + bytes(60), "workbook"),
    ],
)
def test_errors_name_the_file_and_the_cause(content, cause, read_content):
    with pytest.raises(InputError, match=f"table.csv.*{cause}"):
        read_content(content)


def test_truncated_gzip_is_refused_at_once(customers, read_content):
    with pytest.raises(InputError, match=r"table\.csv\.gz.*truncated"):
        read_content(gzip.compress(to_csv(customers).encode())[:-40], "table.csv.gz")


def test_a_file_that_changes_is_refused(read_content):
    dataset = read_content("a,b\n1,2\n")
    read_content("a,b\n1,2\n3,4\n")
    with pytest.raises(InputError, match="changed"):
        dataset.to_numpy()


def test_a_line_longer_than_a_parser_block(read_content):
    dataset = read_content("a,note\n" + "1,x\n" * 200 + f"2,{'y' * 3_000_000}\n3,z\n")
    assert_array_equal(dataset.to_numpy()[-3:, 0], [1, 2, 3])


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.text('a#é ,;"\t\n\r', max_size=6), st.floats(allow_nan=False)), min_size=1
    ),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    rows = [("first", 0.5)] * 130 + rows
    csv.writer(text, delimiter=delimiter).writerows([("note", "value"), *rows])
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    path.write_bytes(text.getvalue().encode())
    dataset = read(path)

    assert read_cells(dataset, "note") == [note for note, _ in rows]
    assert dataset.to_numpy(["value"])[:, 0].tolist() == [value for _, value in rows]


def make_rows(row, count=5000):
    return "".join(row.format(i=i, small=i % 9) + "\n" for i in range(count))


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
def test_only_numeric_columns_decide_the_decimal_mark(delimiter, read_content):
    rows = [["x", "rooms"], *[["12.804", text] for text in ("3,4", "attic", "hall", "den")]]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    assert read_content(text.getvalue()).to_numpy(["x"]).tolist() == [[12.804]] * 4


@pytest.mark.parametrize(
    ("header", "row", "last", "expected"),
    [
        ("a;b", "{small};3", "76,125;3", 76.125),
        ("a\tb", "{small}\t3", "76,125\t3\n1,5\t3", 76.125),
        ("a;b", "{small};0.5", "76,5;0.5", 76.5),
        ("a,b", "{small},3", '"76,5",3', 76.5),
        ("a,b", "{small},3", '"76,125",3', 76125),
        ("a,b", ",3", "76.125,3", 76.125),
    ],
)
def test_late_values_are_read_as_if_they_came_first(header, row, last, expected, read_content):
    assert read_content(f"{header}\n{make_rows(row)}{last}").to_numpy(["a"])[5000, 0] == expected


def test_a_late_ambiguous_comma_is_refused(read_content):
    with pytest.raises(InputError, match="decimals or thousands"):
        read_content("a\tb\n" + make_rows("{small}\t3") + "76,125\t3\n")


@pytest.mark.parametrize(
    ("last", "n_rows"),
    [
        ("SD,7,1.5", 4),
        ("SD,7,", 4),
        ("Total,3,0.5", 4),
        ("Total,9,7.5", 3),
        ("Total,,", 3),
        ("Mean,3,2.5\nSD,1,1", 3),
        ("SD,7,1.5\nTotal,16,9", 4),
    ],
)
def test_a_labeled_row_is_dropped_only_if_it_summarizes(last, n_rows, read_content):
    assert read_content(f"state,a,b\nCA,2,1.5\nNY,3,2.5\nRI,4,3.5\n{last}\n").n_rows == n_rows


def test_a_first_row_of_censored_values_is_data(read_content):
    dataset = read_content("a,b\n<LOD,<LOD\n" + make_rows("{small}.5,2", 20))
    assert (dataset.columns, dataset.n_rows) == (["a", "b"], 21)


@pytest.mark.parametrize(
    ("encoding", "header", "cells"),
    [
        ("cp1250", "město,výška", ["Plzeň", "Brno", "České Budějovice"]),
        ("cp1251", "город,рост", ["Москва", "Казань", "Пермь"]),
        ("gbk", "城市,身高", ["北京", "上海", "广州"]),
        ("shift_jis", "都市,身長", ["東京", "大阪", "さいたま"]),
        ("utf-16-le", "city,height", ["Oslo", "Rome", "Bern"]),
        ("utf-8", "unit,value", ["€", "±", "—"]),
    ],
)
def test_encodings(encoding, header, cells, read_content):
    text = header + "".join(f"\n{cell},{i}.5" for i, cell in enumerate(cells * 20))
    dataset = read_content(text.encode(encoding))
    assert dataset.columns == header.split(",")
    assert read_cells(dataset, dataset.columns[0]) == cells * 20


def test_the_encoding_option_overrides_detection(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("año,µm\n1,2\n".encode("mac_roman"))
    assert read(path, encoding="mac_roman").columns == ["año", "µm"]
    for name in "klingon", "base64":
        with pytest.raises(InputError, match=f"encoding.*{name}"):
            read(path, encoding=name)


@pytest.mark.parametrize("format_vector", [lambda vector: str(vector.tolist()), str])
def test_embeddings_written_as_text(format_vector, read_content):
    vectors = np.random.default_rng(0).normal(size=(30, 12)).round(3)
    rows = "".join(f'{i % 5},"{format_vector(vector)}"\n' for i, vector in enumerate(vectors))
    dataset = read_content(f"score,emb\n{rows}3,\n")

    assert get_features(dataset) == [f"emb{i}" for i in range(12)]
    assert_array_equal(dataset.to_numpy(get_features(dataset)), [*vectors, [np.nan] * 12])
    assert dataset.to_numpy(["emb1", "score"])[1].tolist() == [vectors[1, 1], 1]


def test_json_lines(read_content):
    records = [{"a": 1.5, "who": {"name": 'x,"y"'}}, {"who": {"name": "é"}, "a": None, "late": 2}]
    dataset = read_content("\n\n".join(map(json.dumps, records)), "log.jsonl")

    assert dataset.columns == ["a", "who.name", "late"]
    assert_array_equal(dataset.to_numpy(), [[1.5, np.nan], [np.nan, 2]])
    assert read_cells(dataset, "who.name") == ['x,"y"', "é"]
    with pytest.raises(InputError, match=r"log\.jsonl: line 2"):
        read_content('{"a": 1}\n{"a": ', "log.jsonl")


def test_no_text_of_the_file_reaches_the_notes_or_the_schema(read_content):
    rows = make_rows("{i} Secret Street,{small}.5,2", 9)
    dataset = read_content(f"Secret title\naddress,a,b\n7,1,1\n{rows}Total,,,Secret\n")
    assert len(dataset.notes) == 2
    assert "Secret" not in repr((dataset.notes, dataset.schema))
