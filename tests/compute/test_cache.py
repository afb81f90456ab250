import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import somscape

PROGRAM = """
import logging, numpy as np, somscape
logging.basicConfig(level=logging.INFO)
for X in ({}):
    assert somscape.nearest(X, np.eye(X.shape[1]))[0].tolist() == [[0], [1]]
"""


@pytest.fixture
def compiles(tmp_path):
    """Run a search in a copy of the package, and tell whether that compiled anything."""
    package = tmp_path / "install" / "somscape"
    shutil.copytree(Path(somscape.__file__).parent, package)

    def run(rows="np.eye(2),", cache=tmp_path / "cache"):
        env = os.environ | {"PYTHONPATH": str(package.parent), "SOMSCAPE_CACHE_DIR": str(cache)}
        command = [sys.executable, "-c", PROGRAM.format(rows)]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return "Compiling" in result.stderr

    run.package = package
    return run


def test_kernels_compile_once_until_their_source_or_cache_changes(compiles, tmp_path):
    assert compiles()
    assert not compiles("np.eye(2, 9, dtype='f4', order='F'), np.eye(2, 40, dtype=int)")
    assert not list(compiles.package.rglob("*.nb[ic]"))

    with (compiles.package / "_compute" / "simd" / "vector_type.py").open("a") as helper:
        helper.write("# Imported at two removes.\n")
    assert compiles()

    for file in (tmp_path / "cache").rglob("*.nb[ic]"):
        file.write_bytes(file.read_bytes()[:50])
    assert compiles()


def test_unwritable_cache_falls_back_to_compilation(compiles, tmp_path):
    (tmp_path / "file").touch()
    assert compiles(cache=tmp_path / "file" / "cache")
