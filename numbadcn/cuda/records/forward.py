"""Defines the forward kernels' configuration, and then their arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numbadcn.core.geometry import round_up
from numbadcn.cuda.records.indexing import Divisor, Moves, Parameter, Strided, Triple
from numbadcn.cuda.runtime.program import Address, Int32, PhasedView, View
from numbadcn.sampling.graph import Graph
from numbadcn.sampling.rules import Rule

STEP_BYTES = 128  # of each column, multiplied in one step: eight vectors
EXCHANGE_PITCH = 36 * 4  # a pixel's run of 32 sums, padded so that neighbours fall in other banks
FRAGMENT = 8  # the filters that a thread finishes together
STAGED_SLOT_BYTES = 256  # the widest slot, and so the length of the zeros that outside samples read


class Tile(NamedTuple):
    """Gives the shape of the fused kernel's work. A block multiplies `pixels` by `filters`."""

    instruction: str  # "wgmma" or "mma"
    dtype: str
    split: bool  # float32 as a high and a low part, for float32's accuracy
    warps: int
    filters: int
    stages: int  # steps of weights held in shared memory
    blocks: int  # that share a multiprocessor
    lead: bool  # samples are fetched a step early, which takes 16 registers for each corner
    sm_75: bool = False  # which has no asynchronous copies, and multiplies half as much depth at once

    @property
    def pixels(self) -> int:
        return 16 * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def plane_bytes(self) -> int:
        return self.filters * STEP_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.plane_bytes * (2 if self.split else 1)

    @property
    def stages_bytes(self) -> int:
        """Return the bytes of the stages, whose memory afterwards serves to exchange sums."""
        return max(self.stages * self.stage_bytes, self.pixels * EXCHANGE_PITCH)

    @property
    def ring_bytes(self) -> int:
        """Return the bytes of the stages, with a barrier and a counter for each."""
        return self.stages_bytes + 16 * self.stages

    @property
    def shared_bytes(self) -> int:
        """Return the bytes of the ring, the bias and scale, and room to align them to 1024 bytes."""
        return self.ring_bytes + 8 * self.filters + 1024


class Sampler(NamedTuple):
    """Names a sampler: `build(dtype, sampler)` in the module `kernels.<name>`."""

    name: str
    config: tuple[Any, ...]
    slot_bytes: int  # the channels that one sample stands for: 16 to 128 in the fused kernel
    planar: bool = False  # float32 channels are read one by one from where they lie
    spare_bytes: int = 0  # of a slot, past its piece. Those lanes read the piece's last vector, and meet zero weights


class Deforming(NamedTuple):
    """Configures a sampler whose taps have offsets."""

    rule: Rule
    kind: str  # "image", "volume" or "ragged"
    moved: tuple[int, ...]
    offset_dtype: str
    mask_dtype: str | None
    sigmoid: bool  # the mask still needs one
    points: bool  # as in `Taps`
    splits: bool  # the points are in float64, and the sums are narrower


class Sampling(NamedTuple):
    """Describes an operation's sampler, as planning sees it."""

    name: str
    config: tuple[Any, ...]
    channels: int  # that are sampled at one place
    corners: int  # the pixels that a sample blends, as it loads them: 1, 4 or 8, and 16 or more for a wide rule
    # Its argument, for some items of the batch, their channels-last image and the pieces in a pixel.
    source: Callable[[range, View, int], Any]

    def sampler(self, slot_bytes: int, planar: bool = False, spare_bytes: int = 0) -> Sampler:
        return Sampler(self.name, self.config, slot_bytes, planar, spare_bytes)


class Finish(NamedTuple):
    dtype: str
    bias_dtype: str | None
    scaled: bool
    dense: bool  # every fragment of filters is whole, contiguous and aligned
    planar: bool  # a channel's pixels are adjacent instead
    placement: str
    fast_clamp: bool  # sums are float32, on sm_80 or later
    function: Graph | None = None  # as in `Product`

    @property
    def has_residual(self) -> bool:
        return bool(self.function and len(self.function.arguments) > 1)


class Phases(NamedTuple):
    """Counts a group's filters, padded to whole fragments, once for each merged phase of a transposed convolution."""

    total: Int32
    filters: Divisor
    along_y: Divisor
    along_x: Divisor

    @classmethod
    def of(cls, output: View, group_filters: int) -> "Phases":
        merged = output.merged if isinstance(output, PhasedView) else (1, 1, 1)
        return cls(math.prod(merged), *map(Divisor.of, (round_up(group_filters, FRAGMENT), *merged[1:])))


