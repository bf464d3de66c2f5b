"""Gives im2col3d as MNN's list of strided copies, and declares the operation that runs such a list."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from numbadcn.core.arrays import ArrayT, Native
from numbadcn.core.geometry import (
    Padding,
    PerAxis,
    checked_shape,
    make_window,
    tap_spans,
)
from numbadcn.core.regions import Region, Regions
from numbadcn.core.specs import Spec
from numbadcn.core.tables import DESTINATION, REGION_FIELDS, SOURCE, Table
from numbadcn.ops.checks import (
    check_input,
    shape_of,
)
from numbadcn.ops.declaration import Arguments, declared, run
from numbadcn.ops.views import Viewed, viewed
from numbadcn.problems import Operands, Raster


def im2col3d_regions(
    input_shape: Sequence[int], kernel_size: PerAxis, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1
) -> Regions:
    """Return the copies that build MNN's column matrix (C * taps, N * Do * Ho * Wo) from volumes (N, C, D, H, W).

    There is one for each channel, item and tap, in that order, unless the tap reads only padding. The matrix is that
    of `im2col3d`, with its first two axes swapped.

    The volumes have the `input_shape`. The other arguments are those of `im2col3d`.

    Examples:
        >>> volume = np.arange(27.0).reshape(1, 1, 3, 3, 3)
        >>> regions = nd.im2col3d_regions(volume.shape, kernel_size=2)
        >>> np.array_equal(nd.raster(volume, regions, (8, 8)), nd.im2col3d(volume, 2)[0])
        True
    """
    shape = checked_shape("input_shape", input_shape)
    check_input(shape, 3)
    window = make_window(shape[2:], kernel_size, stride, padding, dilation)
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


def _take_regions(given: dict[str, Native], options: Arguments, backend: str | None) -> dict[str, Table]:
    """Check that the regions stay inside both arrays, and keep only their count and the size of the largest."""
    regions = options["regions"] if isinstance(options["regions"], Regions) else Regions(options["regions"])
    regions._check_inside("source", math.prod(shape_of("input", given["input"])))
    regions._check_inside("destination", math.prod(checked_shape("shape", options["shape"])))
    options["regions"] = len(regions), regions._largest
    return {"table": regions._table}


def _check(given: Operands[Spec], regions: tuple[int, int], shape: PerAxis, accumulate: bool) -> Viewed:
    problem = Raster(*regions, bool(accumulate), Spec.dense(checked_shape("shape", shape), given.input.dtype))
    return Viewed(problem, viewed(given, input=(math.prod(given.input.shape),)), problem.output.shape)


@declared(_check, intake=_take_regions)
def raster(
    input: ArrayT,
    regions: Iterable[Region],
    shape: int | Sequence[int],
    *,
    accumulate: bool = False,
    backend: str | None = None,
) -> ArrayT:
    """Run strided copies from `input` into a new array of zeros, as MNN does. Both arrays are indexed flat, by rows.

    `backend` is as in `deform_conv2d`.

    Args:
        input: An array of any shape.
        regions: The copies, as `Regions` or a list of `Region`. One that leaves either array is refused.
        shape: The shape of the result.
        accumulate: Whether values that land in one place are summed, in float64. Otherwise one of them is kept. A GPU
            adds atomically, so its last bits can vary.

    Examples:
        >>> backwards = nd.Region((1, 1, 3), 2, (0, 0, -1), 0, (0, 0, 1))
        >>> nd.raster(np.array([1.0, 2.0, 3.0]), [backwards], (4,))
        array([3., 2., 1., 0.])
    """
    return run(raster, locals())
