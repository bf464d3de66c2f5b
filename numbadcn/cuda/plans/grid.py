"""Plans plain and transposed convolution: gives the paths the grid sampler and the im2col kernel, part by part."""

import functools
import math
from collections.abc import Callable, Iterator

from numbadcn.core.formulas import length
from numbadcn.core.geometry import Window
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import launches
from numbadcn.cuda.plans.costs import NS
from numbadcn.cuda.plans.finishing import fill_with_bias
from numbadcn.cuda.plans.layout import padding_before
from numbadcn.cuda.plans.paths import choice, direct, explicit, fused, rows
from numbadcn.cuda.plans.paths.channels import Channels
from numbadcn.cuda.records.forward import GridSource, Sampling
from numbadcn.cuda.records.indexing import Triple
from numbadcn.cuda.runtime.program import (
    OUTPUT,
    Card,
    Convolution,
    Launch,
    PhasedView,
    Pointer,
    Program,
    View,
    operand_views,
)
from numbadcn.problems import Grid, Operands
from numbadcn.problems.parts import Line, Ranges, leave_gaps, phases, slabs

_COPY_BYTES = 160 * 2**20  # of a slab that is repacked, which leaves room for the weights
_SLAB_PIXELS = 2**26  # of one that is not; kernels count in 32 bits


def plan(problem: Grid, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    image = (given := operand_views(specs)).input
    output, window, product = View.of(Pointer(OUTPUT), problem.output), problem.window.in_3d(), problem.product
    if product is None:
        plan_columns = _col2im if problem.transposed else functools.partial(_im2col, card)
        volumes, columns = (output, image) if problem.transposed else (image, output)
        columns = columns.split(2, window.out_size).split(1, (volumes.shape[1], *window.kernel))
        whole = tuple(map(range, (volumes.shape[0], *window.out_size)))
        return Program("explicit", None, [plan_columns(window, volumes, whole, columns)] if output.nbytes else [], 0)

    return over_views(problem, card, image, given.weight, given.bias, output, path)


def over_views(
    problem: Grid, card: Card, image: View, weight: View, bias: View | None, output: View, path: str | None = None
) -> Program:
    """Plan a plain or transposed convolution between views. The problem must have a product."""
    assert problem.product
    weight = weight.with_axes(5, 2).in_groups(problem.product.groups)
    arrays = image.with_axes(5, 2), weight.swapped(1, 2) if problem.transposed else weight, bias, output.with_axes(5, 2)
    return _convolve(Convolution(card, problem.window.in_3d(), problem.product, *arrays), problem.transposed, path)


def _convolve(whole: Convolution, transposed: bool, path: str | None) -> Program:
    choice.check(whole, path)
    if not whole.output.nbytes:
        return Program("explicit", None, [], 0)
    unit = whole.weight.shape[2]
    channels = Channels.of(whole.image, unit, 1, whole.window.taps)
    tensor_cores = choice.tries_tensor_cores(whole, unit, 1, path)
    pixel_bytes = channels.pieces(whole.image.shape[1]) * channels.slot_bytes
    most = max(_COPY_BYTES // pixel_bytes, 1) if tensor_cores and not channels.in_place else _SLAB_PIXELS
    if not transposed and 0 < whole.image.pixels <= most:
        return _plan_part(whole, path)
    axes, filling = phases(whole.window, transposed), []
    if leave_gaps(axes, whole.output.shape[2:]):
        filling.append(Program("explicit", None, fill_with_bias(whole), 0))
    if transposed and (plan_merged := _for_merged_phases(whole, tensor_cores, path)):
        parts = _cut(whole, phases(whole.window, transposed, merge=True), most)
        merged = [plan_merged(part, _sampling(part)) for part in parts]
        if all(merged):
            return Program.join([*filling, *filter(None, merged)])
    return Program.join([*filling, *(_plan_part(part, path) for part in _cut(whole, axes, most))])


def _for_merged_phases(
    whole: Convolution, tensor_cores: bool, path: str | None
) -> Callable[[Convolution, Sampling], Program | None] | None:
    """Return the planner, if there is one, under which a transposed convolution's phases share a launch."""
    if tensor_cores and path != "staged":
        return functools.partial(fused.plan, unit=whole.weight.shape[2], instruction=choice.instruction(whole, path))
    is_depthwise = whole.weight.shape[1:3] == (1, 1)
    return direct.plan if is_depthwise and whole.product.stored and path in (None, "direct") else None


def _cut(whole: Convolution, axes: list[list[Line]], most: int) -> Iterator[Convolution]:
    card, _, product, image, weight, bias, output = whole
    for items, inputs, parts in slabs(axes, image.shape[0], image.shape[2:], most):
        slab = image[items, range(image.shape[1]), *inputs]
        for window, taps, outputs, merged in parts:
            weights = weight[*map(range, weight.shape[:3]), *taps]
            target = output[items, range(output.shape[1]), *outputs]
            if max(merged) > 1:
                target = PhasedView(**vars(target), merged=merged, outputs=outputs, whole=whole)
            yield Convolution(card, window, product, slab, weights, bias, target)


def _sampling(part: Convolution) -> Sampling:
    window = part.window

    def source(items: range, readable: View, pieces: int) -> GridSource:
        item_bytes, channel_bytes, *steps = readable.used_strides
        geometry = map(Triple.of, (steps, window.size, window.stride, window.padding, window.dilation))
        return GridSource(readable.start, item_bytes, channel_bytes, *geometry)

    return Sampling("samplers.grid", (), part.image.shape[1], 1, source)


def _plan_part(part: Convolution, path: str | None) -> Program:
    im2col = functools.partial(_im2col, part.card, part.window, part.image)
    program = choice.choose(
        part, _sampling(part), lambda: explicit.by_plane(part, lambda *arguments: [im2col(*arguments)]), path
    )
    if path or program.path != "fused" or not (joined := rows.joined(part)):
        return program
    other = fused.plan(
        joined, _sampling(joined), joined.image.shape[1], choice.instruction(part, None), rows.COPY_BYTES
    )
    copy_ns = NS["staged byte"] * 2 * joined.image.nbytes / part.card.multiprocessors  # padding can double it
    return other if other and other.nanoseconds + copy_ns < program.nanoseconds else program


def _im2col(card: Card, window: Window, image: View, chunk: Ranges, columns: View) -> Launch:
    arguments = image[chunk[0],], columns, window.stride, padding_before(window, chunk), window.dilation
    return launches.over_pixels("im2col3d", card, math.prod(map(length, chunk)), image.shape[1], *arguments)


def _col2im(window: Window, image: View, chunk: Ranges, columns: View) -> Launch:
    arguments = columns, image, window.stride, window.padding, window.dilation
    return launches.over_elements("col2im3d", math.prod(image.shape), *arguments)
