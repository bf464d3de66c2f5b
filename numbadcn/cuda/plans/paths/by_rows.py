"""Plans the explicit path of deformed volumes and ragged batches: the general sampler, cuBLAS and the finish."""

from numbadcn._geometry import ceil_div
from numbadcn._problem import ITEM_BYTES, Backward, Wanted, sum_type
from numbadcn.cuda.plans.backward.filters import Filters
from numbadcn.cuda.plans.chunks import Boxes, cut
from numbadcn.cuda.plans.finishing import describe_output, finish_sums
from numbadcn.cuda.records.forward import OCTET, Sums
from numbadcn.cuda.records.indexing import number_pixels
from numbadcn.cuda.runtime.program import Card, Program, View


def convolve(problem: Backward, card: Card, given: Wanted, output: View) -> Program:
    assert problem.product
    boxes, kind = Boxes(problem, card, given, output), sum_type(output.dtype)
    boxes.lay_out(has_columns=True, reads_image=True, output_bytes=problem.filters * ITEM_BYTES[kind])
    filters = Filters(problem, boxes.bundles, output.dtype, False, boxes.columns, boxes.scratch)
    steps, sums = filters.read(given.weight), boxes.scratch.array((boxes.box_pixels, problem.filters), kind)
    for _, image, own in boxes.slices(steps):
        for box in own:
            part = cut(output, box)
            ending, target = describe_output(card, problem.product, given.bias, part, 1)
            rows, octets = Sums(sums.start, 1, 0, *sums.byte_strides), ceil_div(problem.filters, OCTET)
            steps += [
                boxes.resample((*boxes.samples(box), boxes.columns, image), (None, None), writes=True),
                filters.convolve(sums[range(part.pixels),]),
                finish_sums(rows, "strided", number_pixels(part), ending, target, 1, octets),
            ]
    return Program("explicit", None, steps, boxes.scratch.nbytes)
