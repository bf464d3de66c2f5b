"""The least time that each layer's float16 forward pass could take, and what far offsets cost."""

import functools
from collections.abc import Iterator

import torch

from benchmarks.common import TOLERANCE, Layer, channels_last, checked_error, exact, figure, table
from benchmarks.gpu import LAYERS, device_us, ours

_L1_BYTES = 128  # that a multiprocessor reads from L1 or shared memory in a cycle
_PRODUCT_PIXELS = 64  # that share one reading of the weights


def _floors_us(layer: Layer, multiply_adds_per_us: float, bytes_per_us: float) -> list[float]:
    """From the tensor cores, from L1 and shared memory, and from device memory."""
    card, taps = torch.cuda.get_device_properties(), layer.kernel**2
    pixels, depth = layer.batch * layer.height * layer.width, layer.channels * taps
    near_bytes = 2 * pixels * depth * (4 + layer.filters / _PRODUCT_PIXELS)
    far_bytes = 2 * (pixels * (layer.channels + 3 * layer.offset_groups * taps + layer.filters) + depth * layer.filters)
    near_rate = _L1_BYTES * card.multi_processor_count * card.clock_rate / 1e3
    return [pixels * depth * layer.filters / multiply_adds_per_us, near_bytes / near_rate, far_bytes / bytes_per_us]


def _time_us(layer: Layer, sigma: float) -> float:
    operands = layer.operands(torch.float16, "cuda", sigma)
    call = functools.partial(ours, **channels_last(operands))
    checked_error(call(), exact(operands), TOLERANCE[torch.float16])
    return device_us(call)


def sections() -> Iterator[tuple[str, str]]:
    matrix, long = (torch.randn(shape, device="cuda", dtype=torch.float16) for shape in ((8192, 8192), 2**29))
    rates = 8192**3 / device_us(lambda: matrix @ matrix), 2 * long.nbytes / device_us(long.clone)
    floor_rows, far_rows = [], []
    for name, layer in LAYERS.items():
        floors, near, far = _floors_us(layer, *rates), _time_us(layer, 2), _time_us(layer, 20)
        floor_rows.append([name, *map(figure, floors), f"{near / max(floors):.1f}x"])
        far_rows.append([name, figure(far), f"{far / near:.2f}x"])
    remark = f"A large product ran at {2 * rates[0] / 1e6:.0f} TFLOP/s, and a large copy at {rates[1] / 1e6:.2f} TB/s."
    header = ["Layer", "Tensor cores", "L1 and shared memory", "Device memory", "Ours over the largest"]
    yield "gpu floor", f"{table(header, floor_rows)}\n\n{remark}"
    yield "gpu far", table(["Layer", "At 20 px", "Over the time at 2 px"], far_rows)
