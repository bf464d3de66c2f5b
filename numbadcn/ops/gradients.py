"""What every convolution's backward pass does: check the output's gradient, undo the activation, pick the gradients."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numbadcn._arrays import Array
from numbadcn._arrays.table import Table
from numbadcn._problem import CLAMPS, Backward, Forward, Grid, Operands
from numbadcn.ops.checks import check_pixels, flag
from numbadcn.ops.dispatch import Route, execute, take_in

INPUT, WEIGHT, BIAS, GRAD = 0, 3, 4, 5  # places in a pass's lists
_PLACES = {name: at for at, name in enumerate(Operands._fields)} | {"batch": INPUT, "offset_mask": 1, "points": 1}
_PLACES |= {"value": INPUT, "locations": 1, "weights": 2, "rois": 2}
_GRADIENTS = {"batch": "input"}

Only = str | Iterable[str] | None


@dataclass(frozen=True, kw_only=True)
class Gradients:
    """The gradient of each operand, with its shape, float type and layout. `None` if absent or not asked for."""

    input: Array = None
    offset: Array = None
    weight: Array = None
    bias: Array = None
    mask: Array = None
    offset_mask: Array = None  # DCNv4's
    points: Array = None
    value: Array = None  # this and the next two are attention's
    locations: Array = None
    weights: Array = None


def _names(only: Only, operands: Iterable[str]) -> tuple[str, ...] | None:
    """A convolution's names are taken for any operation."""
    if only is None:
        return None
    names = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
    known = [name for name in Gradients.__dataclass_fields__ if name in (*Operands._fields, "offset_mask", *operands)]
    if not all(isinstance(name, str) and name in known for name in names):
        raise ValueError(f"only is {only!r}; expected some of {', '.join(map(repr, known))}")
    return names


@functools.lru_cache(maxsize=1024)
def _outputs(specs: tuple[Any, ...], operands: tuple[str, ...], only: tuple[str, ...] | None) -> Operands:
    asked = Gradients.__dataclass_fields__ if only is None else only
    wanted = {_PLACES[name] for name in operands if _GRADIENTS.get(name, name) in asked}
    return Operands(*(specs[at] and specs[at].like() if at in wanted else None for at in range(GRAD)))


def gate(activation: str, xp: Any, grad: Array, output: Array) -> Array:
    """No gradient passes where the activation clamped, its bounds included. NaN lets it pass, as in PyTorch."""
    low, high = CLAMPS[activation]
    return xp.where(output <= low if activation == "relu" else (output <= low) | (output >= high), 0, grad)


class Pass:
    """A checked backward call. Its lists have the operands in the order of `Operands`, then the sums' gradient."""

    def __init__(
        self,
        check: Callable[[tuple[Any, ...]], Forward | Grid],
        operands: dict[str, Array],
        grad_output: Array,
        output: Array,
        only: Only,
        transposed: bool = False,
    ) -> None:
        arrays, libraries, specs = take_in(operands | {"grad_output": grad_output, "output": output})
        self.forward: Any = check(specs[:-2])
        result, activation = self.forward.output, self.forward.product and self.forward.product.activation
        for name, spec in zip(("grad_output", "output"), specs[-2:], strict=True):
            if spec and spec.shape != result.shape:
                raise ValueError(f"{name} has shape {spec.shape}; expected {result.shape}, as the result has")

        (grad, output), (library, other), spec = arrays[-2:], libraries[-2:], specs[-2]
        if activation:
            if output is None:
                raise ValueError(f"output is None; expected the forward result, to undo activation {activation!r}")
            if other is not library:
                output = library.from_numpy(other.to_numpy(output), spec.device)
            grad = library.compute(functools.partial(gate, activation), grad, output)
            spec = library.describe("grad_output", grad)
        leads = transposed or isinstance(self.forward, Grid)  # it is then a convolution's input, and sets its kind
        if leads and library is not libraries[0]:
            library, grad = libraries[0], libraries[0].from_numpy(library.to_numpy(grad), spec.device)
            spec = library.describe("grad_output", grad)
        if spec.dtype != result.dtype:
            grad = library.cast(grad, result.dtype)
            spec = library.describe("grad_output", grad)

        self.arrays: list[Array] = [*[None] * GRAD, grad]
        self.libraries: list[Any] = [*[None] * GRAD, library]
        self.specs: list[Any] = [*[None] * GRAD, spec]
        for name, *operand in zip(operands, arrays, libraries, specs, strict=False):
            at = _PLACES[name]
            self.arrays[at], self.libraries[at], self.specs[at] = operand
        self.outputs = _outputs(tuple(self.specs), tuple(operands), _names(only, operands))

    def run(
        self,
        family: str,
        problem: Any,
        places: Sequence[int | None],
        backend: str | None,
        path: str | None,
        tables: tuple[Table, ...] = (),
    ) -> Any:
        """Run a problem on the operands at some `places` in the lists."""
        if isinstance(problem, Backward) and any(problem.outputs[:BIAS]):
            check_pixels(problem.operation.taps)
        lists = self.arrays, self.libraries, self.specs
        arrays, libraries, specs = ([None if at is None else each[at] for at in places] for each in lists)
        return execute(family, problem, arrays, libraries, tuple(specs), backend, path, tables)

    def differentiate(
        self, family: str, deterministic: bool, backend: str | None, path: str | None = None, *tables: Table
    ) -> Any:
        """Run the backward pass of the forward call's `Operation`."""
        problem = Backward(self.forward.operation, self.outputs, flag("deterministic", deterministic))
        return self.run(family, problem, range(GRAD + 1), backend, path, tables)


def gradients(found: Operands | Route) -> Any:
    return found if isinstance(found, Route) else Gradients(**found._asdict())
