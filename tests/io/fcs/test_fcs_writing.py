import pickle
from itertools import pairwise

import flowio
import numpy as np
import pytest
from flowutils.compensate import compensate, parse_compensation_matrix
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from somscape import InputError
from somscape._data.results import ResultSchema
from somscape._data.schema import EARLIER_RESULT
from somscape.io.fcs import open_fcs
from somscape.io.fcs.writer import FcsWriter, write_fcs
from tests.io.fcs.builders import build_fcs, open_content, read_values, simulate_fluorescence

RESULTS = ("map_x", "map_y", "landmark", "cluster", "novelty")
SCHEMA = ResultSchema(n_clusters=3, map_range=(-9.5, 12))


def make_results(n_rows):
    steps = np.linspace(0, 1, n_rows, dtype=np.float32)
    return {
        "map_x": 21.5 * steps - 9.5,
        "map_y": -steps,
        "landmark": np.arange(n_rows, dtype=np.int32) % 1000,
        "cluster": np.arange(n_rows, dtype=np.int32) % 3,
        "novelty": 77 * steps,
    }


def write_results(reader, path, schema=SCHEMA, results=None):
    writer = pickle.loads(pickle.dumps(FcsWriter(reader, schema)))
    results = results or make_results(reader.n_rows)
    with writer.open(path) as append:
        for start, stop in pairwise(reader.get_chunk_offsets()):
            append(writer.encode(start, stop, {k: v[start:stop] for k, v in results.items()}))
    (written,) = open_fcs(path)
    return written


def check_output(reader, written):
    """The input reads as before, here and in FlowIO, and every result is within its range."""
    n = len(reader.schema)
    results = np.column_stack(list(make_results(reader.n_rows).values())) + np.array(
        [10, 10, 0, 0, 0]
    )
    assert written.schema[:n] == reader.schema
    assert_allclose(read_values(written)[:, :n], read_values(reader), 1e-6, 1e-6)
    assert_allclose(read_values(written, RESULTS), results, 0, 6e-4)

    peer = flowio.FlowData(str(written.path))
    stored = read_values(*open_fcs(written.path, raw=True))
    assert_allclose(stored[:, n:], results, 1e-6, 1e-5)
    assert peer.pnn_labels == [column.name for column in written.schema]
    assert_array_equal(peer.as_array(preprocess=False), stored)
    assert ((stored[:, n:] >= 0) & (stored[:, n:] < peer.pnr_values[n:])).all()


@pytest.mark.parametrize(
    "layout",
    [
        {"order": "4,3,2,1", "keywords": {"SPILL": "2,1,2,1,0.1,0.2,1", "$P1G": 4}},
        {"kind": "D", "bits": 64},
        {"kind": "I", "bits": [16, 24, 16]},
        {"kind": "I", "bits": 32},
        {"kind": "I", "bits": 16, "keywords": {"$P1E": "4,0", "$P1R": 1024, "$P2G": 8}},
        {"keywords": {"$P1E": "4,1", "$P1G": 9, "$P2R": "26.3", "$P3R": None}},
    ],
)
def test_an_output_keeps_its_stored_values_and_reads_as_its_input(tmp_path, layout):
    reader = open_content(
        tmp_path, build_fcs(np.abs(simulate_fluorescence(50, 3)).round(), **layout)
    )
    written = write_results(reader, tmp_path / "out.fcs")

    check_output(reader, written)
    linear = [column.name for column in reader.schema if column.measurement_type != "log"]
    assert_array_equal(
        read_values(*open_fcs(written.path, raw=True), linear),
        read_values(*open_fcs(reader.path, raw=True), linear),
    )


def test_a_log_amplifier_among_floats_is_written_scaled(tmp_path):
    keywords = {"$P1E": "4,1", "$P1R": 1024}
    reader = open_content(
        tmp_path, build_fcs([[512, -2.5]], kind="IF", bits=[16, 32], keywords=keywords)
    )
    assert read_values(write_results(reader, tmp_path / "out.fcs"))[0, :2].tolist() == [100, -2.5]


