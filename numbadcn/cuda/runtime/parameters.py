"""Packs a launch's arguments into the bytes that the driver takes."""

import array
import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from numbadcn.cuda.records.indexing import Divisor, Triple
from numbadcn.cuda.runtime.program import Launch, Packed, Pointer, Program, TypeTree, View, type_tree

_HEAD = "qqqqqq"
_OF_NUMBERS = {Divisor, Triple}  # most records are of these kinds, whose members need no inspection


def codes(tree: TypeTree) -> str:
    """Return the `struct` code of each parameter, for a `type_tree`."""
    if isinstance(tree, str):
        return {"float32": "f", "int32": "i", "int64": "q"}[tree]
    kind, members = tree
    return "q" * (5 + 2 * members[1]) if kind is View else "".join(map(codes, members))


class Packing:
    """Packs the arguments of one signature as the driver's `extra` list (1, their address, 2, their size's address, 0).

    That size follows the list, and then come the parameters.

    Attributes:
        pointers: For each address, its place among the parameters, and its buffer.
    """

    def __init__(self, signature: TypeTree, pointers: list[tuple[int, int]]) -> None:
        self.signature, self.pointers, layout = signature, pointers, _HEAD + codes(signature)
        self._struct, self._nbytes = struct.Struct(layout + "0q"), struct.calcsize(layout) - struct.calcsize(_HEAD)
        self._words = [(struct.calcsize(layout[: len(_HEAD) + at + 1]) // 8 - 1, buffer) for at, buffer in pointers]

    def pack(self, values: Sequence[float]) -> bytes:
        return self._struct.pack(1, 0, 2, 0, 0, self._nbytes, *values)

    def addressed(self, content: bytes, addresses: Sequence[int]) -> "array.array[int]":
        """Return what `pack` gave as words of 8 bytes, with the buffers' `addresses` added to the pointers."""
        words = array.array("q", content)
        extra = words.buffer_info()[0]
        words[1], words[3] = extra + 48, extra + 40
        for word, buffer in self._words:
            words[word] += addresses[buffer]
        return words


_packings: dict[tuple[object, ...], Packing] = {}  # by an outline of the arguments, which is quicker than their type


def packed(launch: Launch) -> Packed:
    """Return a launch with its arguments flattened as Numba does. A pointer's value is its offset in its buffer."""
    values, pointers, outline = list[object](), list[tuple[int, int]](), list[object]()

    def add(record: tuple[object, ...]) -> None:
        outline.extend((type(record), len(record), len(values)))
        for member in record:
            if type(member) is int:
                values.append(member)
            elif type(member) in _OF_NUMBERS:
                outline.extend((type(member), len(values)))
                values.extend(cast(Triple, member))
            elif isinstance(member, tuple):
                add(member)
            elif type(member) is Pointer:
                pointers.append((len(values), member.buffer))
                values.append(member.offset_bytes)
            elif isinstance(member, View):
                outline.append(member.dtype)
                sizes = 0, 0, math.prod(member.shape), member.item_bytes  # the zeros are Numba's owner and parent
                add((*sizes, member.start, *member.shape, *member.byte_strides))
            else:
                outline.extend((float, len(values)) * isinstance(member, float))
                values.append(member)

    add(launch.arguments)
    if (key := (*outline, *pointers)) not in _packings:
        _packings[key] = Packing(type_tree(launch.arguments), pointers)
    shape = *launch.grid, 1, *launch.block, 1, launch.kernel.shared_bytes
    return Packed(launch.kernel, shape, _packings[key], cast(tuple[float, ...], tuple(values)))


def packed_program(program: Program) -> Program:
    return replace(program, steps=[packed(step) if isinstance(step, Launch) else step for step in program.steps])
