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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_attention_module_does_not_ignore_wrong_starts(device):
    layer, sizes = nd.torch.MSDeformAttn(8, 2, 2, 1, device=device), torch.tensor([[4, 6], [2, 3]], device=device)
    given = [torch.rand(shape, device=device) for shape in ((1, 3, 8), (1, 3, 2, 2), (1, 30, 8))]
    torch.testing.assert_close(layer(*given, sizes, sizes.new_tensor([0, 24])), layer(*given, sizes))
    if device == "cuda":
        assert layer(*given, sizes, sizes.new_tensor([6, 0])).isnan().all()
    else:
        with pytest.raises(ValueError, match=r"level_start_index is \[6, 0\]; expected \[0, 24\]"):
            layer(*given, sizes, sizes.new_tensor([6, 0]))
