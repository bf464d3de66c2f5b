"""Runs layers, whose weights are packed once.

Small networks take turns in one arena. A call that stays inside it has the same addresses in every run, so its
jobs are kept. Working them out again would take as long as many threads take to do them.
"""

import functools
import threading
import weakref
from typing import cast

import numpy as np

from numbadcn.core.settings import get_num_threads
from numbadcn.core.waiting import imported
from numbadcn.cpu.forward.product import Packed
from numbadcn.cpu.forward.tiles import Job
from numbadcn.problems import Forward, Grid, Operands, Product
from numbadcn.problems.network import ARENA, Call, Network, Place, Stored, in_order

_SHARED_BYTES = 64 * 2**20  # of which only the pages that a network has used take memory

_turn = threading.Lock()
_kept = weakref.WeakKeyDictionary[Network, dict[int, list[tuple[Call, list[Job] | None]]]]()  # by the count of threads


@functools.cache
def _shared_arena() -> np.ndarray:
    return np.empty(_SHARED_BYTES + 64, np.uint8)


def _stays(place: Place) -> bool:
    """Return whether a place has the same address in every run. A constant's has, as its array is read in place."""
    return place.buffer == ARENA or isinstance(place.buffer, Stored)


def run_call(call: Call, result: np.ndarray, operands: Operands[np.ndarray]) -> list[Job] | None:
    """Run one call. Return any jobs that would run it again in the same arena."""
    family, weight = imported(f"numbadcn.cpu.{call.problem.family}"), call.operands.weight
    if isinstance(weight, Stored):
        product = cast(Product, cast(Forward | Grid, call.problem).product)
        key = "cpu", getattr(call.operands.bias, "constant", None), product.activation
        residual = 0 if operands.residual is None else operands.residual.ctypes.data - result.ctypes.data
        jobs = family.run(call.problem, result, operands, Packed(weight.constant.derived.setdefault(key, {}), residual))
    else:
        jobs = family.run(call.problem, result, operands)
    places = [each for each in (call.output, *call.operands) if isinstance(each, Place)]
    return jobs if all(_stays(each) and each.spec.nbytes for each in places) else None


def _run_in_the_shared_arena(problem: Network, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    kept, threads = _kept.setdefault(problem, {}), get_num_threads()
    calls = kept.get(threads) or [(call, None) for call in in_order(problem.steps)]
    others = problem.on_host(output, given, _shared_arena(), [call for call, jobs in calls if jobs is None])
    for at, (call, jobs) in enumerate(calls):
        if jobs is None:
            calls[at] = call, run_call(*next(others))
        for job in jobs or ():
            job()
    kept[threads] = calls


def run(problem: Network, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    if 0 < problem.arena_bytes <= _SHARED_BYTES and not _turn.locked():
        with _turn:
            _run_in_the_shared_arena(problem, output, given)
        return
    for each in problem.on_host(output, given):
        run_call(*each)
