"""Computes the gradients of any convolution, a microbatch at a time."""

import itertools
from collections.abc import Sequence

import numpy as np

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import sum_type
from numbadcn.cpu.backward.bands import BandSums
from numbadcn.cpu.backward.buffers import Buffers, Shapes
from numbadcn.cpu.backward.carries import Carries
from numbadcn.cpu.backward.inner_loops import Span
from numbadcn.cpu.backward.schedule import MICROBATCH_BYTES, Microbatch, has_terms, plan_microbatches, slice_bytes
from numbadcn.cpu.backward.slopes import Slopes
from numbadcn.cpu.backward.stages import Part, Shared
from numbadcn.cpu.backward.workers import work_apart, work_together
from numbadcn.cpu.runtime.threads import threads_for
from numbadcn.cpu.runtime.vectors import TILE
from numbadcn.cpu.samplers.batch import Batch, Rows
from numbadcn.cpu.samplers.corners import Locator, tables_of
from numbadcn.cpu.samplers.layout import Image
from numbadcn.cpu.samplers.rule import slopes_code
from numbadcn.problems import Backward, Operands
from numbadcn.sampling.taps import Taps

_SUMS_BYTES = MICROBATCH_BYTES  # of the input's gradient, beyond the size of the operands


def _parts(microbatch: Microbatch, buffers: Buffers, bias: np.ndarray) -> list[Part]:
    """Return a `Part` for each slice or band, with its own rows of `bias` and its own term if there are terms."""
    row, parts = bias.ctypes.data, []
    for number, pixels in enumerate(microbatch.outputs):
        term = 1 + number % microbatch.at_once if buffers.terms else 0
        matrix = buffers.grad_weights.ctypes.data + term * buffers.weights.nbytes
        parts.append(Part(pixels.start, len(pixels), matrix, int(term > 0 or not pixels.start), row))
        row += ceil_div(len(pixels), TILE) * bias[0].nbytes
    return parts


def _carries(shapes: Shapes, inputs: range, parts: list[Part]) -> Carries:
    tiles = sum(ceil_div(part.pixels, TILE) for part in parts)
    return Carries(shapes.operation, shapes.like, shapes.chunk.corners, inputs, tiles)


