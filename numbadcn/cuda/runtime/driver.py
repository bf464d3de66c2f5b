"""Runs programs on a GPU. The only module that knows the CUDA driver."""

import contextlib
import functools
import importlib.util
import itertools
import math
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numbadcn._network import Fork
from numbadcn.cuda.runtime import builders, toolchain
from numbadcn.cuda.runtime.parameters import Packing, Parameters
from numbadcn.cuda.runtime.program import Build, Card, Clear, Kernel, Launch, Program, type_tree

_INSTALL = "install numbadcn's cuda13 extra, as in pip install '.[cuda13]' (cuda12 for drivers before 580)"

try:
    from cuda.bindings import driver
except ImportError as error:
    if "numba-cuda" in toolchain.versions():
        raise toolchain.unfit(str(error)) from None
    raise RuntimeError(f"backend 'cuda' needs an NVIDIA GPU and numba-cuda: {_INSTALL}") from error

Step = Callable[[Sequence[int], int], None]  # takes the buffers' addresses and a stream

_LEAST_GRAPHED, _RUNS_BEFORE_GRAPH = 4, 2  # fewer steps, or runs, would not repay making a graph
_MOST_RECENT = 512  # runs that are remembered
_DEFAULT_STREAMS = {0, 1}  # two names of the same stream


def _checked(reply: tuple[Any, ...]) -> Any:
    """The value in a reply of the driver."""
    if reply[0]:
        raise RuntimeError(f"the CUDA driver reported {reply[0].name}")
    return reply[-1]


@functools.cache
def gpu(number: int) -> "Gpu":
    try:
        _checked(driver.cuInit(0))
    except RuntimeError as error:
        raise RuntimeError(
            f"backend 'cuda' found no usable GPU ({error}). It needs an NVIDIA GPU and its driver; "
            f"then {_INSTALL}. A process forked after CUDA started has none: spawn it instead. "
            "backend='cpu' works everywhere."
        ) from None
    if importlib.util.find_spec("numba_cuda") is None:
        raise RuntimeError(f"backend 'cuda' needs numba-cuda: {_INSTALL}")
    return Gpu(number)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gpu.cache_clear)


class Gpu:
    """One device, in the primary context that PyTorch, CuPy and Numba share."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._device = _checked(driver.cuDeviceGet(number))
        names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
        major, minor, multiprocessors = map(self._attribute, names)
        memories = map(self._attribute, ("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR", "L2_CACHE_SIZE"))
        self.card = Card(10 * major + minor, multiprocessors, *memories)
        if self.card.capability < 75:
            raise RuntimeError(f"GPU {number} is sm_{self.card.capability}; backend 'cuda' needs sm_75 or later")
        self._functions: dict[Build, Any] = {}
        self._entries: dict[Any, tuple[Any, Packing]] = {}  # by a kernel and its arguments' outline
        self._loading = threading.Lock()
        self._recent: OrderedDict[Any, Graph | int] = OrderedDict()  # a run's graph, or how often it has been made

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _checked(driver.cuDeviceGetAttribute(attribute, self._device))

    @functools.cached_property
    def _context(self) -> Any:
        return _checked(driver.cuDevicePrimaryCtxRetain(self._device))

    @functools.cached_property
    def _cublas(self) -> Any:
        from numbadcn.cuda.runtime.cublas import Cublas

        return Cublas()

    def run(self, program: Program, addresses: Sequence[int], streams: Sequence[int]) -> None:
        """Queue a program on the first of its operands' `streams`, in order with the others."""
        stream, *others = streams
        if others:
            others = [other for other in set(others) if other != stream and not {other, stream} <= _DEFAULT_STREAMS]
        _checked(driver.cuCtxPushCurrent(self._context))  # not `current()`, as every call pays for this
        try:
            steps = program.loaded.get(self.number) or self.load(program)
            for other in others:
                _order(other, stream)
            if len(steps) >= _LEAST_GRAPHED and (graph := self._repeated(program, addresses, stream)):
                graph.launch(stream)
            else:
                for step in steps:
                    step(addresses, stream)
            for other in others:
                _order(stream, other)
        finally:
            driver.cuCtxPopCurrent()

    def _repeated(self, program: Program, addresses: Sequence[int], stream: int) -> "Graph | None":
        """A training loop's allocator gives a program the same addresses step after step. They then make a graph."""
        if _checked(driver.cuStreamIsCapturing(stream)):  # which destroying an old graph would spoil
            return None
        key = weakref.ref(program), *addresses  # weakly, as a layer's program owns its weights on the GPU
        seen = self._recent.pop(key, 0)
        if isinstance(seen, int):
            seen = seen + 1 if seen < _RUNS_BEFORE_GRAPH else Graph(self, program, addresses)
        self._recent[key] = seen
        if len(self._recent) > _MOST_RECENT:
            self._recent.popitem(last=False)
        return None if isinstance(seen, int) else seen

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def wait(self, stream: int) -> None:
        with self.current():
            _checked(driver.cuStreamSynchronize(stream))

    def prepare(self, program: Program) -> None:
        """Load all of a program's kernels, so that any which must be built are built side by side."""
        found = builders.cubins(each for each in program.builds(self.card) if each not in self._functions)
        with self.current():
            for build, content in found.items():
                self._functions[build] = self._function(build.kernel, content)

    def load(self, program: Program) -> list[Step]:
        steps = program.loaded[self.number] = [self._step(program, step) for step in program.steps]
        return steps

    def _step(self, program: Program, step: Any) -> Step:
        if isinstance(step, Launch):
            return self._launcher(program, step)
        if isinstance(step, Fork):
            branches = [[self._step(program, each) for each in branch] for branch in step.branches]
            return functools.partial(_run_branches, branches)
        if isinstance(step, Clear):
            return functools.partial(_clear, step)
        with self._loading:
            return self._cublas.caller(step)

    def _function(self, kernel: Kernel, content: bytes) -> Any:
        entry, cubin = content.split(b"\0", 1)
        function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(cubin)), entry))
        if kernel.shared_bytes:
            # Ask for no more shared memory than the resident blocks need: the rest is L1.
            needed = kernel.bounds[1] * (kernel.shared_bytes + 1024)
            percent = min(math.ceil(100 * needed / self.card.shared_bytes), 100)
            names = "MAX_DYNAMIC_SHARED_SIZE_BYTES", "PREFERRED_SHARED_MEMORY_CARVEOUT"
            for name, value in zip(names, (kernel.shared_bytes, percent), strict=True):
                attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                _checked(driver.cuFuncSetAttribute(function, attribute, value))
        return function

    def _entry(self, program: Program, launch: Launch) -> tuple[Any, Packing]:
        build = Build(launch.kernel, type_tree(launch.arguments), self.card.architecture)
        if build not in self._functions:
            self.prepare(program)
        return self._functions[build], Packing(build.signature)

    def _launcher(self, program: Program, launch: Launch) -> Step:
        """Pack a launch's parameters once, so that a call only fills in addresses."""
        parameters = Parameters(launch.arguments)
        key = launch.kernel, *parameters.outline
        function, packing = self._entries.get(key) or self._entries.setdefault(key, self._entry(program, launch))
        template, pointers = packing.pack(parameters)
        shape = (function, *launch.grid, 1, *launch.block, 1, launch.kernel.shared_bytes)

        def start(addresses: Sequence[int], stream: int) -> None:
            words = template[:]
            extra = words.buffer_info()[0]
            words[1], words[3] = extra + 48, extra + 40
            for index, buffer, offset_bytes in pointers:
                words[index] = addresses[buffer] + offset_bytes
            _checked(driver.cuLaunchKernel(*shape, stream, 0, extra))

        return start


