"""Defines `Ragged`, a batch of images of different sizes."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import cast

import numpy as np

from numbadcn.core.arrays import Array, Library, gpu_library_for, library_of
from numbadcn.core.arrays.base import GpuLibrary, Native, check_real
from numbadcn.core.geometry import whole_number
from numbadcn.core.lod import Lod, Sizes, read_lod, running_totals, whole_numbers
from numbadcn.core.specs import Spec

_SHOWN = 6  # sizes in a repr


def _describe(name: str, array: Array) -> Spec:
    spec = library_of(name, array).outline(name, array)
    check_real(name, spec.dtype)
    return spec


class Ragged:
    """A `Ragged` holds images (C, h, w) of different sizes end to end in one flat array, as Paddle's LoD tensors do.

    Make one with `from_list`, `from_lod` or `from_padded`. Its `data` is an array of any kind that numbadcn takes, on
    the host or on a GPU. Its `sizes` are the items' heights and widths, and all have the same `channels`. An index
    gives a view of one item, and a slice gives a `Ragged`.

    A batch sends its sizes to a GPU on first use, and shares them with its results and with `with_data`. Only that
    first call blocks the host. Keep the batch for as long as a CUDA graph or another stream uses it.

    Examples:
        >>> batch = nd.Ragged.from_list([np.ones((3, 20, 31)), np.ones((3, 9, 5))])
        >>> len(batch), batch.channels, batch[1].shape, batch.to_padded().shape
        (2, 3, (3, 9, 5), (2, 3, 20, 31))
    """

    def __init__(self, data: Native, sizes: Sizes, channels: int) -> None:
        if not isinstance(sizes, Sizes):
            raise TypeError("Ragged is not called directly; expected Ragged.from_list, from_lod or from_padded")
        self._data, self._sizes, self._channels = data, sizes, channels

    @property
    def _library(self) -> Library:
        return library_of("data", self._data)

    @classmethod
    def from_list(cls, items: Iterable[Array], channels: int | None = None) -> "Ragged":
        """Copy `items`, each (C, h, w), into a batch. An empty one has one channel, unless `channels` is given."""
        items = list(items)
        channels = None if channels is None else whole_number("channels", channels, least=1)
        if not items:
            return cls(np.empty(0, np.float32), Sizes(np.empty((0, 2), np.int64)), channels or 1)
        specs = [_describe(f"item {number}", item) for number, item in enumerate(items)]
        library, channels = library_of("item 0", items[0]), channels or (*specs[0].shape, 0)[0]
        for number, (item, spec) in enumerate(zip(items, specs, strict=True)):
            if len(spec.shape) != 3 or spec.shape[0] != channels or not channels:
                known = channels if number or len(spec.shape) == 3 else 0
                raise ValueError(f"item {number} has shape {spec.shape}; expected ({known or 'C'}, h, w), C at least 1")
            if library_of("item", item) is not library or spec.device != specs[0].device:
                raise TypeError(f"item {number} differs from item 0 in kind or place; expected one library and device")
        sizes = Sizes.checked(np.array([spec.shape[1:] for spec in specs], np.int64))
        data = library.compute(lambda xp, *arrays: xp.concatenate([array.ravel() for array in arrays]), *items)
        return cls(data, sizes, channels)

    @classmethod
    def from_lod(cls, data: Array, lod: Lod, channels: int) -> "Ragged":
        """Make a batch that is a view of `data`, which is flat or (total, 1).

        `lod` is Paddle-Lite's three levels of running totals (of elements, rows and columns), or the last two.
        """
        shape, channels = _describe("data", data).shape, whole_number("channels", channels, least=1)
        if not shape or shape[1:] not in ((), (1,)):
            raise ValueError(f"data has shape {shape}; expected (total,) or (total, 1)")
        sizes = read_lod(lod, channels, shape[0])
        return cls(library_of("data", data).reshape(data, shape[:1]), sizes, channels)

    @classmethod
    def from_padded(cls, padded: Array, sizes: Array | Sequence[Sequence[int]]) -> "Ragged":
        """Copy the top left (h, w) of each image of `padded` (N, C, H, W) into a batch. `sizes` is (N, 2)."""
        shape, sides = _describe("padded", padded).shape, whole_numbers("sizes", sizes)
        if len(shape) != 4 or not shape[1]:
            raise ValueError(f"padded has shape {shape}; expected (N, C, H, W) with at least one channel")
        if sides.shape != (shape[0], 2) and (sides.size or shape[0]):
            raise ValueError(f"sizes has shape {sides.shape}; expected ({shape[0]}, 2), an (h, w) for each image")
        sides = sides.reshape(-1, 2)
        if (wrong := np.flatnonzero(((sides < 0) | (sides > shape[2:])).any(axis=1))).size:
            size = tuple(sides[wrong[0]].tolist())
            raise ValueError(f"sizes gives item {wrong[0]} the size {size}; expected from (0, 0) to {shape[2:]}")

        def crop(xp: ModuleType, images: Native) -> Native:
            items = [image[:, :h, :w].ravel() for image, (h, w) in zip(images, sides.tolist(), strict=True)]
            return xp.concatenate(items or [images.ravel()])

        return cls(library_of("padded", padded).compute(crop, padded), Sizes.checked(sides), shape[1])

    @property
    def data(self) -> Native:
        """Return every element in one flat array: item by item, then by channel, row and column."""
        return self._data

    @property
    def channels(self) -> int:
        return self._channels

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Return the (h, w) of each item."""
        return [(h, w) for h, w in self._sizes.sides.tolist()]

    @property
    def lod(self) -> list[list[int]]:
        """Return the running totals from 0 of the items' elements, rows and columns."""
        return [(self._sizes.starts * self._channels).tolist(), *running_totals(self._sizes.sides).T.tolist()]

    def with_data(self, data: Native) -> "Ragged":
        """Return a batch of the same sizes with other values, as in `batch.with_data(np.tanh(batch.data))`."""
        alike = type(data) is type(self._data) and (data.shape, data.dtype) == (self._data.shape, self._data.dtype)
        if not alike and (shape := _describe("data", data).shape) != (
            expected := (self._sizes.pixels * self._channels,)
        ):
            raise ValueError(f"data has shape {shape}; expected {expected}, as the batch has")
        return Ragged(data, self._sizes, self._channels)

    def to_list(self) -> list[Native]:
        """Return a view (C, h, w) of each item."""
        return list(self)

    def to_padded(self, fill: float = 0) -> Native:
        """Return an array (N, C, largest h, largest w) that has each item at its top left, and `fill` elsewhere."""
        shape = (len(self), self._channels, *self._sizes.sides.max(axis=0, initial=0).tolist())

        def pad(xp: ModuleType, data: Native) -> Native:
            padded = self._library.full(data, shape, fill)
            for number, (h, w) in enumerate(self.sizes):
                padded[number, :, :h, :w] = self._item(data, number)
            return padded

        def pad_each(xp: ModuleType, data: Native) -> Native:
            """Pad the items apart, since autograd copies the gradient of a whole array for each write into it."""
            images = [self._library.full(data, shape[1:], fill) for _ in range(len(self))]
            for image, item in zip(images, self, strict=True):
                image[:, : item.shape[1], : item.shape[2]] = item
            return xp.stack(images)

        return self._library.compute(
            pad_each if len(self) and self._library.is_tracked(self._data) else pad, self._data
        )

    def to_gpu(self, device: int | None = None) -> "Ragged":
        """Return the batch on a GPU, by default the current one. NumPy data becomes CuPy's."""
        carrier, here = cast(GpuLibrary, gpu_library_for(self._library)), _describe("data", self._data).device
        if here is not None and device in (None, here):
            return self
        device = carrier.current_device() if device is None else whole_number("device", device, least=0)
        return self.with_data(carrier.from_numpy(self._library.to_numpy(self._data), device))

    def to_host(self) -> "Ragged":
        """Return the batch on the host: as a tensor if it was one, and else in NumPy."""
        return self.with_data(self._library.to_host(self._data))

    def _item(self, data: Native, number: int) -> Native:
        shape = (self._channels, *self._sizes.sides[number].tolist())
        start = int(self._sizes.starts[number]) * self._channels
        return data[start : start + math.prod(shape)].reshape(shape)

    def __len__(self) -> int:
        return len(self._sizes.sides)

    def __iter__(self) -> Iterator[Native]:
        library, shapes = self._library, [(self._channels, *size) for size in self.sizes]
        return map(library.reshape, library.split(self._data, list(map(math.prod, shapes))), shapes)

    def __reversed__(self) -> Iterator[Native]:
        return reversed(self.to_list())

    def __getitem__(self, index: int | slice) -> "Native | Ragged":
        if isinstance(index, slice):
            chosen = range(len(self))[index]
            if chosen.step != 1 and chosen:
                return Ragged.from_list(self.to_list()[index])
            start, stop = (self._sizes.starts[[chosen[0], chosen.stop]] * self._channels).tolist() if chosen else (0, 0)
            data = self._library.compute(lambda xp, data: data[start:stop], self._data)
            return Ragged(data, Sizes(self._sizes.sides[index]), self._channels)
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"index is {number}; expected one of a batch of {len(self)} items")
        return self._library.compute(lambda xp, data: self._item(data, number % len(self)), self._data)

    def __reduce__(self) -> tuple[object, ...]:
        return Ragged.from_lod, (self._data, self.lod, self._channels)

    def __repr__(self) -> str:
        device = _describe("data", self._data).device
        shown = [f"{h}x{w}" for h, w in self._sizes.sides[:_SHOWN].tolist()] + ["..."] * (len(self) > _SHOWN)
        place = "the host" if device is None else f"GPU {device}"
        return (
            f"Ragged(items={len(self)}, channels={self._channels}, sizes=[{', '.join(shown)}], "
            f"{self._data.dtype} on {place})"
        )
