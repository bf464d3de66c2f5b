"""Makes a declared function's twin, which `jax.grad` can differentiate."""

import functools
import os
import re
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from numbadcn.core.arrays.jax import Arrays, varying_as
from numbadcn.ops.calls import Call, Wanted
from numbadcn.ops.declaration import DECLARED, Function, Option, differentiable
from numbadcn.ops.passes import gate

Saved = tuple[Arrays, dict[str, None], jax.Array | None]  # the operands, those that vary, and any activated result

_XLA_SWITCH = re.compile(r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=true|=1|\s|$)", re.IGNORECASE)
_DETERMINISTIC = bool(_XLA_SWITCH.search(os.environ.get("XLA_FLAGS", "")))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _result(call: Call, given: Arrays) -> jax.Array:
    return call._replace(given=given).run()["result"]


def _forward(call: Call, primals: dict[str, CustomVJPPrimal]) -> tuple[jax.Array, Saved]:
    declaration, given = call.declaration, {place: each.value for place, each in primals.items()}
    if not declaration.has_gradients:
        raise TypeError(f"{declaration.name} has no gradients; expected jax.lax.stop_gradient around its operands")
    varied = [
        place for place, each in primals.items() if each.perturbed and declaration.names[place] in declaration.variables
    ]
    result = call._replace(given=given).run()["result"]
    return result, (given, dict.fromkeys(varied), result if call.options.get("activation") else None)


def _backward(call: Call, saved: Saved, grad: jax.Array | SymbolicZero) -> tuple[dict[str, jax.Array | None]]:
    given, varied, result = saved
    if isinstance(grad, SymbolicZero) or not varied:
        return (dict.fromkeys(given),)
    grad = grad if result is None else gate(str(call.options["activation"]), jnp, grad, result)
    found = call._replace(given=given | {"grad": grad}).run(Wanted(tuple(varied), _DETERMINISTIC))
    return (dict.fromkeys(given) | found,)


_result.defvjp(_forward, _backward, symbolic_zeros=True)


def twin(function: Function) -> Function:
    """Return a declared function's twin, which takes and returns JAX's arrays."""
    declaration = DECLARED[function]

    @functools.wraps(function)
    def call(*args: Option, **kwargs: Option) -> jax.Array:
        arguments = declaration.bind(*args, **kwargs)
        arrays = {name: jnp.asarray(arguments[name]) for name in declaration.operands if arguments[name] is not None}
        if _DETERMINISTIC and "deterministic" in arguments:
            arguments["deterministic"] = True
        own = declaration.call(arguments | arrays)
        if not any(isinstance(each, jax.core.Tracer) for each in arrays.values()):
            return own.run()["result"]
        return _result(own._replace(given={}), varying_as(own.given, own.given))

    call.__module__ = "numbadcn.jax"
    return cast(Function, call)


@functools.cache
def declared_twin(name: str) -> Callable[..., object]:
    """Return the twin of an operation that has gradients, and that `numbadcn.jax` does not list."""
    return twin(differentiable(name, "numbadcn.jax").function)
