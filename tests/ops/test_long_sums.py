"""Flat inputs, on which every rounding of a running sum goes the same way."""

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import assert_close
from tests.runners import runner_params

A, B = np.float32(0.3), np.float32(0.7)
pytestmark = pytest.mark.parametrize("runner", runner_params("cpu", "gpu-explicit"))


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


def test_an_infinite_term_stays_infinite(runner):
    image, offset = np.full((1, 1, 200, 200), A), np.zeros((1, 2, 200, 200), np.float32)
    grad = np.full_like(image, B)
    grad[0, 0, 0, 0] = np.inf
    found = runner(nd.deform_conv2d_backward, grad_output=grad, input=image, offset=offset, weight=image[..., :1, :1])
    assert found.weight.item() == np.inf


def test_a_huge_depthwise_kernel(runner):
    image, weight = np.full((1, 16, 127, 127), A), np.full((16, 1, 127, 127), B)
    assert_close(
        runner(nd.conv2d, input=image, weight=weight, groups=16), np.full((1, 16, 1, 1), float(A) * float(B) * 127**2)
    )
