import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import somscape
from somscape import InputError
from somscape._compute.cpu.mixing import mix_columns
from somscape.io.fcs.writer import write_fcs
from tests.io.fcs.builders import build_fcs, open_content, read_values, simulate_fluorescence

NAMES = ["FL1-A", "FL2-A", "FL3-A"]
MATRIX = np.array([[1, 0.25, 0], [0.1, 1, 0.2], [0, 0.05, 1]])
NUMBERS = ",".join(map(str, MATRIX.ravel()))
TRUE = simulate_fluorescence(600, 3)
MEASURED = (TRUE @ MATRIX).astype(np.float32)


@pytest.mark.parametrize("n_columns", [1, 7, 16, 33])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mixing_matches_numpy_and_ignores_the_other_rows(n_columns, dtype):
    rng = np.random.default_rng(0)
    values, matrix = (
        rng.normal(size=(9, n_columns)).astype(dtype),
        rng.normal(size=(n_columns,) * 2),
    )
    mixed = mix_columns(values, matrix)

    assert mixed.dtype == dtype
    assert_allclose(mixed, values @ matrix, 1e3 * np.finfo(dtype).eps)
    assert_array_equal(mix_columns(values[4:5], matrix), mixed[4:5])


@pytest.mark.parametrize("key", ["$SPILLOVER", "SPILL", "$COMP"])
@pytest.mark.parametrize("names", ["FL1-A,FL2-A,FL3-A", "1,2,3", "fl1.a, FL2.A, FL3.A"])
def test_a_file_is_compensated_with_its_own_matrix(tmp_path, key, names):
    content = build_fcs(MEASURED, keywords={key: f"3,{names},{NUMBERS}"})
    reader = open_content(tmp_path, content)

    assert_allclose(read_values(reader), TRUE, atol=0.01)
    assert reader.notes == ("Compensated with its own spillover matrix.",)
    assert_array_equal(read_values(open_content(tmp_path, content, compensation=False)), MEASURED)
    assert_array_equal(read_values(open_content(tmp_path, content, raw=True)), MEASURED)


def test_files_with_other_matrices_and_channel_orders_agree(tmp_path):
    open_content(tmp_path, build_fcs(MEASURED, keywords={"SPILL": f"3,1,2,3,{NUMBERS}"}), "a.fcs")
    other = np.column_stack([TRUE[:, 2], TRUE[:, 1] + TRUE[:, 0] / 2, TRUE[:, 0], TRUE[:, 0]])
    keywords = {"SPILL": "2,FL1-A,FL2-A,1,0.5,0,1"}
    open_content(tmp_path, build_fcs(other, [*NAMES[::-1], "extra"], keywords=keywords), "b.fcs")
    data = somscape.read(tmp_path)

    assert_allclose(data.to_numpy(NAMES), np.vstack([TRUE, TRUE]), atol=0.01)
    with pytest.raises(InputError, match=r"a\.fcs.*'extra'"):
        somscape.Preprocessor(["extra"]).fit(data)


def test_a_channel_has_the_same_value_whatever_is_read_with_it(tmp_path):
    rows = np.column_stack([np.arange(600) + 2**30, MEASURED[:, ::-1]])
    names = ["Time", "PE, red", "FL2-A", "FL1-A"]
    keywords = {"SPILL": f"3,FL1-A,FL2-A,PE, red,{NUMBERS}"}
    reader = open_content(tmp_path, build_fcs(rows, names, kind="IFFF", keywords=keywords))

    assert_array_equal(read_values(reader, ["FL1-A", "Time"]), read_values(reader)[:, [3, 0]])
    assert_array_equal(read_values(reader, ["FL1-A"]), read_values(reader)[:, [3]])
    assert_allclose(read_values(reader, ["PE, red"]), TRUE[:, [2]], atol=0.01)


@pytest.mark.parametrize("listed", ["FL1-A,FL2-A,FL3-A", "Comp-FL1-A,Comp-FL2-A,Comp-FL3-A"])
def test_compensated_channels_are_not_compensated_twice(tmp_path, listed):
    names = [f"Comp-{name}" for name in NAMES]
    reader = open_content(
        tmp_path, build_fcs(TRUE, names, keywords={"SPILL": f"3,{listed},{NUMBERS}"})
    )

    assert_array_equal(read_values(reader), TRUE)
    assert "compensated already" in reader.notes[0]


def test_transformed_values_are_not_compensated(tmp_path):
    values = np.arcsinh(TRUE / 150)
    reader = open_content(tmp_path, build_fcs(values, keywords={"SPILL": f"3,1,2,3,{NUMBERS}"}))
    assert_array_equal(read_values(reader), values)


def test_events_that_lack_their_spillover_are_not_compensated_again(tmp_path):
    reader = open_content(tmp_path, build_fcs(TRUE, keywords={"SPILL": f"3,1,2,3,{NUMBERS}"}))
    assert_array_equal(read_values(reader), TRUE)


def test_each_channel_is_judged_to_be_compensated_or_not(tmp_path):
    values = np.column_stack([TRUE[:, 0], MEASURED[:, 1], TRUE[:, 2]])
    reader = open_content(tmp_path, build_fcs(values, keywords={"SPILL": f"3,1,2,3,{NUMBERS}"}))
    assert_allclose(read_values(reader), TRUE, atol=0.01)


