"""Samples under any rule, in PyTorch's own gathers. They are slow, but have every derivative."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx

from numbadcn.core.arrays import Native
from numbadcn.core.geometry import Window
from numbadcn.ops.declaration import Arguments, Option
from numbadcn.sampling import rules
from numbadcn.sampling.corners import neighbours_graph
from numbadcn.sampling.derivatives import derivative
from numbadcn.sampling.graph import BOOL, INT32, INT64, REAL, Graph
from numbadcn.sampling.traced import Interpolation
from numbadcn.torch.binding.routing import in_an_operator

Count: TypeAlias = int | Tensor  # of pixels
Order = tuple[int, ...]  # of a derivative: each time, the number of the variable that it is taken by
Corner = tuple[Tensor, Tensor, Tensor]  # its pixel, whether that exists, and its weight


def _cast(like: Tensor, value: Tensor | float, kind: str) -> Tensor:
    dtype = {BOOL: torch.bool, INT32: torch.int64, INT64: torch.int64, REAL: like.dtype}[kind]
    return value.to(dtype) if isinstance(value, Tensor) else like.new_full((), +value, dtype=dtype)


@functools.lru_cache(maxsize=256)
def _derivative(rule: Interpolation, by: Order) -> Graph:
    return derivative(_derivative(rule, by[:-1]), by=by[-1]) if len(by) > 1 else rule._factors(by[0] if by else None)


def _weights(rule: Interpolation, by: Order, *variables: Tensor) -> Tensor:
    found = evaluate(_derivative(rule, tuple(sorted(by))), variables[0], *variables)
    return torch.stack([each.expand_as(variables[0]) for each in found])


def _as_series(rule: Interpolation, *variables: Tensor) -> Tensor:
    """Return `_Weights` as a series of third order, for forward mode, which can run no Function in an operator."""
    at = [each.detach() for each in variables]
    total, changes = _weights(rule, (), *at), [each - fixed for each, fixed in zip(variables, at, strict=True)]
    for order in (1, 2, 3):
        for by in itertools.combinations_with_replacement(range(len(at)), order):
            repeats = math.prod(math.factorial(by.count(each)) for each in set(by))
            term = _weights(rule, by, *at).nan_to_num(0, 0, 0) / repeats
            total = total + functools.reduce(operator.mul, (changes[each] for each in by), term)
    return total


class _Weights(torch.autograd.Function):
    """This gives a derivative of each pixel's weight. Autograd's would differ at kinks, and ignore a given slope.

    Its variables are the fractions, and any parameter in the same shape.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Interpolation, by: Order, *variables: Tensor) -> Tensor:
        return _weights(rule, by, *variables)

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: tuple[Option, ...], output: Tensor) -> None:
        ctx.rule, ctx.by, *variables = inputs
        ctx.save_for_backward(*variables)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        variables = ctx.saved_tensors
        slopes = (_Weights.apply(ctx.rule, (*ctx.by, each), *variables) for each in range(len(variables)))
        return None, None, *((grad * each).sum(0) for each in slopes)


class Along(NamedTuple):
    """This says where some samples lie along one axis. Any field may differ from sample to sample."""

    position: Tensor
    move: Tensor
    is_moved: bool
    size: Count
    step: Count  # in pixels, from one index to the next
    parameter: Tensor | None = None  # the rule's, in the shape of the moves


