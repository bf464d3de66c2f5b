"""Plans a list of strided copies."""

import math

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import Spec
from numbadcn.core.tables import REGION_FIELDS
from numbadcn.cuda.plans import launches
from numbadcn.cuda.runtime.program import (
    OUTPUT,
    Card,
    Clear,
    Kernel,
    Launch,
    Pointer,
    Program,
    Scratch,
    View,
    operand_views,
    table_view,
)
from numbadcn.problems import Operands, Raster
from numbadcn.problems.network import INPUT_BUFFERS

_MOST_BLOCKS = 2**16 - 1


def plan(problem: Raster, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    source, scratch, elements = operand_views(specs).input, Scratch(), math.prod(problem.output.shape)
    if not elements:
        return Program("explicit", None, [], 0)
    output = sums = View.of(Pointer(OUTPUT), Spec.dense((elements,), source.dtype))
    if problem.accumulate and source.dtype != "float64":  # any number of values may meet in one sum
        sums = scratch.array(output.shape, "float64")
    steps: list[Clear | Launch] = [Clear(sums.start, sums.nbytes)]
    if problem.largest:
        rows = min(problem.regions, _MOST_BLOCKS)
        grid = min(ceil_div(problem.largest, 1024), max(_MOST_BLOCKS // rows, 32)), rows
        arguments = source, sums, table_view(INPUT_BUFFERS.table, (problem.regions, REGION_FIELDS))
        steps.append(Launch(Kernel("raster", (problem.accumulate,)), grid, (256, 1), arguments))
    if sums is not output:
        steps.append(launches.copy(sums, output))
    return Program("explicit", None, steps, scratch.nbytes)
