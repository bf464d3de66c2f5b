"""Finds each corner's dot product with its sample's gradient, for `resample_fused`.

Where a sample's channels may be in several blocks, the dots go to device memory for `finish_slopes`. A narrow group's
are all in two lanes, and the one that found the sample stores its slopes at once.
"""

from numba import cuda, float32, int32

from numbadcn.cuda.kernels.backward.finish_slopes import finisher
from numbadcn.cuda.kernels.backward.resample import dotter
from numbadcn.cuda.kernels.backward.tile_products import own_column
from numbadcn.cuda.kernels.instructions import elements, ptx, tensor_cores
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.teams import traded
from numbadcn.cuda.records.backward import Corners, Fusion

_nothing = device(lambda *_: None)


def _of_halves(config: Corners, tile: Fusion) -> Function:
    """Return `store(address, exists, vector, first, tables)`, for the dots of four corners from the `first`.

    With two corners of eight pixels as its rows, and their gradients as its columns, `mma` has these on its diagonal.
    """
    count, slots, mma, take_pair = config.total, tile.slots, tensor_cores.mma(config.dtype), table_row(2)

    @device
    def store(address: Value, exists: Value, vector: Value, first: Value, tables: Value) -> None:
        sums, quad, fetched = cuda.local.array(8, float32), cuda.threadIdx.x >> 2 & 7, tables.fetched
        for at in range(8):
            sums[at] = 0
        for at in range(8 // slots):
            own, corner, word = vector + at // 4, first + at % 2 * 2, at & 2
            low = 4 * (own * count + corner) + word
            left = fetched[low], fetched[low + 4], fetched[low + 1], fetched[low + 5]
            mma(sums, at % 2 * 4, left, take_pair(tables.grads, 2 * own + word // 2))
        if (cuda.threadIdx.x & 3 == quad >> 1) & exists:
            dots = (sums[1], sums[3], sums[5], sums[7]) if quad & 1 else (sums[0], sums[2], sums[4], sums[6])
            ptx.store_float_vector(address, dots)

    return store


def _vector_dotter(count: int) -> Function:
    """Return `add(dots, vector, first, tables)`, which adds one vector of floats to four corners' `dots`."""
    dot, take = dotter("float32", 4, 4), table_row(4)

    @device
    def add(dots: Value, vector: Value, first: Value, tables: Value) -> None:
        dot(dots, tables.fetched[4 * (vector * count + first) :], take(tables.grads, vector))

    return add


def _of_floats(config: Corners, tile: Fusion) -> Function:
    """Return what `_of_halves` does, for float32. Each lane of a quad ends up with one corner's dot."""
    vectors, add, store_one = 2 // tile.slots, _vector_dotter(config.total), elements.store("float32")

    @device
    def store(address: Value, exists: Value, vector: Value, first: Value, tables: Value) -> None:
        dots = cuda.local.array(4, float32)
        for corner in range(4):
            dots[corner] = 0
        for own in range(vectors):
            add(dots, vector + own, first, tables)
        total = traded(traded(dots[0], dots[1], 1), traded(dots[2], dots[3], 1), 2)
        if exists:
            store_one(address + 4 * (cuda.threadIdx.x & 3), total)

    return store


def _through_memory(config: Corners, tile: Fusion) -> Function:
    count, quads, entries, slot_entries = config.total, config.total // 4, tile.entries, tile.entries // tile.slots
    store = (_of_floats if tile.is_split else _of_halves)(config, tile)

    @device
    def store_slot(index: Value, row: Value, own_row: Value, tables: Value, work: Value) -> None:
        """Store the dots of four corners. The `index` counts four corners at a time, and then slots."""
        half, first = index // quads, index % quads * 4
        column = own_column(work.step, half, entries)
        number = int32(column // slot_entries * work.pixels + own_row)
        address = ptx.mad_wide(number, 4 * count, work.products.dots) + 4 * first
        store(address, (own_row >= 0) & (column < work.products.depth), 2 * row + half, first, tables)

    return unrolled(tile.slots * quads, store_slot)


def _in_registers(config: Corners) -> tuple[Function, Function]:
    add, place_slopes, finish_sample = _vector_dotter(4), corners.build(config).place_slopes, finisher(config)

    @device
    def keep_half(half: Value, row: Value, own_row: Value, tables: Value, work: Value) -> None:
        dots = tables.dots[8 * row + 4 * half :]
        put(dots, 0, (0.0, 0.0, 0.0, 0.0))
        add(dots, 2 * row + half, 0, tables)

    @device
    def finish_half(half: Value, tables: Value, work: Value, places: Value, found: Value) -> None:
        (tap, group, exists), dots = found.tasks[half], cuda.local.array(4, float32)
        for corner in range(4):
            dots[corner] = traded(tables.dots[4 * half + corner], tables.dots[8 + 4 * half + corner], 1)
        if exists & (found.row >= 0):
            finish_sample(work.samples, work.slopes, places, tap, group, found.samples[half], dots)

    @device
    def finish(tables: Value, work: Value, found: Value) -> None:
        places = place_slopes(work.slopes, found.output.pixel)
        finish_half(0, tables, work, places, found)
        finish_half(1, tables, work, places, found)

    return unrolled(2, keep_half), finish


def build(config: Corners, tile: Fusion) -> tuple[Function, Function]:
    """Return `take(0, row, own_row, tables, work)` for each of a quad's rows, and `finish(tables, work, found)`."""
    if not tile.reads or config.total == 1:
        return _nothing, _nothing
    return _in_registers(config) if tile.is_narrow else (_through_memory(config, tile), _nothing)
