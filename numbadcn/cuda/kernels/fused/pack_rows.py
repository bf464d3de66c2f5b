"""Repacks a half-precision image of few channels, so that each pixel holds a whole row of a window's taps."""

from numba import cuda, int32, uint32

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import divide, is_below, pixel_address
from numbadcn.cuda.kernels.samplers.placement import locate_strided
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def build(dtype: str) -> Function:
    load_bits = elements.load_bits(dtype)

    @device
    def entry_of(image: Value, row: Value, row_at: Value, left: Value, number: Value) -> Value:
        """Return an entry's bits. Padding reads zeros, as loads overlap only if no branch is between them."""
        tap, channel = divide(int32(number), row.channels)
        x = int32(left + tap * row.dilation)
        exists = is_below(x, row.width) & (tap < row.taps)
        return load_bits(row_at + x * image.x + channel * image.channel if exists else ptx.zeros())

    def pack_rows(image: Value, packed: Value, pixels: Value, row: Value, vectors: Value) -> None:
        """Repack `image` into `packed`. A thread fills one of a pixel's `vectors`."""
        index = int32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
        number, vector = divide(index, vectors)
        if number >= pixels.total:
            return
        item, z, y, x = locate_strided(pixels, number)
        row_at, left = pixel_address(image, (item, z, y, int32(0))), int32(x * row.stride - row.padding)
        words = cuda.local.array(4, uint32)
        for word in range(4):
            first = 8 * vector + 2 * word
            words[word] = (
                entry_of(image, row, row_at, left, first) | entry_of(image, row, row_at, left, first + 1) << 16
            )
        ptx.store_vector(packed + index * VECTOR_BYTES, (words[0], words[1], words[2], words[3]))

    return pack_rows
