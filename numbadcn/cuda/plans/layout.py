"""Makes views of a call's arrays as the general sampler and cuBLAS take them."""

import math

from numbadcn.core.formulas import upto
from numbadcn.core.geometry import Window, round_up
from numbadcn.cuda.plans.paths.channels import Channels
from numbadcn.cuda.records.backward import Rows
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Moves, Parameter
from numbadcn.cuda.runtime.program import Card, MovesView, RaggedView, Scratch, Step, View, table_view
from numbadcn.problems import Operands, Operation
from numbadcn.problems.network import INPUT_BUFFERS
from numbadcn.problems.parts import Ranges
from numbadcn.sampling.rules import Rule
from numbadcn.sampling.taps import Taps


def _arranged(operation: Operation, view: View, channels: int, table: int = INPUT_BUFFERS.output_table) -> View:
    if view and operation.taps.ragged:
        return RaggedView.over(view, channels, table_view(table, (operation.taps.items, 3)))
    return view and view.with_axes(5, 2)


def arranged(operation: Operation, views: Operands[View]) -> Operands[View]:
    """Return the operands or gradients with the input, offset and mask as (N, C, D, H, W), or as ragged batches."""
    offsets, masks = (operation.taps.groups * step for step in operation.taps.group_steps)
    offset, mask = _arranged(operation, views.offset, offsets), _arranged(operation, views.mask, masks)
    image = _arranged(operation, views.input, operation.channels, INPUT_BUFFERS.table)
    return views._replace(
        input=image, offset=offset, mask=mask, parameter=views.parameter and views.parameter.with_axes(5, 2)
    )


def as_offsets(taps: Taps, views: Operands) -> Operands:
    """Return the views with any given points, joined mask or parameter seen as a deformable layer's offsets are."""
    views = views._replace(parameter=MovesView.of_points(views.parameter, True)) if views.parameter else views
    if taps.joined and views.offset and not views.mask:
        (items, channels, *_), first = views.offset.shape, taps.groups * taps.group_steps[0]
        offset, mask = (views.offset[upto(items), part] for part in (range(first), range(first, channels)))
        return views._replace(offset=offset, mask=mask)
    if not taps.points:
        return views
    offset = views.offset and MovesView.of_points(views.offset, True)
    mask = views.mask and MovesView.of_points(views.mask, False)
    weight = views.weight and views.weight.with_axes(2 + len(taps.window.kernel), 2)
    return views._replace(offset=offset, mask=mask, weight=weight)


def moves_of(taps: Taps, views: Operands) -> tuple[Moves, Moves, Parameter]:
    """Return the records of the offsets, the mask and the parameter among some views, or of their gradients."""
    offset_steps, mask_steps = taps.move_steps
    parameter = Moves.of(views.parameter, offset_steps) if taps.rule.has_parameter else ()
    return Moves.of(views.offset, offset_steps), Moves.of(views.mask, mask_steps), parameter


def of_chunk(taps: Taps, views: Operands, chunk: Ranges) -> Operands:
    """Return the views with those of the samples cut to a chunk. A ragged parameter is read by the batch's numbers."""
    offset, mask = (view and cut(view, chunk) for view in (views.offset, views.mask))
    parameter = views.parameter if taps.ragged or not views.parameter else cut(views.parameter, chunk)
    return views._replace(offset=offset, mask=mask, parameter=parameter)


def rule_for(taps: Taps, image: View) -> Rule:
    return taps.rule._replace(coarse=image.item_bytes == 2)


def splits_points(taps: Taps, given: Operands) -> bool:
    return taps.points and given.offset.dtype == "float64" != given.input.dtype


def arranged_output(operation: Operation, view: View) -> View:
    return _arranged(operation, view, operation.filters)


def cut(view: View, chunk: Ranges) -> View:
    """Return all the channels of a chunk of an array. The chunk has a range of items, and one for each side."""
    return view[chunk[0], range(view.shape[1]), *chunk[1:]]


def padding_before(window: Window, chunk: Ranges) -> tuple[int, ...]:
    """Return the padding that puts a chunk's first output at 0."""
    return tuple(
        pad - side.start * stride for pad, side, stride in zip(window.padding, chunk[1:], window.stride, strict=True)
    )


def in_rows(view: View, alignment: int = 1) -> bool:
    """Return whether the pixels are evenly spaced rows of adjacent channels, as in a dense channels-last array."""
    dense = not isinstance(view, RaggedView) and view.is_dense_channels_last
    return dense and view.aligned and view.shape[1] * view.item_bytes % alignment == 0


class RowReader:
    """Gives parts of an array as rows: in place, or else copied. A part has at most `most` pixels."""

    def __init__(self, card: Card, view: View, in_place: bool, most: int, scratch: Scratch) -> None:
        self._card, nbytes = card, view.shape[1] * view.item_bytes
        self._pixel_bytes = nbytes if in_place else round_up(nbytes, VECTOR_BYTES)
        self._copy = None if in_place else scratch.take(most * self._pixel_bytes)

    def read(self, part: View, steps: list[Step]) -> Rows:
        if self._copy and part.pixels:
            packed = View(self._copy, (part.pixels,), (self._pixel_bytes,), part.dtype)
            channels = Channels(False, part.shape[1], self._pixel_bytes, VECTOR_BYTES, False)
            steps.append(channels.pack_image(part, packed, self._card))
        return Rows(self._copy or part.start, self._pixel_bytes)


def diagonal_blocks(weight: View, matrices: View) -> tuple[View, View]:
    """Return views of one shape of a weight (groups, filters, channels, *kernel) and of its bundles' `matrices`.

    A bundle's matrix has a row for each filter of its groups. A row has each tap, and there each group's channels.
    """
    (groups, filters, channels, *kernel), (bundle, row, item) = weight.shape, matrices.byte_strides
    bundles = matrices.shape[0]
    count = groups // bundles
    shape = bundles, count, filters, channels, math.prod(kernel)
    strides = bundle, filters * row + channels * item, row, item, count * channels * item
    blocks = matrices.laid_out(shape, strides).split(4, tuple(kernel))
    return weight.split(0, (bundles, count)), blocks
