"""The backends, the GPU's paths, and the same paths under the emulator, behind one interface."""

import inspect
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cli.compile import CARDS
from numbadcn.cuda import plans
from numbadcn.cuda.emulator import backend
from numbadcn.cuda.emulator.memory import POISON, span
from tests.cases import flat, leading

H100 = CARDS["sm_90"]
MOST_DIRECT_WEIGHTS = 400  # under the emulator
TINY = backend.CARD


def has_paths(operation):
    return "path" in inspect.signature(operation).parameters


class Host:
    path = None

    def __init__(self, name):
        self.backend = name

    def __call__(self, operation, **arguments):
        return operation(**arguments, backend=self.backend)


class OnPath:
    def __init__(self, path):
        self.path = path

    def __call__(self, operation, **arguments):
        image = arguments.get(leading(arguments))
        image = image.data if isinstance(image, nd.Ragged) else image
        if self.path not in (None, "explicit") and not has_paths(operation):
            pytest.skip("only the explicit path does this")
        if self.path not in (None, "explicit", "direct") and image.dtype == np.float64:
            pytest.skip("tensor cores do not take float64")
        return self.run(operation, **arguments)


class Emulated(OnPath):
    def __init__(self, path, card=TINY):
        super().__init__(path)
        self.card = card

    def run(self, operation, **arguments):
        if self.path == "direct" and np.size(arguments.get("weight", 0)) > MOST_DIRECT_WEIGHTS:
            pytest.skip("too slow to emulate, and not what the direct path is for")

        def plan(problem, specs, _, path):
            self.program = plans.plan(problem, specs, self.card, self.path)
            return self.program

        with mock.patch.object(backend, "plans", SimpleNamespace(plan=plan)):
            return operation(**arguments, backend="emulator")


class OnGpu(OnPath):
    """Arrays keep their strides and alignment. Memory is poisoned, and unpooled for compute-sanitizer.

    Each allocation lies between two runs of `guard_bytes`, which must stay as they are.
    """

    def __init__(self, path, guard_bytes=0):
        super().__init__(path)
        self.guard_bytes = guard_bytes

    def run(self, operation, **arguments):
        cupy = pytest.importorskip("cupy")
        if self.path not in (None, "explicit", "direct"):
            capability = int(cupy.cuda.Device().compute_capability)
            dtypes = {each.dtype.name for each in map(flat, arguments.values()) if isinstance(each, np.ndarray)}
            if (capability < 80 and dtypes != {"float16"}) or (self.path == "wgmma" and capability != 90):
                pytest.skip(f"no {self.path} on this card")

        guard, guards = self.guard_bytes, []

        def allocate(nbytes):
            memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(nbytes + 2 * guard), 0)
            memory.memset(POISON, nbytes + 2 * guard)
            guards.extend([memory, memory + guard + nbytes] if guard else [])
            return memory + guard

        def upload(array):
            if isinstance(array, nd.Ragged):
                return array.with_data(upload(array.data))
            if not isinstance(array, np.ndarray):
                return array
            if not array.size:
                return cupy.empty(array.shape, array.dtype)
            start, data = span(array)
            memory = allocate(start % 16 + len(data)) + start % 16
            memory.copy_from_host(start, len(data))
            return cupy.ndarray(array.shape, array.dtype, memory + (array.ctypes.data - start), array.strides)

        with cupy.cuda.using_allocator(allocate):
            there = {name: upload(value) for name, value in arguments.items()}
            result = operation(**there, **({"path": self.path} if has_paths(operation) else {}))
        assert all((download(cupy.ndarray(guard, np.uint8, each)) == POISON).all() for each in guards)
        return download(result)


def download(array):
    if isinstance(array, tuple):
        return tuple(map(download, array))
    if isinstance(array, nd.Gradients):
        return nd.Gradients(**{name: download(each) for name, each in vars(array).items() if each is not None})
    if isinstance(array, nd.Ragged):
        return array.with_data(download(array.data))
    here = np.ndarray(array.shape, array.dtype, strides=array.strides)
    array.data.copy_to_host(here.ctypes.data, here.nbytes)
    return here


PATHS = ("explicit", "mma", "wgmma", "direct")
RUNNERS = {
    **{name: Host(name) for name in ("reference", "cpu")},
    **{f"emulated-{path}": Emulated(path) for path in PATHS},
    **{f"gpu-{path}": OnGpu(path) for path in PATHS},
}


def runner_params(*names):
    marks = {name: [pytest.mark.gpu] for name in RUNNERS if name.startswith("gpu")} | {
        "emulated-mma": [pytest.mark.slow]
    }
    return [pytest.param(RUNNERS[name], id=name, marks=marks.get(name, [])) for name in names]
