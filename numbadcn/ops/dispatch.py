"""What every operation does around its own checks: take in arrays, pick a backend, hand back the result."""

import functools
import importlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

from numbadcn._arrays import Array, Library, gpu_library_for, library_of
from numbadcn._arrays.base import GpuLibrary, check_real
from numbadcn._arrays.table import Table
from numbadcn._problem import ITEM_BYTES, Spec
from numbadcn._settings import BACKENDS, get_backend, one_of

PATHS = (None, "fused", "staged", "direct", "explicit", "mma", "wgmma")
_OPTIONAL = ("bias", "mask")


@dataclass(frozen=True)
class Route:
    """How a call would run. The fields after `backend` are `None` off the GPU."""

    backend: str
    path: str | None = None  # "fused", "staged", "direct" or "explicit"; a layer's are joined by "+"
    instruction: str | None = None  # "wgmma" or "mma", on the fused path
    scratch_bytes: int | None = None  # device memory beyond the result, re-laid operands included


_explaining = ContextVar("numbadcn_explaining", default=False)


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


def cuda_available() -> bool:
    """Whether there is a supported GPU, and numba-cuda to compile for it."""
    try:
        _module("cuda", "driver").gpu(0)
    except RuntimeError:
        return False
    return True


@functools.cache
def _module(backend: str, name: str) -> ModuleType:
    return importlib.import_module(f"numbadcn.{backend}.{name}")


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
    problem = check(specs, *options)
    library, device = libraries[0], specs[0].device
    backend = get_backend() if backend is None else one_of("backend", backend, BACKENDS)
    backend = backend or ("cpu" if device is None else "cuda")
    if path is not None and one_of("path", path, PATHS) and backend != "cuda":
        raise ValueError(f"path is {path!r} on backend {backend!r}; expected None, or backend 'cuda'")
    if backend == "cuda" and device is not None:
        return _run_on_gpu(family, problem, arrays, libraries, specs, path, tables)
    if backend != "cuda" and _explaining.get():
        return Route(backend)

    hosted = [owner and owner.to_numpy(array) for owner, array in zip(libraries, arrays, strict=True)]
    if backend != "cuda":
        output = problem.output.empty()
        if output.size:
            _module(backend, family).run(problem, output, *hosted, *(table.host for table in tables))
        return library.from_numpy(output, device)

    _module("cuda", "driver").gpu(0)  # says what to install, before any library is asked for a GPU
    carrier = cast(GpuLibrary, gpu_library_for(library))
    there = [None if array is None else carrier.from_numpy(array, carrier.current_device()) for array in hosted]
    result = _run_on_gpu(family, problem, *take_in(dict(zip(operands, there, strict=True))), path, tables)
    return result if _explaining.get() else library.from_numpy(carrier.to_numpy(result), None)


def _run_on_gpu(
    family: str,
    problem: Any,
    arrays: list[Array],
    libraries: list[Any],
    specs: tuple[Any, ...],
    path: str | None,
    tables: tuple[Table, ...],
) -> Array:
    library, device = libraries[0], specs[0].device
    gpu = _module("cuda", "driver").gpu(device)
    program = _module("cuda", family).plan(problem, specs, gpu.card, path)
    if _explaining.get():
        return Route("cuda", program.path, program.instruction, program.scratch_bytes)
    result, scratch, _owner = library.allocate(arrays[0], problem.output, program.scratch_bytes)
    if program.steps:
        addresses, streams = [library.address(result), scratch], [library.stream(arrays[0], device)]
        for owner, array in zip(libraries, arrays, strict=True):
            addresses.append(owner.address(array) if owner else 0)
            if owner and (owner is not library or owner.arrays_own_streams):
                streams.append(owner.stream(array, device))
        for table in tables:
            addresses.append(table.address(library, device))
        if program.residents:
            addresses += _module("cuda", "residents").addresses(program, gpu, library, arrays[0])
        gpu.run(program, addresses, streams)
    return result
