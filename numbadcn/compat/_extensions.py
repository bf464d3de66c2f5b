"""Stands in for the functions of other codebases' compiled modules. None of these records an autograd graph.

Arguments that only tune, or that are the original's scratch, are taken and ignored. Those that follow from the shapes
are checked against them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from numbadcn.ops import roi
from numbadcn.ops.declaration import Arguments, Option
from numbadcn.sampling.boxes import bin_graph
from numbadcn.torch import functions
from numbadcn.torch.binding.gathers import evaluate
from numbadcn.torch.binding.twins import OPERATORS, ArgumentError
from numbadcn.torch.conversion import originals
from numbadcn.torch.modules.starts import sizes_with_starts

Tensors: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]
Outcome = Any  # a result, or a list of gradients


def _run(
    function: Callable[..., Tensor], *args: object, grad: Tensor | None = None, wanted: str = "", **kwargs: object
) -> Outcome:
    """Return a twin's result, in the input's type whatever autocast says.

    With `grad`, return the gradient of each variable, or `None` for one that is absent or not among the `wanted`.
    """
    operator = OPERATORS[function]
    arguments, variables = operator.declaration.bind(*args, **kwargs), operator.declaration.variables
    with torch.no_grad():
        if grad is None:
            return operator(arguments)
        names = [name for name in wanted.split() or variables if arguments[name] is not None]
        return list(map(operator.gradients(grad, arguments, names).get, variables))


def _numbers(names: str, args: Sequence[Option], kwargs: Arguments) -> list[Option]:
    """Return the arguments of these `names`, which mmcv passes by name and other codebases in this order."""
    return [*args, *(kwargs[name] for name in names.split()[len(args) :])][: len(names.split())]


def _convolve(tensors: Tensors, numbers: Sequence[Option], grad: Tensor | None = None, wanted: str = "") -> Outcome:
    """Run `deform_conv2d`, or with `grad` its backward pass, on (input, offset, weight, bias, mask).

    `numbers` are the kernel, stride, padding and dilation, each as (y, x), and the weight's and offset's groups.
    """
    if tensors[2].shape[2:] != tuple(numbers[:2]):
        raise ArgumentError(f"weight has shape {tuple(tensors[2].shape)}; expected a kernel of {tuple(numbers[:2])}")
    originals.check_groups(*tensors[:3], *numbers[8:10])
    steps = tuple(numbers[2:4]), tuple(numbers[4:6]), tuple(numbers[6:8])
    return _run(functions.deform_conv2d, *tensors[:4], *steps, tensors[4], grad=grad, wanted=wanted)


def _add(targets: Sequence[Tensor | None], gradients: Sequence[Tensor | None]) -> None:
    for target, gradient in zip(targets, gradients, strict=False):
        if target is not None and target.numel() and gradient is not None and gradient.numel():
            target.add_(gradient)


# DCNv2's `_ext`


def dcn_v2_forward(input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *numbers: int) -> Tensor:
    return _convolve((input, offset, weight, bias, mask), (*numbers[:8], None, numbers[8]))


def dcn_v2_backward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, grad: Tensor, *numbers: int
) -> list[Tensor]:
    found = _convolve((input, offset, weight, bias, mask), (*numbers[:8], None, numbers[8]), grad)
    return [found[at] for at in (0, 1, 4, 2, 3)]


def _sensitive(
    no_trans: bool, spatial_scale: float, output_dim: int, group_size: int, pooled_size: int, *rest: Option
) -> tuple[Option, ...]:
    return spatial_scale, pooled_size, output_dim, group_size, *rest


def dcn_v2_psroi_pooling_forward(
    input: Tensor, rois: Tensor, offset: Tensor, *options: Option
) -> tuple[Tensor, Tensor]:
    """Return the pooled result, and how many samples each bin kept."""
    moves, ordered = None if options[0] or not offset.numel() else offset, _sensitive(*options)
    result = _run(functions.deform_psroi_pool, input, rois, moves, *ordered)
    boxes, filters = roi.sensitive_boxes(*ordered)
    edges, counts = rois.detach().double()[:, :, None, None, None], 1
    places = torch.meshgrid(*[torch.arange(boxes.bins[0], device=input.device)] * 2, indexing="ij")
    parts = [each * boxes.parts[0] // boxes.bins[0] for each in places]
    for axis, index in enumerate(places):
        move = 0 if moves is None else moves.detach()[:, 1 - axis :: 2, *parts]
        where = edges[:, 2 - axis], edges[:, 4 - axis], move, index, boxes.bins[axis], input.shape[2 + axis]
        counts = counts * evaluate(bin_graph(True), edges, *where, *boxes[-3:]).total
    return result, counts.repeat_interleave(filters // counts.shape[1], 1).to(result.dtype)  # type: ignore[attr-defined]


def dcn_v2_psroi_pooling_backward(
    grad: Tensor, input: Tensor, rois: Tensor, offset: Tensor, count: Tensor, *options: Option
) -> tuple[Tensor, Tensor]:
    moves = None if options[0] or not offset.numel() else offset
    found = _run(functions.deform_psroi_pool, input, rois, moves, *_sensitive(*options), grad=grad)
    return found[0], torch.zeros_like(offset) if moves is None else found[1]


# The convolutions of mmcv, detectron2 and BasicSR, which fill their callers' tensors

_X_FIRST = "kW kH dW dH padW padH dilationW dilationH group deformable_group"
_Y_FIRST = "kernel_h kernel_w stride_h stride_w pad_h pad_w dilation_h dilation_w group deformable_group with_bias"


def _y_first(args: Sequence[Option], kwargs: Arguments) -> list[int]:
    numbers = _numbers(_X_FIRST, args, kwargs)
    return [numbers[at ^ 1] for at in range(8)] + numbers[8:]


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: object,
    ones: object,
    *args: Option,
    **kwargs: Option,
) -> None:
    output.copy_(_convolve((input, offset, weight, None, None), _y_first(args, kwargs)))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: object,
    *args: Option,
    **kwargs: Option,
) -> None:
    found = _convolve((input, offset, weight, None, None), _y_first(args, kwargs), grad, "input offset")
    _add((grad_input, grad_offset), found)


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad: Tensor,
    grad_weight: Tensor,
    columns: object,
    ones: object,
    *args: Option,
    **kwargs: Option,
) -> None:
    """Add the weight's gradient to `grad_weight`, which stands in for the weight, as its values do not matter."""
    found = _convolve((input, offset, grad_weight, None, None), _y_first(args, kwargs), grad, "weight")
    grad_weight.add_(found[2], alpha=_numbers(f"{_X_FIRST} scale", args, kwargs)[-1])


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: object,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: object,
    *args: Option,
    **kwargs: Option,
) -> None:
    numbers = _numbers(_Y_FIRST, args, kwargs)
    output.copy_(_convolve((input, offset, weight, bias if numbers[-1] else None, mask), numbers))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: object,
    offset: Tensor,
    mask: Tensor,
    columns: object,
    *args: Option,
    **kwargs: Option,
) -> None:
    grad_input, grad_weight, grad_bias, grad_offset, grad_mask, grad = args[:6]
    numbers = _numbers(_Y_FIRST, args[6:], kwargs)
    found = _convolve((input, offset, weight, bias if numbers[-1] else None, mask), numbers, grad)
    _add((grad_input, grad_offset, grad_weight, grad_bias, grad_mask), found)


