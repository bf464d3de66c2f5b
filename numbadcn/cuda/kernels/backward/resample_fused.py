"""Does `resample` and the products before and after it, so that the columns never leave the multiprocessor.

A block keeps one step of the depth, 128 bytes of each row of the columns, through a part of the pixels. For each tile
of 64 pixels it works out the columns' gradient, gathers the corners, and adds the columns' product to the weights'
gradient.

A quad (four lanes) has two pixels of a tile. In a round each of its lanes finds one sample, or two in narrow groups,
and shares them by shuffles. Where a step has one slot, that is enough for two tiles.

The assembler has a thread wait for all its loads at once. So a round's offsets are requested with a tile's corners,
while the tensor cores work.
"""

from typing import NamedTuple

from numba import cuda, float32, int32, uint32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.backward import tile_dots, tile_products
from numbadcn.cuda.kernels.backward.tile_products import own_column, own_vector, tile_row
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.backward import TILE_PIXELS, Corners, Fusion

_ROW_SHIFT = 8  # a sample's tag is its pixel's row of the columns, negative if there is none, above its corners' bits


class _Tables(NamedTuple):
    """Tables are a lane's local arrays. All but the first have a part for each vector, numbered 2 * row + half."""

    found: Value  # the samples that it found: each one's tag, first pixel, steps and weights
    shared: Value  # samples
    fetched: Value  # their corners
    grads: Value  # of the columns
    dots: Value  # of a narrow group's corners


class _Work(NamedTuple):
    samples: Value
    columns: Value
    image: Value
    products: Value
    slopes: Value
    tiles: Value
    step: Value
    pixels: Value  # in the chunk


class _Located(NamedTuple):
    """A lane has located its pixel in a round."""

    output: Value
    row: Value  # of the columns, or -1
    requested: Value  # for each half: the offsets and the mask, which are still on their way


class _Found(NamedTuple):
    """A lane has found its samples in a round. The last two have a member for each half."""

    output: Value
    row: Value
    tasks: Value  # a tap, an offset group, and whether they exist
    samples: Value


