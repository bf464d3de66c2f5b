"""Runs programs on a GPU. No other module knows the CUDA driver."""

import contextlib
import functools
import importlib.util
import itertools
import math
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from numbadcn.cuda.runtime import builders, toolchain
from numbadcn.cuda.runtime.parameters import Packing, packed
from numbadcn.cuda.runtime.program import Build, Card, Clear, Launch, Matmul, Packed, Program
from numbadcn.problems.network import Fork

if TYPE_CHECKING:
    from numbadcn.cuda.runtime.cublas import Cublas

_INSTALL = "install numbadcn's cuda13 extra, as in pip install '.[cuda13]' (cuda12 for drivers before 580)"

try:
    from cuda.bindings import driver
except ImportError as error:
    if "numba-cuda" in toolchain.versions():
        raise toolchain.unfit(str(error)) from None
    raise RuntimeError(f"backend 'cuda' needs an NVIDIA GPU and numba-cuda: {_INSTALL}") from error


class Step(Protocol):
    def __call__(self, addresses: Sequence[int], stream: int, /) -> None:
        """Queue some work on a stream, given the addresses of a call's buffers."""


_LEAST_GRAPHED, _RUNS_BEFORE_GRAPH = 3, 2  # fewer steps in a row, or fewer runs, would not repay making a graph
_MOST_KERNELS = 2048  # that stay loaded while no program holds them. Each new rule brings its own
_MOST_RECENT = 512  # runs that are remembered
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_DEFAULT_STREAMS = {0, 1}  # two names of the same stream, which cannot be captured


def _checked(reply: tuple[Any, ...]) -> Any:
    """Return the value in a reply of the driver, or raise its error."""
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
    """Runs programs on one device, in the primary context that PyTorch, CuPy and Numba share."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._device = _checked(driver.cuDeviceGet(number))
        names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
        major, minor, multiprocessors = map(self._attribute, names)
        memories = map(self._attribute, ("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR", "L2_CACHE_SIZE"))
        self.card = Card(10 * major + minor, multiprocessors, *memories)
        if self.card.capability < 75:
            raise RuntimeError(f"GPU {number} is sm_{self.card.capability}; backend 'cuda' needs sm_75 or later")
        self._kernels: dict[Build, _Loaded] = {}
        self._by_packing: dict[tuple[object, Packing], _Loaded] = {}  # and by the kernel; quicker than by a build
        self._captured: set[_Loaded] = set()  # a caller's graph may launch these for as long as the process lasts
        self.unused_modules: list[object] = []
        self._loading = threading.Lock()
        # For each recent run, its steps in graphs, or how often it has been made.
        self._recent: OrderedDict[tuple[object, ...], list[Step] | int] = OrderedDict()

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _checked(driver.cuDeviceGetAttribute(attribute, self._device))

    @functools.cached_property
    def context(self) -> Any:
        return _checked(driver.cuDevicePrimaryCtxRetain(self._device))

    @functools.cached_property
    def _cublas(self) -> "Cublas":
        from numbadcn.cuda.runtime.cublas import Cublas

        return Cublas()

    def run(self, program: Program, addresses: Sequence[int], streams: Sequence[int]) -> None:
        """Queue a program on the first of its operands' `streams`, in order with the others."""
        if driver.cuCtxGetCurrent()[1] != self.context:
            with self.current():
                return self.run(program, addresses, streams)
        stream, others = streams[0], streams[1:]
        if others:
            others = [other for other in set(others) if other != stream and not {other, stream} <= _DEFAULT_STREAMS]
        steps = program.loaded.get(self.number) or self.load(program)
        for other in others:
            _order(other, stream)
        if stream not in _DEFAULT_STREAMS and _checked(driver.cuStreamIsCapturing(stream)):
            self._captured.update(_kernels_of(steps))  # a capture cannot take the launch of a graph
        elif len(steps) >= _LEAST_GRAPHED:
            steps = self._repeated(program, addresses) or steps
        for step in steps:
            step(addresses, stream)
        for other in others:
            _order(stream, other)

    def _repeated(self, program: Program, addresses: Sequence[int]) -> list[Step] | None:
        """Return a program's steps joined into graphs, once it has run on these addresses a few times.

        A training loop's allocator gives a program the same addresses step after step.
        """
        key = weakref.ref(program), *addresses  # weakly, as a layer's program owns its weights on the GPU
        if type(seen := self._recent.get(key, 0)) is int:
            seen = seen + 1 if seen < _RUNS_BEFORE_GRAPH else _in_graphs(program.loaded[self.number], self, addresses)
            self._recent[key] = seen
            if len(self._recent) > _MOST_RECENT:
                self._recent.popitem(last=False)
        return None if isinstance(seen, int) else seen

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Enter the GPU's context, for calls that must not spoil a capture that this or another thread has begun."""
        _checked(driver.cuCtxPushCurrent(self.context))
        mode = _checked(driver.cuThreadExchangeStreamCaptureMode(_RELAXED))
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def wait(self, stream: int) -> None:
        with self.current():
            _checked(driver.cuStreamSynchronize(stream))

    def prepare(self, program: Program) -> dict[Build, "_Loaded"]:
        """Load and return all of a program's kernels. Any that must be built are built side by side."""
        kernels = {build: self._kernels.get(build) for build in program.builds(self.card)}
        found = builders.cubins(build for build, kernel in kernels.items() if not kernel)
        with self.current():
            if len(self._kernels) + len(found) > _MOST_KERNELS:
                self._kernels, self._by_packing = {}, {}
            while found and self.unused_modules:  # only beside a load, as either may wait for the device
                driver.cuModuleUnload(self.unused_modules.pop())
            loaded = {build: kernel or _Loaded(self, build, found[build]) for build, kernel in kernels.items()}
        self._kernels |= loaded
        return loaded

    def load(self, program: Program) -> list[Step]:
        steps = program.loaded[self.number] = [self._step(program, step) for step in program.steps]
        return steps

    def _step(self, program: Program, step: Launch | Packed | Matmul | Clear | Fork) -> Step:
        if isinstance(step, Packed):
            return self._launcher(program, step)
        if isinstance(step, Launch):
            return self._launcher(program, packed(step))
        if isinstance(step, Fork):
            branches = [[self._step(program, each) for each in branch] for branch in step.branches]
            return _Forked(branches)
        if isinstance(step, Clear):
            return _Clearer(step)
        with self._loading, self.current():
            return self._cublas.caller(step)

    def _launcher(self, program: Program, launch: Packed) -> Step:
        """Pack a launch's parameters once, so that a call only fills in addresses."""
        if not (kernel := self._by_packing.get(key := (launch.kernel, launch.packing))):
            build = Build(launch.kernel, launch.signature, self.card.architecture)
            kernel = self._by_packing[key] = self._kernels.get(build) or self.prepare(program)[build]
        return _Launcher(kernel, (kernel.function, *launch.shape), launch.packing, launch.packing.pack(launch.values))


