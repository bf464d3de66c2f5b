"""Declares an operation once. Its backward function, its PyTorch and JAX twins and its views follow from that.

CONTRIBUTING.md has a whole example.
"""

import inspect
import numbers
import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from numbadcn.core.arrays import Array, ArrayT, Native, library_of
from numbadcn.core.ragged import Ragged
from numbadcn.core.specs import sum_type
from numbadcn.core.tables import Table
from numbadcn.ops.calls import Cache, Call, new_cache, options_key
from numbadcn.ops.views import Viewed
from numbadcn.problems import Solvable

Function = TypeVar("Function", bound=Callable[..., object])
Option = Any  # an argument as the caller gave it, whose type a check has yet to verify
Arguments = dict[str, Option]  # a call's, by name, with every default filled in
Check = Callable[..., Solvable | Viewed]
Intake = Callable[[dict[str, Native], Arguments, str | None], dict[str, Table]]

DECLARED: dict[Callable[..., object], "Declaration"] = {}  # by the public function
_PREPARED = new_cache(8192)  # a detector has hundreds of sizes, and several shapes of layer and two passes at each
_ARRAY_TYPES = Array, ArrayT, Ragged
_OTHER_NAMES = {"grad": "grad_output", "result": "output", "predicted": "the predictor's result", "sizes": "sizes"}


class Declaration:
    """A declaration holds all that is particular to one operation.

    Args:
        check: Takes the arrays' specs as `Operands`, and the other arguments by name, but for `backend` and `path`.
            It raises an error for a bad call, and returns the problem, which has the result's shape.
        operands: The name among `Operands` of each argument that is an array. The first is the input.
        optional: The arguments among those that may be `None`.
        constants: The arguments among those that have no gradient.
        rank: The input's number of axes, if PyTorch's twin is also to take it with no batch.
        intake: Takes the arrays, the options and the backend before each check, and so can read values. It may change
            the first two, and returns any tables.
        cache: Keeps the prepared calls. All operations share one, and a layer has its own.
    """

    def __init__(
        self,
        check: Check,
        operands: Mapping[str, str],
        optional: frozenset[str] = frozenset(),
        constants: tuple[str, ...] = (),
        rank: int = 0,
        intake: Intake | None = None,
        cache: Cache = _PREPARED,
    ) -> None:
        self.check, self.operands, self.optional = check, dict(operands), optional
        self.rank, self.intake, self.cache = rank, intake, cache
        self.variables = tuple(name for name in operands if name not in constants)
        self.names = _OTHER_NAMES | {place: name for name, place in operands.items()}  # by which errors call them
        self.is_public = self.has_gradients = False  # `take` and `backward_of` set them; a layer has neither

    def take(self, function: Callable[..., object]) -> None:
        """Take the name and the signature of the operation's public function."""
        self.function, self.name, self.signature = function, function.__name__, inspect.signature(function)
        self.bind, self.is_public = binder(self.name, self.signature), True
        DECLARED[function] = self

    def call(self, arguments: Arguments) -> Call:
        """Sort `unwrapped` arguments into arrays and options."""
        options, given = arguments.copy(), {}
        for name, place in self.operands.items():
            if (array := options.pop(name)) is not None or name not in self.optional:
                given[place] = array
        if "parameter" in given and isinstance(number := given["parameter"], numbers.Real):
            library = library_of(name := self.names["input"], like := given["input"])
            given["parameter"] = library.number(like, float(number), sum_type(library.outline(name, like).dtype))
        backend, path = options.pop("backend"), options.pop("path", None)
        tables = self.intake(given, options, backend) if self.intake else {}
        return Call(self, given, tables, options, backend, path, options_key(backend, path, *options.values()))

    def run(self, arguments: Arguments) -> Native:
        """Return the result of a call that autograd is not to follow."""
        call = self.call(arguments := self.unwrapped(arguments))
        result = call.run()["result"]
        for name, array in call.given.items():
            if library_of(name, array).is_tracked(array):
                own, twin = (f"numbadcn.{self.name}", f".{self.name}") if self.has_gradients else ("this call", "")
                advice = f"use numbadcn.torch{twin} to train, or else torch.no_grad() or .detach()"
                warnings.warn(f"a tensor that requires gradients gets none through {own}; {advice}", stacklevel=4)
                break
        return self.wrapped(result, arguments)

    def unwrapped(self, arguments: Arguments) -> Arguments:
        """Return the arguments with each operand as a plain array. Only ragged operations have others."""
        return arguments

    def wrapped(self, result: Native, arguments: Arguments) -> Native:
        """Return the result as the caller gets it, for `unwrapped` arguments."""
        return result

    def unwrapped_result(self, name: str, result: Native, arguments: Arguments) -> Native:
        """Undo `wrapped`, for the result or its gradient as the argument `name` of a backward function."""
        return result


def binder(name: str, signature: inspect.Signature) -> Callable[..., Arguments]:
    """Return a function of this name and signature that returns its arguments, by name and with their defaults.

    It is made as `dataclasses` makes an `__init__`, since `Signature.bind` would take longer than a small layer.
    """
    parameters = signature.parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    bare = inspect.Signature([each.replace(annotation=each.empty, default=each.empty) for each in parameters])
    function = eval(f"lambda {str(bare)[1:-1]}: {{{', '.join(f'{each.name!r}: {each.name}' for each in parameters)}}}")
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    function.__defaults__ = tuple([defaults.pop(each) for each in positional if each in defaults])
    function.__kwdefaults__, function.__qualname__ = defaults, name
    return function


def declared(
    check: Check,
    roles: Mapping[str, str] | None = None,
    *,
    constants: tuple[str, ...] = (),
    rank: int = 0,
    intake: Intake | None = None,
    kind: type[Declaration] = Declaration,
) -> Callable[[Function], Function]:
    """Decorate an operation's public function, whose body is `return run(function, locals())`.

    Its operands are the arguments that are annotated as arrays. `roles` gives the name among `Operands` of any that
    has another one. The other arguments are those of `Declaration`.
    """

    def decorate(function: Function) -> Function:
        operands, optional = {}, set()
        for name, parameter in inspect.signature(function).parameters.items():
            kinds = typing.get_args(parameter.annotation) or (parameter.annotation,)
            if kinds[0] in _ARRAY_TYPES and kinds[1:] in ((), (type(None),), (float, type(None))):
                operands[name] = (roles or {}).get(name, name)
                optional |= {name} if kinds[1:] else set()
        kind(check, operands, frozenset(optional), constants, rank, intake).take(function)
        return function

    return decorate


def run(function: Callable[..., object], arguments: Arguments) -> Native:
    """Run a declared function on its arguments, which are its `locals()`."""
    return DECLARED[function].run(arguments)


def differentiable(name: str, module: str) -> Declaration:
    """Return the declaration of this `name` that has gradients, for the `__getattr__` of a `module` of twins."""
    for declaration in DECLARED.values():
        if declaration.name == name and declaration.has_gradients:
            return declaration
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
