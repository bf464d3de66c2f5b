"""Runs `numbadcn compile`, which fills the kernel cache ahead of use, as for a container image. It needs no GPU."""

import itertools
from collections.abc import Iterator

import numpy as np

import numbadcn as nd
from numbadcn.core.kernel_cache import cache_directory, check_all_written, check_writable
from numbadcn.core.specs import Spec
from numbadcn.cuda.runtime import builders
from numbadcn.cuda.runtime.program import Card
from numbadcn.ops.explaining import training_passes
from numbadcn.ops.predicted import predicted_conv
from numbadcn.ops.prepared import Prepared

# The most common card of each architecture: a T4, an A100, an A10, an L4, an H100, a B200 and an RTX 5090.
CARDS = {
    f"sm_{capability}": Card(capability, multiprocessors, shared_kb * 2**10, cache_mb * 2**20)
    for capability, multiprocessors, shared_kb, cache_mb in (
        (75, 40, 64, 4), (80, 108, 164, 40), (86, 72, 100, 6), (89, 58, 100, 48),
        (90, 132, 228, 50), (100, 148, 228, 126), (120, 170, 100, 96),
    )
}  # fmt: skip
_LAYERS = (64, 128), (128, 96), (256, 48), (512, 24)  # channels and sides, as in a backbone's stages


def _run_each_cpu_kernel(dtype: str) -> None:
    """Compile the CPU's kernels by running small problems, as each depends only on the type of its sums."""

    def ones(*shape: int) -> np.ndarray:
        return np.ones(shape, dtype)

    for items, channels, side in ((1, 32, 48), (1, 32, 96), (1, 256, 2)):  # threads together, in bands, few pixels
        image = ones(items, channels, side, side)
        offset = ones(items, 18, side, side)
        weight = ones(channels, channels, 3, 3)
        nd.deform_conv2d_backward(nd.deform_conv2d(image, offset, weight, padding=1), image, offset, weight, padding=1)
        nd.conv2d(image, weight, padding=1)
    image = ones(1, 32, 8, 8)
    nd.conv2d(image, ones(32, 1, 3, 3), groups=32)
    nd.max_pool2d(image, 2)
    boxes = image, ones(1, 5) / 2, ones(1, 2, 1, 1), 1, 1.0, 1
    nd.deform_roi_pool_backward(nd.deform_roi_pool(*boxes), *boxes)
    taps = ones(1, 1, 1, 1, 1, 1, 2)
    nd.sample_backward(nd.sample(image, taps), image, taps)
    grid = ones(1, 1, 1, 2)
    nd.grid_sample_backward(nd.grid_sample(image, grid), image, grid)
    nd.var_conv2d(nd.Ragged.from_list(list(image)), ones(4, 32, 3, 3))
    nd.raster(image, [nd.Region((1, 1, 1), 0, (0, 0, 0), 0, (0, 0, 0))], (1,))


def _usual_passes(dtype: str) -> Iterator[Prepared]:
    """Yield both passes of `deform_conv2d` and of `DCN`, for the layers, layouts and types that most models have."""
    for (channels, side), last, kind, biased in itertools.product(
        _LAYERS, (True, False), {dtype, "float32"}, (False, True)
    ):
        image = Spec.dense((2, channels, side, side), dtype, last)._replace(device=0)
        weight, filters = (
            Spec.dense((count, channels, 3, 3), kind, last)._replace(device=0) for count in (channels, 27)
        )
        bias, shifts = (Spec.dense((count,), kind)._replace(device=0) for count in (channels, 27))
        shared = {"weight": weight, "bias": bias if biased else None, "padding": 1}  # autocast leaves these in float32
        for moves_last in {False, last}:
            offset, mask = (
                Spec.dense((2, count, side, side), dtype, moves_last)._replace(device=0) for count in (18, 9)
            )
            yield from training_passes(nd.deform_conv2d, image, offset, mask=mask, **shared)
        for stride in (1, 2):
            rounding = "tf32" if dtype == "float32" else None
            yield from training_passes(
                predicted_conv, image, filters, shifts, stride=stride, predictor_precision=rounding, **shared
            )


def run(gpu: list[str], dtype: list[str] | None) -> None:
    check_writable(backend := "cuda" if gpu else "cpu")
    if gpu:
        kinds = itertools.product(gpu, dtype or ["float16", "float32"])
        builders.cubins(
            build for name, each in kinds for own in _usual_passes(each) for build in own.candidates(CARDS[name])
        )
    else:
        nd.set_num_threads(2)  # the thread pool has kernels too
        for each in dtype or ["float32"]:
            _run_each_cpu_kernel(each)
    check_all_written(backend)
    folder = cache_directory(backend)
    print(f"{len(list(folder.glob(f'{backend}-*.bin')))} {backend} kernels are in {folder}")
