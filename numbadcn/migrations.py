"""Holds all that files from earlier releases need in order to open. tests/releases has such files.

Pickles name classes and functions by their modules, and lack any attribute that came later. Exported programs name
PyTorch's operators, and hold their arguments in order.
"""

import importlib
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from numbadcn.sampling.rules import DEFAULT

if TYPE_CHECKING:
    from torch import Tensor

    from numbadcn.torch.binding.operators import Operator

# By package, each old module and the one that has its names now.
_MODULES = {
    "numbadcn": {
        **{f"_{name}": f"core.{name}" for name in ("geometry", "lod", "ragged", "regions", "settings")},
        "_arrays.table": "core.tables",
        "_network": "problems.network",
        "_problem": "problems",
        **dict.fromkeys(("ops.backward", "ops.dcn", "ops.deform1d", "ops.dispatch"), ""),
    },
    "numbadcn.torch": {"_originals": "conversion.originals", "_rebinding": "conversion.rebinding"},
}

# The arguments of each operator's default overload, in 0.1.0 and 0.2.0.
_STEPS, _FINISH = "stride padding dilation", "activation precision backend path"
_MOVED, _MIXING = "input offset weight bias mask", f"kernel_size {_STEPS} groups offset_scale remove_center softmax"
_OPERATORS = {
    "conv2d": f"input weight bias {_STEPS} groups {_FINISH}",
    "conv3d": f"input weight bias {_STEPS} groups {_FINISH}",
    "conv_transpose3d": f"input weight bias {_STEPS} groups output_padding {_FINISH}",
    "dcnv3": f"input offset mask {_MIXING} backend rule",
    "dcnv4": f"input offset_mask {_MIXING} backend rule",
    "deform_attention": "value locations weights table sides counts softmax method backend rule",
    "deform_conv2d": f"{_MOVED} {_STEPS} {_FINISH} rule",
    "deform_conv3d": f"{_MOVED} {_STEPS} axes {_FINISH} rule",
    "deform_conv_transpose2d": f"{_MOVED} {_STEPS} groups output_padding {_FINISH} rule",
    "deform_conv_transpose3d": f"{_MOVED} {_STEPS} groups output_padding axes {_FINISH} rule",
    "deform_im2col": f"input offset mask kernel_size {_STEPS} backend rule",
    "deform_psroi_pool": "input rois offset spatial_scale pooled_size output_dim group_size part_size sample_per_part "
    "trans_std backend",
    "deform_roi_pool": "input rois offset output_size spatial_scale sampling_ratio gamma backend",
    "sample": "input points mask backend rule",
    "sample_conv": f"input points weight bias mask {_FINISH} rule",
    "var_conv2d": f"{_MOVED} sizes channels offset_groups stride dilation {_FINISH} rule",
}
_RENAMED = {"table": "sizes", "counts": "points"}
_SQUARES = "pooled_size", "group_size", "part_size"  # each was one int, and is now a list
_LATER_ARGUMENTS = {"rule": None, "deterministic": False, "kernel_size": None, "groups": None, "parameter": None}


def add_old_modules(package: str) -> None:
    """Let pickles import the modules that a package once had."""
    for old, new in _MODULES[package].items():
        sys.modules[f"{package}.{old}"] = importlib.import_module(f"{package}.{new}".rstrip("."))


def with_default_rule(instance: object, state: dict[str, object]) -> None:
    """Be the `__setstate__` of a class whose instances had no sampling rule in 0.1.0."""
    vars(instance).update({"_rule": DEFAULT} | state)


def with_unit_scale(filters: object, state: dict[str, object]) -> None:
    """Be the `__setstate__` of a layer's filters, which had no scale up to 0.2.0."""
    vars(filters).update({"scale": 1.0} | state)


def add_old_overloads(operator: "Operator") -> None:
    """Define an operator's default overloads, which exported programs call, as calls of today's overloads."""
    from numbadcn.torch.binding.routing import LIBRARY

    if not (old_names := _OPERATORS.get(operator.declaration.name, "").split()):
        return
    declaration, types = operator.declaration, dict(word.split()[::-1] for word in operator.schema.words.split(", "))
    new_name = (_RENAMED | {"input": declaration.names["input"]}).get
    old_types = types | dict.fromkeys(_SQUARES, "int")
    words = [f"{old_types[new_name(name, name)]} {name}" for name in old_names if name != "rule"]
    words = [word.replace(" ", "? ") if word in ("Tensor offset", "Tensor mask") else word for word in words]
    names, rule = [new_name(name, name) for name in old_names], ["str? rule=None"] * ("rule" in old_names)
    tensors = [name for name in names[:5] if types[name].startswith("Tensor")]

    def in_order(values: Iterable[object]) -> list[object]:
        arguments = _LATER_ARGUMENTS | dict(zip(names, values, strict=False))
        return [[arguments[name]] if name in _SQUARES else arguments[name] for name in types]

    def backward(grad: "Tensor", *values: list[bool]) -> tuple["Tensor", ...]:
        wanted = set(itertools.compress(tensors, values[len(words)]))
        rest = in_order(values[: len(words)] + values[len(words) + 1 :])
        found = operator.backward(grad, [name in wanted for name in declaration.variables], *rest)
        by_name = dict(zip(declaration.variables, found, strict=True))
        return tuple(by_name.get(name, grad.new_empty(0)) for name in tensors)

    def define(name: str, words: list[str], results: str, run: Callable[..., object]) -> None:
        LIBRARY.define(f"{name}({', '.join(words)}) -> {results}")
        LIBRARY.impl(name, run, "CompositeImplicitAutograd")

    define(declaration.name, words + rule, "Tensor", lambda *values: operator.forward(*in_order(values)))
    more = ["Tensor grad_output", *words, "bool[] wanted", *rule]
    define(f"{declaration.name}_backward", more, f"({', '.join(['Tensor'] * len(tensors))})", backward)
