"""`numbadcn.jax.deform_conv2d` beside the same layer composed in JAX, both jitted, on JAX's default device."""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

import numbadcn as nd
from benchmarks.common import Layer, best_in_turn, processor, table, versions

_LAYERS = {
    "cpu": [
        Layer(1, 16, 16, 32, 32),
        Layer(1, 64, 64, 128, 128),
        Layer(4, 256, 256, 28, 28),
        Layer(2, 64, 64, 48, 80, 8),
    ],
    "gpu": [
        Layer(1, 64, 64, 128, 128),
        Layer(8, 64, 64, 128, 128),
        Layer(8, 256, 256, 50, 84),
        Layer(4, 64, 64, 96, 160, 8),
    ],
}
Step = Callable[[], object]
_QUEUED = {"cpu": 1, "gpu": 10}  # calls before each wait


def _points(offset: jax.Array) -> jax.Array:
    """Return where the taps of a padded 3x3 layer read in one image, as (2, groups, 9, H, W)."""
    size = offset.shape[1:]
    plain = np.indices((3, 3)).reshape(2, 1, 9, 1, 1) + np.indices(size)[:, None, None] - 1
    return jnp.moveaxis(offset.astype("float32").reshape(-1, 9, 2, *size), 2, 0) + plain


def _by_map_coordinates(image: jax.Array, offset: jax.Array, weight: jax.Array, mask: jax.Array) -> jax.Array:
    points, sample = _points(offset), functools.partial(jax.scipy.ndimage.map_coordinates, order=1)
    groups = image.reshape(points.shape[1], -1, *image.shape[1:])
    samples = jax.vmap(lambda planes, y, x: jax.vmap(lambda plane: sample(plane, [y, x]))(planes))(groups, *points)
    columns = (samples * mask.reshape(points.shape[1:])[:, None]).astype(image.dtype)
    return jnp.einsum("ok,khw->ohw", weight.reshape(len(weight), -1), columns.reshape(-1, *image.shape[1:]))


def _by_gathers(image: jax.Array, offset: jax.Array, weight: jax.Array, mask: jax.Array) -> jax.Array:
    """Gather each corner's channels as one row, which suits XLA better than a gather for each channel."""
    points, (height, width) = _points(offset), image.shape[1:]
    rows = image.reshape(points.shape[1], -1, height * width).swapaxes(1, 2)
    first, samples = jnp.floor(points), 0
    for down, right in itertools.product((0, 1), repeat=2):
        y, x = first[0] + down, first[1] + right
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        share = (1 - abs(points[0] - y)) * (1 - abs(points[1] - x)) * inside * mask.reshape(y.shape)
        pixels = jnp.where(inside, y * width + x, 0).astype("int32")
        corner = jax.vmap(lambda own, at: own.at[at].get(mode="promise_in_bounds"))(rows, pixels)
        samples = samples + corner * share[..., None].astype(image.dtype)
    return jnp.einsum("ogct,gthwc->ohw", weight.reshape(len(weight), len(rows), -1, 9), samples)


def _ours(image: jax.Array, offset: jax.Array, weight: jax.Array, mask: jax.Array) -> jax.Array:
    return nd.jax.deform_conv2d(image, offset, weight, padding=1, mask=mask)


def _with_backward(layer: Callable[..., jax.Array]) -> Callable[..., tuple[jax.Array, ...]]:
    def step(*given: jax.Array) -> tuple[jax.Array, ...]:
        result, pull_back = jax.vjp(layer, *given)
        return result, *pull_back(result)

    return step


def _compiled(layer: Layer, dtype: str, trains: bool) -> list[Step]:
    """Return a call of ours, and one of each composition."""
    random, samples, size = np.random.default_rng(0), 9 * layer.offset_groups, (layer.height, layer.width)
    arrays = (
        random.normal(size=(layer.batch, layer.channels, *size)),
        random.normal(0, 2, (layer.batch, 2 * samples, *size)),
        random.normal(0, (9 * layer.channels) ** -0.5, (layer.filters, layer.channels, 3, 3)),
        random.random((layer.batch, samples, *size)),
    )
    given = [jnp.asarray(each, dtype) for each in arrays]
    layers = [_ours, *(jax.vmap(each, (0, 0, None, 0)) for each in (_by_gathers, _by_map_coordinates))]
    jitted = [jax.jit(_with_backward(each) if trains else each).lower(*given).compile() for each in layers]
    return [functools.partial(each, *given) for each in jitted]


def _ms(step: Step, queued: int = 1) -> float:
    start = time.perf_counter()
    jax.block_until_ready([step() for _ in range(queued)])
    return 1e3 * (time.perf_counter() - start) / queued


def _times(ours: Step, *others: Step) -> list[float]:
    """Return the milliseconds of ours and of the faster composition. All three must agree."""
    own, *theirs = (jax.tree.leaves(each())[-1].astype("float32") for each in (ours, *others))
    if not all(jnp.linalg.norm(own - each) < 0.03 * jnp.linalg.norm(own) for each in theirs):
        raise SystemExit("the results differ; nothing wrong is timed")
    queued = _QUEUED[jax.default_backend()]
    return best_in_turn(
        lambda step: min(_ms(step, queued) for _ in range(3 if queued > 1 else 10)), [ours, min(others, key=_ms)], 2
    )


def sections() -> Iterator[tuple[str, str]]:
    place, rows, gains = jax.default_backend(), [], []
    cases = list(itertools.product(_LAYERS[place], ["float32", "bfloat16"][: 1 + (place == "gpu")]))
    with ThreadPoolExecutor() as pool:  # XLA takes seconds for each composition
        steps = [[pool.submit(_compiled, *case, trains) for trains in (False, True)] for case in cases]
    for (layer, dtype), passes in zip(cases, steps, strict=True):
        times = [_times(*each.result()) for each in passes]
        gains.append([theirs / ours for ours, theirs in times])
        cells = [cell for ours, theirs in times for cell in (f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}x")]
        rows.append([f"{layer}, {dtype}", *cells])
    means = (f"**{statistics.geometric_mean(each):.1f}x**" for each in zip(*gains, strict=True))
    rows.append(["**Mean**", *(cell for mean in means for cell in ("", "", mean))])
    header = ["Layer", "Forward", "composed", "gain", "With backward", "composed", "gain"]
    machine = f"{processor()}, {nd.get_num_threads()} cores" if place == "cpu" else jax.devices()[0].device_kind
    yield f"jax {place}", f"{table(header, rows)}\n\n{machine}; {versions('numba', 'jax')}."
