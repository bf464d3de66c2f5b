"""Builds Inception-v4, with timm's and tensorrtx's names for its weights.

Each block is a function of the weights and its prefix in them, such as "features.6".
"""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from numbadcn.core.arrays import Array
from numbadcn.core.geometry import PerAxis, per_axis, whole_number
from numbadcn.layers import AvgPool2d, Concat, Conv2d, GlobalAvgPool2d, Linear, MaxPool2d, Sequential
from numbadcn.layers._checkpoints import RandomWeights, entry, find_norm, joined
from numbadcn.layers._compiler.values import Value
from numbadcn.ops.checks import check_channels

Weights = Mapping[str, Array]
# A convolution's filters and kernel, and then any stride and padding.
Step = tuple[int, PerAxis] | tuple[int, PerAxis, int] | tuple[int, PerAxis, int, str]

_EPS = 1e-3
_ROW, _COLUMN = (1, 7), (7, 1)
_LEAST_SIDE = 75  # leaves one pixel after the last reduction
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def _unit(
    weights: Weights,
    prefix: str,
    name: str,
    channels: int,
    filters: int,
    kernel: PerAxis,
    stride: int = 1,
    padding: str = "same",
    imagenet_input: bool = False,
) -> Conv2d:
    """Return a convolution with its batch norm and ReLU. One with a stride has no padding."""
    weight = entry(weights, joined(prefix, name, "conv.weight"), (filters, channels, *per_axis("kernel", kernel, 2)))
    norm = find_norm(weights, joined(prefix, name, "bn"), _EPS, filters)
    if imagenet_input and norm:  # with no padding, scaling the input is a change of weights and mean
        shifted = np.einsum("ocij,c->o", weight, 2 * _IMAGENET_MEAN - 1)
        weight = weight * 2 * _IMAGENET_STD[:, None, None]
        norm = dataclasses.replace(norm, running_mean=norm.running_mean - shifted)
    return Conv2d(weight, None, stride, padding if stride == 1 else "valid", batch_norm=norm, activation="relu")


def _chain(weights: Weights, prefix: str, channels: int, name: str, *steps: Step) -> Sequential:
    """Return units that each take the channels of the one before, and whose names are `name` and a number."""
    units = []
    for number, step in enumerate(steps):
        units.append(_unit(weights, prefix, f"{name}{number}", channels, *step))
        channels = step[0]
    return Sequential(*units)


def _averaged(weights: Weights, prefix: str, channels: int, filters: int, count_include_pad: bool) -> Sequential:
    """Return an Inception block's last branch, which is a mean of 3x3 pixels and a pointwise unit."""
    unit = _unit(weights, prefix, "branch3.1", channels, filters, 1)
    return Sequential(AvgPool2d(3, 1, 1, count_include_pad=count_include_pad), unit)


def mixed_3a(weights: Weights, prefix: str = "") -> Concat:
    """Return the block of Inception-v4 that takes 64 channels to 160, at about half the size.

    Args:
        weights: Arrays by name, with their shapes or flat.
        prefix: What the names of this block's weights begin with. In the whole network it is "features.3".

    Examples:
        >>> block = nd.models.mixed_3a(nd.models.inception_v4_random_weights(), "features.3")
        >>> block.output_shape((1, 64, 147, 147))
        (1, 160, 73, 73)
    """
    return Concat(MaxPool2d(3, 2), _unit(weights, prefix, "conv", 64, 96, 3, stride=2))


def mixed_4a(weights: Weights, prefix: str = "") -> Concat:
    """Return the block of Inception-v4 that takes 160 channels to 192, with each side two pixels shorter.

    `weights` holds arrays by name, and the names of this block's arrays begin with `prefix`.

    Examples:
        >>> block = nd.models.mixed_4a(nd.models.inception_v4_random_weights(), "features.4")
        >>> block.output_shape((1, 160, 73, 73))
        (1, 192, 71, 71)
    """
    return Concat(
        _chain(weights, prefix, 160, "branch0.", (64, 1), (96, 3, 1, "valid")),
        _chain(weights, prefix, 160, "branch1.", (64, 1), (64, _ROW), (64, _COLUMN), (96, 3, 1, "valid")),
    )


