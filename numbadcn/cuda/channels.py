"""How the fused kernel sees an image's channels, and the launch that re-lays an image to match."""

from typing import NamedTuple

from numbadcn._geometry import ceil_div, round_up
from numbadcn.cuda.program import INDEX_LIMIT, Card, Kernel, Launch, View
from numbadcn.cuda.records import CHUNK_BYTES, Divisor, Strided, Units, number_pixels
from numbadcn.cuda.tiling import GATHER_NS

_REST_OF_STEP_NS = 60  # what a warp's step costs beyond its gather, roughly
_MOST_PLANAR_TAPS = 9  # with more, a copy costs less than the narrow loads, unless its slots would be narrow too


class Channels(NamedTuple):
    in_place: bool  # the image is read as it is, with no copy
    unit: int  # channels that share both a weight group and a place to sample
    unit_bytes: int  # with padding
    slot_bytes: int
    planar: bool  # in place, though a pixel's channels are apart

    @classmethod
    def of(cls, image: View, unit: int, corners: int, taps: int) -> "Channels":
        """Take the widest slots that divide a unit or, if it is copied anyway, the cheapest padding."""
        nbytes, in_place = unit * image.item_bytes, image.has_whole_chunks(unit)
        planes = image.dtype == "float32" and image.byte_strides[-1] == 4 and image.byte_strides[1] >= 0
        can = planes and corners == 1 and nbytes % CHUNK_BYTES == 0 and image.longest_step < INDEX_LIMIT
        planar = can and not in_place and (taps <= _MOST_PLANAR_TAPS or nbytes <= 2 * CHUNK_BYTES)
        in_place = in_place or planar
        gather_ns = GATHER_NS[corners]
        slots = [slot for slot in gather_ns if not in_place or nbytes % slot == 0]
        slot_bytes = min(slots, key=lambda slot: round_up(nbytes, slot) * (gather_ns[slot] + _REST_OF_STEP_NS))
        return cls(in_place, unit, round_up(nbytes, slot_bytes), slot_bytes, planar)

    @property
    def units(self) -> Units:
        return Units(self.unit, Divisor.of(self.unit_bytes // CHUNK_BYTES))

    def pieces(self, channels: int) -> int:
        return channels // self.unit * self.unit_bytes // self.slot_bytes

    def pack_image(self, image: View, packed: View, card: Card) -> Launch:
        pixels, chunks = number_pixels(image), packed.byte_strides[-1] // CHUNK_BYTES
        lanes = min(chunks, 2)
        rows = ceil_div(pixels.total, 256 // lanes)
        columns = min(ceil_div(16 * card.multiprocessors, rows), ceil_div(chunks, lanes))
        arguments = Strided.of(image), packed.start, pixels, self.units, chunks, Divisor.of(columns)
        kernel = Kernel("pack_image", (image.dtype, image.placement))
        return Launch(kernel, (rows * columns, 1), (lanes, 256 // lanes), arguments)
