"""Turns the rest of the deformable family into `Layer`s, so that every view shows them, and draws a volume's taps."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.collections import PathCollection

from numbadcn import migrations
from numbadcn.core.arrays import Array, Native, to_host
from numbadcn.core.geometry import Padding, PerAxis, Window, centred_padding, centred_window, per_axis, whole_number
from numbadcn.core.ragged import Ragged
from numbadcn.core.specs import Spec
from numbadcn.ops import mixing
from numbadcn.ops.declaration import Option
from numbadcn.ops.deform import moved_axes
from numbadcn.ops.points import outline
from numbadcn.ops.ragged import check_ragged, check_sizes
from numbadcn.problems import Operands
from numbadcn.reference import mixing as as_2d
from numbadcn.sampling.rules import Borders, Interpolations, checked_rule
from numbadcn.sampling.taps import Taps
from numbadcn.viz._charts import stretching
from numbadcn.viz._grid import as_offset, checked_index, own_places, plain_grid, plain_points
from numbadcn.viz._layer import Layer, checked_window, layer_over, window_behind
from numbadcn.viz._queries import Queries
from numbadcn.viz._sampler import Parameter, over_points
from numbadcn.viz._style import new_figure

if TYPE_CHECKING:
    from mpl_toolkits.mplot3d import Axes3D


def over_all_channels(weight: Native, channels: int) -> Native:
    """Return a weight with its groups side by side, so that each input channel has a place on the second axis."""
    filters, group_channels, *kernel = weight.shape
    groups = channels // group_channels
    return weight.reshape(groups, filters // groups, -1).swapaxes(0, 1).reshape(-1, channels, *kernel)


def mixing_layer(taps: Taps, moves: Sequence[np.ndarray], name: str, parameter: Parameter) -> Layer:
    """Return the `Layer` of taps in DCNv3's layout. `moves` are the offset and the mask, or the two packed in one."""
    offset, mask = (each.astype(np.float32) for each in as_2d.in_row_order(taps, *as_2d.unpacked(taps, *moves), 0))
    values = over_points(taps.rule, parameter, (taps.items, taps.groups, taps.total, *taps.window.out_size, 2))
    values = None if values is None else as_2d.parameter_in_row_order(taps, values)
    return layer_over(taps.window, taps.rule, offset, mask, None, name, values)


