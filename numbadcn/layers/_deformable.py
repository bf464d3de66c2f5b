"""Provides the deformable convolution whose offsets and mask come from other layers."""

from numbadcn.core.arrays import Array, to_host
from numbadcn.core.geometry import Padding, PerAxis, checked_geometry
from numbadcn.core.specs import Spec
from numbadcn.layers._base import Layer
from numbadcn.layers._compiler.kernels import Deform
from numbadcn.layers._compiler.values import Value
from numbadcn.layers._filters import BatchNorm, Filters
from numbadcn.ops.checks import check_weight
from numbadcn.sampling.rules import Borders, Interpolations, constant_rule


def deformed(step: Deform, name: str, image: Value, *moves: Value) -> Value:
    """Check the shapes of an image, an offset and any mask, and return their deformable convolution."""
    output = step.problem(*(Spec.dense(each.shape, "float32") for each in (image, *moves))).output
    return image.then(step, output.shape, name, *moves)


class DeformConv2d(Layer):
    """Runs `deform_conv2d`, and then any `batch_norm` and `activation`, in one pass.

    Call it on an input (N, C, H, W) and an offset (N, 2 * G * kh * kw, Ho, Wo). If the layer is `modulated`, also give
    it a mask (N, G * kh * kw, Ho, Wo). `weight` is (O, C / groups, kh, kw) and `bias` is (O,). The other arguments are
    those of `numbadcn.deform_conv2d`, but a `parameter` is a number.

    Examples:
        >>> layer = nd.layers.DeformConv2d(np.ones((8, 4, 3, 3)), padding=1)
        >>> layer(np.ones((1, 4, 16, 16)), np.zeros((1, 18, 16, 16)), np.ones((1, 9, 16, 16))).shape
        (1, 8, 16, 16)
    """

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        *,
        modulated: bool = True,
        batch_norm: BatchNorm | None = None,
        activation: str | None = None,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: float | None = None,
    ) -> None:
        check_weight((values := to_host("weight", weight)).shape, 2)
        self._INPUTS = ("input", "offset", "mask")[: 2 + bool(modulated)]
        self._geometry = checked_geometry(2, stride, padding, dilation)
        self._rule = constant_rule(interpolation, border, parameter, 2)
        self._filters = Filters(values, len(values), bias, batch_norm, activation)

    def _trace(self, name: str, *inputs: Value) -> Value:
        return deformed(Deform(self._filters, self._geometry, self._rule), name, *inputs)

    def _settings(self) -> list[str]:
        filters, channels = self._filters.weight.values.shape[:2]
        geometry = dict(zip(("stride", "padding", "dilation"), self._geometry, strict=True))
        return self._filters.settings(channels, filters, **geometry, modulated="mask" in self._INPUTS)
