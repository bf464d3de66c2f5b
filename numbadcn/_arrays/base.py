"""What numbadcn asks of an array library, and NumPy's answers."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from numbadcn._problem import ITEM_BYTES, Spec, numpy_dtype

Array = Any  # of any kind that has an adapter

INTEGER = "integer"  # `Spec.dtype` of every integer and boolean array


class Library(ABC):
    """Describes, converts and moves the arrays of one library."""

    @abstractmethod
    def describe(self, name: str, array: Array) -> Spec: ...

    def outline(self, name: str, array: Array) -> Spec:
        """`describe` without the alignment, and so for an array whose memory is hidden too."""
        return self.describe(name, array)

    @abstractmethod
    def cast(self, array: Array, dtype: str) -> Array: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray:
        """The array on the host, aligned and in native byte order; a view where that is possible."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, device: int | None) -> Array: ...

    @abstractmethod
    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """`function(module, *arrays)`, where the module and the arrays work as NumPy's do."""

    @abstractmethod
    def full(self, like: Array, shape: tuple[int, ...], value: float) -> Array:
        """A new array, inside `compute`."""

    def borrow(self, array: Array) -> np.ndarray:
        """`to_numpy`, for the length of one call."""
        return self.to_numpy(array)

    def new_on_host(self, spec: Spec) -> Array:
        """An array that `borrow` gives in place. It is of this library's kind if that has one on the host."""
        return spec.empty()

    def is_tracked(self, array: Array) -> bool:
        """Whether autograd expects to follow what is done with it."""
        return False

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        return self.compute(lambda _, array: array.reshape(shape), array)

    def split(self, array: Array, lengths: Sequence[int]) -> Iterator[Array]:
        """Return views of the consecutive parts of a flat array, which have these `lengths`."""
        for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            yield self.compute(lambda _, array, part=slice(*ends): array[part], array)

    def to_host(self, array: Array) -> Array:
        """The array on the host, of this library's kind if it has one there."""
        return self.to_numpy(array)


class GpuLibrary(Library):
    """A library that also lends its allocator and its current stream."""

    arrays_own_streams = False

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def stream(self, array: Array, device: int) -> int:
        """The stream on which work on `array` belongs."""

    def assign(self, target: Array, source: Array, like: Array) -> None:
        """Copy on the stream of `like`."""

        def copy(_: Any, like: Array, target: Array, source: Array) -> Array:
            target[...] = source
            return target

        self.compute(copy, like, target, source)

    @abstractmethod
    def empty(self, like: Array, spec: Spec) -> Array:
        """A new array of any type beside `like`."""

    @abstractmethod
    def scratch(self, like: Array, nbytes: int) -> tuple[int, object]:
        """The address of new memory beside `like`, and the object that keeps it alive."""


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    return INTEGER if dtype.kind in "biu" else dtype.name


def check_real(name: str, dtype: str) -> None:
    if dtype not in ITEM_BYTES and dtype != INTEGER:
        raise TypeError(f"{name} has type {dtype}; expected {', '.join(ITEM_BYTES)} or integers")


def in_memory_order(array: Array, move: Callable[[Array], Array]) -> Array:
    """Apply a copy that yields C order so that it keeps the array's own order of axes instead."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return move(array.transpose(order)).transpose(np.argsort(order).tolist())


class NumpyLibrary(Library):
    def describe(self, name: str, array: Array) -> Spec:
        if np.ma.isMaskedArray(array):
            raise TypeError(f"{name} is a masked array; expected a plain one, such as {name}.filled(0)")
        strides = tuple([stride // (array.itemsize or 1) for stride in array.strides])
        return Spec(array.shape, strides, dtype_name(array.dtype))

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(numpy_dtype(dtype))

    def to_numpy(self, array: Array) -> np.ndarray:
        native = array.dtype.isnative and array.flags.aligned
        return np.asarray(array) if native else np.array(array, array.dtype.name)

    def from_numpy(self, array: np.ndarray, device: int | None) -> Array:
        return array

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return function(np, *map(np.asarray, arrays))

    def full(self, like: Array, shape: tuple[int, ...], value: float) -> Array:
        return np.full(shape, value, like.dtype)
