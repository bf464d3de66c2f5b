"""Traces through recorded models, and receptive fields, against PyTorch's gradients."""

import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure

import numbadcn as nd
from numbadcn import viz
from tests.viz.models import Model, Theirs, is_untouched, pyramid, torch

nn, functional = torch.nn, torch.nn.functional
# pyparsing's deprecations, which an old matplotlib meets, are also of the first kind.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "default::DeprecationWarning")


@pytest.fixture(autouse=True)
def image():
    torch.manual_seed(0)
    return torch.randn(2, 2, 12, 12)


def by_autograd(run, image, pixel, item=0):
    image = image.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(run(image)[item, :, *pixel].square().sum(), image)
    return gradient[item].norm(dim=0).numpy()


def pixels_of(traced, size=(12, 12)):
    """Those that an exact trace reads."""
    read = np.zeros(size, bool)
    for corner in np.ndindex(2, 2):
        pixels = np.floor(traced.points).astype(int) + corner
        read[*pixels[((pixels >= 0) & (pixels < size)).all(axis=1)].T] = True
    return read


def written(x):
    canvas = x.new_zeros(2, 2, 12, 12)
    canvas[:, :, 3:, :8] = x[:, :, :9, 4:]
    return canvas


BETWEEN = {
    "in place": lambda x: x.mul_(2).tanh(),
    "flip": lambda x: x.flip(3),
    "transposed": lambda x: x.mT,
    "roll": lambda x: torch.roll(x, (5, -3), (2, 3)),
    "crop and pad": lambda x: functional.pad(x[..., 2:, :7], (5, 0, 0, 2), value=3.0),
    "written": written,
    "tokens": lambda x: (
        functional.linear(x.flatten(2).transpose(1, 2), torch.ones(2, 2)).permute(0, 2, 1).view(2, 2, 12, 12)
    ),
    "joined": lambda x: torch.cat(x.chunk(2, 3)[::-1], 3),
    "strided": lambda x: functional.conv2d(x, torch.ones(2, 2, 1, 1), stride=2),
    "enlarged": lambda x: functional.interpolate(x, scale_factor=2),
    "shuffled": lambda x: functional.pixel_shuffle(x.repeat(1, 4, 1, 1), 2),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_an_exact_trace_reads_the_pixels_that_have_a_gradient(image, between):
    size = between(image.clone()).shape[2:]
    model = Model(lambda m, x: m.b(between(m.a(x))), a=Theirs(), b=Theirs(size))
    layers = pickle.loads(pickle.dumps(viz.record(model, image)))
    for item, pixel in [(0, (4, 5)), (1, (0, 3))]:
        read = by_autograd(model, image, pixel, item) > 0
        np.testing.assert_array_equal(pixels_of(viz.trace(layers, pixel, item=item, exact=True)), read)
        assert [viz.readers(layers, (y, 6), item=item)[pixel] > 0 for y in range(12)] == read[:, 6].tolist()


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_trace_passes_scripted_code(image):
    scripted = torch.jit.trace(lambda x: x.tanh().flip(3), image)
    model = Model(lambda m, x: m.b(scripted(m.a(x))), a=Theirs(), b=Theirs())
    traced = viz.trace(viz.record(model, image), (4, 2), exact=True)
    np.testing.assert_array_equal(pixels_of(traced), by_autograd(model, image, (4, 2)) > 0)


def grid_of(size):
    return functional.affine_grid(torch.tensor([[0.7, 0.4, 0.1], [-0.3, 0.8, 0]]).expand(2, 2, 3), (2, 2, *size), False)


WARPS = {
    "bilinear": lambda x: functional.grid_sample(x, grid_of((9, 10)), align_corners=False),
    "reflected": lambda x: functional.grid_sample(x, 2 * grid_of((9, 10)), "bilinear", "reflection", True),
    "twice": lambda x: torch.grid_sampler(
        torch.grid_sampler(x, grid_of((12, 12)), 1, 0, False), grid_of((9, 10)), 0, 1, True
    ),
    "ours": lambda x: nd.torch.grid_sample(x, grid_of((9, 10))),
}


@pytest.mark.parametrize("name", WARPS)
def test_a_trace_passes_grid_sample(image, name):
    model = Model(lambda m, x: m.b(WARPS[name](m.a(x))), a=Theirs(), b=Theirs((9, 10)))
    layers = pickle.loads(pickle.dumps(viz.record(model, image)))
    read = by_autograd(model, image, (4, 1), 1) > 0
    assert len(layers) == 2 + (name == "ours") and not read.all()
    np.testing.assert_array_equal(pixels_of(viz.trace(layers, (4, 1), item=1, exact=True)), read)
    assert [viz.readers(layers, (y, 6), item=1)[4, 1] > 0 for y in range(12)] == read[:, 6].tolist()


@pytest.mark.parametrize(("last", "output"), [(4, (5, 7)), (3, 130), (2, 31)])
def test_a_trace_passes_attention_and_begins_at_a_query(image, last, output):
    model = pyramid()
    layers = viz.record(model, image)[: last + 1]
    field = viz.receptive_field(model, image, layers[-1], output, item=1)
    assert 0 < (field > 0).mean() < 1
    np.testing.assert_array_equal(pixels_of(viz.trace(layers, output, item=1, exact=True)), field > 0)
    if last == 4:
        assert [viz.readers(layers, (y, 6), item=1)[output] > 0 for y in range(12)] == (field[:, 6] > 0).tolist()


def test_a_trace_begins_at_a_box(image):
    rois, offset = torch.tensor([[1, 1.0, 2, 6, 9]]), torch.rand(1, 2, 2, 2)
    model = Model(lambda m, x: nd.torch.deform_roi_pool(m.a(x), rois, offset, 2), a=Theirs())
    (gradient,) = torch.autograd.grad(model(image.requires_grad_()).square().sum(), image)
    traced = viz.trace(viz.record(model, image.detach()), 0, item=1, exact=True)
    np.testing.assert_array_equal(pixels_of(traced), gradient[1].norm(dim=0) > 0)


def test_a_branch_beside_the_last_layer_is_not_traced(image):
    layers = viz.record(Model(lambda m, x: m.a(x) + m.b(x), a=Theirs(), b=Theirs()), image)
    with pytest.warns(UserWarning, match="leaves out a.dcn, not feeding b.dcn"):
        traced = viz.trace(layers, (5, 5))
    np.testing.assert_array_equal(traced.points, layers[1].points()[0, 0, :, 5, 5])
    assert "a.dcn, not feeding b.dcn" in repr(traced)


def test_branches_that_join_are_both_traced(image):
    model = Model(lambda m, x: m.c(m.a(x) + m.b(x)), a=Theirs(), b=Theirs(spread=3), c=Theirs(spread=0.3))
    layers = viz.record(model, image)
    assert len(viz.trace(layers, (6, 6)).points) == 2 * 81
    np.testing.assert_array_equal(
        pixels_of(viz.trace(layers, (6, 6), exact=True)), by_autograd(model, image, (6, 6)) > 0
    )


def test_a_trace_says_what_it_leaves_out(image):
    parts = {
        "a": Theirs(),
        "b": Theirs(),
        "c": Theirs(),
        "blur": nn.Conv2d(2, 2, 3, padding=1),
        "mix": nn.Conv2d(2, 2, 1),
    }
    model = Model(lambda m, x: m.c(x + m.b(m.mix(m.blur(m.a(x.flip(2)))))), **parts)
    layers = viz.record(model, image)
    traced = viz.trace(layers, (6, 6), exact=True)
    assert traced.left_out[:3] == (
        "the reach of plain layers (blur)",
        "paths straight from the model's input to c.dcn",
        "how the image is moved before a.dcn",
    )
    with pytest.warns(UserWarning, match="a.dcn, feeding c.dcn only through a layer that is not given"):
        assert len(viz.trace(layers[::2], (6, 6)).points) == 9


@pytest.mark.parametrize(
    ("between", "cause"), [(lambda x: x.sort(3)[0], "sort"), (lambda x: x.flip(0), "a move between items")]
)
def test_a_trace_stops_where_it_cannot_follow_the_pixels(image, between, cause):
    layers = viz.record(Model(lambda m, x: m.b(between(m.a(x))), a=Theirs(), b=Theirs()), image)
    with pytest.warns(UserWarning, match=f"only through {cause}"):
        assert len(viz.trace(layers, (6, 6)).points) == 9


def test_a_hand_made_layer_among_recorded_ones_makes_a_chain(image):
    a, b = viz.record(Model(lambda m, x: m.b(m.a(x)), a=Theirs(spread=0), b=Theirs(spread=0)), image)
    assert len(viz.trace([a, viz.Layer(np.zeros((2, 18, 12, 12)), 3, 1, 1), b], (6, 6)).points) == 729


def test_the_branches_of_our_own_layers():
    def dcn(channels):
        return nd.layers.DCN(np.ones((1, channels, 3, 3), "f4"), None, np.zeros((27, channels, 3, 3), "f4"), padding=1)

    model = nd.layers.Sequential(nd.layers.Concat(dcn(1), dcn(1)), dcn(2))
    assert len(viz.trace(viz.record(model, np.ones((1, 1, 7, 7), "f4")), (3, 3)).points) == 2 * 81


def residual():
    parts = {"stem": nn.Conv2d(2, 2, 3, padding=1), "a": Theirs(), "norm": nn.BatchNorm2d(2), "b": Theirs()}
    return Model(lambda m, x, y=0: m.b(m.norm(m.a(m.stem(x.mul_(1)))).relu_() + x + y), **parts)


def test_a_receptive_field_is_the_length_of_the_gradient(image):
    model = residual()
    with torch.inference_mode():
        given = image.clone()
        fields = [
            viz.receptive_field(model, given, layer, (3, 8), item=1) for layer in (None, "b", model.b.dcn, "norm")
        ]
    assert model.training and is_untouched(model) and all(each.grad is None for each in model.parameters())
    assert not model.norm.num_batches_tracked
    model.eval()
    for field in [
        *fields[:3],
        viz.receptive_field(model, (image.numpy(), 0), viz.record(model, image)[1], (3, 8), item=1),
    ]:
        np.testing.assert_allclose(field, by_autograd(lambda x: model(x + 0), image, (3, 8), 1), rtol=1e-5, atol=1e-9)
    expected = by_autograd(lambda x: model.norm(model.a(model.stem(x))), image, (3, 8), 1)
    np.testing.assert_allclose(fields[3], expected, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("layer", "pixel", "error", "message"),
    [
        ("c", (0, 0), ValueError, r"names no module; the first sampling layers are \['a.dcn'"),
        ("a", (0, 12), ValueError, r"pixel is \(0, 12\)"),
        ("a", 3, ValueError, "pixel is 3"),
        (nn.ReLU(), (0, 0), ValueError, "not part of the model"),
        (2, (0, 0), TypeError, "layer is a int"),
    ],
)
def test_bad_arguments_of_a_receptive_field(image, layer, pixel, error, message):
    model = residual()
    with pytest.raises(error, match=message):
        viz.receptive_field(model, image, layer, pixel)
    assert is_untouched(model)


def test_a_field_is_drawn_alone_and_under_a_trace(image):
    model, (left, right) = residual(), Figure().subplots(1, 2)
    field = viz.receptive_field(model, image, "b", (6, 6))
    drawn = viz.plot_receptive_field(image, field, ax=left)
    np.testing.assert_allclose(drawn.get_array().filled(0), field / field.max())
    viz.plot_trace(image, viz.record(model, image), (6, 6), field=field, ax=right)
    np.testing.assert_array_equal(right.images[1].get_array().mask, field == 0)
    left.figure.draw_without_rendering()
