"""The views see `grid_sample`, `splat` and `correlate`."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import viz

torch = pytest.importorskip("torch")
ours = pytest.importorskip("numbadcn.torch")

from tests.torch.test_warps import Calling, SpatialTransformer, raft  # noqa: E402

IMAGE = torch.tensor(np.random.default_rng(0).random((1, 3, 6, 8)))
PIXELS = torch.tensor(nd.window_points((6, 8), 1))


def still(name, offset, mask):
    return 0 * offset, mask


@pytest.mark.parametrize("options", [("zeros", True), ("border", False), ("reflection", False), ("reflection", True)])
def test_a_spatial_transformers_footprint_is_pytorchs_gradient(options):
    model, image = SpatialTransformer(*options).double(), IMAGE.clone().requires_grad_()
    result = model(image)
    (layer,) = viz.record(ours.convert(model, grid_sample=True), IMAGE)
    for pixel in np.ndindex(6, 8):
        (slopes,) = torch.autograd.grad(result[0, 0][pixel], image, retain_graph=True)
        np.testing.assert_allclose(layer.footprint(pixel), slopes[0, 0], atol=1e-5)
    with viz.intervene(model, still):
        torch.testing.assert_close(model(IMAGE), IMAGE)
    with viz.intervene(model, lambda name, offset, mask: (offset, mask)):
        assert torch.equal(model(IMAGE), ours.convert(SpatialTransformer(*options).double(), grid_sample=True)(IMAGE))
    assert "SpatialTransformer" in viz.explore(model, IMAGE)._page


def test_a_splat_shows_where_each_pixel_lands_and_ends_a_trace():
    model = Calling(lambda image: ours.sample(ours.splat(image, PIXELS + 0.25, (6, 8)), PIXELS))
    splat, _ = layers = viz.record(model, IMAGE)
    np.testing.assert_allclose(splat.points(), PIXELS + 0.25)
    with pytest.warns(UserWarning, match="Calling"):
        assert viz.trace(layers, (2, 3)).points.tolist() == [[2, 3]]
    with viz.intervene(model, still):
        torch.testing.assert_close(model(IMAGE), IMAGE)


def test_a_correlation_has_a_tap_for_each_displacement():
    model = Calling(lambda image: ours.correlate(image, image, PIXELS + 0.5, (0, 1), 2))
    (layer,) = viz.record(model, IMAGE)
    np.testing.assert_allclose(layer.points()[0, 0, :, 1, 4], [(1.5, 2.5), (1.5, 4.5), (1.5, 6.5)])
    with viz.intervene(model, still):
        torch.testing.assert_close(model(IMAGE)[:, 0, 1], IMAGE.square().sum(1))
    with pytest.raises(ValueError, match="has none"), viz.intervene(model, lambda name, offset, mask: (offset, 1)):
        model(IMAGE)


@pytest.mark.filterwarnings("ignore:.*offsets have run away")  # a window is wider than the smallest maps
def test_raft_is_recorded_and_explored_as_it_is():
    torch.manual_seed(0)
    model, images = raft.raft_small(), torch.rand(2, 1, 3, 128, 136)
    layers = viz.record(model, *images, 2)
    assert [each.input_size for each in layers] == [(16, 17), (8, 8), (4, 4), (2, 2)] * 2
    np.testing.assert_allclose(layers[1].points()[0, 0, [0, 24, 48], 6, 10], [(0, 2), (3, 5), (6, 8)], atol=1e-5)
    assert "RAFT (call 4)" in viz.explore(model, *images, 1)._page
    assert type(model.corr_block) is raft.CorrBlock
