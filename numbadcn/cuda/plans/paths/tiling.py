"""Picks the fused kernel's tile, and how many blocks share a sum, from a model of their time.

The constants are nanoseconds on an H100, fitted to a sweep over tiles and deformable layers; the model
is within about 7% of it. The one-corner gathers are estimates, whose choices came within 10% of the
best in a sweep of plain layers. Other cards have not been measured: they differ here by their tensor cores' rate and
their shared memory.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cuda.records.forward import STEP_BYTES, Tile
from numbadcn.cuda.records.indexing import VECTOR_BYTES
from numbadcn.cuda.runtime.program import Card

# A warp's step, by a sample's corners and by the bytes in a slot.
_GATHER_NS = {4: {128: 44, 64: 59, 32: 120, 16: 138}, 1: {128: 12, 64: 16, 32: 25, 16: 35}}
_MULTIPLY_NS = {"wgmma": 0.0021, "mma": 0.0048}  # a warp's step, for each byte of the stage
_BLOCK_NS, _STEP_NS, _LEADING_STEP_NS = 1600, 435, 305  # waits, which resident blocks overlap
_FINISH_NS, _PART_NS = 2900, 0.21  # adding up parts: the launch, and each sum on a multiprocessor
_PACK_NS, _PACK_BYTE_NS = 1300, 0.07  # packing weights: the launch, and each byte on a multiprocessor
_COPY_NS, _PLANAR_BYTE_NS = 2500, 0.15  # the launch that repacks an image; storing a byte in a plane
_MOST_PARTS = 32
_MOST_SMALL_PIXELS = 8192  # of an image that is only a few times what L1 holds


@functools.cache
def gather_ns(corners: int) -> dict[int, float]:
    return {slot_bytes: max(corners / 4, 1) * time for slot_bytes, time in _GATHER_NS[min(corners, 4)].items()}


class Work(NamedTuple):
    """The matrix product to be tiled."""

    dtype: str
    split: bool
    pixels: int
    groups: int
    group_filters: int
    steps: int
    slot_bytes: int
    corners: int
    item_pixels: int

    def tiles(self, tile: Tile) -> int:
        return ceil_div(self.pixels, tile.pixels) * self.groups * ceil_div(self.group_filters, tile.filters)


def _widths(work: Work, widest: int) -> list[int]:
    limits = [min(limit, widest) for limit in (64, 128, 256)]
    return sorted({round_up(ceil_div(work.group_filters, ceil_div(work.group_filters, limit)), 32) for limit in limits})


def _mma_shapes(card: Card, work: Work, filters: int) -> list[tuple[int, int, bool]]:
    """For one width: the warps in a block, the blocks on a multiprocessor, and whether samples are fetched early."""
    # On sm_75 the weights of several blocks would take half of L1.
    if work.corners >= 8 or not 80 <= card.capability < 100:
        return [(8, 1, False)]
    if work.dtype == "float32":
        fits_twice = 4 * filters * STEP_BYTES * (1 + work.split) <= 0.6 * card.shared_bytes
        return [(4, 2, False) if fits_twice and work.corners == 4 and work.slot_bytes > VECTOR_BYTES else (8, 1, False)]
    leads = work.corners == 4 and work.slot_bytes == STEP_BYTES
    if filters <= 64:
        return [(8, 1, leads), (4, 3, False)]
    return [(4, 2, leads) if work.corners == 4 else (8, 1, False)]  # two blocks take turns to gather


def _wgmma_shapes(work: Work, filters: int) -> list[tuple[int, int, bool]]:
    halves, lines, vectors = work.dtype != "float32", work.slot_bytes == STEP_BYTES, work.slot_bytes == VECTOR_BYTES
    leads = filters <= (128 if halves else 64) if lines else halves and filters <= 64
    large = 8, 1, work.corners == 1 or (work.corners == 4 and leads)
    if filters > 64 or vectors + (not halves) + (work.corners >= 8) > 1:  # each of these takes more registers
        return [large]
    small = 4, 4 if halves and lines and work.corners == 4 else 3, work.corners == 1
    if vectors and work.corners == 4:  # small blocks are a little faster, but push each other's far samples out of L1
        return [small if work.item_pixels <= _MOST_SMALL_PIXELS else large]
    return [large, small]


def candidates(card: Card, instruction: str, work: Work) -> Iterator[Tile]:
    """The few tiles that a layer can get, whatever its input's size. Registers set the limits."""
    hopper, halves, blends = instruction == "wgmma", work.dtype != "float32", work.corners > 1
    make = functools.partial(Tile, instruction, work.dtype, work.split)
    if hopper and not blends and not work.split:  # with registers to spare, many small blocks hide the most
        for filters in _widths(work, 256):
            warps, blocks = (8, 1) if filters > 128 else (4, {32: 5, 64: 4}.get(filters, 3))
            yield make(warps, filters, 3, blocks, True)
        return

    blackwell = card.capability >= 100  # whose code for the same kernel takes more registers
    if hopper:
        widest = 256 if halves else 128
    else:
        in_lines = work.slot_bytes == STEP_BYTES and work.corners < 8
        has_registers = work.slot_bytes > VECTOR_BYTES if halves else in_lines
        widest = (96 if blackwell else 128) if has_registers else 64
    for filters in _widths(work, widest):
        for warps, blocks, lead in _wgmma_shapes(work, filters) if hopper else _mma_shapes(card, work, filters):
            tile = make(warps, filters, 3, blocks, lead, sm_75=card.capability == 75)
            most = 2 / 3 if blocks == 1 else 0.4 if work.slot_bytes > VECTOR_BYTES else 0.25  # the rest is L1
            has_room = blocks * tile.shared_bytes <= most * card.shared_bytes and not tile.sm_75
            yield tile if has_room else tile._replace(stages=2)


