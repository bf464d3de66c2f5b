"""Puts layers' constants on a GPU, once for each library, device, type and packing."""

import threading

import numpy as np

from numbadcn.core.arrays.base import GpuLibrary, Native
from numbadcn.core.specs import ITEM_BYTES, Spec, numpy_dtype
from numbadcn.cuda.runtime.driver import Gpu
from numbadcn.cuda.runtime.program import Program, Resident

_lock = threading.Lock()


def addresses(program: Program, gpu: Gpu, library: GpuLibrary, like: Native) -> list[int]:
    """Return the addresses of a program's residents. It waits for each new one, so any stream may use them.

    Nothing waits if another program has put them all there, so a call inside a stream's capture is then safe.
    """
    key = library, gpu.number
    if key not in program.resident_addresses:
        gpu.prepare(program)
        with _lock:
            arrays = [_array(resident, gpu, library, like) for resident in program.residents]
            program.resident_addresses[key] = list(map(library.address, arrays))
    return program.resident_addresses[key]


def _array(resident: Resident, gpu: Gpu, library: GpuLibrary, like: Native) -> Native:
    (constant, spec), packing, nbytes = resident
    key = library, gpu.number, spec.dtype, packing
    if key in constant.derived:
        return constant.derived[key]
    with np.errstate(over="ignore"):
        values = constant.values.astype(numpy_dtype(spec.dtype), order="K")
    array = source = library.from_numpy(values, gpu.number)
    stream = library.stream(like, gpu.number)
    if packing:
        dtype = library.describe("input", like).dtype
        array = library.empty(like, Spec.dense((nbytes // ITEM_BYTES[dtype],), dtype))
        gpu.run(Program("", None, [packing], 0), [library.address(array), 0, library.address(source)], [stream])
    gpu.wait(stream)  # which is also before `source` is freed
    constant.derived[key] = array
    return array
