"""Picks the fused kernel's tile, and how many blocks share a sum, from a model of their cost."""

from collections.abc import Iterator

from numbadcn._geometry import ceil_div
from numbadcn.cuda.program import Card
from numbadcn.cuda.records import Tile

# L1 cycles for a warp to gather one step, by the bytes in a slot. Small slots touch more lines.
GATHER_CYCLES = {128: 80, 64: 95, 32: 140, 16: 230}


def candidates(card: Card, instruction: str, dtype: str, split: bool) -> Iterator[Tile]:
    for filters in (32, 64, 128) if split else (32, 64, 128, 256):
        blocks = 2 if filters <= 64 and dtype != "float32" else 1
        tile = Tile(instruction, dtype, split, 8, filters, 3, blocks, False)
        yield tile if 3 * blocks * tile.shared_bytes <= 2 * card.shared_bytes else tile._replace(stages=2)


def cycles(card: Card, tile: Tile, parts: int, pixels: int, groups: int, group_filters: int, steps: int, slot_bytes: int) -> float:
    panels = groups * ceil_div(group_filters, tile.filters)
    blocks = ceil_div(pixels, tile.pixels) * panels * parts
    step = tile.warps * (GATHER_CYCLES[slot_bytes] + tile.stage_bytes / (350 if tile.instruction == "wgmma" else 110))
    total = ceil_div(blocks, card.multiprocessors) * (ceil_div(steps, parts) * step + 2000)
    if parts > 1:
        total += 4000 + parts * pixels * panels * tile.filters * 8 / (16 * card.multiprocessors)
    return total


def choose(
    card: Card, instruction: str, dtype: str, split: bool, pixels: int, groups: int, group_filters: int, steps: int, slot_bytes: int
) -> tuple[Tile, int]:
    """The tile, and the number of parts into which the depth is cut."""
    options = []
    for tile in candidates(card, instruction, dtype, split):
        tiles = ceil_div(pixels, tile.pixels) * groups * ceil_div(group_filters, tile.filters)
        most = min(max(2 * card.multiprocessors // tiles, 1), ceil_div(steps, 2))
        options += [(tile, parts) for parts in range(1, most + 1)]
    return min(options, key=lambda option: cycles(card, *option, pixels, groups, group_filters, steps, slot_bytes))
