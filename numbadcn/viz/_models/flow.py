"""Follows each sampling call's output through a model's other operations, to learn which layer feeds which.

A tensor has a `Route` from each call that it depends on. Its `places` have the tensor's shape, and number the output
pixel that each element comes from. An operation that moves elements is run on the places too.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils.weak import WeakTensorKeyDictionary

from numbadcn.core.ragged import Ragged
from numbadcn.ops.declaration import Arguments
from numbadcn.viz._grid import nearest_pixel, own_places, rescale
from numbadcn.viz._models.calls import Args, Function
from numbadcn.viz._paths import INPUT, Link

# Operations, by name. Any other is taken to leave each pixel in its place, if its result's shape allows that.
_MOVING = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"),
    *("squeeze", "unsqueeze", "expand", "expand_as"),
    *("permute", "transpose", "t", "T", "mT", "movedim", "moveaxis", "swapaxes", "swapdims", "broadcast_to", "unfold"),
    *("flip", "fliplr", "flipud", "rot90", "roll", "pad", "repeat", "repeat_interleave", "tile", "as_strided"),
    *("getitem", "setitem", "narrow", "select", "index_select", "gather", "split", "chunk", "unbind", "tensor_split"),
    *("cat", "concat", "concatenate", "stack", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
_SCRAMBLING = {
    *("grid_sample", "grid_sampler_2d", "matmul", "bmm", "einsum", "sort", "topk"),
    *("scatter", "scatter_add", "index", "index_put", "index_copy", "take", "take_along_dim"),
}
_STRETCHING = {"interpolate", "conv_transpose2d", "adaptive_avg_pool2d", "adaptive_max_pool2d"}
_CONVOLUTION = "input", "weight", "bias", "stride", "padding", "dilation"
_POOLING = "input", "kernel_size", "stride", "padding"
_WINDOWS = {"conv2d": _CONVOLUTION, "max_pool2d": (*_POOLING, "dilation"), "avg_pool2d": _POOLING}
_FIRST_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as", "getitem", "index_select", "gather"}
_NO_PIXEL = 0  # so that a padding of zeros is no pixel


class Route(NamedTuple):
    places: Tensor | None  # `None` if they are lost, or if the call's output is not an image
    plain: tuple[str, ...] = ()  # see `Link`
    lost_at: str | None = None


class _Step(NamedTuple):
    """Describes an operation that has just run, and the module that ran it."""

    function: Function
    name: str
    args: Args
    kwargs: Arguments
    results: list[Tensor]
    layer: str


def tensors_in(value: object) -> Iterator[Tensor]:
    for leaf in _pytree.tree_leaves(value):
        data = leaf.data if isinstance(leaf, Ragged) else leaf
        yield from [data] * isinstance(data, Tensor)


def _narrowed(places: Tensor) -> Tensor:
    """Return `places` with one element along each axis that only repeats it."""
    for axis in range(places.dim()):
        if places.shape[axis] > 1 and (not places.stride(axis) or (places == places.narrow(axis, 0, 1)).all()):
            places = places.narrow(axis, 0, 1)
    return places


def _over(places: Tensor, axes: int | list[int]) -> Tensor:
    """Return, for an operation that reads all along some `axes`, any one of the pixels that lie there."""
    return _narrowed(places).amax(axes, keepdim=True)


def _through_window(name: str, places: Tensor, given: Arguments, result: Tensor) -> Tensor:
    """Return the places after a window. Each output takes the tap that is nearest to the same place in the input."""
    picked = _over(places, -3).expand(*places.shape[:-3], 1, *places.shape[-2:])
    for axis in (-2, -1):
        size, outputs = places.shape[axis], np.arange(result.shape[axis])
        same = nearest_pixel(rescale(outputs, len(outputs), size), size)
        if name == "interpolate" and given.get("mode", "nearest") == "nearest":
            same = outputs * size // len(outputs)
        elif name in _WINDOWS:
            kernel = given["weight"].shape[-2:] if "weight" in given else given["kernel_size"]
            stride = given.get("stride") or (1 if "weight" in given else kernel)
            taps, step, gap = (
                np.ravel(each)[axis % np.size(each)] for each in (kernel, stride, given.get("dilation", 1))
            )
            padding = np.ravel(given.get("padding", 0))
            before = {"same": gap * (taps - 1) // 2, "valid": 0}.get(padding[0], padding[axis % len(padding)])
            read = outputs[:, None] * step - before + gap * np.arange(taps)
            same = read[outputs, np.where((read >= 0) & (read < size), abs(read - same[:, None]), size).argmin(axis=1)]
        inside = torch.as_tensor((same >= 0) & (same < size), device=places.device).view(-1, *[1] * (-1 - axis))
        picked = picked.index_select(axis, torch.as_tensor(same.clip(0, size - 1), device=places.device)) * inside
    return picked


def _in_place(name: str, places: Tensor, result: Tensor) -> Tensor:
    """Return the places after an operation on each element, or along whole axes, such as a sum or a linear layer."""
    places = places[(None,) * (result.dim() - places.dim())]
    summed = [
        axis for axis, side in enumerate(result.shape) if side == 1 or (name == "linear" and axis == result.dim() - 1)
    ]
    return _over(places, summed) if summed and places.dim() == result.dim() else _narrowed(places)


def _replayed(step: _Step, places: dict[int, Tensor]) -> object:
    """Run an operation on the places of the tensors that it moves, which are given by the tensors' identities."""

    def swapped(tensor: object, like: Tensor) -> Tensor:
        nothing = like.new_full((), _NO_PIXEL).expand(getattr(tensor, "shape", ()))
        return places.get(id(tensor), nothing)[...]  # a view of its own, for such as `unsqueeze_`

    name, args, like = step.name, step.args, next(iter(places.values()))
    kwargs = {key: each for key, each in step.kwargs.items() if key not in ("value", "out")}
    moved = [swapped(each, like) for each in args[0]] if isinstance(args[0], list | tuple) else swapped(args[0], like)
    if name == "setitem":
        (moved := moved.clone())[args[1]] = swapped(args[2], like)  # type: ignore[union-attr]
        return moved
    function = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}.get(name, step.function)
    return function(moved, *args[1 : 3 if name == "pad" else None], **kwargs)


