"""What the plans of large warps do, on problems that are small enough to emulate."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.emulator.backend import CARD
from numbadcn.cuda.plans import walks, warping
from numbadcn.ops.explaining import prepare
from tests.cases import check, check_gradients
from tests.ops.test_warping import member
from tests.runners import runner_params

pytestmark = pytest.mark.slow_emulation
CASES = {  # no height is a whole number of runs, and no width of strips
    "three planes": {"channels": 3},
    "two stacks of four": {"channels": 8, "batch": 1},
    "stacks of two in groups": {"channels": 4, "groups": 2, "dtype": "float16"},
    "two strips": {"channels": 1, "size": (7, 33), "out": (7, 35)},
    "a volume": {"channels": 2, "size": (2, 5, 3), "out": (2, 5, 3), "batch": 1},
    "channels-last": {"channels": 4, "last": True},
    "a wide rule": {"channels": 1, "interpolation": "cubic", "border": "replicate", "batch": 1},
}


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(warping, "_LEAST_STACKED", 0)
    for name in ("_LEAST_RUNS", "_LEAST_RUNNING", "_TALL_BLOCKS"):
        monkeypatch.setattr(walks, name, 0)


@pytest.mark.parametrize("runner", runner_params("emulated-explicit", "gpu-explicit"))
@pytest.mark.parametrize("name", ["grid_sample", "splat", "correlate"])
@pytest.mark.parametrize("case", CASES)
def test_runs_stacks_and_columns(as_if_large, runner, name, case):
    usual = {"size": (6, 5), "out": (6, 5), "sigma": 0.4, "radius": int(case == "three planes")}
    operation, arguments = member(name, **usual | CASES[case])
    check(runner, arguments, operation)
    check_gradients(runner, operation, arguments)
    check_gradients(runner, operation, arguments, only="grid" if name == "grid_sample" else "points")  # in runs


def launch_of(operation, *arguments):
    (program,) = prepare(operation, *arguments, backend="emulator").programs(CARD)
    (launch,) = (each for each in program.steps if getattr(each, "kernel", [""])[0].startswith("warping."))
    return launch.kernel.config, launch.arguments[0].walk


def test_large_colour_images_get_them():
    values, points = np.zeros((2, 3, 1100, 90), "float32"), np.zeros((2, 1, 1, 1100, 90, 2), "float32")
    (_, accumulation, stack, _), _ = launch_of(nd.splat, values, points, (1100, 90))
    (sampling, _), walk = launch_of(nd.sample, values, points)
    assert (stack, accumulation.width, sampling.run, walk.columns.value) == (3, 4, 4, 6)
