"""Holds what the kernels for wide windows share. They take an image, one tap, and a border of zeros.

All of a point's samples are blends of the whole pixels in its patch. A warp takes 16 queries, two lanes to each, and
multiplies them on the tensor cores with a box: the pixels that their patches cover. Under a smooth flow that is hardly
larger than one patch. Queries that lie apart get several boxes, and at worst one each.

Shared memory has a `table`, with a row for each query's patch, and each query's `origins`: its item, or -1 if its
patch is outside the image, and then its patch's first row and column. A box is gone through eight pixels at a time.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.instructions import ptx, tensor_cores
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, put
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.kernels.samplers.rule import traced
from numbadcn.cuda.kernels.warping import arrays, samples
from numbadcn.cuda.records.warping import QUERIES, Patching, Sampling
from numbadcn.sampling.corners import neighbours
from numbadcn.sampling.frames import UNDEFINED
from numbadcn.sampling.graph import INT32, REAL
from numbadcn.sampling.tracing import Traced

_REACH = 12  # pixels, from a box's first patch to any other
_NOWHERE = -(2**30)  # the origin of a query that is not in the box


class Warp(NamedTuple):
    """A warp has its rows of the shared arrays, and the first of its queries among the block's."""

    table: Value
    origins: Value
    first: Value


class Box(NamedTuple):
    members: Value  # a bit for each query
    done: Value  # the members of this box and of those before it
    item: Value
    top: Value
    left: Value
    width: Value
    pixels: Value
    reciprocal: Value  # of the width


class PatchCode(NamedTuple):
    begin: Function  # (work, table, origins)
    weigh: Function  # (work, warp, task)
    next_box: Function  # (work, warp, done)
    entry: Function  # (origin, pixel)
    weight: Function  # (warp, query, origin, pixel)


@device
def pixel_of(box: Value, number: Value) -> Value:
    """Return the row and column of one of a box's pixels. Past its last, rows go on."""
    row = int32((float32(number) + float32(0.5)) * box.reciprocal)
    return int32(box.top + row), int32(box.left + number - row * box.width)


@device
def origin_of(warp: Value, box: Value, query: Value) -> Value:
    """Return where a query's patch starts, which is far from every pixel unless it is one of the box's."""
    own = warp.origins[uint32(query)]
    return int32(own[1] if box.members >> query & 1 else _NOWHERE), int32(own[2])


@device
def first_place(work: Value, warp: Value) -> Value:
    """Return the place of the first entry of the lane's own patch. Places step as they do in the table."""
    own = warp.origins[uint32((cuda.threadIdx.x & 31) >> 1)]
    return int32(own[1] * work.steps.y + own[2])


@device
def pixel_address(work: Value, start: Value, pixel: Value) -> Value:
    return ptx.mad_wide(int32(pixel[0] * work.size.x + pixel[1]), work.image.pixel, start)


