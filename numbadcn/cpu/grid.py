"""Joins the grid sampler to the product, part by part, for plain and transposed convolution and their columns."""

import functools
import itertools
import math

import numpy as np

from numbadcn.core.geometry import Window, tap_spans
from numbadcn.core.specs import sum_type
from numbadcn.cpu.forward import tiles, winograd
from numbadcn.cpu.forward.product import Packed
from numbadcn.cpu.samplers import addresses, layout
from numbadcn.cpu.samplers.grid import Source
from numbadcn.cpu.samplers.runs import Target
from numbadcn.problems import CLAMPS, Grid, Operands
from numbadcn.problems.parts import Slab, chunks_of, leave_gaps, phases, slabs, slices

_PLANES_BYTES = 2**19  # that col2im sums together, in cache
_MOST_ITEM_BYTES = 2**27  # that are repacked whole


@np.errstate(invalid="ignore", over="ignore")
def _col2im(window: Window, columns: np.ndarray, output: np.ndarray) -> None:
    """Sum columns into an image, with one strided addition for each tap, on a few planes at a time."""
    kind, step = sum_type(output.dtype.name), max(_PLANES_BYTES // output[0, 0].nbytes, 1)
    chunks = [slices(*chunk) for chunk in chunks_of(output.shape[:2], step)]
    by_tap = np.moveaxis(columns.reshape(*output.shape[:2], window.taps, *window.out_size), 2, 0)
    planes = slice(None), slice(None)

    for chunk in chunks:
        output[chunk] = 0
        sums = output[chunk].astype(kind, copy=False)
        for entries, spans in zip(by_tap, itertools.product(*tap_spans(window)), strict=True):
            outputs, inputs = zip(*spans, strict=True)
            if all(outputs):
                sums[planes + slices(*inputs)] += entries[chunk + slices(*outputs)]
        output[chunk] = sums


@functools.lru_cache(maxsize=256)
def _cut(window: Window, transposed: bool, batch: int, most: int) -> tuple[bool, list[Slab]]:
    axes = phases(window, transposed)
    size, out_size = (window.out_size, window.size) if transposed else (window.size, window.out_size)
    return leave_gaps(axes, out_size), list(slabs(axes, batch, size, most))


def run(
    problem: Grid, result: np.ndarray, given: Operands[np.ndarray], packed: Packed | None = None
) -> list[tiles.Job] | None:
    """Fill the result. Return the jobs that did so, if they alone would fill it again from the same arrays."""
    image, weight, bias = given.input, given.weight, given.bias
    product, window, packed = problem.product, problem.window.in_3d(), packed or Packed()
    if problem.transposed and not product:
        _col2im(window, image, result)
        return None

    like, channels = np.dtype(sum_type(problem.output.dtype)).type(0), image.shape[1]
    item_bytes, jobs = image[0].size * like.itemsize, []
    if product and not problem.transposed and winograd.suits(problem.window, product, len(image), channels):
        reader = layout.Reader(image, like, channels)
        if (reader.in_place or item_bytes <= _MOST_ITEM_BYTES) and packed.passes(winograd.has_even_taps, weight):
            transformed = packed.filters(weight, bias, product, like, by_tap=True, transform=winograd.transformed)
            for some, readable in reader.slices(image, tiles.COPY_BYTES):
                jobs.append(winograd.run(like, readable, problem.window, result[some], transformed))
            return jobs if reader.in_place else None

    image = image if image.ndim == 5 else image[:, :, None]
    weight = weight if weight is None or weight.ndim == 5 else weight[:, :, None]
    output = result.reshape(*result.shape[:2], *(window.size if problem.transposed else window.out_size))
    reader = layout.Reader(image, like, channels)
    most = image.size + 1 if reader.in_place else max(tiles.COPY_BYTES // (channels * like.itemsize), 1)
    has_gaps, cuts = _cut(window, problem.transposed, len(image), most)
    if product and has_gaps:
        shift = np.zeros(1) if bias is None else np.atleast_2d(bias)[0]
        output[...] = np.clip(shift, *CLAMPS[product.activation])[:, None, None, None]

    for items, inputs, parts in cuts:
        readable = reader.read(image[slices(items, range(channels), *inputs)])
        for part, taps, outputs, _ in parts:
            filters = None
            if product and weight is not None:
                by_tap = addresses.is_worth_reordering(product, output.size // len(parts))
                filters = packed.filters(weight, bias, product, like, taps if problem.transposed else None, by_tap)
            target = Target.of(output[slices(items, range(output.shape[1]), *outputs)])
            source, pixels = Source.of(readable, 0, channels, part), len(items) * math.prod(part.out_size)
            source, filters = addresses.in_place(source, filters, like)
            jobs.append(tiles.run(like, source, target, range(pixels), filters))
    return jobs if reader.in_place and not has_gaps else None
