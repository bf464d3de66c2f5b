"""Plans the gradients of any convolution, a chunk of the output at a time, in one buffer of columns:

1. The output's gradient times the weights is the columns' gradient.
2. `scatter` adds that to the input's gradient.
3. `resample` reduces it to the offsets' and the mask's gradients, and overwrites it with the columns.
4. Those times the output's gradient are added to the weight's gradient.

There are faster ways. On Hopper, `resample_fused` does steps 1, 3 and 4 at once, as `resample_depthwise` does for a
depthwise layer on any card. In half precision, `patches` does step 2 for wide groups, and `window` does steps 2 and 3
for narrow ones.

With no weights, the output's gradient is that of the columns, and only the middle steps are left. Where they can,
`dot_taps` then does step 3, or `spread_taps` both.
"""

from numbadcn.core.geometry import round_up
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import bfloat16, sums
from numbadcn.cuda.plans.backward import depthwise, fused, multiplying, patches, products, spreading, window
from numbadcn.cuda.plans.backward.bias import BiasGradient
from numbadcn.cuda.plans.backward.filters import Chunk, Filters
from numbadcn.cuda.plans.backward.scatter import Scatter
from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.plans.layout import RowReader, arranged, arranged_output, as_offsets, cut, in_rows, of_chunk
from numbadcn.cuda.records.backward import Columns, Rows, Samples
from numbadcn.cuda.records.indexing import VECTOR_BYTES
from numbadcn.cuda.runtime.program import FIRST_WRITTEN, Card, Clear, Launch, Program, Step, View, operand_views
from numbadcn.problems import Backward, Operands, Operation
from numbadcn.problems.parts import Ranges


