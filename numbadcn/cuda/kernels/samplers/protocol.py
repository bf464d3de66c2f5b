"""A sampler is five device functions, run well apart so that their loads overlap with other work.

anchor(source, pixel)                                       what is worked out once for a pixel
request(source, depth, anchored, group, slot)               start loading what places the sample
resolve(source, depth, anchored, group, slot, requested)    a few words that describe the sample
fetch(source, sample, skip_bytes)                           start loading one vector of its channels
blend(fetched)                                              that vector
"""

import importlib
from types import ModuleType
from typing import NamedTuple

from numba import int32, uint32

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import locate_slot
from numbadcn.cuda.records.forward import Sampler


class SamplerCode(NamedTuple):
    widths: tuple[int, int, int]  # the words that `request`, `resolve` and `fetch` return
    anchor: Function
    request: Function
    resolve: Function
    fetch: Function
    blend: Function

    @property
    def holds_corners(self) -> bool:
        """Return whether `fetch` leaves several vectors in registers for `blend`."""
        return self.widths[2] > 4


def sampler_module(name: str) -> ModuleType:
    return importlib.import_module(f"numbadcn.cuda.kernels.{name}")


def sampler_code(dtype: str, sampler: Sampler) -> SamplerCode:
    return sampler_module(sampler.name).build(dtype, sampler)


@device
def _request_nothing(source: Value, depth: Value, anchored: Value, group: Value, slot: Value) -> Value:
    return (0,)


@device
def _fetch_pixel(source: Value, sample: Value, skip_bytes: Value) -> Value:
    low, high = sample
    return ptx.load_vector(ptx.join_address(low, high) + skip_bytes)


@device
def _fetch_planes(source: Value, sample: Value, skip_bytes: Value) -> Value:
    low, high, step = sample
    return ptx.load_spaced_words(ptx.join_address(low, high) + uint32(skip_bytes >> 2) * uint32(step), step)


def whole_pixels(sampler: Sampler, anchor: Function, reach: Function, between_channels: Function) -> SamplerCode:
    """Return a sampler that blends nothing.

    `reach(source, anchored, tap)` gives whether a tap is inside, and its address. A planar sample also has the bytes
    `between_channels(source, anchored)`, or 0 in the padding.
    """
    slot_bytes = sampler.slot_bytes

    @device
    def find(source: Value, depth: Value, anchored: Value, group: Value, slot: Value) -> Value:
        _, tap, piece = locate_slot(depth, slot)
        inside, address = reach(source, anchored, tap)
        return inside & (int32(slot) < depth.slots), address, int32(group * depth.group_pieces + piece)

    @device
    def resolve(source: Value, depth: Value, anchored: Value, group: Value, slot: Value, requested: Value) -> Value:
        inside, address, piece = find(source, depth, anchored, group, slot)
        return ptx.split_address(ptx.mad_wide(piece, slot_bytes, address) if inside else ptx.zeros())

    @device
    def resolve_planes(
        source: Value, depth: Value, anchored: Value, group: Value, slot: Value, requested: Value
    ) -> Value:
        inside, address, piece = find(source, depth, anchored, group, slot)
        step = between_channels(source, anchored)
        low, high = ptx.split_address(ptx.mad_wide(piece * (slot_bytes // 4), step, address) if inside else ptx.zeros())
        return low, high, uint32(step if inside else 0)

    if sampler.planar:
        return SamplerCode((1, 3, 4), anchor, _request_nothing, resolve_planes, _fetch_planes, elements.unchanged)
    return SamplerCode((1, 2, 4), anchor, _request_nothing, resolve, _fetch_pixel, elements.unchanged)
