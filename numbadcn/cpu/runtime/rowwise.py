"""Compiles an expression graph into a loop over the pixels of a tile, in vector instructions.

It takes tens of milliseconds, and kernels call the result by its address. So they do not depend on the sampling rule.
"""

import functools
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from numbadcn.core.waiting import sheltered
from numbadcn.cpu.runtime import machine
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.vectors import TILE, Emitter, emit_call
from numbadcn.sampling.elementary import SERIES, with_series
from numbadcn.sampling.graph import BOOL, INT32, INT64, MATH, REAL, Graph, Step, leaves

LANES = VECTOR_BYTES // 4  # the pixels in hand at once, whatever their type
_WORD = ir.IntType(64)
_INSTRUCTIONS = {  # for reals, and for the other kinds
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", None),
    "neg": ("fneg", "neg"),
    "and_": (None, "and_"),
    "or_": (None, "or_"),
    "invert": (None, "not_"),
    "where": ("select", "select"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTRINSICS = {**dict(zip(MATH, MATH, strict=True)), "abs": "fabs", "pow": "pow", "fma": "fma", "round": "rint"}


class Steps:
    """Emits a graph's steps on vectors."""

    def __init__(self, builder: ir.IRBuilder, real: Any) -> None:
        self._builder, self._real = builder, real
        self.scalars = {BOOL: ir.IntType(1), INT32: ir.IntType(32), INT64: _WORD, REAL: real}

    def vectors(self, kind: str) -> Emitter:
        return Emitter(self._builder, self.scalars[kind], LANES)

    def cast(self, value: Any, kind: str) -> Any:
        builder, source, target = self._builder, value.type.element, self.vectors(kind).vector
        if source == target.element:
            return value
        if kind == BOOL:
            return self._compare("!=", value, value.type(None))
        if source == self._real:
            return builder.fptosi(value, target)
        if source.width == 1:
            return (builder.uitofp if kind == REAL else builder.zext)(value, target)
        if kind == REAL:
            return builder.sitofp(value, target)
        return (builder.sext if source.width < target.element.width else builder.trunc)(value, target)

    def _compare(self, sign: str, a: Any, b: Any) -> Any:
        if a.type.element != self._real:
            return self._builder.icmp_signed(sign, a, b)
        return (self._builder.fcmp_unordered if sign == "!=" else self._builder.fcmp_ordered)(sign, a, b)

    def _floor_divide(self, a: Any, b: Any) -> Any:
        """Floor-divide int32 in float64, which has vector instructions, is exact for them, and cannot trap."""
        builder, doubles = self._builder, ir.VectorType(ir.DoubleType(), LANES)
        quotient = builder.fdiv(builder.sitofp(a, doubles), builder.sitofp(b, doubles))
        whole = emit_call(builder, f"llvm.floor.v{LANES}f64", doubles, quotient)
        whole = builder.select(self._compare("==", b, b.type(None)), doubles(None), whole)
        return builder.trunc(builder.fptosi(whole, self.vectors(INT64).vector), a.type)

    def _floor_divide_widely(self, a: Any, b: Any) -> Any:
        """Floor-divide int64. Dividing by 0 or by -1 could trap, and there the quotient is `a * b`."""
        builder, zero, one = self._builder, a.type(None), a.type([1] * LANES)
        traps = builder.icmp_unsigned("<=", builder.add(b, one), one)
        divisor = builder.select(traps, one, b)
        rest = builder.srem(a, divisor)
        is_over = builder.and_(self._compare("!=", rest, zero), self._compare("<", builder.xor(rest, divisor), zero))
        return builder.select(
            traps, builder.mul(a, b), builder.sub(builder.sdiv(a, divisor), self.cast(is_over, INT64))
        )

    def __call__(self, step: Step, *operands: Any) -> Any:
        builder, name, v = self._builder, step.operation, self.vectors(step.kind)
        if name == "constant":
            return v.vector([v.scalar(step.operands[0])] * LANES)
        if name == "cast":
            return self.cast(operands[0], step.kind)
        if name in _COMPARISONS:
            return self._compare(_COMPARISONS[name], *operands)
        if name == "is_below":
            return builder.icmp_unsigned("<", *operands)
        if name == "floordiv":
            return (self._floor_divide if step.kind == INT32 else self._floor_divide_widely)(*operands)
        if name in ("exponent", "power_of_two"):  # of float32, by its bits
            words = self.vectors(INT32).vector
            shift, bias = words([23] * LANES), words([127] * LANES)
            if name == "exponent":
                return self.cast(builder.sub(builder.lshr(builder.bitcast(operands[0], words), shift), bias), REAL)
            return builder.bitcast(builder.shl(builder.add(self.cast(operands[0], INT32), bias), shift), v.vector)
        if name in _INSTRUCTIONS:
            return getattr(builder, str(_INSTRUCTIONS[name][step.kind != REAL]))(*operands)
        if step.kind != REAL:
            return emit_call(builder, f"llvm.abs.v{LANES}i{v.scalar.width}", v.vector, *operands, cgutils.false_bit)
        return emit_call(builder, f"llvm.{_INTRINSICS[name]}.v{LANES}f{8 * v.item_bytes}", v.vector, *operands)


def entry_function(parameters: list[ir.Type]) -> ir.IRBuilder:
    """Return a builder at the start of a new module's one function, which takes these `parameters`."""
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), machine.ENTRY)
    set.add(function.attributes, f'"min-legal-vector-width"="{8 * VECTOR_BYTES}"')  # unknown to llvmlite
    return ir.IRBuilder(function.append_basic_block())


