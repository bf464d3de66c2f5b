"""Seeded random calls of every operation, in every type and layout, and their check against the reference."""

import functools
import math
import random
from typing import Any, NamedTuple

import numpy as np

import numbadcn as nd
from numbadcn.core.geometry import make_window
from tests.cases import LAYOUTS, TOLERANCE, assert_close, channels_last, check_gradients, flat, mapped

SIZES_A_LAYER = 5  # consecutive seeds differ only in sizes and values, so that they share kernels
_MOST_ENTRIES = 1.5e6  # of a column matrix, for the reference's sake
_PATHS = None, None, None, "fused", "mma", "staged", "direct", "explicit"
_LAYOUTS = [np.asarray] * 4 + [channels_last] * 6 + [LAYOUTS[name] for name in LAYOUTS if "mirrored" not in name]


class Problem(NamedTuple):
    operation: Any
    arguments: dict
    path: str | None  # to force, if it can run the problem
    backward: dict | None  # the options of the backward pass, if that is what to check


class Draw:
    """`layer` draws what decides the kernels, and `call` the rest."""

    def __init__(self, seed, scale):
        self.layer, self.call, self.scale = random.Random(seed // SIZES_A_LAYER), random.Random(-1 - seed), scale
        self.values, pick = np.random.default_rng(seed), self.layer.choice
        self.dtype = pick(["float16", "float16", "float32", "float32", "bfloat16", "float64"])
        self.groups, self.offset_groups = pick([1, 1, 1, 2, 3, 8, 12]), pick([1, 1, 2, 3, 8])
        unit = pick([1, 2, 3, 4, 8, 16, 23, 32, 64, 128])
        self.channels = min(unit, 512 // math.lcm(self.groups, self.offset_groups))
        self.channels *= math.lcm(self.groups, self.offset_groups)
        self.filters = self.groups * pick([2, 5, 8, 24, 64, 100, 136, 264][: 8 if self.groups == 1 else 4])
        if self.layer.random() < 0.15:
            self.groups, self.filters = self.channels, self.channels * pick([1, 1, 2])
        self.batch = self.call.choice([0, 1, 1, 1, 1, 2, 2, 2, 3, 5])

    def array(self, *shape, sigma=1.0, main=False):
        dtype = self.dtype if main or self.layer.random() < 0.85 else self.layer.choice(list(TOLERANCE))
        layout, array = self.layer.choice(_LAYOUTS), self.values.normal(0, sigma, shape).astype(dtype)
        return layout(array) if len(shape) > 2 and array.size else array

    def moves(self, *shape):
        """Mostly near. Sometimes whole, and sometimes with a few that are far or infinite."""
        kind, array = self.call.random(), self.array(*shape, sigma=self.call.choice([0.5, 2, 2, 4]))
        if array.flags.writeable and kind < 0.3:
            chosen = self.values.random(shape) < (1 if kind < 0.1 else 0.03)
            array[chosen] = np.round(array[chosen]) if kind < 0.1 else self.call.choice([np.inf, -np.inf, 6e4, -3e4])
        return array

    def window(self, axes):
        """The input's size, the kernel, the output's size, and the options that give it."""

        def each(draw, *choices):
            return tuple(draw.choice(choices) for _ in range(axes))

        kernel = each(self.layer, *[1, 2, 3, 3, 3, 4, 5, 7][: 8 if axes == 2 else 5])
        stride, dilation = each(self.layer, 1, 1, 1, 2, 3), each(self.layer, 1, 1, 1, 2)
        pixels = self.scale * _MOST_ENTRIES / (max(self.batch, 1) * self.channels * math.prod(kernel))
        most = max(round(min(pixels, self.scale * 4000) ** (1 / axes)), 3)
        size = tuple(gap * side + self.call.randint(2, most) for gap, side in zip(dilation, kernel, strict=True))
        padding = self.call.choice(
            ["same", "valid", 1, tuple(zip(*(each(self.call, 0, 1, 2) for _ in "ab"), strict=True))]
        )
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        return size, kernel, make_window(size, kernel, stride, padding, dilation).out_size, options

    def product(self, kernel, transposed=False):
        ends = (self.channels, self.filters) if transposed else (self.filters, self.channels)
        depth = self.channels // self.groups * math.prod(kernel)
        return {
            "weight": self.array(ends[0], ends[1] // self.groups, *kernel, sigma=depth**-0.5),
            "bias": self.layer.choice([None, self.array(self.filters, sigma=0.2)]),
            "activation": self.layer.choice([None, None, None, "relu", "relu6"]),
        }

    def image(self, size):
        return self.array(self.batch, self.channels, *size, main=True)


def _deformed(draw, axes, columns=False):
    size, kernel, out_size, options = draw.window(axes)
    moved = "yx" if axes == 2 else draw.layer.choice(["zyx", "zyx", "yx", "z", "zx"])
    samples = draw.offset_groups * math.prod(kernel)
    options |= {"input": draw.image(size), "offset": draw.moves(draw.batch, len(moved) * samples, *out_size)}
    options |= {"mask": draw.layer.choice([None, *[draw.array(draw.batch, samples, *out_size)] * 2])}
    if columns:
        return nd.deform_im2col, options | {"kernel_size": kernel}
    options |= draw.product(kernel)
    return (nd.deform_conv2d, options) if axes == 2 else (nd.deform_conv3d, options | {"axes": moved})


def _plain(draw, axes):
    size, kernel, _, options = draw.window(axes)
    options |= {"input": draw.image(size), "groups": draw.groups}
    return nd.conv2d if axes == 2 else nd.conv3d, options | draw.product(kernel)


def _transposed(draw):
    _, kernel, out_size, options = draw.window(3)
    options |= {"input": draw.image([side + 4 for side in out_size]), "groups": draw.groups}
    if options["padding"] != "same":
        options["output_padding"] = tuple(draw.call.randrange(step) for step in options["stride"])
    return nd.conv_transpose3d, options | draw.product(kernel, transposed=True)


def _ragged(draw, deformed=False, columns=False):
    size, kernel, _, options = draw.window(2)
    sizes = [size, *([draw.call.randint(0, side) for side in size] for _ in range(draw.batch))]
    draw.call.shuffle(sizes)
    out_sizes = -(-np.array(sizes) // options["stride"])

    def batch(make, channels, sizes, **more):
        lod = np.cumsum([(0, 0), *sizes], 0).T.tolist()
        return nd.Ragged.from_lod(make(channels * int(np.prod(sizes, 1).sum()), **more), lod, channels)

    del options["padding"]
    options["batch"] = batch(draw.array, draw.channels, sizes, main=True)
    if columns:
        return nd.var_im2col, options | {"kernel_size": kernel}
    if deformed:
        samples = draw.offset_groups * math.prod(kernel)
        options |= {"offset": batch(draw.moves, 2 * samples, out_sizes), "mask": batch(draw.array, samples, out_sizes)}
    return nd.var_conv2d, options | draw.product(kernel)


def _dcnv3(draw):
    size, kernel, out_size, options = draw.window(2)
    skips = draw.layer.random() < 0.5 and kernel[0] * kernel[1] % 2 == 1 and kernel != (1, 1)
    samples, pixels = draw.offset_groups * (math.prod(kernel) - skips), (draw.batch, *out_size)
    options |= {"input": draw.array(draw.batch, *size, draw.channels, main=True), "kernel_size": kernel}
    options |= {"groups": draw.offset_groups, "remove_center": skips, "softmax": draw.layer.random() < 0.5}
    options |= {"offset_scale": draw.call.choice([1.0, 0.5, 2.0])}
    if draw.layer.random() < 0.5:
        return nd.dcnv4, options | {"offset_mask": draw.array(*pixels, 3 * samples)}
    return nd.dcnv3, options | {"offset": draw.moves(*pixels, 2 * samples), "mask": draw.array(*pixels, samples)}


def _fold(draw, deformed):
    size, kernel, out_size, options = draw.window(2 if deformed else 3)
    options["kernel_size"], taps = kernel, math.prod(kernel)
    if not deformed and draw.layer.random() < 0.5:
        return nd.im2col3d, options | {"input": draw.image(size)}
    options |= {"columns": draw.array(draw.batch, draw.channels * taps, math.prod(out_size), main=True)}
    if deformed:
        options |= {"offset": draw.moves(draw.batch, 2 * draw.offset_groups * taps, *out_size)}
    return nd.deform_col2im if deformed else nd.col2im3d, options | {"output_size": size}


def _pool(draw):
    size, kernel, _, options = draw.window(2)
    options |= {"input": draw.image(size), "kernel_size": kernel, "ceil_mode": draw.call.random() < 0.5}
    options["padding"] = tuple(draw.call.randint(0, side // 2) for side in kernel)
    if draw.layer.random() < 0.5:
        return nd.max_pool2d, options
    del options["dilation"]
    return nd.avg_pool2d, options | {"count_include_pad": draw.call.random() < 0.5}


def _raster(draw):
    size, kernel, out_size, options = draw.window(3)
    image = draw.array(draw.batch + 1, min(draw.channels, 8), *size, main=True)
    regions, entries = (
        nd.im2col3d_regions(image.shape, kernel, **options),
        math.prod((*image.shape[:2], *kernel, *out_size)),
    )
    if draw.layer.random() < 0.5:
        return nd.raster, {"input": image, "regions": regions, "shape": (entries,)}
    columns = draw.array(entries, main=True)
    return nd.raster, {"input": columns, "regions": regions.swapped(), "shape": image.shape, "accumulate": True}


_MAKERS = [
    *[functools.partial(_deformed, axes=2)] * 7,
    *[functools.partial(_deformed, axes=3), functools.partial(_ragged, deformed=True), _dcnv3] * 2,
    *(functools.partial(_plain, axes=axes) for axes in (2, 3)),
    *(functools.partial(_fold, deformed=deformed) for deformed in (False, True)),
    functools.partial(_deformed, axes=2, columns=True),
    functools.partial(_ragged, columns=True),
    *(_transposed, _ragged, _pool, _raster),
]


def problem(seed, scale=1.0):
    """`scale` shrinks the number of pixels."""
    draw = Draw(seed, scale)
    operation, arguments = _MAKERS[seed // SIZES_A_LAYER % len(_MAKERS)](draw)
    backward = hasattr(nd, f"{operation.__name__}_backward") and draw.layer.random() < 0.4
    options = {"deterministic": draw.layer.random() < 0.3}
    path = draw.layer.choice(_PATHS) if "weight" in arguments and not backward else None
    return Problem(operation, arguments, path, options if backward else None)


def check_problem(runner, problem):
    operation, arguments, _, backward = problem
    if backward is not None:
        check_gradients(runner, operation, arguments, **backward)
        return
    name = next(name for name in ("input", "batch", "columns") if name in arguments)
    wide = mapped(lambda array: array.astype(np.float64), arguments[name])
    result, expected = runner(operation, **arguments), operation(**arguments | {name: wide}, backend="reference")
    assert flat(result).dtype == flat(arguments[name]).dtype
    assert_close(flat(result), flat(expected))
