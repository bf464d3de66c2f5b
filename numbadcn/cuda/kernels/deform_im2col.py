"""Samples an image into columns (deformable im2col) in plain Numba. Read this kernel first, or copy and change it."""

import math

from numba import cuda, float32, uint64

from numbadcn.cuda.kernels.floats import narrow, unity, widen
from numbadcn.cuda.kernels.lowering import Value

FAR = 2.0**30  # an offset this large leaves any image, and could overflow an integer


@cuda.jit
def deform_im2col(
    image: Value, offset: Value, mask: Value, columns: Value, stride: Value, padding: Value, dilation: Value
) -> None:
    """Fill `columns` (N, C, kh, kw, Ho, Wo) with bilinear samples of `image` (N, C, H, W).

    `offset` and `mask` are as in `deform_conv2d`; an empty mask means none. `stride`, `padding` and
    `dilation` are (y, x) pairs. Any grid and block give the right result: a row of a block takes one
    sample at a time, and its threads, along with the grid's y axis, share that sample's channels.
    """
    batch, channels, kernel_height, kernel_width, out_height, out_width = columns.shape
    height, width = image.shape[2:]
    taps = kernel_height * kernel_width
    groups = offset.shape[1] // (2 * taps)
    group_channels = channels // groups
    one = unity(image)
    zero = one - one
    nothing = narrow(zero, image)

    samples = batch * groups * taps * out_height * out_width
    first_sample = cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y
    for sample in range(first_sample, samples, cuda.gridDim.x * cuda.blockDim.y):
        rest, x = divmod(sample, out_width)
        rest, y = divmod(rest, out_height)
        item, group_tap = divmod(rest, groups * taps)
        group, tap = divmod(group_tap, taps)
        i, j = divmod(tap, kernel_width)

        dy = one * widen(offset[item, 2 * group_tap, y, x])
        dx = one * widen(offset[item, 2 * group_tap + 1, y, x])
        scale = widen(mask[item, group_tap, y, x]) if mask.size else one

        # Split the offset, not the coordinate, so that the fraction keeps its bits in a large image.
        whole_y = math.floor(dy) if abs(dy) < float32(FAR) else float32(FAR)
        whole_x = math.floor(dx) if abs(dx) < float32(FAR) else float32(FAR)
        fy, fx = dy - whole_y, dx - whole_x
        top = y * stride[0] - padding[0] + i * dilation[0] + int(whole_y)
        left = x * stride[1] - padding[1] + j * dilation[1] + int(whole_x)

        inside_y = 0 <= top < height or (top == -1 and fy > zero)
        inside_x = 0 <= left < width or (left == -1 and fx > zero)
        has_top, has_bottom = inside_y and top >= 0, inside_y and top + 1 < height
        has_left, has_right = inside_x and left >= 0, inside_x and left + 1 < width
        if not (inside_y and inside_x):
            fy = fx = zero
            if (inside_y or math.isnan(dy)) and (inside_x or math.isnan(dx)):
                scale = float32(math.nan)

        # Unsigned indices spare Numba's test for negative ones, and loads without branches overlap.
        row, column = uint64(top), uint64(left)
        next_row, next_column = uint64(top + 1), uint64(left + 1)
        first = group * group_channels + cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x
        for channel in range(first, (group + 1) * group_channels, cuda.gridDim.y * cuda.blockDim.x):
            c = uint64(channel)
            top_left = image[item, c, row, column] if has_top & has_left else nothing
            top_right = image[item, c, row, next_column] if has_top & has_right else nothing
            bottom_left = image[item, c, next_row, column] if has_bottom & has_left else nothing
            bottom_right = image[item, c, next_row, next_column] if has_bottom & has_right else nothing
            upper = (one - fx) * widen(top_left) + fx * widen(top_right)
            lower = (one - fx) * widen(bottom_left) + fx * widen(bottom_right)
            columns[item, c, i, j, y, x] = narrow(((one - fy) * upper + fy * lower) * scale, columns)
