"""Runs a model's sampling calls with other offsets and masks."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from numbadcn.core.arrays import Native
from numbadcn.viz._models.calls import Call
from numbadcn.viz._models.watching import Watcher, check_model

# Takes a call's name, its offset, its mask, and the axes of both along which outputs lie.
Edit = Callable[[str, Tensor, Tensor | None, Sequence[int]], object]


def _like(given: object, original: Tensor, what: str) -> Tensor:
    if given is None or isinstance(given, str):
        raise TypeError(f"{what} is {given!r}; expected a tensor")
    tensor = torch.as_tensor(given).to(original.device, original.dtype)
    sides = zip(tensor.shape[::-1], original.shape[::-1], strict=False)
    if tensor.dim() > original.dim() or any(has not in (1, side) for has, side in sides):
        raise ValueError(f"{what} has shape {tuple(tensor.shape)}; expected {tuple(original.shape)}")
    return tensor.expand_as(original)


class Editor(Watcher):
    def __init__(self, model: torch.nn.Module, edit: Edit, layers: Any) -> None:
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
