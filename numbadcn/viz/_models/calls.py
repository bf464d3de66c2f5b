"""Each kind of sampling call: its offsets and mask, how to run it with others, and the layers that show it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import numbadcn.torch as ours
from numbadcn.core.geometry import padding_pairs, per_axis
from numbadcn.core.ragged import Ragged
from numbadcn.ops import mixing, roi
from numbadcn.ops.declaration import Declaration
from numbadcn.ops.deform import as_row
from numbadcn.ops.ragged import OnRagged
from numbadcn.problems import Forward
from numbadcn.torch.binding.shapes import prepared_in_outline
from numbadcn.torch.binding.twins import OPERATORS
from numbadcn.torch.points import _precise
from numbadcn.viz import _family, _queries
from numbadcn.viz._layer import AnyLayer, Layer

# Takes an offset, a mask, and the axes of both along which outputs lie. Gives the two to use.
Edit = Callable[[Tensor, Any, Sequence[int]], tuple[Tensor, Any]]

_RULE, _STEPS = ("interpolation", "border"), ("stride", "padding", "dilation")


def _moved_to(points: Tensor, origins: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """`origins + after`, where `points` is `origins + before`. If the two are the same, no bit changes."""
    return torch.where(before.isfinite(), points + (after - before), origins + after)


class Call:
    """One that takes `offset` and `mask` as `deform_conv2d` does. `given` holds its arguments by name."""

    channel_axis: int | None = 1  # of its input and its output, if both are images

    def __init__(self, function: Any, given: dict[str, Any], references: Any = None) -> None:
        self.function, self.given, self.references = function, given, references

    @property
    def input(self) -> Tensor:
        return self.given["input"]

    def run(self, **changes: Any) -> Any:
        return self.function(**self.given | changes)

    def run_edited(self, edit: Edit) -> Any:
        offset, mask = (self._tensor(name) for name in ("offset", "mask"))
        offset, mask = edit(offset, mask, range(2, offset.dim()))
        return self.run(offset=offset, mask=mask)

    def no_mask(self, offset: Tensor) -> Tensor:
        """Ones, in the shape of a mask for `offset`."""
        moved = len(self.given.get("axes", offset.shape[2:]))
        return offset.new_ones(len(offset), offset.shape[1] // moved, *offset.shape[2:])

    def layers(self, name: str) -> dict[int, AnyLayer]:
        """By the part of the call that each shows."""
        return {0: _family.convolution_layer(self.given, name)}

    def _tensor(self, name: str) -> Any:
        return None if self.given[name] is None else torch.as_tensor(self.given[name], device=self.input.device)

    def _some(self, *names: str) -> dict[str, Any]:
        return {name: self.given[name] for name in names}


class _Torchvisions(Call):
    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        given = dict(zip(("input", "weight", "offset", "mask", "bias"), args, strict=False))
        given |= {"stride": args[5:7], "padding": args[7:9], "dilation": args[9:11]}
        super().__init__(function, given | ({} if args[-1] else {"mask": None}))
        self._args = args

    def run(self, **changes: Any) -> Any:
        input, weight, offset, mask, *_ = (given := self.given | changes).values()
        if not offset.isfinite().all():  # torchvision would read out of bounds
            return ours.deform_conv2d(**given)
        unused = input.new_zeros(len(input), 1)
        return self.function(
            input, weight, offset, unused if mask is None else mask, *self._args[4:-1], mask is not None
        )


class _Columns(Call):
    channel_axis = None

    def layers(self, name: str) -> dict[int, AnyLayer]:
        given = self._some("offset", "kernel_size", *_STEPS, "mask", *_RULE)
        return {0: Layer(**given, input_size=self.input.shape[2:], name=name)}


class _Transposed(Call):
    channel_axis = None

    def layers(self, name: str) -> dict[int, AnyLayer]:
        return {}  # its offsets say where it writes


class _Volumes(Call):
    channel_axis = None

    def layers(self, name: str) -> dict[int, AnyLayer]:
        given = self.given
        if self.input.dim() == 3:
            rows = {key: given[key] for key in ("input", "offset", "weight", "mask") if given[key] is not None}
            steps = {key: (1, 1, *per_axis(key, given[key], 1)) for key in ("stride", "dilation")}
            given = given | {key: each.reshape(as_row(each.shape)) for key, each in rows.items()} | steps
            given |= {"padding": (0, 0, *padding_pairs(given["padding"], 1)), "axes": "x"}
        shared = {key: given[key] for key in ("offset", *_STEPS, "mask", "axes", *_RULE)}
        sizes = {"kernel_size": given["weight"].shape[2:], "input_size": given["input"].shape[2:]}
        return {0: _family.Volume(**shared, **sizes, name=name).slice(given["offset"].shape[2] // 2)}


class _Ragged(Call):
    channel_axis = None

    @property
    def input(self) -> Tensor:
        return self.given["batch"].data

    def run_edited(self, edit: Edit) -> Any:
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

    def layers(self, name: str) -> dict[int, AnyLayer]:
        given = self._some("offset", "stride", "mask", "dilation", *_RULE)
        given["kernel_size"] = self.given["kernel_size"] or self.given["weight"].shape[2:]
        return {
            item: _family.ragged_layer(**given, item=item, input_size=size, name=f"{name} (item {item})")
            for item, size in enumerate(self.given["batch"].sizes)
            if all(size)
        }


class _Mixing(Call):
    """DCNv3 and DCNv4. An edit gets both as `dcnv3` takes them."""

    channel_axis = 3

    def _options(self) -> dict[str, Any]:
        return self._some("kernel_size", *_STEPS, "groups", "offset_scale", "remove_center", *_RULE)

    def run_edited(self, edit: Edit) -> Any:
        groups, softmax, is_packed = self.given["groups"], self.given["softmax"], "offset_mask" in self.given
        taps = mixing.count_taps(per_axis("kernel_size", self.given["kernel_size"], 2), self.given["remove_center"])
        if is_packed:
            by_group = self._tensor("offset_mask")[..., : 3 * groups * taps].unflatten(3, (groups, -1))
            offset, mask = (each.flatten(3) for each in by_group.split([2 * taps, taps], 4))
        else:
            offset, mask = self._tensor("offset"), self._tensor("mask")
        mask = _precise(mask).unflatten(3, (groups, taps)).softmax(4).flatten(3) if softmax else mask
        offset, edited = edit(offset, mask, (1, 2))
        edited = torch.full_like(mask, 1 if is_packed and not softmax else 1 / taps) if edited is None else edited
        return ours.dcnv3(self.input, offset, edited, **self._options(), backend=self.given["backend"])

    def layers(self, name: str) -> dict[int, AnyLayer]:
        is_packed = "offset_mask" in self.given
        make: Any = _family.dcnv4_layer if is_packed else _family.dcnv3_layer
        moves = self._some("softmax", *(["offset_mask"] if is_packed else ["offset", "mask"]))
        return {0: make(**moves, **self._options(), input_size=self.input.shape[1:3], name=name)}


class _Points(Call):
    """`sample` and `sample_conv`. Offsets are those of `points_layer`, in the shape of the points."""

    @property
    def channel_axis(self) -> int | None:  # type: ignore[override]
        return 1 if self.input.dim() == 4 and len(self.given["points"].shape) == 6 else None

    def run_edited(self, edit: Edit) -> Any:
        points, size = _precise(self._tensor("points")), self.input.shape[2:]
        if points.dim() - 4 == len(size):
            origins = points.new_tensor(_family.own_places(points.shape[3:-1], size))
        else:
            origins = points.mean(dim=(1, 2), keepdim=True)
        offset, mask = edit(before := points - origins, self._tensor("mask"), range(3, points.dim() - 1))
        return self.run(points=_moved_to(points, origins, before, offset), mask=mask)

    def no_mask(self, offset: Tensor) -> Tensor:
        return offset.new_ones(offset.shape[:-1])

    def layers(self, name: str) -> dict[int, AnyLayer]:
        (items, channels, *size), points = self.input.shape, self._tensor("points")
        weight = _family.over_all_channels(self._tensor("weight"), channels) if "weight" in self.given else None
        points = points.expand(items, *points.shape[1:])
        return {0: _family.points_layer(points, size, **self._some("mask", *_RULE), weight=weight, name=name)}


class _Attention(Call):
    channel_axis = None

    @property
    def input(self) -> Tensor:
        return self.given["value"]

    def _references(self, levels: int) -> Tensor | None:
        (items, queries, *_), shape = self.given["locations"].shape, getattr(self.references, "shape", ())
        return self.references if _queries.fits_as_reference(shape, items, queries, levels) else None

    def run_edited(self, edit: Edit) -> Any:
        sizes, locations = _queries.level_sizes(self.given["sizes"]), _precise(self._tensor("locations"))
        counts = list(self.given["points"] or [locations.shape[4]] * len(sizes))
        levels = [level for level, count in enumerate(counts) for _ in range(count)]
        locations, mask = locations.flatten(3, -2), self._tensor("weights").flatten(3)
        if (references := self._references(len(sizes))) is not None:
            origins = references[..., :2].to(locations).expand(-1, -1, len(sizes), -1)[:, :, None, levels]
        elif locations.shape[1] == self.input.shape[1]:
            origins = locations.new_tensor(_queries.own_pixels(sizes).copy())[:, None, None]
        else:
            origins = locations.mean(dim=(2, 3), keepdim=True)
        sides = locations.new_tensor(sizes)[levels]
        before = (locations - origins).flip(-1) * sides
        mask = _precise(mask).softmax(3) if self.given["softmax"] else mask
        offset, edited = edit(before, mask, (1,))
        locations = _moved_to(locations, origins, *((each / sides).flip(-1) for each in (before, offset)))
        edited = torch.full_like(mask, 1 / len(levels)) if edited is None else edited
        return self.run(locations=locations, weights=edited, points=counts, softmax=False)

    def layers(self, name: str) -> dict[int, AnyLayer]:
        given = self._some("sizes", "locations", "weights", "points", "softmax", "method", *_RULE)
        references = self._references(len(given["sizes"]))
        return {0: _queries.attention_layer(**given, reference_points=references, name=name)}


class _Pooling(Call):
    channel_axis = None

    def run_edited(self, edit: Edit) -> Any:
        return self.run(offset=edit(self._tensor("offset"), None, ())[0])

    def no_mask(self, offset: Tensor) -> Tensor:
        raise ValueError("edit gave a mask to RoI pooling, which has none; expected None")

    def layers(self, name: str) -> dict[int, AnyLayer]:
        given = self._some("rois", "offset", "spatial_scale")
        given |= {
            "gamma": self.given.get("gamma", self.given.get("trans_std")),
            "pooled_size": self.given.get("pooled_size"),
        }
        return {0: _queries.roi_layer(self.input.shape, **given, name=name)} if len(given["rois"]) else {}


def _kind_of(declaration: Declaration, given: dict[str, Any]) -> type[Call] | None:
    """Return the class for a call, from where its problem has its taps; or `None` if it has no offsets."""
    if given.get(declaration.names.get("offset", "")) is None:
        return None
    if isinstance(declaration, OnRagged):
        return _Ragged
    problem = prepared_in_outline(declaration, given).tasks[0].problem
    if not isinstance(problem, Forward):
        return _Transposed
    taps = problem.operation.taps
    if taps.boxes:
        return None if roi.stands_for_zeros(given["offset"].shape, given["rois"].shape) else _Pooling
    if taps.levels or taps.points or problem.family == "mixing":
        return _Attention if taps.levels else _Points if taps.points else _Mixing
    return _Volumes if len(taps.window.size) == 3 else Call if problem.product else _Columns


def call_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], references: Any) -> Call | None:
    """`None` if `function` is another kind of operation, or is given no offsets."""
    if (operator := OPERATORS.get(function)) is None:
        is_theirs = getattr(function, "__name__", "").startswith("deform_conv2d")
        return _Torchvisions(function, args) if is_theirs and str(function).startswith("torchvision.") else None
    given = operator.declaration.bind(args, kwargs)
    try:
        kind = _kind_of(operator.declaration, given)
    except (TypeError, ValueError):  # the call itself raises it
        return None
    return kind and kind(function, given, references)
