"""Re-lays an image of any strides as channels-last, with each unit of channels padded to whole chunks."""

from numba import cuda, int32, uint32

from numbadcn._problem import ITEM_BYTES
from numbadcn.cuda.kernels.fused.pack_weights import chunk_reader
from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.records.indexing import CHUNK_BYTES


def build(dtype: str, placement: str) -> Function:
    locate, place, _, _ = PLACEMENTS[placement]
    read, chunk_channels = chunk_reader(dtype, dtype), CHUNK_BYTES // ITEM_BYTES[dtype]

    def pack_image(image: Value, packed: Value, pixels: Value, units: Value, chunks: Value, columns: Value) -> None:
        """A block moves `blockDim.y` pixels by a run of chunks; `columns` of them span a pixel.

        With two lanes on a pixel, a warp both reads and writes whole 32-byte sectors.
        """
        row, column = divide(cuda.blockIdx.x, columns)
        number = int32(row * cuda.blockDim.y + cuda.threadIdx.y)
        if number >= pixels.total:
            return
        source, step = place(image, locate(pixels, number))
        words = cuda.local.array(4, uint32)
        for chunk in range(column * cuda.blockDim.x + cuda.threadIdx.x, chunks, columns.value * cuda.blockDim.x):
            unit, unit_chunk = divide(int32(chunk), units.chunks)
            skipped = int32(unit_chunk * chunk_channels)
            read(words, source + (unit * units.channels + skipped) * step, step, units.channels - skipped)
            ptx.store_chunk(packed + (number * chunks + chunk) * CHUNK_BYTES, (words[0], words[1], words[2], words[3]))

    return pack_image
