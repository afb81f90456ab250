import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somscape import InputError
from somscape.io.fcs import open_fcs
from somscape.io.fcs.text import parse_text
from tests.io.fcs.builders import DATA_START, build_fcs, open_content, read_values

ROWS = [[100.0, -2.5, 3e4], [40.0, 5.0, 6.0], [7.0, 800.0, 9.0]]


@pytest.mark.parametrize("order", ["1,2,3,4", "4,3,2,1", "1,2", "2,1"])
@pytest.mark.parametrize("bits", [8, 10, 16, 24, 32, 40, 48, 64, [8, 64, 24], [32, 16, 8]])
def test_integers_of_any_width_and_byte_order(tmp_path, bits, order):
    widths = [bits] * 3 if isinstance(bits, int) else bits
    rows = [[0, 1, 2], [2**b - 1 for b in widths], [2 ** (b - 1) + 3 for b in widths]]
    reader = open_content(tmp_path, build_fcs(rows, kind="I", bits=bits, order=order))

    assert_array_equal(read_values(reader), np.array(rows, np.float64))
    assert read_values(reader).dtype == (np.float32 if max(widths) <= 24 else np.float64)


@pytest.mark.parametrize(
    "layout",
    [
        {"kind": "F", "order": "4,3,2,1"},
        {"kind": "F", "order": "3,4,1,2"},
        {"kind": "D", "bits": 64, "order": "4,3,2,1"},
        {"kind": "D", "bits": 64, "order": "1,2,3,4,5,6,7,8"},
        {"kind": "IFD", "bits": [16, 32, 64], "version": "3.2", "order": "4,3,2,1"},
        {"kind": "A", "bits": 8, "version": "2.0"},
    ],
)
def test_floats_digits_and_a_type_for_each_channel(tmp_path, layout):
    assert_array_equal(read_values(open_content(tmp_path, build_fcs(ROWS, **layout))), ROWS)


@pytest.mark.parametrize("bits", [16, [16, 32, 24]])
def test_bits_above_the_range_are_flags(tmp_path, bits):
    ranges = {"$P1R": 1024, "$P2R": "1000.0", "$P3R": 1025}
    reader = open_content(tmp_path, build_fcs([[0xFFFF] * 3], kind="I", bits=bits, keywords=ranges))
    assert read_values(reader).tolist() == [[1023, 1023, 2047]]


def test_amplification_applies_to_integers_and_gain_not_to_time(tmp_path):
    keywords = {"$P1E": "4,0", "$P2E": " 3.0, 0.1", "$P1G": 7, "$P3G": 4, "$P4G": 0.01}
    keywords |= {"$P1R": 1024, "$P2R": 1024}
    rows, names = [[512, 0, 10, 30]], ["A", "B", "C", "Time"]
    integers = build_fcs(rows, names, kind="I", bits=16, keywords=keywords)

    assert_allclose(read_values(open_content(tmp_path, integers)), [[100, 0.1, 2.5, 30]])
    assert read_values(open_content(tmp_path, integers, raw=True)).tolist() == rows
    floats = open_content(tmp_path, build_fcs(rows, names, keywords=keywords))
    assert read_values(floats).tolist() == [[512, 0, 2.5, 30]]


def test_text_with_escapes_empty_values_padding_and_old_encodings():
    text = b"/a/1//2/$P1S//  $par /3\0/path///x///Caf\xe9/\xe2\x84\xa2/last/open  "
    keywords = parse_text(text)

    assert dict(keywords) == {
        "a": "1/2",
        "$P1S": "",
        "$par": "3",
        "path": "/x/",
        "Café": "™",
        "last": "open",
    }
    assert keywords["$PAR"] == "3"
    assert dict(parse_text(b"/a/1/b//")) == {"a": "1", "b": ""}


def test_supplemental_text_adds_keywords_and_anything_else_is_ignored(tmp_path):
    reader = open_content(tmp_path, build_fcs(ROWS, supplement=b"/$P2S/CD4/$TOT/1/"))
    assert (reader.schema[1].marker, reader.n_rows) == ("CD4", 3)
    assert (
        open_content(tmp_path, build_fcs(ROWS, supplement=b"PK\x03\x04/$P2S/x/")).schema[1].marker
        is None
    )


def test_missing_and_repeated_channel_names(tmp_path):
    content = build_fcs([[1, 2, 3, 4]], ["A", "A", None, None], keywords={"$P3S": "CD3"})
    assert [c.name for c in open_content(tmp_path, content).schema] == ["A", "A.1", "CD3", "P4"]


@pytest.mark.parametrize(
    "fault",
    [
        {"header_data": lambda a, b: (0, 0)},
        {"header_data": lambda a, b: ("", "")},
        {"header_data": lambda a, b: (a, 99_999_999)},
        {"header_data": lambda a, b: (a - 100, b)},
        {"header_data": lambda a, b: (a - 1, b)},
        {"header_data": lambda a, b: (a, b + 500)},
        {"header_data": lambda a, b: (100, 100 + b - a)},
        {"text_data": lambda a, b: (None, None)},
        {"text_data": lambda a, b: (a - 8, b - 8)},
        {"header_data": lambda a, b: (a, b + 1), "text_data": lambda a, b: (a, b + 1)},
        {"header_data": lambda a, b: (a, b - 1), "text_data": lambda a, b: (a, b - 1)},
        {"header_data": lambda a, b: (a, 0), "text_data": lambda a, b: (0, 0)},
        {"keywords": {"$TOT": None}, "version": "2.0"},
        {"keywords": {"$TOT": 0}},
    ],
)
def test_wrong_and_blank_offsets(tmp_path, fault):
    assert_array_equal(read_values(open_content(tmp_path, build_fcs(ROWS, **fault))), ROWS)


