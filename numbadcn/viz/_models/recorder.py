"""Makes a layer of each sampling call of a PyTorch model, with its place among the others and over the pictures."""

import math
import uuid

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from numbadcn.ops.declaration import Arguments
from numbadcn.viz._backdrop import Backdrop, Inputs
from numbadcn.viz._layer import AnyLayer, Layer
from numbadcn.viz._models.calls import Args, Call, Function, Kwargs, pytorchs_grid_call
from numbadcn.viz._models.flow import Flow, tensors_in
from numbadcn.viz._models.images import Images, images_in, inputs_of, own_backdrop
from numbadcn.viz._models.watching import Watcher, in_eval_mode
from numbadcn.viz._paths import INPUT, Link, Origin, ancestors_of


class _ThroughPython(TorchDispatchMode):
    """This mode calls each operator again from Python, so that a `Watcher` sees scripted code and extensions."""

    def __torch_dispatch__(self, function: Function, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        return function(*args, **kwargs or {})


def _largest_map(layer: AnyLayer, whole: torch.Tensor) -> torch.Tensor:
    """Return the largest map (N, H, W, ...) of what has a layer's `whole` input, as (N, pixels, ...)."""
    sizes = [layer.input_size] if isinstance(layer, Layer) else layer.sizes
    start = sum(map(math.prod, sizes[: sizes.index(layer.input_size)]))
    return whole[:, start : start + math.prod(layer.input_size)].unflatten(1, layer.input_size)


class Recorder(Watcher):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._flow, self._run, self._inputs = Flow(), uuid.uuid4().hex, Inputs()
        self._ancestors: list[frozenset[int]] = []  # of each call
        self._layers: list[AnyLayer] = []
        self._passages: dict[int, AnyLayer] = {}  # by the number of the call

    def record(self, args: Args, kwargs: Arguments) -> list[AnyLayer]:
        for tensor in [each for each in tensors_in((args, kwargs)) if each.is_floating_point()][:1]:
            self._flow.start(INPUT, tensor)
        self._inputs = inputs_of(images := images_in(args, kwargs))
        self._flow.start_pictures(images)
        with in_eval_mode(self.model), torch.no_grad(), self.attached(), _ThroughPython():
            self.model(*args, **kwargs)
        return self._layers

    def on_call(self, name: str, call: Call) -> torch.Tensor:
        result, layers = call.run(), call.layers(name)
        self._place(name, call, layers, result)
        self._layers += layers.values()
        return result

    def on_other(self, function: Function, args: Args, kwargs: Arguments, result: object) -> None:
        if (call := pytorchs_grid_call(function, args, kwargs)) and isinstance(result, torch.Tensor) and result.numel():
            layers = call.layers(name := f"{self.innermost.name} (grid_sample)")
            if self._place(name, call, layers, result):  # which is no entry of the record, but which traces pass
                self._passages[len(self._ancestors) - 1] = layers[0]
        else:
            self._flow.pass_on(function, args, kwargs, result, self.innermost.name)

    def _place(self, name: str, call: Call, layers: dict[int, AnyLayer], result: torch.Tensor) -> frozenset[int]:
        """Give a call's layers their origins and backdrops, and follow its result. Return the call's ancestors."""
        layer, number, axes = layers.get(0), len(self._ancestors), call.input_axes
        is_list = not isinstance(layer, Layer | None)
        links = self._flow.links(call.input, None if call.writes else axes, is_list)
        self._ancestors.append(ancestors := ancestors_of(links, self._ancestors))
        over = self._flow.pictures_under(call.input, axes) if axes and layer else None
        places = None if over is None or not isinstance(layer, Layer) else call.result_places(layer)
        after = None if over is None or places is None else self._flow.atlas.sampled(over, places)
        if layer and axes:
            seen = (after, result, (1,)) if call.writes else (over, call.input, axes)
            layer._backdrop = self._backdrop(layer, *seen)
        passages = tuple(each for at, each in self._passages.items() if at in ancestors)
        for part, each in layers.items():
            if not axes and each.offset.size:
                each._backdrop = own_backdrop(self._inputs, Images(call.plane(part, result), 1))
            each.writes, is_moved = call.writes, bool(each._backdrop and each._backdrop.charts is not None)
            own: tuple[Link, ...] = () if call.writes else links
            each._origin = Origin(self._run, number, part, own, ancestors, is_moved, passages)
        is_lost = call.writes or not layers or (is_list and not call.output_axes)
        self._flow.start(number, result, None if is_lost else call.output_axes, name if is_lost else None, is_list)
        if after is not None and call.output_axes:
            self._flow.lay(result, after, call.output_axes)
        return ancestors

    def _backdrop(
        self, layer: AnyLayer, numbers: torch.Tensor | None, tensor: torch.Tensor, axes: tuple[int, ...]
    ) -> Backdrop:
        """Return the backdrop of a layer over a `tensor` with channels along `axes`, whose pixels have `numbers`."""
        if numbers is not None:
            charts: np.ndarray = self._flow.atlas.charts(_largest_map(layer, numbers.flatten(1)))
            if found := Backdrop.of_charts(self._inputs, charts):
                return found
        channels = tensor.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
        channels = channels if channels.shape[-1] == 3 else channels.mean(-1, keepdim=True)
        return own_backdrop(self._inputs, Images(_largest_map(layer, channels.flatten(1, -2)), 3))