class _Loaded:
    """Holds a kernel on a GPU. Its module is unloaded some time after this object is collected."""

    def __init__(self, gpu: Gpu, build: Build, content: bytes) -> None:
        (entry, cubin), kernel = content.split(b"\0", 1), build.kernel
        module = _checked(driver.cuModuleLoadData(cubin))
        weakref.finalize(self, gpu.unused_modules.append, module).atexit = False
        self.function = _checked(driver.cuModuleGetFunction(module, entry))
        if kernel.shared_bytes:
            # Ask for no more shared memory than the resident blocks need: the rest is L1.
            needed = kernel.bounds[1] * (kernel.shared_bytes + 1024)
            percent = min(math.ceil(100 * needed / gpu.card.shared_bytes), 100)
            names = "MAX_DYNAMIC_SHARED_SIZE_BYTES", "PREFERRED_SHARED_MEMORY_CARVEOUT"
            for name, value in zip(names, (kernel.shared_bytes, percent), strict=True):
                attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                _checked(driver.cuFuncSetAttribute(self.function, attribute, value))


class _Launcher(NamedTuple):
    """Holds a kernel's launch, which can be queued on a stream or added to a graph."""

    kernel: _Loaded
    shape: tuple[object, ...]  # the function, the grid, the block and the bytes of shared memory
    packing: Packing
    content: bytes  # of the parameters

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        words = self.packing.addressed(self.content, addresses)
        _checked(driver.cuLaunchKernel(*self.shape, stream, 0, words.buffer_info()[0]))

    def add_node(self, gpu: Gpu, graph: object, after: list[object], addresses: Sequence[int]) -> object:
        node, words = driver.CUDA_KERNEL_NODE_PARAMS(), self.packing.addressed(self.content, addresses)
        node.func, node.gridDimX, node.gridDimY, node.gridDimZ, *block, node.sharedMemBytes = self.shape
        node.blockDimX, node.blockDimY, node.blockDimZ = block
        node.extra = words.buffer_info()[0]
        return _checked(driver.cuGraphAddKernelNode(graph, after, len(after), node))


