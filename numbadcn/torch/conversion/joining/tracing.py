"""Runs a layer's `forward` on symbols, to get a graph that does all that it does.

The code reaches nothing real. Its `self`, its globals and its closure are `Known` stand-ins, which note what is read
from them. Whatever is not understood raises an error, such as a branch on a tensor. `fx.symbolic_trace` would not do:
it patches PyTorch for every thread, runs side effects once, and does not say what its graph depends on.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import NoReturn

from torch import Tensor, fx, nn

from numbadcn.ops.declaration import Option
from numbadcn.torch.binding.predicted import HOOKS
from numbadcn.torch.conversion.joining.bytecode import check_traceable
from numbadcn.torch.conversion.joining.facts import Facts, Untraceable, is_constant
from numbadcn.torch.conversion.trials import Operation

_PURE = {each.__name__: each for each in (abs, enumerate, float, int, len, list, max, min, range, sum, tuple, zip)}
_FALSE_WHEN_EAGER = "is_scripting", "is_tracing", "is_compiling", "is_in_onnx_export"
_IF_NOT_EMPTY = {operator.eq: False, operator.ne: True, operator.gt: True}  # the size, compared with zero

# For each `forward` that a joiner has made, the one that it stands for.
UNJOINED = weakref.WeakKeyDictionary[FunctionType, FunctionType]()


def _refuse(*_: object) -> NoReturn:
    raise Untraceable("it needs the value of something that only a call will have")


class Symbol(fx.Proxy):
    """A symbol stands for a tensor, or for anything that is computed from one."""

    tracer: "Tracer"
    __format__ = __str__ = __repr__ = _refuse

    def __getattr__(self, name: str) -> "Symbol":
        return self.tracer.record(getattr, self, name)

    def __call__(self, *args: object, **kwargs: object) -> fx.Proxy:
        if self.node.target is not getattr:
            _refuse()
        owner, name = self.node.args
        return self.tracer.create_proxy("call_method", name, (self.tracer.proxy(owner), *args), kwargs)

    def __bool__(self) -> bool:
        """Answer whether an input is empty. Any other test is refused."""
        if self.node.target in _IF_NOT_EMPTY and self.node.args[1] == 0:
            size = self.node.args[0]
            if getattr(size, "target", None) == "numel" and size.args[0] in self.tracer.not_empty:
                return _IF_NOT_EMPTY[self.node.target]
        _refuse()


def _in_place(function: Callable[..., object]) -> Callable[..., Symbol]:
    return lambda self, other: self.tracer.record(function, self, other)


for _name in set(vars(operator)) & {f"__i{name[2:]}" for name in vars(operator)}:  # FX takes `+=` for `+`
    setattr(Symbol, _name, _in_place(vars(operator)[_name]))


def part_of(module: nn.Module, table: str, name: str) -> object:
    """Return a module's parameter or child from its `table`, in a fifth of the time that `getattr` takes."""
    return vars(module)[table][name]


class Source(SimpleNamespace):
    """A source is a real object, with its facts and, if it is part of the layer, the symbol that finds it."""

    value: Option
    facts: Facts
    symbol: Symbol | None = None
    owner: "Source | None" = None

    def member(self, name: str) -> "Source":
        value, facts = self.facts.read(self.value, name)
        found = Source(value=value, facts=facts, owner=self)
        if self.symbol is not None and isinstance(value, Tensor | nn.Module):
            reading = (
                (part_of, self.symbol, table) if (table := self.facts.tables.get(name)) else (getattr, self.symbol)
            )
            found.symbol = self.symbol.tracer.record(*reading, name)
            found.symbol.node.meta["source"] = found
        return found

    def check_only_runs_forward(self) -> FunctionType:
        """Return a module's `forward`, or raise `Untraceable` if a call of the module does more than run that."""
        for name in HOOKS:
            self.facts.expect(self.value, name, {})
        self.facts.expect(self.value, "_compiled_call_impl", None)
        if type(self.value).__call__ is not nn.Module.__call__ or "forward" in vars(self.value):
            raise Untraceable("a layer's call has been changed")
        return self.member("forward").member("__func__").value


class Known:
    """This stands for a real object other than a tensor. Code can read its attributes and call it, and no more."""

    __slots__ = "__source", "__tracer"
    __bool__ = __eq__ = __hash__ = __format__ = __str__ = __repr__ = _refuse

    def __init__(self, tracer: "Tracer", source: Source) -> None:
        self.__tracer, self.__source = tracer, source

    def __getattr__(self, name: str) -> object:
        return self.__tracer.seen(self.__source.member(name))

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.__tracer.call(self.__source, *args, **kwargs)


class _Names(dict[str, object]):
    """These are globals that come from a function when they are asked for."""

    def __init__(self, find: Callable[[str], object]) -> None:
        super().__init__(__builtins__={})  # so `import` fails
        self._find = find

    def __missing__(self, name: str) -> object:
        return self._find(name)


class _Attributes:
    """This has the entries of a live dictionary for its attributes."""

    def __init__(self, entries: dict[str, object]) -> None:
        self.__dict__ = entries


