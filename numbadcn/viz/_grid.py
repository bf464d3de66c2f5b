"""Works with coordinates. A pixel's centre is at its index, so a map of n pixels spans -0.5 to n - 0.5."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from numbadcn.core.geometry import SIDE_LIMIT, Window, frozen
from numbadcn.sampling.corners import neighbours_graph
from numbadcn.sampling.rules import Rule

Size = tuple[int, ...]  # of a map, as (H, W)


def plain_points(window: Window, *outputs: ArrayLike) -> np.ndarray:
    """Return where the taps of `outputs`, given as (y, x) or (z, y, x), read before they move: (taps, *shape, axes)."""
    corners = np.stack(np.broadcast_arrays(*outputs), axis=-1) * window.stride - window.padding
    taps = np.indices(window.kernel).reshape(len(outputs), -1).T * window.dilation
    return corners + taps.reshape(-1, *[1] * (corners.ndim - 1), len(outputs))


def plain_grid(window: Window) -> np.ndarray:
    """Return the `plain_points` of every output, as (taps, *out_size, axes)."""
    return plain_points(window, *np.indices(window.out_size))


def as_offset(moves: np.ndarray) -> np.ndarray:
    """Return moves (N, ..., Ho, Wo, 2), whose middle axes are groups and taps, in the layout of `deform_conv2d`."""
    return np.moveaxis(moves, -1, -3).reshape(len(moves), 2 * math.prod(moves.shape[1:-3]), *moves.shape[-3:-1])


def rescale(points: ArrayLike, size: ArrayLike, new_size: ArrayLike) -> np.ndarray:
    """Carry points from a map to another that covers the same area."""
    return (np.asarray(points) + 0.5) * np.divide(new_size, size) - 0.5


def own_places(size: Sequence[int], other_size: Sequence[int]) -> np.ndarray:
    """Return where each pixel of a map lies in another that covers the same area, as (*size, axes)."""
    return rescale(np.moveaxis(np.indices(size), 0, -1), size, other_size)


def nearest_pixel(points: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return np.clip(np.floor(points + 0.5), 0, np.subtract(size, 1)).astype(np.intp)


class Reads:
    """Describes what samples at `points` (..., 2) read of a map of `size` under a rule, with any `parameter` alike."""

    def __init__(
        self, rule: Rule, points: np.ndarray, size: Sequence[int], parameter: np.ndarray | None = None
    ) -> None:
        self._rule, self._points, self.size = rule, np.asarray(points, np.float64), size
        more = [[] if parameter is None else [parameter[..., axis]] for axis in (0, 1)]
        self._axes = [
            neighbours_graph(rule, 1 + axis)(0, self._points[..., axis], size[axis], *more[axis]) for axis in (0, 1)
        ]

    def _stacked(self, field: str) -> list[np.ndarray]:
        """Return one field of `Neighbours` as an array (..., width) for y, and one for x."""
        return [np.stack(np.broadcast_arrays(*getattr(each, field), each.is_nan)[:-1], axis=-1) for each in self._axes]

    def is_outside(self) -> np.ndarray:
        """Return whether each sample is zero. One with a NaN coordinate is not, unless the other is outside."""
        y, x = (each.touches | each.is_nan for each in self._axes)
        return ~(y & x)

    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels (..., corners, 2) that each sample reads, and their weights. One not read is (0, 0)."""

        def paired(y: np.ndarray, x: np.ndarray) -> np.ndarray:
            pairs = np.stack(np.broadcast_arrays(y[..., :, None], x[..., None, :]), axis=-1)
            return pairs.reshape(*y.shape[:-1], y.shape[-1] * x.shape[-1], 2)

        indices, inside, weights = (paired(*self._stacked(field)) for field in ("indices", "inside", "weights"))
        exists = inside.all(axis=-1, keepdims=True)
        return np.where(exists, indices, 0), np.where(exists, weights, 0).prod(axis=-1)

    def _sizes(self) -> list[np.ndarray]:
        pairs = zip(self._stacked("inside"), self._stacked("weights"), strict=True)
        return [np.where(inside, np.abs(weights), 0) for inside, weights in pairs]

    def strongest(self) -> np.ndarray:
        """Return, of the pixels that each sample reads, the last with the largest weight."""
        pairs = zip(self._stacked("indices"), self._sizes(), strict=True)
        chosen = [
            np.take_along_axis(own[..., ::-1], sizes[..., ::-1].argmax(-1, keepdims=True), -1) for own, sizes in pairs
        ]
        return np.concatenate(chosen, axis=-1)

    def coverage(self) -> np.ndarray:
        """Return the share of each sample's weight that falls on the map, which is 0 for NaN."""
        y, x = (
            sizes.sum(axis=-1) / np.maximum(np.abs(weights).sum(axis=-1), 1e-300)
            for sizes, weights in zip(self._sizes(), self._stacked("weights"), strict=True)
        )
        return y * x

    @np.errstate(invalid="ignore")
    def is_folded(self) -> bool:
        """Return whether the border leads any sample to pixels that lie elsewhere."""
        return bool((np.abs(self.folded() - self._points) > 0).any())

    def folded(self) -> np.ndarray:
        """Return the points, each carried along with its nearest pixel to the one that the border reads for it."""
        near = np.abs(self._points) < SIDE_LIMIT
        pixels = np.floor(np.where(near, self._points, 0) + 0.5).astype(np.int64)
        read = np.stack([self._rule.borders[1 + axis](pixels[..., axis], self.size[axis]) for axis in (0, 1)], axis=-1)
        return self._points + np.where(near & (read >= 0) & (read < self.size), read - pixels, 0)


def checked_index(name: str, value: object, count: int) -> int:
    number = frozen(name, value)
    if not isinstance(number, int):
        raise TypeError(f"{name} is {value!r}; expected a whole number")
    if not 0 <= number < count:
        raise ValueError(f"{name} is {number}; expected at least 0 and less than {count}")
    return number


def checked_pixel(value: object, size: Size, of: str) -> tuple[int, int]:
    match pixel := frozen("pixel", value):
        case int(y), int(x) if 0 <= y < size[0] and 0 <= x < size[1]:
            return y, x
        case int(), int():
            raise ValueError(f"pixel is {pixel}; expected (y, x) inside {of}, which is {size[0]}x{size[1]}")
    raise TypeError(f"pixel is {value!r}; expected (y, x)")
