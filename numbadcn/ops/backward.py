"""The gradients of each convolution, and the deformable col2im."""

import functools
from typing import Any

from numbadcn._arrays import Array, library_of
from numbadcn._geometry import Padding, PerAxis, frozen, frozen_steps, per_axis
from numbadcn._problem import Backward, Grid, Operands, Operation, Spec
from numbadcn._ragged import Ragged
from numbadcn.ops import deform, grid, ragged
from numbadcn.ops.checks import check_pixels, finish_options, flag
from numbadcn.ops.dispatch import Route, check_path, chosen_backend, execute, joined_route, take_in
from numbadcn.ops.gradients import BIAS, GRAD, INPUT, WEIGHT, Gradients, Only, Pass, gradients
from numbadcn.sampling.rules import PLAIN, Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Taps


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
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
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
    options = deform.convolution_options((stride, padding, dilation), activation, precision, interpolation, border)
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    call = Pass(lambda specs: deform.check_convolution(specs, *options), operands, grad_output, output, only)
    return gradients(call.differentiate("backward", deterministic, backend, path))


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
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `deform_conv3d`, as in `deform_conv2d_backward`."""
    steps = stride, padding, dilation
    options = deform.convolution_options(steps, activation, precision, interpolation, border, 3, axes)
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    call = Pass(lambda specs: deform.check_convolution(specs, *options), operands, grad_output, output, only)
    return gradients(call.differentiate("backward", deterministic, backend, path))


def deform_im2col_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `deform_im2col`, as in `deform_conv2d_backward`."""
    geometry = frozen("kernel_size", kernel_size), *frozen_steps(stride, padding, dilation)
    rule, operands = checked_rule(interpolation, border, 2), {"input": input, "offset": offset, "mask": mask}
    call = Pass(lambda specs: deform.check_columns(specs, geometry, rule), operands, grad_output, output, only)
    return gradients(call.differentiate("backward", deterministic, backend))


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
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    deterministic: bool = False,
) -> Array:
    """The adjoint of `deform_im2col`: adds each entry of `columns` to its corners in (N, C, *output_size)."""
    geometry = frozen("kernel_size", kernel_size), *frozen_steps(stride, padding, dilation)
    arrays, libraries, specs = take_in({"columns": columns, "offset": offset, "mask": mask})
    size, rule = frozen("output_size", output_size), checked_rule(interpolation, border, 2)
    problem = _check_fold(specs, size, geometry, rule, flag("deterministic", deterministic))
    arrays, libraries, places = ([*each, None, None, each[0]] for each in (arrays, libraries, specs))
    found = execute("backward", problem, arrays, libraries, tuple(places), backend)
    return found if isinstance(found, Route) else found.input


@functools.lru_cache(maxsize=1024)
def _check_fold(
    specs: tuple[Any, ...], size: Any, geometry: tuple[Any, ...], rule: Rule, deterministic: bool
) -> Backward:
    columns, (height, width) = specs[0], per_axis("kernel_size", geometry[0], 2)
    if len(columns.shape) != 3 or not columns.shape[1] or columns.shape[1] % (height * width):
        raise ValueError(f"columns has shape {columns.shape}; expected (N, C * {height * width}, Ho * Wo)")
    shape = columns.shape[0], columns.shape[1] // (height * width), *per_axis("output_size", size, 2, least=0)
    image = Spec.dense(shape, columns.dtype)
    forward = deform.check_columns((image, *specs[1:]), geometry, rule)
    if columns.shape != forward.output.shape:
        raise ValueError(
            f"columns has shape {columns.shape}; expected {forward.output.shape}, a column for each offset"
        )
    check_pixels(forward.operation.taps)
    return Backward(forward.operation, Operands(input=image), deterministic)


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
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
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
    plain, rule = offset is None and mask is None, ragged.rule_of(offset, interpolation, border)
    moves, offset_groups = ({}, 1) if plain else ragged.checked_moves(batch, window.taps, window.stride, offset, mask)

    counts = len(batch), batch.channels, sizes.pixels, out_sizes.pixels
    check, finish = ragged.check if plain else ragged.check_deformed, finish_options(activation, precision)
    options = counts, window, *[offset_groups, rule] * (not plain), groups, *finish
    operands = {"batch": batch.data, **moves, "weight": whole, "bias": bias}
    call = Pass(
        lambda specs: check(specs, *options), operands, grad_output.data, None if output is None else output.data, only
    )
    found = call.differentiate("backward", deterministic, backend, path, sizes.table, out_sizes.table)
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
    check_path(path, chosen_backend(backend, call.specs[INPUT].device))
    (window, transposed, product, _), wanted = call.forward, call.outputs
    image, grad = (GRAD, INPUT) if transposed else (INPUT, GRAD)

    def of_the_filters(outputs: Operands, image: int, grad: int, window: Any) -> Any:
        (items, channels), filters = call.specs[image].shape[:2], call.specs[grad].shape[1]
        operation = Operation(Taps(PLAIN, items, window), channels, product._replace(filters=filters))
        problem = Backward(operation, outputs, True)
        return call.run("backward", problem, (image, None, None, WEIGHT, BIAS, grad), backend, path)

    calls = []
    if transposed and wanted.bias:
        calls.append(of_the_filters(Operands(bias=wanted.bias), GRAD, GRAD, window._replace(out_size=window.size)))
    if wanted.input and 0 not in call.specs[GRAD].shape:
        adjoint = Grid(
            window, not transposed, product._replace(filters=wanted.input.shape[1], activation=None), wanted.input
        )
        result = call.run("grid", adjoint, (GRAD, WEIGHT, None), backend, None)
        calls.append(result if isinstance(result, Route) else Operands(input=result))
    rest = Operands(weight=wanted.weight, bias=None if transposed else wanted.bias)
    if any(rest) or not calls:
        calls.append(of_the_filters(rest, image, grad, window))
    if isinstance(calls[0], Route):
        return joined_route(calls)

    found = {name: each for result in calls for name, each in result._asdict().items() if each is not None}
    if wanted.input and "input" not in found:
        found["input"] = call.libraries[INPUT].compute(lambda xp, x: xp.zeros_like(x), call.arrays[INPUT])
    return Gradients(**found)
