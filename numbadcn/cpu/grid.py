"""Plain and transposed convolution, and their columns: the grid sampler joined to the product, part by part."""

import itertools
import math

import numpy as np

from numbadcn import _parts
from numbadcn._geometry import Window, tap_spans
from numbadcn._parts import Box, slices
from numbadcn._problem import CLAMPS, Grid, Product, sum_type
from numbadcn.cpu import layout, tiles
from numbadcn.cpu.grid_sampler import Source
from numbadcn.cpu.product import Filters, pack
from numbadcn.cpu.runs import Target
from numbadcn.cpu.threads import spread

_PLANES_BYTES = 2**19  # that col2im sums together, in cache


def _col2im(window: Window, columns: np.ndarray, output: np.ndarray) -> None:
    """One strided addition for each tap, on a few planes at a time."""
    kind, step = sum_type(output.dtype.name), max(_PLANES_BYTES // output[0, 0].nbytes, 1)
    chunks = [slices(*box) for box in _parts.boxes(output.shape[:2], step)]
    by_tap = np.moveaxis(columns.reshape(*output.shape[:2], window.taps, *window.out_size), 2, 0)
    planes = slice(None), slice(None)

    @np.errstate(invalid="ignore", over="ignore")
    def add(first: int, stop: int) -> None:
        for chunk in chunks[first:stop]:
            output[chunk] = 0
            sums = output[chunk].astype(kind, copy=False)
            for entries, spans in zip(by_tap, itertools.product(*tap_spans(window)), strict=True):
                outputs, inputs = zip(*spans, strict=True)
                if all(outputs):
                    sums[planes + slices(*inputs)] += entries[chunk + slices(*outputs)]
            output[chunk] = sums

    spread(len(chunks), 30 * columns.size // len(chunks) + 1, lambda: add, most_threads=32)


def _as_plain(weight: np.ndarray, product: Product) -> np.ndarray:
    """A transposed convolution's weight (C, O / groups, ...) as (O, C / groups, ...)."""
    grouped = weight.reshape(product.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(product.filters, *grouped.shape[2:])


def run(
    problem: Grid, image: np.ndarray, weight: np.ndarray | None = None, bias: np.ndarray | None = None
) -> np.ndarray:
    result, product, window = problem.output.empty(), problem.product, problem.window.in_3d()
    if not result.size:
        return result
    if problem.transposed and not product:
        _col2im(window, image, result)
        return result

    like, channels = np.dtype(sum_type(problem.output.dtype)).type(0), image.shape[1]
    image = image if image.ndim == 5 else image[:, :, None]
    output = result.reshape(*result.shape[:2], *(window.size if problem.transposed else window.out_size))
    axes = _parts.phases(window, problem.transposed)
    if product and weight is not None:
        weight = _as_plain(weight, product) if problem.transposed else weight.reshape(*weight.shape[:2], *window.kernel)
        if _parts.leave_gaps(axes, output.shape[2:]):
            output[...] = 0 if bias is None else np.clip(bias, *CLAMPS[product.activation])[:, None, None, None]

    packed: dict[Box, tuple[Filters, object]] = {}
    reader = layout.Reader(image, like, channels)
    most = image.size + 1 if reader.in_place else max(tiles.COPY_BYTES // (channels * like.itemsize), 1)
    for items, inputs, parts in _parts.slabs(axes, len(image), image.shape[2:], most):
        readable = reader.read(image[slices(items, range(channels), *inputs)])
        for part, taps, outputs, _ in parts:
            if product and weight is not None and taps not in packed:
                packed[taps] = pack(weight[slices(*map(range, weight.shape[:2]), *taps)], bias, product, like)
            target = Target.of(output[slices(items, range(output.shape[1]), *outputs)])
            pixels = range(len(items) * math.prod(part.out_size))
            tiles.run(
                like, Source(readable, 0, channels, *part[:5]), target, pixels, packed[taps][0] if product else None
            )
    return result
