"""Defines what the general sampler's plans and kernels share: configuration, and then run-time arguments."""

from typing import NamedTuple

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.records.forward import STEP_BYTES
from numbadcn.cuda.records.indexing import Divisor, Moves, Parameter, Strided, Triple
from numbadcn.cuda.runtime.program import Address, Int32
from numbadcn.sampling.corners import Cells
from numbadcn.sampling.rules import Rule

THREADS = 256
SUM_LANES, SUM_ROWS = 8, 64  # a block of `sum_rows`
_PIXEL_RUN = 16  # adjacent pixels whose offsets the scatter reads together
TAP_RUN = 4  # in attention: adjacent taps that are read together, as a level has so many as a rule
TILE_PIXELS = 64  # that `resample_fused` multiplies at once
RECORD_BYTES = 32  # of a sample that is sorted with its whole chunk
ENTRY_BYTES = 16  # of a sample in a patch's list
PATCH_BYTES = 16 * 64 * 4  # of the sums of a collecting warp
CARRY_BYTES = 16  # of a partial sum, with the address that it came from
COUNT_BYTES = 256  # from one list's count of carries to the next, so that other slices of L2 serve them
STRETCH = 512  # entries of a long list that one warp sums
WINDOW_SIDE, WINDOW_THREADS = 32, 512  # of `resample_window`. The side is in pixels
WINDOW_BYTES = WINDOW_SIDE**2 * 32 * 4 + 128  # its sums, and room to align them
SQUARE_SIDE = 8  # of the pixels that a block of `spread_taps` takes
SLAB_BYTES = 16**2 * 8 * 2  # there: of the weights with which eight pixels reach those of their window
_SHARED_BYTES = 43 * 2**10  # of a scattering block's samples, in shared memory


