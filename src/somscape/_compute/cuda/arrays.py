"""CuPy arrays and PyTorch tensors on the GPU. This module imports neither library."""

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from somscape._base.errors import InputError

#: A Numba, CuPy or PyTorch array. These optional libraries have no common base class.
DeviceArray = Any


def _is_cupy(X: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(X, cupy.ndarray)


def _is_torch(X: DeviceArray) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(X, torch.Tensor) and X.is_cuda


def is_on_gpu(X: object) -> bool:
    return not isinstance(X, np.ndarray) and (_is_cupy(X) or _is_torch(X))


def make_placeholder(X: DeviceArray) -> np.ndarray:
    """Return a host array with the shape of `X`, complex if `X` is, for validation."""
    is_complex = X.dtype.kind == "c" if _is_cupy(X) else X.is_complex()
    return np.broadcast_to(0j if is_complex else 0.0, tuple(X.shape))


def as_gpu_rows(X: DeviceArray) -> DeviceArray:
    """Return `X` as C-ordered float32 or float64, once all the work queued on it has finished."""
    device_index = X.device.id if _is_cupy(X) else X.device.index
    if device_index:
        raise InputError(
            f"X is on GPU {device_index}, but somscape uses GPU 0. "
            "Copy X to that GPU, or select the GPU with CUDA_VISIBLE_DEVICES."
        )
    if _is_cupy(X):
        fits_float32 = X.dtype.itemsize <= (4 if X.dtype.kind == "f" else 2)
        with X.device:
            X = X.astype(np.float32 if fits_float32 else np.float64, order="C", copy=False)
        X.device.synchronize()
        return X
    fits_float32 = X.element_size() <= (4 if X.is_floating_point() else 2)
    X = (X.detach().float() if fits_float32 else X.detach().double()).contiguous()
    sys.modules["torch"].cuda.synchronize(X.device)
    return X


def allocate_on_device(X: DeviceArray, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    """Return an empty array: of the library of `X` if `X` is on the GPU, else of NumPy."""
    if not is_on_gpu(X):
        return np.empty(shape, dtype)
    if _is_cupy(X):
        with X.device:
            return sys.modules["cupy"].empty(shape, dtype)
    return X.new_empty(shape, dtype=getattr(sys.modules["torch"], np.dtype(dtype).name))


def to_host(X: DeviceArray) -> np.ndarray:
    """Copy a GPU array to NumPy; return any other object unchanged."""
    if not is_on_gpu(X):
        return X
    if _is_cupy(X):
        return X.get()
    X = X.detach().cpu()
    return (X.float() if X.is_floating_point() and X.element_size() < 4 else X).numpy()
