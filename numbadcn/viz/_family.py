"""The rest of the deformable family as `Layer`s, so that every view can show them; and a volume's taps in 3D."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbadcn import migrations
from numbadcn.core.arrays import Array, to_host
from numbadcn.core.geometry import (
    Padding,
    PerAxis,
    Window,
    centred_padding,
    centred_window,
    frozen,
    make_window,
    per_axis,
    size_behind,
    whole_number,
)
from numbadcn.core.ragged import Ragged
from numbadcn.core.specs import Spec
from numbadcn.ops import mixing
from numbadcn.ops.deform import check_mask, check_offset, moved_axes
from numbadcn.ops.points import outline
from numbadcn.ops.ragged import check_ragged, check_sizes
from numbadcn.problems import Operands
from numbadcn.reference import mixing as as_2d
from numbadcn.reference.grid import plain_grid
from numbadcn.sampling.rules import Borders, Interpolations, checked_rule
from numbadcn.viz._grid import checked_index, frozen_geometry, rescale
from numbadcn.viz._layer import Layer, tap_strengths
from numbadcn.viz._queries import Queries


def over_all_channels(weight: Array, channels: int) -> Array:
    """Side by side, the weight groups give each input channel its own place on the second axis."""
    filters, group_channels, *kernel = weight.shape
    groups = channels // group_channels
    return weight.reshape(groups, filters // groups, -1).swapaxes(0, 1).reshape(-1, channels, *kernel)


def convolution_layer(call: dict[str, Any], name: str) -> Layer:
    """From the arguments of a `deform_conv2d`."""
    (_, channels, *size), weight = call["input"].shape, call["weight"]
    shared = {
        key: call[key] for key in ("stride", "padding", "dilation", "mask", "interpolation", "border") if key in call
    }
    return Layer(
        call["offset"],
        weight.shape[2:],
        **shared,
        input_size=size,
        weight=over_all_channels(weight, channels),
        name=name,
    )


def _dcn_layer(moves: dict[str, Array], options: tuple[Any, ...], input_size: PerAxis | None, **more: Any) -> Layer:
    arrays, geometry, groups = (
        [to_host(*each) for each in moves.items()],
        frozen_geometry(*options[:4]),
        whole_number("groups", options[4], 1),
    )
    if arrays[0].ndim != 4:
        raise ValueError(f"{next(iter(moves))} has shape {arrays[0].shape}; expected (N, Ho, Wo, channels)")
    size = size_behind(arrays[0].shape[1:3], *geometry) if input_size is None else per_axis("input_size", input_size, 2)
    specs = (
        Spec.dense(shape, "float32") for shape in ((len(arrays[0]), *size, groups), *(each.shape for each in arrays))
    )
    taps = mixing.check(Operands(*specs), *options).operation.taps
    offset, mask = (each.astype(np.float32) for each in as_2d.in_row_order(taps, *as_2d.unpacked(taps, *arrays), 0))
    kernel, stride, padding, dilation = geometry
    return Layer(offset, kernel, stride, padding, dilation, mask, input_size=input_size, **more)


def dcnv3_layer(
    offset: Array,
    mask: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    input_size: PerAxis | None = None,
    name: str = "",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
) -> Layer:
    """The `Layer` that reads where `dcnv3` does. Its taps are in row order, and a removed centre has a mask of 0."""
    options = kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax
    return _dcn_layer(
        {"offset": offset, "mask": mask}, options, input_size, name=name, interpolation=interpolation, border=border
    )


def dcnv4_layer(
    offset_mask: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    input_size: PerAxis | None = None,
    name: str = "",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
) -> Layer:
    """`dcnv3_layer` for `dcnv4`."""
    options = kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax
    return _dcn_layer(
        {"offset_mask": offset_mask}, options, input_size, name=name, interpolation=interpolation, border=border
    )


def ragged_layer(
    offset: Ragged,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    *,
    mask: Ragged | None = None,
    dilation: PerAxis = 1,
    item: int = 0,
    input_size: PerAxis | None = None,
    name: str = "",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
) -> Layer:
    """The `Layer` of one item of a `var_conv2d` with offsets."""
    check_ragged("offset", offset)
    if mask is not None:
        check_sizes("mask", mask, offset._sizes, offset.channels // 2)
    window = centred_window(frozen("kernel_size", kernel_size), frozen("stride", stride), frozen("dilation", dilation))
    padding, item = centred_padding(window), checked_index("item", item, len(offset))
    moves, masks = (None if each is None else to_host("offset", each[item])[None] for each in (offset, mask))
    return Layer(
        moves,
        window.kernel,
        window.stride,
        padding,
        window.dilation,
        masks,
        input_size=input_size,
        name=name,
        interpolation=interpolation,
        border=border,
    )


def own_places(out_size: Sequence[int], input_size: Sequence[int]) -> np.ndarray:
    """Where each output lies in the input's pixels, if they cover the same area: (*out_size, axes)."""
    return rescale(np.moveaxis(np.indices(out_size), 0, -1), out_size, input_size)


