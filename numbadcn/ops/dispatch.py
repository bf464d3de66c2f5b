"""What every operation does around its own checks: take in arrays, pick a backend, hand back the result."""

import contextlib
import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, cast

from numbadcn._arrays import Array, Library, gpu_library_for, library_of
from numbadcn._arrays.base import GpuLibrary, check_real
from numbadcn._arrays.table import Table
from numbadcn._problem import ITEM_BYTES, Backward, Operands, Predicted, Spec
from numbadcn._settings import BACKENDS, get_backend, get_num_threads, one_of
from numbadcn._waiting import imported

PATHS = (None, "fused", "staged", "direct", "explicit", "mma", "wgmma")
_PLANNING = ("cuda", "emulator")  # the backends that have paths
_OPTIONAL = ("bias", "mask", "output", "predictor's bias")


@dataclass(frozen=True)
class Route:
    """How a call would run. The fields after `backend` are `None` except on the GPU and its emulator."""

    backend: str
    path: str | None = None  # "fused", "staged", "direct" or "explicit"; several are joined by "+"
    instruction: str | None = None  # "wgmma" or "mma", on the fused path
    scratch_bytes: int | None = None  # device memory beyond the result, repacked operands included


def joined_route(routes: Sequence[Route]) -> Route:
    """Of calls that run one after another."""
    if routes[0].backend not in _PLANNING:
        return routes[0]
    paths = "+".join(sorted({str(route.path) for route in routes}))
    instruction = next((route.instruction for route in routes if route.instruction), None)
    return Route(routes[0].backend, paths, instruction, max(route.scratch_bytes or 0 for route in routes))


class GpuCall(NamedTuple):
    """A planned call, which can be repeated on other arrays of the same specs."""

    gpu: Any
    program: Any
    library: GpuLibrary
    outputs: Spec | Operands

    def run(self, like: Array, inputs: list[int], streams: list[int], result: Any = None) -> Any:
        """On the operands and tables at the addresses `inputs`. The result is allocated beside `like`, if not given."""
        gpu, program, library, outputs = self
        result = _allocate(library, like, outputs) if result is None else result
        if program.steps:
            scratch, _owner = library.scratch(like, program.scratch_bytes)
            if isinstance(result, Operands):
                kept_at = scratch + program.scratch_bytes - program.kept_bytes
                addresses = [kept_at, scratch, *inputs, *_each(library.address, result)]
            else:
                addresses = [library.address(result), scratch, *inputs]
            if program.residents:
                addresses += _module("cuda.runtime", "residents").addresses(program, gpu, library, like)
            gpu.run(program, addresses, streams)
        return result


class WatchedCall(NamedTuple):
    call: GpuCall
    inputs: list[Array]  # the operands, then the tables
    result: Any


_explaining = ContextVar("numbadcn_explaining", default=False)
_building_ahead = ContextVar("numbadcn_building_ahead", default=False)
_gpu_calls: ContextVar[list[WatchedCall] | None] = ContextVar("numbadcn_gpu_calls", default=None)


@contextlib.contextmanager
def watching_gpu_calls() -> Iterator[list[WatchedCall]]:
    """Lists the programs that are run on a GPU."""
    calls: list[WatchedCall] = []
    token = _gpu_calls.set(calls)
    try:
        yield calls
    finally:
        _gpu_calls.reset(token)


