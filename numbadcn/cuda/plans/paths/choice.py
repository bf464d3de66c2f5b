"""Chooses among the GPU's four paths."""

import math
from collections.abc import Callable
from dataclasses import replace

from numbadcn.cuda.plans.paths import depthwise, direct, fused, staged
from numbadcn.cuda.records.forward import Sampling
from numbadcn.cuda.runtime.program import Convolution, Program

_LEAST_FUSED_UNIT = 3  # with many groups of fewer channels than this, vectors would be mostly padding
_MOST_DIRECT_PRODUCTS = 8  # of a group's channels and filters; more are worth a tile of the tensor cores


def _instructions(convolution: Convolution) -> list[str]:
    capability, dtype = convolution.card.capability, convolution.image.dtype
    fits = dtype != "float64" if capability >= 80 else dtype == "float16"
    return ["wgmma"] * (capability == 90) + ["mma"] if fits else []


def instruction(convolution: Convolution, path: str | None) -> str:
    return path if path in ("mma", "wgmma") else _instructions(convolution)[0]


def check(convolution: Convolution, path: str | None) -> None:
    instructions = _instructions(convolution)
    allowed = [None, "explicit", "direct", *(["fused", "staged", *instructions] if instructions else [])]
    if path not in allowed:
        raise ValueError(
            f"path is {path!r}, which cannot run {convolution.image.dtype} on sm_{convolution.card.capability}: "
            f"tensor cores take float16, and from sm_80 on also bfloat16 and float32, and 'wgmma' needs sm_90; "
            f"expected one of {allowed}"
        )


def _suits_direct(convolution: Convolution) -> bool:
    groups, filters, channels = convolution.weight.shape[:3]
    return filters * channels <= _MOST_DIRECT_PRODUCTS or (groups > 1 and channels < _LEAST_FUSED_UNIT)


def tries_tensor_cores(convolution: Convolution, unit: int, corners: int, path: str | None) -> bool:
    if path:
        return path not in ("explicit", "direct")
    worthwhile = unit >= min(_LEAST_FUSED_UNIT, convolution.image.shape[1]) and (
        corners > 1 or not _suits_direct(convolution)
    )
    return worthwhile and bool(_instructions(convolution))


def choose(
    convolution: Convolution,
    sampling: Sampling,
    explicit: Callable[[], Program],
    path: str | None,
    explicit_ns: float = math.inf,
) -> Program:
    """Return the program on `path` or, with none named, the one that should be fastest."""
    check(convolution, path)
    if 0 in convolution.output.shape:
        return Program("explicit", None, [], 0)

    programs, unit = [], math.gcd(convolution.weight.shape[2], sampling.channels)
    ordinary = depthwise if sampling.corners > 1 else direct
    if tries_tensor_cores(convolution, unit, sampling.corners, path):
        if path != "staged":
            programs.append(fused.plan(convolution, sampling, unit, instruction(convolution, path)))
        if path in (None, "staged"):
            programs.append(staged.plan(convolution, sampling))
    elif path == "direct" or (
        path is None and (_suits_direct(convolution) if ordinary is direct else sampling.channels >= _LEAST_FUSED_UNIT)
    ):
        programs.append(ordinary.plan(convolution, sampling))
    if found := {program.path: program for program in programs if program}:
        times = {name: program.nanoseconds for name, program in found.items()}
        if not path and explicit_ns + min(times.values()) < math.inf:
            times["explicit"] = explicit_ns
        best = convolution.card.select("path", min(times, key=times.__getitem__), tuple(times))
        return found.get(best) or replace(explicit(), nanoseconds=explicit_ns)
    if path not in (None, "explicit"):
        needs = {"staged": staged, "direct": ordinary}.get(path, fused).NEEDS
        raise ValueError(f"path is {path!r}, which needs {needs}; expected None or 'explicit'")
    return explicit()
