"""Holds what the views know of a layer: its offsets and its geometry, checked as the operations check them."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from numbadcn import migrations
from numbadcn.core.arrays import Array, to_host
from numbadcn.core.geometry import Padding, PerAxis, Window, frozen, make_window, per_axis, size_behind
from numbadcn.ops.deform import check_mask, check_offset, moved_axes
from numbadcn.sampling.rules import Borders, Interpolations, Rule, checked_rule
from numbadcn.viz._grid import Reads, Size, checked_index, checked_pixel, plain_grid, plain_points, rescale
from numbadcn.viz._queries import Queries
from numbadcn.viz._sampler import Parameter, Sampler, Samples, Tile, outputs_in, over_points

Geometry = tuple[PerAxis, PerAxis, Padding, PerAxis]  # a kernel size, stride, padding and dilation


def mean_of(values: np.ndarray, axis: int | tuple[int, ...] | None = None) -> np.ndarray:
    """Return the mean of the values that are not NaN."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(values, axis=axis)


def window_behind(out_size: Size, geometry: Geometry, input_size: PerAxis | None) -> Window:
    """Return the window over an input of `input_size`, or else over one that gives an output of `out_size`."""
    size = size_behind(out_size, *geometry) if input_size is None else per_axis("input_size", input_size, len(out_size))
    return make_window(size, *geometry)


def checked_window(
    offset: np.ndarray, mask: np.ndarray | None, geometry: Geometry, input_size: PerAxis | None, axes: str, sides: str
) -> tuple[Window, int]:
    """Return the window and the number of groups of offsets that move along `axes`. `sides` names the output's."""
    if offset.ndim != 2 + len(sides.split()):
        raise ValueError(f"offset has shape {offset.shape}; expected (N, {len(axes)} * offset groups * taps, {sides})")
    window = window_behind(offset.shape[2:], geometry, input_size)
    groups = check_offset(offset.shape, len(offset), window, moved_axes(axes))
    if mask is not None:
        check_mask(mask.shape, offset.shape, len(axes))
    return window, groups


