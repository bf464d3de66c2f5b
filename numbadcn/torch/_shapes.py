"""Each operator's result without its values, from sizes that may be symbolic. The kernels' own checks come later."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from numbadcn._problem import Spec
from numbadcn.ops.checks import check_input


def _result(input: Tensor, axes: int, filters: int, size: Sequence[int], items: int | None = None) -> Tensor:
    check_input(tuple(input.shape), axes)
    shape = input.shape[0] if items is None else items, filters, *size
    spec = Spec.dense(shape, "", Spec(tuple(input.shape), input.stride(), "").channels_last)
    return input.new_empty_strided(spec.shape, spec.strides)


def _axes(size: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> Iterator[tuple[Any, ...]]:
    """Each axis's side, stride, and the kernel's reach less the padding, which is `None` for "same"."""
    for side, kernel, step, pad, gap in zip(size, kernel_size, stride, padding, dilation, strict=False):
        yield (
            side,
            step,
            None if pad == "same" else gap * (kernel - 1) + 1 - (2 * pad if isinstance(pad, int) else sum(pad)),
        )


def multiply_adds(result: Tensor, is_transposed: bool, **given: Any) -> int:
    """Of the product, or of the weighted sum over taps. Sampling and pooling are free, as in PyTorch."""
    if "weight" in given:
        return (given["input"] if is_transposed else result).numel() * math.prod(given["weight"].shape[1:])
    if "weights" in given:
        return result.numel() * math.prod(given["weights"].shape[3:])
    if "remove_center" in given:
        return result.numel() * (math.prod(given["kernel_size"]) - given["remove_center"])
    return result.numel() * given["points"].shape[2] if "points" in given else 0


def deformed(input: Tensor, offset: Tensor, weight: Tensor, stride: Any, **_: Any) -> Tensor:
    return _result(input, len(stride), weight.shape[0], offset.shape[2:])


def columns(input: Tensor, offset: Tensor, kernel_size: Any, **_: Any) -> Tensor:
    check_input(tuple(input.shape), 2)
    return input.new_empty(
        input.shape[0], input.shape[1] * kernel_size[0] * kernel_size[1], offset.shape[2] * offset.shape[3]
    )


def sampled(input: Tensor, points: Tensor, weight: Tensor | None = None, **_: Any) -> Tensor:
    return _result(input, input.dim() - 2, input.shape[1] if weight is None else weight.shape[0], points.shape[3:-1])


def dcnv3(input: Tensor, **rest: Any) -> Tensor:
    moves = rest["offset"] if "offset" in rest else rest["offset_mask"]
    return input.new_empty(*moves.shape[:3], input.shape[-1])


def attended(value: Tensor, locations: Tensor, **_: Any) -> Tensor:
    return value.new_empty(*locations.shape[:2], value.shape[2] * value.shape[3])


def pooled(input: Tensor, rois: Tensor, **rest: Any) -> Tensor:
    bins = rest["output_size"] if "output_size" in rest else [rest["pooled_size"]] * 2
    return _result(input, 2, rest.get("output_dim", input.shape[1]), bins, rois.shape[0])


def plain(input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, **_: Any) -> Tensor:
    axes = _axes(input.shape[2:], weight.shape[2:], stride, padding, dilation)
    size = [torch.sym_max((side - (1 if reach is None else reach)) // step + 1, 0) for side, step, reach in axes]
    return _result(input, len(stride), weight.shape[0], size)


def transposed_size(size: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, output_padding: Any) -> list[Any]:
    axes = zip(_axes(size, kernel, stride, padding, dilation), output_padding, strict=False)
    return [
        side * step if reach is None or side == 0 else (side - 1) * step + reach + more
        for (side, step, reach), more in axes
    ]


def transposed(
    input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int, output_padding: Any, **_: Any
) -> Tensor:
    size = transposed_size(input.shape[2:], weight.shape[2:], stride, padding, dilation, output_padding)
    return _result(input, len(stride), weight.shape[1] * groups, size)


def ragged(input: Tensor, weight: Tensor, channels: int, stride: Any, **_: Any) -> Tensor:
    if max(stride) > 1:  # the pixels then depend on the items' sizes, which are data
        return input.new_empty(torch.library.get_ctx().new_dynamic_size())
    return input.new_empty(input.shape[0] // channels * weight.shape[0])
