"""Says what numbadcn asks of an array library, and gives NumPy's answers."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from numbadcn.core.specs import ITEM_BYTES, Spec, numpy_dtype

if TYPE_CHECKING:
    from numbadcn.core.tables import Table
    from numbadcn.ops.prepared import Prepared


class Array(Protocol):
    """An array is NumPy's, CuPy's or JAX's, or a Numba device array, or a PyTorch tensor."""

    @property
    def shape(self) -> Sequence[int]: ...


ArrayT = TypeVar("ArrayT", bound=Array)  # an operation's result is of its input's kind
Native = Any  # an array as its own library's functions take it. Those libraries are optional, and share no type

INTEGER = "integer"  # `Spec.dtype` of every integer and boolean array


class Library(ABC):
    """An adapter describes, converts and moves the arrays of one library."""

    @abstractmethod
    def describe(self, name: str, array: Native) -> Spec: ...

    def quick_key(self, arrays: Collection[Native]) -> Hashable | None:
        """Return a key for the arrays' specs, if all are this library's and it has a faster way than `describe`."""
        return None

    def outline(self, name: str, array: Native) -> Spec:
        """Return an array's spec without its alignment, which an array whose memory is hidden can give too."""
        return self.describe(name, array)

    @abstractmethod
    def cast(self, array: Native, dtype: str) -> Native: ...

    @abstractmethod
    def to_numpy(self, array: Native) -> np.ndarray:
        """Return the array on the host, aligned and in native byte order. It is a view where that is possible."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, device: int | None) -> Native: ...

    @abstractmethod
    def compute(self, function: Callable[..., Native], *arrays: Native) -> Native:
        """Return `function(module, *arrays)`, where the module and the arrays work as NumPy's do."""

    @abstractmethod
    def full(self, like: Native, shape: tuple[int, ...], value: float) -> Native:
        """Return a new array that is full of `value`, for use inside `compute`."""

    def number(self, like: Native, value: float, dtype: str) -> Native:
        """Return a number as an array with no axes, beside `like`. The host does not wait for a GPU."""
        return self.compute(lambda xp, _: xp.full((), value, dtype), like)

    def summed(self, array: Native, axes: tuple[int, ...]) -> Native:
        """Return an array's sums along some `axes`, which stay as sides of 1. Long sums keep their accuracy."""
        return self.compute(lambda _, array: array.sum(axis=axes, keepdims=True), array)

    def borrow(self, array: Native) -> np.ndarray:
        """Return the array in NumPy, for use only until the present call ends."""
        return self.to_numpy(array)

    def host_address(self, array: Native) -> int | None:
        """Return the address of an array on the host, or `None` if kernels can only read it through `borrow`."""
        return None

    def new_on_host(self, spec: Spec) -> Native:
        """Return a new array that `borrow` gives in place. It is of this library's kind if that has one on the host."""
        return spec.empty()

    def is_tracked(self, array: Native) -> bool:
        """Return whether autograd expects to follow what is done with an array."""
        return False

    def reshape(self, array: Native, shape: tuple[int, ...]) -> Native:
        return self.compute(lambda _, array: array.reshape(shape), array)

    def contiguous(self, array: Native) -> Native:
        """Return the array in row order with no gaps."""
        return self.compute(lambda xp, array: xp.ascontiguousarray(array), array)

    def adopted(self, other: "Library", array: Native, like: Native) -> Native:
        """Return an array of the `other` library as one of this, beside `like`. Autograd does not follow it."""
        return array if other is self else self.from_numpy(other.to_numpy(array), self.outline("input", like).device)

    def stored(self, target: Native, values: Native) -> Native:
        """Return `values` in the type and layout of `target`, and in its place if that can be changed."""
        if values is not target:
            target[...] = values
        return target

    def has_values(self, array: Native) -> bool:
        """Return whether the array's values exist yet, as those of a traced one do not."""
        return True

    def split(self, array: Native, lengths: Sequence[int]) -> Iterator[Native]:
        """Return views of the consecutive parts of a flat array, which have these `lengths`."""
        for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            yield self.compute(lambda _, array, part=slice(*ends): array[part], array)

    def to_host(self, array: Native) -> Native:
        """Return the array on the host, of this library's kind if it has one there."""
        return self.to_numpy(array)


