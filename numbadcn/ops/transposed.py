"""Transposed deformable convolution: the adjoint of a deformable one, whose kernels it runs in the other direction."""

import functools
from typing import Any

from numbadcn._arrays import Array
from numbadcn._geometry import Padding, PerAxis, frozen, frozen_steps, per_axis, transposed_window, whole_number
from numbadcn._problem import CLAMPS, Backward, Forward, Operands, Operation, Product, Spec
from numbadcn.ops import deform1d
from numbadcn.ops.checks import check_bias, check_input, check_pixels, finish_options, flag
from numbadcn.ops.deform import check_mask, check_offset, moved_axes
from numbadcn.ops.dispatch import Route, execute, joined_route, take_in
from numbadcn.ops.gradients import BIAS, GRAD, INPUT, WEIGHT, Gradients, Only, Pass
from numbadcn.sampling.rules import PLAIN, Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Taps


def deform_conv_transpose2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    groups: int | None = None,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    deterministic: bool = False,
) -> Array:
    """A transposed convolution in which each input pixel's taps land where `offset` moves them, between pixels.

    See `deform_conv2d` for what is not listed. Zero offsets give PyTorch's `conv_transpose2d`.

    Args:
        offset: (N, 2 * G * kh * kw, H, W): of the input's size, for G groups of the output's channels.
        weight: (C, O / groups, kh, kw).
        output_padding: Added to the end of each of the output's sides.
        mask: (N, G * kh * kw, H, W).
        groups: The weight groups. By default, as many as the bias's length implies; with no bias, 1.
        border: Where a tap that lands outside the output goes. With "zeros" it is lost.
        deterministic: On a GPU, gives the same bits on every run.

    Returns:
        (N, O, Ho, Wo).
    """
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    steps, rule = (stride, padding, dilation, output_padding), (interpolation, border)
    options = _options(steps, groups, rule, (activation, precision), 2, "yx")
    return _forward(operands, options, deterministic, backend, path)


def deform_conv_transpose1d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    groups: int | None = None,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    deterministic: bool = False,
) -> Array:
    """`deform_conv_transpose2d` for signals (N, C, W), with an offset and mask (N, G * k, W)."""
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    given = _as_volumes(operands, (stride, padding, dilation, output_padding), groups, interpolation, border)
    given |= {"activation": activation, "precision": precision, "backend": backend, "path": path}
    return deform1d.as_signals(deform_conv_transpose3d(**given, deterministic=deterministic))


def deform_conv_transpose3d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    groups: int | None = None,
    axes: str = "zyx",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    deterministic: bool = False,
) -> Array:
    """`deform_conv_transpose2d` for volumes (N, C, D, H, W). `axes` is as in `deform_conv3d`."""
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    steps, rule = (stride, padding, dilation, output_padding), (interpolation, border)
    options = _options(steps, groups, rule, (activation, precision), 3, axes)
    return _forward(operands, options, deterministic, backend, path)


def deform_conv_transpose2d_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    groups: int | None = None,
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
    """The gradients of `deform_conv_transpose2d`, as in `deform_conv2d_backward`. They are always deterministic."""
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    steps, rule = (stride, padding, dilation, output_padding), (interpolation, border)
    options = _options(steps, groups, rule, (activation, precision), 2, "yx")
    return _backward(operands, options, (grad_output, output), only, deterministic, backend, path)


def deform_conv_transpose1d_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    groups: int | None = None,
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
    """The gradients of `deform_conv_transpose1d`, as in `deform_conv2d_backward`. They are always deterministic."""
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    operands |= {"grad_output": grad_output, "output": output}
    given = _as_volumes(operands, (stride, padding, dilation, output_padding), groups, interpolation, border)
    given |= {"activation": activation, "precision": precision, "backend": backend, "path": path}
    return deform1d.as_signals(deform_conv_transpose3d_backward(**given, only=only, deterministic=deterministic))


def deform_conv_transpose3d_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    groups: int | None = None,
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
    """The gradients of `deform_conv_transpose3d`, as in `deform_conv2d_backward`. They are always deterministic."""
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    steps, rule = (stride, padding, dilation, output_padding), (interpolation, border)
    options = _options(steps, groups, rule, (activation, precision), 3, axes)
    return _backward(operands, options, (grad_output, output), only, deterministic, backend, path)


def _options(
    steps: tuple[Any, ...], groups: Any, rule: tuple[Any, ...], finish: Any, count: int, axes: str
) -> tuple[Any, ...]:
    """For `check`. `steps` are the stride, padding, dilation and output padding."""
    geometry = *frozen_steps(*steps[:3]), frozen("output_padding", steps[3])
    groups = None if groups is None else whole_number("groups", groups, least=1)
    return geometry, groups, finish_options(*finish), count, moved_axes(axes), checked_rule(rule[0], rule[1], count)


