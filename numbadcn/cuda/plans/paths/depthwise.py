"""Plans the direct path of a deformable depthwise layer: repack the weights and perhaps the image, then sum."""

from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cuda.plans import launches
from numbadcn.cuda.plans.finishing import describe_output
from numbadcn.cuda.plans.paths.channels import Channels, Slices
from numbadcn.cuda.records.backward import Rows
from numbadcn.cuda.records.forward import FRAGMENT, Depth, Sampling
from numbadcn.cuda.records.indexing import Divisor, number_pixels
from numbadcn.cuda.runtime.program import SCRATCH_LIMIT, Convolution, Kernel, Launch, Program, Scratch, Step

NEEDS = (
    "a filter for each channel, a type narrower than float64, sm_80 for bfloat16, "
    "and each image to fit the limit on scratch"
)
_THREADS = 256


def plan(convolution: Convolution, sampling: Sampling) -> Program | None:
    """Return this path's program, or `None` if the problem is not what this path `NEEDS`."""
    card, window, product, image, weight, _, output = convolution
    if weight.shape[1:3] != (1, 1) or not card.computes_in(image.dtype) or image.dtype == "float64":
        return None
    unit, padded, batch = sampling.channels, round_up(sampling.channels, FRAGMENT), output.shape[0]
    units, slot_bytes = product.filters // unit, FRAGMENT * image.item_bytes
    in_place, fragments = unit == padded and image.has_whole_vectors(unit), units * padded // FRAGMENT
    channels = Channels(in_place, unit, padded * image.item_bytes, slot_bytes, False)

    scratch = Scratch()
    rows = scratch.array((*window.kernel, units, padded), "float32", packed=True)
    *tap_strides, unit_bytes, item_bytes = rows.byte_strides
    filters = weight.swapped(0, 2).first().first().split(0, (units, unit))
    packed = rows.laid_out(filters.shape, (unit_bytes, item_bytes, *tap_strides))
    steps: list[Step] = [launches.copy(filters, packed)._replace(packs=rows.nbytes)]

    slices = Slices(channels, image, output.pixels // batch * fragments, SCRATCH_LIMIT - scratch.nbytes)
    if not slices.fit:
        return None
    copy_at = scratch.take(slices.copy_bytes)
    for items, readable in slices.read(copy_at, card, steps):
        finishing, target = describe_output(*convolution.finish, output[items,], units)
        lanes = min(2 if finishing.planar else 8, 1 << (fragments - 1).bit_length())
        pixels, columns = number_pixels(output[items,], in_strips=True), ceil_div(fragments, lanes)
        source, weights = sampling.source(items, readable, fragments), Rows(rows.start, tap_strides[-1])
        arguments = (
            source,
            Depth.of(window.kernel, 1, 1),
            weights,
            pixels,
            target,
            *map(Divisor.of, (columns, padded // FRAGMENT)),
        )
        kernel = Kernel("forward.depthwise", (image.dtype, sampling.sampler(slot_bytes), finishing), (_THREADS, 2))
        grid = ceil_div(pixels.total, _THREADS // lanes) * columns, 1
        steps.append(Launch(kernel, grid, (lanes, _THREADS // lanes), arguments))
    return Program("direct", None, steps, scratch.nbytes)
