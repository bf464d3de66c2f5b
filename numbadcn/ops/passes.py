"""Turns a checked problem into the tasks of its forward or its backward pass."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from numbadcn.core.arrays import Library, Native, library_of
from numbadcn.core.geometry import Window
from numbadcn.core.specs import Spec
from numbadcn.ops.checks import check_pixels
from numbadcn.problems import (
    CLAMPS,
    Backward,
    Forward,
    Grid,
    Operands,
    Operation,
    Predicted,
    Problem,
    Product,
    Solvable,
    Transposed,
)
from numbadcn.problems.warping import Warp
from numbadcn.sampling.rules import PLAIN
from numbadcn.sampling.taps import Taps

# Takes the input's library, an output and the call's operands, and returns that output's final value.
Finish = Callable[[Library, Native, dict[str, Native]], Native]


class Task(NamedTuple):
    """A task is one problem for a backend. Both dicts go from the problem's names of `Operands` to the call's."""

    problem: Problem
    reads: dict[str, str]
    writes: dict[str, str]


class Pass(NamedTuple):
    """A pass has some tasks, the arrays that they write, and what the array library must then do to any of those."""

    tasks: list[Task]
    outputs: Operands[Spec]
    finishes: dict[str, Finish]


def present(specs: Operands[Spec]) -> dict[str, Spec]:
    return {name: spec for name, spec in zip(Operands._fields, specs, strict=True) if spec}


def _same(specs: Operands[Spec]) -> dict[str, str]:
    return {name: name for name in present(specs)}


def gate(activation: str, xp: ModuleType, grad: Native, result: Native) -> Native:
    """Return the gradient before an activation. None passes at or beyond its bounds, and NaN lets it pass."""
    low, high = CLAMPS[activation]
    return xp.where(result <= low if activation == "relu" else (result <= low) | (result >= high), 0, grad)


def forward_pass(problem: Solvable, given: Operands[Spec]) -> Pass:
    if isinstance(problem, Predicted):
        return Pass([Task(problem, _same(given), _same(problem.outputs))], problem.outputs, {})
    outputs = Operands(result=problem.output)
    if isinstance(problem, Warp):
        return Pass([_derivatives(problem, given, outputs)], outputs, {})
    if not isinstance(problem, Transposed):
        return Pass([Task(problem, _same(given), _same(outputs))], outputs, {})
    activation = problem.operation.product and problem.operation.product.activation
    adjoint = Backward(problem.linear_part, Operands(problem.output), problem.deterministic)
    task = Task(adjoint, _same(given._replace(input=None, bias=None)) | {"grad": "input"}, {"input": "result"})  # type: ignore[arg-type]
    return Pass([task], outputs, {"result": functools.partial(_finish, activation)} if activation or given.bias else {})


def _finish(activation: str | None, library: Library, sums: Native, given: dict[str, Native]) -> Native:
    def finish(xp: ModuleType, sums: Native, bias: Native = None) -> Native:
        values = sums
        if bias is not None:
            values += bias.reshape(-1, *[1] * (sums.ndim - 2))
        if activation:
            low, high = CLAMPS[activation]
            values = xp.where(values < low, low, xp.where(values > high, high, values))
        return library.stored(sums, values)

    if (bias := given.get("bias")) is None:
        return library.compute(finish, sums)
    return library.compute(finish, sums, library.adopted(library_of("bias", bias), bias, sums))


def backward_pass(problem: Solvable, given: Operands[Spec], wanted: Operands[Spec], deterministic: bool) -> Pass:
    """Return the pass that writes the `wanted` gradients, from `given.grad`, which is that before any activation."""
    if isinstance(problem, Forward):
        return Pass([_gradients(problem.operation, _same(given), wanted, deterministic)], wanted, {})
    if isinstance(problem, Predicted):
        check_pixels(problem.layer.operation.taps)
        task = Task(problem._replace(outputs=wanted, deterministic=deterministic), _same(given), _same(wanted))
        return Pass([task], wanted, {})
    if isinstance(problem, Warp):
        return Pass([_derivatives(problem._replace(deterministic=deterministic), given, wanted)], wanted, {})
    assert isinstance(problem, Grid | Transposed)
    return _through_the_adjoint(problem, given, wanted)


def _derivatives(problem: Warp, given: Operands[Spec], outputs: Operands[Spec]) -> Task:
    """Return the task for either pass of a `Warp`. A splat's input is the sum's query."""
    places = {"result": problem.derivative, "grad": problem.derivative}
    places |= {"input": "query"} if problem.derivative == "input" else {}
    reads = {places.get(name, name): name for name in present(given._replace(result=None))}  # type: ignore[arg-type]
    writes = {places.get(name, name): name for name in present(outputs)}
    written = Operands(**{place: getattr(outputs, name) for place, name in writes.items()})
    return Task(problem._replace(outputs=written), reads, writes)


def _gradients(operation: Operation, reads: dict[str, str], wanted: Operands[Spec], deterministic: bool = True) -> Task:
    if any(wanted._replace(bias=None)):  # type: ignore[arg-type]
        check_pixels(operation.taps)
    return Task(Backward(operation, wanted, deterministic), reads, _same(wanted))


def _plain(window: Window, image: Spec, grad: Spec, product: Product) -> Operation:
    return Operation(Taps(PLAIN, image.shape[0], window), image.shape[1], product._replace(filters=grad.shape[1]))


def _through_the_adjoint(problem: Grid | Transposed, given: Operands[Spec], wanted: Operands[Spec]) -> Pass:
    """Return the backward pass of a plain or a transposed convolution.

    A convolution and its transpose give each other's input gradient. They share their other gradients, with the input
    and the result's gradient in each other's places.
    """
    is_transposed = isinstance(problem, Transposed) or problem.transposed
    image, grad = ("grad", "input") if is_transposed else ("input", "grad")
    reads = _same(given) | {"input": image, "grad": grad}
    if isinstance(problem, Transposed):
        operation = problem.linear_part
    else:
        assert problem.product
        operation = _plain(problem.window, getattr(given, image), getattr(given, grad), problem.product)
    window, product, tasks, finishes = operation.taps.window, operation.product, [], dict[str, Finish]()
    assert product
    if wanted.input and 0 in given.grad.shape:
        finishes["input"] = lambda library, array, _: library.compute(lambda xp, own: xp.zeros_like(own), array)
    elif wanted.input:
        linear = product._replace(filters=wanted.input.shape[1], activation=None)
        adjoint = (
            Forward(operation, wanted.input)
            if isinstance(problem, Transposed)
            else Grid(window, not is_transposed, linear, wanted.input)
        )
        own = {name: name for name in ("offset", "mask", "parameter", "weight") if name in reads} | {"input": "grad"}
        tasks.append(Task(adjoint, own, {"result": "input"}))
    rest = Operands(offset=wanted.offset, mask=wanted.mask, parameter=wanted.parameter, weight=wanted.weight)
    if is_transposed and wanted.bias:
        sums = _plain(window._replace(out_size=window.size), given.grad, given.grad, product)
        tasks.append(
            _gradients(sums, {"input": "grad", "grad": "grad", "weight": "weight"}, Operands(bias=wanted.bias))
        )
    elif wanted.bias:
        rest = rest._replace(bias=wanted.bias)
    if any(rest) or not tasks:
        tasks.append(_gradients(operation, reads, rest))
    return Pass(tasks, wanted, finishes)
