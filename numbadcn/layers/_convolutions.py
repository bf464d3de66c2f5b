"""Provides the plain, transposed and ragged convolution layers, and the linear head."""

import functools
from typing import ClassVar, NoReturn, cast

from numbadcn.core.arrays import Array, to_host
from numbadcn.core.geometry import (
    Padding,
    PerAxis,
    centred_window,
    checked_geometry,
    frozen,
    per_axis,
    transposed_window,
    whole_number,
)
from numbadcn.core.ragged import Ragged
from numbadcn.core.specs import Spec
from numbadcn.layers._base import Layer, Shape
from numbadcn.layers._compiler.kernels import Convolve
from numbadcn.layers._compiler.values import Value
from numbadcn.layers._filters import BatchNorm, Filters, Finish
from numbadcn.ops import grid, ragged
from numbadcn.ops.calls import new_cache
from numbadcn.ops.checks import check_channels, check_weight, count_groups, finish_options
from numbadcn.ops.declaration import Arguments, Declaration, Option
from numbadcn.problems import Forward, Grid, Operands, Product
from numbadcn.problems.network import FIRST_INPUT, INPUT_BUFFERS, RESULT, Network, Place
from numbadcn.problems.parts import leave_gaps, phases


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

    def _check(self, given: Operands[Spec]) -> Grid:
        return grid.check_plain(given, *self._geometry, self._groups, sides=self._AXES)

    def _problem(self, image: Spec) -> Grid:
        check_channels(image.shape, self._AXES, self._channels)
        return self._check(Operands(image, weight=self._filters.spec(image.dtype)))

    def _trace(self, name: str, *inputs: Value) -> Value:
        window, transposed, _, output = self._problem(Spec.dense(inputs[0].shape, "float32"))
        gaps = transposed and leave_gaps(phases(window, True), window.size)
        return inputs[0].then(Convolve(self._problem, self._filters, gaps), output.shape, name)

    def _settings(self, **more: object) -> list[str]:
        geometry = dict(zip(("stride", "padding", "dilation"), self._geometry, strict=True))
        return self._filters.settings(self._channels, self._count, **geometry, groups=self._groups, **more)


class Conv2d(_Convolution):
    """Runs `conv2d` on images (N, C, H, W), and then any `batch_norm` and `activation`, in one pass.

    Args:
        weight: (O, C / groups, kh, kw). The layer copies it.
        bias: (O,), or None.
        stride: As in `deform_conv2d`, as are `padding` and `dilation`.
        groups: The number of weight groups, which must divide C and O.
        batch_norm: A `BatchNorm`, which is applied after the bias.
        activation: None, "relu" or "relu6". It is applied last.

    Examples:
        >>> norm = nd.layers.BatchNorm(np.ones(8), np.zeros(8), np.zeros(8), np.ones(8))
        >>> nd.layers.Conv2d(np.ones((8, 3, 3, 3)), batch_norm=norm, activation="relu")(np.ones((1, 3, 9, 9))).shape
        (1, 8, 7, 7)
    """

    _AXES = 2


class Conv3d(_Convolution):
    """Runs `conv3d`, and then any `batch_norm` and `activation`, in one pass. It takes volumes (N, C, D, H, W).

    `weight` is (O, C / groups, kd, kh, kw) and `bias` is (O,). The other arguments are those of `numbadcn.conv3d`.

    Examples:
        >>> layer = nd.layers.Conv3d(np.ones((8, 4, 3, 3, 3)), padding=1, activation="relu")
        >>> layer(np.ones((1, 4, 5, 6, 6)), backend="reference").shape
        (1, 8, 5, 6, 6)
    """

    _AXES = 3


class _Transposed(_Convolution):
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
        self.output_shape((0, self._channels, *[0] * self._AXES))

    def _ends(self, shape: Shape) -> tuple[int, int]:
        if not shape[0] or shape[0] % self._groups:
            raise ValueError(f"groups is {self._groups}; expected it to divide the input's {shape[0]} channels")
        return shape[0], shape[1] * self._groups

    def _check(self, given: Operands[Spec]) -> Grid:
        image, product = given.input, Product(self._count, self._groups, None, None)
        window = transposed_window(image.shape[2:], given.weight.shape[2:], *self._geometry, self._output_padding)
        return Grid(window, True, product, Spec.dense((image.shape[0], self._count, *window.size), image.dtype))

    def _settings(self, **more: object) -> list[str]:
        return super()._settings(output_padding=self._output_padding)


class ConvTranspose2d(_Transposed):
    """Runs a transposed convolution of images (N, C, H, W), and then any `batch_norm` and `activation`, in one pass.

    `weight` is (C, O / groups, kh, kw) and `bias` is (O,). The other arguments are those of `conv_transpose3d`.

    Examples:
        >>> layer = nd.layers.ConvTranspose2d(np.ones((4, 8, 4, 4)), stride=2, padding=1)
        >>> layer(np.ones((1, 4, 5, 5)), backend="reference").shape
        (1, 8, 10, 10)
    """

    _AXES = 2


