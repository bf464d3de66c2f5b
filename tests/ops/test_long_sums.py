"""Flat inputs, on which every rounding of a running sum goes the same way."""

from unittest import mock

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.plans import chunks
from numbadcn.cuda.plans.backward import products
from tests.cases import assert_close, layer, random_array
from tests.runners import Emulated, runner_params

A, B = np.float32(0.3), np.float32(0.7)
RUNNERS = pytest.mark.parametrize("runner", runner_params("cpu", "gpu-explicit"))


@RUNNERS
@pytest.mark.parametrize(
    ("items", "channels", "groups", "side"), [(1, 1, 1, 4096), (1, 8, 1, 1024), (1, 128, 128, 256), (3000, 2, 1, 32)]
)
def test_the_parameters_gradients(runner, items, channels, groups, side):
    image, grad, offset = (
        np.broadcast_to(value, (items, count, side, side))
        for value, count in ((A, channels), (B, channels), (0 * A, 2))
    )
    weight, bias = np.ones((channels, channels // groups, 1, 1), np.float32), np.ones(channels, np.float32)
    found = runner(
        nd.deform_conv2d_backward,
        grad_output=grad,
        input=image,
        offset=offset,
        weight=weight,
        bias=bias,
        only=("weight", "bias"),
    )
    assert_close(found.weight, np.full(weight.shape, float(A) * float(B) * items * side**2), 4e-5)
    assert_close(found.bias, np.full(channels, float(B) * items * side**2), 4e-5)


@RUNNERS
def test_an_infinite_term_stays_infinite(runner):
    image, offset = np.full((1, 1, 200, 200), A), np.zeros((1, 2, 200, 200), np.float32)
    grad = np.full_like(image, B)
    grad[0, 0, 0, 0] = np.inf
    found = runner(nd.deform_conv2d_backward, grad_output=grad, input=image, offset=offset, weight=image[..., :1, :1])
    assert found.weight.item() == np.inf


@pytest.mark.parametrize("runner", runner_params("cpu", "emulated-direct", "gpu-direct"))
def test_a_huge_depthwise_kernel(runner):
    image, weight = np.full((1, 8, 63, 63), A), np.full((8, 1, 63, 63), B)
    with mock.patch("tests.runners.MOST_DIRECT_WEIGHTS", weight.size):
        found = runner(nd.conv2d, input=image, weight=weight, groups=8)
    assert_close(found, np.full((1, 8, 1, 1), float(A) * float(B) * 63**2))


@pytest.mark.parametrize("most", [2, 7])  # more parts than bundles, and fewer
def test_a_gpu_sums_the_bundles_weights_in_parts(monkeypatch, most):
    monkeypatch.setattr(products, "_MOST_FLOAT32_PART", most)
    monkeypatch.setattr(chunks, "_BUNDLE_CHANNELS", 2)
    arguments = layer(channels=8, filters=8, groups=8, size=(3, 5)) | {"only": "weight"}
    arguments["grad_output"] = random_array(1, 8, 3, 5).astype(np.float32)
    expected = nd.deform_conv2d_backward(**arguments, backend="reference").weight
    assert_close(Emulated("explicit")(nd.deform_conv2d_backward, **arguments).weight, expected)
