"""Chooses the picture under each item of each layer, from the user's image and from what `record` saw."""

import enum
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbadcn.viz._backdrop import Backdrop, Probe
from numbadcn.viz._grid import checked_index
from numbadcn.viz._layer import AnyLayer, Layers, chain
from numbadcn.viz._pictures import DARK, Picture, as_bytes, listed_pictures


class Recorded(enum.Enum):
    PICTURES = enum.auto()


RECORDED = Recorded.PICTURES  # in place of an image, it asks for those that the model was given

_SHAPE_SLACK = 0.03  # by which the log of a picture's aspect may differ from that of a map which it covers


class Background(NamedTuple):
    """Holds the picture that a layer's input covers."""

    picture: np.ndarray  # (H, W, 3 or 4), in [0, 1]
    is_own_input: bool = False

    def titled(self, title: str) -> str:
        """Return a plot's title, which says so if the picture is the layer's own input."""
        return title + ", over its own input" * self.is_own_input


class Backgrounds:
    """Gives the picture under a layer. For a recorded one, the `image` may be the model's input or cover the layer's.

    Args:
        items: Those of the first layer. One image may stand for all of them.
        shows_all: Whether every item is to be shown, so that one image does not stand for the model's others.
    """

    def __init__(self, image: Picture | Recorded | None, items: int = 1, shows_all: bool = False) -> None:
        self._given = [] if image is None or isinstance(image, Recorded) else listed_pictures(image)
        self._shape = getattr(image, "shape", (len(self._given),))
        self._is_blank, self._items, self._shows_all = image is None, items, shows_all
        self._usable: dict[Backdrop, bool] = {}
        self._known_sources: dict[Backdrop, Sequence[np.ndarray]] = {}
        self._probes: dict[tuple[Backdrop, int], Probe] = {}

    @property
    def size(self) -> tuple[int, ...] | None:
        """Return the size of the first given image, if there is one."""
        return self._given[0].shape[:2] if self._given else None

    def _backdrop_of(self, layer: AnyLayer) -> Backdrop | None:
        """Return a layer's backdrop, unless the given image covers the layer's input as it is."""
        if (backdrop := layer._backdrop) is None or self._is_blank:
            return None
        if backdrop not in self._usable:
            self._usable[backdrop] = not (self.size and self._is_covered(layer, backdrop, self.size))
        return backdrop if self._usable[backdrop] else None

    def _is_covered(self, layer: AnyLayer, backdrop: Backdrop, size: tuple[int, ...]) -> bool:
        """Return whether the given images, of this `size`, show the layer's input and not the model's."""
        inputs, count = backdrop.inputs, len(self._given)
        sizes = {each.shape[:2] for each in inputs.pictures}
        if (backdrop.own and inputs.are_features) or count not in (1, len(inputs.pictures), *inputs.batches):
            return True
        if size in sizes or (backdrop.charts is None and not backdrop.own):
            return False
        own, *others = (abs(np.log(size[0] * each[1] / (size[1] * each[0]))) for each in (layer.input_size, *sizes))
        has_its_shape = size in (layer.input_size, backdrop.extent()) or own < min(_SHAPE_SLACK, *others)
        return bool(has_its_shape) and count in (1, len(layer.offset))

    def _sources(self, backdrop: Backdrop) -> Sequence[np.ndarray]:
        """Return the pictures that a backdrop's numbers refer to. The given ones stand for the first of the model's."""
        if backdrop.own:
            return backdrop.own
        if backdrop not in self._known_sources:
            pictures, given = backdrop.inputs.pictures, self._given
            is_one_batch = len(backdrop.inputs.batches) == 1 and backdrop.numbers == tuple(range(len(pictures)))
            given = given * len(pictures) if len(given) == 1 and is_one_batch and not self._shows_all else given
            self._known_sources[backdrop] = [*given, *pictures[len(given) :]]
        return self._known_sources[backdrop]

    def _covering(self, layer: AnyLayer, item: int) -> np.ndarray:
        """Return the given image of an item, or a dark one if none is known to be that item's."""
        count, items = len(self._given), len(layer.offset)
        if count > 1 and count != items == self._items:
            raise ValueError(f"image has shape {self._shape}; expected one image, or {items} as the offsets have")
        if count == items or (count == 1 and items == self._items):
            return self._given[item % count]
        return np.broadcast_to(DARK, (*(self.size or layer.input_size), 3))

    def under(self, layer: AnyLayer, item: int) -> Background:
        """Return the picture under one item of a layer."""
        item = checked_index("item", item, len(layer.offset))
        if (backdrop := self._backdrop_of(layer)) is None:
            return Background(self._covering(layer, item))
        sources = {number: self._sources(backdrop)[number] for number in backdrop.shown_in(item)}
        for number in sources:
            sources[number] = (
                sources[number] / np.float32(255) if sources[number].dtype == np.uint8 else sources[number]
            )
        return Background(backdrop.drawn(item, sources, DARK), bool(backdrop.own))

    def carried(self, field: np.ndarray, layer: AnyLayer, item: int) -> np.ndarray | None:
        """Return a map of the model's input as it lies under an item of a layer, or `None` if that is not known."""
        if (backdrop := layer._backdrop) is None or backdrop.own:
            return None if backdrop and not backdrop.inputs.are_features else field
        sources = dict.fromkeys(backdrop.shown_in(item), np.zeros((1, 1, 1)))
        sources[backdrop.numbers[item]] = field[..., None]
        return backdrop.drawn(item, sources, 0)[..., 0]

    def _probe(self, backdrop: Backdrop, layer: AnyLayer, item: int) -> Probe:
        if (backdrop, item) not in self._probes:
            self._probes[backdrop, item] = backdrop.probe(item, layer.input_size)
        return self._probes[backdrop, item]

    def are_apart(self, first: AnyLayer, second: AnyLayer, item: int) -> bool:
        """Return whether an item of two layers may lie on different pictures, or on different parts of one."""
        one, other = first._backdrop, second._backdrop
        if one is None or other is None or one is other or one.inputs is not other.inputs:
            return False
        if one.own or other.own:
            return not one.inputs.are_features
        if item >= min(len(one.numbers), len(other.numbers)) or one.numbers[item] != other.numbers[item]:
            return True
        probes = self._probe(one, first, item), self._probe(other, second, item)
        return not probes[0].is_near(probes[1], max(each.pitch for each in probes))


