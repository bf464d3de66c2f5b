"""Writes a graph as source code: typed Python for the GPU's emulator, or JavaScript for the explorer."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from numbadcn.sampling.graph import BOOL, INT32, INT64, MATH, REAL, Graph, Step, Tree, leaves

_SHARED = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "truediv": "{} / {}", "pow": "{} ** {}", "neg": "-{}",
    "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}", "and_": "{} & {}", "or_": "{} | {}",
    "cast": "{}",
}  # fmt: skip
_PYTHON = {
    **_SHARED,
    **{name: f"math.{name}({{}})" for name in MATH},
    "abs": "abs({})",
    "invert": "not {}",
    "where": "{1} if {0} else {2}",
    "floordiv": "{0} // {1} if {1} else 0",
    "is_below": "uint32({}) < uint32({})",
    "fma": "fma({}, {}, {})",
    "round": "round({})",
    "exponent": "exponent({})",
    "power_of_two": "power_of_two({})",
}
_JAVASCRIPT = {
    **_SHARED,
    **{name: f"Math.{name}({{}})" for name in (*MATH, "abs")},
    "invert": "!{}",
    "where": "{} ? {} : {}",
    "pow": "{0} == 1 ? 1 : {0} ** {1}",
    "is_below": "{0} >= 0 && {0} < {1}",
}
# JavaScript's numbers are exact up to 2**53 only, so a whole number of 64 bits is a BigInt.
_JAVASCRIPT_BY_KIND = {
    REAL: {"cast": "Number({})"},
    INT32: {"cast": "Number({})", "mul": "Math.imul({}, {})", "floordiv": "{1} && Math.floor({0} / {1})"},
    INT64: {
        "cast": "typeof {0} == 'bigint' ? {0} : BigInt(isFinite({0}) && Math.trunc({0}))",
        "abs": "{0} < 0 ? -{0} : {0}",
        "floordiv": "{1} && {0} / {1} - BigInt({0} % {1} * {1} < 0)",
    },
}
_JAVASCRIPT_WRAPPING = {INT32: "({}) | 0", INT64: "BigInt.asIntN(64, {})"}


def _elements(name: str, kinds: Tree) -> Iterator[str]:
    """Yield an expression for each value in an argument."""
    if isinstance(kinds, tuple):
        for index, member in enumerate(kinds):
            yield from _elements(f"{name}[{index}]", member)
    else:
        yield name


def _body(graph: Graph, expression: Callable[..., str]) -> tuple[str, list[tuple[str, str, str]], Tree]:
    """Return a graph's parameters; each step's name, kind and `expression(step, *operands)`; and the result's names."""
    parameters, lines = [f"a{index}" for index in range(len(graph.arguments))], list[tuple[str, str, str]]()

    def assign(kind: str, text: str) -> str:
        lines.append((f"v{len(lines)}", kind, text))
        return lines[-1][0]

    given = [each for pair in zip(parameters, graph.arguments, strict=True) for each in _elements(*pair)]
    names = map(assign, leaves(graph.arguments), given)
    result = graph.interpret(lambda step, *operands: assign(step.kind, expression(step, *operands)), *names)
    return ", ".join(parameters), lines, result


def as_python(graph: Graph, casts: dict[str, Any]) -> Callable[..., Any]:
    """Return a graph as a Python function of scalars, in which every step is cast to its kind.

    `casts` has the types `real`, `int32`, `uint32` and `int64`, `floor_divide` for int32, `fma`, `round`, `exponent`
    and `power_of_two`.
    """
    scope = {"math": math, "inf": math.inf, "nan": math.nan, **casts}

    def expression(step: Step, *operands: str) -> str:
        if (step.operation, step.kind) == ("floordiv", INT32):
            return f"floor_divide({', '.join(operands)})"
        return _PYTHON[step.operation].format(*operands) if operands else repr(step.operands[0])

    def literal(tree: Tree) -> str:
        if not isinstance(tree, tuple):
            return tree
        record = type(tree).__name__ if hasattr(tree, "_fields") else ""
        scope.update({record: type(tree)} if record else {})
        return f"{record}({''.join(f'{literal(member)}, ' for member in tree)})"

    parameters, lines, result = _body(graph, expression)
    steps = [f"{name} = {text}" if kind == BOOL else f"{name} = {kind}({text})" for name, kind, text in lines]
    text = "\n    ".join([f"def traced({parameters}):", *steps, f"return {literal(result)}"])
    exec(compile(text, f"<{graph.digest}>", "exec"), scope)
    return scope["traced"]


def as_javascript(graph: Graph) -> str:
    """Return a graph as the source of an arrow function, which returns an object with the result's fields."""

    def expression(step: Step, *operands: str) -> str:
        if not operands and step.kind == INT64:
            return f"{step.operands[0]}n"
        if not operands:
            return str(float(step.operands[0])).replace("inf", "Infinity").replace("nan", "NaN")
        text = (_JAVASCRIPT | _JAVASCRIPT_BY_KIND.get(step.kind, {}))[step.operation].format(*operands)
        return _JAVASCRIPT_WRAPPING.get(step.kind, "{}").format(text)

    parameters, lines, result = _body(graph, expression)
    steps = "".join(f"  const {name} = {text};\n" for name, _, text in lines)
    fields = ", ".join(
        f"{field}: " + (f"[{', '.join(names)}]" if isinstance(names, tuple) else names)
        for field, names in result._asdict().items()
    )
    return f"({parameters}) => {{\n{steps}  return {{ {fields} }};\n}}"
