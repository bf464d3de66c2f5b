"""Finding the deformable layers of a PyTorch model."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import viz

torch = pytest.importorskip("torch")
operations = pytest.importorskip("torchvision.ops")


class Block(torch.nn.Module):
    def __init__(self, call, stride=1):
        super().__init__()
        self.call, self.stride = call, stride
        self.offsets, self.norm = torch.nn.Conv2d(4, 54, 3, stride, 1), torch.nn.BatchNorm2d(4)
        self.dcn = operations.DeformConv2d(4, 4, 3, stride, 1, groups=2)

    def forward(self, image):
        offset, mask = self.offsets(image).split([36, 18], dim=1)
        self.seen = offset
        if self.call is None:
            return self.norm(self.dcn(image, offset, mask.sigmoid()))
        return self.norm(self.call(image, offset, self.dcn.weight, stride=self.stride, padding=1))


def network():
    shared = Block(operations.deform_conv2d)
    return torch.nn.Sequential(Block(None, stride=2), shared, Block(nd.torch.deform_conv2d), shared)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_modules_and_functions_are_found_in_order(device):
    model = network().to(device)
    layers = viz.record(model, torch.randn(2, 4, 9, 11, device=device))
    assert [layer.name for layer in layers] == ["0.dcn", "1", "2", "1 (call 2)"]
    assert [layer.mask is None for layer in layers] == [False, True, True, True]
    assert (layers[0].input_size, layers[0].output_size, layers[0].groups) == ((9, 11), (5, 6), 2)
    np.testing.assert_array_equal(layers[0].points(), viz.sampling_points(model[0].seen, 3, 2, 1))
    np.testing.assert_array_equal(layers[2].offset, model[2].seen.cpu())


def test_weight_groups_are_matched_to_offset_groups():
    model = Block(None)
    model.dcn.weight.data[:2] = 0  # the filters that read the first two channels
    (layer,) = viz.record(model, torch.randn(1, 4, 5, 5))
    assert (viz.trace(layer, (2, 2)).weights > 0).tolist() == [False] * 9 + [True] * 9


@pytest.mark.parametrize("channels", [4, 3])
def test_the_model_is_left_as_it_was_even_if_it_fails(channels):
    model = network()
    model[2].eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    try:
        viz.record(model, torch.randn(2, channels, 9, 9))
    except RuntimeError:
        assert channels == 3
    assert [block.norm.training for block in model] == [True, True, False, True]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_without_deformable_layers():
    with pytest.raises(ValueError, match="ran no deformable convolution"):
        viz.explore(torch.nn.ReLU(), torch.zeros(1, 3, 4, 4))


def test_exploring_a_model():
    assert "1 (call 2)" in viz.explore(network(), torch.randn(1, 4, 16, 16))._repr_html_()


def test_nan_offsets_never_reach_torchvision():
    model = network()
    model[1].offsets.bias.data[:] = np.nan
    with pytest.warns(viz.OffsetWarning) as caught:
        viz.explore(model, torch.randn(1, 4, 14, 16))
    assert str(caught[0].message).startswith("1: 2,016 of 2,016 offsets are NaN")


def test_a_tuple_beside_an_image_is_spread_as_it_is_without_one():
    class Video(Block):
        def forward(self, first, second):
            return super().forward(torch.cat([first, second], 1))

    frames = (torch.ones(1, 2, 5, 5),) * 2
    assert viz.explore(Video(None), frames, image=np.zeros((5, 5)))


def test_a_list_in_a_tuple_is_one_argument():
    class Video(Block):
        def forward(self, frames, state=None):
            return super().forward(torch.cat(frames, 1))

    assert viz.explore(Video(None), ([torch.ones(1, 2, 5, 5)] * 2,), image=np.zeros((5, 5)))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_transposed_layer_shows_where_each_pixel_lands(axes):
    from tests.viz.models import Model

    function, size = getattr(nd.torch, f"deform_conv_transpose{axes}d"), (1, 4, 5)[-axes:]
    kernel, stride, impulse = (1, 3, 3)[-axes:], (1, 2, 2)[-axes:], torch.zeros(1, 1, *size)
    taps, moved = int(np.prod(kernel)), {"axes": "yx"} if axes == 3 else {}
    offset, mask = torch.randn(1, min(axes, 2) * taps, *size), torch.rand(1, taps, *size)
    impulse[(0, 0, *(0, 1, 3)[-axes:])] = 1
    model = Model(lambda _, x: function(x, offset, torch.ones(1, 1, *kernel), stride=stride, mask=mask, **moved))
    (layer,) = viz.record(model, impulse)
    assert layer.writes
    np.testing.assert_allclose(layer.footprint((int(axes > 1), 3)).ravel(), model(impulse).ravel(), atol=1e-5)
    with pytest.raises(ValueError, match="say where it writes"):
        viz.trace(layer, (0, 0))


def test_a_trace_leaves_out_a_transposed_layer_at_the_end():
    from tests.viz.models import Model

    up = nd.torch.DeformConvTranspose2d(4, 4, 2, 2)
    model = Model(lambda m, x: m.up(m.block(x), torch.zeros(1, 8, 5, 5)), block=Block(None), up=up)
    layers = viz.record(model, torch.randn(1, 4, 5, 5))
    with pytest.warns(UserWarning, match="leaves out up, whose taps say where it writes"):
        np.testing.assert_array_equal(viz.trace(layers, (2, 2)).points, viz.trace(layers[0], (2, 2)).points)
