"""The gradients of any convolution, a microbatch of the batch at a time."""

from typing import Any

import numpy as np

from numbadcn._geometry import ceil_div
from numbadcn._problem import Backward, Operands, sum_type
from numbadcn.cpu.backward.buffers import Buffers, Shapes
from numbadcn.cpu.backward.schedule import MICROBATCH_BYTES, Microbatch, has_terms, plan_microbatches, slice_bytes
from numbadcn.cpu.backward.stages import Part, Shared
from numbadcn.cpu.backward.workers import work_apart, work_together
from numbadcn.cpu.runtime.threads import threads_for
from numbadcn.cpu.runtime.vectors import TILE
from numbadcn.cpu.samplers.batch import Batch, Rows

_SUMS_BYTES = MICROBATCH_BYTES  # of the input's gradient, beyond the size of the operands


def _parts(microbatch: Microbatch, buffers: Buffers, bias: np.ndarray) -> list[Part]:
    """Each slice has its own rows of `bias`, and its own term if there are terms."""
    matrix, row, parts = buffers.grad_weights.ctypes.data, bias.ctypes.data, []
    for pixels in microbatch.outputs:
        matrix += buffers.weights.nbytes if buffers.terms else 0
        parts.append(Part(pixels.start, len(pixels), matrix, int(buffers.terms > 0 or not pixels.start), row))
        row += ceil_div(len(pixels), TILE) * bias[0].nbytes
    return parts


def _work(
    shapes: Shapes, buffers: Buffers, workers: int, parts: list[Part], given: Shared, needs_grad_weights: bool
) -> None:
    chunks, step = buffers.chunks(workers)
    if workers:
        work_apart(shapes.like, chunks, step, parts, given, shapes.stages(given, needs_grad_weights))
    elif parts:
        given = given._replace(shares=threads_for(min(step, max(part.pixels for part in parts)) * shapes.sample_cost))
        work_together(shapes.like, chunks[0], step, parts, given, shapes.stages(given, needs_grad_weights))


def _fill(shapes: Shapes, outputs: Operands, given: Operands, grad: np.ndarray, tables: Any) -> None:
    problem, like = shapes.problem, shapes.like
    batch = Batch(problem, like, given, grad, tables, slice_bytes(shapes, given.input.size, grad.size))
    microbatches = list(plan_microbatches(shapes, batch.slices))
    inputs, pixels = (
        max(len(microbatch.inputs) for microbatch in microbatches),
        max(sum(map(len, microbatch.outputs)) for microbatch in microbatches),
    )
    terms = max(len(microbatch.outputs) for microbatch in microbatches) * (
        shapes.needs_grad_weights and has_terms(shapes) and len(batch.slices) > 1
    )
    samples, buffers = (
        batch.samples(*outputs[1:3]),
        Buffers(shapes, pixels, {microbatch.workers for microbatch in microbatches}, terms),
    )
    reader = batch.pixel_rows(given.input if any(problem.outputs[1:4]) else None, inputs)
    # Scratch may be as large as the operands. That holds the sums of most items' gradients at once.
    operands = sum(array.nbytes for array in (*given[:3], grad) if array is not None)
    room = (_SUMS_BYTES + max(operands - reader.copy_bytes, 0)) // (problem.channels * like.itemsize)
    writer = batch.pixel_rows(outputs.input, min(max(room, 1), inputs))
    if problem.product and shapes.needs_grad_columns:
        buffers.move_weights(given.weight, stores=False)

    weights, biases = buffers.weights.ctypes.data if problem.product else 0, []
    for microbatch in microbatches:
        tiles, skipped = sum(ceil_div(len(each), TILE) for each in microbatch.outputs), microbatch.inputs.start
        biases.append(np.empty((tiles, problem.filters * (outputs.bias is not None)), like.dtype))
        parts, bias_bytes = _parts(microbatch, buffers, biases[-1]), biases[-1][:1].nbytes
        reader.move(microbatch.inputs, stores=False)
        for input_chunk in writer.input_chunks(
            microbatch.inputs
        ):  # the passes after the first are for the input's gradient alone
            own, sums = (input_chunk.start - skipped, input_chunk.stop - skipped), writer.rows(input_chunk)
            wanted = (batch.samples() if own[0] else samples)._replace(skipped=skipped)
            image = Rows(0, 0) if own[0] else reader.rows(microbatch.inputs)
            sums = sums._replace(start=sums.start - own[0] * sums.pixel_bytes)
            passed = Shared(wanted, image, sums, own, 1, weights, problem.filters, 0 if own[0] else bias_bytes)
            writer.clear(input_chunk)
            _work(shapes, buffers, microbatch.workers, parts, passed, shapes.needs_grad_weights and not own[0])
            writer.move(input_chunk, stores=True)
        buffers.add_terms(len(parts) if terms else 0)

    if shapes.needs_grad_weights:
        buffers.move_weights(outputs.weight, stores=True)
    if outputs.bias is not None:
        outputs.bias[...] = np.concatenate(biases).sum(axis=0, dtype=np.float64)


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Backward, outputs: Operands, *arrays: Any) -> None:
    given, grad, tables = Operands(*arrays[:5]), arrays[5], arrays[6:]
    if not (grad.size and problem.channels and any(problem.outputs)):
        for output in outputs:
            if output is not None:
                output[...] = 0
        return
    like = np.dtype(sum_type(grad.dtype.name)).type(0)
    if not (problem.product or problem.spread):
        given, grad = given._replace(input=outputs.input), grad.reshape(*grad.shape[:2], *problem.window.out_size[1:])

    # Kernels write their own type or half precision.
    written = [
        each if each is None or each.itemsize in (2, like.itemsize) else np.zeros_like(each, like.dtype)
        for each in outputs[1:4]
    ]
    _fill(Shapes(problem, like), Operands._make([outputs.input, *written, outputs.bias]), given, grad, tables)
    for output, values in zip(outputs[1:4], written, strict=True):
        if output is not values:
            output[...] = values
