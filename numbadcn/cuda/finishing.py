"""Plans the finish, which both paths share."""

from numbadcn._geometry import ceil_div
from numbadcn._problem import CLAMPS, ITEM_BYTES, Product
from numbadcn.cuda.program import Kernel, Launch, View
from numbadcn.cuda.records import OCTET, Divisor, Finish, Output, Pixels, Strided, Sums


def describe_output(view: View, groups: int, bias: View | None, product: Product, fused: bool) -> tuple[Finish, Output]:
    group_filters = product.filters // groups
    dense = fused and group_filters % OCTET == 0 and view.byte_strides[1] == ITEM_BYTES[view.dtype]
    dense = dense and all(size == 1 or step % 16 == 0 for size, step in _pixel_axes(view))
    bias_at, bias_stride = (bias.start, bias.byte_strides[0]) if bias else (0, 0)
    low, high = CLAMPS[product.activation]
    output = Output(Strided.of(view), group_filters, bias_at, bias_stride, bool(product.activation), low, high)
    return Finish(view.dtype, bias.dtype if bias else None, dense), output


def _pixel_axes(view: View) -> list[tuple[int, int]]:
    return [(view.shape[axis], view.byte_strides[axis]) for axis in (0, 2, 3)]


def finish_sums(
    sums: Sums, pixels: Pixels, ending: Finish, output: Output, groups: int, group_octets: int, fused: bool
) -> Launch:
    octets = groups * group_octets
    channels_last = output.array.channel == ITEM_BYTES[ending.dtype]
    lanes = min(8, 1 << (octets - 1).bit_length()) if channels_last else 1
    columns, rows = ceil_div(octets, lanes), 128 // lanes
    arguments = sums, pixels, output, Divisor.of(columns), Divisor.of(group_octets), octets
    grid = ceil_div(pixels.total, rows) * columns, 1
    return Launch(Kernel("finish_sums", (ending, fused)), grid, (lanes, rows), arguments)
