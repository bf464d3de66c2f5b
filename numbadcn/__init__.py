"""Deformable convolution, as GPU and CPU kernels written in Python with Numba.

The names in `__all__`, here and in `numbadcn.viz` and `numbadcn.torch`, are the public interface.
"""

import importlib
from types import ModuleType

from numbadcn._settings import get_backend, get_num_threads, set_backend, set_num_threads, use_backend
from numbadcn.ops.deform import deform_conv2d, deform_im2col
from numbadcn.ops.dispatch import Route, cuda_available, explain

__version__ = "0.1.0"

__all__ = [
    "Route",
    "cuda_available",
    "deform_conv2d",
    "deform_im2col",
    "explain",
    "get_backend",
    "get_num_threads",
    "set_backend",
    "set_num_threads",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    """`numbadcn.viz` and `numbadcn.torch` load on first use."""
    if name in ("viz", "torch"):
        return importlib.import_module(f"numbadcn.{name}")
    raise AttributeError(f"module 'numbadcn' has no attribute {name!r}")
