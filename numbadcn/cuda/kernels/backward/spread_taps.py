"""Finds all the gradients of a sum over a window's taps in half precision: those of `dot_taps`, and the input's.

A block takes a square of 8x8 pixels of one group, and a quad (four lanes) takes one pixel. Each sample is found once,
both for its dot products and for `spreading`.
"""

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.backward import spreading
from numbadcn.cuda.kernels.backward.dot_taps import round_taker, team_dotter
from numbadcn.cuda.kernels.instructions import adjacent
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.teams import quad_fetcher
from numbadcn.cuda.records.backward import SQUARE_SIDE, Accumulation, Corners


@device
def _tap_of(samples: Value, index: Value) -> Value:
    """Return the tap that is taken `index`-th. The first four are the middle ones, as they place the window."""
    taps = samples.taps.value
    tap = int32(min(index, int32(taps - 1)) + (taps - 3 >> 1))
    return tap if tap < taps else int32(tap - taps)


def build(config: Corners, accumulation: Accumulation, channels: int) -> Function:
    """Return the `spread_taps` kernel, for groups of 16 or 32 `channels`."""
    width, slope_words = channels // 4, config.slope_words
    anchor, *_, request, resolve, place_slopes, store_slopes = corners.build(config)
    hold, begin, place, add_corner, add_strays, end = spreading.build(config, accumulation, channels)
    fetch, fetch_quad = adjacent.reader(config.dtype, width)[0], quad_fetcher(config, width)
    add_dots, total = team_dotter(config, width, 2, True)

    @device
    def take_sample(work: Value, cell: Value, owner: Value, sums: Value) -> None:
        (samples, image, grad, placed), fetched = work, cuda.local.array(16, uint32)
        fetch_quad(fetched, samples, image, cell, owner)
        add_corner(placed, owner)
        add_dots(sums, fetched, grad)

    take_round = round_taker(config, 2, total, take_sample)

    @device
    def take_pixel(samples: Value, arrays: Value, square: Value, anchored: Value, group: Value, exists: Value) -> None:
        """Go through a pixel's taps, four in a round. Each round's offsets are requested during the one before."""
        (rows, image, gradient, slopes), places = arrays, place_slopes(arrays[3], anchored.output.pixel)
        lane, taps, output, first = int32(cuda.threadIdx.x & 3), samples.taps.value, anchored.output, int32(0)
        row_at, skipped = rows.start + 2 * int32(output.row * rows.pitch), int32(2 * (group * channels + lane * width))
        requested, grad = request(samples, anchored, _tap_of(samples, lane), group), fetch(row_at + skipped, True)
        held, corner = hold(cuda.local.array(4, uint32), row_at, group, exists), square
        while first < taps:
            tap, has_tap = _tap_of(samples, int32(first + lane)), exists & (first + lane < taps)
            sample = resolve(samples, rows, output, tap, 0, requested)
            requested = request(samples, anchored, _tap_of(samples, int32(first + lane + 4)), group)
            if first == 0:
                corner = spreading.find_corner(samples, sample, output, square)
                begin(held)
            if not spreading.ballot(has_tap):
                break
            placed, own_slopes = place(held, corner, sample, has_tap), cuda.local.array(slope_words, float32)
            add_strays(held, samples, gradient, sample, placed, tap if has_tap else int32(-1))
            work = samples, (image.start + skipped, image.pixel_bytes), grad, placed
            put(own_slopes, 0, take_round(work, sample, min(int32(4), int32(taps - first))))
            if has_tap:
                store_slopes(samples, slopes, places, tap, group, sample, own_slopes)
            first = int32(first + 4)
        end(held, samples, gradient, corner, output.item_first)

    def spread_taps(
        samples: Value, pixels: Value, rows: Value, image: Value, gradient: Value, squares: Value, slopes: Value
    ) -> None:
        """Add to the input's `gradient` and fill `slopes`, from the output's in `rows`. `pixels` are in row order."""
        rest, group = divide(cuda.blockIdx.x, samples.groups)
        rest, across = divide(rest, squares.across)
        (item, down), (y, x), out = divide(rest, squares.down), spreading.own_pixel(), samples.out_size
        square = int32(down * SQUARE_SIDE), int32(across * SQUARE_SIDE)
        y, x = int32(square[0] + y), int32(square[1] + x)
        anchored = anchor(samples, pixels, int32((item * out.y + min(y, out.y - 1)) * out.x + min(x, out.x - 1)))
        take_pixel(samples, (rows, image, gradient, slopes), square, anchored, group, (y < out.y) & (x < out.x))

    return spread_taps