class Corners(NamedTuple):
    """Says how samples are placed. A cell has a corner for each choice of low or high along the `moved` axes."""

    dtype: str
    placement: str
    rule: Rule  # this and the next two are as in `Taps`
    moved: tuple[int, ...]
    order: tuple[int, ...]
    axes: int  # 2 for images, 3 for volumes
    offset_dtype: str | None
    mask_dtype: str | None
    sigmoid: bool  # the mask still needs one
    splits: bool  # the offsets are points in float64, and the sums are narrower
    shift: float | None  # that of any `Levels`

    @property
    def in_levels(self) -> bool:
        return self.shift is not None

    @property
    def is_image(self) -> bool:
        """Return whether cells are squares, in images of one size."""
        return self.axes == 2 and self.total == 4 and self.placement == "strided" and not self.in_levels

    @property
    def runs(self) -> tuple[int, int]:
        """Return how many pixels, at how many taps, the scatter takes in turn. In attention, they fill a block."""
        return (self.most_samples // TAP_RUN, TAP_RUN) if self.in_levels else (_PIXEL_RUN, 1)

    @property
    def cells(self) -> Cells:
        return Cells.of_pairs(self.rule, self.moved)

    @property
    def slope_words(self) -> int:
        """Return the length of an array for a sample's value and its slopes, by the offsets and by any parameter."""
        return 1 + 3 * len(self.rule.variables)

    @property
    def step_words(self) -> int:
        """Return the length of a cell's `steps`."""
        return 3 if self.rule.remaps else 1

    @property
    def total(self) -> int:
        return 2 ** len(self.moved)

    @property
    def is_one_quad(self) -> bool:
        return self.total == 4 and self.cells.total == 1

    @property
    def most_samples(self) -> int:
        """Return the number of samples that a scattering block can hold."""
        fit = _SHARED_BYTES // (14 + 4 * self.step_words + self.total * ITEM_BYTES[sum_type(self.dtype)])
        return fit // 128 * 128


class Accumulation(NamedTuple):
    """Says how the input's gradient is summed in memory.

    Floats are added in whatever order they come. Fixed-point `limbs` are integers, whose sum has no order.
    """

    dtype: str  # of the terms
    width: int  # the adjacent channels that a thread adds
    whole: bool  # one instruction adds them all; otherwise they lie apart, so that a warp's atomics are adjacent
    limbs: int
    partial: bool = False  # the sums are of some of the pixels only

    @property
    def item_bytes(self) -> int:
        return 8 if self.limbs else ITEM_BYTES[self.dtype]

    @property
    def channel_bytes(self) -> int:
        """Return the bytes of one sum, with its exponent if it is in fixed point."""
        return 8 * self.limbs + 4 if self.limbs else self.item_bytes


class Fusion(NamedTuple):
    """Describes the tile of `resample_fused`: 64 pixels by a step of the depth by all the filters."""

    filters: int  # rounded up to a multiple of 64
    slots: int  # in a step: the runs of channels that have a sample each, 1, 2 or 4
    reads: bool  # the weights, for the columns' gradient
    is_split: bool  # float32 is multiplied as a high and a low bfloat16 part
    fetches_both: bool  # of a quad's rows at once, which takes more registers

    @property
    def entries(self) -> int:
        """Return the number of the columns' entries in a step."""
        return STEP_BYTES // (4 if self.is_split else 2)

    @property
    def is_narrow(self) -> bool:
        """Return whether an offset group is two vectors wide, so that the kernel itself stores the slopes."""
        return self.slots == 4

    @property
    def round_tiles(self) -> int:
        """Return for how many tiles a quad finds its samples at once."""
        return 2 if self.slots == 1 else 1

    @property
    def grad_bytes(self) -> int:
        return STEP_BYTES * self.filters * (1 + self.is_split)

    @property
    def shared_bytes(self) -> int:
        """Return the bytes of two tiles of the output's gradient, the columns, any weights, and room to align them."""
        return 2 * self.grad_bytes + STEP_BYTES * (TILE_PIXELS + self.reads * self.filters) + 1024


class Samples(NamedTuple):
    """Holds `Taps`, with their operands, for a chunk of the output."""

    offset: Moves
    mask: Moves
    parameter: Parameter
    table: Address  # of a ragged input; or each tap's level, from `index_levels`
    order: Address  # from there too: the order in which to take the queries, or 0
    size: Triple
    out_size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
    taps: Divisor
    middle: Divisor  # the kernel's sides, in the order that taps are numbered
    fastest: Divisor
    groups: Divisor
    group_channels: Int32
    skipped_tap: Int32
    centre: Triple
    scale_bits: int  # in the type of the sums


class Bins(NamedTuple):
    """Holds `Boxes`, with their operands. A `Triple` has the items, or the classes, as its z."""

    rois: Strided  # a box is an item, and its five numbers are channels
    offset: Strided  # starts at 0 if there is none
    pooled: Strided  # the output, or its gradient
    size: Triple  # of the input
    bins: Triple
    parts: Triple
    maps: Triple  # of an output channel. Its z is their product
    tasks: Int32  # the parts of all classes of all boxes
    channels: Int32  # of a class, in the output
    samples: Int32
    spatial_scale_bits: int  # of a float64, as is the next
    offset_scale_bits: int


class Columns(NamedTuple):
    """Describes columns with a row for each pixel of a chunk. A row has each bundle's taps, and each tap's channels."""

    start: Address
    pitch: Int32  # in elements
    tap_pitch: Int32  # 0 where all taps share their entries
    bundle_channels: Divisor
    bundle_depth: Int32


class Rows(NamedTuple):
    """Describes an array with each pixel's channels adjacent, and pixels evenly spaced."""

    start: Address
    pixel_bytes: Int32


class Carries(NamedTuple):
    """Lists the partial sums that have been moved out of the `Totals`, so that no running sum gets long.

    There are several lists, as one counter hands out only about 200 million places a second.
    """

    counts: Address = 0  # of each list, `COUNT_BYTES` apart
    start: Address = 0
    lists: Int32 = 1  # a power of two
    capacity: Int32 = 0  # of each list; 0 where no sum can get long
    period_bits: Int32 = 1  # one addition in 2**period_bits carries


class Totals(NamedTuple):
    """Describes the input's gradient while it is summed: a row for each pixel."""

    start: Address
    first: Int32  # this and `pixels` give the chunk of the input that has sums
    pixels: Int32
    pixel_bytes: Int32
    apart_bytes: Int32  # between a thread's channels, unless they are added whole
    limb_bits: Int32  # of a fixed-point term, so that no sum of them overflows
    measures: Int32 = 0  # this pass finds the fixed-point sums' scales, and adds nothing
    carries: Carries = Carries()


class Order(NamedTuple):
    """Describes a chunk's samples, sorted by cell. Each offset group has its bins' counts, their total, and records."""

    counts: Address
    bins: Int32
    records: Address
    capacity: Int32  # in records


class Lists(NamedTuple):
    """Lists the samples of each patch: 4x4 pixels of an offset group, with a slice's pixels in rows of some `width`."""

    order: Order  # of one group. Patch p has bin 2 * p + 1, so its list ends up between counts 2 * p and 2 * p + 1
    owners: Address  # the patch of each stretch's first entry
    sums: Address  # of each stretch
    pixels: Int32
    width: Divisor
    across: Divisor  # the patches in a row


class Slopes(NamedTuple):
    """Says where the gradients of the offsets, the mask and the parameter go. One that is not asked for starts at 0."""

    offset: Moves
    mask: Moves
    parameter: Parameter


class Fusing(NamedTuple):
    """Holds the arrays of `resample_fused`, besides the image and the columns, and how it shares out its work."""

    grad: Rows  # of the output; if it is split, a row has the low parts and then the high ones
    weights: Address  # (filters, depth)
    sums: Address  # (parts, filters, depth): the weights' gradient, in float32
    dots: Address  # (slots, pixels, corners): each corner times the columns' gradient, in float32
    filters: Int32
    depth: Int32
    steps: Divisor  # of the depth: the blocks of a part
    part_pixels: Int32
    adds: Int32  # to the sums of an earlier chunk


class Filtering(NamedTuple):
    """Holds the arrays of `resample_depthwise`, besides the image and the columns, and how it shares out its work."""

    grad: Rows  # of the output
    weights: Address  # (taps, channels)
    sums: Address  # (parts, taps, channels): the weights' gradient, in float32; or 0 if it is not to be added to
    tasks: Divisor  # the warps of a part: one for each tap of each offset group
    parts: Int32
    part_pixels: Int32
    adds: Int32  # to the sums of an earlier chunk
    writes: Int32  # the columns' gradient


class Shares(NamedTuple):
    """Says how `scatter` shares out its work."""

    held: int  # samples, of a block
    lane_bits: int  # a team has 2**lane_bits lanes
    slices: Divisor  # of an offset group's channels, each with its own blocks


class Collecting(NamedTuple):
    """Says how `collect` shares out its work."""

    takes_stretches: Int32
    patches: Int32
    groups: Divisor
    group_channels: Int32
    slices: Divisor  # of those, each with its own warps


class Tiles(NamedTuple):
    """Says how `resample_window` shares out its work. A block takes `rows` of a strip, and a set of 32 channels."""

    rows: Int32
    parts: Divisor  # of a strip
    strips: Divisor  # of an item
    sets: Divisor
    limit_bits: Int32  # of a term, so that no sum of a tile's overflows


class Squares(NamedTuple):
    """Says how `spread_taps` shares out its work. Its blocks count through the groups, these, and the items."""

    across: Divisor
    down: Divisor


class Teams(NamedTuple):
    """Divides a warp's lanes into teams, which share a sample's channels. Each takes `iterations` samples."""

    iterations: Int32
    task_bits: Int32  # a warp takes 2**task_bits pairs of tap and offset group, at as many pixels as fit
    task_sets: Int32
    run_warps: Divisor  # that share a run of pixels, and so its sets of tasks


class GroupSets(NamedTuple):
    """Says how `aggregate` shares out its work. A block takes one set of offset groups."""

    groups: Divisor  # in a set
    total: Divisor
    teams: Int32  # of a block, for each group
    iterations: Int32  # of a team, each on other pixels
