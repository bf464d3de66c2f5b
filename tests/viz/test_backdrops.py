"""A recorded layer is drawn over the pixels that it read, whatever the model did to its images."""

import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure

import numbadcn as nd
from numbadcn import viz
from tests.viz.models import Model, Seeing, detector, ramps, torch

nn, functional = torch.nn, torch.nn.functional
IMAGES = ramps(2, 24, 32)


def shown(image, layer, item=0):
    """The picture under a plot of a layer, and the plot's title."""
    ax = Figure().add_subplot()
    viz.plot_taps(image, layer, (0, 0) if isinstance(layer, viz.Layer) else 0, item=item, ax=ax)
    return np.asarray(ax.images[0].get_array()), ax.get_title().replace("\n", " ")


def assert_shows(picture, seen, pixels=0.0):
    """The picture, reduced to a map (3, H, W) of ramps, is that map to within so many of the ramps' pixels."""
    reduced = functional.adaptive_avg_pool2d(torch.tensor(picture).movedim(2, 0), seen.shape[1:]).numpy()
    is_padding = (seen == 0).all(0).numpy()
    np.testing.assert_allclose(reduced[:, is_padding], 0.13, atol=1e-6)
    np.testing.assert_allclose(reduced[:, ~is_padding], seen[:, ~is_padding], atol=0.5 / 255 + pixels / 24 + 1e-6)


def batched(x):
    canvas = x.new_zeros(2, 3, 32, 48)
    for image, place in zip(x, canvas, strict=True):
        place[:, :24, :32].copy_(image)
    return canvas


def turned(x):
    theta = x.new_tensor([[0, 0.5, 0.1], [-0.5, 0, 0]]).expand(2, 2, 3)
    return x, functional.affine_grid(theta, (2, 3, 16, 12), align_corners=False)


def blurred(x, **options):
    return functional.conv2d(x, torch.full((3, 1, 5, 5), 1 / 25), groups=3, **options)


EXACT = {
    "nothing": lambda x: x,
    "padded": lambda x: functional.pad(x, (0, 16, 3, 5)),
    "reflected": lambda x: functional.pad(x, (4, 9, 0, 2), "reflect"),
    "cropped": lambda x: x[..., 5:17, 2:18],
    "cropped and padded": lambda x: functional.pad(x[..., 5:17, 2:18], (2, 2, 2, 2)),
    "copied into a batch": batched,
    "flipped": lambda x: x.flip(3),
    "transposed": lambda x: x.mT,
    "rolled": lambda x: x.roll(11, 3),
    "items swapped": lambda x: x.flip(0),
    "items side by side": lambda x: torch.cat(x.split(1), 3),
    "tiles as items": lambda x: torch.cat(x.chunk(2, 3)),
}
RESAMPLED = {
    "resized and padded": lambda x: functional.pad(functional.interpolate(x, (36, 48), mode="bilinear"), (0, 16)),
    "pooled and cropped": lambda x: functional.avg_pool2d(x, 2)[..., 3:, :9],
    "convolved with no padding": lambda x: blurred(blurred(x), stride=2),
    "enlarged and cropped": lambda x: functional.conv_transpose2d(x, torch.ones(3, 1, 2, 2), None, 2, groups=3)[
        ..., :20
    ],
    "warped": lambda x: functional.grid_sample(*turned(x), align_corners=False),
    "warped by ours": lambda x: nd.torch.grid_sample(*turned(x)),
}


@pytest.mark.parametrize("name", EXACT | RESAMPLED)
def test_the_picture_is_what_the_layer_saw(name):
    model = Model(lambda m, x: m.layer((EXACT | RESAMPLED)[name](x)), layer=Seeing())
    layer = pickle.loads(pickle.dumps(viz.record(model, IMAGES)))[-1]
    for item, seen in enumerate(model.layer.seen):
        picture, title = shown(IMAGES, layer, item)
        assert_shows(picture, seen, 0.51 * (name in RESAMPLED))
        assert title == "layer"


def test_a_move_between_layers_changes_the_later_picture_alone():
    model = Model(lambda m, x: m.b(m.a(x)[..., 8:].flip(2)), a=Seeing(), b=Seeing())
    layers = viz.record(model, IMAGES)
    for layer, module in zip(layers, (model.a, model.b), strict=True):
        assert_shows(shown(IMAGES, layer, 1)[0], module.seen[1])
    viz.plot_trace(IMAGES, layers, (3, 4), ax=(ax := Figure().add_subplot()))
    assert_shows(np.asarray(ax.images[0].get_array()) / 0.7, IMAGES[0])
    assert not ax.lines  # the traced output lies on another picture


def test_a_photograph_may_stand_for_the_input_or_cover_the_layer():
    model = Model(lambda m, x: m.layer(functional.pad(x - 0.5, (0, 16))), layer=Seeing())
    (layer,), padded = viz.record(model, IMAGES), functional.pad(IMAGES, (0, 16))
    larger = functional.interpolate(IMAGES[1:], scale_factor=3)[0].movedim(0, 2).numpy()
    assert_shows(shown(larger, layer, 1)[0], padded[1])
    np.testing.assert_array_equal(shown(padded, layer, 1)[0], padded[1].movedim(0, 2))


