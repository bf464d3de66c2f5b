"""Makes a compiled module's function from a row: one of our operations, and the function's signature in words.

A signature lists the arguments in order and then, after `->`, what the function returns.

| Word | Means |
|---|---|
| `name` | The operation's argument of that name. One that it does not name only tunes, or is the original's scratch |
| `theirs:name` | The same, for callers that pass it by another keyword |
| `name?` | It may be left out |
| `name_h`, `name_w` | The members of the tuple `name`. `_n`, `_c` and `_d` come before those |
| `output` | The result. As an argument, it is filled |
| `grad_output` | The result's gradient. Without it, a backward function gives the slope of each element |
| `grad_name` | The gradient of `name`. As an argument, it is added to, times any `scale` |
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from numbadcn.ops.declaration import Arguments, binder
from numbadcn.torch.binding.twins import OPERATORS

_WORD = re.compile(r"(\w+)(?::(\w+))?(\?)?")
_AXES = "ncdhw"


class Work(NamedTuple):
    """An operation returns its work undone, so that a backward function need not run the forward pass."""

    function: Callable[..., Tensor]  # a twin, or else any function that autograd can follow
    arguments: Arguments
    others: Mapping[str, Callable[[], Tensor]] = {}  # makers of further results, by name

    def result(self) -> Tensor:
        """Return the result, which has the input's type whatever autocast says."""
        if operator := OPERATORS.get(self.function):
            return operator(operator.declaration.bind(**self.arguments))
        return self.function(**self.arguments)

    def gradients(self, leaves: list[Tensor], grad: Tensor | None) -> list[Tensor]:
        """Return the gradients of the tensors from which the arguments were made."""
        if operator := OPERATORS.get(self.function):
            arguments = operator.declaration.bind(**self.arguments)
            names = [
                name for name in operator.declaration.variables if getattr(arguments[name], "requires_grad", False)
            ]
            with torch.no_grad():
                found = operator.gradients(grad, arguments, names)
            outputs, grads = [arguments[name] for name in found], list(found.values())
            if (direct := dict(zip(map(id, outputs), grads, strict=True))).keys() == set(map(id, leaves)):
                return [direct[id(leaf)] for leaf in leaves]
        else:
            outputs = [self.result()]
            grads = [torch.ones_like(outputs[0]) if grad is None else grad]
        return list(torch.autograd.grad(outputs, leaves, grads, materialize_grads=True))


Row = tuple[Callable[..., Work], str]


class StandIn:
    """This takes the place of one compiled function. Like that, it records nothing for autograd."""

    def __init__(self, name: str, operation: Callable[..., Work], signature: str) -> None:
        taken, _, returned = signature.partition("->")
        words, kind = _WORD.findall(taken), inspect.Parameter.POSITIONAL_OR_KEYWORD
        defaults = {theirs: None if is_optional else inspect.Parameter.empty for theirs, _, is_optional in words}
        parameters = [inspect.Parameter(theirs, kind, default=default) for theirs, default in defaults.items()]
        self.__name__, self._operation, self._returned = name, operation, returned.split()
        self._bind, self._names = binder(name, inspect.Signature(parameters)), [word[1] or word[0] for word in words]
        self._tuples = {
            stem: [f"{stem}_{axis}" for axis in _AXES if f"{stem}_{axis}" in self._names]
            for stem in (each[:-2] for each in self._names if each.endswith("_w"))
        }
        gradients = dict.fromkeys(each for each in self._names + self._returned if each.startswith("grad_"))
        self._variables = [each.removeprefix("grad_") for each in gradients if each != "grad_output"]

    def __call__(self, *args: object, **kwargs: object) -> Tensor | list[Tensor] | None:
        given = dict(zip(self._names, self._bind(*args, **kwargs).values(), strict=True))
        given |= {stem: tuple([given[name] for name in names]) for stem, names in self._tuples.items()}
        found = self._backward(given) if self._variables else self._forward(given)
        returned = [found[name] for name in self._returned]
        return returned if len(returned) > 1 else next(iter(returned), None)

    @torch.no_grad()
    def _forward(self, given: Arguments) -> dict[str, Tensor]:
        work = self._operation(**given)
        found = {"output": work.result()} | {name: make() for name, make in work.others.items()}
        for name in found.keys() & given.keys():
            given[name].copy_(found[name])
        return found

    def _backward(self, given: Arguments) -> dict[str, Tensor]:
        tensors = {name: each.detach() for name, each in given.items() if isinstance(each, Tensor)}
        for name in self._variables:
            if name not in tensors:  # the result is linear in it, so only its shape matters
                like = tensors.get(f"grad_{name}")
                tensors[name] = (
                    tensors["grad_output"].new_zeros(given[f"{name}_size"]) if like is None else like.detach()
                )
        leaves = [tensors[name].requires_grad_() for name in self._variables]
        with torch.enable_grad():
            gradients = self._operation(**given | tensors).gradients(leaves, tensors.get("grad_output"))
        found = {f"grad_{name}": each for name, each in zip(self._variables, gradients, strict=True)}
        for name in found.keys() & tensors.keys():
            if tensors[name].numel():
                tensors[name].add_(found[name], alpha=given.get("scale", 1))
        return found


def stand_ins(rows: Mapping[str, Row]) -> dict[str, object]:
    return {name: StandIn(name, *row) for name, row in rows.items()}
