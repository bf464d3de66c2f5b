"""Does `resample` and the products before and after it, so that the columns never leave the multiprocessor.

A block keeps one step of the depth, 64 entries of the columns, through a part of the pixels. For each tile of
64 pixels it works out the columns' gradient, gathers the corners, and adds the columns' product to the weights'
gradient. A quad (four lanes) has two pixels. Each of its lanes finds one sample, and shares it by shuffles.
"""

from typing import Any, NamedTuple

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.backward import tile_products
from numbadcn.cuda.kernels.backward.tile_products import own_vector, tile_row
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx, tensor_cores
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.indexing import divide, swizzled
from numbadcn.cuda.records.backward import TILE_PIXELS, Corners, Fusion

_ROW_SHIFT = 8  # a sample's tag is its pixel's row of the columns, negative if there is none, above its corners' bits


class _Tables(NamedTuple):
    """Tables are a lane's local arrays. The last three have a part for each of its vectors, numbered 2 * row + half."""

    found: Any  # the sample that it found: its tag, its first pixel, its steps, and its weights in pairs
    shared: Any  # samples
    fetched: Any  # their corners
    grads: Any  # of the columns


class _Work(NamedTuple):
    samples: Any
    columns: Any
    image: Any
    products: Any
    tiles: Any
    step: Any
    pixels: Any  # in the chunk


