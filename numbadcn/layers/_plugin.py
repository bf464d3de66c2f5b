"""Provides TensorRT's DCNv2 plugin, which is a deformable convolution whose offsets and mask are inputs."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from numbadcn.core.arrays import Array, to_host
from numbadcn.core.geometry import checked_shape, make_window, whole_number
from numbadcn.formats import _blob
from numbadcn.layers._base import Layer, Shape
from numbadcn.layers._checkpoints import blaming
from numbadcn.layers._compiler.kernels import Deform
from numbadcn.layers._compiler.values import Value
from numbadcn.layers._deformable import deformed
from numbadcn.layers._filters import Filters
from numbadcn.ops.checks import check_channels
from numbadcn.ops.declaration import Option
from numbadcn.sampling.rules import DEFAULT

_NUMBERS = "out_channels", "kernel", "deformable_group", "dilation", "padding", "stride"


class DCNv2Plugin(Layer):
    """This is TensorRT's plugin `DCNv2_TRT`, made from its named fields. Call it on `(input, offset, offset_mask)`.

    Args:
        out_channels: The number of filters, O.
        kernel: The side of the square kernel, k.
        deformable_group: The number of offset groups, G.
        dilation: One number for both axes, as are `padding` and `stride`.
        weight: (O, C, k, k), or the same values flat.
        bias: (O,), or None.

    Examples:
        >>> plugin = nd.layers.DCNv2Plugin(out_channels=8, kernel=3, padding=1, weight=np.ones((8, 4, 3, 3)))
        >>> predicted = np.zeros((1, 27, 16, 16))
        >>> plugin(np.ones((1, 4, 16, 16)), predicted, 1 / (1 + np.exp(-predicted))).shape
        (1, 8, 16, 16)
    """

    name: ClassVar[str] = "DCNv2_TRT"
    version: ClassVar[str] = "1"
    _INPUTS = "input", "offset", "offset_mask"

    def __init__(
        self,
        *,
        out_channels: int,
        kernel: int,
        deformable_group: int = 1,
        dilation: int = 1,
        padding: int = 0,
        stride: int = 1,
        weight: Array,
        bias: Array | None = None,
    ) -> None:
        given = zip(_NUMBERS, (out_channels, kernel, deformable_group, dilation, padding, stride), strict=True)
        self._numbers = {name: whole_number(name, value, least=name != "padding") for name, value in given}
        filters, side, groups = (self._numbers[name] for name in _NUMBERS[:3])
        values = to_host("weight", weight).astype(np.float32)
        self._channels, rest = divmod(values.size, filters * side * side)
        shape = filters, self._channels, side, side
        if rest or not self._channels or values.shape not in (shape, (values.size,)):
            raise ValueError(f"weight has shape {values.shape}; expected ({filters}, C, {side}, {side}), or that flat")
        if self._channels % groups:
            raise ValueError(f"deformable_group is {groups}; expected it to divide the {self._channels} channels")
        shift = np.zeros(filters, np.float32) if bias is None else to_host("bias", bias).astype(np.float32)
        self._filters = Filters(values.reshape(shape), filters, shift, None, None)
        self._geometry = self._numbers["stride"], self._numbers["padding"], self._numbers["dilation"]
        self._input_shape: Shape | None = None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Option]) -> "DCNv2Plugin":
        """Make the plugin as its creator does: from every field by name, where a number may be an array of one."""
        names = (*_NUMBERS, "weight", "bias")
        missing = [f"no {name!r}" for name in names[:-1] if name not in fields]
        if wrong := missing + [repr(name) for name in fields if name not in names]:
            raise ValueError(f"fields has {' and '.join(wrong)}; expected {', '.join(names)}")
        numbers = {name: np.ravel(fields[name])[0] if np.size(fields[name]) == 1 else fields[name] for name in _NUMBERS}
        return cls(**{**fields, **numbers})

    @classmethod
    def deserialize(cls, blob: bytes) -> "DCNv2Plugin":
        """Make the plugin from the bytes that `serialize`, or the original plugin, wrote."""
        header, weight, bias = _blob.unpack(blob)
        with blaming("plugin blob"):
            plugin = cls(**{name: getattr(header, name) for name in _NUMBERS}, weight=weight, bias=bias)
            plugin._input_shape = header.channels, header.height, header.width
            if header != (expected := plugin._header(plugin._input_shape)):
                raise ValueError(f"the output's size is {header[3:5]}; expected {expected[3:5]}, from the other fields")
        return plugin

    def serialize(self, input_shape: Sequence[int] | None = None) -> bytes:
        """Return the plugin's blob for an `input_shape` (C, H, W). That may be left out if it came from a blob."""
        shape = self._input_shape if input_shape is None else checked_shape("input_shape", input_shape)
        if shape is None:
            raise ValueError("input_shape is None; expected (C, H, W), as this plugin did not come from a blob")
        return _blob.pack(self._header(shape), self._filters.weight.values, np.asarray(self._filters.bias))

    def _header(self, shape: Shape) -> _blob.Header:
        return _blob.Header._make([*shape[-3:], *self.output_shape(shape)[-2:], *self._numbers.values()])

    def output_shape(self, input_shape: Sequence[int], *more: Sequence[int]) -> Shape:
        """Return the result's shape for an input (C, H, W), or (N, C, H, W)."""
        shape = checked_shape("input_shape", input_shape)
        return self._shape((1, *shape))[1:] if len(shape) == 3 else self._shape(shape)

    def __call__(  # type: ignore[override]
        self,
        input: Array,
        offset: Array,
        offset_mask: Array,
        *,
        precision: str | None = None,
        backend: str | None = None,
        path: str | None = None,
    ) -> Array:
        """Return the convolution of `input` (N, C, H, W).

        `offset` is the offset convolution's whole output (N, 3 * G * k * k, Ho, Wo), and `offset_mask` is its sigmoid.
        The first two thirds of one and the last third of the other are read, in place.
        """
        return self._run(input, offset, offset_mask, precision=precision, backend=backend, path=path)

    def _shape(self, shape: Shape) -> Shape:
        check_channels(shape, 2, self._channels)
        window = make_window(shape[2:], self._numbers["kernel"], *self._geometry)
        return shape[0], self._numbers["out_channels"], *window.out_size

    def _trace(self, name: str, *inputs: Value) -> Value:
        (image, *moves), samples = inputs, self._numbers["deformable_group"] * self._numbers["kernel"] ** 2
        items, _, *size = self._shape(image.shape)
        for own, value in zip(self._INPUTS[1:], moves, strict=True):
            if value.shape != (expected := (items, 3 * samples, *size)):
                raise ValueError(
                    f"{own} has shape {value.shape}; expected {expected}, the offset convolution's whole output"
                )
        offset, mask = moves[0].cut(1, range(2 * samples), name), moves[1].cut(1, range(2 * samples, 3 * samples), name)
        return deformed(Deform(self._filters, self._geometry, DEFAULT), name, image, offset, mask)

    def _settings(self) -> list[str]:
        return [f"in_channels={self._channels}", *(f"{name}={value}" for name, value in self._numbers.items())]
