"""Wraps each kind of sampling call: its offsets and mask, how to run it with others, and the layers that show it.

A call's kind and geometry come from its problem, and its operands from its declaration, so a new operation needs no
entry here.
"""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

import numbadcn.torch as ours
from numbadcn.core.arrays import Native, to_host
from numbadcn.core.ragged import Ragged
from numbadcn.ops import roi
from numbadcn.ops.declaration import Arguments, Declaration, Option
from numbadcn.ops.ragged import OnRagged
from numbadcn.problems import Backward, Forward, Operation
from numbadcn.problems.warping import Warp
from numbadcn.sampling.frames import Frame, border_named
from numbadcn.torch.binding.shapes import prepared_in_outline
from numbadcn.torch.binding.twins import OPERATORS
from numbadcn.torch.conversion.warps import _MODES, _PADDINGS
from numbadcn.torch.points import _precise
from numbadcn.viz import _family, _queries
from numbadcn.viz._bins import roi_layer
from numbadcn.viz._charts import window_places
from numbadcn.viz._grid import own_places
from numbadcn.viz._layer import AnyLayer, Layer, layer_over

# Takes an offset, a mask, and the axes of both along which outputs lie. Gives the two to use.
Edit = Callable[[Tensor, Native, Sequence[int]], tuple[Tensor, Native]]
Function = Callable[..., Native]  # one of PyTorch's
Axes = tuple[int, ...] | None
Args = tuple[Option, ...]
Kwargs = Arguments | None  # as PyTorch gives them to a mode


