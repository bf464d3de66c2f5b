"""Plans the gradients of any convolution, a chunk of the output at a time, in one buffer of columns:

1. cuBLAS multiplies the output's gradient by the weights, which gives the columns' gradient.
2. `scatter` adds that to the input's gradient.
3. `resample` reduces it to the offsets' and the mask's gradients, and overwrites it with the columns.
4. cuBLAS multiplies those by the output's gradient, and adds the result to the weight's gradient.

Half precision has faster ways. On Hopper, `resample_fused` does steps 1, 3 and 4 at once. `patches` does step 2 for
wide groups, and `window` does steps 2 and 3 for narrow ones. For a depthwise layer, in float32 too,
`resample_depthwise` does steps 1, 3 and 4.
With no weights, the output's gradient is that of the columns, and only the middle steps are left. `dot_taps` then
does step 3, where it can.
"""

from numbadcn.core.geometry import round_up
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import bfloat16, sums
from numbadcn.cuda.plans.backward import depthwise, fused, patches, window
from numbadcn.cuda.plans.backward.depthwise import DepthwiseFilters
from numbadcn.cuda.plans.backward.filters import BiasGradient, Filters, is_split
from numbadcn.cuda.plans.backward.scatter import Scatter
from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.plans.layout import RowReader, arranged, arranged_output, as_offsets, cut, in_rows, of_chunk
from numbadcn.cuda.records.backward import Columns, Fusion, Rows, Samples
from numbadcn.cuda.records.indexing import VECTOR_BYTES
from numbadcn.cuda.runtime.program import FIRST_WRITTEN, Card, Clear, Launch, Matmul, Program, View, operand_views
from numbadcn.problems import Backward, Operands, Operation
from numbadcn.problems.parts import Ranges


