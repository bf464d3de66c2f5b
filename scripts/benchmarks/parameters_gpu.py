"""Rules with a parameter, on the GPU in float16."""

from collections.abc import Iterator

import torch

from benchmarks import parameters
from benchmarks.common import versions
from benchmarks.rules_gpu import PLACE


def sections() -> Iterator[tuple[str, str]]:
    machine = f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch')}."
    yield "parameters gpu", f"{parameters.constant_table(PLACE)}\n\n{machine}"
    yield "composed gaussian gpu", parameters.composed_table(PLACE)
