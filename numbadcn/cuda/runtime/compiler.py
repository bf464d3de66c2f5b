"""Builds kernels into cubins, with or without a GPU, and keeps them on disk by content."""

import contextlib
import functools
import importlib.metadata
import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from numbadcn._cache import cached
from numbadcn._sources import PACKAGE, source_digest
from numbadcn.cuda.runtime.program import Kernel, View


class Build(NamedTuple):
    entry: str
    cubin: bytes
    ptx: str
    log: str  # the assembler's report of registers, stack and spills


def _numba_type(tree: Any) -> Any:
    from numba import types
    from numba.cuda.types import float16

    if isinstance(tree, str):
        return getattr(types, tree)
    kind, members = tree
    if kind is View:
        element = {"float16": float16, "bfloat16": types.uint16}.get(members[0]) or getattr(types, members[0])
        return types.Array(element, members[1], "A")
    return types.BaseTuple.from_types([_numba_type(member) for member in members], kind)


def build(kernel: Kernel, signature: Any, architecture: str) -> Build:
    """Compile and link `kernel` for arguments whose `type_tree` is `signature`."""
    from unittest import mock

    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import cuda
    from numba.cuda import compiler, dispatcher

    number = int(architecture.strip("sm_a"))
    capability = (*divmod(number, 10), *"a" * architecture.endswith("a"))
    function, arguments = kernel.source(), tuple(_numba_type(signature))
    # For a device function numba-cuda asks the driver for the card, even when it has been told.
    card = SimpleNamespace(compute_capability=capability[:2])
    with compiler.global_compiler_lock, mock.patch.object(dispatcher, "get_current_device", lambda: card):
        function = getattr(function, "py_func", function)
        ptx, _ = cuda.compile_ptx(function, arguments, cc=capability, launch_bounds=kernel.bounds)
    options = LinkerOptions(arch=architecture, verbose=True, ptxas_options=["-v"], no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    cubin = bytes(linker.link("cubin").code)
    return Build(re.findall(r"\.entry (\w+)", ptx)[0], cubin, ptx, linker.get_info_log())


@functools.cache
def _toolchain() -> str:
    """The kernels' sources, and the versions of everything that compiles them."""
    found = [source_digest([Path(__file__), *PACKAGE.glob("cuda/kernels/**/*.py")]), os.environ.get("CUDA_HOME", "")]
    packages = "numba numba-cuda llvmlite nvidia-nvvm nvidia-nvjitlink nvidia-cuda-nvcc-cu12 nvidia-nvjitlink-cu12"
    for package in packages.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return repr(found)


def cached_cubin(kernel: Kernel, signature: Any, architecture: str) -> tuple[str, bytes]:
    """The entry's name and the cubin."""

    def content() -> bytes:
        built = build(kernel, signature, architecture)
        return built.entry.encode() + b"\0" + built.cubin

    key = _toolchain(), kernel, signature
    entry, cubin = cached("cuda", f"{kernel.name}-{architecture}", key, content).split(b"\0", 1)
    return entry.decode(), cubin
