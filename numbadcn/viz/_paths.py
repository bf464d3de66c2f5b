"""Says which layer feeds which: as `record` found it, or else each the next, for layers that were made by hand."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from numbadcn.viz._grid import Size, nearest_pixel, rescale

if TYPE_CHECKING:
    from numbadcn.viz._layer import AnyLayer

INPUT = -1  # the model's own input, among the numbers of its calls


class Link(NamedTuple):
    """Describes the way from an earlier call's output to a layer's input, with no other sampling call on it."""

    source: int
    # The source's y and x for each input pixel, to be broadcast to (N, H, W), with -1 where there is none.
    # `None` is the same place in the other map.
    pixels: tuple[np.ndarray, ...] | None = None
    plain: tuple[str, ...] = ()  # the layers on the way that read more than one pixel
    lost_at: str | None = None  # the operation past which its pixels could not be followed

    def behind(self, pixels: np.ndarray, item: int, size: Size, source_size: Size) -> tuple[np.ndarray, np.ndarray]:
        """Return the source's pixels for some `pixels` (..., 2) of an input of `size`, and whether each has one."""
        if self.pixels is None:
            found = nearest_pixel(rescale(pixels, size, source_size), source_size)
        else:
            tables = (np.broadcast_to(each[item % len(each)], size) for each in self.pixels)
            found = np.stack([table[pixels[..., 0], pixels[..., 1]] for table in tables], axis=-1)
        return found, found.min(axis=-1) >= 0


class Origin(NamedTuple):
    """Describes a layer's place in one run of a model."""

    run: str
    call: int
    part: int  # a ragged call gives a layer for each item
    links: tuple[Link, ...]
    ancestors: frozenset[int]  # the calls that its input depends on, by any way
    is_moved: bool = False  # whether its input is known to lie elsewhere than over the model's
    passages: tuple["AnyLayer", ...] = ()  # the calls of PyTorch's `grid_sample` among its ancestors


def ancestors_of(links: Iterable[Link], earlier: Sequence[frozenset[int]]) -> frozenset[int]:
    """Return the calls that a call with these `links` depends on. `earlier` has those of each call before it."""
    sources = {link.source for link in links} - {INPUT}
    return frozenset(sources.union(*(earlier[source] for source in sources)))


def with_passages(stack: Sequence["AnyLayer"]) -> list["AnyLayer"]:
    """Return layers of one `record`, and among them the calls of PyTorch's `grid_sample` that lie between them."""
    origins = [each._origin for each in stack if each._origin]
    if len(origins) < len(stack) or len({origin.run for origin in origins}) > 1:
        return list(stack)
    found, calls = list["AnyLayer"](), set[int]()
    for layer, origin in zip(stack, origins, strict=True):
        for passage in origin.passages:
            if passage._origin and passage._origin.call not in calls and passage._origin.ancestors & calls:
                found.append(passage._after(None))
                calls.add(passage._origin.call)
        found.append(layer)
        calls.add(origin.call)
    return found


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique) if len(unique) <= 4 else f"{', '.join(unique[:3])} and {len(unique) - 3} more"


class Paths:
    """Says how a trace from the last of some layers passes through the others.

    Attributes:
        feeds: For each layer, the indices of the earlier ones that a trace goes on to, each with its link.
        reached: The indices of the layers on some path to the last, in order.
    """

    def __init__(self, stack: Sequence["AnyLayer"]) -> None:
        self._names, self._origins = [each.name for each in stack], [each._origin for each in stack if each._origin]
        places = {origin[:3] for origin in self._origins}
        self._is_one_run = len(places) == len(stack) and len({run for run, _, _ in places}) == 1
        if not self._is_one_run:
            self._origins = [Origin("", at, 0, (Link(at - 1),), frozenset()) for at in range(len(stack))]
        self.feeds, earlier = [list[tuple[int, Link]]() for _ in stack], dict[tuple[int, int], int]()
        for index, (layer, (_, call, part, links, *_)) in enumerate(zip(stack, self._origins, strict=True)):
            if not layer.writes and (self._is_one_run or hasattr(layer, "output_size")):
                followed = [link for link in links if not link.lost_at and (link.source, part) in earlier]
                self.feeds[index] = [(earlier[link.source, part], link) for link in followed]
                earlier[call, part] = index
        found = {len(stack) - 1}
        for index in reversed(range(len(stack))):
            found |= {source for source, _ in self.feeds[index] if index in found}
        self.reached = sorted(found)

    def _named(self, indices: Iterable[int]) -> str:
        return _listed(self._names[index] for index in indices)

    def layers_left_out(self) -> list[str]:
        """Return notes on the given layers that the trace does not pass, and why."""
        origins, last, notes = self._origins, self._names[-1], []
        others = [at for at in range(len(origins)) if at not in self.reached]
        if not self._is_one_run:
            return [f"{self._named(others)}, as a trace passes queries only within one record"] * bool(others)
        part, ancestors = origins[-1].part, origins[-1].ancestors
        behind = [at for at in others if origins[at].call in ancestors and origins[at].part == part]
        if apart := self._named(at for at in others if at not in behind):
            is_blind = any(not origins[at].links for at in self.reached)
            notes.append(f"{apart}, not {'seen ' * is_blind}feeding {last}")
        if behind:
            causes = (link.lost_at for at in self.reached for link in origins[at].links if link.source != INPUT)
            cause = _listed(filter(None, causes)) or "a layer that is not given"
            notes.append(f"{self._named(behind)}, feeding {last} only through {cause}")
        return notes

    def left_out(self) -> tuple[str, ...]:
        """Return notes on all that the trace leaves out, as far as is known."""
        origins, notes = self._origins, self.layers_left_out()
        if not self._is_one_run:
            return tuple(notes)
        links = [(at, link) for at in self.reached for link in origins[at].links]
        if plain := _listed(name for _, link in links for name in link.plain):
            notes.append(f"the reach of plain layers ({plain})")
        if skipped := self._named(at for at, link in links if self.feeds[at] and link.source == INPUT):
            notes.append(f"paths straight from the model's input to {skipped}")
        if moved := self._named(at for at in self.reached if not self.feeds[at] and origins[at].is_moved):
            notes.append(f"how the image is moved before {moved}")
        return (*notes, "what offsets and masks are predicted from")
