"""Chooses among the GPU's three paths."""

import math
from collections.abc import Callable

from numbadcn.cuda import fused, staged
from numbadcn.cuda.program import Convolution, Program
from numbadcn.cuda.records import Sampling

_LEAST_FUSED_UNIT = 3  # with many groups of fewer channels than this, chunks would be mostly padding


def choose(convolution: Convolution, sampling: Sampling, explicit: Callable[[], Program], path: str | None) -> Program:
    """The program on `path` or, with none named, the one that should be fastest."""
    capability, dtype = convolution.card.capability, convolution.image.dtype
    instructions = ["wgmma"] * (capability == 90) + ["mma"] * (capability >= 80) if dtype != "float64" else []
    allowed = [None, "explicit", *(["fused", "staged", *instructions] if instructions else [])]
    if path not in allowed:
        raise ValueError(
            f"path is {path!r}, which cannot run {dtype} on sm_{capability}: all but 'explicit' need sm_80 "
            f"and a type narrower than float64, and 'wgmma' needs sm_90; expected one of {allowed}"
        )
    if 0 in convolution.output.shape:
        return Program("explicit", None, [], 0)

    unit = math.gcd(convolution.weight.shape[1], sampling.channels)
    worthwhile = instructions and unit >= min(_LEAST_FUSED_UNIT, convolution.image.shape[1])
    if path == "explicit" or not (path or worthwhile):
        return explicit()
    programs = []
    if path != "staged":
        programs.append(fused.plan(convolution, sampling, unit, path if path in instructions else instructions[0]))
    if path in (None, "staged"):
        programs.append(staged.plan(convolution, sampling))
    if any(programs):
        return min(filter(None, programs), key=lambda program: program.nanoseconds)
    if path:
        needs = staged.NEEDS if path == "staged" else "each image and the weights to fit the limit on scratch"
        raise ValueError(f"path is {path!r}, which needs {needs}; expected None or 'explicit'")
    return explicit()
