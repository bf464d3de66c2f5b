"""Times the paths and tiles of seeded random layers on a GPU, and prints the constants of `plans.costs` that fit them.

    python scripts/refit.py --layers 200

It needs PyTorch and SciPy. Copy a constant into the table only if `scripts/benchmark.py` then shows a gain.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.optimize import nnls

from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import Choices, steered
from numbadcn.cuda.plans.costs import NS
from numbadcn.cuda.runtime import builders
from numbadcn.cuda.runtime.program import Card, Program
from numbadcn.ops.deform import check_convolution
from numbadcn.ops.grid import check_plain
from numbadcn.problems import Forward, Grid, Operands

NUDGE = 1e-4  # the relative change of a constant that shows its share of an estimate
INERTIA = 0.02  # the weight of a constant's present value, beside that of one time


class Trial(NamedTuple):
    """Holds one way to run a layer, with the choices that give it."""

    problem: Forward | Grid
    specs: Operands[Spec]
    choices: Choices
    program: Program


def random_layer(rng: np.random.Generator) -> tuple[Forward | Grid, Operands[Spec]]:
    """Return a 3x3 layer, deformable or plain, with 100 to 130,000 pixels."""
    dtype, last = str(rng.choice(["float16", "float32"], p=[0.7, 0.3])), bool(rng.random() < 0.7)
    channels, filters, groups = (int(rng.choice(each)) for each in ([16, 32, 64, 128, 256, 512], [64, 256], [1, 1, 8]))
    items, side = int(rng.integers(1, 9)), int(np.exp(rng.uniform(np.log(10), np.log(128))))
    image, weight = (
        Spec.dense(each, dtype, last) for each in ((items, channels, side, side), (filters, channels, 3, 3))
    )
    if rng.random() < 0.25:
        return check_plain(specs := Operands(image, weight=weight), 1, 1, 1), specs
    offset, mask = (Spec.dense((items, count * groups, side, side), dtype) for count in (18, 9))
    return check_convolution(specs := Operands(image, offset, mask, weight), padding=1), specs


def trials(card: Card, layers: int, seed: int) -> Iterator[Trial]:
    """Yield each path, tile and cut of the depth that the models of time compare, for so many random layers."""
    rng = np.random.default_rng(seed)
    for problem, specs in (random_layer(rng) for _ in range(layers)):
        keys = [key for key in steered(problem, specs, card, {})[1] if key[0] in ("path", "tile", "parts")]
        forced = (dict(zip(keys, each, strict=True)) for each in itertools.product(*(key[1] for key in keys)))
        planned = (steered(problem, specs, card, each) for each in forced)
        for program, choices in {tuple(program.steps): (program, choices) for program, choices in planned}.values():
            if program.nanoseconds < math.inf:
                yield Trial(problem, specs, choices, program)


def shares(trial: Trial, card: Card) -> np.ndarray:
    """Return the nanoseconds that each constant adds to a trial's estimate, which is linear in them."""
    nudged = []
    for name, value in list(NS.items()):
        with mock.patch.dict(NS, {name: value * (1 + NUDGE)}):
            nudged.append(steered(trial.problem, trial.specs, card, trial.choices)[0].nanoseconds)
    return (np.array(nudged) - trial.program.nanoseconds) / NUDGE


def fit(found: list[Trial], times: np.ndarray, card: Card) -> tuple[np.ndarray, np.ndarray]:
    """Return the constants with the least squares of relative error, and the estimates that they would give.

    A constant that no trial depends on keeps its value.
    """
    terms = np.array([shares(trial, card) for trial in found])
    rest = np.array([trial.program.nanoseconds for trial in found]) - terms.sum(1)  # from the card's own limits
    rows = np.vstack([terms / times[:, None], INERTIA * np.eye(len(NS))])
    factors, _ = nnls(rows, np.concatenate([1 - rest / times, np.full(len(NS), INERTIA)]))
    return factors * list(NS.values()), rest + terms @ factors


def measure(trial: Trial) -> float:
    """Return a trial's nanoseconds on the first GPU. Its offsets are N(0, 2 px), as in the benchmarks."""
    import torch
    from benchmarks.gpu import device_us

    from numbadcn.cuda.runtime import driver

    def array(spec: Spec) -> torch.Tensor:
        return torch.empty_strided(*spec[:2], dtype=getattr(torch, spec.dtype), device="cuda").normal_(std=2)

    scratch = torch.empty(trial.program.scratch_bytes, dtype=torch.uint8, device="cuda")
    arrays = [array(trial.problem.output), scratch, *(spec and array(spec) for spec in trial.specs)]
    addresses = [0 if each is None else each.data_ptr() for each in arrays]
    return 1e3 * device_us(functools.partial(driver.gpu(0).run, trial.program, addresses, [0]), calls=3)


def main() -> None:
    from numbadcn.cuda.runtime import driver

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options, card = parser.parse_args(), driver.gpu(0).card
    found = list(trials(card, options.layers, options.seed))
    builders.cubins(build for trial in found for build in trial.program.builds(card))
    constants, estimates = fit(found, times := np.array(list(map(measure, found))), card)
    for (name, before), after in zip(NS.items(), constants, strict=True):
        print(f"    {name!r}: {after:.3g},  # now {before}")
    for name, each in ("present", [trial.program.nanoseconds for trial in found]), ("fitted", estimates):
        print(f"The {name} constants are off by {np.median(abs(each / times - 1)):.1%} in the median of {len(found)}.")


if __name__ == "__main__":
    main()