def test_keywords_keep_their_text(tmp_path):
    keywords = {"Tube Name": "a|b/c\\d ™", "$P1S": "CD4/CD8", "$COM": "", "flowCore_$P2Rmax": "7"}
    reader = open_content(tmp_path, build_fcs(simulate_fluorescence(5, 2), keywords=keywords))
    written = write_results(reader, tmp_path / "out.fcs")

    assert keywords.items() <= dict(written.keywords).items()
    assert flowio.FlowData(str(written.path)).text["tube name"] == keywords["Tube Name"]


def test_mapping_an_output_again_replaces_the_results(tmp_path):
    reader = open_content(tmp_path, build_fcs(simulate_fluorescence(6, 2), ["cluster", "CD4"]))
    named = ResultSchema(n_clusters=3, populations=("T",), map_range=SCHEMA.map_range)
    results = make_results(6) | {"population": np.int32([0, -1, 0] * 2)}
    first = write_results(reader, tmp_path / "first.fcs", named, results)
    second = write_results(first, tmp_path / "second.fcs")

    assert read_values(first, ["population"]).ravel().tolist() == [0, -1, 0] * 2
    assert first.keywords["SOMSCAPE_POPULATION_0"] == "T"
    assert {column.left_out for column in first.schema[2:]} == {EARLIER_RESULT}
    assert [column.name for column in second.schema] == ["cluster_input", "CD4", *RESULTS]
    assert not {"$P8N", "SOMSCAPE_POPULATION_0"} & set(second.keywords)


def test_a_table_is_written_without_losing_digits(tmp_path, caplog):
    (tmp_path / "table.csv").write_text('id,name,"a,b"\n123456789,x,0.1\n123456790,y,-7e9\n')
    (reader,) = somscape.read(tmp_path / "table.csv").parts
    written = write_results(reader, tmp_path / "out.fcs")

    assert read_values(written, ["id", "a b"]).tolist() == [[123456789, 0.1], [123456790, -7e9]]
    assert written.keywords["$P1R"] == "123456791"
    assert "without name" in caplog.text


def test_flowkit_can_compensate_an_output(tmp_path):
    names, keywords = ["FSC-A", "PE, red", "APC-A"], {"SPILL": "2,PE, red,APC-A,1,0.25,0,1"}
    reader = open_content(tmp_path, build_fcs([[9, 400, 100]], names, keywords=keywords))
    written = write_results(reader, tmp_path / "out.fcs")
    peer = flowio.FlowData(str(written.path))

    # These are the calls of FlowKit's Sample(path, compensation=keyword).
    labels = [peer.pnn_labels[index] for index in peer.fluoro_indices]
    matrix = parse_compensation_matrix(peer.text["spill"], labels)[1:]
    compensated = compensate(peer.as_array(), matrix, peer.fluoro_indices)
    assert compensated[0].tolist() == read_values(written)[0].tolist()
    assert compensated[0, :3].tolist() == [9, 400, 0]


def test_added_channels_have_the_ranges_that_flowcore_requires(tmp_path):
    keywords = {"transformation": "custom", "flowCore_$P1Rmin": "-111", "flowCore_$P1Rmax": "9e5"}
    reader = open_content(tmp_path, build_fcs([[100], [200]], keywords=keywords))
    written = write_results(reader, tmp_path / "out.fcs")

    for number, maximum in enumerate(read_values(written).max(axis=0), 1):
        assert float(written.keywords[f"flowCore_$P{number}Rmin"]) <= 0
        assert float(written.keywords[f"flowCore_$P{number}Rmax"]) > maximum


def test_a_given_matrix_replaces_the_files_own_in_the_output(tmp_path):
    (tmp_path / "matrix.csv").write_text("FL1-A,FL2-A\n1,0.25\n0,1\n")
    content = build_fcs([[400, 100]], keywords={"SPILL": "2,1,2,1,0.5,0.5,1"})
    reader = open_content(tmp_path, content, compensation=tmp_path / "matrix.csv")
    written = write_results(reader, tmp_path / "out.fcs")

    assert read_values(written)[0, :2].tolist() == [400, 0]
    assert written.keywords["SPILL"] == written.keywords["$SPILLOVER"]


