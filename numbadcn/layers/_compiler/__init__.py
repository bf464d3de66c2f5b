"""Turns a layer into a `Network` for inputs of known specs: its traced values are fused, placed and scheduled."""

import math
from collections.abc import Callable, Sequence

from numbadcn.core.geometry import round_up
from numbadcn.core.specs import ITEM_BYTES, Spec
from numbadcn.layers._compiler.fusion import fused
from numbadcn.layers._compiler.placement import Placement
from numbadcn.layers._compiler.schedule import scheduled
from numbadcn.layers._compiler.values import Traced, Value, as_tuple, inputs_of
from numbadcn.problems.network import FIRST_INPUT, RESULT, Call, Fork, Network, Place
from numbadcn.problems.parts import chunks_of


def _results(traced: Traced, first: Spec) -> tuple[Spec, list[Place]]:
    """Return the spec of the output, and each result's place in it. Several results lie end to end in a flat one."""
    places, nbytes = [], 0
    for value in as_tuple(traced):
        is_last = len(value.shape) > 2 and len(first.shape) > 2 and first.channels_last
        places.append(Place(RESULT, nbytes, Spec.dense(value.shape, first.dtype, is_last)))
        nbytes += round_up(places[-1].spec.nbytes, 256)
    flat = Spec.dense((nbytes // ITEM_BYTES[first.dtype],), first.dtype)
    return flat if isinstance(traced, tuple) else places[0].spec, places


def compiled(trace: Callable[..., Traced], specs: Sequence[Spec], precision: str | None, most_bytes: int) -> Network:
    """Return the network of a layer's `trace`. A batch whose arena would pass `most_bytes` goes in slices."""

    def steps_of(given: list[Value], traced: Traced, places: list[Place]) -> tuple[list[Call | Fork], int]:
        order = fused(ends := as_tuple(traced))
        inputs, outputs = zip(given, places, strict=False), zip(ends, places[len(given) :], strict=True)
        return scheduled(Placement(order, dict(inputs), list(outputs), precision))

    traced = trace(*(given := inputs_of([spec.shape for spec in specs])))
    (output, results), batch = _results(traced, specs[0]), specs[0].shape[0]
    places = [*(Place(FIRST_INPUT + at, 0, spec) for at, spec in enumerate(specs)), *results]
    steps, arena_bytes = steps_of(given, traced, places)
    if arena_bytes > most_bytes and batch > 1:
        steps, most, arena_bytes = [], math.floor(batch * most_bytes / arena_bytes), 0
        for (items,) in chunks_of((batch,), most):
            rows = [place.spec.shape[0] // batch for place in places]
            cut = [each.cut(0, range(n * items.start, n * items.stop)) for each, n in zip(places, rows, strict=True)]
            given = inputs_of([place.spec.shape for place in cut[: len(specs)]])
            own, nbytes = steps_of(given, trace(*given), cut)
            steps, arena_bytes = steps + own, max(arena_bytes, nbytes)
    return Network(steps, output, arena_bytes, specs, results if isinstance(traced, tuple) else ())