def plan(problem: Backward, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    """Return the program for a backward `problem`. A `path` can only rule out the fused and depthwise kernels."""
    given, grads = operand_views(specs), operand_views(problem.outputs, FIRST_WRITTEN)
    given = given._replace(input=grads.input) if problem.is_adjoint else given
    return over_views(problem.operation, card, given, grads, problem.deterministic, path)


def over_views(
    operation: Operation,
    card: Card,
    given: Operands[View],
    grads: Operands[View],
    deterministic: bool = False,
    path: str | None = None,
) -> Program:
    grad = given.grad
    if not (grad.nbytes and operation.channels and any(grads)):
        return all_zero(grads, "explicit")
    given, grads = as_offsets(operation.taps, given), as_offsets(operation.taps, grads)
    if not (operation.product or operation.sums_taps):
        grad = grad.split(2, operation.taps.window.out_size)
    chunks = Chunks(operation, card, arranged(operation, given), arranged_output(operation, grad))
    tile = None if path in ("explicit", "mma") else fused.fusion_of(chunks, grads)
    is_direct = path != "explicit" and depthwise.suits(chunks, grads)
    planner = Planner(chunks, arranged(operation, grads), deterministic, tile=tile, is_direct=is_direct)
    return planner.program("explicit")


def all_zero(grads: Operands, path: str) -> Program:
    return Program(path, None, [Clear(view.start, view.nbytes) for view in grads if view and view.nbytes], 0)


class Planner:
    def __init__(
        self,
        chunks: Chunks,
        grads: Operands,
        deterministic: bool,
        more_bytes: int = 0,
        tile: Fusion | None = None,
        is_direct: bool = False,
    ) -> None:
        """Plan over `chunks` of the output's gradient, each of whose pixels needs `more_bytes` of scratch.

        With a `tile` the plan takes `resample_fused`, and if it `is_direct`, `resample_depthwise`.
        """
        operation, card, grad = chunks.operation, chunks.card, chunks.output
        self.chunks, self.grads = chunks, (grads := grads if chunks.given.input.pixels else grads._replace(input=None))
        self.steps: list[Launch | Matmul | Clear] = [*chunks.first_steps]
        self.last_steps: list[Launch] = []
        if is_direct:  # it has no matrices to keep apart
            chunks.bundles, chunks.unit = 1, operation.group_channels
        self._split = not is_direct and is_split(operation, card, grad.dtype, chunks.bundles, grad.pixels)
        multiplies = bool(operation.product and (any(grads.before_columns) or grads.weight))
        row_bytes = round_up(operation.filters * grad.item_bytes, VECTOR_BYTES) * (1 + 2 * self._split) + more_bytes
        row_bytes += operation.taps.total * chunks.corners.cells.total // 8  # so that samples are counted in 32 bits
        row_bytes += fused.pixel_bytes(chunks, tile) if tile else 0
        resamples = any(grads.of_samples) or bool(grads.weight)
        self._lay_out(deterministic, (bool(grads.input) if tile else multiplies, resamples), row_bytes)
        # Fixed-point sums measure all their terms before they add any, so an item in several chunks is gone through
        # twice. Both times must give the same terms, which the fused kernel and cuBLAS would not.
        is_cut = len(chunks.cover) > len(chunks.slices())
        self._measures_apart = deterministic and bool(grads.input) and card.select("items are cut", is_cut)
        tile = None if self._measures_apart else tile
        self._rows = RowReader(card, grad, in_rows(grad, VECTOR_BYTES), chunks.chunk_pixels, chunks.scratch)
        self._filters: Filters | DepthwiseFilters | None = fused.FusedFilters(chunks, tile) if tile else None
        if is_direct:
            self._filters = DepthwiseFilters(chunks)
        elif multiplies and not tile:
            self._filters = Filters(operation, chunks.bundles, grad.dtype, self._split, chunks.columns, chunks.scratch)

    def _lay_out(self, deterministic: bool, needs: tuple[bool, bool], row_bytes: int) -> None:
        """Choose how to sum the input's gradient, and cut the chunks to suit. The `needs` are `lay_out`'s first two."""
        chunks, gradient = self.chunks, self.grads.input
        if gradient and not deterministic and patches.suits(chunks, gradient):
            self._scatter: Scatter | patches.Patches = patches.Patches(chunks, gradient)
            room = *needs, row_bytes + self._scatter.output_bytes, self._scatter.pixel_bytes
            if items := chunks.card.select("whole items", chunks.whole_items(*room), (0, 1)):
                return chunks.lay_out(*room, items)
        self._scatter = scatter = Scatter(chunks, deterministic)
        chunks.lay_out(*needs, row_bytes + scatter.output_bytes * bool(gradient), scatter.pixel_bytes * bool(gradient))

    def program(self, path: str) -> Program:
        """Return the program, which reports the given `path` if it takes cuBLAS's products."""
        chunks, grads, steps, scatter, filters = self.chunks, self.grads, self.steps, self._scatter, self._filters
        if grads.input:
            scatter.begin(chunks, grads.input)
        if filters and (any(grads.before_columns) or isinstance(filters, DepthwiseFilters)):
            steps += filters.read(chunks.given.weight)
        summed = chunks.operation.filters, chunks.output.dtype, chunks.chunk_pixels
        bias = BiasGradient(chunks.card, *summed, chunks.scratch) if grads.bias else None

        for own in chunks.slices():
            items, image = own[0][0], chunks.image(own[0], steps)
            for number, input_chunk in enumerate(scatter.input_chunks(grads.input[items,]) if grads.input else [None]):
                self._go_through(own, image, Operands(grads.input) if number else grads, bias, input_chunk)
                steps += scatter.finish(input_chunk) if input_chunk else []

        steps += filters.store(grads.weight) if filters and grads.weight else []
        steps += [bias.store(grads.bias)] if bias else []
        steps = bfloat16.for_card(chunks.card, steps + self.last_steps, chunks.scratch)
        path = "direct" if isinstance(filters, DepthwiseFilters) else path
        path, instruction = ("fused", "wgmma") if isinstance(filters, fused.FusedFilters) else (path, None)
        return Program(path, instruction, steps, chunks.scratch.nbytes)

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
        chunks, steps, filters, part = self.chunks, self.steps, self._filters, cut(self.chunks.output, chunk)
        rows, columns = self._rows.read(part, steps), chunks.columns
        if bias and grads.bias:
            steps.append(bias.add(rows, part.pixels))
        samples, grads = chunks.samples(chunk), of_chunk(chunks.operation.taps, grads, chunk)
        if isinstance(filters, DepthwiseFilters) or (isinstance(filters, fused.FusedFilters) and grads.weight):
            steps += filters.resample(*samples, rows, image, grads)
            grads = Operands(grads.input)
        elif filters:
            steps += filters.take(rows, part.pixels)
            steps += filters.grad_columns() if any(grads.before_columns) else []
        else:
            columns = columns._replace(start=rows.start, pitch=rows.pixel_bytes // part.item_bytes)
        if fresh:
            steps.append(self._scatter.clear(fresh))  # late, so that the zeros stay in L2
        self.sample(chunk, *samples, columns, image, grads)
        if isinstance(filters, Filters) and grads.weight:
            steps += filters.grad_weights(chunks.card, grads.weight, len(chunks.cover))

    def sample(
        self, chunk: Ranges, samples: Samples, pixels: Numbering, columns: Columns, image: Rows, grads: Operands
    ) -> None:
        """Add the steps that scatter and resample one chunk. The `grads` of its samples are the chunk's own."""
        scatter, steps, arguments = self._scatter, self.steps, (samples, pixels, columns)
        if grads.input:
            if isinstance(scatter, Scatter) and (both := window.launch(self.chunks, scatter, *arguments, image, grads)):
                return steps.extend(both)
            steps += scatter.launch(*arguments)
        if any(grads.of_samples) or grads.weight:
            launch = sums.slopes(self.chunks, *arguments, image, grads)
            steps.append(launch or self.chunks.resample(*arguments, image, grads, bool(grads.weight), self._split))
