"""How the CPU backend scales with threads, on centernet-16 in float32 from contiguous NCHW."""

import math
from collections.abc import Iterator

import torch

import numbadcn as nd
from benchmarks.common import Layer, best_ms, figure, processor, table

ROUNDS = 4  # so that a shared machine's slow spell does not fall on one row


def sections() -> Iterator[tuple[str, str]]:
    operands = Layer(16, 64, 64, 128, 128).operands(torch.float32, "cpu")
    calls = {
        "numbadcn": lambda: nd.deform_conv2d(**operands),
        "our backward": lambda: nd.deform_conv2d_backward(operands["input"], **operands),
        "plain PyTorch": lambda: torch.conv2d(operands["input"], operands["weight"], padding="same"),
    }
    times = {1 << power: [math.inf] * len(calls) for power in range(nd.get_num_threads().bit_length())}
    for threads in list(times) * ROUNDS:
        nd.set_num_threads(threads)
        torch.set_num_threads(threads)
        times[threads] = list(map(min, times[threads], (best_ms(call, seconds=0) for call in calls.values())))
    rows = [
        [str(threads), *(f"{figure(time)} ({alone / time:.1f}x)" for time, alone in zip(row, times[1], strict=True))]
        for threads, row in times.items()
    ]
    yield "cpu threads", f"{table(['Threads', *calls], rows)}\n\n{processor()}."
