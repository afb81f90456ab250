"""CUDA streams with pinned buffers, which copy blocks to the GPU and results to the host.

Each block in flight has its own stream, so that one thread's copies overlap another's kernels.
"""

import math
import queue
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from numpy.typing import DTypeLike

from somscape._compute.cuda.arrays import DeviceArray
from somscape._compute.cuda.runtime import Kernel, cuda

_MAX_STREAMS = 8  # Enough threads to saturate the bus; more would only pin more memory.


def select_first_gpu() -> AbstractContextManager[object]:
    """Return the context manager that makes this thread work on GPU 0.

    The thread keeps a context afterwards, as Numba frees memory wherever an array is dropped.
    """
    cuda.current_context()
    return cuda.gpus[0]


class _Buffer:
    """Device or pinned host memory that grows to the largest requested array."""

    def __init__(self, allocate: Callable[..., DeviceArray]) -> None:
        self._allocate = allocate
        self._memory: DeviceArray = ()
        self._layout: tuple[tuple[int, ...], np.dtype] | None = None

    def get_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        layout = shape, np.dtype(dtype)
        if self._layout is None or layout != self._layout:
            size = math.prod(shape) * layout[1].itemsize
            if len(self._memory) < size:
                self._memory = self._allocate(1 << (size - 1).bit_length(), np.uint8)
            self._array, self._layout = self._memory[:size].view(dtype).reshape(shape), layout
        return self._array


class Stream:
    """The queue of one block's copies and kernels. Its arrays must not be empty."""

    def __init__(self) -> None:
        self._stream = cuda.stream()
        self._buffers: list[tuple[_Buffer, _Buffer]] = []
        self._n_used = 0
        self._results: list[tuple[DeviceArray, np.ndarray, np.ndarray]] = []
        self._in_use: list[object] = []

    def _acquire_buffers(self) -> tuple[_Buffer, _Buffer]:
        if self._n_used == len(self._buffers):
            self._buffers.append((_Buffer(cuda.device_array), _Buffer(cuda.pinned_array)))
        self._n_used += 1
        return self._buffers[self._n_used - 1]

    def _acquire_arrays(self, template: np.ndarray) -> tuple[DeviceArray, np.ndarray]:
        on_gpu, pinned = self._acquire_buffers()
        return on_gpu.get_array(template.shape, template.dtype), pinned.get_array(
            template.shape, template.dtype
        )

    def allocate_scratch(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Return a device array that is valid until `clear`."""
        return self._acquire_buffers()[0].get_array(shape, dtype)

    def add_input(self, array: DeviceArray) -> DeviceArray:
        """Return a device view of `array`, copying it if it is on the host."""
        if not isinstance(array, np.ndarray):
            return _as_device_array(array)
        on_gpu, pinned = self._acquire_arrays(array)
        np.copyto(pinned, array)
        on_gpu.copy_to_device(pinned, stream=self._stream)
        return on_gpu

    def add_output(self, array: DeviceArray) -> DeviceArray:
        """Return a device array whose contents `finish` stores in `array`."""
        if not isinstance(array, np.ndarray):
            return _as_device_array(array)
        self._results.append((*self._acquire_arrays(array), array))
        return self._results[-1][0]

    def launch(
        self, kernel: Kernel, grid: int | tuple[int, int], *arguments: object, shared_bytes: int = 0
    ) -> None:
        self._in_use.append(arguments)
        kernel.launch(grid, self._stream, shared_bytes, arguments)

    def finish(self) -> None:
        """Wait for the kernels, and fill the outputs."""
        for on_gpu, pinned, _ in self._results:
            on_gpu.copy_to_host(pinned, stream=self._stream)
        self._stream.synchronize()
        for _, pinned, array in self._results:
            np.copyto(array, pinned)

    def clear(self) -> None:
        """Release the buffers for the next block, also after an error."""
        self._stream.synchronize()
        self._n_used, self._results, self._in_use = 0, [], []


def _as_device_array(array: DeviceArray) -> DeviceArray:
    return array if getattr(array, "__cuda_ndarray__", False) else cuda.as_cuda_array(array)


_idle_streams: queue.LifoQueue[Stream | None] = queue.LifoQueue()
for _ in range(_MAX_STREAMS):
    _idle_streams.put(None)


@contextmanager
def borrow_stream() -> Iterator[Stream]:
    """Acquire a stream on GPU 0, regardless of the thread's device. Outputs are filled on exit."""
    stream = _idle_streams.get()
    try:
        with select_first_gpu():
            stream = stream or Stream()
            try:
                yield stream
                stream.finish()
            finally:
                stream.clear()
    finally:
        _idle_streams.put(stream)


def upload(array: np.ndarray) -> DeviceArray:
    """Return a persistent device copy, which any stream may read immediately."""
    with select_first_gpu():
        copy = cuda.to_device(np.ascontiguousarray(array))
        cuda.default_stream().synchronize()
    return copy


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    """Return a persistent device array."""
    with select_first_gpu():
        return cuda.device_array(shape, dtype)
