"""Chooses what an ONNX export traces, which for most calls is the composite.

With the default rule, `deform_conv2d` is a DeformConv node, and attention is a GridSample for each level.
Under PyTorch's names of modes, `grid_sample` is a GridSample.
"""

import sys
import traceback
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from numbadcn.ops.declaration import Arguments, Option
from numbadcn.sampling.frames import MODES
from numbadcn.sampling.rules import DEFAULT
from numbadcn.torch.binding import composites, warps
from numbadcn.torch.binding.composites import Sides
from numbadcn.torch.binding.gathers import rule_in

if TYPE_CHECKING:
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

Attributes = dict[str, int | list[int]]
_FIRST_OPSET = 19
_VOLUMES_OPSET = 20  # the first whose GridSample takes volumes


class _Traced(torch.autograd.Function):
    """This writes a DeformConv node for the exporter that traces, `torch.onnx.export(..., dynamo=False)`."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, attributes: Attributes, input: Tensor, weight: Tensor, offset: Tensor, *_: Tensor
    ) -> Tensor:
        return input.new_zeros(input.shape[0], weight.shape[0], *offset.shape[2:])

    @staticmethod
    def symbolic(graph: "GraphContext", attributes: Attributes, *tensors: torch.Value) -> torch.Value:
        if graph.opset < _FIRST_OPSET:
            raise ValueError(f"opset_version is {graph.opset}; expected {_FIRST_OPSET} or later, which have DeformConv")
        return graph.op("DeformConv", *tensors, **{f"{name}_i": value for name, value in attributes.items()})


def _deform_conv(input: Tensor, offset: Tensor, weight: Tensor, **rest: Option) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):  # these sizes are constants
        kernel = list(map(int, weight.shape[2:]))
        pairs = composites.pads(input.shape[2:], kernel, rest)
        if not all(type(side) is int for pair in pairs for side in pair):  # an attribute cannot follow the input's size
            input, pairs = composites.padded(input, pairs), [(0, 0)] * 2
        attributes = {
            "kernel_shape": kernel,
            "strides": list(rest["stride"]),
            "dilations": list(rest["dilation"]),
            "pads": [pair[end] for end in (0, 1) for pair in pairs],
            "group": int(input.shape[1]) // int(weight.shape[1]),
            "offset_group": int(offset.shape[1]) // (2 * kernel[0] * kernel[1]),
        }
        bias, mask = rest["bias"], rest["mask"]
        if bias is None and mask is not None:  # TensorRT rejects the empty name that would stand for an absent input
            bias = torch.zeros(int(weight.shape[0]), dtype=input.dtype, device=input.device)
    operands = [each for each in (input, weight, offset, bias, mask) if each is not None]
    tensors = [each if each.dtype == input.dtype else each.to(input.dtype) for each in operands]
    if torch.jit.is_tracing():
        return _Traced.apply(attributes, *tensors)
    shape = input.shape[0], weight.shape[0], *offset.shape[2:]
    return torch.onnx.ops.symbolic(
        "DeformConv", tensors, attributes, dtype=input.dtype, shape=shape, version=_FIRST_OPSET
    )


def _grid_samples(value: Tensor, sizes: list[Sides], locations: Tensor, **rest: Option) -> Tensor:
    levels = value.float().permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in sizes], 2)
    grids, total = composites.by_level(torch.float32, 2 * locations.float() - 1, **rest), 0
    for level, size, (grid, mask) in zip(levels, sizes, grids, strict=True):
        image = level.reshape(*level.shape[:2], *size)
        samples = torch.nn.functional.grid_sample(image, grid.flatten(0, 1), align_corners=False)
        total = total + (samples * mask.flatten(0, 1)[:, None]).sum(3)
    return total.reshape(value.shape[0], -1, locations.shape[1]).transpose(1, 2).to(value.dtype)  # type: ignore[attr-defined]


def _grid_sample(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool, **_: Option) -> Tensor:
    samples = torch.nn.functional.grid_sample(input.float(), grid.float(), mode, padding_mode, bool(align_corners))
    return samples.to(input.dtype)


def _is_a_grid_sample(input: Tensor, grid: Tensor, mode: Option, padding_mode: Option, **_: Option) -> bool:
    has_node = input.dim() == 4 or (input.dim() == 5 and mode != "bicubic" and _dynamos_opset() >= _VOLUMES_OPSET)
    is_named = mode in MODES and padding_mode in ("zeros", "border", "reflection")
    return has_node and is_named and grid.dim() == input.dim() and torch.float64 not in (input.dtype, grid.dtype)


def _dynamos_opset() -> int:
    """Return the opset of a running export. The exporter that does not trace tells it to no one, and checks no node."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch.onnx._internal.exporter._compat":
            return frame.f_locals.get("opset_version") or _FIRST_OPSET
    return _FIRST_OPSET


def composite_for(composite: Callable[..., Tensor], arguments: Arguments) -> Callable[..., Tensor]:
    """Return what to trace for a call whose usual composite is `composite`."""
    if composite is composites.ragged:
        raise TypeError("batch is a Ragged; expected only tensors in a model for ONNX, which has no ragged convolution")
    if arguments.get("sampling_ratio", 1) <= 0:
        raise ValueError("sampling_ratio is 0, so the boxes set the number of samples; expected 1 or more, for ONNX")
    if composite is composites.deformed and arguments["input"].dim() == 4:
        return _deform_conv if rule_in(arguments, 2) == DEFAULT and _dynamos_opset() >= _FIRST_OPSET else composite
    if composite is composites.attended and isinstance(arguments["sizes"], list) and arguments["method"] == "default":
        is_usual = rule_in(arguments, 2) == DEFAULT and arguments["value"].dtype != torch.float64
        return _grid_samples if is_usual else composite
    return _grid_sample if composite is warps.on_a_grid and _is_a_grid_sample(**arguments) else composite