def _times(card: Card, work: Work, tile: Tile, cuts: Iterable[int]) -> Iterator[tuple[float, Tile, int]]:
    """The nanoseconds for each number of parts."""
    tiles, step_ns = work.tiles(tile), _LEADING_STEP_NS if tile.lead else _STEP_NS
    byte_ns = max(_MULTIPLY_NS[tile.instruction], 8 * card.multiply_add_ns)  # 16 pixels meet each two bytes
    warp_step = gather_ns(work.corners)[work.slot_bytes] + byte_ns * tile.stage_bytes
    sums = tiles * tile.pixels * tile.filters / card.multiprocessors
    for parts in cuts:
        blocks, steps = ceil_div(tiles * parts, card.multiprocessors), ceil_div(work.steps, parts)
        waiting = ceil_div(blocks, tile.blocks) * (_BLOCK_NS + steps * step_ns)
        finish = _FINISH_NS + _PART_NS * parts * sums if parts > 1 else 0
        yield waiting + blocks * tile.warps * steps * warp_step + finish, tile, parts


def nanoseconds(card: Card, work: Work, tile: Tile, parts: int) -> float:
    return next(_times(card, work, tile, [parts]))[0]


def packing(card: Card, work: Work) -> float:
    """The nanoseconds to pack the weights."""
    nbytes = work.groups * work.group_filters * work.steps * STEP_BYTES * (1 + work.split)
    return _PACK_NS + _PACK_BYTE_NS * nbytes / card.multiprocessors


def repacking(card: Card, copies_image: bool, planar_bytes: int) -> float:
    """The nanoseconds that other layouts than channels-last add. `planar_bytes` are of such an output."""
    return _COPY_NS * copies_image + _PLANAR_BYTE_NS * planar_bytes / card.multiprocessors


def choose(card: Card, instruction: str, work: Work) -> tuple[Tile, int]:
    """The tile, and the number of parts into which the depth is cut."""
    options: list[tuple[float, Tile, int]] = []
    for tile in candidates(card, instruction, work):
        most = min(3 * tile.blocks * card.multiprocessors // work.tiles(tile), work.steps // 2, _MOST_PARTS)
        options += _times(card, work, tile, range(1, max(most, 1) + 1))
    return min(options, key=operator.itemgetter(0))[1:]
