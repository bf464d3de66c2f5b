"""Deformable im2col in plain Numba: the kernel to read first, and to copy and change."""

import math

from numba import cuda, float32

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
        undefined = (inside_y or math.isnan(dy)) and (inside_x or math.isnan(dx))

        first = group * group_channels + cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x
        for c in range(first, (group + 1) * group_channels, cuda.gridDim.y * cuda.blockDim.x):
            value = zero
            if inside_y and inside_x:
                if top >= 0 and left >= 0:
                    value += (one - fy) * (one - fx) * widen(image[item, c, top, left])
                if top >= 0 and left + 1 < width:
                    value += (one - fy) * fx * widen(image[item, c, top, left + 1])
                if top + 1 < height and left >= 0:
                    value += fy * (one - fx) * widen(image[item, c, top + 1, left])
                if top + 1 < height and left + 1 < width:
                    value += fy * fx * widen(image[item, c, top + 1, left + 1])
            elif undefined:
                value = float32(math.nan)
            columns[item, c, i, j, y, x] = narrow(value * scale, columns)
