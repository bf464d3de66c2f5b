"""Provides deformable layers that predict their own offsets, and read the checkpoints of CenterNet and mmcv."""

import functools
import math
from typing import cast

import torch
from torch import Tensor, nn

from numbadcn.core.geometry import Padding, PerAxis, per_axis, whole_number
from numbadcn.layers._stored_settings import Settings, padding_setting
from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch.binding.predicted import run_whole
from numbadcn.torch.binding.routing import is_watched
from numbadcn.torch.modules.convolutions import DeformConv1d, DeformConv2d, DeformConv3d
from numbadcn.torch.modules.interpolating import Parameter, State

_MMCVS, _CENTERNETS = "conv_offset", "conv_offset_mask"  # names of the offset convolution
_STEPS = "stride", "padding", "dilation"
PLAIN_LAYERS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


class SelfPredicting(nn.Module):
    """This mixin adds a predictor to the deformable module after it in a class's bases, which gets `more` keywords."""

    __jit_unused_properties__ = ["predictor"]  # noqa: RUF012
    _MODULATED_NAME = _CENTERNETS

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
        parameter: Parameter = None,
        activation: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **more: object,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        deformable_groups = cast(int, more.pop("deform_groups", deformable_groups))
        more |= {"interpolation": interpolation, "border": border, "parameter": parameter, "activation": activation}
        super().__init__(in_channels, out_channels, *geometry, groups, bias, device=device, dtype=dtype, **more)
        if (self.padding == "same" and max(self.stride) > 1) or tuple in map(type, self.padding):
            raise ValueError(
                f"padding is {padding!r}; expected one that torch.nn.Conv{self._AXES}d takes, for the offsets"
            )
        check_offset_groups("deformable_groups", deformable_groups, in_channels)
        self._add_predictor(deformable_groups, modulated, mask_scale)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        _watch_parents()

    def _add_predictor(self, groups: int, modulated: bool, mask_scale: float) -> None:
        _watch_parents()
        self.deformable_groups, self.modulated, self.mask_scale = groups, bool(modulated), mask_scale
        given = self.in_channels, self._count_predicted(), self.kernel_size, self.stride, self.padding, self.dilation
        predictor = PLAIN_LAYERS[self._AXES](*given, device=self.weight.device, dtype=self.weight.dtype)
        self.add_module(self._MODULATED_NAME if modulated else _MMCVS, predictor.train(self.training))
        self.init_weights()
        self._record()

    def _count_predicted(self) -> int:
        return (len(self.axes) + self.modulated) * self.deformable_groups * math.prod(self.kernel_size)

    @property
    def predictor(self) -> nn.Module:
        """Return the offset convolution, which is `conv_offset_mask`, or `conv_offset` if there is no mask."""
        return self._modules[_CENTERNETS if _CENTERNETS in self._modules else _MMCVS]

    def init_weights(self) -> None:
        """Zero the predictor. mmengine calls this after it has given every convolution random weights."""
        for parameter in self.predictor.parameters():
            nn.init.zeros_(parameter)

    init_offset = init_weights  # CenterNet's and mmcv's name

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.init_weights()
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def offsets(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the offset and the mask that the layer uses for `input`. The mask is `None` if there is none."""
        predicted = self.conv_offset_mask(input) if hasattr(self, "conv_offset_mask") else self.conv_offset(input)
        if not self.modulated:
            return predicted, None
        samples = self.deformable_groups
        for side in self.kernel_size:  # TorchScript has no `math.prod`
            samples = samples * side
        offset, logits = predicted.split([len(self.axes) * samples, samples], dim=-1 - len(self.kernel_size))
        return offset, logits.sigmoid() if self.mask_scale == 1 else self.mask_scale * logits.sigmoid()

    def forward(self, input: Tensor, parameter: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():
            result = self._as_one_call(input, parameter)
            if result is not None:
                return result
        offset, mask = self.offsets(input)
        return self._convolve(input, offset, mask, parameter)

    def _as_one_call(self, input: Tensor, parameter: Tensor | None) -> Tensor | None:
        """Run the layer and its predictor as one call, unless it has a parameter or its offsets are to be seen."""
        if is_watched((input,)) or getattr(self.offsets, "__func__", None) is not _OWN_OFFSETS:
            return None
        return run_whole(self, self.predictor, input) if self._parameter(parameter) is None else None

    def _record(self) -> None:
        if hasattr(self, "modulated"):  # the other base's constructor comes before there is a predictor
            super()._record()

    def _geometry_of(self, layer: nn.Module) -> Settings:
        """Return the steps of this layer or of its predictor, which the user may have changed or wrapped."""
        stride, padding, dilation = (getattr(layer, name, getattr(self, name)) for name in _STEPS)
        stride, dilation = per_axis("stride", stride, self._AXES), per_axis("dilation", dilation, self._AXES)
        return {"stride": stride, "padding": padding_setting(padding, self.kernel_size, dilation), "dilation": dilation}

    def _settings(self) -> Settings:
        own, predictors = self._geometry_of(self), self._geometry_of(self.predictor)
        changed = [(name, value) for name, value in predictors.items() if value != own[name]]
        if (mode := getattr(self.predictor, "padding_mode", "zeros")) != "zeros":
            changed.append(("padding_mode", mode))
        mask: Settings = {"modulated": self.modulated, "deformable_groups": int(self.deformable_groups)}
        mask["mask_scale"] = float(self.mask_scale) if self.modulated else 1.0
        return super()._settings() | mask | own | {"predictor": tuple(changed)}

    def _usual(self) -> Settings:
        """Return the usual settings. Having no mask is unusual where the predictor's shape also fits having one."""
        usual = super()._usual() | {"mask_scale": 1.0, "dilation": (1,) * self._AXES, "predictor": ()}
        groups, rest = divmod(self.deformable_groups * self._AXES, self._AXES + 1)
        return usual if rest or self.in_channels % groups else usual | {"modulated": True}

    def _is_in(self, state: State, prefix: str) -> bool:
        """Return whether the state has a predictor of this size. A plain convolution's weights suit any settings."""
        weights = (state.get(f"{prefix}{name}.weight") for name in (_MMCVS, _CENTERNETS))
        return any(each is not None and each.shape[:1] == (self._count_predicted(),) for each in weights)

    def _implied(self, state: State, prefix: str, has_metadata: bool) -> Settings:
        """Imply that other codebases' masks are a plain sigmoid, and that CenterNet's predictor is not dilated."""
        if f"{prefix}{_MMCVS}.weight" in state:  # with a mask, we have always stored the scale beside this name
            return super()._implied(state, prefix, has_metadata and not self.modulated) | {"mask_scale": 1.0}
        centernets = {} if has_metadata else {"mask_scale": 1.0, "dilation": (1,) * self._AXES}
        has_mask = {"modulated": True} if f"{prefix}{_CENTERNETS}.weight" in state else {}
        return super()._implied(state, prefix, has_metadata) | centernets | has_mask

    def _adapt_keys(self, state: State, prefix: str, errors: list[str]) -> None:
        own, other = (_CENTERNETS, _MMCVS) if _CENTERNETS in self._modules else (_MMCVS, _CENTERNETS)
        from_mmcv = f"{prefix}{_MMCVS}.weight" in state
        _rename(state, f"{prefix}{other}.", f"{prefix}{own}.")
        if (key := f"{prefix}{own}.weight") in state:
            self._check_predictor(state[key], key, errors)
        if from_mmcv and self.bias is not None and f"{prefix}weight" in state:  # mmcv's bias is optional
            state.setdefault(f"{prefix}bias", state[f"{prefix}weight"].new_zeros(self.out_channels))

    def _check_predictor(self, weight: Tensor, key: str, errors: list[str]) -> None:
        taps, filters = math.prod(self.kernel_size), weight.shape[0] if weight.dim() else 0
        fitting = [
            f"modulated={each > len(self.axes)}, deformable_groups={filters // (each * taps)}"
            for each in (len(self.axes) + 1, len(self.axes))
            if filters and filters % (each * taps) == 0
        ]
        if filters != self.predictor.out_channels and fitting:
            errors.append(f"{key} has {filters} filters; expected the DCN to be made with {' or '.join(fitting)}")


_OWN_OFFSETS = SelfPredicting.offsets


class DCN(SelfPredicting, DeformConv2d):  # type: ignore[misc]
    """This is CenterNet's `DCN`: a deformable convolution whose offsets and mask a plain convolution predicts.

    It takes images (N, C, H, W) to (N, O, Ho, Wo), and `offsets(input)` gives what it predicts. The predictor starts at
    zero, and follows cuDNN's switch for TF32. The arguments that are not listed here are those of `DeformConv2d`.

    Args:
        deformable_groups: The number of offset groups. mmcv's name, `deform_groups`, is taken too.
        modulated: Whether there is a mask, as in DCNv2.
        mask_scale: The mask is this times a sigmoid.
        border: What the samples read outside the image. The plain convolution pads with zeros.

    Examples:
        >>> layer, image = nd.torch.DCN(16, 32, 3, padding=1), torch.ones(2, 16, 8, 8)
        >>> layer(image).shape, layer.offsets(image)[0].shape
        (torch.Size([2, 32, 8, 8]), torch.Size([2, 18, 8, 8]))
    """


class DCN1d(SelfPredicting, DeformConv1d):  # type: ignore[misc]
    """This is a `DCN` for signals (N, C, L). Its arguments are those of `DCN`.

    Examples:
        >>> nd.torch.DCN1d(4, 8, 3, padding=1)(torch.ones(2, 4, 50)).shape
        torch.Size([2, 8, 50])
    """


class DCN3d(SelfPredicting, DeformConv3d):  # type: ignore[misc]
    """This is a `DCN` for volumes (N, C, D, H, W).

    `axes` says which of "zyx" deform. The other arguments are those of `DCN`.

    Examples:
        >>> nd.torch.DCN3d(4, 8, 3, padding=1, axes="yx")(torch.ones(1, 4, 5, 8, 8)).shape
        torch.Size([1, 8, 5, 8, 8])
    """


def check_offset_groups(name: str, groups: int, channels: int) -> None:
    if channels % whole_number(name, groups, least=1):
        raise ValueError(f"{name} is {groups}; expected it to divide the input's {channels} channels")


def _rename(state: State, old: str, new: str) -> None:
    for name in ("weight", "bias"):
        if old + name in state and new + name not in state:
            state[new + name] = state.pop(old + name)


def _adopt_offset_keys(parent: nn.Module, state: State, prefix: str, *_: object) -> None:
    """Give each DCN the keys `P_offset`, under which early mmcv and detectron2 keep the predictor of a layer P."""
    for name, child in parent.named_children():
        if isinstance(child, SelfPredicting) and f"{name}_offset" not in parent._modules:
            _rename(state, f"{prefix}{name}_offset.", f"{prefix}{name}.conv_offset.")


def adopt(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Make a DCN's parent pass keys on to it, as PyTorch shows a module only the keys under its own name."""
    hooks = parent._load_state_dict_pre_hooks.values() if isinstance(child, SelfPredicting) else None
    if hooks is not None and not any(getattr(hook, "hook", None) is _adopt_offset_keys for hook in hooks):
        parent.register_load_state_dict_pre_hook(_adopt_offset_keys)


@functools.cache
def _watch_parents() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(adopt)