class ConvTranspose3d(_Transposed):
    """Runs `conv_transpose3d` on volumes (N, C, D, H, W), and then any `batch_norm` and `activation`, in one pass.

    `weight` is (C, O / groups, kd, kh, kw) and `bias` is (O,). The other arguments are those of `conv_transpose3d`.

    Examples:
        >>> layer = nd.layers.ConvTranspose3d(np.ones((4, 8, 2, 2, 2)), stride=2)
        >>> layer(np.ones((1, 4, 3, 3, 3)), backend="reference").shape
        (1, 8, 6, 6, 6)
    """

    _AXES = 3


class Linear(Layer):
    """Computes `input @ weight.T + bias`, which takes an input (N, C) to a result (N, O).

    Args:
        weight: (O, C).
        bias: (O,), or None.
        batch_norm: A `BatchNorm`, which is applied after the bias.
        activation: None, "relu" or "relu6". It is applied last.

    Examples:
        >>> nd.layers.Linear(np.array([[1.0, 2.0]]), bias=np.array([0.5]))(np.array([[3.0, 4.0]]))
        array([[11.5]])
    """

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
        self._pointwise = Conv2d(values[..., None, None], bias, batch_norm=batch_norm, activation=activation)

    def _trace(self, name: str, *inputs: Value) -> Value:
        if (shape := inputs[0].shape)[1:] != (self._channels,):
            raise ValueError(f"input has shape {shape}; expected (N, {self._channels})")
        step = Convolve(self._pointwise._problem, self._pointwise._filters)
        return inputs[0].then(step, (shape[0], self._count), name)

    def _settings(self) -> list[str]:
        return [word for word in self._pointwise._settings() if not word.startswith("kernel_size")]


class _OnBatches(ragged.OnRagged):
    """This is the declaration of a `VarConv2d`, which supplies the arguments that the layer holds."""

    def __init__(self, layer: "VarConv2d") -> None:
        super().__init__(layer._network, {"batch": "input"}, intake=ragged.take_sizes, cache=new_cache(64))
        self._layer = layer

    def unwrapped(self, arguments: Arguments) -> Arguments:
        renamed = {"batch" if name == "input" else name: value for name, value in arguments.items()}
        return super().unwrapped(renamed | self._layer._geometry)

    def _filters(self, arguments: Arguments) -> int:
        return self._layer._count


class VarConv2d(Layer):
    """Runs `var_conv2d`, and then any `batch_norm` and `activation`, in one pass. It takes and returns a `Ragged`.

    `weight` is (O, C / groups, kh, kw) and `bias` is (O,). The other arguments are those of `numbadcn.var_conv2d`.
    Call this layer on its own, as it cannot be part of a container or a `Model`.

    Examples:
        >>> batch = nd.Ragged.from_list([np.ones((3, 20, 31)), np.ones((3, 9, 5))])
        >>> nd.layers.VarConv2d(np.ones((8, 3, 3, 3)), stride=2)(batch, backend="reference")[1].shape
        (8, 5, 3)
    """

    _TAKES_RAGGED = True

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

    def __call__(  # type: ignore[override]
        self, input: Ragged, *, precision: str | None = None, backend: str | None = None, path: str | None = None
    ) -> Ragged:
        return self._run(input, precision=precision, backend=backend, path=path)

    @functools.cached_property
    def _declaration(self) -> Declaration:
        return _OnBatches(self)

    def _network(self, given: Operands[Spec], precision: str | None, **options: Option) -> Network:
        if options["channels"] != self._channels:
            raise ValueError(f"batch has {options['channels']} channels; expected {self._channels}")
        finish, weight = Finish(precision=finish_options(None, precision)[1]), self._filters.spec(given.input.dtype)
        problem = cast(Forward, ragged.check_convolution(given._replace(weight=weight), **options).problem)
        output, batch = Place(RESULT, 0, problem.output), Place(FIRST_INPUT, 0, given.input)
        tables = {"table": INPUT_BUFFERS.table, "output_table": INPUT_BUFFERS.output_table}
        call = self._filters.call(problem, finish, output, input=batch, **tables)
        return Network([call] * bool(problem.output.nbytes), problem.output, 0, [given.input])

    def _trace(self, name: str, *inputs: Value) -> NoReturn:
        raise TypeError("a VarConv2d takes a Ragged, which has no one shape; expected it to be called on its own")

    def capture(self, *example: Array, precision: str | None = None) -> NoReturn:
        raise TypeError("a VarConv2d takes a Ragged; expected it to be captured in a PyTorch or CuPy graph instead")

    def _settings(self) -> list[str]:
        return self._filters.settings(self._channels, self._count, **self._geometry, groups=self._groups)
