"""Attention, RoI pooling, and the transposed and 1D layers, on the GPU."""

from collections.abc import Iterator

import torch

from benchmarks import attention
from benchmarks.common import versions
from benchmarks.gpu import device_us
from benchmarks.rules import Place

PLACES = [Place("cuda", dtype, device_us, attention.VARIANT_LAYERS) for dtype in (torch.float16, torch.float32)]


def sections() -> Iterator[tuple[str, str]]:
    tables = [attention.attention_table(place, list(attention.CASES)) for place in PLACES]
    yield "attention gpu", "\n\n".join([*tables, f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch')}."])
    yield "roi gpu", "\n\n".join(attention.roi_table(place, 1024) for place in PLACES)
    yield "variants gpu", attention.variants_table(PLACES[0])
