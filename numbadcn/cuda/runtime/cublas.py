"""Runs the explicit path's matrix products, with the cuBLAS that PyTorch or CuPy uses.

The handle is our own: theirs carry process-wide switches that allow TF32 and half-precision sums.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int64, c_size_t, c_void_p
from typing import NamedTuple

from cuda.pathfinder import load_nvidia_dynamic_lib

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.runtime.program import Matmul, View

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1


def _as_column_major(matrices: View) -> tuple[int, c_int64, c_int64]:
    """Return how cuBLAS reads a stack's transposes: whether it transposes, the leading dimension, and the stride."""
    _, rows, columns = matrices.shape
    stack, down, across = (stride // ITEM_BYTES[matrices.dtype] for stride in matrices.byte_strides)
    if across == 1 and down >= columns:
        return 0, c_int64(down), c_int64(stack)
    return 1, c_int64(max(across, rows)), c_int64(stack)


class Cublas:
    """Owns a cuBLAS handle in the context that is current when it is made."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle = c_void_p()
        self._lock = threading.Lock()  # the handle holds the stream and the workspace
        self._stream: int | None = None
        self._workspace: tuple[int, int] | None = None
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetMathMode", self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    def caller(self, matmul: Matmul) -> "Product":
        """Return the step that queues a product. cuBLAS is column-major, so it computes right' @ left'."""
        left, right, sums, tf32, workspace, adds = matmul
        (stack, rows, depth), columns = left.shape, right.shape[2]
        real, compute = (c_double, _COMPUTE_64F) if left.dtype == "float64" else (c_float, _COMPUTE_32F)
        if tf32 and left.dtype == "float32":
            compute = _COMPUTE_32F_FAST_TF32
        one, kept = byref(real(1)), byref(real(adds))
        a, b, c = map(_as_column_major, (right, left, sums))

        head = self._handle, a[0], b[0], c_int64(columns), c_int64(rows), c_int64(depth), one
        tails = (
            (_DATA_TYPES[right.dtype], *a[1:]),
            (_DATA_TYPES[left.dtype], *b[1:], kept),
            (_DATA_TYPES[sums.dtype], *c[1:], c_int64(stack), compute, _DEFAULT_ALGORITHM),
        )
        return Product(self, head, tails, (right, left, sums, workspace))

    def multiply(self, arguments: tuple[object, ...], workspace: tuple[int, int], stream: int) -> None:
        """Queue a product, given all the `arguments` of cuBLAS, and the address and the bytes of a `workspace`."""
        with self._lock:
            if stream != self._stream:  # which makes the handle forget its workspace
                self._call("cublasSetStream_v2", self._handle, c_void_p(stream))
                self._stream, self._workspace = stream, None
            if workspace != self._workspace:
                self._call("cublasSetWorkspace_v2", self._handle, c_void_p(workspace[0]), c_size_t(workspace[1]))
                self._workspace = workspace
            self._call("cublasGemmStridedBatchedEx_64", *arguments)


class Product(NamedTuple):
    """Holds a product's arguments: the `head`, and the `tails` that follow the address of each of three matrices."""

    cublas: Cublas
    head: tuple[object, ...]
    tails: tuple[tuple[object, ...], ...]
    views: tuple[View, View, View, View]  # the matrices, and the workspace

    def at(self, addresses: Sequence[int]) -> Callable[[Sequence[int], int], None]:
        """Return the step that queues the product on these addresses, whatever others it is then given."""
        *matrices, room = [addresses[view.start.buffer] + view.start.offset_bytes for view in self.views]
        first, second, sums = [(c_void_p(start), *tail) for start, tail in zip(matrices, self.tails, strict=True)]
        arguments, workspace = self.head + first + second + sums, (room, 4 * self.views[3].shape[0])
        return lambda _, stream: self.cublas.multiply(arguments, workspace, stream)

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        self.at(addresses)(addresses, stream)