def _merged(first: Route, second: Route) -> Route:
    plain = tuple(dict.fromkeys(first.plain + second.plain))
    if first.places is None or second.places is None or first.places is second.places:
        return min(first, second, key=lambda route: (route.places is None, bool(route.lost_at)))._replace(plain=plain)
    own, other = _narrowed(first.places), _narrowed(second.places)
    return Route(torch.where(own == _NO_PIXEL, other, own).expand_as(first.places), plain)


def _after(step: _Step, own: dict[Tensor, Route]) -> list[Route]:
    """Return each result's route from one source. `own` has the operands' routes from that source."""
    name, results = step.name, step.results
    plain = tuple(dict.fromkeys(name for route in own.values() for name in route.plain))
    given = dict(zip(_WINDOWS.get(name, ()), step.args, strict=False)) | step.kwargs
    if name in _STRETCHING or (name in _WINDOWS and ("weight" not in given or given["weight"][0, 0].numel() > 1)):
        plain = tuple(dict.fromkeys((*plain, step.layer)))
    known = {id(tensor): route.places for tensor, route in own.items() if route.places is not None}
    if not known:
        return [functools.reduce(_merged, own.values())._replace(plain=plain)] * len(results)

    def carried(places: Tensor, to: Tensor) -> Route:
        has_window = name in _WINDOWS or name in _STRETCHING
        places = _through_window(name, places, given, to) if has_window else _in_place(name, places, to)
        return Route(places.expand_as(to), plain)

    # Places that do not fit the result are lost, whatever the operation did to them.
    with contextlib.suppress(RuntimeError, IndexError, TypeError):
        if name in _MOVING:
            pairs = zip(tensors_in(_replayed(step, known)), results, strict=True)
            return [Route(_narrowed(each).clone().expand_as(to), plain) for each, to in pairs]
        if name not in _SCRAMBLING and "." not in name:  # another library's operator may do anything
            return [functools.reduce(_merged, (carried(each, to) for each in known.values())) for to in results]
    return [Route(None, plain, name)] * len(results)


