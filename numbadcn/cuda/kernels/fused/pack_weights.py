"""Repacks weights of any type and strides as the stages that the fused kernel copies whole."""

from numba import cuda, float32, int32, uint32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.fused import operands
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers.indexing import divide, filter_row, locate_phase, locate_slot, swizzled
from numbadcn.cuda.records.forward import STEP_BYTES
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def vector_reader(source_dtype: str, dtype: str) -> Function:
    """Return `read(words, address, stride, count)`, which fills a vector with `count` strided values, then zeros."""
    load, pair = elements.load(source_dtype), elements.pack_pair(dtype if ITEM_BYTES[dtype] == 2 else "float16")
    load_bits = elements.load_bits(source_dtype)
    halves, channels = dtype != "float32", VECTOR_BYTES // ITEM_BYTES[dtype]

    @device
    def read_halves(words: Value, address: Value, stride: Value, count: Value) -> None:
        for word in range(4):
            low = load_bits(address + 2 * word * stride) if 2 * word < count else uint32(0)
            high = load_bits(address + (2 * word + 1) * stride) if 2 * word + 1 < count else uint32(0)
            words[word] = low | high << 16

    @device
    def read(words: Value, address: Value, stride: Value, count: Value) -> None:
        values = cuda.local.array(channels, float32)
        for index in range(channels):
            values[index] = load(address + index * stride) if index < count else float32(0)
        for word in range(4):
            words[word] = pair(values[2 * word], values[2 * word + 1]) if halves else ptx.float_bits(values[word])

    @device
    def read_doubles(words: Value, address: Value, stride: Value, count: Value) -> None:
        for index in range(2):
            put(words, 2 * index, ptx.split_address(ptx.load_long(address + index * stride) if index < count else 0))

    return read_doubles if dtype == "float64" else read_halves if halves and source_dtype == dtype else read


def build(weight_dtype: str, dtype: str, split: bool, dense: bool, phased: bool) -> Function:
    """Return the `pack_weights` kernel. `dense` weights are of `dtype`, with whole and aligned vectors of channels."""
    read, main_term = vector_reader(weight_dtype, dtype), operands.weight_main_term(dtype)
    vector_channels, planes = VECTOR_BYTES // ITEM_BYTES[dtype], 2 if split else 1

    def pack_weights(weight: Value, panels: Value, depth: Value, units: Value, shape: Value) -> None:
        """Repack `weight` into `panels`. A thread moves one vector of one filter.

        A gathering lane holds word w of vector c where the tensor cores expect word 8 * w + c of the
        step, so a row of a stage is the transpose of its eight vectors.
        """
        number = int32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
        row, vector = divide(number, shape.row_vectors)
        panel, own_filter = divide(row, shape.tile_filters)
        if panel >= panels.total.value:
            return
        group, own_panel = divide(panel, panels.per_group)
        group_filter, skip_bytes = int32(own_panel * shape.tile_filters.value + own_filter), 0
        if phased:
            (z, y, x), group_filter = locate_phase(shape.phases, group_filter)
            skip_bytes = z * shape.phase_bytes[0] + y * shape.phase_bytes[1] + x * shape.phase_bytes[2]
        slot, slot_vector = divide(vector, shape.slot_vectors)
        _, (tap_z, tap_y, tap_x), piece = locate_slot(depth, slot)
        unit, unit_vector = divide(int32(piece * shape.slot_vectors.value + slot_vector), units.vectors)

        words = cuda.local.array(4, uint32)
        exists = (slot < depth.slots) & (group_filter < shape.group_filters)
        count = int32(units.channels - unit_vector * vector_channels if exists else 0)
        address = weight.start + skip_bytes + group * shape.group_bytes + group_filter * weight.item
        address += (unit * units.channels + unit_vector * vector_channels) * weight.channel
        address += tap_z * weight.z + tap_y * weight.y + tap_x * weight.x
        if dense and count > 0:
            words[0], words[1], words[2], words[3] = ptx.load_vector(address)
        else:
            read(words, address, weight.channel, 0 if dense else count)

        plane_bytes = shape.tile_filters.value * STEP_BYTES
        stage = panels.start + (panel * panels.steps + (vector >> 3)) * planes * plane_bytes
        for word in range(4):
            target = stage + swizzled(filter_row(own_filter), 2 * word + (vector >> 2 & 1)) + 4 * (vector & 3)
            ptx.store_word(target, main_term(words[word]))
            if split:
                ptx.store_word(target + plane_bytes, operands.weight_cross_terms(words[word]))

    return pack_weights
