"""The one import of numba-cuda, and the decorators that compile code for the GPU."""

import functools
import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba.cuda
import numpy as np
from numba import types

from somscape._base.errors import InputError
from somscape._compute.cache import compute_fingerprint
from somscape._compute.jit import array_type, get_numba_type

# The hints that Numba ships describe its internals, not what kernels may call.
cuda: Any = numba.cuda
config: Any = numba.config


#: The threads in a block, for every kernel.
THREADS = 128
#: A kernel's input rows: float32 or float64, each compiled separately.
Rows = np.ndarray

_launch_lock = threading.Lock()


@functools.cache
def require_gpu() -> None:
    """Raise an error that gives the cause unless kernels can be compiled and run."""
    if cuda.is_available():
        return
    if failure := cuda.cuda_error():
        raise InputError(
            "The device 'cuda' needs an NVIDIA GPU and its driver, and found none "
            f"({failure.strip().splitlines()[0].rstrip('.')}). Use the device 'cpu'."
        )
    raise InputError(
        "The device 'cuda' needs NVIDIA's compiler library, NVVM. Install somscape with the "
        "extra [cuda], or use the device 'cpu'."
    )


def device_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a helper that only kernels can call, and that NVVM inlines there."""
    return cuda.jit(function, device=True)


class Kernel:
    """An entry point whose signature is read from its annotations, compiled on first launch.

    `variant` distinguishes the kernels that one factory makes.
    """

    def __init__(self, function: Callable[..., None], variant: object = "") -> None:
        # Numba names cache files after the function, and ignores changes in imported files.
        function.__qualname__ += f"{variant}_{compute_fingerprint(Path(inspect.getfile(function)))}"
        self.function = function
        self._compiled = functools.cache(self._compile)

    def get_signature(self, row_type: np.dtype) -> tuple[types.Type, ...]:
        """Return the Numba types of the parameters."""
        hints = inspect.get_annotations(self.function)
        return tuple(
            _get_device_type(hint, row_type) for name, hint in hints.items() if name != "return"
        )

    def _compile(self, row_type: np.dtype) -> Any:
        return cuda.jit([self.get_signature(row_type)], cache=True)(self.function)

    def launch(
        self,
        grid: int | tuple[int, int],
        stream: object,
        shared_bytes: int,
        arguments: tuple[Any, ...],
    ) -> None:
        """Queue the kernel. Its first argument decides the type of `Rows`."""
        with _launch_lock:
            compiled = self._compiled(arguments[0].dtype)
            # Numba warns of small grids, which small inputs cannot avoid.
            previous, config.CUDA_LOW_OCCUPANCY_WARNINGS = config.CUDA_LOW_OCCUPANCY_WARNINGS, 0
            try:
                compiled[grid, THREADS, stream, shared_bytes](*arguments)
            finally:
                config.CUDA_LOW_OCCUPANCY_WARNINGS = previous


def _get_device_type(annotation: object, row_type: np.dtype) -> types.Type:
    """Return the Numba type of a parameter. Numba types every device array as writable."""
    if annotation is Rows:
        return array_type(row_type.str, 2, writable=True)
    return get_numba_type(annotation, writable=True)
