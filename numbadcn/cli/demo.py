"""`numbadcn demo` runs a bank of edge filters over a photograph, plainly and through a swirl."""

import time
from pathlib import Path

import numpy as np

import numbadcn as nd
from numbadcn import viz
from numbadcn.cli import figure
from numbadcn.core.arrays.base import Native
from numbadcn.core.files import replacing
from numbadcn.ops.declaration import Arguments
from numbadcn.viz import _photographs

_DIRECTIONS = 8
_CHECKED_PIXELS = 40_000  # the reference is slow, so it checks a lattice of about this many outputs


def edge_filters(channels: int) -> np.ndarray:
    """Return Sobel filters of brightness, turned to evenly spaced directions."""
    across = np.outer([1, 2, 1], [-1, 0, 1]) / 4
    angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False)[:, None, None, None]
    bank = np.cos(angles) * across + np.sin(angles) * across.T
    return np.repeat(bank / channels, channels, axis=1).astype(np.float32)


def _timed(backend: str, operands: list[Native], options: Arguments) -> tuple[str, float]:
    """Return where a repeated call runs, and its time in seconds with the arrays already there."""
    place, wait = f"cpu, {nd.get_num_threads()} thread(s)" if backend == "cpu" else backend, lambda: None
    if backend == "cuda":
        import cupy

        operands, wait = [cupy.asarray(array) for array in operands], cupy.cuda.Device().synchronize
        route = nd.explain(nd.deform_conv2d, *operands, **options)
        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        place = f"cuda, {route.path} kernel{f' ({route.instruction})' if route.instruction else ''} on {card}"
    times = []
    for _ in range(1 if backend == "reference" else 3):
        start = time.perf_counter()
        nd.deform_conv2d(*operands, **options, backend=backend)
        wait()
        times.append(time.perf_counter() - start)
    return place, min(times)


def run(path: Path | None, output: Path, backend: str) -> None:
    figure.check_target(output, path)
    picture, remark = _photographs.read(path)
    height, width, channels = picture.shape
    print(f"image:   {remark}", flush=True)

    dilation = max(max(height, width) // 256, 1)
    image = picture.transpose(2, 0, 1)[None]
    weight = edge_filters(channels)
    offset = viz.fields.swirl((height, width), 3, 1, dilation, dilation)
    options: Arguments = {"padding": dilation, "dilation": dilation, "activation": "relu"}
    start = time.perf_counter()
    plain = nd.deform_conv2d(image, np.broadcast_to(np.float32(0), offset.shape), weight, **options, backend=backend)
    first_seconds = time.perf_counter() - start
    swirled = nd.deform_conv2d(image, offset, weight, **options, backend=backend)
    place, seconds = _timed(backend, [image, offset, weight], options)
    print(f"backend: {place}")
    print(f"time:    {1e3 * seconds:.3g} ms a call ({first_seconds:.1f} s for the first, which loads or compiles)")

    step = int(np.ceil(np.sqrt(height * width / _CHECKED_PIXELS)))
    lattice = np.s_[..., ::step, ::step]
    exact = nd.deform_conv2d(
        image.astype(np.float64), offset[lattice], weight, stride=step, **options, backend="reference"
    )
    error = np.linalg.norm(swirled[lattice] - exact) / (np.linalg.norm(exact) or 1)
    print(f"error:   {error:.1e} relative to the float64 reference, over {exact.size:,} outputs")

    drawn = figure.draw(picture, plain[0], swirled[0], viz.Layer(offset, 3, 1, dilation, dilation))
    with replacing(output) as file:
        drawn.savefig(file, format=output.suffix[1:].lower())
    print(f"figure:  {output}")
