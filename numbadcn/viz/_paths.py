"""Says which layer feeds which: as `record` found it, or else each the next, for layers that were made by hand."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbadcn.viz._grid import nearest_pixel, rescale

INPUT = -1  # the model's own input, among the numbers of its calls


class Link(NamedTuple):
    """Describes the way from an earlier call's output to a layer's input, with no other sampling call on it."""

    source: int
    # The source's y and x for each input pixel, to be broadcast to (N, H, W), with -1 where there is none.
    # `None` is the same place in the other map.
    pixels: tuple[np.ndarray, ...] | None = None
    plain: tuple[str, ...] = ()  # the layers on the way that read more than one pixel
    lost_at: str | None = None  # the operation past which its pixels could not be followed

    def behind(self, pixels: np.ndarray, item: int, size: Any, source_size: Any) -> tuple[np.ndarray, Any]:
        """Return the source's pixels for some `pixels` (..., 2) of an input of `size`, and whether each has one."""
        if self.pixels is None:
            found = nearest_pixel(rescale(pixels, size, source_size), source_size)
        else:
            tables = (np.broadcast_to(each[item % len(each)], size) for each in self.pixels)
            found = np.stack([table[pixels[..., 0], pixels[..., 1]] for table in tables], axis=-1)
        return found, (found >= 0).all(axis=-1)


class Origin(NamedTuple):
    """Describes a layer's place in one run of a model."""

    run: str
    call: int
    part: int  # a ragged call gives a layer for each item
    links: tuple[Link, ...]
    ancestors: frozenset[int]  # the calls that its input depends on, by any way
    is_moved: bool = False  # whether its input is known to lie elsewhere than over the model's


def ancestors_of(links: Iterable[Link], earlier: Sequence[frozenset[int]]) -> frozenset[int]:
    """Return the calls that a call with these `links` depends on. `earlier` has those of each call before it."""
    sources = {link.source for link in links} - {INPUT}
    return frozenset(sources.union(*(earlier[source] for source in sources)))


def _is_one_run(stack: Sequence[Any]) -> bool:
    places = {layer._origin[:3] for layer in stack if layer._origin}
    return len(places) == len(stack) and len({run for run, _, _ in places}) == 1


def feeds(stack: Sequence[Any]) -> list[list[tuple[int, Link]]]:
    """Return, for each layer, the indices of the earlier ones that a trace goes on to, each with its link."""
    if not _is_one_run(stack):
        pairs = itertools.pairwise(stack)
        return [[], *([(at, Link(at))] * (a._is_map and b._is_map) for at, (a, b) in enumerate(pairs))]
    found, earlier = [], dict[tuple[int, int], int]()
    for index, layer in enumerate(stack):
        _, call, part, links, *_ = layer._origin
        followed = [link for link in links if layer._is_map and not link.lost_at and (link.source, part) in earlier]
        found.append([(earlier[link.source, part], link) for link in followed])
        earlier |= {(call, part): index} if layer._is_map else {}
    return found


def reached(links: Sequence[list[tuple[int, Link]]]) -> list[int]:
    """Return the indices of the layers on some path to the last, in order."""
    found = {len(links) - 1}
    for index in reversed(range(len(links))):
        found |= {source for source, _ in links[index] if index in found}
    return sorted(found)


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique) if len(unique) <= 4 else f"{', '.join(unique[:3])} and {len(unique) - 3} more"


def layers_left_out(stack: Sequence[Any]) -> list[str]:
    """Return notes on the given layers that a trace from the last does not pass, and why."""
    on_path, last = reached(feeds(stack)), stack[-1]
    others = [layer for index, layer in enumerate(stack) if index not in on_path]
    if not _is_one_run(stack):
        return [f"{_listed(layer.name for layer in others)}, as a trace cannot pass queries"] * bool(others)
    origin, notes = last._origin, []
    behind = [each for each in others if each._origin.call in origin.ancestors and each._origin.part == origin.part]
    if apart := [layer.name for layer in others if layer not in behind]:
        is_blind = any(not stack[index]._origin.links for index in on_path)
        notes.append(f"{_listed(apart)}, not {'seen ' * is_blind}feeding {last.name}")
    if behind:
        causes = (link.lost_at for index in on_path for link in stack[index]._origin.links if link.source != INPUT)
        cause = _listed(filter(None, causes)) or "queries, or a layer that is not given"
        notes.append(f"{_listed(layer.name for layer in behind)}, feeding {last.name} only through {cause}")
    return notes


def left_out(stack: Sequence[Any]) -> tuple[str, ...]:
    """Return notes on all that a trace from the last layer leaves out, as far as is known."""
    notes, links = layers_left_out(stack), feeds(stack)
    if not _is_one_run(stack):
        return tuple(notes)
    on_path = {stack[index]: bool(links[index]) for index in reached(links)}
    if plain := [name for layer in on_path for link in layer._origin.links for name in link.plain]:
        notes.append(f"the reach of plain layers ({_listed(plain)})")
    fed = [layer for layer, is_fed in on_path.items() if is_fed]
    if skipped := [layer.name for layer in fed if any(link.source == INPUT for link in layer._origin.links)]:
        notes.append(f"paths straight from the model's input to {_listed(skipped)}")
    if moved := [layer.name for layer, is_fed in on_path.items() if not is_fed and layer._origin.is_moved]:
        notes.append(f"how the image is moved before {_listed(moved)}")
    return (*notes, "what offsets and masks are predicted from")
