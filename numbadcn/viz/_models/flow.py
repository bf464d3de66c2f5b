"""Follows each sampling call's output through a model's other operations, to learn which layer feeds which.

A tensor has a `Route` from each call that it depends on. Its `places` have the tensor's shape, and number the output
pixel that each element comes from. An operation that moves elements is run on the places too.
One more route comes from the model's pictures. Its places are numbers in an `Atlas`, and it passes sampling calls.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils.weak import WeakTensorKeyDictionary

from numbadcn.core.geometry import Window
from numbadcn.core.ragged import Ragged
from numbadcn.ops.declaration import Arguments
from numbadcn.viz._charts import stretching, whole_chart, window_places
from numbadcn.viz._grid import nearest_pixel, own_places, rescale
from numbadcn.viz._models.atlas import Atlas
from numbadcn.viz._models.calls import Args, Axes, Function
from numbadcn.viz._models.images import Images
from numbadcn.viz._paths import Link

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
_STRETCHING = {"interpolate", "adaptive_avg_pool2d", "adaptive_max_pool2d"}
_CONVOLUTION = "input", "weight", "bias", "stride", "padding", "dilation"
_POOLING = "input", "kernel_size", "stride", "padding"
_WINDOWS = {"conv2d": _CONVOLUTION, "max_pool2d": (*_POOLING, "dilation"), "avg_pool2d": _POOLING}
_WINDOWS["conv_transpose2d"] = *_CONVOLUTION[:-1], "output_padding", "groups", "dilation"
_FIRST_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as", "getitem", "index_select", "gather"}
_NO_PIXEL = 0  # so that a padding of zeros is no pixel
_PICTURES = -2  # among the sources

_Through = Callable[[str, Tensor, Arguments, Tensor], Tensor | None]  # as `_through_window`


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
    for axis in sorted(range(places.dim()), key=lambda axis: places.stride(axis) != 0):  # the free ones first
        if places.shape[axis] > 1 and (not places.stride(axis) or (places == places.narrow(axis, 0, 1)).all()):
            places = places.narrow(axis, 0, 1)
    return places


def _over(places: Tensor, axes: int | list[int]) -> Tensor:
    """Return, for an operation that reads all along some `axes`, any one of the pixels that lie there."""
    return _narrowed(places).amax(axes, keepdim=True)


def _window_of(name: str, given: Arguments, size: Sequence[int], new_size: Sequence[int]) -> Window:
    """Return the window of an operation that makes a map of `new_size`. A transposed one's lies over its result."""
    if name in _STRETCHING:
        return stretching(tuple(size), tuple(new_size))
    kernel = given["weight"].shape[-2:] if "weight" in given else given["kernel_size"]
    stride, padding = given.get("stride") or (1 if "weight" in given else kernel), given.get("padding", 0)
    kernel, stride, gaps = (np.broadcast_to(each, 2) for each in (kernel, stride, given.get("dilation", 1)))
    padding = gaps * (kernel - 1) // 2 * (padding == "same") if isinstance(padding, str) else padding
    size, new_size = (new_size, size) if name == "conv_transpose2d" else (size, new_size)
    sides = size, kernel, stride, np.broadcast_to(padding, 2), gaps, new_size
    return Window(*(tuple(map(int, each)) for each in sides))


def _without_channels(places: Tensor) -> Tensor:
    return _over(places, -3).expand(*places.shape[:-3], 1, *places.shape[-2:])


def _through_window(name: str, places: Tensor, given: Arguments, result: Tensor) -> Tensor:
    """Return the places after a window. Each output takes the tap that is nearest to the same place in the input."""
    picked, window = _without_channels(places), _window_of(name, given, places.shape[-2:], result.shape[-2:])
    for axis in (-2, -1):
        size, outputs = places.shape[axis], np.arange(result.shape[axis])
        same = nearest_pixel(rescale(outputs, len(outputs), size), size)
        if name == "interpolate" and given.get("mode", "nearest") == "nearest":
            same = outputs * size // len(outputs)
        elif name in _WINDOWS and name != "conv_transpose2d":
            _, taps, step, before, gap, _ = (each[axis] for each in window)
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
    own, other = sorted((_narrowed(first.places), _narrowed(second.places)), key=lambda each: -each.numel())
    return Route(torch.where(own == _NO_PIXEL, other, own).expand_as(first.places), plain)


def _after(step: _Step, own: dict[Tensor, Route], through: _Through) -> list[Route]:
    """Return each result's route from one source. `own` has the operands' routes from that source."""
    name, results = step.name, step.results
    plain = tuple(dict.fromkeys(name for route in own.values() for name in route.plain))
    given = dict(zip(_WINDOWS.get(name, ()), step.args, strict=False)) | step.kwargs
    is_pointwise = name == "conv2d" and given["weight"][0, 0].numel() == 1
    if name in _STRETCHING or (name in _WINDOWS and not is_pointwise):
        plain = tuple(dict.fromkeys((*plain, step.layer)))
    known = {id(tensor): route.places for tensor, route in own.items() if route.places is not None}
    if not known:
        return [functools.reduce(_merged, own.values())._replace(plain=plain)] * len(results)

    def carried(places: Tensor, to: Tensor) -> Route:
        has_window = name in _WINDOWS or name in _STRETCHING
        found = through(name, places, given, to) if has_window else _in_place(name, places, to)
        return Route(None, plain, name) if found is None else Route(found.expand_as(to), plain)

    # Places that do not fit the result are lost, whatever the operation did to them.
    with contextlib.suppress(RuntimeError, IndexError, TypeError):
        if name in _MOVING:
            pairs = zip(tensors_in(_replayed(step, known)), results, strict=True)
            return [Route(_narrowed(each).clone().expand_as(to), plain) for each, to in pairs]
        if name not in _SCRAMBLING and "." not in name:  # another library's operator may do anything
            return [functools.reduce(_merged, (carried(each, to) for each in known.values())) for to in results]
    return [Route(None, plain, name)] * len(results)


