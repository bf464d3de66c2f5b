"""Ways to run graphs of layers, and random graphs, each beside the same arithmetic done a step at a time in float64."""

import random

import numpy as np
import pytest
from scipy import special

import numbadcn as nd
from numbadcn import layers
from numbadcn.core.specs import Spec
from numbadcn.ops.explaining import prepare
from numbadcn.problems.network import in_order
from tests.runners import H100, Emulated, OnGpu, runner_params

CHOOSING = [  # as by default, each call takes the path that suits it
    *runner_params("reference", "cpu"),
    pytest.param(Emulated(None, H100), id="emulated"),
    pytest.param(OnGpu(None, guard_bytes=256), id="gpu", marks=pytest.mark.gpu),
]
FUNCTIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.where(x < 0, 0.01 * x, x),
    "elu": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


def run(runner, model, *inputs):
    def call(backend=None, path=None, **arrays):
        return model(*arrays.values(), backend=backend, path=path)

    return runner(call, **{"input" + str(at or ""): each for at, each in enumerate(inputs)})


def calls_of(model, *shapes, dtype="float16"):
    specs = [Spec.dense(shape, dtype, True) for shape in shapes]
    return list(in_order(prepare(model, *specs).tasks[0].problem.steps))


class RandomGraph:
    """Each method adds a step that reads the `node`, whose values are the `array`, and returns the new pair."""

    def __init__(self, seed, dtype, steps=9, sides=(4, 6), widths=(3, 8, 16)):
        self.pick, self.numbers, self.widths = random.Random(seed), np.random.default_rng(seed), widths
        shape = self.pick.choice([1, 2]), self.pick.choice(widths), *sides
        self.image = self.numbers.standard_normal(shape).astype(dtype)
        self.pairs = [(start := layers.Input(), self.image.astype("f8"))]
        kinds = [self.convolve] * 4 + [self.activate, self.combine, self.join] * 2
        kinds += [self.normalise, self.cut, self.pool, self.gate, self.enlarge, self.deform, self.shuffle, self.resize]
        with nd.use_backend("reference"):
            for _ in range(steps):
                self.pairs.append(self.pick.choice(kinds)(*self.pick.choice(self.pairs[-2:] * 4 + self.pairs)))
                # What is left after a cancellation has no relative accuracy in any program.
                self.pairs = [pair for pair in self.pairs if (pair[1] ** 2).mean() > 0.01]
        nodes, self.expected = zip(*self.pairs[-2:], self.pick.choice(self.pairs), strict=True)
        self.model = layers.Model(start, nodes)

    def weight(self, *shape):
        return self.numbers.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("f2")

    def like(self, array, axes):
        return self.pick.choice([pair for pair in self.pairs if pair[1].shape[axes] == array.shape[axes]])

    def convolve(self, node, array, filters=None):
        channels, kernel = array.shape[1], self.pick.choice([1, 1, 3])
        groups = 1 if filters else self.pick.choice([1, 1, 1, channels])
        filters = filters or (channels if groups > 1 else self.pick.choice([channels, channels, *self.widths]))
        given = self.weight(filters, channels // groups, kernel, kernel), self.pick.choice([None, self.weight(filters)])
        options = {"padding": kernel // 2, "groups": groups, "activation": self.pick.choice([None, None, "relu"])}
        return layers.Conv2d(*given, **options)(node), nd.conv2d(array, *given, **options)

    def enlarge(self, node, array):
        """Enlarge by a transposed layer, with gaps or overlaps, and pool again."""
        channels, kernel = array.shape[1], self.pick.choice([1, 2, 4])
        groups = self.pick.choice([1, channels])
        weight, bias = self.weight(channels, channels // groups, kernel, kernel), self.weight(channels)
        padding, more = int(kernel == 4), int(kernel == 1)
        node = layers.ConvTranspose2d(weight, bias, 2, padding, more, groups)(node)
        geometry = (1, 2, 2), (0, padding, padding), (0, more, more), groups
        array = nd.conv_transpose3d(array[:, :, None], weight[:, :, None], bias, *geometry)[:, :, 0]
        self.pairs.append((node, array))
        node, array = self.pick.choice([self.activate, self.combine, self.normalise])(node, array)
        return layers.AvgPool2d(2)(node), nd.avg_pool2d(array, 2)

    def deform(self, node, array):
        weights = self.weight(27, array.shape[1], 1, 1) / 4, self.weight(array.shape[1], array.shape[1], 3, 3)
        both, moves, gain = layers.Conv2d(weights[0])(node), nd.conv2d(array, weights[0]), self.pick.choice([1, 2])
        offset, mask = layers.concatenate([both[:, :9], both[:, 9:18]]), layers.Activation("sigmoid")(both[:, 18:])
        node = layers.DeformConv2d(weights[1], bias := self.weight(array.shape[1]), padding=1)(
            node, offset, gain * mask
        )
        masks = gain * special.expit(moves[:, 18:])
        return node, nd.deform_conv2d(array, moves[:, :18], weights[1], bias, padding=1, mask=masks)

    def activate(self, node, array):
        name = self.pick.choice(["relu"] * 4 + list(FUNCTIONS))
        return layers.Activation(name)(node), FUNCTIONS[name](array)

    def normalise(self, node, array):
        scale, shift = self.numbers.uniform(0.5, 1.5, (2, array.shape[1]))
        return layers.Affine(scale, shift)(node), array * scale[:, None, None] + shift[:, None, None]

    def combine(self, node, array):
        other, values = self.like(array, slice(None))
        function = self.pick.choice([lambda a, b: a + b, lambda a, b: b - a / 2, lambda a, b: 0.5 * a * b + 1])
        return function(node, other), function(array, values)

    def gate(self, node, array):
        means = layers.Reshape(-1, 1, 1)(layers.GlobalAvgPool2d()(node))
        return node * layers.Activation("sigmoid")(means), array * special.expit(array.mean((2, 3), keepdims=True))

    def join(self, node, array):
        nodes, arrays = zip((node, array), *(self.like(array, slice(2, 4)) for _ in range(2)), strict=True)
        count = self.pick.choice([2, 2, 3])
        self.pairs.append((layers.concatenate(nodes[:count]), np.concatenate(arrays[:count], 1)))
        return self.convolve(*self.pairs[-1], filters=array.shape[1])

    def cut(self, node, array):
        half = array.shape[1] // 2
        parts = slice(half, None), slice(half + 1), slice(None, None, 2), slice(None, None, -1)
        index = slice(None), self.pick.choice(parts), slice(None, None, self.pick.choice([1, 1, -1]))
        return node[index], array[index]

    def pool(self, node, array):
        return layers.MaxPool2d(3, 1, 1)(node), nd.max_pool2d(array, 3, 1, 1)

    def shuffle(self, node, array):
        items, channels, height, width = array.shape
        node = layers.Reshape(channels, height, width)(layers.Permute(0, 3, 1, 2)(node))
        return node, array.transpose(0, 3, 1, 2).reshape(items, channels, height, width)

    def resize(self, node, array):
        return layers.Resize(scale_factor=2)(node)[:, :, 1::2, ::2], array
