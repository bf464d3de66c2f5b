"""Plain, transposed and ragged convolution layers, and the linear head."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from numbadcn._arrays import Array, to_host
from numbadcn._geometry import Padding, PerAxis, centred_window, checked_geometry, frozen, per_axis, whole_number
from numbadcn._network import FIRST_INPUT, RESULT, Network, Place
from numbadcn._problem import Grid, Spec
from numbadcn._ragged import Ragged
from numbadcn.layers._base import Layer, Shape
from numbadcn.layers._filters import BatchNorm, Filters
from numbadcn.layers._tracer import Tracer
from numbadcn.ops import grid, ragged
from numbadcn.ops.checks import check_channels, check_weight, count_groups, finish_options


class _Convolution(Layer):
    _AXES: ClassVar[int]

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        batch_norm: BatchNorm | None = None,
        activation: str | None = None,
    ) -> None:
        values, self._groups = to_host("weight", weight), whole_number("groups", groups, least=1)
        check_weight(values.shape, self._AXES)
        self._geometry = checked_geometry(self._AXES, stride, padding, dilation)
        self._channels, self._count = self._ends(values.shape)
        self._filters = Filters(values, self._count, bias, batch_norm, activation)

    def _ends(self, shape: Shape) -> tuple[int, int]:
        count_groups(shape, shape[1] * self._groups)
        return shape[1] * self._groups, shape[0]

    def _check(self, specs: tuple[Any, ...]) -> Grid:
        return grid.check_plain(specs, self._AXES, self._geometry, self._groups, None, None)

    def _problem(self, image: Spec) -> Grid:
        check_channels(image.shape, self._AXES, self._channels)
        return self._check((image, self._filters.weight.stored(image.dtype).spec, None))

    def _shape(self, shape: Shape) -> Shape:
        return self._problem(Spec.dense(shape, "float32")).output.shape

    def _trace(self, tracer: Tracer, output: Place, input: Place) -> None:
        problem = self._filters.finishing(self._problem(input.spec), tracer.precision)
        tracer.call("grid", problem, output, input, *self._filters.operands(input.spec.dtype))

    def _settings(self, **more: Any) -> list[str]:
        geometry = dict(zip(("stride", "padding", "dilation"), self._geometry, strict=True))
        return self._filters.settings(self._channels, self._count, **geometry, groups=self._groups, **more)


class Conv2d(_Convolution):
    """`conv2d`, then any batch norm and activation, in one pass."""

    _AXES = 2


class Conv3d(_Convolution):
    """`conv3d`, then any batch norm and activation, in one pass."""

    _AXES = 3


class ConvTranspose3d(_Convolution):
    """`conv_transpose3d`, then any batch norm and activation, in one pass."""

    _AXES = 3

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
        *,
        batch_norm: BatchNorm | None = None,
        activation: str | None = None,
    ) -> None:
        super().__init__(weight, bias, stride, padding, dilation, groups, batch_norm=batch_norm, activation=activation)
        self._output_padding = frozen("output_padding", output_padding)
        self._shape((0, self._channels, 0, 0, 0))

    def _ends(self, shape: Shape) -> tuple[int, int]:
        return shape[0], shape[1] * self._groups

    def _check(self, specs: tuple[Any, ...]) -> Grid:
        return grid.check_transposed(specs, (*self._geometry, self._output_padding), self._groups, None, None)

    def _settings(self, **more: Any) -> list[str]:
        return super()._settings(output_padding=self._output_padding)


class Linear(Layer):
    """`input @ weight.T + bias` for an input (N, C) and a weight (O, C), then any batch norm and activation."""

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        batch_norm: BatchNorm | None = None,
        activation: str | None = None,
    ) -> None:
        values = to_host("weight", weight)
        if values.ndim != 2 or not values.shape[1]:
            raise ValueError(f"weight has shape {values.shape}; expected (O, C), with C at least 1")
        self._count, self._channels = values.shape
        self._pointwise = Conv2d(
            values[..., np.newaxis, np.newaxis], bias, batch_norm=batch_norm, activation=activation
        )

    def _shape(self, shape: Shape) -> Shape:
        if shape[1:] != (self._channels,):
            raise ValueError(f"input has shape {shape}; expected (N, {self._channels})")
        return shape[0], self._count

    def _trace(self, tracer: Tracer, output: Place, input: Place) -> None:
        self._pointwise._trace(tracer, output.as_pixels(), input.as_pixels())

    def _settings(self) -> list[str]:
        return [word for word in self._pointwise._settings() if not word.startswith("kernel_size")]


class VarConv2d(Layer):
    """`var_conv2d`, then any batch norm and activation, in one pass. It takes and gives a `Ragged`."""

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        stride: PerAxis = 1,
        *,
        dilation: PerAxis = 1,
        groups: int = 1,
        kernel_size: PerAxis | None = None,
        batch_norm: BatchNorm | None = None,
        activation: str | None = None,
    ) -> None:
        values, self._groups = to_host("weight", weight), whole_number("groups", groups, least=1)
        kernel = None if kernel_size is None else per_axis("kernel_size", kernel_size, 2)
        values = values.reshape(ragged.unfolded(values.shape, kernel))
        self._geometry = {"stride": frozen("stride", stride), "dilation": frozen("dilation", dilation)}
        self._window = centred_window(values.shape[2:], *self._geometry.values())
        self._channels, self._count = values.shape[1] * self._groups, len(values)
        count_groups(values.shape, self._channels)
        self._filters = Filters(values, self._count, bias, batch_norm, activation)

    def __call__(
        self, input: Ragged, *, precision: str | None = None, backend: str | None = None, path: str | None = None
    ) -> Ragged:
        options = finish_options(None, precision)[1:]
        return ragged.run("network", self._networks, input, self._window, {}, options, backend, path, self._count)

    def _network(self, specs: tuple[Spec, ...], *options: Any) -> Network:
        (data,), (counts, window, precision) = specs, options
        if counts[1] != self._channels:
            raise ValueError(f"batch has {counts[1]} channels; expected {self._channels}")
        tracer, operands = Tracer(precision), self._filters.operands(data.dtype)
        problem = ragged.check((data, operands[0].spec, None), counts, window, self._groups, None, None)
        output, batch = Place(RESULT, 0, problem.output), Place(FIRST_INPUT, 0, data)
        tables = FIRST_INPUT + 1, FIRST_INPUT + 2
        tracer.call("ragged", self._filters.finishing(problem, precision), output, batch, *operands, tables=tables)
        return Network(tracer.steps, problem.output, 0, len(tables))

    def _shape(self, shape: Sequence[int]) -> Shape:
        raise TypeError("a VarConv2d takes a Ragged, which has no one shape; expected it to be called on its own")

    def _trace(self, tracer: Tracer, output: Place, input: Place) -> None:
        self._shape(input.spec.shape)

    def capture(self, *example: Array, precision: str | None = None) -> Any:
        raise TypeError("a VarConv2d takes a Ragged; expected it to be captured in a PyTorch or CuPy graph instead")

    def _settings(self) -> list[str]:
        return self._filters.settings(self._channels, self._count, **self._geometry, groups=self._groups)
