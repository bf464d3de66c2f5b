"""A `DCN` that runs with its predictor as one program gives the results of its two parts, in any type and layout."""

import copy

import pytest

import numbadcn as nd
from tests.cases import assert_close

CASES = {
    "float32": ("float32", False, 2, (8, 8, 3, 1, 1), {}),
    "strided": ("float32", True, 2, (8, 4, 3, 2, 1), {}),
    "offset groups": ("float64", False, 2, (6, 4, (1, 2), 1, 1, 1, 2), {}),
    "no mask": ("float32", True, 2, (4, 4, 2, 1, 0, 2, 2), {"modulated": False, "bias": False}),
    "gaps between windows": ("float64", True, 2, (4, 3, 1, 3), {"activation": "relu"}),
    "more channels than offsets": ("float32", False, 2, (40, 4, (1, 2), 1, (0, 1)), {}),
    "volume": ("float64", False, 3, (4, 3, (2, 1, 2), (1, 2, 1), 1), {}),
}


@pytest.mark.parametrize(
    "backend", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("dtype", "last", "axes", "sizes", "options"), CASES.values(), ids=CASES)
def test_both_passes_match_a_convolution_and_the_reference(
    torch, monkeypatch, backend, dtype, last, axes, sizes, options
):
    def results(layer, image, backend):
        with nd.use_backend(backend):
            result = layer(image.requires_grad_())
        grad = torch.randn(result.shape, generator=torch.manual_seed(1)).to(result)
        found = result, *torch.autograd.grad(result, [image, *layer.parameters()], grad)
        return result.grad_fn.name().removesuffix("Backward"), [each.detach().cpu().numpy() for each in found]

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    layer, image = (
        (nd.torch.DCN if axes == 2 else nd.torch.DCN3d)(*sizes, **options),
        torch.randn(2, sizes[0], *[3, 4, 5][-axes:]),
    )
    for parameter in layer.predictor.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    _, expected = results(copy.deepcopy(layer).double(), image.double(), "reference")

    place = {"device": "cuda" if backend == "cuda" else "cpu", "dtype": getattr(torch, dtype)}
    place["memory_format"] = torch.channels_last if last else torch.contiguous_format
    name, found = results(
        layer.to(**place) if last else layer.to(place["device"], place["dtype"]), image.to(**place), backend
    )
    assert name == "predicted_conv"
    for ours, right in zip(found, expected, strict=True):
        assert_close(ours, right)
