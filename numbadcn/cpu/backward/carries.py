"""Keeps the running sums of the input's gradient short, as any pixel may receive a million terms.

One addition in `PERIOD` is counted, for its pixel and offset group. At every `_COUNTED`-th count, those sums move to
a carry and start again from zero. Most pixels never get one. A hash of a sample's place in the batch chooses the
additions, so the result does not depend on the threads.
"""

import numpy as np
from numba import int32, uint64

from numbadcn.core.geometry import ceil_div
from numbadcn.cpu.runtime import atomics
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, convert, pointer
from numbadcn.problems import Operation

PERIOD, _COUNTED = 128, 4


@helper
def first_counted(pixel: Value, task: Value) -> Value:
    """Return which is the first to be counted, of the additions of a task at the tile that starts at `pixel`."""
    mixed = uint64(pixel * 2**20 + task) * uint64(0x9E3779B97F4A7C15)
    return int32(((mixed ^ mixed >> uint64(32)) * uint64(0xD6E8FEB86659FD93) >> uint64(32)) % uint64(PERIOD))


@helper
@never_inlined
def count(like: Value, carries: Value, key: Value, sums_at: Value, channels: Value) -> None:
    """Count an addition to the sums of some `channels`. Their entry has the count, and their carry's number from 1."""
    header = pointer(carries, carries)
    entry = pointer(int32(0), header[0] + 4 * key)
    number, counted = divmod(entry[0], _COUNTED)
    if counted + 1 < _COUNTED:
        entry[0] += 1
        return
    own = number if number else atomics.add(carries + 16, 1) + 1
    sums, carry = pointer(like, sums_at), pointer(like, header[1] + (own - 1) * channels * bytes_of(like))
    for index in range(channels):
        carry[index] = carry[index] + sums[index] if number else sums[index]
        sums[index] = convert(like, 0)
    entry[0] = own * _COUNTED


class Carries:
    """`Carries` holds the carries of the `inputs`, the pixels that the samples of so many output `tiles` reach."""

    def __init__(self, operation: Operation, like: np.floating, corners: int, inputs: range, tiles: int) -> None:
        groups, self._first_key = operation.taps.groups, inputs.start * operation.taps.groups
        counted = tiles * operation.taps.total * groups * ceil_div(corners * TILE, PERIOD)
        self._entries = np.zeros(len(inputs) * groups, np.int32)
        self._carries = np.empty((min(len(self._entries), counted // _COUNTED), operation.group_channels), like.dtype)
        self._header = np.array([self._entries.ctypes.data - 4 * self._first_key, self._carries.ctypes.data, 0])
        self.address = self._header.ctypes.data

    @staticmethod
    def are_needed(operation: Operation, corners: int) -> bool:
        """Return whether enough samples can meet on one pixel to make its sum long."""
        taps = operation.taps
        return bool(taps.moved) and taps.item_pixels[1] * taps.total * corners > 2 * PERIOD * _COUNTED

    def taken(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys, pixel * groups + group, that have carries; and those carries."""
        keys = np.flatnonzero(self._entries[: None if self._header[2] else 0] >= _COUNTED)
        return keys + self._first_key, self._carries[self._entries[keys] // _COUNTED - 1]
