"""Folds columns back into a volume (3D col2im) in plain Numba, as a kernel to copy and change."""

from numba import cuda

from numbadcn.cuda.kernels.floats import narrow, unity, widen
from numbadcn.cuda.kernels.lowering import Value, device


@device
def output_reading(place: Value, stride: Value, outputs: Value) -> Value:
    """Return the output along one axis whose window starts at `place` of the padded image, or -1."""
    if place < 0 or place > (outputs - 1) * stride:
        return -1
    output = place if stride == 1 else place // stride
    return output if output * stride == place else -1


@cuda.jit
def col2im3d(columns: Value, image: Value, stride: Value, padding: Value, dilation: Value) -> None:
    """Fill `image` (N, C, D, H, W) with the sums of what `im2col3d` would copy from each voxel.

    `columns` is (N, C, kd, kh, kw, Do, Ho, Wo). A thread gathers all the terms of one voxel, in a fixed
    order, so there are no atomics and the bits never change. Any one-axis grid gives the right result.
    """
    _, channels, kernel_depth, kernel_height, kernel_width, out_depth, out_height, out_width = columns.shape
    depth, height, width = image.shape[2:]

    for element in range(cuda.grid(1), image.size, cuda.gridsize(1)):
        rest, column = divmod(element, width)
        rest, row = divmod(rest, height)
        rest, plane = divmod(rest, depth)
        item, channel = divmod(rest, channels)
        total = unity(image) - unity(image)
        for k in range(kernel_depth):
            z = output_reading(plane + padding[0] - k * dilation[0], stride[0], out_depth)
            for i in range(kernel_height if z >= 0 else 0):
                y = output_reading(row + padding[1] - i * dilation[1], stride[1], out_height)
                for j in range(kernel_width if y >= 0 else 0):
                    x = output_reading(column + padding[2] - j * dilation[2], stride[2], out_width)
                    if x >= 0:
                        total += widen(columns[item, channel, k, i, j, z, y, x])
        image[item, channel, plane, row, column] = narrow(total, image)
