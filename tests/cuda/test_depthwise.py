"""The direct path of deformable depthwise layers."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.plans.paths import depthwise
from tests.cases import assert_close, check, exact, layer, random_array
from tests.cuda.test_plans import T4, kernels, plan
from tests.runners import Emulated, runner_params


@pytest.fixture(params=runner_params("emulated-direct", "gpu-direct"))
def direct(request):
    return request.param


def depthwise_layer(dtype="float32", channels=8, **options):
    return layer(dtype, channels=channels, filters=channels, groups=channels, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16", "channels": 80, "kernel": (2, 2), "last": True, "activation": "relu"},
        {"dtype": "bfloat16", "channels": 32, "offset_groups": 2, "batch": 2, "masked": False, "biased": False},
        {"dtype": "float16", "channels": 33, "offset_groups": 3, "last": True, "types": {"weight": "float64"}},
        {"channels": 16, "last": True, "stride": 2, "dilation": (1, 2), "size": (4, 39)},
        {"channels": 6, "offset_groups": 6, "kernel": (1, 1), "padding": 0},
    ],
    ids=str,
)
def test_layers(direct, options):
    check(direct, depthwise_layer(**options))


@pytest.mark.parametrize("half", [3, 9])
def test_wild_values_stay_in_their_own_channels(direct, half):
    arguments = depthwise_layer(channels=2 * half, offset_groups=2)
    arguments["offset"][0, :2, 1, 1], arguments["offset"][0, 20, 2, 2] = np.nan, np.inf
    arguments["input"][0, half + 1, 2, 3] = np.inf
    finite = np.isfinite(direct(nd.deform_conv2d, **arguments))
    np.testing.assert_array_equal(finite, np.isfinite(exact(nd.deform_conv2d, arguments)))
    assert finite[0].all(axis=(1, 2)).tolist() == [False] * half + [True, False] + [True] * (half - 2)


def test_a_volume(direct):
    image, offset, weight = random_array(1, 10, 3, 4, 3), random_array(1, 24, 2, 3, 2), random_array(10, 1, 2, 2, 2)
    check(direct, {"input": image, "offset": offset, "weight": weight}, nd.deform_conv3d)


def test_a_ragged_batch(direct):
    batch, offset = (nd.Ragged.from_list([random_array(n, 3, 4), random_array(n, 5, 2)]) for n in (12, 18))
    arguments = {"batch": batch, "weight": random_array(12, 1, 3, 3), "offset": offset}
    assert_close(direct(nd.var_conv2d, **arguments).data, nd.var_conv2d(**arguments, backend="reference").data)


def test_a_batch_in_slices(monkeypatch):
    monkeypatch.setattr(depthwise, "SCRATCH_LIMIT", 512 + 2 * 8 * 30 * 4)
    check(runner := Emulated("direct"), depthwise_layer(batch=3))
    assert [kernel.name for kernel in kernels(runner.program)].count("forward.depthwise") == 2


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "direct"),
        ({"offset_groups": 16, "dtype": "float32", "last": False}, "direct"),
        ({"offset_groups": 64}, "direct"),
        ({"filters": 128}, "explicit"),
        ({"dtype": "float64"}, "explicit"),
        ({"card": T4}, "direct"),
        ({"card": T4, "dtype": "bfloat16"}, "explicit"),
    ],
    ids=str,
)
def test_the_path(options, path):
    assert plan(**{"shape": (8, 64, 56, 56), "filters": 64, "groups": 64} | options)[0].path == path
