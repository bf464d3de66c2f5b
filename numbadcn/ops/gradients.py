"""Makes each operation's backward function from its declaration."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, Protocol, cast, overload

from numbadcn.core.arrays import Array, Native, library_of
from numbadcn.core.ragged import Ragged
from numbadcn.ops.calls import Call, Wanted
from numbadcn.ops.checks import flag
from numbadcn.ops.declaration import DECLARED, Arguments, Declaration, binder
from numbadcn.ops.passes import gate

Forward = ParamSpec("Forward")
Only = str | Iterable[str] | None

_ALWAYS_KNOWN = "input", "offset", "weight", "bias", "mask", "offset_mask"  # names that `only` takes for any operation
_DOCSTRING = """Return the gradients of `({name}(...) * grad_output).sum()`, as {gradients}.

    The arguments after the first are those of `{name}`, and these three.

    Args:
        grad_output: The gradient of the result, which has the result's shape.
        output: The forward result. It is needed with an `activation`.
        only: The name of the gradient to work out, or several. By default, all.
        deterministic: On a GPU, gives the input's gradient the same bits on every run. All others have them anyway.
    """


@dataclass(frozen=True, kw_only=True)
class Gradients:
    """A backward function returns the gradient of each operand, with that operand's shape, float type and layout.

    The gradient of an operand that is absent, or that was not asked for, is `None`.

    Examples:
        >>> image, offset, weight = np.ones((1, 4, 8, 8)), np.zeros((1, 18, 6, 6)), np.ones((2, 4, 3, 3))
        >>> found = nd.deform_conv2d_backward(np.ones((1, 2, 6, 6)), image, offset, weight, only="offset")
        >>> found.offset.shape, found.weight
        ((1, 18, 6, 6), None)
    """

    input: Native = None
    offset: Native = None
    weight: Native = None
    bias: Native = None
    mask: Native = None
    offset_mask: Native = None  # DCNv4's
    points: Native = None
    grid: Native = None
    query: Native = None
    parameter: Native = None  # the rule's
    value: Native = None  # this and the next two are attention's
    locations: Native = None
    weights: Native = None


class BackwardFunction(Protocol[Forward]):
    """A backward function takes the result's gradient, the forward function's arguments, and three more keywords."""

    @overload
    def __call__(
        self, grad_output: Array | Ragged, input: Array | Ragged, *args: Forward.args, **kwargs: Forward.kwargs
    ) -> Gradients: ...

    @overload
    def __call__(
        self,
        grad_output: Array | Ragged,
        *args: object,
        output: Array | Ragged | None = None,
        only: Only = None,
        deterministic: bool = False,
        **kwargs: object,
    ) -> Gradients: ...


def _keywords(
    grad_output: Array, *, output: Array | None = None, only: Only = None, deterministic: bool = False
) -> None:
    """Declare the arguments that every backward function has beyond those of its forward one."""


class Differentiation:
    """A differentiation holds the signature of one declaration's backward function, and runs its calls."""

    def __init__(self, declaration: Declaration) -> None:
        self._declaration, fields = declaration, Gradients.__dataclass_fields__
        self.attributes = {
            name: name if name in fields else declaration.operands[name] for name in declaration.variables
        }
        first, *last = inspect.signature(_keywords).parameters.values()
        own = [each for each in declaration.signature.parameters.values() if each.name != "deterministic"]
        self.signature = inspect.Signature([first, *own, *last], return_annotation=Gradients)
        self.bind = binder(f"{declaration.name}_backward", self.signature)

    def _asked(self, only: Only) -> list[str]:
        """Return the arguments whose gradients are asked for."""
        if only is None:
            return list(self.attributes)
        names = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
        known = list(dict.fromkeys([*_ALWAYS_KNOWN, *self.attributes.values()]))
        if not all(isinstance(name, str) and name in known for name in names):
            raise ValueError(f"only is {only!r}; expected some of {', '.join(map(repr, known))}")
        return [name for name, attribute in self.attributes.items() if attribute in names]

    def call(self, arguments: Arguments) -> tuple[Call, Wanted]:
        """Return a call that has the gradient of its sums, before any activation; and what it is to work out."""
        declaration, forward = self._declaration, arguments.copy()
        grad, result, only, deterministic = map(forward.pop, ("grad_output", "output", "only", "deterministic"))
        wanted = Wanted(
            tuple(declaration.operands[name] for name in self._asked(only)), flag("deterministic", deterministic)
        )
        call = declaration.call(forward := declaration.unwrapped(forward))
        call.given["grad"] = grad = declaration.unwrapped_result("grad_output", grad, forward)
        if result is not None:
            result = declaration.unwrapped_result("output", result, forward)
            call._replace(given=call.given | {"result": result}).prepared(wanted)  # which checks both
        if activation := forward.get("activation"):
            if result is None:
                call.prepared(wanted)
                raise ValueError(f"output is None; expected the forward result, to undo activation {activation!r}")
            library = library_of("grad_output", grad)
            result = library.adopted(library_of("output", result), result, grad)
            call.given["grad"] = library.compute(functools.partial(gate, activation), grad, result)
        return call, wanted

    def run(self, arguments: Arguments) -> Gradients:
        call, wanted = self.call(arguments)
        found, gradients = call.run(wanted), {}
        for name, attribute in self.attributes.items():
            if (gradient := found.get(self._declaration.operands[name])) is not None:
                operand = arguments[name]
                gradients[attribute] = operand.with_data(gradient) if isinstance(operand, Ragged) else gradient
        return Gradients(**gradients)


BACKWARD: dict[Callable[..., object], Differentiation] = {}  # by the backward function


def backward_of(function: Callable[Concatenate[Native, Forward], object]) -> BackwardFunction[Forward]:
    """Return the backward function of a declared function, and mark that as differentiable for PyTorch and JAX."""
    declaration = DECLARED[function]
    declaration.has_gradients, differentiation = True, Differentiation(declaration)

    def backward(*args: object, **kwargs: object) -> Gradients:
        return differentiation.run(differentiation.bind(*args, **kwargs))

    gradients = ", ".join(f"`.{name}`" for name in differentiation.attributes.values())
    backward.__name__ = backward.__qualname__ = f"{declaration.name}_backward"
    backward.__module__ = function.__module__
    backward.__doc__ = _DOCSTRING.format(name=declaration.name, gradients=gradients)
    backward.__signature__ = differentiation.signature  # type: ignore[attr-defined]
    BACKWARD[backward] = differentiation
    return cast(BackwardFunction[Forward], backward)