class Tracer(fx.proxy.GraphAppendingTracer):
    """A tracer makes one graph, whose arguments are a layer and its inputs.

    `operation_for` returns our operation for a callable that is one. The graph holds for a layer of which `facts` are
    true, while the facts in `outside` are true of their objects, and while no input is empty.
    """

    def __init__(self, operation_for: Callable[[object], Operation | None]) -> None:
        super().__init__(fx.Graph())
        self.facts, self.operation_for = Facts(), operation_for
        self.outside: dict[int, Source] = {}
        self.not_empty: list[fx.Node] = []
        self.operations: list[fx.Node] = []

    def proxy(self, node: fx.Node) -> Symbol:
        return Symbol(node, self)

    def create_arg(self, value: Option) -> fx.node.Argument:
        if isinstance(value, Known | FunctionType):
            _refuse()
        return value.node if isinstance(value, Symbol) else super().create_arg(value)

    def record(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> Symbol:
        return self.create_proxy("call_function", function, args, kwargs)

    def trace(self, layer: nn.Module, forward: FunctionType, count: int) -> None:
        """Fill the graph with what `forward` does to a layer and to `count` tensors."""
        names = "layer", *(f"input_{place}" for place in range(count))
        own, *inputs = (self.create_proxy("placeholder", name, (), {}) for name in names)
        self.not_empty += [each.node for each in inputs]
        result = self._inline(forward, Source(value=layer, facts=self.facts, symbol=own), inputs, {})
        self.graph.output(self.create_arg(result))

    def seen(self, source: Source) -> object:
        """Return what traced code gets in place of a real object."""
        if is_constant(source.value):
            return source.value
        return source.symbol if isinstance(source.value, Tensor) and source.symbol is not None else Known(self, source)

    def call(self, source: Source, /, *args: object, **kwargs: object) -> object:
        value = source.value
        if isinstance(value, nn.Module):
            return self._call_module(source, args, kwargs)
        if isinstance(value, FunctionType):
            self._outside(value).facts.expect(value, "__code__", value.__code__)
        elif isinstance(value, MethodType):
            source.member("__func__")
        if operation := self.operation_for(value):
            self.operations.append((result := self.record(operation, *args, **kwargs)).node)
            return result
        if isinstance(value, MethodType) and source.owner and value.__self__ is source.owner.value:
            return self._inline(value.__func__, source.owner, args, kwargs)
        if (package := str(value.__module__).partition(".")[0]) == "torch" and not isinstance(value, MethodType | type):
            return False if value.__name__ in _FALSE_WHEN_EAGER else self.record(value, *args, **kwargs)
        if package == math.__name__ and is_constant((*args, *kwargs.values())):
            return value(*args, **kwargs)
        return self._inline(value, None, args, kwargs)

    def _call_module(self, source: Source, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Record a call of a module, or what the module does if that is a deformable operation."""
        given = [self.create_arg(each) for each in (*args, *kwargs.values()) if not is_constant(each)]
        if source.symbol is None or not all(isinstance(each, fx.Node) for each in given):
            _refuse()
        if len(given) > 1:
            nodes, operations = len(self.graph.nodes), len(self.operations)
            self.not_empty.append(given[0])  # the operation takes an empty input as well as the module's test does
            try:
                result = self._inline(source.check_only_runs_forward(), source, args, kwargs)
                if any(each.args[:1] == (given[0],) for each in self.operations[operations:]):
                    return result
            except Exception:  # it is the module's own code, which will be called as it is
                pass
            finally:
                self.not_empty.pop()
            del self.operations[operations:]
            for node in list(self.graph.nodes)[: nodes - 1 : -1]:
                self.graph.erase_node(node)
        return self.record(operator.call, source.symbol, *args, **kwargs)

    def _outside(self, value: object) -> Source:
        """Return the source of a function, a class, a cell of a closure, or a dictionary of globals."""
        owner = _Attributes(value) if isinstance(value, dict) else value
        return self.outside.setdefault(id(value), Source(value=owner, facts=Facts()))

    def _inline(self, function: Option, owner: Source | None, args: Option, kwargs: dict[str, object]) -> object:
        """Run a copy of a function that sees only stand-ins. A method is given its `owner` first."""
        if not isinstance(function, FunctionType):
            _refuse()
        function = UNJOINED.get(function, function)
        check_traceable(code := function.__code__)
        if not is_constant((function.__defaults__, *(function.__kwdefaults__ or {}).values())):
            raise Untraceable("a default could change")
        self._outside(function).facts.expect(function, "__code__", code)
        scope = self._outside(function.__globals__)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def find(name: str) -> object:
            if name in function.__globals__:
                return self.seen(scope.member(name))
            return (
                functools.partial(self._super, cells["__class__"], owner) if name == "super" and owner else _PURE[name]
            )

        closure = tuple(CellType(self.seen(self._outside(cell).member("cell_contents"))) for cell in cells.values())
        copy = FunctionType(code, _Names(find), None, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy(Known(self, owner), *args, **kwargs) if owner else copy(*args, **kwargs)

    def _super(self, cell: CellType, owner: Source) -> SimpleNamespace:
        """Return what `super()` gives a method, as far as that is used to call `forward`."""
        order = owner.member("__class__").value.__mro__
        base = next(each for each in order[order.index(cell.cell_contents) + 1 :] if "forward" in vars(each))
        forward = self._outside(base).member("forward").value
        return SimpleNamespace(forward=lambda *args, **kwargs: self._inline(forward, owner, args, kwargs))
