"""Adapts CuPy arrays, and Numba device arrays, which borrow CuPy's memory pool."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from numbadcn.core.arrays.base import GpuLibrary, Native, dtype_name, in_memory_order
from numbadcn.core.specs import Spec, numpy_dtype

try:
    import cupy
except ImportError as error:
    raise RuntimeError(
        "GPU work on anything but PyTorch tensors needs CuPy: install numbadcn's cuda13 or cuda12 extra"
    ) from error


class CupyLibrary(GpuLibrary):
    def describe(self, name: str, array: Native) -> Spec:
        size, address = array.itemsize, array.data.ptr
        if any([place % size for place in (address, *array.strides)]):  # noqa: C419 (a list is faster)
            raise ValueError(f"{name} has strides {array.strides}; expected elements aligned to {size} bytes")
        strides = tuple([stride // size for stride in array.strides])
        return Spec(array.shape, strides, dtype_name(array.dtype), array.device.id, address % 16 == 0)

    def cast(self, array: Native, dtype: str) -> Native:
        with array.device:
            return array.astype(numpy_dtype(dtype))

    def to_numpy(self, array: Native) -> np.ndarray:
        return in_memory_order(array, cupy.asnumpy)

    def from_numpy(self, array: np.ndarray, device: int | None) -> Native:
        with cupy.cuda.Device(device):
            return in_memory_order(array, lambda host: cupy.asarray(np.ascontiguousarray(host), blocking=True))

    def compute(self, function: Callable[..., Native], *arrays: Native) -> Native:
        with arrays[0].device:
            return function(cupy, *arrays)

    def full(self, like: Native, shape: tuple[int, ...], value: float) -> Native:
        return cupy.full(shape, value, like.dtype)

    def summed(self, array: Native, axes: tuple[int, ...]) -> Native:
        return self.compute(lambda xp, own: own.sum(axes, xp.float64, keepdims=True), array)

    def current_device(self) -> int:
        return cupy.cuda.runtime.getDevice()

    def address(self, array: Native) -> int:
        return array.data.ptr

    def stream(self, array: Native, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    def empty(self, like: Native, spec: Spec) -> Native:
        with like.device:
            return cupy.ndarray(spec.shape, numpy_dtype(spec.dtype), cupy.cuda.alloc(spec.nbytes), spec.byte_strides)

    def scratch(self, like: Native, nbytes: int) -> tuple[int, object]:
        with like.device:
            # The pool would hand a graph's scratch to others while the graph still replays into it.
            capturing = cupy.cuda.get_current_stream().is_capturing()
            scratch = (cupy.cuda.malloc_async if capturing else cupy.cuda.alloc)(nbytes)
        return scratch.ptr, scratch


class NumbaLibrary(CupyLibrary):
    """Work goes to the array's own stream or, if it has none, to CuPy's current one."""

    arrays_own_streams = True

    def _view(self, array: Native) -> Native:
        # With a stream in the interface, CuPy would block the host on it.
        interface = {**array.__cuda_array_interface__, "stream": None}
        return cupy.asarray(SimpleNamespace(__cuda_array_interface__=interface, owner=array))

    def _wrap(self, array: Native, stream: object = 0) -> Native:
        from numba import cuda

        wrapped = cuda.as_cuda_array(array, sync=False)
        wrapped.stream = stream
        return wrapped

    def _on_stream(self, array: Native) -> cupy.cuda.Stream:
        return cupy.cuda.Stream.from_external(array.stream) if array.stream else cupy.cuda.get_current_stream()

    def describe(self, name: str, array: Native) -> Spec:
        return super().describe(name, self._view(array))

    def cast(self, array: Native, dtype: str) -> Native:
        with self._on_stream(array):
            return self._wrap(super().cast(self._view(array), dtype), array.stream)

    def to_numpy(self, array: Native) -> np.ndarray:
        with self._on_stream(array):
            return super().to_numpy(self._view(array))

    def from_numpy(self, array: np.ndarray, device: int | None) -> Native:
        return self._wrap(super().from_numpy(array, device))

    def compute(self, function: Callable[..., Native], *arrays: Native) -> Native:
        with self._on_stream(arrays[0]):
            return self._wrap(super().compute(function, *map(self._view, arrays)), arrays[0].stream)

    def address(self, array: Native) -> int:
        return array.__cuda_array_interface__["data"][0]

    def stream(self, array: Native, device: int) -> int:
        return array.__cuda_array_interface__["stream"] or super().stream(array, device)

    def empty(self, like: Native, spec: Spec) -> Native:
        with self._on_stream(like):
            return self._wrap(super().empty(self._view(like), spec), like.stream)

    def scratch(self, like: Native, nbytes: int) -> tuple[int, object]:
        with self._on_stream(like):
            return super().scratch(self._view(like), nbytes)
