"""Emulates byte-addressed memory that refuses what a GPU would fault on."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

POISON = 0xFF  # bytes of this are NaN in every float type


def span(array: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the address and bytes of the smallest run of memory that holds `array`."""
    low, high = byte_bounds(array)
    first = array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides)]
    return low, as_strided(first.reshape(-1).view(np.uint8), (high - low,), (1,))


class Memory:
    def __init__(self, regions: Iterable[tuple[int, np.ndarray]]) -> None:
        self._regions = [(start, start + len(data), data) for start, data in regions]
        self.start = self._regions[0][0] if self._regions else 0

    def _find(self, address: int, nbytes: int) -> tuple[np.ndarray, int]:
        if address % min(nbytes, 16):
            raise IndexError(f"{nbytes} bytes at {address:#x} are misaligned")
        for start, end, data in self._regions:
            if start <= address and address + nbytes <= end:
                return data, address - start
        raise IndexError(f"{nbytes} bytes at {address:#x} are out of bounds")

    def view(self, address: int, nbytes: int) -> np.ndarray:
        data, at = self._find(address, nbytes)
        return data[at : at + nbytes]

    def read(self, address: int, layout: str) -> tuple[Any, ...]:
        data, at = self._find(address, struct.calcsize(layout))
        return struct.unpack_from(layout, data.data, at)

    def write(self, address: int, layout: str, *values: Any) -> None:
        data, at = self._find(address, struct.calcsize(layout))
        struct.pack_into(layout, data.data, at, *values)

    def words(self, addresses: np.ndarray) -> np.ndarray:
        first = int(addresses.min()) & -16
        return self.view(first, int(addresses.max()) + 4 - first).view(np.uint32)[(addresses - first) // 4]
