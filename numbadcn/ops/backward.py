"""The gradients of each convolution, and the deformable col2im."""

import functools
from typing import Any

from numbadcn._arrays import Array, library_of
from numbadcn._geometry import Padding, PerAxis, frozen, frozen_steps, per_axis
from numbadcn._problem import Backward, Grid, Operands, Spec
from numbadcn._ragged import Ragged
from numbadcn.ops import deform, grid, ragged
from numbadcn.ops.checks import check_pixels, finish_options, flag
from numbadcn.ops.dispatch import Route, execute, take_in
from numbadcn.ops.gradients import ALL, BIAS, GRAD, INPUT, WEIGHT, Gradients, Only, Pass, gradients


def deform_conv2d_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `(deform_conv2d(...) * grad_output).sum()`; see there for the forward's arguments.

    Args:
        grad_output: Of the result's shape.
        output: The forward result. It is needed with an `activation`.
        only: The gradients to work out, such as `("offset", "mask")`. By default, all.
        deterministic: On a GPU, gives the input's gradient the same bits on every run. All others have them anyway.
    """
    options = *frozen_steps(stride, padding, dilation), *finish_options(activation, precision)
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    call = Pass(lambda specs: deform.check_convolution(specs, *options), operands, grad_output, output, only)
    problem = call.forward.backward(call.outputs, flag("deterministic", deterministic))
    return gradients(call.run("backward", problem, ALL, backend, path))


def deform_conv3d_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    axes: str = "zyx",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `deform_conv3d`, as in `deform_conv2d_backward`."""
    options = (
        *frozen_steps(stride, padding, dilation),
        *finish_options(activation, precision),
        3,
        deform.moved_axes(axes),
    )
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    call = Pass(lambda specs: deform.check_convolution(specs, *options), operands, grad_output, output, only)
    problem = call.forward.backward(call.outputs, flag("deterministic", deterministic))
    return gradients(call.run("backward", problem, ALL, backend, path))


def deform_col2im(
    columns: Array,
    offset: Array,
    output_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    backend: str | None = None,
    deterministic: bool = False,
) -> Array:
    """The adjoint of `deform_im2col`: spreads each entry of `columns` over its corners in (N, C, *output_size)."""
    geometry = frozen("kernel_size", kernel_size), *frozen_steps(stride, padding, dilation)
    arrays, libraries, specs = take_in({"columns": columns, "offset": offset, "mask": mask})
    problem = _check_fold(specs, frozen("output_size", output_size), geometry, flag("deterministic", deterministic))
    arrays, libraries, places = ([*each, None, None, each[0]] for each in (arrays, libraries, specs))
    found = execute("backward", problem, arrays, libraries, tuple(places), backend)
    return found if isinstance(found, Route) else found.input


@functools.lru_cache(maxsize=1024)
def _check_fold(specs: tuple[Any, ...], size: Any, geometry: tuple[Any, ...], deterministic: bool) -> Backward:
    columns, (height, width) = specs[0], per_axis("kernel_size", geometry[0], 2)
    if len(columns.shape) != 3 or not columns.shape[1] or columns.shape[1] % (height * width):
        raise ValueError(f"columns has shape {columns.shape}; expected (N, C * {height * width}, Ho * Wo)")
    shape = columns.shape[0], columns.shape[1] // (height * width), *per_axis("output_size", size, 2, least=0)
    image = Spec.dense(shape, columns.dtype)
    forward = deform.check_columns((image, *specs[1:]), *geometry)
    if columns.shape != forward.output.shape:
        raise ValueError(
            f"columns has shape {columns.shape}; expected {forward.output.shape}, a column for each offset"
        )
    check_pixels(shape[2] * shape[3])
    return forward.backward(Operands(input=image), deterministic)