def test_missing_results_are_written_as_minus_one(tmp_path):
    reader = open_content(tmp_path, build_fcs([[np.nan, 100], [np.inf, 2]]))
    results = {name: np.full(2, -1 if name in RESULTS[2:4] else np.nan) for name in RESULTS}
    written = write_results(reader, tmp_path / "out.fcs", results=results)
    assert_array_equal(read_values(written)[1], [np.inf, 2, -1, -1, -1, -1, -1])
    assert written.keywords["transformation"] == "applied"


def test_past_99_999_999_bytes_the_offsets_are_in_the_text(tmp_path):
    values = np.zeros((100_001, 250), np.float32)
    values[-1] = np.arange(250)
    path = tmp_path / "large.fcs"
    write_fcs(path, values, [f"C{j}" for j in range(250)])
    (reader,) = open_fcs(path)

    with path.open("rb") as file:
        assert file.read(42)[26:].split() == [b"0", b"0"]
    assert_array_equal(reader.read_matrix(*reader.get_chunk_offsets()[-2:], ["C249"])[-1], [249])
    assert flowio.FlowData(str(path)).events[-1] == 249
    path.unlink()


def test_every_instruments_file_survives_writing(data_dir, tmp_path):
    paths = sorted((data_dir / "fcs").glob("*.[fl][cm][sd]"))
    assert len(paths) == 24
    for path in paths:
        reader = open_fcs(path)[0]
        check_output(reader, write_results(reader, tmp_path / "out.fcs"))


def corrupt_content(content, rng):
    """Change bytes of the HEADER or the TEXT, insert an edge-case value, or truncate."""
    content, end = bytearray(content), int(content[18:26])
    edge_values = [
        b"",
        b"0",
        b"-1",
        b"1e308",
        b"nan",
        b"9" * 30,
        b"1e-320",
        b"*",
        b"A",
        b"I",
        b"64",
    ]
    edge_values += [b"3,4,1,2", b"30,1e308", "²".encode(), b"7", b"1,1,5", b"time"]
    for _ in range(rng.integers(1, 4)):
        if (mutation := rng.integers(8)) < 2:
            content[rng.integers(end if mutation else 58)] = rng.choice(
                list(b"0123456789 /,\0\xff")
            )
        elif mutation < 7:
            tokens = content[58 : end + 1].split(b"/")
            tokens[2 * rng.integers(len(tokens) // 2)] = edge_values[rng.integers(len(edge_values))]
            text = b"/".join(tokens)
            content[58:4000], end = text.ljust(3942), 57 + len(text)
            content[18:26] = b"%8d" % end
        else:
            return content[: rng.integers(len(content))]
    return content


@pytest.mark.parametrize("seed", range(4))
def test_damaged_files_raise_only_input_errors(tmp_path, seed):
    rows = np.abs(simulate_fluorescence(20, 3)).round()
    extra = {"SPILL": "2,1,2,1,0.1,0.2,1", "$P1E": "4,1", "$P2G": 2, "$P1S": "CD3", "$DFC1TO2": 9}
    originals = [
        build_fcs(rows, keywords=extra, supplement=b"/$P2S/CD4/"),
        build_fcs(rows, kind="IID", bits=[16, 24, 64], order="4,3,2,1", keywords=extra),
        build_fcs(rows, kind="I", bits=16, version="2.0", keywords=extra, has_next=True)
        + build_fcs(rows),
    ]
    rng, path, outcomes = np.random.default_rng(seed), tmp_path / "damaged.fcs", []
    for trial in range(300):
        path.write_bytes(corrupt_content(originals[trial % 3], rng))
        try:
            for reader in open_fcs(path):
                assert len(reader.read_table(0, reader.n_rows)) == reader.n_rows
                write_results(reader, tmp_path / "out.fcs")
            outcomes.append("read")
        except InputError as error:
            assert str(tmp_path) in str(error)
            outcomes.append("refused")
    assert min(outcomes.count("read"), outcomes.count("refused")) > 30
