"""Other sampling rules, and given points, on one CPU thread in float32."""

from collections.abc import Iterator

import torch

from benchmarks import rules
from benchmarks.common import best_ms, processor, versions
from benchmarks.cpu import LAYERS

PLACE = rules.Place("cpu", torch.float32, lambda call: best_ms(call, 0), LAYERS, rounds=3)


def sections() -> Iterator[tuple[str, str]]:
    torch.set_num_threads(1)
    machine = f"{processor()}; {versions('numba', 'torch')}."
    yield "rules cpu", f"{rules.rules_table(PLACE)}\n\n{rules.edit_line('cpu')} {machine}"
    yield "points cpu", rules.points_table(PLACE, 1, 128)
    yield "bicubic cpu", rules.bicubic_table(PLACE)
