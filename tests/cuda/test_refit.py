"""The script that refits the planners' constants finds those from which its times were made."""

import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from numbadcn.cuda.plans import steered
from numbadcn.cuda.plans.costs import NS
from tests.runners import H100


def test_made_up_constants_are_recovered_from_noisy_times():
    pytest.importorskip("scipy")
    script, rng = runpy.run_path(str(Path(__file__).parents[2] / "scripts/refit.py")), np.random.default_rng(0)
    trials = list(script["trials"](H100, 40, 0))
    assert {trial.program.path for trial in trials} == {"fused", "staged", "explicit"}
    truth = {name: value * rng.uniform(1, 2) for name, value in NS.items()} | {
        ("multiply", "mma"): NS["multiply", "mma"]
    }
    with mock.patch.dict(NS, truth):
        exact = np.array([steered(each.problem, each.specs, H100, each.choices)[0].nanoseconds for each in trials])

    constants, estimates = script["fit"](trials, exact * rng.normal(1, 0.01, len(exact)), H100)
    found = dict(zip(NS, constants, strict=True))
    assert np.abs(estimates / exact - 1).max() < 0.03
    for name in ("step", ("gather", 4, 128), ("gather", 4, 16), ("multiply", "wgmma"), ("multiply", "mma")):
        assert found[name] == pytest.approx(truth[name], rel=0.1)
