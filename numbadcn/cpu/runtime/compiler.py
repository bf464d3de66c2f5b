"""Compiles a kernel, with the helpers that it calls, into one C function, and keeps that on disk.

Numba types each function and lowers it to LLVM IR. The IR is then linked, and optimised once. `njit` would optimise
a helper again in every caller, after generating its machine code: that takes twice as long, and is unsound, as
generating code rewrites addresses in place to offsets from null, which the optimiser takes to be unreachable.
"""

import functools
import gc
import inspect
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, codegen, compiler, cpu_options, registry, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.extending import intrinsic, lower_builtin, type_callable

from numbadcn.core.kernel_cache import Entry
from numbadcn.core.sources import source_digest
from numbadcn.core.waiting import sheltered
from numbadcn.cpu.runtime import machine

Function = TypeVar("Function", bound=Callable[..., Any])
_WORD = ir.IntType(64)


class _Unoptimised(codegen.JITCodeLibrary):
    """Collects one function's IR, and notes what it calls."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.inlines = True
        self.modules: list[Any] = []
        self.callees: dict[Any, None] = {}

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:  # on Intel processors LLVM would keep to half of AVX-512
            set.add(function.attributes, f'"prefer-vector-width"="{8 * machine.VECTOR_BYTES}"')  # unknown to llvmlite
            if not (self.inlines or function.is_declaration):
                function.attributes.add("noinline")
        self.modules.append(binding.parse_assembly(cgutils.normalize_ir_text(str(module))))

    def add_linking_library(self, library: Any) -> None:
        self.callees[library] = None


class _Pipeline(compiler.CompilerBase):
    """This pipeline has only the Numba passes that kernels need. The rest are for arrays, closures and exceptions."""

    def define_pipelines(self) -> list[Any]:
        passes = PassManager("kernel")
        for name in ("TranslateByteCode", "FixupArgs", "IRProcessing", "GenericRewrites", "ReconstructSSA"):
            passes.add_pass(getattr(untyped_passes, name))
        for name in ("NopythonTypeInference", "PreLowerStripPhis", "IRLegalization", "NativeLowering"):
            passes.add_pass(getattr(typed_passes, name))
        passes.add_pass(typed_passes.NoPythonBackend)
        passes.finalize()
        return [passes]


@functools.cache
def _lowered(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    flags, target = compiler.Flags(), registry.cpu_target
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    flags.fastmath = cpu_options.FastMathOptions(getattr(function, "fastmath", False))
    library = _Unoptimised(target.target_context.codegen(), function.__qualname__)
    library.inlines = getattr(function, "inlines", True)
    return compiler.compile_extra(
        target.typing_context, target.target_context, function, kinds, None, flags, {}, library, _Pipeline
    )


def _call(context: Any, builder: ir.IRBuilder, lowered: Any, values: Any) -> Any:
    context.add_linking_libs([lowered.library])
    return context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, values)[1]


def helper(function: Function, choose: Callable[..., Callable[..., Any]] | None = None) -> Function:
    """Let kernels call a function, or the one that `choose(*argument types)` gives in its place. It cannot raise."""

    def lowered(kinds: Any) -> Any:
        return _lowered(choose(*kinds) if choose else function, tuple(map(types.unliteral, kinds)))

    typer = functools.wraps(function)(lambda *kinds: lowered(kinds).signature)
    type_callable(function)(lambda context: typer)
    lower_builtin(function, types.VarArg(types.Any))(
        lambda context, builder, signature, values: _call(context, builder, lowered(signature.args), values)
    )
    return function


def reassociating(function: Function) -> Function:
    """Let LLVM reorder a helper's sums, and so take them in vectors."""
    function.fastmath = {"reassoc"}  # type: ignore[attr-defined]
    return function


def never_inlined(function: Function) -> Function:
    """Keep a helper with long loops out of line, so that it is not optimised again in each of its callers."""
    function.inlines = False  # type: ignore[attr-defined]
    return function


# A kernel's arguments are nested tuples of numbers. They are held in memory as words: an int64 or a float64 for each.


def _word_type(kind: Any) -> Any:
    return types.float64 if isinstance(kind, types.Float) else types.int64


