"""Makes a declared operation a pair of PyTorch's operators, and takes each call by the cheapest way to its kernels."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from numbadcn import migrations
from numbadcn.core.arrays import library_of
from numbadcn.ops.calls import Call, Wanted
from numbadcn.ops.declaration import Arguments, Declaration, Option
from numbadcn.ops.passes import gate
from numbadcn.problems import Forward
from numbadcn.problems.warping import Warp
from numbadcn.torch.binding import composites, eager, onnx, shapes
from numbadcn.torch.binding.devices import missing_kernels, warn_of_no_kernels
from numbadcn.torch.binding.routing import Registered, is_watched, without_autocast
from numbadcn.torch.binding.schemas import OVERLOAD, Schema

Tensors = tuple[Tensor, ...]


def _as_tensor(name: str, array: Option, like: Tensor) -> Tensor:
    if name == "parameter" and isinstance(array, float | int | np.number):  # a product lets a compiler leave it free
        return like.new_ones((), dtype=torch.promote_types(like.dtype, torch.float32)) * array
    library = library_of(name, array)
    return library_of("input", like).from_numpy(library.to_numpy(array), library.describe(name, array).device)


class Operator:
    """An instance registers and calls one declaration's operators, `numbadcn::NAME` and `numbadcn::NAME_backward`.

    The second takes the gradient before any activation, which of the `variables` are wanted, and then the arguments of
    the first. It returns a tensor for each variable, which is empty if that is not wanted.

    Args:
        composite: The operation in PyTorch's own, which gives its higher and forward-mode derivatives, its ONNX
            graph, and its result on devices for which there are no kernels.
    """

    more_arguments: ClassVar[Mapping[str, object]] = {}

    def __init__(self, declaration: Declaration, composite: Callable[..., Tensor] | None) -> None:
        self.declaration, self._composite = declaration, composite
        self.schema, self._operands = Schema(declaration, self.more_arguments), tuple(declaration.operands)
        self._variables, name, words = declaration.variables, declaration.name, self.schema.words
        migrations.add_old_overloads(self)  # first, as a later overload would make PyTorch forget the count of FLOPs
        self.forward = Registered(
            f"{name}.{OVERLOAD}",
            f"({words}) -> Tensor",
            lambda *values: eager.outputs_of(self._call(self.schema.decode(values)))["result"],
            lambda *values: self._fake(self.schema.decode(values)),
            self._in_pytorch,
            self._differentiate,
            lambda *values, out_val: self._count_flops(self.schema.decode(values), out_val),
            lambda values: bool(self.schema.decode(values).get("activation")),
        )
        self.backward = Registered(
            f"{name}_backward.{OVERLOAD}",
            f"(Tensor grad_output, bool[] wanted, {words}) -> ({', '.join(['Tensor'] * len(self._variables))})",
            self._on_every_variable(self._run_backward),
            self._on_every_variable(self._fake_backward),
            self._on_every_variable(self._gradients_in_pytorch),
            self._differentiate_again,
            self._count_backward_flops,
        )

    def __call__(self, arguments: Arguments) -> Tensor:
        """Return the differentiable result for the function's `unwrapped` arguments."""
        tensors = [*map(arguments.get, self._operands)]
        fault = missing_kernels(tensors[0], arguments["backend"])
        if not (fault or is_watched(tensors)):
            return eager.run(eager.switched_call(self.declaration, arguments), self.gradients)
        for name, each in zip(self._operands, tensors, strict=True):
            if not (isinstance(each, Tensor) or (each is None and name in self.declaration.optional)):
                return self(arguments | {name: _as_tensor(name, each, tensors[0])})
        values = self.schema.encode(arguments)
        if torch.onnx.is_in_onnx_export():
            return self._in_pytorch(*values)
        if fault:
            warn_of_no_kernels(fault)
        return self._in_pytorch(*values) if fault else self.forward(*values)

    def gradients(self, grad: Tensor, arguments: Arguments, names: Sequence[str]) -> dict[str, Tensor]:
        """Return the gradients of the arguments of these `names`, from that of the result before any activation."""
        tensors = [grad, *(arguments[name] for name in self._operands)]
        if fault := missing_kernels(grad, arguments["backend"]):
            warn_of_no_kernels(fault)
            return self._gradients_in_pytorch(grad, self.schema.decode(self.schema.encode(arguments)), names)
        if not (torch.is_grad_enabled() or is_watched(tensors)):
            return self._run_backward(grad, arguments, names)
        found = self.backward(grad, tuple([name in names for name in self._variables]), *self.schema.encode(arguments))
        return {name: each for name, each in zip(self._variables, found, strict=True) if name in names}

    def _call(self, arguments: Arguments) -> Call:
        return eager.switched_call(self.declaration, arguments)

    def _wanted(self, names: Sequence[str]) -> Wanted:
        places = tuple([self.declaration.operands[name] for name in names])
        return Wanted(places, torch.are_deterministic_algorithms_enabled())

    def _run_backward(self, grad: Tensor, arguments: Arguments, names: Sequence[str]) -> dict[str, Tensor]:
        (call := self._call(arguments)).given["grad"] = grad
        found = eager.outputs_of(call, self._wanted(names))
        return {self.declaration.names[place]: gradient for place, gradient in found.items()}

    def _check(self, arguments: Arguments) -> None:
        shapes.prepared_in_outline(self.declaration, arguments)

    def _fake(self, arguments: Arguments) -> Tensor:
        spec = shapes.prepared_in_outline(self.declaration, arguments).results["result"]
        return shapes.empty(arguments[self._operands[0]], spec)

    def _fake_backward(self, grad: Tensor, arguments: Arguments, names: Sequence[str]) -> dict[str, Tensor]:
        specs = shapes.prepared_in_outline(self.declaration, arguments, grad, self._wanted(names)).results
        return {self.declaration.names[place]: shapes.empty(grad, spec) for place, spec in specs.items()}

    def _on_every_variable(self, differentiate: eager.Differentiate) -> Callable[..., Tensors]:
        """Return `differentiate` with the arguments and the results of the backward operator."""

        def operator(grad: Tensor, wanted: Sequence[bool], *values: Option) -> Tensors:
            arguments, names = self.schema.decode(values), list(itertools.compress(self._variables, wanted))
            found = differentiate(grad, arguments, names)
            unread = {name: arguments[name].shape for name in names if name not in found}  # which are empty
            return tuple(
                [found[name] if name in found else grad.new_empty(unread.get(name, 0)) for name in self._variables]
            )

        return operator

    def _differentiate(
        self, values: Sequence[Option], needed: Sequence[bool], result: Tensor | None, grad: Tensor
    ) -> list[Tensor | None]:
        names = [name for name in itertools.compress(self._operands, needed) if name in self._variables]
        grad = grad if result is None else gate(self.schema.decode(values)["activation"], torch, grad, result)
        found = self.backward(grad, tuple([name in names for name in self._variables]), *values)
        return [found[self._variables.index(name)] if name in names else None for name in self._operands]

    def _differentiate_again(
        self, inputs: Sequence[Option], needed: Sequence[bool], result: None, *grads: Tensor
    ) -> list[Tensor | None]:
        """Return the gradients of the backward operator's inputs, which are those of the composite's."""
        (grad, wanted), arguments = inputs[:2], self.schema.decode(inputs[2:])
        weights = dict(itertools.compress(zip(self._variables, grads, strict=True), wanted))

        def gradients(grad: Tensor, variables: dict[str, Tensor]) -> dict[str, Tensor]:
            return self._gradients_in_pytorch(grad, arguments | variables, list(weights))

        variables = {name: arguments[name] for name in self._variables if arguments[name] is not None}
        by_grad, by_name = torch.func.vjp(gradients, grad, variables)[1](weights)
        return [by_grad, None, *map(by_name.get, self._operands)]

    def _sums_in_pytorch(self, arguments: Arguments, for_onnx: bool = False) -> Tensor:
        if self._composite is None:
            raise NotImplementedError(f"{self.declaration.name} has no composite, which this use of it needs")
        composite = onnx.composite_for(self._composite, arguments) if for_onnx else self._composite
        with without_autocast(first := arguments[self.declaration.names["input"]]):
            return composite(**composites.on_each_axis(first, arguments))

    def _in_pytorch(self, *values: Option) -> Tensor:
        arguments, for_onnx = self.schema.decode(values), torch.onnx.is_in_onnx_export()
        if not (torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing()):  # neither can follow a check
            self._check(arguments)
        return composites.activated(self._sums_in_pytorch(arguments, for_onnx), arguments.get("activation"))

    def _gradients_in_pytorch(self, grad: Tensor, arguments: Arguments, names: Sequence[str]) -> dict[str, Tensor]:
        variables = {name: arguments[name] for name in names}
        with without_autocast(grad):
            return torch.func.vjp(lambda changed: self._sums_in_pytorch(arguments | changed), variables)[1](grad)[0]

    def _count_flops(self, arguments: Arguments, result: Tensor) -> int:
        """Count the FLOPs of the product, or of the weighted sum over taps. Sampling is free, as in PyTorch."""
        if "weight" in arguments:
            weighed = arguments["input"] if "output_padding" in arguments else result
            return 2 * weighed.numel() * math.prod(arguments["weight"].shape[1:])
        problem = shapes.prepared_in_outline(self.declaration, arguments).tasks[0].problem
        if isinstance(problem, Warp):
            return 2 * int(problem.multiply_adds)
        operation = cast(Forward, problem).operation
        return 2 * result.numel() * int(operation.taps.total) * (operation.sums_taps and not operation.taps.boxes)

    def _count_backward_flops(self, grad: Tensor, wanted: Sequence[bool], *values: Option, out_val: Tensors) -> int:
        """Count the forward FLOPs once for the samples' gradient, and once for that of what weighs them."""
        names = set(itertools.compress(self._variables, wanted)) - {"bias"}
        *_, last = (name for name in self._variables if name != "parameter")
        weights = "weight" if "weight" in self._variables else last
        return self._count_flops(self.schema.decode(values), grad) * (bool(names - {weights}) + (weights in names))