def _work(
    shapes: Shapes, buffers: Buffers, microbatch: Microbatch, parts: list[Part], given: Shared, needs_grad_weights: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Take the `parts` through every stage, and return what was carried out of the input's sums, in order."""
    (chunks, step), inputs, count = buffers.chunks(microbatch.workers), microbatch.band_inputs, microbatch.at_once
    if parts and not microbatch.workers:
        given = given._replace(shares=threads_for(min(step, max(part.pixels for part in parts)) * shapes.sample_cost))
    sums = (
        BandSums(shapes.like, given.sums, count, max(map(len, inputs))) if inputs and given.sums.pixel_bytes else None
    )
    stages = shapes.stages(given, needs_grad_weights, sums is not None)
    carried, needs_carries = [], given.sums.pixel_bytes and Carries.are_needed(shapes.operation, shapes.chunk.corners)
    for first in range(0, len(parts), count):
        own = parts[first : first + count]
        own = sums.given_to(own, [each.start for each in inputs[first:]]) if sums else own
        carries = []
        if needs_carries:  # each band has its own, and slices share one
            carries = [_carries(shapes, span, [part]) for span, part in zip(inputs[first:], own, strict=False)]
            carries = carries or [_carries(shapes, range(*given.summed), own)]
            own = [part._replace(carries=each.address) for part, each in zip(own, itertools.cycle(carries))]
        if microbatch.workers:
            work_apart(shapes.like, chunks[: len(own)], step, own, given, stages)
        else:
            work_together(shapes.like, chunks[0], step, own, given, stages)
        if sums:
            sums.add_up()
        buffers.add_terms(len(own) if buffers.terms and needs_grad_weights else 0)
        carried += [each.taken() for each in carries]
    return carried


def _slopes(taps: Taps, like: np.floating, batch: Batch, outputs: Operands) -> Slopes:
    wanted = any(each is not None for each in outputs.of_samples)
    return Slopes(slopes_code(taps, like.itemsize) if wanted else 0, *batch.moves(*outputs.of_samples))


def _locator(taps: Taps, like: np.floating, batch: Batch, given: Operands, table: int, first_pixel: int) -> Locator:
    """Return a locator that numbers the input's pixels in row order, from `first_pixel` of the batch on."""
    depth, height, width = (1, 1, 1) if taps.ragged else taps.window.in_3d().size
    numbering = Image(-first_pixel, depth * height * width, 0, height * width, width, 1, 0)
    return Locator.of(taps, like, numbering, table, batch.moves(*given.of_samples), True)


def _fill(shapes: Shapes, outputs: Operands, given: Operands, grad: np.ndarray, tables: Sequence[np.ndarray]) -> None:
    operation, taps, like = shapes.operation, shapes.operation.taps, shapes.like
    batch = Batch(operation, like, given.input, grad, tables, slice_bytes(shapes, given.input.size, grad.size))
    microbatches = list(plan_microbatches(shapes, batch.slices))
    inputs = max(len(each.inputs) for each in microbatches)
    pixels = max(sum(map(len, each.outputs)) for each in microbatches)
    has_many = len(batch.slices) > 1 or len(microbatches[0].outputs) > 1
    has_many = has_many and shapes.needs_grad_weights and has_terms(shapes)
    terms = max(each.at_once for each in microbatches) * has_many
    buffers = Buffers(shapes, pixels, {each.workers for each in microbatches}, terms)
    reads_input = any(each is not None for each in (*outputs.of_samples, outputs.weight))
    reader = batch.pixel_rows(given.input if reads_input else None, inputs)
    # Scratch may be as large as the operands. That holds the sums of most items' gradients at once.
    operands = sum(array.nbytes for array in (*given[:3], grad) if array is not None)
    capacity = (_SUMS_BYTES + max(operands - reader.copy_bytes, 0)) // (operation.channels * like.itemsize)
    writer = batch.pixel_rows(outputs.input, min(max(capacity, 1), inputs))
    if operation.product and shapes.needs_grad_columns:
        buffers.move_weights(given.weight, stores=False)

    tables = tables_of(taps, tables)
    table = tables[0].ctypes.data if tables else 0
    weights, biases = buffers.weights.ctypes.data if operation.product else 0, []
    for microbatch in microbatches:
        tiles, skipped = sum(ceil_div(len(each), TILE) for each in microbatch.outputs), microbatch.inputs.start
        biases.append(np.empty((tiles, operation.filters * (outputs.bias is not None)), like.dtype))
        parts, locator = _parts(microbatch, buffers, biases[-1]), _locator(taps, like, batch, given, table, skipped)
        reader.move(microbatch.inputs, stores=False)
        for pixels_held in writer.input_chunks(microbatch.inputs):
            own, sums = Span(pixels_held.start - skipped, pixels_held.stop - skipped), writer.rows(pixels_held)
            first = not own.start  # later passes are for the input's gradient alone
            shared = Shared(
                locator,
                _slopes(taps, like, batch, outputs if first else Operands()),
                batch.output,
                image=reader.rows(microbatch.inputs) if first else Rows(0, 0),
                sums=sums._replace(start=sums.start - own.start * sums.pixel_bytes),
                summed=own,
                shares=1,
                weights=weights,
                filters=operation.filters,
                bias_bytes=biases[-1][:1].nbytes * first,
            )
            writer.clear(pixels_held)
            for keys, carried in _work(shapes, buffers, microbatch, parts, shared, shapes.needs_grad_weights and first):
                by_group = writer.values(pixels_held).reshape(-1, operation.group_channels)
                by_group[keys - own.start * taps.groups] += carried
            writer.move(pixels_held, stores=True)

    if shapes.needs_grad_weights:
        buffers.move_weights(outputs.weight, stores=True)
    if outputs.bias is not None:
        outputs.bias[...] = np.concatenate(biases).sum(axis=0, dtype=np.float64)


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Backward, outputs: Operands, given: Operands[np.ndarray]) -> None:
    operation, grad, tables = problem.operation, given.grad, given.ragged_tables
    if not (grad.size and operation.channels and any(problem.outputs)):
        for output in outputs:
            if output is not None:
                output[...] = 0
        return
    like = np.dtype(sum_type(grad.dtype.name)).type(0)
    if not (operation.product or operation.sums_taps):
        grad = grad.reshape(*grad.shape[:2], *operation.taps.window.out_size)
    if problem.is_adjoint:
        given = given._replace(input=outputs.input)

    # Kernels write their own type or half precision.
    written = [
        each if each is None or each.itemsize in (2, like.itemsize) else np.zeros_like(each, like.dtype)
        for each in outputs[1:4]
    ]
    filled = Operands(outputs.input, *written)._replace(bias=outputs.bias, parameter=outputs.parameter)
    _fill(Shapes(problem, like), filled, given, grad, tables)
    for output, values in zip(outputs[1:4], written, strict=True):
        if output is not values:
            output[...] = values
