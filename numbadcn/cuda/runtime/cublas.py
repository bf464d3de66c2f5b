"""Runs the explicit path's matrix products, with the cuBLAS that PyTorch or CuPy uses.

The handle is our own: theirs carry process-wide switches that allow TF32 and half-precision sums.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int64, c_size_t, c_void_p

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
        self._setting: tuple[object, ...] = ()
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetMathMode", self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    def caller(self, matmul: Matmul) -> Callable[[Sequence[int], int], None]:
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
        places = [(view.start.buffer, view.start.offset_bytes) for view in (right, left, sums, workspace)]

        def multiply(addresses: Sequence[int], stream: int) -> None:
            first, second, target, room = [addresses[buffer] + offset_bytes for buffer, offset_bytes in places]
            with self._lock:
                if self._setting != (setting := (stream, room, workspace.shape)):
                    self._call("cublasSetStream_v2", self._handle, c_void_p(stream))
                    self._call("cublasSetWorkspace_v2", self._handle, c_void_p(room), c_size_t(4 * workspace.shape[0]))
                    self._setting = setting
                self._call(
                    "cublasGemmStridedBatchedEx_64",
                    *head,
                    c_void_p(first),
                    *tails[0],
                    c_void_p(second),
                    *tails[1],
                    c_void_p(target),
                    *tails[2],
                )

        return multiply
