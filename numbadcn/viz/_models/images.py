"""Finds the images among a model's inputs, and keeps them as pictures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from numbadcn.core.arrays import Native, to_host
from numbadcn.viz._backdrop import Backdrop, Inputs
from numbadcn.viz._pictures import COLOUR_CHANNELS, as_bytes, scaled


class Images(NamedTuple):
    """Holds an array of one image or several. Its other axes are those of the batch, and then rows and columns."""

    array: Native
    channel_axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the array's shape without its channels."""
        return tuple(side for axis, side in enumerate(self.array.shape) if axis != self.channel_axis)

    def pictures(self) -> list[np.ndarray]:
        """Return each image as (H, W, 3), from 0 to 255. Any other number of channels is shown as their mean."""
        values = np.moveaxis(to_host("input", self.array), self.channel_axis, -1)
        values = values.reshape(-1, *values.shape[-3:])
        return list(as_bytes(scaled(values, has_alpha=self.channel_axis == len(self.array.shape) - 1)))


def _is_real(value: object) -> bool:
    kind = str(getattr(value, "dtype", ""))
    return ("float" in kind or kind.endswith("uint8")) and 0 not in getattr(value, "shape", (0,))


def _channel_axis(shape: Sequence[int], may_be_single: bool) -> int | None:
    if len(shape) not in (3, 4, 5):
        return None
    if shape[-3] in COLOUR_CHANNELS and (len(shape) > 3 or may_be_single):
        return len(shape) - 3
    if shape[-1] in COLOUR_CHANNELS and (len(shape) == 4 or (len(shape) == 3 and may_be_single)):
        return len(shape) - 1
    return 1 if len(shape) == 4 else None


def _leaves(value: object, depth: int = 0) -> Iterator[tuple[Native, int]]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each, depth + 1)
    elif _is_real(value):
        yield value, depth


def images_in(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Images]:
    """Return the batches and the videos among a model's inputs, and single images that come alone or in a list."""
    leaves = list(_leaves([*args, *kwargs.values()]))
    axes = ((array, _channel_axis(array.shape, depth > 1 or len(leaves) == 1)) for array, depth in leaves)
    return [Images(array, axis) for array, axis in axes if axis is not None]


def inputs_of(images: Sequence[Images]) -> Inputs:
    """Return the pictures of a model's `images`."""
    batches = [each.pictures() for each in images]
    are_features = not any(each.array.shape[each.channel_axis] in COLOUR_CHANNELS for each in images)
    return Inputs(tuple(each for batch in batches for each in batch), tuple(map(len, batches)), are_features)


def own_backdrop(inputs: Inputs, images: Images) -> Backdrop:
    """Return the backdrop that shows a layer's own input, which is right whatever was done to the model's."""
    pictures = images.pictures() if 0 not in images.array.shape else []
    return Backdrop(inputs, tuple(range(len(pictures))), own=tuple(pictures))
