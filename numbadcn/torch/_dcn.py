"""Deformable layers that predict their own offsets, and read the checkpoints of CenterNet and mmcv."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from numbadcn._geometry import Padding, PerAxis, whole_number
from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch._modules import DeformConv1d, DeformConv2d, DeformConv3d

# By whether there is a mask. PyTorch 2.11's compiler cannot index a tuple with a bool.
_PREDICTORS = {False: "conv_offset", True: "conv_offset_mask"}


PLAIN_LAYERS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


class SelfPredicting(nn.Module):
    """Goes before a deformable module among a class's bases. Any `more` keywords are that module's."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        deformable_groups: int = 1,
        *,
        groups: int = 1,
        bias: bool = True,
        modulated: bool = True,
        mask_scale: float = 1.0,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        activation: str | None = None,
        device: Any = None,
        dtype: Any = None,
        **more: Any,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        more |= {"interpolation": interpolation, "border": border, "activation": activation}
        super().__init__(in_channels, out_channels, *geometry, groups, bias, device=device, dtype=dtype, **more)
        if (self.padding == "same" and max(self.stride) > 1) or tuple in map(type, self.padding):
            raise ValueError(
                f"padding is {padding!r}; expected one that torch.nn.Conv{self._AXES}d takes, for the offsets"
            )
        check_offset_groups("deformable_groups", deformable_groups, in_channels)
        self._add_predictor(deformable_groups, modulated, mask_scale)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        _watch_parents()

    def _add_predictor(self, groups: int, modulated: bool, mask_scale: float) -> None:
        self.deformable_groups, self.modulated, self.mask_scale = groups, bool(modulated), mask_scale
        channels = self.in_channels, (self._moves + self.modulated) * groups * math.prod(self.kernel_size)
        geometry = self.kernel_size, self.stride, self.padding, self.dilation
        predictor = PLAIN_LAYERS[self._AXES](*channels, *geometry, device=self.weight.device, dtype=self.weight.dtype)
        self.add_module(_PREDICTORS[self.modulated], predictor.train(self.training))
        self._reset_predictor()

    @property
    def _moves(self) -> int:
        """Of each tap."""
        return len(self.axes) if self._AXES == 3 else self._AXES

    @property
    def predictor(self) -> nn.Module:
        """The offset convolution: `conv_offset_mask`, or `conv_offset` if there is no mask."""
        return self._modules[_PREDICTORS[self.modulated]]

    def _reset_predictor(self) -> None:
        for parameter in self.predictor.parameters():
            nn.init.zeros_(parameter)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_predictor()
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def offsets(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        """The offset and the mask that the layer uses for `input`."""
        predicted = self.predictor(input)
        if not self.modulated:
            return predicted, None
        samples = self.predictor.out_channels // (self._moves + 1)
        offset, logits = predicted.split([self._moves * samples, samples], dim=1)
        return offset, logits.sigmoid() if self.mask_scale == 1 else self.mask_scale * logits.sigmoid()

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input, *self.offsets(input))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        own, other = (f"{prefix}{_PREDICTORS[each]}." for each in (self.modulated, not self.modulated))
        from_mmcv = f"{prefix}conv_offset.weight" in state
        _rename(state, other, own)
        if f"{own}weight" in state:
            self._check_predictor(state[f"{own}weight"], f"{own}weight", errors=rest[-1])
        if from_mmcv and self.bias is not None and f"{prefix}weight" in state:  # mmcv's bias is optional
            state.setdefault(f"{prefix}bias", state[f"{prefix}weight"].new_zeros(self.out_channels))
        super()._load_from_state_dict(state, prefix, *rest)

    def _check_predictor(self, weight: Tensor, key: str, errors: list[str]) -> None:
        taps, filters = math.prod(self.kernel_size), weight.shape[0] if weight.dim() else 0
        fitting = [
            f"modulated={each > self._moves}, deformable_groups={filters // (each * taps)}"
            for each in (self._moves + 1, self._moves)
            if filters and filters % (each * taps) == 0
        ]
        if filters != self.predictor.out_channels and fitting:
            errors.append(f"{key} has {filters} filters; expected the DCN to be made with {' or '.join(fitting)}")


class DCN(SelfPredicting, DeformConv2d):  # type: ignore[misc]
    """CenterNet's `DCN`: a plain convolution predicts the offsets and the mask, and starts at zero.

    Args:
        deformable_groups: The offset groups.
        modulated: Whether there is a mask (DCNv2), which is `mask_scale` times a sigmoid.
        border: Of the samples. The plain convolution pads with zeros.
    """


class DCN1d(SelfPredicting, DeformConv1d):  # type: ignore[misc]
    """`DCN` for signals."""


class DCN3d(SelfPredicting, DeformConv3d):  # type: ignore[misc]
    """`DCN` for volumes. It also takes `axes`, as `DeformConv3d` does."""


def check_offset_groups(name: str, groups: int, channels: int) -> None:
    if channels % whole_number(name, groups, least=1):
        raise ValueError(f"{name} is {groups}; expected it to divide the input's {channels} channels")


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    for name in ("weight", "bias"):
        if old + name in state and new + name not in state:
            state[new + name] = state.pop(old + name)


def _adopt_offset_keys(parent: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Early mmcv and detectron2 keep a layer P's offset convolution beside it, as `P_offset`."""
    for name, child in parent.named_children():
        if isinstance(child, DCN) and f"{name}_offset" not in parent._modules:
            _rename(state, f"{prefix}{name}_offset.", f"{prefix}{name}.conv_offset.")


@functools.cache
def _watch_parents() -> None:
    """PyTorch shows a module only the keys under its own name, so a DCN's parent must pass those on."""

    def adopt(parent: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(child, DCN) and not any(
            hook.hook is _adopt_offset_keys for hook in parent._load_state_dict_pre_hooks.values()
        ):
            parent.register_load_state_dict_pre_hook(_adopt_offset_keys)

    torch.nn.modules.module.register_module_module_registration_hook(adopt)
