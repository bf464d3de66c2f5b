"""Decides how the fused kernel sees an image's channels, and plans the launches that repack an image to match."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from numbadcn.core.formulas import cached, larger, length, smaller, span
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans.costs import gather_ns
from numbadcn.cuda.records.forward import STEP_BYTES, Row, Units
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor, Strided, number_pixels
from numbadcn.cuda.runtime.program import INDEX_LIMIT, Card, Kernel, Launch, Pointer, Step, View

_REST_OF_STEP_NS = 60  # what a warp's step costs beyond its gather, roughly
_PIECES = range(VECTOR_BYTES, STEP_BYTES + 1, VECTOR_BYTES)  # in bytes
_SLOTS = 128, 64, 32, 16  # in bytes
_MOST_PLANAR_TAPS = 9  # with more, a copy costs less than the narrow loads, unless its slots would be narrow too


@dataclass(unsafe_hash=True, kw_only=True)
class RowsView(View):
    """Describes an image that exists only once it is repacked: each pixel has the channels of a `row` of taps.

    Its strides are those of the image that it is made from. It is never `aligned`, and so never read in place.
    """

    row: Row


@dataclass(unsafe_hash=True)
class RepackedView(View):
    """Describes an image that a later part of the program repacks anyway, so that nothing gains by reading planes."""


class Channels(NamedTuple):
    in_place: bool  # the image is read as it is, with no copy
    unit: int  # channels that share both a weight group and a place to sample
    unit_bytes: int  # with padding
    slot_bytes: int
    planar: bool  # in place, though a pixel's channels are apart
    spare_bytes: int = 0  # in place: of each slot, which a unit does not fill

    @classmethod
    def of(cls, image: View, unit: int, corners: int, taps: int) -> "Channels":
        """Return how the fused kernel reads an image, for samples of so many `corners` at so many `taps`."""
        nbytes, in_place = unit * image.item_bytes, image.has_whole_vectors(unit)
        planes = image.dtype == "float32" and image.byte_strides[-1] == 4 and image.byte_strides[1] >= 0
        planes = planes and not isinstance(image, RepackedView)
        can = planes and corners == 1 and nbytes % VECTOR_BYTES == 0 and image.longest_step < INDEX_LIMIT
        planar = can and not in_place and (taps <= _MOST_PLANAR_TAPS or nbytes <= 2 * VECTOR_BYTES)
        return cls._cheapest(in_place or planar, planar, unit, image.item_bytes, corners)

    @classmethod
    @cached
    def _cheapest(cls, in_place: bool, planar: bool, unit: int, item_bytes: int, corners: int) -> "Channels":
        """Take the cheapest slots. A copy is padded to fill them; in place, they must divide a unit.

        But a deformed sample is so dear that it pays to cut a unit into pieces that leave their slots part empty.
        """
        nbytes, times = unit * item_bytes, {slot: gather_ns(corners, slot) + _REST_OF_STEP_NS for slot in _SLOTS}
        if in_place and corners > 1:
            cuts = [(piece, 1 << (piece - 1).bit_length()) for piece in _PIECES if nbytes % piece == 0]
            piece, slot = min(cuts, key=lambda cut: cut[1] / cut[0] * times[cut[1]])
            return cls(True, piece // item_bytes, slot, slot, False, slot - piece)
        slots = [slot for slot in times if not in_place or nbytes % slot == 0]
        slot_bytes = min(slots, key=lambda slot: round_up(nbytes, slot) * times[slot])
        return cls(in_place, unit, round_up(nbytes, slot_bytes), slot_bytes, planar)

    @property
    def units(self) -> Units:
        return Units(self.unit, Divisor.of(self.unit_bytes // VECTOR_BYTES))

    def pieces(self, channels: int) -> int:
        return channels // self.unit * self.unit_bytes // self.slot_bytes

    def pack_image(self, image: View, packed: View, card: Card) -> Launch:
        pixels, vectors = number_pixels(image), packed.byte_strides[-1] // VECTOR_BYTES
        if isinstance(image, RowsView):
            given = Strided.of(image), packed.start, pixels, image.row, Divisor.of(vectors)
            grid = ceil_div(pixels.total * vectors, 256), 1
            return Launch(Kernel("fused.pack_rows", (image.dtype,)), grid, (256, 1), given)
        lanes = min(vectors, 2)
        rows = ceil_div(pixels.total, 256 // lanes)
        columns = smaller(ceil_div(16 * card.multiprocessors, rows), ceil_div(vectors, lanes))
        is_padded = self.unit * image.item_bytes != self.unit_bytes
        units = self.units if is_padded else Units(image.shape[1], Divisor.of(vectors))  # so that like copies are equal
        arguments = Strided.of(image), packed.start, pixels, units, vectors, Divisor.of(columns)
        kernel = Kernel("fused.pack_image", (image.dtype, image.placement))
        return Launch(kernel, (rows * columns, 1), (lanes, 256 // lanes), arguments)


class Slices:
    """Cuts a batch into slices, so that a slice's copy fits in `room` bytes and its indices fit 32 bits.

    A kernel counts to `item_indices` for each item. One item's copy may also take as much as the item does.
    """

    def __init__(self, channels: Channels, image: View, item_indices: int, room: int) -> None:
        self._channels, self._image, batch = channels, image, image.shape[0]
        item_bytes = longest_step = 0
        if not channels.in_place:
            padded = channels.pieces(image.shape[1]) * channels.slot_bytes // image.item_bytes
            self._copy = Spec.dense((1, padded, *image.shape[2:]), image.dtype, channels_last=True)
            item_bytes = self._copy.nbytes
            longest_step = View.of(image.start, self._copy).longest_step if item_bytes else 0
        item_indices = max(item_indices, item_bytes // VECTOR_BYTES)
        self.fit = max(item_indices, longest_step) <= INDEX_LIMIT and room >= max(item_bytes - image.nbytes // batch, 0)
        self._items = larger(
            smaller(batch, INDEX_LIMIT // item_indices, room // item_bytes if item_bytes else batch), 1
        )
        self.copy_bytes = self._items * item_bytes

    def read(self, copy_at: Pointer, card: Card, steps: list[Step]) -> Iterator[tuple[range, View]]:
        """Yield each slice's items and channels-last image. Any launch that copies the image is added to `steps`."""
        batch = self._image.shape[0]
        for items in (span(first, min(first + self._items, batch)) for first in span(0, batch, self._items)):
            readable = given = self._image if length(items) == batch else self._image[items,]
            if not self._channels.in_place:
                readable = View(copy_at, given.shape, self._copy.byte_strides, given.dtype)
            if self.copy_bytes:
                steps.append(self._channels.pack_image(given, readable, card))
            yield items, readable
