import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from somscape.cli.app import main

CENTERS = np.array([[0, 0, 0, 0], [8, 0, 0, 0], [0, 8, 8, 0]])
QUICK = ("--landmarks", 40, "--clusters", 3)


def invoke(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


@pytest.fixture
def run(capsys):
    """Run a command that must end with `status`, and return what it printed."""

    def run(*arguments, status=0):
        code, printed = invoke(*arguments), capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Six subjects before and after a treatment, which raises `d` in one of three blobs."""
    directory, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    lines, files = [], []
    for subject in range(6):
        for phase in ("before", "after"):
            blob = rng.choice(3, 300 + 10 * subject, p=[0.5, 0.3, 0.2])
            rows = CENTERS[blob] + rng.normal(size=(len(blob), 4))
            rows[blob == 2, 3] += 2 * (phase == "after")
            table = pd.DataFrame(rows.round(4), columns=list("abcd"))
            table.insert(0, "code", [f"{row:04}x" for row in range(len(table))])
            files.append(directory / f"s{subject}_{phase}.csv")
            table.to_csv(files[-1], index=False)
            lines.append((files[-1].name, phase, f"subject{subject}", f"day{subject // 3}"))
    sheet = directory / "sheet.csv"
    pd.DataFrame(lines, columns=["file", "Phase", "subject", "day"]).to_csv(sheet, index=False)
    mapped = directory / "results"
    assert invoke("map", *files, "--samples", sheet, "-o", mapped, *QUICK) == 0
    return SimpleNamespace(files=files, sheet=sheet, mapped=mapped, quick=QUICK)


@pytest.fixture
def results(study, tmp_path):
    """A copy of the study's results, which a test may change."""
    return shutil.copytree(study.mapped, tmp_path / "results")


@pytest.fixture
def contents():
    """Return every file below a folder, hidden ones too."""
    return lambda directory: {
        path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }


@pytest.fixture
def record():
    return lambda directory: json.loads((directory / "run.json").read_text(encoding="utf-8"))


@pytest.fixture
def all_rows():
    """Return the CSV files of a folder's rows/ as one table."""
    return lambda directory: pd.concat(
        [
            pd.read_csv(path).assign(sample=path.stem)
            for path in sorted(directory.glob("rows/*.csv"))
        ],
        ignore_index=True,
    )