class Flow:
    def __init__(self) -> None:
        self._routes: dict[Tensor, dict[int, Route]] = WeakTensorKeyDictionary()  # by each tensor's sources
        self._sizes: dict[int, tuple[int, ...]] = {}  # of each source's map

    def start(self, source: int, result: object, channel_axis: int | None, lost_at: str | None = None) -> None:
        """Note that `result` comes from `source`, and from nothing before it."""
        for tensor in tensors_in(result):
            places = None
            if channel_axis is not None and tensor.dim() == 4:
                shape = [side for axis, side in enumerate(tensor.shape) if axis != channel_axis]
                numbers = torch.arange(1, math.prod(shape) + 1, dtype=torch.int32, device=tensor.device)
                places = numbers.view(shape).unsqueeze(channel_axis).expand_as(tensor)
                self._sizes[source] = tuple(shape[1:])
            self._routes[tensor] = {source: Route(places, (), lost_at)}

    def pass_on(self, function: Function, args: Args, kwargs: Arguments, result: object, layer: str) -> None:
        """Give `result` the routes of the operands. `layer` is the module that runs."""
        name = getattr(function, "__name__", "an operation")
        name = getattr(function.__self__, "__name__", name) if name == "__get__" else name  # type: ignore[attr-defined]
        name = name.partition(".")[0].strip("_") if getattr(function, "namespace", "aten") == "aten" else str(function)
        results = list(tensors_in(args[0] if name == "setitem" else result))
        if not results or name.endswith("_like") or name.startswith("new"):
            return
        given = tensors_in(args[0] if name in _FIRST_ONLY and args else (args[name == "copy" :], kwargs))
        operands = sorted((each for each in given if each in self._routes), key=lambda each: -each.numel())
        step = _Step(function, name, args, kwargs, results, layer)
        found: list[dict[int, Route]] = [{} for _ in results]
        for source in dict.fromkeys(source for each in operands for source in self._routes[each]):
            own = {each: self._routes[each][source] for each in operands if source in self._routes[each]}
            for routes, route in zip(found, _after(step, own), strict=True):
                if route.places is None or _narrowed(route.places).any():
                    routes[source] = route
        for tensor, routes in zip(results, found, strict=True):
            wrote_through_a_view = tensor._base is not None and args and tensor is args[0] and name not in _MOVING
            if wrote_through_a_view:
                unplaced = {source: Route(None, route.plain, name) for source, route in routes.items()}
                self._routes[tensor._base] = unplaced | self._routes.get(tensor._base, {})
            if routes or tensor in self._routes:
                self._routes[tensor] = routes

    def links(self, input: Tensor, channel_axis: int | None) -> tuple[Link, ...]:
        """Return the links from earlier calls to a sampling call's `input`."""
        found = []
        for source, (places, plain, lost_at) in self._routes.get(input, {}).items():
            pixels = None
            if places is not None and channel_axis is not None:
                shape = [side for axis, side in enumerate(input.shape) if axis != channel_axis]
                numbers = _over(places, channel_axis).squeeze(channel_axis).expand(shape) - 1
                pixels, lost_at = _tables(numbers.cpu(), self._sizes[source])
            found.append(Link(source, pixels, plain, lost_at))
        return tuple(found)

    def is_moved(self, links: tuple[Link, ...], size: tuple[int, ...]) -> bool:
        """Return whether a map of `size` lies over a tenth of a side away from its place over the model's input."""
        for link in links:
            if link.source == INPUT and link.pixels:
                sides, pixels = self._sizes[INPUT], np.moveaxis(np.indices(size), 0, -1)
                behind, exists = link.behind(pixels, 0, size, sides)
                errors = np.abs(behind - rescale(pixels, size, sides))[exists] / sides
                return bool((errors > 0.1 + np.divide(1, size)).any())
        return False


def _tables(numbers: Tensor, source_size: tuple[int, ...]) -> tuple[tuple[np.ndarray, ...] | None, str | None]:
    """Return a link's `pixels` and `lost_at`, from the source's numbered pixel for each of (N, H, W)."""
    items = numbers.div(math.prod(source_size), rounding_mode="floor")
    exists, (height, width) = items == torch.arange(len(numbers)).view(-1, 1, 1), source_size
    if not exists.any():
        return None, "a move between items"
    y, x = (
        _narrowed(torch.where(exists, each, -1)).numpy().copy() for each in (numbers // width % height, numbers % width)
    )
    size = numbers.shape[1:]
    same = nearest_pixel(own_places(size, source_size), source_size)
    return None if (y == same[..., 0]).all() and (x == same[..., 1]).all() else (y, x), None
