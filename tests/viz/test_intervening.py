"""Edits of offsets and masks as a model runs, against the same edits made by hand."""

import copy
import io
import math
import pickle

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import viz
from tests.viz.models import Model, Theirs, is_untouched, operations, torch

checkpoints = pytest.importorskip("torch.utils.checkpoint")
ours, assert_close = nd.torch, torch.testing.assert_close


@pytest.fixture(autouse=True)
def image():
    torch.manual_seed(0)
    return torch.randn(2, 2, 12, 12)


def pair():
    return Model(lambda m, x: m.b(m.norm(m.a(x))), a=Theirs(), norm=torch.nn.BatchNorm2d(2), b=Theirs())


def by_hand(layer, image, offset, mask):
    return operations.deform_conv2d(image, offset, layer.dcn.weight, layer.dcn.bias, padding=1, mask=mask)


@pytest.mark.parametrize("layers", ["b", ["b.*"], lambda name, layer: name == "b.dcn"])
def test_only_the_chosen_layers_of_this_model_change(image, layers):
    model, other, seen = pair().eval(), Theirs(), []
    before = model(image), other(image), model.b.offset.clone()

    def edit(name, offset, mask):
        seen.append(name)
        return offset.mul_(2), None

    with viz.intervene(model, edit, layers):
        assert_close(model(image), by_hand(model.b, model.norm(model.a(image)), 2 * before[2], None))
        assert other(image).equal(before[1])
    assert seen == ["b.dcn"] and is_untouched(model) and model(image).equal(before[0])


@pytest.mark.parametrize("run", [lambda m, x: m.a(x), lambda m, x: checkpoints.checkpoint(m.a, x, use_reentrant=False)])
def test_gradients_pass_through_an_edit(image, run):
    model, scale = Model(run, a=Theirs()), torch.tensor(0.5, requires_grad=True)
    with viz.intervene(model, lambda name, offset, mask: (scale * offset, mask)):
        found = torch.autograd.grad(model(image).square().sum(), (scale, model.a.offset))
    expected = by_hand(model.a, image, scale * model.a.offset, model.a.mask).square().sum()
    assert_close(found, torch.autograd.grad(expected, (scale, model.a.offset)))


def test_a_copy_made_in_the_block_is_not_edited(image):
    model = Theirs()
    with viz.intervene(model, lambda name, offset, mask: (0, mask)):
        copies, edited = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], model(image)
    assert all(each(image).equal(model(image)) for each in copies) and not edited.equal(model(image))


def test_record_sees_what_an_edit_gave(image):
    model = pair()
    with viz.intervene(model, lambda name, offset, mask: (np.float32(1.5), mask), "a"):
        first, second = viz.record(model, image)
    assert (first.offset == 1.5).all() and (second.offset == model.b.offset.detach().numpy()).all()


def ragged(*items):
    return nd.Ragged.from_list(items)


def unbound(function, *operands, **options):
    return lambda offset, mask: function(operands[0], offset, *operands[1:], mask=mask, backend="reference", **options)


def family():
    """For each operation, a function of an offset and a mask; and their shapes."""
    x, tokens, rois = torch.randn(2, 2, 4, 5), torch.randn(2, 4, 5, 2), torch.tensor([[1, 0.5, 1, 4, 3.0]] * 2)
    own, options = ours.window_points((4, 5), 1), {"kernel_size": (1, 3), "padding": (0, 1), "groups": 2}
    weight, place = torch.randn(2, 2, 1, 3), {"backend": "reference"}
    return {
        "conv2d": (unbound(ours.deform_conv2d, x, weight), (2, 6, 4, 3), (2, 3, 4, 3)),
        "conv1d": (unbound(ours.deform_conv1d, x[:, :, 0], weight[:, :, 0]), (2, 3, 3), (2, 3, 3)),
        "conv3d": (
            unbound(ours.deform_conv3d, x[:, :, None], weight[:, :, None], axes="yx"),
            (2, 6, 1, 4, 3),
            (2, 3, 1, 4, 3),
        ),
        "transposed": (unbound(ours.deform_conv_transpose2d, x, weight), (2, 6, 4, 5), (2, 3, 4, 5)),
        "im2col": (unbound(ours.deform_im2col, x, (1, 3)), (2, 6, 4, 3), (2, 3, 4, 3)),
        "dcnv3": (lambda o, m: ours.dcnv3(tokens, o, m, **options, **place), (2, 4, 5, 12), (2, 4, 5, 6)),
        "dcnv4": (
            lambda o, m: ours.dcnv4(
                tokens, torch.cat([o.view(2, 4, 5, 2, 6), m.view(2, 4, 5, 2, 3)], 4).flatten(3), **options, **place
            ),
            (2, 4, 5, 12),
            (2, 4, 5, 6),
        ),
        "sample": (lambda o, m: ours.sample(x, own + o, m, **place), (2, 1, 3, 4, 5, 2), (2, 1, 3, 4, 5)),
        "sample_conv": (
            lambda o, m: ours.sample_conv(x, own + o, weight[:, :, 0], mask=m, **place),
            (2, 1, 3, 4, 5, 2),
            (2, 1, 3, 4, 5),
        ),
        "ragged": (
            lambda o, m: (
                ours.var_conv2d(
                    ragged(x[0], x[1, :, :0], x[1, :, :2]),
                    weight,
                    offset=ragged(o[0], o[1, :, :0], o[1, :, :2]),
                    mask=ragged(m[0], m[1, :, :0], m[1, :, :2]),
                    **place,
                ).data
            ),
            (2, 6, 4, 5),
            (2, 3, 4, 5),
        ),
        "roi": (lambda o, m: ours.deform_roi_pool(x, rois, o, 2, **place), (2, 2, 2, 2), ()),
        "psroi": (lambda o, m: ours.deform_psroi_pool(x, rois, o, 1.0, 2, 2, trans_std=0.2, **place), (2, 2, 2, 2), ()),
    }