def _finder(config: Corners, tile: Fusion, sample_words: int) -> tuple[Function, Function, Function]:
    """Return the three stages of finding a lane's samples: its tasks, its pixel in a round, and the samples."""
    anchor, _, weigh, _, _, request, resolve, *_ = corners.build(config)
    (_, slots, reads, is_split, _), entries, is_narrow = tile, tile.entries, tile.is_narrow
    round_tiles = tile.round_tiles
    count, weights_at, pair = config.total, 2 + config.step_words, elements.pack_pair(config.dtype)
    word_of = device(lambda weights, at: ptx.float_bits(weights[at]))
    word_of = word_of if is_split else device(lambda weights, at: pair(weights[2 * at], weights[2 * at + 1]))

    @device
    def task_of(work: Value, half: Value) -> Value:
        column = int32(entries * work.step + entries // 4 * (cuda.threadIdx.x & 2) * (slots - 1))
        column, depth = own_column(work.step, half, entries) if is_narrow else column, work.products.depth
        tap, channel = divide(min(column, int32(depth - 1)), work.columns.bundle_channels)
        return tap, int32(ptx.quotient(channel, work.samples.group_channels)), column < depth

    @device
    def locate(work: Value, pixels: Value, first: Value, stop: Value, tasks: Value) -> Value:
        own_tile = cuda.threadIdx.x >> 1 & round_tiles - 1
        number = int32(first + own_tile * TILE_PIXELS + tile_row(cuda.threadIdx.x & 1))
        anchored = anchor(work.samples, pixels, number)
        near = request(work.samples, anchored, tasks[0][0], tasks[0][1])
        far = request(work.samples, anchored, tasks[1][0], tasks[1][1]) if is_narrow else near
        return _Located(anchored.output, anchored.output.row if number < stop else int32(-1), (near, far))

    @device
    def find_half(half: Value, tables: Value, work: Value, located: Value, tasks: Value) -> Value:
        (output, row, requested), (tap, _, exists), weights = located, tasks[half], cuda.local.array(count, float32)
        sample = resolve(work.samples, work.columns, output, tap, 0, requested[half])
        cell, exists = sample.corners, exists & (row >= 0)
        present = cell.present if exists & (reads | (not sample.is_outside)) else 0  # only a slope reads at -1
        put(tables.found, half * sample_words, (row << _ROW_SHIFT | present, cell.first) + cell.steps)  # noqa: RUF005
        weigh(weights, sample, sample.mask)
        for index in range(sample_words - weights_at):
            tables.found[half * sample_words + weights_at + index] = word_of(weights, index) if exists else 0
        return sample

    @device
    def find(tables: Value, work: Value, located: Value, tasks: Value) -> Value:
        near = find_half(0, tables, work, located, tasks)
        far = find_half(1, tables, work, located, tasks) if is_narrow else near
        return _Found(located.output, located.row, tasks, (near, far))

    return task_of, locate, find


def build(config: Corners, tile: Fusion) -> Function:
    (filters, slots, reads, _, fetches_both), entries, is_narrow = tile, tile.entries, tile.is_narrow
    count, size, corner_step = config.total, ITEM_BYTES[config.dtype], corners.build(config).corner_step
    weights_at, sum_count = 2 + config.step_words, filters // 2 + 32
    sample_words, fetched_words = weights_at + count // 4 * size, 16 * count
    found_words, shared_words, round_tiles = 2 * sample_words, 4 * sample_words, tile.round_tiles
    task_of, locate, find = _finder(config, tile, sample_words)
    begin, copy_grad, multiply, complete, column_grads, put_columns, store = tile_products.build(config.dtype, tile)
    take_dots, finish_dots = tile_dots.build(config, tile)
    fetch, wait = adjacent.reader(config.dtype, entries // 8)[0], ptx.cp_async_wait(0)
    blend, add = elements.blend(config.dtype), elements.add(config.dtype)
    take, take_sample, take_weights = table_row(4), table_row(sample_words), table_row(size)
    shuffle, shuffle_one = ptx.shuffle(sample_words), ptx.shuffle(1)
    steps_alike = config.step_words == 1 and config.placement != "ragged"

    @device
    def copy_tile(work: Value, own_row: Value, turn: Value) -> None:
        for row in range(2):
            grad_row = int32(shuffle_one(own_row, (cuda.threadIdx.x & 28) + 2 * (turn & round_tiles - 1) + row))
            copy_grad(work.tiles, turn, work.products, row, grad_row)
        ptx.cp_async_commit()

    @device
    def share(tables: Value, turn: Value) -> None:
        for vector in range(0, 4, 2 if slots == 1 else 1):
            row, half = vector // 2, vector % 2
            pair = (
                cuda.threadIdx.x & 2
                if is_narrow
                else 2 * (turn & round_tiles - 1 if slots == 1 else own_vector(half) >> 2)
            )
            sample = shuffle(take_sample(tables.found, half * is_narrow), (cuda.threadIdx.x & 28) + pair + row)
            put(tables.shared, vector * sample_words, sample)
            put(tables.shared, (vector + (slots == 1)) * sample_words, sample)

    @device
    def fetch_row(row: Value, tables: Value, work: Value, starts: Value) -> None:
        for vector in range(2 * row, 2 * row + 2):
            sample, pixel_bytes = take_sample(tables.shared, vector), work.image.pixel_bytes
            steps = (take_sample(tables.found, 0) if steps_alike else sample)[2:weights_at]
            for corner in range(count):
                pixel = int32(sample[1] + corner_step(work.samples, steps, corner))
                address = ptx.mad_wide(pixel, pixel_bytes, starts[1] if vector % 2 else starts[0])
                put(tables.fetched, 4 * (vector * count + corner), fetch(address, sample[0] & 1 << corner))

    @device
    def store_vector(half: Value, row: Value, own_row: Value, tables: Value, work: Value) -> None:
        """Store a vector of the columns in shared memory, and its gradient in device memory for the scatter."""
        vector, fetched, words = 2 * row + half, tables.fetched, cuda.local.array(4, uint32)
        put(words, 0, take(fetched, vector * count))
        for index in range(count // 4 * 4):
            at = 4 * (vector * count + index // 4 * 4) + index % 4
            weights = take_weights(tables.shared[vector * sample_words + weights_at :], index // 4)
            blended = blend((fetched[at], fetched[at + 4], fetched[at + 8], fetched[at + 12]), weights)
            words[index % 4] = add(words[index % 4], blended) if index >= 4 else blended
        put_columns(work.tiles, row, half, words)
        column = own_column(work.step, half, entries)
        if reads & (work.columns.pitch > 0) & (own_row >= 0) & (column < work.products.depth):
            at = int32(own_row * work.columns.pitch + column)
            ptx.store_vector(ptx.mad_wide(at, size, work.columns.start), take(tables.grads, vector))

    @device
    def use_row(row: Value, tables: Value, work: Value) -> None:
        own_row = int32(int32(tables.shared[2 * row * sample_words]) >> _ROW_SHIFT)
        store_vector(0, row, own_row, tables, work)
        store_vector(1, row, own_row, tables, work)
        take_dots(0, row, own_row, tables, work)

    def resample_fused(
        samples: Value, pixels: Value, columns: Value, image: Value, products: Value, slopes: Value
    ) -> None:
        """Fill `columns` with their gradient, unless their pitch is 0; the weights' sums; and the dots or `slopes`."""
        part, step = divide(cuda.blockIdx.x, products.steps)
        first, turn = int32(part * products.part_pixels), int32(0)
        stop = min(int32(first + products.part_pixels), pixels.total)
        work = _Work(samples, columns, image, products, slopes, begin(products, step), step, pixels.total)
        tasks = task_of(work, 0), task_of(work, 1)
        starts = (
            image.start + size * divide(own_column(step, 0, entries), columns.bundle_channels)[1],
            image.start + size * divide(own_column(step, 1, entries), columns.bundle_channels)[1],
        )
        own, shared = cuda.local.array(found_words, uint32), cuda.local.array(shared_words, uint32)
        fetched, grads = cuda.local.array(fetched_words, uint32), cuda.local.array(16, uint32)
        tables = _Tables(own, shared, fetched, grads, cuda.local.array(16, float32))
        sums = cuda.local.array(sum_count, float32)
        for index in range(sum_count):
            sums[index] = 0

        located = locate(work, pixels, first, stop, tasks)
        copy_tile(work, located.row, turn)
        found = find(tables, work, located, tasks)
        while True:
            share(tables, turn)
            wait()
            ptx.fence_for_wgmma()
            fetch_row(0, tables, work, starts)
            cuda.syncthreads()  # this tile's gradient and the last one's columns are whole
            multiply(sums, work.tiles, turn)
            if fetches_both:
                fetch_row(1, tables, work, starts)
            ends_round = (round_tiles == 1) | (turn != 0)
            if ends_round:
                located = locate(work, pixels, int32(first + TILE_PIXELS), stop, tasks)
            complete(sums)
            if first >= stop:
                break

            cuda.syncthreads()  # everyone is done with the last tile
            first, turn = int32(first + TILE_PIXELS), int32(1 - turn)
            copy_tile(work, located.row if ends_round else found.row, turn)
            for row in range(2 * reads):
                column_grads(tables.grads, sums, row)
            use_row(0, tables, work)
            if not fetches_both:
                fetch_row(1, tables, work, starts)
            use_row(1, tables, work)
            finish_dots(tables, work, found)
            if ends_round and first < stop:
                found = find(tables, work, located, tasks)
        store(sums, products, part, step)

    return resample_fused