def compile_module(module: ir.Module, optimise: bool) -> machine.Code:
    """Return the code of a module that `entry_function` began."""
    text = str(module)
    return sheltered(lambda: machine.load_while_held(machine.object_code(binding.parse_assembly(text), optimise)))


def in_precision(graph: Graph, item_bytes: int) -> tuple[Graph, ir.Type]:
    """Return a graph as it is compiled for reals of `item_bytes`, and the type of those."""
    return (graph, ir.DoubleType()) if item_bytes == 8 else (with_series(graph, SERIES), ir.FloatType())


def _module(graph: Graph, real: Any) -> ir.Module:
    uniform_kinds, *row_kinds = graph.arguments
    scalars = [real if kind == REAL else _WORD for kind in leaves(uniform_kinds)]
    addresses = [_WORD] * (len(row_kinds) + len(graph.result))
    builder = entry_function([*scalars, *addresses, _WORD])
    steps, parameters = Steps(builder, real), iter(builder.function.args)

    def splat(kind: str, value: Any) -> Any:
        return steps.cast(Emitter(builder, value.type, LANES).splat(value), kind)

    def element(kind: str, address: Any, row: int, pixel: Any) -> tuple[Emitter, Any]:
        v = steps.vectors(INT32 if kind == BOOL else kind)
        return v, v.at(address, builder.mul(builder.add(pixel, _WORD(row * TILE)), _WORD(v.item_bytes)))

    uniforms = list(map(splat, leaves(uniform_kinds), parameters))
    with cgutils.for_range_slice(builder, _WORD(0), builder.function.args[-1], _WORD(LANES)) as (pixel, _):
        loaded = []
        for kinds, address in zip(row_kinds, parameters, strict=False):
            for row, kind in enumerate(leaves(kinds)):
                v, place = element(kind, address, row, pixel)
                loaded.append(steps.cast(v.load(place), kind))
        results = graph.interpret(steps, *uniforms, *loaded)
        for numbers, values, address in zip(graph.result, results, parameters, strict=False):
            for row, (number, value) in enumerate(zip(leaves(numbers), leaves(values), strict=True)):
                kind = graph.steps[number].kind
                v, place = element(kind, address, row, pixel)
                v.store(steps.cast(value, INT32 if kind == BOOL else kind), place)
    builder.ret_void()
    return builder.module


@functools.lru_cache(maxsize=16)
def compile_rowwise(graph: Graph, item_bytes: int) -> machine.Code:
    """Compile a graph to `f(*uniforms, *arguments, *results, pixels)`, for `vectors.call`. Reals have `item_bytes`.

    The graph's first argument has the values that all pixels share, and is passed as int64 and reals. Each other
    argument, and each member of the result, is passed as an address: there, each of its values has a row of TILE.
    A bool takes 32 bits. Rows are read and written in whole vectors, past the last pixel too.
    """
    return compile_module(_module(*in_precision(graph, item_bytes)), optimise=False)