def plan(problem: Backward, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    """Return the program for a backward `problem`. A `path` can only rule out kernels."""
    given, grads = operand_views(specs), operand_views(problem.outputs, FIRST_WRITTEN)
    given = given._replace(input=grads.input) if problem.is_adjoint else given
    return over_views(problem.operation, card, given, grads, problem.deterministic, path, multiplying.MOST_ALONE)


def over_views(
    operation: Operation,
    card: Card,
    given: Operands[View],
    grads: Operands[View],
    deterministic: bool = False,
    path: str | None = None,
    most_own: int = 0,
) -> Program:
    """Plan the `grads` between views. `multiply_matrices` may take products of up to `most_own` multiply-adds."""
    grad = given.grad
    if not (grad.nbytes and operation.channels and any(grads)):
        return all_zero(grads, "explicit")
    given, grads = as_offsets(operation.taps, given), as_offsets(operation.taps, grads)
    if not (operation.product or operation.sums_taps):
        grad = grad.split(2, operation.taps.window.out_size)
    chunks = Chunks(operation, card, arranged(operation, given), arranged_output(operation, grad))
    return Planner(_filters(chunks, grads, path, most_own), arranged(operation, grads), deterministic).program()


def _filters(chunks: Chunks, grads: Operands[View], path: str | None, most_own: int) -> Filters:
    """Choose the way to do the work that involves the weights."""
    if not (chunks.operation.product and (any(grads.before_columns) or grads.weight)):
        return Filters(chunks)
    if path != "explicit" and depthwise.suits(chunks, grads):
        return depthwise.DepthwiseFilters(chunks)
    if path in ("explicit", "mma"):
        return products.chosen(chunks)
    tile = fused.fusion_of(chunks, grads)
    return fused.FusedFilters(chunks, tile, grads) if tile else products.chosen(chunks, most_own)


def all_zero(grads: Operands, path: str) -> Program:
    return Program(path, None, [Clear(view.start, view.nbytes) for view in grads if view and view.nbytes], 0)


class Planner:
    def __init__(self, filters: Filters, grads: Operands, deterministic: bool, more_bytes: int = 0) -> None:
        """Plan over the `filters`' chunks of the output's gradient, whose pixels each need `more_bytes` of scratch."""
        chunks = self.chunks = filters.chunks
        operation, card, grad = chunks.operation, chunks.card, chunks.output
        grads = self.grads = grads if chunks.given.input.pixels else grads._replace(input=None)
        self.steps: list[Step] = [*chunks.first_steps]
        self.last_steps: list[Launch] = []
        row_bytes = round_up(operation.filters * grad.item_bytes, VECTOR_BYTES) + filters.pixel_bytes + more_bytes
        row_bytes += operation.taps.total * chunks.corners.cells.total // 8  # so that samples are counted in 32 bits
        self._lay_out(deterministic, (filters.has_columns, any(grads.of_samples) or bool(grads.weight)), row_bytes)
        # Fixed-point sums measure all their terms before they add any, so an item in several chunks is gone through
        # twice. Both times must give the same terms.
        is_cut = len(chunks.cover) > len(chunks.slices())
        self._measures_apart = deterministic and bool(grads.input) and card.select("items are cut", is_cut)
        self._filters = filters.repeatable() if self._measures_apart else filters
        self._rows = RowReader(card, grad, in_rows(grad, VECTOR_BYTES), chunks.chunk_pixels, chunks.scratch)

    def _lay_out(self, deterministic: bool, needs: tuple[bool, bool], row_bytes: int) -> None:
        """Choose how to sum the input's gradient, and cut the chunks to suit. The `needs` are `lay_out`'s first two."""
        chunks, gradient = self.chunks, self.grads.input
        self._spreads = spreading.suits(chunks, self.grads, deterministic)
        if gradient and not (deterministic or self._spreads) and patches.suits(chunks, gradient):
            self._scatter: Scatter | patches.Patches = patches.Patches(chunks, gradient)
            room = *needs, row_bytes + self._scatter.output_bytes, self._scatter.pixel_bytes
            if items := chunks.card.select("whole items", chunks.whole_items(*room), (0, 1)):
                return chunks.lay_out(*room, items)
        self._scatter = scatter = Scatter(chunks, deterministic)
        chunks.lay_out(*needs, row_bytes + scatter.output_bytes * bool(gradient), scatter.pixel_bytes * bool(gradient))

    @property
    def collects(self) -> bool:
        """Return whether the input's gradient is collected in patches, and not scattered."""
        return isinstance(self._scatter, patches.Patches)

    def program(self) -> Program:
        chunks, grads, steps, scatter, filters = self.chunks, self.grads, self.steps, self._scatter, self._filters
        if grads.input:
            scatter.begin(chunks, grads.input)
        steps += filters.begin(grads)
        summed = chunks.operation.filters, chunks.output.dtype, chunks.chunk_pixels
        bias = BiasGradient(chunks.card, *summed, chunks.scratch) if grads.bias else None

        for own in chunks.slices():
            items, image = own[0][0], chunks.image(own[0], steps)
            for number, input_chunk in enumerate(scatter.input_chunks(grads.input[items,]) if grads.input else [None]):
                self._go_through(own, image, Operands(grads.input) if number else grads, bias, input_chunk)
                steps += scatter.finish(input_chunk) if input_chunk else []

        steps += filters.store(grads.weight) if grads.weight else []
        steps += [bias.store(grads.bias)] if bias else []
        steps = bfloat16.for_card(chunks.card, steps + self.last_steps, chunks.scratch)
        return Program(*filters.route, steps, chunks.scratch.nbytes)

    def _go_through(
        self, own: list[Ranges], image: Rows, grads: Operands, bias: BiasGradient | None, fresh: View | None
    ) -> None:
        """Accumulate the `grads` of a slice's chunks, after clearing the sums of the `fresh` input pixels."""
        if self._measures_apart and isinstance(self._scatter, Scatter):
            self._scatter.passes = (1,)
            for chunk in own:
                self._work(chunk, image, Operands(grads.input), None, fresh)
                fresh = None
            self._scatter.passes = (0,)
        for chunk in own:
            self._work(chunk, image, grads, bias, fresh)
            fresh = None

    def _work(self, chunk: Ranges, image: Rows, grads: Operands, bias: BiasGradient | None, fresh: View | None) -> None:
        """Accumulate the `grads` of one output chunk. The sums of `fresh` input pixels are cleared first."""
        chunks, steps, part = self.chunks, self.steps, cut(self.chunks.output, chunk)
        samples, rows = chunks.samples(chunk), self._rows.read(part, steps)
        if bias and grads.bias:
            steps.append(bias.add(rows, part.pixels))
        opened = self._filters.open(Chunk(*samples, rows, image), of_chunk(chunks.operation.taps, grads, chunk))
        steps += opened.steps
        if fresh:
            steps.append(self._scatter.clear(fresh))  # late, so that the zeros stay in L2
        self.sample(chunk, *samples, opened.columns, image, opened.grads)
        if opened.grads.weight:
            steps += self._filters.add_columns(opened.grads.weight)

    def sample(
        self, chunk: Ranges, samples: Samples, pixels: Numbering, columns: Columns, image: Rows, grads: Operands
    ) -> None:
        """Add the steps that scatter and resample one chunk. The `grads` of its samples are the chunk's own."""
        scatter, steps, arguments = self._scatter, self.steps, (samples, pixels, columns)
        if grads.input:
            if isinstance(scatter, Scatter) and self._spreads and any(grads.of_samples):
                return steps.extend(spreading.launch(self.chunks, scatter, *arguments, image, grads))
            if isinstance(scatter, Scatter) and (both := window.launch(self.chunks, scatter, *arguments, image, grads)):
                return steps.extend(both)
            steps += scatter.launch(*arguments)
        if any(grads.of_samples) or grads.weight:
            launch = sums.slopes(self.chunks, *arguments, image, grads)
            writing = bool(grads.weight), self._filters.is_split
            steps.append(launch or self.chunks.resample(*arguments, image, grads, *writing))
