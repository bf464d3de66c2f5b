"""Launches of the plain kernels, whose threads stride over their work."""

import math

from numbadcn._geometry import ceil_div
from numbadcn.cuda.program import Card, Kernel, Launch, View


def over_elements(name: str, elements: int, *arguments: object) -> Launch:
    return Launch(Kernel(name), (min(ceil_div(elements, 256), 2**20), 1), (256, 1), arguments)


def over_pixels(name: str, card: Card, pixels: int, channels: int, *arguments: object) -> Launch:
    """Pixels along x. Channels go along y as far as it takes to fill the card."""
    blocks = min(ceil_div(pixels, 128), 2**20)
    return Launch(
        Kernel(name), (blocks, min(ceil_div(32 * card.multiprocessors, blocks), channels)), (128, 1), arguments
    )


def copy(source: View, target: View) -> Launch:
    return over_elements("copy_array", math.prod(source.shape), source.with_axes(6, 0), target.with_axes(6, 0))
