"""Deformable convolution of signals, which the kernels take as volumes of one row."""

from collections.abc import Callable
from typing import Any

from numbadcn._arrays import Array, library_of
from numbadcn._geometry import Padding, PerAxis, frozen_steps, padding_pairs, per_axis
from numbadcn._problem import Forward, Spec
from numbadcn.ops.backward import deform_conv3d_backward
from numbadcn.ops.deform import check_convolution, deform_conv3d
from numbadcn.ops.dispatch import Route
from numbadcn.ops.gradients import Gradients, Only
from numbadcn.sampling.rules import Borders, Interpolations, along_axes


def deform_conv1d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Array:
    """`deform_conv2d` for signals (N, C, W), a weight (O, C / groups, k), and an offset and mask (N, G * k, Wo)."""
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    given = _as_volumes(operands, (stride, padding, dilation), interpolation, border)
    return as_signals(deform_conv3d(**given, activation=activation, precision=precision, backend=backend, path=path))


def deform_conv1d_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `deform_conv1d`, as in `deform_conv2d_backward`."""
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    results = {"grad_output": grad_output, "output": output}
    given = _as_volumes(operands | results, (stride, padding, dilation), interpolation, border)
    given |= {"activation": activation, "precision": precision, "backend": backend, "path": path}
    return as_signals(deform_conv3d_backward(**given, only=only, deterministic=deterministic))


def volume_options(stride: Any, padding: Any, dilation: Any, interpolation: Any, border: Any) -> dict[str, Any]:
    """The keywords of `deform_conv3d` for those of `deform_conv1d`."""
    return {
        "stride": (1, 1, *per_axis("stride", stride, 1)),
        "padding": (0, 0, *padding_pairs(padding, 1)),
        "dilation": (1, 1, *per_axis("dilation", dilation, 1)),
        "axes": "x",
        "interpolation": along_axes("interpolation", interpolation, 1),
        "border": along_axes("border", border, 1),
    }


def _as_volumes(arrays: dict[str, Array], steps: tuple[Any, ...], *rule: Any) -> dict[str, Any]:
    volumes = as_volumes(arrays, lambda specs: check_convolution(specs, *frozen_steps(*steps), None, None, 1, (2,)))
    return volumes | volume_options(*steps, *rule)


def as_volumes(arrays: dict[str, Array], check: Callable[[tuple[Any, ...]], Forward]) -> dict[str, Any]:
    """They are checked as signals first, so that an error has the caller's shapes."""
    optional = "mask", "bias", "output"
    given = {name: each for name, each in arrays.items() if each is not None or name not in optional}
    specs = {name: Spec.dense(library_of(name, each).outline(name, each).shape, "") for name, each in given.items()}
    operands = tuple(map(specs.get, ("input", "offset", "mask", "weight", "bias")))
    shape = check(operands).output.shape
    for name in ("grad_output", "output"):
        if name in specs and specs[name].shape != shape:
            raise ValueError(f"{name} has shape {specs[name].shape}; expected {shape}, as the result has")
    volumes = {
        name: library_of(name, each).compute(lambda _, array: array[:, :, None, None], each)
        for name, each in given.items()
        if name != "bias"
    }
    return given | volumes


def as_signals(found: Any) -> Any:
    """A result, or each gradient."""
    if isinstance(found, Gradients):
        return Gradients(**{name: as_signals(each) for name, each in vars(found).items()})
    if found is None or isinstance(found, Route):
        return found
    return library_of("result", found).compute(lambda _, each: each[:, :, 0, 0] if each.ndim > 1 else each, found)
