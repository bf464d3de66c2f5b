"""Describes this processor, and has LLVM turn a module into an object file for it, and that into an address.

Calls must be `sheltered`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba import config
from numba.core import codegen

PROCESSOR = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_BYTES = 64 if "+avx512f" in FEATURES.split(",") else 32 if "+avx" in FEATURES.split(",") else 16
TRIPLE = binding.get_process_triple()
ENTRY = "entry"  # the one function that a module exports

_engines: list[binding.ExecutionEngine] = []  # each keeps its code alive
_unused: list[binding.ExecutionEngine] = []  # the next load closes them, as a finalizer is not sheltered


class Code(int):
    """A `Code` is the address of code that lasts as long as the object does, so callers must hold the object."""

    engine: binding.ExecutionEngine

    def __del__(self, retire: Callable[[binding.ExecutionEngine], None] = _unused.append) -> None:
        retire(self.engine)


def _target() -> Any:
    codegen.initialize_llvm()
    return binding.Target.from_triple(TRIPLE).create_target_machine(
        PROCESSOR, FEATURES, codemodel="jitdefault", jit=True
    )


def object_code(module: Any, optimise: bool) -> bytes:
    target = _target()
    if optimise:
        passes = binding.create_pass_builder(target, binding.create_pipeline_tuning_options(speed_level=2))
        passes.getModulePassManager().run(module, passes)
    return target.emit_object(module)


def _engine_of(code: bytes) -> binding.ExecutionEngine:
    while _unused:
        _unused.pop().close()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def load(code: bytes) -> int:
    """Return the address of an object file's ENTRY, which lasts as long as the process."""
    _engines.append(engine := _engine_of(code))
    return engine.get_function_address(ENTRY)


def load_while_held(code: bytes) -> Code:
    """Return the address of an object file's ENTRY, whose code is freed once nothing holds the result."""
    engine = _engine_of(code)
    address = Code(engine.get_function_address(ENTRY))
    address.engine = engine
    return address