def _written(base: Tensor, before: Route | None, view: Tensor, route: Route, name: str) -> Route:
    """Return a tensor's route from one source, after an operation has written a `route` through a `view` of it."""
    if before and (name != "copy" or before.places is None):
        return before
    if route.places is None or not base.is_contiguous() or view.dtype != base.dtype:
        return before or Route(None, route.plain, name)
    places = torch.zeros(base.shape, dtype=torch.int32, device=base.device)
    if before:
        places.copy_(before.places)
    places.as_strided(view.shape, view.stride(), view.storage_offset() - base.storage_offset()).copy_(route.places)
    return Route(places, route.plain)


def _pixels_of(tensor: Tensor, axes: Sequence[int]) -> list[int]:
    """Return a tensor's shape, with 1 along the `axes` of its channels."""
    return [1 if axis in axes else side for axis, side in enumerate(tensor.shape)]


def _by_pixel(places: Tensor, axes: Sequence[int]) -> Tensor:
    """Return one of the places of each pixel's channels, which lie along some `axes`."""
    return _over(places, list(axes)).expand(_pixels_of(places, axes)).squeeze(tuple(axes))


class Flow:
    def __init__(self) -> None:
        self.atlas = Atlas()
        self._routes: dict[Tensor, dict[int, Route]] = WeakTensorKeyDictionary()  # by each tensor's sources
        self._sizes: dict[int, tuple[int, ...]] = {}  # of each source's map
        self._lists: set[int] = set()  # the sources whose outputs are a list

    def start(
        self, source: int, result: object, axes: Axes = None, lost_at: str | None = None, is_list: bool = False
    ) -> None:
        """Note that `result`, with its channels along `axes`, comes from `source` and from nothing before it."""
        self._lists |= {source} if is_list else set()
        for tensor in tensors_in(result):
            places = None
            if axes and tensor.numel():
                shape = _pixels_of(tensor, axes)
                numbers = torch.arange(1, math.prod(shape) + 1, dtype=torch.int32, device=tensor.device)
                places, sides = numbers.view(shape).expand_as(tensor), numbers.view(shape).squeeze(axes).shape[1:]
                self._sizes[source] = (1, math.prod(sides)) if is_list else tuple(sides)
            self._routes[tensor] = {source: Route(places, (), lost_at)}

    def start_pictures(self, images: Sequence[Images]) -> None:
        """Number the pixels of a model's images. The first has the largest numbers, so it wins where they are mixed."""
        count = sum(math.prod(each.shape[:-2]) for each in images)
        for each in reversed(images):
            count -= (own := math.prod(each.shape[:-2]))
            if isinstance(each.array, Tensor):
                charts = np.stack([whole_chart(each.shape[-2:], count + at) for at in range(own)])
                self.lay(each.array, self.atlas.add(charts, each.array.device), (each.channel_axis,))

    def lay(self, tensor: Tensor, numbers: Tensor, axes: Sequence[int]) -> None:
        """Note that the pixels of a tensor, whose channels lie along `axes`, have these `numbers` in the atlas."""
        route = Route(numbers.reshape(_pixels_of(tensor, axes)).expand_as(tensor))
        self._routes[tensor] = self._routes.get(tensor, {}) | {_PICTURES: route}

    def pictures_under(self, tensor: Tensor, axes: Sequence[int]) -> Tensor | None:
        """Return the numbers in the atlas of a tensor's pixels, if they are known."""
        route = self._routes.get(tensor, {}).get(_PICTURES)
        return None if route is None or route.places is None else _by_pixel(route.places, axes)

    def _pictures_through_window(self, name: str, places: Tensor, given: Arguments, result: Tensor) -> Tensor | None:
        if name == "interpolate" and result.dim() != 4:
            return None
        window = _window_of(name, given, places.shape[-2:], result.shape[-2:])
        return self.atlas.sampled(_without_channels(places), window_places(window, name == "conv_transpose2d"))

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
            through = self._pictures_through_window if source == _PICTURES else _through_window
            for routes, route in zip(found, _after(step, own, through), strict=True):
                if route.places is None or _narrowed(route.places).any():
                    routes[source] = route
        for tensor, routes in zip(results, found, strict=True):
            wrote_through_a_view = tensor._base is not None and args and tensor is args[0] and name not in _MOVING
            if wrote_through_a_view:
                known = self._routes.get(base := tensor._base, {})
                written = {at: _written(base, known.get(at), tensor, route, name) for at, route in routes.items()}
                self._routes[base] = known | written
            if routes or tensor in self._routes:
                self._routes[tensor] = routes

    def links(self, input: Tensor, axes: Axes, is_list: bool) -> tuple[Link, ...]:
        """Return the links from earlier calls to a sampling call's `input`, whose channels lie along `axes`.

        If the call's outputs are a list, its input counts as one row.
        """
        found = []
        for source, (places, plain, lost_at) in self._routes.get(input, {}).items():
            if source == _PICTURES:
                continue
            pixels = None
            if places is not None and axes:
                numbers = _by_pixel(places, axes).cpu() - 1
                pixels, lost_at = _tables(numbers.flatten(1)[:, None] if is_list else numbers, self._sizes[source])
            elif source >= 0 and (is_list or source in self._lists):  # a list has no same place to go on from
                lost_at = lost_at or "a change of layout"
            found.append(Link(source, pixels, plain, lost_at))
        return tuple(found)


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
