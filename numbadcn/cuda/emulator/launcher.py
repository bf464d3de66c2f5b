"""Runs one kernel, or a whole program, on NumPy arrays, as the driver does on a GPU."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import ml_dtypes  # noqa: F401 (twins name bfloat16)
import numpy as np

from numbadcn.core.specs import Spec, sum_type
from numbadcn.cuda.emulator.memory import POISON, Memory, span
from numbadcn.cuda.emulator.rebinding import rebind
from numbadcn.cuda.emulator.threads import Block
from numbadcn.cuda.records.forward import STAGED_SLOT_BYTES
from numbadcn.cuda.runtime.program import Clear, Launch, Pointer, Program, Resident, View, members
from numbadcn.problems.network import in_order

_ZEROS_ADDRESS = 4096  # where no array can be


def _extent(size: int | tuple[int, int]) -> SimpleNamespace:
    x, y = (size, 1) if isinstance(size, int) else size
    return SimpleNamespace(x=x, y=y, z=1)


def launch(
    kernel: Any,
    grid: int | tuple[int, int],
    block: int | tuple[int, int],
    *arguments: Any,
    memory: Memory | None = None,
    shared_bytes: int = 0,
) -> None:
    """Do what `kernel[grid, block](*arguments)` does."""
    body, blocks, size = np.errstate(all="ignore")(rebind(kernel)), _extent(grid), _extent(block)
    for y, x in itertools.product(range(blocks.y), range(blocks.x)):
        index = SimpleNamespace(x=x, y=y, z=0)
        Block(memory or Memory([]), shared_bytes, index, size, blocks).run(lambda: body(*arguments))


def _poisoned(nbytes: int) -> np.ndarray:
    raw = np.full(nbytes + 256, POISON, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:nbytes]


def _resident(resident: Resident) -> np.ndarray:
    (constant, spec), packing, nbytes = resident
    values = np.ndarray(spec.shape, spec.dtype, _poisoned(spec.nbytes), strides=spec.byte_strides)
    values[...] = constant.values
    return run(Program("", None, [packing], 0), Spec.dense((nbytes // 2,), "float16"), [values]) if packing else values


def run(program: Program, output: Spec, operands: Sequence[np.ndarray | None]) -> np.ndarray:
    """Run a program and return its result. Its output and scratch start out as NaN."""
    result = np.ndarray(output.shape, output.dtype, _poisoned(output.nbytes), strides=output.byte_strides)
    buffers = [result, _poisoned(program.scratch_bytes), *operands, *map(_resident, program.residents)]
    regions = {index: span(array) for index, array in enumerate(buffers) if array is not None and array.size}
    addresses = [0 if array is None else array.ctypes.data for array in buffers]

    def array_of(view: View, dtype: Any) -> np.ndarray:
        if 0 in view.shape:
            return np.empty(view.shape, dtype)
        start, data = regions[view.start.buffer]
        return np.ndarray(view.shape, dtype, data, argument(view.start) - start, view.byte_strides)

    def argument(value: Any, narrow: bool = False) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(argument(*member) for member in members(value))
        if isinstance(value, View):
            return array_of(value, np.uint16 if value.dtype == "bfloat16" else value.dtype)
        if isinstance(value, Pointer):
            return addresses[value.buffer] + value.offset_bytes
        return np.float32(value) if isinstance(value, float) else int(np.int32(value)) if narrow else value

    memory = Memory([(_ZEROS_ADDRESS, np.zeros(STAGED_SLOT_BYTES, np.uint8)), *regions.values()])
    for step in in_order(program.steps):
        if isinstance(step, Launch):
            kernel, arguments = step.kernel, argument(step.arguments)
            launch(kernel.source(), step.grid, step.block, *arguments, memory=memory, shared_bytes=kernel.shared_bytes)
        elif isinstance(step, Clear):
            start, data = regions[step.start.buffer]
            data[argument(step.start) - start :][np.arange(step.nbytes)] = 0
        else:
            left, right, sums = (array_of(view, view.dtype) for view in (step.left, step.right, step.sums))
            with np.errstate(all="ignore"):
                kind = sum_type(sums.dtype.name)
                sums[...] = left.astype(kind) @ right.astype(kind) + (sums if step.adds else 0)
    return result
