"""Runs a layer that is someone else's as `DCN` runs: with its predictor, its cuts and its sigmoid in one call.

`tracing` turns the layer's `forward` into a graph, and `matching` rewrites that. The graph runs in place of `forward`
only while the `facts` that the trace rested on still hold, and while nothing could see the difference.
"""

import functools
import inspect
import math
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from numbadcn.torch import functions
from numbadcn.torch.binding.predicted import can_run_whole
from numbadcn.torch.binding.routing import is_watched
from numbadcn.torch.conversion.joining.facts import as_test
from numbadcn.torch.conversion.joining.matching import join_operations
from numbadcn.torch.conversion.joining.tracing import UNJOINED, Tracer
from numbadcn.torch.conversion.originals import _dcn_v2_conv, _deform_conv, _modulated_deform_conv
from numbadcn.torch.conversion.rebinding import _new_converted
from numbadcn.torch.conversion.trials import Operation

CONVOLUTIONS = functions.deform_conv2d, _deform_conv, _modulated_deform_conv, _dcn_v2_conv
_MOST_TRACES = 64  # of one `forward`. One that reads a counter would otherwise be traced at every call


class _Trace(NamedTuple):
    inputs: int
    test: Callable[[nn.Module], bool]
    run: Callable[..., object] | None  # takes the layer and its inputs; `None` if nothing could be joined

    def holds(self, layer: nn.Module, inputs: int) -> bool:
        try:
            return inputs == self.inputs and self.test(layer)
        except (AttributeError, KeyError, ValueError):
            return False


class Joiner:
    """A joiner keeps the traces of one `forward`, for all the layers that have it."""

    def __init__(self, forward: FunctionType) -> None:
        self._forward, self._traces = forward, list[_Trace]()
        self._latest = weakref.WeakKeyDictionary[nn.Module, _Trace]()

    def operation_for(self, value: object) -> Operation | None:
        """Return our deformable convolution for a callable that is one."""
        return next((each for each in CONVOLUTIONS if each is value), None)

    def suits(self, input: Tensor) -> bool:
        return can_run_whole(input)

    def _trace(self, layer: nn.Module, inputs: int) -> _Trace:
        tracer, run = Tracer(self.operation_for), None
        try:
            tracer.trace(layer, self._forward, inputs)
            if join_operations(tracer.graph, tracer.operations):
                run = functools.partial(fx.GraphModule({}, tracer.graph).forward.__func__, None)
        except Exception:  # any error of the layer's own will come again when its `forward` runs
            run = None
        return _Trace(
            inputs, as_test(tracer.facts, [(each.value, each.facts) for each in tracer.outside.values()]), run
        )

    def joined(self, layer: nn.Module, inputs: int) -> Callable[..., object] | None:
        """Return what can run in place of `forward`, on a layer as it now is and on some number of tensors."""
        if (trace := self._latest.get(layer)) and trace.holds(layer, inputs):
            return trace.run
        if not (trace := next((each for each in self._traces if each.holds(layer, inputs)), None)):
            if len(self._traces) >= _MOST_TRACES:
                return None
            self._traces.append(trace := self._trace(layer, inputs))
        self._latest[layer] = trace
        return trace.run

    def _chosen(self, layer: nn.Module, args: tuple[Tensor, ...]) -> Callable[..., object] | None:
        if torch.compiler.is_compiling() or {Tensor} != set(map(type, args)) or is_watched(args):
            return None
        return self.joined(layer, len(args)) if self.suits(args[0]) and all(map(Tensor.numel, args)) else None

    def forward(self, base: type[nn.Module] | None = None) -> FunctionType:
        """Return a `forward` to replace the old one, or to override it in a subclass of `base`, which may be patched.

        It has the old one's globals, where TorchScript looks for the names in that one's source.
        """
        old, chosen = self._forward, self._chosen

        def forward(layer: nn.Module, /, *args: Tensor, **kwargs: object) -> object:
            usual = old if base is None else base.forward
            return ((usual is old and not kwargs and chosen(layer, args)) or usual)(layer, *args, **kwargs)

        code = forward.__code__.replace()  # `torch.compile` keeps its cache on the code
        new = FunctionType(code, old.__globals__, None, None, forward.__closure__)
        functools.update_wrapper(new, old)
        UNJOINED[new] = old
        return new


def own_forward(layer: nn.Module) -> FunctionType | None:
    """Return the `forward` of a layer's class, unless that is PyTorch's, ours, or one that already joins."""
    forward = inspect.getattr_static(type(layer), "forward", None)
    is_foreign = isinstance(forward, FunctionType) and str(forward.__module__).partition(".")[0] not in (
        "torch",
        "numbadcn",
    )
    return forward if is_foreign and forward not in UNJOINED else None


def may_predict(layer: nn.Module) -> bool:
    """Return whether a layer is a convolution with a whole number of filters for each of its taps."""
    return isinstance(layer, nn.Conv2d) and layer.out_channels % math.prod(layer.kernel_size) == 0


@functools.cache
def _subclass(kind: type, forward: FunctionType) -> tuple[type[nn.Module], Joiner]:
    def reduce(layer: nn.Module, protocol: int) -> tuple[object, ...]:
        return _new_joined, (original,), layer.__getstate__()

    joiner, original = Joiner(forward), vars(kind).get("_converted_from", kind)
    members = {"forward": joiner.forward(kind), "__reduce_ex__": reduce, "_converted_from": original}
    return type(kind.__name__, (kind,), members | {"__module__": __name__, "__doc__": kind.__doc__}), joiner


def joined_class(layer: nn.Module) -> type[nn.Module] | None:
    """Return a subclass of the same name that joins an operation to its predictor, if this layer has such a pair."""
    if not (any(map(may_predict, layer.children())) and (forward := own_forward(layer))) or "forward" in vars(layer):
        return None
    kind, joiner = _subclass(layer.__class__, forward)
    inputs = forward.__code__.co_argcount - len(forward.__defaults__ or ()) - 1
    return kind if inputs > 0 and joiner.joined(layer, inputs) else None


def _new_joined(kind: type[nn.Module]) -> nn.Module:
    """Return an empty layer for a pickle, which names this function."""
    layer = _new_converted(kind)
    if forward := own_forward(layer):
        layer.__class__ = _subclass(layer.__class__, forward)[0]
    return layer
