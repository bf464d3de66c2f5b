"""A plan for the GPU as plain data, and how its arguments become a kernel's parameters."""

import importlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from numbadcn._geometry import Window, round_up
from numbadcn._problem import ITEM_BYTES, Product, Spec

SCRATCH_LIMIT = 192 * 2**20  # beyond one re-laid copy of each operand; leaves room for cuBLAS under 256 MB

# The buffers of a call, in order: its result, its scratch, then its operands.
OUTPUT, SCRATCH, FIRST_OPERAND = 0, 1, 2

Int32 = Annotated[int, "int32"]  # marks a record's field; other ints are passed in 64 bits
Address = Any  # a `Pointer` in a plan, and an int64 in a kernel


class Card(NamedTuple):
    """What planning needs to know about a GPU."""

    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"


@dataclass(frozen=True)
class Pointer:
    """A place in one of a call's buffers, whose addresses change from call to call."""

    buffer: int
    offset_bytes: int = 0

    def __add__(self, offset_bytes: int) -> "Pointer":
        return Pointer(self.buffer, self.offset_bytes + offset_bytes)


@dataclass(frozen=True)
class View:
    """A strided array in a buffer. A kernel receives it as a Numba array."""

    start: Pointer
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: str
    aligned: bool = True  # whether its buffer starts on a 16-byte boundary

    @classmethod
    def of(cls, start: Pointer, spec: Spec) -> "View":
        return cls(start, spec.shape, spec.byte_strides, spec.dtype, spec.aligned)

    def __getitem__(self, box: tuple[range, ...]) -> "View":
        """A part, cut along the first axes."""
        skipped = sum(part.start * stride for part, stride in zip(box, self.byte_strides, strict=False))
        return replace(self, start=self.start + skipped, shape=(*map(len, box), *self.shape[len(box) :]))

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def is_laid_out_as(self, spec: Spec) -> bool:
        axes = zip(self.shape, self.byte_strides, spec.byte_strides, strict=True)
        return self.dtype == spec.dtype and all(size == 1 or has == needs for size, has, needs in axes)

    def has_whole_chunks(self, unit: int) -> bool:
        """Whether runs of `unit` channels can be moved 16 bytes at a time, with 32-bit steps between pixels."""
        steps = [self.byte_strides[axis] for axis in (0, 2, 3) if self.shape[axis] > 1]
        whole = all(size % 16 == 0 for size in (self.start.offset_bytes, unit * self.item_bytes, *steps))
        near = all(abs(step) < 2**31 for step in self.byte_strides[2:])
        return self.aligned and self.byte_strides[1] == self.item_bytes and whole and near


class Convolution(NamedTuple):
    """What a path is given, besides a way to sample."""

    card: Card
    window: Window
    product: Product
    image: View
    weight: View
    bias: View | None
    output: View


def operand_views(specs: tuple[Spec | None, ...]) -> list[Any]:
    return [spec and View.of(Pointer(FIRST_OPERAND + index), spec) for index, spec in enumerate(specs)]


class Scratch:
    """Hands out parts of a call's one scratch buffer."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, nbytes: int) -> Pointer:
        start = Pointer(SCRATCH, self.nbytes)
        self.nbytes += round_up(nbytes, 256)
        return start

    def workspace(self, sums: int) -> View:
        """Room for cuBLAS to cut the depth of a product with this many sums. It asks for 32 MiB at most."""
        nbytes = min(32 * 2**20, round_up(64 * sums, 2**20))
        return View(self.take(nbytes), (nbytes // 4,), (4,), "float32")


class Kernel(NamedTuple):
    """Names a kernel without importing it: `build(*config)` in the module `kernels.<name>`."""

    name: str
    config: tuple[Any, ...] = ()
    bounds: tuple[int, int] = (256, 1)  # the most threads in a block; the blocks that must fit an SM
    shared_bytes: int = 0

    def source(self) -> Any:
        module = importlib.import_module(f"numbadcn.cuda.kernels.{self.name}")
        return module.build(*self.config) if self.config else getattr(module, self.name)


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    block: tuple[int, int]
    arguments: tuple[Any, ...]


class Matmul(NamedTuple):
    """`sums = left @ right` by cuBLAS, on stacks of matrices. `sums` has contiguous rows."""

    left: View
    right: View
    sums: View
    tf32: bool
    workspace: View


@dataclass(eq=False)
class Program:
    path: str
    instruction: str | None
    steps: list[Launch | Matmul]
    scratch_bytes: int
    nanoseconds: float = math.inf  # an estimate, to choose between paths

    def __post_init__(self) -> None:
        self.loaded: dict[int, list[Any]] = {}  # the driver's form of the steps, by device


def members(value: tuple[Any, ...]) -> Iterator[tuple[Any, bool]]:
    """The members of a tuple or record, each with whether it is an `Int32`."""
    hints = getattr(type(value), "__annotations__", {})
    return zip(value, [hint == Int32 for hint in hints.values()] or [False] * len(value), strict=True)


def parameters(value: Any, narrow: bool = False) -> Iterator[tuple[str, Any]]:
    """Flatten an argument as Numba does, into `struct` codes and values."""
    if isinstance(value, tuple):
        for member in members(value):
            yield from parameters(*member)
    elif isinstance(value, View):
        fields = 0, 0, math.prod(value.shape), value.item_bytes, value.start, *value.shape, *value.byte_strides
        yield from parameters(fields)  # the zeros are Numba's owner and parent
    else:
        yield "f" if isinstance(value, float) else "i" if narrow else "q", value


def type_tree(value: Any, narrow: bool = False) -> Any:
    """An argument's type, in a form that needs no Numba and can key the cache."""
    if isinstance(value, tuple):
        return type(value), tuple(type_tree(*member) for member in members(value))
    if isinstance(value, View):
        return View, (value.dtype, len(value.shape))
    return "float32" if isinstance(value, float) else "int32" if narrow else "int64"