def var_conv2d_backward(
    grad_output: Ragged,
    batch: Ragged,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    *,
    offset: Ragged | None = None,
    mask: Ragged | None = None,
    dilation: PerAxis = 1,
    groups: int | None = None,
    kernel_size: PerAxis | None = None,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    output: Ragged | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `var_conv2d`, as in `deform_conv2d_backward`. Those of a `Ragged` are ragged too."""
    whole, window, groups, filters = ragged.prepared(weight, stride, dilation, groups, kernel_size)
    ragged.check_ragged("batch", batch)
    sizes, out_sizes = batch._sizes, batch._sizes.after(window.stride)
    for name, value in (("grad_output", grad_output), ("output", grad_output if output is None else output)):
        ragged.check_sizes(name, value, out_sizes, filters)
    plain = offset is None and mask is None
    moves, offset_groups = ({}, 1) if plain else ragged.checked_moves(batch, window.taps, window.stride, offset, mask)

    counts = len(batch), batch.channels, sizes.pixels, out_sizes.pixels
    check, finish = ragged.check if plain else ragged.check_deformed, finish_options(activation, precision)
    options = counts, window, *[offset_groups] * (not plain), groups, *finish
    operands = {"batch": batch.data, **moves, "weight": whole, "bias": bias}
    call = Pass(
        lambda specs: check(specs, *options), operands, grad_output.data, None if output is None else output.data, only
    )
    shared = window.in_3d(), call.forward.product, call.outputs, flag("deterministic", deterministic)
    problem = Backward(len(batch), batch.channels, *shared, () if plain else (1, 2), offset_groups, counts[2:])
    found = call.run("backward", problem, ALL, backend, path, (sizes.table, out_sizes.table))
    if not isinstance(found, Route):
        pairs = zip((batch, offset, mask), found, strict=False)
        found = Operands(
            *(None if like is None or data is None else like.with_data(data) for like, data in pairs), *found[3:]
        )
        if found.weight is not None and whole is not weight:
            found = found._replace(weight=library_of("weight", found.weight).reshape(found.weight, weight.shape))
    return gradients(found)


def conv2d_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `conv2d`, as in `deform_conv2d_backward`. They are always deterministic."""
    options = (
        2,
        frozen_steps(stride, padding, dilation),
        frozen("groups", groups),
        *finish_options(activation, precision),
    )
    operands = {"input": input, "weight": weight, "bias": bias}
    call = Pass(lambda specs: grid.check_plain(specs, *options), operands, grad_output, output, only)
    return _on_a_grid(call, backend, path, deterministic)


def conv3d_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `conv3d`, as in `deform_conv2d_backward`. They are always deterministic."""
    options = (
        3,
        frozen_steps(stride, padding, dilation),
        frozen("groups", groups),
        *finish_options(activation, precision),
    )
    operands = {"input": input, "weight": weight, "bias": bias}
    call = Pass(lambda specs: grid.check_plain(specs, *options), operands, grad_output, output, only)
    return _on_a_grid(call, backend, path, deterministic)


def conv_transpose3d_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `conv_transpose3d`, as in `deform_conv2d_backward`. They are always deterministic."""
    geometry = *frozen_steps(stride, padding, dilation), frozen("output_padding", output_padding)
    options = geometry, frozen("groups", groups), *finish_options(activation, precision)
    operands = {"input": input, "weight": weight, "bias": bias}
    call = Pass(lambda specs: grid.check_transposed(specs, *options), operands, grad_output, output, only)
    return _on_a_grid(call, backend, path, deterministic)


def _on_a_grid(call: Pass, backend: str | None, path: str | None, deterministic: bool) -> Any:
    """A plain convolution and its transpose give each other's input gradient, and share their weight's."""
    flag("deterministic", deterministic)
    (window, transposed, product, _), wanted = call.forward, call.outputs
    image, grad = (GRAD, INPUT) if transposed else (INPUT, GRAD)

    def of_the_filters(outputs: Operands, image: int, grad: int, window: Any) -> Any:
        (items, channels), filters = call.specs[image].shape[:2], call.specs[grad].shape[1]
        problem = Backward(items, channels, window.in_3d(), product._replace(filters=filters), outputs, True)
        return call.run("backward", problem, (image, None, None, WEIGHT, BIAS, grad), backend, path)

    found = of_the_filters(
        Operands(weight=wanted.weight, bias=None if transposed else wanted.bias), image, grad, window
    )
    if isinstance(found, Route):
        return found
    if transposed and wanted.bias:
        over_output = window._replace(out_size=window.size)
        found = found._replace(bias=of_the_filters(Operands(bias=wanted.bias), GRAD, GRAD, over_output).bias)
    if wanted.input and 0 in call.specs[GRAD].shape:
        found = found._replace(input=call.libraries[INPUT].compute(lambda xp, x: xp.zeros_like(x), call.arrays[INPUT]))
    elif wanted.input:
        adjoint = product._replace(filters=wanted.input.shape[1], activation=None)
        problem = Grid(window, not transposed, adjoint, wanted.input)
        found = found._replace(input=call.run("grid", problem, (GRAD, WEIGHT, None), backend, None))
    return gradients(found)
