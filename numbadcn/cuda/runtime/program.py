"""Defines a plan for the GPU as plain data."""

import functools
import importlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from numbadcn.core.formulas import cached, gcd, length
from numbadcn.core.geometry import Window, round_up
from numbadcn.core.specs import ITEM_BYTES, Spec
from numbadcn.problems import Operands, Product
from numbadcn.problems.network import ARENA, FIRST_INPUT, RESULT, Fork, Stored
from numbadcn.sampling.taps import Steps

if TYPE_CHECKING:
    from numbadcn.cuda.runtime.parameters import Packing

SCRATCH_LIMIT = 192 * 2**20  # beyond one repacked copy of each operand; leaves room for cuBLAS under 256 MB
INDEX_LIMIT = 2**31 - 2**16  # kernels count in 32 bits, and run a little past the end

_TENSOR_RATES = {80: 1024, 90: 2048, 100: 4096, 103: 4096}  # multiply-adds a cycle, where the card has over 512

# The buffers of a call, in order: its result, its scratch, each of the `Operands` that it reads, each of those that
# it writes, and then any residents.
OUTPUT, SCRATCH, FIRST_OPERAND = RESULT, ARENA, FIRST_INPUT
FIRST_WRITTEN, FIRST_RESIDENT = (FIRST_OPERAND + count * len(Operands._fields) for count in (1, 2))

Int32 = Annotated[int, "int32"]  # marks a record's field; other ints are passed in 64 bits
Address = Any  # a `Pointer` in a plan, and an int64 in a kernel
TypeTree = str | tuple[type, tuple[Any, ...]]  # a number's type; or a class, with the trees of its members
Choice = TypeVar("Choice", bound=Hashable)


class Card(NamedTuple):
    """Holds what planning needs to know about a GPU."""

    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor
    cache_bytes: int  # of L2

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def multiply_add_ns(self) -> float:
        """Return the least time of a half-precision multiply-add on a multiprocessor's tensor cores at 1.9 GHz."""
        return 1 / (1.9 * _TENSOR_RATES.get(self.capability, 512))

    def computes_in(self, dtype: str) -> bool:
        """Return whether the card can round to a type and blend in it. If not, kernels store values one by one."""
        return self.capability >= 80 or dtype != "bfloat16"

    def select(self, name: str, best: Choice, options: tuple[Hashable, ...] = (False, True)) -> Choice:
        """Return `best`, a planner's choice of kernels for this size of input. Other sizes may get the `options`."""
        return best


@dataclass(unsafe_hash=True)  # never changed, but a frozen one takes three times as long to make
class Pointer:
    """Names a place in one of a call's buffers, whose addresses change from call to call."""

    buffer: int
    offset_bytes: int = 0
    packed: bool = False  # scratch that holds repacked weights, which a layer keeps elsewhere

    def __add__(self, offset_bytes: int) -> "Pointer":
        return Pointer(self.buffer, self.offset_bytes + offset_bytes, self.packed)


@cached
def _dense(shape: tuple[int, ...], dtype: str, channels_last: bool) -> tuple[int, tuple[int, ...]]:
    """Return the bytes and the byte strides of an array with no gaps."""
    spec = Spec.dense(shape, dtype, channels_last)
    return spec.nbytes, spec.byte_strides


