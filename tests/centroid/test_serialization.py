"""Saving, loading and copying a centroid."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import somscape
from somscape import InputError, KernelCentroid
from somscape._base.serialization import read_archive, write_archive
from somscape.kernels import RBF, Linear, Offset
from tests.centroid.cases import MODES, make_rows, serialize_model, train_centroid


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernel", [Offset(RBF(0.4)), Linear()], ids=repr)
def test_saved_or_copied_centroid_trains_identically(tmp_path, kernel, mode, convert):
    first, second = convert(make_rows(300)), convert(make_rows(300, seed=1) * 1.3)
    centroid = train_centroid(first, kernel, **MODES[mode])
    centroid.save(tmp_path / "c.somscape")
    duplicates = [
        somscape.load(tmp_path / "c.somscape"),
        somscape.load(io.BytesIO(serialize_model(centroid))),
        pickle.loads(pickle.dumps(centroid)),
        copy.copy(centroid),
        copy.deepcopy(centroid),
    ]
    expected = centroid.test_then_train(second)
    for duplicate in duplicates:
        assert_array_equal(duplicate.test_then_train(second), expected)
        assert serialize_model(duplicate) == serialize_model(centroid)


def test_python_kernel_is_required_on_load():
    def delta_kernel(a, b):
        return float(a == b)

    samples = ["text", (1, [2.5, None]), {"$array": {3}}, b"\x00", frozenset("ab")]
    centroid = KernelCentroid(delta_kernel)
    for sample in samples:
        centroid.train(sample)

    assert (
        somscape.load(io.BytesIO(serialize_model(centroid)), kernel=delta_kernel).dictionary
        == samples
    )
    with pytest.raises(InputError, match="kernel=my_kernel"):
        somscape.load(io.BytesIO(serialize_model(centroid)))
    with pytest.raises(InputError, match="saved with the kernel RBF"):
        somscape.load(io.BytesIO(serialize_model(KernelCentroid())), kernel=delta_kernel)
    centroid.train(object())
    with pytest.raises(InputError, match="type object"):
        serialize_model(centroid)


@pytest.mark.parametrize(
    "corruption", [{"pivots": np.ones(2)}, {"floor": math.nan}, {"upper": np.ones(10**4)}]
)
def test_corrupt_file_is_rejected(corruption):
    kind, state = read_archive(io.BytesIO(serialize_model(train_centroid(make_rows(20)))))
    state["store"].update(corruption)
    write_archive(file := io.BytesIO(), kind, state)
    with pytest.raises(InputError, match="corrupt"):
        somscape.load(file)
