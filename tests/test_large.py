"""Problems past 2**31 samples or elements: `pytest -m large`."""

import numpy as np
import pytest
from cases import assert_close

import numbadcn as nd

pytestmark = pytest.mark.large

PLACES = [("cpu", None), *(pytest.param("cuda", path, marks=pytest.mark.gpu) for path in (None, "explicit"))]


def assert_last_item_right(torch, image, offset, weight, **options):
    together = nd.deform_conv2d(image, offset, weight, **options)[-1:]
    alone = nd.deform_conv2d(image[-1:].clone(), offset[-1:].clone(), weight, **options)
    assert alone.abs().max() > 0
    tolerance = 1e-5 if image.dtype == torch.float32 else 1e-3
    assert_close(together.float().cpu().numpy(), alone.float().cpu().numpy().astype(np.float64), tolerance)


@pytest.mark.parametrize(("device", "path"), PLACES)
def test_samples(torch, device, path):
    image, offset, weight = (
        torch.randn(s, device=device) for s in ((11, 64, 256, 256), (11, 98, 256, 256), (8, 64, 7, 7))
    )
    assert_last_item_right(torch, image, offset, weight, padding=3, path=path)


@pytest.mark.parametrize(("device", "path"), PLACES)
@pytest.mark.parametrize("last", [False, True])
def test_elements(torch, device, path, last):
    layout = torch.channels_last if last else torch.contiguous_format
    image = torch.empty((130, 64, 512, 512), dtype=torch.float16, device=device, memory_format=layout).zero_()
    image[-1].normal_()
    offset, weight = torch.randn(130, 2, 512, 512, device=device), torch.randn(64, 64, 1, 1, device=device)
    assert_last_item_right(torch, image, offset, weight, path=path)


@pytest.mark.parametrize(("device", "path"), PLACES)
def test_elements_in_one_image(torch, device, path):
    image = torch.zeros((1, 9000, 8192, 32), dtype=torch.float16, device=device).permute(0, 3, 1, 2)
    image[..., -1, -1] = 1
    offset = torch.tensor([8999.0, 8190.5], device=device).reshape(1, 2, 1, 1)
    assert nd.deform_conv2d(image, offset, torch.ones(1, 32, 1, 1, device=device), stride=9000, path=path) == 16