def _dcn_layer(
    moves: dict[str, Array], options: tuple[Option, ...], input_size: PerAxis | None, name: str, parameter: Parameter
) -> Layer:
    """Check a call of DCNv3 or DCNv4, whose arguments from `kernel_size` on are `options`, and return its `Layer`."""
    arrays, geometry = [to_host(*each) for each in moves.items()], options[:4]
    if arrays[0].ndim != 4:
        raise ValueError(f"{next(iter(moves))} has shape {arrays[0].shape}; expected (N, Ho, Wo, channels)")
    size = window_behind(arrays[0].shape[1:3], geometry, input_size).size
    shapes = (len(arrays[0]), *size, whole_number("groups", options[4], 1)), *(each.shape for each in arrays)
    problem = mixing.check(Operands(*(Spec.dense(shape, "float32") for shape in shapes)), *options)
    layer = mixing_layer(problem.operation.taps, arrays, name, parameter)
    layer._sized, layer._geometry = input_size is not None, geometry
    return layer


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
    parameter: Parameter = None,
) -> Layer:
    """Return the `Layer` that reads the same places as a call of `dcnv3`.

    The layer's taps are in row order, and a removed centre has a mask of 0. For P taps, `offset` is
    (N, Ho, Wo, groups * P * 2) and `mask` is (N, Ho, Wo, groups * P). `input_size` and `name` are as in `Layer`.
    The other arguments are those of `dcnv3`.

    Examples:
        >>> offset, logits = np.zeros((1, 8, 8, 4 * 18)), np.zeros((1, 8, 8, 4 * 9))
        >>> nd.viz.dcnv3_layer(offset, logits, 3, padding=1, groups=4, softmax=True).points().shape
        (1, 4, 9, 8, 8, 2)
    """
    options = kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax
    return _dcn_layer({"offset": offset, "mask": mask}, (*options, interpolation, border), input_size, name, parameter)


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
    parameter: Parameter = None,
) -> Layer:
    """Return the `Layer` that reads the same places as a call of `dcnv4`.

    `offset_mask` is (N, Ho, Wo, L), packed as in `dcnv4`. The other arguments are those of `dcnv3_layer`.

    Examples:
        >>> nd.viz.dcnv4_layer(np.zeros((1, 8, 8, 112)), 3, padding=1, groups=4).points().shape
        (1, 4, 9, 8, 8, 2)
    """
    options = kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax
    return _dcn_layer({"offset_mask": offset_mask}, (*options, interpolation, border), input_size, name, parameter)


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
    parameter: Parameter = None,
) -> Layer:
    """Return the `Layer` of one `item` of a call of `var_conv2d`.

    `offset` is a `Ragged` with 2 * G * kh * kw channels, and `mask` is one with half as many. `kernel_size`,
    `input_size` and `name` are as in `Layer`. The other arguments are those of `var_conv2d`.

    Examples:
        >>> offset = nd.Ragged.from_list([np.zeros((18, 20, 31)), np.zeros((18, 9, 5))])
        >>> nd.viz.ragged_layer(offset, kernel_size=3, item=1).output_size
        (9, 5)
    """
    check_ragged("offset", offset)
    if mask is not None:
        check_sizes("mask", mask, offset._sizes, offset.channels // 2)
    window = centred_window(kernel_size, stride, dilation)
    item = checked_index("item", item, len(offset))
    moves, masks = to_host("offset", offset[item])[None], None if mask is None else to_host("mask", mask[item])[None]
    geometry = window.kernel, window.stride, centred_padding(window), window.dilation
    starts = np.cumsum([0, *map(math.prod, offset.sizes)]).tolist()
    samples = 1, offset.channels // (2 * window.taps), window.taps
    values = over_points(checked_rule(interpolation, border, 2), parameter, (*samples, 1, starts[-1], 2))
    if values is not None:
        values = values[..., starts[item] : starts[item + 1], :].reshape(*samples, *moves.shape[2:], 2)
    return Layer(
        moves,
        *geometry,
        masks,
        input_size=input_size,
        name=name,
        interpolation=interpolation,
        border=border,
        parameter=values,
    )


def points_layer(
    points: Array,
    input_size: PerAxis,
    mask: Array | None = None,
    *,
    weight: Array | None = None,
    name: str = "",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    parameter: Parameter = None,
) -> Layer | Queries:
    """Return the layer that shows a call of `sample` or `sample_conv`. A volume is seen along z.

    If the output has as many axes as the input, the result is a `Layer` whose offsets are from each output's own place.
    For a volume it shows the middle plane. Otherwise the result is `Queries`, whose offsets are from the mean of each
    output's points.

    Args:
        points: (N, G, T, *out, A), in pixels and in the array's order of its A axes.
        input_size: The input's size along those axes.
        mask: (N, G, T, *out).
        weight: The weight (O, C, T) of a `sample_conv`.
        name: What views call the layer.
        interpolation: As in `sample`, as are `border` and `parameter`.

    Examples:
        >>> points = nd.window_points((8, 8), 3, padding=1) + (0, 2)
        >>> nd.viz.points_layer(points, input_size=(8, 8)).direction_map()[4, 4].tolist()
        [0.0, 2.0]
    """
    places, masks = to_host("points", points), None if mask is None else to_host("mask", mask)
    axes = places.shape[-1] if places.ndim and places.shape[-1] in (1, 3) else 2
    size, rule = per_axis("input_size", input_size, axes), checked_rule(interpolation, border, axes)
    items, groups = np.maximum((*places.shape, 1, 1)[:2], (*getattr(masks, "shape", ()), 1, 1)[:2]).tolist()
    outline((items, groups, *size), places.shape, None if masks is None else masks.shape)
    places = np.broadcast_to(places, (items, groups, *places.shape[2:]))
    masks = np.broadcast_to(np.float32(1) if masks is None else masks, places.shape[:-1])
    is_map, taps, size = places.ndim - 4 == axes, places.shape[2], (1, *size)[-2:]
    values = over_points(rule, parameter, places.shape)

    def in_a_plane(coordinates: np.ndarray) -> np.ndarray:
        """Return the points, or their parameters, as (y, x): of a map's outputs, or else of queries (N, Q, G, T)."""
        own = coordinates[:, :, :, coordinates.shape[3] // 2] if is_map and axes == 3 else coordinates
        own = np.concatenate([np.zeros_like(own), own], axis=-1) if axes == 1 else own[..., -2:]
        return own if is_map else np.moveaxis(own.reshape(items, groups, taps, -1, 2), 3, 1)

    places, values = in_a_plane(places), None if values is None else in_a_plane(values)
    masks = masks[:, :, :, masks.shape[3] // 2] if is_map and axes == 3 else masks
    if not is_map:
        masks = None if mask is None else np.moveaxis(masks.reshape(items, groups, taps, -1), 3, 1)
        means, levels = places.mean(axis=(2, 3), keepdims=True), np.zeros(taps, np.intp)
        references = (means[:, :, 0] + 0.5) / size
        return Queries(
            name, ("output", "group"), [size], levels, references, places - means, masks, None, rule, parameter=values
        )

    out_size = (1, *places.shape[3:-1])[-2:]
    moves = places.reshape(items, groups * taps, *out_size, 2) - own_places(out_size, size)
    masks = None if mask is None else masks.reshape(items, groups * taps, *out_size)
    window = stretching(size, out_size)._replace(kernel=(1, taps))  # its taps all begin at the output's own place
    weight = None if weight is None else to_host("weight", weight)[:, :, None]
    values = None if values is None else values.reshape(items, groups, taps, *out_size, 2)
    return layer_over(window, rule, as_offset(moves), masks, weight, name, values)


class Volume:
    """Holds a copy of the offsets of a call of `deform_conv3d`. `slice` gives one plane of it as a `Layer`.

    Args:
        offset: (N, len(axes) * G * kd * kh * kw, Do, Ho, Wo).
        kernel_size: (kd, kh, kw), or an int for a cube. `stride`, `padding` and `dilation` are as in `deform_conv3d`.
        mask: (N, G * kd * kh * kw, Do, Ho, Wo).
        axes: Which of "zyx" deform.
        input_size: (D, H, W) of the input. Without it, the size is worked out from the offsets.
        name: What views call the volume.
        interpolation: As in `deform_conv3d`, as are `border` and `parameter`.

    Examples:
        >>> volume = nd.viz.Volume(np.zeros((1, 3 * 27, 5, 8, 8)), kernel_size=3, padding=1)
        >>> volume.points().shape, volume.slice(2).output_size
        ((1, 1, 27, 5, 8, 8, 3), (8, 8))
    """

    __setstate__ = migrations.with_default_rule
    _parameter: np.ndarray | None = None  # the rule's, as (N, G, taps, Do, Ho, Wo, moved axes)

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
        parameter: Parameter = None,
    ) -> None:
        self.name, self._rule, self._moved = str(name), checked_rule(interpolation, border, 3), moved_axes(axes)
        self.offset, self.mask = to_host("offset", offset), None if mask is None else to_host("mask", mask)
        geometry = kernel_size, stride, padding, dilation
        self._window, self.groups = checked_window(self.offset, self.mask, geometry, input_size, axes, "Do, Ho, Wo")
        points = len(self.offset), self.groups, self._window.taps, *self._window.out_size, len(self._moved)
        self._parameter = over_points(self._rule, parameter, points)

    def _moves(self, *outputs: int) -> np.ndarray:
        """Return (dz, dy, dx) for the outputs with these leading indices, as (N, G, taps, *other axes, 3)."""
        shape = len(self.offset), self.groups, self._window.taps, len(self._moved), *self._window.out_size
        given = np.moveaxis(self.offset.reshape(shape), 3, -1)[(slice(None),) * 3 + outputs]
        moves = np.zeros((*given.shape[:-1], 3), given.dtype)
        moves[..., self._moved] = given
        return moves

    def points(self) -> np.ndarray:
        """Return where every tap reads, in input voxels, as (N, G, taps, Do, Ho, Wo, 3) of (z, y, x)."""
        return plain_grid(self._window) + self._moves().astype(np.float64)

    def slice(self, plane: int) -> Layer:
        """Return one `plane` of the output, seen along z. Each plane of a group's kernel is a group of the result."""
        plane = checked_index("plane", plane, self._window.out_size[0])
        window, offset = Window(*(field[1:] for field in self._window)), as_offset(self._moves(plane)[..., 1:])
        interpolations = [self._rule.interpolations[axis] if axis in self._moved else "linear" for axis in (1, 2)]
        rule = checked_rule(interpolations, self._rule.borders[1:], 2)
        mask = None if self.mask is None else self.mask[:, :, plane]
        values = None
        if self._parameter is not None and rule.has_parameter:  # an axis that is not moved ignores its value
            own = self._parameter[:, :, :, plane][
                ..., [self._moved.index(axis) if axis in self._moved else 0 for axis in (1, 2)]
            ]
            values = own.reshape(len(own), -1, window.taps, *own.shape[3:])
        return layer_over(window, rule, offset, mask, None, f"{self.name} (plane {plane})".strip(), values)

    def plot_taps(self, voxel: PerAxis, *, item: int = 0, group: int = 0, ax: "Axes3D | None" = None) -> PathCollection:
        """Draw one output `voxel`'s plain and moved taps, with the mask as their area, and return the moved ones."""
        window, at = self._window, per_axis("voxel", voxel, 3, least=0)
        at = tuple(checked_index("voxel", *each) for each in zip(at, window.out_size, strict=True))
        chosen = checked_index("item", item, len(self.offset)), checked_index("group", group, self.groups)
        plain, masks = plain_points(window, *at), np.ones(window.taps)
        moved = plain + self._moves(*at)[chosen]
        if self.mask is not None:
            masks = np.moveaxis(self.mask[chosen[0]], 0, -1)[at].reshape(self.groups, -1)[chosen[1]]
        ax = new_figure(4.5, 4.5).add_subplot(projection="3d") if ax is None else ax
        if ax.name != "3d":
            raise ValueError("ax is flat; expected axes made with projection='3d'")
        shown = np.isfinite(moved).all(axis=1)
        grid = ax.scatter(*plain.T[::-1], s=10, c="0.6")
        for pair in np.stack([plain, moved], axis=-1)[shown]:
            ax.plot(*pair[::-1], c="0.6", lw=0.7)
        ax.set(xlabel="x", ylabel="y", zlabel="z")
        ax.set_title(self.name, parse_math=False)
        areas = 40 * np.nan_to_num(np.abs(masks[shown])).clip(0.05, 4)
        dots = ax.scatter(*moved[shown].T[::-1], s=areas, c=plain[shown, 0], cmap="plasma")
        marks, planes = dots.legend_elements(num=None) if shown.any() else ([], [])
        labels = ["plain tap", *(f"moved from z = {each}" for each in planes)]
        ax.legend([grid, *marks], labels, fontsize="small", loc="upper left")
        return dots


def middle_plane(taps: Taps, offset: Native, mask: Native, name: str, parameter: Parameter) -> Layer:
    """Return the `Layer` of the middle plane of a call on volumes. A signal counts as a volume of one row."""
    size, axes = taps.window.out_size, "".join("zyx"[axis] for axis in taps.moved)
    samples = taps.items, taps.groups, taps.total
    values = over_points(taps.rule, parameter, (*samples, *offset.shape[2:], len(axes)))
    offset, mask = (None if each is None else each.reshape(*each.shape[:2], *size) for each in (offset, mask))
    volume = Volume(offset, taps.window.kernel, padding="same", mask=mask, axes=axes, input_size=size, name=name)
    volume._window, volume._rule = taps.window, taps.rule
    volume._parameter = None if values is None else values.reshape(*samples, *size, len(axes))
    return volume.slice(size[0] // 2)
