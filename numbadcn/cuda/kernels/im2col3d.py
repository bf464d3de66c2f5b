"""Unfolds a volume into columns (3D im2col) in plain Numba, as a kernel to copy and change."""

from numba import cuda, float32, uint64

from numbadcn.cuda.kernels.floats import narrow
from numbadcn.cuda.kernels.lowering import Value


@cuda.jit
def im2col3d(image: Value, columns: Value, stride: Value, padding: Value, dilation: Value) -> None:
    """Fill `columns` (N, C, kd, kh, kw, Do, Ho, Wo) with the voxels of `image` (N, C, D, H, W), or zeros.

    `stride`, `padding` and `dilation` are (z, y, x). Any grid and block give the right result: along x,
    threads take output voxels, and along y, channels. Each copies a whole window.
    """
    batch, channels, kernel_depth, kernel_height, kernel_width, out_depth, out_height, out_width = columns.shape
    depth, height, width = image.shape[2:]
    nothing = narrow(float32(0), image)
    (first_voxel, first_channel), (voxel_step, channel_step) = cuda.grid(2), cuda.gridsize(2)

    for voxel in range(first_voxel, batch * out_depth * out_height * out_width, voxel_step):
        rest, x = divmod(voxel, out_width)
        rest, y = divmod(rest, out_height)
        item, z = divmod(rest, out_depth)
        for channel in range(first_channel, channels, channel_step):
            for k in range(kernel_depth):
                plane = z * stride[0] - padding[0] + k * dilation[0]
                for i in range(kernel_height):
                    row = y * stride[1] - padding[1] + i * dilation[1]
                    for j in range(kernel_width):
                        column = x * stride[2] - padding[2] + j * dilation[2]
                        inside = 0 <= plane < depth and 0 <= row < height and 0 <= column < width
                        # Unsigned indices spare Numba's test for negative ones.
                        value = image[item, channel, uint64(plane), uint64(row), uint64(column)] if inside else nothing
                        columns[item, channel, k, i, j, z, y, x] = value
