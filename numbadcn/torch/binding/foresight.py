"""Starts building every GPU kernel that a training run can need, side by side, when its first step begins."""

import itertools
import math
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from numbadcn.core.arrays import library_of
from numbadcn.core.geometry import size_behind
from numbadcn.core.kernel_cache import Entry
from numbadcn.core.settings import usable_cores
from numbadcn.core.specs import Spec
from numbadcn.core.waiting import imported
from numbadcn.ops.calls import Call, Wanted, options_key
from numbadcn.ops.prepared import Prepared

if TYPE_CHECKING:
    from numbadcn.cuda.runtime.program import Card

_LEAST_CORES = 4  # with fewer, kernels that may never be used would hold up those that are needed

layers: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # every deformable module
_foreseen_layers: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_foreseen_kinds: set[tuple[object, ...]] = set()


def foresee(call: Call, wanted: tuple[str, ...]) -> None:
    """Request the kernels of a convolution's two passes, and those of the other modules, if it is of a new kind."""
    if (weight := call.given.get("weight")) is None:
        return
    if (kind := (call.declaration, weight.shape, call.given["input"].dtype, wanted)) in _foreseen_kinds:
        return
    _foreseen_kinds.add(kind)
    if usable_cores() >= _LEAST_CORES and not call.path and (forward := call.prepared()[0]).backend == "cuda":
        request(list(passes(call, wanted)), imported("numbadcn.cuda.runtime.driver").gpu(forward.device).card)


def passes(call: Call, wanted: tuple[str, ...]) -> Iterator[Prepared]:
    """Yield both passes of a call, and of a like call of each kind of module that has not been foreseen yet."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    for each, names in [(call, wanted), *((other, tuple(other.given)) for other in _other_calls(call))]:
        try:
            yield from each.with_backward(Wanted(names, deterministic))
        except ValueError:  # the layer does not take such a call, and will say so itself if it gets one
            continue


def _spec(tensor: torch.Tensor) -> Spec:
    return library_of("operand", tensor).describe("operand", tensor)


def _filters(layer: nn.Module, like: torch.Tensor, prefix: str = "") -> dict[str, object]:
    """Return the specs of a module's weight and bias, or nothing if they are sharded, computed or on another device."""
    own = dict(layer.named_parameters(recurse=False))
    if type(own.get("weight")) is not nn.Parameter or (own["weight"].device, own["weight"].ndim) != (
        like.device,
        like.ndim,
    ):
        return {}
    return {prefix + name: _spec(own[name]) if name in own else None for name in ("weight", "bias")}


def _other_calls(call: Call) -> Iterator[Call]:
    """Yield a call with the same types, layouts and size of result for each kind of module that runs as `call` does."""
    if call.declaration.name not in ("predicted_conv", "deform_conv2d"):
        return
    like, own, is_whole = call.given["input"], call.arguments(), "predictor_weight" in call.given
    (items, _, *size), kinds = call.prepared()[0].results["result"].shape, {}

    def resized(tensor: torch.Tensor, channels: int, size: tuple[int, ...]) -> Spec:
        spec = _spec(tensor)
        return Spec.dense((items, channels, *size), spec.dtype, spec.channels_last)._replace(device=spec.device)

    for layer in list(layers):
        if layer in _foreseen_layers or not (changes := _filters(layer, like)):
            continue
        reading = size_behind(tuple(size), layer.kernel_size, layer.stride, 0, layer.dilation)
        changes |= {
            name: getattr(layer, name) for name in ("stride", "dilation", "interpolation", "border", "activation")
        }
        changes |= {"input": resized(like, layer.in_channels, reading), "padding": 0}
        if is_whole and (predictor := getattr(layer, "predictor", None)):
            changes |= {"modulated": layer.modulated, "axes": layer.axes} | _filters(predictor, like, "predictor_")
        elif is_whole:  # its predictor is in the module around it, and is likely to have as many filters as this call's
            filters = _spec(call.given["predictor_weight"])
            shape = filters.shape[0], layer.in_channels, *layer.kernel_size
            guess = Spec.dense(shape, filters.dtype, filters.channels_last)
            changes["predictor_weight"] = guess._replace(device=filters.device)
        else:
            samples = getattr(layer, "deformable_groups", 1) * math.prod(layer.kernel_size)
            moves = [(name, each) for name, each in (("offset", 2), ("mask", 1)) if name in call.given]
            changes |= {name: resized(call.given[name], each * samples, tuple(size)) for name, each in moves}
        kinds[options_key(*changes.values())] = changes
        _foreseen_layers.add(layer)
    yield from (call.declaration.call(own | changes) for changes in kinds.values())


def request(prepared: list[Prepared], card: "Card") -> None:
    """Start building the passes' kernels, and then their candidates for other sizes, without waiting.

    Listing candidates takes a while. So the cache keeps a note of their files, and a later start only looks for those.
    """
    builders = imported("numbadcn.cuda.runtime.builders")
    own = [[build for program in each.programs(card) for build in program.builds(card)] for each in prepared]
    builders.request(dict.fromkeys(itertools.chain(*own)))
    for each, builds in zip(prepared, own, strict=True):
        note = Entry("foreseen", "candidates", (card, [builders.entry_of(build).path.name for build in builds]))
        files = (note.read() or b"").decode().split()
        if not files or not all(note.path.with_name(file).exists() for file in files):
            found = builders.request(each.candidates(card))
            note.write(" ".join(builders.entry_of(build).path.name for build in found).encode())
