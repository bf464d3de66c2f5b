"""Recognises the operations of other codebases, by their names, by their arguments and by a trial."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from numbadcn.torch import functions
from numbadcn.torch.conversion.originals import (
    BY_NAME,
    _attend,
    _attend_from_starts,
    _attend_packed,
    _attend_to_levels,
    _attend_to_planes,
    _AttentionCore,
    _dcnv3,
    _dcnv4,
    _deform_conv,
    _modulated_deform_conv,
    _psroi_pool,
)
from numbadcn.torch.conversion.restricted import Restricted
from numbadcn.torch.conversion.trials import Arguments, Operation, agrees

Foreign = Any  # another codebase's function or `autograd.Function`, whose members are found by inspection


class Unconvertible(Exception):
    """A layer must stay as it is. The message says why."""


_ATTENTIONS = {_attend, _attend_from_starts, _attend_packed}
_LAYOUTS = _attend, _attend_to_planes, _attend_to_levels  # what a function with one of `_attend`'s names may be
_CONSTANT = str | int | float | FunctionType | None  # what an option may be; a tensor could change after the trial
_MIXING = (
    *(f"{what}_{axis}" for what in ("kernel", "stride", "pad", "dilation") for axis in "hw"),
    *("group", "group_channels", "offset_scale", "im2col_step", "remove_center"),
)
# The ways in which the originals' arguments go on, past those that ours name. mmcv's `bias` must be False.
_UNNAMED: dict[Callable[..., Tensor], list[tuple[str, ...]]] = {
    _deform_conv: [("im2col_step",), ("bias", "im2col_step")],
    _modulated_deform_conv: [("groups", "deformable_groups", "im2col_step"), ("deformable_groups",)],
    _psroi_pool: [("group_size", "part_size", "sample_per_part", "trans_std")],
    _dcnv3: [_MIXING],
    _dcnv4: [_MIXING],
    _attend_from_starts: [("im2col_step",)],
    _attend_packed: [("im2col_step", "K")],
}
# What ours take an argument to be that is left out.
_DEFAULTS = {
    **dict.fromkeys(("stride", "dilation", "groups", "deformable_groups", "group_size", "spatial_scale"), 1),
    **dict.fromkeys(("padding", "sampling_ratio", "trans_std", "remove_center"), 0),
    **dict.fromkeys(("part_size", "num_points_list", "value_spatial_shapes_hw")),
    **{"gamma": 0.1, "sample_per_part": 4, "method": "default"},
}


def _parameters(function: Callable[..., object]) -> dict[str, object]:
    """Return the default of each of a function's arguments, by the name that our operations have for it."""
    found = inspect.signature(function).parameters.values()
    return {each.name.replace("deform_groups", "deformable_groups"): each.default for each in found}


def _takes_the_same(theirs: dict[str, object], ours: Callable[..., Tensor]) -> bool:
    """Return whether `theirs` are the arguments of `ours`. Forks keep a name, and change the order or the defaults."""
    parameters = inspect.signature(ours).parameters.values()
    named = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    return any((*named, *rest)[: len(theirs)] == tuple(theirs) for rest in _UNNAMED.get(ours, [()])) and all(
        theirs[name] in (inspect.Parameter.empty, usual, (usual, usual))
        for name, usual in _DEFAULTS.items()
        if name in theirs
    )


def is_unpatched(function: object, module: str) -> bool:
    """Return whether `function` was written in `module`, and so is not something that a user has put in its place."""
    return inspect.isfunction(function) and function.__globals__.get("__name__") == module


def _named(value: Foreign) -> tuple[Foreign, Callable[..., Tensor] | None]:
    """Return the function or `autograd.Function` that `value` stands for, and the operation of ours with its name."""
    if inspect.isroutine(value) and getattr(value, "__name__", "") == "apply":
        value = getattr(value, "__self__", None)
    is_function = inspect.isfunction(value) or (inspect.isclass(value) and issubclass(value, torch.autograd.Function))
    return value, BY_NAME.get(value.__name__) if is_function else None


def _arguments_of(owner: Foreign) -> dict[str, object]:
    if inspect.isfunction(owner):
        return _parameters(owner)
    has_context = owner.setup_context is torch.autograd.Function.setup_context
    return dict(list(_parameters(owner.forward).items())[has_context:])


