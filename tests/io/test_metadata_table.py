import numpy as np
import pandas as pd
import pytest

from somscape import InputError
from somscape.io.metadata_table import read_metadata_table, write_metadata_table

EXPECTED = {"file": ["a 1.fcs", "bé.fcs"], "donor": ["007", "8"]}


@pytest.mark.parametrize("expected", [(), {"file"}])
@pytest.mark.parametrize(
    "content",
    [
        "file,donor\na 1.fcs,007\nbé.fcs,8\n".encode(),
        " File ; DONOR;\r\n\r\na 1.fcs ; 007;\r\n;;\r\nbé.fcs;8;".encode("cp1252"),
        "My study\n\nfile\tdonor\na 1.fcs\t007\n# comment\nbe\u0301.fcs\t8\n".encode("utf-16"),
        "```\nfile,donor\n,(id)\na 1.fcs,007\nbé.fcs,8\nTotal,\n```\n".encode(),
        'Study,\nfile,donor\n"a 1.fcs", "007"\nbé.fcs,8\n'.encode("utf-8-sig"),
    ],
)
def test_sheets_in_any_dialect(content, expected, tmp_path):
    (tmp_path / "sheet.csv").write_bytes(content)
    assert read_metadata_table(tmp_path / "sheet.csv", expected) == EXPECTED


def test_a_sheet_on_a_later_worksheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "sheet.xlsx") as book:
        pd.DataFrame({"About": ["text"] * 9}).to_excel(book, sheet_name="Notes")
        table = pd.DataFrame({"File": EXPECTED["file"], "donor": ["007", 8]})
        table.to_excel(book, sheet_name="Samples", index=False, startrow=3)
    sheet = read_metadata_table(tmp_path / "sheet.xlsx", {"file"})
    assert sheet == EXPECTED
    assert sheet.headers["file"] == "File"


@pytest.mark.parametrize(
    ("text", "cause"), [("", "empty"), ("file,donor\na,1\nb,2,3\n", "more cells")]
)
def test_errors(text, cause, tmp_path):
    (tmp_path / "sheet.csv").write_text(text)
    with pytest.raises(InputError, match=f"sheet.csv.*{cause}"):
        read_metadata_table(tmp_path / "sheet.csv", {"file"})


def test_names_stay_text_and_read_back(tmp_path):
    names = ["=1+1", "+CD3", "-CD4", "@x", "CD20+, IgM+"]
    write_metadata_table(
        path := tmp_path / "out.csv",
        {"=name": names, "n": [-1, np.float32(0.1), np.nan, None, 2.5]},
    )

    assert path.read_text().splitlines() == [
        *("'=name,n", "'=1+1,-1", "'+CD3,0.1", "'-CD4,", "'@x,", '"CD20+, IgM+",2.5')
    ]
    assert read_metadata_table(path)["=name"] == names


def test_long_arrays_are_written_as_lists_are(tmp_path):
    columns = {"name": ["=a", 'b,"c"'] * 40_000, "n": [1, 2] * 40_000, "x": [0.25, np.nan] * 40_000}
    write_metadata_table(tmp_path / "lists.csv", columns)
    write_metadata_table(tmp_path / "arrays.csv", {k: np.array(v) for k, v in columns.items()})
    assert (tmp_path / "arrays.csv").read_bytes() == (tmp_path / "lists.csv").read_bytes()
