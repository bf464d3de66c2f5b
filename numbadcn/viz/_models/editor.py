"""Runs a model's sampling calls with other offsets and masks."""

import fnmatch
import math
import numbers
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from numbadcn.core.arrays import Native
from numbadcn.viz._models.calls import Call
from numbadcn.viz._models.recording import Chosen
from numbadcn.viz._models.watching import Watcher, check_model, in_eval_mode

# Takes a call's name, its offset, its mask, and the axes of both along which outputs lie.
NamedEdit = Callable[[str, Tensor, Tensor | None, Sequence[int]], object]


def _like(given: object, original: Tensor, what: str) -> Tensor:
    if given is None or isinstance(given, str):
        raise TypeError(f"{what} is {given!r}; expected a tensor")
    tensor = torch.as_tensor(given).to(original.device, original.dtype)
    try:
        return tensor.broadcast_to(original.shape)
    except RuntimeError:
        raise ValueError(f"{what} has shape {tuple(tensor.shape)}; expected {tuple(original.shape)}") from None


class Editor(Watcher):
    def __init__(self, model: torch.nn.Module, edit: NamedEdit, layers: Chosen) -> None:
        check_model(model)
        super().__init__(model)
        self._edit, self._layers, self.has_edited = edit, layers, False
        if layers is None or callable(layers):
            return
        self._layers = [layers] if isinstance(layers, str) else list(layers)
        names = [name or type(model).__name__ for name, _ in model.named_modules()]
        for pattern in self._layers:
            if not isinstance(pattern, str):
                raise TypeError(f"layers has a {type(pattern).__name__}; expected names, such as 'layer3.*.conv2'")
            if not any(fnmatch.fnmatchcase(name, re.sub(r" \(call \d+\)$", "", pattern)) for name in names):
                raise ValueError(f"layers has {pattern!r}, which names no module; the first are {names[1:6] or names}")

    def scored(self, score: Callable[[torch.nn.Module], Native]) -> float:
        """Return `score(model)` under the edit. The random states and the model's buffers are left as they were."""
        cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with in_eval_mode(self.model), torch.no_grad(), torch.random.fork_rng(cards), self.attached():
            kept = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
            try:
                result = score(self.model)
            finally:
                for buffer, copy in kept:
                    if buffer.shape == copy.shape and not buffer.equal(copy):
                        buffer.copy_(copy)
        if not (isinstance(result, numbers.Real) or math.prod(getattr(result, "shape", (0,))) == 1):
            raise TypeError(f"score gave {result!r:.80}; expected one number")
        return float(result.item() if hasattr(result, "item") else result)

    def _is_chosen(self, name: str) -> bool:
        if self._layers is None or callable(self._layers):
            return self._layers is None or self._layers(name, self.innermost.module)
        around = [each.name for each in self.running if each.module is not self.model]
        return any(
            fnmatch.fnmatchcase(each, pattern)
            for each in (name, self.innermost.name, *around)
            for pattern in self._layers
        )

    def on_call(self, name: str, call: Call) -> Tensor:
        def edit(offset: Tensor, mask: Native, axes: Sequence[int]) -> tuple[Tensor, Tensor | None]:
            self.has_edited = True
            pair = self._edit(name, offset.clone(), None if mask is None else mask.clone(), axes)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"edit gave a {type(pair).__name__} for {name}; expected (offset, mask)")
            moves, masks = _like(pair[0], offset, f"the offset that edit gave {name}"), pair[1]
            like = call.no_mask(offset) if mask is None and masks is not None else mask
            return moves, None if masks is None else _like(masks, like, f"the mask that edit gave {name}")

        return self.run_call(call, edit if self._is_chosen(name) else None)
