"""The views of attention, RoI pooling and given points, against what those operations read."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import numbadcn as nd
from numbadcn import viz
from tests.viz.models import Model, is_untouched, torch

SIZES = [(8, 12), (4, 6)]


def attention(coordinates):
    torch.manual_seed(0)
    layer = nd.torch.MSDeformAttn(8, 2, 2, 3)
    torch.nn.init.normal_(layer.sampling_offsets.weight, std=0.3)
    torch.nn.init.normal_(layer.attention_weights.weight)
    return layer, (torch.randn(2, 5, 8), 0.3 + 0.4 * torch.rand(2, 5, 2, coordinates), torch.randn(2, 120, 8), SIZES)


@pytest.mark.parametrize("coordinates", [2, 4])
def test_offsets_are_from_the_reference_in_each_levels_pixels(coordinates):
    layer, inputs = attention(coordinates)
    query, references, seen = *inputs[:2], []
    with torch.no_grad():
        offset = layer.sampling_offsets(query).view(2, 5, 2, 2, 3, 2)
        if coordinates == 4:
            offset = offset / 3 * references[:, :, None, :, None, 2:] / 2 * torch.tensor(SIZES).flip(1)[:, None]
        expected = offset.flip(-1).flatten(3, 4), layer.attention_weights(query).view(2, 5, 2, 6).softmax(3)
        with viz.intervene(layer, lambda name, *moves: seen.extend(moves) or (0, None)):
            edited = layer(*inputs)
        (entry,) = viz.record(layer, *inputs)
        for found in (seen, (entry.offset, entry.mask)):
            for each, wanted in zip(found, expected, strict=True):
                np.testing.assert_allclose(each, wanted, atol=1e-5)
        for parameter in (*layer.sampling_offsets.parameters(), *layer.attention_weights.parameters()):
            parameter.zero_()
        torch.testing.assert_close(edited, layer(*inputs))
    assert (entry.boxes is None) == (coordinates == 2)


def test_ultralytics_reference_boxes_are_found():
    class Theirs(torch.nn.Module):
        def forward(self, query, refer_bbox, value, value_shapes):
            locations = refer_bbox[:, :, None, :, None, :2] + query.view(2, 5, 1, 2, 2, 2)
            return nd.torch.deform_attention(value[:, :, None], value_shapes, locations, torch.ones(2, 5, 1, 2, 2))

    query, boxes, value, _ = attention(4)[1]
    (entry,) = viz.record(Theirs(), query, boxes[:, :, :1], value, SIZES)
    np.testing.assert_allclose(entry.centres, boxes[:, :, 0, :2].flip(-1), atol=1e-6)
    np.testing.assert_allclose(entry.offset[:, :, 0, 0], query[..., :2].flip(-1) * torch.tensor(SIZES[0]), atol=1e-4)
    assert entry.boxes is not None


@pytest.mark.parametrize("border", ["zeros", "reflect", "circular"])
def test_a_querys_footprint_is_the_gradient_of_each_level(border):
    value, locations = torch.ones(1, 120, 1, 1, requires_grad=True), torch.rand(1, 3, 1, 2, 4, 2) * 1.6 - 0.3
    locations[..., 0, :], weights = -0.2, torch.rand(1, 3, 1, 2, 4)
    nd.torch.deform_attention(value, SIZES, locations, weights, border=border)[0, 2, 0].backward()
    layer, ax = viz.attention_layer(SIZES, locations, weights, border=border), Figure().add_subplot()
    np.testing.assert_allclose(np.hstack([each.ravel() for each in layer.footprint(2)]), value.grad.ravel(), atol=1e-5)
    viz.plot_attention(None, layer, 2, level=1, ax=ax, **{"footprint": True} if border == "zeros" else {})
    np.testing.assert_array_equal(ax.images[1].get_array().filled(0) > 0, value.grad[0, 96:].view(4, 6) > 0)


@pytest.mark.parametrize("sensitive", [False, True])
def test_bins_that_lie_partly_outside_read_what_the_operation_does(sensitive):
    rois, offset = torch.tensor([[0, 2.0, 2, 9, 9], [1, -9, -22, 13, 10]]), torch.rand(2, 2, 2, 2) / 10
    image = torch.ones(2, 1, 12, 14, requires_grad=True)
    pool, options = (
        (nd.torch.deform_psroi_pool, (1, 2, 1, 1, 2, 9, 0.1)) if sensitive else (nd.torch.deform_roi_pool, (2,))
    )
    model = Model(lambda _: pool(image, rois, offset + torch.tensor([0, 0, 0.1, 0.1]).view(2, 2), *options))
    (result := model())[1].sum().backward()
    (entry,), ax = viz.record(model), Figure().add_subplot()
    np.testing.assert_allclose(entry.footprint(1, item=1)[0], image.grad[1, 0], atol=1e-6)
    taps = viz.plot_taps(None, entry, 1, item=1, ax=ax)
    assert entry.points()[1, 1, 0, 2, 1] < -1 and (result[1, 0] > 0).tolist() == [[False, False], [True, True]]
    assert (len(taps.moved.get_offsets()), len(taps.outside.get_offsets()), len(ax.patches)) == (2, 2, 5)
    np.testing.assert_array_equal(ax.images[1].get_array().filled(0) > 0, image.grad[1, 0] > 0)
    assert viz.summary(entry)[0].outside == 2 / 8


def test_a_plot_by_query_head_and_level():
    layer, inputs = attention(4)
    (entry,), ax = viz.record(layer, *inputs), Figure().add_subplot()
    taps = viz.plot_attention(np.zeros((16, 24)), entry, 3, item=1, head=1, level=1, ax=ax)
    np.testing.assert_allclose(
        taps.moved.get_offsets()[:, ::-1], (entry.points()[1, 3, 1, 3:] + 0.5) * 4 - 0.5, atol=1e-5
    )
    weights = entry.mask[1, 3, 1, 3:]
    np.testing.assert_allclose(
        taps.moved.get_sizes() / taps.moved.get_sizes().max(), np.maximum(weights / weights.max(), 0.03), 1e-5
    )
    x, y, width, height = inputs[1][1, 3, 0].numpy() * (24, 16, 24, 16)
    np.testing.assert_allclose(
        ax.patches[0].get_bbox().bounds, (x - width / 2 - 0.5, y - height / 2 - 0.5, width, height), 1e-5
    )
    assert viz.summary(entry)[0].mask == pytest.approx(1 / 6)
    with pytest.raises(TypeError, match="expected the number of one query"):
        viz.trace(entry, (0, 0))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "calls"), [("DeformableDetr", 3), ("RTDetrV2", 2), ("DFine", 2), ("Mask2Former", 2)])
def test_hugging_faces_attention_converted_or_not(name, calls):
    pytest.importorskip("transformers")
    from tests.torch.test_transformers import model_of

    model, image = model_of(name), torch.randn(2, 3, 64, 96)
    kinds, before = [(type(each), dict(vars(each))) for each in model.modules()], model(image)
    entries = viz.record(model, pixel_values=image)
    with viz.intervene(model, lambda name, offset, mask: (0, mask)):
        edited = model(image)
    assert len(entries) == calls and is_untouched(model)
    assert all(
        type(each) is kind and all(vars(each)[key] is own[key] for key in own if callable(own[key]))
        for each, (kind, own) in zip(model.modules(), kinds, strict=True)
    )

    zeroed = model_of(name)
    for key, parameter in zeroed.named_parameters():
        parameter.data *= "sampling_offsets" not in key
    key = next(key for key in before if "last_hidden_state" in key and "encoder" not in key)
    torch.testing.assert_close(edited[key], zeroed(image)[key], atol=1e-4, rtol=1e-4)
    for own, other in zip(entries, viz.record(nd.torch.convert(model), image), strict=True):
        assert own.name == other.name
        np.testing.assert_array_equal(own.offset, other.offset)


def coordinates(*size):
    """An image whose samples are their own places."""
    return torch.from_numpy(np.indices(size, float))[None].repeat(2, *[1] * (len(size) + 1))


@pytest.mark.parametrize(("sensitive", "taps"), [(None, 4), (4, 16), ((6, 3), 18)], ids=str)
def test_a_bins_tap_is_where_it_pools(sensitive, taps):
    torch.manual_seed(0)
    rois, offset, image = (
        torch.tensor([[1, 12.4, 14, 39, 33], [0, 20, 16.5, 31, 30]]),
        torch.rand(2, 2, 2, 2) - 0.5,
        coordinates(24, 28),
    )
    pool = nd.torch.deform_psroi_pool if sensitive else nd.torch.deform_roi_pool
    options = (0.5, sensitive, 2, 1, 2, 256, 0.3) if sensitive else (2, 0.5, 0, 0.3)
    model = Model(lambda _: pool(image, rois, offset, *options, backend="reference"))
    (entry,) = viz.record(model)
    np.testing.assert_allclose(
        entry.points()[[1, 0], [0, 1], 0], model().flatten(2).mT, atol=0.01 if sensitive else 1e-5
    )
    assert len(viz.plot_taps(None, entry, 0, item=1, ax=Figure().add_subplot()).moved.get_offsets()) == taps
    with pytest.raises(ValueError, match="box 0 is not in item 0; expected item=1"):
        viz.plot_taps(None, entry, 0)


@pytest.mark.parametrize(
    ("size", "out"), [((6, 8), (12, 5)), ((6, 8), (7,)), ((8,), (5,)), ((4, 6, 8), (3, 2, 5)), ((4, 6, 8), (2, 3))]
)
def test_given_points_are_shown_where_they_are(size, out):
    points = 3 * torch.rand(1, 1, 3, *out, len(size), dtype=torch.float64)
    weight = torch.ones(1, len(size), 3)
    model = Model(lambda _: nd.torch.sample_conv(coordinates(*size), points, weight, backend="reference"))
    (entry,) = viz.record(model)
    given = points[0, 0, :, 1] if len(out) == 3 else points[0, 0]
    found = entry.points()[1, 0] if len(out) == len(size) else entry.points()[1, :, 0].swapaxes(0, 1)
    np.testing.assert_allclose(
        found.reshape(3, -1, 2)[..., -len(size) :], given.reshape(3, -1, len(size))[..., -2:], atol=1e-12
    )
    assert viz.summary(entry)[0].outside == 0 and viz.explore(np.zeros((6, 8)), entry)
