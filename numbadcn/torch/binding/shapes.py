"""Runs an operation's own check on tensors that have no values, and whose sizes may be symbolic."""

import functools
import operator
from collections.abc import Callable

import torch
from torch import SymInt, Tensor

from numbadcn.core.arrays.torch import dtype_name
from numbadcn.core.specs import Spec
from numbadcn.ops.calls import Wanted
from numbadcn.ops.declaration import Arguments, Declaration, Option
from numbadcn.ops.prepared import Prepared

_UNKNOWN_SIDE = 64  # stands in for a size that depends on data


def _example(size: "int | SymInt | _Side") -> int:
    """Return the value that a size has in the call that is being traced."""
    if not isinstance(size, SymInt):
        return size.example if isinstance(size, _Side) else size
    if size.node.hint is not None:
        return int(size.node.hint)
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, _UNKNOWN_SIDE)))


def _symbol(size: "int | _Side") -> int | SymInt:
    return size.symbol if isinstance(size, _Side) else size


@functools.total_ordering
class _Side:
    """A side is a symbolic size whose arithmetic is traced, but whose comparisons are made on its example.

    A check compares sizes only to raise errors, which it does again when the operator runs. On a plain `SymInt`, each
    comparison would narrow the sizes that an exported program takes.
    """

    def __init__(self, symbol: SymInt, example: int) -> None:
        self.symbol, self.example = symbol, example

    def __eq__(self, other: Option) -> bool:
        return self.example == _example(other)

    def __lt__(self, other: Option) -> bool:
        return self.example < _example(other)

    def __hash__(self) -> int:
        return hash(self.example)

    def __bool__(self) -> bool:
        return bool(self.example)

    def __repr__(self) -> str:
        return repr(self.example)

    def __index__(self) -> int:
        """Fix the size at its example, as a kernel's side must be."""
        return int(self.symbol)

    def __abs__(self) -> "_Side":
        return self

    def __neg__(self) -> "_Side":
        return _Side(-self.symbol, -self.example)


def _traced(operation: Callable[..., Option], *sides: "int | _Side") -> _Side:
    sides = tuple(int(side) if isinstance(side, bool) else side for side in sides)  # SymPy has no sums of truths
    return _Side(operation(*map(_symbol, sides)), operation(*map(_example, sides)))


for _each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod):
    setattr(_Side, f"__{_each.__name__}__", lambda self, other, operation=_each: _traced(operation, self, other))
    setattr(_Side, f"__r{_each.__name__}__", lambda self, other, operation=_each: _traced(operation, other, self))


def outline(value: Option) -> Option:
    """Return an argument with a `Spec` for a tensor, and the examples of any other symbolic sizes."""
    if isinstance(value, Tensor):
        shape: Option = [_Side(side, _example(side)) if isinstance(side, SymInt) else side for side in value.shape]
        return Spec(tuple(shape), tuple(map(_example, value.stride())), dtype_name(value.dtype))
    if isinstance(value, list | tuple):
        return tuple(map(outline, value))
    return _example(value)


def prepared_in_outline(
    declaration: Declaration, arguments: Arguments, grad: Tensor | None = None, wanted: Wanted | None = None
) -> Prepared:
    """Check a call, and return its forward pass; or with `grad`, its backward pass. Neither can run."""
    call = declaration.call({name: outline(value) for name, value in arguments.items()})
    given = call.given if grad is None else call.given | {"grad": outline(grad)}
    return call._replace(given=given, backend="cpu", path=None).prepared(wanted, cached=False)[0]


def empty(like: Tensor, spec: Spec) -> Tensor:
    """Return a tensor beside `like` for one of the `results` of such a pass."""
    order = sorted(range(len(spec.shape)), key=lambda axis: -_example(spec.strides[axis]))
    shape = [_symbol(side) for side in spec.shape]
    return torch.empty_permuted(shape, order, dtype=getattr(torch, spec.dtype), device=like.device)
