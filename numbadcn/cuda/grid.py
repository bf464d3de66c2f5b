"""Plans plain and transposed convolution: gives the paths the grid sampler and the im2col kernel, part by part."""

import functools
import math
from typing import Any

from numbadcn import _parts
from numbadcn._geometry import Window
from numbadcn._parts import Box
from numbadcn._problem import Grid
from numbadcn.cuda import explicit, launches, paths
from numbadcn.cuda.channels import Channels
from numbadcn.cuda.finishing import fill_with_bias
from numbadcn.cuda.program import OUTPUT, Card, Convolution, Launch, Pointer, Program, View, operand_views
from numbadcn.cuda.records import Gridded, Sampling, Triple

_COPY_BYTES = 160 * 2**20  # of a slab that is re-laid, which leaves room for the weights
_SLAB_PIXELS = 2**26  # of one that is not; kernels count in 32 bits


@functools.lru_cache(maxsize=1024)
def plan(problem: Grid, specs: tuple[Any, ...], card: Card, path: str | None) -> Program:
    """The launches for a problem. `specs` are of the image or columns, then any weight and bias."""
    image, *filters = operand_views(specs)
    output, window, product = View.of(Pointer(OUTPUT), problem.output), problem.window.in_3d(), problem.product
    if product is None:
        plan_columns = _col2im if problem.transposed else functools.partial(_im2col, card)
        volumes, columns = (output, image) if problem.transposed else (image, output)
        columns = columns.split(2, window.out_size).split(1, (volumes.shape[1], *window.kernel))
        whole = tuple(map(range, (volumes.shape[0], *window.out_size)))
        return Program("explicit", None, [plan_columns(window, volumes, whole, columns)] if output.nbytes else [], 0)

    weight = filters[0].with_axes(5, 2).in_groups(product.groups)
    if problem.transposed:
        weight = weight.swapped(1, 2)
    image, output = image.with_axes(5, 2), output.with_axes(5, 2)
    return _convolve(Convolution(card, window, product, image, weight, filters[1], output), problem.transposed, path)


def _convolve(whole: Convolution, transposed: bool, path: str | None) -> Program:
    image, weight, output = whole.image, whole.weight, whole.output
    paths.check(whole, path)
    if not output.nbytes:
        return Program("explicit", None, [], 0)
    axes, programs = _parts.phases(whole.window, transposed), []
    if _parts.leave_gaps(axes, output.shape[2:]):
        programs.append(Program("explicit", None, fill_with_bias(whole), 0))

    channels = Channels.of(image, weight.shape[2], corners=1)
    copies = not channels.in_place and paths.tries_tensor_cores(whole, weight.shape[2], 1, path)
    most = max(_COPY_BYTES // (channels.pieces(image.shape[1]) * channels.slot_bytes), 1) if copies else _SLAB_PIXELS
    for items, inputs, parts in _parts.slabs(axes, image.shape[0], image.shape[2:], most):
        slab = image[items, range(image.shape[1]), *inputs]
        for window, taps, outputs in parts:
            weights = weight[*map(range, weight.shape[:3]), *taps]
            target = output[items, range(output.shape[1]), *outputs]
            programs.append(_plan_part(whole._replace(window=window, image=slab, weight=weights, output=target), path))
    return Program.join(programs)


def _plan_part(convolution: Convolution, path: str | None) -> Program:
    card, window, _, image, *_ = convolution

    def source(items: range, readable: View, pieces: int) -> Gridded:
        item_bytes, channel_bytes, *steps = readable.used_strides
        geometry = map(Triple.of, (steps, window.size, window.stride, window.padding, window.dilation))
        return Gridded(readable.start, item_bytes, channel_bytes, *geometry)

    sampling = Sampling("grid_sampler", (), image.shape[1], 1, source)
    im2col = functools.partial(_im2col, card, window, image)
    return paths.choose(convolution, sampling, lambda: explicit.plan(convolution, im2col, False), path)


def _im2col(card: Card, window: Window, image: View, box: Box, columns: View) -> Launch:
    arguments = image[box[0],], columns, window.stride, explicit.padding_before(window, box), window.dilation
    return launches.over_pixels("im2col3d", card, math.prod(map(len, box)), image.shape[1], *arguments)


def _col2im(window: Window, image: View, box: Box, columns: View) -> Launch:
    arguments = columns, image, window.stride, window.padding, window.dilation
    return launches.over_elements("col2im3d", math.prod(image.shape), *arguments)