def _moved_to(points: Tensor, origins: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Return `origins + after`, where `points` is `origins + before`. If the two are the same, no bit changes."""
    return torch.where(before.isfinite(), points + (after - before), origins + after)


class Call:
    """This is one sampling call. Unless a subclass says otherwise, its offset and mask are as in `deform_conv2d`.

    Attributes:
        given: Its arguments, by name.
        operation: Where its taps lie. A ragged call has none.
        warp: Its problem, if that is a `Warp`.
        references: The `reference_points` of the module that makes it, if any.
    """

    input_axes: Axes = None  # of the channels of its input, if that is a batch of maps or of pyramids
    output_axes: Axes = None  # of the channels of its result, if the other axes are the items and their outputs
    has_channels_last = False  # in its output
    writes = False  # at its points, so that no path leads back through them
    operation: Operation
    warp: Warp
    references: Native = None

    def __init__(self, function: Function, declaration: Declaration, given: Arguments) -> None:
        self.function, self._declaration, self.given = function, declaration, given

    @property
    def input(self) -> Tensor:
        return self.given[self._declaration.names["input"]]

    def run(self, **changes: Option) -> Tensor:
        """Run the call with some arguments changed. An operand goes by its name among `Operands`."""
        named = {self._declaration.names.get(name, name): each for name, each in changes.items()}
        return self.function(**self.given | {name: each for name, each in named.items() if name in self.given})

    def run_edited(self, edit: Edit) -> Tensor:
        offset, mask = edit(self._tensor("offset"), self._tensor("mask"), range(2, self._tensor("offset").dim()))
        needs_mask = self._declaration.names.get("mask") in self.given.keys() - self._declaration.optional
        return self.run(offset=offset, mask=self.no_mask(offset) if mask is None and needs_mask else mask)

    def no_mask(self, offset: Tensor) -> Tensor:
        """Return ones in the shape of a mask for `offset`, or raise an error if the operation takes no mask."""
        if "mask" not in self._declaration.names:
            raise ValueError(f"edit gave a mask to {self._declaration.name}, which has none; expected None")
        return offset.new_ones(self._mask_shape(offset.shape))

    def _mask_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape[0], shape[1] // len(self.operation.taps.moved), *shape[2:]

    def layers(self, name: str) -> dict[int, AnyLayer]:
        """Return the layers that show the call, by the number of the part that each shows."""
        raise NotImplementedError

    def plane(self, part: int, result: Tensor) -> Tensor:
        """Return (N, C, H, W), the map in which a part's taps lie, for a call that has no `input_axes`."""
        whole = result if self.writes else self.input
        return whole[:, :, None] if whole.dim() == 3 else whole[:, :, whole.shape[2] // 2]

    def result_places(self, layer: Layer) -> np.ndarray | None:
        """Return where the result's pixels lie in the input, as (H, W, 2) or for each item; or `None` if nowhere."""
        return window_places(layer._window, self.writes)

    def _tensor(self, place: str) -> Native:
        array = self.given.get(self._declaration.names.get(place, ""))
        array = np.float64(array) if isinstance(array, float) else array  # a parameter, which keeps its bits
        return None if array is None else torch.as_tensor(array, device=self.input.device)

    def _some(self, *names: str) -> Arguments:
        """Return those of these arguments that the operation takes."""
        return {name: self.given[name] for name in names if name in self.given}

    def _weight(self) -> Tensor | None:
        weight = self._tensor("weight")
        return None if weight is None else _family.over_all_channels(weight, self.operation.channels)


class _Window(Call):
    """The taps of this kind of call lie in a window over an image, a volume or a signal."""

    @property
    def input_axes(self) -> Axes:  # type: ignore[override]
        return (1,) if self.input.dim() == 4 else None

    @property
    def output_axes(self) -> Axes:  # type: ignore[override]
        return self.input_axes if self.operation.product or self.operation.sums_taps else None

    def layers(self, name: str) -> dict[int, AnyLayer]:
        taps, offset, mask = self.operation.taps, self._tensor("offset"), self._tensor("mask")
        if taps.on_images:
            return {
                0: layer_over(taps.window, taps.rule, offset, mask, self._weight(), name, self.given.get("parameter"))
            }
        return {0: _family.middle_plane(taps, offset, mask, name, self.given.get("parameter"))}


class _Transposed(_Window):
    """A transposed convolution has its adjoint's layer, whose taps are where each input pixel lands."""

    writes = True


class _Torchvisions(_Window):
    """This is a call of torchvision's operator, whose `given` arguments are those of our `deform_conv2d`."""

    def run(self, **changes: Option) -> Tensor:
        given = self.given | changes
        input, offset, weight, mask = (given[name] for name in ("input", "offset", "weight", "mask"))
        if not offset.isfinite().all():  # torchvision would read out of bounds
            return ours.deform_conv2d(**given)
        tensors = input, weight, offset, input.new_zeros(len(input), 1) if mask is None else mask, given["bias"]
        groups = self.operation.channels // weight.shape[1], self.operation.taps.groups
        steps = *given["stride"], *given["padding"], *given["dilation"]
        return self.function(*tensors, *steps, *groups, mask is not None)


class _Ragged(Call):
    @property
    def input(self) -> Tensor:
        return self.given["batch"].data

    def plane(self, part: int, result: Tensor) -> Tensor:
        return self.given["batch"][part][None]

    def run_edited(self, edit: Edit) -> Tensor:
        offsets, masks = self.given["offset"], self.given["mask"]
        if not offsets.data.numel():
            return self.run()
        pairs = []
        for item, offset in enumerate(offsets.to_list()):
            pair = offset[None], None if masks is None else masks[item][None]
            pairs.append(edit(*pair, (2, 3)) if offset.numel() else (pair[0], None))
        masks = [self.no_mask(offset) if mask is None else mask for offset, mask in pairs]
        offset, mask = (
            Ragged(torch.cat([each.flatten() for each in items]), offsets._sizes, items[0].shape[1])
            for items in ([offset for offset, _ in pairs], masks)
        )
        return self.run(offset=offset, mask=mask if any(each is not None for _, each in pairs) else None)

    def _mask_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape[0], shape[1] // 2, *shape[2:]

    def layers(self, name: str) -> dict[int, AnyLayer]:
        given = self._some("offset", "stride", "mask", "dilation", "interpolation", "border", "parameter")
        given["kernel_size"] = self.given["kernel_size"] or self.given["weight"].shape[2:]
        return {
            item: _family.ragged_layer(**given, item=item, input_size=size, name=f"{name} (item {item})")
            for item, size in enumerate(self.given["batch"].sizes)
            if all(size)
        }


class _Mixing(Call):
    """This kind of call has the layout of DCNv3 or DCNv4. An edit gets the offset and mask as `dcnv3` takes them."""

    input_axes, output_axes, has_channels_last = (3,), (3,), True

    def run_edited(self, edit: Edit) -> Tensor:
        taps, offset, mask = self.operation.taps, self._tensor("offset"), self._tensor("mask")
        by_group, count = (taps.groups, -1), taps.total
        if taps.packed:
            packed = offset[..., : 3 * taps.groups * count].unflatten(3, by_group)
            offset, mask = (each.flatten(3) for each in packed.split([2 * count, count], 4))
        mask = _precise(mask).unflatten(3, by_group).softmax(4).flatten(3) if taps.mask_activation else mask
        offset, edited = edit(offset, mask, (1, 2))
        if edited is None:
            edited = torch.full_like(mask, 1 if taps.packed and not taps.mask_activation else 1 / count)
        if taps.packed:
            offset = torch.cat([each.unflatten(3, by_group) for each in (offset, edited)], 4).flatten(3)
        return self.run(offset=offset, mask=edited, softmax=False)

    def layers(self, name: str) -> dict[int, AnyLayer]:
        moves = [to_host(place, each) for place in ("offset", "mask") if (each := self._tensor(place)) is not None]
        return {0: _family.mixing_layer(self.operation.taps, moves, name, self.given.get("parameter"))}


class _Points(Call):
    """This kind of call samples at given points. An edit gets the offsets of `points_layer`, in the points' shape."""

    @property
    def input_axes(self) -> Axes:  # type: ignore[override]
        return (1,) if len(self._size) == 2 else None

    @property
    def output_axes(self) -> Axes:  # type: ignore[override]
        return self.input_axes

    def result_places(self, layer: Layer) -> np.ndarray | None:
        """Follow a warp. Points that mostly stay within a pixel of their own places leave the picture as it is."""
        places = window_places(layer._window)
        moves = np.stack([layer.direction_map(item=item) for item in range(len(layer.offset))])
        return places if (np.abs(moves) <= layer._window.stride).mean() > 0.9 else places + moves

    @property
    def _size(self) -> Sequence[int]:
        """Return the sides of the map in which the points lie."""
        return self.input.shape[2:]

    def _points(self) -> Tensor:
        return self._tensor("offset")

    def _taps(self) -> tuple[Tensor, Arguments]:
        """Return where each sample lies, and the keywords of their rule."""
        return self._points(), self._some("interpolation", "border", "parameter")

    def _run_at(self, points: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None and "mask" not in self._declaration.names:
            self.no_mask(points)  # which refuses it
        return self.run(offset=points, mask=mask)

    def run_edited(self, edit: Edit) -> Tensor:
        points, size = _precise(self._points()), self._size
        if points.dim() - 4 == len(size):
            origins = points.new_tensor(own_places(points.shape[3:-1], size))
        else:
            origins = points.mean(dim=(1, 2), keepdim=True)
        offset, mask = edit(before := points - origins, self._tensor("mask"), range(3, points.dim() - 1))
        return self._run_at(_moved_to(points, origins, before, offset), mask)

    def _mask_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape[:-1]

    def layers(self, name: str) -> dict[int, AnyLayer]:
        (points, rule), mask = self._taps(), self._tensor("mask")
        points = points.expand(len(self.input), *points.shape[1:])
        return {0: _family.points_layer(points, self._size, mask, weight=self._weight(), name=name, **rule)}


class _Splat(_Points):
    """A splat has its adjoint's layer: each output is a pixel that is splatted, and its taps are where that lands."""

    writes = True

    def result_places(self, layer: Layer) -> None:
        return None

    @property
    def _size(self) -> Sequence[int]:
        return self.operation.taps.window.size[-len(self.operation.taps.moved) :]


class _Correlation(_Points):
    """A correlation's layer has a tap for each displacement. An edit moves the points, and their windows with them."""

    @property
    def output_axes(self) -> Axes:  # type: ignore[override]
        return self.input_axes and (1, 2)

    def result_places(self, layer: Layer) -> None:
        return None

    def _taps(self) -> tuple[Tensor, Arguments]:
        points, rule = super()._taps()
        steps = self.warp.displacements.steps(points.shape[-1])
        steps = (points := _precise(points)).new_tensor(steps).view(len(steps), *[1] * (points.dim() - 4), -1)
        if (parameter := self._tensor("parameter")) is not None and parameter.dim() >= points.dim() - 2:
            taps = 2 - points.dim()  # their axis, whose values each serve all displacements
            rule["parameter"] = parameter.repeat_interleave(len(steps) if parameter.shape[taps] > 1 else 1, taps)
        return (points[:, :, :, None] + steps).flatten(2, 3), rule


class _Grid(_Points):
    """A grid is shown, and edited, as points in pixels."""

    def _scales(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixels in a unit of the grid, and the pixel at its 0, in the array's order."""
        size = like.new_tensor(self._size)
        return (size - int(bool(self.given["align_corners"]))) / 2, (size - 1) / 2

    def _points(self) -> Tensor:
        scale, middle = self._scales(grid := _precise(self._tensor("offset")))
        return (grid.flip(-1) * scale + middle)[:, None, None]

    def _taps(self) -> tuple[Tensor, Arguments]:
        axes, frame, rule = len(self._size), cast(Frame, self.warp.frame), self.operation.taps.rule
        borders = [
            border_named(own.padding, frame.aligned) if own.padding else each
            for own, each in zip(frame.conventions, rule.borders, strict=True)
        ]
        keywords: Arguments = {"interpolation": rule.interpolations[-axes:], "border": borders[-axes:]}
        if (parameter := self._tensor("parameter")) is not None:
            keywords["parameter"] = parameter.expand_as(self._tensor("offset")).flip(-1)[:, None, None]
        return self._points(), keywords

    def _run_at(self, points: Tensor, mask: Tensor | None) -> Tensor:
        (scale, middle), grid, before = self._scales(points), _precise(self._tensor("offset")), self._points()
        moves = (((each - middle) / scale.clamp(min=0.5))[:, 0, 0].flip(-1) for each in (before, points))
        return super()._run_at(_moved_to(grid, torch.zeros_like(grid), *moves), mask)


class _Attention(Call):
    input_axes, output_axes, has_channels_last = (2, 3), (2,), True

    def _references(self, levels: int) -> Tensor | None:
        (items, queries, *_), shape = self._tensor("offset").shape, getattr(self.references, "shape", ())
        return self.references if _queries.fits_as_reference(shape, items, queries, levels) else None

    def run_edited(self, edit: Edit) -> Tensor:
        sizes, locations = _queries.level_sizes(self.given["sizes"]), _precise(self._tensor("offset"))
        counts = list(self.given["points"] or [locations.shape[4]] * len(sizes))
        levels = [level for level, count in enumerate(counts) for _ in range(count)]
        if (parameter := self._tensor("parameter")) is not None:
            parameter = parameter.expand_as(locations).flatten(3, -2)
        locations, mask = locations.flatten(3, -2), self._tensor("mask").flatten(3)
        if (references := self._references(len(sizes))) is not None:
            origins = references[..., :2].to(locations).expand(-1, -1, len(sizes), -1)[:, :, None, levels]
        elif locations.shape[1] == self.input.shape[1]:
            origins = locations.new_tensor(_queries.own_pixels(sizes).copy())[:, None, None]
        else:
            origins = locations.mean(dim=(2, 3), keepdim=True)
        sides = locations.new_tensor(sizes)[levels]
        before = (locations - origins).flip(-1) * sides
        mask = _precise(mask).softmax(3) if self.operation.taps.mask_activation else mask
        offset, edited = edit(before, mask, (1,))
        locations = _moved_to(locations, origins, *((each / sides).flip(-1) for each in (before, offset)))
        edited = torch.full_like(mask, 1 / len(levels)) if edited is None else edited
        return self.run(offset=locations, mask=edited, points=counts, softmax=False, parameter=parameter)

    def layers(self, name: str) -> dict[int, AnyLayer]:
        sizes, options = (
            self.given["sizes"],
            self._some("points", "softmax", "method", "interpolation", "border", "parameter"),
        )
        moves = self._tensor("offset"), self._tensor("mask"), self._references(len(sizes))
        return {0: _queries.attention_layer(sizes, *moves, name=name, **options)}


class _Pooling(Call):
    input_axes = (1,)

    def run_edited(self, edit: Edit) -> Tensor:
        return self.run(offset=edit(self._tensor("offset"), None, ())[0])

    def layers(self, name: str) -> dict[int, AnyLayer]:
        boxes, rois = self.operation.taps.in_boxes, self._tensor("boxes")
        given = self.input.shape, rois, self._tensor("offset"), boxes.spatial_scale, boxes.offset_scale
        pooled_size = boxes.bins if boxes.sensitive else None
        return {0: roi_layer(*given, pooled_size=pooled_size, samples=boxes.samples, name=name)} if len(rois) else {}


def _declared_call(function: Function, declaration: Declaration, given: Arguments) -> Call | None:
    """Return a call as the kind that suits where its problem has its taps, or `None` if it has no offsets."""
    if (offset := given.get(declaration.names.get("offset", ""))) is None:
        return None
    if isinstance(declaration, OnRagged):
        return _Ragged(function, declaration, given)
    problem = prepared_in_outline(declaration, given).tasks[0].problem
    if not isinstance(problem, Forward | Backward | Warp):
        return None
    taps, warp = problem.operation.taps, problem if isinstance(problem, Warp) else None
    if taps.boxes and roi.stands_for_zeros(offset.shape, given[declaration.names["boxes"]].shape):
        return None
    kinds = {
        _Transposed: isinstance(problem, Backward),  # which is how a transposed call runs
        _Torchvisions: function not in OPERATORS,
        _Pooling: taps.boxes,
        _Attention: taps.levels,
        _Grid: warp and warp.frame,
        _Splat: warp and warp.derivative == "input",
        _Correlation: warp and warp.derivative == "mask",
        _Points: taps.points,
        _Mixing: problem.family == "mixing",
    }
    call = next(filter(kinds.get, kinds), _Window)(function, declaration, given)
    call.operation, call.warp = problem.operation, cast(Warp, warp)
    return call


def call_of(function: Function, args: Args, kwargs: Arguments) -> Call | None:
    """Return a sampling call, or `None` if `function` is another kind of operation or is given no offsets."""
    operator = OPERATORS.get(function)
    if getattr(function, "__name__", "").startswith("deform_conv2d") and str(function).startswith("torchvision."):
        (input, weight, offset, mask, bias), operator = args[:5], OPERATORS[ours.deform_conv2d]
        args = input, offset, weight, bias, args[5:7], args[7:9], args[9:11], mask if args[-1] else None
    if operator is None:
        return None
    try:
        return _declared_call(function, operator.declaration, operator.declaration.bind(*args, **kwargs))
    except (TypeError, ValueError):  # the call itself raises it
        return None


def pytorchs_grid_call(function: Function, args: Args, kwargs: Arguments) -> Call | None:
    """Return PyTorch's own `grid_sample` of images as the same call of ours, or `None` for any other operation."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in ("grid_sampler", "grid_sampler_2d") and len(args) == 5:
        args = *args[:2], _MODES[args[2]], _PADDINGS[args[3]], args[4]
    elif function is not torch.nn.functional.grid_sample:
        return None
    call = call_of(ours.grid_sample, args, kwargs)
    return call if call and call.input_axes else None
