"""Builds a kernel into a cubin, with or without a GPU."""

import re
from types import SimpleNamespace
from typing import Any, NamedTuple

from numbadcn.cuda.runtime.program import Kernel, View


class Built(NamedTuple):
    entry: str
    cubin: bytes
    log: str  # the assembler's report of registers, stack and spills
    ptx: str  # if it was asked for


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


def build(kernel: Kernel, signature: Any, architecture: str, with_ptx: bool = False) -> Built:
    """Compile and link `kernel` for arguments whose `type_tree` is `signature`.

    The linker gets LTO-IR. It would assemble PTX as relocatable code, in which a division, and before sm_90 a
    shuffle, is a call that spills registers.
    """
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
        options = {"device": False, "abi": "numba", "cc": capability, "launch_bounds": kernel.bounds}
        code, _ = cuda.compile(function, arguments, output="ltoir", **options)

    def link(kind: str, **options: Any) -> tuple[bytes, str]:
        settings = LinkerOptions(arch=architecture, link_time_optimization=True, no_cache=True, **options)
        linker = Linker(ObjectCode.from_ltoir(code), options=settings)
        return bytes(linker.link(kind).code), linker.get_info_log()

    cubin, log = link("cubin", ptxas_options=["-v"])
    ptx = link("ptx", ptx=True)[0].decode() if with_ptx else ""
    return Built(re.findall(r"entry function '(\w+)'", log)[0], cubin, log, ptx)
