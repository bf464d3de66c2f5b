"""Arranges calls into branches that may run side by side, and lets blocks that are never in use together share room."""

import heapq
from collections.abc import Sequence
from typing import cast

import numpy as np

from numbadcn.core.geometry import round_up
from numbadcn.layers._compiler.placement import Placement
from numbadcn.layers._compiler.values import Value
from numbadcn.problems import Operands
from numbadcn.problems.network import ARENA, Call, Fork, Place, Stored, in_order

_MOST_NESTED = 3  # forks inside forks
_MOST_BRANCHES = 8

Needs = dict[int, set[int]]  # for each task, those that must come first


def _needs(calls: dict[Value, list[Call]]) -> Needs:
    """Return what each value that has calls waits for, by the values' positions."""
    needs, ready_after = Needs(), dict[Value, set[int]]()
    for task, (value, own) in enumerate(calls.items()):
        ready_after[value] = set().union(*(ready_after[each] for each in value.reads))
        if own:
            needs[task], ready_after[value] = ready_after[value], {task}
    return needs


def _forked(tasks: Sequence[int], needs: Needs, depth: int = 0) -> list[int | Fork]:
    """Arrange some tasks. Where several are ready, each leads a branch of all that waits only for it."""
    if depth == _MOST_NESTED:
        return list(tasks)
    followers: dict[int, list[int]] = {task: [] for task in tasks}
    waiting = {task: needs[task] & followers.keys() for task in tasks}
    for task in tasks:
        for earlier in waiting[task]:
            followers[earlier].append(task)

    def branch_of(first: int) -> list[int]:
        found, queue = {first}, [first]
        for task in queue:  # which grows
            for later in followers[task]:
                if later not in found and waiting[later] <= found:
                    found.add(later)
                    queue.append(later)
        return sorted(found)

    steps, ready = list[int | Fork](), [task for task in tasks if not waiting[task]]
    while ready:
        firsts = [heapq.heappop(ready) for _ in range(min(len(ready), _MOST_BRANCHES))]
        branches = list(map(branch_of, firsts)) if len(firsts) > 1 else [firsts]
        steps.append(Fork([_forked(each, needs, depth + 1) for each in branches]) if len(firsts) > 1 else firsts[0])
        done = set().union(*branches)
        for later in {later for task in done for later in followers[task]} - done:
            waiting[later] -= done
            if not waiting[later]:
                heapq.heappush(ready, later)
    return steps


def _offsets(steps: Sequence[int | Fork], calls: Sequence[list[Call]], sizes: dict[int, int]) -> dict[int, int]:
    """Return where each block starts. Two may overlap if one is done with before the other, whichever branch leads."""
    times: dict[int, tuple[list[int], list[int]]] = {}
    for order, direction in enumerate((1, -1)):
        for time, task in enumerate(in_order(steps, direction)):
            for place in (each for call in calls[task] for each in (call.output, *call.operands)):
                if isinstance(place, Place) and isinstance(place.buffer, int) and place.buffer < 0:
                    times.setdefault(place.buffer, ([], []))[order].append(time)
    blocks = sorted(times, key=sizes.__getitem__, reverse=True)
    firsts, lasts = (np.array([[each[end] for each in times[block]] for block in blocks]) for end in (0, -1))
    spans = np.zeros((len(blocks), 2), np.int64)
    for at, block in enumerate(blocks):
        is_apart = (lasts[:at] < firsts[at]).all(axis=1) | (firsts[:at] > lasts[at]).all(axis=1)
        start = 0
        for low, high in sorted(spans[:at][~is_apart].tolist()):
            if start + sizes[block] <= low:
                break
            start = max(start, high)
        spans[at] = start, start + round_up(sizes[block], 256)
    return dict(zip(blocks, spans[:, 0].tolist(), strict=True))


def scheduled(placement: Placement) -> tuple[list[Call | Fork], int]:
    """Return a placement's calls with their blocks in the arena, and the arena's size."""
    needs, calls, sizes = _needs(placement.calls), list(placement.calls.values()), placement.block_bytes
    offsets = _offsets(steps := _forked(list(needs), needs), calls, sizes)

    def settled(place: Place | Stored | int) -> Place | Stored | int:
        if not (isinstance(place, Place) and isinstance(place.buffer, int) and place.buffer < 0):
            return place
        return Place(ARENA, offsets[place.buffer] + place.offset_bytes, place.spec)

    def filled(steps: Sequence[int | Fork]) -> list[Call | Fork]:
        found = list[Call | Fork]()
        for step in steps:
            if isinstance(step, Fork):
                found.append(Fork(list(map(filled, step.branches))))
                continue
            for call in calls[step]:
                operands = Operands[Place | Stored | int]._make(map(settled, call.operands))
                found.append(call._replace(output=cast(Place, settled(call.output)), operands=operands))
        return found

    return filled(steps), max((start + round_up(sizes[block], 256) for block, start in offsets.items()), default=0)
