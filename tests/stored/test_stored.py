"""Models saved in every format version open, and give the outputs that they gave."""

import numpy as np
import pandas as pd
import pytest

import somscape
from somscape._base.serialization import FORMAT_VERSION
from tests.stored.make import STORED_DIRECTORY, apply_pipeline, compute_outputs


def parametrize_paths(pattern):
    paths = sorted(STORED_DIRECTORY.glob(pattern))
    ids = [path.relative_to(STORED_DIRECTORY).with_suffix("").as_posix() for path in paths]
    return pytest.mark.parametrize("path", paths, ids=ids)


@parametrize_paths("version*/*.somscape")
def test_a_stored_model_gives_its_stored_outputs(path):
    expected = dict(np.load(path.with_suffix(".npz")))
    actual = compute_outputs(somscape.load(path), expected.pop("rows"))
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if values.dtype.kind == "f":  # Another processor rounds differently.
            np.testing.assert_allclose(actual[name], values, rtol=1e-4, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], values, err_msg=name)


@parametrize_paths("version*/pipelines/*.somscape")
def test_a_stored_pipeline_gives_its_stored_rows(path, tmp_path):
    expected = pd.read_csv(path.with_name(f"{path.stem}_expected.csv"))
    actual = apply_pipeline(path, tmp_path / "results")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-3, atol=1e-3)


def test_the_current_version_stores_every_class():
    paths = STORED_DIRECTORY.glob(f"version{FORMAT_VERSION}/*.somscape")
    public = [getattr(somscape, name) for name in somscape.__all__]
    assert {type(somscape.load(path)) for path in paths} == {
        cls for cls in public if hasattr(cls, "save")
    }
