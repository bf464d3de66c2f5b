"""The kernel for the gradients of deformable depthwise layers."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.plans import chunks
from numbadcn.cuda.runtime.program import Matmul
from tests.cases import check_gradients, check_wild_gradients, layer, random_array, with_grad
from tests.runners import Emulated, runner_params

pytestmark = pytest.mark.slow_emulation


@pytest.fixture(params=runner_params("emulated-wgmma", "gpu-wgmma"))
def direct(request):
    yield request.param
    if isinstance(request.param, Emulated):
        assert request.param.program.path == "direct"
        assert not any(isinstance(step, Matmul) for step in request.param.program.steps)


def depthwise_layer(dtype="float16", channels=16, **options):
    usual = {"size": (3, 4), "kernel": (1, 3), "last": True}
    return layer(dtype, channels=channels, filters=channels, groups=channels, **usual | options)


CASES = {
    "two lanes": {},
    "a quad": {"channels": 32, "size": (5, 7), "batch": 2, "dtype": "bfloat16", "masked": False},
    "one lane in groups": {"channels": 24, "offset_groups": 3, "stride": 2, "last": False},
    "a team with idle lanes": {"channels": 40, "kernel": (2, 2), "types": {"offset": "float32", "weight": "float32"}},
    "three vectors, the last part full": {"channels": 144, "kernel": (1, 2), "size": (2, 3)},
    "a whole warp": {"channels": 272, "dtype": "float32", "kernel": (1, 1), "padding": 0, "size": (2, 3)},
    "float32 planes": {"channels": 8, "offset_groups": 2, "dtype": "float32", "last": False, "border": "circular"},
}


@pytest.mark.parametrize("case", CASES)
def test_layers(direct, case):
    check_gradients(direct, nd.deform_conv2d, depthwise_layer(**CASES[case]))


@pytest.mark.parametrize("only", ["weight", ("weight", "input"), ("weight", "mask")], ids=str)
def test_some_of_the_gradients(direct, only):
    check_gradients(direct, nd.deform_conv2d, depthwise_layer(), only=only)


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_item_in_several_chunks(direct, monkeypatch, deterministic):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1500)
    check_gradients(direct, nd.deform_conv2d, depthwise_layer(size=(5, 6)), deterministic=deterministic)


def test_a_rule_with_a_parameter(direct):
    rule = nd.interpolation(lambda t, heat: np.exp(-np.abs(t) / heat), normalize=True)
    arguments = depthwise_layer("float32", 8) | {"interpolation": rule, "parameter": np.float32([0.7, 1.3])}
    check_gradients(direct, nd.deform_conv2d, arguments)


def test_a_ragged_batch(direct):
    batch, offset = (nd.Ragged.from_list([random_array(n, 3, 4), random_array(n, 5, 2)]) for n in (8, 6))
    check_gradients(direct, nd.var_conv2d, {"batch": batch, "weight": random_array(8, 1, 1, 3), "offset": offset})


def test_a_volume_that_moves_along_two_axes(direct):
    image, offset, weight = random_array(1, 4, 3, 4, 3), random_array(1, 8, 2, 3, 3), random_array(4, 1, 2, 2, 1)
    check_gradients(direct, nd.deform_conv3d, {"input": image, "offset": offset, "weight": weight, "axes": "yx"})


def test_a_transposed_layer(direct):
    image, offset, weight = random_array(1, 4, 3, 4), random_array(1, 8, 3, 4), random_array(4, 1, 2, 2)
    arguments = {"input": image, "offset": offset, "weight": weight, "stride": 2, "groups": 4}
    check_gradients(direct, nd.deform_conv_transpose2d, arguments, only=("weight", "offset"))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_wild_values_reach_only_what_depends_on_them(direct, dtype):
    arguments = with_grad(nd.deform_conv2d, depthwise_layer(dtype, 64, offset_groups=2))
    arguments["offset"][0, :2, 1, 1], arguments["offset"][0, 8, 2, 2] = np.nan, np.inf
    arguments["input"][0, 37, 2, 3], arguments["grad_output"][0, 50, 0, 0] = np.inf, np.inf
    check_wild_gradients(direct, arguments)