def _corners(like: Tensor, rule: rules.Rule, axes: Sequence[Along], first: Count) -> tuple[Tensor, list[Corner]]:
    """Return which samples are NaN, and the corners that they blend."""
    cast, choices, found = functools.partial(_cast, like), [], []
    undefined, reached = cast(False, BOOL), cast(True, BOOL)
    for own, (position, move, is_moved, size, step, parameter) in enumerate(axes, 3 - len(axes)):
        more = [] if parameter is None else [parameter]
        around = neighbours_graph(rule, own, is_moved).on_arrays(torch, cast, position, move, cast(size, INT32), *more)
        weights, interpolation = around.weights, rule.interpolations[own]
        if is_moved and interpolation != rules.linear and not torch.onnx.is_in_onnx_export():
            variables = around.fraction, *more[: interpolation.has_parameter]
            forward_mode = forward_ad._current_level >= 0 or in_an_operator.get()
            weights = (
                _as_series(interpolation, *variables) if forward_mode else _Weights.apply(interpolation, (), *variables)
            ).unbind()
        pixels = [index * step for index in around.indices]
        choices.append(list(zip(pixels, around.inside, weights, strict=True)))
        undefined, reached = undefined | around.is_nan, reached & (around.touches | around.is_nan)
    for corner in itertools.product(*choices):
        steps, inside, weights = zip(*corner, strict=True)
        exists = functools.reduce(operator.and_, inside)
        found.append((torch.where(exists, sum(steps, first), 0), exists, functools.reduce(operator.mul, weights)))
    return undefined & reached, found


def blend(planes: Tensor, rule: rules.Rule, axes: Sequence[Along], first: Count = 0) -> Tensor:
    """Return the samples (N, G, C / G, samples) of images that start at `first` in planes (N, G, C / G, pixels)."""
    is_nan, corners = _corners(planes, rule, axes, first)
    total = torch.where(is_nan, _cast(planes, math.nan, REAL), _cast(planes, 0, REAL))
    for pixel, exists, weight in corners:
        total = total + torch.where(exists, planes.gather(3, pixel.expand(*planes.shape[:3], -1)), 0) * weight
    return total


def scatter(values: Tensor, pixels: int, rule: rules.Rule, axes: Sequence[Along]) -> Tensor:
    """Spread a value for each sample over planes of so many `pixels`. This is the adjoint of `blend`."""
    total = values.new_zeros(*values.shape[:3], pixels)
    for pixel, exists, weight in _corners(values, rule, axes, 0)[1]:
        total = total.scatter_add(3, pixel.expand(*values.shape[:3], -1), torch.where(exists, values * weight, 0))
    return total


def along_window(window: Window, moves: Tensor, moved: Sequence[int], parameter: Tensor | None) -> list[Along]:
    """Return where a window's taps lie, for moves (N, G, taps, moved, *size). The `moved` axes count from the end.

    Any `parameter` has the shape of the `moves`.
    """
    count, axes = len(window.size), []
    ranges = (torch.arange(side, device=moves.device) for side in window.kernel + window.out_size)
    places = torch.meshgrid(*ranges, indexing="ij")
    for axis, (size, _, stride, padding, dilation, _) in enumerate(zip(*window, strict=True)):
        is_moved = axis - count in moved
        index = moved.index(axis - count) if is_moved else 0
        move = moves[:, :, :, index].flatten(2)[:, :, None]
        own = None if parameter is None else parameter[:, :, :, index].flatten(2)[:, :, None]
        position = (places[count + axis] * stride - padding + places[axis] * dilation).flatten()
        axes.append(Along(position, move, is_moved, size, math.prod(window.size[axis + 1 :]), own))
    return axes


def parameter_like(points: Tensor, keywords: Arguments) -> Tensor | None:
    """Return any parameter among a call's `keywords`, in the shape and the type of its `points`."""
    parameter = keywords.get("parameter")
    return None if parameter is None else parameter.to(points.dtype).expand_as(points)


def unflatten(tensor: Tensor, axis: int, sides: Sequence[int]) -> Tensor:
    """Split an axis into `sides`. The ONNX exporter that traces would fix the sizes of `Tensor.unflatten`."""
    if not torch.jit.is_tracing():
        return tensor.unflatten(axis, sides)
    return tensor.reshape(*tensor.shape[:axis], *sides, *tensor.shape[axis + 1 :])


def rule_in(keywords: Arguments, axes: int) -> rules.Rule:
    return rules.checked_rule(keywords.get("interpolation", "linear"), keywords.get("border", "zeros"), axes)


def evaluate(graph: Graph, like: Tensor, *arguments: Tensor | float) -> Native:
    """Return the results of a graph whose arguments are reals, in the type of `like`."""
    cast = functools.partial(_cast, like)
    return graph.on_arrays(torch, cast, *(cast(each, REAL) for each in arguments))
