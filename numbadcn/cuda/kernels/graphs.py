"""Turns a traced graph into a function that kernels can call.

Numba's analysis of a function takes time in the square of its length, and a rule's slope can have a thousand steps.
So each step goes straight to Numba's implementation of its operation. The emulator runs the same steps as Python.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

from numba import int64, types, uint32, uint64
from numba.cuda.extending import intrinsic

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.sampling.graph import BOOL, INT32, INT64, MATH, REAL, Graph, Step, Tree, leaves, tree_map
from numbadcn.sampling.source import as_python

_WRAPPING = "add", "sub", "mul", "neg"  # on whole numbers, as NumPy's do; Numba's may assume that none overflows
_ONE = Step("constant", (1.0,), REAL)
_INSTRUCTIONS = {name: getattr(ptx, name) for name in ("floor_divide", "exponent", "power_of_two")}
_BY_TYPE = {"fma": elements.fma, "round": elements.round_to_even}  # each gives the instruction for a type of reals


@device
def _floor_divide_widely(number: Value, divisor: Value) -> Value:
    """Divide int64 values as NumPy does. Numba's own quotient of the least number by -1 is 0, where NumPy's wraps."""
    return number // divisor if (divisor > 0) | (divisor < -1) else int64(uint64(number) * uint64(divisor))


_NOT_OPERATORS = {
    **{name: getattr(math, name) for name in MATH},
    **_INSTRUCTIONS,
    "abs": abs,
    "invert": operator.not_,
    "floordiv": _floor_divide_widely,
    "is_below": is_below,
}


class _Emitter:
    """Emits a graph's steps. A value is a list [LLVM value, Numba type], as a graph would take a tuple apart."""

    def __init__(self, context: Any, builder: Any, kinds: dict[str, Any]) -> None:
        self._context, self._builder, self._kinds = context, builder, kinds
        self._implementation = functools.cache(self._implementation_of)

    def _implementation_of(self, function: Any, *kinds: Any) -> tuple[Any, Any]:
        typing = self._context.typing_context
        typed = typing.resolve_value_type(function)
        signature = typing.resolve_function_type(typed, kinds, {})
        return self._context.get_function(typed, signature), signature

    def _cast(self, value: Any, kind: Any) -> Any:
        return [self._context.cast(self._builder, *value, kind), kind]

    def _call(self, function: Any, *operands: Any) -> Any:
        values, kinds = zip(*operands, strict=True)
        emit, signature = self._implementation(function, *kinds)
        if isinstance(signature.args[0], types.StarArgTuple | types.StarArgUniTuple):  # an instruction
            arguments = [self._context.make_tuple(self._builder, signature.args[0], values)]
        else:
            arguments = [self._cast(*pair)[0] for pair in zip(operands, signature.args, strict=True)]
        return emit(self._builder, arguments), signature.return_type

    def arguments(self, value: Any, kinds: Tree) -> Iterator[Any]:
        """Yield each number in an argument, where a local array may stand for a tuple."""
        if not isinstance(kinds, tuple):
            yield self._cast(value, self._kinds[kinds])
            return
        for index, member in enumerate(kinds):
            if isinstance(value[1], types.Array):
                found = self._call(operator.getitem, value, (self._context.get_constant(types.intp, index), types.intp))
            else:
                found = self._builder.extract_value(value[0], index), value[1][index]
            yield from self.arguments(found, member)

    def step(self, step: Step, *operands: Any) -> Any:
        name, kind = step.operation, self._kinds[step.kind]
        if name == "constant":
            return [self._context.get_constant(kind, step.operands[0]), kind]
        if name == "where":
            return [self._builder.select(*(value for value, _ in operands)), kind]
        if name == "cast":
            return self._cast(operands[0], kind)
        if name in _WRAPPING and step.kind in (INT32, INT64):
            return [getattr(self._builder, name)(*(self._cast(each, kind)[0] for each in operands)), kind]
        if name in _BY_TYPE:
            return self._call(_BY_TYPE[name](kind.name), *operands)
        name = "floor_divide" if (name, step.kind) == ("floordiv", INT32) else name
        return self._cast(self._call(_NOT_OPERATORS.get(name) or getattr(operator, name), *operands), kind)

    def quick_step(self, graph: Graph, step: Step, *operands: Any) -> Any:
        """Emit a step of a `graph`, with the special function unit's float32 exponential and reciprocal."""
        if step.operation == "exp":
            return list(self._call(ptx.quick_exp, *operands))
        if step.operation == "truediv" and graph.steps[step.operands[0]] == _ONE:
            return list(self._call(ptx.quick_reciprocal, operands[1]))
        return self.step(step, *operands)

    def result(self, values: Iterator[Any], kind: Any) -> Any:
        if not isinstance(kind, types.BaseTuple):
            return next(values)
        return self._context.make_tuple(self._builder, kind, [self.result(values, member) for member in kind])


def _numba_type(tree: Tree) -> Any:
    return types.BaseTuple.from_types(list(map(_numba_type, tree)), type(tree)) if isinstance(tree, tuple) else tree


def as_device_function(graph: Graph, real: str, is_quick: bool = False) -> Function:
    """Return `graph` as a device function of scalars and tuples of them, whose reals have the type named `real`.

    One that `is_quick` may be off in the last bits of float32.
    """
    kinds = {BOOL: types.boolean, INT32: types.int32, INT64: types.int64, REAL: getattr(types, real)}
    returned = _numba_type(tree_map(lambda number: kinds[graph.steps[number].kind], graph.result))

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        emitter = _Emitter(context, builder, kinds)
        step = functools.partial(emitter.quick_step, graph) if is_quick and real == "float32" else emitter.step
        found = graph.interpret(step, *emitter.arguments((packed[0], signature.args[0]), graph.arguments))
        return emitter.result((value for value, _ in leaves(found)), returned)

    @intrinsic
    def traced(typing_context: Any, *arguments: Any) -> Any:
        return returned(types.StarArgTuple.from_types([types.unliteral(kind) for kind in arguments])), emit

    typed = {name: instruction_for(real) for name, instruction_for in _BY_TYPE.items()}
    traced.py_func = as_python(graph, kinds | _INSTRUCTIONS | typed | {"uint32": uint32})  # to emulate
    return traced
