"""Deformable convolution and its columns: the deformed sampler joined to the product."""

import math

import numpy as np

from numbadcn._problem import Deformation, sum_type
from numbadcn.cpu import layout, tiles
from numbadcn.cpu.deform_sampler import Source
from numbadcn.cpu.memory import Strided
from numbadcn.cpu.product import pack
from numbadcn.cpu.runs import Target


def run(
    problem: Deformation,
    image: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray | None,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
) -> np.ndarray:
    result, window = problem.output.empty(), problem.window
    if not result.size:
        return result
    like, filters = np.dtype(sum_type(problem.output.dtype)).type(0), None
    if problem.product and weight is not None:
        filters, _owner = pack(weight, bias, problem.product, like)
    output = result.reshape(*result.shape[:2], *window.out_size)

    group_channels = problem.channels // problem.offset_groups
    reader = layout.Reader(image, like, group_channels, tiles.SPAN if group_channels % tiles.SPAN == 0 else None)
    step = problem.batch if reader.in_place else max(tiles.COPY_BYTES // max(image[0].size * like.itemsize, 1), 1)
    for first in range(0, problem.batch, step):
        items = slice(first, first + step)
        moves = Strided.of(offset[items]), Strided.of(None if mask is None else mask[items])
        source = Source(reader.read(image[items]), *moves, problem.channels, group_channels, *window[:5])
        tiles.run(
            like, source, Target.of(output[items]), range(len(output[items]) * math.prod(window.out_size)), filters
        )
    return result
