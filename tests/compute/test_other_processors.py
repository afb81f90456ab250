"""The kernels at the other register widths, which this processor can run as well as its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from somscape._compute.simd.operations import WIDTH

SSE = "+sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2"


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86")
@pytest.mark.parametrize(
    ("width", "name", "features"),
    [(8, "haswell", SSE + ",+avx,+avx2,+fma"), (4, "nehalem", SSE)],  # NEON is four wide too.
    ids=["AVX2", "SSE"],
)
def test_narrower_registers_pass_the_kernel_tests(width, name, features):
    if width >= WIDTH:
        pytest.skip("this processor is no wider")
    env = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    tests = [
        "compute/test_simd.py",
        "landmarks",
        "preprocessing/test_column_transformer.py",
        "centroid/test_against_dlib.py",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *tests],
        cwd=Path(__file__).parents[1],
        env=env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:]
