"""Deformable convolution and its columns: the deformed sampler joined to the product."""

import math

import numpy as np

from numbadcn._problem import Deformation, sum_type
from numbadcn.cpu import layout, tiles
from numbadcn.cpu.deform_sampler import Source
from numbadcn.cpu.memory import Strided
from numbadcn.cpu.product import Packed
from numbadcn.cpu.runs import Target


def run(
    problem: Deformation,
    result: np.ndarray,
    image: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray | None,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    packed: Packed | None = None,
) -> None:
    like, window, packed = np.dtype(sum_type(problem.output.dtype)).type(0), problem.window, packed or Packed()
    filters = packed.filters(weight, bias, problem.product, like) if problem.product and weight is not None else None
    output = result.reshape(*result.shape[:2], *window.out_size)

    group_channels = problem.channels // problem.offset_groups
    reader = layout.Reader(image, like, group_channels, tiles.SPAN if group_channels % tiles.SPAN == 0 else None)
    for items, readable in reader.slices(image, tiles.COPY_BYTES):
        moves = Strided.of(offset[items]), Strided.of(None if mask is None else mask[items])
        source = Source(readable, *moves, problem.logits, problem.channels, group_channels, *window[:5])
        tiles.run(
            like, source, Target.of(output[items]), range(len(output[items]) * math.prod(window.out_size)), filters
        )
