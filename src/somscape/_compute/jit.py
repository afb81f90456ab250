"""The two decorators that compile code, and the array types of a kernel's parameters.

A kernel has one signature, read from its annotations, so that no shape or dtype recompiles it. A
parameter may be a NamedTuple with annotated fields, whose arrays must all be writable. Compiled
code keeps no reference counts and cannot allocate: the driver passes buffers.
"""

import functools
import inspect
import logging
import os
from collections.abc import Callable
from typing import Annotated, Any, get_args

import numpy as np
from numba import from_dtype, njit, types
from numba.core.compiler_lock import global_compiler_lock

from somscape._compute.cache import KernelCache


def array_type(dtype: str, ndim: int = 1, writable: bool = False) -> types.Array:
    """Return the type of a C-ordered array. A read-only one accepts writable arrays too."""
    return types.Array(from_dtype(np.dtype(dtype)), ndim, "C", readonly=not writable)


Bytes = Annotated[np.ndarray, array_type("u1")]
Ints = Annotated[np.ndarray, array_type("i4")]
Longs = Annotated[np.ndarray, array_type("i8")]
Floats = Annotated[np.ndarray, array_type("f4")]
Doubles = Annotated[np.ndarray, array_type("f8")]
FloatRows = Annotated[np.ndarray, array_type("f4", 2)]
DoubleRows = Annotated[np.ndarray, array_type("f8", 2)]
IntRows = Annotated[np.ndarray, array_type("i4", 2)]
OutBytes = Annotated[np.ndarray, array_type("u1", writable=True)]
OutInts = Annotated[np.ndarray, array_type("i4", writable=True)]
OutLongs = Annotated[np.ndarray, array_type("i8", writable=True)]
OutFloats = Annotated[np.ndarray, array_type("f4", writable=True)]
OutDoubles = Annotated[np.ndarray, array_type("f8", writable=True)]
OutIntRows = Annotated[np.ndarray, array_type("i4", 2, writable=True)]
OutFloatRows = Annotated[np.ndarray, array_type("f4", 2, writable=True)]
OutDoubleRows = Annotated[np.ndarray, array_type("f8", 2, writable=True)]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, np.float32: types.float32}
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# A child forked while another thread compiles would inherit a lock that is never released.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock._lock.acquire,
        after_in_parent=global_compiler_lock._lock.release,
        after_in_child=global_compiler_lock._lock._at_fork_reinit,
    )


@functools.cache
def _log_compilation() -> None:
    logging.getLogger("somscape").info("Compiling for this processor; later runs skip this.")


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Make an entry point that releases the GIL, compiled or loaded on its first call."""
    dispatcher = None

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal dispatcher
        if dispatcher is None:
            with global_compiler_lock:
                dispatcher = dispatcher or _compile(function)
        return dispatcher(*arguments)

    return call  # type: ignore[return-value]


def get_numba_type(annotation: Any, writable: bool = False) -> types.Type:
    """Return the Numba type of a scalar, array or NamedTuple annotation."""
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if get_args(annotation):
        numba_type = get_args(annotation)[1]
        return numba_type.copy(readonly=False) if writable else numba_type
    fields = inspect.get_annotations(annotation).values()
    return types.BaseTuple.from_types([get_numba_type(f, True) for f in fields], annotation)


def _compile(function: Callable[..., Any]) -> Any:
    annotations = [p.annotation for p in inspect.signature(function).parameters.values()]
    signature = tuple(map(get_numba_type, annotations))
    dispatcher: Any = njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function, _log_compilation)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a helper that only compiled code can call, and that LLVM inlines there."""
    options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    helper = njit(**options)(function)
    return helper  # type: ignore[return-value]