class Gallery(Backgrounds):
    """Keeps each picture once, however many layers and steps lie on it."""

    def __init__(self, image: Picture | Recorded, items: int) -> None:
        super().__init__(image, items, shows_all=True)
        self.pictures: list[np.ndarray] = []  # from 0 to 255
        self.own_inputs: list[int] = []  # the numbers of those that are a layer's own input
        self._digests: dict[int, tuple[np.ndarray, bytes]] = {}
        self._known: dict[object, list[tuple[Probe | None, int]]] = {}

    def _digest(self, picture: np.ndarray) -> bytes:
        if id(picture) not in self._digests:
            self._digests[id(picture)] = picture, hashlib.blake2b(picture.tobytes()).digest()
        return self._digests[id(picture)][1]

    def number_of(self, layer: AnyLayer, item: int) -> int:
        """Return where the picture under an item of a layer is among the `pictures`."""
        if (backdrop := self._backdrop_of(layer)) is None:
            source, probe = self._covering(layer, item), None
        else:
            source = self._sources(backdrop)[backdrop.numbers[item]]
            probe = None if backdrop.charts is None else self._probe(backdrop, layer, item)
        is_dark = not any(source.strides)
        known = self._known.setdefault((source.shape, is_dark or self._digest(source), probe is None), [])
        for other, number in known[:-17:-1]:  # a warp that is learned is another at each step
            if probe is None or (other and probe.is_near(other, probe.pitch)):
                return number
        known.append((probe, number := len(self.pictures)))
        picture, is_own_input = self.under(layer, item)
        self.pictures.append(as_bytes(picture))
        self.own_inputs += [number] * is_own_input
        return number


def fitted_to(image: Picture | None, layers: Layers) -> tuple[Backgrounds, list[AnyLayer]]:
    """Return the pictures under some layers, and the layers fitted to the image."""
    listed = chain(layers)
    backgrounds = Backgrounds(image, len(listed[0].offset))
    return backgrounds, chain(listed, backgrounds.size or listed[0].input_size)
