"""Rules with a parameter, on one CPU thread in float32."""

from collections.abc import Iterator

import torch

from benchmarks import parameters
from benchmarks.common import processor, versions
from benchmarks.rules_cpu import PLACE


def sections() -> Iterator[tuple[str, str]]:
    torch.set_num_threads(1)
    yield "parameters cpu", f"{parameters.constant_table(PLACE)}\n\n{processor()}; {versions('numba', 'torch')}."
    yield "composed gaussian cpu", parameters.composed_table(PLACE)
