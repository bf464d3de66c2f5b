"""Plans a layer that has very few channels, such as a network's first, with each row of its kernel joined into one tap.

The fused kernel would gather a whole vector for each tap's 3 channels. A copy in which each pixel holds a row's taps
fills wide slots instead. No output reads a pixel that is outside its window.
"""

from numbadcn.core.geometry import Window
from numbadcn.cuda.plans.paths.channels import RowsView
from numbadcn.cuda.records.forward import Row
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor
from numbadcn.cuda.runtime.program import INDEX_LIMIT, Convolution

COPY_BYTES = 80 * 10**6  # of a slice of the batch; the copy is several times as large as the image


def joined(convolution: Convolution) -> Convolution | None:
    """Return the same convolution with a kernel that is one tap wide, or `None` if it is not of this kind."""
    _, window, product, image, weight, _, _ = convolution
    channels, (size, taps, stride, padding, dilation, outputs) = image.shape[1], (each[-1] for each in window)
    is_narrow = image.item_bytes == 2 and 2 * channels <= VECTOR_BYTES // 2 and product.groups == 1 < taps
    has_rows = product.stored and weight.byte_strides[-1] == channels * weight.byte_strides[2]
    if not (is_narrow and has_rows and 0 < image.pixels * taps < INDEX_LIMIT):
        return None
    row = Row(Divisor.of(channels), taps, size, stride, padding, dilation)
    shape = image.shape[0], taps * channels, *image.shape[2:-1], outputs
    along_x = outputs, 1, 1, 0, 1, outputs
    return convolution._replace(
        window=Window._make((*each[:-1], last) for each, last in zip(window, along_x, strict=True)),
        image=RowsView(image.start, shape, image.byte_strides, image.dtype, aligned=False, row=row),
        weight=weight.laid_out((*weight.shape[:2], shape[1], *weight.shape[3:-1], 1), weight.byte_strides),
    )