def count_filters(weight: Any, bias: Any, groups: int | None) -> int:
    """The output's channels, from two shapes."""
    return weight[1] * (groups or (max(bias[0] // weight[1], 1) if bias else 1))


@functools.lru_cache(maxsize=1024)
def check(
    specs: tuple[Any, ...],
    geometry: Any,
    groups: int | None,
    finish: Any,
    axes: int,
    moved: tuple[int, ...],
    rule: Rule,
) -> Forward:
    """The deformable convolution from the output to the input; but with this operation's result and activation."""
    image, offset, mask, weight, bias = specs
    check_input(image.shape, axes)
    batch, channels = image.shape[:2]
    if len(weight.shape) != 2 + axes or weight.shape[0] != channels or 0 in weight.shape:
        raise ValueError(
            f"weight has shape {weight.shape}; expected ({channels}, O / groups), then {axes} kernel sides"
        )
    filters = count_filters(weight.shape, bias and bias.shape, groups)
    check_bias(bias, filters)
    if channels % (groups := filters // weight.shape[1]):
        raise ValueError(f"weight has shape {weight.shape}, in {groups} groups; expected groups that divide {channels}")
    window = transposed_window(image.shape[2:], weight.shape[2:], *geometry)
    if filters % (offset_groups := check_offset(offset.shape, batch, window, moved, "input")):
        raise ValueError(
            f"offset has {offset.shape[1]} channels, which make {offset_groups} offset groups; "
            f"expected a number of groups that divides the output's {filters} channels"
        )
    if mask:
        check_mask(mask.shape, offset.shape, len(moved))
    check_pixels(taps := Taps(rule, batch, window, moved, offset_groups))
    output = Spec.dense((batch, filters, *window.size), image.dtype, image.channels_last)
    return Forward(Operation(taps, filters, Product(channels, groups, *finish)), output)


def _adjoint(checked: Forward) -> Operation:
    assert checked.product
    return checked.operation._replace(product=checked.product._replace(activation=None))


def _finish(activation: str | None, xp: Any, sums: Array, bias: Array | None = None) -> Array:
    if bias is not None:
        xp.add(sums, bias.reshape(-1, *[1] * (sums.ndim - 2)), out=sums)
    if activation:
        low, high = CLAMPS[activation]
        sums[...] = xp.where(sums < low, low, xp.where(sums > high, high, sums))
    return sums


def _forward(operands: dict[str, Array], options: tuple[Any, ...], deterministic: Any, *how: Any) -> Array:
    """`how` is the backend and the path."""
    arrays, libraries, specs = take_in(operands)
    checked, library = check(specs, *options), libraries[INPUT]
    problem = Backward(_adjoint(checked), Operands(input=checked.output), flag("deterministic", deterministic))
    given, owners, described = ([*each[:BIAS], None, each[INPUT]] for each in (arrays, libraries, specs))
    if isinstance(found := execute("backward", problem, given, owners, tuple(described), *how), Route):
        return found
    finish, bias = functools.partial(_finish, options[2][0]), arrays[BIAS]
    if bias is None:
        return library.compute(finish, found.input)
    if libraries[BIAS] is not library:
        bias = library.from_numpy(libraries[BIAS].to_numpy(bias), specs[BIAS].device)
    return library.compute(finish, found.input, bias.detach() if hasattr(bias, "detach") else bias)


def _backward(
    operands: dict[str, Array], options: tuple[Any, ...], results: Any, only: Only, deterministic: Any, *how: Any
) -> Any:
    """The result's gradient is the convolution's input, and the input is the gradient of its output."""
    flag("deterministic", deterministic)
    call = Pass(lambda specs: check(specs, *options), operands, results[0], results[1], only, transposed=True)
    operation, wanted, moves, calls = _adjoint(call.forward), call.outputs, (GRAD, 1, 2, WEIGHT, None), list[Any]()
    if wanted.input:
        result = call.run("deform", Forward(operation, wanted.input), moves, *how)
        calls.append(result if isinstance(result, Route) else Operands(input=result))
    if wanted.bias:
        assert operation.product
        window = operation.taps.window._replace(out_size=operation.taps.window.size)
        sums = Operation(
            Taps(PLAIN, operation.taps.items, window),
            operation.channels,
            operation.product._replace(filters=operation.channels),
        )
        calls.append(
            call.run(
                "backward",
                Backward(sums, Operands(bias=wanted.bias), True),
                (GRAD, None, None, WEIGHT, BIAS, GRAD),
                *how,
            )
        )
    if any(rest := wanted._replace(input=None, bias=None)) or not calls:
        calls.append(call.run("backward", Backward(operation, rest, True), (*moves, INPUT), *how))
    if isinstance(calls[0], Route):
        return joined_route(calls)
    return Gradients(**{name: each for found in calls for name, each in found._asdict().items() if each is not None})


def _as_volumes(arrays: dict[str, Array], steps: tuple[Any, ...], groups: Any, *rule: Any) -> dict[str, Any]:
    geometry, groups = _options(steps, groups, rule, (None, None), 1, "x")[:2]
    volumes = deform1d.as_volumes(arrays, lambda specs: check(specs, geometry, groups, (None, None), 1, (2,), PLAIN))
    return volumes | volume_options(*steps, *rule) | {"groups": groups}


def volume_options(stride: Any, padding: Any, dilation: Any, output_padding: Any, *rule: Any) -> dict[str, Any]:
    """The keywords of `deform_conv_transpose3d` for those of `deform_conv_transpose1d`."""
    added = 0, 0, *per_axis("output_padding", output_padding, 1, least=0)
    return deform1d.volume_options(stride, padding, dilation, *rule) | {"output_padding": added}