def mixed_5a(weights: Weights, prefix: str = "") -> Concat:
    """Return the block of Inception-v4 that takes 192 channels to 384, at about half the size.

    `weights` holds arrays by name, and the names of this block's arrays begin with `prefix`.

    Examples:
        >>> block = nd.models.mixed_5a(nd.models.inception_v4_random_weights(), "features.5")
        >>> block.output_shape((1, 192, 71, 71))
        (1, 384, 35, 35)
    """
    return Concat(_unit(weights, prefix, "conv", 192, 192, 3, stride=2), MaxPool2d(3, 2))


def inception_a(weights: Weights, prefix: str = "", count_include_pad: bool = False) -> Concat:
    """Return an Inception-A block, which keeps the shape (N, 384, H, W). Blocks 6 to 9 are of this kind.

    `weights` holds arrays by name, and the names of this block's arrays begin with `prefix`. `count_include_pad` is as
    in `InceptionV4`.

    Examples:
        >>> block = nd.models.inception_a(nd.models.inception_v4_random_weights(), "features.6")
        >>> block.output_shape((1, 384, 35, 35))
        (1, 384, 35, 35)
    """
    return Concat(
        _unit(weights, prefix, "branch0", 384, 96, 1),
        _chain(weights, prefix, 384, "branch1.", (64, 1), (96, 3)),
        _chain(weights, prefix, 384, "branch2.", (64, 1), (96, 3), (96, 3)),
        _averaged(weights, prefix, 384, 96, count_include_pad),
    )


def reduction_a(weights: Weights, prefix: str = "") -> Concat:
    """Return the block of Inception-v4 that takes 384 channels to 1024, at about half the size.

    `weights` holds arrays by name, and the names of this block's arrays begin with `prefix`.

    Examples:
        >>> block = nd.models.reduction_a(nd.models.inception_v4_random_weights(), "features.10")
        >>> block.output_shape((1, 384, 35, 35))
        (1, 1024, 17, 17)
    """
    return Concat(
        _unit(weights, prefix, "branch0", 384, 384, 3, stride=2),
        _chain(weights, prefix, 384, "branch1.", (192, 1), (224, 3), (256, 3, 2)),
        MaxPool2d(3, 2),
    )


def inception_b(weights: Weights, prefix: str = "", count_include_pad: bool = False) -> Concat:
    """Return an Inception-B block, which keeps the shape (N, 1024, H, W). Blocks 11 to 17 are of this kind.

    `weights` holds arrays by name, and the names of this block's arrays begin with `prefix`. `count_include_pad` is as
    in `InceptionV4`.

    Examples:
        >>> block = nd.models.inception_b(nd.models.inception_v4_random_weights(), "features.11")
        >>> block.output_shape((1, 1024, 17, 17))
        (1, 1024, 17, 17)
    """
    return Concat(
        _unit(weights, prefix, "branch0", 1024, 384, 1),
        _chain(weights, prefix, 1024, "branch1.", (192, 1), (224, _ROW), (256, _COLUMN)),
        _chain(weights, prefix, 1024, "branch2.", (192, 1), (192, _COLUMN), (224, _ROW), (224, _COLUMN), (256, _ROW)),
        _averaged(weights, prefix, 1024, 128, count_include_pad),
    )


def reduction_b(weights: Weights, prefix: str = "") -> Concat:
    """Return the block of Inception-v4 that takes 1024 channels to 1536, at about half the size.

    `weights` holds arrays by name, and the names of this block's arrays begin with `prefix`.

    Examples:
        >>> block = nd.models.reduction_b(nd.models.inception_v4_random_weights(), "features.18")
        >>> block.output_shape((1, 1024, 17, 17))
        (1, 1536, 8, 8)
    """
    return Concat(
        _chain(weights, prefix, 1024, "branch0.", (192, 1), (192, 3, 2)),
        _chain(weights, prefix, 1024, "branch1.", (256, 1), (256, _ROW), (320, _COLUMN), (320, 3, 2)),
        MaxPool2d(3, 2),
    )