@instruction(
    "{.reg .b32 t; mov.b32 t, $1; and.b32 t, t, 0xffffe000; sub.f32 t, $1, t; mov.b32 $0, t;}", "r", "f", pure=True
)
def _low_part(thread: Value, value: float) -> int:
    """Return the bits of what the tensor cores drop from a float32."""
    kept = (np.float32(value).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return int((np.float32(value) - kept).view(np.uint32))


def multiplier(left_dtype: str, right_dtype: str) -> Function:
    """Return `multiply(sums, first, left, right)`, which is `mma` on floats, to the accuracy of their own types."""
    mma, splits_left, splits_right = (
        tensor_cores.mma("float32"),
        *(each[-2:] != "16" for each in (left_dtype, right_dtype)),
    )

    @device
    def multiply(sums: Value, first: Value, left: Value, right: Value) -> None:
        (a, b, c, d), (e, f) = left, right
        high_left = ptx.float_bits(a), ptx.float_bits(b), ptx.float_bits(c), ptx.float_bits(d)
        high_right = ptx.float_bits(e), ptx.float_bits(f)
        if splits_left:
            mma(sums, first, (_low_part(a), _low_part(b), _low_part(c), _low_part(d)), high_right)
        if splits_right:
            mma(sums, first, high_left, (_low_part(e), _low_part(f)))
        mma(sums, first, high_left, high_right)

    return multiply


def _weigher(config: Sampling, patching: Patching) -> Function:
    read_point, read_mask, locate = samples.point_reader(config), arrays.mask_reader(config), samples.locator(config)
    cells, corners, last = config.cells.total, config.cells.corners, patching.pitch - 1

    @device
    def weigh(work: Value, warp: Value, task: Value) -> None:
        """Fill the table with each entry's weight. A row ends in NaN if all its query's sums are, and else in 0."""
        row, origin = warp.table[uint32((cuda.threadIdx.x & 31) >> 1)], first_place(work, warp)
        places = cuda.local.array(corners, int32)
        exist = cuda.local.array(corners, int32)
        point, weights = read_point(work, task, 0), cuda.local.array(corners, float32)
        for pair in range(work.displacements + 1 >> 1):
            displacement = int32(2 * pair + (cuda.threadIdx.x & 1))
            is_own = task.exists & (displacement < work.displacements)
            mask = read_mask(work, task, 0, displacement if is_own else 0)
            for cell in range(cells):
                sample = locate(work, point, displacement, cell)
                put(places, 0, sample.places)
                put(exist, 0, sample.exist)
                put(weights, 0, sample.weights)
                for corner in range(corners):
                    if is_own & (exist[corner] != 0):
                        row[uint32(places[corner] - origin)] += mask * weights[corner]
                    cuda.syncwarp()  # the other lane's next corner may be this entry
                if is_own & ((sample.state >= UNDEFINED) | (mask - mask != 0)):
                    row[last] = math.nan
        cuda.syncwarp()

    return weigh


def build(config: Sampling, patching: Patching) -> PatchCode:
    height, width, pitch = patching.height, patching.width, patching.pitch
    find_task, read_point = arrays.task_finder(config.has_depth, 1), samples.point_reader(config)

    def origin(coordinates: tuple[Traced, ...], shifts: tuple[Traced, ...], size: tuple[Traced, ...]) -> Value:
        return tuple(  # no index depends on the parameter
            neighbours(config.rule, at + 1, shifts[at], coordinates[at], size[at + 1], 1.0).indices[0] for at in (0, 1)
        )

    find_origin = traced(origin, "float32", (REAL,) * 3, (INT32,) * 2, (INT32,) * 3)

    @device
    def begin(work: Value, table: Value, origins: Value) -> Value:
        """Clear the warp's table and fill its origins. Return the `Warp`, and the lane's task."""
        task, first = find_task(work, cuda.threadIdx.x >> 1), int32((cuda.threadIdx.x >> 5) * QUERIES)
        warp, query = (
            Warp(table[uint32(cuda.threadIdx.x >> 5)], origins[uint32(cuda.threadIdx.x >> 5)], first),
            uint32((cuda.threadIdx.x & 31) >> 1),
        )
        (coordinates, wholes, _), radius, gaps = read_point(work, task, 0), work.radius, work.dilation
        y, x = find_origin(coordinates, (wholes[0] - radius.y * gaps.y, wholes[1] - radius.x * gaps.x), work.size)
        overlaps = (-height < y) & (y < work.size.y) & (-width < x) & (x < work.size.x)
        own = warp.origins[query]
        own[0], own[1], own[2] = task.item if task.exists & overlaps else -1, y, x
        for pair in range(pitch + 1 >> 1):
            warp.table[query, uint32(min(2 * pair + (cuda.threadIdx.x & 1), pitch - 1))] = 0
        cuda.syncwarp()  # every lane reads all the origins
        return warp, task

    @device
    def next_box(work: Value, warp: Value, done: Value) -> Value:
        """Return the box of the first query that is not `done`, and of the others that are near it."""
        members = item = first_y = first_x = top = bottom = left = right = int32(0)
        for query in range(QUERIES):
            own, y, x = warp.origins[query, 0], warp.origins[query, 1], warp.origins[query, 2]
            if own >= 0 and not done >> query & 1:
                if not members:
                    item, first_y, first_x, top, bottom, left, right = own, y, x, y, y, x, x
                if (own == item) & (abs(int32(y - first_y)) <= _REACH) & (abs(int32(x - first_x)) <= _REACH):
                    members = int32(members | 1 << query)
                    top, bottom, left, right = min(top, y), max(bottom, y), min(left, x), max(right, x)
        top, left = max(top, int32(0)), max(left, int32(0))
        rows, columns = (
            min(int32(bottom + height), work.size.y) - top,
            int32(min(int32(right + width), work.size.x) - left),
        )
        return Box(
            members,
            int32(done | members),
            item,
            top,
            left,
            columns,
            int32(rows * columns),
            float32(1) / float32(columns),
        )

    @device
    def entry(start: Value, pixel: Value) -> Value:
        """Return a pixel's entry in the patch that has this `start`, or -1."""
        y, x = int32(pixel[0] - start[0]), int32(pixel[1] - start[1])
        return int32(y * width + x) if is_below(y, height) & is_below(x, width) else int32(-1)

    @device
    def weight(warp: Value, query: Value, start: Value, pixel: Value) -> Value:
        own = entry(start, pixel)
        return warp.table[uint32(query), uint32(own)] if own >= 0 else float32(0)

    return PatchCode(begin, _weigher(config, patching), next_box, entry, weight)
