"""Aligned buffers for SIMD kernels."""

import ctypes
import math

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE = 64


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def allocate_aligned(
    shape: int | tuple[int, ...], dtype: DTypeLike, fill: float | None = 0
) -> np.ndarray:
    """Return an array aligned to a cache line, since a load across two lines is twice as slow."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % _CACHE_LINE
    array: np.ndarray = np.ndarray(shape, dtype, memory, start)
    if fill is not None:
        array.fill(fill)
    return array