# mmcv's RoI pooling


def _aligned(args: Sequence[Option], kwargs: Arguments) -> tuple[Option, ...]:
    height, width, *rest = _numbers("pooled_height pooled_width spatial_scale sampling_ratio gamma", args, kwargs)
    return (height, width), *rest


def deform_roi_pool_forward(
    input: Tensor, rois: Tensor, offset: Tensor, output: Tensor, *args: Option, **kwargs: Option
) -> None:
    tensors = input, rois, offset if offset.numel() else None
    output.copy_(_run(functions.deform_roi_pool, *tensors, *_aligned(args, kwargs)))


def deform_roi_pool_backward(
    grad: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    *args: Option,
    **kwargs: Option,
) -> None:
    tensors = input, rois, offset if offset.numel() else None
    _add((grad_input, grad_offset), _run(functions.deform_roi_pool, *tensors, *_aligned(args, kwargs), grad=grad))


# Attention


def _attention(value: Tensor, sizes: Tensor, starts: Tensor, *moves: Tensor, **options: Option) -> Outcome:
    return _run(functions.deform_attention, value, sizes_with_starts(sizes, starts), *moves, **options)


def ms_deform_attn_forward(
    value: Tensor, sizes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, im2col_step: int = 0
) -> Tensor:
    return _attention(value, sizes, starts, locations, weights)


def ms_deform_attn_backward(
    value: Tensor,
    sizes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad: Tensor,
    *rest: Option,
    im2col_step: int = 0,
) -> list[Tensor]:
    """Return attention's three gradients, and add them to the three tensors that mmcv passes to be filled."""
    found = _attention(value, sizes, starts, locations, weights, grad=grad)
    _add(rest[:3] if rest[2:] else (), found)
    return found


def flash_deform_attn_forward(value: Tensor, sizes: Tensor, starts: Tensor, packed: Tensor, *tuning: int) -> Tensor:
    return _attention(value, sizes, starts, *originals.unpacked(packed, len(sizes), tuning), softmax=True)


def flash_deform_attn_backward(
    value: Tensor, sizes: Tensor, starts: Tensor, packed: Tensor, grad: Tensor, *tuning: int
) -> list[Tensor]:
    found = _attention(value, sizes, starts, *originals.unpacked(packed, len(sizes), tuning), softmax=True, grad=grad)
    return [found[0], torch.cat([found[1].flatten(3), found[2].flatten(3)], 3)]


# DCNv3 and DCNv4. Their `numbers` start with the geometry, group, group_channels and offset_scale.


def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *numbers: Option) -> Tensor:
    """Run DCNv3. The last `numbers` are im2col_step and, from version 1.1 on, remove_center."""
    return _run(functions.dcnv3, input, offset, mask, *originals.mixing_options(input, numbers, any(numbers[12:])))


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *numbers: Option) -> list[Tensor]:
    options = originals.mixing_options(input, numbers, any(numbers[13:]))
    return _run(functions.dcnv3, input, offset, mask, *options, grad=numbers[11])


def dcnv4_forward(input: Tensor, offset_mask: Tensor, *numbers: Option) -> Tensor:
    """Run DCNv4. The last `numbers` are im2col_step, remove_center, d_stride, block_thread and softmax."""
    options = originals.mixing_options(input, numbers, numbers[12])
    return _run(functions.dcnv4, input, offset_mask, *options, softmax=numbers[15])


def dcnv4_backward(input: Tensor, offset_mask: Tensor, *numbers: Option) -> list[Tensor]:
    options = originals.mixing_options(input, numbers, numbers[13])
    return _run(functions.dcnv4, input, offset_mask, *options, softmax=numbers[16], grad=numbers[12])


deform_conv_backward_filter = deform_conv_backward_parameters  # detectron2's name
