"""Times pieces of our own plumbing, each against the stock way of doing its job."""

import contextlib
import ctypes
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

import numbadcn as nd
import numbadcn.torch
from benchmarks.common import Layer, channels_last, figure, processor, table, training
from numbadcn.cpu.runtime import threads
from numbadcn.cuda.plans.backward import fused, multiplying
from numbadcn.cuda.runtime import driver
from numbadcn.cuda.runtime.parameters import codes
from numbadcn.cuda.runtime.program import Build, Packed, Program
from numbadcn.ops import declaration

ROUNDS, CALLS = 7, 50
_EXECUTOR = ThreadPoolExecutor(nd.get_num_threads())


def _with_an_executor(kernel: Any, arguments: Any, units: int, cost: float, scratch_bytes: int = 0) -> None:
    build, count = kernel._build(arguments), min(threads.threads_for(units * cost), units)
    held, nbytes = build.hold(arguments), -(-scratch_bytes // 64) * 64
    scratch = threads._pool.scratch(count * nbytes).owner
    cuts = itertools.pairwise(units * index // count for index in range(count + 1))
    own, *others = ((held, scratch.ctypes.data + index * nbytes, *cut) for index, cut in enumerate(cuts))
    futures = [_EXECUTOR.submit(build.call, *each) for each in others]
    build.call(*own)
    for future in futures:
        future.result()


def _with_stock_packing(gpu: driver.Gpu, program: Program, launch: Packed) -> driver.Step:
    kernel = gpu.prepare(program)[Build(launch.kernel, launch.signature, gpu.card.architecture)]
    types = {"q": ctypes.c_longlong, "i": ctypes.c_int, "f": ctypes.c_float}
    kinds, shape = tuple(types[code] for code in codes(launch.signature)), (kernel.function, *launch.shape)

    def start(addresses: Any, stream: int) -> None:
        given = list(launch.values)
        for index, buffer in launch.packing.pointers:
            given[index] += addresses[buffer]
        driver._checked(driver.driver.cuLaunchKernel(*shape, stream, (tuple(given), kinds), 0))

    return start


def _row(label: str, call: Callable[[], Any], *stock: Any) -> list[str]:
    """Return a row with a call's wall-clock microseconds, as it is and under `mock.patch.object(*stock)`."""
    best = [math.inf, math.inf]
    for index, patched in list(enumerate((contextlib.nullcontext(), mock.patch.object(*stock)))) * ROUNDS:
        with patched:
            declaration._PREPARED.cache_clear()  # as a prepared call keeps its launchers
            for _ in range(CALLS):  # which also builds any graphs
                call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            torch.cuda.synchronize()
            best[index] = min(best[index], 1e6 * (time.perf_counter() - start) / CALLS)
    return [label, *map(figure, best), f"{best[1] / best[0]:.2f}x"]


def sections() -> Iterator[tuple[str, str]]:
    layer, small = Layer(1, 64, 64, 128, 128), Layer(1, 64, 64, 32, 32)
    on_gpu = channels_last(layer.operands(torch.float16, "cuda"))
    forward, step = functools.partial(nd.deform_conv2d, **on_gpu), training(numbadcn.torch.deform_conv2d, on_gpu)
    rows = [
        _row(f"Graphs; {layer}, with backward", step, driver, "_LEAST_GRAPHED", math.inf),
        _row(f"Packed launches; {layer}", forward, driver.Gpu, "_launcher", _with_stock_packing),
    ]
    for each, dtype in (Layer(1, 512, 512, 16, 16), torch.float16), (Layer(1, 256, 256, 16, 16), torch.float32):
        step = training(numbadcn.torch.deform_conv2d, each.operands(dtype, "cuda"))
        label = f"`multiply_matrices`; {each}, {str(dtype).removeprefix('torch.')}, with backward"
        rows.append(_row(label, step, multiplying, "MOST_ALONE", 0))
    wide = Layer(2, 256, 256, 50, 84)
    step = training(numbadcn.torch.deform_conv2d, wide.operands(torch.float16, "cuda"))
    rows.append(_row(f"`resample_fused`; {wide}, float16, with backward", step, fused, "fusion_of", lambda *_: None))
    for each in (small, layer):
        call = functools.partial(nd.deform_conv2d, **each.operands(torch.float32, "cpu"))
        rows.append(_row(f"Thread pool; {each}", call, threads.Kernel, "parallel_for", _with_an_executor))
    machine = f"{torch.cuda.get_device_name()}; {nd.get_num_threads()} threads of {processor()}."
    yield "plumbing", f"{table(['Microseconds', 'Ours', 'Stock', 'Gain'], rows)}\n\n{machine}"
