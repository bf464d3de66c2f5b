"""Finds the adapter for each kind of array. A library is imported only when one of its arrays arrives."""

import functools
from collections.abc import Callable

import numpy as np

from numbadcn.core.arrays.base import Array, ArrayT, Library, Native, NumpyLibrary, SpecLibrary, check_real
from numbadcn.core.specs import Spec, sum_type

__all__ = ["Array", "ArrayT", "Library", "Native", "gpu_library_for", "library_of", "to_host"]

_LIBRARIES: dict[type, Library] = {}  # by the type of array, as `library_of` has found them


def library_of(name: str, array: object) -> Library:
    """Return the adapter for an array, or raise an error about the argument `name`."""
    library = _LIBRARIES.get(type(array))
    if library is None:
        library = _LIBRARIES[type(array)] = _instance(_find(name, array))
    return library


@functools.cache
def _instance(adapter: Callable[[], Library]) -> Library:
    return adapter()


def _find(name: str, array: object) -> type[Library]:
    packages = {base.__module__.partition(".")[0] for base in type(array).__mro__}
    if isinstance(array, np.ndarray):
        return NumpyLibrary
    if isinstance(array, Spec):
        return SpecLibrary
    if packages & {"jax", "jaxlib"} and hasattr(array, "aval"):
        from numbadcn.core.arrays.jax import JaxLibrary

        return JaxLibrary
    if "torch" in packages and hasattr(array, "data_ptr"):
        from numbadcn.core.arrays.torch import TorchLibrary

        return TorchLibrary
    if packages & {"cupy", "numba"} and hasattr(type(array), "__cuda_array_interface__"):
        from numbadcn.core.arrays.cupy import CupyLibrary, NumbaLibrary

        return CupyLibrary if "cupy" in packages else NumbaLibrary
    found = "None" if array is None else f"a {type(array).__name__}"
    raise TypeError(f"{name} is {found}; expected a NumPy, CuPy, Numba or JAX array, or a PyTorch tensor")


def to_host(name: str, array: Native) -> np.ndarray:
    """Return a NumPy copy of any real array, in float64 if it is that, and else in float32."""
    library = library_of(name, array)
    dtype = library.describe(name, array).dtype
    check_real(name, dtype)
    return library.to_numpy(array).astype(sum_type(dtype))


def gpu_library_for(library: Library) -> Library:
    """Return the library that carries host arrays of `library` to the GPU."""
    if isinstance(library, NumpyLibrary):
        from numbadcn.core.arrays.cupy import CupyLibrary

        return CupyLibrary()
    return library