@pytest.mark.parametrize("container", [list, tuple])
def test_a_detector_with_a_list_of_images(container):
    model, images = detector(), container([ramps(2, 40, 60)[0], ramps(2, 50, 30)[1]])
    (layer,) = viz.record(model, images)
    for item, seen in enumerate(model.backbone.layer.seen):
        picture, whole = shown(images, layer, item)[0], seen[2] > 0.99 * seen[2].max()  # not a part of the padding
        reduced = functional.adaptive_avg_pool2d(torch.tensor(picture).movedim(2, 0), seen.shape[1:])
        np.testing.assert_allclose(reduced[:, whole], seen[:, whole], atol=0.02)
        assert reduced[:, seen[2] == 0].numel() and np.allclose(reduced[:, seen[2] == 0], 0.13)
    assert viz.explore(model, images)._page.count("data:image/") == 2
    assert viz.receptive_field(model, images, layer, (2, 2), item=1).shape == (50, 30)


@pytest.mark.parametrize("is_joined", [False, True])
def test_each_branch_of_a_siamese_network_has_its_own_picture(is_joined):
    run = (lambda m, a, b: m.layer(torch.cat([a, b]))) if is_joined else (lambda m, a, b: m.layer(a) + m.layer(b))
    layers = viz.record(Model(run, layer=Seeing()), *IMAGES.split(1))
    for image in (IMAGES[:1], IMAGES, list(IMAGES)):
        assert_shows(shown(image, layers[0])[0], IMAGES[0])
        assert_shows(shown(image, layers[-1], int(is_joined))[0], IMAGES[1])


def test_the_frames_of_a_video_are_pictures():
    video = ramps(6, 24, 32).unflatten(0, (2, 3))
    (layer,) = viz.record(Model(lambda m, x: m.layer(x[:, 2]), layer=Seeing()), video)
    assert_shows(shown(video[0, 0], layer, 1)[0], video[1, 2])


def test_what_cannot_be_followed_is_drawn_over_its_own_input():
    model = Model(lambda m, x: m.layer(x.sort(3, descending=True)[0]), layer=Seeing())
    picture, title = shown(IMAGES, viz.record(model, IMAGES)[0], 1)
    assert_shows(picture, model.layer.seen[1])
    assert title == "layer, over its own input"


def test_each_item_of_a_ragged_batch_is_drawn_over_its_own_crop():
    crops = [IMAGES[0, :, 2:9, 4:20], IMAGES[1, :, 10:, :7]]

    def run(_, x):
        offset = nd.Ragged.from_list([torch.zeros(2, *each.shape[1:]) for each in crops])
        return nd.torch.var_conv2d(nd.Ragged.from_list(crops), torch.ones(1, 3, 1, 1), offset=offset)

    for layer, crop in zip(viz.record(Model(run), IMAGES), crops, strict=True):
        assert_shows(shown(IMAGES, layer)[0], crop)


def test_attention_lies_on_the_padded_picture():
    def run(m, x):
        x = functional.pad(x, (0, 16))
        tokens = torch.cat([functional.avg_pool2d(x, side).flatten(2).mT for side in (4, 2)], 1)
        return m.attention(tokens[:, :5], torch.full((2, 5, 2, 2), 0.5), tokens, [(6, 12), (12, 24)])

    (layer,) = viz.record(Model(run, attention=nd.torch.MSDeformAttn(3, 2, 1, 2)), IMAGES)
    assert_shows(shown(IMAGES, layer, 1)[0], functional.pad(IMAGES, (0, 16))[1])


def test_a_receptive_field_moves_with_the_picture():
    model = Model(lambda m, x: m.layer(x.flip(3)[..., 4:, :]), layer=Seeing())
    field, ax = viz.receptive_field(model, IMAGES, "layer", (2, 5)), Figure().add_subplot()
    viz.plot_trace(IMAGES, viz.record(model, IMAGES), (2, 5), field=field, ax=ax)
    assert np.argwhere(field).tolist() == [[6, 26]]
    assert np.argwhere(ax.images[1].get_array().filled(0)).tolist() == [[2, 5]]


@pytest.mark.parametrize("is_followed", [True, False])
def test_our_own_layers_lie_on_what_they_saw(is_followed):
    image, weight = nd.layers.Input(), np.ones((1, 3, 3, 3), "f4")
    moved = nd.layers.AvgPool2d(2)(image[:, :, 4:, ::-1]) if is_followed else nd.layers.Reshape(3, 32, 24)(image)
    model = nd.layers.Model(image, nd.layers.DCN(weight, None, np.zeros((27, 3, 3, 3), "f4"), padding=1)(moved))
    picture, title = shown(IMAGES, viz.record(model, IMAGES.numpy())[0], 1)
    assert_shows(picture, torch.tensor(nd.layers.Model(image, moved)(IMAGES.numpy())[1]))
    assert title.endswith("over its own input") != is_followed
