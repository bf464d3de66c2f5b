"""Runs strided copies, one region after another."""

import numpy as np

from numbadcn.core.specs import sum_type
from numbadcn.core.tables import DESTINATION, REGION_FIELDS, SOURCE
from numbadcn.cpu.runtime.memory import Strided, read_run, write_run
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import Value, pointer
from numbadcn.problems import Operands, Raster

_RUN = 1024  # values moved at a time
_FROM, _TO = SOURCE.start, DESTINATION.start


@Kernel
def _move(
    like: Value, source: Value, output: Value, regions: Value, adds: Value, run: Value, first: Value, stop: Value
) -> None:
    """Copy the values of some regions or, if it `adds`, add them to an output of the type of `like`."""
    for number in range(first, stop):
        region = pointer(number, regions + 8 * REGION_FIELDS * number)
        step, out_step = region[_FROM + 3] * source.x, region[_TO + 3] * output.x
        for line in range(region[0] * region[1] if region[2] else 0):
            a, b = divmod(line, region[1])
            at = source.start + (region[_FROM] + a * region[_FROM + 1] + b * region[_FROM + 2]) * source.x
            to = output.start + (region[_TO] + a * region[_TO + 1] + b * region[_TO + 2]) * output.x
            for c in range(0, region[2], _RUN):
                count = min(_RUN, region[2] - c)
                read_run(like, run, at + c * step, step, count, source.kind)
                if adds:
                    for index in range(count):
                        pointer(like, to + (c + index) * out_step)[0] += pointer(like, run)[index]
                else:
                    write_run(like, to + c * out_step, out_step, output.kind, run, count)


def run(problem: Raster, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    """Fill `output` from the regions. They may overlap, so one thread runs them."""
    source, regions = given.input, given.table
    # Any number of values may meet in one sum.
    like = np.dtype("float64" if problem.accumulate else sum_type(problem.output.dtype)).type(0)
    output[...] = 0
    sums = output.astype(like.dtype, copy=False) if problem.accumulate else output
    if problem.largest:
        ends = (Strided.of(flat[None, None, None]) for flat in (source, sums.reshape(-1)))
        arguments = like, *ends, regions.ctypes.data, int(problem.accumulate)
        _move.parallel_for(arguments, problem.regions, 30 * problem.largest, 8 * _RUN, most_threads=1)
    with np.errstate(over="ignore"):
        output[...] = sums
