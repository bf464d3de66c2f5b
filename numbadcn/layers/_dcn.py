"""Provides the deformable layer that predicts its own offsets, which is tkDNN's DeformConv2d and CenterNet's DCN."""

import math
from collections.abc import Mapping

import numpy as np

from numbadcn import migrations
from numbadcn.core.arrays import Array, Native, library_of, to_host
from numbadcn.core.files import FilePath
from numbadcn.core.geometry import Padding, PerAxis, checked_geometry, frozen, per_axis, whole_number
from numbadcn.core.specs import sum_type
from numbadcn.formats import _tkdnn
from numbadcn.layers import _checkpoints, _stored_settings
from numbadcn.layers._base import Layer, Shape
from numbadcn.layers._compiler.kernels import Deform
from numbadcn.layers._compiler.values import Value
from numbadcn.layers._convolutions import Conv2d
from numbadcn.layers._deformable import deformed
from numbadcn.layers._filters import BatchNorm, Filters, vector
from numbadcn.layers._stored_settings import Settings
from numbadcn.ops.checks import check_weight, count_groups
from numbadcn.sampling.rules import DEFAULT, Borders, Interpolations, constant_rule


class DCN(Layer):
    """Runs an offset convolution, then a deformable one with its bias, batch norm and activation: two passes in all.

    The offset convolution gives 3 * G * kh * kw channels: offsets, then a mask that still needs its sigmoid.
    With 2 * G * kh * kw there is no mask. Offsets are kept in float32 or better, whatever the input's type.

    Args:
        weight: (O, C / groups, kh, kw).
        bias: (O,), or None.
        offset_weight: (3 * G * kh * kw, C, kh, kw), or with 2 in place of 3.
        offset_bias: One for each of those channels, or None.
        stride: Of both convolutions, as are `padding` and `dilation`.
        offset_groups: G.
        mask_scale: The mask is this times a sigmoid.
        batch_norm: Applied after the bias.
        activation: None, "relu" or "relu6".
        interpolation: As in `deform_conv2d`, as is `border`. The offset convolution pads with zeros.
        parameter: The interpolation's, if it has one. It is a number, which is compiled in.

    Examples:
        >>> layer = nd.layers.DCN(np.ones((8, 4, 3, 3)), None, np.zeros((27, 4, 3, 3)), padding=1, activation="relu")
        >>> layer(np.ones((1, 4, 16, 16), np.float32)).shape
        (1, 8, 16, 16)
    """

    __setstate__ = migrations.with_default_rule

    def __init__(
        self,
        weight: Array,
        bias: Array | None,
        offset_weight: Array,
        offset_bias: Array | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        *,
        offset_groups: int = 1,
        mask_scale: float = 1.0,
        batch_norm: BatchNorm | None = None,
        activation: str | None = None,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: float | None = None,
    ) -> None:
        values, moves = to_host("weight", weight), to_host("offset_weight", offset_weight)
        check_weight(values.shape, 2)
        self._offset_groups = whole_number("offset_groups", offset_groups, least=1)
        self._samples = samples = self._offset_groups * math.prod(values.shape[2:])
        if moves.ndim != 4 or moves.shape[2:] != values.shape[2:] or len(moves) not in (2 * samples, 3 * samples):
            raise ValueError(
                f"offset_weight has shape {moves.shape}; expected ({3 * samples}, C, {values.shape[2]}, "
                f"{values.shape[3]}), or {2 * samples} filters with no mask, for {offset_groups} offset group(s)"
            )
        self._channels = moves.shape[1]
        if not self._channels or self._channels % self._offset_groups:
            raise ValueError(f"offset_groups is {offset_groups}; expected it to divide the {self._channels} channels")
        self._groups, self._modulated = count_groups(values.shape, self._channels), len(moves) == 3 * samples
        self._geometry = checked_geometry(2, stride, padding, dilation)
        self._rule = constant_rule(interpolation, border, parameter, 2)
        offset_bias = None if offset_bias is None else vector("offset_bias", offset_bias, len(moves))
        self._predictor = Conv2d(moves, offset_bias, *self._geometry)
        if not math.isfinite(mask_scale):
            raise ValueError(f"mask_scale is {mask_scale}; expected a finite number")
        scale = float(mask_scale) if self._modulated else 1.0
        self._filters = Filters(values, len(values), bias, batch_norm, activation, scale)
        self._tkdnn_biases: tuple[np.ndarray, np.ndarray] | None = None  # if they were added into one

    @classmethod
    def from_tkdnn(
        cls,
        main_path: FilePath,
        offset_path: FilePath,
        *,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: Padding = 1,
        offset_groups: int = 1,
        batch_norm: bool = False,
        activation: str | None = None,
    ) -> "DCN":
        """Return the layer in tkDNN's two `.bin` files, which hold no shapes, so the arguments must give them.

        `main_path` has the deformable convolution, with a batch norm if `batch_norm`. `offset_path` has the other.
        """
        counts = {"in_channels": in_channels, "out_channels": out_channels, "offset_groups": offset_groups}
        sizes = (whole_number(*each, least=1) for each in counts.items())
        found = _tkdnn.read(main_path, offset_path, per_axis("kernel_size", kernel_size, 2), bool(batch_norm), *sizes)
        bias, norm = found["b1"], None
        if batch_norm:
            with _checkpoints.blaming(main_path):
                norm = BatchNorm(found["gamma"], found["b2"], found["mean"], found["var"], _tkdnn.EPS)
        else:
            bias = bias.astype(np.float64) + found["b2"]
        arrays = found["weight"], bias, found["offset weight"], found["offset bias"]
        layer = cls(*arrays, stride, padding, offset_groups=offset_groups, batch_norm=norm, activation=activation)
        layer._tkdnn_biases = None if batch_norm else (found["b1"], found["b2"])
        return layer

    def to_tkdnn(self, main_path: FilePath, offset_path: FilePath) -> None:
        """Write tkDNN's two files. They hold no geometry or activation, and a mask's scale goes into the weight."""
        if not self._modulated or self._groups > 1 or per_axis("dilation", self._geometry[2], 2) != (1, 1):
            raise ValueError(f"the layer is {self}; expected a mask, one weight group and no dilation, as tkDNN has")
        if self._rule != DEFAULT:
            raise ValueError(
                f"the layer is {self}; expected linear interpolation and zeros outside, as tkDNN has. "
                "A pickle of the layer keeps any rule"
            )
        main, moves, norm = self._filters, self._predictor._filters, self._filters.batch_norm
        weight, offset_weight = main.scale * main.weight.values, moves.weight.values
        first, second = self._tkdnn_biases or (_or_zeros(main.bias, weight), _or_zeros(norm and norm.bias, weight))
        arrays = [weight, first, second]
        if norm:
            variance = (
                norm.running_var if norm.eps == _tkdnn.EPS else np.asarray(norm.running_var) + (norm.eps - _tkdnn.EPS)
            )
            arrays += [norm.weight, norm.running_mean, variance]
        _tkdnn.write(main_path, arrays, offset_path, [offset_weight, _or_zeros(moves.bias, offset_weight)])

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Array],
        prefix: str = "",
        *,
        stride: PerAxis = 1,
        padding: Padding | None = None,
        dilation: PerAxis = 1,
        offset_groups: int | None = None,
        mask_scale: float | None = None,
        batch_norm: str | None = None,
        eps: float = 1e-5,
        activation: str | None = None,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: float | None = None,
        ignore_settings: bool = False,
    ) -> "DCN":
        """Return the layer under `prefix` in a state dict of CenterNet, mmcv, detectron2 or `numbadcn.torch`.

        Settings that `numbadcn.torch` stored take the place of the defaults here, and an argument that contradicts
        them is an error.

        Args:
            padding: By default, half of the kernel's reach.
            offset_groups: Needed only where the shapes fit both DCNv1 and DCNv2.
            mask_scale: By default, 1.
            batch_norm: A norm's prefix. detectron2's own `norm` is found without it.
            parameter: The interpolation's, in place of any that the state dict has.
            ignore_settings: The arguments alone describe the layer, whatever the state dict says or its keys imply.
        """
        found = _checkpoints.find_dcn(state, prefix)
        stored = {} if ignore_settings else _checkpoints.find_settings(state, prefix)
        norm = _checkpoints.find_norm(state, batch_norm or found.norm, eps, len(found.arrays[0]))
        with _checkpoints.blaming(f"the layer under {prefix!r}"):
            given: Settings = _stored_settings.rule_settings(interpolation, border, 2) | {
                "stride": per_axis("stride", stride, 2),
                "dilation": per_axis("dilation", dilation, 2),
                "offset_groups": offset_groups,
                "mask_scale": mask_scale,
                "activation": activation,
            }
            if found.is_centernets and max(given["dilation"]) > 1 and not (stored or ignore_settings):
                raise ValueError(
                    f"dilation is {dilation}; expected 1, as CenterNet never dilates its offset convolution. For a "
                    "dilated layer that numbadcn 0.2.0 or earlier stored, pass ignore_settings=True too"
                )
            if norm and stored.get("activation"):
                raise ValueError(
                    f"it was stored with activation={stored['activation']!r}, and batch_norm would come before that; "
                    "expected no batch_norm, or ignore_settings=True"
                )
            options = _settled(given, padding, stored, found.arrays[0].shape[2:])
            if options["offset_groups"] is None:
                modulated = stored.get("modulated", found.is_centernets or None)
                options["offset_groups"] = _checkpoints.count_offset_groups(found.arrays[2].shape, modulated)
            if parameter is None and not ignore_settings:
                parameter = _checkpoints.find_parameter(state, prefix)
            layer = cls(*found.arrays, batch_norm=norm, parameter=parameter, **options)
            if found.is_centernets and not (layer._modulated or ignore_settings):
                raise ValueError(
                    f"offset_groups is {offset_groups}, which leaves conv_offset_mask no mask; expected None"
                )
            return layer

    def offsets(self, input: Array, *, backend: str | None = None) -> tuple[Array, Array | None]:
        """Return the offsets that the layer predicts, and the mask after its sigmoid, as `deform_conv2d` takes them."""
        library = library_of("input", input)
        dtype = sum_type(library.describe("input", input).dtype)
        predicted, cut = self._predictor(library.cast(input, dtype), backend=backend), 2 * self._samples
        half = self._filters.scale / 2
        offset = library.compute(lambda _, both: both[:, :cut], predicted)
        if not self._modulated:
            return offset, None
        return offset, library.compute(lambda xp, both: half + half * xp.tanh(both[:, cut:] / 2), predicted)

    def _trace(self, name: str, *inputs: Value) -> Value:
        predicted, cut = self._predictor._trace(f"{name} (offsets)", *inputs), 2 * self._samples
        parts = [range(cut), range(cut, 3 * self._samples)][: 1 + self._modulated]
        step = Deform(self._filters, self._geometry, self._rule, sigmoid=self._modulated)
        return deformed(step, name, *inputs, *(predicted.cut(1, part, name) for part in parts))

    def _settings(self) -> list[str]:
        geometry = dict(zip(("stride", "padding", "dilation"), self._geometry, strict=True))
        groups: Settings = {"groups": self._groups, "offset_groups": self._offset_groups, "modulated": self._modulated}
        groups["mask_scale"] = self._filters.scale
        named = zip(("interpolation", "border"), self._rule[:2], DEFAULT[:2], strict=True)
        rule = {role: tuple(each.__name__ for each in own[1:]) for role, own, usual in named if own != usual}
        return self._filters.settings(self._channels, len(self._filters.weight.values), **geometry, **groups, **rule)


