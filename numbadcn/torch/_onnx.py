"""Export to ONNX: `deform_conv2d` with the default rule is one DeformConv node, and anything else is its composite."""

import warnings
from typing import Any

import torch
from torch import Tensor

from numbadcn.sampling.rules import DEFAULT, checked_rule
from numbadcn.torch import _composites
from numbadcn.torch._operators import DEFORM_CONV2D, Convolution

_FIRST_OPSET = 19


class _Traced(torch.autograd.Function):
    """For the exporter that traces, `torch.onnx.export(..., dynamo=False)`."""

    @staticmethod
    def forward(ctx: Any, attributes: dict[str, Any], input: Tensor, weight: Tensor, offset: Tensor, *_: Any) -> Tensor:
        return input.new_zeros(input.shape[0], weight.shape[0], *offset.shape[2:])

    @staticmethod
    def symbolic(graph: Any, attributes: dict[str, Any], *tensors: Any) -> Any:
        if graph.opset < _FIRST_OPSET:
            raise ValueError(f"opset_version is {graph.opset}; expected {_FIRST_OPSET} or later, which have DeformConv")
        absent = graph.op("prim::Constant")
        absent.setType(torch._C.OptionalType.ofTensor())
        inputs = (absent if tensor is None else tensor for tensor in tensors)
        return graph.op("DeformConv", *inputs, **{f"{name}_i": value for name, value in attributes.items()})


def _deform_conv(
    input: Tensor, offset: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, **rest: Any
) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):  # these sizes are constants
        kernel, pairs = list(map(int, weight.shape[2:])), _composites.pads(input, weight, stride, padding, dilation)
        if not all(type(side) is int for pair in pairs for side in pair):  # an attribute cannot follow the input's size
            input, pairs = _composites.padded(input, pairs), [(0, 0)] * 2
        attributes = {
            "kernel_shape": kernel,
            "strides": list(stride),
            "dilations": list(dilation),
            "pads": [pair[end] for end in (0, 1) for pair in pairs],
            "group": int(input.shape[1]) // int(weight.shape[1]),
            "offset_group": int(offset.shape[1]) // (2 * kernel[0] * kernel[1]),
        }
    operands = input, weight, offset, rest["bias"], rest["mask"]
    tensors = [each if each is None or each.dtype == input.dtype else each.to(input.dtype) for each in operands]
    if torch.jit.is_tracing():
        return _Traced.apply(attributes, *tensors)
    shape = input.shape[0], weight.shape[0], *offset.shape[2:]
    return torch.onnx.ops.symbolic(
        "DeformConv", tensors, attributes, dtype=input.dtype, shape=shape, version=_FIRST_OPSET
    )


def export(convolution: Convolution, *arguments: Any) -> Tensor:
    keywords = convolution.keywords(arguments)
    if "sizes" in keywords:
        raise TypeError("batch is a Ragged; expected only tensors in a model for ONNX, which has no ragged convolution")
    rule = checked_rule(
        keywords.get("interpolation", "linear"), keywords.get("border", "zeros"), keywords["input"].dim() - 2
    )
    sums = (_deform_conv if convolution is DEFORM_CONV2D and rule == DEFAULT else convolution.composite)(**keywords)
    return _composites.activated(sums, keywords.get("activation"))
