"""Tests `multiply_matrices`, which takes cuBLAS's place in a small backward pass on Hopper."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.plans import chunks
from numbadcn.cuda.plans.backward import multiplying, products
from numbadcn.cuda.runtime.program import Matmul
from tests.cases import check_gradients, check_wild_gradients, layer, with_grad
from tests.cuda.test_plans import A100, kernels, plan_family
from tests.runners import Emulated, runner_params

pytestmark = pytest.mark.slow_emulation

SMALL = {"dtype": "float16", "channels": 8, "filters": 8, "size": (3, 4), "kernel": (1, 3), "last": True}


@pytest.fixture(params=runner_params("emulated-wgmma", "gpu-wgmma"))
def own(request, monkeypatch):
    monkeypatch.setattr(multiplying, "_LEAST_SPLIT", 0)
    yield request.param
    if isinstance(request.param, Emulated):
        assert not any(isinstance(step, Matmul) for step in request.param.program.steps)
        assert "backward.multiply_matrices" in [kernel.name for kernel in kernels(request.param.program)]


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"dtype": "bfloat16", "filters": 136, "channels": 48, "last": False},
        {"filters": 264, "size": (17, 18), "kernel": (1, 1), "padding": 0},
        {"dtype": "float32", "channels": 24, "filters": 24, "batch": 2},
        {"channels": 128, "filters": 32, "groups": 2, "kernel": (1, 1)},
        {"types": {"weight": "float32"}},
    ],
    ids=["part of a tile", "tiles down and across", "more steps than stages", "split", "bundles", "mixed types"],
)
def test_layers(own, case):
    check_gradients(own, nd.deform_conv2d, layer(**SMALL | case))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_later_chunks_and_left_over_pixels_are_added(own, monkeypatch, dtype):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(products, "_LEAST_PART", 3)
    check_gradients(own, nd.deform_conv2d, layer(**SMALL | {"dtype": dtype, "size": (5, 7), "batch": 2, "filters": 72}))


def test_wild_values_reach_only_what_depends_on_them(own):
    arguments = with_grad(nd.deform_conv2d, layer(**SMALL))
    arguments["input"][0, 1, 1, 1], arguments["grad_output"][0, 2, 0, 0] = np.inf, np.nan
    check_wild_gradients(own, arguments)


@pytest.mark.parametrize(
    ("change", "is_own"),
    [
        ({}, True),
        ({"dtype": "float32"}, True),
        ({"dtype": "float64"}, False),
        ({"dtype": "float32", "shape": (1, 24, 8, 8)}, False),
        ({"dtype": "float32", "shape": (1, 3, 128, 128), "filters": 200}, False),
        ({"shape": (8, 320, 64, 64)}, False),
        ({"card": A100}, False),
        ({"path": "explicit"}, False),
    ],
    ids=str,
)
def test_only_a_small_pass_on_hopper_does_without_cublas(change, is_own):
    program, _ = plan_family("deform", **{"backward": False, "shape": (1, 320, 16, 16)} | change)
    assert any(isinstance(step, Matmul) for step in program.steps) != is_own
    splits = "arrays.split_array" in [kernel.name for kernel in kernels(program)]
    assert splits == (is_own and change.get("dtype") == "float32")
