"""Problems past 2**31 samples or elements: `pytest -m large`."""

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import assert_close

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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_volume_past_2_31_elements(torch, device, transposed):
    image = torch.zeros(1, 8, 1040, 512, 512, dtype=torch.float16, device=device)
    image[:, :, -4:].normal_()
    weight = torch.randn(8, 8, 3, 1, 2, device=device)
    operation = nd.conv_transpose3d if transposed else nd.conv3d
    result, end = (operation(each, weight, padding=(1, 0, 0)) for each in (image, image[:, :, -6:].contiguous()))
    assert result.numel() > 2**31
    torch.testing.assert_close(result[:, :, -6:], end)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("channels", [1, 8])
def test_a_ragged_batch_past_2_31_elements(torch, device, channels):
    items, elements = 2**31 // (channels * 2**20) + 2, channels * 2**20
    data = torch.zeros(items * elements, dtype=torch.float16, device=device)
    data[-elements:].normal_()
    batch = nd.Ragged.from_lod(data, [range(0, 1024 * items + 1, 1024)] * 2, channels)
    weight = torch.randn(channels, channels, 1, 2, device=device, dtype=torch.float16)
    torch.testing.assert_close(nd.var_conv2d(batch, weight)[-1], nd.var_conv2d(batch[-1:], weight)[0])


@pytest.mark.parametrize(
    ("device", "deterministic"),
    [("cpu", False), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (False, True))],
)
@pytest.mark.parametrize("last", [False, True])
def test_gradients_past_2_31_elements(torch, device, deterministic, last):
    layout = torch.channels_last if last else torch.contiguous_format
    image = torch.empty((130, 64, 512, 512), dtype=torch.float16, device=device, memory_format=layout).zero_()
    image[-1].normal_()
    offset, weight = torch.randn(130, 2, 512, 512, device=device), torch.randn(64, 64, 1, 1, device=device) / 8
    together, alone = (
        nd.deform_conv2d_backward(image[at:], image[at:], offset[at:], weight, deterministic=deterministic)
        for at in (0, -1)
    )
    for found, expected in (
        (together.input[-1:], alone.input),
        (together.offset[-1:], alone.offset),
        (together.weight, alone.weight),
    ):
        assert_close(found.float().cpu().numpy(), expected.double().cpu().numpy(), 1e-3)


@pytest.mark.gpu
def test_dcnv4_past_2_31_elements(torch):
    image, moves = (torch.zeros(130, 512, 512, each, dtype=torch.float16, device="cuda") for each in (64, 8))
    image[-1].normal_(), moves[-1].normal_()
    together, alone = (nd.dcnv4(image[at:], moves[at:], 1, groups=2) for at in (0, -1))
    assert alone.any()
    assert torch.equal(together[-1:], alone)


@pytest.mark.parametrize(("device", "path"), PLACES)
def test_a_deformed_volume(torch, device, path):
    """Its column matrix would take 7 GB."""
    image, weight = torch.randn(1, 32, 128, 128, 128, device=device), torch.randn(8, 32, 3, 3, 3, device=device)
    offset = torch.tensor([1.0, 0, 0], device=device).repeat(27).view(1, 81, 1, 1, 1).expand(-1, -1, 128, 128, 128)
    result = nd.deform_conv3d(image, offset, weight, padding=1, path=path)
    expected = torch.conv3d(image[:, :, -4:].double(), weight.double(), padding=1)
    assert_close(result[:, :, -4:-1].cpu().numpy(), expected[:, :, 1:].cpu().numpy())