@dataclass(unsafe_hash=True)
class View:
    """Describes a strided array in a buffer. A kernel receives it as a Numba array."""

    start: Pointer
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: str
    aligned: bool = True  # whether its buffer starts on a 16-byte boundary

    placement: ClassVar[str] = "strided"  # how a kernel finds its pixels

    @classmethod
    def of(cls, start: Pointer, spec: Spec) -> "View":
        return cls(start, spec.shape, spec.byte_strides, spec.dtype, spec.aligned)

    def laid_out(self, shape: tuple[int, ...], byte_strides: tuple[int, ...], skipped_bytes: int = 0) -> Self:
        """Return a view of the same memory with another shape and other strides."""
        start = self.start + skipped_bytes if skipped_bytes else self.start
        if (kind := type(self)) is View:  # the usual case, in half the time
            return kind(start, shape, byte_strides, self.dtype, self.aligned)
        view = object.__new__(kind)
        vars(view).update(vars(self), start=start, shape=shape, byte_strides=byte_strides)
        return view

    def __getitem__(self, chunk: tuple[range, ...]) -> Self:
        """Return the part of the view that has these ranges of its first axes."""
        shape, strides, skipped_bytes = [*self.shape], [*self.byte_strides], 0
        for axis, side in enumerate(chunk):
            skipped_bytes += side.start * strides[axis]
            shape[axis], strides[axis] = length(side), side.step * strides[axis]
        return self.laid_out(tuple(shape), tuple(strides), skipped_bytes)

    def _spliced(self, first: int, stop: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Self:
        sides, steps = self.shape, self.byte_strides
        return self.laid_out(sides[:first] + shape + sides[stop:], steps[:first] + strides + steps[stop:])

    def with_axes(self, count: int, at: int) -> Self:
        """Return the view with axes of length 1 inserted before axis `at`, until it has `count` axes."""
        added = count - len(self.shape)
        return self._spliced(at, at, (1,) * added, (0,) * added) if added > 0 else self

    def split(self, axis: int, shape: tuple[int, ...]) -> Self:
        strides = [self.byte_strides[axis]]
        for side in shape[:0:-1]:
            strides.insert(0, strides[0] * (side or 1))
        return self._spliced(axis, axis + 1, shape, tuple(strides))

    def in_groups(self, groups: int) -> Self:
        return self.split(0, (groups, self.shape[0] // groups))

    def swapped(self, first: int, second: int) -> Self:
        shape, strides = [*self.shape], [*self.byte_strides]
        for each in (shape, strides):
            each[first], each[second] = each[second], each[first]
        return self.laid_out(tuple(shape), tuple(strides))

    def moved(self, source: int, destination: int) -> Self:
        shape, strides = [*self.shape], [*self.byte_strides]
        for each in (shape, strides):
            each.insert(destination, each.pop(source))
        return self.laid_out(tuple(shape), tuple(strides))

    def first(self) -> Self:
        """Return the view at index 0 of its first axis, without that axis."""
        return self.laid_out(self.shape[1:], self.byte_strides[1:])

    @property
    def item_bytes(self) -> int:
        return 8 if self.dtype == "int64" else ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def pixels(self) -> int:
        return self.shape[0] * math.prod(self.shape[2:])

    @property
    def used_strides(self) -> tuple[int, ...]:
        """Return the byte strides, with 0 for an axis that has no second index."""
        return tuple([stride if size > 1 else 0 for size, stride in zip(self.shape, self.byte_strides, strict=True)])

    @property
    def longest_step(self) -> int:
        """Return the largest stride within an item, in bytes."""
        return max(map(abs, self.used_strides[1:]))

    @property
    def is_dense_channels_last(self) -> bool:
        if self.byte_strides == (dense := _dense(self.shape, self.dtype, True)[1]):
            return True
        return all(
            size == 1 or has == needs for size, has, needs in zip(self.shape, self.byte_strides, dense, strict=True)
        )

    def has_whole_vectors(self, unit: int) -> bool:
        """Return whether runs of `unit` channels can be moved 16 bytes at a time, with 32-bit steps between pixels."""
        if not self.aligned or self.byte_strides[1] != (item_bytes := self.item_bytes):
            return False
        item, _, *steps = self.used_strides
        whole = gcd(16, self.start.offset_bytes, unit * item_bytes, item, *steps) == 16
        return whole and max(map(abs, steps), default=0) < 2**31


@dataclass(unsafe_hash=True, kw_only=True)
class RaggedView(View):
    """Describes a ragged batch, or a run of its pixels, as one item of shape (1, C, pixels).

    The first stride is the bytes for each pixel of the earlier items. A channel's depends on the item.
    """

    placement: ClassVar[str] = "ragged"
    table: View
    skipped: int = 0  # pixels

    @classmethod
    def over(cls, data: View, channels: int, table: View) -> "RaggedView":
        shape, (step,) = (1, channels, data.shape[0] // channels), data.byte_strides
        return cls(data.start, shape, (channels * step, 0, step), data.dtype, table=table)

    def __getitem__(self, chunk: tuple[range, ...]) -> Self:
        pixels = chunk[2] if len(chunk) > 2 else range(self.shape[2])
        return replace(self, shape=(*self.shape[:2], length(pixels)), skipped=self.skipped + pixels.start)

    @property
    def longest_step(self) -> int:
        return self.shape[2] * max(abs(self.byte_strides[2]), 1)


@dataclass(unsafe_hash=True, kw_only=True)
class PhasedView(View):
    """Describes the first of a transposed convolution's merged phases. Its end pixels may be outside the output."""

    placement: ClassVar[str] = "phased"
    merged: tuple[int, ...]
    outputs: tuple[range, ...]
    whole: "Convolution"


@dataclass(unsafe_hash=True, kw_only=True)
class MovesView(View):
    """Describes offsets or a mask whose `steps` are not the usual ones."""

    steps: Steps

    @classmethod
    def of_points(cls, view: View, has_axis: bool) -> "MovesView":
        """Return given points, or their mask, as (N, 1, *out), where a channel is one element."""
        (item, group, tap, *rest), size = view.used_strides, view.item_bytes
        steps, out = Steps(group // size, tap // size, rest.pop() // size if has_axis else 0), view.shape[3:]
        shape = view.shape[0], 1, *out[: len(rest)]
        return cls(view.start, shape, (item, size, *rest), view.dtype, steps=steps)


class Convolution(NamedTuple):
    """Holds all that a path is given, besides a way to sample."""

    card: Card
    window: Window
    product: Product
    image: View
    weight: View  # (groups, a group's filters, its channels, *kernel)
    bias: View | None
    output: View

    @property
    def finish(self) -> tuple[Card, Product, View | None]:
        return self.card, self.product, self.bias


def operand_views(specs: Operands[Spec], first_buffer: int = FIRST_OPERAND) -> Operands[View]:
    """Return a view of each array that a call reads; or, from `FIRST_WRITTEN` on, of each that it writes."""
    return Operands._make([spec and View.of(Pointer(buffer), spec) for buffer, spec in enumerate(specs, first_buffer)])


def table_view(buffer: int, shape: tuple[int, int]) -> View:
    return View(Pointer(buffer), shape, (8 * shape[1], 8), "int64")


class Scratch:
    """Hands out parts of a call's one scratch buffer."""

    def __init__(self, buffer: int = SCRATCH) -> None:
        self._buffer, self.nbytes = buffer, 0

    def take(self, nbytes: int, packed: bool = False) -> Pointer:
        start = Pointer(self._buffer, self.nbytes, packed)
        self.nbytes += round_up(nbytes, 256)
        return start

    def array(self, shape: tuple[int, ...], dtype: str, channels_last: bool = False, packed: bool = False) -> View:
        nbytes, byte_strides = _dense(shape, dtype, channels_last)
        return View(self.take(nbytes, packed), shape, byte_strides, dtype)

    def workspace(self, sums: int) -> View:
        """Take room for cuBLAS to cut the depth of a product with this many sums. It asks for 32 MiB at most."""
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
        return module.build(*self.config) if self.config else getattr(module, self.name.rpartition(".")[2])


class Build(NamedTuple):
    """Holds all that decides a cubin, besides the sources and the compiler."""

    kernel: Kernel
    signature: TypeTree  # of its arguments
    architecture: str


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    block: tuple[int, int]
    arguments: tuple[object, ...]
    packs: int = 0  # the bytes that it writes, if it only repacks the weights

    @property
    def signature(self) -> TypeTree:
        return type_tree(self.arguments)


class Packed(NamedTuple):
    """Holds a `Launch` as plain numbers, in the driver's order."""

    kernel: Kernel
    shape: tuple[int, ...]  # the grid, the block and the bytes of shared memory
    packing: "Packing"
    values: tuple[float, ...]

    @property
    def signature(self) -> TypeTree:
        return self.packing.signature


class Matmul(NamedTuple):
    """Has cuBLAS set the stack of matrices `sums` to `left @ right`, or add that. Its rows are contiguous."""

    left: View
    right: View
    sums: View
    tf32: bool
    workspace: View
    adds: bool = False


class Clear(NamedTuple):
    """Fills some memory with zeros."""

    start: Pointer
    nbytes: int


Step = Launch | Matmul | Clear


class Resident(NamedTuple):
    """Describes a layer's constant, which stays on the GPU as it is or as the `nbytes` that a launch packs it into."""

    stored: Stored
    packing: Launch | None = None  # from its first operand to its output
    nbytes: int = 0


@dataclass(eq=False)
class Program:
    path: str
    instruction: str | None
    steps: Sequence[Any]  # each a Launch or its Packed form, a Matmul, a Clear or a Fork
    scratch_bytes: int
    nanoseconds: float = math.inf  # an estimate, to choose between paths
    residents: Sequence[Resident] = ()  # the last buffers
    kept_bytes: int = 0  # at the end of the scratch, which its parts leave alone. That is then its `OUTPUT` buffer
    spares: Sequence[Build] = ()  # which other sizes need, and are built with its own

    def __post_init__(self) -> None:
        self.loaded: dict[int, list[Any]] = {}  # the driver's form of the steps, by device
        self.resident_addresses: dict[Any, list[int]] = {}

    def builds(self, card: Card) -> Iterator[Build]:
        """Yield the program's kernels, those that pack its residents, and its spares."""
        steps = [*self.steps, *(resident.packing for resident in self.residents)]
        for step in steps:  # which grows
            if isinstance(step, Fork):
                steps += itertools.chain(*step.branches)
            elif isinstance(step, Launch | Packed):
                yield Build(step.kernel, step.signature, card.architecture)
        yield from self.spares

    def keeping(self, nbytes: int) -> "Program":
        return replace(self, scratch_bytes=self.scratch_bytes + nbytes, kept_bytes=nbytes)

    @classmethod
    def join(cls, programs: list["Program"]) -> "Program":
        """Return programs as one, in the same scratch. An image that the last one repacked is not repacked again."""
        steps, held = list[Step](), list[Launch]()
        for program in programs:
            copies = [
                step for step in program.steps if isinstance(step, Launch) and step.kernel.name == "fused.pack_image"
            ]
            is_held = len(copies) == 1 and copies == held
            steps += [step for step in program.steps if step is not copies[0]] if is_held else program.steps
            held = copies
        last, scratch_bytes = programs[-1], max(program.scratch_bytes for program in programs)
        return cls(last.path, last.instruction, steps, scratch_bytes, sum(each.nanoseconds for each in programs))


@functools.cache
def _narrow_fields(kind: type) -> list[bool]:
    return [hint == Int32 for hint in getattr(kind, "__annotations__", {}).values()]


def members(value: tuple[object, ...]) -> Iterator[tuple[object, bool]]:
    """Return the members of a tuple or record, each with whether it is an `Int32`."""
    return zip(value, _narrow_fields(type(value)) or [False] * len(value), strict=True)


def type_tree(value: object, narrow: bool = False) -> TypeTree:
    """Return an argument's type, in a form that needs no Numba and can key the cache."""
    if isinstance(value, tuple):
        return type(value), tuple(type_tree(*member) for member in members(value))
    if isinstance(value, View):
        return View, (value.dtype, len(value.shape))
    return "float32" if isinstance(value, float) else "int32" if narrow else "int64"
