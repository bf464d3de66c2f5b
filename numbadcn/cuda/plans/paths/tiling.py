"""Picks the fused kernel's tile, and how many blocks share a sum, from a model of their time."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from numbadcn.core.formulas import cached, recomputed
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cuda.plans.costs import NS, gather_ns
from numbadcn.cuda.records.forward import STEP_BYTES, Tile
from numbadcn.cuda.records.indexing import VECTOR_BYTES
from numbadcn.cuda.runtime.program import Card

_MOST_PARTS = 32
_MOST_SMALL_PIXELS = 8192  # of an image that is only a few times what L1 holds


class Work(NamedTuple):
    """Describes the matrix product that is to be tiled, apart from its number of pixels."""

    instruction: str
    dtype: str
    split: bool
    groups: int
    group_filters: int
    steps: int
    slot_bytes: int
    corners: int


def _widths(work: Work, widest: int) -> list[int]:
    limits = [min(limit, widest) for limit in (64, 128, 256)]
    return sorted({round_up(ceil_div(work.group_filters, ceil_div(work.group_filters, limit)), 32) for limit in limits})


def _mma_shapes(card: Card, work: Work, filters: int) -> list[tuple[int, int, bool]]:
    """Return each (warps in a block, blocks on a multiprocessor, whether it fetches early) for `mma.sync` tiles."""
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


def _wgmma_shapes(work: Work, filters: int, is_small: bool) -> list[tuple[int, int, bool]]:
    halves, lines, vectors = work.dtype != "float32", work.slot_bytes == STEP_BYTES, work.slot_bytes == VECTOR_BYTES
    leads = filters <= (128 if halves else 64) if lines else halves and filters <= 64
    large = 8, 1, work.corners == 1 or (work.corners == 4 and leads)
    if filters > 64 or vectors + (not halves) + (work.corners >= 8) > 1:  # each of these takes more registers
        return [large]
    small = 4, 4 if halves and lines and work.corners == 4 else 3, work.corners == 1
    if vectors and work.corners == 4:  # small blocks are a little faster, but push each other's far samples out of L1
        return [small if is_small else large]
    return [large, small]


def _fitting(card: Card, work: Work, is_small: bool) -> Iterator[Tile]:
    """Yield the few tiles that a layer can get on small images, or on large ones. Registers set the limits."""
    hopper, halves, blends = work.instruction == "wgmma", work.dtype != "float32", work.corners > 1
    make = functools.partial(Tile, work.instruction, work.dtype, work.split)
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
        shapes = _wgmma_shapes(work, filters, is_small) if hopper else _mma_shapes(card, work, filters)
        for warps, blocks, lead in shapes:
            tile = make(warps, filters, 3, blocks, lead, sm_75=card.capability == 75)
            most = 2 / 3 if blocks == 1 else 0.4 if work.slot_bytes > VECTOR_BYTES else 0.25  # the rest is L1
            has_room = blocks * tile.shared_bytes <= most * card.shared_bytes and not tile.sm_75
            yield tile if has_room else tile._replace(stages=2)


@cached
def _tiles(card: Card, work: Work, is_small: bool) -> tuple[tuple[Tile, ...], tuple[Tile, ...]]:
    """Return the tiles for small images or for large ones, and then all that the layer can get."""
    either = dict.fromkeys([*_fitting(card, work, True), *_fitting(card, work, False)])
    return tuple(_fitting(card, work, is_small)), tuple(either)


def _count(work: Work, pixels: int, tile: Tile) -> int:
    return ceil_div(pixels, tile.pixels) * work.groups * ceil_div(work.group_filters, tile.filters)


def times(card: Card, work: Work, pixels: int, tile: Tile, cuts: Iterable[int]) -> list[float]:
    """Return the fused kernel's nanoseconds for each number of parts into which the depth might be cut."""
    tiles, multiprocessors, found = _count(work, pixels, tile), card.multiprocessors, []
    byte_ns = max(NS["multiply", tile.instruction], 8 * card.multiply_add_ns)  # 16 pixels meet each two bytes
    busy_ns = tile.warps * (gather_ns(work.corners, work.slot_bytes) + byte_ns * tile.stage_bytes)
    step_ns, sums = NS["leading step" if tile.lead else "step"], tiles * tile.pixels * tile.filters / multiprocessors
    for parts in cuts:
        blocks, steps = ceil_div(tiles * parts, multiprocessors), ceil_div(work.steps, parts)
        waiting = ceil_div(blocks, tile.blocks) * (NS["block"] + steps * step_ns)
        finish = NS["parts launch"] + NS["part of a sum"] * parts * sums if parts > 1 else 0
        found.append(waiting + blocks * steps * busy_ns + finish)
    return found


@recomputed
def nanoseconds(card: Card, work: Work, pixels: int, tile: Tile, parts: int) -> float:
    return times(card, work, pixels, tile, [parts])[0]


@recomputed
@functools.lru_cache(1024)
def _fastest(card: Card, work: Work, pixels: int, is_small: bool) -> tuple[Tile, int]:
    timed = {}
    for tile in _tiles(card, work, is_small)[0]:
        most = min(3 * tile.blocks * card.multiprocessors // _count(work, pixels, tile), work.steps // 2, _MOST_PARTS)
        timed[tile] = times(card, work, pixels, tile, range(1, max(most, 1) + 1))
    best = min(timed, key=lambda tile: min(timed[tile]))
    return best, 1 + timed[best].index(min(timed[best]))


def choose(card: Card, work: Work, pixels: int, item_pixels: int) -> tuple[Tile, int]:
    """Return the fastest tile for so many output `pixels`, and the number of parts into which to cut the depth."""
    is_small = _tiles(card, work, True)[0] != _tiles(card, work, False)[0] and item_pixels <= _MOST_SMALL_PIXELS
    (best, parts), options = _fastest(card, work, pixels, is_small), _tiles(card, work, is_small)[1]
    return card.select("tile", best, options), card.select("parts", parts, (1, 2) if work.steps >= 4 else (1,))
