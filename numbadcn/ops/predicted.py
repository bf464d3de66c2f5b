"""A deformable layer together with its predictor, the plain convolution that gives its offsets and mask.

Each pass is one program, which costs the host far less than two layers do. Only the GPU and its emulator run this.
"""

import functools
from typing import Any

from numbadcn._arrays import Array
from numbadcn._problem import Operands, Predicted
from numbadcn.ops.checks import check_pixels
from numbadcn.ops.dispatch import execute, take_in
from numbadcn.ops.grid import check_plain
from numbadcn.ops.joined import check_joined


@functools.lru_cache(maxsize=1024)
def check_predicted(specs: tuple[Any, ...], options: Any, wanted: tuple[bool, ...] = ()) -> Predicted:
    """The `options` are `check_convolution`'s. The predictor has the same stride, padding and dilation."""
    image, filters, shifts, weight, bias = specs[:5]
    predictor = check_plain.__wrapped__((image, filters, shifts), len(image.shape) - 2, options[:3], 1, None, None)
    layer = check_joined.__wrapped__((image, predictor.output, None, weight, bias), *options)
    if not wanted:
        return Predicted(layer, predictor, Operands(layer.output, predictor.output))
    check_pixels(layer.operation.taps)
    gradients = Operands(*(spec.like() if has else None for spec, has in zip(specs, wanted, strict=False)))
    return Predicted(layer, predictor, gradients)


def predicted_conv(operands: list[Array], options: Any, backend: str, wanted: tuple[bool, ...] = ()) -> Operands:
    """Either pass. `Predicted` says what the operands are, and what comes back. Gradients that are `wanted` come
    before any activation."""
    names = "input", "predictor's weight", "predictor's bias", "weight", "bias", "offset", "grad_output"
    arrays, libraries, specs = take_in(dict(zip(names, operands, strict=False)))
    return execute("predicted", check_predicted(specs, options, wanted), arrays, libraries, specs, backend)
