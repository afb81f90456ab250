"""Kernels and dictionary vectors as the arrays and JSON of a model file."""

from typing import Any

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import is_sparse
from somscape.centroid.evaluators import KERNEL_TYPES, Rows, get_kernel_params
from somscape.kernels import Kernel, Offset

_KERNELS = {cls.__name__: cls for cls in KERNEL_TYPES}
_COLLECTIONS = {cls.__name__: cls for cls in (list, tuple, set, frozenset, bytes, bytearray)}


def encode_kernel(kernel: Kernel) -> State | None:
    """Return a built-in kernel's name and parameters, or None for a Python callable."""
    if get_kernel_params(kernel) is None:
        return None
    if type(kernel) is Offset:
        return {"name": "Offset", "kernel": encode_kernel(kernel.kernel), "offset": kernel.offset}
    return {"name": type(kernel).__name__, **vars(kernel)}


def decode_kernel(state: State | None, custom_kernel: Kernel | None = None) -> Kernel:
    if state is None:
        if custom_kernel is None or get_kernel_params(custom_kernel) is not None:
            raise InputError(
                "the centroid was saved with a Python kernel, which cannot be serialized. "
                "Pass it again, as in load(file, kernel=my_kernel)."
            )
        return custom_kernel
    parameters = {name: value for name, value in state.items() if name != "name"}
    if state["name"] == "Offset":
        kernel: Kernel = Offset(decode_kernel(state["kernel"]), state["offset"])
    else:
        kernel = _KERNELS[state["name"]](**parameters)
    if custom_kernel is not None and custom_kernel != kernel:
        raise InputError(f"the centroid was saved with the kernel {kernel}, not {custom_kernel}.")
    return kernel


def encode_vectors(vectors: Rows) -> State:
    if isinstance(vectors, list):
        return {"objects": [_encode_object(vector) for vector in vectors]}
    if is_sparse(vectors):
        return {"sparse": [vectors.data, vectors.indices, vectors.indptr], "shape": vectors.shape}
    return {"dense": vectors}


def decode_vectors(state: State, kernel: Kernel) -> Rows:
    if get_kernel_params(kernel) is None:
        return [_decode_object(vector) for vector in state["objects"]]
    if "sparse" in state:
        from scipy.sparse import csr_array

        vectors = csr_array(tuple(state["sparse"]), tuple(state["shape"]), np.float64)
        vectors.check_format()
        values = vectors.data
    else:
        vectors = values = np.asarray(state["dense"], np.float64)
    if vectors.ndim != 2 or not vectors.shape[1] or not np.isfinite(values).all():
        raise InputError("the centroid is corrupt: its dictionary is not a finite matrix.")
    return vectors


def _encode_object(value: Any) -> object:
    if value is None or isinstance(value, str | int | float | np.integer | np.floating | np.bool_):
        return value
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    if type(value) in _COLLECTIONS.values():
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return {"type": type(value).__name__, "items": [_encode_object(item) for item in items]}
    if type(value) is dict:
        return {"type": "dict", "items": [_encode_object(item) for item in value.items()]}
    raise InputError(
        f"cannot serialize samples of type {type(value).__name__}: only text, numbers, "
        "arrays and Python's own containers of those. Convert the samples, or use pickle."
    )


def _decode_object(value: object) -> Any:
    if not isinstance(value, dict):
        return value
    cls = dict if value["type"] == "dict" else _COLLECTIONS[value["type"]]
    return cls(_decode_object(item) for item in value["items"])
