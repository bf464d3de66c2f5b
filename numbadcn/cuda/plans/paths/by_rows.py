"""Plans the explicit path of deformed volumes and ragged batches: the general sampler, cuBLAS and the finish."""

from numbadcn._geometry import ceil_div
from numbadcn._problem import ITEM_BYTES, Backward, Operands, sum_type
from numbadcn.cuda.plans.backward.filters import Filters
from numbadcn.cuda.plans.chunks import Chunks, cut
from numbadcn.cuda.plans.finishing import describe_output, finish_sums
from numbadcn.cuda.records.forward import FRAGMENT, Sums
from numbadcn.cuda.records.indexing import number_pixels
from numbadcn.cuda.runtime.program import Card, Program, View


def convolve(problem: Backward, card: Card, given: Operands, output: View) -> Program:
    assert problem.product
    chunks, kind = Chunks(problem, card, given, output), sum_type(output.dtype)
    chunks.lay_out(has_columns=True, reads_image=True, output_bytes=problem.filters * ITEM_BYTES[kind])
    filters = Filters(problem, chunks.bundles, output.dtype, False, chunks.columns, chunks.scratch)
    steps, sums = filters.read(given.weight), chunks.scratch.array((chunks.chunk_pixels, problem.filters), kind)
    for _, image, own in chunks.slices(steps):
        for chunk in own:
            part = cut(output, chunk)
            finishing, target = describe_output(card, problem.product, given.bias, part, 1)
            rows, fragments = Sums(sums.start, 1, 0, *sums.byte_strides), ceil_div(problem.filters, FRAGMENT)
            steps += [
                chunks.resample((*chunks.samples(chunk), chunks.columns, image), (None, None), writes=True),
                filters.convolve(sums[range(part.pixels),]),
                finish_sums(rows, "strided", number_pixels(part), finishing, target, 1, fragments),
            ]
    return Program("explicit", None, steps, chunks.scratch.nbytes)