def _settled(given: Settings, padding: Padding | None, stored: Settings, kernel: Shape) -> Settings:
    """Return `DCN`'s keywords: the stored settings, and the arguments of `from_state_dict` where there are none."""
    if stored.get("predictor"):
        raise ValueError(
            f"its offset convolution was stored with {dict(stored['predictor'])}; expected the layer's own geometry "
            "and zero padding. Run it with numbadcn.torch, or as a Conv2d and a call of deform_conv2d"
        )
    stored = {"offset_groups" if name == "deformable_groups" else name: value for name, value in stored.items()}
    stored = {name: stored[name] for name in (*given, "padding") if stored.get(name) is not None}
    dilation = (given | stored)["dilation"]
    if padding is not None:
        given = given | {"padding": _stored_settings.padding_setting(frozen("padding", padding), kernel, dilation)}
    unsaid = None, (1, 1), DEFAULT.interpolations[1:], DEFAULT.borders[1:]
    said = {name: value for name, value in given.items() if name == "padding" or value not in unsaid}
    if differing := _stored_settings.differences(stored, said):
        raise ValueError(
            f"it was stored with {differing[0]}, but the arguments say {differing[1]}; expected them to be left out, "
            "or ignore_settings=True"
        )
    centred = tuple(step * (side // 2) for side, step in zip(kernel, dilation, strict=True))
    return given | {"padding": centred, "mask_scale": 1.0} | said | stored


def _or_zeros(bias: Native, weight: np.ndarray) -> np.ndarray:
    return np.zeros(len(weight)) if bias is None else bias
