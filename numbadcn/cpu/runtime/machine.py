"""This processor, and LLVM's back end for it: from a module to an object file, and from that to an address.

Calls must be `sheltered`.
"""

from typing import Any

from llvmlite import binding
from numba import config
from numba.core import codegen

PROCESSOR = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_BYTES = 64 if "+avx512f" in FEATURES.split(",") else 32 if "+avx" in FEATURES.split(",") else 16
TRIPLE = binding.get_process_triple()
ENTRY = "entry"  # the one function that a module exports

_engines: list[Any] = []  # each keeps its code alive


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


def load(code: bytes) -> int:
    """The address of an object file's ENTRY."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(ENTRY)
