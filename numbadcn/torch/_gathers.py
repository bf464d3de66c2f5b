"""Samples under any rule, in PyTorch's own gathers. They are slow, but have every derivative."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numbadcn._geometry import Window
from numbadcn.sampling import rules
from numbadcn.sampling.corners import neighbours_graph
from numbadcn.sampling.derivatives import derivative
from numbadcn.sampling.graph import BOOL, INT32, INT64, REAL, Graph
from numbadcn.sampling.traced import Interpolation


def _cast(like: Tensor, value: Any, kind: str) -> Tensor:
    dtype = {BOOL: torch.bool, INT32: torch.int64, INT64: torch.int64, REAL: like.dtype}[kind]
    return value.to(dtype) if isinstance(value, Tensor) else like.new_full((), +value, dtype=dtype)


@functools.lru_cache(maxsize=256)
def _derivative(rule: Interpolation, order: int) -> Graph:
    return derivative(_derivative(rule, order - 1)) if order > 1 else rule._slopes if order else rule._weights


class _Weights(torch.autograd.Function):
    """A derivative of each pixel's weight. Autograd's own would differ at kinks, and ignore a slope that was given."""

    generate_vmap_rule = True

    @staticmethod
    def forward(fraction: Tensor, rule: Interpolation, order: int) -> Tensor:
        found = _derivative(rule, order).on_arrays(torch, functools.partial(_cast, fraction), fraction)
        return torch.stack([each.expand_as(fraction) for each in found])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.rule, ctx.order = inputs[1:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return (grad * _Weights.apply(*ctx.saved_tensors, ctx.rule, ctx.order + 1)).sum(0), None, None


class Along(NamedTuple):
    """Some samples along one of the image's axes. Any field may differ from sample to sample."""

    position: Tensor
    move: Tensor
    is_moved: bool
    size: Any
    step: Any  # in pixels, from one index to the next


def blend(planes: Tensor, rule: rules.Rule, axes: Sequence[Along], first: Any = 0) -> Tensor:
    """From planes (N, G, C / G, pixels), the samples (N, G, C / G, samples) of images that start at `first`."""
    cast, choices = functools.partial(_cast, planes), []
    undefined, reached = cast(False, BOOL), cast(True, BOOL)
    for own, (position, move, is_moved, size, step) in enumerate(axes, 3 - len(axes)):
        around = neighbours_graph(rule, own, is_moved).on_arrays(torch, cast, position, move, cast(size, INT32))
        weights, interpolation = around.weights, rule.interpolations[own]
        if is_moved and interpolation != rules.linear and not torch.onnx.is_in_onnx_export():
            weights = _Weights.apply(around.fraction, interpolation, 0).unbind()
        pixels = [index * step for index in around.indices]
        choices.append(list(zip(pixels, around.inside, weights, strict=True)))
        undefined, reached = undefined | around.is_nan, reached & (around.touches | around.is_nan)

    total = torch.where(undefined & reached, cast(math.nan, REAL), cast(0, REAL))
    for corner in itertools.product(*choices):
        steps, inside, weights = zip(*corner, strict=True)
        exists = functools.reduce(operator.and_, inside)
        values = planes.gather(3, torch.where(exists, sum(steps, first), 0).expand(*planes.shape[:3], -1))
        total = total + torch.where(exists, values, 0) * math.prod(weights)
    return total


def samples(window: Window, planes: Tensor, moves: Tensor, moved: Sequence[int], keywords: dict[str, Any]) -> Tensor:
    """`blend` for a window, with moves (N, G, taps, moved, *size). The `moved` axes count from the end."""
    count, axes = len(window.size), []
    ranges = (torch.arange(side, device=moves.device) for side in window.kernel + window.out_size)
    places = torch.meshgrid(*ranges, indexing="ij")
    for axis, (size, _, stride, padding, dilation, _) in enumerate(zip(*window, strict=True)):
        is_moved = axis - count in moved
        move = moves[:, :, :, moved.index(axis - count) if is_moved else 0].flatten(2)[:, :, None]
        position = (places[count + axis] * stride - padding + places[axis] * dilation).flatten()
        axes.append(Along(position, move, is_moved, size, math.prod(window.size[axis + 1 :])))
    return blend(planes, rule_in(keywords, count), axes)


def rule_in(keywords: dict[str, Any], axes: int) -> rules.Rule:
    return rules.checked_rule(keywords.get("interpolation", "linear"), keywords.get("border", "zeros"), axes)


def evaluate(graph: Graph, like: Tensor, *arguments: Any) -> Any:
    """Of a graph whose arguments are reals, in the type of `like`."""
    cast = functools.partial(_cast, like)
    return graph.on_arrays(torch, cast, *(cast(each, REAL) for each in arguments))
