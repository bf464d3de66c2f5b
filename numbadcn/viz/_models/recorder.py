"""Makes a layer of each sampling call of a PyTorch model, with its place among the others."""

import uuid

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from numbadcn.ops.declaration import Arguments
from numbadcn.viz._layer import AnyLayer
from numbadcn.viz._models.calls import Args, Call, Function, Kwargs
from numbadcn.viz._models.flow import Flow, tensors_in
from numbadcn.viz._models.watching import Watcher, in_eval_mode
from numbadcn.viz._paths import INPUT, Origin, ancestors_of


class _ThroughPython(TorchDispatchMode):
    """This mode calls each operator again from Python, so that a `Watcher` sees scripted code and extensions."""

    def __torch_dispatch__(self, function: Function, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        return function(*args, **kwargs or {})


class Recorder(Watcher):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._flow, self._run = Flow(), uuid.uuid4().hex
        self._ancestors: list[frozenset[int]] = []  # of each call
        self._layers: list[AnyLayer] = []

    def record(self, args: Args, kwargs: Arguments) -> list[AnyLayer]:
        for tensor in [each for each in tensors_in((args, kwargs)) if each.is_floating_point()][:1]:
            is_image = tensor.dim() == 4 and tensor.shape[1] <= tensor.shape[3]  # else its channels may come last
            self._flow.start(INPUT, tensor, 1 if is_image else None)
        with in_eval_mode(self.model), torch.no_grad(), self.attached(), _ThroughPython():
            self.model(*args, **kwargs)
        return self._layers

    def on_call(self, name: str, call: Call) -> torch.Tensor:
        links, number = self._flow.links(call.input, call.channel_axis), len(self._ancestors)
        self._ancestors.append(ancestors_of(links, self._ancestors))
        result, links = call.run(), () if call.writes else links
        layers = call.layers(name)
        for part, layer in layers.items():
            is_moved = self._flow.is_moved(links, layer.input_size)
            layer._origin = Origin(self._run, number, part, links, self._ancestors[number], is_moved)
        self._layers += layers.values()
        axis, is_lost = None if call.writes else call.channel_axis, call.writes or not layers
        self._flow.start(number, result, axis, name if is_lost else None)
        return result

    def on_other(self, function: Function, args: Args, kwargs: Arguments, result: object) -> None:
        self._flow.pass_on(function, args, kwargs, result, self.innermost.name)
