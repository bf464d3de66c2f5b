"""MNN's geometry: im2col3d as a list of strided copies, and the operation that runs such a list."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from numbadcn._arrays import Array, library_of
from numbadcn._geometry import Padding, PerAxis, checked_shape, frozen, make_window, tap_spans
from numbadcn._problem import DESTINATION, REGION_FIELDS, SOURCE, Raster, Spec
from numbadcn._regions import Region, Regions
from numbadcn.ops.checks import check_input
from numbadcn.ops.dispatch import dispatch


def im2col3d_regions(
    input_shape: Sequence[int], kernel_size: PerAxis, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1
) -> Regions:
    """The copies that build MNN's column matrix (C * taps, N * Do * Ho * Wo) from volumes (N, C, D, H, W).

    There is one for each channel, item and tap, in that order, unless the tap reads only padding.
    """
    shape = checked_shape("input_shape", input_shape)
    check_input(shape, 3)
    names = "kernel_size", "stride", "padding", "dilation"
    window = make_window(shape[2:], *map(frozen, names, (kernel_size, stride, padding, dilation)))
    (batch, channels), voxels = shape[:2], math.prod(window.out_size)
    if max(math.prod(shape), batch * channels * window.taps * voxels) >= 2**53:
        raise ValueError(f"input_shape is {shape}; expected fewer than 2**53 elements in it and in its columns")
    steps, out_steps = (np.array(Spec.dense(size, "float32").strides) for size in (window.size, window.out_size))

    of_one_volume = []
    for tap, spans in enumerate(itertools.product(*tap_spans(window))):
        outputs, inputs = zip(*spans, strict=True)
        if all(outputs):
            source = steps @ [side.start for side in inputs], *steps * window.stride
            destination = tap * batch * voxels + out_steps @ [side.start for side in outputs], *out_steps
            of_one_volume.append([*map(len, outputs), *source, *destination])
    rows = np.tile(np.array(of_one_volume, np.int64).reshape(-1, REGION_FIELDS), (channels, batch, 1, 1))
    channel, item = np.indices((channels, batch))[..., None]
    rows[..., SOURCE.start] += (item * channels + channel) * math.prod(window.size)
    rows[..., DESTINATION.start] += (channel * window.taps * batch + item) * voxels
    return Regions()._hold(rows.reshape(-1, REGION_FIELDS))


def raster(
    input: Array,
    regions: Iterable[Region],
    shape: int | Sequence[int],
    *,
    accumulate: bool = False,
    backend: str | None = None,
) -> Array:
    """Run strided copies from `input` into a new array of zeros of `shape`. Both are indexed flat, by rows.

    Where destinations overlap, the values are summed if `accumulate` is true, and else one of them is kept.
    """
    regions = regions if isinstance(regions, Regions) else Regions(regions)
    library, shape = library_of("input", input), checked_shape("shape", shape)
    elements = math.prod(library.describe("input", input).shape)
    regions._check_inside("source", elements)
    regions._check_inside("destination", math.prod(shape))
    options = len(regions), regions._largest, bool(accumulate), shape
    flat = library.reshape(input, (elements,))
    return dispatch("raster", _describe, {"input": flat}, options, backend, None, (regions._table,))


@functools.lru_cache(maxsize=1024)
def _describe(specs: tuple[Spec], regions: int, largest: int, accumulate: bool, shape: tuple[int, ...]) -> Raster:
    return Raster(regions, largest, accumulate, Spec.dense(shape, specs[0].dtype))
