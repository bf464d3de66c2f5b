"""Packs a launch's arguments into the bytes that the driver takes."""

import array
import math
import struct
from typing import Any

from numbadcn.cuda.records.indexing import Divisor, Triple
from numbadcn.cuda.runtime.program import Pointer, TypeTree, View

_HEAD = "qqqqqq"
_OF_NUMBERS = {Divisor, Triple}  # most records are of these kinds, whose members need no inspection


def codes(tree: TypeTree) -> str:
    """Return the `struct` code of each parameter, for a `type_tree`."""
    if isinstance(tree, str):
        return {"float32": "f", "int32": "i", "int64": "q"}[tree]
    kind, members = tree
    return "q" * (5 + 2 * members[1]) if kind is View else "".join(map(codes, members))


class Parameters:
    """Holds a launch's arguments, flattened as Numba does.

    Attributes:
        values: A number for each parameter, with 0 for an address.
        pointers: Each address, with its place among those.
        outline: Decides the `type_tree`, and takes far less time to find.
    """

    def __init__(self, arguments: tuple[object, ...]) -> None:
        self.values: list[Any] = []
        self.pointers: list[tuple[int, Pointer]] = []
        self.outline: list[object] = []
        self._add(arguments)

    def _add(self, record: tuple[Any, ...]) -> None:
        values = self.values
        self.outline += type(record), len(record), len(values)
        for member in record:
            if type(member) is int:
                values.append(member)
            elif type(member) in _OF_NUMBERS:
                self.outline += type(member), len(values)
                values += member
            elif isinstance(member, tuple):
                self._add(member)
            elif type(member) is Pointer:
                self.pointers.append((len(values), member))
                values.append(0)
            elif isinstance(member, View):
                self.outline.append(member.dtype)
                sizes = 0, 0, math.prod(member.shape), member.item_bytes  # the zeros are Numba's owner and parent
                self._add((*sizes, member.start, *member.shape, *member.byte_strides))
            else:
                self.outline += type(member), len(values)
                values.append(member)


class Packing:
    """Packs the arguments of one signature as the driver's `extra` list (1, their address, 2, their size's address, 0).

    That size follows the list, and then come the parameters.
    """

    def __init__(self, signature: TypeTree) -> None:
        layout = _HEAD + codes(signature)
        self._struct, self._nbytes = struct.Struct(layout + "0q"), struct.calcsize(layout) - struct.calcsize(_HEAD)
        self._words = [struct.calcsize(layout[: last + 1]) // 8 - 1 for last in range(len(_HEAD), len(layout))]

    def pack(self, parameters: Parameters) -> tuple["array.array[int]", list[tuple[int, int, int]]]:
        """Return words of 8 bytes that lack their addresses, and each `Pointer`'s word, buffer and offset."""
        words = array.array("q", self._struct.pack(1, 0, 2, 0, 0, self._nbytes, *parameters.values))
        return words, [(self._words[at], each.buffer, each.offset_bytes) for at, each in parameters.pointers]
