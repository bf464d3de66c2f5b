"""Plans the launches of the kernels whose threads stride over their work."""

import math

from numbadcn.core.formulas import cached, gcd, larger, smaller
from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import Shape
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Axis, Divisor, GroupRuns, Matrices
from numbadcn.cuda.runtime.program import INDEX_LIMIT, Card, Kernel, Launch, View

_RANKS = 1, 4, 7  # for which the kernels that walk an array are built


def over_elements(name: str, elements: int, *arguments: object, config: tuple[object, ...] = ()) -> Launch:
    return Launch(Kernel(name, config), (min(ceil_div(elements, 256), 2**20), 1), (256, 1), arguments)


def over_pixels(name: str, card: Card, pixels: int, channels: int, *arguments: object) -> Launch:
    """Return a launch with pixels along x, and with as many channels along y as it takes to fill the card."""
    blocks = min(ceil_div(pixels, 128), 2**20)
    return Launch(
        Kernel(name), (blocks, smaller(ceil_div(32 * card.multiprocessors, blocks), channels)), (128, 1), arguments
    )


@cached  # the copies of a layer's weights are the same at every size
def _axes(shape: Shape, source_strides: Shape, target_strides: Shape, least: int) -> tuple[Axis, ...]:
    """Return the axes of two arrays from the inside out in the target's memory, merged where both arrays allow."""
    axes: list[tuple[int, ...]] = []
    given = zip(shape, source_strides, target_strides, strict=True)
    for side, *steps in sorted((axis for axis in given if axis[0] > 1), key=lambda axis: abs(axis[2])):
        if axes and [axes[-1][0] * step for step in axes[-1][1:]] == steps and axes[-1][0] * side < INDEX_LIMIT:
            side, steps = side * axes[-1][0], list(axes.pop()[1:])
        axes.append((side, *steps))
    axes = [(1, 0, 0)] * (next(rank for rank in _RANKS if rank >= max(len(axes), least)) - len(axes)) + axes
    return tuple(Axis(Divisor.of(min(side, INDEX_LIMIT)), *steps) for side, *steps in axes)  # the last is not divided


def over_arrays(
    name: str, config: tuple[object, ...], source: View, target: View, *arguments: object, least_axes: int = 1
) -> Launch:
    """Return the launch of a kernel that walks two arrays of one shape together."""
    axes, total = _axes(source.shape, source.byte_strides, target.byte_strides, least_axes), math.prod(source.shape)
    config = *config, len(axes), total > INDEX_LIMIT
    threads = larger(ceil_div(total, 4), smaller(total, 2**18))
    return over_elements(name, threads, source.start, target.start, axes, total, *arguments, config=config)


def copy(source: View, target: View, least_axes: int = 1) -> Launch:
    """Return the launch that copies an array. `least_axes` keeps it to one kernel, whichever axes happen to merge."""
    return over_arrays("arrays.copy_array", (source.dtype, target.dtype), source, target, least_axes=least_axes)


def add(card: Card, source: View, target: View) -> Launch:
    """Return the launch that adds a dense array to another that is laid out alike."""
    total = math.prod(source.shape)
    width = math.gcd(source.shape[1], VECTOR_BYTES // source.item_bytes if card.computes_in(source.dtype) else 1)
    arguments, config = (source.start, target.start, source.nbytes), (source.dtype, width)
    return over_elements("arrays.add_array", total // width, *arguments, config=config)


def split(source: View, target: View, low_at: int, apart_bytes: int, parts: int = 3) -> Launch:
    """Return the launch that splits floats into bfloat16 parts. A thread takes four adjacent values, if it can."""
    axis = min(range(len(target.shape)), key=lambda at: abs(target.used_strides[at]) or math.inf)
    runs = [view.split(axis, (view.shape[axis] // 4, 4)).moved(axis + 1, 0) for view in (source, target)]
    whole = source.aligned and source.item_bytes <= 4 and source.shape[axis] % 4 == 0 == apart_bytes % 8
    for view in runs:
        (step, *others), size = view.used_strides, view.item_bytes
        whole = whole and step == size and gcd(view.start.offset_bytes, *others) % (4 * size) == 0
    arrays = [view.first() for view in runs] if whole else [source, target]
    return over_arrays("arrays.split_array", (source.dtype, low_at, parts, 4 if whole else 1), *arrays, apart_bytes)


def separate_groups(views: tuple[View, View, View], depth: GroupRuns, columns: GroupRuns) -> list[Launch]:
    """Return what follows a product (left, right, sums) with bundles on the right: nothing, if each has one group."""
    (bundles, rows, _), kernel = views[2].shape, Kernel("arrays.separate_groups", (views[0].dtype, views[2].dtype))
    arguments = *(Matrices(view.start, *view.byte_strides) for view in views), rows, depth, columns
    return [Launch(kernel, (ceil_div(rows, 256), bundles), (256, 1), arguments)] * (depth.run < depth.period)