def inception_c(weights: Weights, prefix: str = "", count_include_pad: bool = False) -> Concat:
    """Return an Inception-C block, which keeps the shape (N, 1536, H, W). Blocks 19 to 21 are of this kind.

    `weights` holds arrays by name, and the names of this block's arrays begin with `prefix`. `count_include_pad` is as
    in `InceptionV4`.

    Examples:
        >>> block = nd.models.inception_c(nd.models.inception_v4_random_weights(), "features.19")
        >>> block.output_shape((1, 1536, 8, 8))
        (1, 1536, 8, 8)
    """
    unit = functools.partial(_unit, weights, prefix)
    return Concat(
        unit("branch0", 1536, 256, 1),
        Sequential(
            unit("branch1_0", 1536, 384, 1),
            Concat(unit("branch1_1a", 384, 256, (1, 3)), unit("branch1_1b", 384, 256, (3, 1))),
        ),
        Sequential(
            *_chain(weights, prefix, 1536, "branch2_", (384, 1), (448, (3, 1)), (512, (1, 3))),
            Concat(unit("branch2_3a", 512, 256, (1, 3)), unit("branch2_3b", 512, 256, (3, 1))),
        ),
        _averaged(weights, prefix, 1536, 256, count_include_pad),
    )


class InceptionV4(Sequential):
    """Takes images (N, 3, H, W) of at least 75 pixels a side, as RGB scaled to [-1, 1], to logits (N, classes).

    Args:
        weights: Arrays by name, with their shapes or flat. The number of classes follows from the last bias.
        count_include_pad: False is how the weights were trained. True averages as tensorrtx does.
        imagenet_input: Take images normalised by ImageNet's mean and deviation instead, as tensorrtx does.

    Attributes:
        features: The 22 blocks, as a `Sequential`.
        head: The global mean and the linear layer.
        classes: The number of classes.

    Examples:
        >>> model = nd.models.InceptionV4(nd.models.inception_v4_random_weights(classes=10))
        >>> model.output_shape((2, 3, 299, 299))
        (2, 10)
    """

    def __init__(self, weights: Weights, count_include_pad: bool = False, *, imagenet_input: bool = False) -> None:
        self._options = {"count_include_pad": bool(count_include_pad), "imagenet_input": bool(imagenet_input)}
        self.features = Sequential(
            _unit(weights, "features", "0", 3, 32, 3, stride=2, imagenet_input=imagenet_input),
            _unit(weights, "features", "1", 32, 32, 3, padding="valid"),
            _unit(weights, "features", "2", 32, 64, 3),
            mixed_3a(weights, "features.3"),
            mixed_4a(weights, "features.4"),
            mixed_5a(weights, "features.5"),
            *(inception_a(weights, f"features.{block}", count_include_pad) for block in range(6, 10)),
            reduction_a(weights, "features.10"),
            *(inception_b(weights, f"features.{block}", count_include_pad) for block in range(11, 18)),
            reduction_b(weights, "features.18"),
            *(inception_c(weights, f"features.{block}", count_include_pad) for block in range(19, 22)),
        )
        bias = entry(weights, "last_linear.bias").ravel()
        self.classes = len(bias)
        self.head = Sequential(GlobalAvgPool2d(), Linear(entry(weights, "last_linear.weight", (len(bias), 1536)), bias))
        super().__init__(*self.features, *self.head)

    def _trace(self, name: str, *inputs: Value) -> Value:
        check_channels(shape := inputs[0].shape, 2, 3)
        if min(shape[2:]) < _LEAST_SIDE:
            raise ValueError(f"input has shape {shape}; expected at least {_LEAST_SIDE} pixels a side")
        return super()._trace(name, *inputs)

    def __repr__(self) -> str:
        return f"InceptionV4(classes={self.classes}, {', '.join(f'{k}={v}' for k, v in self._options.items())})"


def inception_v4_random_weights(classes: int = 1000, seed: int = 0) -> dict[str, np.ndarray]:
    """Return untrained weights with the right names and shapes, to try or time the network without a download.

    Args:
        classes: The number of logits that the network gives.
        seed: The seed of the random numbers.

    Examples:
        >>> nd.models.inception_v4_random_weights(classes=10)["last_linear.weight"].shape
        (10, 1536)
    """
    weights = RandomWeights(seed)
    weights.make("last_linear.bias", (whole_number("classes", classes, least=1),))
    InceptionV4(weights)
    return dict(weights)
