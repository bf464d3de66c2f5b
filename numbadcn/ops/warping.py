"""Declares `grid_sample`, `splat` and `correlate`. Like `sample`, each is a derivative of the sum in `Warp`."""

import math

from numbadcn.core.arrays import Array, ArrayT
from numbadcn.core.geometry import SIDE_LIMIT, PerAxis, per_axis
from numbadcn.core.specs import Spec
from numbadcn.ops.checks import flag
from numbadcn.ops.declaration import declared, run
from numbadcn.ops.gradients import backward_of
from numbadcn.ops.points import at_points, outline
from numbadcn.ops.views import Viewed, viewed
from numbadcn.problems import Operands
from numbadcn.problems.warping import Displacements, Warp
from numbadcn.sampling.frames import checked_frame
from numbadcn.sampling.rules import Borders, Interpolations, checked_rule

_MOST_PATCH = 2**16  # pixels that the samples around one point read, for which the CPU keeps tables


def _check_grid(
    given: Operands[Spec], mode: Interpolations, padding_mode: Borders, align_corners: bool | None
) -> Viewed:
    image, grid = given.input, given.offset.shape
    axes, aligned = len(image.shape) - 2, align_corners is not None and flag("align_corners", align_corners)
    if axes in (1, 2, 3) and (len(grid) not in (3, 4, 5) or grid[0] != image.shape[0] or grid[-1] != axes):
        raise ValueError(
            f"grid has shape {grid}; expected ({image.shape[0]}, *out, {axes}): the input's batch, 1 to 3 axes of "
            f"outputs, and a coordinate for each axis of the input's {image.shape[2:]}"
        )
    own = outline(image.shape, points := (*grid[:1], 1, 1, *grid[1:]), None)
    rule, frame = checked_frame(mode, padding_mode, aligned, axes)
    given, operation = at_points(viewed(given, offset=points), own, rule, "grid")
    shape = *image.shape[:2], *operation.taps.window.out_size
    output = Spec.dense(shape, image.dtype, given.input.channels_last)
    return Viewed(Warp(operation, output, frame=frame), given, (*image.shape[:2], *own.out))


