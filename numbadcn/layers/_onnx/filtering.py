"""Translates the nodes that have weights or a window: convolutions, norms, products, pools and samplers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from numbadcn.core.geometry import Padding
from numbadcn.layers._compiler.values import Value
from numbadcn.layers._convolutions import Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d, Linear, _Convolution
from numbadcn.layers._deformable import DeformConv2d
from numbadcn.layers._elementwise import Affine, Elementwise
from numbadcn.layers._filters import BatchNorm
from numbadcn.layers._onnx.moving import Padded
from numbadcn.layers._onnx.site import Refused, Site
from numbadcn.layers._pools import AvgPool2d, GlobalAvgPool2d, GlobalMaxPool2d, MaxPool2d
from numbadcn.layers._resampling import GridSample, Resize
from numbadcn.ops.declaration import Option

_RESIZING: dict[tuple[str, str, str | None], tuple[str, bool]] = {  # by ONNX's mode, its coordinates and its rounding
    ("nearest", "asymmetric", "floor"): ("nearest", False),
    ("nearest", "half_pixel", "round_prefer_ceil"): ("nearest-exact", False),
    ("nearest", "pytorch_half_pixel", "round_prefer_ceil"): ("nearest-exact", False),
    **{
        (mode, coordinates, None): (ours, coordinates == "align_corners")
        for mode, ours in (("linear", "bilinear"), ("cubic", "bicubic"))
        for coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners")
    },
}


def _on_maps(site: Site, value: Value, most_axes: int, translate: Callable[[Value], Value]) -> Value:
    """Apply a translation to images or volumes, or to signals as images of one row."""
    if not 1 <= (axes := len(value.shape) - 2) <= most_axes:
        raise Refused(f"over {axes} axes")
    if axes > 1:
        return translate(value)
    result = translate(value.refolded((value.shape[1], 1, value.shape[2]), site.name))
    return result.refolded(result.shape[1::2], site.name)


def _per_axis(site: Site, name: str, default: int) -> tuple[int, ...]:
    axes = len(site[0].shape) - 2
    return (default,) * (axes == 1) + site.option(name, (default,) * axes)


def _padding(site: Site, more: Sequence[tuple[int, int]] = ()) -> Padding:
    if (automatic := site.option("auto_pad", "NOTSET")) != "NOTSET":
        return {"VALID": "valid", "SAME_UPPER": "same"}[automatic]
    axes = len(site[0].shape) - 2
    pairs = np.reshape(site.option("pads", (0,) * 2 * axes), (2, axes)).T + (more or 0)
    return ((0, 0),) * (axes == 1) + tuple(map(tuple, pairs.tolist()))


def _convolution(transposed: bool, weight: np.ndarray, bias: np.ndarray | None, **options: Option) -> _Convolution:
    kinds = (ConvTranspose2d, ConvTranspose3d) if transposed else (Conv2d, Conv3d)
    return kinds[weight.ndim == 5](weight[:, :, None] if weight.ndim == 3 else weight, bias, **options)


def _conv(site: Site) -> Value:
    image: Value = site[0]
    transposed, more = site.node.operator == "ConvTranspose", list[tuple[int, int]]()
    if isinstance(image, Padded) and not transposed and site.option("auto_pad", "NOTSET") == "NOTSET":
        more, image = list(image.padding), image.source
    options: dict[str, Option] = {"padding": _padding(site, more), "groups": site.option("group", 1)}
    options |= {"stride": _per_axis(site, "strides", 1), "dilation": _per_axis(site, "dilations", 1)}
    options |= {"output_padding": _per_axis(site, "output_padding", 0)} if transposed else {}
    make = functools.partial(site.make, _convolution, transposed, site[1], site[2], **options)
    return _on_maps(site, image, 3, lambda maps: site.apply(make(), maps))


def _deform_conv(site: Site) -> Value:
    if len((image := site[0]).shape) != 4:
        raise Refused(f"over {len(image.shape) - 2} axes")
    weight, moves = site[1], [site.value(site[at], image) for at in (2, 4) if site[at] is not None]
    steps = _per_axis(site, "strides", 1), _padding(site), _per_axis(site, "dilations", 1)
    result = site.apply(site.make(DeformConv2d, weight, site[3], *steps, modulated=len(moves) == 2), image, *moves)
    found = image.shape[1] // weight.shape[1], moves[0].shape[1] // (2 * weight[0, 0].size)
    if (said := (site.option("group", 1), site.option("offset_group", 1))) != found:
        raise ValueError(f"group and offset_group are {said}; expected {found}, from the shapes")
    return result


def _as_affine(weight: np.ndarray, bias: np.ndarray, mean: np.ndarray, variance: np.ndarray, eps: float) -> Affine:
    return Affine(*BatchNorm(weight, bias, mean, variance, eps).folded())


def _batch_norm(site: Site) -> Value:
    return site.apply(site.make(_as_affine, *site.operands[1:], eps=site.option("epsilon", 1e-5)), site[0])


def _linear(weight: np.ndarray, bias: np.ndarray | None, is_by_filter: bool, alpha: float, beta: float) -> Linear:
    weight = weight if is_by_filter else weight.T
    if bias is not None and bias.ndim == 2 and len(bias) > 1:
        raise Refused("with a constant that differs along the batch")
    shift = None if bias is None else np.broadcast_to(beta * bias.astype(np.float64).ravel(), len(weight))
    return Linear(weight if alpha == 1 else alpha * weight.astype(np.float64), shift)


def _matmul(site: Site) -> Value:
    if site[1].ndim != 2 or len(site[0].shape) < 2:
        raise Refused("of anything but rows by a matrix")
    options = bool(site.option("transB")), site.option("alpha", 1.0), site.option("beta", 1.0)
    *sides, channels = site.shape(site[0])
    rows = site.reshaped(site[0], (math.prod(sides), channels))
    result = site.apply(site.make(_linear, site[1], site[2], *options), rows)
    return site.reshaped(result, (*sides, result.shape[1]))


def _pool(site: Site) -> Value:
    def pool(maps: Value) -> Value:
        window = _per_axis(site, "kernel_shape", 1), _per_axis(site, "strides", 1), _padding(site)
        dilation, rounds_up = _per_axis(site, "dilations", 1), bool(site.option("ceil_mode"))
        if site.node.operator == "MaxPool":
            return site.apply(MaxPool2d(*window, dilation, ceil_mode=rounds_up), maps)
        if set(dilation) != {1}:
            raise Refused("with dilations")
        return site.apply(AvgPool2d(*window, rounds_up, bool(site.option("count_include_pad"))), maps)

    return _on_maps(site, site[0], 2, pool)


def _reduce(site: Site) -> Value:
    """Reduce along any axes but the batch, by pooling a view that has those last."""
    value, operator, shape = site[0], site.node.operator, site.shape(site[0])
    every = range(2 if operator.startswith("Global") else 0, 0 if site.option("noop_with_empty_axes") else len(shape))
    axes = sorted({site.axis(each, value) for each in site.option("axes", every, 1)})
    kept, count = [at for at in range(len(shape)) if at not in axes], math.prod(shape[at] for at in axes)
    if not axes:
        return value
    width, turned = shape[axes[-1]], value.turned([*kept, *axes], site.name)
    windows = site.reshaped(turned, (shape[0], math.prod(shape[at] for at in kept[1:]), count // width, width))
    result = site.apply(GlobalMaxPool2d() if "Max" in operator else GlobalAvgPool2d(), windows)
    result = site.apply(Elementwise(lambda mean: mean * count), result) if operator == "ReduceSum" else result
    sides = [1 if at in axes else side for at, side in enumerate(shape) if at in kept or site.option("keepdims", 1)]
    return site.reshaped(result, sides)


def _resize(site: Site) -> Value:
    mode, coordinates = site.option("mode", "nearest"), site.option("coordinate_transformation_mode", "half_pixel")
    rounding = site.option("nearest_mode", "round_prefer_floor") if mode == "nearest" else None
    if (mode, coordinates, rounding) not in _RESIZING:
        raise Refused(f"with mode={mode!r} at {coordinates!r} coordinates" + f" and {rounding!r}" * bool(rounding))
    shape, sizes = site.shape(site[0]), site.option("sizes", None, 3)
    amounts = list(same := shape if sizes else (1.0,) * len(shape))
    for axis, amount in zip(site.option("axes", range(len(shape))), sizes or site.option("scales", (), 2), strict=True):
        amounts[axis] = amount
    if tuple(amounts[:2]) != same[:2]:
        raise Refused("of the batch or the channels")
    amount = cast(list[int], [1] * (len(shape) == 3) + amounts[2:])
    layer = Resize(amount if sizes else None, None if sizes else amount, *_RESIZING[mode, coordinates, rounding])
    result = _on_maps(site, site[0], 3, functools.partial(site.apply, layer))
    collapses = any(new == 1 < old for new, old in zip(result.shape[2:], shape[2:], strict=True))
    if coordinates == "pytorch_half_pixel" and collapses:
        raise Refused("to a side of 1, where ONNX and PyTorch disagree")
    return result


def _grid_sample(site: Site) -> Value:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(named := str(site.option("mode", "linear")), named)
    layer = GridSample(mode, site.option("padding_mode", "zeros"), bool(site.option("align_corners")))
    return site.apply(layer, *site.values())


TRANSLATIONS: dict[str, Callable[[Site], Value]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("Gemm", "MatMul"), _matmul),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ReduceSum"), _reduce),
    "DeformConv": _deform_conv,
    "BatchNormalization": _batch_norm,
    "Resize": _resize,
    "GridSample": _grid_sample,
}
