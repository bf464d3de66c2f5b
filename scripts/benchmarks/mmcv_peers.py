"""A config imports this to make mmcv's layers call torchvision's operator, and mmcv's own fallback for attention."""

import torch
from mmcv.ops import modulated_deform_conv, multi_scale_deform_attn
from torch import Tensor
from torch.nn.modules.utils import _pair


def _convolve(input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, *rest: int) -> Tensor:
    steps, bias = (
        [side for each in rest[:3] for side in _pair(each)],
        input.new_zeros(len(weight)) if bias is None else bias,
    )
    return torch.ops.torchvision.deform_conv2d(input, weight, offset, mask, bias, *steps, *rest[3:], True)


def _attend(value: Tensor, sizes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, step: int) -> Tensor:
    return multi_scale_deform_attn.multi_scale_deformable_attn_pytorch(value, sizes, locations, weights)


modulated_deform_conv.modulated_deform_conv2d = _convolve
multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply = staticmethod(_attend)