def explain(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Route:
    """Check a call and say how it would run, without compiling or running it.

    >>> explain(deform_conv2d, image, offset, weight, padding=1).path
    'fused'
    """
    if not getattr(operation, "__module__", "").startswith(("numbadcn.ops.", "numbadcn.layers.", "numbadcn.models.")):
        raise TypeError(f"operation is {operation!r}; expected one of numbadcn's, such as nd.deform_conv2d or a layer")
    token = _explaining.set(True)
    try:
        return operation(*args, **kwargs)
    finally:
        _explaining.reset(token)


def build_ahead(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Start building the GPU kernels of a call, without waiting for them or running it."""
    context = copy_context()
    context.run(_building_ahead.set, True)
    context.run(explain, operation, *args, **kwargs)


def cuda_available() -> bool:
    """Whether there is a supported GPU, and a compiler that works for it. The first time, that takes a few seconds."""
    try:
        card = _module("cuda.runtime", "driver").gpu(0).card
        _module("cuda.runtime", "builders").check_compiler(card.architecture)
    except RuntimeError:
        return False
    return True


def describe_backend(backend: str | None = None) -> str:
    """A line about `backend` and the device that it runs on. By default, the one that host arrays would now use."""
    name = chosen_backend(backend, None)
    if name == "cuda":
        card = _module("cuda.runtime", "driver").gpu(0).card
        return f"backend cuda, on a GPU of {card.architecture} with {card.multiprocessors} multiprocessors"
    threads = get_num_threads() if name == "cpu" else 1
    return f"backend {name}, on {threads} thread(s) of the CPU ({_module('cpu.runtime', 'machine').PROCESSOR})"


@functools.cache
def _module(backend: str, name: str) -> ModuleType:
    return imported(f"numbadcn.{backend}.{name}")


def _place(spec: Spec) -> str:
    return "the host" if spec.device is None else f"GPU {spec.device}"


def take_in(operands: dict[str, Array]) -> tuple[list[Array], list[Any], tuple[Any, ...]]:
    """Float arrays, their libraries and their specs; `None` in each for an operand left out."""
    arrays: list[Array] = []
    libraries: list[Library | None] = []
    specs: list[Any] = []
    for name, array in operands.items():
        library = spec = None
        if array is not None or name not in _OPTIONAL:
            library = library_of(name, array)
            spec = library.describe(name, array)
            if spec.dtype not in ITEM_BYTES:
                check_real(name, spec.dtype)
                array = library.cast(array, "float64" if specs and specs[0].dtype == "float64" else "float32")
                spec = library.describe(name, array)
            if specs and spec.device != specs[0].device:
                first = next(iter(operands))
                raise ValueError(f"{name} is on {_place(spec)}; expected it on {_place(specs[0])}, as {first} is")
        arrays.append(array)
        libraries.append(library)
        specs.append(spec)
    return arrays, libraries, tuple(specs)


def dispatch(
    family: str,
    check: Callable[..., Any],
    operands: dict[str, Array],
    options: tuple[Any, ...],
    backend: str | None,
    path: str | None = None,
    tables: tuple[Table, ...] = (),
) -> Array:
    """Run the problem `check(specs, *options)` in the module `family` of a backend.

    `operands` starts with the input, whose kind and place the result takes. The backend gets `tables` after them.
    """
    arrays, libraries, specs = take_in(operands)
    return execute(family, check(specs, *options), arrays, libraries, specs, backend, path, tables)


def chosen_backend(backend: str | None, device: int | None) -> str:
    backend = get_backend() if backend is None else one_of("backend", backend, BACKENDS)
    return backend or ("cpu" if device is None else "cuda")


def check_path(path: str | None, backend: str) -> None:
    if path is not None and one_of("path", path, PATHS) and backend not in _PLANNING:
        raise ValueError(f"path is {path!r} on backend {backend!r}; expected None, or backend 'cuda' or 'emulator'")


def _warn_of_lost_gradients() -> None:
    """It is for whoever called into the package, unless that was to get gradients by hand or to explain a call."""
    frames = list(
        itertools.takewhile(
            lambda frame: frame.f_globals.get("__name__", "").startswith("numbadcn"),
            (frame for frame, _ in traceback.walk_stack(sys._getframe())),
        )
    )
    name = frames[-1].f_code.co_name
    if not (name.endswith("_backward") or _explaining.get()):
        own, twin = (
            (f"numbadcn.{name}", f".{name}") if name in imported("numbadcn.torch").__all__ else ("this call", "")
        )
        advice = f"use numbadcn.torch{twin} to train, or else torch.no_grad() or .detach()"
        warnings.warn(f"a tensor that requires gradients gets none through {own}; {advice}", stacklevel=len(frames) + 1)


def execute(
    family: str,
    problem: Any,
    arrays: list[Array],
    libraries: list[Any],
    specs: tuple[Any, ...],
    backend: str | None,
    path: str | None = None,
    tables: tuple[Table, ...] = (),
) -> Any:
    """Run a checked problem on what `take_in` gave. One with `outputs` gives `Operands`, and any other an array."""
    library, device = libraries[0], specs[0].device
    backend = chosen_backend(backend, device)
    check_path(path, backend)
    if any([owner and owner.is_tracked(array) for owner, array in zip(libraries, arrays, strict=True)]):  # noqa: C419
        _warn_of_lost_gradients()
    if backend == "cuda" and device is not None:
        return _run_on_gpu(family, problem, arrays, libraries, specs, path, tables)
    if backend not in _PLANNING and _explaining.get():
        return Route(backend)

    hosted = [owner and owner.borrow(array) for owner, array in zip(libraries, arrays, strict=True)]
    if backend == "emulator":
        emulator = _module("cuda.emulator", "backend")
        program = _module("cuda.plans", family).plan(problem, tuple(map(emulator.spec_of, hosted)), emulator.CARD, path)
        if _explaining.get():
            return Route(backend, program.path, program.instruction, program.scratch_bytes)
    if backend != "cuda":
        several, given = isinstance(problem, Backward | Predicted), [*hosted, *(table.host for table in tables)]
        outputs, in_place = problem.outputs if several else problem.output, device is None
        owned = _each(library.new_on_host if in_place else Spec.empty, outputs)
        result = _each(library.borrow, owned) if in_place else owned
        if backend == "emulator":
            emulator.run(program, problem, result, given)
        elif several or result.size:
            _module(backend, family).run(problem, result, *given)
        return owned if in_place else _each(lambda array: library.from_numpy(array, device), result)

    _module("cuda.runtime", "driver").gpu(0)  # says what to install, before any library is asked for a GPU
    carrier = cast(GpuLibrary, gpu_library_for(library))
    there = [None if array is None else carrier.from_numpy(array, carrier.current_device()) for array in hosted]
    specs = tuple(None if array is None else carrier.describe("operand", array) for array in there)
    result = _run_on_gpu(family, problem, there, [spec and carrier for spec in specs], specs, path, tables)
    return (
        result if _explaining.get() else _each(lambda array: library.from_numpy(carrier.to_numpy(array), None), result)
    )


def _each(function: Callable[[Any], Any], result: Any) -> Any:
    if isinstance(result, Operands):
        return Operands(*[None if member is None else function(member) for member in result])
    return function(result)


def _allocate(library: GpuLibrary, like: Array, outputs: Spec | Operands) -> Any:
    return _each(functools.partial(library.empty, like), outputs)


def _run_on_gpu(
    family: str,
    problem: Any,
    arrays: list[Array],
    libraries: list[Any],
    specs: tuple[Any, ...],
    path: str | None,
    tables: tuple[Table, ...],
) -> Any:
    library, like, device = libraries[0], arrays[0], specs[0].device
    gpu = _module("cuda.runtime", "driver").gpu(device)
    plan = _module("cuda.plans", family).plan
    if _explaining.get():
        program = plan(problem, specs, gpu.card, path)
        if _building_ahead.get():
            _module("cuda.runtime", "builders").request(program.builds(gpu.card))
        return Route("cuda", program.path, program.instruction, program.scratch_bytes)
    outputs = problem.outputs if isinstance(problem, Backward | Predicted) else problem.output
    result = _allocate(library, like, outputs)  # first, as planning one that is far too large would take hours
    call = GpuCall(gpu, plan(problem, specs, gpu.card, path), library, outputs)
    inputs, streams = [], [library.stream(like, device)]
    if call.program.steps:
        for owner, array in zip(libraries, arrays, strict=True):
            inputs.append(owner.address(array) if owner else 0)
            if owner and (owner is not library or owner.arrays_own_streams):
                streams.append(owner.stream(array, device))
        inputs += [table.address(library, device) for table in tables]
    call.run(like, inputs, streams, result)
    if (calls := _gpu_calls.get()) is not None:
        calls.append(WatchedCall(call, [*arrays, *tables], result))
    return result