class Layer(Sampler):
    """Holds a copy of one deformable layer's offsets, with the arguments that `deform_conv2d` was given.

    A layer has the attributes `name`, `offset`, `mask`, `groups`, `input_size` and `output_size`.

    Args:
        offset: (N, 2 * G * kh * kw, Ho, Wo), with dy and dx for each of G groups and each tap.
        kernel_size: (kh, kw), or an int for a square. `stride`, `padding` and `dilation` are as in `deform_conv2d`.
        mask: (N, G * kh * kw, Ho, Wo), after any sigmoid.
        input_size: (H, W) of the layer's input. Without it, a view takes the size of the image or
            layer before if that fits, and else works it out from the offsets.
        weight: The layer's weight (O, C, kh, kw), so that traces weigh each tap by the size of its weights.
        name: What views call the layer.
        interpolation: As in `deform_conv2d`, as are `border` and `parameter`.

    Attributes:
        writes: Whether `record` made it of a transposed convolution or a splat. Its outputs are then that operation's
            input pixels, its input is that operation's result, and its taps are where each pixel lands.

    Examples:
        >>> layer = nd.viz.Layer(np.zeros((1, 18, 8, 8)), kernel_size=3, padding=1)
        >>> layer.points().shape, layer.size_map().shape
        ((1, 1, 9, 8, 8, 2), (8, 8))
    """

    __setstate__ = migrations.with_default_rule
    _words = "output", "group"

    def __init__(
        self,
        offset: Array,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        mask: Array | None = None,
        *,
        input_size: PerAxis | None = None,
        weight: Array | None = None,
        name: str = "",
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: Parameter = None,
    ) -> None:
        self.name, self._rule = str(name), checked_rule(interpolation, border, 2)
        self.offset = to_host("offset", offset)
        self.mask = None if mask is None else to_host("mask", mask)
        self._geometry = copy.deepcopy((kernel_size, stride, padding, dilation))
        self._sized = input_size is not None
        self._window, self.groups = checked_window(self.offset, self.mask, self._geometry, input_size, "yx", "Ho, Wo")
        self._parameter = over_points(self._rule, parameter, self._moves().shape)
        self._strengths = np.ones((self.groups, self._window.taps))
        if weight is not None:
            self._strengths = _tap_strengths(to_host("weight", weight), self._window, self.groups)

    def __repr__(self) -> str:
        sizes = "{}x{} from {}x{}".format(*self.output_size, *self.input_size)
        kernel = "x".join(map(str, self._window.kernel))
        return f"<Layer {self.name!r}: {kernel} taps, {self.groups} group(s), {len(self.offset)} item(s), {sizes}>"

    @property
    def input_size(self) -> Size:
        return self._window.size

    @property
    def output_size(self) -> Size:
        return self._window.out_size

    def points(self) -> np.ndarray:
        """Return where every tap reads, in input pixels, as (N, G, taps, Ho, Wo, 2) of (y, x)."""
        return plain_grid(self._window) + self._moves().astype(np.float64)

    def footprint(self, pixel: Sequence[int], *, item: int = 0, group: int | None = None) -> np.ndarray:
        """Return the weight (H, W) that one output `pixel` gives each input pixel, under the layer's rule and mask.

        It is the sum over the taps, and over the groups if `group` is None.
        """
        outputs = np.array([checked_pixel(pixel, self.output_size, "the output")])
        return self._footprints(outputs, item, group, None)[0]

    def size_map(self, *, item: int = 0, group: int | None = None, tap: int | None = None) -> np.ndarray:
        """Return the length of the offsets at each output, (Ho, Wo). A `group` or `tap` of None means their mean."""
        moves = self._pick(self._moves(), item, group, tap)
        return self._mean_map(lambda tile: np.hypot(*np.moveaxis(moves[:, :, *tile], -1, 0)))

    def direction_map(self, *, item: int = 0, group: int | None = None, tap: int | None = None) -> np.ndarray:
        """Return the offset (dy, dx) at each output, (Ho, Wo, 2). A `group` or `tap` of None means their mean."""
        moves = self._pick(self._moves(), item, group, tap)
        return self._mean_map(lambda tile: moves[:, :, *tile])

    def mask_map(self, *, item: int = 0, group: int | None = None, tap: int | None = None) -> np.ndarray:
        """Return the mask at each output, (Ho, Wo), or ones. A `group` or `tap` of None means their mean."""
        masks = self._pick(self._masks(), item, group, tap)
        return self._mean_map(lambda tile: masks[:, :, *tile])

    @np.errstate(invalid="ignore", over="ignore")
    def dilation_map(self, *, item: int = 0, group: int | None = None) -> np.ndarray:
        """Return the mean distance between adjacent taps at each output, (Ho, Wo). It is NaN for a single tap."""
        moves = self._pick(self._moves(), item, group)

        def gaps(tile: Tile) -> np.ndarray:
            points = plain_points(self._window, *np.mgrid[tile]) + moves[:, :, *tile]
            taps = points.reshape(len(points), *self._window.kernel, *points.shape[2:])
            lengths = (np.linalg.norm(np.diff(taps, axis=axis), axis=-1) for axis in (1, 2))
            return np.concatenate([each.reshape(len(points), -1, *points.shape[2:4]) for each in lengths], axis=1)

        return self._mean_map(gaps)

    def _mean_map(self, values: Callable[[Tile], np.ndarray]) -> np.ndarray:
        """Return the mean over groups and taps of `values(tile)`, which is (G, taps, rows, columns, ...)."""
        like = values((slice(0, 1), slice(0, 1)))
        means = np.empty((*self.output_size, *like.shape[4:]), like.dtype)
        for tile in self._tiles():
            means[tile] = mean_of(values(tile), (0, 1))
        return means

    @property
    def _inputs(self) -> Size:
        return self.input_size

    def _reads(self, points: np.ndarray, outputs: np.ndarray, item: int, group: int | None) -> Reads:
        """Return what the taps (G, taps, P) of some `outputs` would read at these `points`."""
        return Reads(self._rule, points, self.input_size, self._parameter_at(outputs, item, group))

    def _moves(self) -> np.ndarray:
        shape = len(self.offset), self.groups, self._window.taps, 2, *self.output_size
        return np.moveaxis(self.offset.reshape(shape), 3, -1)

    def _masks(self) -> np.ndarray:
        shape = self._moves().shape[:-1]
        return np.broadcast_to(np.float32(1), shape) if self.mask is None else self.mask.reshape(shape)

    def _taps_at(self, pixels: np.ndarray, item: int, group: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the plain points (taps, P, 2), moved ones (G, taps, P, 2) and masks (G, taps, P) of outputs (P, 2)."""
        y, x = pixels.T
        moves, masks = (self._pick(values, item, group)[:, :, y, x] for values in (self._moves(), self._masks()))
        plain = plain_points(self._window, y, x)
        return plain, plain + moves.astype(np.float64), masks

    def _checked_outputs(self, pixels: ArrayLike, item: int) -> np.ndarray:
        given = frozen("pixels", pixels)
        listed = given if isinstance(given, tuple) and given and isinstance(given[0], tuple) else [given]
        return np.array([checked_pixel(each, self.output_size, "the output") for each in listed])

    def _marks(self, pixels: np.ndarray, item: int, group: int | None, level: int | None) -> list[np.ndarray]:
        """Return the plain and moved points (G, taps, P, 2) of outputs (P, 2), their masks, and which are outside."""
        checked_index("level", level or 0, 1)
        plain, moved, masks = self._taps_at(pixels, item, group)
        return [np.broadcast_to(plain, moved.shape), moved, masks, self._reads(moved, pixels, item, group).is_outside()]

    def _samples(self, outputs: np.ndarray, item: int, group: int | None, level: int | None = None) -> list[Samples]:
        _, points, masks = self._taps_at(outputs, item, group)
        return [
            Samples(
                self._reads(points, outputs, item, group), masks, self._pick(self._strengths[None], 0, group)[..., None]
            )
        ]

    def _outside(self, outputs: np.ndarray, item: int) -> np.ndarray:
        return self._reads(self._taps_at(outputs, item, None)[1], outputs, item, None).is_outside()

    def _began_inside(self, tile: Tile) -> np.ndarray:
        """Return whether each tap (taps, P) of a tile's outputs would read the input if it were not moved."""
        outputs = outputs_in(tile)
        return ~self._reads(plain_points(self._window, *outputs.T)[None], outputs, 0, 0).is_outside()[0]

    def _centres(self, y: ArrayLike, x: ArrayLike, size: Size) -> np.ndarray:
        """Return where outputs lie in an image of `size`, which is at the centres of their plain windows."""
        return rescale(plain_points(self._window, y, x).mean(axis=0), self.input_size, size)

    def _after(self, size: Size | None) -> "Layer":
        """Return a copy that reads a map of `size`, if its input's size was left open and that one fits."""
        fitted = copy.copy(self)
        with contextlib.suppress(ValueError):
            if size and not self._sized and (window := make_window(size, *self._geometry)).out_size == self.output_size:
                fitted._window = window
        return fitted


AnyLayer = Layer | Queries
Layers = AnyLayer | Sequence[AnyLayer]


def layer_over(
    window: Window,
    rule: Rule,
    offset: Array,
    mask: Array | None,
    weight: Array | None,
    name: str,
    parameter: Parameter = None,
) -> Layer:
    """Return the `Layer` of a window that is already checked, whose stride may be any real number."""
    layer = Layer(offset, window.kernel, 1, "same", 1, mask, input_size=window.out_size, weight=weight, name=name)
    layer._window, layer._rule = window, rule
    layer._parameter = over_points(rule, parameter, layer._moves().shape)
    return layer


def _tap_strengths(weight: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """Return the mean size of each tap's weights, relative to that of all, as (G, taps)."""
    if weight.ndim != 4 or weight.shape[2:] != window.kernel or weight.shape[1] % groups or not weight.size:
        raise ValueError(
            f"weight has shape {weight.shape}; expected (O, {groups} * n channels, {str(window.kernel)[1:]}"
        )
    sizes = np.abs(weight).reshape(len(weight), groups, -1, window.taps).mean(axis=(0, 2), dtype=np.float64)
    return sizes / (sizes.mean() or 1)


def checked_any(layer: object, name: str = "layer") -> AnyLayer:
    """Return a `Layer` or `Queries` that has offsets to show, or raise an error about the argument `name`."""
    if not isinstance(layer, AnyLayer):
        raise TypeError(f"{name} is a {type(layer).__name__}; expected viz.Layer(offset, kernel_size, ...)")
    if not layer.offset.size:
        raise ValueError(f"{name} has offsets of shape {layer.offset.shape}; expected some to show")
    return layer


def checked_layer(layer: object, name: str = "layer") -> Layer:
    """Return a `Layer` that has offsets to show, or raise an error about the argument `name`."""
    if isinstance(checked := checked_any(layer, name), Queries):
        raise TypeError(f"{name} has queries and no map of outputs; expected a viz.Layer. See viz.plot_attention")
    return checked


def chain(layers: Layers, size: Size | None = None) -> list[AnyLayer]:
    """Return one layer or several as named copies, each fitted to the one before it, and the first to `size`."""
    found: list[AnyLayer] = []
    for given in layers if isinstance(layers, Iterable) and not hasattr(layers, "shape") else [layers]:
        layer = checked_any(given)._after(size)
        layer.name, size = layer.name or f"layer {len(found)}", layer.output_size if isinstance(layer, Layer) else None
        found.append(layer)
    if not found:
        raise ValueError("layers is empty; expected at least one")
    return found


def sampling_points(
    offset: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    input_size: PerAxis | None = None,
) -> np.ndarray:
    """Return where `deform_conv2d` reads, as float64 (N, G, taps, Ho, Wo, 2) of (y, x) in input pixels.

    Args:
        offset: (N, 2 * G * kh * kw, Ho, Wo).
        kernel_size: (kh, kw), or an int for a square. `stride`, `padding` and `dilation` are as in `deform_conv2d`.
        input_size: (H, W) of the input. It is needed only for "same" padding at a stride above 1.

    Examples:
        >>> points = nd.viz.sampling_points(np.full((1, 18, 8, 8), 0.5), kernel_size=3, padding=1)
        >>> points[0, 0, 4, 2, 6]  # the middle tap of output (2, 6)
        array([2.5, 6.5])
    """
    return Layer(offset, kernel_size, stride, padding, dilation, input_size=input_size).points()
