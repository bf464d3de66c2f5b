"""Compiles a layer's elementwise function into a loop that kernels call by its address."""

import functools

from numbadcn.cpu.runtime import machine
from numbadcn.cpu.runtime.rowwise import compile_rowwise
from numbadcn.sampling.graph import REAL, Graph
from numbadcn.sampling.tracing import inline, trace

LANES = machine.VECTOR_BYTES // 4  # the loop reads and writes whole runs of so many values


@functools.lru_cache(maxsize=256)
def function_code(function: Graph, count: int, item_bytes: int) -> machine.Code:
    """Return `f(*arguments, result, values)`, which takes `count` addresses of arguments and reads those it needs."""
    used = len(function.arguments)
    graph = trace(function.name, lambda _, *given: (inline(function, *given[:used]),), (), *[REAL] * count)
    return compile_rowwise(graph, item_bytes)
