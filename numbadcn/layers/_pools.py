"""Provides the pooling layers."""

from typing import ClassVar

from numbadcn.core.geometry import Padding, PerAxis
from numbadcn.core.specs import Spec
from numbadcn.layers._base import Layer
from numbadcn.layers._compiler.kernels import Pool
from numbadcn.layers._compiler.values import Value
from numbadcn.ops.checks import check_input
from numbadcn.ops.pool import Geometry, check_pooling, pool_geometry
from numbadcn.problems import Pooling


class _Pool(Layer):
    def __init__(self, geometry: Geometry, ceil_mode: bool, largest: bool, counts_padding: bool) -> None:
        self._options = geometry, bool(ceil_mode), largest, bool(counts_padding), 0
        self.output_shape((0, 1, 0, 0))

    def _problem(self, image: Spec) -> Pooling:
        return check_pooling(image, *self._options)

    def _trace(self, name: str, *inputs: Value) -> Value:
        shape = self._problem(Spec.dense(inputs[0].shape, "float32")).output.shape
        return inputs[0].then(Pool(self._problem), shape, name)

    def _settings(self) -> list[str]:
        (kernel, stride, padding, dilation), ceil_mode, largest, counts_padding, _ = self._options
        words = [f"kernel_size={kernel}", f"stride={stride}", *[f"padding={padding!r}"] * (padding != 0)]
        words += [f"dilation={dilation}"] * (dilation != 1) + ["ceil_mode=True"] * ceil_mode
        return words + [f"count_include_pad={counts_padding}"] * (not largest)


class MaxPool2d(_Pool):
    """Takes the largest value in each window of images (N, C, H, W). Its arguments are those of `max_pool2d`.

    Examples:
        >>> nd.layers.MaxPool2d(2)(np.arange(8.0).reshape(1, 1, 2, 4))
        array([[[[5., 7.]]]])
    """

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(pool_geometry(kernel_size, stride, padding, dilation), ceil_mode, True, False)


class AvgPool2d(_Pool):
    """Takes the mean of each window of images (N, C, H, W).

    Its arguments are those of `avg_pool2d`, without `divisor_override`.

    Examples:
        >>> nd.layers.AvgPool2d(2)(np.arange(8.0).reshape(1, 1, 2, 4))
        array([[[[2.5, 4.5]]]])
    """

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(pool_geometry(kernel_size, stride, padding, 1), ceil_mode, False, count_include_pad)


class _GlobalPool(Layer):
    _LARGEST: ClassVar[bool]

    def _trace(self, name: str, *inputs: Value) -> Value:
        check_input(shape := inputs[0].shape, 2)
        if 0 in shape[2:]:
            raise ValueError(f"input has shape {shape}; expected at least one pixel to pool")
        whole = _Pool((shape[2:], 1, 0, 1), False, self._LARGEST, False)
        return inputs[0].then(Pool(whole._problem), shape[:2], name)

    def _settings(self) -> list[str]:
        return []


class GlobalAvgPool2d(_GlobalPool):
    """Takes each channel's mean, from an input (N, C, H, W) to a result (N, C).

    Examples:
        >>> nd.layers.GlobalAvgPool2d()(np.arange(8.0).reshape(1, 2, 2, 2))
        array([[1.5, 5.5]])
    """

    _LARGEST = False


class GlobalMaxPool2d(_GlobalPool):
    """Takes each channel's largest value, from an input (N, C, H, W) to a result (N, C).

    Examples:
        >>> nd.layers.GlobalMaxPool2d()(np.arange(8.0).reshape(1, 2, 2, 2))
        array([[3., 7.]])
    """

    _LARGEST = True