def _numbers(kind: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yield the type of each number in a tuple, and the indices that lead to it."""
    if not isinstance(kind, types.BaseTuple):
        yield kind, path
        return
    for index, member in enumerate(kind):
        yield from _numbers(member, (*path, index))


def _word_at(context: Any, builder: ir.IRBuilder, words: Any, index: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(words, [_WORD(index)]), context.get_value_type(_word_type(kind)).as_pointer())


def holder(kinds: Any) -> Callable[[Any], bytes]:
    """Return a Python twin of `hold`, written out for these `kinds`, as walking tuples takes longer than many a job."""
    found = list(_numbers(kinds))
    layout = struct.Struct("".join("d" if _word_type(kind) == types.float64 else "q" for kind, _ in found))
    members = ", ".join("held" + "".join(f"[{index}]" for index in path) for _, path in found)
    return eval(f"lambda held: pack({members})", {"pack": layout.pack})


@intrinsic
def hold(typing_context: Any, kinds: Any) -> Any:
    """Return the address of a tuple's words, which last until the calling function returns."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        found = list(_numbers(kinds))
        words = cgutils.alloca_once(builder, _WORD, len(found))
        for index, (kind, path) in enumerate(found):
            word = context.cast(builder, builder.extract_value(values[0], list(path)), kind, _word_type(kind))
            builder.store(word, _word_at(context, builder, words, index, kind))
        return builder.ptrtoint(words, _WORD)

    return types.int64(kinds), emit


def _entry(function: Callable[..., Any], kinds: Any) -> _Unoptimised:
    context, free = registry.cpu_target.target_context, function.__code__.co_argcount - len(kinds)
    lowered = _lowered(function, (*kinds, *[types.int64] * free))
    library = _Unoptimised(context.codegen(), machine.ENTRY)
    module = library.create_ir_module(machine.ENTRY)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * (bool(kinds) + free)), machine.ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    words, held = builder.inttoptr(entry.args[0], _WORD.as_pointer()), context.get_constant_undef(kinds)
    with context.push_code_library(library):
        for index, (kind, path) in enumerate(_numbers(kinds)):
            word = builder.load(_word_at(context, builder, words, index, kind))
            held = builder.insert_value(held, context.cast(builder, word, _word_type(kind), kind), list(path))
        _call(context, builder, lowered, [*cgutils.unpack_tuple(builder, held), *entry.args[bool(kinds) :]])
    builder.ret_void()
    library.add_ir_module(module)
    return library


@global_compiler_lock
def _build(function: Callable[..., Any], kinds: Any) -> bytes:
    collects = gc.isenabled()
    gc.disable()  # with PyTorch's objects to go through, collecting would take a fifth of the time
    try:
        libraries = [_entry(function, kinds)]
    finally:
        if collects:
            gc.enable()
    module = libraries[0].modules.pop()
    for library in libraries:  # which grows
        ours = isinstance(library, _Unoptimised)
        libraries += [each for each in library.callees if each not in libraries] if ours else []
        for part in library.modules if ours else [library._get_module_for_linking()]:
            module.link_in(part, preserve=True)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != machine.ENTRY:
            symbol.linkage = "internal"
    return machine.object_code(module, optimise=True)


def compiled(function: Callable[..., None], kinds: Any = None) -> int:
    """Return the address of `function` in C. It takes int64s: where any tuple of `kinds` is held, and then the rest."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, and CPU kernels cannot run as Python; unset it, or use backend 'reference'"
        )
    kinds = kinds or types.Tuple(())
    records = [kind.instance_class for kind in kinds if isinstance(kind, types.BaseNamedTuple)]  # they choose samplers
    sources = source_digest(map(Path, [__file__, *map(inspect.getfile, [function, *records])]))
    tools = numba.__version__, llvmlite.__version__, machine.TRIPLE, machine.PROCESSOR, machine.FEATURES
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
    entry = Entry("cpu", name, (sources, tools, str(kinds)))
    code = entry.read() or sheltered(lambda: entry.read() or entry.write(_build(function, kinds)), entry.announcement())
    return sheltered(lambda: machine.load(code))