class GpuLibrary(Library):
    """A library with arrays on a GPU also lends its allocator and its current stream."""

    arrays_own_streams = False

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def address(self, array: Native) -> int: ...

    @abstractmethod
    def stream(self, array: Native, device: int) -> int:
        """Return the stream on which work on `array` belongs."""

    def assign(self, target: Native, source: Native, like: Native) -> None:
        """Copy `source` into `target`, on the stream of `like`."""

        def copy(_: object, like: Native, target: Native, source: Native) -> Native:
            target[...] = source
            return target

        self.compute(copy, like, target, source)

    @abstractmethod
    def empty(self, like: Native, spec: Spec) -> Native:
        """Return a new array for a `spec`, beside `like`."""

    @abstractmethod
    def scratch(self, like: Native, nbytes: int) -> tuple[int, object]:
        """Return the address of new memory beside `like`, and the object that keeps it alive."""


class CallbackLibrary(Library):
    """A callback library compiles its own programs, and has them call ours with their buffers."""

    @abstractmethod
    def run(self, prepared: "Prepared", given: dict[str, Native], tables: dict[str, "Table"]) -> dict[str, Native]:
        """Return the arrays that a prepared pass writes."""


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    return INTEGER if dtype.kind in "biu" else dtype.name


def check_real(name: str, dtype: str) -> None:
    if dtype not in ITEM_BYTES and dtype != INTEGER:
        raise TypeError(f"{name} has type {dtype}; expected {', '.join(ITEM_BYTES)} or integers")


def in_memory_order(array: Native, move: Callable[[Native], Native]) -> Native:
    """Apply a copy that yields C order so that it keeps the array's own order of axes instead."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return move(array.transpose(order)).transpose(np.argsort(order).tolist()) if order else move(array).reshape(())


class NumpyLibrary(Library):
    def describe(self, name: str, array: Native) -> Spec:
        if np.ma.isMaskedArray(array):
            raise TypeError(f"{name} is a masked array; expected a plain one, such as {name}.filled(0)")
        strides = tuple([stride // (array.itemsize or 1) for stride in array.strides])
        return Spec(array.shape, strides, dtype_name(array.dtype))

    def cast(self, array: Native, dtype: str) -> Native:
        return array.astype(numpy_dtype(dtype))

    def to_numpy(self, array: Native) -> np.ndarray:
        native = array.dtype.isnative and array.flags.aligned
        return np.asarray(array) if native else np.array(array, array.dtype.name)

    def host_address(self, array: Native) -> int | None:
        return array.ctypes.data if array.dtype.isnative and array.flags.aligned else None

    def from_numpy(self, array: np.ndarray, device: int | None) -> Native:
        return array

    def compute(self, function: Callable[..., Native], *arrays: Native) -> Native:
        return function(np, *map(np.asarray, arrays))

    def full(self, like: Native, shape: tuple[int, ...], value: float) -> Native:
        return np.full(shape, value, like.dtype)

    def summed(self, array: Native, axes: tuple[int, ...]) -> Native:
        for axis in axes:  # NumPy adds one term at a time along outer axes, and is slow to do several axes at once
            array = array.sum(axis, np.float64, keepdims=True)
        return array


class SpecLibrary(NumpyLibrary):
    """This adapter lets a `Spec` stand for an array, in a call that is checked and planned but not run."""

    def describe(self, name: str, array: Spec) -> Spec:
        return array

    def cast(self, array: Spec, dtype: str) -> Spec:
        return array.like()._replace(dtype=dtype, device=array.device)

    def number(self, like: Spec, value: float, dtype: str) -> Spec:
        return Spec((), (), dtype, like.device)

    def contiguous(self, array: Spec) -> Spec:
        return Spec.dense(array.shape, array.dtype)._replace(device=array.device)

    def has_values(self, array: Spec) -> bool:
        return False
