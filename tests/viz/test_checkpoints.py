"""Views of models that run layers again in the backward pass, against the same models without checkpoints."""

import contextlib
import copy
import functools
import gc
import weakref

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import viz
from tests.torch.test_forks import attention
from tests.viz.models import Model, Theirs, is_untouched, torch

checkpoint, assert_close = pytest.importorskip("torch.utils.checkpoint").checkpoint, torch.testing.assert_close


class Recomputed(torch.autograd.Function):
    """A checkpoint such as other libraries write for themselves."""

    @staticmethod
    def forward(ctx, run, input):
        ctx.run, ctx.input, ctx.state = run, input.detach().requires_grad_(), torch.get_rng_state()
        return run(input)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad(), torch.random.fork_rng([]):
            torch.set_rng_state(ctx.state)
            ctx.run(ctx.input).backward(grad)
        return None, ctx.input.grad


def plainly(run, input):
    return run(input)


REENTRANT, OTHER = (functools.partial(checkpoint, use_reentrant=each) for each in (True, False))
WAYS = {
    "reentrant": REENTRANT,
    "not reentrant": OTHER,
    "another library's": Recomputed.apply,
    "nested": lambda run, input: REENTRANT(functools.partial(OTHER, run), input),
    "nested the other way": lambda run, input: OTHER(functools.partial(REENTRANT, run), input),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def network(way, device="cpu"):
    """It calls a layer twice, a function with no module of its own, and attention that is not converted."""
    torch.manual_seed(0)
    attend, (_, places, weights) = attention()

    def inner(model, x):
        x = torch.nn.functional.dropout(model.a(model.b(x)), 0.2).tanh()
        x = nd.torch.deform_conv2d(x, x.sin(), model.a.dcn.weight[:, :, :1, :1])
        return model.attend(x.reshape(2, 8, 2, 2), (places.to(x) + x.mean()).sin(), weights.to(x)).tanh()

    parts = {"a": Theirs((4, 4)), "b": nd.torch.DCN(2, 2, 3, padding=1), "attend": attend}
    model = Model(lambda model, x: way(functools.partial(inner, model), model.a(x)), **parts)
    torch.nn.init.normal_(model.b.predictor.weight, std=0.2)
    return model.to(device), torch.randn(2, 2, 4, 4).to(device).requires_grad_()


def gradients(model, loss, *more):
    loss.backward()
    return [each.grad for each in (*model.parameters(), *more)]


def edited(way, is_inside=False, layers=None, device="cpu"):
    (model, image), scale, seen = network(way, device), torch.tensor(0.5, requires_grad=True), []

    def edit(name, offset, mask):
        seen.append(name)
        return (scale * offset).sin() * len(seen) + torch.rand_like(offset), None if mask is None else mask.square()

    with viz.intervene(model, edit, layers):
        loss = model(image).square().sum()
        found = gradients(model, loss, image, scale) if is_inside else None
    assert is_untouched(model)
    found = found or gradients(model, loss, image, scale)
    assert is_untouched(model)
    return found, seen


@every_way
@pytest.mark.parametrize(("is_inside", "layers"), [(False, None), (True, None), (False, "a.dcn (call 2)")])
def test_the_gradients_are_the_edited_models_wherever_backward_is_called(way, is_inside, layers):
    (found, seen), (expected, names) = (edited(each, is_inside, layers) for each in (way, plainly))
    assert_close(found, expected)
    assert seen == names


@pytest.mark.gpu
@every_way
@pytest.mark.parametrize("is_inside", [False, True])
def test_so_they_are_on_a_gpu(way, is_inside, monkeypatch):
    if way == Recomputed.apply:
        pytest.skip("it does not keep a GPU's random state")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_close(*(edited(each, is_inside, device="cuda")[0] for each in (way, plainly)), rtol=1e-3, atol=1e-4)


@every_way
def test_a_pass_from_before_the_block_is_not_edited_in_it(way):
    def run(way, block):
        model, image = network(way)
        loss = model(image).square().sum()
        with block(model):
            model(image)
            return gradients(model, loss, image)

    found = run(way, lambda model: viz.intervene(model, lambda _, offset, mask: (offset + 1, mask)))
    assert_close(found, run(plainly, contextlib.nullcontext))


@every_way
@pytest.mark.parametrize("is_around", [False, True], ids=["blocks around it", "blocks inside it"])
def test_a_checkpoint_of_two_models_under_two_edits(way, is_around):
    def run(way):
        model, image = network(plainly)
        other = copy.deepcopy(model.a)

        @contextlib.contextmanager
        def blocks(is_on):
            with contextlib.ExitStack() as stack:
                for edit in [lambda _, offset, mask: (offset + 1, mask), lambda _, offset, mask: (offset / 2, mask)]:
                    stack.enter_context(viz.intervene(model, edit) if is_on else contextlib.nullcontext())
                yield

        with blocks(not is_around):
            loss = way(blocks(is_around)(lambda x: model(other(x))), image).square().sum()
        return gradients(model, loss, image, other.offset)

    assert_close(run(way), run(plainly))


@pytest.mark.parametrize("way", [REENTRANT, OTHER])
def test_what_is_kept_for_a_second_run_goes_with_the_graph(way):
    model, image = network(way)
    with viz.intervene(model, lambda _, offset, mask: (2 * offset, mask)):
        result = model(image)
    alive = weakref.ref(model)
    del model, result
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("way", [REENTRANT, OTHER])
def test_the_other_questions_have_the_same_answers(way):
    def answers(way):
        model, image = network(way)
        table = viz.ablate(model, lambda model: model(image).sum(), by_layer=False, progress=False)
        with viz.intervene(model, lambda _, offset, mask: (offset + 1, mask)):
            fields = [viz.receptive_field(model, image, "b", (1, 1))]
        fields.append(viz.receptive_field(model, image, None, 1))
        assert all(each.grad is None for each in model.parameters())
        return [list(table["all layers"].values()), *fields], [each.name for each in viz.record(model, image)]

    (found, names), (expected, expected_names) = answers(way), answers(plainly)
    assert names == expected_names
    for each, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(each, right, rtol=1e-5, atol=1e-7)