@pytest.mark.parametrize(
    "pattern",
    ["exports/flowkit_100715.fcs", "qc/peacoqc_111_raw.fcs", "fcs/bd_aria*", "gates/**/101_DEN*"],
)
def test_real_files_are_compensated_exactly_once(data_dir, tmp_path, pattern):
    data = somscape.read(list(data_dir.glob(pattern)))
    (reader,) = data.parts
    values = data.to_numpy()[:30_000]
    keywords = {"SPILL": reader.spillover.format_keyword()}
    write_fcs(tmp_path / "compensated.fcs", values, data.columns, data.markers, keywords)

    assert reader.notes == ("Compensated with its own spillover matrix.",)
    assert_array_equal(somscape.read(tmp_path / "compensated.fcs").to_numpy(), values)


def test_an_identity_matrix_and_raw_spectral_detectors_are_reported(tmp_path):
    names = [f"V{j}-A" for j in range(1, 25)]
    keywords = {"SPILL": "2,V1-A,V2-A,1,0.000001,0,1"}
    content = build_fcs(simulate_fluorescence(9, 24), names, keywords=keywords)
    notes = open_content(tmp_path, content).notes
    assert [note.partition(":")[0] for note in notes] == ["Not unmixed", "Not compensated"]


def test_a_model_keeps_a_given_matrix_after_its_file_is_deleted(tmp_path):
    path, matrix_path = tmp_path / "a.fcs", tmp_path / "matrix.csv"
    write_fcs(path, MEASURED, NAMES)
    np.savetxt(matrix_path, MATRIX, delimiter=",", header=",".join(NAMES))
    fitted = somscape.Preprocessor(transformation="none")
    state = fitted.fit(somscape.read(path, compensation=matrix_path)).to_state()
    matrix_path.unlink()

    assert_allclose(somscape.Preprocessor.from_state(state).transform(path), TRUE, atol=0.01)


def test_the_inverse_of_a_spillover_matrix_is_recognized(tmp_path):
    matrix_path = tmp_path / "matrix.csv"
    np.savetxt(matrix_path, np.linalg.inv(MATRIX), delimiter=",", header=",".join(NAMES))
    reader = open_content(tmp_path, build_fcs(MEASURED), compensation=matrix_path)
    assert_allclose(read_values(reader), TRUE, atol=0.01)


def test_an_absent_channel_is_dropped_from_the_matrix(tmp_path):
    keywords = {"SPILL": f"3,FL1-A,FL2-A,gone,{NUMBERS}"}
    reader = open_content(tmp_path, build_fcs(TRUE[:, :2] @ MATRIX[:2, :2], keywords=keywords))

    assert_allclose(read_values(reader), TRUE[:, :2], atol=0.01)
    assert "gone" in reader.notes[0]


@pytest.mark.parametrize("value", ["3,FL1-A,FL2-A,FL3-A", "0", "", f"3,{NUMBERS}"])
def test_a_matrix_without_values_or_names_changes_nothing(tmp_path, value):
    reader = open_content(tmp_path, build_fcs(MEASURED, keywords={"$SPILLOVER": value}))
    assert_array_equal(read_values(reader), MEASURED)


@pytest.mark.parametrize(
    ("value", "message"),
    [("2,1,2,1,1,1,1", "no inverse"), ("2,1,2,1,x,0,1", "damaged"), ("2,1,1,1,0.1,0,1", "twice")],
)
def test_an_unusable_matrix_is_refused(tmp_path, value, message):
    with pytest.raises(InputError, match=f"{message}.*--no-compensate"):
        open_content(tmp_path, build_fcs(MEASURED, keywords={"SPILL": value}))


@pytest.mark.parametrize(
    "table",
    [
        ",FL1-A,FL2-A,FL3-A,note\nFL1-A,1,0.25,0,a\nFL2-A,0.1,1,0.2,\nFL3-A,0,0.05,1,b\n",
        "# FL1-A,FL2-A,FL3-A\n1,0.25,0\n0.1,1,0.2\n0,0.05,1\n",
        '"","FL1.A","FL2.A","FL3.A"\n"FL2.A",0.1,1,0.2\n"FL1.A",1,0.25,0\n"FL3.A",0,0.05,1\n',
        "Matrix 1\n\n,FL1-A :: CD3,FL2-A,FL3-A\nFITC,100,25,0\nPE,10,100,20\nAPC,0,5,100\n",
        "\ufeffdye;FL1-A;FL2-A;FL3-A\r\na;1;0,25;0\r\nb;0,1;1;0,2\r\nc;0;0,05;1\r\n",
    ],
)
def test_a_matrix_from_a_table_replaces_the_files_own(tmp_path, table):
    (tmp_path / "matrix.csv").write_bytes(table.encode())
    content = build_fcs(MEASURED, keywords={"SPILL": "2,1,2,1,0.5,0.5,1"})
    reader = open_content(tmp_path, content, compensation=tmp_path / "matrix.csv")
    assert_allclose(read_values(reader), TRUE, atol=0.01)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("FL1-A,FL9-A\n1,0.1\n0,1\n", r"sample\.fcs: it lacks .*FL9-A"),
        ("FL1-A,FL2-A,FL3-A\n1,0.1,0\n", "3 columns and 1 rows"),
        ("FL1-A,FL2-A\n1,x\n0,1\n", "'x', which is not a number"),
        ("FL1-A,FL2-A\n0.1,1\n1,0\n", "diagonal"),
    ],
)
def test_a_wrong_table_is_explained(tmp_path, table, message):
    (tmp_path / "matrix.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        open_content(tmp_path, build_fcs(MEASURED), compensation=tmp_path / "matrix.csv")