def test_events_past_the_count_are_reported(tmp_path):
    reader = open_content(tmp_path, build_fcs(ROWS, keywords={"$TOT": 1}))
    assert (reader.n_rows, "2 events past $TOT" in reader.notes[0]) == (1, True)


def test_a_file_without_events_has_its_channels(tmp_path):
    reader = open_content(tmp_path, build_fcs([], ["A", "B"]))
    assert (read_values(reader).shape, reader.get_chunk_offsets()) == ((0, 2), [0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n", "not an FCS file"),
        (build_fcs(ROWS, version="1.0"), "FCS 1.0"),
        (build_fcs(ROWS)[:30], "truncated"),
        (build_fcs(ROWS)[:100], "truncated"),
        (build_fcs(ROWS)[:-1], "truncated"),
        (build_fcs(ROWS, has_next=True)[:-1], "truncated"),
        (build_fcs(ROWS, keywords={"$NEXTDATA": 9999}), "truncated"),
        (build_fcs(ROWS, keywords={"$TOT": 10**15}), "truncated"),
        (build_fcs(ROWS, keywords={"$TOT": 4}) + bytes(99), "need 48 bytes"),
        (build_fcs(ROWS, keywords={"$PAR": 10**9}), r"\$PAR must be"),
        (build_fcs(ROWS, keywords={"$PAR": 4}), r"\$P4B is missing"),
        (build_fcs(ROWS, keywords={"$P1B": 16}), r"\$P1B is 16"),
        (build_fcs(ROWS, keywords={"$MODE": "U"}), "histograms"),
        (build_fcs(ROWS, keywords={"$BYTEORD": "1,1"}), "byte order"),
        (build_fcs(ROWS, keywords={"$DATATYPE": "A", "$P1B": "*"}), "varying width"),
        (
            build_fcs([[1] * 5], kind="I", bits=8, keywords={"$PAR": 1, "$TOT": 4, "$P1B": 10}),
            "packed",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"sample\.fcs: .*{message}"):
        open_content(tmp_path, content)


def test_several_data_sets_are_several_samples(tmp_path):
    path = tmp_path / "plate.fcs"
    path.write_bytes(b"".join(build_fcs(ROWS[:n], has_next=n < 3) for n in (1, 2, 3)))

    assert [(reader.label, reader.n_rows) for reader in open_fcs(path)] == [
        ("0", 1),
        ("1", 2),
        ("2", 3),
    ]
    assert_array_equal(read_values(*open_fcs(path, segment=1)), ROWS[:2])
    with pytest.raises(InputError, match="no data set 3: it has 3"):
        open_fcs(path, segment=3)


def test_of_two_copies_the_finer_is_read_with_the_markers_and_matrix_of_the_other(tmp_path):
    described = {"$P1S": "CD3", "$P2S": "CD4", "$DFC1TO2": "25.0"}
    coarse = build_fcs(
        [[1, 1]], ["FL1 Log", "FL2 Log"], version="2.0", keywords=described, has_next=True
    )
    fine = build_fcs([[400, 100, 7]], ["FL1", "FL2", "FL3"], version="3.0", kind="I")
    reader = open_content(tmp_path, coarse + fine, "tube.lmd")

    assert read_values(reader).tolist() == [[400, 0, 7]]
    assert [(c.marker, c.left_out) for c in reader.schema] == [
        ("CD3", None),
        ("CD4", None),
        (None, "not in the protocol"),
    ]
    assert "coarser copy" in reader.notes[0]
    assert read_values(open_content(tmp_path, coarse + fine, segment=0)).tolist() == [[1, 1]]


@pytest.mark.parametrize("rows", [[], [5, 2999], range(0, 3000, 2)])
def test_selected_rows_and_columns_of_a_pickled_reader(tmp_path, rows):
    values = np.arange(15_000, dtype=np.float32).reshape(-1, 5)
    reader = pickle.loads(pickle.dumps(open_content(tmp_path, build_fcs(values, order="4,3,2,1"))))
    rows = np.array(rows, np.int64)
    rows = rows[rows < 2990]

    assert_array_equal(
        reader.read_matrix(10, 3000, ["FL4-A", "FL1-A"], rows), values[10:][rows][:, [3, 0]]
    )


def test_a_huge_file_is_read_in_little_memory(tmp_path):
    n_rows = 500_000_000
    content = build_fcs(
        ROWS,
        keywords={"$TOT": n_rows},
        header_data=lambda a, b: (0, 0),
        text_data=lambda a, b: (a, a + 12 * n_rows - 1),
    )
    with (tmp_path / "huge.fcs").open("wb") as file:  # Sparse, so it takes no disk space.
        file.write(content)
        file.seek(DATA_START + 12 * (n_rows - 3))
        file.write(content[DATA_START:])

    tracemalloc.start()
    (reader,) = open_fcs(tmp_path / "huge.fcs")
    last = reader.read_matrix(*reader.get_chunk_offsets()[-2:], ["FL1-A", "FL2-A", "FL3-A"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert_array_equal(last[-3:], ROWS)
    assert peak < 10e6


@pytest.mark.parametrize("rows", [ROWS[:2], ROWS * 2])
def test_a_replaced_file_is_refused(tmp_path, rows):
    reader = open_content(tmp_path, build_fcs(ROWS))
    reader.path.write_bytes(build_fcs(rows))
    with pytest.raises(InputError, match="changed after"):
        read_values(reader)