class Phased(NamedTuple):
    """Describes a transposed convolution's output. Pixel i of phase j is at `first + i * stride + j * dilation`."""

    items: Strided
    phases: Phases
    first: Triple
    stride: Triple
    dilation: Triple
    size: Triple

    @classmethod
    def of(cls, view: PhasedView, group_filters: int) -> "Phased":
        (_, window, *_, output), first = view.whole, [side.start for side in view.outputs]
        skipped = sum(at * step for at, step in zip(first, output.byte_strides[2:], strict=True))
        items = Strided.of(output)._replace(start=view.start + -skipped)
        geometry = map(Triple.of, (first, window.stride, window.dilation, window.size))
        return cls(items, Phases.of(view, group_filters), *geometry)


class Depth(NamedTuple):
    """Gives the order of a column's entries.

    A weight group's channels are cut into pieces, and a slot is one piece at one tap. Slots run
    through the pieces of a cache line, then the taps, then the next line: taps share lines in L1.
    """

    slots: Int32
    line_pieces: Divisor
    taps: Divisor
    kernel_height: Divisor
    kernel_width: Divisor
    group_pieces: Int32

    @classmethod
    def of(cls, kernel: Sequence[int], group_pieces: int, line_pieces: int) -> "Depth":
        line, taps, height, width = map(Divisor.of, (line_pieces, math.prod(kernel), *kernel[-2:]))
        return cls(group_pieces * taps.value, line, taps, height, width, group_pieces)


class Units(NamedTuple):
    """Describes the units of channels that no group's boundary cuts. Each unit is padded to whole vectors."""

    channels: Int32
    vectors: Divisor


class Row(NamedTuple):
    """Describes a window along x, whose taps' channels are to be joined."""

    channels: Divisor
    taps: Int32
    width: Int32  # of the image
    stride: Int32
    padding: Int32
    dilation: Int32


class Panels(NamedTuple):
    """Describes the packed weights: each panel (a tile of one group's filters) has one stage for each step."""

    start: Address
    total: Divisor
    per_group: Divisor
    steps: Int32
    block_steps: Int32  # fewer than `steps` when blocks share a sum


class PackShape(NamedTuple):
    row_vectors: Divisor  # of one filter, over all steps
    slot_vectors: Divisor
    tile_filters: Divisor
    group_filters: Int32
    group_bytes: int  # from one group's weights to the next
    phases: Phases
    phase_bytes: tuple[int, ...]


class PlanarSource(NamedTuple):
    """Says what the planar sampler reads."""

    image: Strided
    offset: Moves
    mask: Moves
    parameter: Parameter
    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple


class PlanarShares(NamedTuple):
    """Says how the threads of `planar_im2col` share the work."""

    group_channels: Int32
    run_channels: Int32  # of each offset group, that one thread takes
    runs: Divisor
    share: Int32  # of a pixel's samples, that one thread takes
    column_channel_bytes: int  # from one channel to the next in the columns


class DirectFilters(NamedTuple):
    """Describes the direct path's weights: a row of all filters for each of a group's channels, and each tap."""

    start: Address
    item_bytes: Int32
    row_bytes: int
    group_filters: Divisor
    group_channels: Int32
    kernel: Triple


class Output(NamedTuple):
    array: Strided | Phased
    group_filters: Int32
    bias: Address
    bias_stride: int
    scale_bytes: int  # from a filter's bias to its scale
    clamps: Int32  # whether `low` and `high` apply
    low: float
    high: float
    origin: Address  # of the whole output, and of a residual that has its strides
    residual: Address


class Sums(NamedTuple):
    """Describes unfinished sums, in `parts` that add up. Strides are in bytes."""

    start: Address
    parts: Int32
    part: int
    pixel: int
    filter: int


class GridSource(NamedTuple):
    """Says what the grid sampler reads."""

    image: Address
    item_bytes: int
    channel_bytes: Int32
    step_bytes: Triple
    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple


class Pool(NamedTuple):
    """Describes a pooling window. Pixels from `low` up to `high` count towards a mean, unless there is a `divisor`."""

    size: Triple
    kernel: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
    low: Triple
    high: Triple
    divisor: int


class Stride(NamedTuple):
    """Describes an axis of the arrays of an elementwise function. The output's stride is first."""

    side: Divisor
    step_bytes: tuple[int, ...]


class RaggedSource(NamedTuple):
    """Says what the ragged sampler reads: Paddle's layout, or a copy with each pixel's channels together."""

    image: Address
    table: Address
    earlier_bytes: int  # for each pixel of the earlier items
    pixel_bytes: Int32
    stride: Triple
    padding: Triple
    dilation: Triple


class DeformedSource(NamedTuple):
    """Says what the deformed sampler reads. The image is channels-last."""

    image: Address
    item_bytes: int
    step_bytes: Triple
    table: Address  # of a ragged batch
    offset: Moves
    mask: Moves
    parameter: Parameter
    offset_group_pieces: Divisor
    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
