"""Fakes for Numba's simulator: argument types, and the parts of CuPy and PyTorch that we use."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
from numba import typeof, types
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray


def get_numba_type(argument):
    """Return the type that a launch on a GPU would give an argument."""
    assert not isinstance(argument, np.ndarray), "Numba would copy this to the GPU and back."
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types(list(map(get_numba_type, argument)), type(argument))
    return argument._numba_type_ if isinstance(argument, FakeCUDAArray) else typeof(argument)


def as_cuda_array(array):
    return FakeCUDAArray(array.values)


class _Device(nullcontext):
    id = index = 0

    def synchronize(self):
        pass


class _GpuArray:
    """Like a real device array, it rejects implicit conversion to NumPy."""

    device = _Device()

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __len__(self):
        return len(self.values)

    def __getitem__(self, rows):
        return type(self)(self.values[rows])

    def __lt__(self, other):
        return type(self)(self.values < other)

    def min(self):
        return self.values.min()

    def tolist(self):
        return self.values.tolist()


class _CupyArray(_GpuArray):
    def astype(self, dtype, order, copy):
        return _CupyArray(self.values.astype(dtype, order=order, copy=copy))

    def get(self):
        return self.values.copy()


class _Tensor(_GpuArray):
    is_cuda = True

    def detach(self):
        return self

    cpu = cuda = detach

    def numpy(self):
        return self.values

    def is_complex(self):
        return self.dtype.kind == "c"

    def is_floating_point(self):
        return self.dtype.kind == "f"

    def element_size(self):
        return self.dtype.itemsize

    def float(self):
        return _Tensor(self.values.astype(np.float32))

    def double(self):
        return _Tensor(self.values.astype(np.float64))

    def contiguous(self):
        return _Tensor(np.ascontiguousarray(self.values))

    def new_empty(self, shape, dtype):
        return _Tensor(np.empty(shape, dtype))


cupy = SimpleNamespace(
    ndarray=_CupyArray,
    asarray=_CupyArray,
    empty=lambda shape, dtype: _CupyArray(np.empty(shape, dtype)),
)
torch = SimpleNamespace(
    Tensor=_Tensor,
    as_tensor=_Tensor,
    int32=np.int32,
    float64=np.float64,
    cuda=SimpleNamespace(synchronize=lambda device: None),
)