@pytest.mark.parametrize("name", family())
def test_every_operation_can_be_edited(name):
    run, *shapes = family()[name]
    offset, mask = (torch.rand(shape) for shape in shapes)
    model = Model(lambda _: run(offset, mask))
    with viz.intervene(model, lambda _, offset, mask: (offset, mask)):
        assert model().equal(run(offset, mask))
    with viz.intervene(model, lambda _, offset, mask: (-2 * offset, None if mask is None else mask + 1)):
        assert_close(model(), run(-2 * offset, mask + 1))
    table = viz.ablate(model, lambda model: model().square().sum(), progress=False)["all layers"]
    assert table["zeroed"] == pytest.approx(run(0 * offset, mask).square().sum().item(), 1e-5)
    if mask.dim():
        plain = torch.full_like(mask, 1 / 3 if name == "dcnv3" else 1)
        assert table["no mask"] == pytest.approx(run(offset, plain).square().sum().item(), 1e-5)


def test_the_table(image):
    model, bar = pair(), io.StringIO()
    table = viz.ablate(model, lambda model: model(image).square().mean(), progress=bar)
    assert model.norm.training and not model.norm.num_batches_tracked and "16/16" in bar.getvalue()
    edits = {
        "zeroed": lambda layer: (0 * layer.offset, layer.mask),
        "averaged": lambda layer: (layer.offset.mean((0, 2, 3), keepdim=True).expand_as(layer.offset), layer.mask),
        "rounded": lambda layer: (layer.offset.round(), layer.mask),
        "another image": lambda layer: (layer.offset.flip(0), layer.mask),
        "no mask": lambda layer: (layer.offset, None),
    }
    assert list(table) == ["a.dcn", "b.dcn", "all layers"]
    assert table.baseline == model.eval()(image).square().mean().item()
    for row, names in zip(table.values(), ("a", "b", "ab"), strict=True):
        for name, edit in edits.items():
            a, b = (
                edit(layer) if key in names else (layer.offset, layer.mask)
                for key, layer in zip("ab", (model.a, model.b), strict=True)
            )
            expected = by_hand(model.b, model.norm(by_hand(model.a, image, *a)), *b).square().mean()
            assert row[name] == pytest.approx(expected.item(), 1e-6)
    assert "another image" in repr(table) and "<td>all layers</td>" in table._repr_html_()


def test_in_batches_of_one_another_image_is_the_one_before():
    weight, seen = torch.ones(2, 2, 1, 1), []
    model = Model(lambda _, x: operations.deform_conv2d(x, x, weight))
    images = [torch.full((1, 2, side, side), side / 10) for side in (3, 4, 5)]

    def score(model):
        seen[:] = [viz.record(model, each)[0].offset for each in images]
        return 0

    viz.ablate(model, score, edits="another image", progress=False)
    assert [(each.shape[2], each.mean().round(3)) for each in seen] == [
        (3, np.float32(0.5)),
        (4, np.float32(0.3)),
        (5, np.float32(0.4)),
    ]
    alone = viz.ablate(model, lambda model: model(images[0]).sum(), progress=False)["Model"]
    assert [name for name, each in alone.items() if math.isnan(each)] == ["another image", "no mask"]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was_after_an_error(image, error):
    def fail(*_):
        raise error

    model = pair()
    with pytest.raises(error):
        viz.ablate(model, lambda model: model.train()(image).sum(), "b", edits={"bad": fail}, progress=False)
    assert is_untouched(model) and not model.norm.num_batches_tracked and not model.norm.running_mean.any()


@pytest.mark.parametrize(
    ("edit", "layers", "error", "message"),
    [
        (
            lambda name, offset, mask: offset,
            None,
            TypeError,
            r"edit gave a Tensor for a.dcn; expected \(offset, mask\)",
        ),
        (lambda name, offset, mask: (offset[:, :9], mask), None, ValueError, r"offset that edit gave a.dcn has shape"),
        (lambda name, offset, mask: (offset, offset), None, ValueError, r"mask that edit gave a.dcn has shape"),
        (print, "c*", ValueError, "names no module"),
        (0, None, TypeError, "edit is a int"),
    ],
)
def test_bad_arguments(image, edit, layers, error, message):
    model = pair()
    with pytest.raises(error, match=message), viz.intervene(model, edit, layers):
        model(image)
    assert is_untouched(model)


def test_an_edit_that_reaches_nothing_says_so(image):
    with pytest.warns(UserWarning, match="changed nothing"), viz.intervene(pair(), print, "norm") as model:
        model(image)


@pytest.mark.gpu
def test_a_model_on_a_gpu_gives_the_same_answers(image, monkeypatch):
    def answers(model, image):
        table = viz.ablate(model, lambda model: model(image).square().mean(), progress=False)
        traced = viz.trace(viz.record(model, image), (5, 5))
        return list(table["all layers"].values()), traced.points, viz.receptive_field(model, image, None, (5, 5))

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = ours.convert(
        Model(lambda m, x: m.b(m.pool(m.a(x).flip(3))), a=Theirs(), pool=torch.nn.AvgPool2d(2), b=Theirs((6, 6)))
    )
    for expected, found in zip(answers(model, image), answers(model.cuda(), image.cuda()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)
