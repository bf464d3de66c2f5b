"""Says how a call would run."""

import inspect
from collections.abc import Callable, Hashable

from numbadcn.ops.calls import Wanted
from numbadcn.ops.declaration import DECLARED
from numbadcn.ops.gradients import BACKWARD
from numbadcn.ops.prepared import Prepared, Route


def prepare(operation: Callable[..., object], /, *args: object, **kwargs: object) -> Prepared:
    """Check a call of an operation, of its backward function or of a layer. A `Spec` may stand for any array."""
    key = operation if isinstance(operation, Hashable) else prepare
    if differentiation := BACKWARD.get(key):
        call, wanted = differentiation.call(differentiation.bind(*args, **kwargs))
        return call.prepared(wanted)[0]
    if declaration := DECLARED.get(key):
        arguments = declaration.bind(*args, **kwargs)
    elif declaration := getattr(operation, "_declaration", None):
        (bound := inspect.signature(operation).bind(*args, **kwargs)).apply_defaults()
        arguments = bound.arguments
    else:
        raise TypeError(f"operation is {operation!r}; expected one of numbadcn's, such as nd.deform_conv2d or a layer")
    return declaration.call(declaration.unwrapped(arguments)).prepared()[0]


def training_passes(operation: Callable[..., object], /, *args: object, **kwargs: object) -> tuple[Prepared, Prepared]:
    """Return the forward pass of a call on `Spec`s, and the backward pass that gives all its gradients."""
    declaration = DECLARED[operation]
    call = declaration.call(declaration.bind(*args, **kwargs))
    return call.with_backward(Wanted(tuple(declaration.operands[name] for name in declaration.variables), False))


def explain(operation: Callable[..., object], /, *args: object, **kwargs: object) -> Route:
    """Check a call of an operation or a layer, and return the `Route` that it would take, without compiling or running.

    The paths of a layer, or of a backward pass, are joined by "+".

    The `operation` comes first, and then the arguments that it would be called with.

    Examples:
        >>> nd.explain(nd.conv2d, np.ones((1, 3, 8, 8)), np.ones((4, 3, 3, 3))).backend
        'cpu'
    """
    return prepare(operation, *args, **kwargs).route()
