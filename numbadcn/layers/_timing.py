"""Times each call of a compiled layer, on the arrays that it meets in a whole run."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from numbadcn.core.arrays import Array
from numbadcn.core.waiting import imported
from numbadcn.layers._base import Graph, Layer
from numbadcn.ops.explaining import prepare
from numbadcn.problems import Operands
from numbadcn.problems.network import Call, Network, in_order

_LEAST_ROUNDS, _SECONDS = 3, 0.5
_REPEATS = 20  # of a call in one CUDA graph, or of a whole graph, so that the launch and the wait count for little


def _rounds(seconds: float) -> Iterator[None]:
    for _ in range(_LEAST_ROUNDS):
        yield
    stop = time.perf_counter() + seconds
    while time.perf_counter() < stop:
        yield


def _seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def on_the_cpu(layer: Layer, inputs: Sequence[np.ndarray]) -> tuple[list[tuple[Call, float]], float]:
    """Return each call with its best time in seconds, and the best time of the whole layer."""
    network = cast(Network, prepare(layer, *inputs, backend="cpu").tasks[0].problem)
    whole = min(_seconds_of(lambda: layer(*inputs, backend="cpu")) for _ in _rounds(_SECONDS))
    calls = list(network.on_host(network.output.empty(), Operands(*inputs)))
    run_call = imported("numbadcn.cpu.network").run_call
    jobs = [run_call(*each) or [functools.partial(run_call, *each)] for each in calls]  # as a whole run repeats them
    times = [[sum(map(_seconds_of, own)) for own in jobs] for _ in _rounds(_SECONDS)]
    return [(each[0], min(own)) for each, own in zip(calls, zip(*times, strict=True), strict=True)], whole


def on_a_gpu(layer: Layer, inputs: Sequence[Array]) -> tuple[list[tuple[Call, float]], float]:
    """Return each call with its time in seconds when it has the GPU to itself, and that of the layer's CUDA graph."""
    graph: Graph = layer.capture(*inputs)
    driver, plans = imported("numbadcn.cuda.runtime.driver"), imported("numbadcn.cuda.plans")
    gpu, stream = driver.gpu(graph._device), graph._library.stream(inputs[0], graph._device)

    def replay_whole() -> None:
        for _ in range(_REPEATS):
            graph(*inputs)
        gpu.wait(stream)

    whole = min(_seconds_of(replay_whole) for _ in _rounds(_SECONDS)) / _REPEATS
    calls, found = list(in_order(graph._network.steps)), []
    programs = [plans.plan(replace(graph._network, steps=[call]), Operands(), gpu.card) for call in calls]
    addresses = list(map(graph._addresses, programs))
    for at, (call, program) in enumerate(zip(calls, programs, strict=True)):
        for earlier in range(at + 1):  # anew, as a repeated call may have added to its own output many times
            gpu.run(programs[earlier], addresses[earlier], [stream])
        repeated = driver.Graph(gpu, replace(program, steps=[*program.steps] * _REPEATS), addresses[at])
        best = math.inf
        for _ in range(_LEAST_ROUNDS):
            gpu.wait(stream)
            with repeated.turn(stream) as replay:
                best = min(best, _seconds_of(lambda: (replay(), gpu.wait(stream))))
        found.append((call, best / _REPEATS))
    return found, whole