def points_layer(
    points: Array,
    input_size: PerAxis,
    mask: Array | None = None,
    *,
    weight: Array | None = None,
    name: str = "",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
) -> Layer | Queries:
    """What shows a `sample` or a `sample_conv`, whose `weight` is (O, C, T). A volume is seen along z.

    If the output has as many axes as the input, it is a `Layer` whose offsets are from each output's own place; of a
    volume, the middle plane. Otherwise it is `Queries`, whose offsets are from the mean of each output's points.
    """
    places: Any = to_host("points", points)
    masks: Any = None if mask is None else to_host("mask", mask)
    axes = places.shape[-1] if places.ndim and places.shape[-1] in (1, 3) else 2
    size, rule = per_axis("input_size", input_size, axes), checked_rule(interpolation, border, axes)
    items, groups = np.maximum((*places.shape, 1, 1)[:2], (*np.shape(masks), 1, 1)[:2]).tolist()
    outline((items, groups, *size), places.shape, None if masks is None else masks.shape)
    places = np.broadcast_to(places, (items, groups, *places.shape[2:]))
    masks = None if masks is None else np.broadcast_to(masks, places.shape[:-1])
    is_map, taps, size = places.ndim - 4 == axes, places.shape[2], (1, *size)[-2:]
    if is_map and axes == 3:
        places, masks = (each if each is None else each[:, :, :, each.shape[3] // 2] for each in (places, masks))
    places = np.concatenate([np.zeros_like(places), places], axis=-1) if axes == 1 else places[..., -2:]
    if not is_map:
        places, masks = (
            each if each is None else np.moveaxis(each.reshape(items, groups, taps, -1, *end), 3, 1)
            for each, end in ((places, [2]), (masks, []))
        )
        means, levels = places.mean(axis=(2, 3), keepdims=True), np.zeros(taps, np.intp)
        references = (means[:, :, 0] + 0.5) / size
        return Queries(name, ("output", "group"), [size], levels, references, places - means, masks, None, rule)

    out_size = (1, *places.shape[3:-1])[-2:]
    moves = places.reshape(items, groups * taps, *out_size, 2) - own_places(out_size, size)
    offset = np.moveaxis(moves, -1, 2).reshape(items, 2 * groups * taps, *out_size)
    masks = None if masks is None else masks.reshape(items, groups * taps, *out_size)
    layer = Layer(offset, (1, taps), padding="same", mask=masks, input_size=out_size, name=name)
    stride = np.divide(size, out_size)  # a window whose taps all begin at the output's own place
    layer._window = Window(
        size, (1, taps), tuple(stride.tolist()), tuple(((1 - stride) / 2).tolist()), (0, 0), out_size
    )
    layer._rule = rule
    if weight is not None:
        layer._strengths = tap_strengths(to_host("weight", weight)[:, :, None], layer._window, groups)
    return layer


class Volume:
    """A copy of one `deform_conv3d`'s offsets, with its arguments. See `Layer` for `input_size`."""

    __setstate__ = migrations.with_default_rule

    def __init__(
        self,
        offset: Array,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        mask: Array | None = None,
        *,
        axes: str = "zyx",
        input_size: PerAxis | None = None,
        name: str = "",
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
    ) -> None:
        self._rule = checked_rule(interpolation, border, 3)
        self.name, self.offset, self.mask = (
            str(name),
            to_host("offset", offset),
            None if mask is None else to_host("mask", mask),
        )
        shape, geometry, self._moved = (
            self.offset.shape,
            frozen_geometry(kernel_size, stride, padding, dilation),
            moved_axes(axes),
        )
        if len(shape) != 5:
            raise ValueError(f"offset has shape {shape}; expected (N, {len(axes)} * offset groups * taps, Do, Ho, Wo)")
        size = size_behind(shape[2:], *geometry) if input_size is None else per_axis("input_size", input_size, 3)
        self._window: Window = make_window(size, *geometry)
        self.groups = check_offset(shape, shape[0], self._window, self._moved)
        if self.mask is not None:
            check_mask(self.mask.shape, shape, len(axes))

    def _moves(self, *outputs: Any) -> np.ndarray:
        """(N, G, taps, *size, 3), of some outputs."""
        given = self.offset.reshape(
            len(self.offset), self.groups, self._window.taps, len(self._moved), *self._window.out_size
        )
        given = np.moveaxis(given, 3, -1)[:, :, :, *outputs]
        moves = np.zeros((*given.shape[:-1], 3), given.dtype)
        moves[..., self._moved] = given
        return moves

    def points(self) -> np.ndarray:
        """Where every tap reads, in input voxels: (N, G, taps, Do, Ho, Wo, 3) of (z, y, x)."""
        return plain_grid(self._window).T.reshape(self._window.taps, *self._window.out_size, 3) + self._moves().astype(
            "f8"
        )

    def slice(self, plane: int) -> Layer:
        """One plane of the output, seen along z. Each group has a group of the `Layer` for each plane of the kernel."""
        window, plane = self._window, checked_index("plane", plane, self._window.out_size[0])
        offset = np.moveaxis(self._moves(plane)[..., 1:], -1, 3).reshape(
            len(self.offset), 2 * self.groups * window.taps, *window.out_size[1:]
        )
        _, *axes = zip(*window, strict=True)
        padding = [
            (pad, max((out - 1) * step + gap * (side - 1) + 1 - size - pad, 0))
            for size, side, step, pad, gap, out in axes
        ]
        mask, name = None if self.mask is None else self.mask[:, :, plane], f"{self.name} (plane {plane})".strip()
        return Layer(
            offset,
            window.kernel[1:],
            window.stride[1:],
            padding,
            window.dilation[1:],
            mask,
            input_size=window.size[1:],
            name=name,
            interpolation=[self._rule.interpolations[axis] if axis in self._moved else "linear" for axis in (1, 2)],
            border=self._rule.borders[1:],
        )

    def plot_taps(self, voxel: Any, *, item: int = 0, group: int = 0, ax: Any = None) -> Any:
        """Draw one output's plain taps and where they moved, with the mask as their area. Returns the moved ones."""
        from matplotlib import pyplot

        window, at = self._window, per_axis("voxel", voxel, 3, least=0)
        at = tuple(checked_index("voxel", *each) for each in zip(at, window.out_size, strict=True))
        chosen = checked_index("item", item, len(self.offset)), checked_index("group", group, self.groups)
        plain = (
            np.indices(window.kernel).reshape(3, -1).T * window.dilation
            + np.multiply(at, window.stride)
            - window.padding
        )
        moved = plain + self._moves(*at)[chosen]
        masks = (
            np.ones(window.taps)
            if self.mask is None
            else np.moveaxis(self.mask[chosen[0]], 0, -1)[at].reshape(self.groups, -1)[chosen[1]]
        )
        ax = pyplot.figure(figsize=(4.5, 4.5), layout="constrained").add_subplot(projection="3d") if ax is None else ax
        if ax.name != "3d":
            raise ValueError("ax is flat; expected axes made with projection='3d'")
        shown = np.isfinite(moved).all(axis=1)
        grid = ax.scatter(*plain.T[::-1], s=10, c="0.6")
        for pair in np.stack([plain, moved], axis=-1)[shown]:
            ax.plot(*pair[::-1], c="0.6", lw=0.7)
        ax.set(xlabel="x", ylabel="y", zlabel="z")
        ax.set_title(self.name, parse_math=False)
        dots = ax.scatter(
            *moved[shown].T[::-1],
            s=40 * np.nan_to_num(np.abs(masks[shown])).clip(0.05, 4),
            c=plain[shown, 0],
            cmap="plasma",
        )
        marks, planes = dots.legend_elements(num=None) if shown.any() else ([], [])
        ax.legend(
            [grid, *marks],
            ["plain tap", *(f"moved from z = {each}" for each in planes)],
            fontsize="small",
            loc="upper left",
        )
        return dots