def ours_for(value: object) -> Callable[..., Tensor] | None:
    """Return our operation for a function, an `autograd.Function` or its `apply`, by its name and arguments."""
    module = "torchvision.ops.deform_conv"
    if value is getattr(sys.modules.get(module), "deform_conv2d", None) and is_unpatched(value, module):
        return functions.deform_conv2d
    owner, ours = _named(value)
    return ours if ours and _takes_the_same(_arguments_of(owner), ours) else None


def function_in(value: object) -> object:
    """Return the function of a `functools.partial`, or else `value` itself."""
    return value.func if type(value) is functools.partial and not inspect.isclass(value.func) else value


def has_attentions_name(name: str, value: object) -> bool:
    """Return whether a variable, or the function that it holds, is named as a known attention is."""
    return BY_NAME.get(name) in _ATTENTIONS or _named(function_in(value))[1] in _ATTENTIONS


class _Candidate(NamedTuple):
    """A candidate is an operation of ours that may stand for another codebase's, whose first arguments are `names`."""

    ours: Operation
    names: tuple[str, ...]
    chosen: Arguments  # the values that a `functools.partial` gives to later arguments, which ours is not given


def _candidates(owner: Foreign, named: Operation, keywords: Arguments) -> Iterator[_Candidate]:
    """Yield what a function or an `autograd.Function` may be, by its arguments. `named` is ours of its name."""
    arguments = _arguments_of(owner)
    if named is not _attend or inspect.isclass(owner):
        if _takes_the_same(arguments, named):
            yield _Candidate(named, tuple(arguments), {})
        return
    for has_method, ours in itertools.product((True, False), _LAYOUTS):  # some differ in the discrete method alone
        known = _parameters(ours).keys() - (set() if has_method else {"method"})
        shared = {name: arguments[name] for name in itertools.takewhile(known.__contains__, arguments)}
        options = {name: keywords.get(name, default) for name, default in arguments.items() if name not in shared}
        if (
            "attention_weights" in shared
            and _takes_the_same(shared, ours)
            and all(isinstance(each, _CONSTANT) for each in options.values())
        ):
            yield _Candidate(ours, tuple(shared), {name: keywords[name] for name in options if name in keywords})


def _tried(value: Foreign, keywords: Arguments) -> tuple[Operation | None, bool]:
    """Return what is to run in place of `value`, when it is given `keywords`, and whether no trial was possible."""
    owner, named = _named(value)
    if not named or getattr(owner, "apply", None) is named:  # torchvision's own, or a stand-in
        return ours_for(value), False
    is_class, fault = inspect.isclass(owner), "takes other arguments"
    theirs = owner.apply if value is owner and is_class else value
    for ours, names, chosen in _candidates(owner, named, keywords):
        if (verdict := agrees(theirs, ours, names, is_class, tuple(chosen.items()))) is not False:
            has_options = len(names) < len(_arguments_of(owner))
            return Restricted(theirs, ours, len(names), chosen) if has_options else ours, verdict is None
        fault = "gives other results on a small input, or refuses it"
    given = ", ".join(f"{name}={each!r:.40}" for name, each in keywords.items())
    raise Unconvertible(
        f"its {owner.__name__}{f', with {given},' * bool(given)} is not the known operation of that name: it {fault}"
    )


def tried_for(value: Foreign) -> Operation | None:
    """Return our operation for a known one, or for a `functools.partial` of it, after a trial.

    `Unconvertible` is raised if only its name is that of a known one.
    """
    if function_in(value) is value:
        return _tried(value, {})[0]
    ours, _ = _tried(value.func, value.keywords)
    return ours and functools.partial(ours, *value.args, **value.keywords)


def is_untried(value: object) -> bool:
    """Return whether an operation that `tried_for` accepts cannot run on this machine, and so cannot be compared."""
    return _tried(function_in(value), getattr(value, "keywords", {}))[1]


def check_attention_core(kind: Foreign) -> None:
    """Raise `Unconvertible` unless a class of transformers computes what `_AttentionCore` does."""
    names = tuple(_parameters(_AttentionCore.forward))
    if tuple(_parameters(kind.forward)) != names or not agrees(
        _forward_of(kind, kind.forward), _forward_of(_AttentionCore, _AttentionCore.forward), names[1:], False
    ):
        raise Unconvertible("it takes other arguments than the known operation of its name, or gives other results")


@functools.cache
def _forward_of(kind: type, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    layer: nn.Module = object.__new__(kind)
    nn.Module.__init__(layer)
    return functools.partial(forward, layer)