def _dotter(config: Corners, slots: int, sample_words: int) -> Function:
    """Return `store_dots(row, tables, work)`, which stores each corner's dot product with its sample's gradient.

    With two corners of eight pixels as its rows, and their gradients as its columns, `mma` has these on its diagonal.
    """
    count, mma, take_pair = config.total, tensor_cores.mma(config.dtype), table_row(2)

    @device
    def store_slot(index: Value, row: Value, tables: Value, work: Value) -> None:
        """Store the dot products of four corners. The `index` counts four corners at a time, and then slots."""
        half, first, fetched = index // (count // 4), index % (count // 4) * 4, tables.fetched
        sums, quad = cuda.local.array(8, float32), cuda.threadIdx.x >> 2 & 7
        for at in range(8):
            sums[at] = 0
        for at in range(8 // slots):
            vector, corner, word = 2 * row + half + at // 4, first + at % 2 * 2, at & 2
            low = 4 * (vector * count + corner) + word
            left = fetched[low], fetched[low + 4], fetched[low + 1], fetched[low + 5]
            mma(sums, at % 2 * 4, left, take_pair(tables.grads, 2 * vector + word // 2))
        tag, column = int32(tables.shared[2 * row * sample_words]), int32(64 * work.step + 8 * own_vector(half))
        if (cuda.threadIdx.x & 3 == quad >> 1) & (tag >= 0) & (column < work.products.depth):
            dots = (sums[1], sums[3], sums[5], sums[7]) if quad & 1 else (sums[0], sums[2], sums[4], sums[6])
            number = int32((column >> 7 - slots) * work.pixels + (tag >> _ROW_SHIFT))
            ptx.store_float_vector(ptx.mad_wide(number, 4 * count, work.products.dots) + 4 * first, dots)

    return unrolled(max(slots * count // 4, 1), store_slot)


def build(config: Corners, tile: Fusion) -> Function:
    anchor, _, weigh, _, corner_step, request, resolve, *_ = corners.build(config)
    count, (_, slots, reads) = config.total, tile
    begin, copy_grad, multiply, complete, column_grads, store = tile_products.build(config.dtype, tile)
    weights_at, sum_count = 2 + config.step_words, tile.filters // 2 + 32
    sample_words, fetched_words = weights_at + count // 2, 16 * count
    shared_words, shuffle, shuffle_one = 4 * sample_words, ptx.shuffle(sample_words), ptx.shuffle(1)
    fetch, wait = adjacent.reader(config.dtype, 8)[0], ptx.cp_async_wait(0)
    store_dots = _dotter(config, slots, sample_words)
    pair, blend, add = elements.pack_pair(config.dtype), elements.blend(config.dtype), elements.add(config.dtype)
    take, take_sample = table_row(4), table_row(sample_words)
    steps_alike = config.step_words == 1 and config.placement != "ragged"
    fetches_both = count <= 4  # rows at once, as there are registers to spare

    @device
    def locate(work: Value, pixels: Value, first: Value, stop: Value, task: Value) -> Value:
        """Return the lane's pixel in a tile, its row or -1, and its offsets and mask, which are still on their way."""
        number, grad = int32(first + tile_row(cuda.threadIdx.x & 1)), work.products.grad
        anchored = anchor(work.samples, pixels, number)
        end = (cuda.threadIdx.x >> 1 & 1) * (grad.pixel_bytes - 1)
        if fetches_both:  # otherwise it would spill
            ptx.prefetch(ptx.mad_wide(anchored.output.row, grad.pixel_bytes, grad.start + end))
        row = anchored.output.row if number < stop else int32(-1)
        return anchored.output, row, request(work.samples, anchored, task[0], task[1])

    @device
    def copy_tile(work: Value, own_row: Value, turn: Value) -> None:
        for row in range(2):
            grad_row = int32(shuffle_one(own_row, (cuda.threadIdx.x & 28) + row))
            copy_grad(work.tiles, turn, work.products, row, grad_row)
        ptx.cp_async_commit()

    @device
    def find_own(tables: Value, work: Value, pixel: Value, task: Value) -> None:
        (output, row, requested), (tap, _, exists), weights = pixel, task, cuda.local.array(count, float32)
        sample = resolve(work.samples, work.columns, output, tap, 0, requested)
        cell, exists = sample.corners, exists & (row >= 0)
        present = cell.present if exists & (reads | (not sample.is_outside)) else 0  # only a slope reads at -1
        put(tables.found, 0, (row << _ROW_SHIFT | present, cell.first) + cell.steps)  # noqa: RUF005
        weigh(weights, sample, sample.mask)
        for index in range(count // 2):
            tables.found[weights_at + index] = pair(weights[2 * index], weights[2 * index + 1]) if exists else 0

    @device
    def share(tables: Value) -> None:
        for vector in range(0, 4, 3 - slots):
            owner = (cuda.threadIdx.x & 28) + vector // 2 + (own_vector(vector % 2) >> 2) * 2 * (slots - 1)
            sample = shuffle(take_sample(tables.found, 0), owner)
            put(tables.shared, vector * sample_words, sample)
            put(tables.shared, (vector + 2 - slots) * sample_words, sample)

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
    def store_vector(half: Value, row: Value, tables: Value, work: Value) -> None:
        """Store a vector of the columns in shared memory, and its gradient in device memory for the scatter."""
        vector, fetched, words = 2 * row + half, tables.fetched, cuda.local.array(4, uint32)
        put(words, 0, take(fetched, vector * count))
        for index in range(count // 4 * 4):
            at, weights = 4 * (vector * count + index // 4 * 4) + index % 4, vector * sample_words + weights_at
            shared = tables.shared[weights + index // 4 * 2], tables.shared[weights + index // 4 * 2 + 1]
            blended = blend((fetched[at], fetched[at + 4], fetched[at + 8], fetched[at + 12]), shared)
            words[index % 4] = add(words[index % 4], blended) if index >= 4 else blended
        ptx.store_shared_vector(work.tiles.columns + swizzled(tile_row(row), own_vector(half)), take(words, 0))
        tag, column = int32(tables.shared[vector * sample_words]), int32(64 * work.step + 8 * own_vector(half))
        if reads & (work.columns.pitch > 0) & (tag >= 0) & (column < work.products.depth):
            at = int32((tag >> _ROW_SHIFT) * work.columns.pitch + column)
            ptx.store_vector(ptx.mad_wide(at, 2, work.columns.start), take(tables.grads, vector))

    @device
    def use_row(row: Value, tables: Value, work: Value) -> None:
        store_vector(0, row, tables, work)
        store_vector(1, row, tables, work)
        if reads and count > 1:
            store_dots(0, row, tables, work)

    def resample_fused(samples: Value, pixels: Value, columns: Value, image: Value, products: Value) -> None:
        """Fill `columns` with their gradient, unless their pitch is 0; and the `products`' sums and dots."""
        part, step = divide(cuda.blockIdx.x, products.steps)
        first, turn = int32(part * products.part_pixels), int32(0)
        stop = min(int32(first + products.part_pixels), pixels.total)
        work = _Work(samples, columns, image, products, begin(products, step), step, pixels.total)

        column, channels = int32(64 * step + 16 * (cuda.threadIdx.x & 2) * (slots - 1)), columns.bundle_channels
        tap, channel = divide(min(column, int32(products.depth - 1)), channels)
        task = tap, int32(ptx.quotient(channel, samples.group_channels)), column < products.depth
        starts = (
            image.start + 2 * divide(int32(64 * step + 8 * own_vector(0)), channels)[1],
            image.start + 2 * divide(int32(64 * step + 8 * own_vector(1)), channels)[1],
        )
        found, shared = cuda.local.array(sample_words, uint32), cuda.local.array(shared_words, uint32)
        tables = _Tables(found, shared, cuda.local.array(fetched_words, uint32), cuda.local.array(16, uint32))
        sums = cuda.local.array(sum_count, float32)
        for index in range(sum_count):
            sums[index] = 0

        pixel = locate(work, pixels, first, stop, task)
        copy_tile(work, pixel[1], turn)
        find_own(tables, work, pixel, task)
        while True:
            share(tables)
            wait()
            ptx.fence_for_wgmma()
            fetch_row(0, tables, work, starts)
            cuda.syncthreads()  # this tile's gradient and the last one's columns are whole
            multiply(sums, work.tiles, turn)
            if fetches_both:
                fetch_row(1, tables, work, starts)
            pixel = locate(work, pixels, int32(first + TILE_PIXELS), stop, task)
            complete(sums)
            if first >= stop:
                break

            cuda.syncthreads()  # everyone is done with the last tile
            first, turn = int32(first + TILE_PIXELS), int32(1 - turn)
            copy_tile(work, pixel[1], turn)
            for row in range(2 * reads):
                column_grads(tables.grads, sums, row)
            if not fetches_both:
                use_row(0, tables, work)
                fetch_row(1, tables, work, starts)
            find_own(tables, work, pixel, task)
            if fetches_both:
                use_row(0, tables, work)
            use_row(1, tables, work)
        store(sums, products, part, step)

    return resample_fused
