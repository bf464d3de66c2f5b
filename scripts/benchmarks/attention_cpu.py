"""Attention, RoI pooling, and the transposed and 1D layers, on one CPU thread in float32."""

from collections.abc import Iterator

import torch

from benchmarks import attention
from benchmarks.common import best_ms, processor, versions
from benchmarks.rules import Place

PLACE = Place(
    "cpu", torch.float32, lambda call: best_ms(call, 0), [each._replace(batch=1) for each in attention.VARIANT_LAYERS]
)


def sections() -> Iterator[tuple[str, str]]:
    torch.set_num_threads(1)
    machine = f"{processor()}; {versions('numba', 'torch')}."
    yield "attention cpu", f"{attention.attention_table(PLACE, ['DETR encoder', 'DINO decoder'])}\n\n{machine}"
    yield "roi cpu", attention.roi_table(PLACE, 256)
    yield "variants cpu", attention.variants_table(PLACE._replace(rounds=3))