class _Clearer(NamedTuple):
    """Holds a `Clear`, which can be queued on a stream or added to a graph."""

    step: Clear

    def _address(self, addresses: Sequence[int]) -> int:
        return addresses[self.step.start.buffer] + self.step.start.offset_bytes

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        _checked(driver.cuMemsetD8Async(self._address(addresses), 0, self.step.nbytes, stream))

    def add_node(self, gpu: Gpu, graph: object, after: list[object], addresses: Sequence[int]) -> object:
        node = driver.CUDA_MEMSET_NODE_PARAMS()
        node.dst, node.elementSize, node.width, node.height = self._address(addresses), 1, self.step.nbytes, 1
        return _checked(driver.cuGraphAddMemsetNode(graph, after, len(after), node, gpu.context))


class _Executable:
    """Takes over a `graph`, and launches it as a `Step` on the addresses that it was made with."""

    def __init__(self, gpu: Gpu, graph: object, steps: list[Step]) -> None:
        self._steps = steps  # which keep their kernels loaded
        try:
            self._handle = _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        _destroy_with(self, gpu, driver.cuGraphExecDestroy, self._handle)

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        _checked(driver.cuGraphLaunch(self._handle, stream))


def _in_graphs(steps: list[Step], gpu: Gpu, addresses: Sequence[int]) -> list[Step]:
    """Join each long run of our own steps into a graph. cuBLAS's products only have their addresses filled in.

    The graphs are built node by node. Capturing a stream would break any other thread that waits for the device.
    """
    joined: list[Step] = []
    for is_ours, group in itertools.groupby(steps, lambda step: isinstance(step, _Launcher | _Clearer)):
        if len(run := list(group)) < _LEAST_GRAPHED or not is_ours:
            joined += [step.at(addresses) if hasattr(step, "at") else step for step in run]
            continue
        with gpu.current():
            graph, after = _checked(driver.cuGraphCreate(0)), list[object]()
            for step in cast(list[_Launcher | _Clearer], run):
                after = [step.add_node(gpu, graph, after, addresses)]
            joined.append(_Executable(gpu, graph, run))
    return joined


@contextlib.contextmanager
def _new_stream() -> Iterator[int]:
    stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        yield int(stream)
    finally:
        driver.cuStreamDestroy(stream)


class _Forked(NamedTuple):
    """Runs branches side by side during a capture. Outside one, ordering streams would cost more than it saves."""

    branches: list[list[Step]]

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        with contextlib.ExitStack() as stack:
            capturing = _checked(driver.cuStreamIsCapturing(stream))
            others = [stack.enter_context(_new_stream()) for _ in self.branches[1:]] if capturing else []
            for other in others:
                _order(stream, other)
            streams = itertools.chain([stream], others or itertools.repeat(stream))
            for branch, own in zip(self.branches, streams, strict=False):
                for step in branch:
                    step(addresses, own)
            for other in others:
                _order(other, stream)


def _kernels_of(steps: Iterable[Step]) -> Iterator[_Loaded]:
    for step in steps:
        if isinstance(step, _Forked):
            yield from _kernels_of(itertools.chain(*step.branches))
        elif isinstance(step, _Launcher):
            yield step.kernel


class Graph:
    """Runs a whole program on fixed addresses as one launch, for a caller who has asked for it to be captured."""

    def __init__(self, gpu: Gpu, program: Program, addresses: Sequence[int]) -> None:
        self._gpu, steps = gpu, program.loaded.get(gpu.number) or gpu.load(program)
        with gpu.current(), _new_stream() as stream:
            _checked(driver.cuStreamBeginCapture(stream, _RELAXED))
            try:
                for step in steps:
                    step(addresses, stream)
            finally:
                reply = driver.cuStreamEndCapture(stream)
            self._executable = _Executable(gpu, _checked(reply), steps)
            self._used = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _destroy_with(self, gpu, driver.cuEventDestroy, self._used)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def turn(self, stream: int) -> Iterator[Callable[[], None]]:
        """Lock the graph's buffers against other threads and streams, and yield the function that launches it."""
        with self._lock, self._gpu.current():
            _checked(driver.cuStreamWaitEvent(stream, self._used, 0))
            try:
                yield functools.partial(self._executable, (), stream)
            finally:
                driver.cuEventRecord(self._used, stream)


def _destroy_with(owner: object, gpu: Gpu, destroy: Callable[[object], object], handle: object) -> None:
    """Destroy a handle of the driver's when its `owner` is collected, which may be in the middle of a capture."""

    def finalize(process: int) -> None:
        if os.getpid() == process:  # a forked child, such as a data loader's, has no CUDA
            with gpu.current():
                destroy(handle)

    weakref.finalize(owner, finalize, os.getpid()).atexit = False


def _order(earlier: int, later: int) -> None:
    """Make one stream wait for what is queued on another, without blocking the host."""
    event = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        _checked(driver.cuEventRecord(event, earlier))
        _checked(driver.cuStreamWaitEvent(later, event, 0))
    finally:
        driver.cuEventDestroy(event)
