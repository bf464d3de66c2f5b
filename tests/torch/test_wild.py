"""A value that is not finite reaches only the gradients that depend on it, also through a layer's predictor."""

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import assert_same_wild

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_infinite_gradient_through_a_strided_predictor(backend):
    torch.manual_seed(0)
    layer, image = nd.torch.DCN(8, 2, 3, stride=2, padding=1).half(), torch.randn(1, 8, 5, 5).half()
    grad = torch.ones(1, 2, 3, 3)
    grad[..., 0, 0] = np.inf
    torch.nn.init.constant_(layer.predictor.bias, -0.25)

    def gradient(device, dtype):
        result = layer.to(device, dtype)(leaf := image.to(device, dtype).requires_grad_())
        return torch.autograd.grad(result, leaf, grad.to(result))[0].cpu().numpy()

    with nd.use_backend(backend):
        found = gradient("cuda" if backend == "cuda" else "cpu", torch.float16)
    assert_same_wild(found, gradient("cpu", torch.float64))
