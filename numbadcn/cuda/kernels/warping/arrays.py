"""Finds a thread's output, and moves a few values of an array there."""

import functools
from typing import NamedTuple

import numba
from numba import cuda, int32, uint32

from numbadcn.cuda.kernels.instructions import adjacent, elements
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import locate_strided
from numbadcn.cuda.records.warping import Access, Sampling


class Task(NamedTuple):
    """A task is one output of one group. One that does not exist stands at another, where it can read."""

    item: Value
    group: Value
    z: Value
    y: Value
    x: Value
    exists: Value


@functools.cache
def task_finder(has_depth: bool, lane_bits: int, run: int = 1) -> Function:
    """Return `find_task(work, team)`, which gives the first `Task` of one of the block's teams."""

    @device
    def find_task(work: Value, team: Value) -> Value:
        (tile, group), walk = divide(cuda.blockIdx.x, work.groups), work.walk
        row, column = divide(tile, walk.columns)
        number = int32((column * walk.column_tiles + row) * (cuda.blockDim.x >> lane_bits) + team)
        item, z, y, x = locate_strided(walk.runs, number)
        return Task(item, group, z if has_depth else int32(0), int32(y * run), x, number < walk.runs.total)

    return find_task


@functools.cache
def descender(run: int) -> Function:
    """Return `below(work, task, rows)`, which gives a later task of a run. One past the end stands in the last row."""

    @device
    def below(work: Value, task: Value, rows: Value) -> Value:
        y, height = int32(task.y + rows), work.walk.height
        return Task(task.item, task.group, task.z, min(y, int32(height - 1)), task.x, task.exists & (y < height))

    return below if run > 1 else device(lambda work, task, rows: task)


@device
def address(array: Value, task: Value, row: Value) -> Value:
    """Return where an `Operand` has a task's value in one of its rows. Unsigned indices take fewer instructions."""
    start = array.start + _times(task.item, array.item) + _times(task.group, array.group) + _times(row, array.row)
    return start + _times(task.z, array.z) + _times(task.y, array.y) + _times(task.x, array.x)


@device
def _times(index: Value, stride: Value) -> Value:
    return uint32(index) * stride


@device
def channel_address(work: Value, item: Value, group: Value, channel: Value) -> Value:
    """Return where the image has one of a group's channels, at place 0."""
    image = work.image
    return image.start + _times(item, image.item) + _times(group * work.channels + channel, image.channel)


@functools.cache
def reader(access: Access | None, count: int) -> Function:
    """Return `read(values, address, step, exists)`, which loads `count` values `step` bytes apart, or zeros."""
    dtype, is_adjacent = access or Access("float32")
    fetch, unpack = adjacent.reader(dtype, count if is_adjacent else 1)

    @device
    def read(values: Value, at: Value, step: Value, exists: Value) -> None:
        for index in range(1 if is_adjacent else count):
            unpack(values[index:], fetch(at + index * step, exists))

    return read


@functools.cache
def writer(access: Access | None, count: int) -> Function:
    """Return `write(address, step, values)`, which stores `count` values `step` bytes apart."""
    dtype, is_adjacent = access or Access("float32")
    write_run = adjacent.writer(dtype, count if is_adjacent else 1)

    @device
    def write(at: Value, step: Value, values: Value) -> None:
        for index in range(1 if is_adjacent else count):
            write_run(at + index * step, values[index:])

    return write


def mask_reader(config: Sampling) -> Function:
    """Return `read_mask(work, task, tap, displacement)`, which gives 1 if there is no mask."""
    real, is_given = getattr(numba, config.real), bool(config.mask)
    load = elements.load(config.mask.dtype if config.mask else config.real, config.real)

    @device
    def read_mask(work: Value, task: Value, tap: Value, displacement: Value) -> Value:
        if is_given:
            return real(load(address(work.mask, task, tap * work.displacements + displacement)))
        return real(1)

    return read_mask
