"""Provides the layers that sample their input between its pixels: at a regular grid, or at one that is given."""

import functools
import math
import numbers
from collections.abc import Sequence

import numpy as np

from numbadcn.core.geometry import SIDE_LIMIT, PerAxis, frozen, per_axis
from numbadcn.core.settings import one_of
from numbadcn.core.specs import Shape
from numbadcn.layers._base import Layer
from numbadcn.layers._compiler.kernels import Sample
from numbadcn.layers._compiler.values import Value
from numbadcn.problems.network import Constant

_SMOOTH = {"linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
_MOST_POINTS = 2**26  # of one item, as each takes up to 24 bytes
_KEPT = 64  # sizes whose constants are kept, as a layer keeps so many prepared calls


def _check_maps(shape: Shape) -> None:
    if len(shape) not in (4, 5) or 0 in shape[1:]:
        raise ValueError(f"input has shape {shape}; expected (N, C, H, W) or (N, C, D, H, W), with only N as 0")


def _sources(mode: str, align_corners: bool, side: int, count: int, factor: float | None) -> np.ndarray:
    """Return where each of `count` outputs reads along an axis. PyTorch finds the nearest pixel in float32."""
    if mode not in _SMOOTH:
        step, shift = np.float32(1 / factor if factor else side / count), np.float32(0.5 * (mode == "nearest-exact"))
        return np.minimum(np.floor((np.arange(count, dtype=np.float32) + shift) * step), side - 1)
    if align_corners:
        return np.arange(count) * ((side - 1) / max(count - 1, 1))
    return (np.arange(count) + 0.5) * (1 / factor if factor else side / count) - 0.5


class Resize(Layer):
    """Resizes images or volumes to a `size` or by a `scale_factor`, as `torch.nn.functional.interpolate` does.

    `mode` is "nearest", "nearest-exact", "bilinear", "trilinear" or "bicubic". `align_corners` is for the last three.

    Examples:
        >>> nd.layers.Resize(scale_factor=2, mode="bilinear")(np.ones((1, 3, 4, 5))).shape
        (1, 3, 8, 10)
    """

    def __init__(
        self,
        size: PerAxis | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError(f"size is {size}, and scale_factor is {scale_factor}; expected one of them")
        factors = np.ravel(() if scale_factor is None else scale_factor).tolist()
        if not all(isinstance(each, numbers.Real) and 0 < float(each) < SIDE_LIMIT for each in factors):
            raise ValueError(f"scale_factor is {scale_factor!r}; expected positive numbers")
        self._size, self._factors = None if size is None else frozen("size", size), tuple(map(float, factors))
        self._mode = str(one_of("mode", mode, ("nearest", "nearest-exact", *_SMOOTH)))
        self._aligns = bool(align_corners)
        if self._aligns and mode not in _SMOOTH:
            raise ValueError(f"align_corners is True, and mode is {mode!r}; expected a mode that interpolates")

    def _trace(self, name: str, *inputs: Value) -> Value:
        _check_maps((image := inputs[0]).shape)
        sides = image.shape[2:]
        if len(self._factors) not in (0, 1, len(sides)):
            raise ValueError(f"scale_factor is {self._factors}; expected one, or one for each of {len(sides)} axes")
        factors = (self._factors * len(sides))[: len(sides)]
        scaled = [math.floor(side * factor) for side, factor in zip(sides, factors, strict=False)]
        size = per_axis("the new size", scaled or self._size, len(sides))
        if math.prod(size) > _MOST_POINTS:
            raise ValueError(f"the new size is {size}; expected at most 2**26 pixels")
        points = image.beside(_regular_points(self._mode, self._aligns, sides, size, factors), name)
        step = Sample(_SMOOTH.get(self._mode, "nearest"), "replicate")
        return image.then(step, (*image.shape[:2], *size), name, points)

    def _settings(self) -> list[str]:
        amount = f"scale_factor={self._factors}" if self._factors else f"size={self._size}"
        return [amount, f"mode={self._mode!r}", *["align_corners=True"] * self._aligns]


@functools.lru_cache(_KEPT)
def _regular_points(mode: str, align_corners: bool, sides: Shape, size: Shape, factors: tuple[float, ...]) -> Constant:
    """Return a resize's points (1, *size, axes), in float32 if that holds them exactly."""
    given = zip(sides, size, factors or [None] * len(sides), strict=True)
    axes = [_sources(mode, align_corners, *each) for each in given]
    dtype = np.float32 if all((each == each.astype(np.float32)).all() for each in axes) else np.float64
    return Constant(np.stack(np.meshgrid(*axes, indexing="ij", copy=False), axis=-1, dtype=dtype)[None])


class GridSample(Layer):
    """Samples `input` (N, C, H, W) at a `grid` (N, Ho, Wo, 2), as `torch.nn.functional.grid_sample` does.

    The grid holds (x, y) from -1 to 1. A volume (N, C, D, H, W) takes a grid (N, Do, Ho, Wo, 3) of (x, y, z).

    Args:
        mode: "bilinear", "nearest" or "bicubic".
        padding_mode: What lies outside the input: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1 are the centres of the outermost pixels. Otherwise they are the outer edges.

    Examples:
        >>> image, centre = np.array([[[[2.0, 4.0]]]]), np.zeros((1, 1, 1, 2))
        >>> nd.layers.GridSample()(image, centre, backend="reference")
        array([[[[3.]]]])
    """

    _INPUTS = "input", "grid"

    def __init__(self, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False) -> None:
        self._mode = str(one_of("mode", mode, ("bilinear", "nearest", "bicubic")))
        self._padding = str(one_of("padding_mode", padding_mode, ("zeros", "border", "reflection")))
        self._aligns = bool(align_corners)

    def _trace(self, name: str, *inputs: Value) -> Value:
        image, grid = inputs
        _check_maps(image.shape)
        if (len(grid.shape), grid.shape[-1]) != (len(image.shape), axes := len(image.shape) - 2):
            raise ValueError(f"grid has shape {grid.shape}; expected {axes} axes of outputs, and {axes} coordinates")
        step = Sample(self._mode, self._padding, self._aligns)
        return image.then(step, (*image.shape[:2], *grid.shape[1:-1]), name, grid)

    def _settings(self) -> list[str]:
        return [f"mode={self._mode!r}", f"padding_mode={self._padding!r}", f"align_corners={self._aligns}"]
