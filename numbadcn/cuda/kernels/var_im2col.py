"""Unfolds a ragged batch into columns (LoD im2col) in plain Numba, as a kernel to copy and change."""

from numba import cuda, float32

from numbadcn.cuda.kernels.floats import narrow
from numbadcn.cuda.kernels.lowering import Value, device


@device
def item_of(items: Value, pixel: Value) -> Value:
    """Return the last item that starts at or before a pixel. It is not empty, or the next would start there too."""
    low, high = 0, len(items) - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if items[middle, 0] <= pixel else (low, middle - 1)
    return low


@cuda.jit
def var_im2col(
    data: Value,
    items: Value,
    columns: Value,
    out_items: Value,
    window: Value,
    stride: Value,
    dilation: Value,
    pixels: Value,
    pitch: Value,
) -> None:
    """Fill the flat `columns` from the flat `data` of a ragged batch, for the output pixels in `range(*pixels)`.

    `items` and `out_items` have a row (first pixel, height, width) for each item. `window` is (C, kh, kw).
    With a `pitch` of 0, `columns` is Paddle's Col: a matrix for each item. Otherwise it is one matrix for
    all of `pixels`, with rows `pitch` apart. Along x, threads take output pixels, and along y, channels.
    """
    channels, kernel_height, kernel_width = window
    nothing = narrow(float32(0), data)
    (first_pixel, first_channel), (pixel_step, channel_step) = cuda.grid(2), cuda.gridsize(2)

    for pixel in range(pixels[0] + first_pixel, pixels[1], pixel_step):
        item = item_of(out_items, pixel)
        first, height, width = items[item, 0], items[item, 1], items[item, 2]
        out_first, out_height, out_width = out_items[item, 0], out_items[item, 1], out_items[item, 2]
        y, x = divmod(pixel - out_first, out_width)
        if pitch:
            top, down = pixel - pixels[0], pitch
        else:
            top, down = out_first * channels * kernel_height * kernel_width + y * out_width + x, out_height * out_width
        for channel in range(first_channel, channels, channel_step):
            plane = first * channels + channel * height * width
            for i in range(kernel_height):
                row = y * stride[0] + (i - kernel_height // 2) * dilation[0]
                for j in range(kernel_width):
                    column = x * stride[1] + (j - kernel_width // 2) * dilation[1]
                    inside = 0 <= row < height and 0 <= column < width
                    value = data[plane + row * width + column] if inside else nothing
                    columns[top + ((channel * kernel_height + i) * kernel_width + j) * down] = value
