"""Other sampling rules, and given points, on the GPU in float16."""

from collections.abc import Iterator

import torch

from benchmarks import rules
from benchmarks.common import versions
from benchmarks.gpu import LAYERS, device_us

PLACE = rules.Place("cuda", torch.float16, device_us, list(LAYERS.values()))


def sections() -> Iterator[tuple[str, str]]:
    machine = f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch')}."
    yield "rules gpu", f"{rules.rules_table(PLACE)}\n\n{rules.edit_line('cuda')} {machine}"
    yield "points gpu", rules.points_table(PLACE, 8, 128)
    yield "bicubic gpu", rules.bicubic_table(PLACE)