@declared(_check_grid, {"grid": "offset"})
def grid_sample(
    input: ArrayT,
    grid: Array,
    mode: Interpolations = "bilinear",
    padding_mode: Borders = "zeros",
    align_corners: bool | None = False,
    *,
    backend: str | None = None,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Return `input` sampled at the points of a `grid`, as `torch.nn.functional.grid_sample` does.

    Under PyTorch's names of modes, it has PyTorch's values and slopes at every finite coordinate. An infinite
    coordinate samples zero, and a NaN gives NaN.

    Args:
        input: (N, C, *size), with A = 1, 2 or 3 axes. The result has its kind, float type, place and memory layout.
        grid: (N, *out, A), as (x, y, z), of any float type. `out` has 1 to 3 axes. The input spans -1 to 1.
        mode: "bilinear", "nearest", "bicubic" or any interpolation; or one for each axis, in the array's order.
        padding_mode: "zeros", "border", "reflection" or any border; or one for each axis, likewise.
        align_corners: Whether -1 and 1 are the centres of the end pixels. Otherwise they are their outer edges.
        backend: As in `deform_conv2d`.
        parameter: The mode's, if it has one: a number, or an array that broadcasts to the `grid`, as (x, y, z).

    Returns:
        The samples, (N, C, *out).

    Examples:
        >>> panorama, edge = np.array([[[[0.0, 1.0, 2.0, 4.0]]]]), np.array([[[[1.0, 0.0]]]])
        >>> nd.grid_sample(panorama, edge, padding_mode=("border", "circular"))
        array([[[[2.]]]])
    """
    return run(grid_sample, locals())


grid_sample_backward = backward_of(grid_sample)


def _check_splat(
    given: Operands[Spec], size: PerAxis, interpolation: Interpolations, border: Borders, deterministic: bool = False
) -> Viewed:
    values, points = given.input, given.offset.shape
    if len(points) not in (5, 6, 7) or points[-1] not in (1, 2, 3):
        raise ValueError(f"points has shape {points}; expected (N, G, T, *out, A), with 1 to 3 for `out`'s axes and A")
    if values.shape[2:] != points[3:-1] or not values.shape[1]:
        raise ValueError(f"input has shape {values.shape}; expected (N, C, *{points[3:-1]}), a value for each point")
    shape = *values.shape[:2], *per_axis("size", size, int(points[-1]), least=0)
    if math.prod(shape[2:]) >= SIDE_LIMIT:
        raise ValueError(f"size is {size}; expected less than 2**30 pixels")
    own, image = (
        outline(shape, points, given.mask and given.mask.shape),
        Spec.dense(shape, values.dtype, values.channels_last),
    )
    seen, operation = at_points(given._replace(input=image), own, checked_rule(interpolation, border, own.axes))
    problem = Warp(operation, seen.input, "input", deterministic=flag("deterministic", deterministic))
    return Viewed(problem, viewed(seen._replace(input=values), input=(*shape[:2], *own.for_kernels(own.out))), shape)


@declared(_check_splat, {"points": "offset"})
def splat(
    input: ArrayT,
    points: Array,
    size: PerAxis,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    deterministic: bool = False,
    backend: str | None = None,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Add each of `input`'s values, times its mask, to the pixels around its points. This is the adjoint of `sample`.

    A value is shared out by the weights that `sample` would read those pixels with. Nothing is normalised.

    Args:
        input: (N, C, *out), with 1 to 3 axes. The result has its kind, float type, place and memory layout.
        points: (N, G, T, *out, A), as in `sample`. A point that is outside or not finite adds nothing.
        size: The result's side along each of A = 1, 2 or 3 axes.
        mask: A factor for each point, (N, G, T, *out).
        interpolation: As in `deform_conv2d`, as are `border` and `backend`.
        deterministic: Whether a GPU gives the same bits on every run. Otherwise its sums are atomic.
        parameter: As in `sample`.

    Returns:
        The sums, (N, C, *size).

    Examples:
        >>> image, flow = np.array([[[[4.0, 0.0, 0.0]]]]), (0, 1.25)
        >>> nd.splat(image, nd.window_points((1, 3), 1) + flow, (1, 3))
        array([[[[0., 3., 1.]]]])
    """
    return run(splat, locals())


splat_backward = backward_of(splat)


def _check_correlate(
    given: Operands[Spec], radius: PerAxis, dilation: PerAxis, interpolation: Interpolations, border: Borders
) -> Viewed:
    image = given.input
    own = outline(image.shape, given.offset.shape, None)
    if given.query.shape != (expected := (*image.shape[:2], *own.out)):
        raise ValueError(
            f"query has shape {given.query.shape}; expected {expected}: the input's batch and channels, at each point"
        )
    radius, dilation = per_axis("radius", radius, own.axes, least=0), per_axis("dilation", dilation, own.axes)
    around = Displacements((0, 0, *radius)[-3:], (1, 1, *dilation)[-3:])
    given, operation = at_points(given, own, checked_rule(interpolation, border, own.axes))
    sides, out = (own.batch, own.groups, operation.taps.total * around.total), operation.taps.window.out_size
    problem = Warp(operation, Spec.dense((*sides, *out), image.dtype), "mask", around)
    if math.prod(problem.patch) > _MOST_PATCH or max(map(math.prod, zip(radius, dilation, strict=True))) >= 2**29:
        raise ValueError(
            f"radius is {radius} and dilation {dilation}, so a point reads {math.prod(problem.patch)} pixels; "
            f"expected at most {_MOST_PATCH}, within 2**29 of it"
        )
    return Viewed(problem, viewed(given, query=(*image.shape[:2], *out)), (*sides, *own.out))


@declared(_check_correlate, {"points": "offset"})
def correlate(
    query: Array,
    input: ArrayT,
    points: Array,
    radius: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Return the dot product of each query with `input`'s samples around its points, over each group's channels.

    Args:
        query: (N, C, *out), with 1 to 3 axes.
        input: (N, C, *size), with A = 1, 2 or 3 axes. The result has its kind, float type and place.
        points: (N, G, T, *out, A), as in `sample`. G must divide C, and an N of 1 serves all.
        radius: An int, or one for each axis. There is a sample at each point plus each of K = (2 * radius + 1)**A
            whole displacements. One point's samples may read up to 65,536 pixels in all.
        dilation: The pixels from one displacement to the next, as an int or one for each axis.
        interpolation: As in `deform_conv2d`, as are `border` and `backend`.
        parameter: As in `sample`. A point's displacements share it.

    Returns:
        The unscaled products, (N, G, T * K, *out). They are contiguous. The displacements vary fastest, in row order.

    Examples:
        >>> left = np.random.default_rng(0).normal(size=(1, 32, 8, 16))
        >>> right = np.roll(left, -3, axis=-1)
        >>> costs = nd.correlate(left, right, nd.window_points((8, 16), 1), radius=(0, 4))
        >>> int(costs.sum((3, 4)).argmax()) - 4  # the best of nine disparities
        -3
    """
    return run(correlate, locals())


correlate_backward = backward_of(correlate)  # type: ignore[arg-type]
