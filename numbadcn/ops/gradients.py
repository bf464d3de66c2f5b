"""What every convolution's backward pass does: check the output's gradient, undo the activation, pick the gradients."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numbadcn._arrays import Array
from numbadcn._arrays.table import Table
from numbadcn._geometry import SIDE_LIMIT
from numbadcn._problem import CLAMPS, Backward, Deformation, Grid, RaggedGrid, Wanted
from numbadcn.ops.dispatch import Route, execute, take_in

INPUT, WEIGHT, BIAS, GRAD, ALL = 0, 3, 4, 5, range(6)  # places in a pass's lists

Only = str | Iterable[str] | None


@dataclass(frozen=True, kw_only=True)
class Gradients:
    """The gradient of each operand, with its shape, float type and layout. `None` if absent or not asked for."""

    input: Array = None
    offset: Array = None
    weight: Array = None
    bias: Array = None
    mask: Array = None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return value


def check_pixels(problem: Backward) -> None:
    """The kernels number an item's pixels, or a whole ragged batch's, in 32 bits."""
    pixels = problem.ragged[0] if problem.ragged else math.prod(problem.window.size)
    if pixels >= SIDE_LIMIT and any(problem.outputs[:4]):
        whole = "ragged batch" if problem.ragged else "item"
        raise ValueError(f"input has {pixels} pixels in one {whole}; expected less than 2**30 for gradients")


def _names(only: Only) -> tuple[str, ...]:
    if only is None:
        return Wanted._fields
    names = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
    if not all(isinstance(name, str) and name in Wanted._fields for name in names):
        raise ValueError(f"only is {only!r}; expected some of {', '.join(map(repr, Wanted._fields))}")
    return names


@functools.lru_cache(maxsize=1024)
def _outputs(specs: tuple[Any, ...], names: tuple[str, ...]) -> Wanted:
    return Wanted(
        *(spec and spec.like() if name in names else None for name, spec in zip(Wanted._fields, specs, strict=False))
    )


def gate(activation: str, xp: Any, grad: Array, output: Array) -> Array:
    """No gradient passes where the activation clamped, its bounds included. NaN lets it pass, as in PyTorch."""
    low, high = CLAMPS[activation]
    return xp.where(output <= low if activation == "relu" else (output <= low) | (output >= high), 0, grad)


class Pass:
    """A checked backward call. Its lists have the operands in the order of `Wanted`, then the sums' gradient."""

    def __init__(
        self,
        check: Callable[[tuple[Any, ...]], Deformation | Grid | RaggedGrid],
        operands: dict[str, Array],
        grad_output: Array,
        output: Array,
        only: Only,
    ) -> None:
        arrays, libraries, specs = take_in(operands | {"grad_output": grad_output, "output": output})
        self.forward: Any = check(specs[:-2])
        result, activation = self.forward.output, self.forward.product.activation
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
        if library is not libraries[0] and isinstance(self.forward, Grid):  # it leads a convolution, so sets its kind
            library, grad = libraries[0], libraries[0].from_numpy(library.to_numpy(grad), spec.device)
            spec = library.describe("grad_output", grad)
        if spec.dtype != result.dtype:
            grad = library.cast(grad, result.dtype)
            spec = library.describe("grad_output", grad)

        gap = [None] * (len(Wanted._fields) - len(operands))  # a plain convolution has no offset or mask
        self.arrays = [arrays[0], *gap, *arrays[1:-2], grad]
        self.libraries = [libraries[0], *gap, *libraries[1:-2], library]
        self.specs: tuple[Any, ...] = (specs[0], *gap, *specs[1:-2], spec)
        self.outputs = _outputs(self.specs, _names(only))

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
        if isinstance(problem, Backward):
            check_pixels(problem)
        lists = self.arrays, self.libraries, self.specs
        arrays, libraries, specs = ([None if at is None else each[at] for at in places] for each in lists)
        return execute(family, problem, arrays, libraries, tuple(specs), backend, path, tables)


def gradients(found: Wanted | Route) -> Any:
    return found if isinstance(found, Route) else Gradients(**found._asdict())
