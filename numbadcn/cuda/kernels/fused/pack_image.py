"""Repacks an image of any strides as channels-last, with each unit of channels padded to whole vectors."""

from numba import cuda, int32, uint32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.fused.pack_weights import vector_reader
from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def build(dtype: str, placement: str) -> Function:
    locate, place, _, _ = PLACEMENTS[placement]
    read, vector_channels = vector_reader(dtype, dtype), VECTOR_BYTES // ITEM_BYTES[dtype]

    def pack_image(image: Value, packed: Value, pixels: Value, units: Value, vectors: Value, columns: Value) -> None:
        """Repack `image` into `packed`.

        A block moves `blockDim.y` pixels by a run of vectors; `columns` of them span a pixel. With two lanes on a
        pixel, a warp both reads and writes whole 32-byte sectors.
        """
        row, column = divide(cuda.blockIdx.x, columns)
        number = int32(row * cuda.blockDim.y + cuda.threadIdx.y)
        if number >= pixels.total:
            return
        source, step = place(image, locate(pixels, number))
        words = cuda.local.array(4, uint32)
        for vector in range(column * cuda.blockDim.x + cuda.threadIdx.x, vectors, columns.value * cuda.blockDim.x):
            unit, unit_vector = divide(int32(vector), units.vectors)
            skipped = int32(unit_vector * vector_channels)
            read(words, source + (unit * units.channels + skipped) * step, step, units.channels - skipped)
            ptx.store_vector(
                packed + (number * vectors + vector) * VECTOR_BYTES, (words[0], words[1], words[2], words[3])
            )

    return pack_image