def _clear(step: Clear, addresses: Sequence[int], stream: int) -> None:
    _checked(driver.cuMemsetD8Async(addresses[step.start.buffer] + step.start.offset_bytes, 0, step.nbytes, stream))


@contextlib.contextmanager
def _new_stream() -> Iterator[int]:
    stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        yield int(stream)
    finally:
        driver.cuStreamDestroy(stream)


def _run_branches(branches: list[list[Step]], addresses: Sequence[int], stream: int) -> None:
    """In a graph, branches run side by side. Otherwise ordering streams would cost the host more than it saves."""
    with contextlib.ExitStack() as stack:
        capturing = _checked(driver.cuStreamIsCapturing(stream))
        others = [stack.enter_context(_new_stream()) for _ in branches[1:]] if capturing else []
        for other in others:
            _order(stream, other)
        for branch, own in zip(branches, itertools.chain([stream], others or itertools.repeat(stream)), strict=False):
            for step in branch:
                step(addresses, own)
        for other in others:
            _order(other, stream)


class Graph:
    """A program on fixed addresses, as one launch."""

    def __init__(self, gpu: Gpu, program: Program, addresses: Sequence[int]) -> None:
        self._gpu = gpu
        with gpu.current(), _new_stream() as stream:
            _checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                for step in program.loaded.get(gpu.number) or gpu.load(program):
                    step(addresses, stream)
            finally:
                reply = driver.cuStreamEndCapture(stream)
            self._executable = _checked(driver.cuGraphInstantiate(_checked(reply), 0))
            driver.cuGraphDestroy(reply[-1])
            self._used = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        weakref.finalize(self, _destroy, os.getpid(), self._executable, self._used).atexit = False
        self._lock = threading.Lock()

    def launch(self, stream: int) -> None:
        """In the GPU's context."""
        _checked(driver.cuGraphLaunch(self._executable, stream))

    @contextlib.contextmanager
    def turn(self, stream: int) -> Iterator[Callable[[], None]]:
        """Have the graph's buffers to oneself, among threads and streams. Gives the function that launches it."""
        with self._lock, self._gpu.current():
            _checked(driver.cuStreamWaitEvent(stream, self._used, 0))
            try:
                yield functools.partial(self.launch, stream)
            finally:
                driver.cuEventRecord(self._used, stream)


def _destroy(process: int, executable: Any, event: Any) -> None:
    if os.getpid() == process:  # a forked child, such as a data loader's, has no CUDA
        driver.cuGraphExecDestroy(executable)
        driver.cuEventDestroy(event)


def _order(earlier: int, later: int) -> None:
    """Make one stream wait for what is queued on another, without blocking the host."""
    event = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        _checked(driver.cuEventRecord(event, earlier))
        _checked(driver.cuStreamWaitEvent(later, event, 0))
    finally:
        driver.cuEventDestroy(event)
