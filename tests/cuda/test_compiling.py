"""Compile the kernels as a launch would, through NVVM and nvJitLink. Neither needs a driver."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("numba_cuda", reason="needs the extra [cuda]")

from cuda.core import Linker, LinkerOptions, ObjectCode

from somscape._compute.cuda import projection, search, sums
from somscape._compute.cuda.runtime import THREADS, cuda

FUSED = [projection.get_projection_kernel(search.get_capacity(k + 1)) for k in (10, 16)]
OTHERS = [
    search.get_search_kernel(search.get_capacity(1)),
    search.search_full_scan,
    projection.project_full_scan,
    projection.fill_pair_table,
    sums.add_to_landmarks,
    sums.add_rbf,
    sums.add_segments,
]


@pytest.fixture
def build(monkeypatch):
    def build(kernel, row_type, major):
        """Return the resource usage for a kernel."""
        gpu = SimpleNamespace(compute_capability=(major, 0))
        monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: gpu)
        options = {"cc": gpu.compute_capability, "device": False, "abi": "numba", "output": "ltoir"}
        code, _ = cuda.compile(kernel.function, kernel.get_signature(np.dtype(row_type)), **options)
        target = LinkerOptions(
            arch=f"sm_{major}0", link_time_optimization=True, verbose=True, no_cache=True
        )
        linker = Linker(ObjectCode.from_ltoir(code), options=target)
        linker.link("cubin")
        names = "bytes stack frame|bytes spill stores|bytes spill loads|registers"
        found = re.findall(rf"(\d+) ({names})", linker.get_info_log())
        return {name.removeprefix("bytes "): int(number) for number, name in found}

    return build


@pytest.mark.parametrize("major", [8, 9])
@pytest.mark.parametrize("kernel", FUSED + OTHERS, ids=lambda kernel: kernel.function.__name__)
def test_no_register_spills(build, kernel, major):
    usage = build(kernel, np.float32, major)
    assert usage["spill stores"] == usage["spill loads"] == 0
    assert 4 * THREADS * usage["registers"] <= 2**16  # A multiprocessor holds four blocks.


@pytest.mark.parametrize("capacity", [search.CAPACITIES[0], search.CAPACITIES[-1]])
def test_candidates_stay_in_registers(build, capacity):
    results, panel_of_bounds = (4 + 8) * capacity, 4 * search.PANEL
    usage = build(search.get_search_kernel(capacity), np.float64, 9)
    assert usage["stack frame"] <= results + panel_of_bounds
    assert usage["spill stores"] == 0


@pytest.mark.parametrize("kernel", [FUSED[0], sums.add_to_landmarks, sums.add_rbf])
def test_float64_rows_compile(build, kernel):
    assert build(kernel, np.float64, 8)["spill stores"] == 0
